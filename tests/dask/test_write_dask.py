import logging
import os
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import cloudpickle
import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from iotpool import DataError, PoolClosed, RowRecord, SessionPool, WriteError
from iotpool.dask import SharedPool, write_dask
from iotpool.dask import shared as shared_module
from tests.support.mock_server import wait_for

EXAMPLE = Path(__file__).parents[2] / "examples" / "import_with_dask.py"


def of_partitions(*frames):
    """Partitions exactly as given, whose dtypes need not agree."""
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_delayed(
            [dask.delayed(frame) for frame in frames], meta=frames[0][:0], verify_meta=False
        )


def fleet(rows, devices=5):
    numbers = np.arange(rows)
    return pd.DataFrame(
        {"time": numbers // devices, "pump": [f"p{n % devices}" for n in numbers], "n": numbers}
    )


def stored(pool, sql):
    return list(pool.query(sql).rows(ticks=True))


def test_both_models_get_every_row_and_the_reports_add_up(workers, tree_pool, table_pool, device, table):
    frame = dd.from_pandas(fleet(3000).sample(frac=1, random_state=0, ignore_index=True), npartitions=6)
    for pool, target, total in [
        (tree_pool, device, f"select count(n), sum(n) from {device}.* group by level=1"),
        (table_pool, table, f"select count(n), sum(n) from {table}"),
    ]:
        report = write_dask(frame, pool, target, tags=["pump"])
        assert (report.rows, report.points, report.duplicates) == (3000, 3000, 0)
        assert stored(pool, total) == [(3000, sum(range(3000)))]


def test_types_are_settled_over_all_partitions(workers, tree_pool, device):
    frame = of_partitions(
        pd.DataFrame({"time": [1], "mixed": [1], "late": [None], "small": [1]}),
        pd.DataFrame({"time": [2], "mixed": [2.5], "late": ["x"], "small": [2]}),
        pd.DataFrame({"time": [], "mixed": [], "late": [], "small": []}),
    )
    write_dask(frame, tree_pool, device, types={"small": "INT32"})
    result = tree_pool.query(f"select mixed, late, small from {device}")
    assert [kind.name for kind in result.types[1:]] == ["DOUBLE", "STRING", "INT32"]
    assert list(result.rows(ticks=True)) == [(1, 1.0, None, 1), (2, 2.5, "x", 2)]


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ({"time": [5, 1], "v": [5, 2]}, r"1 \(partition 0, row 0\) and 2 \(partition 1, row 1\)"),
        ({"time": [5, None], "v": [5, 2]}, "In partition 1"),
        ({"time": [5, 6], "v": [0.5, 2.0]}, "In partition 0"),
    ],
    ids=["duplicate", "missing time", "integer too large for the settled type"],
)
def test_a_fault_anywhere_is_refused_before_anything_is_sent(workers, tree_pool, device, second, reason):
    frame = of_partitions(pd.DataFrame({"time": [1, 9], "v": [1, 2**53 + 1]}), pd.DataFrame(second))
    with pytest.raises(DataError, match=reason):
        write_dask(frame, tree_pool, device)
    assert stored(tree_pool, f"show timeseries {device}.**") == []


@pytest.mark.parametrize("pivot", [False, True])
@pytest.mark.parametrize("duplicates", ["error", "last"])
def test_duplicates_end_as_they_would_in_one_frame(workers, table_pool, table, pivot, duplicates):
    random = np.random.default_rng(7)
    whole = pd.DataFrame({"time": random.integers(0, 40, 400), "pump": random.choice(["a", "b"], 400)})
    whole["v"] = random.random(400) if duplicates == "last" else whole["time"] * 1.5
    whole.loc[::7, "v"] = None
    options = {"tags": ["pump"], "duplicates": duplicates}
    if pivot:
        whole["name"], options["pivot"] = random.choice(["x", "y"], 400), ("name", "v")
    else:
        whole["w"] = whole["v"].shift(1) if duplicates == "last" else 1.0
    expected = table_pool.write_frame(whole, f"{table}_whole", **options)
    report = write_dask(dd.from_pandas(whole, npartitions=4), table_pool, table, **options)
    sql = f"select time, pump, {'x, y' if pivot else 'v, w'} from {{}} order by time, pump"
    assert stored(table_pool, sql.format(table)) == stored(table_pool, sql.format(f"{table}_whole"))
    assert (report.rows, report.points) == (expected.rows, expected.points)
    assert (report.duplicates > 0) == (duplicates == "last")


def test_a_target_never_replaces_two_devices_of_different_partitions(workers, tree_pool, device):
    parts = [pd.DataFrame({"time": [time], "path": f"{device}.d{time}.v", "value": 1}) for time in (1, 2)]
    with pytest.raises(DataError, match="several devices"):
        write_dask(of_partitions(*parts), tree_pool, f"{device}.c", pivot=("path", "value"))


def test_partitions_that_load_files_race_to_make_the_database(workers, iotdb_server, table):
    frame = dd.from_pandas(fleet(4000).assign(model="m"), npartitions=4)
    with SessionPool(iotdb_server.url, database=table, pool_size=1) as pool:
        report = write_dask(frame, pool, "t", tags="pump", attributes="model", method="tsfile")
        assert (report.points, report.method, report.durable) == (4000, "tsfile", True)
        assert stored(pool, "select count(model), sum(n) from t") == [(4000, sum(range(4000)))]
        pool.execute(f"drop database {table}")


def test_a_task_that_outlives_the_write_gets_no_pool(tree_pool):
    with SharedPool(tree_pool) as shared:
        assert shared.get() is tree_pool
    with pytest.raises(PoolClosed):
        shared.get()


def test_tags_keep_the_order_that_the_pool_first_saw(workers, tree_pool, device):
    tree_pool.insert_record(device, RowRecord(1, {"v": 1}, tags={"site": "s", "pump": "p"}))
    frame = dd.from_pandas(pd.DataFrame({"time": [2], "pump": ["p"], "site": ["s"], "v": [2]}))
    write_dask(frame, tree_pool, device, tags=["pump", "site"])
    assert stored(tree_pool, f"select v from {device}.s.p") == [(1, 1), (2, 2)]


def test_a_worker_opens_one_pool_and_it_is_closed_afterwards(workers, proxy, device):
    url = proxy.url
    frame = dd.from_pandas(fleet(600), npartitions=12)
    write_dask(frame, lambda: SessionPool(url, pool_size=1, discover=False), device, tags=["pump"])
    assert 1 <= proxy.accepted <= 2
    wait_for(lambda: proxy.open_connections == 0)


def test_threads_use_the_pool_itself_and_leave_it_open(tree_pool, device):
    with dask.config.set(scheduler="threads"):
        assert (
            write_dask(dd.from_pandas(fleet(100), npartitions=3), tree_pool, device, tags=["pump"]).rows
            == 100
        )
    assert stored(tree_pool, f"select count(n) from {device}.p0") == [(20,)]


def test_the_password_is_in_no_log_key_or_error(workers, tree_pool, iotdb_server, device, caplog, capfd):
    name, password = device.rpartition(".")[2], "Very-secret-77"
    tree_pool.execute(f"create user {name} ?", [password])
    caplog.set_level(logging.DEBUG)
    try:
        with SessionPool(iotdb_server.url, username=name, password=password) as pool:
            with pytest.raises(Exception, match="803") as refusal:
                write_dask(dd.from_pandas(fleet(10)), pool, device, tags=["pump"])
            with SharedPool(pool) as shared:
                shown = [shared, vars(shared), refusal.getrepr(funcargs=False, style="native"), caplog.text]
    finally:
        tree_pool.execute(f"drop user {name}")
    shown += [workers.get_worker_logs(), workers.get_scheduler_logs(), capfd.readouterr()]
    assert "Compute Failed" in str(shown)
    assert password not in str(shown)


def test_the_password_is_in_no_task_and_leaves_the_workers_at_the_end(workers, iotdb_server):
    def known():
        return list(shared_module._passwords.values())

    with (
        SessionPool(iotdb_server.url, password="Very-secret-77", min_size=0) as pool,
        SharedPool(pool) as shared,
    ):
        assert b"Very-secret" not in cloudpickle.dumps(shared)
        assert list(workers.run(known).values()) == [["Very-secret-77"]] * 2
    assert list(workers.run(known).values()) == [[], []]


@pytest.mark.slow
def test_the_scheduler_of_local_processes_gets_the_password_too(tree_pool, device):
    with dask.config.set(scheduler="processes", num_workers=1):
        assert write_dask(dd.from_pandas(fleet(10)), tree_pool, device, tags="pump").points == 10


def test_what_a_workers_pool_reports_as_it_closes_reaches_the_caller(workers):
    def open_pool():
        return Mock(close=Mock(side_effect=WriteError("rows were lost")))

    with pytest.raises(WriteError, match="rows were lost"), SharedPool(open_pool) as shared:
        workers.submit(lambda: shared.get() and None).result()


def test_what_cannot_travel_is_refused(iotdb_server):
    with (
        SessionPool(iotdb_server.url, min_size=0, ssl=ssl.create_default_context()) as pool,
        pytest.raises(TypeError, match="function that opens"),
    ):
        SharedPool(pool)


def test_killing_a_worker_in_mid_write_loses_no_row(workers, proxy, table_pool, table):
    frame = dd.from_pandas(fleet(40_000), npartitions=8)
    before = set(workers.run(os.getpid).values())
    with SessionPool(proxy.url, database="test", discover=False) as pool, ThreadPoolExecutor(1) as background:
        # The checks send a few kilobytes, and the inserts several hundred.
        stalled = proxy.requests.stall_after(200_000)
        writing = background.submit(write_dask, frame, pool, table, tags=["pump"], method="tablets")
        assert stalled.wait(120)
        for victim in before:
            os.kill(victim, signal.SIGKILL)
        proxy.resume()
        report = writing.result(200)
    assert before.isdisjoint(workers.run(os.getpid).values())
    assert report.rows == 40_000
    assert stored(table_pool, f"select count(n), sum(n) from {table}") == [(40_000, sum(range(40_000)))]


def test_the_example_imports_files_on_workers(workers, iotdb_server, tree_pool, device, tmp_path):
    frame = fleet(300).assign(time=lambda rows: rows["time"] + 1_714_521_600_000)
    for number in range(3):
        frame[number * 100 : number * 100 + 100].to_csv(tmp_path / f"{number}.csv", index=False)
    url = iotdb_server.url
    workers.wait_for_workers(2)  # One that an earlier test has killed may still be starting.
    workers.run(lambda: os.environ.update(IOTDB_URL=url))
    options = ["--to", device, "--tags", "pump", "--scheduler", workers.scheduler.address]
    output = subprocess.check_output([sys.executable, EXAMPLE, *options, *tmp_path.glob("*.csv")], text=True)
    assert output.count("100 rows stored, 0 rejected") == 3
    assert stored(tree_pool, f"select count(n), sum(n) from {device}.* group by level=1") == [
        (300, sum(range(300)))
    ]
