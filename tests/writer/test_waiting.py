"""A writer gives a row up only for a fault of that row."""

import time

import pytest

from iotpool import RowRecord, ServerError, SessionPool, WriteError
from iotpool.writer import NotDrained
from tests.support.mock_server import wait_for
from tests.support.servers import fresh_name
from tests.support.sites import START, Site, counts, numbered, run_program
from tests.support.users import new_user

YEAR = 365 * 86_400_000


def test_it_waits_for_a_missing_config_node(crash_server, tmp_path):
    with Site(crash_server.url, "tree") as site, site.pool(retry_timeout=1) as pool:
        writer = pool.writer(spool=tmp_path)
        site.write(writer, [0])
        writer.flush()
        crash_server._config_nodes[0].kill()
        rows = [1, -YEAR, 2]  # Only the ConfigNode can open another time partition.
        site.write(writer, rows)
        wait_for(lambda: writer.stats().last_error or writer.stats().failed, 120)
        crash_server.start()
        writer.close(120)
        assert site.read() == numbered([0, *rows])


@pytest.fixture
def login(site):
    site.correct(0, 0.0)
    with new_user(site.other) as login:
        yield login


def change_right(site, login, verb, target=None):
    right = f"INSERT ON test.{site.target}" if site.database else f"WRITE_DATA ON {target or site.target}.**"
    site.other.execute(f"{verb} {right} {'TO' if verb == 'GRANT' else 'FROM'} USER {login['username']}")


def test_it_waits_for_a_privilege_that_was_revoked(site, login):
    change_right(site, login, "GRANT")
    with site.pool(**login) as pool, pool.writer() as writer:
        site.write(writer, [1])
        writer.flush()
        change_right(site, login, "REVOKE")
        site.write(writer, range(2, 10))
        with pytest.raises(NotDrained):
            writer.flush(0.5)
        stats = writer.stats()
        assert wait_for(lambda: writer.stats().last_error).code == 803
        assert stats.oldest_pending >= 0.5 and stats.last_stored.timestamp() > START / 1000
        change_right(site, login, "GRANT")
    assert site.read() == numbered(range(10))
    assert (writer.stats().last_error, writer.stats().oldest_pending) == (None, 0)


@pytest.mark.parametrize("site", ["tree"], indirect=True)
def test_rows_that_wait_hold_up_no_other_device(site, login):
    change_right(site, login, "GRANT")
    closed = f"root.test.{fresh_name('d')}"
    site.other.insert_record(f"{closed}.d", RowRecord(START, {"v": 0.0}))
    with site.pool(pool_size=1, **login) as pool, pool.writer() as writer:
        writer.write(f"{closed}.d", START, {"v": 1.0})
        for row in range(1, 4):
            site.write(writer, [row])
            wait_for(lambda row=row: counts(writer) == (row, 0, 0, 1))
        change_right(site, login, "GRANT", closed)
    assert counts(writer) == (4, 0, 0, 0)


def test_a_new_column_that_the_user_may_not_add_fails_only_its_row(site, login):
    change_right(site, login, "GRANT")
    with site.pool(**login) as pool, pool.writer(max_delay=60) as writer:
        for row in range(100):
            writer.write(
                site.target,
                START + row,
                {"v": float(row)} | ({"new": 1.0} if row == 50 else {}),
                {"id": "d0"},
            )
        with pytest.raises(WriteError) as caught:
            writer.flush(30)
    assert [(row.time - START, row.columns) for row in caught.value.rows] == [(50, ("new",))]
    assert site.read() == numbered(range(100))


@pytest.mark.parametrize("code", [1701, 1702, 1704, 1705])
def test_it_waits_out_a_quota(mock, mock_pool, code):
    mock.script(code, code)
    with mock_pool.writer() as writer:
        writer.write("root.a.d", START, {"v": 1.0})
    assert counts(writer) == (1, 0, 0, 0) and len(mock.inserts) == 3


NO_DESCRIPTORS = """
    import os, resource, sys, time
    from iotpool import SessionPool

    url, offline_url, target, folder, start = sys.argv[1:]
    options = {"spool": folder, "max_bytes": 8000}
    offline = SessionPool(offline_url, min_size=0).writer(**options)
    for row in range(2000):
        offline.write(target, int(start) + row, {"v": float(row)}, {"id": "d0"})
    offline.close(0)
    pool = SessionPool(url)
    list(pool.query("SHOW VERSION"))
    sessions = [pool.session() for _ in range(4)]
    writer = pool.writer(**options)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    for session in sessions:
        session.close()
    time.sleep(1)
    assert writer.stats().pending
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    writer.close()
"""


@pytest.mark.parametrize("site", ["tree"], indirect=True)
def test_it_waits_for_free_descriptors(site, mock, tmp_path):
    mock.stop()
    result = run_program(NO_DESCRIPTORS, site.url, mock.url, site.target, tmp_path, START)
    assert result.returncode == 0, result.stderr
    assert site.read() == numbered(range(2000))


def deny(mock, device):
    def answer(call):
        return 803 if device in str(call.argument) else 200

    mock.default = answer


@pytest.mark.parametrize("is_spooled", [False, True])
def test_one_denied_row_stalls_no_backlog_and_fills_no_spool(mock, mock_pool, tmp_path, is_spooled):
    deny(mock, "root.a.closed")
    writer = mock_pool.writer(spool=tmp_path if is_spooled else None, spool_bytes=2**22)
    writer.write("root.a.closed", START, {"v": 1.0})
    rows, now = 200_000, int(time.time() * 1000)
    append = [writer.appender(f"root.a.d{number}", list("abcdefghij")) for number in range(4)]
    for row in range(rows):
        append[row % 4](now + row // 4, [1.0] * 10)
    wait_for(lambda: writer.stats().stored == rows)
    with pytest.raises(WriteError) as caught:
        writer.close(0)
    assert [row.target for row in caught.value.rows] == ["root.a.closed"]
    assert (tmp_path / "failed.jsonl").exists() == is_spooled


def test_a_flush_that_fails_is_no_fault_of_the_rows(mock, monkeypatch):
    def refuse(*_):
        raise ServerError("no", code=301)

    monkeypatch.setattr("iotpool.ingest.unflushed.LOG_BYTES", 1000)
    pool = SessionPool(mock.url, retry_timeout=0)
    with pool, pool.writer() as writer, monkeypatch.context() as patch:
        patch.setattr("iotpool.ingest.checkpoints.flush", refuse)
        with pytest.raises(NotDrained, match="FLUSH failed"):
            for row in range(12):
                writer.write("root.a.d", START + row, {"v": 1.0})
                writer.flush(1)
    assert counts(writer) == (row + 1, 0, 0, 0)


def test_a_job_that_may_not_flush_undoes_nothing_in_its_next_run(site, login, tmp_path):
    change_right(site, login, "GRANT")
    for rows in [1, 2], [3]:
        with site.pool(**login) as pool, pool.writer(spool=tmp_path) as writer:
            site.write(writer, rows)
        with site.pool() as other:
            other.execute(site.deletion(2, 2))
        site.other.disconnect()  # No connection is left that could prove anything.
        site.other.reconnect()
    assert site.read() == numbered([0, 1, 3])
