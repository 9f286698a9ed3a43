"""Routing, on mocks that stand for the nodes of a cluster."""

from collections import Counter

import numpy as np
import pytest

from iotpool import ConnectError, RowRecord, SessionPool, Tablet
from iotpool.cluster import routing
from iotpool.local.folder import free_port
from tests.support.mock_server import MockServer, status, wait_for, write_one


def paths_of(insert):
    return getattr(insert, "prefixPaths", None) or [insert.prefixPath]


def leader_of(path):
    return int(path[-1]) % 2


@pytest.fixture
def nodes():
    """Each advises as a real node does, and leads the devices whose last digit has its parity."""

    def adviser(me):
        def answer(call):
            leaders = [pair[leader_of(path)] for path in paths_of(call.argument)]
            parts = [status(200, advice=None if it is me else (it.host, it.port)) for it in leaders]
            return status(400, parts=parts) if call.method == "insertTablets" else parts[0]

        return answer

    with MockServer() as even, MockServer() as odd:
        pair = even, odd
        even.default, odd.default = adviser(even), adviser(odd)
        yield pair


@pytest.fixture
def pool(nodes):
    with SessionPool([node.url for node in nodes], discover=False) as pool:
        wait_for(lambda: pool.stats().size == 8)
        yield pool


def fleet(rows, devices=10):
    tags = {"device": [f"d{row % devices}" for row in range(rows)]}
    return Tablet("root.mock", np.arange(rows), {"value": np.ones(rows)}, tags=tags)


def received(node):
    return {path for insert in node.inserts for path in paths_of(insert)}


def write_records(pool):
    for device in range(10):
        for tick in range(2):  # the first of all goes the way of a batch
            pool.insert_record("root.mock", RowRecord(tick, {"value": 1.0}, tags={"device": f"d{device}"}))


@pytest.mark.parametrize(
    "write", [write_records, lambda pool: pool.insert_tablet(fleet(20_000))], ids=["records", "tablet"]
)
def test_writes_go_where_they_were_advised_to(nodes, pool, write):
    write(pool)
    for node in nodes:
        node.calls.clear()
    write(pool)
    for parity, node in enumerate(nodes):
        assert received(node) == {f"root.mock.d{device}" for device in range(parity, 10, 2)}


def test_a_small_write_stays_one_request(nodes, pool):
    for _ in range(3):
        pool.insert_tablet(fleet(100))
    assert sum(len(node.inserts) for node in nodes) == 3


def test_advice_shifted_by_an_empty_tablet_is_not_learnt(nodes, pool):
    values = [[None], [1.0], [1.0], [1.0]]
    tablets = [Tablet(f"root.mock.d{n}", [1], {"value": cells}) for n, cells in enumerate(values)]
    learnt = pool.client.executor.cluster.leaders
    for _ in range(2):  # the first also makes the series
        learnt.clear()
        pool.insert_tablets(tablets)
    assert all(leader == nodes[leader_of(path)].url for path, leader in learnt.items())


def test_the_cache_is_bounded(pool, monkeypatch):
    monkeypatch.setattr(routing, "MOST_DEVICES", 50)
    for device in range(200):
        write_one(pool, device=f"root.mock.d{device}")
        assert len(pool.client.executor.cluster.leaders) <= 50


def test_a_dead_leader_is_left_and_later_rejoined(nodes, pool):
    even, odd = nodes
    odd.stop()
    for tick in range(5):
        write_one(pool, tick, "root.mock.d1")
    assert len(even.inserts) == 5
    odd.start()
    wait_for(lambda: write_one(pool, 9, "root.mock.d1") or odd.inserts)


def test_a_read_only_node_is_passed_over(nodes, pool):
    nodes[0].default, nodes[1].default = 600, 200
    for tick in range(4):
        write_one(pool, tick)
    assert len(nodes[1].inserts) == 4


@pytest.mark.parametrize("discover", [True, False])
def test_advice_from_a_single_node_is_ignored(discover):
    with MockServer() as single, MockServer() as other, SessionPool(single.url, discover=discover) as pool:
        single.default = status(200, advice=(other.host, other.port))
        for tick in range(5):
            write_one(pool, tick)
    assert (len(single.inserts), other.accepted) == (5, 0)


def test_a_pool_opens_while_some_given_nodes_are_down():
    down = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    with MockServer() as up, SessionPool([down[0], up.url, down[1]]) as pool:
        write_one(pool)
        assert pool.stats().size == 4
    with pytest.raises(ConnectError, match=f"{down[0]}.*{down[1]}"):
        SessionPool(down)


def test_callbacks_name_the_node(nodes):
    counts = Counter()
    with SessionPool([node.url for node in nodes], pool_size=2, on_count_change=counts.__setitem__):
        wait_for(lambda: counts == {node.url: 2 for node in nodes})
