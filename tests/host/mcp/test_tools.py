"""Delegation and artifact tools, as a coordinator uses them."""

import json

import pandas as pd
import pytest

from osorch.host.mcp.bounds import MAX_REPLY_CHARACTERS
from tests.host.mcp.clients import Coordinator

DELEGATION_TOOLS = {
    "delegate",
    "collect",
    "children",
    "stop_child",
    "send_message",
    "delegation_stats",
}
BLOCKING_CODE = "import time; time.sleep(600)"


def test_coordinator_gets_the_tools_of_its_role(coordinator):
    tools = coordinator.tools()
    assert tools.keys() >= DELEGATION_TOOLS | {
        "run_cell",
        "add_artifact",
        "list_artifacts",
        "read_artifact",
    }
    assert "submit_result" not in tools
    fields = tools["delegate"]["inputSchema"]["properties"]
    assert "environment" not in fields
    assert fields["requests"]["items"]["properties"]["task"]["description"]


def test_camel_case_fields_are_accepted_but_user_data_is_unchanged(coordinator):
    schema = {"type": "object", "required": ["myRate"], "additionalProperties": True}
    request = {
        "code": "{'myRate': myRate, 'nested': options}",
        "parameters": {"myRate": 2, "options": {"artifactIds": "[1]"}},
        "outputSchema": json.dumps(schema),
        "artifactIds": None,
        "seed": "7",
    }
    [result] = coordinator.call("delegate", request=json.dumps(request)).results
    assert result["structured_output"] == {"myRate": 2, "nested": {"artifactIds": "[1]"}}
    assert (result["structured_output_satisfied"], result["seed"]) == (True, 7)
    [collected] = coordinator.call("collect", childSessionId=result["child_session_id"]).results
    assert collected == result


def test_coordinator_delegates_a_percent_script(coordinator, shared_project):
    (shared_project.path / "double.py").write_text('# %% tags=["parameters"]\nn = 1\n# %%\n2 * n')
    request = {"notebook": "double.py", "parameters": {"n": 4}}
    [result] = coordinator.call("delegate", requests=[request]).results
    assert result["structured_output"] == 8


def test_repeated_call_returns_the_same_child_with_a_warning(coordinator):
    [first] = coordinator.delegate({"code": BLOCKING_CODE}, wait=False)
    [second] = coordinator.call("delegate", code=BLOCKING_CODE, options={"timeout": 0}).results
    [third] = coordinator.delegate({"code": BLOCKING_CODE}, wait=False, idempotencyKey="anew")
    assert first["child_session_id"] == second["child_session_id"] != third["child_session_id"]
    assert "same child" in second["warnings"][0]
    stopped = coordinator.call("stop_child", children=first["name"]).results
    assert [row["status"] for row in stopped] == ["cancelled"]
    assert [row["status"] for row in coordinator.call("children").results] == [
        "cancelled",
        "running",
    ]


def test_rejected_batch_names_each_invalid_request(coordinator):
    requests = [{"code": "1"}, {"code": "1", "sed": 1}, {"code": "1", "artifactIds": "a_0"}]
    reply = coordinator.call("delegate", requests=requests)
    assert reply.failed
    assert "request 1, sed: No such field. Did you mean 'seed'?" in reply.text
    assert "request 2, artifact_ids" in reply.text
    assert coordinator.call("delegation_stats").data["total"] == 0


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("delegate", {"requests": [], "environment": {"python": "python", "directory": "."}}),
        ("stop_child", {"children": [], "descendants": "keep"}),
        ("add_artifact", {"path": "x", "copy": False}),
    ],
)
def test_user_only_fields_are_rejected(coordinator, tool, arguments):
    assert "Only the user" in coordinator.call(tool, **arguments).text


def test_large_result_is_truncated_in_the_reply_but_not_in_the_kernel(coordinator):
    large = {"code": "print('x' * 90_000); list(range(100_000))", "name": "large"}
    reply = coordinator.call("delegate", requests=[large, {"code": "float('nan')"}])
    assert len(reply.text) <= MAX_REPLY_CHARACTERS
    assert [row.get("shortened") for row in reply.results] == [True, None]
    assert reply.results[1]["structured_output"] == "NaN"
    assert coordinator.cell("sum(large_result)").text == "4999950000"


def test_children_with_equal_names_get_distinct_bindings(coordinator):
    code = "open('n.txt', 'w').write(str(n)); n"
    results = coordinator.delegate(
        *(
            {"code": code, "name": name, "parameters": {"n": n}}
            for n, name in enumerate(["a b"] * 2)
        )
    )
    for n, result in enumerate(results):
        variable, directory = result["in_kernel"].values()
        output = coordinator.cell(f"{variable}, open({directory!r} + '/n.txt').read()")
        assert output.text == f"({n}, '{n}')"


@pytest.mark.parametrize("authored_path", ["children", "children/k.json", "children/k/n.txt"])
def test_collected_files_do_not_overwrite_authored_files(coordinator, authored_path):
    coordinator.call("write_file", path=authored_path, content="mine")
    [result] = coordinator.delegate({"name": "k", "code": "open('n.txt', 'w').write('theirs')"})
    child_output = result["in_kernel"]["folder"] + "/n.txt"
    output = coordinator.cell(
        f"print(k_result, open({authored_path!r}).read(), open({child_output!r}).read())"
    )
    assert output.text == "6 mine theirs"


def test_files_pass_from_parent_to_child_and_back(coordinator, shared_project):
    (shared_project.path / "doses.csv").write_text("dose\n1\n2\n")
    data = coordinator.call("add_artifact", path="doses.csv").data
    script = coordinator.call("write_file", path="twice.txt", content="2").data
    code = "open('out.txt', 'w').write(open('doses.csv').read() * int(open('twice.txt').read()))"
    [result] = coordinator.delegate({"code": code, "artifact_ids": [data["id"], script["id"]]})
    excerpt = coordinator.call("read_artifact", artifactId=result["artifact_ids"][0])
    assert excerpt.text.endswith("dose\n1\n2\n" * 2)
    artifacts = coordinator.call("list_artifacts").data["artifacts"]
    assert {row["name"] for row in artifacts} >= {"doses.csv", "twice.txt", "out.txt"}
    assert str(shared_project.path) not in json.dumps([artifacts, data, result])


def test_coordinator_cannot_access_other_runs_or_paths_outside_the_project(
    coordinator, shared_project
):
    other = Coordinator(shared_project)
    [child_output] = other.delegate({"code": "open('a.txt', 'w').write('theirs')"})
    outside = shared_project.config / "jupyter_osorch_config.json"
    (shared_project.path / "link.json").symlink_to(outside)
    rejected = [
        coordinator.call("read_artifact", artifact_id=child_output["artifact_ids"][0]),
        coordinator.call("collect", children=child_output["child_session_id"]),
        coordinator.call("stop_child", children=child_output["child_session_id"]),
        coordinator.call("send_message", target=other.id, message="hello"),
        coordinator.call("write_file", path="../escape.txt", content=""),
        *(
            coordinator.call("add_artifact", path=path)
            for path in (str(outside), "link.json", ".osorch/host.json")
        ),
    ]
    assert [reply.failed for reply in rejected] == [True] * len(rejected)


def test_text_pages_concatenate_to_the_original(coordinator):
    text = "größe € " * 5000
    artifact = coordinator.call("write_file", path="long.txt", content=text).data["id"]
    pages, start = [], 0
    while start is not None:
        page = coordinator.call("read_artifact", artifact_id=artifact, start=start).text
        body, _, more = page.partition("\n")[2].partition("\n[There is more from start=")
        pages.append(body)
        start = int(more.rstrip(".]")) if more else None
    assert len(pages) > 2
    assert "".join(pages) == text


def test_table_excerpt_shows_rows_or_reports_damage(coordinator):
    frame = coordinator.user.add(pd.DataFrame({"dose": range(5000)}), name="frame")
    output = coordinator.call("read_artifact", artifact_id=frame.id, start=1995).text
    assert "5000 rows" in output
    assert output.split()[-20:] == [str(dose) for dose in range(1995, 2015)]
    damaged = coordinator.call("write_file", path="bad.parquet", content="PAR1").data
    assert "cannot be shown" in coordinator.call("read_artifact", artifact_id=damaged["id"]).text


def test_coordinator_reads_each_version_of_an_added_file(coordinator, shared_project):
    file = shared_project.path / "trial" / "arms.csv"
    file.parent.mkdir()

    def add_and_read(content):
        file.write_text(content)
        kernel_path = coordinator.call("add_artifact", path="trial/arms.csv").data["in_kernel"]
        assert coordinator.cell(f"print(open({kernel_path!r}).read())").text == content
        return kernel_path

    assert add_and_read("first") == add_and_read("first") == "trial/arms.csv"
    assert add_and_read("corrected") != "trial/arms.csv"
    directory = coordinator.call("add_artifact", path="trial").data["in_kernel"]
    assert coordinator.cell(f"print(open('{directory}/arms.csv').read())").text == "corrected"
    assert coordinator.cell("open('trial/arms.csv', 'w')").failed
    data = coordinator.call("add_artifact", path="trial/arms.csv").data
    coordinator.delegate({"code": "open('arms.csv').read()", "artifact_ids": [data["id"]]})
    coordinator.user.export(shared_project.path / "trial-run")
    assert shared_project.run_cli("rerun", "trial-run").returncode == 0


def test_listings_have_no_duplicates_or_empty_payloads(coordinator):
    coordinator.delegate({"code": "print('said'); open('a.txt', 'w').write('a')"})
    ids = [row["id"] for row in coordinator.call("list_artifacts").data["artifacts"]]
    [child] = coordinator.call("children").results
    assert len(ids) == len(set(ids)) == 3
    assert not child.keys() & {"response", "structured_output", "artifact_ids"}


def test_budget_fields_are_described_and_an_unknown_one_is_named(coordinator):
    request = coordinator.tools()["delegate"]["inputSchema"]["properties"]["requests"]["items"]
    assert "descendants" in request["properties"]["budget"]["properties"]["children"]["description"]
    rejected = coordinator.call("delegate", code="1", budget={"dollars": 1})
    assert "budget: dollars: No such field." in rejected.text
    assert "budget: Give a dictionary." in coordinator.call("delegate", code="1", budget=5).text
