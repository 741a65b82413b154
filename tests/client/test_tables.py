"""`artifact.load()` of files from other tools: the exact value, or an error with the cause."""

from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import osorch
from osorch.client import tables


@pytest.fixture(scope="module")
def read_csv(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read_csv(text):
        path.write_bytes(text.encode())
        return tables.read_table(path, path.name, ",")

    return read_csv


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["02134", "", "10001"], ["02134", None, "10001"]),
        (["0", "0.5", "NA"], [0, 0.5, None]),
        (["9007199254740993", "", "1"], [9007199254740993, None, 1]),
        (["1" * 30, "", "1"], [int("1" * 30), None, 1]),
        (["None", "mild", "", "null"], ["None", "mild", None, "null"]),
        (["TRUE", "NA", "FALSE"], [True, None, False]),
        (["1,200", "7"], ["1,200", "7"]),
    ],
)
def test_type_inference_changes_no_cell(read_csv, cells, expected):
    text = "\ufeff,x\r\n" + "".join(f'{row},"{cell}"\r\n' for row, cell in enumerate(cells))

    assert [None if pd.isna(cell) else cell for cell in read_csv(text)["x"]] == expected


@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=20))
def test_floats_keep_every_bit(read_csv, numbers):
    assert list(read_csv(pd.DataFrame({"x": numbers}).to_csv())["x"]) == numbers


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("title.csv", b"Results,,\nid,a,b\n1,2,3\n", "column 2 no name"),
        ("twice.csv", b"a,a\n1,2\n", "column 2 no name"),
        ("countries.csv", b"code,n\nFR,1\nNA,2\n", "NA in row 2 of column 'code'"),
        ("excel.csv", "pays,n\nCôte,1\n".encode("cp1252"), "utf-8"),
        ("excel.txt", "Côte".encode("cp1252"), "UTF-8"),
        ("commented.json", b'{"a": 1, // why\n}', "line 1 column 10"),
        ("cut.ipynb", b'{"cells": [', "not what its suffix says"),
        ("cut.parquet", b"PAR1", "not what its suffix says"),
        ("empty.npy", b"", "not what its suffix says"),
    ],
)
def test_ambiguous_or_corrupt_file_is_rejected(session, name, content, cause):
    Path(name).write_bytes(content)

    with pytest.raises(osorch.InvalidRequest, match=cause):
        session.add(name).load()
