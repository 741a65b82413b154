"""Starts an agent's program confined, with the environment and home that its manifest gives."""

import asyncio
import json
import os
import re
import secrets
import shutil
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from osorch.backends.agent_manifest import AgentManifest
from osorch.backends.home import SharedLogin, create_directory, write_settings
from osorch.backends.model_access import add_api_version, strip_api_version
from osorch.backends.run import AgentRun
from osorch.contracts.errors import BackendError
from osorch.contracts.execution import CallerEnvironment

_PLACEHOLDER = re.compile(r"\{([a-z_0-9]+)\}")
_CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
_PROXY_VARIABLES = ("HTTPS_PROXY", "HTTP_PROXY", "https_proxy", "http_proxy")


def fill_placeholders(template: Any, values: Mapping[str, str | None]) -> Any:
    """Substitute `values`, and omit each entry of a list or dict that uses a value of None."""

    def get_value(match: re.Match[str]) -> str:
        if (value := values.get(match[1], match[0])) is None:
            raise KeyError(match[1])
        return value

    if isinstance(template, str):
        return _PLACEHOLDER.sub(get_value, template)
    if not isinstance(template, dict | list):
        return template
    filled = {}
    for key, entry in template.items() if isinstance(template, dict) else enumerate(template):
        with suppress(KeyError):
            filled[fill_placeholders(key, values)] = fill_placeholders(entry, values)
    return filled if isinstance(template, dict) else list(filled.values())


class ProgramRun(AgentRun):
    """The program starts in an empty `working_directory`, and cannot read the workspace.

    So no file in the workspace can instruct it.
    """

    _login: SharedLogin | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.home = self.context.home.resolve()
        self.working_directory = self.home / "desk"
        url, cost_usd = self.access.base_url, self.context.cost_allowance()
        self.placeholders = {
            "home": str(self.home),
            "desk": str(self.working_directory),
            "model": self.route.model,
            "effort": self.route.reasoning_effort,
            "cost_usd": str(cost_usd) if cost_usd and cost_usd > 0 else None,
            "key": next(iter(self.access.keys.values()), None),
            "base_url": url,
            "base_url_root": url and strip_api_version(url),
            "base_url_v1": url and add_api_version(url),
            "login_folder": None,
            "tools_url": self.tools.url,
            "tools_key": self.tools.key,
            "secret": secrets.token_hex(16),
        }

    def fill_template(self, template: Any) -> Any:
        return fill_placeholders(template, self.placeholders)

    async def prepare_command(self, command: list[str], readable: Sequence[Path] = ()) -> None:
        """Create the home directory's content, and set `argv` and `environment`."""
        command = self.fill_template(command)
        programs = await asyncio.to_thread(self._find_programs, command[0])
        writable = await asyncio.to_thread(self._create_home, programs)
        files = [*programs, *map(Path, filter(os.path.isabs, command[1:]))]
        required = await asyncio.to_thread(self._list_readable_paths, files)
        prefix = await self.context.confined(readable=[*required, *readable], writable=writable)
        self.argv = [*prefix, str(self.executable), *command[1:]]

    def build_isolated_argv(self) -> list[str]:
        """Return `argv` for an SDK that merges the host's environment into `environment`."""
        inherited = os.environ.keys() - self.environment.keys()
        return ["/usr/bin/env", *(*("-u", name) for name in inherited), *self.argv]

    @abstractmethod
    async def stop_program(self) -> None: ...

    async def close(self) -> None:
        try:
            await self.stop_program()
        finally:
            if self._login:
                await asyncio.to_thread(self._login.release_link)
            await asyncio.to_thread(shutil.rmtree, self.home / "tmp", ignore_errors=True)

    def _find_programs(self, name: str) -> list[Path]:
        """Set `executable`, and return it after its interpreter, if it has one."""
        search_path = build_search_path(self.manifest, self.context.caller)
        if not (executable := find_executable(name, search_path)):
            raise BackendError(f"The program {name} was not found. See `osorch doctor`.")
        # A virtual environment's interpreter works only under its unresolved path.
        is_in_venv = (executable.parent.parent / "pyvenv.cfg").exists()
        self.executable = executable if is_in_venv else executable.resolve()
        return list(filter(None, [_find_interpreter(executable, search_path), self.executable]))

    def _create_home(self, programs: list[Path]) -> list[Path]:
        """Return the paths outside `home` that the program may write."""
        directories = dict.fromkeys(str(program.parent) for program in programs)
        shutil.rmtree(self.home / "tmp", ignore_errors=True)
        create_directory(self.home, self.working_directory)
        writable = self._share_login()
        for name, content in self.fill_template(self.manifest.files).items():
            write_settings(self.home, name, content)
        environment = {
            **self._select_inherited_variables(),
            "HOME": str(self.home),
            "TMPDIR": str(create_directory(self.home, "tmp")),
            "LANG": "C.UTF-8",
            "PATH": os.pathsep.join([*directories, os.defpath]),
            **self.fill_template(self.manifest.env),
            **self.access.keys,
        }
        self.environment = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in environment.items()
            if value is not None
        }
        return writable

    def _list_readable_paths(self, files: list[Path]) -> list[Path]:
        inherited = self._select_inherited_variables()
        certificates = [inherited[name] for name in _CERTIFICATE_VARIABLES if name in inherited]
        paths = [find_installation(path) for file in files for path in (file, file.resolve())]
        paths += [Path(name).expanduser() for name in self.manifest.readable + certificates]
        return [path for path in dict.fromkeys(paths) if path.exists()]

    def _select_inherited_variables(self) -> dict[str, str]:
        variables = {**os.environ, **self.context.caller.variables}
        credentials, secret_names = self.context.credentials, self.manifest.passes
        names = _CERTIFICATE_VARIABLES + _PROXY_VARIABLES
        selected = {name: variables[name] for name in names if variables.get(name)}
        selected |= {name: credentials[name] for name in secret_names if name in credentials}
        no_proxy = variables.get("NO_PROXY") or variables.get("no_proxy")
        no_proxy = ",".join(filter(None, [no_proxy, "127.0.0.1", "localhost"]))
        return selected | {"NO_PROXY": no_proxy, "no_proxy": no_proxy}

    def _share_login(self) -> list[Path]:
        """Return the paths that the program must be able to write in order to renew its login."""
        login, directory = self.manifest.login, self.access.login_directory
        if not login or not directory or (self.access.keys and not login.beside_keys):
            return []
        if login.share_folder:
            self.placeholders["login_folder"] = str(directory)
            return [directory]
        self._login = SharedLogin(directory / login.file, self.home, Path(login.folder, login.file))
        # Programs renew a login by writing a new file beside it and renaming that.
        original = self._login.original
        exposes_user_home = Path.home().resolve().is_relative_to(original.parent)
        return [original if exposes_user_home else original.parent]


def build_search_path(manifest: AgentManifest, caller: CallerEnvironment) -> str:
    values = (manifest.env.get("PATH"), caller.variables.get("PATH"), os.environ.get("PATH"))
    directories = (*str(value).split(os.pathsep) for value in values if value)
    # A relative entry would let a project's file shadow the program.
    return os.pathsep.join(filter(os.path.isabs, directories))


def find_executable(name: str, search_path: str) -> Path | None:
    path = shutil.which(os.path.expanduser(name), path=search_path)
    return Path(path) if path and os.path.isabs(path) else None


def _find_interpreter(script: Path, search_path: str) -> Path | None:
    with script.open("rb") as file:
        line = file.readline(512)
    words = os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
    names = (word for word in words if not word.startswith("-") and Path(word).name != "env")
    return find_executable(next(names, ""), search_path)


def find_installation(file: Path) -> Path:
    """Return the prefix of the installation of `file`, or `file` if that holds user data."""
    for directory in reversed(file.parents):
        if directory.name == "node_modules":
            return directory
    prefix = file.parent.parent
    excluded = (Path("/"), Path.home(), Path.home() / ".local")
    markers = ("lib", "codex-package.json")
    is_prefix = file.parent.name == "bin" and any((prefix / name).exists() for name in markers)
    is_prefix |= file.parent.name == "shims"  # Version managers, such as pyenv and asdf.
    return prefix if is_prefix and prefix not in excluded else file
