"""Every test gets private Jupyter directories and none of this machine's model keys."""

import os
import re

import pytest
from hypothesis import settings

from tests.invariants import assert_run_invariants
from tests.projects import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

PROVIDER_VARIABLE = re.compile("ANTHROPIC|CLAUDE|OPENAI|CODEX|OPENCODE|GEMINI|GOOGLE_|OSORCH|JPY_")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if PROVIDER_VARIABLE.match(name):
                patch.delenv(name)
        patch.setenv("HOME", str(home))
        for kind in ("CONFIG", "DATA", "RUNTIME"):
            patch.setenv(f"JUPYTER_{kind}_DIR", str(home / "jupyter" / kind.lower()))
        yield home


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A new project, whose host starts on first use. Call `configure` before that."""
    with Project(tmp_path) as project:
        monkeypatch.chdir(project.path)
        yield project


@pytest.fixture(scope="session")
def shared_project(tmp_path_factory, private_environment):
    """One project with default settings and a warm host, for tests that do not disturb it."""
    with Project(tmp_path_factory.mktemp("shared")) as project:
        yield project


@pytest.fixture
def session(shared_project, tmp_path, monkeypatch):
    """A new run in the shared project, working in a directory of its own there."""
    directory = shared_project.path / tmp_path.name
    directory.mkdir()
    monkeypatch.chdir(directory)
    with shared_project.connect() as session:
        yield session
        assert_run_invariants(session)
