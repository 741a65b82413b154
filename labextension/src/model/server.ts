import type { Operations, ProjectSummary } from './contracts.ts';

export interface ServerOptions {
  baseUrl: string;
  wsUrl: string;
  /** Empty unless the page's cookie is not sent with the WebSocket request. */
  socketToken: string;
  /** Makes a request with the page's login and XSRF token. */
  fetch(url: string, init: RequestInit): Promise<Response>;
}

/** `runs` is null when anything may have changed, and so is `project` after a reconnection. */
export interface Change {
  project: string | null;
  runs: string[] | null;
}

export class RequestError extends Error {
  readonly status: number;

  constructor(message: string, status: number) {
    super(message);
    this.status = status;
  }
}

const MAX_RECONNECT_DELAY_MS = 4000;

/** A client of the server extension. One socket serves every view on the page. */
export class Server {
  readonly listeners = new Set<(change: Change) => void>();
  isOffline = false;
  private isListening = false;
  private options: ServerOptions;

  constructor(options: ServerOptions) {
    this.options = options;
  }

  buildUrl(route: string, query: Record<string, string>): string {
    return `${this.options.baseUrl}osorch/api/${route}?${new URLSearchParams(query)}`;
  }

  async callOperation<Name extends keyof Operations>(
    project: string,
    operation: Name,
    request: Operations[Name]['request'],
    session?: string
  ): Promise<Operations[Name]['result']> {
    const url = this.buildUrl(operation, session ? { project, session } : { project });
    return (await this.sendRequest(url, { method: 'POST', body: JSON.stringify(request) })).json();
  }

  async listProjects(): Promise<ProjectSummary[]> {
    return (await this.sendRequest(this.buildUrl('projects', {}), {})).json();
  }

  /** Returns the path of the project that contains `directory`. */
  async resolveProject(directory: string): Promise<string> {
    return (await this.callOperation(directory, 'status', {})).project;
  }

  /** Returns at most the first `maxBytes` bytes of the artifact `id`. */
  async fetchContent(project: string, id: string, maxBytes = Infinity): Promise<Blob> {
    const response = await this.sendRequest(this.buildUrl(`content/${id}`, { project }), {});
    const reader = response.body!.getReader();
    const chunks: BlobPart[] = [];
    for (let size = 0; size < maxBytes;) {
      const { done, value } = await reader.read();
      if (done) return new Blob(chunks);
      chunks.push(value);
      size += value.length;
    }
    void reader.cancel();
    return new Blob(chunks).slice(0, maxBytes);
  }

  getDownloadUrl(project: string, id: string, download: string): string {
    const token = getXsrfToken();
    return this.buildUrl(`content/${id}`, { project, download, ...(token && { _xsrf: token }) });
  }

  addChangeListener(listener: (change: Change) => void): () => void {
    if (!this.isListening) this.connectSocket(250);
    this.isListening = true;
    this.listeners.add(listener);
    return () => this.listeners.delete(listener);
  }

  private connectSocket(delayMs: number): void {
    const { wsUrl, socketToken } = this.options;
    const query = socketToken ? `?token=${encodeURIComponent(socketToken)}` : '';
    const socket = new WebSocket(`${wsUrl}osorch/api/changes${query}`);
    const emitChange = (change: Change) =>
      [...this.listeners].forEach(listener => listener(change));
    socket.onmessage = message => emitChange(JSON.parse(message.data));
    socket.onopen = () => {
      delayMs = 250;
      this.isOffline = false;
      emitChange({ project: null, runs: null });
    };
    socket.onclose = () => {
      if (!this.isOffline) {
        this.isOffline = true;
        emitChange({ project: null, runs: null });
      }
      setTimeout(() => this.connectSocket(Math.min(2 * delayMs, MAX_RECONNECT_DELAY_MS)), delayMs);
    };
  }

  private async sendRequest(url: string, init: RequestInit): Promise<Response> {
    const response = await this.options.fetch(url, init).catch(() => {
      throw new RequestError('The Jupyter server cannot be reached. Trying again.', 503);
    });
    if (response.ok) return response;
    const body: { error?: { message: string } } | null = await response.json().catch(() => null);
    const fallback =
      response.status === 404
        ? 'The server extension is not running. Restart Jupyter, or run `jupyter server extension enable osorch`.'
        : `The server answered ${response.status}.`;
    throw new RequestError(body?.error?.message ?? fallback, response.status);
  }
}

export const getXsrfToken = (): string | undefined =>
  document.cookie.match(/(?:^|;\s*)_xsrf=([^;]*)/)?.[1];
