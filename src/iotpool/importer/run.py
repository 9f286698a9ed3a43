"""One import from start to end."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from iotpool.client import Client
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError
from iotpool.formats.detect import open_sources
from iotpool.formats.source import ReadOptions
from iotpool.importer.describe import counted, describe
from iotpool.importer.inputs import find_inputs
from iotpool.importer.options import Options
from iotpool.importer.reading import Reading
from iotpool.importer.rejects import Reject, Rejects
from iotpool.importer.resume import Bookmark, Position
from iotpool.importer.roles import ServerFacts, TableColumns, Types
from iotpool.importer.sending import Sender
from iotpool.importer.survey import Surveyor, Workers
from iotpool.load import Load

# A checkpoint costs a flush of the server, and bounds what an interruption makes us send again.
CHECKPOINT_BYTES = 96 << 20
CHECKPOINT_SECONDS = 15.0
# So much is checked for repeated times before any of it is sent.
WINDOW_BYTES = 160 << 20

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class ImportReport:
    """``rows`` of the input had a value stored, and ``rejected`` lost a cell or more: a row can be both."""

    rows: int = 0
    points: int = 0
    rejected: int = 0
    durable: bool = False
    seconds: float = 0.0
    rejects_files: tuple[Path, ...] = ()
    first_rejects: tuple[Reject, ...] = ()


class Observer:
    """Is told what an import does, in the caller's thread. This one ignores it."""

    def stage(self, name: str, total_bytes: int) -> None:
        """A pass over the files begins."""

    def advance(self, size: int) -> None:
        """So many more bytes of the files are through the current pass."""

    def say(self, text: str) -> None:
        """What the importer understood, or a remark."""


def import_files(
    pool: Any, paths: Paths, target: str | None = None, *, observer: Observer | None = None, **options: Any
) -> ImportReport:
    """Store files, folders or globs in a device or table. The options are those of ``iotpool import``.

    Raises `DataError`, before anything is written, if a file cannot be read or could be read in two ways.
    An error or interrupt that comes later has ``report``, with what is known to be stored.
    """
    with ExitStack() as stack:
        job = Import(Options.parse(target=target, **options), paths, observer or Observer(), stack)
        return job.run(pool.client)


class Import:
    """Temporary files and threads last as long as ``stack``."""

    def __init__(
        self,
        options: Options,
        paths: Paths,
        observer: Observer,
        stack: ExitStack,
        server_name: str | None = None,
    ) -> None:
        """``server_name`` stands for a server whose address changes from run to run."""
        self._options, self._observer, self._stack, self._server_name = options, observer, stack, server_name
        self._inputs = find_inputs([paths] if isinstance(paths, str | os.PathLike) else paths, stack)
        self._rejects = stack.enter_context(closing(Rejects(options, self._inputs)))

    def run(self, client: Client) -> ImportReport:
        self._started = time.monotonic()
        options = self._options
        bookmark = Bookmark(self._inputs, options, self._server_identity(client))
        start = self._start(bookmark)
        facts = _server_facts(client, options)
        reading = self._read(facts)
        self._rejects.reopen(start.rejects, start.rejected)
        sender = Sender(self._rejects, start)
        with Load(
            client,
            duplicates=options.duplicates,
            method=options.method,
            durable="if_allowed",
            dry_run=options.dry_run,
            on_reject=sender.on_reject,
            window_bytes=WINDOW_BYTES,
            advice=reading.advice,
        ) as sender.load:
            try:
                self._send(reading, sender, None if options.dry_run else bookmark)
            except BaseException as error:
                self._note_stop(error, sender, bookmark)
                raise
        if not options.dry_run:
            bookmark.remove()
        return self._report(sender.position, durable=sender.durable and not options.dry_run)

    def check_alone(self, *, table: bool) -> ImportReport:
        """A dry run with no server, for one that counts milliseconds and is empty."""
        self._started = time.monotonic()
        clock = TimeConverter("ms", self._options.zone, self._options.time_unit)
        sender = Sender(self._rejects, Position())
        self._send(self._read(ServerFacts(clock, table)), sender, None)
        return self._report(sender.position, durable=False)

    def _read(self, facts: ServerFacts) -> Reading:
        self._observer.stage("Checking", sum(file.size for file in self._inputs))
        workers, options = self._stack.enter_context(closing(Workers())), ReadOptions.of(self._options)
        surveyor = Surveyor(self._options, facts, workers, self._observer.advance)
        sources = [open_sources(file, options, self._stack) for file in self._inputs]
        empty = [file for file, found in zip(self._inputs, sources, strict=True) if not found]
        if not any(sources):
            raise empty[0].error("the file is empty")
        surveys = [surveyor.survey(source) for found in sources for source in found]
        reading = Reading(surveys, self._options, facts, workers)
        self._observer.say("\n".join(describe(reading.plan) + [f"{file.name}: empty" for file in empty]))
        return reading

    def _server_identity(self, client: Client) -> str:
        settings = client.caller.settings
        addresses = self._server_name or ",".join(sorted(map(str, settings.addresses)))
        return f"{addresses}/{settings.database or ''} {settings.zone_id} {settings.time_unit}"

    def _start(self, bookmark: Bookmark) -> Position:
        if not self._options.resume:
            return Position()
        if self._options.dry_run:
            raise DataError("--dry-run checks the whole input, so it cannot be used with --resume")
        position = bookmark.load()
        if position is None:
            self._observer.say("There is no interrupted import of these files, so this one starts afresh.")
        else:
            self._observer.say(f"Resuming after {counted(position.rows, 'row')}.")
        return position or Position()

    def _send(self, reading: Reading, sender: Sender, bookmark: Bookmark | None) -> None:
        done = sender.position.pieces
        self._observer.stage("Testing" if self._options.dry_run else "Storing", sum(reading.sizes[done:]))
        due = time.monotonic() + CHECKPOINT_SECONDS
        for step in reading.steps(done):
            if sender.bytes_pending >= CHECKPOINT_BYTES or time.monotonic() >= due:
                sender.checkpoint()
                pa.default_memory_pool().release_unused()  # or gaps in it would add to the peak
                if bookmark is not None:
                    self._save(bookmark, sender)
                due = time.monotonic() + CHECKPOINT_SECONDS
            sender.send(step)
            self._observer.advance(step.size)
        sender.checkpoint()

    def _save(self, bookmark: Bookmark, sender: Sender) -> bool:
        """The bookmark moves only past what is durable."""
        if not sender.durable:
            return False
        try:
            bookmark.save(sender.position)
        except OSError as error:
            self._observer.say(f"--resume will not be possible: {error}")
            return False
        return True

    def _note_stop(self, error: BaseException, sender: Sender, bookmark: Bookmark) -> None:
        report = self._report(sender.abort(), durable=False)
        if self._options.dry_run or (isinstance(error, DataError) and not report.points):
            return
        vars(error)["report"] = report
        error.add_note(
            f"The import stopped after the server had acknowledged {counted(report.rows, 'row')}"
            f" ({counted(report.points, 'point')})."
        )
        if not isinstance(error, DataError) and self._save(bookmark, sender):
            error.add_note("Run the same command with --resume to go on.")

    def _report(self, position: Position, *, durable: bool) -> ImportReport:
        return ImportReport(
            rows=position.rows,
            points=position.points,
            rejected=position.rejected,
            durable=durable,
            seconds=time.monotonic() - self._started,
            rejects_files=tuple(self._rejects.paths),
            first_rejects=tuple(self._rejects.first),
        )


def _server_facts(client: Client, options: Options) -> ServerFacts:
    own, schema, executor = client.clock, client.schema, client.caller
    clock = TimeConverter(own.precision, options.zone or own.zone_id, options.time_unit or own.time_unit)

    def columns_of(name: str) -> TableColumns:
        table = schema.table(executor, name)
        return TableColumns(table.tags, table.attributes, tuple(table.types))

    def types_in(targets: Sequence[str], names: Sequence[str]) -> list[Types]:
        if client.table_model:
            return [schema.table(executor, name).types for name in targets]
        return [series.types for series in schema.devices(executor, targets, names)]

    return ServerFacts(clock, client.table_model, columns_of, types_in, client.tag_order)
