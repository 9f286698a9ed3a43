"""Our files, as the `tsfile` package reads them. No server is needed."""

import datetime
import math
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from tsfile import TsFileReader

from iotpool import DataType, Tablet
from iotpool.data.batch import to_batch
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.tsfile import encode
from tests.support.bulk import START, WEEK, files_of, random_values

# The other types have all four.
STATISTICS = {DataType.BOOLEAN: ["first", "last"], DataType.TEXT: ["first", "last"], DataType.BLOB: []}


def batch_of(times, columns, tag="a", kinds=None):
    batch = to_batch(
        Tablet("t", times, columns, tags={"k": tag}),
        TimeConverter("ms", time_unit="ms"),
        TagOrder(),
        table=True,
    )
    return batch.replace(columns=[c.cast(kinds or c.type) for c in batch.columns])


def build(*batches):
    return [b"".join(parts) for parts in files_of(batches)]


@pytest.fixture
def opened(tmp_path):
    def open_file(data):
        path = tmp_path / f"{len(readers)}.tsfile"
        path.write_bytes(data)
        readers.append(TsFileReader(str(path)))
        return readers[-1]

    readers = []
    yield open_file
    for reader in readers:
        reader.close()


def rows_of(reader, *names):
    with reader.query_table("t", ["k", *names], batch_size=50_000) as result:
        tables = list(iter(result.read_arrow_batch, None))
    table = pa.concat_tables(tables)
    table = table.cast(
        pa.schema([(f.name, pa.int64() if pa.types.is_timestamp(f.type) else f.type) for f in table.schema])
    )
    return list(zip(*(table[name].to_pylist() for name in ("k", "time", *names)), strict=True))


@pytest.mark.parametrize("kind", DataType, ids=lambda kind: kind.name)
def test_values_and_statistics_come_back(kind, opened):
    """Lengths lie around the sizes of bytes, windows, blocks, runs and pages."""
    random = np.random.default_rng(kind)
    for rows in (1, 2, 7, 8, 9, 17, 18, 129, 130, 504, 505, 10_000, 10_001, 21_000):
        null = random.random(rows) < random.choice([0, 0.3, 0.999])
        null[random.integers(rows)] = False
        column = random_values(random, kind, rows).take(pa.array(np.arange(rows), mask=null))
        times = START + np.cumsum(random.integers(1, random.choice([2, 1000]), rows))
        order = random.permutation(rows) if rows % 2 else np.arange(rows)
        (data,) = build(batch_of(times[order], {"v": column.take(order)}, kinds=kind))
        reader = opened(data)
        if kind != DataType.BOOLEAN:  # The package cannot decode the server's own encoding of these.
            expected = zip("a" * rows, times.tolist(), column.to_pylist(), strict=True)
            assert rows_of(reader, "v") == list(expected)
        (series,) = [s for s in reader.get_timeseries_metadata()["t", "a"].timeseries if s.measurement_name]
        found, present = vars(series.statistic), column.drop_null()
        assert (found["row_count"], found["start_time"], found["end_time"]) == (
            len(present),
            *times[~null][[0, -1]],
        )
        wanted = {"min": pc.min(present), "max": pc.max(present), "first": present[0], "last": present[-1]}
        stated = {word: value for key, value in found.items() for word in wanted.keys() & key.split("_")}
        if kind == DataType.DATE:
            stated = {word: datetime.date.fromisoformat(f"{value:08}") for word, value in stated.items()}
        words = STATISTICS.get(kind, wanted)
        assert {word: stated[word] for word in words} == {word: wanted[word].as_py() for word in words}
        if "sum" in found and kind != DataType.DATE:
            total = sum(map(float, present.to_pylist()))
            assert math.isclose(found["sum"], total, rel_tol=1e-9)


def test_batches_of_one_device_are_merged_and_the_later_value_wins(opened):
    first = batch_of([3, 1, 5], {"a": [3, 1, 5], "b": ["x", "y", "z"]})
    second = batch_of([5, 2, 3, 2], {"c": [0.5, 1.5, None, 2.5], "a": [None, 20, 30, None]})
    (data,) = build(first, batch_of([3], {"a": [7]}, tag="b"), second)
    assert rows_of(opened(data), "a", "b", "c") == [
        ("a", 1, 1, "y", None),
        ("a", 2, 20, None, 2.5),
        ("a", 3, 30, "x", None),
        ("a", 5, 5, "z", 0.5),
        ("b", 3, 7, None, None),
    ]


def test_two_types_for_one_series_are_refused():
    with pytest.raises(ValueError, match="two types"):
        build(batch_of([1], {"a": [1]}), batch_of([2], {"a": [1.5]}))


def test_long_cells_are_compressed(opened):
    random = np.random.default_rng(2)
    noise = random.bytes(200_000)
    cells = [noise + b"ab" * 100_000 + noise[:70_000] + bytes(65_536 + extra) for extra in range(3)] + [noise]
    (data,) = build(batch_of(range(4), {"v": cells}))
    assert [row[2] for row in rows_of(opened(data), "v")] == cells
    assert len(data) < 0.7 * sum(map(len, cells))


def test_files_are_bounded_although_text_is_far_longer_than_it_seems(opened, small_files):
    words = pa.array([np.random.default_rng(3).bytes(5000).hex(), *map(str, range(9999))])
    column = pa.DictionaryArray.from_arrays(np.zeros(100, np.int32), words)
    built = build(batch_of(range(100), {"v": column}))
    assert len(built) >= 100 * 10_000 / (4 * encode.FILE_BYTES)
    assert [row[1] for data in built for row in rows_of(opened(data), "v")] == list(range(100))


def test_each_time_is_in_one_file_within_one_partition(opened, small_files):
    random = np.random.default_rng(4)
    batches, expected = [], {}
    for number in range(5):
        times, tags = (
            random.integers(-4000, 4000, 4000) * (WEEK // 3000),
            random.choice(["a", "b"], 4000).tolist(),
        )
        batches.append(batch_of(times, {"v": np.full(4000, number)}, tags))
        expected.update(dict.fromkeys(zip(tags, times.tolist(), strict=True), number))
    contents = [rows_of(opened(data), "v") for data in build(*batches)]
    assert len(contents) > 8 and all(len({row[1] // WEEK for row in rows}) == 1 for rows in contents)
    assert sorted(row for rows in contents for row in rows) == sorted(
        (*key, v) for key, v in expected.items()
    )


def test_thousands_of_pages_give_the_gil_up_only_a_few_times():
    """Beside a busy thread, each time costs a switch interval."""
    rows = np.arange(200_000)
    batch = batch_of(rows, {"v": pa.array(["running"] * len(rows))}, rows % 4000)
    build(batch)
    done, interval = threading.Event(), sys.getswitchinterval()

    def spin():
        while not done.is_set():
            pass

    spinner = threading.Thread(target=spin)
    spinner.start()
    started = time.monotonic()
    try:
        build(batch)
    finally:
        done.set()
        spinner.join()
    assert time.monotonic() - started < 4000 * interval / 5
