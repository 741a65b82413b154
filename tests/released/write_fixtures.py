"""Freezes a release: writes a store, its exports and the values that the release reported.

    python -m tests.released.write_fixtures RELEASE PYTHON SCRATCH_DIRECTORY

The fixtures go to `tests/released/RELEASE/`, where the tests discover them. PYTHON has the release
installed (not editable) with its `test` extra, and the kernelspec `ir`. This process only serves
the scripted model and never imports osorch, so the working tree's code writes nothing.

A store records its caller's interpreter, import path and directory. So PYTHON, its base
interpreter and SCRATCH_DIRECTORY (created, then removed) must have neutral paths, as under /srv.
"""

import argparse
import io
import json
import lzma
import re
import shutil
import socket
import subprocess
import tarfile
import zipfile
from pathlib import Path

import nbformat

from tests.backends.scripted import (
    KEY,
    ScriptedModel,
    build_backend_settings,
    call_tool,
    run_cell,
    submit_result,
)

SOURCE_DIRECTORY = Path(__file__).resolve().parent
PROJECT_FILES = {
    "doses.txt": "1 2 4",
    "reference.txt": "passed by reference",
    "raw/a.txt": "first\n",
    "raw/b/c.txt": "second\n",
    "units.py": "def to_milligrams(grams):\n    return grams * 1000\n",
}
NOTEBOOKS = {
    "analysis.ipynb": [
        "offset = 0",
        "import json, random\nshifted = int(open('total.txt').read()) + offset\nprint(shifted)",
        "json.dump([shifted, random.randrange(10**9)], open('result.json', 'w'))",
    ],
    "engine/engine.ipynb": [
        "offset = 0",
        "import random\ndraw = random.randrange(10**9) + int(open('base.txt').read()) + offset",
        "print(draw, file=open('draw.txt', 'w'))",
    ],
}
EACH_CODE = "import random; [dose, arm, random.randrange(10**9)]"
EACH_ARGUMENTS = [
    *("delegate", "--code", EACH_CODE, "--name", "sweep", "--seed", "7"),
    *("--each", "dose=1,2.5", "--each", "arm=low,high"),
]
EACH_MAGIC = f"""\
%%delegate --name sweep --seed 8 --each dose=range(2) --each arm=['low',None]
{EACH_CODE}"""
MAGIC_RUNNER = """\
import json, sys, osorch
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
session = osorch.connect(name="magic", fresh=True)
shell.run_cell("%load_ext osorch").raise_error()
shell.run_cell(sys.argv[1] + "\\n", silent=True).raise_error()
print(json.dumps([[child.name, child.seed, child.value] for child in session.collect()]))"""


def write_project_files(project_directory):
    for name, text in (PROJECT_FILES | {"engine/base.txt": "10"}).items():
        (project_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (project_directory / name).write_text(text)
    for name, sources in NOTEBOOKS.items():
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        notebook.cells[0].metadata.tags = ["parameters"]
        notebook.metadata.kernelspec = {
            "name": "python3",
            "display_name": "Python 3",
            "language": "python",
        }
        nbformat.write(notebook, project_directory / name)
    (project_directory / "exports").mkdir()
    shutil.copy(SOURCE_DIRECTORY / "study.py", project_directory)


def create_agent_tasks(model):
    agent = model.script(
        call_tool("send_message", target="parent", message="In which unit?", kind="question"),
        "This turn ends until the answer arrives.",
        call_tool("write_file", path="weights.py", content="WEIGHT = 4\n"),
        run_cell("total = frame.effect.sum()\nframe['missing']"),
        run_cell(
            "import numpy as np\nfrom weights import WEIGHT\n"
            "draw = int(np.random.default_rng().integers(10**9))\n"
            "open('weighted.txt', 'w').write(str(total * WEIGHT))"
        ),
        submit_result("{'weighted': total * WEIGHT, 'draw': draw}"),
        "The weighted total is 35.0 kg.",
    )
    reviewer = model.script(submit_result("{'verdict': 'ACCEPT' if result == 7 else 'BLOCK'}"))
    return {"agent": agent.task, "reviewer": reviewer.task}


def write_archive(directory, archive_path):
    def clear_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive_path, "w:xz") as archive:
        archive.add(directory, ".", filter=clear_owner)


def read_members(name, content):
    """Yield the name and bytes of a file and, recursively, of each member if it is an archive."""
    if name.endswith(".xz"):
        yield from read_members(name.removesuffix(".xz"), lzma.decompress(content))
    elif name.endswith(".tar"):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for member in archive:
                data = archive.extractfile(member).read() if member.isfile() else b""
                yield from read_members(f"{name}/{member.name}", data)
    elif content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from read_members(f"{name}/{member}", archive.read(member))
    else:
        yield name, content


def check_for_private_strings(output_directory):
    paths = "|".join(re.escape(f"{path}/") for path in (Path.home(), SOURCE_DIRECTORY.parents[1]))
    # A short host name also occurs by chance in hashes and binary data, so match it as a string.
    pattern = re.compile(f'{paths}|{KEY}|"{re.escape(socket.gethostname())}"'.encode())
    for path in output_directory.iterdir():
        for name, content in read_members(path.name, path.read_bytes()):
            if match := pattern.search(content):
                raise SystemExit(f"{name} contains {match[0]!r}. Do not commit these fixtures.")


def write_fixtures(python, scratch_directory, output_directory, model):
    project_directory, copy_directory = scratch_directory / "project", scratch_directory / "copy"
    config_directory = scratch_directory / "home" / ".jupyter"
    config_directory.mkdir(parents=True)
    agents, variables = build_backend_settings("model", model)
    config = {"Osorch": {"agents": agents, "idle_seconds": 60}}
    (config_directory / "jupyter_osorch_config.json").write_text(json.dumps(config))
    variables |= {
        "HOME": str(config_directory.parent),
        "PATH": f"{python.parent}:/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "USER": "analyst",
    }

    def run_python(*arguments, cwd=project_directory, exit_status=0):
        process = subprocess.run(
            [python, *arguments], cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True
        )
        assert process.returncode == exit_status, f"{process.args} printed {process.stdout}"
        return process.stdout

    def run_cli(*arguments, **options):
        return json.loads(run_python("-m", "osorch", *arguments, "--json", **options))

    write_project_files(project_directory)
    tasks_path, cases_path = scratch_directory / "tasks.json", scratch_directory / "cases.json"
    tasks_path.write_text(json.dumps(create_agent_tasks(model)))
    run_python("study.py", tasks_path, cases_path)
    expected = {"seeded_requests": json.loads(cases_path.read_text())}

    results = run_cli(*EACH_ARGUMENTS)["results"]
    children = [
        [result[key] for key in ("name", "seed", "structured_output")] for result in results
    ]
    expected["each_command"] = {"arguments": EACH_ARGUMENTS, "children": children}
    children = json.loads(run_python("-c", MAGIC_RUNNER, EACH_MAGIC).splitlines()[-1])
    expected["each_magic"] = {"cell": EACH_MAGIC, "children": children}

    engine_arguments = ["engine.ipynb", "out.ipynb", "--engine", "osorch", "-p", "offset", "3"]
    run_python("-m", "papermill", *engine_arguments, cwd=project_directory / "engine")
    run_cli("export", "exports/engine.zip")

    # The changed parameter makes two children differ, for which the exit status is 1.
    changes = ["-p", "factor", "3", "--output", "exports/rerun"]
    changed_rerun = run_cli("rerun", "exports/study", *changes, exit_status=1)
    expected["changed_rerun"] = summarize_rerun(changed_rerun)
    run_cli("shutdown")

    exports_directory = (project_directory / "exports").rename(scratch_directory / "exports")
    write_archive(exports_directory, output_directory / "exports.tar.xz")
    write_archive(project_directory, output_directory / "store.tar.xz")

    # The release reads a copy at another path, as the tests do.
    shutil.unpack_archive(output_directory / "store.tar.xz", copy_directory, filter="data")
    snapshot_path = scratch_directory / "snapshot.json"
    run_python(SOURCE_DIRECTORY / "snapshot.py", copy_directory, snapshot_path, cwd=copy_directory)
    (output_directory / "snapshot.json.xz").write_bytes(lzma.compress(snapshot_path.read_bytes()))

    expected["reruns"] = {}
    for path in sorted(exports_directory.iterdir()):
        rerun = run_cli("rerun", path, "--output", f"out-{path.stem}", cwd=copy_directory)
        expected["reruns"][path.name] = summarize_rerun(rerun)
    export_path = exports_directory / "study"
    expected["why"] = {
        name: run_cli("why", name, "--export", export_path, cwd=copy_directory)
        for name in ("total.txt", "weighted.txt", "weights.py", "totals.txt")
    }
    artifact_ids = [lineage["chain"][0]["id"] for lineage in expected["why"].values()]
    expected["why_in_store"] = {
        artifact_id: run_cli("why", artifact_id, cwd=copy_directory) for artifact_id in artifact_ids
    }
    run_cli("shutdown", cwd=copy_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def summarize_rerun(rerun):
    """Return the verdicts and values in the output of `osorch rerun --json`."""
    children = [
        {key: child[key] for key in ("name", "executed", "verdict", "structured_output")}
        | {"artifacts": {item["filename"]: item["verdict"] for item in child["artifacts"]}}
        for child in rerun["children"]
    ]
    return {"children": children, "skipped": rerun["skipped"]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("release")
    parser.add_argument("python", type=Path)
    parser.add_argument("scratch_directory", type=Path)
    arguments = parser.parse_args()
    output_directory = SOURCE_DIRECTORY / arguments.release
    output_directory.mkdir()
    arguments.scratch_directory.mkdir()
    with ScriptedModel() as model:
        write_fixtures(arguments.python, arguments.scratch_directory, output_directory, model)
    check_for_private_strings(output_directory)
    shutil.rmtree(arguments.scratch_directory)


if __name__ == "__main__":
    main()
