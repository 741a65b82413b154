"""Imports all that a caller loads with nothing of POSIX's, then runs a statement as on Windows.

python windows.py STATEMENT
"""

import os
import pathlib
import pkgutil
import select
import signal
import socket
import sys
import time
from importlib import import_module

# These choose their own imports by platform, and the platform is still this one.
for library in ("anywidget", "ipykernel.zmqshell", "jupyter_server.serverapp", "mcp", "papermill"):
    import_module(library)

POSIX_ONLY = {
    os: "O_DIRECTORY O_NOFOLLOW O_NONBLOCK fork geteuid getuid killpg setsid statvfs sysconf uname",
    select: "poll",
    signal: "SIGCHLD SIGHUP SIGKILL SIGPIPE",
    socket: "AF_UNIX",
    time: "clock_gettime",
}
for module, names in POSIX_ONLY.items():
    for name in names.split():
        delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))

for package in map(import_module, ("osorch.client", "osorch.extension")):
    for module_info in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        if module_info.name != "osorch.client.exported.child":  # It runs a child, not a caller.
            import_module(module_info.name)

os.name, pathlib.WindowsPath = "nt", pathlib.PosixPath
exec(sys.argv[1])
