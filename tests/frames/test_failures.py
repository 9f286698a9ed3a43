import logging
import pickle
import sys
import time
import tracemalloc
from functools import partial
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from iotpool import AuthError, Error, OutcomeUnknown, PartialWrite, SessionPool
from iotpool.frame import write, write_frame
from iotpool.ingest import unflushed
from iotpool.load import engine
from tests.support.mock_server import wait_for

ROWS = 600_000
SIZES = [(engine, "WINDOW_BYTES"), (write, "STREAM_BYTES"), (write, "PIECE_BYTES"), (unflushed, "LOG_BYTES")]


def long_frame(rows=ROWS):
    return pd.DataFrame({"time": np.arange(rows), "v": np.random.default_rng(1).integers(0, 2**40, rows)})


def count(pool, target):
    return sum(row[0] for row in pool.query(f"SELECT count(v) FROM {target}"))


def test_an_error_midway_says_what_is_stored_and_writing_again_mends_it(place, proxy):
    def cut_off(report):
        proxy.refuse()
        proxy.cut()

    options = {"database": place.database, "discover": False, "retry_timeout": 0.2, "wait_timeout": 0.2}
    options["durable"] = False  # or closing the pool would wait for the server too
    with SessionPool(proxy.url, pool_size=1, **options) as pool, pytest.raises(Error) as caught:
        pool.write_frame(long_frame(), place.target, method="tablets", progress=cut_off)
    report = pickle.loads(pickle.dumps(caught.value)).report
    assert 0 < report.rows == report.points <= count(place.pool, place.target) < ROWS
    assert f"{report.rows:,} rows and {report.rows:,} points are known to be stored" in str(caught.value)
    place.pool.write_frame(long_frame(), place.target, method="tablets")
    assert count(place.pool, place.target) == ROWS


def test_a_cut_connection_costs_no_row_and_counts_none_twice(place, proxy):
    with SessionPool(proxy.url, database=place.database, discover=False) as pool:
        cut = proxy.requests.cut_after(3_000_000)
        report = pool.write_frame(long_frame(), place.target, method="tablets", durable=True)
    assert cut.is_set()
    assert (report.rows, report.points, report.durable) == (ROWS, ROWS, True)
    assert count(place.pool, place.target) == ROWS


def test_progress_can_stop_a_write(tree_pool, device):
    def stop(report):
        raise InterruptedError

    with pytest.raises(InterruptedError) as caught:
        tree_pool.write_frame(long_frame(3_000_000), device, method="tablets", progress=stop)
    assert caught.value.report.rows == count(tree_pool, device) < 3_000_000


def test_the_bar_ends_at_all_rows(tree_pool, device, capsys):
    tree_pool.write_frame(long_frame(1234), device, progress=True)
    printed = capsys.readouterr()
    assert ("100% 1,234 rows" in printed.err, printed.out) == (True, "")


def test_expired_rows_are_reported_and_the_live_ones_stored(table_pool, table):
    table_pool.execute(f"CREATE TABLE {table} (v INT64 FIELD) WITH (TTL = 3600000)")
    frame = pd.DataFrame({"time": [1, int(time.time() * 1000), 2], "v": 1})
    with pytest.raises(PartialWrite, match="All other values were stored") as caught:
        table_pool.write_frame(frame, table)
    assert (caught.value.code, caught.value.report.rows, caught.value.report.points) == (607, 1, 1)


def test_a_user_who_may_only_write_succeeds_but_cannot_be_promised_durability(place, user):
    frame = pd.DataFrame({"time": [1, 2], "v": [1, 2]})
    place.create(v="DOUBLE")
    with place.other_pool(**user) as pool, pytest.raises(AuthError) as caught:
        pool.write_frame(frame, place.target)
    assert caught.value.report.rows == 0
    right = "INSERT ON test." + place.target if place.is_table else f"WRITE_DATA ON {place.target}.**"
    place.pool.execute(f"GRANT {right} TO USER {user['username']}")
    with place.other_pool(**user) as pool:
        with pytest.raises(AuthError, match="FLUSH"):
            pool.write_frame(frame, place.target, durable=True)
        assert place.read("v") == []
        assert not write_frame(pool.client, frame, place.target, durable="if_allowed").durable
    assert place.read("v") == [(1, 1), (2, 2)]


def test_the_schema_of_a_fleet_costs_one_query(place, caplog):
    frame = pd.DataFrame({"time": int(time.time() * 1000), "unit": np.arange(200), "v": 1})
    place.pool.write_frame(frame, place.target, tags="unit")
    with place.other_pool() as pool, caplog.at_level(logging.DEBUG, "iotpool"):
        pool.write_frame(frame, place.target, tags="unit")
        assert sum("executeStatement" in record.message for record in caplog.records) == 1


@pytest.mark.parametrize("kind", ["frame", "stream"])
def test_extra_memory_is_a_few_batches(iotdb_server, device, monkeypatch, kind):
    for module, name in SIZES:
        monkeypatch.setattr(module, name, 2**19)
    # Unsigned integers must be converted, which a whole frame would pay for with a copy.
    frame = pd.DataFrame(np.ones((200_000, 10), np.uint64)).add_prefix("v").rename_axis("time")
    size = frame.memory_usage().sum()
    given = frame if kind == "frame" else pa.table(frame.reset_index()).to_reader(1000)
    tracemalloc.start()
    try:
        with SessionPool(iotdb_server.url) as pool:
            report = pool.write_frame(given, device, method="tablets")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.points == 2_000_000
    assert peak < size / 3


def test_a_notebook_gets_a_bar_of_its_own(tree_pool, device, monkeypatch):
    display = Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    tree_pool.write_frame(long_frame(1234), device, progress=True)
    assert 'value="1234" max="1234"' in display.display().update.call_args.args[0]["text/html"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "durable"), [("stream", True), ("frame", False), ("large frame", False), ("stream", False)]
)
def test_a_crash_midway_loses_no_row_unnoticed(crash_server, device, monkeypatch, kind, durable):
    if kind != "frame":
        for module, name in SIZES:
            monkeypatch.setattr(module, name, 40_000)
        monkeypatch.setattr(unflushed, "LOG_BYTES", 150_000)  # a few requests, and half the frame
    frame, crashed = long_frame(20_000), []

    def crash():
        crash_server.nodes[0].kill()
        crash_server.nodes[0].start()

    def crash_once(report):
        if report.rows > 12_000 and not crashed:
            crashed.append(crash())

    options = {"pool_size": 1, "retry_timeout": 300, "wait_timeout": 300, "reconnect_interval": 0.2}
    with SessionPool(crash_server.url, durable=durable or kind == "frame", **options) as pool:
        given = pa.table(frame).to_reader(1000) if kind == "stream" else frame
        write = partial(
            pool.write_frame, given, device, method="tablets", durable=durable, progress=crash_once
        )
        if kind == "stream" and not durable:
            with pytest.raises(OutcomeUnknown, match="unless the server crashed"):
                write()
            return
        report = write()
        assert (report.rows, report.durable, len(crashed)) == (20_000, durable, 1)
        if durable:
            crash()
        assert wait_for(lambda: count(pool, device) == 20_000)
