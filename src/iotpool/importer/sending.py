"""Hands the pieces of files to a load, and keeps counts and rejects true to what is durable."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from iotpool.errors import DataError
from iotpool.formats.arrays import Rows
from iotpool.importer.reading import Step
from iotpool.importer.rejects import Rejects
from iotpool.importer.resume import Position
from iotpool.load import Load


class StepSender:
    """Sends steps through ``load``, or without one only counts them."""

    def __init__(self, rejects: Rejects, start: Position) -> None:
        self.load: Load | None = None
        #: What the last checkpoint covered.
        self.position = start
        self.durable = True
        self.bytes_pending = 0
        self._rejects, self._start = rejects, start
        self._pending: dict[object, Step] = {}
        self._load_rows = 0

    def on_reject(self, place: Any, rows: Rows, column: str | None, reason: str) -> None:
        self._pending[place].reject(rows, column, reason)

    def send(self, step: Step) -> None:
        self._pending[step.place] = step
        self.bytes_pending += step.nbytes
        batches, step.batches = step.batches, []
        if self.load is not None:
            with _naming_the_file():
                self.load.add(batches, rows=step.rows, again=step.again)

    def checkpoint(self) -> None:
        """Waits for the server, writes the rejects, and moves the position past all that was sent."""
        steps, position = self._pending.values(), self.position
        if self.load is None:
            position = replace(position, points=position.points + sum(step.points for step in steps))
        else:
            with _naming_the_file():
                self.durable &= self.load.checkpoint()
            position = self._with_load_counts(self.load)
        skipped = Counter(position.skipped)
        for step in steps:
            self._rejects.add(step)
            skipped += step.skipped
        self.position = replace(
            position,
            pieces=position.pieces + len(steps),
            rows=position.rows + sum(step.stored_rows for step in steps),
            skipped=dict(skipped),
            rejected=self._rejects.count,
            rejects=self._rejects.flush(),
        )
        self._pending, self.bytes_pending = {}, 0
        self._load_rows = 0 if self.load is None else self.load.report.rows

    def finish(self) -> None:
        if self.load is not None:
            with self.load:  # Leaving it sends again whatever a restart may have taken.
                pass

    def abort(self) -> Position:
        """Stops at once, and returns the counts with what was acknowledged since the last checkpoint."""
        if self.load is None:
            return self.position
        self.load.abort()
        # The load also counts rows of which nothing is stored.
        most = sum(step.stored_rows for step in self._pending.values())
        rows = self.position.rows + min(max(self.load.report.rows - self._load_rows, 0), most)
        return replace(self._with_load_counts(self.load), rows=rows)

    def _with_load_counts(self, load: Load) -> Position:
        start, report = self._start, load.report
        return replace(
            self.position,
            points=start.points + report.points,
            overwritten=start.overwritten + report.duplicates,
        )


@contextmanager
def _naming_the_file() -> Iterator[None]:
    """Restates an error about a row of a piece as one about a line of a file."""
    try:
        yield
    except DataError as error:
        place = getattr(error, "source", None)
        if place is None or error.row is None:
            error.args = (error.args[0].replace("method='tsfile'", "--method tsfile"),)
            raise
        raise place.source.input.error(error.args[0], place.line(error.row)) from error
