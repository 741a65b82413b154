"""The request protocol with one kernel: a forked ipykernel, or one that a kernelspec starts."""

import asyncio
import json
import math
import os
import secrets
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from osorch.contracts.errors import KernelError
from osorch.contracts.results import PAGER_METADATA
from osorch.formats.kernelspecs import Kernelspec
from osorch.kernels.channel import MAX_MESSAGE_BYTES, KernelChannel, KernelMessage
from osorch.kernels.languages import get_language, list_bound_values
from osorch.kernels.outputs import OutputBuffer
from osorch.kernels.port import KernelInput
from osorch.kernels.process import SandboxedProcess, describe_exit
from osorch.kernels.templates import Template
from osorch.sandbox.error_hints import NO_STDIN_HINT
from osorch.sandbox.policy import SandboxConfig, build_command_prefix

_START_TIMEOUT_SECONDS = 120
_FLUSH_TIMEOUT_SECONDS = 20
_IDLE_TIMEOUT_SECONDS = 30
_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}
_OUTPUT_LOST_ERROR = (
    f"The kernel's output was lost: it sent over {MAX_MESSAGE_BYTES >> 20} MiB in one message. "
    "Write large output to a file."
)


@dataclass
class KernelRequest:
    id: str
    outputs: OutputBuffer
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    updated: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when `outputs` changes, and when the request is done."""
    reply: dict[str, Any] = field(default_factory=dict)
    is_idle: bool = False
    exit_reason: str | None = None
    """Set if the kernel died during the request."""

    def set_reply(self, message: KernelMessage) -> None:
        self.reply = {"status": "error", **message.content}
        for payload in self.find_payloads("page"):  # From `name?` or `%prun`. A child has no pager.
            content = {"data": payload.get("data"), "metadata": PAGER_METADATA}
            self.outputs.add_message("display_data", content, message.size)

    def find_payloads(self, source: str) -> list[dict[str, Any]]:
        items = payload if isinstance(payload := self.reply.get("payload"), list) else []
        return [item for item in items if isinstance(item, dict) and item.get("source") == source]

    @property
    def error(self) -> str | None:
        if self.exit_reason or self.reply.get("status") == "ok":
            return self.exit_reason
        name, value = self.reply.get("ename", "Interrupted"), self.reply.get("evalue", "")
        return f"{name}: {value}"[:5000].encode(errors="replace").decode()


class KernelConnection(ABC):
    """One request is in flight at a time."""

    def __init__(self, key: str = "") -> None:
        self._key = key
        self._process = SandboxedProcess(self._on_text)
        self._channel = KernelChannel(self._on_message, key)
        self._request: KernelRequest | None = None
        self._background_text = OutputBuffer()
        """Text that arrived while no request was in flight."""
        self._exit_reason: str | None = None
        self._process.exit_report.add_done_callback(self._on_exit)

    @abstractmethod
    def execute_cell(self, source: str, count: int, value_stem: Path | None) -> KernelRequest: ...

    @abstractmethod
    async def set_up(
        self, parameters: Mapping[str, Any], inputs: Sequence[KernelInput], seed: int | None
    ) -> None: ...

    async def write_value(self, source: str, stem: Path) -> str | None:
        """Write the last cell's value to `stem`, unless `execute_cell` did. Return any error."""
        return None

    @abstractmethod
    async def _flush_files(self) -> None: ...

    @abstractmethod
    def _on_message(self, message: KernelMessage) -> None: ...

    def _send_request(self, name: str, content: dict[str, Any], count: int = 0) -> KernelRequest:
        """`count` is a cell's execution count, and 0 for a request of osorch's own."""
        sent_id = "" if self._exit_reason else self._channel.send_message(name, content)
        request = self._request = KernelRequest(sent_id, OutputBuffer(count or None))
        if count > 1:  # Add the text that a thread or a process printed since the last cell.
            for stream, text in self._background_text.list_streams():
                request.outputs.add_text(stream, text)
        if count:
            self._background_text = OutputBuffer()
        if self._exit_reason:
            self._finish_request(self._exit_reason)
        return request

    def _finish_request(self, exit_reason: str | None = None) -> None:
        if request := self._request:
            self._request, request.exit_reason = None, exit_reason
            request.done.set_result(None)
            request.updated.set()

    def _read_pipes(self) -> None:
        for pipe in self._process.pipes:
            pipe.read_available()

    def _on_text(self, stream: str, text: str) -> None:
        (self._request.outputs if self._request else self._background_text).add_text(stream, text)
        if self._request:
            self._request.updated.set()

    def _on_output(self, message: KernelMessage) -> None:
        if self._request:
            self._request.outputs.add_message(message.msg_type, message.content, message.size)
            self._request.updated.set()

    def _on_exit(self, exit_report: asyncio.Future[dict[str, Any]]) -> None:
        if not self._exit_reason:
            self._channel.drain_sockets()
            for pipe in self._process.pipes:
                pipe.read_available()
                pipe.release_text(math.inf)
            self._exit_reason = describe_exit(exit_report.result())
        self._finish_request(self._exit_reason)

    async def _require_success(self, request: KernelRequest, action: str = "set up") -> None:
        await asyncio.shield(request.done)
        if error := request.error:
            log = self._get_log_tail(request.outputs) if request.exit_reason else ""
            raise KernelError(f"The kernel could not be {action}: {error}\n{log}".strip())

    def _get_log_tail(self, *later_buffers: OutputBuffer) -> str:
        buffers = self._background_text, *later_buffers
        return "".join(text for buffer in buffers for _, text in buffer.list_streams())[-2000:]

    async def wait_until_idle(self) -> None:
        """Wait for a cell whose consumer was cancelled."""
        if self._request:
            await asyncio.shield(self._request.done)

    def interrupt_cell(self) -> None:
        self._process.send_interrupt()

    async def close(self) -> None:
        if not (self._request or self._exit_reason):
            try:
                await asyncio.wait_for(self._flush_files(), _FLUSH_TIMEOUT_SECONDS)
            except TimeoutError:
                self._process.kill_processes()
        await self._process.close()
        self._exit_reason = self._exit_reason or "The kernel was stopped."
        self._finish_request(self._exit_reason)
        self._channel.close()


class ForkedConnection(KernelConnection):
    def __init__(self, template: Template, socket_path: Path) -> None:
        super().__init__()
        self.template = template
        self._socket_path = socket_path
        self._needs_shutdown = False

    async def fork_kernel(self, request: dict[str, Any]) -> None:
        # The host binds the socket, so the kernel needs no access to its directory, and the host
        # can connect before the kernel exists.
        address = f"ipc://{self._socket_path}"
        control, stdout, stderr = self._process.child_descriptors
        request = request | {"marker": self._process.marker.hex(), "address": address}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(self._socket_path))
            listener.listen()
            self._channel.connect_socket("shell", address)
            try:
                descriptors = [control, listener.fileno(), stdout, stderr]
                await self.template.fork_kernel(request, descriptors)
            except BaseException:
                self._process.abort_start()
                raise
        self._process.close_child_descriptors()

    async def set_up(
        self, parameters: Mapping[str, Any], inputs: Sequence[KernelInput], seed: int | None
    ) -> None:
        values = list_bound_values(inputs)
        content = {"parameters": dict(parameters), "values": values, "seed": seed}
        await self._require_success(self._send_request("setup_request", content))

    def execute_cell(self, source: str, count: int, value_stem: Path | None) -> KernelRequest:
        content = {
            "code": source,
            "capture": value_stem and str(value_stem),
            "sent_at": time.time(),
        }
        return self._send_request("execute_request", content, count)

    def _on_message(self, message: KernelMessage) -> None:
        self._read_pipes()
        if not message.msg_type.endswith("_reply"):
            self._on_output(message)
        elif self._request and message.parent_id == self._request.id:
            self._request.set_reply(message)
            self._needs_shutdown = bool(message.content.get("unfinished", self._needs_shutdown))
            self._finish_request()
        for pipe in self._process.pipes:
            pipe.release_text(message.sequence_number)

    async def _flush_files(self) -> None:
        if self._needs_shutdown:
            await asyncio.shield(self._send_request("shutdown_request", {}).done)


class KernelspecConnection(KernelConnection):
    def __init__(self, spec: Kernelspec, language: str, socket_directory: Path) -> None:
        super().__init__(secrets.token_hex(16))
        self._spec, self._language = spec, get_language(language)
        self._is_started = False
        self._idle_timer: asyncio.TimerHandle | None = None
        self._socket_directory = socket_directory

    async def spawn_kernel(self, config: SandboxConfig, variables: dict[str, str]) -> None:
        self._socket_directory.mkdir(mode=0o700)
        connection_info = {
            "transport": "ipc",
            "ip": str(self._socket_directory / "k"),
            "key": self._key,
            "signature_scheme": "hmac-sha256",
            **{f"{name}_port": port for name, port in _PORTS.items()},
        }
        path = self._socket_directory / "kernel.json"
        path.write_text(json.dumps(connection_info))
        control, stdout, stderr = self._process.child_descriptors
        launcher = await asyncio.create_subprocess_exec(
            *build_command_prefix(config, control_descriptor=control),
            *(word.replace("{connection_file}", str(path)) for word in self._spec.argv),
            env=variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[control],
        )
        self._process.close_child_descriptors()
        await launcher.wait()
        try:
            await asyncio.wait_for(self._complete_handshake(), _START_TIMEOUT_SECONDS)
        except TimeoutError:
            raise KernelError(
                f"The kernel did not answer within {_START_TIMEOUT_SECONDS} s. It must support "
                f"Jupyter's ipc transport.\n{self._get_log_tail()}"
            ) from None
        self._is_started = True
        if source := self._language.startup_source:
            await self._require_success(self.execute_cell(source))

    async def _complete_handshake(self) -> None:
        paths = {name: f"{self._socket_directory}/k-{port}" for name, port in _PORTS.items()}
        while not (self._exit_reason or all(map(os.path.exists, paths.values()))):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.005)  # A socket file exists shortly before the socket listens.
        for name in ("iopub", "stdin", "control", "shell"):
            self._channel.connect_socket(name, f"ipc://{paths[name]}")
        # Messages published before the subscription arrives are lost, so retry until idle arrives.
        while not (request := self._send_request("kernel_info_request", {})).done.done():
            while not (request.reply or request.done.done()):
                await asyncio.wait([request.done], timeout=0.05)
            if (await asyncio.wait([request.done], timeout=0.2))[0]:
                break
        request.reply["status"] = "ok"
        await self._require_success(request, "started")

    def execute_cell(
        self, source: str, count: int = 0, value_stem: Path | None = None
    ) -> KernelRequest:
        content = {
            "code": source,
            "silent": False,
            "store_history": count > 0,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        return self._send_request("execute_request", content, count)

    async def set_up(
        self, parameters: Mapping[str, Any], inputs: Sequence[KernelInput], seed: int | None
    ) -> None:
        if source := self._language.build_setup_source(seed, parameters, inputs):
            await self._require_success(self.execute_cell(source))

    async def write_value(self, source: str, stem: Path) -> str | None:
        if not (capture_source := self._language.build_capture_source(source, stem)):
            return None
        request = self.execute_cell(capture_source)
        await asyncio.shield(request.done)
        return request.error

    def _on_message(self, message: KernelMessage) -> None:
        request = self._request
        if not request or message.parent_id != request.id:
            return
        if message.msg_type.endswith("_reply"):
            request.set_reply(message)
            if request.find_payloads("ask_exit"):  # From R's quit().
                request.reply = {"status": "error", "ename": "SystemExit"}
        elif message.msg_type == "input_request":  # IRkernel ignores `allow_stdin`.
            self._kill_kernel(f"The kernel waited for input and was ended. {NO_STDIN_HINT}")
        elif message.msg_type == "status":
            request.is_idle |= message.content.get("execution_state") == "idle"
        else:
            self._on_output(message)
        if self._idle_timer:
            self._idle_timer.cancel()
        if request.reply and request.is_idle:
            self._read_pipes()
            self._finish_request()
        elif request.reply and self._is_started:
            self._idle_timer = asyncio.get_running_loop().call_later(
                _IDLE_TIMEOUT_SECONDS, self._kill_kernel, _OUTPUT_LOST_ERROR
            )

    def _kill_kernel(self, exit_reason: str) -> None:
        self._exit_reason = exit_reason
        self._process.kill_processes()

    def interrupt_cell(self) -> None:
        if self._spec.interrupt_by_message and not self._exit_reason:
            self._channel.send_message("interrupt_request", {}, "control")
        elif self._request:
            super().interrupt_cell()

    async def _flush_files(self) -> None:
        if self._is_started and self._language.closing_source:
            await asyncio.shield(self.execute_cell(self._language.closing_source).done)
        elif self._is_started:
            self._channel.send_message("shutdown_request", {"restart": False}, "control")
            await asyncio.wait([self._process.exit_report], timeout=5)
