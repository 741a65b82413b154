/** Opens children's notebooks directly from the store: read-only, untrusted and not copied. */
import type { INotebookContent } from '@jupyterlab/nbformat';
import type { Contents, ServerConnection } from '@jupyterlab/services';
import { Signal } from '@lumino/signaling';
import type { Server } from '../model/server.ts';

const EPOCH = new Date(0).toISOString();

const rejectWrite = (): Promise<never> =>
  Promise.reject(new Error("A child's notebook is a record. Download it to get a copy to edit."));

export class StoreDrive implements Contents.IDrive {
  readonly name = 'osorch';
  readonly fileChanged: Contents.IDrive['fileChanged'] = new Signal<
    Contents.IDrive,
    Contents.IChangedArgs
  >(this);
  readonly isDisposed = false;
  newUntitled = rejectWrite;
  delete = rejectWrite;
  rename = rejectWrite;
  save = rejectWrite;
  copy = rejectWrite;
  createCheckpoint = rejectWrite;
  restoreCheckpoint = rejectWrite;
  deleteCheckpoint = rejectWrite;
  private server: Server;
  readonly serverSettings: ServerConnection.ISettings;

  constructor(server: Server, serverSettings: ServerConnection.ISettings) {
    this.server = server;
    this.serverSettings = serverSettings;
  }

  getNotebookPath(project: string, id: string, title: string): string {
    const name = title.replace(/\.ipynb$/, '').replace(/[^\p{L}\p{N} =.,_-]+/gu, '_');
    return `${this.name}:${project.slice(1)}/${id}/${name}.ipynb`;
  }

  async get(path: string, options?: Contents.IFetchOptions): Promise<Contents.IModel> {
    const { project, id, name } = parseDrivePath(path);
    const includesContent = options?.content ?? true;
    const text = includesContent && (await (await this.server.fetchContent(project, id)).text());
    const content = text ? markUntrusted(JSON.parse(text)) : null;
    const isText = options?.format === 'text' || options?.type === 'file';
    return {
      name,
      path,
      type: isText ? 'file' : 'notebook',
      format: isText ? 'text' : 'json',
      mimetype: 'application/x-ipynb+json',
      writable: false,
      created: EPOCH,
      last_modified: EPOCH,
      content: isText && content ? JSON.stringify(content, null, 1) : content
    };
  }

  async getDownloadUrl(path: string): Promise<string> {
    const { project, id, name } = parseDrivePath(path);
    return this.server.getDownloadUrl(project, id, name);
  }

  async listCheckpoints(): Promise<Contents.ICheckpointModel[]> {
    return [];
  }

  dispose(): void {}
}

function parseDrivePath(path: string) {
  const parts = path.split('/');
  const [id, name] = parts.splice(-2);
  if (!/^[\w-]+$/.test(id)) throw new Error(`${path} is no notebook of a child.`);
  return { project: `/${parts.join('/')}`, id, name };
}

/** Strips the metadata, with which a child could mark its notebook trusted or embed widget code. */
function markUntrusted(notebook: INotebookContent): unknown {
  const { kernelspec, language_info } = notebook.metadata ?? {};
  const cells = notebook.cells.map(cell => ({
    ...cell,
    metadata: { tags: cell.metadata?.tags, trusted: false, editable: false, deletable: false }
  }));
  return JSON.parse(
    JSON.stringify({ ...notebook, cells, metadata: { kernelspec, language_info } })
  );
}
