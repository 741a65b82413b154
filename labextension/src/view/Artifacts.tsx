import { useState } from 'preact/hooks';
import type { ArtifactInfo, SessionDetail } from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { hasEnded } from '../model/states.ts';
import { Button, Collapsible, Placeholder, Section } from './components.tsx';
import { useControls } from './context.ts';
import { formatBytes, joinParts, sanitizeText } from './format.ts';
import { Icon } from './icons.tsx';
import { Lineage } from './Lineage.tsx';
import { Preview, getExtension } from './Preview.tsx';

const PAGE_SIZE = 100;

export function Artifacts({ run, detail }: { run: Run; detail: SessionDetail }) {
  const outputs = detail.result?.artifacts ?? [];
  const emptyMessage = hasEnded(detail.node.state)
    ? 'It left no files.'
    : 'Its files appear when it ends.';
  return (
    <>
      {outputs.length ? (
        <ArtifactList run={run} artifacts={outputs} expandedIndex={0} />
      ) : (
        <Placeholder>{emptyMessage}</Placeholder>
      )}
      {detail.inputs.length > 0 && (
        <Section title="Inputs">
          <ArtifactList run={run} artifacts={detail.inputs} expandedIndex={-1} />
        </Section>
      )}
    </>
  );
}

function ArtifactList({
  run,
  artifacts,
  expandedIndex
}: {
  run: Run;
  artifacts: ArtifactInfo[];
  expandedIndex: number;
}) {
  const [visibleCount, setVisibleCount] = useState(PAGE_SIZE);
  return (
    <div>
      {artifacts.slice(0, visibleCount).map((artifact, index) => (
        <ArtifactView
          key={artifact.id}
          {...{ run, artifact }}
          defaultOpen={index === expandedIndex}
        />
      ))}
      {artifacts.length > visibleCount && (
        <Button label="Show more" action={() => setVisibleCount(visibleCount + 5 * PAGE_SIZE)} />
      )}
    </div>
  );
}

function ArtifactView(props: { run: Run; artifact: ArtifactInfo; defaultOpen: boolean }) {
  const { run, artifact } = props;
  const { lab } = useControls();
  const [isOpen, setOpen] = useState(props.defaultOpen);
  const name = sanitizeText(artifact.name);
  const filename = artifact.filename.split('/').at(-1) + (artifact.kind === 'folder' ? '.tar' : '');
  return (
    <div class="os-artifact" role="group" aria-label={name}>
      <div class="os-artifact-head">
        <button type="button" aria-expanded={isOpen} title={name} onClick={() => setOpen(!isOpen)}>
          <Icon name="chevron" />
          <span class="os-name">{name}</span>
          <span class="os-dim">{formatBytes(artifact.size)}</span>
        </button>
        {lab && getExtension(artifact) === 'ipynb' && (
          <Button
            variant="icon"
            icon="notebook"
            label="Open this notebook"
            action={() => lab.openNotebook(run, artifact, artifact.name)}
          />
        )}
        {lab && (
          <Button
            variant="icon"
            icon="insert"
            label="Insert a cell that loads it"
            action={button => lab.insertLoadCell(run, artifact, button)}
          />
        )}
        <a
          class="os-button os-button-icon"
          href={run.server!.getDownloadUrl(run.project, artifact.id, filename)}
          download={filename}
          title="Download"
          aria-label="Download"
        >
          <Icon name="download" />
        </a>
      </div>
      {isOpen && (
        <div class="os-artifact-body">
          {artifact.description && <div class="os-dim">{sanitizeText(artifact.description)}</div>}
          <Preview run={run} artifact={artifact} />
          <div class="os-dim" title={`SHA-256 ${artifact.sha256}`}>
            {joinParts(
              artifact.origin,
              `version ${artifact.version}`,
              artifact.sha256.slice(0, 12)
            )}
          </div>
          <Collapsible summary="Where it came from">
            {() => <Lineage run={run} artifact={artifact} />}
          </Collapsible>
        </div>
      )}
    </div>
  );
}
