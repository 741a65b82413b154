"""Reads the `Osorch` settings from Jupyter's config path, and never from a project.

A setting that traitlets would silently ignore is rejected: the user may rely on it as a limit.
"""

import ast
import copy
import json
import os
import re
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_path
from pydantic import ValidationError
from traitlets.config import Config
from traitlets.config.loader import LazyConfigValue, PyFileConfigLoader

from osorch.contracts.errors import InvalidRequest
from osorch.contracts.settings import Settings
from osorch.formats.validation import format_errors

_NAMES = sorted(Settings.model_fields)
_SECTION = "Osorch"
_FILE_STEM = "jupyter_osorch_config"
_JSON_HINT = 'Write settings as {"Osorch": {"max_running": 8}}.'
_PYTHON_HINT = "Write settings as `c.Osorch.max_running = 8`."
_JUPYTER_FILE = re.compile(r"jupyter_(\w+_)?config\.(py|json|d/.*\.json)")
_MISNAMED_FILE = re.compile(r"[\w.-]*osorch[\w.-]*\.(py|json|ya?ml|toml|txt)", re.IGNORECASE)


def load_settings() -> Settings:
    config = Config()
    for directory in reversed(jupyter_config_path()):
        for section in _read_config_directory(Path(directory)):
            config.merge(Config({_SECTION: section}))
    return parse_settings(config[_SECTION])


def parse_settings(values: dict[str, Any]) -> Settings:
    if unknown := sorted(values.keys() - _NAMES):
        hint = " Write a nested value as a dictionary, not as a dotted key." * ("." in unknown[0])
        raise InvalidRequest(
            f"Osorch has no setting {unknown[0]!r}. Use one of: {', '.join(_NAMES)}.{hint}"
        )
    defaults = Settings().model_dump()
    # `c.Osorch.name.update(...)` results in a lazy value, which extends the default.
    fields = {
        name: value.get_value(defaults[name]) if isinstance(value, LazyConfigValue) else value
        for name, value in values.items()
    }
    try:
        return Settings.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(f"Osorch.{format_errors(error, limit=1)} Correct it.") from None


def _read_config_directory(directory: Path) -> list[dict[str, Any]]:
    """Return the validated `Osorch` section of each settings file."""
    sections: dict[Path, dict[str, Any]] = {}
    for suffix in (".py", ".json"):
        if not os.path.lexists(path := directory / f"{_FILE_STEM}{suffix}"):
            continue
        try:
            section = _read_python_file(path) if suffix == ".py" else _read_json_file(path)
            # A copy, since traitlets caches the result of an `update(...)` on first use.
            parse_settings(copy.deepcopy(section))
        except InvalidRequest as error:
            raise InvalidRequest(f"{path}: {error}") from None
        except Exception as error:
            raise InvalidRequest(f"{path} cannot be read: {error}. Correct it.") from None
        for other_path, other_section in sections.items():
            for name in sorted(section.keys() & other_section.keys()):
                if section[name] != other_section[name]:
                    raise InvalidRequest(
                        f"Osorch.{name} is set in both {other_path} and {path}. Remove one."
                    )
        sections[path] = section
    _reject_misplaced_settings(directory, has_settings_file=bool(sections))
    return list(sections.values())


def _read_json_file(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_bytes(), object_pairs_hook=_build_unique_dict)
    if isinstance(document, dict) and document.get("version") == 1:
        del document["version"]  # The format version of traitlets' JSON files.
    return _get_section(document, _JSON_HINT)


def _build_unique_dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InvalidRequest(f"The key {key!r} is duplicated. Merge its entries into one.")
        mapping[key] = value
    return mapping


def _get_section(document: Any, hint: str) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise InvalidRequest(f"The top level is a {type(document).__name__}. {hint}")
    for key in document:
        if key != _SECTION:
            raise InvalidRequest(
                f"{key!r} is not the section {_SECTION!r}, so it would be ignored. {hint}"
            )
    if not isinstance(section := document.get(_SECTION, {}), dict):
        raise InvalidRequest(f"The section {_SECTION!r} is {section!r:.80}, not a mapping. {hint}")
    return dict(section)


def _read_python_file(path: Path) -> dict[str, Any]:
    module = ast.parse(path.read_bytes(), path.name)
    _check_assignments(module)
    for node in ast.walk(module):
        if isinstance(node, ast.Dict):
            _build_unique_dict([(k.value, None) for k in node.keys if isinstance(k, ast.Constant)])
    config = PyFileConfigLoader(path.name, str(path.parent)).load_config()
    # Reading `c.Name` creates an empty section.
    document = {key: value for key, value in config.items() if value != Config()}
    section = _get_section(document, _PYTHON_HINT)
    for name, value in section.items():
        # Reading `c.Osorch.name` creates a placeholder, which accepts any attribute.
        if isinstance(value, LazyConfigValue):
            if attributes := [key for key in vars(value) if not key.startswith("_")]:
                raise InvalidRequest(
                    f"c.Osorch.{name}.{attributes[0]} is a dotted key, so it would be ignored. "
                    f'Write `c.Osorch.{name} = {{"{attributes[0]}": ...}}`.'
                )
            if not value.to_dict():
                raise InvalidRequest(f"c.Osorch.{name} is read but never assigned. {_PYTHON_HINT}")
    return section


def _check_assignments(module: ast.Module) -> None:
    """Reject top-level assignments that do not reach the config, or that a later one replaces."""
    loaded_names = _find_loaded_expressions(module)
    line_numbers: dict[str, int] = {}
    for statement in module.body:
        if not isinstance(statement, ast.Assign | ast.AnnAssign):
            continue
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        prefix = f"Line {statement.lineno}"
        for target in map(ast.unparse, targets):
            is_setting = target.startswith(f"c.{_SECTION}.")
            if statement.value is None:
                if is_setting:
                    raise InvalidRequest(f"{prefix} annotates {target}. Replace `:` with `=`.")
            elif target == "c" and "get_config" not in ast.unparse(statement.value):
                raise InvalidRequest(
                    f"{prefix} replaces `c`, so its settings would be ignored. "
                    "Write `c = get_config()`."
                )
            elif target.lower() in (*_NAMES, _SECTION.lower()) and target not in loaded_names:
                raise InvalidRequest(
                    f"{prefix} assigns the variable {target}, not a setting. {_PYTHON_HINT}"
                )
            elif is_setting or target == f"c.{_SECTION}":
                replaced = [key for key in line_numbers if f"{key}.".startswith(f"{target}.")]
                if replaced and target not in _find_loaded_expressions(statement.value):
                    raise InvalidRequest(
                        f"{replaced[0]} is duplicated on lines {line_numbers[replaced[0]]} and "
                        f"{statement.lineno}. Remove one."
                    )
                line_numbers[target] = statement.lineno


def _find_loaded_expressions(tree: ast.AST) -> set[str]:
    return {
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load)
    }


def _reject_misplaced_settings(directory: Path, *, has_settings_file: bool) -> None:
    for path in sorted([*directory.glob("*"), *directory.glob("*.d/*.json")]):
        name = str(path.relative_to(directory))
        if name in (f"{_FILE_STEM}.py", f"{_FILE_STEM}.json"):
            continue
        # Beside a settings file, a similar name is a backup or a `load_subconfig` target.
        is_misnamed = not has_settings_file and _MISNAMED_FILE.fullmatch(name)
        if (is_misnamed or _JUPYTER_FILE.fullmatch(name)) and _contains_settings(path):
            raise InvalidRequest(
                f"{path} has {_SECTION} settings, but osorch does not read that file. Move them to "
                f"{directory / _FILE_STEM}.json or .py."
            )


def _contains_settings(path: Path) -> bool:
    """Parse without executing. An invalid file is left for its own application to report."""
    try:
        content = path.read_bytes()
        if path.suffix == ".py":
            expressions = _find_loaded_expressions(ast.parse(content))
            return f"c.{_SECTION}".lower() in map(str.lower, expressions)
        if path.suffix == ".json":
            return any(key.lower().split(".")[0] == _SECTION.lower() for key in json.loads(content))
    except OSError, SyntaxError, ValueError, TypeError, AttributeError:
        return False
    return re.search(rb"(?im)^[^#\n]*\bosorch\b", content) is not None
