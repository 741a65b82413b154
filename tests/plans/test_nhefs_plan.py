"""NHEFS as an approved plan: the notebook, and real agents of which one makes an injected error."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from causaldata import nhefs_complete

from tests.backends.scripted import call_tool, run_cell, submit_result
from tests.plans.plans import approve_and_run, build_plan, build_steps, build_track, get_tracks

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "plan.ipynb"
FORMULAS = {
    "crude": "wt82_71 ~ qsmk",
    "adjusted": "wt82_71 ~ qsmk + age + wt71",
    "full": "wt82_71 ~ qsmk + age + wt71 + smokeintensity + smokeyrs",
}
BACKENDS = {"crude": "codex", "adjusted": "claude", "full": "model"}


def run_papermill(notebook, **options):
    without_key = {
        name: value for name, value in os.environ.items() if not name.endswith("API_KEY")
    }
    command = [sys.executable, "-m", "papermill", notebook, Path("out.ipynb").absolute()]
    process = subprocess.run(command, env=without_key, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    outputs = [
        output for cell in nbformat.read("out.ipynb", 4).cells for output in cell.get("outputs", [])
    ]
    return "".join(
        output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs
    )


def test_example_notebook_reproduces_the_published_estimates(session):
    printed = run_papermill(NOTEBOOK)

    assert (
        "crude            2.5406 kg\nipw              3.4405 kg\nstandardisation  3.5174" in printed
    )
    assert "Plan, version 1: completed" in printed
    assert "['synthesis']" in printed
    manifest = json.loads(Path("plan-run/manifest.json").read_text())
    assert [(version["version"], version["status"]) for version in manifest["plans"]] == [
        (1, "approved"),
        (2, "approved"),
    ]
    assert [review["verdict"] for review in manifest["reviews"]] == ["ACCEPT"] * 3


def test_injected_error_is_corrected_and_export_reruns_without_a_model(session, model):
    frame = nhefs_complete.load_pandas().data

    def build_fit_steps(name, people="nhefs"):
        code = (
            "import statsmodels.formula.api as smf\n"
            f"fit = smf.ols({FORMULAS[name]!r}, {people}).fit()\n"
            f"fit.params.to_csv('{name}.csv')"
        )
        reported = "{'effect': fit.params['qsmk'], 'people': int(fit.nobs)}"
        return (
            run_cell(code),
            call_tool("update_step", step_id="fit"),
            submit_result(reported),
            "Estimated.",
        )

    scripts = {name: model.script(*build_fit_steps(name)) for name in FORMULAS}
    scripts["adjusted"].steps[:0] = build_fit_steps("adjusted", "nhefs[nhefs.age < 50]")

    def review_result(request):
        """Each reviewer derives its verdict from its own count of the people."""
        if "left_out" in request.text:
            return "Checked."
        return submit_result(
            "left_out = len(nhefs) - result['people']\n"
            "{'verdict': 'REVISE' if left_out else 'ACCEPT',"
            " 'findings': [f'{left_out} people are left out.'] if left_out else []}"
        )

    model.otherwise = review_result
    effects = ", ".join(f"{name!r}: {name}_result['effect']" for name in FORMULAS)
    table = f"import pandas as pd\npd.Series({{{effects}}}).to_csv('effects.csv')"
    synthesis = model.script(run_cell(table), "Tabulated.")
    estimates = [
        build_track(
            name, task=script.task, backend=BACKENDS[name], steps=build_steps("fit", "report")
        )
        for name, script in scripts.items()
    ]
    last = {
        "synthesis": True,
        "delegations": [build_track("sum", task=synthesis.task, review=False)],
    }
    fields = {"review": True, "desired_outputs": ["effects.csv"]}

    result = approve_and_run(
        session,
        build_plan(estimates, last, artifact_ids=[session.add(frame, name="nhefs")], **fields),
    )

    assert (result.status, result.unresolved) == ("completed", []), result
    rounds = {
        name: [review.verdict for review in track.reviews]
        for name, track in get_tracks(session).items()
    }
    assert rounds == {
        "crude": ["ACCEPT"],
        "adjusted": ["REVISE", "ACCEPT"],
        "full": ["ACCEPT"],
        "sum": ["ACCEPT"],
    }
    finding = f"{(frame.age >= 50).sum()} people are left out."
    corrected_tracks = [
        name for name, script in scripts.items() if finding in script.requests[-1].text
    ]
    assert corrected_tracks == ["adjusted"]
    expected = {
        name: smf.ols(formula, frame).fit().params["qsmk"] for name, formula in FORMULAS.items()
    }
    effects_table = pd.read_csv(result.results["sum"].artifacts["effects.csv"].path, index_col=0)
    assert effects_table.iloc[:, 0].to_dict() == pytest.approx(expected)

    export = session.export("run")
    manifest = json.loads((export / "manifest.json").read_text())
    adjusted = result.results["adjusted"]
    [claim] = [claim for claim in manifest["claims"] if claim["track"] == "adjusted"]
    assert (claim["session"], claim["status"]) == (adjusted.id, "passed")
    [artifact] = [
        artifact for artifact in manifest["artifacts"] if artifact["id"] == adjusted.artifact_ids[0]
    ]
    assert artifact["plan"] == {
        "workflow": "plan",
        "phase": "p1",
        "delegation": "adjusted",
        "step": "fit",
    }
    [revise] = [review for review in manifest["reviews"] if review["verdict"] == "REVISE"]
    assert (revise["reviewed"], revise["findings"][0]["resolved"]) == ([adjusted.id], True)
    [record] = [record for record in manifest["sessions"] if record["id"] == adjusted.id]
    assert record["model"]
    assert record["environment"] in manifest["environments"]
    assert finding in (export / "report.html").read_text()

    request_count = len(model.requests)
    printed = run_papermill("plan.ipynb", cwd=export)
    assert len(model.requests) == request_count
    assert "identical" in printed
    assert not any(word in printed for word in ("different", "failed", "stale")), printed
