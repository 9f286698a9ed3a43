"""One import from start to end."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from iotpool.client import Client
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError
from iotpool.formats.input import Input
from iotpool.importer.describe import counted, describe
from iotpool.importer.folder import Folder, header_of
from iotpool.importer.inputs import find_files, is_export
from iotpool.importer.options import Options
from iotpool.importer.reading import Step
from iotpool.importer.rejects import Rejects
from iotpool.importer.report import ImportReport, Observer
from iotpool.importer.resume import Position, ResumeState
from iotpool.importer.roles import ServerFacts, TableColumns, Types
from iotpool.importer.sending import Sender
from iotpool.load import Load

if TYPE_CHECKING:
    from iotpool.importer.ledger import Ledger

# A checkpoint costs a flush of the server, and bounds what an interruption makes us send again.
CHECKPOINT_BYTES = 96 << 20
CHECKPOINT_SECONDS = 15.0
# So much is checked for repeated times before any of it is sent.
WINDOW_BYTES = 160 << 20

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def import_files(
    pool: Any,
    paths: Paths,
    target: str | None = None,
    *,
    observer: Observer | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> ImportReport:
    """Store files, folders or globs in a device or table. The options are those of ``iotpool import``.

    Raises `DataError`, before anything is written, if the input could be read in two ways. If only some
    files cannot be read, it stores the others first. An error or interrupt that comes after writing began
    has ``report``, with what is known to be stored. With ``watch=True`` it runs until ``stop`` is set.
    """
    names = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    chosen = Options.parse(target=target, **options)
    if any(map(is_export, names)):
        return _restore(pool.client, names, chosen)
    with ExitStack() as stack:
        report = Import(chosen, names, observer or Observer(), stack).run(pool.client, stop=stop)
    if report.failed:
        error = DataError(report.failed[0].reason)
        error.add_note(f"{counted(len(report.failed), 'file')} could not be read; the others were.")
        vars(error)["report"] = report
        raise error
    return report


def _restore(client: Client, names: Sequence[str], options: Options) -> ImportReport:
    """Hands the folder of an export to the code that knows its manifest."""
    from iotpool.transfer import folder, job, store

    bare = Options(target=options.target, tags=options.tags, resume=options.resume, dry_run=options.dry_run)
    if len(names) > 1 or options != bare:
        raise DataError("an export is restored alone, and takes only target, tags, resume and dry_run")
    started, source = time.monotonic(), folder.FolderSource(Path(names[0]))
    if options.dry_run:
        summary = source.read_through(job.Observer())
    else:
        wanted = store.Options(target=options.target, tags=options.tags, resume=options.resume)
        summary = store.restore(client, source, wanted, job.Observer())
    durable = summary.durable and not options.dry_run
    return ImportReport(summary.rows, summary.points, durable=durable, seconds=time.monotonic() - started)


class Import:
    """Finds the files, and chooses among them by the ledger. Temporary files last as long as ``stack``."""

    def __init__(self, options: Options, paths: Sequence[str], observer: Observer, stack: ExitStack) -> None:
        self._options, self._paths, self._observer = options, paths, observer
        self._files = find_files(self._paths, options, stack)

    def run(
        self, client: Client, *, server_name: str | None = None, stop: threading.Event | None = None
    ) -> ImportReport:
        """``server_name`` stands for a server whose address changes from run to run."""
        options, observer, settings = self._options, self._observer, client.caller.settings
        addresses = server_name or ",".join(sorted(map(str, settings.addresses)))
        server = f"{addresses}/{settings.database or ''}"
        if not options.incremental:
            state = ResumeState(self._files, options, f"{server} {settings.zone_id} {settings.time_unit}")
            return _Run(self._files, options, observer, state=state).against(client)

        from iotpool.importer.ledger import UNFINISHED_LINE, Ledger

        described: set[str] = set()
        with closing(Ledger(server, options)) as ledger:
            observer.say(f"The ledger is {ledger.path}")

            def store(files: Sequence[Input]) -> ImportReport:
                return _Run(files, options, observer, ledger=ledger, described=described).against(client)

            if options.watch:
                from iotpool.importer.watch import Watcher

                return Watcher(self._paths, options, observer, ledger, store).run(stop)
            selection = ledger.select(self._files)
            if selection.unchanged:
                observer.say(f"Nothing new in {counted(selection.unchanged, 'file')}.")
            for file in selection.unfinished_lines:
                observer.say(f"{file.name}: {UNFINISHED_LINE}")
            report = store(selection.new) if selection.new else ImportReport(durable=not options.dry_run)
            return replace(report, unchanged_files=selection.unchanged)

    def check_alone(self, *, table: bool) -> ImportReport:
        """A dry run with no server, for one that counts milliseconds and is empty."""
        clock = TimeConverter("ms", self._options.zone, self._options.time_unit)
        return _Run(self._files, self._options, self._observer).run(ServerFacts(clock, table), None)


class _Run:
    """Reads some files, and then stores, tests or verifies them."""

    def __init__(
        self,
        files: Sequence[Input],
        options: Options,
        observer: Observer,
        *,
        state: ResumeState | None = None,
        ledger: "Ledger | None" = None,
        described: set[str] | None = None,
    ) -> None:
        self._described = set() if described is None else described
        self._files, self._options, self._observer = files, options, observer
        self._stores = not (options.dry_run or options.verify)
        self._state, self._ledger = state if self._stores else None, ledger
        self._started = time.monotonic()
        self._rejects = Rejects(options, files)
        self._conventions: dict[str, Sequence[str]] = {}

    def against(self, client: Client) -> ImportReport:
        return self.run(_server_facts(client, self._options), client)

    def run(self, facts: ServerFacts, client: Client | None) -> ImportReport:
        options = self._options
        with closing(self._rejects), ExitStack() as stack:
            start = self._saved_position()
            self._read(facts, stack, joins=start.version > 1)
            start = self._checked(start)
            self._rejects.reopen(start.rejects, start.rejected)
            sender = self._sender = Sender(self._rejects, start)
            if client is not None and options.verify:
                return self._verify(client)
            try:
                self._store(client)
            except BaseException as error:
                self._note_stop(error)
                raise
        if self._state is not None:
            self._state.remove()
        return self._report(sender.position, durable=sender.durable and self._stores)

    def _saved_position(self) -> Position:
        position = self._state.load() if self._state and self._options.resume else Position()
        if position is None:
            self._observer.say("There is no interrupted import of these files, so this one starts afresh.")
        return position or Position()

    def _checked(self, start: Position) -> Position:
        """Of the pieces that format 1 counted, only those of delimited text are still cut in the same way."""
        if start.version == 1 and not self._folder.is_delimited_text():
            self._observer.say("An older version began this import, so it is sent again from the start.")
            return Position(version=1)
        if start.pieces:
            self._observer.say(f"Resuming after {counted(start.rows, 'row')}.")
        return start

    def _read(self, facts: ServerFacts, stack: ExitStack, *, joins: bool) -> None:
        self._observer.stage("Checking", sum(file.size for file in self._files))
        folder = self._folder = Folder(
            self._files,
            self._options,
            facts,
            stack,
            advance=self._observer.advance,
            conventions=self._ledger.conventions if self._ledger else None,
            joins=joins,
        )
        # Under --watch, the plan is worth printing only for files of a kind that has not been seen.
        headers = {
            header_of(file.survey.source, self._options) for file in folder.reading.plan.files.values()
        }
        lines = describe(folder.reading.plan) + [f"{file.name}: empty" for file in folder.empty]
        if lines and not (self._options.watch and headers <= self._described):
            self._observer.say("\n".join(lines))
        self._described |= headers
        last_pieces, failed = folder.last_pieces(), {failure.path for failure in folder.failed}
        good = [(last_pieces.get(file.path, 0), file) for file in self._files if file.path not in failed]
        self._unrecorded = deque(sorted(good, key=lambda pair: pair[0]))

    def _store(self, client: Client | None) -> None:
        options, sender = self._options, self._sender
        if client is not None:
            sender.load = Load(
                client,
                duplicates=options.duplicates,
                method=options.method,
                durable="if_allowed",
                dry_run=options.dry_run,
                on_reject=sender.on_reject,
                window_bytes=WINDOW_BYTES,
                advice=self._folder.reading.advice,
            )
        self._send("Storing" if self._stores else "Testing", sender.send)
        sender.finish()

    def _send(self, stage: str, send: Callable[[Step], None]) -> None:
        sender, reading = self._sender, self._folder.reading
        done = sender.position.pieces
        self._observer.stage(stage, sum(reading.sizes[done:]))
        due = time.monotonic() + CHECKPOINT_SECONDS
        for step in reading.steps(done):
            if sender.bytes_pending >= CHECKPOINT_BYTES or time.monotonic() >= due:
                self._checkpoint()
                pa.default_memory_pool().release_unused()  # or gaps in it would add to the peak
                self._save_position()
                due = time.monotonic() + CHECKPOINT_SECONDS
            if self._ledger is not None and step.conventions:
                self._conventions[header_of(step.source, self._options)] = step.conventions
            send(step)
            self._observer.advance(step.size)
        self._checkpoint()

    def _checkpoint(self) -> None:
        self._sender.checkpoint()
        if self._ledger is not None and self._stores:
            finished = []
            while self._unrecorded and self._unrecorded[0][0] <= self._sender.position.pieces:
                finished.append(self._unrecorded.popleft()[1])
            self._ledger.record(finished, self._conventions, durable=self._sender.durable)

    def _save_position(self) -> bool:
        """The saved position moves only past what is durable."""
        if self._state is None or not self._sender.durable:
            return False
        try:
            self._state.save(self._sender.position)
        except OSError as error:
            self._observer.say(f"--resume will not be possible: {error}")
            return False
        return True

    def _verify(self, client: Client) -> ImportReport:
        from iotpool.importer.verify import Verifier

        verifier = Verifier(client, last_wins=self._options.duplicates == "last")

        def compare(step: Step) -> None:
            verifier.compare(step.batches)
            self._sender.send(step)

        self._send("Comparing", compare)
        count, first = verifier.finish()
        return replace(self._report(self._sender.position), differences=count, first_differences=first)

    def _note_stop(self, error: BaseException) -> None:
        report = self._report(self._sender.abort())
        if not self._stores or (isinstance(error, DataError) and not report.points):
            return
        vars(error)["report"] = report
        error.add_note(
            f"The import stopped after the server had acknowledged {counted(report.rows, 'row')}"
            f" ({counted(report.points, 'point')})."
        )
        if not isinstance(error, DataError) and self._save_position():
            error.add_note("Run the same command with --resume to go on.")

    def _report(self, position: Position, *, durable: bool = False) -> ImportReport:
        load = self._sender.load
        return ImportReport(
            rows=position.rows,
            points=position.points,
            rejected=position.rejected,
            durable=durable,
            seconds=time.monotonic() - self._started,
            rejects_files=tuple(self._rejects.paths),
            first_rejects=tuple(self._rejects.first),
            skipped=position.skipped,
            overwritten=position.overwritten,
            failed=tuple(self._folder.failed),
            speed_advice=load.report.advice if load else "",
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
