"""Selects the project files that a notebook refers to, for its workspace and its export."""

import glob
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from osorch.client.papermill.expressions import UNKNOWN, ImportReference, PathAnalyzer
from osorch.client.papermill.project import ROOT_HINT, ROOT_MARKERS
from osorch.contracts.errors import InvalidRequest
from osorch.contracts.limits import MIB

MAX_FILES = 5000
_MAX_DATA_BYTES = MIB
_IGNORED_NAMES = ("__pycache__", "node_modules")
_PRIVATE_NAME = re.compile(
    r"\.(git|hg|svn|here|osorch|ipynb_checkpoints|DS_Store|ssh|aws|gnupg|pgpass|Renviron|env.*"
    r"|.*(rc|history|secret.*|token.*|credential.*|key.*))",
    re.IGNORECASE,
)
_CODE_SUFFIXES = (".py", ".ipy", ".ipynb", ".r", ".sh")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_COMPANION_SUFFIXES = (
    ".bai", ".crai", ".dict", ".shx", ".dbf", ".prj", ".cpg", ".hdr", ".img", ".bim", ".fam",
    ".bval", ".bvec", ".vmrk", ".eeg", ".fdt",
)  # fmt: skip
_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/lib", "/etc", "/dev", "/proc", "/sys", sys.prefix)
_WORD_SEPARATOR = re.compile(r"""[\s'"=,;()<>|?]|\b[\w+]+:///|^file:""")
# In a configuration file, a word before `:` or `=` is a key.
_DATA_WORD = re.compile(r"""(?<![^\s"',;=\[])[\w./*-]++(?!["']?\s*[:=])""")


class FileSelection:
    """All paths are absolute and normalized, with their symbolic links unresolved."""

    def __init__(self, working_directory: Path, project_root: Path, *, selects_data: bool) -> None:
        self.working_directory, self.project_root = working_directory, project_root
        self.selects_data = selects_data
        """If false, `add_notebook` selects only modules and empty directories."""
        self.root = working_directory
        """The highest directory that the notebook reaches. It becomes the workspace."""
        self.paths: set[Path] = set()
        self.large_directories: set[Path] = set()
        """Directories with over `MAX_FILES` entries, which are passed by reference."""
        self.import_directories: list[Path] = []
        """Entries of the interpreter's own import path, such as an editable install's."""
        self.searched_directories: set[Path] = set()
        """Directories in which one of the notebook's globs was expanded."""
        self.warnings: list[str] = []
        self.ancestors = list(filter(self._is_in_project, (self.root, *self.root.parents)))
        self._analyzer = PathAnalyzer(working_directory, project_root, self._add_import)
        self._code = ""
        self._visited: set[object] = set()

    def add_notebook(self, cells: Iterable[Any], language: str) -> None:
        self._add_cells(cells, language)
        analyzer, visited_count = self._analyzer, -1
        while visited_count != len(self._visited):  # Selected files refer to more files.
            visited_count = len(self._visited)
            for reference in dict.fromkeys(analyzer.imports):  # `sys.path` may have grown since.
                self._add_import(reference)
            analyzer.analyze_functions()
            directories = analyzer.directories | analyzer.import_paths
            for pattern in self._resolve_globs(self._filter_unvisited("directory", directories)):
                self._add_parent_directories(_unescape_glob(pattern) / "_")
            listed_paths = self._filter_unvisited("listing", analyzer.listed_paths)
            strings = self._filter_unvisited("path", analyzer.paths)
            for pattern in self._resolve_globs([*listed_paths, *self._extract_paths(strings)]):
                self._add_pattern(pattern)

    def add_globs(self, patterns: Sequence[str]) -> None:
        base = glob.escape(str(self.working_directory))
        for pattern in patterns:
            absolute = os.path.normpath(os.path.join(base, pattern))
            matches = list(map(Path, glob.glob(absolute, recursive=True, include_hidden=True)))
            if not matches or not all(map(self._is_in_project, matches)):
                raise InvalidRequest(
                    f"{pattern!r}, relative to {self.working_directory}, matches nothing inside "
                    f"the project {self.project_root}. Correct it. {ROOT_HINT}"
                )
            for path in matches:
                self._add_tree(path)

    def get_name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def is_in_large_directory(self, path: Path) -> bool:
        return not self.large_directories.isdisjoint((path, *path.parents))

    def list_directory(self, directory: Path) -> list[Path]:
        return sorted(filter(self._is_selectable, directory.iterdir()))

    def list_tree(self, directory: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
        ancestors |= {os.path.realpath(directory)}
        for path in self.list_directory(directory):
            if os.path.realpath(path) not in ancestors:
                yield path
                yield from self.list_tree(path, ancestors) if path.is_dir() else ()

    def _filter_unvisited(self, kind: str, values: set[str]) -> list[str]:
        state = kind, len(self._analyzer.working_directories)
        unvisited = sorted(value for value in values if (state, value) not in self._visited)
        self._visited.update((state, value) for value in unvisited)
        return unvisited

    def _add_cells(self, cells: Iterable[Mapping[str, Any]], language: str) -> None:
        for cell in cells:
            tags, source = cell.get("metadata", {}).get("tags", ()), "".join(cell["source"])
            if cell["cell_type"] != "code" or "skip-execution" in tags:
                continue
            self._code += f"{source}\n"
            if language == "python":
                self._analyzer.add_python(source, overrides="injected-parameters" in tags)
            else:
                self._analyzer.add_other_language(source)

    def _is_in_project(self, path: Path) -> bool:
        return path.is_relative_to(self.project_root)

    def _resolve_globs(self, values: Iterable[str]) -> Iterator[Path]:
        """Yield each absolute glob that one of `values` may stand for."""
        root = str(self.project_root)
        for value in (value for value in values if value != UNKNOWN):
            bases: Iterable[str | Path] = sorted(self._analyzer.working_directories)
            if value.startswith(UNKNOWN) and "/" in value:  # As in `root / "data"`.
                value = re.sub(rf"^([^/]*{UNKNOWN}[^/]*(/|$))+", "", value)
                name = value.partition("/")[0]
                # A wildcard under an unknown directory is no reason to select the project's root.
                bases = [path for path in self.ancestors if name and os.path.exists(path / name)]
            value = re.sub(f"{UNKNOWN}+", "*", value)
            value = os.path.expanduser(value) if value.startswith("~/") else value
            for base in bases:
                absolute = os.path.normpath(os.path.join(base, value))
                yield Path(absolute.replace(root, glob.escape(root), 1))

    def _extract_paths(self, strings: Iterable[str]) -> Iterator[str]:
        """Yield those of `strings`, and of the words in them, that may be paths."""
        for text in strings:
            words = (word for word in _WORD_SEPARATOR.split(text) if "/" in word or "." in word)
            for path in {text} if text.startswith(str(self.project_root)) else {text, *words}:
                # "*" and f"{a}s" are not meant as globs, and would match whole directories.
                is_wildcard = re.match(rf"[{UNKNOWN}*?\[][^./]*$", path)
                has_name = re.search(r"\w", path) or not path.strip("./")
                if has_name and not is_wildcard and "\n" not in path and 0 < len(path) < 1000:
                    yield path

    def _add_pattern(self, pattern: Path) -> None:
        literal = _unescape_glob(pattern)
        if not self._is_in_project(literal):
            self._warn_of_outside_path(literal)
            return
        if literal in self.ancestors:
            self._add_parent_directories(literal / "_")
            return
        self._add_parent_directories(literal)
        is_private = _PRIVATE_NAME.fullmatch(literal.name) and literal.name not in ROOT_MARKERS
        if is_private and os.path.isfile(literal):
            self.warnings.append(f"The notebook does not get {literal}, since it may hold secrets.")
        if not self.selects_data:
            return
        parent = _get_existing_parent(literal)
        if os.path.exists(literal) or not glob.has_magic(str(pattern)):
            matches = [literal, *self._find_companions(literal)]
        else:
            self.searched_directories.add(parent)
            matches = [*map(Path, islice(glob.iglob(str(pattern), recursive=True), MAX_FILES + 1))]
        if len(matches) > MAX_FILES and parent not in self.ancestors:
            matches = [parent]
        for match in matches:
            paths = takewhile(lambda path: path not in self.ancestors, (match, *match.parents))
            if all(self._is_selectable(path, literal.is_relative_to(path)) for path in paths):
                self._add_tree(match)
                if match == literal and match.is_file():
                    self._analyze_file(match)

    def _find_companions(self, path: Path) -> Iterator[Path]:
        """Yield files that are opened along with `path`, such as an index or a journal."""
        is_bare_word = path.parent in self.ancestors and not os.path.exists(path)
        if is_bare_word or os.path.isdir(path):
            return
        yield from map(Path, glob.glob(f"{glob.escape(str(path))}.*"))
        yield Path(f"{path}-wal")
        yield from (path.with_suffix(suffix) for suffix in _COMPANION_SUFFIXES)

    def _warn_of_outside_path(self, path: Path) -> None:
        is_system_path = any(map(path.is_relative_to, _SYSTEM_DIRECTORIES))
        is_plausible = os.path.exists(path) or _get_existing_parent(path) != Path("/")
        if is_plausible and not is_system_path and path not in self.project_root.parents:
            self.warnings.append(
                f"The notebook mentions {path}, which is outside the project {self.project_root}. "
                f"A confined kernel cannot read it, and no write to it is kept. {ROOT_HINT}"
            )

    def _add_parent_directories(self, path: Path) -> None:
        if not self._is_in_project(path.parent):
            return
        parent = _get_existing_parent(path)
        while not parent.is_relative_to(self.root):
            self.root = self.root.parent
        while parent not in self.ancestors:
            self.paths.add(parent)
            parent = parent.parent

    def _add_tree(self, path: Path) -> None:
        if ("tree", path) in self._visited:
            return
        self._visited.add(("tree", path))
        self._add_parent_directories(path / "_" if path.is_dir() else path)
        members = list(islice(self.list_tree(path), MAX_FILES + 1)) if path.is_dir() else [path]
        if len(members) > MAX_FILES and path not in self.ancestors:
            self.large_directories.add(path)
        else:
            self.paths.update(members)

    def _is_selectable(self, path: Path, is_named: bool = False) -> bool:
        name = path.name
        if name in _IGNORED_NAMES or not name.isprintable() or _PRIVATE_NAME.fullmatch(name):
            return False
        # Elsewhere, hidden files are part of the data, as a Zarr store's metadata is.
        if name.startswith(".") and not is_named and path.parent in self.ancestors:
            return False
        # Other runs' output notebooks accumulate in a project, and may be half written.
        if name.endswith(".ipynb") and not is_named and name not in self._code:
            return False
        if not os.access(path, os.R_OK):
            return False
        if path.is_dir():
            return not any(os.path.exists(path / marker) for marker in ("pyvenv.cfg", "conda-meta"))
        return path.is_file()

    def _analyze_file(self, path: Path) -> None:
        suffix, analyzer = path.suffix.lower(), self._analyzer
        is_data = suffix in _CONFIG_SUFFIXES + _TABLE_SUFFIXES
        is_parsed = suffix in _CODE_SUFFIXES or (is_data and path.stat().st_size <= _MAX_DATA_BYTES)
        if not is_parsed or ("file", path) in self._visited:
            return
        self._visited.add(("file", path))
        text = path.read_text("utf-8-sig", errors="replace")
        if suffix in (".py", ".ipy"):
            analyzer.add_python(text, path)
        elif suffix == ".ipynb":
            with suppress(ValueError, LookupError, TypeError):  # The kernel reports it.
                self._add_cells(json.loads(text)["cells"], "python")
        elif suffix == ".r":
            analyzer.add_other_language(text)
        elif suffix == ".sh":
            analyzer.add_command(text)
        else:
            words = [word for word in _DATA_WORD.findall(text) if re.search("[A-Za-z]", word)]
            words = [word for word in words if "/" in word or suffix in _CONFIG_SUFFIXES]
            for word in islice(dict.fromkeys(words), MAX_FILES):
                if not word.startswith("/"):
                    analyzer.paths |= {f"{UNKNOWN}/{word}", str(path.parent / word)}

    def _add_import(self, reference: ImportReference) -> None:
        analyzer, parts = self._analyzer, [*filter(None, reference.module.split("."))]
        if UNKNOWN in reference.module or not parts:
            return
        if reference.directory:
            directories = [reference.directory]
        elif parts[0] in sys.stdlib_module_names:
            return
        else:
            values = sorted(analyzer.working_directories | analyzer.import_paths)
            directories = list(map(_unescape_glob, self._resolve_globs(values)))
            directories += self.ancestors if "sys.path" in self._code else []
            directories += filter(None, [reference.script_directory, self._find_package(parts[0])])
        for directory in filter(self._is_in_project, dict.fromkeys(directories)):
            self._add_module(directory, parts)

    def _add_module(self, directory: Path, parts: list[str]) -> None:
        for depth in range(1, len(parts) + 1):
            stem = directory.joinpath(*parts[:depth])
            if os.path.isfile(source := stem / "__init__.py"):
                self._add_tree(source if stem in self.ancestors else stem)
            elif os.path.isfile(source := Path(f"{stem}.py")):
                self._add_tree(source)
            else:
                for extension in glob.glob(f"{glob.escape(str(stem))}.*so"):
                    self._add_tree(Path(extension))
                continue
            self._analyze_file(source)

    def _find_package(self, package: str) -> Path | None:
        """Return the directory that holds `package`, if that is the project's own source."""
        spec = None
        with suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(package)
        if not (spec and spec.origin and spec.has_location) or package == "osorch":
            return None
        directory = Path(spec.origin).parents[1 if spec.submodule_search_locations else 0]
        if not self._is_in_project(directory) or directory.name.endswith("-packages"):
            return None
        if directory != self.working_directory and directory not in self.import_directories:
            self.import_directories.append(directory)
        return directory


def _unescape_glob(pattern: Path) -> Path:
    return Path(re.sub(r"\[([*?[])\]", r"\1", str(pattern)))


def _get_existing_parent(path: Path) -> Path:
    return next((parent for parent in path.parents if os.path.isdir(parent)), Path("/"))
