/** The virtualized tree. It renders only the visible rows, so its cost is independent of size. */
import type { Ref } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Row } from '../model/rows.ts';
import { useClockTick, useControls, useSize } from './context.ts';
import { RowContent } from './Row.tsx';

const ONE_LINE_HEIGHT = 28;
const TWO_LINE_HEIGHT = 44;
const MIN_ONE_LINE_WIDTH = 680;
const OVERSCAN_ROWS = 8;
const DEFAULT_VIEWPORT_HEIGHT = 900;

interface Props {
  id: string;
  rows: Row[];
  selectedKey: string | null;
  element: Ref<HTMLDivElement> & { current: HTMLDivElement | null };
  setExpanded(row: Row, expanded: boolean): void;
}

export function Tree({ id, rows, selectedKey, element, setExpanded }: Props) {
  const controls = useControls();
  const [width, height] = useSize(element);
  const [scrollTop, setScrollTop] = useState(0);
  const [cursorKey, setCursorKey] = useState<string | null>(null);
  const typeahead = useRef({ text: '', time: 0 });
  const isWide = width >= MIN_ONE_LINE_WIDTH;
  const rowHeight = isWide ? ONE_LINE_HEIGHT : TWO_LINE_HEIGHT;
  // A browser resets the scroll position of an element that was hidden or moved.
  useLayoutEffect(
    () => setScrollTop(element.current!.scrollTop),
    [width, height, rows.length, selectedKey]
  );

  const cursorIndex = rows.findIndex(row => row.key === (cursorKey ?? selectedKey));
  const activeIndex = Math.max(cursorIndex, 0);
  const startIndex = Math.max(0, Math.floor(scrollTop / rowHeight) - OVERSCAN_ROWS);
  const endIndex = Math.min(
    rows.length,
    Math.ceil((scrollTop + (height || DEFAULT_VIEWPORT_HEIGHT)) / rowHeight) + OVERSCAN_ROWS
  );
  const renderedIndexes = Array.from(
    { length: Math.max(endIndex - startIndex, 0) },
    (_, offset) => startIndex + offset
  );
  if (rows.length && activeIndex < startIndex) renderedIndexes.unshift(activeIndex);
  if (rows.length && activeIndex >= endIndex) renderedIndexes.push(activeIndex);
  useClockTick(renderedIndexes.some(index => rows[index].session?.node.ended === null));

  function moveCursor(index: number) {
    const clampedIndex = Math.max(0, Math.min(index, rows.length - 1));
    const tree = element.current!;
    setCursorKey(rows[clampedIndex].key);
    const minScrollTop = (clampedIndex + 1) * rowHeight - tree.clientHeight;
    tree.scrollTop = Math.min(Math.max(tree.scrollTop, minScrollTop), clampedIndex * rowHeight);
  }

  function activateRow(row: Row) {
    setCursorKey(row.key);
    if (row.session?.run.server) controls.openSession(row.session.run, row.session.node.id);
    else if (row.expanded !== undefined) setExpanded(row, !row.expanded);
  }

  function searchTypeahead(character: string) {
    const now = performance.now();
    const text =
      (now - typeahead.current.time < 700 ? typeahead.current.text : '') + character.toLowerCase();
    typeahead.current = { text, time: now };
    const start = text.length > 1 ? activeIndex : activeIndex + 1;
    const matchesPrefix = (row: Row) =>
      (row.session?.node ?? row.project!.summary).name.toLowerCase().startsWith(text);
    const nextIndex = rows.findIndex((row, index) => index >= start && matchesPrefix(row));
    const index = nextIndex < 0 ? rows.findIndex(matchesPrefix) : nextIndex;
    if (index >= 0) moveCursor(index);
  }

  function onKeyDown(event: KeyboardEvent) {
    const row = rows[activeIndex];
    if (!row || event.ctrlKey || event.metaKey || event.altKey) return;
    const pageSize = Math.max(1, Math.floor(height / rowHeight) - 1);
    const actions: Record<string, () => unknown> = {
      ArrowDown: () => moveCursor(activeIndex + 1),
      ArrowUp: () => moveCursor(activeIndex - 1),
      PageDown: () => moveCursor(activeIndex + pageSize),
      PageUp: () => moveCursor(activeIndex - pageSize),
      Home: () => moveCursor(0),
      End: () => moveCursor(rows.length),
      ArrowRight: () =>
        row.expanded === false
          ? setExpanded(row, true)
          : row.expanded && moveCursor(activeIndex + 1),
      ArrowLeft: () =>
        row.expanded
          ? setExpanded(row, false)
          : row.parent && moveCursor(rows.findIndex(other => other.key === row.parent)),
      Enter: () => activateRow(row),
      ' ': () => activateRow(row),
      Delete: () => !event.repeat && row.session && controls.requestStop(row.session)
    };
    const action =
      actions[event.key] ?? (event.key.length === 1 && (() => searchTypeahead(event.key)));
    if (!action) return;
    event.preventDefault();
    event.stopPropagation();
    action();
  }

  return (
    <div
      ref={element}
      class={`os-tree ${isWide ? 'os-one-line' : 'os-two-lines'}`}
      role="tree"
      aria-label="Sessions"
      aria-activedescendant={rows.length ? `${id}-${activeIndex}` : undefined}
      hidden={!rows.length}
      tabIndex={0}
      onScroll={event => setScrollTop(event.currentTarget.scrollTop)}
      onKeyDown={onKeyDown}
    >
      <div class="os-rows" style={{ height: `${rows.length * rowHeight}px` }}>
        {renderedIndexes.map(index => {
          const row = rows[index];
          return (
            <div
              key={row.key}
              id={`${id}-${index}`}
              role="treeitem"
              class={`os-row ${index === activeIndex ? 'os-cursor' : ''}`}
              style={{
                top: `${index * rowHeight}px`,
                height: `${rowHeight}px`,
                '--level': row.level - 1
              }}
              aria-level={row.level}
              aria-posinset={row.position}
              aria-setsize={row.siblingCount}
              aria-expanded={row.expanded}
              aria-selected={row.key === selectedKey}
              data-state={row.session?.node.parent_id ? row.session.node.state : undefined}
              onClick={() => activateRow(row)}
            >
              <RowContent row={row} onToggle={() => setExpanded(row, !row.expanded)} />
            </div>
          );
        })}
      </div>
    </div>
  );
}
