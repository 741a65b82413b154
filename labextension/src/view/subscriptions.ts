import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Node } from '../model/contracts.ts';
import { createScopePredicate } from '../model/rows.ts';
import { countStates, type Run } from '../model/run.ts';
import type { Scope } from '../model/scope.ts';
import { STATE_LABELS, formatStateCounts, sanitizeText } from './format.ts';

const ANNOUNCEMENT_DELAY_MS = 1000;
const MAX_NAMED_SESSIONS = 3;

/** Watches `runs` while they are displayed. Returns the announcement for screen readers. */
export function useRunSubscriptions(
  runs: Run[],
  scope: Scope | null,
  forceUpdate: () => void
): string {
  const [announcement, setAnnouncement] = useState('');
  const subscriptions = useRef(new Map<Run, () => void>()).current;
  const batch = useRef({ nodes: new Map<string, Node>(), scope, timer: 0 }).current;
  batch.scope = scope;

  function collectChanges(run: Run) {
    const isInScope = batch.scope ? createScopePredicate(batch.scope) : () => true;
    for (const node of run.changedNodes) {
      const topLevelNode = run.getPathToRoot(node.id).at(-2);
      if (topLevelNode && isInScope(topLevelNode) && node.state !== 'dispatching')
        batch.nodes.set(node.id, node);
    }
    if (batch.timer || !batch.nodes.size) return;
    batch.timer = window.setTimeout(() => {
      const nodes = [...batch.nodes.values()];
      const describeNode = (node: Node) => `${sanitizeText(node.name)} ${STATE_LABELS[node.state]}`;
      setAnnouncement(
        nodes.length > MAX_NAMED_SESSIONS
          ? formatStateCounts(countStates(nodes))
          : nodes.map(describeNode).join(', ')
      );
      batch.nodes.clear();
      batch.timer = 0;
    }, ANNOUNCEMENT_DELAY_MS);
  }

  useLayoutEffect(() => {
    for (const run of runs) {
      if (subscriptions.has(run)) continue;
      const cleanups = [
        run.subscribe(() => (forceUpdate(), collectChanges(run))),
        run.watchChanges()
      ];
      subscriptions.set(run, () => cleanups.forEach(cleanup => cleanup()));
    }
    for (const [run, unsubscribe] of subscriptions) {
      if (!runs.includes(run) && subscriptions.delete(run)) unsubscribe();
    }
  });
  useLayoutEffect(
    () => () => {
      subscriptions.forEach(unsubscribe => unsubscribe());
      clearTimeout(batch.timer);
    },
    []
  );
  return announcement;
}
