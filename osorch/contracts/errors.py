"""Every error that osorch raises on purpose. Each message names the cause and a hint."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from osorch.guest.errors import InvalidRequest as InvalidRequest
from osorch.guest.errors import LimitExceeded as LimitExceeded
from osorch.guest.errors import OsorchError as OsorchError


class FieldError(InvalidRequest):
    """One field of a request is invalid."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field

    def to_wire(self) -> dict[str, Any]:
        return InvalidRequest(f"{self.field}: {self}").to_wire()


class NotFound(InvalidRequest):
    """No such session, artifact or item is visible to the caller."""

    http_status = 404


class Forbidden(InvalidRequest):
    """The caller's role or position in the tree does not allow this."""

    http_status = 403


class Conflict(InvalidRequest):
    """The request contradicts the current state or an earlier request."""

    http_status = 409


class HostUnavailable(OsorchError):
    """The project's host cannot be reached or started."""

    http_status = 503


class StoreError(OsorchError):
    """The store cannot be opened, read or written."""


class DamagedStore(StoreError):
    @classmethod
    def from_cause(cls, cause: str) -> DamagedStore:
        return cls(
            f"The project's store is damaged: {cause}. "
            "Restore it from a backup, or move .osorch aside to start a new store."
        )


class KernelError(OsorchError):
    """A kernel cannot be started or confined."""


class BackendError(OsorchError):
    """A backend failed. `failure` is the class that events carry, such as `auth`."""

    def __init__(self, message: str, failure: str = "backend") -> None:
        super().__init__(message)
        self.failure = failure


@dataclass(frozen=True)
class RequestViolation:
    """One reason why a batch was refused. `index` is None if it concerns the whole batch."""

    index: int | None
    field: str
    message: str

    def __getitem__(self, key: str) -> Any:
        return asdict(self)[key]

    def __str__(self) -> str:
        prefix = "" if self.index is None else f"request {self.index}, "
        return f"{prefix}{self.field}: {self.message}"


class PreflightError(InvalidRequest):
    """A batch was refused as a whole, and none of it started."""

    _MAX_DISPLAYED = 20

    def __init__(self, errors: Iterable[RequestViolation]) -> None:
        self.errors = list(errors)
        lines = [f"  {violation}" for violation in self.errors[: self._MAX_DISPLAYED]]
        if len(self.errors) > self._MAX_DISPLAYED:
            lines.append(f"  and {len(self.errors) - self._MAX_DISPLAYED} more, listed in `errors`")
        super().__init__("\n".join(["Nothing was started:", *lines]))

    def to_wire(self) -> dict[str, Any]:
        return super().to_wire() | {"errors": [asdict(violation) for violation in self.errors]}


def decode_error(body: Mapping[str, Any]) -> OsorchError:
    """Rebuild the error that `to_wire` described."""
    if "errors" in body:
        return PreflightError(RequestViolation(**fields) for fields in body["errors"])
    error_type = globals().get(body.get("type", ""))
    if isinstance(error_type, type) and issubclass(error_type, OsorchError):
        return error_type(body["message"])
    return OsorchError(body["message"])


def find_cause(error: str) -> str:
    """Return the line of a child's error that states the cause, which is not always its last."""
    lines = error.strip().splitlines() or [""]
    if lines[0].startswith("Error"):  # R puts it first, and breaks a long one after the call.
        return " ".join(error.partition("\nTraceback:")[0].partition("\n\n")[0].split())
    names = re.findall(r"^(\w+) +Traceback \(most recent call last\)$", error, re.MULTILINE)
    raised = [line for line in lines if names and line.startswith(f"{names[-1]}: ")]
    if raised and (first := raised[-1]).removeprefix(f"{names[-1]}:").strip():
        return first
    return lines[-1]
