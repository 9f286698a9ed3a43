"""A null never brings an old value back, and writes that need no filling do not pay for it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from iotpool import RowRecord, SessionPool, Tablet
from iotpool.importer import import_files
from iotpool.load import Load
from iotpool.schema import burst, gaps, introspect

OLD = 1_600_000_000_000


def flush(place):
    place.pool.execute("FLUSH test" if place.is_table else "FLUSH root.test")


def store_and_correct(place, **options):
    """Two files hold the row at OLD, and the second corrects ``a``."""
    for value in (1.0, 2.0):
        place.pool.insert_record(place.target, RowRecord(OLD, {"a": value}, **options))
        flush(place)


@pytest.fixture
def reads(monkeypatch):
    """The number of rows of each read-back."""
    counts, stored_cells = [], gaps.stored_cells

    def counting(executor, schema, batch, names):
        counts.append(batch.rows)
        return stored_cells(executor, schema, batch, names)

    monkeypatch.setattr(gaps, "stored_cells", counting)
    return counts


@pytest.mark.parametrize("method", ["auto", "tablets", "tsfile"])
def test_three_imports_keep_the_correction(place, tmp_path, method):
    for number, text in enumerate(["a\n{0},1.5\n{1},1.5", "a\n{0},2.5\n{1},3.5", "b\n{0},7.5\n{1},8.5"]):
        path = tmp_path / f"{number}.csv"
        path.write_text("time," + text.format(OLD, OLD + 1) + "\n")
        with place.other_pool() as pool:
            report = import_files(pool, path, place.target, method=method)
        assert report.points == 2
    assert place.read("a", "b") == [(OLD, 2.5, 7.5), (OLD + 1, 3.5, 8.5)]


def test_a_forced_file_is_filled_and_stays_a_file(place):
    store_and_correct(place)
    report = place.pool.write_frame(pa.table({"time": [OLD], "b": [7.0]}), place.target, method="tsfile")
    assert (report.method, report.points) == ("tsfile", 1)
    assert place.read("a", "b") == [(OLD, 2.0, 7.0)]


def test_a_new_column_is_filled_in_every_part_of_a_large_write(place, monkeypatch):
    times = [OLD + row for row in range(6)]
    for value in (1.0, 2.0):
        place.pool.insert_tablet(Tablet(place.target, times, {"a": [value] * 6}))
        flush(place)
    monkeypatch.setattr(gaps, "_CELLS_A_PART", 1)
    place.pool.insert_tablet(Tablet(place.target, times, {"b": [7.0] * 6}))
    assert place.read("a", "b") == [(time, 2.0, 7.0) for time in times]


def test_an_old_server_gets_the_same(old_place):
    store_and_correct(old_place)
    old_place.pool.insert_record(old_place.target, RowRecord(OLD, {"b": 7.0}))
    assert old_place.read("a", "b") == [(OLD, 2.0, 7.0)]


def test_filling_does_not_undo_a_correction_of_the_same_call(place):
    store_and_correct(place)
    place.pool.insert_tablet(Tablet(place.target, [OLD, OLD], {"a": [3.0, None], "b": [None, 7.0]}))
    assert place.read("a", "b") == [(OLD, 3.0, 7.0)]
    place.pool.insert_tablets(Tablet(place.target, [OLD], {name: [4.0]}) for name in "ab")
    assert place.read("a", "b") == [(OLD, 4.0, 4.0)]


def test_filling_does_not_undo_a_correction_from_another_thread(place, monkeypatch):
    store_and_correct(place)
    correction = RowRecord(OLD, {"a": 3.0, "b": 7.0})
    other = threading.Thread(target=place.pool.insert_record, args=[place.target, correction])
    stored_cells = gaps.stored_cells

    def read_and_let_the_other_write(*args):
        stored = stored_cells(*args)
        other.start()
        other.join(0.3)
        return stored

    monkeypatch.setattr(gaps, "stored_cells", read_and_let_the_other_write)
    place.pool.insert_record(place.target, RowRecord(OLD, {"b": 7.0}))
    other.join()
    assert place.read("a", "b") == [(OLD, 3.0, 7.0)]


def test_a_write_through_an_alias_is_filled_and_not_undone(tree_pool, device):
    tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(a(also) DOUBLE, b DOUBLE)")
    for value in (1.0, 2.0):
        tree_pool.insert_tablet(Tablet(device, [OLD, OLD + 1], {"a": [value] * 2, "b": [value] * 2}))
        tree_pool.execute("FLUSH root.test")
    tree_pool.insert_tablet(Tablet(device, [OLD, OLD + 1], {"also": [3.0, None]}))
    assert [row[1:] for row in tree_pool.query(f"SELECT a, b FROM {device}")] == [(3.0, 2.0), (2.0, 2.0)]


def test_a_user_who_may_not_write_or_read_the_other_fields_still_writes(place, user):
    place.pool.insert_record(place.target, RowRecord(OLD, {"a": 1.0, "b": 1.0}))
    grants = [f"READ_DATA ON {place.target}.a", f"WRITE_DATA ON {place.target}.b"]
    for grant in [f"INSERT ON test.{place.target}"] if place.is_table else grants:
        place.pool.execute(f"GRANT {grant} TO USER {user['username']}")
    with place.other_pool(**user) as pool:
        pool.insert_record(place.target, RowRecord(OLD, {"b": 7.0}))
    assert place.read("a", "b") == [(OLD, 1.0, 7.0)]


@pytest.mark.parametrize("devices", [2, 12])
@pytest.mark.parametrize("is_root", [True, False])
def test_only_gaps_in_stored_rows_are_read(place, user, reads, devices, is_root):
    def tablet(start, **columns):
        columns = {name: np.full(devices, value) for name, value in columns.items()}
        return Tablet(place.target, [start] * devices, columns, tags={"k": np.arange(devices)})

    grant = "ALL ON DATABASE test" if place.is_table else f"WRITE_DATA ON {place.target}.**"
    place.pool.execute(f"GRANT {grant} TO USER {user['username']}")
    place.pool.insert_tablet(tablet(OLD, a=1.0, b=1.0))
    now = int(time.time() * 1000)
    with place.other_pool(**{} if is_root else user) as pool:
        pool.insert_tablet(tablet(OLD - 1, a=1.0))  # before all stored rows
        pool.insert_tablet(tablet(OLD, a=2.0, b=2.0))  # complete
        pool.insert_tablet(tablet(OLD + 1, a=1.0))  # after them
        pool.insert_tablet(tablet(now, a=1.0))
        pool.insert_tablet(tablet(now, b=1.0))  # live
        assert reads == []
        pool.insert_tablet(tablet(OLD, b=3.0))
        assert reads == [devices]


def test_a_stream_into_an_empty_range_asks_once(place, reads, monkeypatch):
    place.create(a="DOUBLE", b="DOUBLE")
    questions, query = [], introspect.query
    monkeypatch.setattr(burst, "_PAUSE_SECONDS", 60)
    monkeypatch.setattr(
        introspect, "query", lambda *args, **kw: questions.append(args[1]) or query(*args, **kw)
    )
    for row in range(20):
        place.pool.insert_record(place.target, RowRecord(OLD + row, {"a": 1.0}))
    assert (reads, sum(">=" in sql for sql in questions)) == ([], 1)


def test_threads_that_fill_and_threads_that_hold_sessions_do_not_block_each_other(place):
    def write(pool, name):
        for value in range(8):
            pool.insert_record(place.target, RowRecord(OLD, {name: float(value)}))
            pool.insert_records([(place.target, RowRecord(OLD, {name: value + 0.5}))])

    with place.other_pool(wait_timeout=10) as pool, ThreadPoolExecutor(4) as threads:
        list(threads.map(write, [pool] * 4, "abcd"))
    assert place.read(*"abcd") == [(OLD, 7.5, 7.5, 7.5, 7.5)]


@pytest.mark.slow
def test_filling_does_not_undo_a_correction_that_a_crash_has_taken(crash_server):
    with SessionPool(crash_server.url) as pool:
        pool.insert_records([("root.gaps.d", RowRecord(OLD, {"a": 1.0, "b": 1.0}))])
        pool.execute("FLUSH")
        pool.client.checkpointer._look = lambda: True  # Only the filling may notice the restart.
        pool.insert_record("root.gaps.d", RowRecord(OLD, {"a": 2.0, "b": 2.0}))
        crash_server.nodes[0].kill()
        crash_server.start()
        pool.insert_record("root.gaps.d", RowRecord(OLD, {"b": 7.0}))
        assert [row[1:] for row in pool.query("SELECT a, b FROM root.gaps.d")] == [(2.0, 7.0)]


def test_a_large_write_in_any_order_reads_none_of_its_own_rows(place, reads):
    times = OLD + np.random.default_rng(0).permutation(400)
    client = place.pool.client
    with Load(client, window_bytes=1) as load:
        for block in np.split(times, 4):
            columns = {"a": np.ones(100), "b": np.where(block % 2, 1.0, np.nan)}
            batches = [client.to_batch(Tablet(place.target, block, columns))]
            load.add(batches, rows=100, again=batches.copy)
    assert (reads, len(place.read("a"))) == ([], 400)
