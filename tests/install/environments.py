"""Environments outside the checkout, and what an installed osorch must do in one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.client.test_study import FIGURES, execute_cells
from tests.extension.server import JupyterServer
from tests.tools import require

# Tests get an empty home directory, but installers keep their caches and settings in the real one.
INSTALLER_VARIABLES = {"HOME": str(Path.home())}


def run_command(*command, variables=None, **options):
    """Assert that `command` succeeds, and return its combined output."""
    process = subprocess.run(
        list(map(str, command)),
        env=os.environ | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )
    assert process.returncode == 0, process.stdout
    return re.sub(r"\x1b\[[\d;]*m", "", process.stdout)


def create_path_without_node(directory):
    """Return a PATH with the system's programs, except Node's."""
    directory.mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in {"node", "nodejs", "npm", "npx", "corepack", "yarn"}:
            (directory / program.name).symlink_to(program)
    return str(directory)


class Environment:
    def __init__(self, prefix):
        self.prefix, self.bin = Path(prefix), Path(prefix, "bin")
        self.python = self.bin / "python"
        self.variables = {"PATH": f"{self.bin}{os.pathsep}{os.defpath}"}

    @classmethod
    def create_venv(cls, prefix, *requirements):
        run_command(sys.executable, "-m", "venv", "--without-pip", prefix)
        environment = cls(prefix)
        environment.run_uv_pip("install", *requirements)
        return environment

    def run_uv_pip(self, action, *arguments):
        uv = require(shutil.which("uv"), "uv")
        run_command(
            uv, "pip", action, "--python", self.python, *arguments, variables=INSTALLER_VARIABLES
        )

    def run_program(self, project, program, *arguments):
        variables = self.variables | project.variables
        return run_command(self.bin / program, *arguments, variables=variables, cwd=project.path)

    def list_enabled_extensions(self, project):
        """Return the names of the server extensions, and of the Lab extensions."""
        listings = (
            self.run_program(project, "jupyter", *kind, "list")
            for kind in (["server", "extension"], ["labextension"])
        )
        return [set(re.findall(r"(?m)^\s*(\S+) .*\bOK\b", listing)) for listing in listings]

    def assert_osorch_is_enabled(self, project):
        server, lab = self.list_enabled_extensions(project)
        assert "osorch" in server
        assert "osorch" in lab

    def assert_demo_runs(self, project):
        output = self.run_program(project, "osorch", "demo", ".")
        assert all(f"{estimate:.4f}" in output for estimate in FIGURES.values()), output
        self.run_program(project, "osorch", "verify", "nhefs-run")

    def create_lab_server(self, project, *launcher):
        """JupyterLab from this environment, with no configuration but what is installed there."""
        server = JupyterServer(project, variables=self.variables | {"JUPYTER_CONFIG_PATH": ""})
        server._command = [*launcher, self.bin / "jupyter-lab"]
        return server


def get_child_prefix(server, kernel="python3"):
    """Delegate from a new kernel of the server, and return the child's `sys.prefix`."""
    kernel_id = server.http.post("api/kernels", json={"name": kernel}).json()["id"]
    cell = "%%delegate -o prefix\nimport sys\nprefix = sys.prefix"
    output = execute_cells(
        kernel_id, "%load_ext osorch", cell, "import json; print(json.dumps(prefix))"
    )
    assert server.call("runs")[0]["states"] == {"completed": 1}
    return Path(json.loads(output))
