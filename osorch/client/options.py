"""The argument parser, and the options that the magics and the CLI share."""

import argparse
from typing import Any, NoReturn, get_args

from osorch.contracts.errors import InvalidRequest
lazy from osorch.contracts import plan_state

_AGENT_FIELDS = ("backend", "model", "agent_profile")
_REQUEST_FIELDS = ("name", *_AGENT_FIELDS, "seed", "kernel", "permission_profile", "placement")
_TEAM_FIELDS = ("topic", "orchestration_mode", "platform_adapter", "max_workers", "strict_adapter")


class OptionParser(argparse.ArgumentParser):
    """Accepts no abbreviations, raises InvalidRequest instead of exiting, and lists its options."""

    def __init__(self, prog: str, **options: Any) -> None:
        self.actions_by_flag: dict[str, argparse.Action] = {}
        self.single_value_flags: list[str] = []
        # A magic's help is its docstring.
        super().__init__(prog, allow_abbrev=False, add_help=not prog.startswith("%"), **options)

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        if options.get("action") == "append":
            options["default"] = []
        action = super().add_argument(*flags, **options)
        self.actions_by_flag |= dict.fromkeys(action.option_strings, action)
        if "action" not in options:
            self.single_value_flags += action.option_strings
        return action

    def error(self, message: str) -> NoReturn:
        raise InvalidRequest(f"{message}\n{self.format_usage().rstrip()}")


def add_request_options(parser: OptionParser) -> None:
    add = parser.add_argument
    add("--name", help="the child's name")
    add("--backend", help="the agent to use, as `osorch doctor` lists them")
    add("--model", help="the agent's model")
    add("--profile", dest="agent_profile", metavar="PROFILE", help="an agent profile")
    add("--seed", type=int, help="the seed; with --each, a distinct one is derived for each child")
    add("--kernel", help="a kernelspec's name")
    add("--placement", choices=("local", "dask"), help="where the child's kernel runs")
    profiles = ("read_only", "workspace", "network")
    add("--permission", dest="permission_profile", choices=profiles, help="what the child may do")
    description = "one child per value; several give every combination"
    add("--each", action="append", metavar="NAME=LIST", help=description)
    add("--reuse", action="store_true", help="return an earlier child that did the same work")
    add_wait_options(parser)


def add_wait_options(parser: OptionParser) -> None:
    parser.add_argument("--no-wait", dest="wait", action="store_false", help="return once started")
    add_timeout_option(parser)


def add_timeout_option(parser: OptionParser) -> None:
    description = "stop waiting after this many seconds; the children continue"
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help=description)


def add_stop_options(parser: OptionParser) -> None:
    parser.add_argument("--reason", help="stored with the run")
    parser.add_argument(
        "--descendants",
        choices=("stop", "finish", "keep"),
        default="stop",
        help="stop them too, let them finish and notify the run, or just keep them collectable",
    )


def add_team_options(parser: OptionParser) -> None:
    add = parser.add_argument
    add("--topic", help="what the team works on")
    for flag, field, literal_type in (
        ("--worker-mode", "orchestration_mode", plan_state.OrchestrationMode),
        ("--worker-adapter", "platform_adapter", plan_state.PlatformAdapter),
    ):
        choices = [name.replace("_", "-") for name in ("auto", *get_args(literal_type))]
        add(flag, dest=field, choices=choices, type=lambda name: name.replace("_", "-"))
    add("--max-workers", type=int, metavar="COUNT", help="how many workers run at once")
    add("--strict-adapter", action="store_const", const=True, help="never degrade")


def get_request_fields(options: argparse.Namespace) -> dict[str, Any]:
    return _select_supplied(options, _REQUEST_FIELDS)


def get_team_overrides(options: argparse.Namespace) -> dict[str, Any]:
    overrides = _select_supplied(options, _TEAM_FIELDS)
    if overrides.get("orchestration_mode") == "auto":
        del overrides["orchestration_mode"]
    return overrides


def _select_supplied(options: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name)) is not None}
