"""Flushes and closes the files that code left open, so that the kernel can then be killed."""

import atexit
import contextlib
import gc
import io
import os
import tarfile
import threading
import time
import zipfile
from typing import Any

_THREAD_TIMEOUT_SECONDS = 5  # As long as Jupyter waits for a kernel to shut down.
# Wrappers come before the files that they wrap.
_WRAPPER_TYPES = (io.TextIOBase, zipfile.ZipFile, tarfile.TarFile, io.IOBase)
_INNERMOST_TYPES = (io.BufferedWriter, io.BufferedRandom, io.FileIO)


def has_open_files(workspace: str) -> bool:
    try:
        descriptors = os.listdir("/proc/self/fd")
    except OSError:
        return True
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(workspace + "/"):
                return True
    return False


def list_threads() -> list[threading.Thread]:
    """Return the threads that an interpreter joins at exit."""
    threads = threading.enumerate()
    return [thread for thread in threads if not thread.daemon and thread != threading.main_thread()]


def _get_closing_rank(file: Any) -> int:
    file_types = (*reversed(_INNERMOST_TYPES), *_WRAPPER_TYPES)
    file_type = next(candidate for candidate in file_types if isinstance(file, candidate))
    return (*_WRAPPER_TYPES, *_INNERMOST_TYPES).index(file_type)


def finalize_objects(namespace: dict[str, Any]) -> None:
    """Finalize the user's objects as an interpreter does at exit."""
    # Executors stop their workers here; multiprocessing's exit handler then waits for those.
    for handler in reversed(vars(threading)["_threading_atexits"]):
        with contextlib.suppress(Exception):
            handler()
    deadline = time.monotonic() + _THREAD_TIMEOUT_SECONDS
    for thread in list_threads():
        thread.join(max(0, deadline - time.monotonic()))
    atexit._run_exitfuncs()
    files = [value for value in gc.get_objects() if issubclass(type(value), _WRAPPER_TYPES)]
    for file in sorted(files, key=_get_closing_rank):
        with contextlib.suppress(Exception):
            file.close()
    namespace.clear()
    gc.collect()
