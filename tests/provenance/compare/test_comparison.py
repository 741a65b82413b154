"""Equal data is equivalent, and nothing else is."""

import gzip
import io
import json
import math
import os
import tarfile
import zipfile

import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from osorch.contracts.manifest import Tolerance
from osorch.guest import values
from osorch.provenance.compare import diff
from osorch.provenance.compare.arrays import mask_differences
from osorch.provenance.compare.comparison import compare_json, compare_paths

NOISE = 1 + 1e-13


@pytest.fixture
def compare_contents(tmp_path):
    """Compare two contents, each given as bytes, text, or a function that writes to a path."""

    def write_and_compare(filename, old, new, **tolerance):
        paths = tmp_path / f"old-{filename}", tmp_path / f"new-{filename}"
        for path, content in zip(paths, (old, new), strict=True):
            if callable(content):
                content(path)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return compare_paths(*paths, filename, Tolerance(**tolerance))

    return write_and_compare


def create_value_writer(value):
    return lambda path: values.dump(value, path)


def build_zip(year, **members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name, (year, 1, 1, 0, 0, 0)), content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("007", "7"),
        ("250.1", "250.10"),
        ("1e5", "100000"),
        ("9007199254740993", "9007199254740992"),
        ("1700000000.0", "1700000001.0"),
        ("1.00000000000000000001", "1.00000000000000000002"),
        ("NaN", ""),
        ("1e-20", "1e-50"),
        ("1e999", "2e999"),
        ("3.44", "3.45"),
    ],
)
def test_table_difference_names_row_and_column(compare_contents, old, new):
    comparison = compare_contents(
        "t.csv", f"k,v\na,1\nb,{old}\n", f"k,v\na,1\nb,{new}\n", absolute=0
    )
    assert comparison.differences == [f"row 2, column 'v': {old!r} became {new!r}"]


def test_rounding_in_a_table_is_equivalent_within_the_stated_tolerance(compare_contents):
    assert compare_contents("t.csv", "v\n1.5\n", "v\n1.5\n").verdict == "identical"
    comparison = compare_contents("t.tsv", "k\tv\na\t0.3\n", 'k\tv\r\n"a"\t0.30000000000000004\r\n')
    assert comparison.verdict == "equivalent"
    assert "relative 1e-09" in comparison.note
    assert (
        compare_contents("t.csv", "v\n3.441\n", "v\n3.442\n", relative=1e-3).verdict == "equivalent"
    )
    assert compare_contents("t.csv", "v\n1\n", "v\n1\n2\n3\n").differences == [
        "number of rows: 1 became 3"
    ]
    assert len(compare_contents("t.csv", "v\n" + "1\n" * 99, "v\n" + "2\n" * 99).differences) == 20


FRAME = pd.DataFrame(
    {"x": [0.1, math.nan], "n": [2**60, 1], "c": pd.Categorical(["a", "b"]), "s": ["007", "b"]}
)


@pytest.mark.parametrize(
    ("changed", "location"),
    [
        (FRAME.assign(x=[0.1, 0.0]), "row 2, column 'x'"),
        (FRAME.assign(n=[2**60 + 1, 1]), "row 1, column 'n'"),
        (FRAME.assign(s=["7", "b"]), "row 1, column 's'"),
        (FRAME.astype({"x": "float32"}), "type of column 'x'"),
        (FRAME.assign(c=pd.Categorical(["a", "b"], ["b", "a"])), "categories of column 'c'"),
        (FRAME.set_axis(pd.RangeIndex(5, 7)), "metadata"),
        (FRAME[["n", "x", "c", "s"]], "columns"),
        (FRAME[:1], "number of rows"),
    ],
)
def test_parquet_difference_names_its_location(compare_contents, changed, location):
    assert (
        compare_contents("t.parquet", create_value_writer(FRAME), create_value_writer(changed))
        .differences[0]
        .startswith(location)
    )


def test_parquet_is_compared_across_row_groups_and_codecs(compare_contents):
    frame = pd.DataFrame({"x": np.linspace(0.1, 0.9, 9000)})
    frame["list"] = [[value] for value in frame.x]
    noisy = frame.assign(x=frame.x * NOISE)
    noisy.at[3, "list"] = [frame.x[3] * NOISE]

    def write_recompressed(path):
        noisy.to_parquet(path, row_group_size=777, compression="gzip")

    assert (
        compare_contents("t.parquet", frame.to_parquet, write_recompressed).verdict == "equivalent"
    )
    noisy.loc[8500, "x"] = 2
    [difference] = compare_contents("t.parquet", frame.to_parquet, write_recompressed).differences
    assert difference.startswith("row 8501, column 'x'")


def test_arrays_compare_by_shape_dtype_and_values(compare_contents):
    grid = np.array([[0.1, np.nan, 0.7], [np.inf, 0.4, 0.2]])

    def create_fortran_writer(array):
        return lambda path: np.save(path, np.asfortranarray(array))

    def build_appended_arrays(second):
        buffer = io.BytesIO()
        np.save(buffer, grid)
        np.save(buffer, second)
        return buffer.getvalue()

    assert (
        compare_contents(
            "a.npy", create_value_writer(grid), create_fortran_writer(grid * NOISE)
        ).verdict
        == "equivalent"
    )
    comparison = compare_contents(
        "a.npy",
        create_fortran_writer(grid),
        create_value_writer(np.where(grid == 0.7, 0.8, grid)),
    )
    assert comparison.differences == ["index [0, 2]: 0.7 became 0.8"]
    for other in (grid.astype("float32"), grid.reshape(3, 2), np.nan_to_num(grid)):
        assert (
            compare_contents("a.npy", create_value_writer(grid), create_value_writer(other)).verdict
            == "different"
        )
    assert (
        compare_contents(
            "a.npy", build_appended_arrays(grid), build_appended_arrays(grid + 1)
        ).verdict
        == "different"
    )
    records = [np.array([(2**60 + n, 0.5)], dtype="i8,f8") for n in (0, 1)]
    assert (
        "field 'f0'" in compare_contents("a.npy", *map(create_value_writer, records)).differences[0]
    )
    packed = (lambda p: np.savez(p, a=grid)), (lambda p: np.savez_compressed(p, a=grid * NOISE))
    assert compare_contents("a.npz", *packed).verdict == "equivalent"


class UnpicklingProbe:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pickles_are_never_loaded(compare_contents, tmp_path):
    writers = [
        lambda p, n=n: np.save(p, np.array([UnpicklingProbe(tmp_path / "unpickled"), n]))
        for n in (1, 2)
    ]
    assert "never loaded" in compare_contents("a.npy", *writers).differences[0]
    assert not (tmp_path / "unpickled").exists()


@given(st.floats(), st.floats(-1e-8, 1e-8))
def test_arrays_and_json_apply_the_same_tolerance(number, change):
    other = number * (1 + change)
    collector = diff.Diff(Tolerance())
    differs = compare_json(number, other).verdict == "different"
    assert mask_differences(np.array([number]), np.array([other]), collector)[0] == differs


def test_json_compares_by_type_and_value(compare_contents):
    assert compare_json({"a": math.nan, "b": 1}, {"b": 1, "a": math.nan}).verdict == "identical"
    assert compare_json([0.3], [0.1 + 0.2]).verdict == "equivalent"
    for old, new in [(1, True), (1, 1.0), (2**60, 2**60 + 1), (None, math.nan), ("1", 1), ([], {})]:
        assert compare_json(old, new).verdict == "different"
    comparison = compare_contents("r.json", '{"a": [{"b c": 1}], "gone": 0}', '{"a": [{"b c": 2}]}')
    assert comparison.differences == ["$.a[0]['b c']: 1 became 2", "$.gone was removed"]
    assert compare_contents("r.json", '{"a": 1, "a": 2}', '{"a": 2}').verdict == "different"
    assert compare_contents("r.jsonl", '{"a": 1}\n', '{"a":1}\n').verdict == "equivalent"


def create_figure_writer(height, year):
    def write_content(path):
        figure = matplotlib.figure.Figure(figsize=(2, 2))
        figure.subplots().plot([0, height, 1], "o-")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SOURCE_DATE_EPOCH", str(year * 10**6))
            note = {"Creation Time": str(year)} if path.suffix == ".png" else None
            figure.savefig(path, metadata=note)

    return write_content


@pytest.mark.parametrize("name", ["f.png", "f.svg", "f.pdf"])
def test_figure_is_equivalent_only_if_just_its_date_changed(compare_contents, name):
    assert (
        compare_contents(
            name, create_figure_writer(0.5, 1), create_figure_writer(0.5, 2000)
        ).verdict
        == "equivalent"
    )
    assert (
        compare_contents(name, create_figure_writer(0.5, 1), create_figure_writer(0.6, 1)).verdict
        == "different"
    )


def test_pixel_difference_names_its_bounding_box(compare_contents):
    def create_image_writer(color, **options):
        image = Image.new("RGB", (20, 10), "white")
        image.putpixel((7, 3), color)
        return lambda path: image.save(path, **options)

    save_options = {"compress_level": 0, "pnginfo": PngImagePlugin.PngInfo()}
    assert (
        compare_contents(
            "p.png", create_image_writer((0, 0, 0)), create_image_writer((0, 0, 0), **save_options)
        ).verdict
        == "equivalent"
    )
    comparison = compare_contents(
        "p.png", create_image_writer((0, 0, 0)), create_image_writer((0, 0, 1))
    )
    assert comparison.differences == ["pixels differ in the box from (7, 3) to (7, 3) of 20 x 10"]
    writers = [Image.fromarray(np.full((2, 2), level, "uint16")).save for level in (300, 301)]
    assert (
        compare_contents("p.tif", *writers).verdict
        == compare_contents("p.png", *writers).verdict
        == "different"
    )


def test_archives_compare_by_members(compare_contents):
    def create_tar_writer(time):
        def write_content(path):
            with tarfile.open(path, "w:gz") as archive:
                member = tarfile.TarInfo("../a.txt")
                member.mtime, member.size = time, 1
                archive.addfile(member, io.BytesIO(b"a"))

        return write_content

    def build_workbook(year, cell):
        core = f"<dcterms:created xsi:type='W3CDTF'>{year}</dcterms:created>"
        return build_zip(year, **{"docProps/core.xml": core, "xl/sheet1.xml": cell})

    table = gzip.compress(b"v\n1\n", mtime=1)
    assert (
        compare_contents("t.csv.gz", table, gzip.compress(b"v\n1\n", mtime=2)).verdict
        == "equivalent"
    )
    assert "row 1" in compare_contents("t.csv.gz", table, gzip.compress(b"v\n2\n")).differences[0]
    assert (
        compare_contents("a.tar.gz", create_tar_writer(1), create_tar_writer(2)).verdict
        == "equivalent"
    )
    assert (
        compare_contents("b.xlsx", build_workbook(2001, "1"), build_workbook(2002, "1")).verdict
        == "equivalent"
    )
    assert (
        compare_contents("b.xlsx", build_workbook(2001, "1"), build_workbook(2001, "2"))
        .differences[0]
        .startswith("xl/sheet1")
    )


def test_unpacking_is_bounded(compare_contents, monkeypatch):
    monkeypatch.setattr(diff, "MAX_UNPACKED_BYTES", 1000)
    comparison = compare_contents(
        "a.zip", build_zip(2001, a="0" * 2000), build_zip(2002, a="0" * 2000)
    )
    assert "unpacks to over" in comparison.differences[0]


def test_notebooks_compare_by_sources_and_outputs(compare_contents):
    def build_notebook(count, *texts):
        outputs = [{"output_type": "stream", "name": "stdout", "text": text} for text in texts]
        cell = {"cell_type": "code", "source": "f()", "execution_count": count, "outputs": outputs}
        return json.dumps({"cells": [cell]})

    assert (
        compare_contents(
            "n.ipynb", build_notebook(1, "a\nb\n"), build_notebook(2, "a\n", "b\n")
        ).verdict
        == "equivalent"
    )
    comparison = compare_contents(
        "n.ipynb", build_notebook(1, "a\nb\n"), build_notebook(1, "a\nc\n")
    )
    assert comparison.differences == ["cell 1: output 1: stdout: line 2: 'b\\n' became 'c\\n'"]


def test_directories_compare_by_members(compare_contents):
    def create_directory_writer(**files):
        def write_content(path):
            (path / "sub").mkdir(parents=True)
            (path / "link").symlink_to("nowhere")
            for name, content in files.items():
                (path / "sub" / name).write_bytes(content)

        return write_content

    comparison = compare_contents(
        "d",
        create_directory_writer(a=b"x\ny\n", b=b"\0ab", c=b""),
        create_directory_writer(a=b"x\nz\n", b=b"\0ac"),
    )
    assert comparison.differences == [
        "sub: a: line 2: 'y\\n' became 'z\\n'",
        "sub: b: the bytes differ from offset 2",
        "sub: c was removed",
    ]


@pytest.mark.parametrize(
    "suffix", ["csv", "parquet", "npy", "npz", "json", "ipynb", "png", "svg", "pdf", "gz", "tar"]
)
def test_damaged_files_are_different_and_name_no_path(compare_contents, tmp_path, suffix):
    comparison = compare_contents(
        f"f.{suffix}", b"\x89" + b"[" * 5000, b"\x89" + b"[" * 4999 + b"{"
    )
    assert comparison.verdict == "different"
    assert str(tmp_path) not in comparison.differences[0]
