"""The steps of binder/, in repo2docker's order. `.ci/compatibility` runs this, with micromamba."""

import os
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.docs.pages import ROOT
from tests.docs.test_tutorials import EXPECTED_OUTPUTS, get_output_text
from tests.install.environments import (
    INSTALLER_VARIABLES,
    Environment,
    create_path_without_node,
    run_command,
)
from tests.projects import Project

MODES = {"landlock": "landlock", "nothing": "off"}
"""The confinement that results from what a node offers."""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    clone, environment = directory / "clone", Environment(directory / "environment")
    run_command("git", "clone", "--quiet", ROOT, clone)
    create = ["micromamba", "create", "--yes", "--prefix", environment.prefix]
    run_command(
        *create, "--file", clone / "binder" / "environment.yml", variables=INSTALLER_VARIABLES
    )
    path = f"{environment.bin}{os.pathsep}{create_path_without_node(directory / 'programs')}"
    run_command(
        clone / "binder" / "postBuild", cwd=clone, variables=INSTALLER_VARIABLES | {"PATH": path}
    )
    return environment


@pytest.fixture(params=MODES)
def container(request, tmp_path):
    """The repository as a project, and the command that starts a program in the container."""
    with Project(tmp_path) as project:
        shutil.copytree(ROOT / "notebooks", project.path / "notebooks")
        (project.path / ".osorch").mkdir(mode=0o700)
        workspaces = Path(os.environ["JUPYTER_CONFIG_DIR"], "lab")
        project.variables = {"HOME": str(tmp_path), "JUPYTER_CONFIG_DIR": f"{tmp_path}/.jupyter"}
        shutil.copytree(workspaces, tmp_path / ".jupyter" / "lab")
        script = Path(__file__).with_name("container.py")
        yield project, [sys.executable, script, request.param, ROOT / "binder" / "start"]


def test_lab_opens_on_the_first_tutorial_and_runs_it(image, container):
    project, launcher = container
    with image.create_lab_server(project, *launcher) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 3600})
        page.goto(f"{server.url}lab?token={server.token}")
        expect(page.get_by_role("heading", name="Your first delegation")).to_be_visible(
            timeout=90_000
        )
        expect(page.get_by_text("| Idle")).to_be_visible(timeout=90_000)
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        expect(page.get_by_text("gain of -67: p = 0.006")).to_be_visible(timeout=90_000)


def test_the_tutorials_that_need_no_key_run(image, container):
    project, launcher = container
    options = {"variables": image.variables | project.variables, "cwd": project.path / "notebooks"}
    for name in ("sweep", "rerun"):
        run_command(*launcher, "papermill", f"{name}.ipynb", "out.ipynb", **options)
        shown = get_output_text(nbformat.read(options["cwd"] / "out.ipynb", 4))
        assert [text for text in EXPECTED_OUTPUTS[name] if text not in shown] == [], shown
    assert f"Confinement: {MODES[launcher[2]]}" in run_command(
        *launcher, "osorch", "doctor", **options
    )
