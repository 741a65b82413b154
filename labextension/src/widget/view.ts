/** The view for a page without the JupyterLab extension, such as VS Code's. */
import { Catalog } from '../model/catalog.ts';
import { Server, getXsrfToken } from '../model/server.ts';
import { createWidgetRenderer } from './renderer.ts';

function detectServer(): Server | null {
  const config = JSON.parse(document.getElementById('jupyter-config-data')?.textContent ?? '{}');
  const base = config.baseUrl ?? document.body.dataset.baseUrl;
  if (!base) return null;
  const baseUrl = new URL(base, location.href).href;
  return new Server({
    baseUrl,
    wsUrl: baseUrl.replace(/^http/, 'ws'),
    socketToken: '',
    fetch: (url, init) => fetch(url, { ...init, headers: { 'X-XSRFToken': getXsrfToken() ?? '' } })
  });
}

const server = detectServer();
export const renderWidget = createWidgetRenderer(server && new Catalog(server), null);
