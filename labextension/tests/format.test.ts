import assert from 'node:assert/strict';
import { test } from 'node:test';
import type { Node } from '../src/model/contracts.ts';
import * as format from '../src/view/format.ts';
import { buildNode } from './builders.ts';

const listUsageTexts = (fields: Partial<Node>) =>
  format.listUsageMetrics(buildNode(fields)).map(metric => metric.text);

test('sanitizeText removes ANSI sequences and escapes invisible characters', () => {
  assert.equal(format.sanitizeText('\x1b[1;31mred\x1b[0m\r\n\ta\u202eb'), 'red\n\ta\\u{202e}b');
});

test('escapeControls removes nothing', () => {
  assert.equal(format.escapeControls('\x1b[8mrm\r\u{e0041}'), '\\u{1b}[8mrm\\u{d}\\u{e0041}');
});

test('stringifyValue quotes no string, and returns no text for undefined', () => {
  assert.deepEqual(['a', null, undefined].map(format.stringifyValue), ['a', 'null', '']);
});

test('joinParts omits falsy parts', () => {
  assert.equal(format.joinParts('a', null, false, 0, '', 'b'), 'a · b');
});

test('formatCount uses the singular only for 1', () => {
  const texts = [0, 1, 2].map(count => format.formatCount(count, 'child', 'children'));
  assert.deepEqual(texts, ['0 children', '1 child', '2 children']);
});

test('formatStateCounts lists waiting states first and omits zeros', () => {
  const counts = { completed: 3, failed: 0, 'waiting-user': 2, 'waiting-permission': 1 };
  assert.equal(format.formatStateCounts(counts), '1 needs approval, 2 need you, 3 completed');
});

test('formatDuration uses at most two units', () => {
  const texts = [-1, 9.94, 59.9, 60, 61, 3600, 3725].map(format.formatDuration);
  assert.deepEqual(texts, ['0.0 s', '9.9 s', '59 s', '1 min', '1 min 1 s', '1 h', '1 h 2 min']);
});

test('formatElapsed shows tenths of a second only after the session has ended', context => {
  context.mock.timers.enable({ apis: ['Date'], now: 102_500 });
  assert.equal(format.formatElapsed(buildNode()), '');
  assert.equal(format.formatElapsed(buildNode({ started: 100 })), '2 s');
  assert.equal(format.formatElapsed(buildNode({ started: 103 })), '0 s');
  assert.equal(format.formatElapsed(buildNode({ started: 100, ended: 101.5 })), '1.5 s');
});

test('formatBytes uses binary units up to TiB', () => {
  const texts = [0, 1023, 1536, 2 ** 50].map(format.formatBytes);
  assert.deepEqual(texts, ['0 bytes', '1023 bytes', '1.5 KiB', '1024.0 TiB']);
});

test('only cost and tokens are listed without a budget', () => {
  const spent = { cost_usd: 0.004, tokens: 1500, turns: 3 };
  assert.deepEqual(listUsageTexts({ spent }), ['$0.0040', '1.5K tokens']);
  assert.deepEqual(listUsageTexts({ budget: { turns: 5 } }), ['0/5 turns']);
});

test('unreported usage is unknown or a lower bound, never zero', () => {
  const fields = { spent: { tokens: 20 }, budget: { cost_usd: 1 } };
  const texts = listUsageTexts({ ...fields, unreported: ['cost_usd', 'tokens'] });
  assert.deepEqual(texts, ['cost unknown/$1.00', '≥20 tokens']);
});

test("a running session's time is a lower bound", () => {
  const fields = { spent: { seconds: 30 }, budget: { seconds: 60 } };
  assert.deepEqual(listUsageTexts({ ...fields, state: 'running' }), ['≥30 s/1 min']);
  assert.deepEqual(listUsageTexts(fields), ['30 s/1 min']);
});

test('the primary metric is tokens until over a quarter of another budget is spent', () => {
  const getMetric = (turns: number) =>
    format.getPrimaryUsageMetric(buildNode({ spent: { tokens: 7, turns }, budget: { turns: 10 } }));
  assert.equal(getMetric(2)?.text, '7 tokens');
  assert.equal(getMetric(3)?.text, '3/10 turns');
  assert.equal(format.getPrimaryUsageMetric(buildNode()), undefined);
});
