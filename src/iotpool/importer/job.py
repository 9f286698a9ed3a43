"""`import_files`: finds the files, and chooses between one run, a ledger, a watch and a restore."""

import os
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from iotpool.client import Client
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError, counted
from iotpool.formats.input import Input
from iotpool.importer.inputs import find_files, is_export
from iotpool.importer.options import Options
from iotpool.importer.report import ImportReport, Observer
from iotpool.importer.resume import ResumeState
from iotpool.importer.roles import ServerFacts, TableColumns, Types
from iotpool.importer.run import Run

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
        error.add_note(f"{counted(len(report.failed), 'file')} could not be imported. Any others have been.")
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
        options, settings = self._options, client.executor.settings
        addresses = server_name or ",".join(sorted(map(str, settings.addresses)))
        server = f"{addresses}/{settings.database or ''}"
        facts = _server_facts(client, options)
        if options.verify:  # Even with --only-new it compares all files.
            return Run(self._files, options, self._observer).run(facts, client)
        if options.incremental:
            return self._keep_in_step(client, facts, server, stop)
        state = ResumeState(self._files, options, f"{server} {settings.zone_id} {settings.time_unit}")
        return Run(self._files, options, self._observer, state=state).run(facts, client)

    def _keep_in_step(
        self, client: Client, facts: ServerFacts, server: str, stop: threading.Event | None
    ) -> ImportReport:
        from iotpool.importer.ledger import UNFINISHED_LINE, Ledger
        from iotpool.importer.watch import Watcher

        options, observer = self._options, self._observer
        described: set[str] = set()

        def store(files: Sequence[Input]) -> ImportReport:
            return Run(files, options, observer, ledger=ledger, described=described).run(facts, client)

        with closing(Ledger(server, options)) as ledger:
            observer.say(f"The ledger is {ledger.path}")
            targets, names = ledger.latest_series()
            if targets and not any(facts.lookup(targets, names)):
                observer.say(f"{targets[0]} and all else that was last stored is gone, so every file is new.")
                ledger.forget()
            if options.watch:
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
        time_converter = TimeConverter("ms", self._options.zone, self._options.time_unit)
        return Run(self._files, self._options, self._observer).run(ServerFacts(time_converter, table), None)


def _server_facts(client: Client, options: Options) -> ServerFacts:
    own, schema, executor = client.time_converter, client.schema, client.executor
    time_converter = TimeConverter(
        own.precision, options.zone or own.zone_id, options.time_unit or own.time_unit
    )

    def columns_of(name: str) -> TableColumns:
        table = schema.table(executor, name)
        return TableColumns(table.tags, table.attributes, tuple(table.types))

    def types_in(targets: Sequence[str], names: Sequence[str]) -> list[Types]:
        if client.table_model:
            return [schema.table(executor, name).types for name in targets]
        return [series.types for series in schema.devices(executor, targets, names)]

    return ServerFacts(time_converter, client.table_model, columns_of, types_in, client.tag_order)
