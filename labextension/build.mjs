// Builds the view twice: as a prebuilt JupyterLab extension, and as one module for the widget.
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { build } from 'esbuild';

const BUNDLED_PACKAGES = ['preact', 'papaparse', 'hyparquet'];
const WIDGET_DIRECTORY = '../osorch/client/widget/static';
const commonOptions = { bundle: true, format: 'esm', target: 'es2022', logLevel: 'warning' };

const styles = await build({
  ...commonOptions,
  entryPoints: ['style/index.css'],
  minify: true,
  write: false
});
commonOptions.define = { STYLES: JSON.stringify(styles.outputFiles[0].text) };

const licences = BUNDLED_PACKAGES.map(
  name => `${name}:\n${readFileSync(`node_modules/${name}/LICENSE`)}`
);
await build({
  ...commonOptions,
  entryPoints: ['src/widget/view.ts'],
  outdir: WIDGET_DIRECTORY,
  minify: true,
  footer: { js: `/*\n${licences.join('\n')}*/` }
});
await build({
  ...commonOptions,
  entryPoints: ['src/widget/loader.ts'],
  outdir: WIDGET_DIRECTORY,
  minify: true
});
await build({
  ...commonOptions,
  entryPoints: ['src/lab/plugin.ts'],
  outdir: 'lib',
  packages: 'external'
});

execFileSync(
  process.execPath,
  [
    'node_modules/@jupyter/builder/lib/build-labextension.js',
    '--core-package-file',
    `${process.cwd()}/node_modules/@jupyterlab/core-meta/core.package.json`,
    process.cwd()
  ],
  { stdio: 'inherit' }
);
