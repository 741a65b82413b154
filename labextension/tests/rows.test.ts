import assert from 'node:assert/strict';
import { test } from 'node:test';
import { RowBuilder, getRowKey, listPendingItems, type Filter } from '../src/model/rows.ts';
import type { Scope } from '../src/model/scope.ts';
import { buildProject, buildRun } from './builders.ts';

const SCOPE: Scope = { since: 10, until: 20, also: [], plan: false };

const createBuilder = (filter: Partial<Filter> = {}, expandedByKey = new Map<string, boolean>()) =>
  new RowBuilder({ text: '', state: 'all', ...filter }, expandedByKey);

/** Returns the name of each row, indented by one space per level. */
const listNames = ({ rows }: RowBuilder) =>
  rows.map(row => ' '.repeat(row.level - 1) + (row.session?.node ?? row.project!.summary).name);

const buildNestedRun = (waitingIds: string[] = []) =>
  buildRun(
    'root',
    [
      { id: 'first', backend: 'codex' },
      { id: 'second', state: 'running' },
      { id: 'nested', parent_id: 'second', state: 'failed', backend: 'codex' }
    ],
    { waitingIds }
  );

test('rows are in depth-first order and have their ARIA positions', () => {
  const builder = createBuilder().addRun(buildNestedRun(), null);
  assert.deepEqual(listNames(builder), ['root', ' first', ' second', '  nested']);
  const [root, first, second, nested] = builder.rows;
  assert.deepEqual([second.position, second.siblingCount, second.expanded], [2, 2, true]);
  assert.deepEqual([root.parent, first.parent, nested.parent], [null, root.key, second.key]);
  assert.equal(first.expanded, undefined);
});

test('a collapsed row hides its descendants unless a filter is active', () => {
  const run = buildNestedRun();
  const expandedByKey = new Map([[getRowKey(run, 'second'), false]]);
  const listVisible = (text: string) =>
    listNames(createBuilder({ text }, expandedByKey).addRun(run, null));
  assert.deepEqual(listVisible(''), ['root', ' first', ' second']);
  assert.deepEqual(listVisible('nested'), ['root', ' second', '  nested']);
});

test('a branch with a pending item precedes its siblings', () => {
  const builder = createBuilder().addRun(buildNestedRun(['nested']), null);
  assert.deepEqual(listNames(builder), ['root', ' second', '  nested', ' first']);
});

const FILTER_CASES: [Partial<Filter>, string[]][] = [
  [{ text: 'CODEX  fir' }, ['root', ' first']],
  [{ text: 'absent' }, []],
  [{ state: 'waiting' }, ['root', ' first']],
  [{ state: 'active' }, ['root', ' second']],
  [{ state: 'failed' }, ['root', ' second', '  nested']],
  [{ state: 'completed' }, ['root', ' first']],
  [{ state: 'completed', text: 'nested' }, []]
];
for (const [filter, expected] of FILTER_CASES) {
  test(`the filter ${JSON.stringify(filter)} selects its matches and their ancestors`, () => {
    assert.deepEqual(
      listNames(createBuilder(filter).addRun(buildNestedRun(['first']), null)),
      expected
    );
  });
}

test('a scope selects top-level children by creation time, id and plan role', () => {
  const run = buildRun('root', [
    { id: 'earlier', created: 9 },
    { id: 'track', created: 9, role: 'track' },
    { id: 'inside', created: 20 },
    { id: 'nested', created: 30, parent_id: 'inside' },
    { id: 'later', created: 21 }
  ]);
  const listScoped = (scope: Partial<Scope>) =>
    listNames(createBuilder().addRun(run, { ...SCOPE, ...scope }));
  assert.deepEqual(listScoped({}), ['inside', ' nested']);
  assert.deepEqual(listScoped({ until: null }), ['inside', ' nested', 'later']);
  assert.deepEqual(listScoped({ also: ['earlier'] }), ['earlier', 'inside', ' nested']);
  assert.deepEqual(listScoped({ plan: true }), ['track', 'inside', ' nested']);
});

test("a pending item is in the scope of its session's top-level ancestor", () => {
  const children = [
    { id: 'outside', created: 1 },
    { id: 'inside', created: 15 },
    { id: 'nested', created: 30, parent_id: 'inside' }
  ];
  const run = buildRun('root', children, { waitingIds: ['root', 'outside', 'nested'] });
  const listIds = (scope: Scope | null) =>
    listPendingItems(run, scope).map(item => item.session_id);
  assert.deepEqual(listIds(null), ['root', 'outside', 'nested']);
  assert.deepEqual(listIds(SCOPE), ['nested']);
  assert.deepEqual(listIds({ ...SCOPE, plan: true }), ['root', 'nested']);
});

test('runs are ordered pending, active, newest, and old finished runs start collapsed', () => {
  const runs = [
    buildRun('old', [{ id: 'a' }], { created: 3 }),
    buildRun('newest', [{ id: 'b' }], { created: 4 }),
    buildRun('active', [{ id: 'c', state: 'running' }], { created: 2 }),
    buildRun('waiting', [], { created: 1, waitingIds: ['waiting'] })
  ];
  const builder = createBuilder().addProjects([buildProject('only', runs)]);
  assert.deepEqual(listNames(builder), ['waiting', 'active', ' c', 'newest', ' b', 'old']);
  assert.deepEqual([...builder.requiredRuns], [runs[2], runs[1]]);
});

test('a run stays expanded after a newer run starts', () => {
  const expandedByKey = new Map<string, boolean>();
  const project = buildProject('only', [buildRun('old', [{ id: 'a' }])]);
  createBuilder({}, expandedByKey).addProjects([project]);
  project.runs!.push(buildRun('new', [], { created: 1 }));
  const builder = createBuilder({}, expandedByKey).addProjects([project]);
  assert.deepEqual(listNames(builder), ['new', 'old', ' a']);
});

test('a filter searches the children of only the 50 newest runs', () => {
  const runs = Array.from({ length: 51 }, (_, index) =>
    buildRun(`run-${index}`, [{ id: 'needle' }], { created: index })
  );
  const builder = createBuilder({ text: 'needle' }).addProjects([buildProject('only', runs)]);
  assert.equal(builder.rows.length, 100);
  assert.equal(builder.requiredRuns.has(runs[0]), false);
});

test('projects with pending items come first, and only requested projects are expanded', () => {
  const idle = buildProject('idle', [buildRun('hidden', [])]);
  const urgent = buildProject('urgent', [buildRun('root', [], { waitingIds: ['root'] })]);
  urgent.isRequested = true;
  const builder = createBuilder().addProjects([idle, urgent]);
  assert.deepEqual(listNames(builder), ['urgent', ' root', 'idle']);
});
