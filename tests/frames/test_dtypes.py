import datetime as dt
import time
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import DataError, SessionPool
from iotpool.data.columns import to_column
from iotpool.data.time import TimeConverter

NEW_YEAR = 1_704_067_200_000
DAY = dt.date(2024, 2, 29)
MOMENT = pd.Timestamp(NEW_YEAR, unit="ms", tz="UTC")
TEXTS = ["é", None, ""]


def check(place, frame, expected):
    """``expected`` has the stored type and cells of each column. The frame's times are 0, 1, 2."""
    report = place.pool.write_frame(frame, place.target)
    stored = dict(zip(expected, place.types(*expected), strict=True))
    columns = list(zip(*place.read("always", *expected), strict=True))[2:]
    assert {
        name: (stored[name], list(cells)) for name, cells in zip(expected, columns, strict=True)
    } == expected
    assert report.points == 3 + sum(cell is not None for _, cells in expected.values() for cell in cells)


def test_every_pandas_dtype(place):
    masked = [2**53 + 1, None, -1]
    cases = {
        "int8": (np.array([1, -2, 3], "i1"), "INT32", [1, -2, 3]),
        "uint32": (np.array([2**32 - 1, 0, 1], "u4"), "INT64", [2**32 - 1, 0, 1]),
        "uint64": (np.array([2**63 - 1, 0, 1], "u8"), "INT64", [2**63 - 1, 0, 1]),
        "float16": (np.array([0.5, np.nan, 1], "f2"), "FLOAT", [0.5, None, 1]),
        "float64": ([1.23456789, np.nan, np.inf], "DOUBLE", [1.23456789, None, np.inf]),
        "bool": ([True, False, True], "BOOLEAN", [True, False, True]),
        "nullable_int": (pd.array(masked, "Int64"), "INT64", masked),
        "nullable_uint": (pd.array([255, None, 0], "UInt8"), "INT32", [255, None, 0]),
        "nullable_float": (pd.array([0.5, None, -np.inf], "Float32"), "FLOAT", [0.5, None, -np.inf]),
        "nullable_bool": (pd.array([False, None, True], "boolean"), "BOOLEAN", [False, None, True]),
        "arrow_int": (pd.array(masked, "int64[pyarrow]"), "INT64", masked),
        "arrow_bool": (pd.array([False, None, True], "bool[pyarrow]"), "BOOLEAN", [False, None, True]),
        "object_int": (np.array([2**53 + 1, pd.NA, np.nan], object), "INT64", [2**53 + 1, None, None]),
        "object_mix": (np.array([1, 2.5, None], object), "DOUBLE", [1, 2.5, None]),
        "object_bool": (np.array([False, None, np.nan], object), "BOOLEAN", [False, None, None]),
        "object_text": (pd.Series(["é", np.nan, ""], dtype=object), "STRING", TEXTS),
        "default_text": (pd.Series(TEXTS), "STRING", TEXTS),
        "python_text": (pd.array(TEXTS, "string[python]"), "STRING", TEXTS),
        "arrow_text": (pd.array(["x", *TEXTS], "string[pyarrow]")[1:], "STRING", TEXTS),
        "category_text": (pd.Categorical(TEXTS), "STRING", TEXTS),
        "category_int": (pd.Categorical(pd.array(masked, "Int64")), "INT64", masked),
        "category_numpy": (pd.Categorical.from_codes([0, -1, 1], [2**53 + 1, -1]), "INT64", masked),
        "category_time": (pd.Categorical([MOMENT, None, None]), "TIMESTAMP", [NEW_YEAR, None, None]),
        "sparse_float": (pd.arrays.SparseArray([np.nan, 1.5, np.nan]), "DOUBLE", [None, 1.5, None]),
        "sparse_int": (pd.arrays.SparseArray([0, 7, 0]), "INT64", [0, 7, 0]),
        "sparse_uint": (pd.arrays.SparseArray(np.array([0, 2**53 + 1, 0], "u8")), "INT64", [0, 2**53 + 1, 0]),
        "binary": ([b"\0\xff", None, b""], "BLOB", [b"\0\xff", None, b""]),
        "date": ([DAY, None, DAY], "DATE", [DAY, None, DAY]),
        "decimal": ([Decimal("1.25"), None, Decimal(3)], "DOUBLE", [1.25, None, 3]),
        "zoned": (
            pd.Series([MOMENT, pd.NaT, MOMENT]).dt.tz_convert("Asia/Tokyo"),
            "TIMESTAMP",
            [NEW_YEAR, None, NEW_YEAR],
        ),
    }
    frame = pd.DataFrame({"time": range(3), "always": 1.0, **{name: case[0] for name, case in cases.items()}})
    before = frame.copy()
    check(place, frame, {name: case[1:] for name, case in cases.items()})
    pd.testing.assert_frame_equal(frame, before)


@pytest.mark.parametrize("kind", ["arrow", "polars", "duckdb"])
def test_every_arrow_type_sliced_and_chunked(place, kind):
    cases = {
        "small": (pa.int16(), "INT32", [1, None, -3]),
        "unsigned": (pa.uint64(), "INT64", [2**63 - 1, None, 0]),
        "single": (pa.float32(), "FLOAT", [0.5, None, 2]),
        "flag": (pa.bool_(), "BOOLEAN", [False, None, True]),
        "text": (pa.string(), "STRING", TEXTS),
        "large": (pa.large_string(), "STRING", TEXTS),
        "view": (pa.string_view(), "STRING", ["longer than twelve bytes", None, "a"]),
        "coded": (pa.dictionary(pa.int8(), pa.string()), "STRING", TEXTS),
        "bytes": (pa.binary(), "BLOB", [b"\xff", None, b""]),
        "day": (pa.date32(), "DATE", [DAY, None, DAY]),
        "moment": (pa.timestamp("ms", "Asia/Tokyo"), "TIMESTAMP", [NEW_YEAR, None, 0]),
        "money": (pa.decimal128(10, 2), "DOUBLE", [Decimal("1.25"), None, Decimal("-0.5")]),
        "count": (pa.decimal128(19, 0), "INT64", [2**53 + 1, None, 0]),
    }
    columns = {
        name: pa.chunked_array(
            [pa.array([cells[2], *cells[:2]], arrow_type)[1:], pa.array(cells[2:], arrow_type)]
        )
        for name, (arrow_type, _, cells) in cases.items()
    }
    frame = pa.table({"time": range(3), "always": [1.0] * 3, **columns})
    if kind == "polars":
        frame = pl.from_arrow(frame, rechunk=False)
    elif kind == "duckdb":
        frame = pytest.importorskip("duckdb").from_arrow(frame)
    check(place, frame, {name: case[1:] for name, case in cases.items()})


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        (pd.to_timedelta([1, 2], unit="s"), "number of seconds"),
        (pd.period_range("2024", periods=2, freq="D"), "to_timestamp"),
        (pd.cut([1, 2], 2), "numbers or text"),
        ([1j, 2j], "convert it"),
        ([[1], [2]], "convert it"),
        (np.array([0, 2**63], "u8"), "float or str"),
        ([Decimal(0), Decimal("0.12345678901234567890123")], "float or str"),
        ([1, "one"], "same type"),
        (pd.Categorical(pd.Index(["a", "\ud800"], dtype=object)), "not valid Unicode"),
        (pd.array([{"a": 1}] * 2, pd.ArrowDtype(pa.struct({"a": pa.int8()}))), "a column for each part"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_dtype_that_cannot_be_stored_says_what_to_convert(tree_pool, device, values, remedy):
    with pytest.raises(DataError, match=remedy) as caught:
        tree_pool.write_frame(pd.DataFrame({"time": [1, 2], "fine": 1.0, "odd": values}), device)
    assert caught.value.column == "odd"
    assert not list(tree_pool.query(f"SHOW TIMESERIES {device}.*"))


@given(
    st.lists(st.none() | st.integers(-(10**9) + 1, 10**9 - 1) | st.integers(-(10**20), 10**20), max_size=5),
    st.sampled_from([(pa.decimal32, 9), (pa.decimal64, 18), (pa.decimal128, 38), (pa.decimal256, 60)]),
    st.integers(0, 25),
)
@settings(derandomize=True, deadline=None, max_examples=200)
def test_an_arrow_decimal_keeps_its_digits_or_is_refused(digits, width, scale):
    kind, precision = width
    scale = min(scale, precision)
    cells = [
        None if whole is None or abs(whole) >= 10**precision else Decimal(whole).scaleb(-scale)
        for whole in digits
    ]
    array = pa.array([None, *cells], kind(precision, scale))[1:]
    try:
        column = to_column(array, TimeConverter("ms"), "v")
    except DataError:
        assert any(len(cell.as_tuple().digits) > 15 for cell in cells if cell is not None)
    else:
        values = map(column.value, range(len(cells)))
        assert [None if value is None else Decimal(repr(value)) for value in values] == cells


@pytest.mark.parametrize(
    "tag", [pa.array([Decimal("1.50")]), pa.array([bytes(range(16))], pa.uuid())], ids=["decimal", "uuid"]
)
def test_a_tag_names_one_device_in_any_kind_of_frame(tree_pool, device, tag):
    tree_pool.write_frame(pa.table({"time": [1], "unit": tag, "v": [1]}), device, tags="unit")
    tree_pool.write_frame(pd.DataFrame({"time": [2], "unit": tag.to_pylist(), "v": [1]}), device, tags="unit")
    assert list(tree_pool.query(f"SELECT count(v) FROM {device}.*")) == [(2,)]


def test_an_empty_column_makes_no_series_unless_its_type_is_declared(place):
    empty = {"nan": np.nan, "none": None, "text": pd.array([None], "string"), "declared": np.nan}
    frame = pd.DataFrame({"time": [1], "v": 1.0, **empty})
    place.pool.write_frame(frame, place.target, types={"declared": "INT32"})
    later = pd.DataFrame({"time": [2], "nan": "a", "none": True, "text": 5, "declared": 6})
    place.pool.write_frame(later, place.target)
    assert place.types(*empty) == ["STRING", "BOOLEAN", "INT64", "INT32"]


@pytest.mark.parametrize("name", ["rmp", "RPM"])
def test_a_misspelt_name_in_types_is_refused(tree_pool, device, name):
    with pytest.raises(DataError, match="no such column"):
        tree_pool.write_frame(pd.DataFrame({"time": [1], "rpm": 1.0}), device, types={name: "FLOAT"})


@pytest.mark.parametrize("dtype", [pl.Object, pl.Int128])
def test_a_polars_type_that_arrow_lacks_is_refused(tree_pool, device, dtype):
    frame = pl.DataFrame({"time": [1], "odd": pl.Series([5], dtype=dtype)})
    for form in (frame, frame.lazy()):
        with pytest.raises(DataError, match="convert it") as caught:
            tree_pool.write_frame(form, device)
        assert caught.value.column == "odd"


def test_chunks_may_each_have_a_dictionary_of_their_own():
    words = [[f"{chunk}-{number}" for number in range(100)] for chunk in "ab"]
    for entries in (words, [["a", None], ["b", None]]):
        chunks = [pa.DictionaryArray.from_arrays(np.arange(len(own), dtype="i1"), own) for own in entries]
        column = to_column(pa.chunked_array(chunks), TimeConverter("ms"), "v")
        assert list(map(column.value, range(len(column)))) == entries[0] + entries[1]


def test_values_are_exact_after_a_flush(place):
    place.pool.write_frame(pd.DataFrame({"time": [1], "v": 1.23456789}), place.target, durable=True)
    assert place.read("v") == [(1, 1.23456789)]


def test_one_instant_in_any_dtype_is_one_time(place):
    naive = pd.Series([MOMENT.tz_localize(None)])
    spellings = [
        *(naive.dt.as_unit(unit) for unit in ("s", "ms", "us", "ns")),
        pd.Series([MOMENT]).dt.tz_convert("America/St_Johns"),
        pd.Series([MOMENT]).astype(pd.ArrowDtype(pa.timestamp("us", "Asia/Tokyo"))),
        pd.Series([MOMENT.to_pydatetime()], dtype=object),
        pd.Series([MOMENT.date()]),
    ]
    with place.other_pool(zone_id="UTC") as pool:
        for number, times in enumerate(spellings):
            pool.write_frame(pd.DataFrame({"at": times, f"v{number}": 1}), place.target)
    assert place.read(*(f"v{number}" for number in range(8))) == [(NEW_YEAR, *[1] * 8)]


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_missing_time_names_its_row(iotdb_server, device, zone):
    times = pd.DatetimeIndex(["2024-01-01", None], tz=zone, name="at")
    with (
        SessionPool(iotdb_server.url, zone_id="UTC") as pool,
        pytest.raises(DataError, match="missing") as caught,
    ):
        pool.write_frame(pd.DataFrame({"v": [1, 2]}, times), device)
    assert (caught.value.column, caught.value.row) == ("at", 1)


def test_the_zone_of_the_host_never_changes_what_is_stored(place, monkeypatch):
    frame = pd.DataFrame({"v": [1]}, pd.DatetimeIndex(["2024-01-01 00:00"]))
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "UTC0")
            time.tzset()
            place.pool.write_frame(frame, place.target)
            patch.setenv("TZ", "EST5")
            time.tzset()
            with pytest.raises(DataError, match="zone_id"):
                place.pool.write_frame(frame, place.target)
            with place.other_pool(zone_id="+08:00") as pool:
                pool.write_frame(frame + 1, place.target)
    finally:
        time.tzset()
    assert place.read("v") == [(NEW_YEAR - 8 * 3_600_000, 2), (NEW_YEAR, 1)]


def test_integer_times_need_their_unit_when_it_is_not_the_servers(place):
    frame = pd.DataFrame({"time": [NEW_YEAR // 1000], "v": 1})
    with pytest.raises(DataError, match="time_unit='s'"):
        place.pool.write_frame(frame, place.target)
    place.pool.write_frame(frame, place.target, time_unit="s")
    assert place.read("v") == [(NEW_YEAR, 1)]


def test_nanoseconds_are_exact(odd_place):
    ticks = [-1, 1704067200123456789]
    frame = pd.DataFrame({"a": [1, 2]}, pd.to_datetime(ticks, unit="ns", utc=True))
    odd_place.pool.write_frame(frame, odd_place.target)
    odd_place.pool.write_frame(pl.DataFrame({"time": ticks, "b": [3, 4]}), odd_place.target)
    assert odd_place.read("a", "b") == [(-1, 1, 3), (ticks[1], 2, 4)]
