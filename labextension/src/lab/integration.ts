import type { JupyterFrontEnd } from '@jupyterlab/application';
import { PathExt } from '@jupyterlab/coreutils';
import type { IDocumentManager } from '@jupyterlab/docmanager';
import { NotebookActions, type INotebookTracker } from '@jupyterlab/notebook';
import type { Catalog } from '../model/catalog.ts';
import type { ArtifactInfo } from '../model/contracts.ts';
import type { LabIntegration } from '../view/context.ts';
import { isImage } from '../view/Preview.tsx';
import { StoreDrive } from './drive.ts';

const RESERVED_NAMES = new Set(
  `False None True and as assert async await break class continue def del elif else except finally
  for from global if import in is lambda nonlocal not or pass raise return try while with yield
  osorch`.split(/\s+/)
);

/** `artifact.name` is untrusted, so only its letters and digits are used in the source. */
function buildLoadSource(artifact: ArtifactInfo, project: string | null): string {
  const stem = artifact.name.replace(/^.*\/|\.\w+$/g, '').replace(/[^A-Za-z0-9]+/g, '_');
  const variable = /^[A-Za-z]/.test(stem) && !RESERVED_NAMES.has(stem) ? stem : `artifact_${stem}`;
  const session = `osorch.connect(${project ? JSON.stringify(project) : ''})`;
  const loadCall = isImage(artifact) ? '' : '.load()';
  return `import osorch\n\n${variable} = ${session}.artifact(${JSON.stringify(artifact.id)})${loadCall}\n${variable}`;
}

export function createLabIntegration(
  app: JupyterFrontEnd,
  catalog: Catalog,
  documents: IDocumentManager,
  notebooks: INotebookTracker
): LabIntegration {
  const drive = new StoreDrive(catalog.server, app.serviceManager.serverSettings);
  documents.services.contents.addDrive(drive);
  return {
    async openNotebook(run, artifact, title) {
      const path = drive.getNotebookPath(run.project, artifact.id, title);
      const noKernel = { shouldStart: false, canStart: false };
      documents.openOrReveal(path, 'Notebook', undefined, undefined, noKernel);
    },

    async insertLoadCell(run, artifact, sourceElement) {
      const writableNotebooks: NonNullable<typeof notebooks.currentWidget>[] = [];
      notebooks.forEach(
        notebook => notebook.context.contentsModel?.writable && writableNotebooks.push(notebook)
      );
      const panel =
        writableNotebooks.find(notebook => notebook.node.contains(sourceElement)) ??
        writableNotebooks.find(notebook => notebook === notebooks.currentWidget) ??
        writableNotebooks.find(notebook => notebook.title.label === run.root?.name);
      if (!panel) throw new Error('Open the notebook that the cell should go into.');
      const notebookProject = await catalog.server
        .resolveProject(PathExt.dirname(panel.context.path))
        .catch(() => null);
      NotebookActions.insertBelow(panel.content);
      NotebookActions.changeCellType(panel.content, 'code');
      const source = buildLoadSource(
        artifact,
        notebookProject === run.project ? null : run.project
      );
      panel.content.activeCell!.model.sharedModel.setSource(source);
      app.shell.activateById(panel.id);
    },

    async revealPath(path) {
      const project = catalog.projects.find(
        ({ summary }) => summary.folder !== null && path.startsWith(`${summary.path}/`)
      );
      if (!project || !app.commands.hasCommand('filebrowser:go-to-path')) return;
      const serverPath = PathExt.join(
        project.summary.folder!,
        path.slice(project.summary.path.length + 1)
      );
      await app.commands.execute('filebrowser:go-to-path', {
        path: serverPath,
        dontShowBrowser: true
      });
    }
  };
}
