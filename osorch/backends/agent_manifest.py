"""The description of an agent, as data. The `agents` setting adds layers to the shipped files."""

import shlex
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from osorch.backends.port import Capability
from osorch.contracts.base import Model
from osorch.contracts.errors import InvalidRequest
from osorch.formats.validation import format_errors

Layer = Mapping[str, Any]
CONDITIONS = ("key", "login", "keyless", "base_url")


def _split_command(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _check_relative_path(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts:
        raise ValueError("give a path relative to the home directory, such as .agent/settings.json")
    return path


def _check_url(url: str) -> str:
    if not url.strip().startswith(("http://", "https://")):
        raise ValueError("give an absolute URL, such as http://localhost:11434")
    return url.strip()


HomePath = Annotated[str, Field(min_length=1), AfterValidator(_check_relative_path)]
VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class LoginLocation(Model):
    """The location at which the agent's program stores the user's login."""

    folder: HomePath
    file: HomePath
    moved_by: VariableName | None = None
    """The environment variable that overrides `folder`."""
    share_folder: bool = False
    """Share the whole directory, which the program locks while it renews the login."""
    beside_keys: bool = False
    """Share the login even if there is a key, because it may be for another provider."""


class DatabaseQueries(Model):
    """Queries on the agent's SQLite file, for values that it does not report over ACP."""

    file: HomePath
    tokens: str | None = None
    """Selects the session's input and output tokens."""
    status: str | None = None
    """Selects the HTTP status of the turn that has just failed."""


class AcpOptions(Model):
    session_meta: dict[str, Any] = Field(default_factory=dict)
    options: dict[str, str] = Field(default_factory=dict)
    """Session options that are set and read back, such as the mode."""
    authorization: str = "Bearer {tools_key}"
    set_title: bool = False
    """Set the session's title, so that the agent makes no model request for one."""
    model_prefix: str = ""
    failed_when: dict[str, str] = Field(default_factory=dict)
    """Dotted paths in an update, with the values that mark a turn as failed."""
    tokens: Literal["turn", "session", "unknown"] = "turn"
    """The scope of the token counts in a prompt's response."""
    database: DatabaseQueries | None = None


class AgentManifest(Model):
    adapter: Literal["acp", "native", "loop"] | None = None
    sdk: Literal["claude", "codex", "any-llm"] | None = None
    command: Annotated[list[str], BeforeValidator(_split_command)] = Field(default_factory=list)
    executable: str | None = None
    """A program for the native adapter to use instead of the one bundled with its SDK."""
    install: str | None = None
    priority: int = 50
    capabilities: list[Capability] = Field(default_factory=list)
    models: list[str] = Field(default_factory=list)
    families: list[str] = Field(default_factory=list)
    """Globs of the models for which the agent is preferred, if a request names no backend."""
    model: str | None = None
    needs_model: bool = False
    """The agent has no default model."""
    aliases: dict[str, str] = Field(default_factory=dict)
    """For a model's name, a glob of the names under which it may be reported."""
    priced: list[str] = Field(default_factory=lambda: ["*"])
    """Globs of the models for which the agent reports a real cost."""
    efforts: list[str] = Field(default_factory=list)
    provider: str | None = None
    max_tokens: int = Field(16_000, ge=1)
    base_url: Annotated[str, AfterValidator(_check_url)] | None = None
    base_url_variable: VariableName | None = None
    keys: list[VariableName] = Field(default_factory=list)
    passes: list[VariableName] = Field(default_factory=list)
    """Additional variables of the caller to pass to the program, handled as secrets."""
    login: LoginLocation | None = None
    sign_in: str | None = None
    env: dict[VariableName, str | int | dict[str, Any] | None] = Field(default_factory=dict)
    files: dict[HomePath, str | dict[str, Any]] = Field(default_factory=dict)
    readable: list[str] = Field(default_factory=list)
    acp: AcpOptions = Field(default_factory=AcpOptions)


@cache
def load_shipped_manifests() -> dict[str, Layer]:
    """Return each shipped manifest by name, in order of priority."""
    paths = (Path(__file__).parent / "manifests").glob("*.toml")
    layers = {path.stem: tomllib.loads(path.read_text("utf-8")) for path in paths}
    return dict(sorted(layers.items(), key=lambda item: item[1]["priority"]))


def get_layers(name: str, settings: Mapping[str, Layer]) -> list[Layer]:
    """Return the shipped manifest that the agent `name` extends, if any, and then its settings."""
    shipped, overrides = load_shipped_manifests(), dict(settings.get(name, {}))
    base = overrides.pop("extends", name)
    if base not in list(shipped):  # `base` is not validated yet, and may be unhashable.
        if base != name:
            raise InvalidRequest(f"extends: name one of {', '.join(shipped)}, not {base!r}.")
        return [overrides]
    if overrides.get("command"):  # An explicit command takes precedence over an installed SDK.
        overrides.setdefault("adapter", "acp")
    return [shipped[base], overrides]


def resolve_manifest(layers: Iterable[Layer], conditions: Sequence[str] = ()) -> AgentManifest:
    """Merge `layers`, each followed by its `when` tables for `conditions`, in that order."""
    merged: dict[str, Any] = {}
    for layer in layers:
        when = layer.get("when", {})
        if not isinstance(when, dict) or not all(
            key in CONDITIONS and isinstance(table, dict) for key, table in when.items()
        ):
            raise InvalidRequest(f"when: give a table for any of {', '.join(CONDITIONS)}.")
        merged = _merge_tables(merged, {key: layer[key] for key in layer if key != "when"})
        for condition in conditions:
            merged = _merge_tables(merged, when.get(condition, {}))
    try:
        return AgentManifest.model_validate(merged)
    except ValidationError as error:
        field_names = ["extends", "when", *AgentManifest.model_fields]
        raise InvalidRequest(format_errors(error, field_names)) from None


def _merge_tables(base: Layer, overrides: Layer) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        are_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if are_tables else value
    return merged
