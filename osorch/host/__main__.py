"""`python -m osorch.host PROJECT`; `osorch.contracts.discovery` describes what it prints."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
lazy import asyncio

from osorch.contracts.errors import OsorchError
from osorch.host.lockfile import HostLock

# Lazy, so that a host that loses the race for the lock exits at once.
lazy from osorch.host.process import serve_project


def main() -> int:
    # A private copy of stdout, so that nothing else can write to the pipe or keep it open.
    status_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def report_status(message: dict[str, Any]) -> None:
        if not status_pipe.closed:
            with suppress(BrokenPipeError), status_pipe:
                print(json.dumps(message), file=status_pipe)

    project = Path(sys.argv[1]).resolve()
    os.chdir("/")
    lock = HostLock(project)
    try:
        if not lock.try_acquire():
            report_status({"ready": False})
            return 0
        try:
            asyncio.run(serve_project(project, lock, lambda: report_status({"ready": True})))
        finally:
            lock.remove_socket_directory()
    except OsorchError as error:
        report_status({"error": error.to_wire()})
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
