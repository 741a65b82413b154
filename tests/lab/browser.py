"""JupyterLab in Chromium, with osorch as its wheel installs it."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.extension.server import JupyterServer
from tests.tools import CONDA, require

CHECKOUT = Path(__file__).parents[2]
AXE_SCRIPT = CHECKOUT / "labextension/node_modules/axe-core/axe.min.js"
TIMEOUT_MS = 60_000
DISABLED_FEATURES = ("quic", "gpu", "background-networking", "component-update", "sync")
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "apputils-extension/themes": {"theme": "JupyterLab Light"},
}
expect.set_options(timeout=TIMEOUT_MS)


def install_wheel(directory):
    """Unpack a new wheel in `directory`, and return Jupyter's environment variables for it."""
    path = os.pathsep.join([os.environ["PATH"], str(CONDA / "bin")])
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory],
        cwd=CHECKOUT,
        env=os.environ | {"PATH": path},
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory / "site")
    [data] = directory.glob("site/*.data/data")
    return {
        "PYTHONPATH": str(directory / "site"),
        "JUPYTER_PATH": str(data / "share/jupyter"),
        "JUPYTER_CONFIG_PATH": str(data / "etc/jupyter"),
    }


@contextmanager
def launch_chromium():
    executable = require(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        arguments = [f"--disable-{name}" for name in DISABLED_FEATURES]
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


def create_lab_server(project, wheel):
    for name, values in SETTINGS.items():
        file = project.config / f"lab/user-settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    return JupyterServer(
        project,
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        app="jupyterlab",
        variables=wheel,
    )


class Lab:
    """One browser tab."""

    def __init__(self, browser, server, width=1400, height=900, **options):
        self.server = server
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.page.set_default_timeout(TIMEOUT_MS)
        self.page.goto(f"{server.url}lab?reset&token={server.token}")
        self._wait_for_lab()
        self.panel = self.page.locator("#osorch-panel")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.page.close()
        for session in self.server.http.get("api/sessions").json():
            self.server.http.delete(f"api/sessions/{session['id']}")

    def _wait_for_lab(self):
        self.page.wait_for_function("window.jupyterapp?.commands.hasCommand('osorch:show-panel')")
        self.page.evaluate("jupyterapp.restored.then(() => 0)")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def reload_page(self):
        self.page.reload()
        self._wait_for_lab()

    def start_command(self, name, **arguments):
        """Execute the JupyterLab command `name`, without waiting for it to finish."""
        script = "([name, args]) => void jupyterapp.commands.execute(name, args)"
        self.page.evaluate(script, [name, arguments])

    def show_panel(self):
        self.start_command("osorch:show-panel")
        return self.panel

    def set_theme(self, name):
        self.start_command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def open_notebook(self, name, *sources):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.server.project.path / name)
        self.start_command("docmanager:open", path=name)
        self.page.wait_for_function(
            "name => { const w = jupyterapp.shell.currentWidget; return w?.title.label === name"
            " && w.sessionContext?.session?.kernel?.status === 'idle' }",
            arg=name,
        )

    def locate_cell(self, index):
        return self.page.locator(".jp-NotebookPanel .jp-Cell").nth(index)

    def run_cell(self, index):
        """Start the cell at `index`, and return its locator."""
        select_script = "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }"
        self.page.evaluate(select_script, index)
        self.start_command("notebook:run-cell")
        return self.locate_cell(index)

    def wait_for_cell(self, cell):
        expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))

    def save_notebook(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def find_violations(self):
        """Return the serious and critical accessibility violations in osorch's views."""
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(require(AXE_SCRIPT, "axe-core").read_text())
        script = "axe.run('.osorch', {iframes: false}).then(r => r.violations)"
        violations = self.page.evaluate(script)
        return [
            (violation["id"], node["html"][:150], node["failureSummary"])
            for violation in violations
            if violation["impact"] in ("serious", "critical")
            for node in violation["nodes"]
        ]


def locate_row(view, name):
    return view.get_by_role("treeitem").filter(has=view.page.get_by_text(name, exact=True))


def locate_button(view, name):
    return view.get_by_role("button", name=name, exact=True)


def expect_state(view, name, state):
    expect(locate_row(view, name)).to_have_attribute("data-state", state)
