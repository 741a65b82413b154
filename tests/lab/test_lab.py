"""The view in real JupyterLab, from the built wheel, under a URL prefix."""

import json
import re

import nbformat
import pytest
from playwright.sync_api import expect

import osorch
from tests.backends.scripted import Hold, call_tool
from tests.lab import study
from tests.lab.browser import (
    Lab,
    create_lab_server,
    expect_state,
    install_wheel,
    launch_chromium,
    locate_button,
    locate_row,
)
from tests.plans import plans
from tests.projects import Project

ATTACK = "top.attacked = 1"
MALICIOUS_NAME = f'<img src=x onerror="{ATTACK}">'
MALICIOUS_CODE = f"""
import json
from IPython.display import HTML, SVG, Javascript, display
page = '<b>page</b><script>{ATTACK}</script><img src=x onerror="{ATTACK}">'
svg = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="{ATTACK}"/>'
display(HTML(page), SVG(svg), Javascript('{ATTACK}'))
output = dict(output_type='display_data', metadata={{}}, data={{'text/html': page}})
cell = dict(cell_type='code', source='', execution_count=1, outputs=[output], id='a')
cell['metadata'] = dict(trusted=True)
notebook = dict(cells=[cell], metadata={{}}, nbformat=4, nbformat_minor=5)
for name, text in [('a.html', page), ('b.svg', svg), ('c.ipynb', json.dumps(notebook))]:
    with open(name, 'w') as file:
        file.write(text)
page
"""


@pytest.fixture(scope="module")
def browser_and_server(tmp_path_factory):
    wheel = install_wheel(tmp_path_factory.mktemp("wheel"))
    with (
        study.open_agent_project(tmp_path_factory.mktemp("lab")) as project,
        create_lab_server(project, wheel) as server,
        launch_chromium() as browser,
    ):
        yield browser, server


@pytest.fixture
def lab(browser_and_server):
    with Lab(*browser_and_server) as lab:
        yield lab


@pytest.fixture
def session(browser_and_server, request, monkeypatch):
    project = browser_and_server[1].project
    for name, value in project.variables.items():
        monkeypatch.setenv(name, value)
    with project.connect(name=request.node.name) as session:
        yield session
        session.call("stop_child", children=[session.id])


def select_tab(view, name):
    view.get_by_role("tab", name=name).click()


def test_stop_and_approve_work_while_the_cell_blocks(lab):
    model = lab.server.project.model
    requesters = [
        study.build_network_requester(model, name, f"for-{name}", f"{name} went on")
        for name in ("one", "two")
    ]
    task = model.script(call_tool("delegate", requests=requesters), "Both have ended.").task
    lab.open_notebook(
        "blocking.ipynb",
        "%load_ext osorch",
        f"%%delegate --each n=[1,2,3]\n{study.ENDLESS}",
        f"%delegate --backend model --name lead {task}",
    )
    lab.run_cell(0)
    cell = lab.run_cell(1)
    rows = cell.get_by_role("treeitem")
    expect(cell.locator("[data-state=running]")).to_have_count(3)
    rows.nth(1).get_by_role("button", name="Stop").click()
    expect(rows.nth(1)).to_have_attribute("data-state", "cancelled")
    expect(cell.locator(".osorch [aria-live]")).to_contain_text("cancelled")
    expect(cell.locator("[data-state=running]")).to_have_count(2)
    expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    cell.get_by_role("tree").focus()
    for key in ("Home", "Delete", "End", "Delete"):
        lab.page.keyboard.press(key)
    lab.wait_for_cell(cell)

    cell = lab.run_cell(2)
    cards = cell.get_by_role("group", name="asks for permission")
    expect(cards).to_have_count(2)
    expect(lab.page.locator(".Toastify")).to_contain_text("2 requests in blocking.ipynb need you")
    second = cards.filter(has_text="for-two")
    expect(second).to_contain_text("'fetched'")
    locate_button(second, "Approve").dblclick()
    expect_state(cell, "two", "completed")
    expect_state(cell, "for-one", "waiting-permission")
    expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
    locate_row(cell, "for-two").click()
    select_tab(cell, "Details")
    expect(cell.get_by_role("tabpanel")).to_contain_text("approved · lab")
    locate_button(cards, "Deny").click()
    lab.wait_for_cell(cell)
    expect(lab.locate_cell(1).get_by_role("treeitem")).to_have_count(3)

    lab.save_notebook()
    saved = lab.server.project.path / "blocking.ipynb"
    tree = nbformat.read(saved, 4).cells[1].outputs[0].data
    assert tree["text/plain"].startswith("blocking.ipynb: 3 cancelled")
    assert tree["text/html"].count("<tr>") == 4
    assert saved.stat().st_size < 20_000


def test_tree_is_current_after_page_reload_and_server_restart(lab):
    names = ["survivor", "stopped-offline"]
    requests = [{"name": name, "code": study.ENDLESS} for name in names]
    lab.open_notebook("long.ipynb", f"import osorch\nosorch.connect().delegate({requests})")
    expect_state(lab.run_cell(0), "survivor", "running")
    lab.save_notebook()
    lab.reload_page()
    panel, project = lab.show_panel(), lab.server.project
    for view in (panel, lab.locate_cell(0)):
        expect_state(view, "stopped-offline", "running")

    lab.server.stop()
    expect(panel).to_contain_text("cannot be reached")
    with project.connect() as session:
        session.stop_child(session.transport.call("show", {"session": names[1]})["node"]["id"])
    lab.server.start()
    expect_state(panel, "stopped-offline", "cancelled")
    expect_state(panel, "survivor", "running")
    expect(panel).not_to_contain_text("cannot be reached")
    lab.server.call("stop_child", children=["survivor"])
    expect_state(lab.locate_cell(0), "survivor", "cancelled")
    lab.start_command("apputils:display-notifications")
    notifications = lab.page.locator(".jp-Notification-Center").get_by_text(
        "long.ipynb has finished"
    )
    expect(notifications).to_contain_text("2 cancelled")

    query = {"session": lab.server.call("show", session="survivor")["node"]["root_id"]}
    lab.server.call("delegate", query, requests=[requests[0] | {"name": "later"}], wait=False)
    expect(notifications).to_have_count(0)
    lab.server.call("stop_child", children=["later"])
    expect(notifications).to_contain_text("3 cancelled")

    # Lab may still be showing its own dialog about the restart.
    locate_row(panel, "later").dispatch_event("click")
    expect(panel.get_by_role("tabpanel")).to_be_visible()
    lab.server.call("remove_run", root_id=query["session"])
    expect(panel.get_by_role("tabpanel")).to_have_count(0)
    expect(panel.get_by_role("searchbox")).to_be_visible()
    expect(locate_row(panel, "long.ipynb")).to_have_count(0)


def test_every_state_is_accessible_and_every_control_works(lab, session):
    model, project = lab.server.project.model, lab.server.project
    results = session.delegate(
        study.build_state_requests(model, session.add([1], name="data").id), wait=False
    )
    lab.open_notebook("reader.ipynb", "")
    panel = lab.show_panel()
    for name, state in [
        ("figure", "completed"),
        ("positivity", "completed"),
        ("sensitivity", "failed"),
        ("subgroups", "waiting-user"),
        ("fetch-abstracts", "waiting-permission"),
    ]:
        expect_state(panel, name, state)
    names = panel.locator("[aria-level='2'] .os-name").all_inner_texts()
    assert names[:3] == ["literature", "subgroups", "figure"]
    locate_button(panel, "Stop literature").click()
    assert lab.find_violations() == []
    lab.set_theme("Dark")
    assert lab.find_violations() == []
    locate_button(panel, "Keep them collectable").click()
    expect_state(panel, "literature", "cancelled")
    expect_state(panel, "fetch-abstracts", "waiting-permission")
    locate_button(panel, "Stop fetch-abstracts").click()
    expect_state(panel, "fetch-abstracts", "cancelled")
    panel.get_by_label("Your answer").fill("Yes, all of them.")
    lab.page.keyboard.press("Enter")
    expect_state(panel, "subgroups", "completed")
    assert "Yes, all of them." in str(session.transcript("subgroups"))

    panel.get_by_label("Filter by state").select_option("failed")
    panel.get_by_role("searchbox").fill("sens")
    expect(panel.locator("[data-state]")).to_have_count(1)
    locate_row(panel, "sensitivity").click()
    expect(panel.get_by_role("tabpanel")).to_contain_text("KeyError: 'wt71'")
    lab.page.keyboard.press("Escape")
    panel.get_by_role("searchbox").fill("")
    panel.get_by_label("Filter by state").select_option("all")

    locate_row(panel, "bootstrap").click()
    expect(panel.locator(".os-text-plain")).to_have_text("resampling")
    panel.get_by_label("Message", exact=True).fill("Hurry.")
    locate_button(panel, "Send").click()
    expect(panel.get_by_role("tabpanel")).to_contain_text("Hurry.")
    assert lab.find_violations() == []
    locate_button(panel, "Back to the tree").click()

    locate_row(panel, "figure").click()
    select_tab(panel, "Artifacts")
    table = panel.get_by_role("group", name="draws.parquet").first
    table.get_by_text("draws.parquet").click()
    expect(table).to_contain_text("The first 50 rows of 400, 2 columns")
    table.get_by_text("Where it came from").click()
    expect(table).to_contain_text(f"Computed by figure · seed {results[0].seed}")
    assert lab.find_violations() == []
    locate_button(table, "Insert a cell that loads it").click()
    expect(lab.locate_cell(1)).to_contain_text("draws = osorch.connect().artifact(")
    expect(lab.run_cell(1)).to_contain_text("400 rows")
    locate_button(panel, "Export").click()
    lab.page.keyboard.press("Enter")
    expect(panel.get_by_role("status")).to_contain_text("Exported to")
    manifest = json.loads((project.path / "figure-export/manifest.json").read_text())
    assert [record["name"] for record in manifest["sessions"][1:]] == ["figure"]
    lab.set_theme("Light")


def test_cell_displays_frame_and_figure_and_isolates_shortcuts(lab):
    frame = "pd.DataFrame({'dose': [1.5], '2020': [7]}, ['mean'])"
    lab.open_notebook(
        "frame.ipynb", "%load_ext osorch", f"%%delegate --name table\n{study.FIGURE}\n{frame}"
    )
    lab.run_cell(0)
    cell, keyboard = lab.run_cell(1), lab.page.keyboard
    lab.wait_for_cell(cell)
    assert cell.get_by_alt_text("Figure 1").evaluate("i => i.decode().then(() => i.width)") > 100
    expect_state(cell, "table", "completed")
    cell.get_by_role("tree").focus()
    keyboard.press("Enter")
    result = cell.get_by_role("tabpanel")
    expect(result.locator("tr > *")).to_have_text(["", "dose", "2020", "mean", "1.5", "7"])
    expect(result).to_contain_text("1 row, 2 columns")
    assert lab.find_violations() == []
    keyboard.press("Escape")
    expect(result).to_have_count(0)

    keyboard.press("Enter")
    select_tab(cell, "Details")
    for key in ("Control+Enter", "x", "d", "d"):  # In a notebook these run, cut and delete a cell.
        keyboard.press(key)
    with lab.page.expect_response(
        lambda response: response.request.method == "PUT" and "contents/frame.ipynb" in response.url
    ):
        keyboard.press("Control+s")
    saved = nbformat.read(lab.server.project.path / "frame.ipynb", 4)
    assert [saved_cell.execution_count for saved_cell in saved.cells] == [1, 2]
    keyboard.press("Control+Shift+C")
    expect(lab.page.locator(".jp-ModalCommandPalette")).to_be_visible()


def test_child_output_cannot_execute_scripts_in_the_page(lab, session):
    assert session.delegate({"name": MALICIOUS_NAME, "code": MALICIOUS_CODE}).status == "completed"
    panel, page = lab.show_panel(), lab.page
    locate_row(panel, MALICIOUS_NAME).click()
    expect(panel.get_by_role("tabpanel")).to_contain_text("<script>")
    for name in ("Activity", "Artifacts"):
        select_tab(panel, name)
        expect(panel.frame_locator("iframe").locator("b")).to_have_text("page")
    panel.get_by_text("b.svg").click()
    expect(panel.locator("img")).to_have_js_property("naturalWidth", 9)
    with page.expect_download() as download:
        panel.get_by_role("link", name="Download").first.click()
    assert download.value.suggested_filename == "a.html"
    assert "<script>" in download.value.path().read_text()
    for open_count, button_name in enumerate(("Open its notebook", "Open this notebook"), 1):
        locate_button(panel, button_name).click()
        expect(page.locator(".jp-NotebookPanel .jp-RenderedHTML b")).to_have_text(
            ["page"] * open_count
        )
    assert page.locator(".jp-NotebookPanel :is(script, [onerror], [onload])").count() == 0
    assert page.evaluate("'attacked' in window") is False
    assert lab.server.http.get("api/kernels").json() == []


def test_widget_uses_snapshots_when_host_is_unreachable(lab, tmp_path):
    model = lab.server.project.model
    hold = Hold()
    request = study.build_network_requester(model, "far", "far-child", hold)
    with Project(tmp_path) as external_project:
        lab.open_notebook(
            "far.ipynb",
            f"import osorch\nosorch.connect({str(external_project.path)!r}).delegate({request})",
            "import ipywidgets\nnear = osorch.connect()\nipywidgets.VBox([near.tree()])",
            f"near.delegate({{'name': 'near', 'code': {study.ENDLESS!r}}})",
        )
        # As in a page that has widgets but not the JupyterLab extension.
        lab.page.evaluate("delete window.osorchView")
        cell = lab.run_cell(0)
        command = cell.locator("code", has_text="osorch approve").inner_text()
        expect(locate_button(cell, "Approve")).to_have_count(0)
        assert external_project.run_cli(*command.split()[1:]).returncode == 0
        expect_state(cell, "far-child", "completed")
        expect(cell.locator(".jp-InputPrompt")).to_have_text("[*]:")
        hold.release()
        lab.wait_for_cell(cell)
        expect_state(cell, "far", "completed")
        expect(cell.get_by_role("tree")).to_have_count(1)

        tree_cell = lab.run_cell(1)
        blocked_cell = lab.run_cell(2)
        locate_button(tree_cell, "Stop near").click()
        lab.wait_for_cell(blocked_cell)
        expect_state(tree_cell, "near", "cancelled")


def test_plan_is_edited_approved_revised_and_approved_again(lab, session):
    def edit_plan(old, new):
        locate_button(view, "Edit").click()
        text = view.get_by_label("The plan as YAML")
        assert old in text.input_value()
        text.fill(text.input_value().replace(old, new))
        locate_button(view, "Propose").click()

    def approve_plan(version, expected_children):
        expect(view).to_contain_text(f"Version {version}")
        expect(view.locator(".os-diff-added")).to_contain_text(f"{version}0 + 2")
        expect(view.get_by_text("task_summary:")).to_be_visible()
        assert lab.find_violations() == []
        with pytest.raises(osorch.OsorchError, match="approv"):
            session.delegate({"code": "1"})
        assert [child.name for child in session.children()] == expected_children
        locate_button(view, "Approve").click()

    session.propose_plan(study.build_plan())
    lab.start_command("osorch:open-tab")
    view = lab.page.locator("#osorch-tab")
    locate_button(view, "Review plan").click()
    edit_plan("needs:", "neds:")
    expect(view.get_by_role("alert")).to_contain_text(re.compile(r"neds: line \d+"))
    locate_button(view, "Cancel").click()
    edit_plan("10 + 2", "20 + 2")
    approve_plan(2, expected_children=[])

    locate_button(view, "Run").click()
    crude = view.get_by_role("group", name="Track crude")
    for state in ("completed", "running"):
        expect(crude.get_by_role("img", name=state)).to_have_count(1)
    edit_plan("20 + 2", "30 + 2")
    expect(view).to_contain_text("Version 3")
    session.send_message("crude", "Go on.")
    expect_state(view, "crude", "completed")
    approve_plan(3, expected_children=["crude"])

    expect(view.get_by_role("group", name="Track weighted")).to_contain_text("Positivity fails.")
    assert session.collect("weighted").structured_output == 32
    assert [child.name for child in session.children()].count("crude") == 1
    expect(locate_row(view, "weighted").get_by_role("img", name="1 finding")).to_be_visible()
    locate_row(view, "weighted").click()
    select_tab(view, "Review")
    expect(view.get_by_role("tabpanel")).to_contain_text("Round 1 · REVISE")


def test_cell_displays_plan_and_team_conflicts(lab):
    plan = plans.build_plan([plans.build_track("only", "6 * 7")])
    lab.open_notebook(
        "team.ipynb",
        f"import osorch\nsession = osorch.connect()\n_ = session.run_workers({study.build_team()})",
        f"_ = session.propose_plan({plan})",
        "session.run_plan().results['only'].value",
    )
    matrix = lab.run_cell(0).get_by_role("group", name="Conflict matrix")
    rows = matrix.locator("tbody tr")
    expect(rows).to_have_text(
        [re.compile(r"effect3\.42\.5conflict"), re.compile("n15661566agreed")]
    )
    assert lab.find_violations() == []

    cell = lab.run_cell(1)
    locate_button(cell, "Approve").click()
    expect(locate_button(cell, "Run")).to_be_visible()
    expect(lab.run_cell(2).locator(".jp-OutputArea-executeResult")).to_contain_text("42")
    expect_state(cell, "only", "completed")
