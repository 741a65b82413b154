"""The state that the manual's examples assume. It runs first in each page's kernel."""

import ast
import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import yaml
from IPython import get_ipython

import osorch
from tests.projects import wait_until


class Examples:
    """Handles the blocks that are not plain Python."""

    wait_until = staticmethod(wait_until)

    def save(self, name, text):
        Path(name).write_text(text, encoding="utf-8")

    def run_shell(self, text, fails):
        process = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", text],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert process.returncode == fails, (
            f"Exit {process.returncode}\n{process.stdout}\n{process.stderr}"
        )

    def check_syntax(self, language, text):
        if language == "python":
            ast.parse(get_ipython().transform_cell(text))
        elif language == "sh":
            subprocess.run(["bash", "-n", "-c", text], check=True)
        elif language == "json":
            json.loads(text)
        else:
            yaml.safe_load(text)

    def load_as_settings(self, language, text):
        from osorch.backends.backend import MisconfiguredBackend, agent_backends
        from osorch.host.config import load_settings

        suffix = {"python": "py", "json": "json"}[language]
        with (
            TemporaryDirectory() as directory,
            mock.patch.dict(os.environ, JUPYTER_CONFIG_DIR=directory),
        ):
            self.save(f"{directory}/jupyter_osorch_config.{suffix}", text)
            backends = list(agent_backends(load_settings()))
        assert [
            vars(backend) for backend in backends if isinstance(backend, MisconfiguredBackend)
        ] == []


def build_notebook(parameters, *cells):
    def build_cell(number, source, tags):
        fields = {"cell_type": "code", "execution_count": None, "outputs": [], "source": source}
        return fields | {"id": f"cell-{number}", "metadata": {"tags": tags}}

    first = build_cell(0, parameters, ["parameters"])
    rest = [build_cell(number, source, []) for number, source in enumerate(cells, 1)]
    spec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    fields = {"metadata": {"kernelspec": spec}, "cells": [first, *rest]}
    return json.dumps({"nbformat": 4, "nbformat_minor": 5} | fields)


examples = Examples()
examples.save("data.csv", "x,y\n1,2.1\n2,3.9\n3,6.2\n4,7.8\n")
examples.save("fit.ipynb", build_notebook("alpha = 1.0\nfolds = 3", "print(alpha * folds)"))
shutil.copy("../nhefs.csv", ".")
get_ipython().run_line_magic("load_ext", "osorch")
session = osorch.connect()
