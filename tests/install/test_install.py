"""The last commit, installed as users do on a machine with no Node."""

import re
import tarfile
import zipfile

import pytest

from tests.docs.pages import ROOT
from tests.install.environments import (
    INSTALLER_VARIABLES,
    Environment,
    create_path_without_node,
    get_child_prefix,
    run_command,
)
from tests.projects import Project

LAB_EXTENSION = "share/jupyter/labextensions/osorch/"
EXCLUDED_FILES = "node_modules|__pycache__|labextension/lib|widget/.gitignore|results.csv"


def assert_archives_contain_extension_and_demo(wheel, sdist):
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as source:
        built = [name for name in archive.namelist() if LAB_EXTENSION + "static/" in name]
        assert any("remoteEntry" in name for name in built)
        source_names = {name.rpartition("/")[2] for name in source.getnames()}
        assert {name.rpartition("/")[2] for name in built} <= source_names
        names = [*archive.namelist(), *source.getnames()]
        assert [name for name in names if re.search(EXCLUDED_FILES, name)] == []
        assert b'"cells"' in archive.read("osorch/client/demo/nhefs.ipynb")


# One test, so that parallel workers do not each build and install.
@pytest.mark.timeout(900)
def test_it_works_from_a_wheel_and_from_a_git_url(tmp_path):
    no_node = INSTALLER_VARIABLES | {"PATH": create_path_without_node(tmp_path / "programs")}
    clone, dist = tmp_path / "clone", tmp_path / "dist"
    run_command("git", "clone", "--quiet", ROOT, clone)
    (clone / "notebooks" / "results.csv").touch()
    lab = Environment.create_venv(tmp_path / "lab", "jupyterlab", "pip", "uv")

    # This builds the wheel from the sdist.
    run_command(
        lab.bin / "uv", "build", "--python", lab.python, "-o", dist, clone, variables=no_node
    )
    [wheel], [sdist] = dist.glob("*.whl"), dist.glob("*.tar.gz")
    assert_archives_contain_extension_and_demo(wheel, sdist)

    (tmp_path / "wheel").mkdir()
    with Project(tmp_path / "wheel") as project:
        lab.run_uv_pip("install", wheel)
        lab.assert_osorch_is_enabled(project)

        other = Environment.create_venv(tmp_path / "other", "ipykernel")
        pip = [lab.bin / "pip", "--python", other.python]
        no_npm = {"npm_config_offline": "true", "npm_config_cache": str(tmp_path / "npm")}
        run_command(*pip, "install", "--no-deps", sdist, variables=no_node | no_npm)
        other.run_program(
            project, "python", "-m", "ipykernel", "install", "--user", "--name", "other"
        )
        with lab.create_lab_server(project) as server:
            assert get_child_prefix(server, "other") == other.prefix
            assert project.find_host().cmdline()[0] == str(lab.python)

        lab.run_uv_pip("install", f"{wheel}[demo]")
        lab.assert_demo_runs(project)

    lab.run_uv_pip("uninstall", "osorch")
    assert not (lab.prefix / LAB_EXTENSION / "package.json").exists()
    run_command(lab.bin / "pip", "install", f"osorch[demo] @ git+file://{clone}", variables=no_node)
    (tmp_path / "git").mkdir()
    with Project(tmp_path / "git") as project:
        lab.assert_osorch_is_enabled(project)
        lab.assert_demo_runs(project)
