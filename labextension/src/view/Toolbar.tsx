import type { Catalog } from '../model/catalog.ts';
import { STATE_FILTER_LABELS, type Filter, type SessionRef } from '../model/rows.ts';
import type { Run } from '../model/run.ts';
import type { Scope } from '../model/scope.ts';
import { countSessions, type StateCounts } from '../model/states.ts';
import { Button, StateBar } from './components.tsx';
import { useControls } from './context.ts';
import { formatStateCounts } from './format.ts';

/** A cell with fewer children than this shows them all, and needs no filter. */
const MIN_CHILDREN_FOR_FILTER = 6;

interface Props {
  catalog?: Catalog;
  run?: Run;
  scope: Scope | null;
  stateCounts?: StateCounts;
  filter: Filter;
  setFilter(filter: Filter): void;
  toggleAll?(): void;
  openExportDialog(session: SessionRef): void;
}

export function Toolbar(props: Props) {
  const { catalog, run, scope, stateCounts, filter, setFilter, toggleAll, openExportDialog } =
    props;
  const { openSession } = useControls();
  return (
    <div class="os-toolbar">
      {stateCounts && (
        <div class="os-summary">
          <StateBar stateCounts={stateCounts} />
          <span>{formatStateCounts(stateCounts) || 'No children'}</span>
        </div>
      )}
      {(!stateCounts || countSessions(stateCounts) >= MIN_CHILDREN_FOR_FILTER) && (
        <div class="os-filter">
          <input
            type="search"
            placeholder="Filter"
            aria-label="Filter by name, id, backend or model"
            value={filter.text}
            onInput={event => setFilter({ ...filter, text: event.currentTarget.value })}
          />
          <select
            aria-label="Filter by state"
            value={filter.state}
            onChange={event =>
              setFilter({ ...filter, state: event.currentTarget.value as Filter['state'] })
            }
          >
            {Object.entries(STATE_FILTER_LABELS).map(([value, label]) => (
              <option value={value}>{label}</option>
            ))}
          </select>
        </div>
      )}
      {run?.hasPlans && (scope?.plan ?? true) && (
        <Button label="Plan" action={() => openSession(run, run.id)} />
      )}
      {toggleAll && (
        <Button variant="icon" icon="fold" label="Fold or unfold all" action={toggleAll} />
      )}
      {catalog && <Button variant="icon" icon="refresh" label="Refresh" action={catalog.refresh} />}
      {run?.server && run.root && (
        <Button
          variant="icon"
          icon="export"
          label="Export the run"
          action={() => openExportDialog({ run, node: run.root! })}
        />
      )}
    </div>
  );
}
