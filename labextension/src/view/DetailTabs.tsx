/** The detail pane's tabs for a session's result and its metadata. */
import type { ResultInfo, Node, SessionDetail } from '../model/contracts.ts';
import type { SessionRef } from '../model/rows.ts';
import { hasEnded } from '../model/states.ts';
import { Fields, Notice, Placeholder, Section, Text } from './components.tsx';
import { joinParts, listUsageMetrics, sanitizeText } from './format.ts';
import { Traceback } from './Outputs.tsx';
import { Preview } from './Preview.tsx';

const MAX_PREVIEWS = 5;

/** Returns the frames and series that `structured_output` references with `$artifact` markers. */
function findTables({ structured_output: value, artifacts }: ResultInfo) {
  const text = JSON.stringify(value);
  return artifacts
    .filter(artifact => artifact.format === 'frame' || artifact.format === 'series')
    .map(artifact => ({ artifact, marker: JSON.stringify({ $artifact: artifact.filename }) }))
    .filter(({ marker }) => text.includes(marker))
    .slice(0, MAX_PREVIEWS)
    .map(({ artifact, marker }) => ({ artifact, isEntireValue: marker === text }));
}

export function ResultTab({ run, node, result }: SessionRef & { result: ResultInfo }) {
  if (!hasEnded(node.state)) return <Placeholder>It has not ended yet.</Placeholder>;
  const { structured_output: value, structured_output_origin: origin, error, response } = result;
  const satisfiesSchema = result.structured_output_satisfied;
  const tables = findTables(result);
  const heading = joinParts(
    'Structured result',
    origin === 'typed' ? 'typed, not computed' : origin,
    satisfiesSchema !== null && (satisfiesSchema ? 'fits its schema' : 'breaks its schema')
  );
  return (
    <>
      {error && (
        <Section title={node.state === 'cancelled' ? 'Reason' : 'Error'}>
          {node.state === 'cancelled' ? (
            <Text value={error} variant="prose" />
          ) : (
            <Traceback text={error} />
          )}
        </Section>
      )}
      {result.warnings.map(warning => (
        <Notice status="warning">{sanitizeText(warning)}</Notice>
      ))}
      {result.unsupported_numbers.length > 0 && (
        <Notice status="warning">
          Figures that match nothing it computed: {result.unsupported_numbers.join(', ')}
        </Notice>
      )}
      {value !== null && (
        <Section title={heading}>
          {!tables[0]?.isEntireValue && <Text value={JSON.stringify(value, null, 2)} />}
          {tables.map(({ artifact, isEntireValue }) => (
            <div key={artifact.id} class="os-artifact-body">
              {!isEntireValue && <div class="os-dim">{sanitizeText(artifact.filename)}</div>}
              <Preview run={run} artifact={artifact} />
            </div>
          ))}
        </Section>
      )}
      {response?.trim() && (
        <Section title={node.agent ? 'Response' : 'Printed'}>
          <Text value={response} variant={node.agent ? 'prose' : 'code'} />
        </Section>
      )}
      {!error && value === null && !response?.trim() && (
        <Placeholder>It gave no value or text.</Placeholder>
      )}
    </>
  );
}

export function MetadataTab({ node, detail }: { node: Node; detail: SessionDetail }) {
  const { kernel } = detail;
  const { mode, ...properties } = kernel?.confinement ?? {};
  const unconfined = Object.entries(properties).flatMap(([name, isEnforced]) =>
    isEnforced ? [] : [name]
  );
  const formatDateTime = (seconds: number | null) =>
    seconds && new Date(seconds * 1000).toLocaleString();
  const metadata = {
    id: node.id,
    run: node.parent_id && node.root_id,
    backend: node.backend,
    adapter: node.agent && node.adapter,
    model: node.model,
    profile: node.agent_profile,
    permission: node.permission_profile,
    confinement:
      mode && joinParts(mode, unconfined.length && `not confined: ${unconfined.join(', ')}`),
    placement: kernel?.placement,
    seed: node.seed?.toString(),
    usage: listUsageMetrics(node)
      .map(metric => metric.text)
      .join('\n'),
    created: formatDateTime(node.created),
    ended: formatDateTime(node.ended),
    restarts: node.restarts,
    'native thread': node.native_thread_id,
    capabilities: node.agent && detail.capabilities.join(', ')
  };
  const decidedItems = detail.items.filter(item => item.status !== 'pending');
  return (
    <>
      <Fields record={Object.fromEntries(Object.entries(metadata).filter(([, value]) => value))} />
      {detail.request && (
        <Section title="Request">
          <Fields record={detail.request} />
        </Section>
      )}
      {decidedItems.length > 0 && (
        <Section title="Decisions">
          {decidedItems.map(item => (
            <Notice key={item.id} status={/approved|answered/.test(item.status) ? 'ok' : 'denied'}>
              {sanitizeText(joinParts(item.title, item.status, item.answer, item.decided_through))}
            </Notice>
          ))}
        </Section>
      )}
    </>
  );
}
