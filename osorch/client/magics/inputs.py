"""Reads the values of `-i` and `--each` from the notebook."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from osorch.client.artifacts import Artifact
from osorch.client.results import ChildResult
from osorch.client.session import Session
from osorch.client.sweeps import MAX_COMBINATIONS, split_assignments
from osorch.contracts.errors import InvalidRequest
from osorch.guest import values


def split_names(arguments: Sequence[str]) -> list[str]:
    """Read `-i a,b` as `-i a -i b`, unless a file has that exact name."""
    names = (*([word] if os.path.exists(word) else word.split(",")) for word in arguments)
    return list(dict.fromkeys(names))


def build_input_fields(
    session: Session, names: Sequence[str], namespace: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the request fields that pass these variables and files to a child."""
    fields: dict[str, Any] = {"artifact_ids": [], "inputs": {}, "parameters": {}}
    for name in names:
        try:
            if name in namespace:
                _add_variable(session, name, namespace[name], fields)
            elif os.path.exists(os.path.expanduser(name)):
                _add_file(session, Path(name), fields)
            else:
                raise InvalidRequest(
                    f"There is no such variable, and no such file in {Path.cwd()}."
                )
        except InvalidRequest as error:
            raise InvalidRequest(f"-i {name}: {error}") from None
    return fields


def _add_variable(session: Session, name: str, value: Any, fields: dict[str, Any]) -> None:
    elements = value if isinstance(value, list) and value else [value]
    if isinstance(value, Artifact) and value.format:
        fields["inputs"][name] = value
    elif all(isinstance(element, Artifact | ChildResult) for element in elements):
        fields["artifact_ids"] += [*_get_artifact_ids(element) for element in elements]
    elif isinstance(value, os.PathLike):
        fields["parameters"][name] = _add_file(session, Path(value), fields)
    elif values.detect_format(value) or isinstance(value, list | dict):
        fields["inputs"][name] = session.add(value, name=name)
    else:
        fields["parameters"][name] = values.to_exact_json(value)


def _get_artifact_ids(source: Artifact | ChildResult) -> list[str]:
    if isinstance(source, Artifact):
        return [source.id]
    if source.status != "completed":
        raise InvalidRequest(f"{source.name!r} is {source.state}. Collect it, or retry it, first.")
    return source.artifact_ids


def _add_file(session: Session, path: Path, fields: dict[str, Any]) -> str:
    """Return its path in the child. A relative path is kept, so the cell also runs locally."""
    artifact = session.add(path)
    is_below_cwd = path.parts and not path.is_absolute() and not {"..", "~"} & set(path.parts)
    child_path = str(path) if is_below_cwd else artifact.name
    if fields["inputs"].setdefault(child_path, artifact) != artifact:
        raise InvalidRequest(f"Another input is named {child_path} too. Rename one of them.")
    return child_path


def evaluate_grid(assignments: Sequence[str], namespace: dict[str, Any]) -> dict[str, list[Any]]:
    sources = split_assignments(assignments)
    return {name: _evaluate_list(name, source, namespace) for name, source in sources.items()}


def _evaluate_list(name: str, source: str, namespace: dict[str, Any]) -> list[Any]:
    option = f"--each {name}={source}"
    try:
        value = eval(source, namespace)
    except Exception as error:
        raise InvalidRequest(
            f"{option}: {type(error).__name__}: {error}. Pass a Python expression, such as "
            '[0.1, 1], ["a", "b"], range(8) or a variable.'
        ) from None
    if isinstance(value, str | bytes | Mapping) or values.detect_format(value) == "frame":
        raise InvalidRequest(f"{option}: put the values in a list, not a {type(value).__name__}.")
    if not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        raise InvalidRequest(f"{option} is a single value. Put it in a list, or use range(...).")
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    return [_unwrap_scalar(element) for element in itertools.islice(value, MAX_COMBINATIONS + 1)]


def _unwrap_scalar(value: Any) -> Any:
    is_numpy_scalar = getattr(value, "ndim", None) == 0 and value.dtype.kind in "biufU"
    return value.item() if is_numpy_scalar else value
