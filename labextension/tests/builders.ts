import { Project, type Catalog } from '../src/model/catalog.ts';
import type { Item, Node } from '../src/model/contracts.ts';
import { Run, countStates } from '../src/model/run.ts';

/** Sets only the fields that rows and formatters read. */
export function buildNode(fields: Partial<Node> = {}): Node {
  const defaults: Partial<Node> = {
    name: fields.id,
    state: 'completed',
    created: 0,
    started: null,
    ended: null,
    spent: {},
    budget: {},
    unreported: []
  };
  return { ...defaults, ...fields } as Node;
}

interface RunOptions {
  created?: number;
  /** The sessions that have a pending item. */
  waitingIds?: string[];
}

/** A child without a `parent_id` is a child of the root `id`. */
export function buildRun(id: string, children: Partial<Node>[], options: RunOptions = {}): Run {
  const { created = 0, waitingIds = [] } = options;
  const nodes = children.map(fields => buildNode({ parent_id: id, ...fields }));
  const run = new Run(null, '/project', id);
  run.restoreSnapshot({
    nodes: [buildNode({ id, parent_id: null, created }), ...nodes],
    pending: waitingIds.map(session_id => ({ root_id: id, session_id, created }) as Item),
    states: countStates(nodes),
    revision: 1
  });
  return run;
}

export function buildProject(name: string, runs: Run[]): Project {
  const summary = { name, path: `/${name}`, folder: name, changed: 0, live: true };
  const project = new Project(summary, {} as Catalog);
  project.runs = runs;
  project.pending = runs.flatMap(run => run.pending);
  return project;
}
