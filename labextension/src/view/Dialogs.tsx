/** The dialogs that confirm a stop or an export. */
import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import type { StopChild } from '../model/contracts.ts';
import type { SessionRef } from '../model/rows.ts';
import { countUnfinished, hasEnded } from '../model/states.ts';
import { Button, Composer } from './components.tsx';
import { useControls } from './context.ts';
import { formatCount, sanitizeText } from './format.ts';

type Props = SessionRef & { onClose(): void };

type DescendantPolicy = StopChild['descendants'];
type StopOption = [policy: DescendantPolicy, label: string, description: string];

const STOP_OPTIONS: StopOption[] = [
  ['stop', 'Stop them too', 'Everything under it ends now.'],
  ['finish', 'Let them finish', 'The run is told when they have ended.'],
  ['keep', 'Keep them collectable', 'They go on quietly, and you collect them later.']
];

function Dialog(props: { title: string; onClose(): void; children: ComponentChildren }) {
  const element = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const previousFocus = document.activeElement as HTMLElement | null;
    if (!element.current!.contains(previousFocus)) element.current!.focus();
    return () => previousFocus?.focus({ preventScroll: true });
  }, []);
  return (
    <div
      ref={element}
      class="os-prompt"
      role="dialog"
      aria-label={props.title}
      tabIndex={-1}
      onKeyDown={event => event.key === 'Escape' && (event.stopPropagation(), props.onClose())}
    >
      <div class="os-prompt-head">
        <b>{props.title}</b>
        <Button variant="icon" icon="close" label="Cancel" action={props.onClose} />
      </div>
      {props.children}
    </div>
  );
}

export function countActiveDescendants({ run, node }: SessionRef): number {
  if (!node.parent_id) return countUnfinished(run.states);
  return run.listDescendants(node.id).filter(descendant => !hasEnded(descendant.state)).length;
}

export async function stopSession(
  { run, node }: SessionRef,
  descendants: DescendantPolicy = 'stop'
): Promise<void> {
  await run.callOperation('stop_child', { children: [node.id], descendants });
}

export function StopDialog({ onClose, ...session }: Props) {
  const childCountText = formatCount(countActiveDescendants(session), 'child', 'children');
  const options: StopOption[] = session.node.parent_id
    ? STOP_OPTIONS
    : [['stop', 'Stop the run', STOP_OPTIONS[0][2]]];
  return (
    <Dialog
      title={`Stop ${sanitizeText(session.node.name)}, with ${childCountText} unfinished?`}
      onClose={onClose}
    >
      {options.map(([policy, label, description]) => (
        <div class="os-choice" key={policy}>
          <Button
            variant={policy === 'stop' ? 'danger' : undefined}
            label={label}
            action={() => (onClose(), stopSession(session, policy))}
          />
          <span class="os-dim">{description}</span>
        </div>
      ))}
    </Dialog>
  );
}

export function ExportDialog({ run, node, onClose }: Props) {
  const { lab } = useControls();
  const stem = node.name.replace(/\.\w+$/, '').replace(/[^\p{L}\p{N}]+/gu, '-');
  async function exportSession(text: string) {
    const directory = text.trim();
    const { path } = await run.callOperation('export', {
      path: directory.startsWith('/') ? directory : `${run.project}/${directory}`,
      children: node.parent_id ? [node.id] : null
    });
    onClose();
    await lab?.revealPath(path);
    return `Exported to ${path}`;
  }
  const subject = node.parent_id ? `${sanitizeText(node.name)} and what it came from` : 'this run';
  return (
    <Dialog title={`Export ${subject}`} onClose={onClose}>
      <Composer
        autoFocus
        label="A new folder in the project"
        submitLabel="Export"
        initialText={`${stem}-export`}
        onSubmit={exportSession}
      />
    </Dialog>
  );
}
