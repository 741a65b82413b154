"""Finds the user's modules and scripts that a child's cells load, without executing anything."""

import ast
import functools
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

lazy import nbformat

from osorch.contracts.errors import KernelError
from osorch.formats import cells
from osorch.kernels.software import Software

_MAX_FILES = 2000
_MAX_PACKAGE_DATA_BYTES = 16 << 20
"""A larger file in a package is a data set, which must be passed as an input."""
_SCRIPT_SUFFIXES = (".py", ".ipy", ".ipynb", ".r")
_R_SOURCE = re.compile(r"""^[^#\n]*?\bsource\(\s*(?:file\s*=\s*)?["']([^"'\n]+)["']""", re.M)

type Reference = tuple[Literal["module", "script", "writefile"], str]


def _scan_python(source: str) -> Iterator[Reference]:
    if not re.search(r"import|%|run_\w+_magic", source):
        return
    if not (tree := cells.parse_cell(source)):  # The child's Python may be newer than the host's.
        for name in re.findall(r"^\s*(?:from|import)\s+(\w[\w.]*)", source, re.M):
            yield "module", name
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (("module", name) for name in cells.find_imports(node))
        elif isinstance(node, ast.Call):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            constants = [str(arg.value) for arg in node.args if isinstance(arg, ast.Constant)]
            match function, constants:
                case "import_module" | "__import__", [name, *_]:
                    yield "module", name
                case "run_cell_magic", ["writefile" | "file", line, *_] if line.split():
                    yield "writefile", os.path.normpath(line.split()[-1])
                case "run_line_magic" | "run_cell_magic", [magic, *_, argument]:
                    yield from _scan_magic(magic, argument)


def _scan_magic(magic: str, argument: str) -> Iterator[Reference]:
    if magic in cells.CODE_MAGICS:
        yield from _scan_python(argument)
    elif magic in ("load_ext", "aimport") and argument.split():
        yield "module", argument.split()[0]
    elif magic == "run":
        with suppress(ValueError):
            words = shlex.split(argument)
            target = next((word for word in words if not word.startswith("-")), "")
            filename = target if os.path.splitext(target)[1] else f"{target}.py"
            yield ("module", target) if "-m" in words else ("script", filename)


@functools.lru_cache(maxsize=1024)
def _scan_cell(source: str) -> list[Reference]:
    return list(_scan_python(source))


def _scan_r(source: str) -> list[Reference]:
    return [("script", name) for name in _R_SOURCE.findall(source)]


@functools.lru_cache(maxsize=4096)
def _scan_file(path: Path, _stat_signature: tuple[int, int]) -> list[Reference]:
    text = path.read_text("utf-8-sig", errors="replace")
    if path.suffix != ".ipynb":
        return _scan_r(text) if path.suffix.lower() == ".r" else list(_scan_python(text))
    try:
        notebook = nbformat.reads(text, as_version=4)
    except Exception:  # The child reports an invalid notebook when it runs it.
        return []
    return [*_scan_cell(cell.source) for cell in notebook.cells if cell.cell_type == "code"]


class ModuleFinder:
    """An instance performs one search, which blocks on the disk."""

    def __init__(self, software: Software, directory: str, hidden: Sequence[Path]) -> None:
        self._software, self._directory, self._hidden = software, Path(directory), hidden
        self._search_path = dict.fromkeys(map(Path, [directory, *software.user_module_path]))
        self._resolved_modules = {"osorch", "__main__", *sys.stdlib_module_names}
        self._pending: list[list[Reference]] = []
        self._files: dict[str, Path] = {}

    def find_files(self, sources: Sequence[str]) -> dict[str, Path]:
        """Return the path of each file that `sources` need, by workspace filename."""
        if self._software.environment.language == "python":
            self._pending = [_scan_cell(source) for source in reversed(sources)]
        elif self._software.environment.language == "r":
            self._pending = [_scan_r(source) for source in sources]
        # A read-only copy from an earlier run would make the `%%writefile` cell fail.
        written = {name for cell in self._pending for kind, name in cell if kind == "writefile"}
        while self._pending:
            references = self._pending.pop()
            for name in (name for kind, name in references if kind == "module"):
                self._add_module(name)
            for name in (name for kind, name in references if kind == "script"):
                self._add_script(os.path.normpath(name))
        return {name: path for name, path in self._files.items() if name not in written}

    def _add_file(self, filename: str, path: Path) -> None:
        if filename in self._files or not path.is_file() or not os.access(path, os.R_OK):
            return
        target = path.resolve()
        if target.suffix.lower() != path.suffix.lower():  # A link must not disguise data as code.
            return
        if len(self._files) == _MAX_FILES:
            raise KernelError(
                f"The code imports more than {_MAX_FILES} files of your own, among them {path}. "
                "Install that package into the environment."
            )
        self._files[filename] = target
        if path.suffix.lower() in _SCRIPT_SUFFIXES:
            status = target.stat()
            self._pending.append(_scan_file(target, (status.st_mtime_ns, status.st_size)))

    def _add_script(self, name: str) -> None:
        is_inside = not name.startswith(("/", "..")) and "\0" not in name
        if is_inside and name.lower().endswith(_SCRIPT_SUFFIXES):
            self._add_file(name, self._directory / name)
            # A script can import the modules in its own directory.
            self._search_path.setdefault(self._directory / os.path.dirname(name))

    def _add_module(self, name: str) -> None:
        top_level, *_ = parts = name.split(".")
        if top_level in self._resolved_modules or not all(map(str.isidentifier, parts)):
            return
        candidates = [directory / top_level for directory in self._search_path]
        if editable_path := self._software.editable_packages.get(top_level):
            candidates.append(Path(editable_path.removesuffix(".py")))
        if any(self._add_if_importable(top_level, stem) for stem in candidates):
            self._resolved_modules.add(top_level)
        elif not any(os.path.exists(f"{site}/{top_level}") for site in self._software.sites):
            # A namespace package may be a data directory, so only the named modules are added.
            for directory in filter(Path.is_dir, candidates):
                for depth in range(2, len(parts) + 1):
                    stem = directory.joinpath(*parts[1:depth])
                    if self._add_if_importable("/".join(parts[:depth]), stem):
                        break
                for path in directory.joinpath(*parts[1:]).glob("*.py") if len(parts) > 1 else ():
                    self._add_file("/".join([*parts, path.name]), path)

    def _add_if_importable(self, name: str, stem: Path) -> bool:
        if os.path.isfile(stem / "__init__.py"):
            for path in self._list_package_files(stem):
                self._add_file(f"{name}/{path.relative_to(stem)}", path)
            return True
        for suffix in (".py", *self._software.extension_suffixes):
            if os.path.isfile(f"{stem}{suffix}"):
                self._add_file(name + suffix, Path(f"{stem}{suffix}"))
                return True
        return False

    def _list_package_files(self, package: Path) -> Iterator[Path]:
        # A package that contains the project or the notebook would include all their data.
        data_roots, resolved = (self._directory.resolve(), *self._hidden), package.resolve()
        excludes_data = any(root.is_relative_to(resolved) for root in data_roots)
        for parent, directories, names in os.walk(package):
            visible = (name for name in directories if name[0] != "." and name != "__pycache__")
            directories[:] = sorted(visible)
            for path in (Path(parent, name) for name in sorted(names) if name[0] != "."):
                if path.suffix in (".py", ".so"):
                    yield path
                elif excludes_data or path.is_symlink() or path.suffix == ".ipynb":
                    continue
                elif path.lstat().st_size <= _MAX_PACKAGE_DATA_BYTES:
                    yield path
