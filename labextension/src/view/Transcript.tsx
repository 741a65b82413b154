/** A session's transcript, updated while it runs. */
import { useLayoutEffect, useMemo, useRef, useState } from 'preact/hooks';
import type { Cell, Transcript } from '../model/contracts.ts';
import type { SessionRef } from '../model/rows.ts';
import type { Run } from '../model/run.ts';
import { getErrorMessage, throttle } from '../model/utils.ts';
import { Button, Collapsible, Fields, Notice, Placeholder, Text } from './components.tsx';
import { useControls, useForceUpdate } from './context.ts';
import { formatCount, formatDuration, humanizeName, joinParts, sanitizeText } from './format.ts';
import { StatusIcon } from './icons.tsx';
import { CellOutput, Traceback, type Output } from './Outputs.tsx';

type Entry = Transcript['entries'][number];
/** An entry for a backend's event, whose `data` is untyped. */
type BackendEntry = Exclude<Entry, { kind: Exclude<Entry['kind'], 'tool_end'> }>;

const PAGE_SIZE = 200;
const MAX_CHILD_LINKS = 12;
const HIDDEN_KINDS = new Set<Entry['kind']>([
  'usage',
  'tool_update',
  'tool_end',
  'completed',
  'kernel',
  'awaited'
]);
const AUTOSCROLL_THRESHOLD = 40;

class TranscriptLoader {
  entries: Entry[] = [];
  runningCell: Cell | null = null;
  errorMessage: string | null = null;
  isLoaded = false;
  /** The limit rises only on request, so that a very long transcript does not fill the page. */
  maxEntries = 5 * PAGE_SIZE;
  hasMore = false;
  private run: Run;
  private session: string;
  private native: boolean;
  private onChange: () => void;

  constructor(run: Run, session: string, native: boolean, onChange: () => void) {
    this.run = run;
    this.session = session;
    this.native = native;
    this.onChange = onChange;
  }

  readonly refresh = throttle(async () => {
    const { session, native } = this;
    try {
      do {
        const start = this.entries.length;
        if (start >= this.maxEntries && this.hasMore) break;
        const request = { session, native, start, limit: PAGE_SIZE };
        const page = await this.run.callOperation('transcript', request);
        this.entries.push(...page.entries);
        this.runningCell = page.running_cell;
        this.hasMore = page.more;
        this.errorMessage = null;
      } while (this.hasMore);
    } catch (error) {
      this.errorMessage = getErrorMessage(error);
    }
    this.isLoaded = true;
    this.onChange();
  }, 100);
}

export function Activity({ run, node, tick }: SessionRef & { tick: number }) {
  const [isNative, setNative] = useState(false);
  const [, forceUpdate] = useForceUpdate();
  const loader = useMemo(
    () => new TranscriptLoader(run, node.id, isNative, forceUpdate),
    [isNative]
  );
  useLayoutEffect(() => void loader.refresh(), [loader, tick, node.revision]);

  // Scroll to new entries only if the pane was already scrolled to its end.
  const element = useRef<HTMLDivElement>(null);
  const pane = element.current?.parentElement;
  const isAtEnd =
    !pane || pane.scrollHeight - pane.scrollTop - pane.clientHeight < AUTOSCROLL_THRESHOLD;
  useLayoutEffect(() => {
    if (pane && isAtEnd && run.isActive(node)) pane.scrollTop = pane.scrollHeight;
  });

  const toolEnds = new Map(
    loader.entries.flatMap(entry => (entry.kind === 'tool_end' ? [[entry.data.id, entry]] : []))
  );
  const visibleEntries = loader.entries.filter(entry =>
    isNative ? entry.native : !HIDDEN_KINDS.has(entry.kind)
  );
  return (
    <div ref={element} class="os-transcript">
      {node.agent && (
        <label class="os-toggle">
          <input type="checkbox" checked={isNative} onChange={() => setNative(!isNative)} />
          The backend's own transcript
        </label>
      )}
      {loader.errorMessage && <Notice status="warning">{sanitizeText(loader.errorMessage)}</Notice>}
      {visibleEntries.map(entry =>
        isNative ? (
          <Collapsible key={entry.number} summary={`${entry.number} · ${humanizeName(entry.kind)}`}>
            {() => <Text value={entry.native} />}
          </Collapsible>
        ) : (
          <EntryView
            key={entry.number}
            {...{ run, node, entry }}
            toolEnd={entry.kind === 'tool_start' ? toolEnds.get(entry.data.id) : undefined}
          />
        )
      )}
      {loader.hasMore && loader.entries.length >= loader.maxEntries && (
        <Button
          label="Show later steps"
          action={() => ((loader.maxEntries += 5 * PAGE_SIZE), loader.refresh())}
        />
      )}
      {loader.runningCell && !loader.hasMore && !isNative && (
        <CellView cell={loader.runningCell} isRunning />
      )}
      {!visibleEntries.length && !loader.runningCell && (
        <Placeholder>{loader.isLoaded ? 'Nothing has happened yet.' : 'Loading…'}</Placeholder>
      )}
    </div>
  );
}

type EntryProps = SessionRef & { entry: Entry; toolEnd?: BackendEntry };

function EntryView({ run, node, entry, toolEnd }: EntryProps) {
  const { openSession } = useControls();
  const { kind, data, text } = entry;
  const renderMessage = (heading: string, value: unknown = text, variant = 'prose') => (
    <div class={`os-said os-said-${kind}`}>
      <div class="os-heading">{sanitizeText(heading)}</div>
      <Text value={value} variant={variant} />
    </div>
  );
  switch (kind) {
    case 'cell':
      return <CellView cell={data} />;
    case 'message':
      return renderMessage('Agent');
    case 'note':
      return renderMessage(
        'sender_name' in data && data.sender_name ? `From ${data.sender_name}` : 'Decision'
      );
    case 'result':
      return renderMessage(joinParts('Submitted', data.origin), text, 'code');
    case 'warning':
    case 'error':
      return <Notice status={kind}>{sanitizeText(text ?? kind)}</Notice>;
    case 'prompt':
    case 'reasoning':
    case 'plan':
      return (
        <Collapsible summary={joinParts(kind[0].toUpperCase() + kind.slice(1), data.reason)}>
          {() => <Text value={text ?? data} variant="prose" />}
        </Collapsible>
      );
    case 'tool_start': {
      const pendingStatus = run.isActive(node) ? 'running' : 'cancelled';
      const status = toolEnd ? String(toolEnd.data.status ?? 'completed') : pendingStatus;
      const summary = (
        <>
          <StatusIcon status={status} />
          <code>{sanitizeText(String(data.name ?? 'tool'))}</code>
          {status !== 'completed' && humanizeName(status)}
        </>
      );
      const fields = {
        input: data.input,
        ...(toolEnd && { output: toolEnd.data.output ?? toolEnd.text })
      };
      return <Collapsible summary={summary}>{() => <Fields record={fields} />}</Collapsible>;
    }
    case 'permission':
      return (
        <Collapsible summary={sanitizeText(joinParts(data.allowed ? 'Allowed' : 'Refused', text))}>
          {() => <Fields record={(data.action ?? {}) as Record<string, unknown>} />}
        </Collapsible>
      );
    case 'delegated': {
      const { children } = data;
      return (
        <div class="os-links">
          <span class="os-dim">Delegated {formatCount(children.length, 'child', 'children')}</span>
          {children.slice(0, MAX_CHILD_LINKS).map(id => (
            <Button
              variant="link"
              label={sanitizeText(run.nodes.get(id)?.name ?? id)}
              action={() => openSession(run, id)}
            />
          ))}
        </div>
      );
    }
    case 'authored':
    case 'input': {
      const verb = kind === 'input' ? 'Received' : data.artifact_id ? 'Wrote' : 'Removed';
      return (
        <div class="os-dim">
          {verb} <code>{sanitizeText(data.filename)}</code>
        </div>
      );
    }
    default:
      return renderMessage(humanizeName(kind), text ?? data);
  }
}

function CellView({ cell, isRunning }: { cell: Cell; isRunning?: boolean }) {
  const hasTraceback = cell.outputs.some(output => output.output_type === 'error');
  const outputs = cell.outputs.filter(output => output.output_type !== 'error' || !cell.error);
  const status = isRunning ? 'running' : cell.status;
  return (
    <div class="os-cell">
      <div class="os-cell-head">
        <StatusIcon status={status} />
        {joinParts(
          `Cell ${cell.execution_count ?? ''}`,
          status !== 'ok' && status,
          !isRunning && formatDuration(cell.seconds)
        )}
      </div>
      <Text value={cell.source} />
      {outputs.map((output, index) => (
        <CellOutput key={index} output={output as Output} />
      ))}
      {cell.error &&
        (hasTraceback ? (
          <Traceback text={cell.error} />
        ) : (
          <Text value={cell.error} variant="plain" />
        ))}
      {cell.truncated && <div class="os-cell-foot">Some output was left out.</div>}
      {cell.files.length > 0 && (
        <div class="os-cell-foot">Wrote {sanitizeText(cell.files.slice(0, 20).join(', '))}</div>
      )}
    </div>
  );
}
