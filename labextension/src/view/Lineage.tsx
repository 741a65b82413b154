/** An artifact's lineage: the session that produced it and, recursively, its inputs. */
import type { ArtifactInfo, Manifest } from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { Button, Collapsible, Notice, Placeholder, Text } from './components.tsx';
import { useControls, useFetch } from './context.ts';
import { joinParts, sanitizeText } from './format.ts';

const MAX_INPUTS = 200;
const ORIGIN_LABELS: Record<ArtifactInfo['origin'], string> = {
  added: 'Handed over by',
  frozen: 'A value frozen by',
  module: 'A module of',
  computed: 'Computed by',
  authored: 'Written directly by',
  record: 'The record of'
};

export function Lineage({ run, artifact }: { run: Run; artifact: ArtifactInfo }) {
  const { value, errorMessage } = useFetch(
    () => run.callOperation('why', { artifact: artifact.id }),
    [artifact.id]
  );
  if (errorMessage) return <Notice status="warning">{sanitizeText(errorMessage)}</Notice>;
  if (!value) return <Placeholder>Loading…</Placeholder>;
  return <LineageNode run={run} manifest={value.manifest} id={artifact.id} />;
}

function LineageNode({ run, manifest, id }: { run: Run; manifest: Manifest; id: string }) {
  const { openSession } = useControls();
  const findArtifact = (targetId: string) =>
    manifest.artifacts.find(candidate => candidate.id === targetId);
  const findSession = (targetId: string) =>
    manifest.sessions.find(candidate => candidate.id === targetId);
  const record = findArtifact(id);
  const session = record && findSession(record.session);
  if (!record || !session) return <Placeholder>Nothing more is on record.</Placeholder>;
  const name = sanitizeText(session.name);
  const step = session.steps.find(
    candidate => candidate.number !== null && candidate.number === record.cell
  );
  const source = step && 'source' in step && step.source;
  const annotations = joinParts(
    session.model,
    record.seed !== null && `seed ${record.seed}`,
    record.stale && 'stale'
  );
  const sources = record.sources.map(
    ({ reference }) => (findArtifact(reference) ?? findSession(reference))?.name ?? reference
  );
  return (
    <div class="os-source">
      <div>
        {ORIGIN_LABELS[record.origin]}{' '}
        {run.nodes.has(session.id) ? (
          <Button variant="link" label={name} action={() => openSession(run, session.id)} />
        ) : (
          name
        )}
        {annotations && <span class="os-dim"> · {sanitizeText(annotations)}</span>}
      </div>
      {sources.length > 0 && <div>It may come from {sanitizeText(sources.join(', '))}</div>}
      {source && <Collapsible summary="The cell">{() => <Text value={source} />}</Collapsible>}
      {record.inputs.slice(0, MAX_INPUTS).map(input => (
        <Collapsible
          key={input}
          summary={`Input ${sanitizeText(findArtifact(input)?.name ?? input)}`}
        >
          {() => <LineageNode run={run} manifest={manifest} id={input} />}
        </Collapsible>
      ))}
      {record.inputs.length > MAX_INPUTS && (
        <div>
          <code>osorch why {id}</code> lists all {record.inputs.length.toLocaleString()} inputs.
        </div>
      )}
    </div>
  );
}
