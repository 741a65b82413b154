"""Tests which restrictions this system enforces, on files and sockets that the test creates."""

import asyncio
import json
import logging
import os
import secrets
import select
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from osorch.contracts.errors import KernelError
from osorch.contracts.results import Confinement
from osorch.sandbox import policy
from osorch.sandbox.policy import FilesystemView, SandboxPolicy

_AUTOMATIC_MODES = {"linux": ("namespaces", "landlock"), "darwin": ("seatbelt",)}
_UNCONFINED = Confinement(mode="off", files=False, network=False, sockets=False, signals=False)
_log = logging.getLogger(__name__)


async def choose_confinement(isolation: str, runtime_directory: Path) -> Confinement:
    if isolation == "off":
        return _UNCONFINED
    if isolation != "auto":
        return await probe_mode(isolation, runtime_directory)
    best = _UNCONFINED
    for mode in _AUTOMATIC_MODES.get(sys.platform, ()):
        try:
            confinement = await probe_mode(mode, runtime_directory)
            best = min(confinement, best, key=lambda candidate: len(candidate.gaps))
        except KernelError as error:
            _log.info("%s", error)
        if not best.gaps:
            break
    return best


async def probe_mode(mode: str, runtime_directory: Path) -> Confinement:
    """Run `guest.probe` confined in `mode`, and return the restrictions that were enforced."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="", dir=runtime_directory)))
        workspace, source, secret = directory / "work", directory / "input", directory / "secret"
        workspace.mkdir()
        source.write_text("input")
        (mount_point := workspace / "input").touch()
        secret.write_text("secret")
        allowed_socket, denied_sockets = directory / "own", [str(directory / "other")]
        if sys.platform == "linux":
            denied_sockets.append(f"\0osorch-{secrets.token_hex(8)}")
        for address in (*denied_sockets, str(allowed_socket)):
            stack.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        tcp_server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp_server = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp_server.bind(("127.0.0.1", 0))
        targets = {
            "mode": mode,
            "host_pid": os.getpid(),
            "secret": str(secret),
            "input": str(mount_point if mode == "namespaces" else source),
            "allowed_socket": str(allowed_socket),
            "denied_sockets": denied_sockets,
            "tcp_port": tcp_server.getsockname()[1],
            "udp_port": udp_server.getsockname()[1],
        }
        guest_directory = os.path.dirname(policy.GUEST_MAIN_PATH)
        software = [sys.executable, sys.prefix, sys.base_prefix, guest_directory]
        view = await asyncio.to_thread(FilesystemView, software, [runtime_directory])
        config = SandboxPolicy(
            view,
            writable=[workspace],
            sockets=[allowed_socket],
            inputs={mount_point: source},
            directory=workspace,
        ).build_config(mode)
        probe = await asyncio.create_subprocess_exec(
            *policy.build_command_prefix(config),
            *(*policy.GUEST_COMMAND, "probe", json.dumps(targets)),
            env={name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        stdout, stderr = await probe.communicate()
        if probe.returncode:
            cause = stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise KernelError(
                f"This machine cannot confine with {mode} ({cause}). "
                'Set Osorch.isolation to "auto" to use an available mode.'
            )
        confinement = Confinement(mode=mode, **json.loads(stdout))
        confinement.network &= not select.select([udp_server], [], [], 0)[0]
        return confinement
