import pytest

from iotpool import AuthError, RowRecord, ServerError, SessionPool
from iotpool.cluster.flush import Checkpoints
from iotpool.protocol import structs
from iotpool.protocol.connection import Connection
from tests.support.mock_server import status, wait_for, write_one
from tests.support.users import new_user


@pytest.mark.parametrize("database", [None, "test"], ids=["tree", "table"])
def test_a_user_without_the_privilege_is_told(iotdb_server, tree_pool, database):
    with new_user(tree_pool) as login, SessionPool(iotdb_server.url, database=database, **login) as pool:
        checkpoints = Checkpoints(pool.client.caller)
        assert not checkpoints.allowed
        with pytest.raises(AuthError, match="SYSTEM"):
            checkpoints.require()


def test_only_the_databases_written_are_flushed(tree_pool, device, monkeypatch):
    statements, execute = [], Connection.execute

    def record(connection, sql, **options):
        reply = execute(connection, sql, **options)
        statements.append(sql)
        return reply

    write_one(tree_pool, 1, device)
    monkeypatch.setattr(Connection, "execute", record)
    checkpoints = Checkpoints(tree_pool.client.caller)
    checkpoints.wrote(device)
    assert checkpoints.take()
    assert statements[-1] == "FLUSH root.`test`"


def test_a_lost_connection_spoils_one_checkpoint(mock):
    with SessionPool(mock.url, database="plant") as pool:
        checkpoints = Checkpoints(pool.client.caller)
        assert checkpoints.take()
        mock.cut()
        wait_for(lambda: not mock.open_connections)
        assert [checkpoints.take() for _ in range(6)] == [False, *[True] * 5]
    assert mock.statements[-1] == 'FLUSH "plant"'


def test_a_restart_while_no_connection_was_open_is_not_missed(mock):
    with SessionPool(mock.url) as pool:
        checkpoints = Checkpoints(pool.client.caller)
        pool.disconnect()
        pool.reconnect()
        assert not checkpoints.take()


def test_a_restart_that_left_old_sockets_open_is_not_missed(mock):
    with SessionPool(mock.url, pool_size=2, min_size=1) as pool, pool.session():
        checkpoints = Checkpoints(pool.client.caller)
        mock.handlers["openSession"] = lambda _: structs.TSOpenSessionResp(status(200), 1)
        assert not checkpoints.take()


def test_growing_and_shrinking_spoil_nothing(mock):
    with SessionPool(mock.url, pool_size=1) as pool:
        checkpoints = Checkpoints(pool.client.caller)
        for size in (8, 1, 4):
            pool.resize(size, size)
            wait_for(lambda size=size: pool.stats().size == mock.open_connections == size)
        assert checkpoints.take()


def refuse_flush(mock, cause):
    endpoint = "{id=2, internalEndPoint=TEndPoint(ip:127.0.0.1, port:10730)}"
    text = f"[TSStatus(code:1007, message:Failed to FLUSH on DataNode: {endpoint}, exception: {cause})]"
    mock.handlers["executeStatementV2"] = lambda _: structs.TSExecuteStatementResp(status(301, text))


def test_a_node_found_dead_by_the_flush_spoils_one_checkpoint(mock):
    with SessionPool(mock.url) as pool:
        checkpoints = Checkpoints(pool.client.caller)
        refuse_flush(mock, "Connection refused")
        assert [checkpoints.take(), checkpoints.take()] == [False, True]


def test_a_node_too_slow_to_flush_allows_no_checkpoint(mock):
    with SessionPool(mock.url, retry_timeout=0) as pool:
        checkpoints = Checkpoints(pool.client.caller)
        refuse_flush(mock, "Read timed out")
        for _ in range(2):
            with pytest.raises(ServerError, match="timed out"):
                checkpoints.take()


@pytest.mark.slow
def test_what_a_checkpoint_covers_survives_a_kill(crash_server, device, table):
    with SessionPool(crash_server.url) as tree, SessionPool(crash_server.url, database="test") as tables:
        writes = [
            (tree, device, Checkpoints(tree.client.caller)),
            (tables, table, Checkpoints(tables.client.caller)),
        ]
        for pool, target, checkpoints in writes:
            checkpoints.wrote(target)
            for tick in range(50):
                pool.insert_record(target, RowRecord(tick, {"value": 1.0}))
            assert checkpoints.take()
        crash_server.nodes[0].kill()
        crash_server.nodes[0].start()
        for pool, target, checkpoints in writes:
            assert not checkpoints.take()
            assert list(pool.query(f"SELECT count(value) FROM {target}")) == [(50,)]
