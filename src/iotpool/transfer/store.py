"""Restores and copies: stores the schema and the rows of a source on a server, and compares the counts."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from iotpool.client import Client
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Devices
from iotpool.data.columns import to_column
from iotpool.data.names import backquote, sql_name, sql_path
from iotpool.errors import AuthError, DataError
from iotpool.load import Load
from iotpool.query.datasets import Dataset, TableDataset, TimeRange
from iotpool.query.parallel import in_parallel
from iotpool.query.statements import execute
from iotpool.schema.catalog import list_table
from iotpool.transfer import recreate
from iotpool.transfer.counts import Counts, CountsDiffer, Key, find_devices, key_of, series_name
from iotpool.transfer.destination import Destination
from iotpool.transfer.folder import FolderSource
from iotpool.transfer.job import THREADS, Journal, Observer, Summary, retried, retry
from iotpool.transfer.source import ServerSource, Source, span_of

# A checkpoint lets the requests under way run out, and may flush the database, so it must not be frequent.
CHECKPOINT_SECONDS = 5.0
_NANS_PER_STATEMENT = 1000


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where the rows go. ``server`` tells this transfer's journal from that of one to another server."""

    target: str | None = None
    tags: Sequence[str] = ()
    resume: bool = False
    server: str | None = None


def restore(client: Client, source: FolderSource, options: Options, observer: Observer) -> Summary:
    """Stores an export in the tree or, if the client has a database, in tables."""
    with _journal(client.caller, source.id, options, observer) as (journal, plan):
        destination = Destination(source.catalog, client.caller.database, options.target, options.tags)
        return _Transfer(client, source, destination, journal, observer).run(plan or {})


def copy(
    client: Client, origin: Executor, name: str | None, times: TimeRange, options: Options, observer: Observer
) -> Summary:
    """Stores what `export` would write of ``origin``, without a folder in between."""
    source_id = [_addresses(origin), origin.database, name, times]
    with _journal(client.caller, source_id, options, observer) as (journal, plan):
        source = (
            ServerSource.from_json(origin, plan["source"]) if plan else ServerSource.plan(origin, name, times)
        )
        destination = Destination(source.catalog, client.caller.database, options.target, options.tags)
        if destination.keeps_names and _addresses(origin) == _addresses(client.caller):
            raise DataError("the source would be copied onto itself; add --url, --database or --to")
        transfer = _Transfer(client, source, destination, journal, observer)
        return transfer.run(plan or {"source": source.to_json()})


@contextmanager
def _journal(
    executor: Executor, source_id: Any, options: Options, observer: Observer
) -> Iterator[tuple[Journal, dict[str, Any] | None]]:
    """The journal of this source and destination, in the user's state folder, and the plan to resume."""
    identity = [
        source_id,
        options.server or _addresses(executor),
        executor.database,
        options.target,
        options.tags,
    ]
    name = f"transfer-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]}.jsonl"
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "iotpool")
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            journal = Journal(folder / name)
        except OSError as error:  # A service may have no home folder.
            observer.note(f"This cannot be resumed ({error}). Set XDG_STATE_HOME to a writable folder.")
            journal = Journal(Path(stack.enter_context(TemporaryDirectory()), name))
        stack.callback(journal.close)
        plan = journal.plan() if options.resume else None
        if options.resume and plan is None:
            observer.note("There is nothing to resume with these options, so this starts from the beginning.")
        yield journal, plan


@dataclass(frozen=True)
class _Chunk:
    """Rows that are ready to send. ``nans`` has the statements for their NaNs, which a batch takes for nulls."""

    batch: Batch
    nans: list[tuple[str, list[Any]]]


class _Transfer:
    """One run of a restore or a copy. Several threads read slices, and one sends their rows."""

    def __init__(
        self, client: Client, source: Source, destination: Destination, journal: Journal, observer: Observer
    ) -> None:
        self._client, self._source, self._destination = client, source, destination
        self._journal, self._observer = journal, observer
        self._tables: dict[str, TableDataset] = {}
        self._done: set[int] = set()
        self._counts, self._rows = Counts(), 0

    def run(self, plan: dict[str, Any]) -> Summary:
        """``plan`` is the one in the journal, or else what a new journal is to keep of the source."""
        executor, catalog = self._client.caller, self._destination.catalog
        if "occupied" not in plan:
            _require_precision(self._source, executor.server.precision)
        for sentence in catalog.left_out:
            self._observer.note(sentence)
        retry(lambda: self._make_schema(plan))
        for record in self._journal.records():
            self._add(record)
        durable = self._send()
        self._source.check(self._counts, self._observer)
        retry(self._compare)
        retry(lambda: recreate.finish(executor, catalog, plan["occupied"], self._observer))
        self._journal.remove()
        return Summary(self._rows, self._counts.points, self._counts.series, durable)

    def _make_schema(self, plan: dict[str, Any]) -> None:
        executor, catalog = self._client.caller, self._destination.catalog
        existing = recreate.existing_schema(executor, catalog)
        steps = recreate.missing_schema(catalog, existing, self._observer)
        if "occupied" not in plan:
            plan["occupied"] = recreate.occupied(existing)
            self._journal.begin(plan)
        recreate.run_steps(executor, steps)
        self._client.schema.clear()
        for table in catalog.tables:  # One that existed may have another name for its time.
            self._tables[table.name] = replace(
                table.dataset(), time=list_table(executor, table.name).dataset().time
            )

    def _add(self, record: dict[str, Any]) -> None:
        self._done.add(record["slice"])
        self._counts.add_json(record["counts"])
        self._rows += record["rows"]

    def _send(self) -> bool:
        """Sends the slices that are not done. True if all is on the server's disk."""
        total, executor = len(self._source.slices), self._client.caller
        waiting = [number for number in range(total) if number not in self._done]
        begun: set[int] = set()
        unsaved: list[dict[str, Any]] = []
        has_nans, due = False, monotonic() + CHECKPOINT_SECONDS

        def read(number: int) -> Iterator[_Chunk | dict[str, Any] | None]:
            return retried(partial(self._read, number))

        def checkpoint() -> bool:
            durable = load.checkpoint()
            if has_nans:
                with suppress(AuthError):
                    execute(executor, "FLUSH", resend=True)
            self._journal.append(*unsaved)
            unsaved.clear()
            return durable

        with (
            Load(self._client, durable="if_allowed", distinct=True) as load,
            closing(in_parallel(read, waiting, THREADS)) as items,
        ):
            for number, item in items:
                if item is None:
                    if (
                        number in begun
                    ):  # It is read again, and its rows must not meet their twins in a request.
                        checkpoint()
                    begun.add(number)
                elif isinstance(item, _Chunk):
                    load.add([item.batch], rows=item.batch.rows)
                    for sql, params in item.nans:
                        execute(executor, sql, params, resend=True)
                        has_nans = True
                else:
                    self._add(item)
                    unsaved.append(item)
                    if monotonic() >= due:
                        checkpoint()
                        due = monotonic() + CHECKPOINT_SECONDS
                    self._observer.progress(len(self._done) / total)
            return checkpoint()

    def _read(self, number: int) -> Iterator[_Chunk | dict[str, Any] | None]:
        """Yields None to say that it begins, then the slice's chunks, and then its record for the journal."""
        yield None
        dataset, counts, total = self._source.datasets[self._source.slices[number].dataset], Counts(), 0
        for rows in self._source.read(number):
            rows = rows.combine_chunks()
            counts.add_rows(dataset, rows)
            total += len(rows)
            yield self._convert(dataset, rows)
        yield {"slice": number, "rows": total, "counts": counts.to_json()}

    def _convert(self, dataset: Dataset, rows: Any) -> _Chunk:
        clock = self._client.clock
        found, numbers, first_rows = find_devices(dataset, rows)
        keys = [self._destination.key(key_of(dataset, device)) for device in found]
        if (table := keys[0][0]) is None:
            devices = Devices(None, [path for _, path in keys])
        else:
            attributes = {name: rows.column(name).take(first_rows).to_pylist() for name in dataset.attributes}
            devices = Devices(table, [key[1:] for key in keys], self._tables[table].tags, attributes)
        times = _ticks(rows.column(0), clock.precision).to_numpy()
        fields = {self._destination.field(name): rows.column(name) for name in dataset.fields}
        columns = [to_column(values, clock, name) for name, values in fields.items()]

        nans = []
        for (name, values), column in zip(fields.items(), columns, strict=True):
            if column.null_count > values.null_count:
                by_device = defaultdict(list)
                for row in np.flatnonzero(pc.is_nan(values).fill_null(False).to_numpy()):
                    by_device[keys[numbers[row]]].append(int(times[row]))
                nans += [
                    sql for key, ticks in by_device.items() for sql in self._insert_nans(key, name, ticks)
                ]
        return _Chunk(Batch(devices, times, fields, columns, numbers), nans)

    def _insert_nans(self, key: Key, field: str, ticks: list[int]) -> Iterator[tuple[str, list[Any]]]:
        table, *device = key
        if table is None:
            into, cells, params = f"{sql_path(str(device[0]))} (time, {backquote(field)})", "NaN", []
        else:
            names = self._tables[table].time, *self._tables[table].tags, field
            into, params = f"{sql_name(table)} ({', '.join(map(sql_name, names))})", device
            cells = ", ".join([*"?" * len(device), "'NaN'"])
        for start in range(0, len(ticks), _NANS_PER_STATEMENT):
            some = ticks[start : start + _NANS_PER_STATEMENT]
            yield (
                f"INSERT INTO {into} VALUES {', '.join(f'({tick}, {cells})' for tick in some)}",
                params * len(some),
            )

    def _compare(self) -> None:
        """Raises unless each series of the destination has at least the values that were read for it."""
        executor, source = self._client.caller, self._source
        span = pa.array(span_of(source.slices), pa.timestamp(source.catalog.precision))
        span = span.cast(pa.timestamp(executor.server.precision), safe=False).cast(pa.int64())
        expected, stored = self._destination.counts(self._counts), Counts()
        for dataset in self._tables.values() or self._destination.catalog.datasets():
            stored.add_stored(dataset, dataset.count(executor, None, TimeRange(*span.to_pylist())))
        if short := stored.short_of(expected):
            series, (found, count) = next(iter(short.items()))
            raise CountsDiffer(
                f"{len(short):,} series have fewer values than were sent: {series_name(*series)} has"
                f" {found:,} of {count:,}. Check its TTL, and that this user may read it;"
                " then start again without --resume"
            )
        if larger := expected.short_of(stored):
            example = series_name(*next(iter(larger)))
            self._observer.note(
                f"{len(larger):,} series, such as {example}, also hold values from elsewhere."
            )


def _require_precision(source: Source, precision: str) -> None:
    """Reads all rows beforehand if the two servers differ, so that none is stored unless all times fit."""
    for number in range(len(source.slices)) if precision != source.catalog.precision else ():
        for rows in retried(partial(source.read, number)):
            for name, column in zip(rows.column_names, rows.columns, strict=True):
                try:
                    if pa.types.is_timestamp(column.type):
                        _ticks(column, precision)
                except pa.ArrowInvalid as error:
                    raise DataError(
                        f"the source counts time in {source.catalog.precision} and this server in {precision},"
                        f" which would change or merge times ({error}); use a server with"
                        f" timestamp_precision={source.catalog.precision}",
                        column=name,
                    ) from error


def _ticks(times: Any, precision: str) -> Any:
    """Raises rather than cut a digit or overflow."""
    return times.cast(pa.timestamp(precision, times.type.tz)).cast(pa.int64())


def _addresses(executor: Executor) -> str:
    return ",".join(sorted(map(str, executor.settings.addresses)))
