const CIRCLE_PATH = 'M8 2.2a5.8 5.8 0 1 0 0 11.6A5.8 5.8 0 0 0 8 2.2z';

const PATHS = {
  chevron: 'M6 4l4 4-4 4',
  back: 'M13 8H3m4-4L3 8l4 4',
  close: 'M4 4l8 8m0-8l-8 8',
  stop: 'M4.5 4.5h7v7h-7z',
  folder: 'M2 4h4l1.5 1.5H14V13H2z',
  file: 'M4 2h5l3 3v9H4zm5 0v3h3',
  notebook: 'M4 2h9v12H4zM2.5 5h3m-3 3h3m-3 3h3M8 5.5h2.5',
  script: 'M2 3h12v10H2zm2.5 3l2 2-2 2M8.5 10H11',
  coordinator: 'M8 2l1.6 4.4L14 8l-4.4 1.6L8 14l-1.6-4.4L2 8l4.4-1.6z',
  download: 'M8 2v8m-3-3l3 3 3-3M3 13h10',
  export: 'M8 10V2M5 5l3-3 3 3M3 9v4.5h10V9',
  insert: 'M2 3h12v10H2zm6 2.5v5M5.5 8h5',
  fold: 'M5 2.5l3 3 3-3M5 13.5l3-3 3 3M3 8h10',
  refresh: 'M13 8a5 5 0 1 1-1.6-3.7M12 2v3H9',
  flag: 'M4 14V2.5h8l-2 3 2 3H4',
  idle: CIRCLE_PATH,
  busy: 'M8 2.2A5.8 5.8 0 1 1 2.2 8',
  waiting: 'M8 2l6.3 11.5H1.7zm0 4.5v3m0 2v.1',
  good: `${CIRCLE_PATH}M5.4 8.2l1.8 1.8 3.4-3.7`,
  bad: `${CIRCLE_PATH}M6 6l4 4m0-4l-4 4`,
  off: `${CIRCLE_PATH}M5.5 8h5`
};

export type IconName = keyof typeof PATHS;

/** Each tone has a distinct shape, so that colour is never the only indicator. */
const STATUSES_BY_TONE: Partial<Record<IconName, string>> = {
  busy: 'running dispatching',
  waiting: `waiting-permission waiting-user awaiting_approval awaiting_coordinator partial
    incomplete degraded REVISE warning conflict`,
  good: 'completed passed ended ok ACCEPT agreed',
  bad: 'failed blocked BLOCK error died',
  off: 'cancelled skipped denied stopped interrupted'
};
const TONE_BY_STATUS = new Map(
  Object.entries(STATUSES_BY_TONE).flatMap(([tone, statuses]) =>
    statuses.split(/\s+/).map(name => [name, tone as IconName] as const)
  )
);

export const getTone = (status: string): IconName => TONE_BY_STATUS.get(status) ?? 'idle';

export function Icon({ name }: { name: IconName }) {
  return (
    <svg class={`os-icon os-icon-${name}`} viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}

export const StatusIcon = ({ status }: { status: string }) => <Icon name={getTone(status)} />;
