"""`osorch demo` executes the cells of the example notebook, so that the study has one source."""

import json
import os
import sys
from contextlib import redirect_stdout
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

lazy from IPython.core.interactiveshell import InteractiveShell
lazy from traitlets.config import Config

from osorch.client import text
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import InvalidRequest, OsorchError

_NOTEBOOK = "nhefs.ipynb"
_REQUIRED_PACKAGES = ("causaldata", "matplotlib", "pandas", "pyarrow", "statsmodels")
_REPORT = """\
Weight gained by quitting smoking, in kg, with 95% intervals:
{table}

Figure    {figure}
Export    {export}
Notebook  {notebook}

In the export, `papermill plan.ipynb out.ipynb` computes it all again.

Data: NHEFS (National Center for Health Statistics), as prepared by Hernán and Robins for
Causal Inference: What If, through the causaldata package."""


@accept_argument("path", nargs="?", metavar="FOLDER", help="default: osorch-demo")
def run_demo(invocation: Invocation) -> None:
    """Estimate what quitting smoking does to weight in NHEFS, with children, and export the run."""
    if missing := ", ".join(name for name in _REQUIRED_PACKAGES if not find_spec(name)):
        raise InvalidRequest(f"The demo needs {missing}. Run `pip install 'osorch[demo]'`.")
    options = invocation.options
    directory = Path(options.path or options.project or "osorch-demo").resolve()
    notebook = files("osorch.client.demo").joinpath(_NOTEBOOK).read_bytes()
    _prepare_directory(directory, notebook)
    os.chdir(directory)
    with redirect_stdout(sys.stderr):
        variables = _execute_cells(json.loads(notebook)["cells"])
    outcome = {
        "run": variables["session"].id,
        "estimates": variables["table"].to_dict("index"),
        "figure": str(variables["figure"].save(directory, overwrite=True)),
        "export": str(variables["exported"]),
    }
    table = text.format_table(
        ("", method, f"{row.estimate:.4f}", f"({row.low:.2f} to {row.high:.2f})")
        for method, row in variables["table"].iterrows()
    )
    report = _REPORT.format(table=table, notebook=directory / _NOTEBOOK, **outcome)
    invocation.print_output(outcome, report)


def _prepare_directory(directory: Path, notebook: bytes) -> None:
    try:
        is_repeated = (directory / _NOTEBOOK).is_file() and (directory / STORE_DIRECTORY).is_dir()
        for name in () if is_repeated else (_NOTEBOOK, "estimators.py", "effect.png"):
            if (path := directory / name).exists():
                raise InvalidRequest(f"The demo would overwrite {path}. Pass another FOLDER.")
        # A store of its own keeps the demo out of any enclosing project.
        (directory / STORE_DIRECTORY).mkdir(mode=0o700, parents=True, exist_ok=True)
        if not is_repeated:
            (directory / _NOTEBOOK).write_bytes(notebook)
    except OSError as error:
        message = f"Cannot write to {directory}: {error.strerror}. Pass another FOLDER."
        raise InvalidRequest(message) from None


def _execute_cells(cells: list[Any]) -> dict[str, Any]:
    settings = {"ast_node_interactivity": "none", "colors": "nocolor", "xmode": "Minimal"}
    config = Config({"InteractiveShell": settings, "HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config)
    for cell in cells:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown" and source.startswith("## "):
            print(source.splitlines()[0].removeprefix("## ") + "…")
        elif cell["cell_type"] == "code" and not (execution := shell.run_cell(source)).success:
            if isinstance(execution.error_in_exec, KeyboardInterrupt):
                raise KeyboardInterrupt
            raise OsorchError("The demo failed, as shown above. `osorch doctor` may show why.")
    return dict(shell.user_ns)
