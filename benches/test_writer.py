"""Rows that arrive one by one: the writer and lists of records, one call's cost, and a row's delay."""

import threading
import time

import numpy as np
import pytest
from iotdb.Session import Session
from iotdb.utils.IoTDBConstants import TSDataType

import iotpool
from benches import ways
from benches.harness import sized, tables, works
from benches.harness.meters import Sample
from benches.harness.results import JAVA, PYTHON
from iotpool.local.folder import free_port
from iotpool.writer import NotDrained


@pytest.mark.parametrize(("name", "goal"), [("records", 2), ("records of 10000 devices", 1.2)])
def test_a_million_rows(bench, name, goal):
    """Java gets lists of 10,000 records, on two threads."""
    timings = bench.write(works.get(name).named(name, new_series=True), {"write": ways.write}, peers=[JAVA])
    bench.goal(f"the writer, {name}: times as fast as Java", tables.lead(timings), at_least=goal)


@pytest.mark.parametrize("model", works.MODELS)
def test_other_ways_with_rows(bench, model):
    work = works.get("records", model, 100_000).named("records in lists of 1,000", list_rows=1000)
    ours = {"insert_records": ways.insert_records, "write": ways.write, "appender": ways.appender}
    timings = bench.write(work, ours | {"write, with a spool": ways.write_with_a_spool}, peers=[PYTHON])
    gain = timings[PYTHON].acknowledged / timings["insert_records"].acknowledged
    bench.goal(f"insert_records, {model}: times as fast as official Python", gain, at_least=1)


@pytest.mark.parametrize("model", works.MODELS)
def test_the_first_thousand_rows(bench, model):
    """On a new pool, which has yet to look the series up."""
    work = works.get("records", model, 1000).named("a pool's first rows")
    ours = {"write": ways.write, "insert_records": ways.insert_records}
    timings = bench.write(work, ours, peers=[PYTHON], rounds=sized(7, 1), warm_up=False)
    ratio = timings["write"].acknowledged / timings["insert_records"].acknowledged
    bench.goal(f"a writer's first 1,000 rows, {model}: times the time of insert_records", ratio, at_most=1.2)


def test_one_call(bench):
    """The calling thread alone: no server is in reach, and the budget holds all rows."""
    calls = sized(200_000, 1000)
    fields = {f"s{number}": number + 0.5 for number in range(10)}
    values, types = list(fields.values()), [TSDataType.DOUBLE] * 10
    times = range(1_700_000_000_000, 1_700_000_000_000 + calls)

    def ours(run):
        with iotpool.SessionPool(f"127.0.0.1:{free_port()}", min_size=0, time_unit="ms") as pool:
            writer = pool.writer()
            with run.timed():
                for tick in times:
                    writer.write("root.plant.pump1", tick, fields)
            with pytest.raises(NotDrained) as unsent:
                writer.close(0)
        assert unsent.value.count == calls

    def theirs(run):
        with run.timed():
            for _ in times:
                encoded = Session.value_to_bytes(types, values)
        assert len(encoded) == 90

    ways = {"write": ours, "official value_to_bytes": theirs}
    timings = bench.compare("one row of 10 floats, in the calling thread", ways, count=calls, unit="row")
    share = timings["write"].acknowledged / timings["official value_to_bytes"].acknowledged
    bench.goal("one write: share of official value_to_bytes", share, at_most=0.2)


def delays(run, pause):
    """For a sample of rows, the seconds from `write` until as many rows were stored, to a millisecond."""
    rows, written, stored = run.rows, [], []
    step = 1 if pause else 500
    with run.pool() as pool, pool.writer() as writer:

        def watch():
            while not stored or stored[-1][0] < len(rows):
                time.sleep(0.001)
                stored.append((writer.stats().stored, time.perf_counter()))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        for first in range(0, len(rows), step):
            written.append((first, time.perf_counter()))
            for row in rows[first : first + step]:
                writer.write(*row)
            if pause:
                time.sleep(pause)
        watcher.join(60)
    (numbers, starts), (counts, ends) = np.array(written).T, np.array(stored).T
    return ends[np.searchsorted(counts, numbers, side="right")] - starts


@pytest.mark.parametrize(("load", "rows", "pause"), [("a trickle", 500, 0.003), ("full load", 300_000, 0)])
def test_delay(bench, load, rows, pause):
    run = bench.place(works.get("records", "tree", rows))
    measured = delays(run, pause)
    bench.check(run)

    def percentile(share):
        return lambda run: setattr(run, "sample", Sample(float(np.percentile(measured, share)), 0))

    ways = {"median": percentile(50), "99th percentile": percentile(99)}
    bench.compare(
        f"from write to acknowledged, at {load}", ways, count=1, unit="row", rounds=1, warm_up=False
    )
