import datetime as dt
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iotpool import DataError, DataType
from iotpool.data.columns import to_column
from iotpool.data.time import TimeConverter

LEAP_DAY = dt.date(2024, 2, 29)


def read(values):
    return to_column(values, TimeConverter("ms", "UTC"), "c")


def cells(column):
    return [column.value(row) for row in range(len(column))]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, None, 2**53 + 1], "INT64", [1, None, 2**53 + 1]),
        ([1, 2.5, math.nan, pd.NA, pd.NaT, -math.inf], "DOUBLE", [1.0, 2.5, None, None, None, -math.inf]),
        ([np.float32(0.5), None], "FLOAT", [0.5, None]),
        ([np.int8(1), np.uint16(2)], "INT32", [1, 2]),
        ([False, np.True_], "BOOLEAN", [False, True]),
        (["", None, "é"], "STRING", ["", None, "é"]),
        ([b"\0", bytearray(b"a\0")], "BLOB", [b"\0", b"a\0"]),
        ([LEAP_DAY, np.datetime64("1000-01-01")], "DATE", [20240229, 10000101]),
        ([dt.datetime(1970, 1, 1, 0, 0, 1), None], "TIMESTAMP", [1000, None]),
        ([Decimal("0.1"), Decimal("NaN")], "DOUBLE", [0.1, None]),
        ([Decimal("1152921504606847000")], "INT64", [1152921504606847000]),
        ([np.uint32(2**32 - 1)], "INT64", [2**32 - 1]),
        (np.array([1, 2], "u1"), "INT32", [1, 2]),
        (np.array([2**32 - 1], "u4"), "INT64", [2**32 - 1]),
        (np.array([1.5, np.nan], ">f8"), "DOUBLE", [1.5, None]),
        (np.array([1.5], "f2"), "FLOAT", [1.5]),
        (np.array([[1.0, 2.0], [np.nan, 4.0]])[::-1, 0], "DOUBLE", [None, 1.0]),
        (np.ma.array([1, 2**63], "u8", mask=[False, True]), "INT64", [1, None]),
        (np.ma.array(["a", "b"], mask=[True, False]), "STRING", [None, "b"]),
        (np.array(["2024-02-29", "NaT", "1969-12-31"], "M8[D]"), "DATE", [20240229, None, 19691231]),
        (pd.Series([1, None], dtype="Int64"), "INT64", [1, None]),
        (pd.array([True, None], dtype="boolean"), "BOOLEAN", [True, None]),
        (pd.Series(["b", None, "a"], dtype="category"), "STRING", ["b", None, "a"]),
        (pd.Categorical([3, None]), "INT64", [3, None]),
        (pl.Series(["a", None]), "STRING", ["a", None]),
        (pa.array([True] * 9 + [None, False])[8:], "BOOLEAN", [True, None, False]),
        (pa.array([0.0] * 9 + [None, math.nan, 2.0])[9:], "DOUBLE", [None, None, 2.0]),
        (pa.array(["x", "yz", None, ""])[1:], "STRING", ["yz", None, ""]),
        (pa.chunked_array([[1], [None, 3]], pa.int16()), "INT32", [1, None, 3]),
        (pa.array([b"ab", None], pa.binary(2)), "BLOB", [b"ab", None]),
        (pa.array([LEAP_DAY, None], pa.date64()), "DATE", [20240229, None]),
        (pa.array([Decimal(2**53 + 1)]), "INT64", [2**53 + 1]),
        (pa.array([], pa.string()), "STRING", []),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_column_keeps_its_own_type_and_values(values, kind, expected):
    column = read(values)
    assert (DataType(column.type).name, cells(column)) == (kind, expected)
    assert column.null_count == expected.count(None)


@pytest.mark.parametrize(
    ("values", "row"),
    [
        ([0.5, 2**53 + 1], 1),
        ([1, "1"], 1),
        ([1, True], 1),
        ([1, 2**63], 1),
        (["a", "\ud800"], 1),
        ([None, {}], 1),
        ([dt.date(999, 1, 1)], 0),
        ([Decimal("0.12345678901234567890")], 0),
        (np.array([0, 2**63], "u8"), 1),
        (np.array([1j]), 0),
        (np.array([1], "m8[ns]"), None),
        (np.zeros((2, 2)), None),
        (pa.array([[1]]), None),
        ("text", None),
        ({1, 2}, None),
        (3.0, None),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_what_cannot_be_stored_unchanged_is_refused(values, row):
    with pytest.raises(DataError) as caught:
        read(values)
    assert (caught.value.column, caught.value.row) == ("c", row)


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, 2**31, -(2**31)], "INT32", [1, None, -(2**31)]),
        ([2**53, 2**53 + 1, 2**63 - 1], "DOUBLE", [2.0**53, None, None]),
        ([7.0, 7.6, 2.0**63, math.inf], "INT64", [7, None, None, None]),
        ([0.1, 1e300, math.inf], "FLOAT", [float(np.float32(0.1)), None, math.inf]),
        ([5], "TIMESTAMP", [5]),
        (["a"], "TEXT", ["a"]),
        ([1.5], "TEXT", [None]),
        (["1"], "INT32", [None]),
        ([1], "BOOLEAN", [None]),
        ([20240229], "DATE", [None]),
    ],
)
def test_a_cast_keeps_a_value_or_gives_it_up(values, kind, expected):
    assert cells(read(values).cast(DataType[kind])) == expected


def test_a_list_that_shrinks_while_it_is_read_is_read_whole():
    class Shrinking(float):
        def __float__(self):
            values.clear()
            return 2.0

    values = [1.0, Shrinking(), 3.0]
    assert cells(read(values)) == [1.0, 2.0, 3.0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row", [0, 4095, 4096, 8191, 9999])
def test_a_lone_nan_is_found_anywhere(dtype, row):
    values = np.ones(10_000, dtype)
    values[row] = np.nan
    column = read(values)
    assert (column.null_count, column.value(row)) == (1, None)
