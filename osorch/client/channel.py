"""A transport bound to one session. Artifacts, results and the widget use it, not `Session`."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol

from osorch.client import liveness, wire
from osorch.client.environment import capture_environment
from osorch.client.transport import HostTransport, Transport


class Tracer(Protocol):
    """Reports the root's code, and the files that it has read, to the host."""

    def record_added_artifact(self, channel: SessionChannel, id: str, path: Path | None, /) -> None:
        """`path` is None for a value."""

    def send_changes(self, channel: SessionChannel, /, *, reads: bool = True) -> None: ...


class SessionChannel:
    """Opens a session, runs operations as it, and keeps the host's copy of its keys current."""

    def __init__(
        self, transport: Transport, request: Mapping[str, Any], variables: Iterable[str] = ()
    ) -> None:
        opened = transport.call("open_session", wire.encode_value(request))
        self.transport, self.in_child = transport, transport.in_child
        self.id: str = opened["session"]["id"]
        self.name: str = opened["session"]["name"]
        self.input_records: list[Any] = opened["inputs"]
        self.trace: Tracer | None = None
        self._variables = list(variables)
        self._credential_variables = [] if self.in_child else opened["credential_variables"]
        self._sent_credentials: dict[str, str] = {}
        if isinstance(transport, HostTransport):
            transport.on_new_host = self._resend_credentials
        self._sync_credentials()

    def __getstate__(self) -> dict[str, Any]:
        # Results refer to their channel, and a pickled result must not contain model keys.
        return vars(self) | {"_sent_credentials": {}}

    def call(self, operation: str, /, **fields: Any) -> Any:
        return self.call_encoded(operation, wire.encode_value(fields))

    def call_encoded(self, operation: str, fields: Mapping[str, Any]) -> Any:
        with liveness.apply_timeout(fields.get("timeout")):
            self._sync_credentials()
            return self.transport.call(operation, fields, self.id)

    def get_environment(self) -> dict[str, Any] | None:
        """Return what a child inherits of this process. A child's children inherit its own."""
        return None if self.in_child else capture_environment(self._variables)

    def get_credentials(self) -> dict[str, str]:
        """Return the model keys in this process's environment, which the run's agents use."""
        return {name: key for name in self._credential_variables if (key := os.environ.get(name))}

    def _sync_credentials(self) -> None:
        if (credentials := self.get_credentials()) != self._sent_credentials:
            self.transport.call("lend_credentials", {"credentials": credentials}, self.id)
            self._sent_credentials = credentials

    def _resend_credentials(self) -> None:
        self._sent_credentials = {}
        self._sync_credentials()
