/** The pane that displays the selected session. */
import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { SessionDetail } from '../model/contracts.ts';
import type { SessionRef } from '../model/rows.ts';
import { hasEnded } from '../model/states.ts';
import { Artifacts } from './Artifacts.tsx';
import { Badge, Button, Composer, Notice, Placeholder } from './components.tsx';
import { useClockTick, useControls, useFetch } from './context.ts';
import { MetadataTab, ResultTab } from './DetailTabs.tsx';
import {
  STATE_LABELS,
  formatBackend,
  formatDuration,
  formatElapsed,
  formatStateCounts,
  joinParts,
  sanitizeText
} from './format.ts';
import { Plans, Reviews } from './Plan.tsx';
import { Activity } from './Transcript.tsx';

const IDLE_WARNING_SECONDS = 120;
const TICKS_PER_FETCH = 5;

interface Props extends SessionRef {
  id: string;
  isSplit: boolean;
  autoFocus: boolean;
  openExportDialog(session: SessionRef): void;
  onClose(): void;
}

export function DetailPane({
  run,
  node,
  id,
  isSplit,
  autoFocus,
  openExportDialog,
  onClose
}: Props) {
  const { lab, requestStop } = useControls();
  const element = useRef<HTMLDivElement>(null);
  const isChild = !!node.parent_id;
  const isActive = run.isActive(node);
  const tick = useClockTick(isChild && node.state === 'running');
  const { value: detail, errorMessage } = useFetch(
    () => run.callOperation('show', { session: node.id }),
    [isChild ? node.revision : isActive, Math.floor(tick / TICKS_PER_FETCH)]
  );
  useLayoutEffect(() => void (autoFocus && element.current!.focus({ preventScroll: true })), []);

  const result = detail?.result;
  const track = run.getTrack(node.id);
  const withDetail = (renderTab: (sessionDetail: SessionDetail) => ComponentChildren) => () =>
    detail ? renderTab(detail) : <Placeholder>Loading…</Placeholder>;
  const tabs: Record<string, false | (() => ComponentChildren)> = {
    Plan: !isChild && run.hasPlans && (() => <Plans run={run} />),
    Result:
      isChild &&
      withDetail(sessionDetail => <ResultTab {...{ run, node }} result={sessionDetail.result!} />),
    Activity: () => <Activity run={run} node={node} tick={tick} />,
    Artifacts:
      isChild && withDetail(sessionDetail => <Artifacts run={run} detail={sessionDetail} />),
    Review: !!track?.reviews.length && (() => <Reviews track={track} />),
    Details: withDetail(sessionDetail => <MetadataTab node={node} detail={sessionDetail} />)
  };
  const tabNames = Object.keys(tabs).filter(name => tabs[name]);
  const [selectedTab, selectTab] = useState(isChild ? (isActive ? 'Activity' : 'Result') : 'Plan');
  const currentTab = tabNames.includes(selectedTab) ? selectedTab : tabNames.at(-1)!;
  const badgeCounts: Record<string, number> = {
    Artifacts: node.artifact_count,
    Review: run.listUnresolvedFindings(node.id).length
  };

  function onTabKey(event: KeyboardEvent) {
    const index = tabNames.indexOf(currentTab);
    const indexByKey: Record<string, number> = {
      ArrowRight: index + 1,
      ArrowLeft: index - 1,
      Home: 0,
      End: -1
    };
    if (!(event.key in indexByKey)) return;
    event.preventDefault();
    const nextIndex = (indexByKey[event.key] + tabNames.length) % tabNames.length;
    selectTab(tabNames[nextIndex]);
    ((event.currentTarget as HTMLElement).children[nextIndex] as HTMLElement).focus();
  }

  async function sendMessage(message: string) {
    return (await run.callOperation('send_message', { target: node.id, message })).note;
  }

  const name = sanitizeText(node.name);
  const idleSeconds = node.state === 'running' && (detail?.idle_seconds ?? 0);
  return (
    <div ref={element} class="os-detail" role="group" aria-label={`Session ${name}`} tabIndex={-1}>
      <div class="os-detail-head">
        {!isSplit && (
          <Button variant="icon" icon="back" label="Back to the tree" action={onClose} />
        )}
        <b class="os-name" title={name}>
          {name}
        </b>
        {isActive && (
          <Button
            variant="icon"
            icon="stop"
            label="Stop"
            action={() => requestStop({ run, node })}
          />
        )}
        {lab && result?.notebook && (
          <Button
            variant="icon"
            icon="notebook"
            label="Open its notebook"
            action={() => lab.openNotebook(run, result.notebook!, node.name)}
          />
        )}
        {!(isChild && isActive) && (
          <Button
            variant="icon"
            icon="export"
            label="Export"
            action={() => openExportDialog({ run, node })}
          />
        )}
        {isSplit && <Button variant="icon" icon="close" label="Close" action={onClose} />}
      </div>
      <div class="os-detail-facts">
        {isChild && <Badge status={node.state} label={STATE_LABELS[node.state]} />}
        <span class="os-dim">
          {isChild
            ? sanitizeText(joinParts(formatBackend(node), formatElapsed(node)))
            : joinParts(`${node.kind} run`, formatStateCounts(run.states))}
        </span>
      </div>
      {errorMessage && <Notice status="warning">{sanitizeText(errorMessage)}</Notice>}
      {idleSeconds !== false && idleSeconds > IDLE_WARNING_SECONDS && (
        <Notice status="warning">
          It has shown no activity for {formatDuration(idleSeconds)}.
        </Notice>
      )}
      <div class="os-tabs" role="tablist" aria-label="Parts of the session" onKeyDown={onTabKey}>
        {tabNames.map(tab => (
          <button
            key={tab}
            type="button"
            role="tab"
            id={`${id}-${tab}`}
            aria-selected={tab === currentTab}
            tabIndex={tab === currentTab ? 0 : -1}
            onClick={() => selectTab(tab)}
          >
            {tab}
            {badgeCounts[tab] > 0 && (
              <span class="os-tag">{badgeCounts[tab].toLocaleString()}</span>
            )}
          </button>
        ))}
      </div>
      <div
        key={currentTab}
        class="os-scroll os-tab"
        role="tabpanel"
        aria-labelledby={`${id}-${currentTab}`}
        tabIndex={0}
      >
        {(tabs[currentTab] as () => ComponentChildren)()}
      </div>
      {isChild && (isActive || (node.agent && node.started !== null)) && (
        <Composer
          label={hasEnded(node.state) ? 'Message to resume' : 'Message'}
          submitLabel="Send"
          onSubmit={sendMessage}
        />
      )}
    </div>
  );
}
