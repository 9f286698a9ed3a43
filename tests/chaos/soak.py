"""`make soak`: a light, steady load with a fault now and then must leave memory, threads and files flat."""

import asyncio
import itertools
import os
import sys
import threading
import time
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import pytest

from iotpool import AsyncSessionPool, ConnectError, OutcomeUnknown, RowRecord, SessionPool
from tests.chaos.ledger import START
from tests.support.proxy import Proxy
from tests.support.servers import quick_server

SECONDS = 60 * float(os.environ.get("MINUTES", 20))
DEVICES = 20
FIELDS = [f"f{index}" for index in range(8)]


class Load:
    """Each job numbers its rows from 0, and ``written`` has its count by database and target."""

    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self.stop, self.written = threading.Event(), Counter()

    def pool(self, database=None, kind=SessionPool):
        """A checkpoint may open a pool's second session, so many must have come before the baseline."""
        options = {"reconnect_interval": 0.2, "checkpoint_interval": SECONDS / 40}
        return kind(self.url, database=database, pool_size=2, min_size=0, **options)

    def steps(self, place, rows, pause):
        while not self.stop.wait(pause):
            yield range(self.written[place], self.written[place] + rows)
            self.written[place] += rows

    def writer(self, database=None, target="root.soak.writer", spool=None):
        with self.pool(database) as pool, pool.writer(spool=spool) as writer:
            for rows in self.steps((database, target), 200, 0.25):
                for row in rows:
                    writer.write(target, START + row, dict.fromkeys(FIELDS, float(row)), tags_of(row))

    def spooled_writer(self):
        self.writer("soak", "spooled", self.folder)

    def frames_and_queries(self, target="root.soak.frames"):
        with self.pool() as pool:
            methods = itertools.cycle(["tablets", "tablets", "tsfile"])
            for rows in self.steps((None, target), 1000, 5):
                times = START + np.array(rows)
                frame = pa.table({"time": times, "id": ["d0"] * len(rows), "f0": np.array(rows, float)})
                pool.write_frame(frame, target, time="time", tags=["id"], method=next(methods))
                with suppress(OutcomeUnknown, ConnectError):  # A query is not resent.
                    found = pool.query(f"SELECT f0 FROM {target}.d0 WHERE time >= ?", [START + rows[0]])
                    assert found.to_arrow().num_rows == len(rows)

    def short_lived_pools(self, target="root.soak.brief"):
        for rows in self.steps((None, target), 2, 3):
            with self.pool() as pool, pool.writer() as writer:
                pool.insert_record(target, record_of(rows[0]))
                writer.write(target, START + rows[1], {"f0": float(rows[1])}, tags_of(rows[1]))

    def tasks(self, target="tasks"):
        async def main():
            async with self.pool("soak", AsyncSessionPool) as pool:
                for rows in self.steps(("soak", target), 20, 0.5):
                    await asyncio.gather(*[pool.insert_record(target, record_of(row)) for row in rows])

        asyncio.run(main())

    def check(self):
        for (database, target), count in self.written.items():
            source = target if database else f"{target}.* ALIGN BY DEVICE"
            with self.pool(database) as pool:
                found = np.array([row[-2:] for row in pool.query(f"SELECT count(f0), sum(f0) FROM {source}")])
            assert found.sum(axis=0).tolist() == [count, count * (count - 1) / 2], target


def tags_of(row):
    return {"id": f"d{row % DEVICES}"}


def record_of(row):
    return RowRecord(START + row, {"f0": float(row)}, tags=tags_of(row))


def sample_while_striking(proxy, jobs):
    """MiB, Python's blocks, threads and descriptors for each second, and the number of faults."""
    random, process, began = Random(1), psutil.Process(), time.monotonic()
    samples, faults = array("d"), []  # An array, so that the samples add no blocks.
    while time.monotonic() < began + SECONDS and not any(job.done() for job in jobs):
        time.sleep(1)
        memory = process.memory_info().rss / 2**20
        samples.extend((memory, sys.getallocatedblocks(), process.num_threads(), process.num_fds()))
        if len(samples) // 4 % 10 == 0:
            direction = random.choice([proxy.requests, proxy.replies])
            faults.append(
                random.choice([direction.cut_after, direction.half_close_after])(random.randrange(999))
            )
    return np.reshape(samples, (-1, 4)), sum(fault.is_set() for fault in faults)


@pytest.mark.timeout(SECONDS + 600)
def test_memory_threads_and_descriptors_stay_flat(tmp_path):
    with quick_server(heap="2G") as server, Proxy(server.url) as proxy, ThreadPoolExecutor(5) as threads:
        load = Load(proxy.url, tmp_path)
        works = [
            load.writer,
            load.spooled_writer,
            load.frames_and_queries,
            load.short_lived_pools,
            load.tasks,
        ]
        jobs = [threads.submit(work) for work in works]
        try:
            samples, faults = sample_while_striking(proxy, jobs)
        finally:
            load.stop.set()
        for job in jobs:
            job.result()
        proxy.resume()
        load.check()
    print(f"\n{load.written.total():,} rows and {faults} faults. Medians of each tenth of the time:")
    tenths = [[median(column) for column in part.T] for part in np.array_split(samples, 10)]
    for memory, blocks, thread_count, descriptors in tenths:
        print(f"{memory:6.1f} MiB {blocks:9,.0f} blocks {thread_count:.0f} threads {descriptors:.0f} files")
    memory, blocks, thread_count, descriptors = np.array(tenths).T
    assert memory[-1] < 1.03 * memory[5:7].max() and blocks[-1] < 1.03 * blocks[5:7].max()
    assert thread_count[-1] <= thread_count[:3].max() + 2 and descriptors[-1] <= descriptors[:3].max() + 2
