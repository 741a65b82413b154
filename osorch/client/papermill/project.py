"""Finds the project, which is all that a notebook can read, and handles absolute paths to it."""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import InvalidRequest

FILES_VARIABLE = "OSORCH_PAPERMILL_FILES"
ROOT_MARKERS = (".git", ".hg", ".here", "pyproject.toml", "setup.py", "pixi.toml")
_WEAK_ROOT_MARKERS = ("data", "requirements.txt", "environment.yml", "README.md")
_CODE_DIRECTORIES = ("notebooks", "notebook", "nbs", "analysis", "analyses", "scripts", "code")
ROOT_HINT = (
    "If the project's root is higher up, create an empty file named .here there. Otherwise put a "
    "symbolic link to the path in the project, and use the link."
)
ROOT_VARIABLE = "_osorch_root"
_TOKEN = re.compile(
    r"""(?P<magic>^[ \t]*[!%].*)|\#.*|(?P<prefix>(?<!\w)[rRfFuUbB]{1,2})?"""
    r"""(?P<literal>(?P<quote>'''|\"\"\")(?:\\[\s\S]|[^\\])*?(?P=quote)"""
    r"""|'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")""",
    re.MULTILINE,
)


def find_notebook_directory(working_directory: Path, input_path: str) -> tuple[Path, Path]:
    """Return the notebook's directory, and the one that papermill left for `--cwd`."""
    for start_directory in (working_directory, *working_directory.parents):
        if input_path and os.path.isfile(path := start_directory / input_path):
            return path.parent.resolve(), start_directory
    return working_directory, working_directory


def find_project_root(working_directory: Path, input_path: str) -> Path:
    candidates = [working_directory, *takewhile(_may_be_project, working_directory.parents)]
    for candidate in candidates:
        if _has_marker(candidate, ROOT_MARKERS):
            return candidate
    notebook_directory, start_directory = find_notebook_directory(working_directory, input_path)
    # Each is evidence that the project reaches at least that far up.
    roots = [working_directory, start_directory]
    roots += [path for path in candidates if (path / STORE_DIRECTORY).is_dir()][:1]
    if notebook_directory == working_directory:
        roots += [path.parent for path in candidates[:2] if path.name.lower() in _CODE_DIRECTORIES]
        nearest = (working_directory, working_directory.parent)
        roots += [path for path in nearest if _has_marker(path, _WEAK_ROOT_MARKERS)][:1]
    return max((root for root in roots if root in candidates), key=candidates.index)


def _has_marker(directory: Path, markers: tuple[str, ...]) -> bool:
    return any(os.path.exists(directory / marker) for marker in markers)


def _may_be_project(path: Path) -> bool:
    """The home directory, anything above it, and directories such as /tmp hold many projects."""
    return not (Path.home().resolve().is_relative_to(path) or path.stat().st_mode & stat.S_ISVTX)


def check_parameters(parameters: Mapping[str, Any], project_root: Path) -> None:
    """Reject paths outside the project, since a write there could be lost with the private /tmp."""
    for name, parameter in parameters.items():
        for value in () if name.startswith("PAPERMILL_") else _iterate_strings(parameter):
            prefix = re.match(r"/[^/\0]+(?=/)|(\.\.|~)(?=/|$)|/tmp$", value)
            if not prefix or "\0" in value or not os.path.isdir(os.path.expanduser(prefix[0])):
                continue
            if not Path(os.path.abspath(value)).is_relative_to(project_root) or prefix[0] == "~":
                raise InvalidRequest(
                    f"The parameter {name} is the path {value!r}, and a confined kernel sees only "
                    f"the project {project_root}. Give a path inside it, such as one relative to "
                    f"the working directory. {ROOT_HINT}"
                )


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_strings(item)


def relocate_paths(source: str, language: str, root: Path, working_directory: Path) -> str:
    """Rewrite each literal path under `root` in `source` to the same path under the workspace."""
    # papermill escapes the non-ASCII characters of a parameter.
    variants = str(root), str(root).encode("unicode_escape").decode()
    pattern = re.compile(rf"(?<![\w.])(?:{'|'.join(map(re.escape, variants))})(?=[/'\"\s]|$)")
    if language != "python":
        return pattern.sub(os.path.relpath(root, working_directory), source)

    def relocate_token(token: re.Match[str]) -> str:
        prefix, text = (token["prefix"] or "").lower(), token["magic"] or token["literal"]
        if not text or "b" in prefix or not pattern.search(text):
            return token[0]
        if token["literal"] and "f" not in prefix:
            prefix, text = f"{prefix.strip('u')}f", text.replace("{", "{{").replace("}", "}}")
        return prefix + pattern.sub(f"{{{ROOT_VARIABLE}}}", text)

    return _TOKEN.sub(relocate_token, source) if pattern.search(source) else source
