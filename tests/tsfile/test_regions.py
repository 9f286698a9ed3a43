"""Files are cut so that the server moves them into place, and does not rewrite them."""

import numpy as np
import pytest

from iotpool import DataError, SessionPool
from iotpool.protocol.connection import Connection
from iotpool.tsfile import thresholds
from tests.support.bulk import WEEK, readings
from tests.support.servers import fresh_name, quick_server

STORED = "*/data/*/data/*sequence/*db_*/*/*/*.tsfile"
UNITS = [*(f"u{number}" for number in range(58)), "it's", "\U0001f600"]


def fleet(weeks):
    rows = np.arange(len(UNITS) * 20)
    units = [UNITS[row % len(UNITS)] for row in rows]
    return readings(
        len(rows), step=weeks * WEEK // len(rows), site=["a"] * len(rows), unit=units, v=rows * 0.5
    )


@pytest.fixture(params=["tree", "table"])
def fresh(request, crash_server):
    """A pool, and a target in a database that has no region yet."""
    name = fresh_name("db")
    database = name if request.param == "table" else None
    with SessionPool(crash_server.url, database=database, pool_size=1) as pool:
        pool.execute(f"CREATE DATABASE {database or 'root.' + name}")
        yield pool, "t" if database else f"root.{name}.t"
        pool.execute(f"DROP DATABASE {database or 'root.' + name}")


@pytest.fixture
def eager(monkeypatch):
    """Has even a small load cut by region."""
    monkeypatch.setattr(thresholds, "asking_cost", lambda *_: 0)
    monkeypatch.setattr(thresholds, "joining_pays", lambda *_: False)


def rewritten(server, files):
    """How many of these files the server does not hold just as they were sent."""
    stored = {path.read_bytes() for path in server.folder.glob(STORED)}
    return sum(file not in stored for file in files)


def test_only_the_first_rows_are_rewritten_and_the_answers_are_kept(
    fresh, crash_server, loads, monkeypatch, eager
):
    pool, target = fresh
    frame = fleet(weeks=3)
    assert pool.write_frame(frame, target, tags=["site", "unit"], method="tsfile").points == len(frame)
    assert len(loads.files) >= 1 + 3 * 2 and rewritten(crash_server, loads.files[1:]) == 0
    source = target if target == "t" else f"{target}.*.* align by device"
    assert sorted(row[-1] for row in pool.query(f"select v from {source}")) == frame["v"].to_pylist()

    loads.files.clear()
    methods, call_many = [], Connection.call_many
    monkeypatch.setattr(Connection, "call_many", lambda *given: methods.append(given[1]) or call_many(*given))
    pool.write_frame(fleet(weeks=1), target, tags=["site", "unit"], method="tsfile")
    assert set(methods) == {"pipeTransfer"} and rewritten(crash_server, loads.files) == 0


def test_a_small_load_asks_nothing(fresh, loads):
    pool, target = fresh
    pool.write_frame(fleet(weeks=1), target, tags=["site", "unit"], method="tsfile")
    assert len(loads.files) == 1


def test_a_large_device_gets_its_own_file_without_a_question(fresh, crash_server, loads, monkeypatch):
    pool, target = fresh
    monkeypatch.setattr(thresholds, "CELLS_FOR_OWN_FILE", 100)
    frame = readings(400, unit=UNITS[:4] * 100, v=np.arange(400.0))
    pool.write_frame(frame, target, tags="unit", method="tsfile")
    assert len(loads.files) == 4 and rewritten(crash_server, loads.files) == 0


def test_a_file_spans_no_more_partitions_than_the_server_splits(fresh, crash_server, loads):
    """It would turn the others into inserts, which a crash can take."""
    pool, target = fresh
    pool.write_frame(fleet(weeks=20), target, tags=["site", "unit"], method="tsfile")
    stored = list(crash_server.folder.glob(STORED))
    assert len(loads.files) == 2 and len({path.parent for path in stored}) >= 2 * 20
    assert all(path.read_bytes().endswith(b"TsFile") for path in stored)


@pytest.mark.slow
def test_a_file_goes_to_the_node_that_holds_its_region(loads, eager):
    with quick_server(heap="2G", data_nodes=2, settings={"data_replication_factor": 1}) as server:
        for database, target in ((None, "root.db_a.t"), ("db_b", "t")):
            loads.files.clear()
            with SessionPool(server.urls, database=database, pool_size=1) as pool:
                pool.write_frame(fleet(weeks=3), target, tags=["site", "unit"], method="tsfile")
            assert len(loads.files) >= 1 + 3 * 2 and rewritten(server, loads.files[1:]) == 0


@pytest.mark.slow
def test_a_cluster_with_replicas_takes_files_only_for_new_devices():
    def write(pool, target, units):
        frame = readings(len(units), unit=list(units), v=np.ones(len(units)))
        return pool.write_frame(frame, target, tags="unit", method="tsfile")

    with quick_server(heap="2G", data_nodes=2) as server:
        for database, target in ((None, "root.db_a.t"), ("db_b", "t")):
            with SessionPool(server.urls, database=database, pool_size=1) as pool:
                write(pool, target, "ab")
                write(pool, target, "c")
                with pytest.raises(DataError, match="an earlier write"):
                    write(pool, target, "db")
                source = target if database else f"{target}.* align by device"
                assert len(list(pool.query(f"select v from {source}"))) == 3
                pool.execute(f"DROP TABLE {target}" if database else f"DELETE TIMESERIES {target}.**")
                with pytest.raises(DataError, match="a deletion"):
                    write(pool, target, "a")
