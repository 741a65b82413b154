import pytest

from tests.invariants import assert_run_invariants
from tests.projects import Project


@pytest.fixture(scope="session", params=["namespaces", "landlock"])
def confined_project(request, tmp_path_factory, private_environment):
    """A shared project for each isolation mode."""
    with Project(tmp_path_factory.mktemp("confined")) as project:
        project.configure(isolation=request.param)
        yield project


@pytest.fixture
def confined_session(confined_project, monkeypatch):
    """A new run in `confined_project`."""
    monkeypatch.chdir(confined_project.path)
    with confined_project.connect() as session:
        yield session
        assert_run_invariants(session)
