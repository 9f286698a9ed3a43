"""Each way of writing, as a stream of numbered rows through a proxy of its own."""

import asyncio
import csv
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

import pyarrow as pa

from iotpool import (
    AsyncSessionPool,
    ConnectError,
    OutcomeUnknown,
    PoolTimeout,
    RowRecord,
    ServerError,
    SessionPool,
    Tablet,
    WriteError,
)
from iotpool.importer import import_files
from iotpool.writer import NotDrained
from tests.chaos.ledger import FIELDS, Fate, Ledger, Source
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name

# A FLUSH names its database, so none saves a row of the unflushed one from a crash.
FLUSHED, UNFLUSHED = "flushed", "test"
REQUEST_TIMEOUT = 2
SLACK = 10
"""Seconds by which a busy machine may let a deadline pass."""

_FAILURES = (ConnectError, OutcomeUnknown, PoolTimeout, ServerError)
_DRAIN_TIMEOUT = 120


class Stream:
    """``scene`` has the server's ``url``, a ``folder``, the ``exchanges``, and the event ``stop``."""

    home = UNFLUSHED
    overwrites = True
    is_struck = True
    pool = None
    may_be_edited = True
    """Whether another client corrects and deletes its rows."""

    def __init__(self, scene, seed):
        self.scene, self.random = scene, Random(seed)
        self.name = type(self).__name__
        self.database = self.home if self.takes_tables() else None
        self.target = fresh_name("t") if self.database else f"root.{self.home}.{fresh_name('d')}"
        self.proxy = Proxy(scene.url, round_trip=0.01)
        self.exchanges = scene.exchanges[self.proxy.url]
        self.ledger, self.errors = Ledger(), Counter()
        self.doubtful, self.unexpected = set(), []
        self.replayed, self.worst_overrun = 0, 0.0
        self.acknowledged = []
        # A hasty client gives up during a restart, and a patient one rides through it.
        patience = self.random.choice([2, 60])
        self.options = {
            "database": self.database,
            "pool_size": 2,
            "whole_numbers": "INT64",
            "min_size": 0,
            "reconnect_interval": 0.2,
            "request_timeout": REQUEST_TIMEOUT,
            "wait_timeout": patience,
            "retry_timeout": patience,
        }
        self._call_timeout = 2 * (patience + REQUEST_TIMEOUT)

    def takes_tables(self):
        return self.random.random() < 0.5

    def run(self):
        with self.hearing_of_failures(), SessionPool(self.proxy.url, **self.options) as pool:
            self.pool = pool
            self.write(pool)

    @contextmanager
    def hearing_of_failures(self):
        try:
            yield
        except WriteError as error:
            self.hear(error)

    def hear(self, error):
        """Only a row that a restart has made doubtful may be reported, and it must be named."""
        if not error.rows or error.count != len(error.rows) or "restarted" not in str(error):
            self.unexpected.append(error)
        self.doubtful |= {row.fields["n"] for row in error.rows if "n" in row.fields}

    def progress(self):
        """Grows with each acknowledgement."""
        return len(self.acknowledged)

    def rows_to_edit(self):
        """Acknowledged rows that the stream never writes again, but for the latest of their device.

        None while a recovery is due: a row that is deleted before it is restored cannot stay deleted.
        """
        if self.pool is None or self.pool.client.checkpointer.is_in_doubt:
            return []
        by_device = defaultdict(list)
        for row in self.acknowledged.copy():
            if row.device.endswith("_0") and len(self.ledger.points[row.device, row.time]) == 1:
                by_device[row.device].append(row)
        return [row for rows in by_device.values() for row in rows[-30:-3]]

    def source(self, name="d"):
        return Source(self.ledger, name, Random(self.random.random()), overwrites=self.overwrites)

    def goes_on(self, pause):
        return not self.scene.stop.wait(pause)

    def record(self, row):
        return RowRecord(row.time, row.fields, tags={"id": row.device})

    @contextmanager
    def within(self, seconds):
        deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            self.worst_overrun = max(self.worst_overrun, time.monotonic() - deadline)

    @contextmanager
    def call(self, rows, requests=2):
        """Notes the verdict of a call. Each of its ``requests`` has the pool's timeouts."""
        try:
            with self.within(requests * self._call_timeout):
                yield
        except _FAILURES as error:
            is_lasting = type(error) is ServerError
            self.errors[f"{self.name}: {error}" if is_lasting else type(error).__name__] += 1
            settle(rows, Fate.REPORTED)
        else:
            settle(rows, Fate.KEPT)
            self.acknowledged += rows

    def read(self, pool):
        if self.database:
            sql = f"SELECT time, id, {', '.join(FIELDS)} FROM {self.database}.{self.target}"
        else:
            sql = f"SELECT {', '.join(FIELDS)} FROM {self.target}.* ALIGN BY DEVICE"
        return [
            (device.rpartition(".")[2], tick, tuple(values))
            for tick, device, *values in pool.query(sql).rows(ticks=True)
            if any(value is not None for value in values)
        ]


def settle(rows, fate):
    for row in rows:
        row.fate = fate


def columns_of(rows):
    return {name: [row.fields[name] for row in rows] for name in FIELDS}


class SingleRecords(Stream):
    """More threads than sessions, so that some calls share a request."""

    def write(self, pool):
        def insert(source):
            while self.goes_on(0.1):
                with self.call(rows := source.take(1)):
                    pool.insert_record(self.target, self.record(rows[0]))

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(insert, [self.source(name) for name in "abcd"]))


class RecordsAndTablets(Stream):
    def write(self, pool):
        source = self.source()
        while self.goes_on(0.2):
            with self.call(rows := source.take(20)):
                if self.random.random() < 0.5:
                    pool.insert_records([(self.target, self.record(row)) for row in rows])
                else:
                    times, tags = [row.time for row in rows], {"id": [row.device for row in rows]}
                    pool.insert_tablet(Tablet(self.target, times, columns_of(rows), tags=tags))


class AsyncRecords(Stream):
    def run(self):
        async def insert(pool, source):
            while self.goes_on(0):
                with self.call(rows := source.take(1)):
                    await pool.insert_record(self.target, self.record(rows[0]))
                await asyncio.sleep(0.2)

        async def main():
            async with AsyncSessionPool(self.proxy.url, **self.options) as pool:
                self.pool = pool._value
                await asyncio.gather(*[insert(pool, self.source(name)) for name in "abcdefgh"])

        with self.hearing_of_failures():
            asyncio.run(main())


class FramesAsTablets(Stream):
    method, durable = "tablets", False

    def write(self, pool):
        source = self.source()
        while self.goes_on(0.4):
            with self.call(rows := source.take(100), requests=6):
                self.send(pool, rows)

    def send(self, pool, rows):
        heads = {"time": [row.time for row in rows], "id": [row.device for row in rows]}
        frame, options = pa.table(heads | columns_of(rows)), {"method": self.method, "durable": self.durable}
        report = pool.write_frame(frame, self.target, time="time", tags=["id"], **options)
        assert report.rows == len(rows) and (report.durable or self.home == UNFLUSHED), report


class DurableFrames(FramesAsTablets):
    home, durable = FLUSHED, True


class FramesAsTsFiles(FramesAsTablets):
    home, method = FLUSHED, "tsfile"
    overwrites = False  # The checker could not tell a file that landed late, since its bytes are encoded.


class Imports(FramesAsTablets):
    home = FLUSHED

    def send(self, pool, rows):
        path = self.scene.folder / f"{self.target}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            lines = [(row.time, row.device, *row.fields.values()) for row in rows]
            csv.writer(file).writerows([("time", "id", *FIELDS), *lines])
        report = import_files(pool, path, self.target, time="time", tags="id", types={"x": "DOUBLE"})
        assert (report.rows, report.rejected, report.durable) == (len(rows), 0, True), report


class PlainWriter(Stream):
    """No row is bad, so a writer may fail none."""

    writer, _stored_earlier = None, 0

    def progress(self):
        return self._stored_earlier + (self.writer.stats().stored if self.writer else 0)

    def write(self, pool):
        source, self.writer, self._unflushed = self.source(), self.open(pool), []
        while self.goes_on(0.1):
            for row in (rows := source.take(8)):
                self.writer.write(self.target, row.time, row.fields, {"id": row.device})
            settle(rows, Fate.KEPT)
            self._unflushed += rows
            if self.random.random() < 0.3:
                device, tick = source.skip()
                self.writer.write(self.target, tick, dict.fromkeys(FIELDS), {"id": device})
            if self.random.random() < 0.1:
                self.interlude(pool)
        self.close(_DRAIN_TIMEOUT)
        assert self.writer.stats().pending == 0

    def open(self, pool):
        return pool.writer(on_error=self.hear)

    def close(self, timeout):
        with self.within(timeout):
            self.writer.close(timeout)
        stats = self.writer.stats()
        assert stats.accepted == stats.stored + stats.failed + stats.pending, stats
        self.replayed += stats.replayed

    def interlude(self, pool):
        with suppress(NotDrained):
            with self.within(0.3):
                self.writer.flush(0.3)
            self.acknowledged += self._unflushed
            self._unflushed = []


class SpooledWriter(PlainWriter):
    """Now and then it leaves at once, and a new writer takes over the spool."""

    def open(self, pool):
        return pool.writer(spool=self.scene.folder / self.target, max_bytes=32_000, on_error=self.hear)

    def interlude(self, pool):
        if self.random.random() < 0.7:
            return super().interlude(pool)
        self.close(0)
        self.exchanges.give_up_all()
        self._stored_earlier, self.writer = self.progress(), self.open(pool)


class AsyncWriter(PlainWriter):
    def run(self):
        async def main():
            source = self.source()
            async with (
                AsyncSessionPool(self.proxy.url, **self.options) as pool,
                pool.writer(on_error=self.hear) as writer,
            ):
                self.pool, self.writer = pool._value, writer._value
                while self.goes_on(0):
                    for row in source.take(8):
                        await writer.write(self.target, row.time, row.fields, {"id": row.device})
                        row.fate = Fate.KEPT
                    await asyncio.sleep(0.1)
                await writer.flush(_DRAIN_TIMEOUT)
            self.close(0)

        asyncio.run(main())


class AsUser:
    """Writes as a user with only the rights on data that ``scene.logins`` has under the class's ``user``."""

    def run(self):
        self.options |= self.scene.logins[self.user]
        super().run()


class WriterWhoMayNotFlush(AsUser, SpooledWriter):
    user = "may not flush"


class InsertsWhoMayNotFlush(AsUser, RecordsAndTablets):
    user = "may not flush"


class InsertsWhoMayNotRead(AsUser, RecordsAndTablets):
    user = "may not read"
    may_be_edited = False  # Its last ten minutes are resent as they are.

    def takes_tables(self):
        return True  # In the tree, who may write may read.


class WriterWithoutLog(PlainWriter):
    """The control, which a crash must rob of rows if the checker can see anything."""

    is_struck = may_be_edited = False

    def run(self):
        self.options["durable"] = False
        super().run()


STREAMS = (
    SingleRecords,
    RecordsAndTablets,
    AsyncRecords,
    FramesAsTablets,
    DurableFrames,
    FramesAsTsFiles,
    Imports,
    PlainWriter,
    SpooledWriter,
    AsyncWriter,
    WriterWhoMayNotFlush,
    InsertsWhoMayNotFlush,
    InsertsWhoMayNotRead,
)
