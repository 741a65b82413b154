from hypothesis import given
from hypothesis import strategies as st

from osorch.client import rendering, text, text_tree


def build_node(id, parent_id="root", state="completed", **fields):
    unset = "failure agent_profile backend model started ended artifact_count reused"
    usage = {"spent": {}, "budget": {}, "unreported": []}
    node = {"id": id, "name": id, "parent_id": parent_id, "state": state}
    return dict.fromkeys(unset.split()) | usage | node | fields


ROOT = build_node("root", None)


@given(st.text())
def test_escaped_text_has_no_control_characters(content):
    escaped = text.escape_controls(f"\x1b]0;{content}\x07\x9b\r")
    assert not [c for c in escaped if (c < " " and c not in "\n\t") or "\x7f" <= c <= "\x9f"]


def test_html_table_escapes_cells_and_omits_empty_columns():
    html = rendering.render_table(rendering.drop_empty_columns([("name", "time"), ("<b>", "")]))
    assert "&lt;b&gt;" in html and "name" in html and "time" not in html


def test_rows_draw_the_tree():
    nodes = [ROOT, build_node("a"), build_node("b"), build_node("c", "a")]
    rows = text_tree.build_rows(nodes, text_tree.select_visible_ids(nodes, None))
    assert [row[0] for row in rows] == ["├─ a", "│  └─ c", "└─ b"]


def test_row_limit_selects_urgent_children_with_ancestors_then_the_newest():
    nodes = [ROOT, *map(build_node, "abc"), build_node("d", "a", "waiting-user")]
    assert text_tree.select_visible_ids(nodes, 1) == {"a", "d"}
    assert text_tree.select_visible_ids(nodes, 3) == {"a", "c", "d"}


def test_child_reused_in_its_own_run_keeps_its_parent():
    nodes = {"a": build_node("a")}
    assert text_tree.merge_nodes(nodes, [build_node("a", "other", reused=True)]) == nodes


def test_unreported_spending_is_never_shown_as_zero():
    usage = {"spent": {"tokens": 1200}, "budget": {"tokens": 5000}}
    node = build_node("a", unreported=["tokens", "cost_usd"], **usage)
    assert text_tree.format_spending(node) == "tokens at least 1,200/5,000, cost unknown"
