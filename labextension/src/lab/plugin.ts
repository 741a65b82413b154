import { ILayoutRestorer } from '@jupyterlab/application';
import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { URLExt } from '@jupyterlab/coreutils';
import { IDocumentManager } from '@jupyterlab/docmanager';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ServerConnection } from '@jupyterlab/services';
import { LabIcon } from '@jupyterlab/ui-components';
import { Widget } from '@lumino/widgets';
import { Catalog } from '../model/catalog.ts';
import { Server } from '../model/server.ts';
import { mountApp } from '../view/App.tsx';
import type { LabIntegration } from '../view/context.ts';
import { createWidgetRenderer } from '../widget/renderer.ts';
import { createLabIntegration } from './integration.ts';
import { registerNotifications } from './notifications.ts';
import { TREE_MIME_TYPE, TreeOutput } from './output.ts';

const icon = new LabIcon({
  name: 'osorch:tree',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <path class="jp-icon3" fill="#616161"
      d="M2 2h9v6H7.5v3.5H13V9.5h9v6h-9v-2H7.5v5H13V17h9v6h-9v-2.5H5.5V8H2z"/></svg>`
});

/** Lists the runs of all projects, and watches them only while it is visible. */
class RunsPanel extends Widget {
  private catalog: Catalog;
  private lab: LabIntegration;

  constructor(id: string, catalog: Catalog, lab: LabIntegration) {
    super();
    this.catalog = catalog;
    this.lab = lab;
    this.id = id;
    this.title.icon = icon;
    this.title.caption = 'osorch runs';
    this.addClass('os-home');
  }

  protected onAfterAttach(): void {
    if (this.isVisible) this.onAfterShow();
  }

  protected onAfterShow(): void {
    const { catalog, lab } = this;
    mountApp(this.node, { catalog, lab });
    // Other projects' hosts start only when their rows are expanded.
    const unsubscribe = catalog.subscribe(() => {
      unsubscribe();
      [...catalog.projects]
        .sort((a, b) => b.summary.changed - a.summary.changed)[0]
        ?.ensureLoaded();
    });
    catalog.refresh();
  }

  protected onActivateRequest(): void {
    this.node.querySelector<HTMLElement>('[role=tree]:not([hidden]), input')?.focus();
  }

  protected onAfterHide(): void {
    mountApp(this.node, { catalog: this.catalog, lab: this.lab, isHidden: true });
  }

  protected onBeforeDetach(): void {
    mountApp(this.node, null);
  }
}

function activate(
  app: JupyterFrontEnd,
  documents: IDocumentManager,
  notebooks: INotebookTracker,
  rendermime: IRenderMimeRegistry,
  restorer: ILayoutRestorer | null,
  palette: ICommandPalette | null
): void {
  const settings = app.serviceManager.serverSettings;
  const catalog = new Catalog(
    new Server({
      baseUrl: URLExt.join(settings.baseUrl, '/'),
      wsUrl: URLExt.join(settings.wsUrl, '/'),
      socketToken: settings.appendToken ? settings.token : '',
      fetch: (url, init) => ServerConnection.makeRequest(url, init, settings)
    })
  );
  const lab = createLabIntegration(app, catalog, documents, notebooks);
  Object.assign(globalThis, { osorchView: createWidgetRenderer(catalog, lab) });
  rendermime.addFactory(
    {
      safe: false,
      mimeTypes: [TREE_MIME_TYPE],
      createRenderer: ({ resolver }) => new TreeOutput(catalog, lab, resolver)
    },
    -20 // Outranks the widget, which cannot be restored while its kernel is busy.
  );

  const panel = new RunsPanel('osorch-panel', catalog, lab);
  app.shell.add(panel, 'left', { rank: 250 });
  restorer?.add(panel, panel.id);
  const showPanel = () => app.shell.activateById(panel.id);
  let tab: RunsPanel | undefined;
  function openTab() {
    tab ??= new RunsPanel('osorch-tab', catalog, lab);
    Object.assign(tab.title, { label: 'Runs', closable: true });
    if (!tab.isAttached) app.shell.add(tab, 'main');
    app.shell.activateById(tab.id);
  }
  app.commands.addCommand('osorch:show-panel', { label: 'Show osorch Runs', execute: showPanel });
  app.commands.addCommand('osorch:open-tab', {
    label: 'Open osorch Runs in a Tab',
    execute: openTab
  });
  for (const command of ['osorch:show-panel', 'osorch:open-tab']) {
    palette?.addItem({ command, category: 'osorch' });
  }

  registerNotifications(catalog, showPanel);
  void app.restored.then(() => catalog.watchProjects());
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: 'osorch:plugin',
  description: "Watch, steer and approve osorch's children.",
  autoStart: true,
  requires: [IDocumentManager, INotebookTracker, IRenderMimeRegistry],
  optional: [ILayoutRestorer, ICommandPalette],
  activate
};

export default plugin;
