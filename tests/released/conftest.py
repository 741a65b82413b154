"""Parametrizes these tests over every frozen release."""

import json
import shutil
from pathlib import Path

import pytest

from tests.projects import Project
from tests.tools import CONDA, require

RELEASE_DIRECTORIES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
assert RELEASE_DIRECTORIES, "No */expected.json exists, so pytest would skip these tests."


@pytest.fixture(scope="package", params=RELEASE_DIRECTORIES, ids=lambda path: path.name)
def release_directory(request):
    return request.param


@pytest.fixture(scope="package")
def expected(release_directory):
    return json.loads((release_directory / "expected.json").read_text())


@pytest.fixture
def exports_directory(release_directory, tmp_path):
    shutil.unpack_archive(release_directory / "exports.tar.xz", tmp_path / "exports")
    return tmp_path / "exports"


@pytest.fixture(scope="package")
def new_project(tmp_path_factory, private_environment):
    """A project with a warm host and none of a release's records."""
    with Project(tmp_path_factory.mktemp("released")) as project:
        project.connect().close()
        yield project


@pytest.fixture
def r_kernel(monkeypatch):
    require(CONDA / "share/jupyter/kernels/ir", "IRkernel")
    monkeypatch.setenv("JUPYTER_PATH", str(CONDA / "share/jupyter"))
