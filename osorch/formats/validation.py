"""Formats pydantic's validation errors as messages for users."""

from collections.abc import Collection
lazy from difflib import get_close_matches

lazy from pydantic import ValidationError
lazy from pydantic_core import ErrorDetails

from osorch.contracts.errors import RequestViolation


def explain_error(
    details: ErrorDetails, field_names: Collection[str] = (), *, cutoff: float = 0.6
) -> str:
    """Return the message for one error, without its location.

    For an unknown field, suggest the closest of `field_names` whose similarity reaches `cutoff`.
    """
    if details["type"] == "extra_forbidden":
        name = str(details["loc"][-1])[:100]
        matches = get_close_matches(name, sorted(set(field_names) - {name}), 1, cutoff)
        return f"No such field. Did you mean {matches[0]!r}?" if matches else "No such field."
    if details["type"] == "model_type":
        return "Give a dictionary."
    return details["msg"].removeprefix("Value error, ").removesuffix(".") + "."


def list_violations(
    error: ValidationError, index: int | None = None, field_names: Collection[str] = ()
) -> list[RequestViolation]:
    """Return a violation per error in the request at `index`. `field_names` are its top level."""
    violations = []
    for details in error.errors(include_url=False, include_input=False):
        field, *nested_path = map(str, details["loc"] or ["request"])
        message = explain_error(details, () if nested_path else field_names)
        if details["type"] == "model_type" and not details["loc"]:
            message = "A request is a dictionary, such as {'code': '1 + 1'}."
        elif nested_path:
            message = f"{'.'.join(nested_path)}: {message}"
        violations.append(RequestViolation(index, field, message))
    return violations


def format_errors(
    error: ValidationError, field_names: Collection[str] = (), *, limit: int | None = None
) -> str:
    """Return the first `limit` errors, or all, as sentences of the form `dotted.path: Message.`"""
    sentences = []
    for details in error.errors(include_url=False, include_input=False)[:limit]:
        path = ".".join(map(str, details["loc"]))
        message = explain_error(details, field_names if len(details["loc"]) == 1 else ())
        sentences.append(f"{path}: {message}" if path else message)
    return " ".join(sentences)
