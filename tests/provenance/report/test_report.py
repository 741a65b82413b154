"""The report, as a real browser renders it."""

import io
import shutil

import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from osorch.contracts.manifest import Approval, ArtifactComparison, ChildComparison, Rerun
from osorch.contracts.plan_records import (
    ClaimRecord,
    PlanStepRecord,
    PlanVersionRecord,
    ReviewRecord,
    TeamRecord,
)
from osorch.contracts.plan_state import Finding, MatrixRow
from osorch.contracts.results import Usage
from osorch.contracts.steps import CellStep
from osorch.provenance.report import previews
from osorch.provenance.report.renderer import write_report
from tests.provenance.report.manifests import TIME, ExportBuilder
from tests.tools import require

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'<\\/script>"
SVG = b"""<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="alert(1)">
<script>top.document.title = "ran"</script><image href="beside.png"/></svg>"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=require(shutil.which("chromium"), "chromium")
        )


@pytest.fixture
def export(tmp_path):
    return ExportBuilder(tmp_path / "run")


@pytest.fixture
def png():
    buffer = io.BytesIO()
    Image.new("RGB", (30, 20), "teal").save(buffer, "PNG")
    return buffer.getvalue()


@pytest.fixture
def open_report(browser, export, tmp_path):
    """Open a copy of the report outside its export, and assert that it requests nothing else."""
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))

    def open_page():
        write_report(export.directory, export.manifest)
        page.goto(shutil.copy(export.directory / "report.html", tmp_path / "sent.html").as_uri())
        return page

    yield open_page
    assert [url for url in requests if not url.startswith("data:")] == [page.url.partition("#")[0]]
    page.close()


def test_results_figures_tables_and_lineage_are_displayed(export, open_report, png):
    export.manifest.question = "Does quitting cause weight gain?"
    fit = export.add_child(
        "fit", [export.add_artifact("nhefs.csv")], structured_output={"effect": 3.4405123}
    )
    export.add_artifact("plot.png", png, fit)
    export.add_artifact("people.csv", b"name\n" + b"private\n" * 100, fit)
    export.add_child(
        "check",
        [export.add_artifact("table.csv", b"group;mean\nquit;4,5\n", fit)],
        parent_id=fit.id,
    )
    page = open_report()
    assert "Does quitting cause weight gain?" in page.inner_text("header")
    assert page.inner_text(".values").split() == ["effect", "3.44051"]
    assert page.evaluate("document.images[0].naturalWidth") == 30
    assert page.locator("table.data td").all_inner_texts() == ["quit", "4,5"]
    x_positions = {
        name: page.locator(f".graph text:text-is('{name}')").bounding_box()["x"]
        for name in ("check", "table.csv", "fit", "nhefs.csv")
    }
    assert sorted(x_positions, key=x_positions.get) == ["nhefs.csv", "fit", "table.csv", "check"]
    assert page.locator("#cautions").count() == 0


def test_markup_from_children_is_escaped(export, open_report):
    export.manifest.name = export.manifest.question = MARKUP
    prose = f"{MARKUP} ![a](beside.png) [b](javascript:alert(1)) <beside.html> 4.1"
    texts = {"task": MARKUP, "error": MARKUP, "model": MARKUP, "warnings": [MARKUP]}
    child = export.add_child(
        MARKUP, agent=True, response=prose, steps=[CellStep(source=MARKUP)], **texts
    )
    child.structured_output = child.parameters = {MARKUP: MARKUP}
    child.unsupported_numbers = [MARKUP, "4.1"]
    export.add_artifact('"><b>.svg', SVG, child)
    export.add_artifact("t.csv", f"{MARKUP}\n{MARKUP}\n".encode(), child)
    page = open_report()
    assert page.title() == MARKUP
    assert page.locator("script, [onerror], a:not([href^='#'])[href]").count() == 0
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [9]
    assert page.inner_text(".task") == MARKUP


def test_cautions_are_listed_and_marked_inline(export, open_report):
    agent = export.add_child("agent", agent=True, response="It is **4.1**, not 14.1 or 4.15.")
    agent.structured_output, agent.structured_output_origin = 4.1, "typed"
    agent.unsupported_numbers, agent.response_stale = ["4.1"], True
    changed = ArtifactComparison(filename="t.csv", verdict="different", differences=["row 2"])
    comparison = ChildComparison(
        session=agent.id, name="agent", executed=True, verdict="different", artifacts=[changed]
    )
    export.manifest.rerun = Rerun(of="e_0", parameters={"alpha": 0.2}, children=[comparison])
    page = open_report()
    assert page.locator("blockquote mark").all_inner_texts() == ["4.1"]
    for caution in ("typed in", "nothing computed", "earlier inputs", "differently"):
        assert caution in page.inner_text("#cautions")
    assert "alpha = 0.2" in page.inner_text("#rerun")
    assert "row 2" in page.inner_text("#rerun")


def test_unknown_usage_is_never_zero(export, open_report):
    export.add_child("priced", agent=True, usage=Usage(input_tokens=1200, cost_usd=0.25))
    export.add_child("silent", agent=True, usage=Usage(input_tokens=None, cost_usd=None))
    rows = [
        row.split("\t")[-3:] for row in open_report().locator(".costs tr").all_inner_texts()[2:]
    ]
    assert rows == [
        ["1,200", "0", "$0.25"],
        ["unknown", "0", "unknown"],
        ["at least 1,200", "0", "at least $0.25"],
    ]


def test_plan_records_and_approvals_are_displayed(export, open_report):
    child, manifest = export.add_child("ipw"), export.manifest
    row = MatrixRow(topic="sign", status="conflict", positions={"one": "gain", "two": "loss"})
    team = TeamRecord(
        mode="review_swarm",
        adapter="generic_prompt",
        policy="consensus_then_gaps",
        conflict_matrix=[row],
    )
    plan = {"desired_outputs": ["forest.png", "table.csv"]}
    version = PlanVersionRecord(
        number=1, item_id="i1", status="approved", created=TIME, title="Weights", plan=plan
    )
    version.teams, version.missing_outputs = {"check": team}, ["forest.png"]
    track = {"workflow": "plan", "phase_id": "fit", "track_id": "ipw", "status": "failed"}
    finding = Finding(
        track_id="ipw", session_id=child.id, round=1, source="host", kind="x", message="No overlap"
    )
    review = ReviewRecord(round=1, entries=[0, 1], claim="c1", reviewed=[child.id])
    review.verdict, review.findings = "REVISE", [finding]
    manifest.plans, manifest.reviews = [version], [review]
    manifest.steps = [PlanStepRecord(id="1", title="Fit weights", sessions=[child.id], **track)]
    manifest.claims = [
        ClaimRecord(id="c1", version=1, session_id=child.id, issues=["Late"], **track)
    ]
    item = {"root_id": "root", "session_id": child.id, "session_name": "ipw", "action": {}}
    manifest.approvals = [Approval(id="i1", kind="plan", title="Approve v1", created=TIME, **item)]

    page = open_report()

    assert "not delivered: forest.png" in page.inner_text("#cautions")
    assert "left open: ipw" in page.inner_text("#cautions")
    assert "Approve v1" in page.inner_text("#tree")
    for text in ("table.csv", "two loss", "Fit weights", "REVISE", "No overlap", "Late"):
        assert text in page.inner_text("#plan")


def test_a_sweep_is_one_table_and_one_box(export, open_report, png, monkeypatch):
    monkeypatch.setattr(previews, "MAX_TOTAL_IMAGE_BYTES", 10 * len(png))
    data = export.add_artifact("data.csv")
    for number in range(500):
        fields = {"parameters": {"k": number, "same": 1}, "structured_output": {"y": number / 2}}
        export.add_artifact("fit.png", png, export.add_child(f"fit-{number}", [data], **fields))
    page = open_report()
    rows = page.locator("#results > .scroll tr").all_inner_texts()
    assert (rows[0].split(), rows[500].split()) == (
        ["Child", "k", "y"],
        ["fit-499", "499", "249.5"],
    )
    labels = page.locator(".graph text:not(.detail)").all_text_contents()
    assert labels == ["data.csv", "500 children", "500 files"]
    assert page.locator("img").count() == 10
    page.click("#results a:text-is('fit-499')")
    assert "Left out for size: 1 figure" in page.inner_text(".card[open]")


def test_a_run_with_no_children_has_a_report(open_report):
    assert "Nothing was delegated" in open_report().inner_text("#results")
