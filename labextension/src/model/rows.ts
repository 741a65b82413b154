/** Flattens projects and runs into the list of rows that the virtualized tree renders. */
import type { Project } from './catalog.ts';
import type { Item, Node } from './contracts.ts';
import type { Run } from './run.ts';
import type { Scope } from './scope.ts';
import { countSessions, countUnfinished, hasEnded } from './states.ts';

export const STATE_FILTER_LABELS = {
  all: 'All',
  waiting: 'Needs you',
  active: 'Active',
  failed: 'Failed',
  completed: 'Completed'
};

export interface Filter {
  text: string;
  state: keyof typeof STATE_FILTER_LABELS;
}

export interface SessionRef {
  run: Run;
  node: Node;
}

export interface Row {
  key: string;
  parent: string | null;
  level: number;
  position: number;
  siblingCount: number;
  /** Undefined for a leaf. */
  expanded?: boolean;
  project?: Project;
  session?: SessionRef;
}

interface Branch extends Pick<Row, 'key' | 'expanded' | 'project' | 'session'> {
  children: Branch[];
}

/** A filter searches the children of this many recent runs per project, and every run's root. */
const MAX_SEARCHED_RUNS = 50;

export const getRowKey = (run: Run, id: string): string => `${id}${run.id}${run.project}`;

export function createScopePredicate(scope: Scope): (node: Node) => boolean {
  const extraIds = new Set(scope.also);
  return node =>
    extraIds.has(node.id) || (scope.plan && !!node.role) || isInTimeRange(scope, node.created);
}

const isInTimeRange = ({ since, until }: Scope, time: number) =>
  time >= since && time <= (until ?? Infinity);

export function listPendingItems(run: Run, scope: Scope | null): Item[] {
  if (!scope) return run.pending;
  const isInScope = createScopePredicate(scope);
  return run.pending.filter(item => {
    const topLevelNode = run.getPathToRoot(item.session_id).at(-2);
    return topLevelNode
      ? isInScope(topLevelNode)
      : scope.plan || isInTimeRange(scope, item.created);
  });
}

export class RowBuilder {
  readonly rows: Row[] = [];
  /** The runs whose children the rows need. */
  readonly requiredRuns = new Set<Run>();
  private searchTerms: string[];
  private isFiltering: boolean;
  private filter: Filter;
  /** The user's choices. A run that is expanded by default is added when it is first listed. */
  private expandedByKey: Map<string, boolean>;

  constructor(filter: Filter, expandedByKey: Map<string, boolean>) {
    this.filter = filter;
    this.expandedByKey = expandedByKey;
    this.searchTerms = filter.text.toLowerCase().split(/\s+/).filter(Boolean);
    this.isFiltering = this.searchTerms.length > 0 || filter.state !== 'all';
  }

  addProjects(projects: Project[]): this {
    if (projects.length === 1) return this.appendRows(this.buildRunBranches(projects[0]));
    const branches = moveToFront(projects, hasPendingItems).map(project => {
      const key = project.summary.path;
      const expanded = this.expandedByKey.get(key) ?? project.isRequested;
      return { key, project, expanded, children: expanded ? this.buildRunBranches(project) : [] };
    });
    return this.appendRows(branches);
  }

  addRun(run: Run, scope: Scope | null): this {
    this.requiredRuns.add(run);
    if (!scope) return this.appendRows(run.root ? this.buildRootBranch(run, true, true) : []);
    const nodes = run.listChildren(run.id).filter(createScopePredicate(scope));
    return this.appendRows(this.buildSessionBranches(run, nodes, findWaitingIds(run)));
  }

  private buildRunBranches(project: Project): Branch[] {
    const runsByRecency = [...(project.runs ?? [])].sort(
      (a, b) => b.root!.created - a.root!.created
    );
    const isActive = (run: Run) => countUnfinished(run.states) > 0;
    const orderedRuns = moveToFront(moveToFront(runsByRecency, isActive), hasPendingItems);
    return orderedRuns.flatMap((run, index) => {
      const isExpandedByDefault = run === runsByRecency[0] || isActive(run);
      return this.buildRootBranch(run, isExpandedByDefault, index < MAX_SEARCHED_RUNS);
    });
  }

  private buildRootBranch(run: Run, isExpandedByDefault: boolean, isSearched: boolean): Branch[] {
    const key = getRowKey(run, run.id);
    if (isExpandedByDefault && !this.expandedByKey.has(key)) this.expandedByKey.set(key, true);
    const expanded = this.isFiltering ? isSearched : (this.expandedByKey.get(key) ?? false);
    if (expanded) this.requiredRuns.add(run);
    const waitingIds = findWaitingIds(run);
    const children = expanded
      ? this.buildSessionBranches(run, run.listChildren(run.id), waitingIds)
      : [];
    const session = { run, node: run.root! };
    if (this.isFiltering && !children.length && !this.matchesFilter(session, waitingIds)) return [];
    return [{ key, session, children, expanded: countSessions(run.states) ? expanded : undefined }];
  }

  private buildSessionBranches(run: Run, nodes: Node[], waitingIds: Set<string>): Branch[] {
    const branches: Branch[] = [];
    for (const node of moveToFront(nodes, sibling => waitingIds.has(sibling.id))) {
      const key = getRowKey(run, node.id);
      const isParent = run.hasChildren(node.id);
      const expanded = isParent
        ? this.isFiltering || (this.expandedByKey.get(key) ?? true)
        : undefined;
      const children = expanded
        ? this.buildSessionBranches(run, run.listChildren(node.id), waitingIds)
        : [];
      const session = { run, node };
      if (!this.isFiltering || children.length || this.matchesFilter(session, waitingIds)) {
        branches.push({ key, session, expanded, children });
      }
    }
    return branches;
  }

  private matchesFilter({ run, node }: SessionRef, waitingIds: Set<string>): boolean {
    const isChild = !!node.parent_id;
    const matchesState = {
      all: true,
      waiting: waitingIds.has(node.id),
      active: isChild ? !hasEnded(node.state) : countUnfinished(run.states) > 0,
      failed: isChild ? node.state === 'failed' : !!run.states.failed,
      completed: isChild && node.state === 'completed'
    }[this.filter.state];
    if (!matchesState) return false;
    const { name, id, backend, model, agent_profile, role } = node;
    const text = [name, id, backend, model, agent_profile, role].join(' ').toLowerCase();
    return this.searchTerms.every(term => text.includes(term));
  }

  private appendRows(branches: Branch[], level = 1, parent: string | null = null): this {
    const siblingCount = branches.length;
    branches.forEach(({ children, ...branch }, index) => {
      this.rows.push({ ...branch, parent, level, position: index + 1, siblingCount });
      this.appendRows(children, level + 1, branch.key);
    });
    return this;
  }
}

/** Returns the ids of the sessions that have pending items, and of their ancestors. */
function findWaitingIds(run: Run): Set<string> {
  const paths = run.pending.flatMap(item => run.getPathToRoot(item.session_id));
  return new Set([...paths.map(node => node.id), ...run.pending.map(item => item.root_id)]);
}

const hasPendingItems = ({ pending }: Project | Run) => pending.length > 0;

function moveToFront<T>(items: T[], predicate: (item: T) => boolean): T[] {
  return [...items.filter(predicate), ...items.filter(item => !predicate(item))];
}
