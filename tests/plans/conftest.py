"""One host and one scripted model serve every test here that does not restart its host."""

import sys
from pathlib import Path

import pytest

from tests.backends.scripted import KEY, ScriptedModel, build_backend_settings
from tests.projects import Project

SERVERS = {
    "library": {"command": sys.executable, "args": [str(Path(__file__).with_name("library.py"))]},
    "broken": {"command": sys.executable, "args": ["-c", "pass"]},
}


@pytest.fixture(scope="session")
def plan_model():
    with ScriptedModel() as server:
        yield server


@pytest.fixture
def model(plan_model):
    yield plan_model
    plan_model.otherwise = lambda request: "done"


@pytest.fixture(scope="session")
def plan_project(plan_model, tmp_path_factory, private_environment):
    agents, _ = build_backend_settings(["model", "claude", "codex"], plan_model)
    with Project(tmp_path_factory.mktemp("plans")) as project:
        project.configure(
            agents=agents,
            max_running=4,
            mcp_servers=SERVERS,
            profiles={"quick": {"backend": "model"}},
            default_profile="quick",
        )
        yield project


@pytest.fixture
def session(plan_project, tmp_path, monkeypatch):
    """A new run with its own working directory."""
    keys = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}
    for name, value in (plan_project.variables | keys).items():
        monkeypatch.setenv(name, value)
    directory = plan_project.path / tmp_path.name
    directory.mkdir()
    monkeypatch.chdir(directory)
    with plan_project.connect() as root_session:
        yield root_session
        root_session.stop_child([root_session.id])
