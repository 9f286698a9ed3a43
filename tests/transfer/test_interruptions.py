"""Transfers that are killed, and transfers whose link or server fails."""

import signal
import subprocess
import sys

import numpy as np
import pytest

from iotpool import SessionPool, Tablet
from iotpool.cli import transfer as commands
from iotpool.transfer import folder, source
from tests.support.servers import fresh_name
from tests.support.snapshots import table_snapshot, tree_snapshot

LONG_TTL = 9_000_000_000_000
DIES_HALFWAY = """
import os, sys
from iotpool.cli import main, transfer
from iotpool.transfer import source, store

source.SLICE_CELLS, store.CHECKPOINT_SECONDS = 40, 0
transfer._Terminal.progress = lambda _, share: share >= 0.5 and os.kill(os.getpid(), int(sys.argv[1]))
main(sys.argv[2:])
"""


class Place:
    """A subtree or a table of 4 devices with 100 rows each, and the name of another to move it to."""

    def __init__(self, url, model):
        self.database = "test" if model == "table" else None
        self.name = fresh_name("t") if self.database else f"root.test.{fresh_name('d')}"
        self.source, self.target = f"test.{self.name}" if self.database else self.name, f"{self.name}_2"
        with SessionPool(url, database=self.database, pool_size=1) as pool:
            if self.database:
                pool.execute("create database if not exists test")
            tags = {"unit": [f"u{row % 4}" for row in range(400)]}
            pool.insert_tablet(Tablet(self.name, np.arange(400), {"x": np.arange(400.0)}, tags=tags))
            ttl = (
                f"alter table {self.name} set properties ttl="
                if self.database
                else f"set ttl to {self.name}.** "
            )
            pool.execute(f"{ttl}{LONG_TTL}")
            pool.execute("flush test" if self.database else "flush root.test")
        self.expected = self.snapshot(url, self.name)

    def snapshot(self, url, name):
        with SessionPool(url, database=self.database, pool_size=1) as pool:
            return (table_snapshot if self.database else tree_snapshot)(pool, name)


@pytest.fixture
def slices_read(monkeypatch):
    numbers = []
    for kind in source.ServerSource, folder.FolderSource:
        monkeypatch.setattr(kind, "read", lambda self, n, read=kind.read: numbers.append(n) or read(self, n))
    return numbers


@pytest.fixture
def halfway(monkeypatch):
    """Has an action run once in each command, when half of its slices are done."""

    def install(action):
        def progress(terminal, share):
            if share >= 0.5 and not vars(terminal).get("has_acted"):
                terminal.has_acted = True
                action()

        monkeypatch.setattr(commands._Terminal, "progress", progress)

    return install


@pytest.mark.parametrize(
    ("model", "death"),
    [
        ("tree", signal.SIGKILL),
        ("table", signal.SIGKILL),
        pytest.param("table", signal.SIGINT, marks=pytest.mark.slow),
    ],
)
def test_each_command_resumes_where_it_was_killed(run, iotdb_server, slices_read, tmp_path, model, death):
    url = iotdb_server.url
    place = Place(url, model)
    for command, target in (
        (["export", place.source, "--output", tmp_path], None),
        (["import", tmp_path, "--to", place.target], place.target),
        (["copy", place.source, "--from", url, "--to", f"{place.name}_3"], f"{place.name}_3"),
    ):
        program = [sys.executable, "-c", DIES_HALFWAY, str(int(death)), *command, "--url", url]
        killed = subprocess.run(program, capture_output=True, text=True)
        assert killed.returncode == (130 if death == signal.SIGINT else -death), killed.stderr
        if target is None:
            assert "--resume" in run("import", tmp_path, status=2).output
            assert "--resume" in run(*command, status=2).output
            with (tmp_path / folder.JOURNAL).open("a") as journal:
                journal.write('{"slice": 1')
        slices_read.clear()
        assert "400 rows (400 points)" in run(*command, "--resume").stdout
        assert 0 < len(slices_read) <= len(list(tmp_path.glob("*/*.parquet"))) // 2
        assert target is None or place.snapshot(url, target) == place.expected
    assert not list(tmp_path.glob("*/.*"))


def test_a_result_that_is_cut_is_read_again(
    run, iotdb_server, tree_pool, proxy, device, monkeypatch, tmp_path
):
    tree_pool.insert_tablet(Tablet(device, np.arange(100_000), {"note": ["x" * 100] * 100_000}))
    monkeypatch.setattr(source, "CHUNK_BYTES", 1)
    in_chunks, attempts = source.in_chunks, []

    def cut_once(*arguments):
        attempts.append(None)
        for chunk in in_chunks(*arguments):
            yield chunk
            if len(attempts) == 1:
                proxy.cut()

    monkeypatch.setattr(source, "in_chunks", cut_once)
    for command in (
        ["export", device, "--url", proxy.url, "--output", tmp_path],
        ["copy", device, "--from", proxy.url, "--to", f"{device}_2"],
    ):
        attempts.clear()
        assert "100,000 rows (100,000 points)" in run(*command).stdout
        assert len(attempts) == 2
    assert list(tree_pool.query(f"select count(note) from {device}_2")) == [(100_000,)]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tree", "table"])
def test_either_server_may_crash_and_restart(
    run, iotdb_server, crash_server, small_slices, halfway, tmp_path, model
):
    steady, crashing = iotdb_server.url, crash_server.url
    place = Place(crashing, model)

    def crash():
        crash_server.nodes[0].kill()
        crash_server.nodes[0].start()

    halfway(crash)
    run("export", place.source, "--url", crashing, "--output", tmp_path)
    run("copy", place.source, "--from", crashing)
    assert place.snapshot(steady, place.name) == place.expected
    run("import", tmp_path, "--url", crashing, "--to", place.target)
    run("copy", place.source, "--from", steady, "--url", crashing, "--to", f"{place.name}_3")
    crash()
    assert (
        place.snapshot(crashing, place.target)
        == place.snapshot(crashing, f"{place.name}_3")
        == place.expected
    )
