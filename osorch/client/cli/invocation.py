"""How a command is declared, and the context that it runs in."""

import json
from argparse import Namespace
from collections.abc import Callable
from functools import cached_property
from typing import Any

from osorch.client import text
from osorch.client.options import OptionParser
from osorch.client.transport import HostTransport, create_transport
from osorch.contracts.discovery import STORE_DIRECTORY
from osorch.contracts.errors import NotFound
lazy from osorch.client.environment import capture_environment
lazy from osorch.client.session import Session

type Command = Callable[[Invocation], int | None]
"""Returns its exit status, or None for 0."""


def accept_options(add_options: Callable[[OptionParser], object]) -> Callable[[Command], Command]:
    """Decorate a command with a function that adds options to its parser."""

    def attach_options(command: Command) -> Command:
        vars(command).setdefault("option_groups", []).insert(0, add_options)
        return command

    return attach_options


def accept_argument(*flags: str, **options: Any) -> Callable[[Command], Command]:
    return accept_options(lambda parser: parser.add_argument(*flags, **options))


class Invocation:
    def __init__(self, options: Namespace) -> None:
        self.options = options

    @cached_property
    def transport(self) -> HostTransport:
        return create_transport(self.options.project, "cli")

    @property
    def has_store(self) -> bool:
        return self.transport.in_child or (self.transport.project / STORE_DIRECTORY).is_dir()

    def require_store(self) -> None:
        if not self.has_store:
            raise NotFound(
                f"There are no runs in {self.transport.project}. Change to the project's "
                "directory, or pass it as --project."
            )

    def call(self, operation: str, /, **fields: Any) -> Any:
        """Run `operation` as the user, outside any run. This never creates a project."""
        self.require_store()
        return self.transport.call(operation, fields)

    def get_node(self, reference: str) -> Any:
        """Return the session with that id, or the project's newest child of that name."""
        return self.call("show", session=reference)["node"]

    def get_newest_run_id(self) -> str:
        if not (runs := self.call("runs", limit=1)):
            raise NotFound(f"There are no runs in {self.transport.project} yet.")
        return str(runs[0]["root"]["id"])

    def open_session(self, session_id: str | None, new_run_name: str | None = None) -> Session:
        """Act as `session_id`, or else as a new run. The host gets this process's model keys."""
        if session_id:
            self.require_store()
            return Session(self.transport, {"session_id": session_id})
        request = {"name": new_run_name, "environment": capture_environment()}
        return Session(self.transport, {} if self.transport.in_child else request)

    def print_output(self, data: Any, content: str | Callable[[], str]) -> None:
        """Print `data` with --json, and otherwise `content` with control characters escaped."""
        if self.options.json:
            print(json.dumps(data))
        else:
            print(text.escape_controls(content() if callable(content) else content))
