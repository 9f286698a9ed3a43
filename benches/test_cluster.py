"""Three DataNodes with two replicas, all on this machine."""

import time
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest

from benches.harness import TINY, sized
from iotpool import RowRecord, SessionPool, Tablet
from iotpool.local import LocalServer
from tests.support.mock_server import wait_for
from tests.support.servers import fresh_name, quick_server

pytestmark = pytest.mark.slow

DEVICES = 200
FIELDS = [f"s{number}" for number in range(10)]
START = 1_700_000_000_000

FOLLOWING, FORWARDED = "following advice", "one node forwards"


@pytest.fixture(scope="module")
def cluster():
    with quick_server(data_nodes=3) if TINY else LocalServer(data_nodes=3) as server:
        yield server


class Fleet:
    """A pool that knows its devices, and a count of the rows that it wrote."""

    def __init__(self, cluster, database, *, discover):
        self.pool = SessionPool(cluster.url, database=database, discover=discover)
        self.target = fresh_name("t") if database else f"root.bench.{fresh_name('d')}"
        self.rows = 0
        wait_for(lambda: len(self.pool.client.executor.reachable_nodes()) == (3 if discover else 1))
        self.pool.insert_tablet(self.tablet(DEVICES))
        for record in self.records(DEVICES):
            self.pool.insert_record(self.target, record)

    def tablet(self, rows):
        numbers = np.arange(self.rows, self.rows + rows)
        self.rows += rows
        tags = {"device": pa.array([f"d{device}" for device in range(DEVICES)]).take(numbers % DEVICES)}
        return Tablet(self.target, START + numbers, dict.fromkeys(FIELDS, numbers.astype(float)), tags=tags)

    def records(self, rows):
        self.rows += rows
        return [
            RowRecord(START + n, dict.fromkeys(FIELDS, float(n)), tags={"device": f"d{n % DEVICES}"})
            for n in range(self.rows - rows, self.rows)
        ]

    def check_and_close(self):
        source = self.target if self.pool.client.table_model else f"{self.target}.* GROUP BY LEVEL = 0"
        expected = [(self.rows, self.rows * (self.rows - 1) / 2)]
        with self.pool:  # replicas trail their leader
            wait_for(lambda: list(self.pool.query(f"SELECT count(s0), sum(s0) FROM {source}")) == expected)


def tablets(run, fleet, rows):
    tablet = fleet.tablet(rows)
    with run.timed():
        fleet.pool.insert_tablet(tablet)


def single_records(run, fleet, rows):
    records = fleet.records(rows)
    with run.timed():
        for record in records:
            fleet.pool.insert_record(fleet.target, record)


@pytest.mark.parametrize("database", [None, "bench"], ids=["tree", "table"])
@pytest.mark.parametrize(
    ("write", "rows"), [(tablets, sized(100_000, 2000)), (single_records, sized(500, 20))]
)
def test_advice(bench, cluster, database, write, rows):
    fleets = {name: Fleet(cluster, database, discover=name == FOLLOWING) for name in (FOLLOWING, FORWARDED)}
    title = f"cluster, {write.__name__.replace('_', ' ')}, {'table' if database else 'tree'}"
    ways = {name: lambda run, fleet=fleet: write(run, fleet, rows) for name, fleet in fleets.items()}
    timings = bench.compare(title, ways, count=rows * len(FIELDS), unit="point", rounds=sized(3, 1))
    for fleet in fleets.values():
        fleet.check_and_close()
    gain = timings[FORWARDED].acknowledged / timings[FOLLOWING].acknowledged
    bench.goal(f"{title}: times faster by following advice", gain, at_least=1)


def schema_leader(fleet):
    regions = fleet.pool.query("SHOW SCHEMA REGIONS OF DATABASE root.bench").to_pandas()
    return next((f"127.0.0.1:{port}" for port in regions["RpcPort"][regions["Role"] == "Leader"]), None)


@pytest.mark.parametrize("leads", ["data", "the schema"])
def test_fail_over(bench, cluster, leads):
    """The longest time between two acknowledged records after a kill."""
    fleet, pauses = Fleet(cluster.start(), None, discover=True), []
    wait_for(lambda: schema_leader(fleet))
    fleet.pool.execute("FLUSH")  # what a kill may cost unflushed rows is not the matter here
    victim = schema_leader(fleet)
    if leads == "data":
        in_use = fleet.pool.client.executor.cluster.leaders.values()
        victim = next(url for url in [*in_use, *cluster.urls] if url and url != victim)

    def way(run):
        records = fleet.records(2 * DEVICES)
        cluster.nodes[cluster.urls.index(victim)].kill()
        with run.timed():
            times = [time.perf_counter()]
            for record in records:
                fleet.pool.insert_record(fleet.target, record)
                times.append(time.perf_counter())
        pauses.append(max(after - before for before, after in pairwise(times)))

    title = f"cluster, single records after the kill of a node that leads {leads}"
    bench.compare(title, {FOLLOWING: way}, count=2 * DEVICES, unit="record", warm_up=False, rounds=1)
    fleet.check_and_close()
    bench.goal(f"fail-over, a node that leads {leads}: longest pause in seconds", max(pauses), at_most=2)
