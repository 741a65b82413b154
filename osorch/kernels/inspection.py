"""Determines which interpreter and settings a Python kernelspec's command starts."""

import contextlib
import os
import re
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import Field
lazy from jupyter_client.blocking.client import BlockingKernelClient
lazy from jupyter_client.launcher import launch_kernel

from osorch.contracts.base import Model
from osorch.contracts.errors import KernelError
from osorch.rules import redaction
from osorch.sandbox.policy import GUEST_MAIN_PATH

_START_TIMEOUT_SECONDS = 120
_PLAIN_COMMAND = re.compile(
    r"(python|pypy)[\w.]* (-X ?frozen_modules=off )?-m ipykernel(_launcher)? -f \{connection_file\}"
)
# The shell and ipykernel set these for themselves.
_PROCESS_VARIABLE = re.compile(
    r"_|PWD|OLDPWD|SHLVL|TERM|(FORCE_|CLI)COLOR.*|(GIT_)?PAGER|JPY_.*|PYDEVD_.*"
)


class KernelDescription(Model):
    """The report of `guest.inspection`."""

    executable: str
    executable_id: tuple[int, int]
    flags: list[str]
    variables: dict[str, str]
    is_stock: bool
    config: dict[str, Any] = Field(default_factory=dict)
    startup_files: list[str] = Field(default_factory=list)

    def is_local(self) -> bool:
        """Return False if the command has entered a container."""
        with contextlib.suppress(OSError):
            status = os.stat(self.executable)
            return (status.st_dev, status.st_ino) == self.executable_id
        return False


def is_plain_ipykernel(argv: Sequence[str]) -> bool:
    return bool(_PLAIN_COMMAND.fullmatch(" ".join([os.path.basename(argv[0]), *argv[1:]])))


def build_guest_call(module: str, call: str) -> str:
    """Return source that evaluates `call` on the guest package's `module`, and binds no name."""
    return (
        f"__import__('runpy').run_path({GUEST_MAIN_PATH!r}) and "
        f"__import__('_osorch_guest.{module}', fromlist=['_']).{call}"
    )


def inspect_kernel(name: str, argv: Sequence[str], variables: dict[str, str]) -> KernelDescription:
    """Start the command as Jupyter does, and query the kernel. No child's code runs."""
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        connection_path, description_path = f"{directory}/kernel.json", Path(directory, "out")
        client = BlockingKernelClient(connection_file=connection_path, transport="ipc")
        client.ip = f"{directory}/k"
        client.write_connection_file()
        command = [word.replace("{connection_file}", connection_path) for word in argv]
        process = launch_kernel(
            command, stdout=log.fileno(), stderr=log.fileno(), env=dict(variables), cwd=directory
        )
        try:
            code = build_guest_call("inspection", f"write_description({str(description_path)!r})")
            client.execute(code, silent=True, allow_stdin=False)
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                if client.shell_channel.socket.poll(100):
                    break
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            client.context.destroy(linger=0)
        if not description_path.exists():
            output = os.pread(log.fileno(), 1 << 20, 0).decode(errors="replace").strip()[-2000:]
            raise KernelError(
                f"The command of kernel {name!r} did not start an IPython kernel that can read "
                f"{GUEST_MAIN_PATH} and supports Jupyter's ipc transport. Check it with "
                f"`jupyter console --kernel {name}`.\n{output}"
            )
        kernel = KernelDescription.model_validate_json(description_path.read_bytes())
    redact = redaction.Redactor()  # A wrapper may source a profile that exports API keys.
    redact.register_secrets(kernel.variables)
    kernel.variables = {
        key: value
        for key, value in kernel.variables.items()
        if variables.get(key) == value
        or (redact(value) == value and not _PROCESS_VARIABLE.fullmatch(key))
    }
    return kernel
