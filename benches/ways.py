"""Our ways of writing a work. Each is a function of a `Run`, and opens a pool of its own."""

import asyncio
import json
import sys
import tempfile

import numpy as np

from iotpool import AsyncSessionPool, RowRecord, Tablet


def insert_tablet(run):
    work = run.work
    columns = {name: work.table[name] for name in work.fields}
    tags = {name: work.table[name] for name in work.tags}
    with run.pool() as pool, run.timed():
        pool.insert_tablet(Tablet(run.target, work.times, columns, tags=tags))


def insert_tablets(run):
    """A tablet of NumPy arrays for each device, from a program that keeps its devices apart."""
    work = run.work
    devices = work.devices[1]
    order = np.argsort(devices, kind="stable")
    starts = np.flatnonzero(np.diff(devices[order])) + 1
    times = np.split(work.times[order], starts)
    columns = {name: np.split(work.frame[name].to_numpy()[order], starts) for name in work.fields}
    destinations = run.destinations
    with run.pool() as pool, run.timed():
        pool.insert_tablets(
            Tablet(target, times[device], {name: parts[device] for name, parts in columns.items()}, tags=tags)
            for device, (target, tags) in enumerate(destinations)
        )


def insert_records(run):
    """In lists as long as the peers'."""
    rows = run.rows
    with run.pool() as pool, run.timed():
        for start in range(0, len(rows), run.work.list_rows):
            pool.insert_records(
                (target, RowRecord(time, fields, tags=tags))
                for target, time, fields, tags in rows[start : start + run.work.list_rows]
            )


def write(run, **options):
    rows = run.rows
    with run.pool() as pool, pool.writer(**options) as writer, run.timed():
        for target, time, fields, tags in rows:
            writer.write(target, time, fields, tags)
        writer.flush()


def write_with_a_spool(run):
    with tempfile.TemporaryDirectory(dir=run.folder) as folder:
        write(run, spool=folder)


def appender(run):
    records = run.work.records
    with run.pool() as pool, pool.writer() as writer, run.timed():
        appenders = [writer.appender(target, run.work.fields, tags) for target, tags in run.destinations]
        for device, time, values in records:
            appenders[device](time, values)
        writer.flush()


def write_frame(make_frame=lambda work: work.frame, **options):
    def way(run):
        frame = make_frame(run.work)
        with run.pool() as pool, run.timed():
            pool.write_frame(
                frame, run.target, time="time", tags=run.work.tags, aligned=run.work.aligned, **options
            )

    return way


def awaited_write_frame(run):
    frame = run.work.frame

    async def main():
        async with run.pool(AsyncSessionPool) as pool:
            with run.timed():
                await pool.write_frame(frame, run.target, time="time", tags=run.work.tags)

    asyncio.run(main())


def import_file(run, path, *options):
    database = ["--database", run.database] if run.database else []
    command = [sys.executable, "-m", "iotpool", "import", path, "--url", run.url, *database, "--json"]
    report = json.loads(run.command(*command, *options))
    assert (report["points"], report["rejected"], report["durable"]) == (run.work.points, 0, True)


def import_csv(run):
    """The file that import-data gets."""
    import_file(run, run.csv(), *(["--to", run.target] if run.database else []))
