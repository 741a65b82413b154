/** The children that one cell delegated. */
export interface Scope {
  /** Selects the root's children that were created from `since` to `until`. */
  since: number;
  until: number | null;
  /** The ids of other children that the cell received, such as reused ones. */
  also: string[];
  /** Whether it includes the run's plan and the plan's sessions. */
  plan: boolean;
}

/** Identifies a run in a cell's output. A null `scope` selects the entire run. */
export interface RunReference {
  project: string;
  run: string;
  scope: Scope | null;
}
