"""Ctrl-C, crashes and ``--resume``."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import iotpool
from iotpool.formats import delimited
from iotpool.importer import Observer, import_files, run
from tests.support.imports import run_import

ROWS = 3000
BAD_ROWS = (10, 1500, 2990)
GOOD = [row for row in range(ROWS) if row not in BAD_ROWS]
SMALL_STEPS = {"_PIECE_BYTES": 2000, "_PIECE_BYTES_PER_COLUMN": 0}


@pytest.fixture
def path(write, monkeypatch):
    """About fifteen pieces, with a checkpoint after every fourth."""
    for name, value in SMALL_STEPS.items():
        monkeypatch.setattr(delimited, name, value)
    monkeypatch.setattr(run, "CHECKPOINT_BYTES", 16_000)
    return write("time,v\n" + "".join(f"{row},{'ERR' if row in BAD_ROWS else row}\n" for row in range(ROWS)))


class AfterPieces(Observer):
    def __init__(self, count, action):
        self.count, self.action, self.stored = count, action, None

    def stage(self, name, total_bytes):
        self.stored = 0 if name == "Storing" else None

    def advance(self, size):
        if self.stored is not None:
            self.stored += 1
            if self.stored == self.count:
                self.action()


def interrupt(pool, path, device):
    with pytest.raises(KeyboardInterrupt) as caught:
        import_files(pool, path, device, observer=AfterPieces(7, lambda: signal.raise_signal(signal.SIGINT)))
    return caught.value.report


def totals(pool, device):
    return next(iter(pool.query(f"SELECT count(v), sum(v) FROM {device}")))


def state_files():
    return list(Path(os.environ["XDG_STATE_HOME"]).glob("iotpool/*"))


def test_resume_sends_only_the_rest_and_counts_the_whole(tree_pool, path, device):
    before = interrupt(tree_pool, path, device)
    assert 0 < before.rows == totals(tree_pool, device)[0] < len(GOOD)
    tree_pool.execute(f"INSERT INTO {device}(time, v) ALIGNED VALUES (0, 1000000)")
    report = import_files(tree_pool, path, device, resume=True)
    assert (report.rows, report.points, report.rejected, report.durable) == (len(GOOD), len(GOOD), 3, True)
    assert totals(tree_pool, device) == (len(GOOD), sum(GOOD) + 1_000_000)
    (rejects,) = report.rejects_files
    assert [line.split(",")[0] for line in rejects.read_text().splitlines()[1:]] == ["12", "1502", "2992"]
    assert state_files() == []


def test_resume_refuses_anything_that_changed(iotdb_server, tree_pool, proxy, path, device):
    interrupt(tree_pool, path, device)
    same = [path, "--resume", "--url", iotdb_server.url, "--to", device]
    for change, named in (
        (["--to", f"{device}_2"], "target"),
        (["--url", proxy.url], "server"),
        (["--null", "5"], "set of options"),
    ):
        result = run_import(*same, *change)
        assert (result.status, f"the {named} is not that of" in result.text) == (2, True), result.text
    content, before = path.read_bytes(), path.stat()
    path.write_bytes(content.replace(b"\n7,7\n", b"\n7,8\n"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the file is not that of" in run_import(*same).text
    path.write_bytes(content)
    assert run_import(*same).counts == (len(GOOD), len(GOOD), 3)


def test_the_state_has_a_version_and_no_password(iotdb_server, path, device):
    with iotpool.SessionPool(f"iotdb://root:root@{iotdb_server.url}") as pool:
        interrupt(pool, path, device)
        (state,) = state_files()
        assert "root" not in state.read_text().replace(device, "").replace(str(path.parent), "")
        state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 99}))
        with pytest.raises(iotpool.DataError, match="format version 99"):
            import_files(pool, path, device, resume=True)


# As version 0.1.0 left it, after two of four files. The words in capitals stand for what differs by run.
FORMAT_1 = (
    '{"version": 1, "identity": {"server": "SERVER/ None None", "target": "DEVICE", "set of options":'
    " \"Options(target='DEVICE', time=(), time_format=None, time_unit=None, time_origin=None, zone=None,"
    " tags=(), attributes=(), exclude=(), pivot=(), types={'v': <DataType.DOUBLE: 4>}, null=('x',),"
    " encoding=None, separator=None, decimal=None, header_line=None, dialect=None, prefer_iotdb=False,"
    " sheet=None, aligned=True, duplicates='error', method='auto')\","
    ' "file": ["49:06af594d", "59:d379522d", "59:d8353c9a", "59:6821e4c8"]},'
    ' "position": {"pieces": 2, "rows": 18, "points": 18, "rejected": 2,'
    ' "rejects": {"iotpool_line,iotpool_reason,time,v\\n": ["FOLDER/0.rejects.csv", 200]}}}'
)


def test_an_import_that_format_1_recorded_goes_on(iotdb_server, tree_pool, device, write, tmp_path):
    for day in range(4):
        write(
            "time,v\n" + "".join(f"{day * 10 + n},{'ERR' if n == 5 else n}\n" for n in range(10)),
            f"{day}.csv",
        )
    reason = "column 'v': the value is not a number that a DOUBLE can hold"
    earlier = f"7,in in/0.csv: {reason},5,ERR\n7,in in/1.csv: {reason},15,ERR\n"
    rejects = write(f"iotpool_line,iotpool_reason,time,v\n{earlier}", "0.rejects.csv")
    digest = hashlib.sha256(bytes(tmp_path.resolve() / "0.csv")).hexdigest()[:24]
    state = Path(os.environ["XDG_STATE_HOME"], "iotpool", f"import-{digest}.json")
    state.parent.mkdir()
    state.write_text(
        FORMAT_1.replace("SERVER", iotdb_server.url)
        .replace("DEVICE", device)
        .replace("FOLDER", str(tmp_path))
    )
    report = import_files(tree_pool, tmp_path, device, types={"v": "DOUBLE"}, null=["x"], resume=True)
    assert (report.rows, report.points, report.rejected, totals(tree_pool, device)) == (36, 36, 4, (18, 80))
    assert [line.split(",")[-2] for line in rejects.read_text().splitlines()] == [
        "time",
        "5",
        "15",
        "25",
        "35",
    ]


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
def test_a_process_that_is_stopped_can_be_resumed(iotdb_server, tree_pool, path, device, name, status):
    script = f"""
import itertools, signal
from iotpool.cli import main
from iotpool.importer import run, sending
from iotpool.formats import delimited
vars(delimited).update({SMALL_STEPS})
run.CHECKPOINT_BYTES = {run.CHECKPOINT_BYTES}
send, calls = sending.StepSender.send, itertools.count()
stop = lambda: signal.raise_signal(signal.{name})
sending.StepSender.send = lambda *args: stop() if next(calls) == 10 else send(*args)
signal.signal(signal.SIGINT, signal.default_int_handler)
main()
"""
    arguments = [path, "--url", iotdb_server.url, "--to", device]
    done = subprocess.run(
        [sys.executable, "-c", script, "import", *arguments], capture_output=True, text=True
    )
    assert (done.returncode, "--resume" in done.stderr) == (status, status == 130), done.stderr
    result = run_import(*arguments, "--resume")
    assert ("Resuming after" in result.text, result.counts) == (True, (len(GOOD), len(GOOD), 3))
    assert totals(tree_pool, device) == (len(GOOD), sum(GOOD))


@pytest.mark.parametrize("method", ["tablets", pytest.param("tsfile", marks=pytest.mark.slow)])
def test_a_server_crash_in_mid_import_loses_nothing(crash_server, path, device, method, monkeypatch):
    def crash():
        assert method == "tsfile" or totals(pool, device)[0] > 0
        crash_server.nodes[0].kill()
        crash_server.nodes[0].start()

    # Rows go out piece by piece, so some are acknowledged and not yet flushed when the server dies.
    monkeypatch.setattr(run, "WINDOW_BYTES", 1)
    with iotpool.SessionPool(crash_server.url, retry_timeout=200) as pool:
        report = import_files(pool, path, device, method=method, observer=AfterPieces(8, crash))
        assert (report.rows, report.points, report.durable) == (len(GOOD), len(GOOD), True)
        assert totals(pool, device) == (len(GOOD), sum(GOOD))
