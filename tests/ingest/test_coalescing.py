import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from iotpool import DataError, PartialCast, PoolClosed, PoolTimeout, RowRecord, SessionPool
from iotpool.ingest import coalescer
from tests.support.mock_server import wait_for
from tests.support.sites import START, numbered

RECORD = RowRecord(START, {"v": 1.0})


def test_calls_that_find_no_free_session_share_a_request(mock):
    mock.delay = 0.05
    with SessionPool(mock.url, pool_size=1) as pool, ThreadPoolExecutor(40) as threads:
        list(threads.map(lambda n: pool.insert_record("root.a.d", RowRecord(n, {"v": 1.0})), range(200)))
    assert sum(getattr(insert, "size", 1) for insert in mock.inserts) == 200
    assert len(mock.inserts) < 100


@pytest.mark.parametrize("blocking", [False, True])
def test_after_a_slow_request_its_callers_can_join_those_who_waited(mock, monkeypatch, blocking):
    monkeypatch.setattr(coalescer, "_LONGEST_GATHERING", 60)
    mock.script(lambda _: time.sleep(3) or 200)
    with SessionPool(mock.url, pool_size=1) as pool:

        def submit(*times):
            return [pool._submit_record("root.a.d", RowRecord(n, {"v": 1.0})) for n in times]

        with pool.session():
            first = submit(1, 2)
        wait_for(lambda: mock.inserts)
        waiting = submit(3)
        wait(first, 60)
        time.sleep(0.02)
        waiting += submit(4)
        if blocking:
            pool.insert_record("root.a.d", RowRecord(5, {"v": 1.0}))
        wait(waiting + ([] if blocking else submit(5)), 60)
    assert [insert.size for insert in mock.inserts] == [2, 3]


def test_a_lane_that_waits_for_callers_lets_no_deadline_pass(mock, monkeypatch):
    monkeypatch.setattr(coalescer, "_LONGEST_GATHERING", 60)
    mock.script(lambda _: time.sleep(3) or 200)
    with SessionPool(mock.url, pool_size=1, wait_timeout=0.6) as pool:
        with pool.session():
            first = [pool._submit_record("root.a.d", RECORD) for _ in range(2)]
        wait(first, 60)
        pool.insert_record("root.a.d", RECORD)
    assert len(mock.inserts) == 2


def test_each_caller_gets_its_own_verdict(site):
    site.correct(0, 0.0)
    values = [1.0, "two", 3.0, 2**53 + 1, 5.0]
    with site.pool(pool_size=1) as pool:
        with pool.session():
            records = [RowRecord(START + n, {"v": v}, tags={"id": "d0"}) for n, v in enumerate(values, 1)]
            futures = [pool._submit_record(site.target, record) for record in records]
            records[0].fields["v"] = -1.0
        errors = [future.exception(60) for future in futures]
    assert [type(error) for error in errors] == [type(None), PartialCast] * 2 + [type(None)]
    assert "'two'" in str(errors[1]) and str(2**53 + 1) in str(errors[3])
    assert site.read() == numbered([0, 1, 3, 5])


def test_the_row_submitted_last_wins_over_one_that_was_partly_refused(site):
    site.correct(0, 0.0)
    with site.pool(pool_size=1) as pool:
        pool.insert_record(site.target, RowRecord(START, {"w": 0.0}, tags={"id": "d0"}))
        with pool.session():
            records = [RowRecord(START, row, tags={"id": "d0"}) for row in ({"v": 1.0, "w": "x"}, {"v": 2.0})]
            first, last = (pool._submit_record(site.target, record) for record in records)
        assert isinstance(first.exception(60), PartialCast) and last.result(60) is None
    assert site.read() == {0: 2.0}


def test_each_caller_keeps_its_own_deadline_behind_a_stuck_request(mock):
    gate = threading.Event()
    mock.script(lambda _: gate.wait(60) and 200)
    with SessionPool(mock.url, pool_size=1, wait_timeout=0.3) as pool:
        first = pool._submit_record("root.a.d", RECORD)
        wait_for(lambda: mock.inserts)
        began = time.monotonic()
        with pytest.raises(PoolTimeout):
            pool.insert_record("root.a.d", RECORD)
        assert time.monotonic() - began >= 0.3
        gate.set()
        first.result(60)
    assert len(mock.inserts) == 1


def test_a_cancelled_call_is_not_sent(mock):
    with SessionPool(mock.url, pool_size=1) as pool:
        with pool.session():
            futures = [pool._submit_record("root.a.d", RowRecord(n, {"v": 1.0})) for n in range(3)]
            assert futures[1].cancel()
        wait([futures[0], futures[2]], 60)
    assert [insert.size for insert in mock.inserts] == [2]


def test_closing_the_pool_ends_the_waiting_calls(mock):
    pool = SessionPool(mock.url, pool_size=1)
    with pool.session():
        future = pool._submit_record("root.a.d", RECORD)
        pool.close()
        assert isinstance(future.exception(60), PoolClosed)


def test_a_time_that_proves_wrong_fails_only_its_own_call(mock):
    mock.stop()
    with SessionPool(mock.url, min_size=0, reconnect_interval=0.02) as pool:
        good, bad = (pool._submit_record("root.a.d", RowRecord(n, {"v": 1.0})) for n in (START, START * 1000))
        with pytest.raises(DataError):
            pool._submit_record("pump", RECORD)
        mock.start()
        assert good.result(60) is None and isinstance(bad.exception(60), DataError)
