"""What a borrower changes in a session outlives a reconnect, and ends when the session returns."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest

from iotpool import AuthError, Error, PoolClosed, RowRecord, ServerError, SessionPool, Tablet
from iotpool.protocol import structs
from tests.support.mock_server import cut, status, wait_for, write_one
from tests.support.servers import fresh_name
from tests.support.users import new_user

MIDNIGHT_IN_SHANGHAI = datetime(2023, 12, 31, 16, tzinfo=UTC)


def current_database(session):
    return next(iter(session.query("SHOW CURRENT_DATABASE")))[0]


def test_a_database_and_zone_survive_a_reconnect_but_not_the_return(proxy, table_pool, table):
    home = fresh_name("home")
    with SessionPool(proxy.url, database=home, zone_id="+08:00", pool_size=1, discover=False) as pool:
        with pool.session() as session:
            session.execute("USE test")
            cut(proxy, pool)
            session.insert_record(table, RowRecord(1, {"value": 1.0}))
            session.execute(f"INSERT INTO {table} (time, value) VALUES (2024-01-01T00:00:00, 2.0)")
        assert current_database(pool) == home
    rows = list(table_pool.query(f"SELECT time, value FROM {table} ORDER BY time"))
    assert [value for _, value in rows] == [1.0, 2.0]
    assert rows[1][0] == MIDNIGHT_IN_SHANGHAI


def test_use_on_the_pool_reaches_nobody_and_warns(iotdb_server, caplog):
    with SessionPool(iotdb_server.url, database="test", pool_size=1) as pool:
        for run in (pool.execute, pool.query):
            run("USE information_schema")
            assert current_database(pool) == "test"
    assert "pool.session()" in caplog.text


def test_tree_writes_never_go_over_a_session_with_a_database(proxy, table_pool, device):
    with SessionPool(proxy.url, pool_size=1, discover=False) as pool:
        write_one(pool, 1, device)
        with pool.session() as session:
            session.execute("SET SQL_DIALECT=table")
            session.execute("USE test")
            cut(proxy, pool)
            assert current_database(session) == "test"
            with pytest.raises(Error, match="SET SQL_DIALECT=tree"):
                session.insert_tablet(Tablet(device, [2], {"value": [2.0]}))
            session.execute("SET SQL_DIALECT=tree")
            session.insert_tablet(Tablet(device, [3], {"value": [3.0]}))
            session.execute("SET SQL_DIALECT=table")
            session.execute("USE test")
        pool.insert_tablet(Tablet(device, [4], {"value": [4.0]}))
        assert [value for _, value in pool.query(f"SELECT value FROM {device}")] == [1.5, 3.0, 4.0]


def test_the_tree_dialect_survives_a_reconnect_of_a_table_session(proxy, device):
    with SessionPool(proxy.url, database="test", pool_size=1, discover=False) as pool:
        with pool.session() as session:
            session.execute("SET SQL_DIALECT=tree")
            cut(proxy, pool)
            session.execute(f"INSERT INTO {device} (time, value) VALUES (1, 2.5)")
            assert [value for _, value in session.query(f"SELECT value FROM {device}")] == [2.5]
            with pytest.raises(Error, match="SET SQL_DIALECT=table"):
                write_one(session, device="pumps")
            session.execute("SET SQL_DIALECT=table")
            with pytest.raises(Error, match="USE one"):
                write_one(session, device="pumps")
        assert current_database(pool) == "test"


def test_a_prepared_statement_survives_a_reconnect_but_not_the_return(proxy):
    with SessionPool(proxy.url, database="test", pool_size=1, discover=False) as pool:
        with pool.session() as session:
            session.execute("/* once */ PREPARE answer FROM SELECT 42")
            cut(proxy, pool)
            assert list(session.query("EXECUTE answer")) == [(42,)]
        with pytest.raises(ServerError):
            pool.execute("EXECUTE answer")


def test_a_session_keeps_its_database_when_that_is_dropped(iotdb_server):
    name = fresh_name("brief")
    with SessionPool(iotdb_server.url, database=name, pool_size=1) as pool:
        pool.execute(f"CREATE DATABASE {name}")
        pool.execute(f"DROP DATABASE {name}")
        assert current_database(pool) == name
        assert pool.stats().created == 1


def test_a_result_never_reads_from_a_session_that_was_given_back(iotdb_server, device):
    rows = 100_000
    with SessionPool(iotdb_server.url, pool_size=1, fetch_size=1000) as pool:
        pool.insert_tablet(Tablet(device, np.arange(rows), {"value": np.arange(rows)}))
        with pool.session() as session:
            result = iter(session.query(f"SELECT value FROM {device}"))
            assert next(result)[1] == 0
        with ThreadPoolExecutor() as threads:
            other = threads.submit(lambda: list(pool.query(f"SELECT count(value) FROM {device}")))
            assert other.result() == [(rows,)]
        with pytest.raises(Error, match="given back"):
            list(result)
        with pytest.raises(PoolClosed):
            session.execute("FLUSH")


def test_threads_that_share_a_session_take_turns(tree_pool, device):
    with tree_pool.session() as session, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda tick: write_one(session, tick, device), range(400)))
        assert list(session.query(f"SELECT count(value) FROM {device}")) == [(400,)]


def test_no_password_reaches_a_log_an_error_or_a_repr(iotdb_server, tree_pool, device, caplog):
    caplog.set_level(logging.DEBUG, "iotpool")
    with new_user(tree_pool) as login:
        password = login["password"]
        with SessionPool(f"iotdb://{login['username']}:{password}@{iotdb_server.url}") as pool:
            shown = repr(pool) + repr(pool.client.executor.settings)
        with pytest.raises(AuthError) as caught:
            SessionPool(iotdb_server.url, username=login["username"], password=password + "x", pool_size=1)
    assert caught.value.code == 801
    assert "CREATE USER" in caplog.text
    assert password not in caplog.text + shown + str(caught.value)


def test_a_wrong_password_is_tried_once(mock):
    def refuse(_):
        time.sleep(0.5)
        return structs.TSOpenSessionResp(status(801))

    mock.handlers["openSession"] = refuse
    with pytest.raises(AuthError):
        SessionPool(mock.url, pool_size=8)
    wait_for(lambda: not mock.open_connections)
    assert sum(call.method == "openSession" for call in mock.calls) == 1


def test_debug_logging_has_a_line_for_each_call(iotdb_server, tree_pool, device, caplog):
    write_one(tree_pool, 1, device)
    caplog.set_level(logging.DEBUG, "iotpool.calls")
    write_one(tree_pool, 2, device)
    with pytest.raises(ServerError):
        tree_pool.execute("SHOW NONSENSE")
    (insert,) = [line for line in caplog.messages if "insert" in line]
    assert iotdb_server.url in insert and device in insert and "200" in insert
    assert caplog.messages[-1].endswith("SHOW NONSENSE: status 700")
