"""Three real DataNodes with two replicas."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from iotpool import AsyncSessionPool, RowRecord, ServerError, SessionPool, Tablet
from iotpool.cluster import routing
from iotpool.importer import import_files
from iotpool.protocol.connection import Connection
from tests.support.mock_server import wait_for
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name, quick_server
from tests.support.users import new_user

DEVICES = 20
START = 1_700_000_000_000

models = pytest.mark.parametrize("database", [None, "test"], ids=["tree", "table"])


def fresh_target(database):
    return fresh_name("t") if database else f"root.test.{fresh_name('d')}"


def fleet(rows, first=0):
    numbers = np.arange(first, first + rows)
    devices = pa.array([f"d{device}" for device in range(DEVICES)]).take(numbers % DEVICES)
    return pa.table({"time": START + numbers, "device": devices, "n": numbers.astype(float)})


def records(table):
    return [
        RowRecord(row["time"], {"n": row["n"]}, tags={"device": row["device"]}) for row in table.to_pylist()
    ]


def assert_stored(pool, target, rows, factor=1):
    """Replicas trail their leader, so it asks until the answer is right."""
    source = target if pool.client.table_model else f"{target}.* GROUP BY LEVEL = 0"
    expected, seen = (rows, factor * rows * (rows - 1) / 2), []

    def is_right():
        with suppress(ServerError):
            seen[:] = pool.query(f"SELECT count(n), sum(n) FROM {source}")
        return seen == [expected]

    with suppress(AssertionError):
        wait_for(is_right)
    assert seen == [expected]


def open_whole(cluster, **options):
    """A pool that was given one node, once it has found all."""
    pool = SessionPool(cluster.url, **options)
    wait_for(lambda: len(pool.client.executor.reachable_nodes()) == 3)
    return pool


@pytest.fixture
def answers(monkeypatch):
    """The node and the status of every insert request."""
    answers, insert = [], Connection.insert

    def record(connection, *arguments):
        status = insert(connection, *arguments)
        answers.append((str(connection.address), status))
        return status

    monkeypatch.setattr(Connection, "insert", record)
    return answers


def was_forwarded(status):
    return any(map(status.advice_for, range(status.part_count + 1)))


def by_record(pool, target, table):
    for record in records(table):
        pool.insert_record(target, record)


def by_records(pool, target, table):
    pool.insert_records((target, record) for record in records(table))


def by_tablet(pool, target, table):
    pool.insert_tablet(Tablet(target, table["time"], {"n": table["n"]}, tags={"device": table["device"]}))


def by_frame(pool, target, table, method="tablets"):
    report = pool.write_frame(table, target, time="time", tags=["device"], method=method, durable=True)
    assert report.method == method


def by_writer(pool, target, table):
    with pool.writer(max_delay=60) as writer:
        for record in records(table):
            writer.write(target, record.time, record.fields, record.tags)


@pytest.mark.slow
@models
@pytest.mark.parametrize("write", [by_record, by_records, by_tablet, by_frame, by_writer])
def test_every_write_path_follows_advice(cluster, database, write, answers, monkeypatch):
    turns, send = threading.Lock(), routing.Router.send

    def send_alone(*arguments):
        with turns:  # A leader whose sessions are all busy is rightly passed over.
            return send(*arguments)

    monkeypatch.setattr(routing.Router, "send", send_alone)
    monkeypatch.setattr(routing, "FEWEST_CELLS_TO_SPLIT", 0)
    monkeypatch.setattr("iotpool.protocol.tablets._FEW_CELLS", 0)
    target, rows = fresh_target(database), 100 if write is by_record else 5000
    with open_whole(cluster, database=database) as pool:
        for turn in range(5):  # leaders still move while a new cluster settles
            answers.clear()
            write(pool, target, fleet(rows, turn * rows))
            if not any(was_forwarded(status) for _, status in answers):
                break
        else:
            pytest.fail("writes kept going to nodes that had to forward them")
        assert answers
        assert_stored(pool, target, (turn + 1) * rows)


@pytest.mark.slow
@models
def test_async_writes_arrive(cluster, database):
    target = fresh_target(database)

    async def write():
        async with AsyncSessionPool(cluster.url, database=database) as pool:
            await asyncio.gather(*(pool.insert_record(target, record) for record in records(fleet(500))))

    asyncio.run(write())
    with SessionPool(cluster.url, database=database) as pool:
        assert_stored(pool, target, 500)


@pytest.mark.slow
@models
def test_nodes_too_small_for_a_file_get_tablets(cluster, database):
    target, table = fresh_target(database), fleet(2_000_000)
    with open_whole(cluster, database=database) as pool:
        assert pool.write_frame(table, target, time="time", tags=["device"]).method == "tablets"
        assert_stored(pool, target, len(table))


@pytest.mark.slow
def test_without_replicas_a_tsfile_is_split_among_the_nodes():
    # With a heap of 1G a node refuses every file, for lack of memory.
    with quick_server(data_nodes=3, heap="2G", settings={"data_replication_factor": 1}) as cluster:
        for database in (None, "test"):
            target = fresh_target(database)
            with open_whole(cluster, database=database) as pool:
                for first in (0, 100_000):
                    by_frame(pool, target, fleet(100_000, first), "tsfile")
                assert_stored(pool, target, 200_000)


@pytest.mark.slow
def test_discover_false_keeps_to_the_given_node(cluster, answers):
    target = fresh_target(None)
    with SessionPool(cluster.urls[1], discover=False) as pool:
        by_record(pool, target, fleet(100))
        assert_stored(pool, target, 100)
    assert {node for node, _ in answers} == {cluster.urls[1]}


@pytest.mark.slow
@models
def test_a_user_without_privileges_finds_the_nodes(cluster, database):
    with (
        SessionPool(cluster.url) as admin,
        new_user(admin) as login,
        open_whole(cluster, database=database, **login) as pool,
    ):
        assert sorted(pool.client.executor.reachable_nodes()) == sorted(cluster.urls)


def divert(monkeypatch, urls, destination):
    """As through a tunnel or Docker: these addresses lead somewhere else."""
    connect = socket.create_connection

    def diverted(address, *rest):
        return connect(destination if f"{address[0]}:{address[1]}" in urls else address, *rest)

    monkeypatch.setattr(socket, "create_connection", diverted)


@pytest.mark.slow
def test_through_a_tunnel_no_other_node_is_called(cluster, answers):
    target = fresh_target(None)
    with Proxy(cluster.url) as tunnel, SessionPool(tunnel.url) as pool:
        by_record(pool, target, fleet(100))
        assert_stored(pool, target, 100)
        assert pool.stats().max_size == 4
    assert {node for node, _ in answers} == {tunnel.url}


@pytest.mark.slow
def test_an_advertised_address_that_never_answers_delays_no_write(cluster, monkeypatch):
    target = fresh_target(None)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        divert(monkeypatch, cluster.urls[1:], silent.getsockname())
        with SessionPool(cluster.url) as pool:
            by_record(pool, target, fleet(100))
            assert_stored(pool, target, 100)
            assert pool.stats().waits == 0


def kill_a_leader(cluster, answers, after):
    """Kills the node that has answered the latest insert, once there have been `after`."""
    wait_for(lambda: len(answers) >= after, timeout=120)
    node = cluster.nodes[cluster.urls.index(answers[-1][0])]
    node.kill()
    return node


@pytest.mark.parametrize(
    "database", [None, pytest.param("test", marks=pytest.mark.slow)], ids=["tree", "table"]
)
def test_a_writer_outlives_a_killed_node_and_takes_it_back(cluster, database, answers):
    """Each point is written twice, so the sum also shows that the later write won."""
    target, rows, done = fresh_target(database), 0, threading.Event()

    def kill_and_restart():
        try:
            node = kill_a_leader(cluster, answers, after=40)
            so_far = len(answers)
            wait_for(lambda: len(answers) > so_far + 40, timeout=120)
            node.start()
            wait_for(lambda: len(pool.client.executor.reachable_nodes()) == 3)
        finally:
            done.set()

    with open_whole(cluster, database=database) as pool, ThreadPoolExecutor() as threads:
        with pool.writer() as writer:
            killer = threads.submit(kill_and_restart)
            while not done.is_set():
                for factor in (1, 2):
                    for record in records(fleet(100, rows)):
                        writer.write(target, record.time, {"n": factor * record.fields["n"]}, record.tags)
                    done.wait(0.06)
                rows += 100
        killer.result()
        assert (writer.stats().stored, writer.stats().failed) == (2 * rows, 0)
        assert_stored(pool, target, rows, factor=2)


@pytest.mark.slow
@models
def test_an_import_outlives_a_killed_node(cluster, database, tmp_path, monkeypatch):
    target, rows, requests = fresh_target(database), 600_000, []
    pyarrow.csv.write_csv(fleet(rows), tmp_path / "fleet.csv")
    exchange = Connection._exchange

    def kill_under_the_second_request(connection, how, request, timeout):
        if len(request) > 100_000:
            requests.append(len(request))
            if len(requests) == 2:
                cluster.nodes[cluster.urls.index(str(connection.address))].kill()
        return exchange(connection, how, request, timeout)

    with open_whole(cluster, database=database) as pool:
        by_tablet(pool, target, fleet(DEVICES))
        monkeypatch.setattr(Connection, "_exchange", kill_under_the_second_request)
        report = import_files(pool, tmp_path / "fleet.csv", target, time="time", tags=["device"])
        assert len(pool.client.executor.reachable_nodes()) == 2
        assert (report.rows, report.durable) == (rows, True)
        assert_stored(pool, target, rows)
