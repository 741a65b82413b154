/** The items that await the user's decision, each with the exact action that it would allow. */
import { useState } from 'preact/hooks';
import type { Item } from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { Button, Composer, Fields, ScrollRegion } from './components.tsx';
import { useControls } from './context.ts';
import { escapeControls, sanitizeText } from './format.ts';
import { Icon } from './icons.tsx';

const PAGE_SIZE = 20;
const KIND_LABELS = {
  permission: 'asks for permission',
  question: 'has a question',
  recovery: 'was interrupted',
  plan: 'waits for your approval'
};

export interface PendingItem {
  run: Run;
  item: Item;
}

export function PendingCards({ pendingItems }: { pendingItems: PendingItem[] }) {
  const [visibleCount, setVisibleCount] = useState(PAGE_SIZE);
  if (!pendingItems.length) return null;
  // Oldest first, so that a new card never shifts the one under the pointer.
  const sortedItems = [...pendingItems].sort((a, b) => a.item.created - b.item.created);
  return (
    <ScrollRegion label="Waiting for you" variant="os-cards">
      {sortedItems.slice(0, visibleCount).map(pendingItem => (
        <Card key={pendingItem.item.id} {...pendingItem} />
      ))}
      {pendingItems.length > visibleCount && (
        <Button
          variant="link"
          label={`Show more (${pendingItems.length - visibleCount} others wait)`}
          action={() => setVisibleCount(visibleCount + PAGE_SIZE)}
        />
      )}
    </ScrollRegion>
  );
}

function Card({ run, item }: PendingItem) {
  const { openSession } = useControls();
  const name = sanitizeText(item.session_name);
  const parent = run.getPathToRoot(item.session_id)[1] ?? (item.session_id !== run.id && run.root);
  const isQuestion = item.kind === 'question';
  const hasPlanView = item.kind === 'plan' && run.server;
  return (
    <div class="os-card" role="group" aria-label={`${name} ${KIND_LABELS[item.kind]}`}>
      <div class="os-card-head">
        <Icon name="waiting" />
        <span>
          {run.server ? (
            <Button variant="link" label={name} action={() => openSession(run, item.session_id)} />
          ) : (
            <b>{name}</b>
          )}{' '}
          {KIND_LABELS[item.kind]}
          {parent && <span class="os-dim"> · under {sanitizeText(parent.name)}</span>}
        </span>
      </div>
      <div class="os-text os-text-prose">{escapeControls(item.title)}</div>
      {!isQuestion && !hasPlanView && Object.keys(item.action).length > 0 && (
        <Fields record={item.action} />
      )}
      {!run.server ? (
        <CliHint item={item} />
      ) : hasPlanView ? (
        <div class="os-actions">
          <Button variant="primary" label="Review plan" action={() => openSession(run, run.id)} />
        </div>
      ) : (
        <DecisionControls run={run} item={item} />
      )}
    </div>
  );
}

function CliHint({ item }: { item: Item }) {
  const acceptCommand = item.kind === 'question' ? `answer ${item.id} TEXT` : `approve ${item.id}`;
  return (
    <div>
      In a terminal in the project's folder, run <code>osorch {acceptCommand}</code> or{' '}
      <code>osorch deny {item.id}</code>.
    </div>
  );
}

export function DecisionControls({ run, item }: PendingItem) {
  async function decideItem(approve: boolean) {
    await run.callOperation('decide', { item_id: item.id, approve });
    run.refresh();
  }
  async function answerItem(text: string) {
    await run.callOperation('answer', { item_id: item.id, text });
    run.refresh();
  }
  const denyItem = () => decideItem(false);
  if (item.kind === 'question') {
    return (
      <Composer label="Your answer" submitLabel="Answer" onSubmit={answerItem}>
        <Button label="Decline" action={denyItem} />
      </Composer>
    );
  }
  return (
    <div class="os-actions">
      <Button variant="primary" label="Approve" action={() => decideItem(true)} />
      <Button label="Deny" action={denyItem} />
    </div>
  );
}
