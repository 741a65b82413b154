"""The host's handles on the warm processes from which Python kernels are forked.

Templates form a tree. A root has only initialized a kernel. Every other template is a fork of its
parent that has imported one more library.
"""

import asyncio
import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import tempfile
from collections.abc import AsyncIterator, Coroutine, Hashable, Sequence
from pathlib import Path
from typing import Any

import psutil

from osorch.concurrency import BackgroundTasks
from osorch.contracts.errors import KernelError
from osorch.kernels import fonts
from osorch.kernels.preloads import ImportStep
from osorch.kernels.software import Software
from osorch.sandbox.policy import GUEST_MAIN_PATH

MAX_TEMPLATES = 16
_REPLY_TIMEOUT_SECONDS = 120
_SUSPENSION_CHECK_SECONDS = 0.5

type TemplateKey = tuple[Hashable, ...]
"""A root's configuration, and then the import steps that lead from that root to a template."""


class TemplateLost(KernelError):
    """The template died, hangs or is suspended. A new one may work."""


class Template:
    """It exits when its socket closes, as when the host is killed. Its kernels keep running."""

    ready: asyncio.Task[None]

    def __init__(self, key: TemplateKey, software: Software, home: Path) -> None:
        self.key, self.software, self.home = key, software, home
        self.unsafe_steps: set[ImportStep] = set()
        self.user_count = 0
        self.has_fonts = False
        """Whether it has loaded matplotlib's font index."""
        self._log = tempfile.TemporaryFile(dir=home.parent)  # noqa: SIM115
        self._control, self._guest_control = socket.socketpair()
        self._control.setblocking(False)
        self._process: psutil.Process | None = None
        self._lock = asyncio.Lock()
        self._requests = BackgroundTasks()
        self._is_killed = False

    def start_request(self, request: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A request must outlive a cancelled caller, or the next one would read its reply."""
        task = self._requests.start_task(request)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    @property
    def is_lost(self) -> bool:
        if self._is_killed or not self.ready.done():
            return self._is_killed
        poll = select.poll()
        poll.register(self._control, select.POLLHUP)
        return bool(poll.poll(0))

    async def start_as_root(self, variables: dict[str, str]) -> None:
        python, descriptor = str(self.software.python), self._guest_control.fileno()
        fonts.copy_font_lists(self.home)
        with self._guest_control:
            self._process = psutil.Popen(
                [python, *self.software.flags, GUEST_MAIN_PATH, "template", str(descriptor)],
                env={**variables, "HOME": str(self.home), "TMPDIR": str(self.home)},
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[descriptor],
                start_new_session=True,
            )
        try:
            await self._call_template({"config": self.software.kernel_config})
        except TemplateLost:
            if not (log := os.pread(self._log.fileno(), 1 << 16, 0).strip()):
                raise
            hint = ", which needs Python 3.9 and ipykernel 6."
            if b"ModuleNotFoundError" in log:
                hint = f". Run `{python} -m pip install ipykernel`."
            log_tail = log.decode(errors="replace")[-2000:]
            raise KernelError(f"{python} cannot run a kernel{hint}\n{log_tail}") from None

    async def start_as_branch(self, parent: Template, step: ImportStep) -> None:
        self.has_fonts = parent.has_fonts or "matplotlib.pyplot" in step
        stores_frames = "pyarrow.parquet" in step and "pandas" in step
        modules = [*step, "osorch.guest.frames"] if stores_frames else step
        try:
            with self._guest_control:
                descriptors = [self._guest_control.fileno(), self._log.fileno()]
                reply = await parent._call_template({"imports": modules}, descriptors)
            with contextlib.suppress(psutil.Error):
                self._process = psutil.Process(reply["pid"])
            await self._call_template(None)
        finally:
            fonts.save_font_lists(self.home)

    async def fork_kernel(self, request: dict[str, Any], descriptors: Sequence[int]) -> None:
        copies = [os.dup(descriptor) for descriptor in descriptors]  # The caller may be cancelled.

        async def send_request() -> None:
            try:
                await self._call_template(request, copies)
            finally:
                for descriptor in copies:
                    os.close(descriptor)

        await asyncio.shield(self.start_request(send_request()))

    async def _call_template(self, request: object, descriptors: Sequence[int] = ()) -> Any:
        """Send `request` unless it is None, and return the next reply."""
        loop = asyncio.get_running_loop()
        async with self._lock:
            self._timer = loop.call_later(_SUSPENSION_CHECK_SECONDS, self._kill_if_suspended)
            try:
                async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                    if request is not None:
                        body = json.dumps(request).encode()
                        socket.send_fds(self._control, [b"."], descriptors)
                        await loop.sock_sendall(self._control, len(body).to_bytes(4) + body)
                    return json.loads(await loop.sock_recv(self._control, 4096))
            except OSError, ValueError:
                self.kill_process()
                raise TemplateLost("The kernel template died, hangs or was suspended.") from None
            finally:
                self._timer.cancel()

    def _kill_if_suspended(self) -> None:
        stopped = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        with contextlib.suppress(psutil.Error):
            if self._process and self._process.status() in stopped:
                self.kill_process()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_SUSPENSION_CHECK_SECONDS, self._kill_if_suspended)

    def kill_process(self) -> None:
        self._is_killed = True
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(psutil.Error):
            if self._process:
                self._process.kill()

    async def close(self) -> None:
        """Release its resources after `kill_process`."""
        await self._requests.join_tasks()
        self.kill_process()  # Its process may have started in the meantime.
        self._control.close()
        self._log.close()
        if len(self.key) == 1:  # A root shares its `home` with its branches.
            if self._process:
                await asyncio.to_thread(self._process.wait)
            shutil.rmtree(self.home, ignore_errors=True)


class TemplatePool:
    def __init__(self, runtime_directory: Path) -> None:
        self._runtime_directory = runtime_directory
        self._templates: dict[TemplateKey, Template] = {}
        """The least recently used comes first, and each comes before its parent."""
        self._close_tasks = BackgroundTasks()
        self._is_closed = False

    def get_root(self, software: Software, variables: dict[str, str]) -> Template:
        """Return the template with no preloaded library, and start it if necessary."""
        if self._is_closed:
            raise KernelError("The host is shutting down.")
        config = json.dumps(software.kernel_config)
        key = ((software.python, *software.flags, config, frozenset(variables.items())),)
        if (root := self._templates.get(key)) and (root.is_lost or not root.software.is_current()):
            self._discard_tree(root)
        if key not in self._templates:
            home = Path(tempfile.mkdtemp(prefix="t", dir=self._runtime_directory))
            root = self._templates[key] = Template(key, software, home)
            root.ready = root.start_request(root.start_as_root(variables))
        return self._templates[key]

    def _get_branch(self, parent: Template, step: ImportStep) -> Template:
        if parent.is_lost:
            raise TemplateLost("The kernel template died.")
        key = (*parent.key, step)
        if (branch := self._templates.get(key)) and branch.is_lost:
            self._discard_tree(branch)
        if key not in self._templates:
            branch = self._templates[key] = Template(key, parent.software, parent.home)
            branch.ready = branch.start_request(branch.start_as_branch(parent, step))
        return self._templates[key]

    @contextlib.asynccontextmanager
    async def acquire_template(
        self, software: Software, variables: dict[str, str], steps: Sequence[ImportStep]
    ) -> AsyncIterator[Template]:
        """Yield the template that has executed each of `steps` that is safe before a fork."""
        template = self.get_root(software, variables)
        acquired = [template]
        template.user_count += 1
        try:
            await asyncio.shield(template.ready)
            for step in steps:
                if step in template.unsafe_steps:
                    continue
                acquired.append(branch := self._get_branch(template, step))
                branch.user_count += 1
                try:
                    await asyncio.shield(branch.ready)
                    template = branch
                except TemplateLost:
                    self._discard_tree(branch)
                    if template.is_lost:
                        raise
                    template.unsafe_steps.add(step)
            yield template
        finally:
            for released in reversed(acquired):
                released.user_count -= 1
                if self._templates.get(released.key) is released:
                    self._templates[released.key] = self._templates.pop(released.key)
            for candidate in list(self._templates.values()):
                if not candidate.user_count and len(self._templates) > MAX_TEMPLATES:
                    self._discard_tree(candidate)

    def _discard_tree(self, ancestor: Template) -> None:
        if self._templates.get(ancestor.key) is not ancestor:
            return
        for key, template in list(self._templates.items()):
            if key[: len(ancestor.key)] == ancestor.key:
                del self._templates[key]
                template.kill_process()
                self._close_tasks.start_task(template.close())

    async def close(self) -> None:
        self._is_closed = True
        for template in list(self._templates.values()):
            self._discard_tree(template)
        await self._close_tasks.join_tasks()
