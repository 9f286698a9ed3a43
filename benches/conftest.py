"""IOTPOOL_BENCH_URL names a running server on this machine; without it the benchmarks start their own."""

import compileall
import itertools
import os
import platform
from contextlib import closing
from functools import cache
from importlib.metadata import version

import psutil
import pytest

import iotpool
from benches import ways
from benches.harness import TINY, java, tables, works
from benches.harness.bench import Bench, Stopwatch
from benches.harness.results import Results
from benches.harness.run import Run
from benches.harness.store import Store
from iotpool.local import LocalServer
from iotpool.local.server import DEFAULT_VERSION
from tests.support.servers import quick_server, running_server

HEAP = "8G"
WHOLE_HEAP_AT_ONCE = "-XX:InitialRAMPercentage=100"  # -Xms would also reach the small ConfigNode
RESULTS = Results()
FIRST = ["test_shapes.py", "test_writer.py"]  # the figures of the README


@pytest.fixture(scope="session", autouse=True)
def _byte_code():
    """As pip leaves an installed package. A checkout may never have been allowed to write it."""
    compileall.compile_dir(iotpool.__path__[0], quiet=1)


@pytest.fixture(scope="session")
def bench_server():
    """Use only its ``url``."""
    server = running_server("IOTPOOL_BENCH_URL") or (
        quick_server(heap="4G") if TINY else LocalServer(heap=HEAP, jvm_options=[WHOLE_HEAP_AT_ONCE])
    )
    with server as started:
        yield started


@pytest.fixture(scope="session")
def store(bench_server, tmp_path_factory):
    with closing(Store(bench_server.url)) as store:
        if isinstance(bench_server, LocalServer) and not TINY:
            _warm_up(store, tmp_path_factory.mktemp("warm-up"))
        yield store


def _warm_up(store, folder):
    """Lets the JVMs compile what both kinds of write need, as on a server in use."""
    cases = [("decade", 150_000, True), ("meters", 400_000, True), ("fleet", 400_000, False)]
    for (name, rows, aligned), model in itertools.product(cases, works.MODELS):
        work = works.get(name, model, rows).named(name, aligned=aligned or model == "table")
        for way in [java.write] + [ways.write_frame(method="tsfile")] * 4:
            way(Run(folder, store, work))
    store.clear()


@pytest.fixture
def bench(benchmark, request, tmp_path):
    """Starts the server only for a benchmark that writes, or that asks for ``bench_server``."""
    with closing(
        Bench(benchmark, RESULTS, tmp_path, cache(lambda: request.getfixturevalue("store")))
    ) as bench:
        yield bench
    for file in tmp_path.iterdir():
        if file.is_file():
            file.unlink()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: FIRST.index(item.path.name) if item.path.name in FIRST else len(FIRST))
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=Stopwatch.read))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if not RESULTS.timings:
        return
    for title, table in [
        ("writes, for each point", tables.writes),
        ("other jobs", tables.others),
        ("where we are not ahead", tables.shortfalls),
        ("nanoseconds a point, until on disk", tables.shapes),
        ("goals (a tiny run says nothing about them)" if TINY else "goals", tables.goals),
    ]:
        terminalreporter.section(title)
        terminalreporter.line(table(RESULTS))
    if not TINY:
        RESULTS.setting = _setting()
        RESULTS.save()


def _setting():
    from cpuinfo import get_cpu_info  # comes with pytest-benchmark

    server = (
        "a running server" if "IOTPOOL_BENCH_URL" in os.environ else f"IoTDB {DEFAULT_VERSION} (heap {HEAP})"
    )
    packages = ", ".join(f"{name} {version(name)}" for name in ("apache-iotdb", "numpy", "pandas", "pyarrow"))
    return (
        f"{get_cpu_info().get('brand_raw', platform.machine())}, {os.cpu_count()} cores and "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, shared by the client and {server}. "
        f"{platform.system()}, Python {platform.python_version()}, {packages}."
    )
