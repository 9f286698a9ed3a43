import gc
import pickle
import struct
import threading
import tracemalloc
import weakref

import pytest

from iotpool import DataError, PoolClosed, PoolTimeout, SessionPool, WriteError
from iotpool.ingest import failures
from iotpool.writer import NotDrained
from tests.support.mock_server import HANG_UP, status, wait_for
from tests.support.sites import START, counts, run_program

DEVICE = "root.a.d"
ROW = {f"f{i}": 1.0 for i in range(10)}


@pytest.fixture
def gate(mock):
    """The mock answers no insert until this is set."""
    gate = threading.Event()
    mock.default = lambda _: gate.wait(60) and 200
    yield gate
    gate.set()


def times_in(inserts):
    return [time - START for insert in inserts for (time,) in struct.iter_unpack(">q", insert.timestamps)]


def fill(writer, device=lambda row: DEVICE):
    row = 0
    while writer.try_write(device(row), START + row, ROW):
        row += 1
    return row


@pytest.mark.parametrize("device", [lambda row: DEVICE, lambda row: f"root.a.d{row}"], ids=["one", "all new"])
def test_memory_levels_off_at_the_budget(mock_pool, gate, device):
    with mock_pool.writer(max_bytes=2_000_000) as writer:
        tracemalloc.start()
        rows = sum(fill(writer, device) for _ in range(3))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert 1000 < rows < 2_000_000 / 88 and peak < 12_000_000
        assert counts(writer) == (0, 0, 0, rows)
        gate.set()
    assert counts(writer) == (rows, 0, 0, 0)


def test_a_full_writer_blocks_until_there_is_room(mock, mock_pool, gate):
    with mock_pool.writer(max_bytes=20_000, max_delay=60) as writer:
        producer = threading.Thread(
            target=lambda: [writer.write(DEVICE, START + n, ROW) for n in range(1000)]
        )
        producer.start()
        wait_for(lambda: mock.inserts)
        producer.join(0.1)
        assert producer.is_alive() and writer.stats().accepted < 200
        fill(writer)
        room = writer.room()
        gate.set()
        room.result(30)
        producer.join()
    assert set(times_in(mock.inserts)) == set(range(1000))
    assert all(insert.size for insert in mock.inserts)


def test_a_full_writer_may_raise_or_drop(mock_pool, gate, caplog):
    with mock_pool.writer(max_bytes=20_000, on_full="raise") as raising:
        with pytest.raises(PoolTimeout, match="full"):
            fill(raising)
        with pytest.raises(DataError, match="20,000"):
            raising.write(DEVICE, START, {"text": "x" * 20_000})
        dropping = mock_pool.writer(max_bytes=20_000, on_full="drop")
        for row in range(1000):
            dropping.write(DEVICE, START + row, ROW)
        gate.set()
    dropping.close()
    stored, _, dropped, _ = counts(dropping)
    assert stored + dropped == 1000 and dropped > 800 and "dropped" in caplog.text


def test_closing_wakes_a_blocked_producer_and_counts_the_unsent(mock_pool, gate):
    reported, errors = [], []
    writer = mock_pool.writer(max_bytes=20_000, on_error=reported.append)

    def produce():
        with pytest.raises(PoolClosed) as caught:
            while True:
                writer.write(DEVICE, START, ROW)
        errors.append(caught.value)

    producer = threading.Thread(target=produce)
    producer.start()
    wait_for(lambda: writer.stats().accepted > 100)
    with pytest.raises(NotDrained) as caught:
        writer.close(0.1)
    producer.join()
    writer.close()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert errors and copy.count == len(copy.rows) == sum(error.count for error in reported)
    assert counts(writer) == (0, copy.count, 0, 0)


def test_flush_waits_only_for_earlier_rows(mock, mock_pool):
    answers = threading.Semaphore(0)
    mock.default = lambda _: answers.acquire(timeout=60) and 200
    with mock_pool.writer(max_delay=60) as writer:
        writer.write(DEVICE, START, ROW)
        flusher = threading.Thread(target=writer.flush)
        flusher.start()
        wait_for(lambda: mock.inserts)
        writer.write(DEVICE, START + 1, ROW)
        answers.release()
        flusher.join()
        assert counts(writer) == (1, 0, 0, 1)
        answers.release()


def test_flush_without_a_timeout_gives_up_when_nothing_moves(mock):
    with SessionPool(mock.url, retry_timeout=0.1, request_timeout=0.2) as pool, pool.writer() as writer:
        mock.default = 606
        writer.write(DEVICE, START, ROW)
        with pytest.raises(NotDrained, match="1 row"):
            writer.flush()
        mock.default = 200
        wait_for(lambda: writer.stats().stored)


def test_order_survives_retries_and_outages(mock):
    options = {"retry_timeout": 0.05, "wait_timeout": 0.05, "reconnect_interval": 0.02}
    with SessionPool(mock.url, **options) as pool, pool.writer(max_delay=0) as writer:
        mock.script(HANG_UP, *[606] * 6)
        for row in range(200):
            writer.write(DEVICE, START + row, ROW)
        wait_for(lambda: len(mock.inserts) > 3)
        mock.stop()
        writer.write(DEVICE, START + 200, ROW)
        with pytest.raises(NotDrained):
            writer.flush(0.3)
        mock.start()
    assert list(dict.fromkeys(times_in(mock.inserts))) == list(range(201))
    assert counts(writer) == (201, 0, 0, 0)


def test_nothing_is_retried_once_the_writer_is_closed(mock, mock_pool):
    closed = threading.Event()
    mock.script(lambda _: closed.wait(60) and 606)
    before = set(threading.enumerate())
    writer = mock_pool.writer()
    writer.write(DEVICE, START, ROW)
    wait_for(lambda: mock.inserts)
    lanes = [thread for thread in set(threading.enumerate()) - before if "lane" in thread.name]
    with pytest.raises(NotDrained):
        writer.close(0)
    closed.set()
    wait_for(lambda: not any(thread.is_alive() for thread in lanes))
    assert lanes and len(mock.inserts) == 1


def test_a_callback_may_raise_write_flush_and_close(mock, mock_pool):
    seen = []

    def on_error(error):
        seen.append(error.rows[0].time - START)
        if len(seen) == 1:
            writer.write("root.a.rejects", START, {"reason": error.rows[0].reason})
            writer.flush()
            raise RuntimeError("from the callback")
        writer.close()

    writer = mock_pool.writer(on_error=on_error)
    mock.script(status(701, "no"))
    writer.write(DEVICE, START, ROW)
    with pytest.raises(WriteError, match="status 701"):
        writer.flush()
    writer.write(DEVICE, START + 1, ROW)
    writer.flush()
    mock.script(status(701, "no"))
    writer.write(DEVICE, START + 2, ROW)
    wait_for(lambda: len(seen) == 2)
    writer.close()
    writer.close()
    assert seen == [0, 2] and counts(writer) == (2, 2, 0, 0)


def test_a_callback_that_writes_does_not_wait_for_its_own_room(mock, mock_pool):
    mock.script(701)
    with mock_pool.writer(
        max_bytes=8000, on_error=lambda _: writer.write(DEVICE, 1, {"s": "x" * 6000})
    ) as writer:
        writer.write(DEVICE, 0, {"s": "x" * 6000})
        writer.flush(30)
    assert counts(writer) == (1, 1, 0, 0)


def test_failed_rows_are_kept_up_to_a_bound_and_all_counted(mock, mock_pool, monkeypatch):
    monkeypatch.setattr(failures, "KEPT_ROWS", 10)
    mock.default = 701
    writer = mock_pool.writer()
    for row in range(100):
        writer.write(DEVICE, START + row, ROW)
    with pytest.raises(WriteError) as caught:
        mock_pool.close()
    assert (caught.value.count, len(caught.value.rows)) == (100, 10)
    wait_for(lambda: not mock.open_connections)


def test_a_lookup_that_keeps_failing_sinks_only_its_own_device(mock):
    succeed = mock.handlers["executeStatementV2"]

    def answer(call):
        reply = succeed(call)
        if "`bad`" in call.argument.statement:
            reply.status = status(305, "broken")
        return reply

    mock.handlers["executeStatementV2"] = answer
    with SessionPool(mock.url, pool_size=1, retry_timeout=0.05) as pool, pool.writer(max_delay=60) as writer:
        for name in ("a", "bad", "c"):
            writer.write(f"root.a.{name}", START, ROW)
        with pytest.raises(WriteError, match="broken") as caught:
            writer.flush(30)
    assert [row.target for row in caught.value.rows] == ["root.a.bad"]
    assert counts(writer) == (2, 1, 0, 0)


def test_a_forgotten_writer_sends_its_rows_and_goes_away(mock, mock_pool):
    writer = mock_pool.writer()
    writer.write(DEVICE, START, ROW)
    reference, writer = weakref.ref(writer), None
    wait_for(lambda: mock.inserts)
    mock_pool.checkpoint()
    wait_for(lambda: (gc.collect(1), gc.collect(), reference())[2] is None)
    assert times_in(mock.inserts) == [0]


def test_exit_drains_and_a_fork_sends_each_row_once(mock):
    result = run_program(
        """
        import os, sys
        from iotpool import SessionPool

        writer = SessionPool(sys.argv[1]).writer(max_delay=60)
        start = int(sys.argv[2])
        writer.write("root.a.d", start, {"v": 1.0})
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            assert writer.stats().accepted == 0
            writer.write("root.a.d", start + 1, {"v": 1.0})
        assert not {"pyarrow", "pandas", "click", "rich", "asyncio"} & set(sys.modules)
        """,
        mock.url,
        START,
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert times_in(mock.inserts) == [1, 0]


def test_exit_is_bounded_and_loud_when_rows_remain(mock):
    mock.default = 606
    result = run_program(
        """
        import sys
        import iotpool.writer.writer

        iotpool.writer.writer.EXIT_PATIENCE = 0.2
        iotpool.SessionPool(sys.argv[1]).writer().write("root.a.d", 0, {"v": 1.0})
        """,
        mock.url,
    )
    assert "at exit, 1 row not stored" in result.stderr
