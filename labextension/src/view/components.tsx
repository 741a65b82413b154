/** The components that the views share. */
import type { ComponentChildren } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { State } from '../model/contracts.ts';
import type { StateCounts } from '../model/states.ts';
import { useControls } from './context.ts';
import { escapeControls, humanizeName, sanitizeText, stringifyValue } from './format.ts';
import { Icon, StatusIcon, getTone, type IconName } from './icons.tsx';

const MAX_VISIBLE_CHARACTERS = 20_000;

interface ButtonProps {
  /** A string that it returns is shown to the user, and so is an error. */
  action: (button: HTMLElement) => unknown;
  label: string;
  icon?: IconName;
  /** `icon` shows the label only as a tooltip. */
  variant?: 'primary' | 'danger' | 'icon' | 'link';
  disabled?: boolean;
}

export function Button({ action, label, icon, variant, disabled }: ButtonProps) {
  const { runAction } = useControls();
  const [isBusy, setBusy] = useState(false);
  async function handleClick(event: MouseEvent) {
    // The second click of a double click must not activate a button that has moved here since.
    if (isBusy || event.detail > 1) return;
    const button = event.currentTarget as HTMLElement;
    setBusy(true);
    await runAction(async () => {
      const result = await action(button);
      return typeof result === 'string' ? result : undefined;
    });
    setBusy(false);
  }
  return (
    <button
      type="button"
      class={`os-button ${variant ? `os-button-${variant}` : ''}`}
      title={variant === 'icon' ? label : undefined}
      aria-label={variant === 'icon' ? label : undefined}
      aria-busy={isBusy}
      disabled={disabled}
      onClick={handleClick}
    >
      {icon && <Icon name={icon} />}
      {variant !== 'icon' && label}
    </button>
  );
}

/** Plain text. A long `value` is truncated in the middle, since an error's cause is at its end. */
export function Text({ value, variant = 'code' }: { value: unknown; variant?: string }) {
  const [isExpanded, setExpanded] = useState(false);
  const text = stringifyValue(value).replace(/\n+$/, '');
  const half = MAX_VISIBLE_CHARACTERS / 2;
  if (isExpanded || text.length <= MAX_VISIBLE_CHARACTERS) {
    return <div class={`os-text os-text-${variant}`}>{sanitizeText(text)}</div>;
  }
  const label = `Show ${(text.length - 2 * half).toLocaleString()} more characters`;
  return (
    <div class={`os-text os-text-${variant}`}>
      {sanitizeText(text.slice(0, half))}
      <div>
        <Button variant="link" label={label} action={() => setExpanded(true)} />
      </div>
      {sanitizeText(text.slice(-half))}
    </div>
  );
}

/** Lists every field of `record`, without truncation. */
export function Fields({ record }: { record: Record<string, unknown> }) {
  return (
    <dl class="os-fields">
      {Object.entries(record).map(([name, value]) => (
        <div key={name}>
          <dt>{escapeControls(name)}</dt>
          <dd>{escapeControls(stringifyValue(value))}</dd>
        </div>
      ))}
    </dl>
  );
}

export function Section({ title, children }: { title: string; children: ComponentChildren }) {
  return (
    <div class="os-section">
      <div class="os-heading">{title}</div>
      {children}
    </div>
  );
}

/** Calls `children` only while it is open. */
export function Collapsible(props: {
  summary: ComponentChildren;
  defaultOpen?: boolean;
  children: () => ComponentChildren;
}) {
  const [isOpen, setOpen] = useState(!!props.defaultOpen);
  return (
    <details class="os-fold" open={isOpen} onToggle={event => setOpen(event.currentTarget.open)}>
      <summary>
        <Icon name="chevron" />
        {props.summary}
      </summary>
      {isOpen && props.children()}
    </details>
  );
}

export function Notice({ status, children }: { status: string; children: ComponentChildren }) {
  return (
    <div class={`os-notice os-tone-${getTone(status)}`}>
      <StatusIcon status={status} />
      <div>{children}</div>
    </div>
  );
}

export function Badge({ status, label }: { status: string; label?: string }) {
  return (
    <span class={`os-badge os-tone-${getTone(status)}`}>
      <StatusIcon status={status} />
      {label ?? humanizeName(status)}
    </span>
  );
}

export const Placeholder = ({ children }: { children: ComponentChildren }) => (
  <div class="os-quiet">{children}</div>
);

const STATE_ORDER: State[] = [
  'completed',
  'failed',
  'cancelled',
  'waiting-permission',
  'waiting-user',
  'running',
  'dispatching',
  'created'
];

export function StateBar({ stateCounts }: { stateCounts: StateCounts }) {
  return (
    <span class="os-bar" aria-hidden="true">
      {STATE_ORDER.filter(state => stateCounts[state]).map(state => (
        <span
          key={state}
          class={`os-tone-${getTone(state)}`}
          style={{ flexGrow: stateCounts[state] }}
        />
      ))}
    </span>
  );
}

interface ComposerProps {
  label: string;
  submitLabel: string;
  onSubmit(text: string): Promise<string | void>;
  initialText?: string;
  autoFocus?: boolean;
  children?: ComponentChildren;
}

/** A text box that sends on Enter, and keeps its text if that fails. */
export function Composer({
  label,
  submitLabel,
  onSubmit,
  initialText = '',
  autoFocus,
  children
}: ComposerProps) {
  const { runAction } = useControls();
  const [text, setText] = useState(initialText);
  const [isBusy, setBusy] = useState(false);
  const textarea = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => void (autoFocus && textarea.current!.focus()), []);
  async function handleSubmit(event: Event) {
    event.preventDefault();
    if (isBusy || !text.trim()) return;
    setBusy(true);
    if (await runAction(() => onSubmit(text))) setText('');
    setBusy(false);
  }
  return (
    <form class="os-composer" onSubmit={handleSubmit}>
      <textarea
        ref={textarea}
        rows={Math.min(text.split('\n').length, 6)}
        aria-label={label}
        placeholder={label}
        value={text}
        onInput={event => setText(event.currentTarget.value)}
        onKeyDown={event => {
          if (event.key === 'Enter' && !event.shiftKey && !event.isComposing)
            void handleSubmit(event);
        }}
      />
      <button class="os-button os-button-primary" aria-busy={isBusy} disabled={!text.trim()}>
        {submitLabel}
      </button>
      {children}
    </form>
  );
}

/** A scrollable region that is focusable with the keyboard. */
export function ScrollRegion(props: {
  label: string;
  variant: string;
  children: ComponentChildren;
}) {
  return (
    <div class={`os-scroll ${props.variant}`} role="group" aria-label={props.label} tabIndex={0}>
      {props.children}
    </div>
  );
}
