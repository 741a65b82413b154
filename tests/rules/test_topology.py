import pytest

from osorch.contracts.errors import Forbidden, InvalidRequest
from osorch.contracts.results import State
from osorch.rules.topology import resolve_message_kind
from tests.store.builders import build_node


def test_messages_follow_direct_edges_unless_the_user_sends_them():
    root = build_node("root")
    child, sibling = build_node("child", root), build_node("sibling", root, state=State.FAILED)
    grandchild = build_node("grandchild", child)

    assert resolve_message_kind(child, root, None, by_user=False) == "report"
    assert resolve_message_kind(root, sibling, None, by_user=False) == "resume"
    assert resolve_message_kind(root, grandchild, None, by_user=True) == "steer"
    for sender, recipient in ((child, sibling), (root, grandchild), (grandchild, root)):
        with pytest.raises(Forbidden):
            resolve_message_kind(sender, recipient, None, by_user=False)
    with pytest.raises(InvalidRequest, match="'steer'"):
        resolve_message_kind(child, root, "steer", by_user=False)
