import type { State } from './contracts.ts';

export type StateCounts = Partial<Record<State, number>>;

export const hasEnded = (state: State): boolean =>
  state === 'completed' || state === 'failed' || state === 'cancelled';

export function countSessions(
  stateCounts: StateCounts,
  predicate: (state: State) => boolean = () => true
): number {
  const entries = Object.entries(stateCounts) as [State, number][];
  return entries.reduce((sum, [state, count]) => sum + (predicate(state) ? count : 0), 0);
}

export const countUnfinished = (stateCounts: StateCounts): number =>
  countSessions(stateCounts, state => !hasEnded(state));
export const isWorking = (stateCounts: StateCounts): boolean =>
  !!(stateCounts.running || stateCounts.dispatching);
