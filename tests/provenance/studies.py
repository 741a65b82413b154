"""Creates, modifies and reruns exports as a user would."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from osorch.formats.exports import seal_manifest

FORMAT_1_EXPORT = Path(__file__).with_name("format-1.zip")


def run_osorch(*arguments, **options):
    command = [sys.executable, "-m", "osorch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def run_papermill(notebook, *arguments, cwd="/"):
    """Return the process, and the text of the executed notebook's outputs."""
    output_path = Path.cwd() / "out.ipynb"
    command = [sys.executable, "-m", "papermill", notebook, output_path, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    outputs = (*cell.get("outputs", ()) for cell in json.loads(output_path.read_text())["cells"])
    texts = (output.get("text") or output.get("evalue", "") for output in outputs)
    return process, "\n".join(map("".join, texts))


def index_children(result):
    return {child["name"]: child for child in result["children"]}


def get_verdicts(result):
    return {child["name"]: child["verdict"] for child in result["children"]}


def get_executed_names(result):
    return {child["name"] for child in result["children"] if child["executed"]}


def read_manifest(directory):
    return json.loads(Path(directory, "manifest.json").read_text())


def write_manifest(directory, manifest):
    """Write `manifest` with a valid digest, as its author could."""
    content = json.dumps(manifest, indent=1).encode() + b"\n"
    Path(directory, "manifest.json").write_bytes(seal_manifest(content))


def rewrite_manifest(directory, mutate):
    manifest = read_manifest(directory)
    mutate(manifest)
    write_manifest(directory, manifest)


def delete_computed_artifacts(directory):
    for path in Path(directory, "artifacts").iterdir():
        if path.name != "inputs":
            shutil.rmtree(path)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def write_file(name, text):
    Path(name).write_text(text)
    return name


def add_text_file(session, name, text):
    return session.add(write_file(name, text))


def write_notebook(name, *sources, parameters=None):
    tagged = [(parameters, ["parameters"])] * bool(parameters) + [(text, []) for text in sources]
    defaults = {"cell_type": "code", "outputs": [], "execution_count": None}
    cells = [defaults | {"source": source, "metadata": {"tags": tags}} for source, tags in tagged]
    notebook = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return write_file(name, json.dumps(notebook))
