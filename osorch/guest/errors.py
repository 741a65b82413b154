"""The errors that the value codecs raise. `osorch.contracts.errors` derives the others."""

from typing import Any

JSON_DEPTH = 64
"""The maximum nesting depth of a value, a result, a request or a plan."""


class OsorchError(Exception):
    """The base of all osorch errors."""

    http_status = 500

    def to_wire(self) -> dict[str, Any]:
        return {"type": type(self).__name__, "message": str(self)}


class InvalidRequest(OsorchError):
    """The caller's input cannot be used. Nothing was changed."""

    http_status = 400


class LimitExceeded(InvalidRequest):
    """A documented limit of size, count or nesting depth would be exceeded."""

    http_status = 413
