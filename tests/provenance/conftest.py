"""One host for these tests, whose agents use a scripted model."""

import pytest

from tests.backends.scripted import build_backend_settings, model  # noqa: F401
from tests.projects import Project


@pytest.fixture(scope="package")
def lab(tmp_path_factory, private_environment, model):  # noqa: F811
    agents, variables = build_backend_settings("model", model)
    with Project(tmp_path_factory.mktemp("provenance")) as project:
        project.configure(agents=agents)
        project.variables |= variables
        yield project


@pytest.fixture
def session(lab, tmp_path, monkeypatch):
    """A new run, in its own working directory inside the project."""
    directory = lab.path / tmp_path.name
    directory.mkdir()
    monkeypatch.chdir(directory)
    for name, value in lab.variables.items():
        monkeypatch.setenv(name, value)
    with lab.connect() as connected:
        yield connected
