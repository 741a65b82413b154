/** A child's rich output. It is untrusted, so none of it is inserted into the page as HTML. */
import { useState } from 'preact/hooks';

import { Text } from './components.tsx';
import { sanitizeText } from './format.ts';

/** The fields of an nbformat output that the view reads. */
export type Output = {
  output_type: string;
  name?: string;
  text?: string | string[];
  data?: Record<string, unknown>;
  traceback?: string[];
};

const BITMAP_TYPES = ['image/png', 'image/jpeg', 'image/gif', 'image/webp'];
const MAX_FRAME_HEIGHT = 420;
const CONTENT_SECURITY_POLICY =
  "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'";
const FRAME_STYLE = `:root{color-scheme:light dark}body{margin:6px;font:12px system-ui,sans-serif}
table{border-collapse:collapse;border:0}td,th{border:0;padding:3px 8px;text-align:right}
thead{border-bottom:1px solid #8888}tbody tr:nth-child(odd){background:#8882}img{max-width:100%}`;

const joinMultiline = (text: unknown): string =>
  Array.isArray(text) ? text.join('') : String(text ?? '');

/** A data URL has no origin, so an SVG's script has no authority even in a tab of its own. */
export const ImageOutput = ({ url, label }: { url: string; label: string }) => (
  <img class="os-picture" src={url} alt={label} />
);

/** HTML in a frame where no script runs and nothing is fetched. Only its height is read. */
export function SandboxedFrame({ html, label }: { html: string; label: string }) {
  const [height, setHeight] = useState(60);
  const head =
    `<!doctype html><html lang="en"><meta http-equiv="Content-Security-Policy" content="${CONTENT_SECURITY_POLICY}">` +
    `<base target="_blank"><style>${FRAME_STYLE}</style>`;
  return (
    <iframe
      class="os-frame"
      title={label}
      sandbox="allow-same-origin"
      referrerpolicy="no-referrer"
      srcdoc={head + html}
      style={{ height: `${height}px` }}
      onLoad={event => {
        const page = event.currentTarget.contentDocument?.documentElement;
        if (!page) return;
        const scrollbarHeight = page.scrollWidth > page.clientWidth ? 16 : 0;
        setHeight(Math.min(Number(page.offsetHeight) + scrollbarHeight + 2, MAX_FRAME_HEIGHT));
      }}
    />
  );
}

/** IPython formats a traceback's header for a terminal, which is wider than the panel. */
export function Traceback({ text }: { text: string }) {
  const compactText = sanitizeText(text).replace(/^-{20,}\n(\S+) +(?=Traceback)/, '$1  ');
  return <Text value={compactText} variant="error" />;
}

export function CellOutput({ output }: { output: Output }) {
  if (output.output_type === 'error')
    return <Traceback text={output.traceback?.join('\n') ?? ''} />;
  if (output.output_type === 'stream') {
    // A progress bar overwrites its line, so only the last segment is displayed.
    const lines = joinMultiline(output.text).split('\n');
    const text = lines.map(line => line.split('\r').findLast(Boolean) ?? '').join('\n');
    return <Text value={text} variant={output.name === 'stderr' ? 'error' : 'plain'} />;
  }
  const data = output.data ?? {};
  const label = joinMultiline(data['text/plain']).slice(0, 200) || 'Output';
  const bitmap = BITMAP_TYPES.find(type => data[type]);
  if (bitmap)
    return (
      <ImageOutput url={`data:${bitmap};base64,${joinMultiline(data[bitmap])}`} label={label} />
    );
  if (data['image/svg+xml']) {
    const svg = encodeURIComponent(joinMultiline(data['image/svg+xml']));
    return <ImageOutput url={`data:image/svg+xml,${svg}`} label={label} />;
  }
  if (data['text/html'])
    return <SandboxedFrame html={joinMultiline(data['text/html'])} label="HTML output" />;
  const text = data['text/markdown'] ?? data['text/latex'];
  const value = text
    ? joinMultiline(text)
    : (data['application/json'] ?? joinMultiline(data['text/plain']));
  return <Text value={value} variant="plain" />;
}
