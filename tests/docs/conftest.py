"""One host for the manual and the tutorials. Its agents are real and their model is scripted."""

import os
import sys

import pytest
from causaldata import nhefs_complete
from nbclient import NotebookClient

from tests.backends.scripted import ScriptedModel, build_backend_settings, submit_result
from tests.projects import Project

SUBMITTED = "  # as scripted"
ANSWERS = {
    "`verdict`": "dict(verdict='ACCEPT', findings=[])",
    "qsmk": "dict(effect=len(dir()) / 10)",
    "two pairs": (
        "dict(mean_all=sum(gains) / len(gains), "
        "mean_without=sum(g for g in gains if g > 0) / sum(g > 0 for g in gains))"
    ),
    "": "dict(checked=bool(dir()))",
}
"""What an agent submits, by the first key that its prompt contains."""


def build_model_reply(request):
    if SUBMITTED in request.text or not any("submit_result" in name for name in request.tools):
        return "I have checked it."
    return submit_result(
        next(ANSWERS[keyword] for keyword in ANSWERS if keyword in request.text) + SUBMITTED
    )


class NotebookRunner:
    """Executes notebooks, and asserts that no child fails unless its cell is marked to."""

    def __init__(self, project):
        self.project, self.session = project, project.connect()
        self._known_failures = set()

    def _find_new_failures(self):
        runs = [run for run in self.session.call("runs") if run["states"].get("failed")]
        trees = (self.session.call("tree", root_id=run["root"]["id"]) for run in runs)
        failed = {n["id"] for tree in trees for n in tree["nodes"] if n["state"] == "failed"}
        new_failures, self._known_failures = failed - self._known_failures, failed
        return [self.project.run_cli("show", child).stdout for child in new_failures]

    def _check_cell(self, cell, cell_index, execute_reply):
        failures = self._find_new_failures()
        location = cell.metadata.get("location", f"cell {cell_index}")
        assert cell.metadata.get("fails") or not failures, f"{location}:\n{''.join(failures)}"

    def execute_notebook(self, notebook, name):
        """Execute `notebook` in a new directory called `name`, and return that directory."""
        directory = self.project.path / name
        directory.mkdir()
        client = NotebookClient(
            notebook, kernel_name="python3", timeout=180, on_cell_executed=self._check_cell
        )
        client.execute(cwd=directory, env=os.environ | self.project.variables)
        return directory


@pytest.fixture(scope="package")
def runner(tmp_path_factory):
    with ScriptedModel() as model, Project(tmp_path_factory.mktemp("manual")) as project:
        model.otherwise = build_model_reply
        agents, keys = build_backend_settings(["claude", "codex", "model"], model)
        del agents["claude"]["models"]
        agents["model"]["priority"] = 1
        project.configure(agents=agents)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        project.variables |= keys | {"PATH": path}
        nhefs_complete.load_pandas().data.to_csv(project.path / "nhefs.csv", index=False)
        yield NotebookRunner(project)
