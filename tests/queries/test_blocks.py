"""The decoder on blocks built by hand, since no server sends every layout, or a damaged one, on demand."""

import datetime as dt
import tracemalloc
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool._core.rpc.tsblock_decoder import decode
from tests.support.blocks import (
    BLOB,
    BOOLEAN,
    DATE,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    TEXT,
    TIMESTAMP,
    array,
    block,
    count,
    dictionary,
    run,
)

VALUES = {
    BOOLEAN: st.booleans(),
    INT32: st.integers(-(2**31), 2**31 - 1),
    INT64: st.integers(-(2**63), 2**63 - 1),
    FLOAT: st.floats(width=32, allow_nan=False),
    DOUBLE: st.floats(allow_nan=False),
    TEXT: st.text(max_size=5),
}
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)


@st.composite
def encoded(draw, kind, rows, depth=0):
    """Values, and a column that holds them in any encoding."""
    encoding = draw(st.sampled_from(["array", "run", "dictionary"] if depth < 2 else ["array"]))
    if encoding == "array":
        values = draw(st.lists(st.none() | VALUES[kind], min_size=rows, max_size=rows))
        return values, array(kind, values)
    size = 1 if encoding == "run" else draw(st.integers(1, 9))
    entries, column = draw(encoded(kind, size, depth + 1))
    if encoding == "run":
        return entries * rows, run(column)
    indexes = draw(st.lists(st.integers(0, size - 1), min_size=rows, max_size=rows))
    return [entries[index] for index in indexes], dictionary(column, size, indexes)


@st.composite
def pages(draw):
    kind = draw(st.sampled_from(list(VALUES)))
    values, blocks = [], []
    for rows in draw(st.lists(st.integers(1, 18), min_size=1, max_size=3)):
        cells, column = draw(encoded(kind, rows))
        values += cells
        blocks.append(block(kind, rows, column))
    return kind, values, blocks


@seeded
@given(pages())
def test_every_encoding_decodes_to_its_values(page):
    kind, values, blocks = page
    times, vector = decode(blocks, [TIMESTAMP, kind])
    assert times.to_list() == [7] * len(values)
    assert vector.to_list() == values
    assert vector.null_count == values.count(None)
    assert decode(blocks, [None, kind])[1].to_list() == values


@seeded
@given(pages())
def test_a_block_cut_anywhere_is_refused(page):
    kind, _, (whole, *_) = page
    for size in range(len(whole)):
        with pytest.raises(ValueError, match="more bytes than it holds"):
            decode([whole[:size]], [TIMESTAMP, kind])


@pytest.mark.parametrize(
    ("kind", "data", "reason"),
    [
        (INT64, count(2**31 - 1) + bytes(20), "more bytes"),
        (INT64, count(-1) + bytes(20), "negative"),
        (INT64, block(INT64, 2**31 - 1, run(array(INT64, [1]))), "limit"),
        (INT64, block(INT64, 2**20, array(INT64, [1])), "more bytes"),
        (TEXT, block(TEXT, 1, (3, b"\0" + count(2**31 - 1))), "more bytes"),
        (TEXT, block(TEXT, 2**20, run(array(TEXT, ["x" * 5000]))), "limit"),
        (INT64, block(INT64, 1, dictionary(array(INT64, [1]), 2**31 - 1, [0])), "limit"),
        (INT64, block(INT64, 1, dictionary(array(INT64, [1]), 1, [1])), "entry 1 of"),
        (INT64, block(INT64, 1, dictionary(array(INT64, [1]), 1, [-1])), "entry"),
        (INT64, block(INT64, 2, dictionary(array(INT64, [1]), 1, [0])), "1 indexes for 2 rows"),
        (INT64, block(INT64, 1, (4, b"\4" * 100_000)), "nests"),
        (INT64, block(INT64, 1, (6, b"")), "unknown encoding 6"),
        (INT64, block(DOUBLE, 1, array(DOUBLE, [1.0])), "came as type 4"),
        (INT64, block(INT64, 1, array(INT32, [1])), "came as type"),
        (INT64, count(0) + count(1) + b"\2\0" + bytes(8), "0 columns"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_false_claims_are_refused_before_allocating(kind, data, reason):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=reason):
            decode([data], [None, kind])
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [BOOLEAN, INT32, DOUBLE, BLOB, DATE])
def test_a_column_of_nulls_may_come_under_any_type(kind):
    assert decode([block(BOOLEAN, 3, run(array(BOOLEAN, [None])))], [None, kind])[1].to_list() == [None] * 3


def test_dates_agree_with_the_calendar():
    dates = [dt.date.fromordinal(day) for day in range(1, dt.date.max.toordinal(), 173)]
    digits = [date.year * 10000 + date.month * 100 + date.day for date in dates]
    vector = decode([block(INT32, len(dates), array(INT32, digits))], [None, DATE])[1]
    assert vector.to_list() == dates
    assert np.frombuffer(vector.arrow_buffers()[1], np.int32).astype("M8[D]").tolist() == dates


@pytest.mark.parametrize("digits", [0, 20230229, 20241301, -20240101])
def test_a_stored_number_that_is_no_date_raises(digits):
    vector = decode([block(INT32, 1, array(INT32, [digits]))], [None, DATE])[1]
    for read in (vector.to_list, vector.arrow_buffers):
        with pytest.raises(ValueError, match="no date"):
            read()


@pytest.mark.parametrize("zone", [dt.UTC, ZoneInfo("Europe/Berlin")])
def test_times_agree_with_the_calendar(zone):
    repeated_hour = [1729989000_000, 1729992600_000]
    ticks = [-1, *repeated_hour, *range(-62135500000_000, 253402200000_000, 19_999_999_999)]
    vector = decode([block(INT64, len(ticks), array(INT64, ticks))], [None, TIMESTAMP])[1]
    epoch = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
    expected = [(epoch + dt.timedelta(milliseconds=tick)).astimezone(zone).isoformat() for tick in ticks]
    assert [moment.isoformat() for moment in vector.to_datetimes(1000, zone, None)] == expected
