import errno
import os
import shutil
import signal
import struct
from pathlib import Path

import pytest

from iotpool import PoolTimeout, SessionPool, Tablet, WriteError
from iotpool.importer import import_files
from iotpool.local.folder import free_port
from iotpool.writer import SpoolError
from tests.support.mock_server import wait_for
from tests.support.sites import START, counts, numbered, run_program

DEVICE = "root.a.d"


@pytest.fixture
def offline():
    with SessionPool(f"127.0.0.1:{free_port()}", min_size=0) as pool:
        yield pool


def spool_blocks(pool, folder, *blocks):
    """Leaves a block for each range of rows, in one segment. Returns that and where each block ends."""
    ends = []
    writer = pool.writer(spool=folder, max_delay=60)
    for rows in blocks:
        for row in rows:
            writer.write(DEVICE, START + row, {"v": 1.0})
        writer.spooled().result(30)
        ends.append(size_of(folder))
    writer.close(0)
    (segment,) = folder.glob("*.rows")
    return segment, ends


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.rows"))


def sent_to(mock):
    return [
        time - START for insert in mock.inserts for (time,) in struct.iter_unpack(">q", insert.timestamps)
    ]


KILLED_WRITER = """
    import os, signal, sys
    from iotpool import SessionPool

    url, database, target, folder, start, is_online = sys.argv[1:]
    writer = SessionPool(url, database=database or None, min_size=0).writer(spool=folder, max_delay=60)
    for row in [*range(2000), 7]:
        value = -1.0 if row == 7 and writer.stats().accepted < 2000 else float(row)
        writer.write(target, int(start) + row, {"v": value}, {"id": f"d{row % 3}"})
    writer.spooled().result()
    if is_online:
        writer.flush()
        writer._dispatcher._record_progress()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def kill_a_writer(site, folder, url):
    arguments = url, site.database or "", site.target, folder, START, "yes" * (url == site.url)
    result = run_program(KILLED_WRITER, *arguments)
    assert result.returncode == -signal.SIGKILL, result.stderr


def test_a_killed_process_loses_no_spooled_row(site, tmp_path):
    kill_a_writer(site, tmp_path, f"127.0.0.1:{free_port()}")
    with site.pool() as pool, pool.writer(spool=tmp_path) as writer:
        writer.write(site.target, START + 1999, {"v": 0.5}, {"id": "d1"})
    assert site.read() == numbered(range(2000)) | {1999: 0.5}
    assert counts(writer) == (2002, 0, 0, 0)


@pytest.mark.parametrize("is_killed", [False, True], ids=["closed", "killed"])
def test_the_next_run_brings_back_nothing_that_it_has_deleted(site, tmp_path, is_killed):
    if is_killed:
        kill_a_writer(site, tmp_path, site.url)
    else:
        with site.pool() as pool, pool.writer(spool=tmp_path) as writer:
            site.write(writer, range(2000), devices=3)
    site.correct(3, -3.0)
    with site.pool() as pool:
        pool.execute(site.deletion(1500, 2000))
        pool.writer(spool=tmp_path).close()
    assert site.read() == numbered(range(1500)) | {3: -3.0}
    assert not list(tmp_path.glob("*.rows"))


def test_a_spool_of_format_1_opens_whole(tree_pool, tmp_path):
    """Its window has rows 0 to 4, of which the server has lost two. Rows 5 to 9 are unsent."""
    shutil.copytree(Path(__file__).with_name("spool_format_1"), tmp_path, dirs_exist_ok=True)
    device = "root.test.spool_format_1"
    rows = [(START + n, n, n / 2, f"row {n}") for n in range(10)]
    times, *columns = zip(*rows[:3], strict=True)
    tree_pool.insert_tablet(Tablet(device, times, dict(zip("nxs", columns, strict=True))))
    try:
        with tree_pool.writer(spool=tmp_path) as writer:
            pass
        assert list(tree_pool.query(f"SELECT n, x, s FROM {device}").rows(ticks=True)) == rows
        assert (writer.stats().stored, writer.stats().replayed) == (5, 2)
    finally:
        tree_pool.execute(f"DELETE TIMESERIES {device}.*")


def test_an_outage_fills_the_disk_and_not_memory(mock, tmp_path):
    mock.stop()
    options = {"spool": tmp_path, "max_bytes": 20_000, "spool_bytes": 400_000}
    with SessionPool(mock.url, min_size=0, reconnect_interval=0.02) as pool, pool.writer(**options) as writer:
        rows = 0
        while rows < 9000:
            writer.write(DEVICE, START + rows, {"v": 1.0})
            rows += 1
        while writer.try_write(DEVICE, START + rows, {"v": 1.0}):
            rows += 1
        assert 200_000 < size_of(tmp_path) <= 400_000
        mock.start()
        for row in range(rows, 30_000):
            writer.write(DEVICE, START + row, {"v": 1.0})
    assert sent_to(mock) == list(range(30_000))
    assert size_of(tmp_path) <= 400_000


def test_on_full_governs_the_spools_limit(offline, tmp_path):
    writer = offline.writer(spool=tmp_path, spool_bytes=20_000, on_full="raise")
    with pytest.raises(PoolTimeout):
        for row in range(1000):
            writer.write(DEVICE, START + row, {"v": 1.0})
    writer.close(0)
    again = offline.writer(spool=tmp_path)
    again.close(0)
    assert counts(again) == counts(writer) == (0, 0, 0, row)


def test_segments_go_once_their_rows_are_on_the_servers_disk(mock_pool, tmp_path):
    with mock_pool.writer(spool=tmp_path) as writer:
        writer.write(DEVICE, START, {"v": 1.0})
        writer.flush()
        assert size_of(tmp_path) == writer.stats().spool_bytes > 0
        mock_pool.checkpoint()
        assert size_of(tmp_path) == writer.stats().spool_bytes == 0


def test_a_subprocess_that_is_starting_does_not_hold_the_spool(offline, tmp_path):
    writer = offline.writer(spool=tmp_path)
    inherited = os.dup(writer._spool._progress_file)  # as a child has it between fork and exec
    writer.close()
    offline.writer(spool=tmp_path).close()
    os.close(inherited)
    assert not list(tmp_path.glob("part-*"))


def test_a_spool_has_one_database_and_format(offline, mock, tmp_path):
    offline.writer(spool=tmp_path).close()
    with SessionPool(mock.url, database="plant") as pool, pytest.raises(SpoolError, match="made for"):
        pool.writer(spool=tmp_path)
    (tmp_path / "spool.json").write_text('{"format": 3, "model": "tree", "database": null}')
    with pytest.raises(SpoolError, match="made for"):
        offline.writer(spool=tmp_path)
    with offline.writer() as writer, pytest.raises(SpoolError, match="no spool"):
        writer.spooled()


def test_rows_spooled_one_by_one_still_share_a_request(mock, mock_pool, tmp_path):
    with mock_pool.writer(spool=tmp_path, max_delay=60) as writer:
        for row in range(50):
            writer.write(DEVICE, START + row, {"v": 1.0})
            writer.spooled().result(30)
        assert not mock.inserts
    assert [insert.size for insert in mock.inserts] == [50]


def test_progress_that_cannot_be_recorded_is_told(mock_pool, tmp_path, monkeypatch):
    def pwrite(file, data, offset):
        if os.readlink(f"/proc/self/fd/{file}").endswith(".progress"):
            raise OSError(errno.EIO, "Input/output error")
        return real(file, data, offset)

    real, writer = os.pwrite, mock_pool.writer(spool=tmp_path)
    monkeypatch.setattr(os, "pwrite", pwrite)
    writer.write(DEVICE, START, {"v": 1.0})
    with pytest.raises(SpoolError, match="cannot record"):
        writer.close()


def test_rows_that_fail_for_good_are_kept_for_the_importer(site, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    site.correct(0, 0.0)
    with site.pool() as pool:
        with pool.writer(spool=tmp_path, on_error=lambda _: None) as writer:
            writer.write(site.target, START + 1, {"v": 'a "word"', "w": 1.5}, {"id": "d0"})
        pool.execute(
            f"ALTER TABLE {site.target} DROP COLUMN v"
            if site.database
            else f"DELETE TIMESERIES {site.target}.d0.v"
        )
        (kept,) = tmp_path.glob("failed*.jsonl")
        import_files(pool, kept, site.database and site.target)
    assert (site.read(), site.read("w")) == ({1: 'a "word"'}, {1: 1.5})
    assert kept.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("left", [5, 60])
def test_a_torn_tail_costs_no_other_row(offline, mock, mock_pool, tmp_path, caplog, left):
    segment, ends = spool_blocks(offline, tmp_path, range(3), range(3, 6))
    os.truncate(segment, ends[0] + left)
    with mock_pool.writer(spool=tmp_path) as writer:
        writer.write(DEVICE, START + 9, {"v": 1.0})
    assert sent_to(mock) == [0, 1, 2, 9] and "torn" in caplog.text


@pytest.mark.parametrize(("offset", "counted"), [(10, 1), (100, 3)], ids=["head", "rows"])
def test_a_damaged_block_costs_no_other_row(offline, mock, mock_pool, tmp_path, offset, counted):
    segment, ends = spool_blocks(offline, tmp_path, range(3), range(3, 6), range(6, 9))
    data = bytearray(segment.read_bytes())
    data[ends[0] + offset] ^= 1
    segment.write_bytes(data)
    writer = mock_pool.writer(spool=tmp_path)
    with pytest.raises(WriteError, match=f"damaged at byte {ends[0]}"):
        writer.close()
    assert sent_to(mock) == [0, 1, 2, 6, 7, 8]
    assert counts(writer) == (6, counted, 0, 0)


def test_a_missing_segment_is_reported(offline, mock, mock_pool, tmp_path):
    for row in range(3):
        writer = offline.writer(spool=tmp_path)
        writer.write(DEVICE, START + row, {"v": 1.0})
        writer.close(0)
    sorted(tmp_path.glob("*.rows"))[1].unlink()
    with pytest.raises(WriteError, match="more rows may be lost"):
        mock_pool.writer(spool=tmp_path).close()
    assert sent_to(mock) == [0, 2]


def test_a_full_disk_costs_no_row_and_keeps_the_order(mock, tmp_path, monkeypatch, caplog):
    def full(file, data, offset):
        real(file, data[:20], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_and_wait(rows, condition):
        for row in rows:
            writer.write(DEVICE, START + row, {"v": 1.0})
        wait_for(condition)

    real = os.pwrite
    mock.stop()
    with SessionPool(mock.url, min_size=0, reconnect_interval=0.02) as pool:
        writer = pool.writer(spool=tmp_path, max_bytes=20_000, max_delay=0.01)
        write_and_wait(range(1000), lambda: size_of(tmp_path) > 30_000 and not writer.log)
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwrite", full)
            write_and_wait(range(1000, 1010), lambda: writer.stats().unspooled >= 10)
        write_and_wait(range(1010, 1100), lambda: "takes rows again" in caplog.text)
        mock.start()
    assert sent_to(mock) == list(range(1100)) and "No space left" in caplog.text


WORKERS = """
    import os, signal, sys, time
    from iotpool import SessionPool

    url, offline_url, database, target, folder, start = sys.argv[1:]
    options = {"database": database or None, "min_size": 0}

    def write(writer, rows):
        for row in rows:
            writer.write(target, int(start) + row, {"v": float(row)}, {"id": "d0"})

    survivor = SessionPool(url, **options).writer(spool=folder)
    inherited = SessionPool(offline_url, **options).writer(spool=folder)
    write(survivor, range(10))
    for worker in 1, 2, 3:
        if not os.fork():
            writer = inherited if worker > 1 else SessionPool(offline_url, **options).writer(spool=folder)
            write(writer, range(10 * worker, 10 * worker + 10))
            writer.spooled().result()
            os.kill(os.getpid(), signal.SIGKILL)
    assert [os.wait()[1] for _ in range(3)] == [signal.SIGKILL] * 3
    inherited.close(0)
    while survivor.stats().stored < 40:
        time.sleep(0.05)
    survivor.close()
    print(survivor.stats().accepted)
"""


def test_prefork_workers_share_a_folder_and_a_survivor_sends_the_rows_of_the_dead(site, tmp_path):
    result = run_program(
        WORKERS, site.url, f"127.0.0.1:{free_port()}", site.database or "", site.target, tmp_path, START
    )
    assert (result.returncode, result.stdout) == (0, "40\n"), result.stderr
    assert site.read() == numbered(range(40))
    assert not list(tmp_path.rglob("*.rows"))


def test_the_rows_of_another_part_go_before_new_ones(offline, mock, mock_pool, tmp_path):
    with offline.writer(spool=tmp_path):
        second = offline.writer(spool=tmp_path)
        second.write(DEVICE, START, {"v": 1.0})
        second.close(0)
    with mock_pool.writer(spool=tmp_path, max_delay=0) as writer:
        writer.write(DEVICE, START + 1, {"v": 1.0})
    assert sent_to(mock) == [0, 1]
