"""A real Jupyter server on loopback, under a URL prefix as on JupyterHub."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import httpx

from tests.projects import wait_until

CONFIG = Path(__file__).parents[2] / "jupyter-config"
BASE_URL = "/user/ada/"


class JupyterServer:
    """Serves `project.path`. Only what osorch installs enables the extension."""

    def __init__(self, project, *arguments, app="jupyter_server", variables=None):
        self.project, self.token, self.port = project, secrets.token_hex(16), 0
        self._command = [sys.executable, "-P", "-m", app, *arguments]
        self._variables = {"JUPYTER_CONFIG_PATH": str(CONFIG)} | (variables or {})
        self.log = project.path.parent / "server.log"

    def start(self):
        options = {
            "ip": "127.0.0.1",
            # Older servers do not say which port they got for 0. A restart keeps its port.
            "port": self.port or 20_000 + secrets.randbelow(10_000),
            "port_retries": 0 if self.port else 50,
            "base_url": BASE_URL,
            "root_dir": self.project.path,
            "allow_root": True,
            "open_browser": False,
        }
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, *(f"--ServerApp.{key}={value}" for key, value in options.items())],
                env=os.environ
                | self.project.variables
                | self._variables
                | {"JUPYTER_TOKEN": self.token},
                cwd=self.project.path,
                stdout=log,
                stderr=log,
            )
        self.port = wait_until(self._read_port, 120)
        self.url = f"http://127.0.0.1:{self.port}{BASE_URL}"
        self.http = self.client(Authorization=f"token {self.token}")
        wait_until(self._is_responding)
        return self

    def _read_port(self):
        assert self.process.poll() is None, self.log.read_text()
        info_path = Path(os.environ["JUPYTER_RUNTIME_DIR"], f"jpserver-{self.process.pid}.json")
        return (
            info_path.exists()
            and (text := info_path.read_text()).endswith("}")
            and json.loads(text)["port"]
        )

    def _is_responding(self):
        try:
            return self.http.get("api/status").is_success
        except httpx.TransportError:
            return False

    def client(self, **headers):
        return httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False)

    def post(self, operation, query=None, **fields):
        return self.http.post(f"osorch/api/{operation}", params=query, json=fields)

    def call(self, operation, query=None, **fields):
        response = self.post(operation, query, **fields)
        assert response.is_success, response.text
        return response.json()

    def stop(self):
        self.http.close()
        self.process.terminate()
        self.process.wait(60)

    __enter__ = start

    def __exit__(self, *error):
        self.stop()
