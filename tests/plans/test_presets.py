"""Each preset from its inputs to the project's files, with agents whose model is scripted."""

import re
from pathlib import Path

import pytest

from osorch.client import plans
from osorch.formats.plan_yaml import parse_plan
from tests.backends.scripted import submit_result
from tests.plans.plans import approve_and_run, build_plan, build_track, build_verdict, build_writer

SUBMITTED = "  # submitted"
REPORTS = """
import json
from pathlib import Path
reports = {path.stem: json.load(path.open()) for path in sorted(Path("workers").glob("*.json"))}
"""


@pytest.fixture
def run_preset_team(session, model):
    """Runs a preset. Each agent submits the code under the first phrase that its prompt has."""

    def run_preset(name, files, answers):
        answers = {"Review another session's work": build_verdict("ACCEPT")} | answers

        def respond(request):
            if SUBMITTED in request.text:
                return "Done."
            return submit_result(
                next(answers[phrase] for phrase in answers if phrase in request.text) + SUBMITTED
            )

        model.otherwise = respond
        return session.run_workers(name, topic=f"On {Path.cwd().name}", files=files)

    return run_preset


def read_published_files(session, result):
    assert (result.status, result.verdict) == ("completed", "ACCEPT"), result
    assert all(
        output.path.startswith(f"research/On-{Path.cwd().name}/") for output in result.canonical
    )
    paths = (session.project / output.path for output in result.canonical)
    return {path.name: path.read_text() for path in paths}


def test_literature_search_reports_a_disputed_record_as_a_conflict(session, run_preset_team):
    Path("records.csv").write_text("r1,Adults who quit gain weight\nr2,Adults who smoke\n")

    def build_screening_code(word):
        return f"""
titles = dict(line.split(",") for line in open("records.csv"))
claims = {{key: "include" if {word!r} in title else "exclude" for key, title in titles.items()}}
print({word!r}, file=open("queries.md", "w"), end="", flush=True)
{{"claims": claims, "evidence": titles}}"""

    merge = """
queries = [Path("workers", name, "queries.md").read_text() for name in reports]
Path("search_strategy.md").write_text(" ".join(queries))
Path("search_results.csv").write_text(",".join(item["claims"]["r2"] for item in reports.values()))
{"claims": {"r1": reports["outcome"]["claims"]["r1"]}}"""
    facets = {"the population": "Adults", "the intervention": "quit", "the outcomes": "weight"}
    answers = {f"terms for {facet}": build_screening_code(word) for facet, word in facets.items()}

    result = run_preset_team(
        "B1", ["records.csv"], {"Merge the reports": REPORTS + merge} | answers
    )

    assert read_published_files(session, result) == {
        "search_strategy.md": "quit weight Adults",
        "search_results.csv": "exclude,exclude,include",
    }
    rows = {row.topic: row.status for row in result.conflict_matrix}
    assert (result.barrier, rows["r1"], rows["r2"]) == ("ok", "agreed", "conflict")


def test_peer_review_blocks_a_referee_without_evidence(session, run_preset_team):
    Path("manuscript.md").write_text("Quitting causes weight gain.")

    def build_report(verdict, evidence="open('manuscript.md').read()"):
        claims = f"'claims': {{'design_sound': True}}, 'evidence': {{'design_sound': {evidence}}}"
        return f"{{'verdict': {verdict!r}, {claims}}}"

    merge = """
Path("peer_review.md").write_text(" ".join(item["verdict"] for item in reports.values()))
{"adjudications": {"verdict": {"worker": "methodologist", "reason": "It is observational."}}}"""
    answers = {
        "Merge the reports": REPORTS + merge,
        "Judge the design": build_report("REVISE"),
        "Judge what is new": build_report("ACCEPT"),
        "Look for other explanations": build_report("BLOCK", evidence="''"),
    }

    result = run_preset_team("H3", ["manuscript.md"], answers)

    assert read_published_files(session, result) == {"peer_review.md": "ACCEPT REVISE"}
    assert (result.barrier, result.workers["reviewer_2"].status) == ("degraded", "blocked")
    assert "verdict: for methodologist: It is observational." in result.merge_report


@pytest.fixture
def export(session):
    approve_and_run(
        session, build_plan([build_track("a", build_writer("out/a.txt"), outputs=["out"])])
    )
    return session.export("export")


def test_reproducibility_review_audits_an_export(session, run_preset_team, export):
    audit = """
import json
children = [item["name"] for item in json.load(open("export/manifest.json"))["sessions"][1:]]
{"verdict": "ACCEPT", "claims": {"results_reliable": children == ["a"]},
 "evidence": {"results_reliable": "manifest.json"}}"""
    merge = "Path('reproducibility_audit.md').write_text(' '.join(reports))\n{'gaps': []}"

    result = run_preset_team("I8", [export], {"Merge the reports": REPORTS + merge, "": audit})

    auditors = "data_leakage method_fidelity packaging test_evidence"
    assert read_published_files(session, result) == {"reproducibility_audit.md": auditors}
    assert {row.topic: set(row.positions.values()) for row in result.conflict_matrix} == {
        "verdict": {"ACCEPT"},
        "files_intact": {True},
        "results_reliable": {True},
    }
    assert re.findall(r"no consensus on (\w+)", result.merge_report) == ["files_intact"]


@pytest.mark.parametrize("changed", ["artifacts/**/a.txt", "manifest.json"])
def test_reproducibility_review_detects_a_modified_export(session, export, changed):
    packaging = parse_plan(plans.load_preset("I8")).data["workers"][:1]
    [path] = export.glob(changed)
    path.chmod(0o644)
    path.write_text(path.read_text().replace("A study", "Another").replace("text", "other"))

    [worker] = session.run_workers({"workers": packaging, "files": [export]}).workers

    assert worker.result.value["verdict"] == "BLOCK"
    assert "has changed" in worker.result.value["findings"][0]
