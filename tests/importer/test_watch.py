"""``--watch``."""

import gzip
import json
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import iotpool
from iotpool.importer import Observer, import_files, ledger, watch
from tests.support.imports import COMMAND, stored
from tests.support.users import new_user


class Transcript(Observer):
    text = ""

    def say(self, text):
        self.text += text + "\n"


@contextmanager
def watching(pool, folder, device, **options):
    stop, said = threading.Event(), Transcript()
    with ThreadPoolExecutor(1) as threads:
        said.report = threads.submit(
            import_files, pool, folder, device, watch=True, stop=stop, observer=said, **options
        )
        try:
            yield said
        finally:
            stop.set()
            said.report.result()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def wait_for(tree_pool, device):
    return lambda *values: wait_until(lambda: [row["v"] for row in stored(tree_pool, device)] == list(values))


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(watch, "RETRY_SECONDS", 0.1)
    for module in (watch, ledger):
        monkeypatch.setattr(module, "WHOLE_FILE_SECONDS", 0.3)


def test_files_and_lines_are_taken_as_they_come(tree_pool, device, write, tmp_path, wait_for):
    log = write("time,v\n1,1\n2,2", "a.csv")
    with watching(tree_pool, tmp_path, device) as said:
        wait_for(1)
        write("time,v\n5,1\n5,2\n", "b conflict.csv")
        write(b"\0\1 no table", "b garbage.csv")
        write(gzip.compress(b"time,v\n3,3\n"), "later/c.csv.gz")
        wait_for(1, 3)
        with log.open("a") as file:
            file.write(".5\n")
        wait_for(1, 2.5, 3)
        write("time,v\n4,4\n", "b garbage.csv")
        wait_for(1, 2.5, 3, 4)
    reported = [line for line in said.text.splitlines() if line.startswith("Not imported")]
    assert sorted("conflict" in line for line in reported) == [False, True]
    assert (said.report.result().rows, said.report.result().durable) == (4, True)


def test_an_outage_is_outlasted(proxy, device, write, tmp_path, wait_for):
    write("time,v\n1,1\n", "a.csv")
    with (
        iotpool.SessionPool(proxy.url, discover=False, retry_timeout=0.2, wait_timeout=0.2) as pool,
        watching(pool, tmp_path, device) as said,
    ):
        wait_for(1)
        proxy.refuse()
        proxy.cut()
        write("time,v\n2,2\n", "b.csv")
        wait_until(lambda: "Trying again" in said.text)
        proxy.accept()
        wait_for(1, 2)
        wait_until(lambda: "working again" in said.text)
    assert (said.text.count("Trying again"), "Not imported" in said.text) == (1, False)


def test_a_file_that_the_server_refuses_holds_up_no_other(iotdb_server, tree_pool, device, write, tmp_path):
    for name in "abc":
        write("time,v\n1,1\n", f"{name}.csv")
    with new_user(tree_pool) as login:
        for name in "bc":
            tree_pool.execute(f"GRANT WRITE ON {device}.{name}.** TO USER {login['username']}")
        with (
            iotpool.SessionPool(iotdb_server.url, **login) as pool,
            watching(pool, tmp_path, device, tags_from_name="{name}.csv") as said,
        ):
            wait_until(lambda: "a.csv: " in said.text.partition("Not imported")[2])
            wait_until(lambda: stored(tree_pool, f"{device}.b") and stored(tree_pool, f"{device}.c"))
    assert said.text.count("Not imported") == 1


def test_the_command_waits_for_its_server_and_ends_cleanly(proxy, device, write, tmp_path, wait_for):
    write("time,v\n1,1\n")
    proxy.refuse()
    command = [*COMMAND, tmp_path / "*.csv", "--url", proxy.url, "--to", device, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("Trying again" in line for line in process.stderr)
            proxy.accept()
            assert any("Stored 1 row" in line for line in process.stderr)
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(), json.load(process.stdout)["rows"]) == (0, 1)
    wait_for(1)
