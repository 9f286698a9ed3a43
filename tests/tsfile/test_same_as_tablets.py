"""Queries cannot tell a load from inserts."""

import itertools
import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from iotpool import RowRecord, SessionPool
from iotpool.schema.server_config import ServerConfig
from iotpool.tsfile import encode
from tests.support.bulk import START, WEEK, WORDS, Twins, random_frame, readings
from tests.support.frames import stored_cells
from tests.support.mock_server import wait_for
from tests.support.servers import fresh_name, quick_server

SEEDS = int(os.environ.get("IOTPOOL_BULK_SEEDS", "2"))


def some_devices(random, twins, count):
    words = [*WORDS, None, ""] if twins.is_table else WORDS
    pairs = list(itertools.product(words, words))
    return [pairs[index] for index in random.choice(len(pairs), count, replace=False)]


def write_history(twins, random, devices):
    """Some rows on disk, late ones in memory, and the last values in the server's cache."""
    twins.write(random_frame(random, devices[:-1], 400), both_as_tablets=True, durable=True)
    twins.write(random_frame(random, devices[1:], 400, turn=1), both_as_tablets=True)
    twins.fill_last_cache()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_arbitrary_frames_over_old_rows_and_under_new_ones(place, seed, monkeypatch):
    random, twins = np.random.default_rng([seed, place.is_table]), Twins(place.pool, place.target)
    monkeypatch.setattr(encode, "FILE_BYTES", 10_000 if seed % 2 else encode.FILE_BYTES)
    devices = some_devices(random, twins, 5)
    write_history(twins, random, devices[:4])
    for turn in (2, 3):
        twins.write(random_frame(random, devices, 800, turn=turn))
    assert twins.compare() > 5000
    twins.write(random_frame(random, devices, 400, turn=4), both_as_tablets=True)
    twins.compare()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_devices_that_are_not_aligned_beside_some_that_are(tree_pool, device, seed):
    """An existing device keeps its alignment, whatever a write asks for."""
    random, twins = np.random.default_rng(seed), Twins(tree_pool, device)
    devices = some_devices(random, twins, 5)
    twins.write(random_frame(random, devices[:2], 300), both_as_tablets=True, durable=True)
    twins.write(random_frame(random, devices[1:4], 800, turn=1), aligned=False)
    twins.write(random_frame(random, devices, 800, turn=2))
    assert twins.compare() > 5000
    assert sum(row[1] == "false" for row in tree_pool.query(f"show devices {device}b.**")) == 2


@pytest.mark.parametrize("aligned", [True, False])
def test_statistics_of_files_that_the_server_splits_by_partition(place, aligned, loads):
    """Some series have no value in the first partition, in one in the middle, or in the last."""
    random, twins = np.random.default_rng(8), Twins(place.pool, place.target)
    frame = random_frame(random, [("a", "b"), ("a", "c")], 700, span=8 * WEEK)
    weeks = (frame["time"].to_numpy() - START) // WEEK
    for index, name in enumerate(frame.column_names[3:], 3):
        kept = pa.array(np.arange(len(frame)), mask=(weeks + index) % 3 != 0)
        frame = frame.set_column(index, name, frame[name].take(kept))
    twins.write(frame, aligned=aligned or place.is_table)
    assert len(loads.files) == 1 and twins.compare() > 2000


def test_many_pages_of_series_that_are_not_aligned(tree_pool, device):
    random, twins = np.random.default_rng(6), Twins(tree_pool, device)
    frame = random_frame(random, [("a", "b")], 25_000, slots=80_000, span=WEEK // 2)
    early = pc.if_else(pc.less(frame["time"], START), 1.5, None)  # Its later pages are empty.
    twins.write(frame.append_column("early", early), aligned=False)
    questions = [question for question in twins.questions() if "(" in question]
    assert twins.compare([*questions, "select early from TARGET.a.b"]) > 1000


@pytest.mark.parametrize("compression", sorted(set(encode.COMPRESSIONS) - {"LZ4"}))
def test_a_series_is_compressed_as_it_declares(tree_pool, device, compression, loads):
    frame = readings(30_000, v=np.arange(30_000) % 7 * 0.1, note=["pump running"] * 30_000)
    for name, chosen in {"a": "LZ4", "b": compression}.items():
        declared = f"v DOUBLE COMPRESSOR={chosen}, note STRING COMPRESSOR={chosen}"
        tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}.{name}({declared})")
        tree_pool.write_frame(frame, f"{device}.{name}", method="tsfile")
    stored = tree_pool.query(f"select v, note from {device}.b").rows(ticks=True)
    assert list(stored) == list(zip(*frame.to_pydict().values(), strict=True))
    is_tighter = compression in ("GZIP", "ZSTD", "LZMA2")
    assert loads.sizes[1] < loads.sizes[0] if is_tighter else loads.sizes[1] > loads.sizes[0]


def test_files_that_make_the_same_series_at_once(tree_pool, device):
    rows = np.arange(16 * 300)
    frame = readings(len(rows), step=WEEK // 300, unit=rows % 100, a=rows, b=rows * 0.5)
    for aligned in (True, False):
        tree_pool.write_frame(frame, f"{device}.{aligned}x", tags="unit", aligned=aligned, method="tsfile")
        counts = tree_pool.query(f"select count(a), count(b) from {device}.{aligned}x.* align by device")
        assert [row[1:] for row in counts] == [(48, 48)] * 100


def test_statistics_of_many_pages(place):
    """With nothing under or over a file, the server answers from these."""
    random, twins = np.random.default_rng(5), Twins(place.pool, place.target)
    twins.write(random_frame(random, [("a", "b")], 25_000, slots=80_000, span=WEEK // 2))
    assert twins.compare(question for question in twins.questions() if "(" in question) > 50


def test_loads_survive_a_crash_and_can_be_overwritten_after_it(crash_server):
    random = np.random.default_rng(9)
    with SessionPool(crash_server.url) as tree, SessionPool(crash_server.url, database="test") as table:
        both = [Twins(tree, "root.test." + fresh_name("d")), Twins(table, fresh_name("t"))]
        devices = [some_devices(random, twins, 4) for twins in both]
        for twins, own in zip(both, devices, strict=True):
            write_history(twins, random, own[:3])
            twins.write(random_frame(random, own, 800, turn=2), durable=True)
        for pool, twins in zip((tree, table), both, strict=True):
            last = pool.write_frame(readings(1000), twins.targets["tsfile"] + "c", method="tsfile")
            assert last.durable
        crash_server.nodes[0].kill()
        crash_server.nodes[0].start()
        for twins, own in zip(both, devices, strict=True):
            count = twins.pool.query(f"select count(v) from {twins.targets['tsfile']}c")
            assert list(count) == [(1000,)]
            assert twins.compare() > 3000
            twins.write(random_frame(random, own, 400, turn=3), both_as_tablets=True)
            twins.compare()


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_later_insert_wins_although_late_rows_were_in_memory(place, when, monkeypatch):
    def insert_late(_=None):
        place.pool.insert_record(place.target, RowRecord(START + 1, {"v": 0.0}))

    place.pool.write_frame(readings(1, start=START + 10**6), place.target, durable=True)
    if when == "before":
        insert_late()
    monkeypatch.setattr("iotpool.load.engine.WINDOW_BYTES", 1)
    monkeypatch.setattr("iotpool.frame.write.STREAM_BYTES", 1)
    frames = [readings(1, start=START + offset) for offset in (5, 7, 9)]
    place.pool.write_frame(frames, place.target, method="tsfile", progress=insert_late)
    place.pool.insert_record(place.target, RowRecord(START + 9, {"v": -1.0}))
    assert place.read("v", where=f"where time = {START + 9}") == [(START + 9, -1.0)]


def test_the_cached_last_blob_is_renewed(place):
    question = (
        f"select last(time), last(b) from {place.target}"
        if place.is_table
        else f"select last b from {place.target}"
    )
    place.pool.insert_record(place.target, RowRecord(START, {"b": b"\x01"}))
    before = list(place.pool.query(question))
    place.pool.write_frame(readings(4, b=[b"\x02", b"\x03", b"\x04", None]), place.target, method="tsfile")
    assert list(place.pool.query(question)) != before
    assert {b"\x04", "0x04"} & set(*place.pool.query(question))


def test_a_pivot_and_frames_that_share_devices(place, small_files):
    """Each frame has other columns or times than the one before, and overwrites some of its values."""
    random, twins = np.random.default_rng(3), Twins(place.pool, place.target)
    frames = [random_frame(random, [("a", "b"), ("a", "c")], 300, turn=turn) for turn in range(4)]
    long = pa.table({"time": START + np.arange(600) // 2 * 3, "site": ["a"] * 600, "unit": ["b"] * 600})
    long = long.append_column("name", [["p", "q", "r"] * 200]).append_column("value", [np.arange(600.0)])
    for method, target in twins.targets.items():
        options = {"tags": ["site", "unit"], "time": "time", "duplicates": "last", "method": method}
        place.pool.write_frame(frames, target, types={"at": "TIMESTAMP"}, **options)
        place.pool.write_frame(long, target, pivot=("name", "value"), **options)
    stored = []
    for place.target in twins.targets.values():
        stored.append(stored_cells(place, ["site", "unit"]))
    assert stored[0] == stored[1] and len(stored[0]) > 3000


def test_an_empty_column_makes_its_series(place):
    frame = readings(3, v=[1.0, 2.0, 3.0], none=pa.nulls(3))
    assert place.pool.write_frame(frame, place.target, method="tsfile", types={"none": "INT32"}).rows == 3
    assert place.types("v", "none") == ["DOUBLE", "INT32"]
    assert place.read("v") == [(START, 1.0), (START + 10, 2.0), (START + 20, 3.0)]


def test_attributes_are_stored_and_the_last_wins(table_pool, table):
    twins = Twins(table_pool, table)
    for owners in (["x", "y", "z", None], [None, "w", None, None]):
        frame = readings(4, step=-10, site=["a", "b", "a", "c"], unit=["u"] * 4, owner=owners, n=[1, 2, 3, 4])
        twins.write(frame, attributes=["owner"])
        twins.compare()
    found = table_pool.query(f"select site, owner, n from {table}b order by n")
    assert list(found) == [("a", "z", 1), ("b", "w", 2), ("a", "z", 3), ("c", None, 4)]


def test_a_first_row_of_nulls_carries_the_attribute_into_a_new_table(table_pool, table):
    frame = readings(2, owner=["x", "x"], v=[None, 1.0])
    table_pool.write_frame(frame, table, attributes="owner", method="tsfile")
    assert list(table_pool.query(f"select owner, v from {table} order by time")) == [("x", None), ("x", 1.0)]


def test_tags_in_another_order_fewer_and_more(table_pool, table):
    twins = Twins(table_pool, table)
    frame = readings(2, site=["a", None], unit=["u", "v"], line=[None, "l"], n=[1, 2])
    for tags in (["unit", "site"], ["site", "unit"], ["site"], ["line", "unit"], []):
        twins.write(frame.select(["time", "n", *tags]), tags=tags)
    assert twins.compare(["select * from TARGET", "describe TARGET", "show devices from TARGET"]) > 40


@pytest.mark.parametrize(
    "columns",
    [
        "moment TIMESTAMP TIME, k STRING TAG, v DOUBLE FIELD",
        "k STRING TAG, v DOUBLE FIELD, moment TIMESTAMP TIME",
    ],
)
def test_a_time_column_with_another_name_and_place(table_pool, table, columns):
    table_pool.execute(f"CREATE TABLE {table}({columns})")
    table_pool.write_frame(readings(2, k=["a", "b"], v=[1.0, 2.0]), table, tags="k", method="tsfile")
    stored = table_pool.query(f"select * from {table} order by k").to_arrow()
    assert stored.num_columns == 3 and stored["v"].to_pylist() == [1.0, 2.0]
    assert stored["moment"].cast(pa.int64()).to_pylist() == [START, START + 10]


@pytest.mark.slow
def test_files_follow_the_servers_compressor_and_survive_its_compaction():
    random, devices = np.random.default_rng(1), [("a", "b"), ("a", "c"), ("d", "e"), ("f", "g")]
    settings = {
        "compressor": "ZSTD",
        "compaction_schedule_interval_in_ms": 1000,
        "inner_compaction_candidate_file_num": 2,
    }
    with (
        quick_server(heap="2G", settings=settings) as server,
        SessionPool(server.url) as tree,
        SessionPool(server.url, database="c") as table,
    ):
        table.execute("CREATE DATABASE c")
        cases = [(Twins(tree, "root.c.t"), True), (Twins(tree, "root.c.u"), False), (Twins(table, "t"), True)]
        for (twins, aligned), turn in itertools.product(cases, range(4)):
            span = WEEK // 30 if turn < 2 else 3 * WEEK
            frame = random_frame(random, devices[: 1 + 3 * (turn % 2)], 300, turn=turn, span=span)
            twins.write(frame, aligned=aligned, durable=True)
        for database in ("root.c", "c"):
            merged = f"*/data/*/data/*sequence/{database}/*/*/*-*-[1-9]-*.tsfile"
            wait_for(lambda merged=merged: list(server.folder.glob(merged)), timeout=60)
        assert {row[5] for row in tree.query("SHOW TIMESERIES root.c.**")} == {"ZSTD"}
        assert all(twins.compare() > 5000 for twins, _ in cases)


def test_more_devices_and_fields_than_an_index_node_holds(place):
    twins = Twins(place.pool, place.target)
    twins.write(readings(600, site=["a"] * 600, unit=[f"u{n}" for n in range(600)], n=np.arange(600)))
    wide = {f"c{n}": [n, -n] for n in range(600)}
    twins.write(readings(2, site=["b"] * 2, unit=["u"] * 2, **wide))
    if place.is_table:
        questions = ["select unit, n from TARGET", f"select {', '.join(wide)} from TARGET where site = 'b'"]
    else:
        questions = ["select n from TARGET.a.* align by device", f"select {', '.join(wide)} from TARGET.b.u"]
    assert twins.compare(questions) > 2400


def test_devices_without_a_value_among_many_that_take_turns(place):
    """The encoder takes 64 devices at a time."""
    devices = np.arange(600) % 200
    empty = np.isin(devices, [0, 63, 64, *range(128, 192), 199])
    units, values = [f"u{n:03}" for n in devices], pa.array(np.arange(600.0), mask=empty)
    twins = Twins(place.pool, place.target)
    twins.write(readings(600, site=["a"] * 600, unit=units, v=values))
    question = (
        "select time, unit, v from TARGET" if place.is_table else "select v from TARGET.a.* align by device"
    )
    assert twins.compare([question]) >= np.count_nonzero(~empty)


def test_devices_at_every_depth_of_the_tree(tree_pool, device):
    name = fresh_name("s")
    paths = ["root.test", device, f"{device}.`1`", f"{device}.`x`.`y.z`.w"]
    tree_pool.write_frame(readings(2, **{f"{path}.{name}": [1, 2] for path in paths}), method="tsfile")
    for path in paths:
        stored = tree_pool.query(f"select * from {path} where time >= {START} and time <= {START + 10}")
        assert stored.to_arrow()[f"{path.replace('`x`', 'x')}.{name}"].drop_null().to_pylist() == [1, 2]


def test_nanoseconds_the_compact_protocol_and_a_small_frame_limit(odd_place):
    values = np.random.default_rng(1).random(200_000)
    frame = readings(len(values), start=START * 10**6 - 7, step=1, v=values)
    assert odd_place.pool.write_frame(frame, odd_place.target, method="tsfile").method == "tsfile"
    assert odd_place.read("v") == list(zip(frame["time"].to_pylist(), values.tolist(), strict=True))


def test_a_time_partition_is_a_week_in_any_precision(odd_place):
    assert ServerConfig(odd_place.pool.client.executor).partitions.interval == WEEK * 10**6


def test_times_before_1970(place):
    frame = readings(4, start=-WEEK - 1, step=WEEK // 2 + 1, v=[1, 2, 3, 4])
    place.pool.write_frame(frame, place.target, method="tsfile", time_unit="ms")
    assert place.read("v") == list(zip(frame["time"].to_pylist(), [1, 2, 3, 4], strict=True))
