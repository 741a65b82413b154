import { Notification } from '@jupyterlab/apputils';
import type { Catalog } from '../model/catalog.ts';
import type { Run } from '../model/run.ts';
import { countUnfinished } from '../model/states.ts';
import { formatCount, formatStateCounts, sanitizeText } from '../view/format.ts';

/** A shorter run's completion appears only in the notification centre, without a toast. */
const MIN_TOAST_RUN_MS = 5000;
const TOAST_TIMEOUT_MS = 8000;

/** Notifies the user when a run has pending items, and when all of its children have ended. */
export function registerNotifications(catalog: Catalog, showPanel: () => void): void {
  const actions = [{ label: 'Show', callback: showPanel }];
  const pendingNotifications = new Map<Run, { id: string; itemIds: Set<string> }>();
  const activeSince = new Map<Run, number>();
  const completionNotifications = new Map<Run, string>();
  const truncateName = (text: string) => sanitizeText(text).slice(0, 50);

  function notifyPending(run: Run) {
    const previous = pendingNotifications.get(run);
    const hasNewItems = run.pending.some(item => !previous?.itemIds.has(item.id));
    if (previous && (hasNewItems || !run.pending.length)) {
      Notification.dismiss(previous.id);
      pendingNotifications.delete(run);
    }
    if (!hasNewItems) return;
    const [first, ...others] = run.pending;
    const subject = others.length
      ? `${formatCount(run.pending.length, 'request')} in ${truncateName(run.root!.name)} need`
      : `${truncateName(first.session_name)} needs`;
    const id = Notification.warning(`${subject} you`, { actions, autoClose: 2 * TOAST_TIMEOUT_MS });
    pendingNotifications.set(run, { id, itemIds: new Set(run.pending.map(item => item.id)) });
  }

  function notifyCompletion(run: Run) {
    const startTime = activeSince.get(run);
    const isActive = countUnfinished(run.states) > 0;
    if (isActive === (startTime !== undefined)) return;
    // A loop of delegations, or a plan's phases, must not accumulate notifications.
    if (completionNotifications.has(run)) Notification.dismiss(completionNotifications.get(run));
    completionNotifications.delete(run);
    if (isActive) activeSince.set(run, Date.now());
    else {
      activeSince.delete(run);
      const id = Notification.emit(
        `${truncateName(run.root!.name)} has finished: ${formatStateCounts(run.states)}`,
        run.states.failed ? 'warning' : 'success',
        { actions, autoClose: Date.now() - startTime! > MIN_TOAST_RUN_MS ? TOAST_TIMEOUT_MS : 0 }
      );
      completionNotifications.set(run, id);
    }
  }

  const subscribedRuns = new Set<Run>();
  catalog.subscribe(() => {
    for (const run of catalog.projects.flatMap(project => project.runs ?? [])) {
      const updateNotifications = () => (notifyPending(run), notifyCompletion(run));
      // A watched run is updated by its own deltas, which may arrive after the project's listing.
      if (!subscribedRuns.has(run)) run.subscribe(updateNotifications);
      subscribedRuns.add(run);
      updateNotifications();
    }
  });
}
