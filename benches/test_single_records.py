"""A round trip for each record: what it costs the client, and how it scales with sessions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from iotdb.Session import Session
from iotdb.thrift.rpc.ttypes import TSInsertRecordReq

from benches.harness import official, sized, works
from benches.harness.results import LIMIT, PYTHON
from iotpool import RowRecord
from iotpool.protocol.messages import BINARY
from tests.support.proxy import ProxyProcess


def our_inserter(run, pool):
    destinations = run.destinations

    def insert(device, time, fields):
        target, tags = destinations[device]
        pool.insert_record(target, RowRecord(time, fields, tags=tags))

    return insert, run.work.dicts


def official_inserter(run, session):
    names, paths, types = run.work.fields, run.paths, official.field_types(run.work)

    def insert(device, time, values):
        session.insert_aligned_record(paths[device], time, names, types, values)

    return insert, [(*row, list(values)) for *row, values in run.work.records]


def one_by_one(run, insert, rows):
    with run.timed():
        for row in rows:
            insert(*row)


def ours(run):
    with run.pool() as pool:
        one_by_one(run, *our_inserter(run, pool))


def theirs(run):
    with official.connect(run.url) as session:
        one_by_one(run, *official_inserter(run, session))


def ready_made(run):
    """Nothing but a send and a receive for each record."""
    names, types, paths = run.work.fields, official.field_types(run.work), run.paths
    requests = [
        TSInsertRecordReq(0, paths[device], names, Session.value_to_bytes(types, values), time, True)
        for device, time, values in run.work.records
    ]
    frames = [(BINARY.encode_call("insertRecord", request), 60, 2**20) for request in requests]
    with run.pool(pool_size=1) as pool, pool.client.executor.dedicated() as connection:
        one_by_one(run, connection.channel.exchange, frames)


@pytest.mark.parametrize("model", works.MODELS)
def test_in_a_loop(bench, model):
    """The pool has its default size."""
    work = works.get("records", model, 5000).named("single records")
    peers = {PYTHON: theirs, LIMIT: ready_made} if model == "tree" else {}  # tables have no such call
    timings = bench.write(work, {"insert_record": ours} | peers, peers=(), rounds=sized(5, 1))
    if model == "tree":
        gain = timings[PYTHON].acknowledged / timings["insert_record"].acknowledged
        bench.goal("insert_record in a loop: times as fast as official Python", gain, at_least=1)


def time_sessions(bench, url, sessions, records_each, title):
    """Each thread writes the records of one device."""
    every_device = works.get("records", "tree", 100 * records_each)
    work = replace(every_device, table=every_device.table.filter(every_device.devices[1] < sessions))

    def way(open_inserters):
        def turn(run):
            place = bench.place(work)
            place.url = url
            start = threading.Barrier(sessions + 1, timeout=60)

            def write(device, insert, rows):
                rows = [row for row in rows if row[0] == device]
                insert(device, works.START - 1, rows[0][2])  # a first use may look the schema up
                start.wait()
                start.wait()
                for row in rows:
                    insert(*row)

            with ExitStack() as stack, ThreadPoolExecutor(sessions) as threads:
                jobs = [
                    threads.submit(write, device, *inserter)
                    for device, inserter in enumerate(open_inserters(place, stack))
                ]
                start.wait()
                with run.timed():
                    start.wait()
                    for job in jobs:
                        job.result()
            bench.check(place)

        return turn

    def shared_pool(place, stack):
        return [our_inserter(place, stack.enter_context(place.pool(pool_size=sessions)))] * sessions

    def own_sessions(place, stack):
        with ThreadPoolExecutor(sessions) as threads:
            opened = list(threads.map(official.connect, [url] * sessions))
        return [official_inserter(place, stack.enter_context(session)) for session in opened]

    ways = {"insert_record": way(shared_pool), PYTHON: way(own_sessions)}
    return bench.compare(
        title, ways, count=work.rows, unit="record", rounds=sized(2, 1), warm_up=False, server=True
    )


@pytest.mark.parametrize("delay", [0, 36])
def test_scaling(bench, bench_server, delay):
    rates = {}
    with ProxyProcess(bench_server.url, round_trip=delay / 1000) as proxy:
        for sessions in sized([1, 4, 16, 32], [1, 32]):
            title = f"single records, {delay} ms round trip, {sessions} session{'s' * (sessions > 1)}"
            url, records_each = (
                (proxy.url, sized(10, 2)) if delay else (bench_server.url, sized(1600, 64) // sessions)
            )
            rates[sessions] = time_sessions(bench, url, sessions, records_each, title)["insert_record"].rate
    if delay:
        bench.goal("insert_record over 36 ms: 32 sessions against 1", rates[32] / rates[1], at_least=30)
