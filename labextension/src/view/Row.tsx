import type { Project } from '../model/catalog.ts';
import type { Row, SessionRef } from '../model/rows.ts';
import { StateBar } from './components.tsx';
import { useControls } from './context.ts';
import {
  STATE_LABELS,
  formatBackend,
  formatCount,
  formatElapsed,
  formatStateCounts,
  formatTimestamp,
  getPrimaryUsageMetric,
  humanizeName,
  joinParts,
  sanitizeText
} from './format.ts';
import { Icon, StatusIcon } from './icons.tsx';

const withoutPropagation = (action: () => void) => (event: MouseEvent) => {
  event.stopPropagation();
  action();
};

export function RowContent({ row, onToggle }: { row: Row; onToggle(): void }) {
  const { session, project } = row;
  const isExpandable = row.expanded !== undefined;
  return (
    <>
      <span class="os-twisty" onClick={isExpandable ? withoutPropagation(onToggle) : undefined}>
        {isExpandable && <Icon name="chevron" />}
      </span>
      {project && <ProjectCells project={project} />}
      {session &&
        (session.node.parent_id ? <ChildCells {...session} /> : <RootCells {...session} />)}
      {session && <StopButton {...session} />}
    </>
  );
}

function Name({ name, title }: { name: string; title?: string | null }) {
  return (
    <span class="os-name" title={sanitizeText([name, title].filter(Boolean).join('\n'))}>
      {sanitizeText(name)}
    </span>
  );
}

function ProjectCells({
  project: { summary, runs, errorMessage, isRequested }
}: {
  project: Project;
}) {
  const runCountText = runs ? formatCount(runs.length, 'run') : isRequested && 'loading…';
  return (
    <>
      <Icon name="folder" />
      <span class="os-title os-strong">
        <Name name={summary.name} title={summary.path} />
      </span>
      <span class="os-facts os-facts-run" title={errorMessage ?? undefined}>
        <span>
          {errorMessage ??
            joinParts(summary.folder !== summary.name && summary.folder, runCountText)}
        </span>
      </span>
    </>
  );
}

function RootCells({ run, node }: SessionRef) {
  const kind = node.kind as 'notebook' | 'script' | 'coordinator';
  const waitingLabel = run.pending.some(item => item.session_id === run.id) && 'needs you';
  const usage = getPrimaryUsageMetric(node)?.text;
  const statusText = joinParts(waitingLabel, formatStateCounts(run.states), usage);
  return (
    <>
      <Icon name={waitingLabel ? 'waiting' : kind} />
      <span class="os-title os-strong">
        <Name name={node.name} />
        <span class="os-tag os-kind">{kind}</span>
      </span>
      <span class="os-facts os-facts-run" title={statusText}>
        <StateBar stateCounts={run.states} />
        <span>{statusText}</span>
      </span>
      <span class="os-time">{formatTimestamp(node.created)}</span>
    </>
  );
}

function ChildCells({ run, node }: SessionRef) {
  const usage = getPrimaryUsageMetric(node);
  const findingCount = run.listUnresolvedFindings(node.id).length;
  const cause = node.state === 'failed' && node.failure !== 'error' && node.failure;
  const backendText = sanitizeText(formatBackend(node));
  return (
    <>
      <StatusIcon status={node.state} />
      <span class="os-title">
        <Name name={node.name} title={node.task_preview} />
        {node.reused && <span class="os-tag">reused</span>}
        {node.attempt > 1 && <span class="os-tag">attempt {node.attempt}</span>}
        {node.permission_profile !== 'workspace' && (
          <span class="os-tag">{humanizeName(node.permission_profile)}</span>
        )}
        {findingCount > 0 && (
          <Counter icon="flag" label={formatCount(findingCount, 'finding')} count={findingCount} />
        )}
      </span>
      <span class="os-facts">
        <span class="os-state">
          {STATE_LABELS[node.state]}
          {cause && ` (${humanizeName(cause)})`}
        </span>
        <span class="os-driver" title={backendText}>
          {backendText}
        </span>
        <span class="os-usage" title={usage?.text}>
          {usage?.text}
          {usage?.budgetFraction != null && (
            <span class="os-meter" style={{ '--share': Math.min(usage.budgetFraction, 1) }} />
          )}
        </span>
      </span>
      <span class="os-artifacts">
        {node.artifact_count > 0 && (
          <Counter
            icon="file"
            label={formatCount(node.artifact_count, 'artifact')}
            count={node.artifact_count}
          />
        )}
      </span>
      <span class="os-time">{formatElapsed(node)}</span>
    </>
  );
}

function Counter({ icon, label, count }: { icon: 'file' | 'flag'; label: string; count: number }) {
  return (
    <span class="os-counter" role="img" aria-label={label} title={label}>
      <Icon name={icon} />
      {count.toLocaleString()}
    </span>
  );
}

function StopButton(session: SessionRef) {
  const { requestStop } = useControls();
  if (!session.run.server || !session.run.isActive(session.node)) return null;
  return (
    <button
      type="button"
      class="os-button os-button-icon os-stop"
      tabIndex={-1}
      title="Stop (Delete)"
      aria-label={`Stop ${sanitizeText(session.node.name)}`}
      onClick={event => withoutPropagation(() => event.detail > 1 || requestStop(session))(event)}
    >
      <Icon name="stop" />
    </button>
  );
}
