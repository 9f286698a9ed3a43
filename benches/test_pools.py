"""Borrowing by itself: uncontended, contended, and through a group."""

import queue
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from iotdb.SessionPool import PoolConfig, SessionPool

from benches.harness import sized
from benches.harness.results import PYTHON
from iotpool import Pool, PoolGroup, TcpPool
from tests.support.pools import EchoServer

BORROWS = sized(200_000, 2000)
HOLDS, HOLD_SECONDS = sized(1600, 64), 0.0005


def official_pool(url, size):
    host, port = url.rsplit(":", 1)
    pool = SessionPool(PoolConfig(host, port, "root", "root", enable_redirection=False), size, 600_000)
    for session in [pool.get_session() for _ in range(size)]:
        pool.put_back(session)
    return closing(pool)


def filled_pool():
    return Pool(object, min_size=4, max_size=4)


def group_of(servers, make_pool=filled_pool):
    group = PoolGroup()
    for number in range(servers):
        group.add(number, make_pool())
    return group


def borrowing_from(make_source):
    def way(run):
        with make_source() as source:
            with run.timed():
                for _ in range(BORROWS):
                    with source.lease():
                        pass
            assert source.stats().leases == BORROWS

    return way


def in_threads(run, count, work):
    with ThreadPoolExecutor(count) as threads, run.timed():
        return list(threads.map(work, [HOLDS // count] * count))


def test_uncontended(bench, bench_server):
    def official(run):
        with official_pool(bench_server.url, 4) as pool, run.timed():
            for _ in range(BORROWS):
                pool.put_back(pool.get_session())

    def simple_queue(run):
        idle = queue.SimpleQueue()
        idle.put(object())
        with run.timed():
            for _ in range(BORROWS):
                idle.put(idle.get())
        assert idle.qsize() == 1

    with EchoServer() as server:
        ways = {
            "Pool": borrowing_from(filled_pool),
            "PoolGroup of 3": borrowing_from(lambda: group_of(3)),
            "PoolGroup of 30": borrowing_from(lambda: group_of(30)),
            "TcpPool, which checks the socket": borrowing_from(lambda: TcpPool(server.url, min_size=4)),
            "queue.SimpleQueue": simple_queue,
            PYTHON: official,
        }
        timings = bench.compare("borrow and return", ways, count=BORROWS, unit="borrow")
    ours = timings["Pool"].rate
    bench.goal("borrow and return: times official Python's speed", ours / timings[PYTHON].rate, at_least=10)
    bench.goal(
        "a lease from a group of 3: times a plain one", ours / timings["PoolGroup of 3"].rate, at_most=3
    )


@pytest.mark.slow
def test_contended(bench, bench_server):
    def ours(run):
        def hold(count):
            for _ in range(count):
                with pool.lease():
                    time.sleep(HOLD_SECONDS)

        with filled_pool() as pool:
            in_threads(run, 16, hold)
            assert pool.stats().leases == HOLDS

    def unshared(run):
        in_threads(run, 4, lambda count: [time.sleep(HOLD_SECONDS) for _ in range(count)])

    def official(run):
        def hold(count):
            for _ in range(count):
                session = pool.get_session()
                time.sleep(HOLD_SECONDS)
                pool.put_back(session)

        with official_pool(bench_server.url, 4) as pool:
            in_threads(run, 16, hold)

    ways = {"Pool": ours, "4 threads with a session each": unshared} | sized({PYTHON: official}, {})
    title = "16 threads on 4 sessions, holding each for 0.5 ms"
    timings = bench.compare(title, ways, count=HOLDS, unit="hold", warm_up=False)
    ratio = timings["Pool"].acknowledged / timings["4 threads with a session each"].acknowledged
    bench.goal("16 threads on 4 sessions: times 4 threads with a session each", ratio, at_most=1.25)


def test_even_load(bench):
    unevenness = []

    def dispatch(run):
        def ask(count):
            answered_by = []
            for _ in range(count):
                lease = group.lease()
                with lease as sock:
                    sock.sendall(b"?")
                    assert sock.recv(1) == b"?"
                answered_by.append(lease.server_id)
            return Counter(answered_by)

        with ExitStack() as stack:
            pools = (TcpPool(stack.enter_context(EchoServer()).url, min_size=4) for _ in range(3))
            group = stack.enter_context(group_of(3, pools.__next__))
            shares = sum(in_threads(run, 8, ask), Counter())
        assert shares.total() == HOLDS
        unevenness.append(max(abs(shares[server] * 3 / HOLDS - 1) for server in range(3)))

    bench.compare("8 threads ask 3 equal TCP servers", {"PoolGroup": dispatch}, count=HOLDS, unit="request")
    bench.goal("group load: the largest departure from an even share", max(unevenness), at_most=0.1)
