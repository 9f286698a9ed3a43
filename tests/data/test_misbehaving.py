"""Objects that change or raise in mid-call give an exception or a whole row, never a crash or a mixture."""

import datetime as dt
import sys
import threading
from decimal import Decimal
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from iotpool import DataError, Pool, Tablet
from iotpool._core.rpc.mqtt_payload import encode_row
from iotpool._core.rpc.record import RecordEncoder
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.batch import to_batch
from iotpool.data.columns import to_column, to_ticks
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.protocol import tablets
from tests.support.bulk import files_of

CLOCK = TimeConverter("ms", "UTC", "ms")


class Boom(Exception):
    pass


def boom(*_):
    raise Boom


def hooked(base, method, hook, *arguments):
    """A value of a subclass of ``base``, whose ``method`` is ``hook``."""
    return type("Hooked", (base,), {method: hook})(*arguments)


def meddler(action, value=2.0):
    """A float that does something when it is read."""
    return hooked(float, "__float__", lambda _: (action(), value)[1])


def accumulator(table=False):
    made = RowAccumulator(TagOrder(), table=table)
    made.follow("ms", "UTC", "ms")
    return made


def batch_of(columns, rows=3):
    return to_batch(Tablet("root.a.d", np.arange(rows), columns), CLOCK, TagOrder(), table=False)


def cells(column):
    return [column.value(row) for row in range(len(column))]


def reorder(fields):
    """Keeps the size, and makes the dict close up its entries, so that a loop over it would skip one."""
    first = next(iter(fields))
    fields[first] = fields.pop(first)


RAISING_VALUES = {
    "float": hooked(float, "__float__", boom),
    "numpy": hooked(np.int64, "__int__", boom, 1),
    "offset": hooked(dt.datetime, "utcoffset", boom, 2024, 1, 1),
    "zone": dt.datetime(2024, 1, 1, tzinfo=hooked(dt.tzinfo, "utcoffset", boom)),
    "decimal": hooked(Decimal, "__float__", boom, 1),
}


@pytest.mark.parametrize("value", RAISING_VALUES.values(), ids=RAISING_VALUES)
def test_a_value_that_raises_leaves_nothing_on_any_path(value):
    rows = accumulator()
    append = rows.appender("root.a.d", ["a", "b"])
    append(1, ["x", 1.0])
    before = rows.log.dump()
    for call in (
        lambda: rows.write("root.a.d", 2, {"a": "x" * 5000, "b": value}),
        lambda: append(2, ["x", value]),
        lambda: to_column([None, value], CLOCK, "b"),
        lambda: RecordEncoder([b"a", b"b"], [11, 4]).encode("root.a.d", CLOCK, 2, ("x", value), True),
        lambda: encode_row({"a": "x", "b": value}, CLOCK),
    ):
        with pytest.raises(Boom):
            call()
    assert (rows.log.dump(), rows.accepted) == (before, 1)


@pytest.mark.parametrize(
    "time",
    [hooked(np.int64, "__index__", boom, 1), hooked(np.float32, "__float__", boom, 1)],
    ids=["int", "float"],
)
def test_a_time_that_raises_leaves_nothing(time):
    rows = accumulator()
    for call in lambda: rows.write("root.a.d", time, {"a": 1.0}), lambda: to_ticks([1, time], CLOCK):
        with pytest.raises(Boom):
            call()
    assert rows.log.dump() == b""


def test_a_name_that_cannot_be_hashed_leaves_nothing():
    fields = {"a": 1.0, (name := type("Name", (str,), {})("b")): 2.0}
    tags, rows = {name: "x"}, accumulator()
    type(name).__hash__ = boom
    for row in (name, 1, {"a": 1.0}), ("root.a.d", 1, fields), ("root.a.d", 1, {"a": 1.0}, tags):
        with pytest.raises(Boom):
            rows.write(*row)
    assert rows.log.dump() == b""


@pytest.mark.parametrize("change", [reorder, dict.clear, lambda fields: fields.update(z=9.0)])
def test_a_dict_that_changes_in_mid_row_is_read_as_it_was(change):
    def given():
        fields = {"a": 1.0, "b": meddler(lambda: change(fields)), "c": 3.0, "d": 4.0, "e": 5.0}
        return fields

    whole, rows = dict(zip("abcde", [1.0, 2.0, 3.0, 4.0, 5.0], strict=True)), accumulator()
    for fields in whole, given():
        rows.write("root.a.d", 1, fields)
    assert [fields for _, _, fields in rows.take().read(9)] == [whole, whole]
    assert encode_row(given(), CLOCK) == (tuple("abcde"), b"[1.0,2.0,3.0,4.0,5.0]")


def test_tags_that_change_in_mid_row_are_read_as_they_were():
    tags = {"a": "1", "b": hooked(float, "is_integer", lambda _: not reorder(tags), 2), "c": "3"}
    tags.update(d="4", e="5")
    rows = accumulator(table=True)
    rows.write("t", 1, {"v": 1.0}, tags)
    assert rows.take().origins == [("t", tuple(zip("abcde", "12345", strict=True)), ())]


def test_a_tablets_columns_keep_their_names_when_their_dict_changes():
    columns = {"a": [1.0], "b": [meddler(lambda: reorder(columns))], "c": [3.0], "d": [4.0], "e": [5.0]}
    batch = batch_of(columns, rows=1)
    assert (batch.names, [column.value(0) for column in batch.columns]) == (tuple("abcde"), [1, 2, 3, 4, 5])


def test_a_value_may_write_a_row_of_its_own():
    rows = accumulator()
    rows.write("root.a.d", 1, {"a": 1.0, "b": meddler(lambda: rows.write("root.a.e", 2, {"c": "x" * 5000}))})
    assert [fields for _, _, fields in rows.take().read(9)] == [{"c": "x" * 5000}, {"a": 1.0, "b": 2.0}]


def test_a_list_that_another_thread_shrinks_gives_whole_rows_or_an_error():
    whole = [float(number) for number in range(200)]
    values, done, rows = list(whole), threading.Event(), accumulator()
    append = rows.appender("root.a.d", [f"v{number}" for number in range(200)])

    def shrink_and_restore():
        while not done.is_set():
            del values[50:]
            done.is_set()  # a call, at which threads can switch
            values.extend([number + 0.0 for number in whole[50:]])

    interval, thread = sys.getswitchinterval(), threading.Thread(target=shrink_and_restore)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        refused = 0
        while refused < 20 or rows.accepted < 20:
            assert cells(to_column(values, CLOCK, "v")) in (whole, whole[:50])
            try:
                append(1, values)
            except DataError:
                refused += 1
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert all(list(fields.values()) == whole for _, _, fields in rows.take().read(100))


def test_bytes_that_grow_between_sizing_and_copying_are_refused():
    blob = bytearray(b"a")
    growing = hooked(dt.datetime, "__eq__", lambda *_: blob.extend(bytes(1000)), 2024, 1, 1)  # like NaT
    with pytest.raises(DataError, match="changed while it was read"):
        to_column([blob, growing], CLOCK, "v")


def test_an_array_cannot_be_resized_under_a_column():
    array = np.arange(3.0)
    column = to_column(array, CLOCK, "v")
    with pytest.raises(ValueError, match="resize"):
        array.resize(100_000)
    assert cells(column) == [0, 1, 2]


def texts(offsets, validity=None):
    buffers = [validity, offsets, b"abc" + bytes(100_000)]
    buffers = [buffer if buffer is None else pa.py_buffer(buffer) for buffer in buffers]
    return pa.Array.from_buffers(pa.string(), 3, buffers)


def test_memory_that_decides_sizes_may_change_after_it_was_read():
    offsets, validity, codes = np.arange(4, dtype="i4"), np.array([0b101], "u1"), np.zeros(3, "i4")
    coded = pa.DictionaryArray.from_arrays(pa.array(codes), ["a", "b" * 100_000])
    batch = batch_of({"s": texts(offsets, validity), "c": coded})
    before = tablets.encode([batch], 1 << 20)
    offsets[1:], validity[:], codes[:] = 2**30, 0b010, [1, 2**30, -1]
    assert tablets.encode([batch], 1 << 20) == before
    assert list(map(cells, batch.columns)) == [["a", None, "c"], ["a"] * 3]


@pytest.mark.parametrize("at", [-1, 0, 2**30])
def test_text_with_a_wild_offset_is_refused(at):
    offsets = np.arange(4, dtype="i4")
    array = texts(offsets)
    offsets[2] = at
    with pytest.raises(DataError, match=r"column 'v'.*damaged"):
        to_column(array, CLOCK, "v")


@pytest.mark.parametrize("code", [-2, 2, 2**30])
def test_a_wild_code_is_refused_unless_it_is_null(code):
    def coded(mask):
        indices = pa.array(np.array([1, code], "i4"), mask=np.array([False, mask]))
        return pa.DictionaryArray.from_arrays(indices, ["a", "b"], safe=False)

    assert cells(to_column(coded(True), CLOCK, "v")) == ["b", None]
    with pytest.raises(DataError, match="damaged"):
        to_column(coded(False), CLOCK, "v")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_late_nan_never_gets_into_a_tsfile(dtype):
    values = np.array([np.inf, 1, -np.inf], dtype)
    batch = batch_of({"v": values})
    assert list(files_of([batch]))
    values[1] = np.nan
    with pytest.raises(DataError, match="changed while it was read"):
        list(files_of([batch]))


def test_an_offset_must_be_a_timedelta_and_counts_in_full():
    with pytest.raises(DataError, match="timedelta"):
        CLOCK.tick(hooked(dt.datetime, "utcoffset", lambda _: 1.5, 2024, 1, 1))
    zone = dt.timezone(dt.timedelta(microseconds=1500))
    assert CLOCK.tick(dt.datetime(1970, 1, 1, tzinfo=zone)) == -2


def test_a_numpy_integer_is_read_as_its_number():
    value = hooked(np.int64, "item", lambda self: self, 7)
    assert cells(to_column([value, pd.NA], CLOCK, "v")) == [7, None]


def test_pandas_may_be_half_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", ModuleType("pandas"))
    with pytest.raises(DataError, match="no type for object"):
        to_column([object()], CLOCK, "v")


def test_a_pool_that_was_never_set_up_raises():
    for borrow in Pool.lease, Pool.try_lease:
        with pytest.raises(TypeError, match="__init__"):
            borrow(Pool.__new__(Pool))
