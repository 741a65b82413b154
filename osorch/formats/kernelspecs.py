"""Finds the kernelspecs that a caller can use. It imports nothing heavy, since clients use it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

lazy from jupyter_core.paths import jupyter_path

from osorch.contracts.errors import KernelError


@dataclass(frozen=True)
class Kernelspec:
    directory: str
    argv: list[str]
    env: dict[str, str]
    language: str
    interrupt_by_message: bool


def split_paths(variables: Mapping[str, str], *names: str) -> list[str]:
    return [entry for name in names for entry in variables.get(name, "").split(os.pathsep) if entry]


def get_prefix(program: str) -> str:
    return os.path.dirname(os.path.dirname(program))


def find_kernelspecs(python: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Return each kernelspec's directory by name. The environment of `python` has priority."""
    prefixes = [get_prefix(python), *split_paths(variables, "CONDA_PREFIX")]
    search_path = [
        *(f"{entry}/kernels" for entry in split_paths(variables, "JUPYTER_PATH")),
        *(f"{prefix}/share/jupyter/kernels" for prefix in prefixes),
        *jupyter_path("kernels"),
    ]
    directories: dict[str, str] = {}
    for entry in search_path:
        for path in sorted(Path(entry).glob("*/kernel.json")):
            directories.setdefault(path.parent.name.lower(), str(path.parent))
    return directories


def _find_conda_kernelspecs() -> Iterator[tuple[str, str]]:
    """nb_conda_kernels keeps these in memory, and notebooks are saved with their names."""
    with suppress(OSError):
        lines = Path.home().joinpath(".conda/environments.txt").read_text().splitlines()
        for prefix in map(Path, lines):
            stems = ["base", "root"] if (prefix / "condabin").is_dir() else [f"env-{prefix.name}"]
            if prefix.parent.name == "envs":
                stems.append(f"env-{prefix.parent.parent.name}-{prefix.name}")
            for path in prefix.glob("share/jupyter/kernels/*/kernel.json") if prefix.name else ():
                suffix = {"python3": "py", "ir": "r"}.get(path.parent.name, path.parent.name)
                yield from ((f"conda-{stem}-{suffix}".lower(), str(path.parent)) for stem in stems)


def read_kernelspec(name: str, python: str, variables: Mapping[str, str]) -> Kernelspec:
    directories = find_kernelspecs(python, variables)
    directory = directories.get(name.lower()) or dict(_find_conda_kernelspecs()).get(name.lower())
    if not directory:
        raise KernelError(
            f"No kernel named {name!r} is installed. "
            f"Set `kernel` to one of: {', '.join(sorted(directories)) or '(none found)'}."
        )
    try:
        spec = json.loads(Path(directory, "kernel.json").read_bytes())
        program, *arguments = map(os.fspath, spec["argv"])
        return Kernelspec(
            directory,
            argv=[word.replace("{resource_dir}", directory) for word in (program, *arguments)],
            env={key: str(value) for key, value in dict(spec.get("env", {})).items()},
            language=str(spec.get("language", "")).lower(),
            interrupt_by_message=spec.get("interrupt_mode") == "message",
        )
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise KernelError(
            f"{directory}/kernel.json is unusable ({error!r}). Reinstall the kernel."
        ) from None
