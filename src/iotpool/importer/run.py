"""One run of an import: it reads its files, sends them, and notes its progress at each checkpoint."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

import pyarrow as pa

from iotpool.client import Client
from iotpool.errors import DataError, counted
from iotpool.formats.input import Input
from iotpool.importer.describe import describe
from iotpool.importer.folder import Folder, header_of
from iotpool.importer.options import Options
from iotpool.importer.reading import Step
from iotpool.importer.rejects import Rejects
from iotpool.importer.report import ImportReport, Observer
from iotpool.importer.resume import Position, ResumeState
from iotpool.importer.roles import ServerFacts
from iotpool.importer.sending import StepSender
from iotpool.load import Load

if TYPE_CHECKING:
    from iotpool.importer.ledger import Ledger

# A checkpoint costs a flush of the server, and bounds what an interruption makes us send again.
CHECKPOINT_BYTES = 96 << 20
CHECKPOINT_SECONDS = 15.0
# So much is checked for repeated times before any of it is sent.
WINDOW_BYTES = 160 << 20


class Run:
    """Reads some files, and then stores, tests or verifies them.

    It notes its progress in ``state`` or in ``ledger``. ``described`` has the headers of the files whose
    plan an earlier run of the same watch has printed.
    """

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

    def run(self, facts: ServerFacts, client: Client | None) -> ImportReport:
        """Without a client it only counts."""
        options = self._options
        with ExitStack() as stack:
            start = self._saved_position()
            self._read(facts, stack, joins=start.version > 1)
            start = self._checked(start)
            self._rejects.reopen(start.rejects, start.rejected)
            sender = self._sender = StepSender(self._rejects, start)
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
        if self._ledger is not None:
            self._unrecorded = deque(folder.in_order_of_ending(self._files))
            with_rows = folder.paths_with_rows()
            for file in self._files:
                if file.path not in with_rows:
                    self._ledger.note_no_rows(file)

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
            if self._ledger is not None:
                self._ledger.note(header_of(step.source, self._options), step.conventions, step.batches)
            send(step)
            self._observer.advance(step.size)
        self._checkpoint()

    def _checkpoint(self) -> None:
        self._sender.checkpoint()
        if self._ledger is not None and self._stores:
            finished = []
            while self._unrecorded and self._unrecorded[0][0] <= self._sender.position.pieces:
                finished.append(self._unrecorded.popleft()[1])
            self._ledger.record(finished, durable=self._sender.durable)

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
            vars(error).pop("report", None)  # The load may have left its own.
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
