"""Authorizes and validates a call, and passes it to its handler. Every interface calls this."""

import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from osorch.contracts.discovery import WATCHER
from osorch.contracts.errors import Forbidden, InvalidRequest, NotFound
from osorch.contracts.operations import OPERATIONS, Trait
from osorch.contracts.operations.table import Caller, Operation
from osorch.formats.validation import list_violations
from osorch.service.tree import SessionTree
from osorch.store.project import Store

type Handler = Callable[[Caller, Any], Awaitable[object]]


@dataclass
class Dispatcher:
    store: Store
    tree: SessionTree
    handlers: Mapping[str, Handler]
    is_offered: Callable[[Caller, Operation], bool]
    """It may withhold an operation from a caller whose role has it."""
    calls_in_flight: int = 0
    last_activity_time: float = 0

    def list_operations(self, caller: Caller) -> list[Operation]:
        return [operation for operation in OPERATIONS.values() if self._may_call(caller, operation)]

    def _may_call(self, caller: Caller, operation: Operation) -> bool:
        if caller.role not in operation.callers or not self.is_offered(caller, operation):
            return False
        if caller.role == "user" or Trait.DELEGATING not in operation.traits:
            return True
        node = self.tree.get_caller_session(caller)
        return not (node.parent_id and self.store.sessions.get_spec(node.id).assignment.leaf)

    def record_activity(self) -> None:
        self.last_activity_time = time.monotonic()

    async def call_operation(self, caller: Caller, name: str, fields: Any) -> Any:
        """This returns only once all that the operation did and shows is on disk."""
        if not (operation := OPERATIONS.get(name)):
            raise NotFound(
                f"There is no operation {name!r}. The client and host may differ in version."
            )
        if not self._may_call(caller, operation):
            raise Forbidden(f"This session may not call {name}.")
        try:
            request = operation.request.model_validate(fields)
        except ValidationError as error:
            violations = list_violations(error, None, operation.request.model_fields)
            raise InvalidRequest(" ".join(map(str, violations))) from None
        is_activity = caller.interface != WATCHER
        self.calls_in_flight += is_activity
        try:
            result = await self.handlers[name](caller, request)
        finally:
            self.calls_in_flight -= is_activity
            if is_activity:
                self.record_activity()
        await self.store.database.wait_until_synced()
        return result
