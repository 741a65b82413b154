"""Writes a kernel's recorded software as files for installers, compares it, and installs it."""

import fcntl
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from osorch.contracts.errors import InvalidRequest, KernelError
from osorch.contracts.execution import Environment, Package

_NAME = re.compile(r"[A-Za-z0-9_](?:[A-Za-z0-9._-]{0,200})")
_VERSION = re.compile(r"[0-9][A-Za-z0-9.!+_-]{0,100}")
_BUILD = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+]{0,200}")
_LANGUAGE_VERSION = re.compile(r"[0-9]+(\.[0-9]+){1,2}((a|b|rc)[0-9]+)?")
_FILE_SUFFIXES = (".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".conda")
"""An installer interprets a name or version with such a suffix as a file."""
_CONDA_FILE_SUFFIXES = (".txt", ".yml", ".yaml", ".lock", ".json")
_INSTALL_TIMEOUT_SECONDS = 3600


def get_environment_directory(environment: Environment) -> str:
    return f"environment/{re.sub('[^0-9a-f]', '', environment.digest)[:12]}"


def _is_safe(package: Package) -> bool:
    """Return whether no installer can interpret its name or version as an option, path or URL."""
    parts = package.name, package.version, package.build or "0"
    return all(
        pattern.fullmatch(part) and not part.lower().endswith(_FILE_SUFFIXES)
        for pattern, part in zip((_NAME, _VERSION, _BUILD), parts, strict=True)
    ) and not (package.build or package.version).lower().endswith(_CONDA_FILE_SUFFIXES)


def _is_local(package: Package) -> bool:
    """No index has a local package, and one might offer an unrelated package of the same name."""
    return package.editable or _normalize_name(package.name) == "osorch"


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _select_packages(environment: Environment, manager: str) -> list[Package]:
    return [package for package in environment.packages if package.manager == manager]


def _format_pins(packages: Iterable[Package]) -> list[str]:
    installable = (package for package in packages if _is_safe(package) and not _is_local(package))
    return [f"{package.name}=={package.version}" for package in installable]


def _select_non_conda(environment: Environment, manager: str) -> list[Package]:
    """Return what conda did not install. Its names often have an affix: pyqt, matplotlib-base."""
    names: dict[str, list[str]] = {}
    for package in _select_packages(environment, "conda"):
        names.setdefault(_normalize_name(package.version), []).append(_normalize_name(package.name))
    return [
        package
        for package in _select_packages(environment, manager)
        if not any(
            _normalize_name(package.name) in name or (manager == "r" and name == "r-base")
            for name in names.get(_normalize_name(package.version), ())
        )
    ]


def _select_r_additions(environment: Environment) -> list[Package]:
    """R's base packages have R's version, and cannot be installed."""
    packages = filter(_is_safe, _select_packages(environment, "r"))
    return [package for package in packages if package.version != environment.language_version]


def _format_conda_specs(environment: Environment, *, pin_builds: bool) -> list[str]:
    if packages := list(filter(_is_safe, _select_packages(environment, "conda"))):
        return [
            f"{package.name}={package.version}={package.build}"
            if pin_builds and package.build
            else f"{package.name}=={package.version}"
            for package in packages
        ]
    version = environment.language_version
    pin = f"={version}" if _VERSION.fullmatch(version) else ""
    specs = {"python": [f"python{pin}", "pip"], "r": [f"r-base{pin}", "r-irkernel"]}
    return specs.get(environment.language, [])


def _format_requirements(environment: Environment) -> str:
    packages = _select_packages(environment, "pip")
    lines = [
        f"# For {json.dumps(f'Python {environment.language_version} on {environment.platform}')}",
        "# uv pip install --no-deps -r requirements.txt, or the same without uv",
        *_format_pins(packages),
    ]
    for package in packages:
        if _is_local(package) or not _is_safe(package):
            quoted = json.dumps(f"{package.name} {package.version}")
            lines.append(f"# Install it from its source: {quoted}")
    return "\n".join(lines)


def _format_conda_file(environment: Environment, specs: list[str]) -> str:
    lines = [
        "# conda env create -f environment.yml",
        f"name: osorch-{os.path.basename(get_environment_directory(environment))}",
        "channels: [conda-forge]",
        "dependencies:",
        *(f"  - {spec}" for spec in specs),
    ]
    if pins := _format_pins(_select_non_conda(environment, "pip")):
        lines += ["  - pip:", *(f"      - {pin}" for pin in pins)]
    variables = dict(environment.variables)
    if environment.hash_seed is not None:
        variables["PYTHONHASHSEED"] = str(environment.hash_seed)
    lines += [f"variables: {json.dumps(variables)}"] if variables else []
    return "\n".join(lines)


def _format_renv_lock(environment: Environment) -> str:
    packages = {
        package.name: {"Package": package.name, "Version": package.version, "Source": "Repository"}
        for package in _select_r_additions(environment)
    }
    lock = {"R": {"Version": environment.language_version}, "Packages": packages}
    return json.dumps(lock, indent=2)


def write_environments(export: Path, environments: Mapping[str, Environment]) -> None:
    (export / "environment").mkdir(parents=True, exist_ok=True)
    for environment in environments.values():
        texts = {"environment.json": environment.model_dump_json(indent=1)}
        if specs := _format_conda_specs(environment, pin_builds=True):
            texts["environment.yml"] = _format_conda_file(environment, specs)
        if environment.language == "python":
            texts["requirements.txt"] = _format_requirements(environment)
        if environment.language == "r":
            texts["renv.lock"] = _format_renv_lock(environment)
        directory = export / get_environment_directory(environment)
        directory.mkdir(exist_ok=True)
        for name, text in texts.items():
            (directory / name).write_text(text + "\n", "utf-8")


def list_environment_differences(old: Environment, new: Environment) -> list[str]:
    """Return one line per difference: changed versions, then removals, then additions."""
    before, after = _list_properties(old), _list_properties(new)
    changed = (key for key in before if after.get(key, before[key]) != before[key])
    return [
        *(f"{key}: {before[key]}, now {after[key]}" for key in changed),
        *(f"{key}: {before[key]}, now absent" for key in before if key not in after),
        *(f"{key}: absent, now {after[key]}" for key in after if key not in before),
    ]


def _list_properties(environment: Environment) -> dict[str, str]:
    properties = {
        "interpreter": f"{environment.language} {environment.language_version}",
        "platform": environment.platform,
        "hash seed": str(environment.hash_seed),
        **{f"variable {name}": value for name, value in environment.variables.items()},
    }
    for package in sorted(environment.packages, key=lambda package: package.name.lower()):
        name = _normalize_name(package.name) if package.manager == "pip" else package.name
        suffix = {"pip": "", "conda": " (conda)", "r": " (R)"}[package.manager]
        properties[name + suffix] = " ".join(filter(None, (package.version, package.build)))
    return properties


def build_environment(export: Path, environment: Environment, target: Path) -> Path:
    """Install `environment` at `target`, and return its interpreter.

    An installer receives only the validated names and versions of the record, never a file of the
    export. Nothing that was installed is started here.
    """
    if environment.language not in ("python", "r"):
        raise InvalidRequest(
            f"A {environment.language!r} environment cannot be built. Install its kernel from "
            f"{export.name}/{get_environment_directory(environment)}, and omit --fresh-env."
        )
    unsafe = [
        f"{package.name} {package.version}"
        for package in environment.packages
        if not (_is_safe(package) or _is_local(package))
    ]
    if not _LANGUAGE_VERSION.fullmatch(environment.language_version):
        unsafe.insert(0, f"{environment.language} {environment.language_version}")
    if unsafe:
        raise InvalidRequest(
            f"The export lists {unsafe[0]!r:.200}, which is not a plain name and version. Nothing "
            "was installed. Build the environment yourself, and omit --fresh-env."
        )
    target = target.absolute()
    interpreter = target / "bin" / ("python" if environment.language == "python" else "Rscript")
    expected = environment.model_dump_json(include={"language", "language_version", "packages"})
    target.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        built, building = target / ".osorch-built", Path(f"{target}.building")
        if built.exists() and built.read_text() == expected and interpreter.exists():
            return interpreter
        if target.exists() and os.listdir(target) and not (built.exists() or building.exists()):
            raise InvalidRequest(f"{target} holds other files. Move them away.")
        building.touch()
        shutil.rmtree(target, ignore_errors=True)
        _install_packages(environment, target)
        built.write_text(expected)
        building.unlink()
    return interpreter


def _install_packages(environment: Environment, target: Path) -> None:
    uv, python = _find_program("uv"), target / "bin" / "python"
    if environment.language == "r" or _select_packages(environment, "conda"):
        _create_conda_environment(environment, target)
    else:
        _create_venv(environment, target, uv)
    if environment.language == "r":
        return
    if pins := _format_pins(_select_non_conda(environment, "pip")):
        # In one call, so that pip never starts an interpreter that has any of these packages.
        options = ["--no-deps", "--only-binary", ":all:", "--", *pins]
        if uv:
            _run_installer(uv, "pip", "install", "--python", python, *options)
        else:
            pip = [sys.executable, "-m", "pip"]
            _run_installer(*pip, "--python", python, "install", "--no-compile", *options)


def _create_venv(environment: Environment, target: Path, uv: str | None) -> None:
    """Use the recorded Python, or else one of its minor version, which a rerun reports."""
    version = environment.language_version
    minor = ".".join(version.split(".")[:2])
    is_same_minor = platform.python_version().startswith(f"{minor}.")
    fallback = sys.executable if is_same_minor else shutil.which(f"python{minor}")
    if uv and version != platform.python_version():
        try:
            return _run_installer(uv, "venv", "--no-project", "--python", version, target)
        except KernelError:
            if not fallback and not _find_conda():
                raise
    if fallback:
        return _run_installer(fallback, "-m", "venv", "--without-pip", target)
    if _find_conda():
        return _create_conda_environment(environment, target)
    raise KernelError(f"The export needs Python {version}. Install that, or uv, which fetches it.")


def _create_conda_environment(environment: Environment, target: Path) -> None:
    if not (conda := _find_conda()):
        raise KernelError("This environment is built with conda. Install micromamba or conda.")
    local_platform = f"{platform.system().lower()}-{platform.machine()}"
    specs = _format_conda_specs(environment, pin_builds=environment.platform == local_platform)
    for package in _select_non_conda(environment, "r") if environment.language == "r" else ():
        if package in _select_r_additions(environment):
            specs.append(f"r-{package.name.lower()}=={package.version.replace('-', '_')}")
    # Conda packages run scripts as they are installed, so only its reviewed channel is used.
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run_installer(conda, "create", "--yes", "--quiet", "--prefix", target, *channel, *specs)


def _find_conda() -> str | None:
    return _find_program("micromamba") or _find_program("mamba") or _find_program("conda")


def _find_program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.path.dirname(sys.executable))


def _run_installer(*command: str | Path) -> None:
    name = os.path.basename(command[0])
    try:
        # In the root directory, so that no installer finds a project's or an export's settings.
        process = subprocess.run(
            command, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT, text=True, errors="replace", timeout=_INSTALL_TIMEOUT_SECONDS,
        )  # fmt: skip
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"{name} could not build the environment: {error!s:.500}") from None
    if process.returncode:
        raise KernelError(
            f"{name} could not build the environment:\n{process.stdout.strip()[-2000:]}\n"
            "Only released, prebuilt packages are installed. Build the environment yourself from "
            "the export's environment/ directory, and omit --fresh-env."
        )
