"""An agent's program, as a process that communicates over its standard streams."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress

from osorch.backends.launch import ProgramRun
from osorch.backends.run import get_tail
from osorch.contracts import limits

_TIMEOUTS_AND_SIGNALS = ((0.25, signal.SIGTERM), (2, signal.SIGKILL))
_MAX_STDERR_BYTES = 16_000


class AgentProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process = process
        self.stdin, self.stdout = process.stdin, process.stdout
        self._stderr_tail = b""
        self._exit_task = asyncio.create_task(self._wait_for_exit(process.stderr))

    @classmethod
    async def start_program(cls, run: ProgramRun) -> AgentProcess:
        process = await asyncio.create_subprocess_exec(
            *run.argv,
            cwd=run.working_directory,
            env=run.environment,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            limit=limits.REQUEST_BYTES,
            start_new_session=True,
        )
        return cls(process)

    def describe_exit(self) -> str:
        stderr = get_tail(self._stderr_tail.decode(errors="replace").strip(), 1500)
        return f"its program exited with status {self._process.returncode}. {stderr}"

    async def stop_program(self) -> None:
        """Close stdin, so that it saves its thread and exits, then signal its process group."""
        self.stdin.close()
        try:
            for timeout, signal_number in _TIMEOUTS_AND_SIGNALS:
                await asyncio.wait([self._exit_task], timeout=timeout)
                self._send_signal(signal_number)
        finally:
            self._send_signal(signal.SIGKILL)
        await asyncio.wait([self._exit_task], timeout=2)

    def _send_signal(self, signal_number: int) -> None:
        if not self._exit_task.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal_number)

    async def _wait_for_exit(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(65536):
            self._stderr_tail = (self._stderr_tail + chunk)[-_MAX_STDERR_BYTES:]
        await self._process.wait()
