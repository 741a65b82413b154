"""Parses the parameter values of a command line."""

import ast
import json
import re
from argparse import Namespace
from contextlib import suppress
from typing import Any

from osorch.client.options import OptionParser
from osorch.client.sweeps import MAX_COMBINATIONS
from osorch.contracts.errors import InvalidRequest

_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)


def add_parameter_options(parser: OptionParser) -> None:
    pair: dict[str, Any] = {"action": "append", "nargs": 2, "metavar": ("NAME", "VALUE")}
    parser.add_argument("-p", "--parameter", help="a JSON value, else text", **pair)
    parser.add_argument("-r", "--raw", help="a parameter that is always text", **pair)


def parse_parameters(options: Namespace) -> dict[str, Any]:
    parsed = [(name, parse_value(source)) for name, source in options.parameter]
    return build_unique_dict([*parsed, *options.raw])


def build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise InvalidRequest(f"{name!r} is given twice. Keep one.")
        values[name] = value
    return values


def parse_value(source: str) -> Any:
    """Parse a number, JSON or its Python equivalent. Anything else, such as 007, is a string."""
    with suppress(ValueError, RecursionError):
        return json.loads(source, object_pairs_hook=build_unique_dict)
    if _NUMBER.fullmatch(source) or source.startswith(("[", "{")):
        try:
            return ast.literal_eval(source)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            raise InvalidRequest(
                f'{source:.80} is not valid JSON. Write text as in ["a", "b"], inside single '
                "quotes for the shell, or pass it with -r to keep it as text."
            ) from None
    return _PYTHON_CONSTANTS.get(source, source)


def parse_value_list(source: str) -> list[Any]:
    """Parse `[1, 2]`, `1,2`, `a,b` or `range(3)`."""
    if bounds := re.fullmatch(r"range\((-?\d+(, ?-?\d+(, ?-?[1-9]\d*)?)?)\)", source):
        return list(range(*map(int, bounds[1].split(",")))[: MAX_COMBINATIONS + 1])
    if source.startswith("["):
        return list(parse_value(source))
    if "(" in source:
        raise InvalidRequest(f"--each takes a,b,c, a JSON list or range(...), not {source!r}.")
    elements = [element.strip() for element in source.split(",")]
    if not all(elements):
        raise InvalidRequest(f"{source!r} has an empty value. Put no space after a comma.")
    return list(map(parse_value, elements))
