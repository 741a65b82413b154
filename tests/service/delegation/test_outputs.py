import math
from http.server import BaseHTTPRequestHandler, HTTPServer

import nbformat
import pytest

import osorch

DRAFTS = [
    "http://json-schema.org/draft-03/schema#",
    "http://json-schema.org/draft-04/schema#",
    "http://json-schema.org/draft-06/schema#",
    "https://json-schema.org/draft-07/schema",
    "https://json-schema.org/draft/2019-09/schema",
    "https://json-schema.org/draft/2020-12/schema",
]


@pytest.mark.parametrize("draft", DRAFTS)
def test_output_schema_is_enforced_in_every_draft(session, draft):
    schema = {"$schema": draft, "type": "object", "properties": {"n": {"type": "integer"}}}

    valid, invalid = session.delegate(
        [{"code": code, "output_schema": schema} for code in ("{'n': 1}", "{'n': 'one'}")]
    )

    assert (valid.structured_output, valid.structured_output_satisfied) == ({"n": 1}, True)
    assert (invalid.status, invalid.structured_output, invalid.structured_output_satisfied) == (
        "failed",
        None,
        False,
    )
    assert "$.n" in invalid.error


def test_remote_schema_reference_is_rejected_without_a_connection(session):
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        schema = {"properties": {"n": {"$ref": f"http://127.0.0.1:{server.server_port}/n.json"}}}

        with pytest.raises(osorch.PreflightError, match="none is fetched"):
            session.delegate({"code": "{'n': 1}", "output_schema": schema})

        server.socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.socket.accept()


def test_local_schema_reference_resolves_and_a_cyclic_one_fails(session):
    local = {"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}}

    valid, cyclic = session.delegate(
        [{"code": "[1]", "output_schema": schema} for schema in (local, {"$ref": "#"})]
    )

    assert valid.structured_output_satisfied
    assert "refers to itself" in cyclic.error


def test_missing_structured_output_fails_an_output_schema(session):
    result = session.delegate({"code": "x = 1", "output_schema": {"type": "integer"}})

    assert "no structured output" in result.error


def test_result_json_takes_precedence_over_the_last_expression(session):
    valid, malformed = session.delegate(
        [{"code": f"open('result.json', 'w').write({text!r}); 2"} for text in ("[1]", "{")]
    )

    assert valid.structured_output == [1]
    assert "result.json is not JSON" in malformed.error


def test_numbers_round_trip_exactly(session):
    value = session.delegate(
        {"code": "[float('nan'), -float('inf'), 2**70, 0.1 + 0.2, 1.0]"}
    ).structured_output

    assert math.isnan(value[0])
    assert value[1:] == [-math.inf, 2**70, 0.1 + 0.2, 1.0]
    assert isinstance(value[4], float)


def test_output_globs_select_files_and_each_must_match(session):
    code = """
import os, tempfile
os.makedirs('figs/deep'); os.mkdir('grid.zarr')
for name in ['a.csv', 'b.log', 'figs/c.csv', 'figs/deep/d é.png', 'grid.zarr/0', tempfile.mktemp()]:
    open(name, 'w').write(name)
"""
    unfiltered, filtered, unmatched = session.delegate(
        [
            {"code": code, "outputs": globs}
            for globs in (None, ["*.csv", "**/*.png", "grid.zarr"], ["*.pdf"])
        ]
    )

    assert set(unfiltered.artifacts) == {
        "a.csv",
        "b.log",
        "figs/c.csv",
        "figs/deep/d é.png",
        "grid.zarr/0",
    }
    assert set(filtered.artifacts) == {"a.csv", "figs/deep/d é.png", "grid.zarr"}
    assert (filtered.artifacts["grid.zarr"].load() / "0").read_text() == "grid.zarr/0"
    assert "'*.pdf'" in unmatched.error


def test_symbolic_links_and_fifos_are_not_stored(session, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("private")
    code = "import os; os.symlink(secret, 'link'); os.mkfifo('pipe'); os.symlink('/', 'root')"

    result = session.delegate({"code": code, "parameters": {"secret": str(secret)}})
    linked = session.delegate(
        {
            "code": "import os; os.symlink(secret, 'result.json')",
            "parameters": {"secret": str(secret)},
        }
    )

    assert (result.artifact_ids, len(result.warnings)) == ([], 3)
    assert (linked.status, linked.structured_output) == ("failed", None)


def test_executed_notebook_is_valid_and_contains_the_outputs(session):
    result = session.delegate({"code": "print('hello'); open('f', 'w').close()"})

    notebook = nbformat.read(result.notebook.path, 4)

    nbformat.validate(notebook)
    [cell] = notebook.cells
    assert (cell.outputs[0].text, cell.metadata.osorch.files) == ("hello\n", ["f"])
    assert result.artifacts["f"].cell == cell.metadata.osorch.entry


def test_notebook_parameters_are_injected_after_the_defaults(session):
    cells = [
        nbformat.v4.new_code_cell("alpha = 1", metadata={"tags": ["parameters"]}),
        nbformat.v4.new_markdown_cell("# Fit"),
        nbformat.v4.new_code_cell("open('first.txt', 'w').write(repr(alpha))"),
        nbformat.v4.new_code_cell("open('second.txt', 'w').write('2')"),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "fit.ipynb")
    text = 'it\'s "quoted"\n$(x) {y}'

    result = session.delegate({"notebook": "fit.ipynb", "parameters": {"alpha": text}})

    assert result.artifacts["first.txt"].load() == repr(text)
    assert result.artifacts["second.txt"].cell == result.artifacts["first.txt"].cell + 1
    nbformat.validate(executed := nbformat.read(result.notebook.path, 4))
    assert [cell.metadata.get("tags") for cell in executed.cells[:3]] == [
        ["parameters"],
        ["injected-parameters"],
        None,
    ]
    with pytest.raises(osorch.PreflightError, match="no parameter 'alhpa'"):
        session.delegate({"notebook": "fit.ipynb", "parameters": {"alhpa": 2}})
