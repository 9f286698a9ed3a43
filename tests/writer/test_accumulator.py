import tracemalloc
from collections import OrderedDict
from datetime import UTC, date, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import DataError, DataType, RowRecord
from iotpool.data.accumulate import RowAccumulator, RowLog, to_batches
from iotpool.data.tags import TagOrder

NOW = 1_700_000_000_000


def accumulator(table=False, precision="ms", time_unit=None):
    made = RowAccumulator(TagOrder(), table=table)
    made.follow(precision, "UTC", time_unit)
    return made


def stored_by(batches):
    """What a server would hold after these batches."""
    points = {}
    for batch in batches:
        rows = iter(batch.row_numbers().tolist())
        for key, (_, start, stop) in zip(batch.device_keys(), batch.runs.tolist(), strict=True):
            if batch.devices.table:
                key = frozenset(p for p in zip(batch.devices.tag_names, key, strict=True) if p[1] is not None)
            for row in [next(rows) for _ in range(stop - start)]:
                for name, column in zip(batch.names, batch.columns, strict=True):
                    if (value := column.value(row)) is not None:
                        points[key, int(batch.times[row]), name] = value
    return points


values = st.sampled_from([None, 0, 7, 1.5, -2.0, 2**53 + 1, 2**40, True, "", "é", b"\0", np.float32(0.1)])
fields = st.dictionaries(st.sampled_from([f"f{i}" for i in range(30)]), values, min_size=1, max_size=3)
few_fields = st.dictionaries(st.sampled_from(["f0", "f1"]), values, min_size=1)
tags = st.dictionaries(st.sampled_from("ab"), st.sampled_from(["x", None]))
rows = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2), fields | few_fields, tags), max_size=80)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(rows, st.booleans())
def test_batches_store_what_the_rows_would_one_by_one(rows, table):
    made, expected = accumulator(table), {}
    for device, time, fields, tags in rows:
        made.write("t" if table else f"root.a.d{device}", time, fields, tags if table else None)
        key = frozenset(p for p in tags.items() if p[1] is not None) if table else f"root.a.d{device}"
        expected |= {(key, time, name): value for name, value in fields.items() if value is not None}
    log = made.take()
    batches = to_batches(RowLog.load(log.origins, log.layouts, log.dump()), table)
    stored = stored_by(batches)
    assert stored == expected
    assert all((type(stored[key]) is bool) == (value is True) for key, value in expected.items())
    for batch in batches:
        assert batch.times.tolist() == [rows[row][1] for row in batch.source]


def test_each_device_has_its_own_types():
    made = accumulator()
    for device, value in [("i", 1), ("m", 1), ("m", 0.5), ("s", "on")]:
        made.write(f"root.a.{device}", NOW, {"v": value})
    batches = to_batches(made.take(), False)
    assert {batch.device_keys()[0]: batch.columns[0].type for batch in batches} == {
        "root.a.i": DataType.INT64,
        "root.a.m": DataType.DOUBLE,
        "root.a.s": DataType.STRING,
    }


@pytest.mark.parametrize("table", [False, True])
def test_sparse_rows_take_memory_in_proportion_to_their_values(table):
    made = accumulator(table)
    for row in range(20_000):
        made.write("t" if table else "root.a.d", row, {f"f{row % 2000}": 1.0})
    tracemalloc.start()
    batches = to_batches(made.take(), table)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(batch.points() for batch in batches) == 20_000
    assert peak < 10_000_000  # one grid would take 320 MB


def test_the_last_attribute_wins_whatever_its_time():
    made = accumulator(table=True)
    for time, attributes in [(3, {"m": "a"}), (2, {"m": "b"}), (1, {"m": "a"}), (0, {"m": None})]:
        made.write("t", time, {"v": 1}, {"id": 1}, attributes)
    (batch,) = to_batches(made.take(), True)
    assert [label.value(0) for label in batch.devices.labels] == ["1", "a"]


def test_tags_that_are_equal_as_keys_keep_their_own_text():
    made = accumulator()
    for tag in (1, True, 1.0, "1", 1.5):
        made.write("root.a", NOW, {"v": 1}, OrderedDict(id=tag))
    assert [origin[0][7:] for origin, _, _ in made.take().read(9)] == ["`1`", "true", "`1`", "`1`", "`1.5`"]


@pytest.mark.parametrize(
    ("table", "row", "column"),
    [
        (False, ("root.a.d", NOW, {"a": 1.0, "b": object()}), "b"),
        (False, ("root.a.d", NOW, {"a": "x" * 5000, "b": 2**64}), "b"),
        (False, ("root.a.d", NOW // 1000, {"a": 1.0}), "time"),
        (False, ("root.a.d", None, {"a": 1.0}), "time"),
        (False, ("root.a.d", NOW, {"time": 1.0}), "time"),
        (False, ("root.a.d", NOW, {"a": 1.0}, {"id": None}), "id"),
        (False, ("root.a.d", NOW, {"a": 1.0}, None, {"model": "x"}), "model"),
        (False, ("pump", NOW, {"a": 1.0}), None),
        (False, (None, NOW, {"a": 1.0}), None),
        (True, ("t", NOW, {"a": 1.0, "A": 2.0}), "A"),
        (True, ("t", NOW, {"a": 1.0}, {"A": "x"}), "a"),
        (True, ("t", NOW, {"a": 1.0}, {"id": "\ud800"}), "id"),
        (True, ("t", NOW, {}), None),
    ],
)
def test_a_bad_row_leaves_nothing_behind(table, row, column):
    made = accumulator(table)
    made.write("t" if table else "root.a.d", NOW, {"a": 5.0})
    before = made.log.dump(), made.log.size
    with pytest.raises(DataError) as caught:
        made.write(*row)
    assert caught.value.column == column
    assert (made.log.dump(), made.log.size, made.accepted) == (*before, 1)


def test_a_bad_record_is_named_by_its_index():
    pairs = [("root.a.d", RowRecord(NOW, {"v": value})) for value in (1, 2, [3])]
    with pytest.raises(DataError, match="column 'v', row 2"):
        accumulator().add_records(pairs)


def test_an_appender_checks_the_number_of_values():
    made = accumulator()
    append = made.appender("root.a.d", ["a", "b"])
    append(NOW, np.array([1.0, np.nan]))
    for bad in ([1.0], (1, 2, 3)):
        with pytest.raises(DataError, match="for 2 names"):
            append(NOW, bad)
    with pytest.raises(TypeError):
        append(NOW, {"a": 1, "b": 2})
    assert [fields for _, _, fields in made.take().read(9)] == [{"a": 1.0, "b": None}]


def test_rows_come_back_as_they_were_given():
    moment = datetime(2024, 2, 29, 1, 2, 3, 4000, UTC)
    fields = {"b": False, "i": -5, "f": 0.5, "s": "é", "x": b"\0", "d": date(2024, 2, 29), "t": moment}
    made = accumulator()
    made.write("root.a.d", NOW, fields)
    assert made.take().read(1) == [(("root.a.d", (), ()), NOW, fields)]


@pytest.mark.parametrize(("precision", "scale"), [("ms", 1), ("us", 10**3), ("ns", 10**6)])
def test_rows_taken_before_the_precision_is_known_get_the_same_times(precision, scale):
    early, late = accumulator(precision=None), accumulator(precision=precision)
    moment = np.datetime64("1969-12-31T23:59:59.123456789")
    for made in (early, late):
        made.write("root.a.d", moment, {"seen": moment})
        made.write("root.a.d", NOW * scale, {"seen": moment})
    log = early.take()
    assert log.retime(precision) == {}
    assert log.dump() == late.take().dump()


def test_an_integer_in_the_wrong_unit_is_found_once_the_precision_is_known():
    made = accumulator(precision=None)
    with pytest.raises(DataError, match="time_unit='s'"):
        made.write("root.a.d", NOW // 1000, {"v": 1})
    for time in (NOW, NOW * 1000):
        made.write("root.a.d", time, {"v": 1})
    assert list(made.take().retime("ms")) == [1]


def test_a_malformed_log_is_refused():
    made = accumulator()
    made.write("root.a.d", NOW, {"s": "text", "v": 1.0})
    log = made.take()
    data = log.dump()
    for bad in (data[:-1], data[:8], data[:22] + b"\xff" + data[23:], data[:4] + b"\1" + data[5:]):
        with pytest.raises(ValueError, match="malformed"):
            RowLog.load(log.origins, log.layouts, bad)
