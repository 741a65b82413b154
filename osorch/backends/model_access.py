"""Where an agent reaches its model, and whether it has the user's key, login or neither."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from osorch.backends.agent_manifest import AgentManifest, Layer, resolve_manifest
from osorch.contracts.execution import CallerEnvironment


@dataclass(frozen=True)
class ModelAccess:
    manifest: AgentManifest
    """Includes the `when` tables whose condition is true."""
    keys: Mapping[str, str]
    base_url: str | None
    login_directory: Path | None
    """The user's directory that contains a login file, if there is one."""

    @property
    def error(self) -> str | None:
        if self.keys or self.login_directory or self.base_url or not self.manifest.keys:
            return None
        return f"It has no key or login: {self.hint}."

    @property
    def hint(self) -> str:
        hints = [f"set {' or '.join(self.manifest.keys[:3])}"] if self.manifest.keys else []
        hints += [self.manifest.sign_in] if self.manifest.sign_in else []
        return ", or ".join(hints) or "name its key's variable under `keys` in its manifest"


def find_model_access(
    layers: Sequence[Layer], caller: CallerEnvironment, credentials: Mapping[str, str]
) -> ModelAccess:
    base = resolve_manifest(layers)
    fixed = {key: text for key, text in base.env.items() if type(text) is str and "{" not in text}
    variables = {**credentials, **fixed}
    keys = {key: value for key in base.keys if (value := variables.get(key, "").strip())}
    # A key that is meant for a gateway must not go to the provider itself.
    base_url = base.base_url or variables.get(base.base_url_variable or "") or None
    login_directory = _find_login_directory(base, caller)
    conditions = []
    if keys:
        conditions.append("key")
    elif login_directory:
        conditions.append("login")
    elif base_url:
        conditions.append("keyless")
    if base_url:
        conditions.append("base_url")
    return ModelAccess(resolve_manifest(layers, conditions), keys, base_url, login_directory)


def _find_login_directory(manifest: AgentManifest, caller: CallerEnvironment) -> Path | None:
    if not (login := manifest.login):
        return None
    override = {**os.environ, **caller.variables}.get(login.moved_by or "")
    directory = Path(override).expanduser() if override else Path.home() / login.folder
    return directory.resolve() if os.path.isfile(directory / login.file) else None


def strip_api_version(url: str) -> str:
    """Users give a URL with or without `/v1`, and each client requires one of the two forms."""
    return url.rstrip("/").removesuffix("/v1")


def add_api_version(url: str) -> str:
    return url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")


@dataclass(frozen=True)
class Provider:
    """A model API that the `model` backend supports."""

    key_variable: str
    base_url_variable: str
    default_url: str
    normalize_url: Callable[[str], str]
    default_model: str


PROVIDERS = {
    "anthropic": Provider(
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_BASE_URL",
        "https://api.anthropic.com",
        strip_api_version,
        "claude-sonnet-5-5",
    ),
    "openai": Provider(
        "OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com", add_api_version, "gpt-5.5"
    ),
}
