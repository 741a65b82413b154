/** A plan's YAML: its editor, and its diff against the previous version. */
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { WorkflowView } from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { getErrorMessage } from '../model/utils.ts';
import { Button, ScrollRegion, Text } from './components.tsx';
import { escapeControls } from './format.ts';

const LINE_CLASSES: Record<string, string> = { '+': 'added', '-': 'removed', '@': 'place' };

export function Diff({ text }: { text: string }) {
  const lines = text.trimEnd().split('\n');
  const body = lines.slice(lines.findIndex(line => line.startsWith('@@')));
  return (
    <ScrollRegion label="Changes" variant="os-excerpt os-diff">
      {body.map(line => (
        <div class={`os-diff-${LINE_CLASSES[line[0]] ?? 'same'}`}>{escapeControls(line)}</div>
      ))}
    </ScrollRegion>
  );
}

export function PlanEditor({
  run,
  workflow,
  onClose
}: {
  run: Run;
  workflow: WorkflowView;
  onClose(): void;
}) {
  // The host rejects the edit if a newer version than `baseWorkflow` exists.
  const [baseWorkflow] = useState(workflow);
  const [text, setText] = useState(baseWorkflow.text);
  const [errorMessage, setErrorMessage] = useState('');
  const textarea = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => {
    textarea.current!.setSelectionRange(0, 0);
    textarea.current!.focus();
  }, []);
  async function proposePlan() {
    try {
      await run.callOperation('propose_plan', { plan: text, base_version: baseWorkflow.version });
      run.refreshPlans();
      onClose();
    } catch (error) {
      setErrorMessage(getErrorMessage(error));
    }
  }
  return (
    <div class="os-editor" onKeyDown={event => event.key === 'Escape' && event.stopPropagation()}>
      <div class="os-actions">
        <b>Editing version {baseWorkflow.version}</b>
        <span class="os-spacer" />
        <Button
          variant="primary"
          label="Propose"
          disabled={text === baseWorkflow.text}
          action={proposePlan}
        />
        <Button label="Cancel" action={onClose} />
      </div>
      <div role="alert">{errorMessage && <Text value={errorMessage} variant="error" />}</div>
      <textarea
        ref={textarea}
        aria-label="The plan as YAML"
        spellcheck={false}
        wrap="off"
        value={text}
        onInput={event => setText(event.currentTarget.value)}
      />
    </div>
  );
}
