/** Renders the widget, both in the JupyterLab extension and in the standalone module. */
import type { Catalog } from '../model/catalog.ts';
import { Run, type Snapshot } from '../model/run.ts';
import type { RunReference } from '../model/scope.ts';
import { mountApp } from '../view/App.tsx';
import type { LabIntegration } from '../view/context.ts';

/** The traits of the tree widget, and `source` of the model that `code` refers to. */
interface WidgetState {
  reference: RunReference;
  snapshot: Snapshot;
  code: string;
  source: string;
}

export interface WidgetModel {
  get<Name extends keyof WidgetState>(name: Name): WidgetState[Name];
  on(event: string, listener: () => void): void;
  off(event: string, listener: () => void): void;
}

export type WidgetRenderer = (model: WidgetModel, element: HTMLElement) => () => void;

/** The renderer reads the run from the server if it is reachable, or else from the snapshot. */
export function createWidgetRenderer(
  catalog: Catalog | null,
  lab: LabIntegration | null
): WidgetRenderer {
  return (model, element) => {
    const getReference = (): RunReference => model.get('reference');
    const snapshotRun = new Run(null, getReference().project, getReference().run);
    let run: Run | null = catalog ? null : snapshotRun;
    let isMounted = true;
    const renderRun = () =>
      run && isMounted && mountApp(element, { lab, run, scope: getReference().scope });
    const restoreSnapshot = () =>
      model.get('snapshot')?.nodes && snapshotRun.restoreSnapshot(model.get('snapshot'));
    model.on('change:snapshot', restoreSnapshot);
    model.on('change:reference', renderRun);
    restoreSnapshot();
    renderRun();
    void catalog?.findRun([getReference().project], getReference().run).then(serverRun => {
      run = serverRun ?? snapshotRun;
      renderRun();
    });
    return () => {
      isMounted = false;
      model.off('change:snapshot', restoreSnapshot);
      model.off('change:reference', renderRun);
      mountApp(element, null);
    };
  };
}
