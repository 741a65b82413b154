"""ipykernel's kernel, built once in the template and served by each fork without its threads.

Requests, replies and rich outputs share one ZeroMQ socket. Text goes straight to descriptors 1
and 2, which the host reads: so it survives a crash, and comes from C and subprocesses alike.
Before each message a numbered marker is written to both, by which the host restores the order.
"""

# ruff: noqa: E402
from __future__ import annotations

import asyncio
import atexit
import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import tempfile
import threading
import time
import types
from pathlib import Path
from typing import Any, cast

# Slow to import, and needed only for interactive use.
_BLOCKED_MODULES = dict.fromkeys(("debugpy", "jedi"))
sys.modules.update(_BLOCKED_MODULES)  # type: ignore[arg-type]

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from jupyter_client.jsonutil import json_clean, json_default
from jupyter_client.session import Session
from tornado.ioloop import IOLoop
from traitlets.config import Config

from . import flush_files, linux
from .cells import CellMonitor
from .imports import call_on_import
from .seeding import seed_generators
from .values import write_value
from .widgets import WidgetStates

_MAX_MESSAGE_BYTES = 32 << 20
_REPLY_KEYS = ("status", "ename", "evalue", "payload")
_OUTPUT_TYPES = ("display_data", "update_display_data", "execute_result", "error", "clear_output")


def _cache_transform(shell: Any) -> None:
    """ipykernel and then IPython transform the same cell, and tokenising it is slow."""
    transform = shell.transform_cell
    pending: list[str] = []

    def transform_once(raw_cell: str) -> str:
        if pending and pending[0] is raw_cell:
            transformed, pending[:] = pending[1], ()
            return transformed
        pending[:] = raw_cell, transform(raw_cell)
        return pending[1]

    shell.transform_cell = transform_once


def _add_workspace_to_path(user_modules: list[str]) -> None:
    """Make the workspace importable, and unload the packages that `user_modules` shadow."""
    site_indexes = (index for index, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(site_indexes, 0), "")
    for package in user_modules:
        if package in sys.modules and package not in getattr(sys, "stdlib_module_names", [package]):
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]


class _ForwardingSession(Session):
    send_output: Any = None
    widgets = WidgetStates()

    def send(self, stream: Any, msg_or_type: Any, content: Any = None, *_: Any, **rest: Any) -> Any:
        if not isinstance(msg_or_type, str):
            msg_or_type, content = msg_or_type["header"]["msg_type"], msg_or_type["content"]
        if not (self.send_output and msg_or_type.startswith((*_OUTPUT_TYPES, "comm_"))):
            return
        if not self.widgets.consume_message(msg_or_type, content, rest.get("buffers")):
            self.send_output(msg_or_type, content)


class KernelShell:
    def __init__(self, settings: dict[str, Any]) -> None:
        """`settings` holds the kernelspec's configuration, by "Class.trait"."""
        config = Config()
        for name, value in settings.items():
            section, _, trait = name.partition(".")
            config[section][trait] = value
        self._has_settings = bool(settings)
        config.HistoryManager.enabled = False
        config.HistoryManager.hist_file = ":memory:"
        config.IPKernelApp.kernel_class = IPythonKernel  # tqdm looks for this section.
        # Magics and libraries find the kernel through its application, which opens no socket here.
        application = self._application = cast(Any, IPKernelApp.instance(config=config))
        for name in ("pdb", "IPython.core.debugger"):  # Slow to import, and rarely used.
            call_on_import(name, lambda _: application.init_pdb())
        self._session = _ForwardingSession()
        self._kernel = application.kernel = cast(Any, IPythonKernel).instance(
            parent=application, session=self._session, log=application.log, user_ns=None
        )
        self._kernel.shell_channel_thread = types.SimpleNamespace(
            parent_thread=threading.main_thread()
        )
        application.init_shell()
        self._shell = application.shell
        self._shell.extension_manager.load_extension("storemagic")
        self._database = self._shell.db  # IPython creates its directory on first use.
        self._monitor = CellMonitor(self._shell)
        _cache_transform(self._shell)
        for name in _BLOCKED_MODULES:
            del sys.modules[name]
        atexit.unregister(self._shell.atexit_operations)
        sys.argv = ["ipykernel_launcher"]
        self._lock = threading.RLock()
        self._message_count = 0
        self._is_executing = False
        self._idle_interrupt_time = 0.0
        self._parent_header = b"{}"
        # All forks then share the modules and caches that the first cell would create.
        asyncio.run(self._warm_up())
        self._shell.displayhook.flush()
        self._shell.user_ns.update(dict.fromkeys(("_", "__", "___"), ""))
        self._shell.user_ns_hidden.update(self._shell.user_ns)

    async def _warm_up(self) -> None:
        IOLoop.current()
        for _ in range(10):  # Python specializes bytecode that has run a few times.
            await self._kernel.do_execute("_ = [0]\n_[0]", False, store_history=False)

    def import_modules(self, names: list[str]) -> None:
        with self._shell.builtin_trap:  # As in a cell: pandas looks for the builtin `get_ipython`.
            for name in names:
                importlib.import_module(name)

    def serve_kernel(self, request: dict[str, Any], listener: int, *pipes: int) -> None:
        self._pid = os.getpid()
        self._marker = bytes.fromhex(request["marker"])
        self._pipes = pipes
        self._workspace = os.getcwd()
        for standard_descriptor, pipe in enumerate(pipes, 1):
            os.dup2(pipe, standard_descriptor)
            os.set_inheritable(pipe, False)
        os.set_inheritable(listener, False)
        os.environ.update(request["variables"])
        tempfile.tempdir = None
        sys.dont_write_bytecode = True
        _add_workspace_to_path(request["user_modules"])
        self._update_directories()
        self._exit_handler_count = atexit._ncallbacks()
        self._socket: Any = zmq.Context().socket(zmq.DEALER)
        self._socket.sndhwm = 8
        self._socket.use_fd = listener
        self._socket.bind(request["address"])
        self._session.send_output = self._send_message
        self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        signal.signal(signal.SIGINT, self._interrupt_cell)
        self._wake_on_signal()
        gc.enable()
        self._loop.run_until_complete(self._serve_requests())

    def _update_directories(self) -> None:
        """Replace the template's directories where IPython and `multiprocessing` keep them."""
        shell, home = self._shell, os.environ["HOME"]
        shell.starting_dir, shell.home_dir = self._workspace, home
        shell.history_manager.dir_hist[:] = [Path(self._workspace)]
        self._database.root = Path(home, ".ipython", "profile_default", "db")
        if process := sys.modules.get("multiprocessing.process"):
            vars(process)["ORIGINAL_DIR"] = self._workspace
            process.current_process().authkey = os.urandom(32)
        # Tools read the kernel's id from this file's name. No front end can attach to it.
        path = self._application.connection_file = f"{home}/.kernel-{self._marker[1:].hex()}.json"
        with open(path, "wb", buffering=0) as file:
            file.write(b'{"transport": "ipc"}')

    def _wake_on_signal(self) -> None:
        """A signal's handler schedules its callback, but does not wake a cell that awaits."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._loop.add_reader(reader, os.read, reader, 4096)

    def _interrupt_cell(self, *_: Any) -> None:
        if self._is_executing:
            raise KeyboardInterrupt
        self._idle_interrupt_time = time.time()

    async def _serve_requests(self) -> None:
        self._kernel.io_loop = IOLoop.current()
        self._socket_event = asyncio.Event()
        self._loop.add_reader(self._socket.fileno(), self._socket_event.set)
        while True:
            self._socket_event.clear()
            try:
                with self._lock:
                    frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                await self._socket_event.wait()
                continue
            self._parent_header = frames[-4]
            header, content = json.loads(frames[-4]), json.loads(frames[-1])
            msg_type = header["msg_type"].removesuffix("_request")
            try:
                reply = await getattr(self, f"_handle_{msg_type}")(header, **content)
            except (Exception, KeyboardInterrupt) as error:
                reply = {"status": "error", "ename": type(error).__name__, "evalue": str(error)}
            self._send_message(f"{msg_type}_reply", {"status": "ok", **reply})

    def _send_message(self, msg_type: str, content: dict[str, Any]) -> None:
        if os.getpid() != self._pid:  # A forked worker cannot use the socket.
            print(content.get("data", {}).get("text/plain", ""))
            return
        try:
            body = json.dumps(content, default=json_default).encode()
        except TypeError:  # As jupyter_client does, for keys such as NumPy's integers.
            body = json.dumps(cast(Any, json_clean)(content), default=json_default).encode()
        if len(body) > _MAX_MESSAGE_BYTES:
            is_reply = msg_type.endswith("_reply")
            error = {"status": "error", "ename": "Error", "evalue": "too long to show"}
            body = json.dumps(error if is_reply else {"dropped": len(body)}).encode()
        for stream in (sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        with self._lock:
            self._message_count += 1
            for pipe in self._pipes:
                os.write(pipe, self._marker + self._message_count.to_bytes(8, "big"))
            header = b'{"msg_type": "%s", "number": %d}' % (msg_type.encode(), self._message_count)
            frames = [b"<IDS|MSG>", b"", header, self._parent_header, b"{}", body]
            self._socket.send_multipart(frames)
        if not self._is_executing:  # Sending can consume the socket's edge-triggered event.
            self._loop.call_soon_threadsafe(self._socket_event.set)

    async def _handle_setup(
        self, _: Any, parameters: dict[str, Any], values: list[list[str]], seed: int | None
    ) -> dict[str, Any]:
        if self._has_settings:
            self._has_settings = False
            self._application.init_gui_pylab()
            self._application.init_extensions()
            self._application.init_code()
        for variable, filename, value_format in values:
            path = os.path.join(self._workspace, filename)
            with self._shell.builtin_trap:  # Loading may import pandas.
                self._shell.user_ns[variable] = self._monitor.load_value(path, value_format)
        self._shell.user_ns.update(parameters)
        if seed is not None:
            seed_generators(seed)
        return {}

    async def _handle_execute(
        self, header: dict[str, Any], code: str, sent_at: float, capture: str | None
    ) -> dict[str, Any]:
        self._kernel.set_parent([], {"header": header, "content": {"code": code}, "metadata": {}})
        monitor = self._monitor
        monitor.value = None
        try:
            self._is_executing = True
            if self._idle_interrupt_time > sent_at:  # The signal overtook this request.
                raise KeyboardInterrupt
            result = await self._kernel.do_execute(code, False, store_history=True)
        finally:
            self._is_executing = False
            if os.getpid() != self._pid:  # The cell forked, and this is the copy.
                os._exit(0)
        linux.libc.fflush(None)
        if models := self._session.widgets.pop_changed_models():
            self._send_message("widget_models", {"models": models})
        reply = {key: result[key] for key in _REPLY_KEYS if key in result}
        if capture and result["status"] == "ok" and monitor.value is not None:
            write_value(monitor.value, capture)
        monitor.value = None
        reply["unfinished"] = bool(
            atexit._ncallbacks() != self._exit_handler_count
            or flush_files.list_threads()
            or flush_files.has_open_files(self._workspace)
        )
        return reply

    async def _handle_shutdown(self, *_: Any, **__: Any) -> dict[str, Any]:
        self._shell.displayhook.flush()
        flush_files.finalize_objects(self._shell.user_ns)
        linux.libc.fflush(None)
        return {}
