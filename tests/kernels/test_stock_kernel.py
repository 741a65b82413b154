"""Notebooks give the same outputs in a child as under stock nbclient, in a crowded environment."""

import functools
import json
import re
import tempfile

import nbclient
import nbformat
import pytest

NOTEBOOKS = {
    "outputs": [
        "print('a'); print('é', end='')\n1 + 1",
        "from IPython.display import *\nprint('gone'); clear_output(wait=True); print('kept')",
        "h = display('old', display_id=True); print('between'); h.update(HTML('<b>new</b>'))",
        "import asyncio\nawait asyncio.sleep(0)\n'awaited'",
        "import sys; print('warned', file=sys.stderr); 3;",
        "!echo shell",
        "import numpy as np, warnings; warnings.filterwarnings('ignore', 'Message serial')\n"
        "display(JSON({np.int64(1): np.float64(0.5)}))",
        "_, __, len(In), sorted(Out)",
    ],
    "magics": [
        "%matplotlib inline\n%config InlineBackend.figure_format = 'retina'",
        "import matplotlib.pyplot as plt\nplt.plot([1, 2]);",
        "%gui\n%gui asyncio",
        "%load_ext autoreload\n%autoreload 2",
        "dose = 3\n%store dose\ndel dose\n%store -r dose\ndose",
        "%who",
        "%%writefile helper.py\nDOSE = 4\nprint(__name__)",
        "%run helper.py\nimport helper; helper.DOSE + DOSE",
        "%%capture captured\nprint('hidden')",
        "captured.stdout",
        "%%bash\necho $((1 + 2))",
        "%env DOSE=5\n!echo $$DOSE",
        "import os\nos.mkdir('sub')\n%cd -q sub\n%cd -q -\nos.path.isdir('sub')",
        "%precision 2\n1 / 3",
        "%matplotlib agg\nplt.plot([1, 2]); plt.get_backend()",
        "%matplotlib inline\nplt.close('all'); plt.bar([1], [2]);",
    ],
    "pylab": ["%pylab inline --no-import-all", "plt.plot(np.arange(3));"],
    "detection": [
        "shell = get_ipython(); type(shell), type(shell.kernel), type(shell.displayhook)",
        "'IPKernelApp' in shell.config, hasattr(shell, 'kernel'), __name__",
        "from IPython import Application; type(Application.instance())",
        "import getpass, ipykernel; getpass.getuser(), ipykernel.get_connection_file()[-5:]",
        "import rich.console; rich.console.Console().is_jupyter",
        "from tqdm.auto import tqdm; 'notebook' in str(tqdm.__mro__)",
        "import multiprocessing; multiprocessing.get_start_method()",
        "__doc__, __spec__, __package__, __loader__",
        "import pdb; pdb.Pdb, pdb.set_trace.__module__",
        "import logging; logging.getLogger().handlers",
    ],
    "crowded": [
        "import numba, numpy as np, pandas as pd, plotly.express as px, polars as pl\n"
        "import seaborn as sns, statsmodels.api as sm, sympy, xarray as xr\n"
        "from sklearn.linear_model import Ridge\n%matplotlib inline",
        "frame = pd.DataFrame({'x': np.arange(9.0), 'y': np.arange(9.0) ** 2}); frame",
        "pl.from_pandas(frame).group_by(pl.col('x') > 4).sum().sort('x')",
        "sns.set_theme(); sns.scatterplot(frame, x='x', y='y');",
        "px.scatter(frame, x='x', y='y')",
        "x = sympy.Symbol('x'); sympy.integrate(sympy.sin(x) * x)",
        "numba.njit(lambda values: values.sum())(frame.y.to_numpy())",
        "print(xr.DataArray(frame).mean('dim_0'))",
        "print(Ridge().fit(frame[['x']], frame.y).coef_, sm.OLS(frame.y, frame.x).fit().params)",
        "np.log(np.zeros(1))",
    ],
    "settings after import": [
        "import matplotlib.pyplot as plt, numpy as np, pandas as pd, plotly.io, seaborn, sklearn\n"
        "import sympy, warnings, xarray as xr",
        "pd.describe_option()",
        "print(plotly.io.renderers.default, np.get_printoptions(), sklearn.get_config())",
        "plt.figure(); print(plt.rcParams, xr.get_options(), sympy.external.gmpy.GROUND_TYPES)",
    ],
    "import order": [
        "import PIL, matplotlib\n"
        "try: PIL.ImageFilter.BLUR\nexcept AttributeError as error: print(error)\n"
        "'rocket' in matplotlib.colormaps",
        "import PIL.ImageFilter, seaborn\n'rocket' in matplotlib.colormaps",
        "import warnings; warnings.simplefilter('ignore')",
        "import statsmodels.tools.sm_exceptions as errors\n"
        "warnings.warn('shown, because its import added a filter', errors.ConvergenceWarning)",
    ],
    "own seed before imports": [
        "import random; random.seed(1)\nimport sklearn.ensemble\nrandom.random()",
    ],
    "variables before imports": [
        "import os; os.environ['MPLBACKEND'] = 'svg'",
        "import matplotlib; matplotlib.get_backend()",
    ],
}
KERNEL_TMP_PREFIX = re.compile(r"\S*ipykernel_\d+/")


def normalize_outputs(outputs):
    """Merge each stream as a child does: between other outputs, stdout comes before stderr."""
    normalized, streams = [], {"stdout": "", "stderr": ""}
    for output in [*outputs, None]:
        if output and output["output_type"] == "stream":
            streams[output["name"]] += output["text"]
            continue
        normalized += [
            {name: KERNEL_TMP_PREFIX.sub("", text)} for name, text in streams.items() if text
        ]
        normalized += [json.loads(json.dumps(output))] if output else []
        streams = dict.fromkeys(streams, "")
    return normalized


@functools.cache
def execute_with_nbclient(name):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, NOTEBOOKS[name])])
    with tempfile.TemporaryDirectory() as directory:
        nbclient.execute(notebook, cwd=directory, kernel_name="python3")
    return [normalize_outputs(cell.outputs) for cell in notebook.cells]


@pytest.mark.parametrize("mode", ["namespaces", "landlock"])
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_outputs_equal_those_of_stock_nbclient(get_harness, name, mode):
    expected = execute_with_nbclient(name)

    cells = get_harness(mode).run_cells(*NOTEBOOKS[name]).cells

    assert cells[-1].status == "ok", cells[-1].error
    for source, cell, expected_outputs in zip(NOTEBOOKS[name], cells, expected, strict=True):
        assert normalize_outputs(cell.outputs) == expected_outputs, source
