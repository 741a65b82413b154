"""Detects the IPython shell that this process runs in, and its notebook."""

import json
import os
import sys
from http.client import HTTPException
from pathlib import Path
from typing import Any
lazy from urllib.request import ProxyHandler, Request, build_opener

lazy from ipykernel.connect import get_connection_file
lazy from jupyter_core.paths import jupyter_runtime_dir

_TIMEOUT_SECONDS = 2


def get_shell() -> Any:
    """Return the running IPython shell, or None."""
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def in_kernel() -> bool:
    return getattr(get_shell(), "kernel", None) is not None


def find_notebook_path() -> str | None:
    """Return the path of this kernel's notebook, if its frontend provides it."""
    if not in_kernel():
        return None
    # The server comes first: the variables keep the old name after a notebook is renamed.
    vscode_path = get_shell().user_ns.get("__vsc_ipynb_file__")
    path = _query_server() or vscode_path or os.environ.get("JPY_SESSION_NAME")
    return os.path.realpath(path) if path else None


def _query_server() -> str | None:
    """Return the notebook's path from the server that started this kernel, and no other."""
    try:
        file = Path(jupyter_runtime_dir(), f"jpserver-{os.environ['JPY_PARENT_PID']}.json")
        with open(file, "rb") as stream:  # Through pathlib, it would count as the root's data.
            server = json.load(stream)
        kernel_id = Path(get_connection_file()).stem.removeprefix("kernel-")
        token = server["token"] or os.environ.get("JUPYTERHUB_API_TOKEN", "")
        request = Request(f"{server['url']}api/sessions", None, {"Authorization": f"token {token}"})
        with build_opener(ProxyHandler({})).open(request, timeout=_TIMEOUT_SECONDS) as response:
            sessions = json.load(response)
        matches = [entry for entry in sessions if entry["kernel"]["id"] == kernel_id]
        # A console attached to the notebook's kernel is a session of that kernel too.
        path = min(matches, key=lambda entry: entry["type"] != "notebook")["path"]
        return str(Path(server["root_dir"], path))
    except OSError, ValueError, KeyError, TypeError, RuntimeError, HTTPException:
        return None
