/** The root component: all projects in the side panel, or one run in a cell's output. */
import { render } from 'preact';
import { useEffect, useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import type { Catalog } from '../model/catalog.ts';
import { RowBuilder, createScopePredicate, getRowKey, listPendingItems } from '../model/rows.ts';
import type { Filter, Row, SessionRef } from '../model/rows.ts';
import { countStates, type Run } from '../model/run.ts';
import type { Scope } from '../model/scope.ts';
import { countSessions } from '../model/states.ts';
import { getErrorMessage } from '../model/utils.ts';
import { Button, Notice, Placeholder } from './components.tsx';
import { ControlsContext, useForceUpdate, useSize, useSubscription } from './context.ts';
import type { Controls, LabIntegration } from './context.ts';
import { DetailPane } from './DetailPane.tsx';
import { ExportDialog, StopDialog, countActiveDescendants, stopSession } from './Dialogs.tsx';
import { formatCount, sanitizeText } from './format.ts';
import { PendingCards } from './PendingCards.tsx';
import { useRunSubscriptions } from './subscriptions.ts';
import { Toolbar } from './Toolbar.tsx';
import { Tree } from './Tree.tsx';

declare const STYLES: string;
const MIN_SPLIT_WIDTH = 720;
let viewCount = 0;

export interface AppProps {
  lab: LabIntegration | null;
  catalog?: Catalog;
  run?: Run;
  scope?: Scope | null;
  /** A hidden view retains its state, including drafts, but fetches nothing. */
  isHidden?: boolean;
}

/** Renders the view in `element`, or updates its props. Null `props` unmounts it. */
export function mountApp(element: HTMLElement, props: AppProps | null): void {
  const root = element.getRootNode();
  const styleParent = root instanceof ShadowRoot ? root : document.head;
  if (!styleParent.querySelector('#osorch-styles')) {
    const style = document.createElement('style');
    styleParent.append(Object.assign(style, { id: 'osorch-styles', textContent: STYLES }));
  }
  render(props && <App {...props} />, element);
}

function App({ lab, catalog, run, scope = null, isHidden }: AppProps) {
  const id = useMemo(() => `osorch-${Date.now().toString(36)}-${viewCount++}`, []);
  const element = useRef<HTMLDivElement>(null);
  const tree = useRef<HTMLDivElement>(null);
  const expandedByKey = useRef(new Map<string, boolean>()).current;
  const [width] = useSize(element);
  const [version, forceUpdate] = useForceUpdate();
  const [filter, setFilter] = useState<Filter>({ text: '', state: 'all' });
  const [selection, setSelection] = useState(
    run?.server && scope?.plan ? { run, id: run.id } : null
  );
  const [dialog, setDialog] = useState<{ kind: 'stop' | 'export'; session: SessionRef } | null>(
    null
  );
  const [feedback, setFeedback] = useState<{ status: string; text: string } | null>(null);
  useSubscription(catalog ?? null);

  const rowBuilder = useMemo(() => {
    const builder = new RowBuilder(filter, expandedByKey);
    return catalog ? builder.addProjects(catalog.projects) : builder.addRun(run!, scope);
  }, [version, catalog?.version, run, scope, filter]);
  const announcement = useRunSubscriptions(
    isHidden ? [] : [...rowBuilder.requiredRuns, ...(selection ? [selection.run] : [])],
    scope,
    forceUpdate
  );

  useEffect(() => {
    if (feedback?.status !== 'ok') return;
    const timer = setTimeout(() => setFeedback(null), 8000);
    return () => clearTimeout(timer);
  }, [feedback]);

  const controls = useMemo<Controls>(
    () => ({
      lab,
      openSession: (run, id) => setSelection({ run, id }),
      requestStop(session) {
        if (!session.run.server || !session.run.isActive(session.node)) return;
        if (countActiveDescendants(session)) setDialog({ kind: 'stop', session });
        else void controls.runAction(() => stopSession(session));
      },
      async runAction(action) {
        setFeedback(null);
        try {
          const text = await action();
          if (text) setFeedback({ status: 'ok', text });
          return true;
        } catch (error) {
          setFeedback({ status: 'error', text: getErrorMessage(error) });
          return false;
        }
      }
    }),
    [lab]
  );

  // If the focused card or pane is removed, the focus moves to the detail pane or the tree.
  const hadFocus = element.current?.contains(document.activeElement);
  useLayoutEffect(() => {
    if (hadFocus && document.activeElement === document.body) {
      const pane = element.current!.querySelector<HTMLElement>('.os-detail');
      (pane ?? tree.current)?.focus({ preventScroll: true });
    }
  });

  function setExpanded(row: Row, expanded: boolean) {
    expandedByKey.set(row.key, expanded);
    if (expanded) row.project?.ensureLoaded();
    forceUpdate();
  }

  function toggleAll() {
    const parentRows = rowBuilder.rows.filter(row => row.session && row.expanded !== undefined);
    const shouldExpand = !parentRows.some(row => row.expanded);
    for (const row of parentRows) expandedByKey.set(row.key, shouldExpand);
    forceUpdate();
  }

  function onKeyDown(event: KeyboardEvent) {
    if (event.key === 'Escape' && !isNonEmptySearchInput(event.target)) setSelection(null);
    if (!lab) return;
    // A notebook's shortcuts match whatever has the focus, so X on a tab would cut the cell.
    event.stopPropagation();
    // JupyterLab's global shortcuts, such as Save, are bound to the body.
    if ((event.ctrlKey || event.metaKey) && !event.defaultPrevented) {
      if (!document.body.dispatchEvent(new KeyboardEvent('keydown', event))) event.preventDefault();
    }
  }

  const runs = catalog ? catalog.projects.flatMap(project => project.runs ?? []) : [run!];
  const node =
    selection &&
    (selection.id === selection.run.id
      ? selection.run.root
      : selection.run.nodes.get(selection.id));
  const session =
    selection && node && !selection.run.isMissing ? { run: selection.run, node } : null;
  const stateCounts = useMemo(() => {
    if (!run || !scope || !run.server) return run?.states;
    const topLevelNodes = run.listChildren(run.id).filter(createScopePredicate(scope));
    return countStates(
      topLevelNodes.flatMap(topLevelNode => [topLevelNode, ...run.listDescendants(topLevelNode.id)])
    );
  }, [rowBuilder]);
  const isSplit = width >= MIN_SPLIT_WIDTH && (!stateCounts || countSessions(stateCounts) > 0);
  const fullWidthSession = isSplit ? null : session;
  const pendingItems = runs
    .flatMap(listedRun =>
      listPendingItems(listedRun, scope).map(item => ({ run: listedRun, item }))
    )
    .filter(({ item }) => !(item.kind === 'plan' && item.root_id === session?.node.id))
    .filter(
      ({ run, item }) =>
        !fullWidthSession ||
        run
          .getPathToRoot(item.session_id)
          .some(ancestor => ancestor.id === fullWidthSession.node.id)
    );
  const errorMessage = [
    catalog,
    ...(catalog?.projects.length === 1 ? catalog.projects : []),
    ...rowBuilder.requiredRuns
  ]
    .map(source => source?.errorMessage)
    .find(Boolean);
  const isLoading = catalog
    ? !catalog.isLoaded || catalog.projects.some(project => project.isRequested && !project.runs)
    : !run!.isLoaded;
  const openExportDialog = (session: SessionRef) => setDialog({ kind: 'export', session });
  const ActiveDialog = dialog?.kind === 'stop' ? StopDialog : ExportDialog;

  return (
    <ControlsContext.Provider value={controls}>
      <div
        ref={element}
        class={`osorch tex2jax_ignore mathjax_ignore ${catalog ? 'os-panel' : 'os-output'}`}
        data-lm-suppress-shortcuts="true"
        onKeyDown={onKeyDown}
      >
        {!(catalog && fullWidthSession) && (
          <Toolbar
            {...{ catalog, run, scope, stateCounts, filter, setFilter, openExportDialog }}
            toggleAll={
              rowBuilder.rows.some(row => row.expanded !== undefined) ? toggleAll : undefined
            }
          />
        )}
        {errorMessage && <Notice status="warning">{sanitizeText(errorMessage)}</Notice>}
        {dialog && (
          <ActiveDialog
            key={dialog.session.node.id}
            {...dialog.session}
            onClose={() => setDialog(null)}
          />
        )}
        <PendingCards pendingItems={pendingItems} />
        <div class={`os-body ${session ? (isSplit ? 'os-split' : 'os-covered') : ''}`}>
          <div class="os-list">
            <Tree
              id={id}
              element={tree}
              rows={rowBuilder.rows}
              selectedKey={session && getRowKey(session.run, session.node.id)}
              setExpanded={setExpanded}
            />
            {!rowBuilder.rows.length && !errorMessage && (
              <EmptyState {...{ isLoading, filter }} isPanel={!!catalog} />
            )}
            {!!run?.omittedCount && (
              <Placeholder>
                and {formatCount(run.omittedCount, 'other')}: <code>osorch tree {run.id}</code>{' '}
                lists all
              </Placeholder>
            )}
          </div>
          {session && (
            <DetailPane
              key={getRowKey(session.run, session.node.id)}
              {...session}
              id={id}
              isSplit={isSplit}
              autoFocus={!isSplit && !!hadFocus}
              openExportDialog={openExportDialog}
              onClose={() => setSelection(null)}
            />
          )}
        </div>
        <div class="os-outcome" role="status">
          {feedback && (
            <Notice status={feedback.status}>
              <span>{sanitizeText(feedback.text)}</span>
              <Button
                variant="icon"
                icon="close"
                label="Dismiss"
                action={() => setFeedback(null)}
              />
            </Notice>
          )}
        </div>
        <div class="os-spoken" aria-live="polite" aria-atomic="true">
          {announcement}
        </div>
      </div>
    </ControlsContext.Provider>
  );
}

/** In such an input, Escape clears the text and must not close the detail pane. */
const isNonEmptySearchInput = (target: EventTarget | null) =>
  target instanceof HTMLInputElement && target.type === 'search' && !!target.value;

function EmptyState(props: { isLoading: boolean; isPanel: boolean; filter: Filter }) {
  if (props.isLoading) return <Placeholder>Loading…</Placeholder>;
  if (props.filter.text || props.filter.state !== 'all')
    return <Placeholder>Nothing matches.</Placeholder>;
  if (!props.isPanel) return <Placeholder>No children yet.</Placeholder>;
  return (
    <div class="os-welcome">
      <b>No runs yet</b>
      <span class="os-dim">Delegate from a notebook, and its children appear here.</span>
      <div class="os-text os-text-code">%load_ext osorch</div>
      <div class="os-text os-text-code">{'%%delegate --each n=[1,2,3]\nn ** 2'}</div>
    </div>
  );
}
