"""When a pool flushes, and what it takes for a restart."""

import itertools
import threading
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest

from iotpool import AuthError, RowRecord, ServerError, SessionPool, WriteError
from iotpool.cluster import node
from iotpool.ingest import unflushed
from iotpool.protocol import structs
from iotpool.protocol.connection import Connection
from tests.support.mock_server import MockServer, cut, status, wait_for, write_one
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name
from tests.support.sites import START, numbered
from tests.support.users import new_user


@pytest.fixture
def statements(monkeypatch):
    """The SQL that any pool runs."""
    seen, execute = [], Connection.execute

    def record(connection, sql, **options):
        seen.append(sql)
        return execute(connection, sql, **options)

    monkeypatch.setattr(Connection, "execute", record)
    return seen


def flushes(statements):
    return [sql for sql in statements if sql.startswith("FLUSH") and "iotpool_" not in sql]


def restarts(pool):
    return pool.client.executor.count_restarts()


@pytest.mark.parametrize("way", ["record", "writer", "statement"])
def test_closing_flushes_only_the_database_that_was_written(site, statements, way):
    site.correct(0, 0.0)
    with site.pool() as pool:
        if way == "record":
            pool.insert_record(site.target, RowRecord(START, {"v": 1.0}, tags={"id": "d0"}))
        elif way == "writer":
            site.write(pool.writer(), [0])
        else:
            pool.execute(f"INSERT INTO {site.target}(time, v) VALUES (1, 1.5)")
    assert flushes(statements) == ['FLUSH "test"' if site.database else "FLUSH root.`test`"]


def test_a_database_deep_in_the_tree_is_found_and_a_dropped_one_is_no_error(
    iotdb_server, tree_pool, statements
):
    database = f"root.{fresh_name('deep')}.er"
    tree_pool.execute(f"CREATE DATABASE {database}")
    with SessionPool(iotdb_server.url) as pool:
        write_one(pool, 1, f"{database}.line.d")
        pool.checkpoint()
        assert flushes(statements) == [f"FLUSH root.`{database.split('.')[1]}`.`er`"]
        write_one(pool, 2, f"{database}.line.d")
        tree_pool.execute(f"DROP DATABASE {database}")
    assert len(flushes(statements)) == 1


def test_nothing_is_flushed_unasked_without_writes_or_without_durable(site, statements):
    site.correct(0, 0.0)
    with site.pool() as pool:
        list(pool.query("SHOW VERSION"))
    with site.pool(durable=False) as pool:
        with pool.writer() as writer:
            site.write(writer, [1])
        assert not flushes(statements)
        pool.checkpoint()
        assert len(flushes(statements)) == 1


def test_a_user_who_may_not_flush_closes_quietly_and_is_told_on_asking(site):
    site.correct(0, 0.0)
    with new_user(site.other) as login:
        right = f"INSERT ON test.{site.target}" if site.database else f"WRITE_DATA ON {site.target}.**"
        site.other.execute(f"GRANT {right} TO USER {login['username']}")
        with site.pool(**login) as pool, pool.writer() as writer:
            site.write(writer, [1])
            for ask in pool.checkpoint, lambda: writer.flush(durable=True):
                with pytest.raises(AuthError, match="SYSTEM"):
                    ask()
    assert site.read() == numbered(range(2))


def test_select_into_is_flushed_too(iotdb_server, tree_pool, device, statements):
    write_one(tree_pool, 1, device)
    with SessionPool(iotdb_server.url) as pool:
        pool.execute(f"SELECT value INTO {device}_copy(value) FROM {device}")
    assert flushes(statements) == ["FLUSH root.`test`"]


def test_the_privilege_to_flush_may_come_and_go(mock):
    succeed, denial = mock.handlers["executeStatementV2"], structs.TSExecuteStatementResp(status(803))
    with SessionPool(mock.url, database="plant") as pool, pool.writer() as writer:
        writer.flush(durable=True)
        writer.write("t", START, {"v": 1.0})
        writer.flush()
        mock.handlers["executeStatementV2"] = lambda _: denial
        with pytest.raises(AuthError):
            writer.flush(durable=True)
        mock.handlers["executeStatementV2"] = succeed
    assert len(flushes(mock.statements)) == 2


def test_the_log_never_outgrows_its_bound(mock, monkeypatch):
    monkeypatch.setattr(unflushed, "LOG_BYTES", 4000)
    with SessionPool(mock.url, database="plant") as pool:
        log = pool.client.checkpointer.log
        for time in range(100):
            write_one(pool, time, "t")
            assert log.size <= 4000 and log.first == log.flushed
        assert len(flushes(mock.statements)) >= 5


def test_a_checkpoint_needs_no_free_session(mock):
    with SessionPool(mock.url, database="plant", pool_size=1) as pool, pool.session() as session:
        write_one(session, 1, "t")
        pool.checkpoint()
        assert flushes(mock.statements) == ['FLUSH "plant"']


@pytest.mark.parametrize("change", ["deletes the last rows", "sets a value back"])
def test_after_a_cut_link_nothing_is_read_or_resent(site, proxy, statements, change):
    with site.pool(proxy.url) as pool, pool.writer() as writer:
        for value in (lambda _: -1.0), float:
            site.write(writer, range(10), value=value)
            writer.flush()
        proxy.refuse()
        cut(proxy, pool)
        if change == "sets a value back":
            site.correct(9, -1.0)
        else:
            site.other.execute(site.deletion(5, 9))
        expected = site.read()
        statements.clear()
        proxy.accept()
    assert not [sql for sql in statements if sql.startswith("SELECT")]
    assert site.read() == expected != numbered(range(10)) and writer.stats().replayed == 0


def test_the_writer_reads_no_rows_before_it_writes(site, statements):
    site.correct(0, 0.0)
    with site.pool() as pool, pool.writer() as writer:
        statements.clear()
        writer.write(site.target, datetime.now(UTC), {"v": 1.0}, {"id": "d0"})
    reads = [sql for sql in statements if sql.upper().startswith("SELECT") and "FROM" in sql.upper()]
    assert statements and all("time < 0 AND time > 0" in sql for sql in reads)


def test_restored_rows_show_at_the_next_restart_that_an_earlier_one_is_not_lost(site):
    def restart_without(first, last):
        site.other.execute(site.deletion(first, last))
        pool.client.checkpointer.log.restarts = -1
        pool.client.checkpointer.recover()

    pool = site.pool()
    for row in range(10):
        pool.insert_record(site.target, RowRecord(START + row, {"v": float(row)}, tags={"id": "d0"}))
    restart_without(5, 9)
    assert site.read() == numbered(range(10))
    restart_without(6, 6)
    with pytest.raises(WriteError, match="has restarted"):
        pool.close()
    assert site.read() == numbered({*range(10)} - {6})


def test_a_sole_client_excludes_a_restart_by_time_or_by_the_servers_counters(mock, monkeypatch):
    query_ids = itertools.count(10_000)
    mock.handlers["executeStatementV2"] = lambda _: structs.TSExecuteStatementResp(
        status(200), next(query_ids)
    )
    with SessionPool(mock.url, pool_size=1, reconnect_interval=0.02) as pool:
        cut(mock, pool)
        assert restarts(pool) == 0
        monkeypatch.setattr(node, "_QUICKEST_RESTART", 0)
        pool.execute("SHOW VERSION")
        cut(mock, pool)
        assert restarts(pool) == 0
        for count, first_id in enumerate((5000, 20_000), 1):  # a lower count, and one that others drove up
            pool.execute("SHOW VERSION")
            query_ids = itertools.count(first_id)
            cut(mock, pool)
            assert restarts(pool) == count


def test_a_restart_is_seen_though_no_connection_was_open(mock):
    with SessionPool(mock.url) as pool:
        pool.disconnect()
        mock.stop()
        mock.start()
        pool.reconnect()
        assert restarts(pool) == 1


def test_a_restart_is_seen_though_old_sockets_stay_open(mock):
    with (
        MockServer() as rebooted,
        Proxy(mock.url) as link,
        SessionPool(link.url, pool_size=2, min_size=1) as pool,
    ):
        link.target = rebooted.url
        with pool.session():
            assert restarts(pool) == 1


def test_growing_and_shrinking_are_no_restarts(mock):
    with SessionPool(mock.url, pool_size=1) as pool:
        for size in (8, 1, 4):
            pool.resize(size, size)
            wait_for(lambda size=size: pool.stats().size == mock.open_connections == size)
        assert restarts(pool) == 0


class LoadBalancer(Proxy):
    """Takes its targets in turn."""

    def __init__(self, targets):
        self.targets, self._turns, self._choosing = targets, itertools.count(), threading.Lock()
        super().__init__(targets[0])

    @property
    def target(self):
        with self._choosing:
            return self.targets[next(self._turns) % len(self.targets)]

    @target.setter
    def target(self, _):
        pass


@pytest.mark.parametrize("dying", [0, 1])
def test_behind_a_load_balancer_only_a_death_counts(dying):
    with ExitStack() as stack:
        servers = [stack.enter_context(MockServer()) for _ in range(2)]
        for _ in range(5):  # The first server's ids are ahead.
            SessionPool(servers[0].url, pool_size=1).close()
        balancer = stack.enter_context(LoadBalancer([server.url for server in servers]))
        pool = stack.enter_context(SessionPool(balancer.url, discover=False, reconnect_interval=0.02))
        wait_for(lambda: pool.stats().size == 4)
        before = restarts(pool)
        pool.resize(12, 12)
        wait_for(lambda: pool.stats().size == 12)
        assert restarts(pool) == before
        balancer.targets = [servers[1 - dying].url]
        servers[dying].stop()
        wait_for(lambda: restarts(pool) == before + 1)


def refuse_flush(mock, cause):
    endpoint = "{id=2, internalEndPoint=TEndPoint(ip:127.0.0.1, port:10730)}"
    text = f"[TSStatus(code:1007, message:Failed to FLUSH on DataNode: {endpoint}, exception: {cause})]"
    succeed, refusal = mock.handlers["executeStatementV2"], structs.TSExecuteStatementResp(status(301, text))
    mock.handlers["executeStatementV2"] = lambda call: (
        refusal if call.argument.statement == 'FLUSH "plant"' else succeed(call)
    )


def test_a_node_that_the_flush_finds_dead_counts_as_a_restart_once(mock):
    with SessionPool(mock.url, database="plant") as pool:
        refuse_flush(mock, "Connection refused")
        for flushed in 2, 3:
            write_one(pool, 1, "t")
            pool.checkpoint()
            assert len(flushes(mock.statements)) == flushed


def test_a_node_too_slow_to_flush_allows_no_checkpoint(mock):
    pool = SessionPool(mock.url, database="plant", retry_timeout=0)
    refuse_flush(mock, "Read timed out")
    write_one(pool, 1, "t")
    with pytest.raises(ServerError):
        pool.checkpoint()
    with pytest.raises(WriteError, match="may have crashed"):
        pool.close()


def test_an_exception_in_the_block_is_not_hidden_by_a_failed_checkpoint(mock, caplog):
    with pytest.raises(KeyError), SessionPool(mock.url) as pool:
        write_one(pool)
        mock.stop()
        raise KeyError
    assert "may have crashed" in caplog.text
