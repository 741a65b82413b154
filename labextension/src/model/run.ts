import type {
  Finding,
  Item,
  Node,
  Operations,
  PlanState,
  RunSummary,
  TrackView,
  Tree
} from './contracts.ts';
import { RequestError, type Server } from './server.ts';
import { countUnfinished, hasEnded, isWorking, type StateCounts } from './states.ts';
import { Observable, getErrorMessage, throttle } from './utils.ts';

export type Snapshot = Tree & { states: StateCounts };

/** Usage changes without an event, so a working run is also polled at this interval. */
const POLL_INTERVAL_MS = 2000;

/** A root with its descendants, updated by deltas while any view watches it. */
export class Run extends Observable {
  readonly nodes = new Map<string, Node>();
  root: Node | null = null;
  states: StateCounts = {};
  pending: Item[] = [];
  plans: PlanState | null = null;
  isLoaded = false;
  errorMessage: string | null = null;
  isMissing = false;
  /** The sessions whose state the latest delta changed. */
  changedNodes: Node[] = [];
  /** The number of children that the kernel's snapshot omits. */
  omittedCount = 0;

  private childIds = new Map<string, string[]>();
  private tracks = new Map<string, TrackView>();
  private revision = 0;
  private watcherCount = 0;
  private unwatch = () => {};
  readonly server: Server | null;
  readonly project: string;
  readonly id: string;

  /** Without a server the run is updated only by snapshots, and cannot call operations. */
  constructor(server: Server | null, project: string, id: string) {
    super();
    this.server = server;
    this.project = project;
    this.id = id;
  }

  callOperation<Name extends keyof Operations>(
    operation: Name,
    request: Operations[Name]['request']
  ): Promise<Operations[Name]['result']> {
    return this.server!.callOperation(this.project, operation, request, this.id);
  }

  listChildren(id: string): Node[] {
    return this.childIds.get(id)?.map(child => this.nodes.get(child)!) ?? [];
  }

  hasChildren(id: string): boolean {
    return this.childIds.has(id);
  }

  listDescendants(id: string): Node[] {
    return this.listChildren(id).flatMap(child => [child, ...this.listDescendants(child.id)]);
  }

  /** Returns the session `id`, followed by its ancestors. */
  getPathToRoot(id: string): Node[] {
    const node = this.nodes.get(id);
    return node ? [node, ...(node.parent_id ? this.getPathToRoot(node.parent_id) : [])] : [];
  }

  getTrack(id: string): TrackView | undefined {
    return this.tracks.get(id);
  }

  listUnresolvedFindings(id: string): Finding[] {
    const reviews = this.getTrack(id)?.reviews ?? [];
    return reviews.flatMap(review => review.findings).filter(finding => !finding.resolved);
  }

  get hasPlans(): boolean {
    return !!(this.plans?.plan || this.plans?.teams.length);
  }

  isActive(node: Node): boolean {
    return node.parent_id ? !hasEnded(node.state) : countUnfinished(this.states) > 0;
  }

  watchChanges(): () => void {
    if (this.watcherCount++ === 0 && this.server) {
      const removeListener = this.server.addChangeListener(({ project, runs }) => {
        const affectsRun = project === this.project && (runs?.includes(this.id) ?? true);
        if (affectsRun || project === null) this.refresh();
      });
      const timer = setInterval(() => {
        const shouldPoll = isWorking(this.states) || (this.errorMessage && !this.isMissing);
        if (shouldPoll && !document.hidden) this.refresh();
      }, POLL_INTERVAL_MS);
      this.unwatch = () => (removeListener(), clearInterval(timer));
      this.refresh();
    }
    return () => void (--this.watcherCount || this.unwatch());
  }

  /** Applies the project's listing, unless the run is watched and so has newer deltas. */
  applySummary({ root, states }: RunSummary, pending: Item[]): void {
    if (this.watcherCount && this.isLoaded) return;
    Object.assign(this, { root, states, pending });
  }

  readonly refresh = throttle(async () => {
    try {
      const tree = await this.callOperation('tree', { root_id: this.id, after: this.revision });
      this.errorMessage = null;
      this.isMissing = false;
      this.applyDelta(tree);
      if (tree.nodes.some(node => node.id === this.id)) this.refreshPlans();
    } catch (error) {
      this.errorMessage = getErrorMessage(error);
      this.isMissing = error instanceof RequestError && error.status < 500;
      this.changedNodes = [];
      this.notifyListeners();
    }
  }, 40);

  readonly refreshPlans = throttle(async () => {
    // An error here also affects `refresh`, which reports it.
    const plans = await this.callOperation('plan_state', {}).catch(() => this.plans);
    if (JSON.stringify(plans) === JSON.stringify(this.plans)) return;
    this.plans = plans;
    const workflows = [plans!.plan ?? [], plans!.teams].flat();
    const tracks = workflows.flatMap(workflow => workflow.phases).flatMap(phase => phase.tracks);
    this.tracks = new Map(tracks.map(track => [track.session_id ?? '', track]));
    this.changedNodes = [];
    this.notifyListeners();
  }, 200);

  /** Replaces all nodes with those of the kernel's snapshot. */
  restoreSnapshot(snapshot: Snapshot): void {
    const previousNodes = new Map(this.nodes);
    this.nodes.clear();
    this.childIds.clear();
    this.mergeTree(snapshot);
    this.changedNodes = snapshot.nodes.filter(
      node => node.parent_id && node.state !== (previousNodes.get(node.id) ?? node).state
    );
    this.states = snapshot.states;
    const sessionCount = Object.values(snapshot.states).reduce((sum, count) => sum + count, 0);
    this.omittedCount = sessionCount - Math.max(this.nodes.size - 1, 0);
    this.notifyListeners();
  }

  private applyDelta(tree: Tree): void {
    this.mergeTree(tree);
    this.states = countStates([...this.nodes.values()].filter(node => node.parent_id));
    this.notifyListeners();
  }

  private mergeTree({ nodes, pending, revision }: Tree): void {
    this.changedNodes = [];
    for (const node of nodes) {
      const existing = this.nodes.get(node.id);
      // A child that its own run reuses keeps its original node.
      if (existing && node.reused && !existing.reused) continue;
      if (existing && node.parent_id && existing.state !== node.state) this.changedNodes.push(node);
      if (!existing && node.parent_id) {
        if (!this.childIds.has(node.parent_id)) this.childIds.set(node.parent_id, []);
        this.childIds.get(node.parent_id)!.push(node.id);
      }
      this.nodes.set(node.id, node);
    }
    this.root = this.nodes.get(this.id) ?? this.root;
    this.pending = pending;
    this.revision = revision;
    this.isLoaded = true;
  }
}

export function countStates(nodes: Node[]): StateCounts {
  const stateCounts: StateCounts = {};
  for (const { state } of nodes) stateCounts[state] = (stateCounts[state] ?? 0) + 1;
  return stateCounts;
}
