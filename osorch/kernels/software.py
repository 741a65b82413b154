"""Determines a kernel's program, its packages, and the directories that it must be able to read."""

import functools
import getpass
import hashlib
import json
import os
import platform
import shutil
import string
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from osorch.contracts.errors import KernelError
from osorch.contracts.execution import CallerEnvironment, Environment, Package
from osorch.formats.kernelspecs import Kernelspec, get_prefix, read_kernelspec, split_paths
from osorch.kernels import packages
from osorch.kernels.inspection import inspect_kernel, is_plain_ipykernel
from osorch.sandbox.executable_paths import ExecutablePaths
from osorch.sandbox.policy import GUEST_MAIN_PATH, FilesystemView, is_within

_RECORDED_PREFIXES = ("TZ", "LANG", "LC_", "PYTHONUTF8", "PYTHONOPTIMIZE", "MKL_CBWR", "MPLBACKEND")
_LIBRARY_VARIABLES = (
    "LD_LIBRARY_PATH", "R_HOME", "R_LIBS", "R_LIBS_USER", "R_LIBS_SITE", "JAVA_HOME", "CUDA_HOME",
    "CUDA_PATH", "PROJ_DATA", "PROJ_LIB", "GDAL_DATA", "SSL_CERT_FILE",
    "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
)  # fmt: skip
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS",
)  # fmt: skip
_EXCLUDED_PREFIXES = ("XDG_", "MPLCONFIGDIR", "IPYTHONDIR", "OSORCH_", "CUDA_VISIBLE_DEVICES")
# The rest of a depot holds the REPL's history and tokens for package servers.
_JULIA_DEPOT_PARTS = ("packages", "artifacts", "compiled", "environments", "registries", "dev")


@dataclass(frozen=True)
class Software:
    environment: Environment
    variables: dict[str, str]
    view: FilesystemView
    mtimes: dict[str, int]
    """The modification times of the paths that an installation changes."""
    python: str | None = None
    """The interpreter to fork from, or None for a kernel that `spec` starts."""
    flags: Sequence[str] = ()
    """The interpreter's options."""
    kernel_config: dict[str, Any] = field(default_factory=dict)
    """The settings that a Python kernelspec's command passes to ipykernel, by "Class.trait"."""
    spec: Kernelspec | None = None
    sites: Sequence[str] = ()
    extension_suffixes: Sequence[str] = ()
    user_module_path: Sequence[str] = ()
    """The directories to search for the user's modules, after the caller's directory."""
    editable_packages: dict[str, str] = field(default_factory=dict)
    """The path of each package that an import hook maps by name."""

    def is_current(self) -> bool:
        return all(_get_mtime(path) == mtime for path, mtime in self.mtimes.items())

    def get_environment(self, hash_seed: int | None) -> Environment:
        if hash_seed in (None, self.environment.hash_seed) or not self.python:
            return self.environment
        return _add_digest(self.environment.model_copy(update={"hash_seed": hash_seed}))

    def build_startup_variables(self, thread_count: int, hash_seed: int | None) -> dict[str, str]:
        """Return the variables that are read at startup, which all forks of a template share."""
        # The account may be in a directory service, which a confined kernel cannot reach.
        variables = dict.fromkeys(("USER", "LOGNAME"), _get_user_name())
        if self.python:
            variables["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
        for name, value in self.variables.items():
            if not name.startswith(_EXCLUDED_PREFIXES):
                variables[name] = value
        if hash_seed is not None:
            variables["PYTHONHASHSEED"] = str(hash_seed)
        return variables | dict.fromkeys(_THREAD_VARIABLES, str(thread_count))


@functools.cache
def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # Containers often run under a user id that has no account.
        return str(os.getuid())


def _get_mtime(path: str) -> int:
    return os.stat(path).st_mtime_ns if os.access(path, os.F_OK) else 0


def _add_digest(environment: Environment) -> Environment:
    content = environment.model_dump_json(exclude={"digest", "kernel"})
    return environment.model_copy(update={"digest": hashlib.sha256(content.encode()).hexdigest()})


def _filter_file_arguments(argv: Sequence[str]) -> list[str]:
    return [word for word in argv if os.path.isabs(word) and os.path.isfile(word)]


def _list_importable_paths(directory: str) -> list[str]:
    """Return the modules and packages of an editable install, without the rest of its checkout."""
    package_paths = (path.parent for path in Path(directory).glob("*/__init__.py"))
    paths = (*Path(directory).glob("*.py"), *package_paths)
    return [str(path) for path in paths if not path.is_symlink()]


class SoftwareInspector:
    """An instance performs one inspection, which blocks on the disk and on subprocesses."""

    def __init__(self, caller: CallerEnvironment, kernel: str | None, hidden: Sequence[Path]):
        self._caller, self._kernel, self._hidden = caller, kernel, hidden
        home = str(Path.home())
        self._variables = {"PATH": os.defpath, **caller.variables, "HOME": home}
        private_paths = [home, "/tmp", caller.directory, *split_paths(caller.variables, "HOME")]
        self._paths = ExecutablePaths(map(str, hidden), private_paths)
        self._readable = [str(Path(GUEST_MAIN_PATH).parents[1])]
        self._watched: list[str] = []

    def inspect_software(self) -> Software:
        caller, variables = self._caller, self._variables
        if self._kernel is None:
            return self._inspect_interpreter(caller.python, caller.sys_path)
        spec = read_kernelspec(self._kernel, caller.python, caller.variables)
        self._watched.append(f"{spec.directory}/kernel.json")
        self._readable.append(spec.directory)
        for name, value in spec.env.items():
            variables[name] = string.Template(value).safe_substitute(variables)
        command, *arguments = spec.argv
        bin_directory = spec.directory.partition("/share/jupyter/kernels/")[0] + "/bin"
        program = shutil.which(command, path=bin_directory + os.pathsep + variables["PATH"])
        if command in ("python", "python3") and not (program or "").startswith(bin_directory):
            program = caller.python  # Jupyter resolves these names to its own interpreter.
        if program is None:
            raise KernelError(
                f"Kernel {self._kernel!r} needs {command}, which is not on PATH. Reinstall it."
            )
        if is_plain_ipykernel(spec.argv) and program == caller.python:
            return self._inspect_interpreter(program, caller.sys_path)
        variables["PATH"] = os.path.dirname(program) + os.pathsep + variables["PATH"]
        if is_plain_ipykernel(spec.argv):
            return self._inspect_interpreter(program)
        spec = replace(spec, argv=[program, *arguments])
        if spec.language.startswith("python") and (software := self._inspect_python_command(spec)):
            return software
        return self._inspect_other_command(spec)

    def _run_command(self, *command: str) -> str:
        """Return the last line that `command` prints."""
        try:
            process = subprocess.run(
                command, env=self._variables, cwd="/", stdin=subprocess.DEVNULL,
                capture_output=True, timeout=120, text=True, errors="replace",
            )  # fmt: skip
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KernelError(f"Cannot run {command[0]}: {error}. Is it still installed?") from None
        if process.returncode or not process.stdout.strip():
            raise KernelError(f"{command[0]} failed to start: {process.stderr.strip()[-2000:]}")
        return process.stdout.strip().rpartition("\n")[2]

    def _inspect_python_command(self, spec: Kernelspec) -> Software | None:
        """Only a running kernel reveals what a wrapper or an option has configured."""
        kernel = inspect_kernel(str(self._kernel), spec.argv, self._variables)
        if not kernel.is_local():
            return None
        self._watched += _filter_file_arguments(spec.argv)
        if not kernel.is_stock:
            self._allow_command_files(spec.argv)
            return replace(self._inspect_interpreter(kernel.executable), python=None, spec=spec)
        self._variables, flags, config = kernel.variables, kernel.flags, kernel.config
        if {"-E", "-I"} & set(flags):  # These flags would also ignore the recorded hash seed.
            for name in [name for name in self._variables if name.startswith("PYTHON")]:
                del self._variables[name]
            flags = [flag.replace("-I", "-s") for flag in flags if flag != "-E"]
        if kernel.startup_files:
            self._readable += kernel.startup_files
            exec_files = config.get("IPKernelApp.exec_files", [])
            config["IPKernelApp.exec_files"] = [*kernel.startup_files, *exec_files]
        software = self._inspect_interpreter(kernel.executable, flags=flags)
        return replace(software, kernel_config=config)

    def _inspect_interpreter(
        self, python: str, sys_path: Sequence[str] = (), flags: Sequence[str] = ()
    ) -> Software:
        variables, paths = self._variables, self._paths
        requested = dict.fromkeys(
            os.path.normpath(os.path.join(self._caller.directory, path))
            for path in (*split_paths(variables, "PYTHONPATH"), *sys_path)
        )
        variables.pop("PYTHONPATH", None)
        variables.setdefault("PYTHONUSERBASE", str(Path.home() / ".local"))
        output = self._run_command(python, *flags, GUEST_MAIN_PATH, "describe_interpreter")
        info = json.loads(output)
        added = [path for path in requested if path not in info["path"]]
        # Environment modules and `pip install --target` add whole site directories this way.
        added_sites = list(filter(packages.has_distributions, paths.filter_library_paths(added)))
        if added_sites:
            variables["PYTHONPATH"] = os.pathsep.join(added_sites)
        sites = [*added_sites, *(path for path in info["path"] if path in info["sites"])]
        prefix_paths = [*paths.list_environment_paths(prefix) for prefix in info["prefixes"]]
        roots = [*prefix_paths, *sites]
        editable: list[str] = []
        for path in info["path"]:
            if not any(is_within(path, root) for root in roots):  # A .pth file added it.
                is_site = packages.has_distributions(path) and not paths.is_private(path)
                (sites if is_site else editable).append(path)
        self._readable += [python, *prefix_paths, *sites]
        importable = [*_list_importable_paths(directory) for directory in editable]
        self._allow_libraries([*info["mapped"].values(), *importable])
        prefix, hash_seed = info["prefixes"][0], variables.get("PYTHONHASHSEED", "")
        self._watched += [python, *info["sites"], *sites, f"{prefix}/conda-meta"]
        installed = [*packages.list_pip_packages(sites), *packages.list_conda_packages(prefix)]
        seed = int(hash_seed) if hash_seed.isdecimal() else 0
        return replace(
            self._build_software("python", info["version"], installed, seed),
            python=python,
            flags=flags,
            sites=sites,
            extension_suffixes=info["suffixes"],
            user_module_path=[*(path for path in added if path not in added_sites), *editable],
            editable_packages=info["mapped"],
        )

    def _inspect_other_command(self, spec: Kernelspec) -> Software:
        program, version = spec.argv[0], ""
        installed = list(packages.list_conda_packages(get_prefix(program)))
        self._allow_command_files(spec.argv)
        self._watched += [os.path.realpath(program), f"{get_prefix(program)}/conda-meta"]
        if spec.language == "julia" and os.path.basename(program) == "julia":
            # The default depot is under the user's HOME, and a child has another HOME.
            code = 'print(join(DEPOT_PATH, ":"))'
            depots = self._run_command(program, "--startup-file=no", "-e", code).split(":")
            self._readable += [f"{depot}/{part}" for depot in depots for part in _JULIA_DEPOT_PARTS]
            # Julia writes to the first depot, and expands the tilde itself.
            self._variables["JULIA_DEPOT_PATH"] = os.pathsep.join(["~/.julia", *depots])
        if spec.language == "r" and os.path.basename(program) == "R":
            code = 'cat("\\n", format(getRversion()), R.home(), .libPaths(), sep = "\\t")'
            output = self._run_command(program, "--slave", "--no-init-file", "-e", code)
            version, home, *libraries = output.split("\t")
            self._variables["R_LIBS"] = os.pathsep.join(libraries)
            self._readable += self._paths.filter_library_paths([home, *libraries])
            for path in (*Path(library).iterdir() for library in libraries):
                if path.is_symlink() and (path / "Meta").is_dir():  # renv links into its cache.
                    self._readable.append(str(path))
            self._watched += libraries
            installed += packages.list_r_packages(libraries)
        return replace(self._build_software(spec.language, version, installed), spec=spec)

    def _allow_command_files(self, argv: list[str]) -> None:
        directory = os.path.dirname(os.path.realpath(argv[0]))
        self._readable += [argv[0], *self._paths.resolve_search_path([directory])]
        self._readable += _filter_file_arguments(argv[1:])

    def _allow_libraries(self, candidates: list[str]) -> None:
        libraries = self._paths.filter_library_paths(candidates)
        self._readable += [path for path in libraries if not self._paths.is_hidden(path)]

    def _build_software(
        self, language: str, version: str, installed: list[Package], hash_seed: int | None = None
    ) -> Software:
        variables = self._variables
        recorded_names = sorted(name for name in variables if name.startswith(_RECORDED_PREFIXES))
        environment = Environment(
            digest="",
            kernel=self._kernel,
            language=language,
            language_version=version,
            hash_seed=hash_seed,
            platform=f"{platform.system().lower()}-{platform.machine()}",
            variables={name: variables[name] for name in recorded_names},
            packages=installed,
        )
        self._allow_libraries(split_paths(variables, *_LIBRARY_VARIABLES))
        conda_path = [f"{prefix}/bin" for prefix in split_paths(variables, "CONDA_PREFIX")]
        programs = self._paths.resolve_search_path([*split_paths(variables, "PATH"), *conda_path])
        view = FilesystemView([*self._readable, *programs], self._hidden)
        mtimes = {path: _get_mtime(path) for path in self._watched}
        return Software(_add_digest(environment), variables, view, mtimes)
