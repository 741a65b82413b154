/** An artifact's preview. Only the first bytes of a text file are fetched. */
import { parquetMetadata, parquetReadObjects, parquetSchema } from 'hyparquet';
import Papa from 'papaparse';
import type { ComponentChildren } from 'preact';
import type { ArtifactInfo } from '../model/contracts.ts';
import type { Run } from '../model/run.ts';
import { Notice, Placeholder, ScrollRegion, Text } from './components.tsx';
import { useFetch } from './context.ts';
import { formatBytes, formatCount, sanitizeText } from './format.ts';
import { ImageOutput, SandboxedFrame } from './Outputs.tsx';

const MAX_FILE_BYTES = 32 * 1024 ** 2;
const HEAD_BYTES = 64 * 1024;
const MAX_ROWS = 50;
const MAX_COLUMNS = 60;
const IMAGE_SUBTYPES = new Map(
  Object.entries({
    png: 'png',
    jpg: 'jpeg',
    jpeg: 'jpeg',
    gif: 'gif',
    webp: 'webp',
    svg: 'svg+xml'
  })
);

export const getExtension = ({ filename }: ArtifactInfo): string =>
  filename.match(/\.(\w+)$/)?.[1].toLowerCase() ?? '';
export const isImage = (artifact: ArtifactInfo): boolean =>
  IMAGE_SUBTYPES.has(getExtension(artifact));

export function Preview({ run, artifact }: { run: Run; artifact: ArtifactInfo }) {
  const { value, errorMessage } = useFetch(() => loadPreview(run, artifact), [artifact.id]);
  if (errorMessage)
    return <Notice status="warning">No preview: {sanitizeText(errorMessage)}</Notice>;
  return <>{value ?? <Placeholder>Loading…</Placeholder>}</>;
}

async function loadPreview(run: Run, artifact: ArtifactInfo): Promise<ComponentChildren> {
  if (artifact.kind === 'folder')
    return <Placeholder>A folder. Download it as a tar file.</Placeholder>;
  const extension = getExtension(artifact);
  const label = sanitizeText(artifact.name);
  const needsEntireFile = IMAGE_SUBTYPES.has(extension) || /^(html?|parquet)$/.test(extension);
  if (needsEntireFile && artifact.size > MAX_FILE_BYTES) {
    return <Placeholder>No preview above {formatBytes(MAX_FILE_BYTES)}.</Placeholder>;
  }
  const maxBytes = needsEntireFile ? Infinity : HEAD_BYTES;
  const content = await run.server!.fetchContent(run.project, artifact.id, maxBytes);
  if (IMAGE_SUBTYPES.has(extension)) {
    const imageBlob = content.slice(0, content.size, `image/${IMAGE_SUBTYPES.get(extension)}`);
    return <ImageOutput url={await readDataUrl(imageBlob)} label={label} />;
  }
  if (extension === 'parquet') return renderParquetTable(await content.arrayBuffer(), label);
  const text = await content.text();
  if (needsEntireFile) return <SandboxedFrame html={text} label={label} />;
  if (text.includes('\0')) return <Placeholder>A binary file, with no preview.</Placeholder>;
  const isTruncated = artifact.size > content.size;
  if (extension === 'csv' || extension === 'tsv') {
    const { data } = Papa.parse<string[]>(text, { skipEmptyLines: true });
    const [header = [], ...rows] = isTruncated && data.length > 1 ? data.slice(0, -1) : data;
    return (
      <Table
        {...{ label, header }}
        rows={rows.slice(0, MAX_ROWS)}
        totalRowCount={isTruncated ? null : rows.length}
      />
    );
  }
  return (
    <>
      <ScrollRegion label={label} variant="os-excerpt">
        <Text value={text || '(empty)'} />
      </ScrollRegion>
      {isTruncated && <div class="os-dim">The first {formatBytes(HEAD_BYTES)}</div>}
    </>
  );
}

function readDataUrl(content: Blob): Promise<string> {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result as string);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(content);
  });
}

async function renderParquetTable(file: ArrayBuffer, label: string) {
  const metadata = parquetMetadata(file);
  const totalRowCount = Number(metadata.num_rows);
  const records = await parquetReadObjects({
    file,
    metadata,
    rowEnd: Math.min(totalRowCount, MAX_ROWS)
  });
  // The order comes from the schema, because an object lists integer keys such as 2020 first.
  const fields = parquetSchema(metadata).children.map(child => child.element.name);
  const pandasMetadata = metadata.key_value_metadata?.find(entry => entry.key === 'pandas')?.value;
  const indexLevels: unknown[] = JSON.parse(pandasMetadata ?? '{}').index_columns ?? [];
  const indexColumns = fields.filter(name => indexLevels.includes(name));
  const columns = [...indexColumns, ...fields.filter(name => !indexColumns.includes(name))];
  const header = columns.map(name => name.replace(/^__index_level_\d+__$/, ''));
  const rows = records.map(record => columns.map(name => formatCell(record[name])));
  return (
    <Table {...{ label, header, rows, totalRowCount }} indexColumnCount={indexColumns.length} />
  );
}

function formatCell(value: unknown): string {
  if (value instanceof Date) return value.toISOString();
  if (typeof value === 'number' && !Number.isInteger(value))
    return `${Number(value.toPrecision(6))}`;
  if (typeof value !== 'object' || value === null) return String(value ?? '');
  return JSON.stringify(value, (_, part) => (typeof part === 'bigint' ? String(part) : part));
}

interface TableProps {
  label: string;
  header: string[];
  rows: string[][];
  totalRowCount: number | null;
  /** How many of the first columns are the index. */
  indexColumnCount?: number;
}

function Table({ label, header, rows, totalRowCount, indexColumnCount = 0 }: TableProps) {
  const truncateCells = (cells: string[]) =>
    cells.slice(0, MAX_COLUMNS).map(cell => sanitizeText(cell.slice(0, 200)));
  const truncationLabel = `The first ${formatCount(rows.length, 'row')}${totalRowCount ? ` of ${totalRowCount.toLocaleString()}` : ''}`;
  return (
    <>
      <ScrollRegion label={label} variant="os-excerpt">
        <table class="os-table os-data">
          <thead>
            <tr>
              {truncateCells(header).map(name => (name ? <th scope="col">{name}</th> : <td />))}
            </tr>
          </thead>
          <tbody>
            {rows.map(row => (
              <tr>
                {truncateCells(row).map((cell, index) =>
                  index < indexColumnCount ? <th scope="row">{cell}</th> : <td>{cell}</td>
                )}
              </tr>
            ))}
          </tbody>
        </table>
      </ScrollRegion>
      <div class="os-dim">
        {totalRowCount === rows.length ? formatCount(totalRowCount, 'row') : truncationLabel},{' '}
        {header.length > MAX_COLUMNS && `${MAX_COLUMNS - indexColumnCount} of `}
        {formatCount(header.length - indexColumnCount, 'column')}
      </div>
    </>
  );
}
