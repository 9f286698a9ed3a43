"""Holds converted frames against each other and against the schema, sending nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool.client import Client
from iotpool.data.batch import Batch
from iotpool.errors import DataError
from iotpool.frame.history import History
from iotpool.frame.parts import Part, Rows
from iotpool.frame.reading import Reader
from iotpool.frame.units import Unit
from iotpool.schema.cast import Prepared
from iotpool.schema.rejected import RejectedCells

OnReject = Callable[[Any, NDArray[np.int64], str | None, str], object]
"""Gets a source, numbers of its rows, their column, and why those cells are not stored."""

_SECOND_VALUE = "an earlier row gave this series another value for the same time"


def batch_key(batch: Batch) -> tuple[int, int]:
    """Equal for a part's batch and all that is cut from it, while the part lives."""
    return id(batch.times), id(batch.devices)


def refused_cells(part: Part, refusal: RejectedCells) -> Iterator[tuple[int, Rows]]:
    """Each column of the part that the refusal concerns, with the frame's rows."""
    indexes = {name: index for index, name in enumerate(part.batch.names)}
    for name, column in zip(refusal.batch.names, refusal.batch.columns, strict=True):
        if len(rows := refusal.rows[column.present()[refusal.rows]]):
            yield indexes[name], part.frame_rows(indexes[name], rows)


class Checker:
    def __init__(self, client: Client, reader: Reader, last_wins: bool, on_reject: OnReject | None) -> None:
        self._client, self._reader, self._last_wins, self._on_reject = client, reader, last_wins, on_reject
        self.history = History()
        self.duplicates = 0
        self.rejects_duplicates = False
        """Set once it is too late to refuse the whole input."""

    def convert(self, unit: Unit) -> None:
        try:
            unit.parts = self._reader.read(unit.release(), unit.layout)
        except DataError as error:
            raise unit.locate(error) from error.__cause__
        for part in unit.parts:
            for column, rows in part.clashes:
                self._clash(unit, part, column, rows)

    def compare(self, unit: Unit) -> None:
        """Hold a converted unit against the earlier ones, and blank the cells that must not be sent."""
        for part in unit.parts:
            columns, blanked = list(part.batch.columns), False
            for overlap in list(self.history.overlaps(part)):
                index = overlap.column
                if len(overlap.different):
                    self._clash(unit, part, index, part.frame_rows(index, overlap.different))
                # Where the last wins, an equal value may follow one that the history has let go of.
                if not self._last_wins:
                    columns[index] = columns[index].without(
                        np.concatenate([overlap.equal, overlap.different])
                    )
                    blanked = True
            if blanked:
                part.batch = part.batch.replace(columns=columns)
        self.history.add(unit.parts)

    def conform(self, units: Sequence[Unit]) -> Prepared:
        prepared = self._client.inserter.prepare([part.batch for unit in units for part in unit.parts])
        if prepared.refusals:
            owners = {batch_key(part.batch): (unit, part) for unit in units for part in unit.parts}
            for refusal in prepared.refusals:
                self.reject(*owners[batch_key(refusal.batch)], refusal)
        return prepared

    def reject(self, unit: Unit, part: Part, refusal: RejectedCells) -> None:
        """Pass on the cells of a refusal, or raise if nobody takes rejects."""
        error = refusal.error
        cells = list(refused_cells(part, refusal))
        has_row = isinstance(error, DataError) and error.row is not None
        if not cells or (self._on_reject is None and not has_row):
            raise error
        for index, rows in cells:
            if self._on_reject is None:
                reason = f"{refusal.series()[0]}: {refusal.reason}"
                raise unit.locate(DataError(reason, column=part.frame_label(index), row=int(rows.min())))
            self._report(unit, part, index, rows, refusal.reason)

    def _clash(self, unit: Unit, part: Part, column: int, rows: Rows) -> None:
        if self._last_wins:
            self.duplicates += len(rows)
        elif self._on_reject is not None and self.rejects_duplicates:
            self._report(unit, part, column, rows, _SECOND_VALUE)
        else:
            others = f", as for {len(rows) - 1:,} more rows" if len(rows) > 1 else ""
            message = (
                f"{_SECOND_VALUE}{others}. Is a tag missing, or are the times finer than the server's"
                f" {self._client.clock.precision}? To keep the last of such duplicates, use duplicates='last'"
            )
            raise unit.locate(DataError(message, column=part.frame_label(column), row=int(rows.min())))

    def _report(self, unit: Unit, part: Part, column: int, rows: Rows, reason: str) -> None:
        assert self._on_reject is not None
        unit.rejected.append((part, column, rows))
        for source, found in unit.by_source(rows):
            self._on_reject(source, found, part.frame_label(column), reason)
