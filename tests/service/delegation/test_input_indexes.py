"""Tools write an index beside their input, and the input stays as it was."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from osorch.kernels.input_layout import MAX_COPIED_FILES
from tests.projects import Project
from tests.provenance.studies import read_files, run_osorch, run_papermill

INDEX_CODE = """
import os, sqlite3
for name in ("genome.fa", "data/reads/x.bam"):
    with open(os.path.realpath(name) + ".index", "w") as index:
        index.write(open(name).read().upper())
open("data/notes.txt", "w").close()
connection = sqlite3.connect("data/wal.db")
[(value,)] = connection.execute("select value from numbers")
connection.close()
[(other,)] = sqlite3.connect("file:wal.db?mode=ro", uri=True).execute("select value from numbers")
[value + other, len(os.listdir("data/images"))]
"""


@pytest.fixture(scope="module", params=["namespaces", "landlock"])
def confined_project(request, tmp_path_factory):
    with Project(tmp_path_factory.mktemp(request.param)) as project:
        project.configure(isolation=request.param)
        yield project


@pytest.fixture
def session(confined_project, tmp_path, monkeypatch):
    (confined_project.path / tmp_path.name).mkdir()
    monkeypatch.chdir(confined_project.path / tmp_path.name)
    with confined_project.connect() as session:
        yield session


def create_inputs(image_count):
    for directory in ("data/reads", "data/images"):
        Path(directory).mkdir(parents=True)
    for index in range(image_count):
        Path(f"data/images/{index}.png").write_text("pixels")
    Path("genome.fa").write_text("acgt")
    Path("data/reads/x.bam").write_text("reads")
    for path in ("wal.db", "data/wal.db"):
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(
                "pragma journal_mode=wal; create table numbers as select 3 value"
            )


@pytest.mark.parametrize(("image_count", "copy"), [(2, True), (MAX_COPIED_FILES + 200, False)])
def test_index_is_an_output_and_is_reproduced(session, image_count, copy):
    create_inputs(image_count)
    original = read_files(".")
    inputs = [session.add(name, copy=copy) for name in ("data", "genome.fa", "wal.db")]

    result = session.delegate({"code": INDEX_CODE, "name": "index", "artifact_ids": inputs})

    assert result.structured_output == [6, image_count], result.error
    outputs = {name for name in result.artifacts if not name.endswith(("-shm", "-wal"))}
    assert outputs == {"genome.fa.index", "data/reads/x.bam.index", "data/notes.txt"}
    assert result.artifacts["data/reads/x.bam.index"].path.read_text() == "READS"
    assert read_files(".") == original
    session.export("run")
    rerun = run_osorch("rerun", "run")
    assert rerun.returncode == 0, rerun.stdout + rerun.stderr
    process, output = run_papermill("run/notebooks/index.ipynb", cwd=".")
    assert process.returncode == 0, output


@pytest.mark.parametrize("image_count", [1, MAX_COPIED_FILES + 200])
def test_change_to_a_file_in_an_input_directory_fails(session, image_count):
    create_inputs(image_count)
    original, data = read_files("data"), session.add("data", copy=False)
    statements = ["open(p, 'a').write('x')", "os.remove(p)", "os.chmod(p, 0o777)"]
    requests = [
        {"code": f"import os; p = 'data/{name}'; {statement}", "artifact_ids": [data]}
        for name in ("reads/x.bam", f"images/{min(image_count - 1, 999)}.png")
        for statement in statements
    ]

    for result in session.delegate(requests):
        assert "Inputs are read-only" in result.error
        assert not result.artifacts
    assert read_files("data") == original
