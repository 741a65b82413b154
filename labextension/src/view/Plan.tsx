/** A run's plan and worker teams: phases, tracks and steps, with their reviews. */
import { useState } from 'preact/hooks';
import type {
  Finding,
  Operations,
  PhaseView,
  TrackView,
  WorkflowView
} from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { Badge, Button, Collapsible, Notice, Placeholder, Section, Text } from './components.tsx';
import { useControls } from './context.ts';
import { escapeControls, humanizeName, joinParts, sanitizeText } from './format.ts';
import { StatusIcon } from './icons.tsx';
import { DecisionControls } from './PendingCards.tsx';
import { Diff, PlanEditor } from './PlanText.tsx';
import { TeamView } from './Team.tsx';

/** The fields of `WorkflowView.plan` that the view reads. */
type PlanHeader = {
  task_summary?: string;
  feasibility?: { confidence: string; rationale: string };
};

export function Plans({ run }: { run: Run }) {
  const { plan, teams } = run.plans!;
  return (
    <>
      {plan && <WorkflowSection run={run} workflow={plan} isPlan />}
      {teams.map(team => (
        <WorkflowSection key={team.id} run={run} workflow={team} isPlan={false} />
      ))}
    </>
  );
}

function WorkflowSection(props: { run: Run; workflow: WorkflowView; isPlan: boolean }) {
  const { run, workflow, isPlan } = props;
  const { status, pending } = workflow;
  const plan: PlanHeader = workflow.plan;
  const [isEditing, setEditing] = useState(false);
  function createAction<Name extends keyof Operations>(
    operation: Name,
    request: Operations[Name]['request']
  ) {
    return async () => {
      await run.callOperation(operation, request);
      run.refreshPlans();
    };
  }
  const tracks = workflow.phases.flatMap(phase => phase.tracks);
  const hasFailures = tracks.some(track => track.status === 'failed' || track.status === 'blocked');
  const isRunning = status === 'running' || status === 'awaiting_coordinator';
  const isProposed = status === 'awaiting_approval';
  const isApproved = isPlan && !isProposed && status !== 'denied';
  if (isEditing)
    return <PlanEditor run={run} workflow={workflow} onClose={() => setEditing(false)} />;
  return (
    <div class="os-workflow">
      <div class="os-actions">
        <b>{isPlan ? `Version ${workflow.version}` : `Team ${sanitizeText(workflow.id)}`}</b>
        <Badge status={status} />
        <span class="os-spacer" />
        {isPlan && (status === 'approved' || status === 'stopped') && (
          <Button
            variant="primary"
            label="Run"
            action={createAction('run_plan', { wait: false })}
          />
        )}
        {isApproved && hasFailures && !isRunning && (
          <Button label="Retry" action={createAction('run_plan', { wait: false, retry: true })} />
        )}
        {isApproved && status === 'blocked' && !pending && (
          <Button label="Accept partial" action={createAction('accept_partial', {})} />
        )}
        {isRunning && (
          <Button label="Stop" action={createAction('stop_plan', { workflow: workflow.id })} />
        )}
        {isPlan && <Button label="Edit" action={() => setEditing(true)} />}
      </div>
      {plan.task_summary && <Text value={plan.task_summary} variant="prose" />}
      {plan.feasibility && (
        <div class="os-dim">
          Confidence {plan.feasibility.confidence}: {sanitizeText(plan.feasibility.rationale)}
        </div>
      )}
      {pending && (
        <div class="os-card" role="group" aria-label="Approval">
          <div class="os-text os-text-prose">{escapeControls(pending.title)}</div>
          {isProposed && workflow.version > 1 && workflow.diff && <Diff text={workflow.diff} />}
          <DecisionControls key={pending.id} run={run} item={pending} />
        </div>
      )}
      {workflow.reason && !pending && (
        <Notice status={status}>{sanitizeText(workflow.reason)}</Notice>
      )}
      {workflow.missing_outputs.length > 0 &&
        !isRunning &&
        !isProposed &&
        status !== 'approved' && (
          <Notice status="warning">
            Missing: {sanitizeText(workflow.missing_outputs.join(', '))}
          </Notice>
        )}
      {workflow.phases.map((phase, index) => (
        <PhaseSection key={phase.id} run={run} phase={phase} number={index + 1} />
      ))}
      <Collapsible
        key={`${isProposed}`}
        summary="The whole plan, with its code"
        defaultOpen={isProposed}
      >
        {() => <div class="os-text os-text-code">{escapeControls(workflow.text)}</div>}
      </Collapsible>
      {!isProposed && workflow.version > 1 && workflow.diff && (
        <Collapsible summary="What this version changed">
          {() => <Diff text={workflow.diff} />}
        </Collapsible>
      )}
    </div>
  );
}

function PhaseSection({ run, phase, number }: { run: Run; phase: PhaseView; number: number }) {
  const passedCount = phase.tracks.filter(track => track.status === 'passed').length;
  return (
    <div class="os-phase" role="group" aria-label={`Phase ${sanitizeText(phase.name)}`}>
      <div class="os-phase-head">
        <span class="os-number">{number}</span>
        <b class="os-name">{sanitizeText(phase.name)}</b>
        <span class="os-dim">
          {passedCount} of {phase.tracks.length} passed
        </span>
      </div>
      <div class="os-tracks">
        {phase.tracks.map(track => (
          <TrackCard key={track.id} run={run} track={track} />
        ))}
      </div>
      {phase.team && <TeamView team={phase.team} />}
      {phase.summary && (
        <Collapsible summary="Summary">
          {() => <Text value={phase.summary} variant="prose" />}
        </Collapsible>
      )}
    </div>
  );
}

function TrackCard({ run, track }: { run: Run; track: TrackView }) {
  const { openSession } = useControls();
  const name = sanitizeText(track.name);
  const childId = track.session_id !== run.id && track.session_id;
  const annotations = joinParts(
    track.role !== 'track' && track.role,
    track.owner === 'coordinator' && 'by the coordinator',
    !track.required && 'optional',
    track.needs.length && `needs ${track.needs.join(', ')}`
  );
  return (
    <div class="os-track" role="group" aria-label={`Track ${name}`} data-status={track.status}>
      <div class="os-track-head">
        {childId ? (
          <Button variant="link" label={name} action={() => openSession(run, childId)} />
        ) : (
          <b>{name}</b>
        )}
        <Badge status={track.status} />
      </div>
      {annotations && <div class="os-dim">{sanitizeText(annotations)}</div>}
      {track.steps.map(step => (
        <div key={step.id} class="os-step" title={sanitizeText(step.description)}>
          <span role="img" aria-label={step.status}>
            <StatusIcon status={step.status} />
          </span>
          <span>
            {sanitizeText(step.title)}
            {step.note && <span class="os-dim"> · {sanitizeText(step.note)}</span>}
          </span>
        </div>
      ))}
      {track.issues.map(issue => (
        <Notice status="error">{sanitizeText(issue)}</Notice>
      ))}
      {run.listUnresolvedFindings(track.session_id ?? '').map(finding => (
        <FindingView finding={finding} />
      ))}
    </div>
  );
}

function FindingView({ finding }: { finding: Finding }) {
  return (
    <Notice status={finding.resolved ? 'ok' : finding.severity}>
      <span>
        {sanitizeText(finding.message)}{' '}
        <span class="os-dim">({joinParts(finding.source, finding.resolved && 'resolved')})</span>
      </span>
    </Notice>
  );
}

export function Reviews({ track }: { track: TrackView }) {
  return (
    <>
      {track.reviews.map(({ verdict, corrected, findings }, index) => (
        <Section
          title={joinParts(
            `Round ${index + 1}`,
            verdict && humanizeName(verdict),
            corrected && 'sent back'
          )}
        >
          {findings.map(finding => (
            <FindingView finding={finding} />
          ))}
          {!findings.length && <Placeholder>No findings.</Placeholder>}
        </Section>
      ))}
    </>
  );
}
