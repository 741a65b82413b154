"""One host for the package, whose agents send their requests to a scripted model."""

from contextlib import contextmanager
from unittest import mock

import pytest

from tests.backends.scripted import build_backend_settings, model  # noqa: F401
from tests.host.mcp.clients import Coordinator
from tests.invariants import assert_run_invariants
from tests.projects import Project
from tests.service.supervision.scripted_run import PROFILES, ScriptedRun


def configure_agents(project, scripted_model, **settings):
    agents, variables = build_backend_settings("model", scripted_model)
    agents["other"] = agents["model"] | {"extends": "model", "models": ["three", "four"]}
    project.configure(agents=agents, profiles=PROFILES, **settings)
    project.variables |= variables


@pytest.fixture(scope="session")
def supervised_project(tmp_path_factory, private_environment, model):  # noqa: F811
    with Project(tmp_path_factory.mktemp("supervised")) as project:
        configure_agents(project, model, max_running=4, max_depth=3)
        yield project


@contextmanager
def open_scripted_run(project, scripted_model):
    with mock.patch.dict("os.environ", project.variables):
        run = ScriptedRun(project, scripted_model)
        yield run
        run.user.stop_child([run.user.id])
        for hold in run.holds:
            hold.release()
        assert_run_invariants(run.user)
    assert "Traceback" not in (project.path / ".osorch" / "host.log").read_text()


@pytest.fixture
def run(supervised_project, model):  # noqa: F811
    with open_scripted_run(supervised_project, model) as scripted_run:
        yield scripted_run


@pytest.fixture
def isolated_run(project, model):  # noqa: F811
    """A run on a dedicated host, which the test may kill."""
    configure_agents(project, model)
    with open_scripted_run(project, model) as scripted_run:
        yield scripted_run


@pytest.fixture
def coordinator(run):
    client = Coordinator(run.project)
    yield client
    client.user.stop_child([client.id])
