"""Selects the imports that a template executes ahead of a child.

The selection depends on that child's code and inputs alone, so no child affects what another sees.
"""

import ast
import functools
import os
import re
import sys
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from osorch.formats.cells import find_imports, parse_without_magics
from osorch.kernels.port import KernelInput

type ImportStep = tuple[str, ...]
"""The modules of one library, which one template imports."""

# A template is not confined, so it imports only libraries that do nothing but define things.
# Children share a template as far as their steps agree, so the commonest libraries come first.
LIBRARIES = tuple(
    """
    numpy pandas pyarrow matplotlib scipy seaborn sklearn statsmodels mpl_toolkits PIL joblib
    threadpoolctl skimage patsy formulaic sympy mpmath networkx xarray h5py numba dateutil pytz
    openpyxl plotly altair narwhals bokeh astropy Bio shapely pyproj geopandas lifelines torch yaml
    jinja2 requests urllib3 pydantic jsonschema tqdm lxml bs4 numexpr bottleneck
    """.split()  # noqa: SIM905
)
# These add colormaps, accessors or settings to other libraries, which earlier code must not see.
_EXTENDS_OTHERS = frozenset({"seaborn", "mpl_toolkits", "geopandas", "astropy", "lifelines"})
# These parts are programs, open windows, or change how the rest of their library behaves.
_UNSAFE_PART = re.compile(
    r"_.*|.*(test|experimental|setup|distutils|f2py|script|tool\b|bench|example|demo"
    r"|sphinx|cuda|distributed|pylab|backend|qt|tk|gtk|wx|contrib|cli\b|auto|notebook"
    r"|sampledata).*",
    re.IGNORECASE,
)
# Each further step is one more fork in a kernel's ancestry, which slows every later fork.
_SAME_STEP_AS = {"numpy": "pandas", "pyarrow": "pandas", "PIL": "matplotlib"}
_FRAME_CODECS = ("pyarrow.parquet", "pyarrow.compute")
# What a module imports on first use, or imports before it turns out to be unsafe to fork.
_COMPANIONS = {
    "numpy": ("numpy.random", "numpy.ma"),
    "pandas": (
        "numpy",
        *("pyarrow.pandas_compat", "pyarrow.vendored.version"),
        *("pandas.io.formats.string", "pandas.io.formats.html", "pandas.io.formats.csvs"),
    ),
    "matplotlib": ("numpy",),
    "matplotlib.pyplot": ("matplotlib.backends.backend_agg", "PIL.PngImagePlugin"),
    "scipy": ("numpy",),
    "seaborn": ("pandas", "matplotlib.pyplot", "scipy.stats"),
    "sklearn": ("scipy.stats",),
    "statsmodels": ("pandas", "scipy.stats"),
    "xarray": ("pandas",),
}
# After such code, an import can have another effect than it has in a template.
_AFFECTS_IMPORTS = re.compile(
    r'\benviron\b(?!\.get\(|\["PWD"\])|putenv|%(set_)?env\b|dotenv|%run\b|runpy|\bexec\('
    r"|filterwarnings|simplefilter|catch_warnings|resetwarnings|basicConfig"
    r"|sys\.modules|sys\.meta_path|matplotlibrc|stylelib|(?<![\w.])random\.seed"
)
# A preloaded matplotlib keeps the template's directories.
_NEEDS_FRESH_MATPLOTLIB = re.compile(r"usetex|get_cachedir|get_configdir")
_INERT_LINE = re.compile(r"\s*(#|$|%(matplotlib|config|load_ext|autoreload)\b)")
_MAX_SOURCE_BYTES = 1 << 20


def select_preloads(
    sources: Sequence[str], inputs: Sequence[KernelInput], sites: Sequence[str]
) -> tuple[ImportStep, ...]:
    """`sources` are the cells that the child will execute, in order."""
    user_modules: dict[str, list[KernelInput]] = {}
    for item in inputs:
        if item.filename.endswith(".py"):
            user_modules.setdefault(re.split(r"[./]", item.filename)[0], []).append(item)
    has_rc_file = any(os.path.basename(item.filename) == "matplotlibrc" for item in inputs)
    scanner = _ImportScanner(user_modules, sites)
    if not (has_rc_file or any(map(_NEEDS_FRESH_MATPLOTLIB.search, sources))):
        scanner.add_sources(sources)
    has_frames = any(item.format in ("frame", "series") for item in inputs)
    has_arrays = any(item.format == "array" for item in inputs)
    value_libraries = ("pandas",) * has_frames + ("numpy",) * has_arrays
    names = _add_companions((*value_libraries, *scanner.names), user_modules, sites)
    if "pandas" in names and (has_frames or _may_store_frames(sources)):
        is_imported = any(name.startswith("pyarrow") for name in scanner.names)
        names |= _add_companions(() if is_imported else _FRAME_CODECS, user_modules, sites)
    steps: dict[str, list[str]] = {library: [] for library in LIBRARIES}
    for name in sorted(names):
        library = name.partition(".")[0]
        steps[_SAME_STEP_AS.get(library, library)].append(name)
    return tuple(tuple(step) for step in steps.values() if step)


def _may_store_frames(sources: Sequence[str]) -> bool:
    """A frame is stored as Parquet where it is the value of the last expression."""
    tree = parse_without_magics(sources[-1])
    match tree.body[-1:] if tree else ():
        case [ast.Expr(ast.Call(ast.Name("print")))]:
            pass
        case [ast.Expr()]:
            return True
    return any("parquet" in source for source in sources)


class _ImportScanner:
    def __init__(self, user_modules: dict[str, list[KernelInput]], sites: Sequence[str]) -> None:
        self.names: list[str] = []
        self._sites = sites
        self._available_names = {*user_modules, *sys.stdlib_module_names, "osorch"}
        self._unread_modules = dict(user_modules)
        self._earlier_code = ""
        self._is_stopped = False

    def add_sources(self, sources: Iterable[str]) -> None:
        for source in sources:
            for text, names in _split_statements(source):
                if self._is_stopped or _AFFECTS_IMPORTS.search(text + " ".join(names)):
                    self._is_stopped = True
                    return
                for name in names:
                    self._add_import(name)
                self._earlier_code += text

    def _add_import(self, name: str) -> None:
        library, *parts = name.split(".")
        if files := self._unread_modules.pop(library, None):
            texts = [_read_module(file.path, file.sha256) for file in files]
            # Their order of execution is not known.
            self._is_stopped |= len(texts) > 1 and any(map(_AFFECTS_IMPORTS.search, texts))
            self.add_sources(texts)
        elif not (library in self._available_names or _is_installed(library, self._sites)):
            self._is_stopped = True  # A module that cannot be read from here may do anything.
        elif not self._is_stopped:
            # Code that uses a submodule before importing it must fail, as it does in Jupyter.
            is_used_early = any(f".{part}." in self._earlier_code for part in parts[:1])
            if not (is_used_early or (library in _EXTENDS_OTHERS and "(" in self._earlier_code)):
                self.names.append(name)


@functools.lru_cache(maxsize=1024)
def _read_module(path: Path, _sha256: str) -> str:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_SOURCE_BYTES).decode(errors="replace")
    except OSError:
        return ""  # Staging it fails with the cause.


@functools.lru_cache(maxsize=1024)
def _split_statements(source: str) -> list[tuple[str, tuple[str, ...]]]:
    """Split `source` into runs of code without imports, and the imports between them."""
    lines = source.split("\n")
    statements: list[tuple[str, tuple[str, ...]]] = []
    tree = parse_without_magics(source) if "import" in source else None
    start = 0
    for node in tree.body if tree else ():
        if names := tuple(find_imports(node)):
            is_import = isinstance(node, ast.Import | ast.ImportFrom)
            end = node.end_lineno or node.lineno
            text = _join_code(lines[start : node.lineno - 1 if is_import else end])
            if is_import and node.col_offset:
                text += lines[node.lineno - 1][: node.col_offset]
            statements += [(text, ()), ("", names)]
            start = end - 1 if ";" in lines[end - 1] else end
    return [*statements, (_join_code(lines[start:]), ())]


def _join_code(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines if not _INERT_LINE.match(line))


def _is_installed(name: str, sites: Sequence[str]) -> bool:
    """An editable install is not: it may change under a template that has imported it."""
    paths = (os.path.join(site, *name.split(".")) for site in sites)
    return any(os.path.isdir(path) or os.path.isfile(f"{path}.py") for path in paths)


def _add_companions(
    names: Sequence[str], user_modules: Container[str], sites: Sequence[str]
) -> set[str]:
    """Return the eligible ones of `names`, with their libraries and companions."""
    imports_pillow = any(name.partition(".")[0] == "PIL" for name in names)
    selected: set[str] = set()
    pending = [name for name in names if not any(map(_UNSAFE_PART.fullmatch, name.split(".")[1:]))]
    while pending:
        name = pending.pop()
        library = name.partition(".")[0]
        is_eligible = library in LIBRARIES and library not in user_modules
        if name not in selected and is_eligible and _is_installed(name, sites):
            selected.add(name)
            pending.append(library)
            for companion in _COMPANIONS.get(name, ()):
                # It would become an attribute of a package that the child has its own name for.
                if not (imports_pillow and companion.startswith("PIL.")):
                    pending.append(companion)
    return selected
