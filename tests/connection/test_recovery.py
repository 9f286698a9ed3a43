"""Outages, hangs and interruptions cost no capacity, and never mix up replies."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from iotpool import (
    AuthError,
    ConnectError,
    OutcomeUnknown,
    PoolClosed,
    PoolTimeout,
    ServerError,
    SessionPool,
    Tablet,
)
from iotpool.local.folder import free_port
from iotpool.protocol import structs
from tests.support.mock_server import (
    HANG_UP,
    SILENCE,
    MockServer,
    cut,
    reply_frame,
    status,
    wait_for,
    write_one,
)

SLACK = 5  # seconds that a loaded machine may add to any deadline


@contextmanager
def within(seconds):
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds + SLACK


def test_writes_fail_in_time_during_an_outage_and_resume_after_it(mock):
    with SessionPool(mock.url, pool_size=2, wait_timeout=0.3) as pool:
        write_one(pool)
        mock.stop()
        wait_for(lambda: not mock.open_connections)
        for _ in range(10):
            with within(0.3), pytest.raises(PoolTimeout, match="refused"):
                write_one(pool)
        assert not pool.is_active
        mock.start()
        pool.client.executor.pool.wait_timeout = SLACK
        write_one(pool)
    assert len(mock.inserts) == 2


@pytest.mark.slow
def test_a_pool_outlives_a_real_servers_restart(crash_server, device):
    with SessionPool(crash_server.url, pool_size=2, wait_timeout=0.3) as pool:
        write_one(pool, 1, device)
        pool.execute("FLUSH")
        crash_server.nodes[0].kill()
        for _ in range(10):
            with within(0.3), pytest.raises(PoolTimeout):
                write_one(pool, 2, device)
        crash_server.nodes[0].start()
        write_one(pool, 3, device)
        assert list(pool.query(f"SELECT count(value) FROM {device}")) == [(2,)]


def test_failures_at_connect_at_login_and_in_a_block_cost_no_capacity(mock):
    log_in = mock.handlers["openSession"]
    mock.stop()
    with SessionPool(mock.url, pool_size=1, min_size=0, wait_timeout=0.05) as pool:
        for _ in range(5):
            with pytest.raises(PoolTimeout):
                pool.session()
            assert pool.stats().in_use == 0
        pool.client.executor.pool.wait_timeout = 30
        mock.handlers["openSession"] = lambda _: structs.TSOpenSessionResp(status(801))
        mock.start()
        for _ in range(5):
            with within(0), pytest.raises(AuthError):
                pool.session()
            assert pool.stats().in_use == 0
        mock.handlers["openSession"] = log_in
        for _ in range(5):
            with pytest.raises(ZeroDivisionError), pool.session():
                raise ZeroDivisionError
            assert pool.stats().in_use == 0
        write_one(pool)
        assert pool.stats().created == 1


def test_a_closed_port_fails_the_constructor_at_once():
    url = f"127.0.0.1:{free_port()}"
    with within(0), pytest.raises(ConnectError, match=url):
        SessionPool(url)


def test_a_silent_port_fails_the_constructor_in_time():
    with socket.create_server(("127.0.0.1", 0)) as silent, within(0.2), pytest.raises(ConnectError):
        SessionPool(f"127.0.0.1:{silent.getsockname()[1]}", request_timeout=0.2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
def test_the_name_is_resolved_on_every_connect(monkeypatch):
    resolve, hosts = socket.getaddrinfo, {"plant.invalid": "127.0.0.2"}
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest: resolve(hosts.get(host, host), *rest))
    with MockServer("127.0.0.2") as first, SessionPool(f"plant.invalid:{first.port}", durable=False) as pool:
        write_one(pool)
        first.stop()
        hosts["plant.invalid"] = "127.0.0.3"
        with MockServer("127.0.0.3", first.port) as second:
            write_one(pool)
    assert len(first.inserts) == len(second.inserts) == 1


def test_a_server_that_returns_with_another_precision_is_not_written_to(mock):
    with SessionPool(mock.url, wait_timeout=1) as pool:
        mock.precision = "ns"
        mock.cut()
        with pytest.raises(PoolTimeout, match="counts time in ns"):
            pool.session().execute("FLUSH")
    assert "FLUSH" not in mock.statements


def test_closing_while_borrowed_leaves_no_connection(mock):
    for _ in range(100):
        pool = SessionPool(mock.url, pool_size=2)
        with pool.session():
            pool.close()
        pool.close()
    wait_for(lambda: mock.open_connections == 0)


def test_a_forgotten_pool_closes_its_connections(mock):
    write_one(SessionPool(mock.url))

    def is_collected():
        gc.collect()
        return mock.open_connections == 0

    wait_for(is_collected)


def test_closing_wakes_waiters(mock):
    with ThreadPoolExecutor() as threads, SessionPool(mock.url, pool_size=1) as pool, pool.session():
        waiter = threads.submit(pool.execute, "FLUSH")
        wait_for(lambda: pool.stats().waiting)
        pool.close()
        assert isinstance(waiter.exception(SLACK), PoolClosed)


def test_calls_on_an_offline_pool_wait_side_by_side():
    with SessionPool(f"127.0.0.1:{free_port()}", min_size=0) as pool, ThreadPoolExecutor() as threads:
        calls = [threads.submit(write_one, pool) for _ in range(3)]
        wait_for(lambda: pool.stats().waiting == 3, timeout=20)
        pool.close()
        assert all(isinstance(call.exception(), PoolClosed) for call in calls)


def test_a_borrower_never_waits_for_a_call_that_waits_for_its_session(mock):
    tablet = Tablet("root.mock.d", np.arange(20_000), {"value": np.zeros(20_000)})
    with SessionPool(mock.url, pool_size=1, wait_timeout=10) as pool, ThreadPoolExecutor() as threads:
        write_one(pool)
        with pool.session() as session:
            waiter = threads.submit(pool.insert_tablet, tablet)  # It is large enough to measure the link.
            wait_for(lambda: pool.stats().waiting)
            session.insert_tablet(tablet)
        waiter.result()


def drip(call):
    for byte in reply_frame(call.method, status(200)):
        call.socket.sendall(bytes([byte]))
        time.sleep(0.25)
    return SILENCE


def refuse_late(_):
    time.sleep(0.6)
    return status(509, "late")


@pytest.mark.parametrize("answer", [SILENCE, drip, refuse_late], ids=["silence", "drip", "late"])
def test_one_timeout_covers_the_whole_call(mock, answer):
    with SessionPool(mock.url, pool_size=1, request_timeout=0.5, retry_timeout=0) as pool:
        mock.script(answer)
        with within(0.5), pytest.raises(OutcomeUnknown, match=r"within 0\.5 s"):
            write_one(pool)
        write_one(pool)
        assert pool.stats().discarded == 1


def test_sockets_that_fell_silent_together_cost_one_timeout(mock):
    with SessionPool(mock.url, request_timeout=1) as pool:
        forgotten = {call.socket for call in mock.calls}
        mock.default = lambda call: SILENCE if call.socket in forgotten else 200
        write_one(pool)
    assert len(mock.inserts) == 2


def test_the_timeout_covers_a_server_that_never_reads(proxy, device):
    rows = 1_000_000
    request = structs.TSExecuteStatementReq(0, " " * 32 * rows, 0)
    with SessionPool(proxy.url, pool_size=1, discover=False) as pool:
        proxy.requests.stall_after()
        with within(0.3), pytest.raises(OutcomeUnknown):
            pool.client.executor.call(
                lambda it: it.call("executeStatementV2", request, timeout=0.3), resend=False
            )
        pool.insert_tablet(Tablet(device, np.arange(3), {"value": [1.0, 2.0, 3.0]}))


def test_an_insert_is_resent_after_a_lost_reply_but_sql_is_not(mock):
    with SessionPool(mock.url, durable=False) as pool:
        mock.script(HANG_UP, HANG_UP)
        write_one(pool)
        assert len(mock.inserts) == 3
        mock.handlers["executeStatementV2"] = lambda _: HANG_UP
        with pytest.raises(OutcomeUnknown):
            pool.execute("DELETE FROM root.mock.d.value")
    assert mock.statements.count("DELETE FROM root.mock.d.value") == 1


def test_sql_that_met_a_dead_socket_moves_to_another(mock):
    with SessionPool(mock.url) as pool:
        cut(mock, pool)
        pool.execute("FLUSH")
    assert mock.statements.count("FLUSH") == 1


def test_a_request_that_left_ends_as_unknown_when_the_server_stays_away(mock):
    def die(_):
        mock.stop()
        return HANG_UP

    with SessionPool(mock.url, wait_timeout=0.05, retry_timeout=0.5) as pool:
        mock.script(die)
        start = time.monotonic()
        with within(0.5), pytest.raises(OutcomeUnknown):
            write_one(pool)
        assert time.monotonic() - start >= 0.45


def test_ctrl_c_in_a_waiter_costs_no_capacity(mock):
    def interrupt():
        wait_for(lambda: pool.stats().waiting)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with SessionPool(mock.url, pool_size=1) as pool:
        with pool.session(), pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            pool.execute("FLUSH")
        write_one(pool)
        assert (pool.stats().idle, mock.accepted) == (1, 1)


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
def test_ctrl_c_halfway_through_a_reply_destroys_the_connection(mock, receiver):
    def half(call):
        call.socket.sendall(reply_frame(call.method, status(509))[:9])
        signal.pthread_kill(receiver().ident, signal.SIGINT)
        return SILENCE

    with SessionPool(mock.url, pool_size=1) as pool:
        write_one(pool)
        mock.script(half)
        with within(0), pytest.raises(KeyboardInterrupt):
            write_one(pool)
        write_one(pool)
        assert (pool.stats().idle, mock.accepted) == (1, 2)


def test_writing_to_a_closed_socket_raises_no_signal():
    program = """if True:
        import signal, socket
        from iotpool._core.rpc.channel import Channel
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        ours, theirs = socket.socketpair()
        channel = Channel(ours)
        theirs.close()
        try:
            channel.send(b"data", 5)
        except BrokenPipeError:
            print("survived")
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "survived\n"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_uses_its_own_connections_and_spares_its_parents(tree_pool, device):
    write_one(tree_pool, 0, device)
    child = os.fork()
    if not child:
        try:
            for tick in range(1, 200, 2):
                write_one(tree_pool, tick, device)
            tree_pool.close()
            os._exit(0)
        finally:
            os._exit(1)
    for tick in range(2, 200, 2):
        write_one(tree_pool, tick, device)
    assert os.waitpid(child, 0)[1] == 0
    assert list(tree_pool.query(f"SELECT count(value) FROM {device}")) == [(200,)]
    assert (tree_pool.stats().created, tree_pool.client.executor.restarts) == (4, 0)


def test_a_pool_opens_although_the_question_for_other_nodes_fails(mock):
    answer = mock.handlers["executeStatementV2"]
    mock.handlers["executeStatementV2"] = lambda call: (
        HANG_UP if "URLS" in call.argument.statement else answer(call)
    )
    with SessionPool(mock.url) as pool:
        write_one(pool)
    assert len(mock.inserts) == 1


def test_a_session_that_lost_its_login_is_replaced(mock):
    with SessionPool(mock.url, pool_size=1, discover=False) as pool:
        answers = iter([802, 700])
        mock.handlers["executeStatementV2"] = lambda _: structs.TSExecuteStatementResp(status(next(answers)))
        with pytest.raises(ServerError) as caught:
            pool.execute("nonsense")
        assert (caught.value.code, mock.accepted) == (700, 2)
