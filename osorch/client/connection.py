"""Selects the run that a caller connects to."""

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from osorch.client import frontend
from osorch.client.environment import capture_environment
from osorch.client.root_trace import start_tracing
from osorch.client.session import Session
from osorch.client.transport import Transport, create_transport
from osorch.contracts.errors import InvalidRequest, NotFound

_shell_sessions: dict[Path, Session] = {}
"""This IPython shell's run in each project, the most recent last."""
_installed_transport: Transport | None = None


def install_transport(transport: Transport | None) -> None:
    """Make `connect` use `transport` throughout this process. None restores the default."""
    global _installed_transport
    _installed_transport = transport


def connect(
    project: str | os.PathLike[str] | None = None,
    session_id: str | None = None,
    *,
    name: str | None = None,
    fresh: bool = False,
    budget: Mapping[str, float] | None = None,
    variables: Iterable[str] = (),
) -> Session:
    """Open a run, and start the project's host if none is running.

    A notebook gets its own run, also after a restart, unless `fresh`; a script gets a new one;
    and code in a child gets that child's session. `budget` limits what the whole run spends.
    `variables` lists more environment variables, or globs of them, for children to inherit.
    """
    transport = _installed_transport or create_transport(project)
    variables = [variables] if isinstance(variables, str) else list(variables)
    request: dict[str, Any] = {"session_id": session_id, "name": name, "budget": budget}
    if fresh and session_id:
        raise InvalidRequest(f"fresh=True cannot be combined with session_id={session_id!r}.")
    if transport.in_child:
        if fresh:
            raise InvalidRequest("fresh=True is not supported inside a child session.")
        return Session(transport, request)
    request["environment"] = capture_environment(variables)
    if frontend.get_shell() is None:
        script = Path(sys.argv[0]).name if sys.argv and os.path.isfile(sys.argv[0]) else None
        session = Session(transport, request | {"name": name or script}, variables)
    else:
        session = _open_for_shell(transport, request | {"fresh": fresh}, variables)
        _shell_sessions.pop(transport.project, None)
        _shell_sessions[transport.project] = session
    start_tracing(session.channel)
    return session


def get_current_session() -> Session:
    """Return the session that this shell opened last, which the magics act as."""
    return next(reversed(_shell_sessions.values()), None) or connect()


def _open_for_shell(transport: Transport, request: dict[str, Any], variables: list[str]) -> Session:
    if request["session_id"]:
        return Session(transport, request, variables)
    if not request["fresh"] and (previous := _shell_sessions.get(transport.project)):
        with suppress(NotFound):  # The run may have been removed since.
            return Session(transport, request | {"session_id": previous.id}, variables)
    notebook_fields = {"kind": "notebook", "notebook": frontend.find_notebook_path()}
    return Session(transport, request | notebook_fields, variables)
