"""Restores and copies: stores the schema and the rows of a source on a server, and compares the counts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

import pyarrow as pa

from iotpool.client import Client
from iotpool.cluster.executor import Executor
from iotpool.errors import AuthError, DataError
from iotpool.files import state_path
from iotpool.load import Load
from iotpool.query.datasets import Dataset, TimeRange
from iotpool.query.parallel import in_parallel
from iotpool.query.statements import execute
from iotpool.transfer.convert import Chunk, Converter, to_ticks
from iotpool.transfer.counts import Counts, CountsDiffer, series_name
from iotpool.transfer.destination import Destination
from iotpool.transfer.folder import FolderSource
from iotpool.transfer.job import THREADS, Journal, Observer, Summary, retried, retry
from iotpool.transfer.recreate import SchemaMaker
from iotpool.transfer.source import ServerSource, Source

# A checkpoint lets the requests under way run out, and may flush the database, so it must not be frequent.
CHECKPOINT_SECONDS = 5.0


@dataclass(frozen=True, kw_only=True)
class Options:
    """Where the rows go. ``server`` tells this transfer's journal from that of one to another server."""

    target: str | None = None
    tags: Sequence[str] = ()
    resume: bool = False
    server: str | None = None


def restore(client: Client, source: FolderSource, options: Options, observer: Observer) -> Summary:
    """Stores an export in the tree or, if the client has a database, in tables."""
    with _journal(client.executor, source.id, options, observer) as (journal, plan):
        destination = Destination(source.catalog, client.executor.database, options.target, options.tags)
        return _Transfer(client, source, destination, journal, observer).run(plan or {})


def copy(
    client: Client, origin: Executor, name: str | None, times: TimeRange, options: Options, observer: Observer
) -> Summary:
    """Stores what `export` would write of ``origin``, without a folder in between."""
    source_id = [_addresses(origin), origin.database, name, times]
    with _journal(client.executor, source_id, options, observer) as (journal, plan):
        source = (
            ServerSource.from_json(origin, plan["source"]) if plan else ServerSource.plan(origin, name, times)
        )
        destination = Destination(source.catalog, client.executor.database, options.target, options.tags)
        if destination.keeps_names and _addresses(origin) == _addresses(client.executor):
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
    path = state_path("transfer", json.dumps(identity), ".jsonl")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            journal = Journal(path)
        except OSError as error:  # A service may have no home folder.
            observer.note(f"This cannot be resumed ({error}). Set XDG_STATE_HOME to a writable folder.")
            journal = Journal(Path(stack.enter_context(TemporaryDirectory()), path.name))
        stack.callback(journal.close)
        plan = journal.plan() if options.resume else None
        if options.resume and plan is None:
            observer.note("There is nothing to resume with these options, so this starts from the beginning.")
        yield journal, plan


class _Transfer:
    """One run of a restore or a copy. Several threads read slices, and one sends their rows."""

    def __init__(
        self, client: Client, source: Source, destination: Destination, journal: Journal, observer: Observer
    ) -> None:
        self._client, self._source, self._destination = client, source, destination
        self._journal, self._observer = journal, observer
        self._executor = client.executor
        self._schema = SchemaMaker(client.executor, destination.catalog, observer)
        self._done: set[int] = set()
        self._counts = Counts()
        self._unsaved: list[dict[str, Any]] = []
        self._has_nans = False

    def run(self, plan: dict[str, Any]) -> Summary:
        """``plan`` is the one in the journal, or else what a new journal is to keep of the source."""
        for sentence in self._destination.catalog.left_out:
            self._observer.note(sentence)
        if "occupied" not in plan:
            _require_precision(self._source, self._executor.server.precision)
            plan["occupied"] = retry(self._schema.check)
            self._journal.begin(plan)
        for record in self._journal.records():
            self._add(record)
        self._make_schema(leave_plain_devices=True)
        tables = retry(self._schema.tables)
        durable = self._send(Converter(self._destination, tables, self._client.time_converter))
        self._make_schema()
        self._source.check(self._counts, self._observer)
        retry(partial(self._compare, list(tables.values()) or self._destination.catalog.datasets()))
        retry(partial(self._schema.finish, plan["occupied"]))
        self._journal.remove()
        return Summary(self._counts.rows, self._counts.points, self._counts.series, durable)

    def _make_schema(self, *, leave_plain_devices: bool = False) -> None:
        retry(partial(self._schema.make, leave_plain_devices=leave_plain_devices))
        self._client.schema.clear()

    def _add(self, record: dict[str, Any]) -> None:
        self._done.add(record["slice"])
        self._counts.add_json(record["counts"])

    def _send(self, converter: Converter) -> bool:
        """Sends the slices that are not done. True if all is on the server's disk."""
        total = len(self._source.slices)
        waiting = [number for number in range(total) if number not in self._done]
        begun: set[int] = set()
        due = monotonic() + CHECKPOINT_SECONDS
        items = in_parallel(lambda number: retried(partial(self._read, converter, number)), waiting, THREADS)
        with Load(self._client, durable="if_allowed", distinct=True) as load, closing(items):
            for number, item in items:
                if isinstance(item, Chunk):
                    self._send_chunk(load, item)
                elif item is not None:
                    self._add(item)
                    self._unsaved.append(item)
                    if monotonic() >= due:
                        self._checkpoint(load)
                        due = monotonic() + CHECKPOINT_SECONDS
                    self._observer.progress(len(self._done) / total)
                elif number in begun:  # It is read again. Its rows must not meet their twins in one request.
                    self._checkpoint(load)
                begun.add(number)
            return self._checkpoint(load)

    def _read(self, converter: Converter, number: int) -> Iterator[Chunk | dict[str, Any] | None]:
        """Yields None to say that it begins, then the slice's chunks, and then its record for the journal."""
        yield None
        dataset, counts = self._source.datasets[self._source.slices[number].dataset], Counts()
        for rows in self._source.read(number):
            rows = rows.combine_chunks()
            counts.add_rows(dataset, rows)
            yield converter.convert(dataset, rows)
        yield {"slice": number, "counts": counts.to_json()}

    def _send_chunk(self, load: Load, chunk: Chunk) -> None:
        if chunk.nans and not self._has_nans:  # SQL must not be the first to write to a series.
            self._checkpoint(load)
            self._make_schema()
            self._has_nans = True
        load.add([chunk.batch], rows=chunk.batch.rows)
        for sql, params in chunk.nans:
            execute(self._executor, sql, params, resend=True)

    def _checkpoint(self, load: Load) -> bool:
        durable = load.checkpoint()
        if self._has_nans:
            with suppress(AuthError):
                execute(self._executor, "FLUSH", resend=True)
        self._journal.append(*self._unsaved)
        self._unsaved.clear()
        return durable

    def _compare(self, datasets: Sequence[Dataset]) -> None:
        """Raises unless each series of the destination has at least the values that were read for it."""
        span = pa.array(self._counts.times, pa.timestamp(self._source.catalog.precision))
        times = TimeRange(*to_ticks(span, self._executor.server.precision).to_pylist())
        expected, stored = self._destination.counts(self._counts), Counts()
        for dataset in datasets if expected.devices else ():
            stored.add_stored(dataset, dataset.count(self._executor, None, times))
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
    theirs = source.catalog.precision
    for number in range(len(source.slices)) if precision != theirs else ():
        for rows in retried(partial(source.read, number)):
            for name in (field.name for field in rows.schema if pa.types.is_timestamp(field.type)):
                try:
                    to_ticks(rows.column(name), precision)
                except pa.ArrowInvalid as error:
                    raise DataError(
                        f"the source counts time in {theirs} and this server in {precision}, which would"
                        f" change or merge times ({error}); use a server with timestamp_precision={theirs}",
                        column=name,
                    ) from error


def _addresses(executor: Executor) -> str:
    return ",".join(sorted(map(str, executor.settings.addresses)))
