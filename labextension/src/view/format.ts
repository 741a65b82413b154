import type { Node, State } from '../model/contracts.ts';
import type { StateCounts } from '../model/states.ts';

export const STATE_LABELS: Record<State, string> = {
  'waiting-permission': 'needs approval',
  'waiting-user': 'needs you',
  running: 'running',
  dispatching: 'starting',
  created: 'queued',
  completed: 'completed',
  failed: 'failed',
  cancelled: 'cancelled'
};

/** Removes ANSI escape sequences and CRLF line endings, then applies `escapeControls`. */
export function sanitizeText(text: string): string {
  return escapeControls(text.replace(/\x1b\[[0-9;]*[A-Za-z]/g, '').replaceAll('\r\n', '\n'));
}

/**
 * Escapes the characters that can hide or reorder text. It removes nothing, so it suits text that
 * the user must approve.
 */
export function escapeControls(text: string): string {
  return text.replace(
    /[\0-\x08\x0b-\x1f\x7f-\x9f\u200b\u202a-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu,
    character => `\\u{${character.codePointAt(0)!.toString(16)}}`
  );
}

export const stringifyValue = (value: unknown): string =>
  typeof value === 'string' ? value : (JSON.stringify(value, null, 2) ?? '');

export const humanizeName = (name: string): string => name.replace(/[_-]/g, ' ');

export const formatCount = (count: number, singular: string, plural = `${singular}s`): string =>
  `${count.toLocaleString()} ${count === 1 ? singular : plural}`;

export const joinParts = (...parts: unknown[]): string => parts.filter(Boolean).join(' · ');

export function formatStateCounts(stateCounts: StateCounts): string {
  const states = (Object.keys(STATE_LABELS) as State[]).filter(state => stateCounts[state]);
  const getLabel = (state: State) =>
    STATE_LABELS[state].replace('needs', stateCounts[state] === 1 ? 'needs' : 'need');
  return states
    .map(state => `${stateCounts[state]!.toLocaleString()} ${getLabel(state)}`)
    .join(', ');
}

export function formatDuration(seconds: number): string {
  if (seconds < 10) return `${Math.max(seconds, 0).toFixed(1)} s`;
  const wholeSeconds = Math.floor(seconds);
  const minutes = Math.floor(wholeSeconds / 60);
  if (!minutes) return `${wholeSeconds} s`;
  const formatRemainder = (amount: number, unit: string) =>
    amount % 60 ? ` ${amount % 60} ${unit}` : '';
  return minutes < 60
    ? `${minutes} min${formatRemainder(wholeSeconds, 's')}`
    : `${Math.floor(minutes / 60)} h${formatRemainder(minutes, 'min')}`;
}

export function formatElapsed({ started, ended }: Node): string {
  if (started === null) return '';
  const seconds = (ended ?? Date.now() / 1000) - started;
  return ended === null && seconds < 10
    ? `${Math.max(0, Math.floor(seconds))} s`
    : formatDuration(seconds);
}

const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { timeStyle: 'short' });
const DATE_FORMAT = new Intl.DateTimeFormat(undefined, { month: 'short', day: 'numeric' });
const COMPACT_FORMAT = new Intl.NumberFormat('en', {
  notation: 'compact',
  maximumFractionDigits: 1
});

export function formatTimestamp(time: number): string {
  const date = new Date(time * 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  return (isToday ? TIME_FORMAT : DATE_FORMAT).format(date);
}

export function formatBytes(bytes: number): string {
  const exponent = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  const unit = ['bytes', 'KiB', 'MiB', 'GiB', 'TiB'][exponent];
  return `${(bytes / 1024 ** exponent).toFixed(exponent ? 1 : 0)} ${unit}`;
}

export const formatBackend = (node: Node): string =>
  joinParts(node.role, node.agent_profile, node.backend, node.model);

export interface UsageMetric {
  text: string;
  /** Null if there is no budget, or the usage is unknown. */
  budgetFraction: number | null;
  /** A row displays only the metric with the highest priority. */
  priority: number;
}

const METRICS: [name: string, unit: string, formatAmount: (amount: number) => string][] = [
  ['cost_usd', '', amount => `$${amount.toFixed(amount && amount < 0.01 ? 4 : 2)}`],
  ['tokens', ' tokens', COMPACT_FORMAT.format],
  ['turns', ' turns', String],
  ['seconds', '', formatDuration],
  ['children', ' children', String]
];

/** Returns usage against budget. An amount that a backend did not report is never shown as zero. */
export function listUsageMetrics(node: Node): UsageMetric[] {
  return METRICS.flatMap(([name, unit, formatAmount]): UsageMetric[] => {
    const spent = node.spent[name] ?? 0;
    const budget = node.budget[name];
    const isPartial = node.unreported.includes(name);
    const isMetered = name === 'cost_usd' || name === 'tokens';
    if (budget === undefined && !(isMetered && (spent || isPartial))) return [];
    const budgetSuffix = budget === undefined ? '' : `/${formatAmount(budget)}`;
    if (isPartial && !spent) {
      const text = `${unit.trim() || 'cost'} unknown${budgetSuffix}`;
      return [{ text, budgetFraction: null, priority: -1 }];
    }
    // The host saves working time only periodically.
    const isStale = name === 'seconds' && node.state === 'running';
    const text = `${isPartial || isStale ? '≥' : ''}${formatAmount(spent)}${budgetSuffix}${unit}`;
    const budgetFraction = budget ? spent / budget : null;
    const priority = (budgetFraction ?? 0) + (isMetered && spent ? 0.25 : 0);
    return [{ text, budgetFraction, priority }];
  });
}

/** Returns the metric with the largest budget fraction, with a bias towards cost and tokens. */
export function getPrimaryUsageMetric(node: Node): UsageMetric | undefined {
  return listUsageMetrics(node).sort((a, b) => b.priority - a.priority)[0];
}
