"""Values round-trip unchanged or are rejected."""

import dataclasses
import datetime as dt
import decimal
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from osorch import InvalidRequest, LimitExceeded
from osorch.guest import values
from tests.tools import CONDA, require


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("values") / "value"


def round_trip(value, file):
    return values.load(file, values.dump(value, file))


def assert_same_frame(loaded, frame):
    exact = {"check_exact": True, "check_index_type": True, "check_column_type": True}
    pd.testing.assert_frame_equal(loaded, frame, **exact)
    for position in range(frame.shape[1]):
        assert list(map(repr, loaded.iloc[:, position])) == list(map(repr, frame.iloc[:, position]))


def build_objects(*cells):
    return pd.Series(list(cells), dtype=object)


DAYS = pd.date_range("2021-03-27", periods=3, tz="Europe/Oslo")
COLUMNS = {
    "unused and ordered levels": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
    "integer levels": pd.Categorical([3, 1, None]),
    "float levels": pd.Categorical([0.1, 1.0, 0.1]),
    "boolean levels": pd.Categorical([True, False, None]),
    "mixed levels": pd.Categorical([1, "1", None]),
    "interval levels": pd.cut([1, 5, 9], 2),
    "date levels": pd.Categorical(DAYS),
    "no levels": pd.Categorical([None, None, None]),
    "time zone": DAYS,
    "dateutil zone": DAYS.tz_convert("dateutil/America/New_York"),
    "fixed offset": DAYS.tz_convert(dt.timezone(dt.timedelta(hours=5, minutes=30))),
    "seconds": np.array(["1500-01-01", "NaT", "2020-01-01"], "datetime64[s]"),
    "nanoseconds": np.array([1, 2, 3], "datetime64[ns]"),
    "durations": pd.to_timedelta([1, None, 3], unit="s"),
    "periods": pd.PeriodIndex(["2020Q1", None, "2021Q3"], freq="Q-NOV"),
    "intervals": pd.interval_range(0, 3, closed="left"),
    "Int8": pd.array([1, None, -128], "Int8"),
    "UInt64": pd.array([2**64 - 1, None, 0], "UInt64"),
    "Float32": pd.array([0.1, None, 2], "Float32"),
    "boolean": pd.array([True, None, False], "boolean"),
    "string": pd.array(["", None, "é"], "string[python]"),
    "text": ["NA", None, "nan"],
    "float16": np.array([0.1, np.nan, np.inf], "float16"),
    "float64": [-0.0, np.nan, 5e-324],
    "complex": np.array([1j, 2, 0.5], "complex64"),
    "sparse": pd.arrays.SparseArray([0, 0, 4]),
    "arrow": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "text with NaN": build_objects("a", np.nan, "b"),
    "text with both gaps": build_objects("a", np.nan, None),
    "integers with None": build_objects(2**62 + 1, None, 0),
    "big integers": build_objects(2**80, -(2**70), 1),
    "only None": build_objects(None, None, None),
    "mixed": build_objects(1, 1.0, True),
    "containers": build_objects([1, (2,)], {"a": {3}, 4: b"\xff"}, (1, 2)),
    "dates": build_objects(dt.date(1, 1, 1), None, dt.date(2020, 2, 29)),
    "moments": build_objects(dt.datetime(2020, 1, 1, tzinfo=dt.UTC), DAYS[2], pd.NaT),
    "decimals": build_objects(decimal.Decimal("1.10"), decimal.Decimal("1E+30"), np.float32(0.1)),
}
INDEXES = {
    "range": pd.RangeIndex(10, 4, -2, name="row"),
    "repeats": pd.Index([7, 7, 1], dtype="int16", name=0),
    "frequency": DAYS,
    "business days": pd.bdate_range("2020-01-03", periods=3),
    "months": pd.period_range("2020-01", periods=3, freq="M"),
    "categories": pd.CategoricalIndex([2, 1, 2], [2, 1, 0], name="a"),
    "tuples": pd.Index([(1, 2), (1, 3), "x"], tupleize_cols=False),
    "levels": pd.MultiIndex.from_arrays([["a", "a", None], DAYS], names=[1, 0]),
    "unused labels": pd.MultiIndex.from_product([["b", "a"], DAYS])[2:5],
    "unsorted levels": pd.MultiIndex([["z", "y", "x"], [3, 1]], [[0, 2, -1], [0, 1, 1]]),
    "typed levels": pd.MultiIndex.from_arrays(
        [pd.Categorical(list("bab"), list("cba")), pd.array([1, None, 2], "Int8")]
    ),
    "gapped integers": pd.MultiIndex([[2**60 + 1, 1], ["a"]], [[0, -1, 1], [0, 0, 0]]),
    "one level": pd.MultiIndex.from_arrays([[1, 2, 3]]),
    "mixed": pd.Index([0, "0", None]),
}


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("rows", [3, 0])
def test_column_round_trips(kind, rows, file):
    frame = pd.DataFrame({"x": COLUMNS[kind]}).iloc[:rows]
    assert_same_frame(round_trip(frame, file), frame)


@pytest.mark.filterwarnings("ignore:assert_index_equal will check the 'freq'")
@settings(max_examples=120)
@given(
    st.lists(st.sampled_from(list(COLUMNS)), min_size=3, max_size=3),
    st.sampled_from(list(INDEXES)),
    st.sampled_from(list(INDEXES)),
    st.integers(0, 3),
    st.integers(0, 3),
)
def test_frame_round_trips_with_any_labels(file, kinds, index, columns, height, width):
    frame = pd.DataFrame({position: COLUMNS[kind] for position, kind in enumerate(kinds)})
    frame.index, frame.columns = INDEXES[index], INDEXES[columns]
    frame = frame.iloc[:height, :width]
    assert_same_frame(round_trip(frame, file), frame)


@pytest.mark.parametrize("kind", [k for k, index in INDEXES.items() if hasattr(index, "levels")])
def test_multi_index_preserves_order_frequency_and_unused_labels(kind, file):
    index = INDEXES[kind]

    loaded = round_trip(pd.DataFrame(np.eye(3), index, index), file)

    for axis in loaded.axes:
        assert np.array_equal(axis.codes, index.codes)
        for level, original in zip(axis.levels, index.levels, strict=True):
            pd.testing.assert_index_equal(level, original, exact=True)
            assert getattr(level, "freq", None) == getattr(original, "freq", None)


@pytest.mark.parametrize("name", [None, 0, "value", ("a", 1)])
def test_series_preserves_name_and_attrs(name, file):
    series = pd.Series([1, 2, 3], INDEXES["frequency"], "uint8", name)
    series.attrs = {"unit": "kg"}
    loaded = round_trip(series, file)
    pd.testing.assert_series_equal(loaded, series)
    assert loaded.attrs == {"unit": "kg"}


def test_loaded_frame_is_writable(file):
    loaded = round_trip(pd.DataFrame(COLUMNS).drop(columns="sparse"), file)
    for label in loaded:
        loaded.loc[0, label] = (
            loaded.loc[2, label] if label not in ("containers", "arrow") else None
        )
    assert loaded.loc[0, "Int8"] == -128


@given(numpy_st.arrays(numpy_st.scalar_dtypes(), numpy_st.array_shapes(min_dims=0, min_side=0)))
def test_array_round_trips_bitwise(file, array):
    loaded = round_trip(array, file)
    assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (
        array.dtype,
        array.shape,
        array.tobytes(),
    )


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**100), 2**100) | st.floats() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(JSON)
def test_json_data_preserves_types(file, data):
    assert repr(round_trip(data, file)) == repr(data)


def test_equal_values_have_equal_bytes(file):
    def dump_bytes(value):
        values.dump(value, file)
        return file.read_bytes()

    frame = pd.DataFrame({"a": range(6), "b": list("abcdef"), "c": pd.Categorical(list("xyxyxy"))})
    assert dump_bytes(pd.concat([frame[:2], frame[2:]], ignore_index=True)) == dump_bytes(frame)
    array = np.arange(6).reshape(2, 3)
    assert dump_bytes(np.asfortranarray(array)) == dump_bytes(array) != dump_bytes(array.T)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [(1, 2)]}, r"tuple at a/0.*list\(\.\.\.\)"),
        ({1: "a"}, "key 1 would come back as text"),
        ([np.float32(0.1)], r"\.item\(\)"),
        ({"frame": pd.DataFrame()}, "value of its own"),
        (np.array([None]), "pickling"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (pd.DataFrame({"model": [object()]}), "Column 'model'.*object"),
        (pd.DataFrame({"text": build_objects("\ud800")}), "surrogates not allowed"),
        (
            pd.Series(1, pd.bdate_range("2020-01-01", periods=5, freq="C", weekmask="Mon Thu")),
            "cannot be saved unchanged",
        ),
    ],
)
def test_lossy_value_is_rejected_with_its_cause(value, message, file):
    with pytest.raises(InvalidRequest, match=message):
        values.dump(value, file)


def test_cyclic_value_is_rejected(file):
    loop = []
    loop.append(loop)
    with pytest.raises(LimitExceeded):
        values.dump(loop, file)
    with pytest.raises(LimitExceeded):
        values.to_json(loop, print)


def test_to_json_converts_values_and_delegates_tables():
    @dataclasses.dataclass
    class Fit:
        beta: object
        when: object

    result = {
        1: Fit(np.arange(2), dt.date(2020, 1, 2)),
        "n": (np.int8(3), np.True_, pd.NA, {10, 9}),
    }
    converted = values.to_json(result, lambda path, table: [*path, table.size])
    expected = {
        "1": {"beta": ["1", "beta", 2], "when": "2020-01-02"},
        "n": [3, True, None, [9, 10]],
    }
    assert json.dumps(converted) == json.dumps(expected)
    with pytest.raises(InvalidRequest, match="object at a/0 has no JSON form"):
        values.to_json({"a": [object()]}, print)
    with pytest.raises(InvalidRequest, match="same as text"):
        values.to_json({1: 0, "1": 0}, print)


def test_description_contains_no_data():
    frame = pd.DataFrame({"patient": pd.Categorical(["Ada"]), "kg": [61.5]})
    expected = "pandas DataFrame, 1 rows x 2 columns: 'patient' (category), 'kg' (float64)"
    assert values.describe_value(frame) == expected


def test_factors_round_trip_through_r(tmp_path):
    rscript = require(CONDA / "bin" / "Rscript", "R")
    frame = pd.DataFrame(
        {
            "dose": COLUMNS["unused and ordered levels"].as_unordered(),
            "arm": COLUMNS["integer levels"],
            "count": pd.array([1, None, 3], "Int32"),
        }
    )
    values.dump(frame, tmp_path / "in.parquet")
    code = """
        frame <- nanoparquet::read_parquet("in.parquet")
        cat(levels(frame$dose), levels(frame$arm))
        nanoparquet::write_parquet(frame, "out.parquet")
    """
    process = subprocess.run([rscript, "-e", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "c b a 1 3", process.stderr
    expected = frame.assign(arm=frame.arm.cat.rename_categories(str))
    pd.testing.assert_frame_equal(values.load(tmp_path / "out.parquet", "frame"), expected)


def test_json_imports_no_heavy_library(file):
    code = f"""if True:
        import sys
        from osorch.guest import values
        values.dump([1], {str(file)!r})
        print({{"numpy", "pandas", "pydantic"}} & sys.modules.keys())
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
