"""Hands converted pieces to the frame loader, and keeps counts and rejects true to what is durable."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from iotpool.errors import DataError
from iotpool.formats.arrays import Rows
from iotpool.formats.source import Fault, PieceCursor
from iotpool.frame import Loader
from iotpool.importer.converting import DEVICE, NAME, TIME, VALUE, Converted
from iotpool.importer.options import in_option_terms
from iotpool.importer.reading import Step
from iotpool.importer.rejects import Rejects
from iotpool.importer.resume import Position


@dataclass
class _Origin:
    """Where the rows of one table came from."""

    step: Step
    rows: Rows


def note_reject(origin: _Origin, rows: Rows, column: str | None, reason: str) -> None:
    """The loader's ``on_reject``."""
    converted, rows = origin.step.converted, origin.rows[rows]
    column = None if column == VALUE else column
    converted.faults.append(Fault(rows, column, in_option_terms(reason)))
    converted.filled[rows] -= 1


class Sender:
    def __init__(self, loader: Loader | None, rejects: Rejects, start: Position) -> None:
        """Without a loader it only counts."""
        self._loader, self._rejects, self._earlier_points = loader, rejects, start.points
        #: What the last checkpoint covered.
        self.position = start
        self.durable = True
        self.bytes_pending = self._loader_rows = 0
        self._pending: list[Step] = []

    def abort(self) -> Position:
        """Stops at once, and returns the counts with what was acknowledged since the last checkpoint."""
        assert self._loader is not None
        self._loader.abort()
        report = self._loader.report
        rows = self.position.rows + max(report.rows - self._loader_rows, 0)
        return replace(self.position, rows=rows, points=self._earlier_points + report.points)

    def send(self, step: Step) -> None:
        converted = step.converted
        self._pending.append(step)
        self.bytes_pending += converted.filled.nbytes + sum(fault.rows.nbytes for fault in converted.faults)
        parts, converted.parts = converted.parts, []
        for part in parts:
            self.bytes_pending += part.table.get_total_buffer_size()
            if self._loader is None:
                continue
            self._explained(
                self._loader.write,
                part.table,
                target=part.target,
                source=_Origin(step, part.rows),
                time=TIME,
                tags=part.tags,
                attributes=part.attributes,
                pivot=(NAME, VALUE) if part.pivoted else None,
                device=DEVICE if part.target is None and DEVICE in part.table.column_names else None,
                types=part.types,
            )

    def checkpoint(self) -> None:
        if self._loader is None:
            points = self.position.points + sum(int(step.converted.filled.sum()) for step in self._pending)
        else:
            self.durable = self._explained(self._loader.checkpoint) and self.durable
            points = self._earlier_points + self._loader.report.points
        for step in self._pending:
            self._rejects.add(step)
        self.position = Position(
            pieces=self.position.pieces + len(self._pending),
            rows=self.position.rows + sum(_stored_rows(step.converted) for step in self._pending),
            points=points,
            rejected=self._rejects.count,
            rejects=self._rejects.flush(),
        )
        self._pending, self.bytes_pending = [], 0
        self._loader_rows = 0 if self._loader is None else self._loader.report.rows

    @staticmethod
    def _explained(call: Any, *arguments: Any, **options: Any) -> Any:
        """Calls the loader, and restates its errors by file, line and option."""
        try:
            return call(*arguments, **options)
        except DataError as error:
            origin = getattr(error, "source", None)
            column = "" if error.column in (None, VALUE) else f"column {error.column!r}: "
            message = column + in_option_terms(error.args[0])
            if origin is None:
                raise DataError(message) from error
            step, line = origin.step, None
            if error.row is not None:
                piece = PieceCursor().get(step.source, step.piece)
                line = piece.lines(origin.rows[error.row : error.row + 1])[0].number
            raise step.source.input.error(message, line) from error


def _stored_rows(converted: Converted) -> int:
    return int(np.count_nonzero(converted.filled > 0)) + converted.empty_rows
