"""Signals, threads and sizes: what the process around a pool can do to its writes."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from iotpool import RowRecord, SessionPool, Tablet
from iotpool.local.folder import free_port
from iotpool.tsfile.upload import Transfer
from tests.support.mock_server import wait_for
from tests.support.sites import START, numbered, run_program

PROGRAM = """
    import multiprocessing, os, signal, sys, threading, time
    from iotpool import SessionPool

    url, target, start, spool = sys.argv[1:]

    def write(rows):
        global writer
        if "writer" not in globals():
            writer = SessionPool(url, min_size=0).writer(max_delay=60, spool=spool or None)
        for row in rows:
            writer.write(target, int(start) + row, {"v": float(row)}, {"id": "d0"})
"""
tree_only = pytest.mark.parametrize("site", ["tree"], indirect=True)


def run(site, ending, url=None, spool=""):
    return run_program(f"{PROGRAM}\n    {ending}", url or site.url, site.target, START, spool)


@tree_only
@pytest.mark.parametrize(
    "ending",
    [
        "write(range(100)); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)",
        "thread = threading.Thread(target=write, args=[range(100)]); thread.start(); thread.join();"
        " signal.raise_signal(signal.SIGTERM); time.sleep(60)",
        "write(range(100)); threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()\n"
        "    while True: writer.stats()",
    ],
    ids=["idle", "made on another thread", "inside the writer"],
)
def test_sigterm_drains_and_then_kills(site, ending):
    result = run(site, ending)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")
    assert site.read() == numbered(range(100))


@tree_only
def test_sigterm_is_bounded_and_spools_what_cannot_be_sent(site, tmp_path):
    ending = (
        "import iotpool.pool.process; iotpool.pool.process.SIGTERM_SECONDS = 1.5;"
        " write(range(100)); os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"
    )
    assert run(site, ending, f"127.0.0.1:{free_port()}", tmp_path).returncode == -signal.SIGTERM
    with site.pool() as pool:
        pool.writer(spool=tmp_path).close()
    assert site.read() == numbered(range(100))


@tree_only
def test_a_programs_own_handler_is_never_replaced(site):
    ending = (
        "signal.signal(signal.SIGTERM, lambda *_: print('own')); write([0]);"
        " signal.raise_signal(signal.SIGTERM); write([1])"
    )
    result = run(site, ending)
    assert (result.returncode, result.stdout) == (0, "own\n")
    assert site.read() == numbered(range(2))


@tree_only
def test_python_still_shows_the_default_and_a_busy_main_thread_cannot_hold_the_process(site):
    ending = (
        "import iotpool.pool.process; iotpool.pool.process.SIGTERM_SECONDS = 0.5; write([0]);"
        " assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL; sys.setswitchinterval(600);"
        " os.kill(os.getpid(), signal.SIGTERM); sum(range(2**62))"
    )
    assert run(site, ending).returncode == -signal.SIGTERM


@tree_only
def test_the_workers_of_a_multiprocessing_pool_lose_no_row(site):
    ending = (
        "with multiprocessing.get_context('fork').Pool(2) as workers:"
        " workers.map(write, [range(n, 400, 4) for n in range(4)])"
    )
    assert run(site, ending).returncode == 0
    assert site.read() == numbered(range(400))


@pytest.mark.parametrize("method", ["tablets", "tsfile"])
@pytest.mark.timeout(60)
def test_a_frame_needs_no_further_thread(site, monkeypatch, method):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    rows = np.arange(300_000)
    frame = pa.table({"time": START + rows, "v": rows / 1})
    with site.pool() as pool, monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        assert pool.write_frame(frame, site.target, method=method).rows == len(rows)
    assert list(site.other.query(f"SELECT count(v) FROM {site.target}")) == [(len(rows),)]


def test_writers_that_are_dropped_unclosed_keep_no_threads(mock, mock_pool):
    before = threading.active_count()
    for number in range(60):
        mock_pool.writer().write("root.a.d", START + number, {"v": 1.0})
    wait_for(lambda: len(mock.inserts) == 60)
    gc.collect()
    wait_for(lambda: threading.active_count() <= before + 2, 10)  # for checkpoints, and for SIGTERM


@pytest.mark.parametrize("way", ["writer", "records", "tablets"])
def test_resize_changes_how_many_requests_are_in_flight(mock, way):
    arrived, gate = [], threading.Event()
    devices, rows = [f"root.a.d{number}" for number in range(200)], np.arange(10_000)
    with SessionPool(mock.url, pool_size=1) as pool, pool.writer() as writer, ThreadPoolExecutor(1) as thread:
        writer.write("root.a.first", START, {"v": 1.0})  # A writer's first rows go in one request.
        writer.flush()
        mock.default = lambda call: arrived.append(call) or (gate.wait(60) and 200)
        pool.resize(6, 6)
        for device in devices:
            if way == "writer":
                writer.write(device, START, {"v": 1.0})
            elif way == "records":
                pool._submit_record(device, RowRecord(START, {"v": 1.0}))
        if way == "tablets":
            thread.submit(pool.insert_tablets, [Tablet(device, rows, {"v": rows / 1}) for device in devices])
        try:
            wait_for(lambda: len(arrived) == 6, 10)
        finally:
            gate.set()


def test_ctrl_c_while_a_thread_starts_stalls_no_later_call(mock, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    record = RowRecord(START, {"v": 1.0})
    with SessionPool(mock.url, pool_size=1, wait_timeout=5) as pool:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Thread, "start", interrupt)
            pool._submit_record("root.a.d", record)
        assert pool._submit_record("root.a.d", record).result(10) is None


def test_a_correction_after_ctrl_c_in_a_load_shows(site):
    def interrupt(report):
        raise KeyboardInterrupt

    def insert(row, value):
        pool.insert_record(site.target, RowRecord(START + row, {"v": value}, tags={"id": "d0"}))

    frame = pa.table({"time": START + np.arange(10), "id": ["d0"] * 10, "v": np.arange(10) / 1})
    with site.pool() as pool:
        insert(100, 0.0)
        pool.execute("FLUSH")
        upload = Transfer.load

        def after_a_late_row(*arguments):
            site.correct(-1, -1.0)  # It opens a memory table of late rows, which is older than the file.
            return upload(*arguments)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Transfer, "load", after_a_late_row)
            pool.write_frame(frame, site.target, tags="id", method="tsfile", progress=interrupt)
        row = min(row for row in site.read() if row >= 0)
        insert(row, -5.0)
    assert row < 10 and site.read()[row] == -5.0
