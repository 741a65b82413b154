/** The view in a cell's output. It needs no kernel, so it works after a reload or a restart. */
import type { IRenderMime } from '@jupyterlab/rendermime';
import { Widget } from '@lumino/widgets';
import type { Catalog } from '../model/catalog.ts';
import type { RunReference } from '../model/scope.ts';
import { mountApp } from '../view/App.tsx';
import type { LabIntegration } from '../view/context.ts';

export const TREE_MIME_TYPE = 'application/vnd.osorch.tree+json';

export class TreeOutput extends Widget implements IRenderMime.IRenderer {
  private savedText = document.createElement('pre');
  private container = document.createElement('div');
  private catalog: Catalog;
  private lab: LabIntegration;
  private resolver: IRenderMime.IResolver | null;

  constructor(catalog: Catalog, lab: LabIntegration, resolver: IRenderMime.IResolver | null) {
    super();
    this.catalog = catalog;
    this.lab = lab;
    this.resolver = resolver;
    this.savedText.className = 'os-saved tex2jax_ignore mathjax_ignore';
    this.node.append(this.savedText, this.container);
    mountApp(this.container, null);
  }

  async renderModel({ data }: IRenderMime.IMimeModel): Promise<void> {
    // The saved text remains visible if the run is not found, for example in a shared notebook.
    this.savedText.textContent = [data['text/plain']].flat().join('');
    void this.renderRun(data[TREE_MIME_TYPE] as unknown as RunReference);
  }

  private async renderRun({ project, run: id, scope }: RunReference): Promise<void> {
    const notebookDirectory = await this.resolver?.resolveUrl('.').catch(() => undefined);
    const directories =
      notebookDirectory === undefined
        ? [project]
        : [project, decodeURIComponent(notebookDirectory)];
    const run = await this.catalog.findRun(directories, id);
    if (this.isDisposed) return;
    this.savedText.hidden = !!run;
    mountApp(this.container, run && { lab: this.lab, run, scope });
  }

  dispose(): void {
    mountApp(this.container, null);
    super.dispose();
  }
}
