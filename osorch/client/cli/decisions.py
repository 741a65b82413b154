"""Commands for the decisions that only the user may make."""

from typing import Any

from osorch.client import rendering, text, wire
from osorch.client.cli.invocation import Invocation, accept_argument
from osorch.contracts.results import Item

_accept_item = accept_argument("item", metavar="ITEM", help="an id that `osorch pending` lists")


def list_pending(invocation: Invocation) -> None:
    records = invocation.call("pending") if invocation.has_store else []
    blocks = map(rendering.format_item, wire.decode_value(list[Item], records))
    invocation.print_output(records, "\n\n".join(blocks) or "Nothing waits for you.")


@_accept_item
@accept_argument("--reason", help="stored with the decision")
def decide_item(invocation: Invocation) -> None:
    is_approved = invocation.options.command == "approve"
    _send_decision(invocation, "decide", approve=is_approved, reason=invocation.options.reason)


@_accept_item
@accept_argument("text", nargs="+", metavar="TEXT")
def answer_question(invocation: Invocation) -> None:
    _send_decision(invocation, "answer", text=" ".join(invocation.options.text))


def _send_decision(invocation: Invocation, operation: str, **fields: Any) -> None:
    for record in invocation.call("pending"):
        if record["id"] == invocation.options.item:
            # The child may continue under a new host, which has no model keys yet.
            invocation.open_session(record["root_id"])
    record = invocation.call(operation, item_id=invocation.options.item, **fields)
    summary = "{status}: {title} ({session_name})".format(**record)
    invocation.print_output(record, text.format_line(summary))
