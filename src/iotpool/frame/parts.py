"""A batch that remembers where in its frame each cell came from."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import number_moments, settle, take
from iotpool.data.batch import Batch, Column

Rows = NDArray[np.int32]


@dataclass(slots=True, eq=False)
class Part:
    """No device of ``batch`` has a time twice."""

    batch: Batch
    labels: Sequence[str]
    """What the user calls each column."""
    origins: Sequence[Rows] | None = None
    """For each column, the frame's row of each cell. None if the rows are the frame's own."""
    value_label: str | None = None
    """Under a pivot, the frame's column that all cells came from."""
    clashes: list[tuple[int, Rows]] = field(default_factory=list)
    """For some columns, the frame's rows that gave a series and time a second value."""

    def frame_rows(self, column: int, rows: Rows) -> Rows:
        return rows if self.origins is None else self.origins[column][rows]

    def frame_label(self, column: int) -> str:
        return self.value_label or self.labels[column]

    def pick(self, rows: Rows) -> "Part":
        """A copy of some rows, which holds on to no memory of the others."""
        batch = self.batch
        devices = np.empty(len(batch.times), np.int32)
        devices[batch.row_numbers()] = np.repeat(batch.runs[:, 0], batch.runs[:, 2] - batch.runs[:, 1])
        columns = [take(column, rows) for column in batch.columns]
        origins = [self.frame_rows(index, rows) for index in range(len(columns))]
        return replace(
            self, batch=rebuilt(batch, rows, devices[rows], batch.names, columns), origins=origins, clashes=[]
        )


def rebuilt(
    batch: Batch, rows: Rows, devices: Rows, names: Iterable[str], columns: Iterable[Column]
) -> Batch:
    """A batch of new columns, with the times of ``rows``."""
    return Batch(
        batch.devices, batch.times[rows], names, columns, devices, types=batch.types, aligned=batch.aligned
    )


def merged(part: Part, last_wins: bool) -> Part:
    """One row for each device and time. Of values that differ it keeps the first, or the last."""
    batch = part.batch
    if not batch.repeats:
        return part
    moments, rows, devices = number_moments(batch)
    columns, origins, clashes = [], [], []
    for index, column in enumerate(batch.columns):
        holders, clashing = settle(column, moments, len(rows), last_wins)
        columns.append(take(column, holders))
        origins.append(holders)
        if len(clashing):
            clashes.append((index, clashing))
    return Part(rebuilt(batch, rows, devices, batch.names, columns), part.labels, origins, None, clashes)


def without_empty_rows(part: Part) -> Part:
    """The tree model shows no row of nulls, so where they are most of the rows they need not be sent."""
    batch = part.batch
    if not 0 < 2 * batch.points() < batch.rows:
        return part
    filled = np.zeros(batch.rows, np.bool_)
    for column in batch.columns:
        filled |= column.present()
    return replace(part.pick(np.flatnonzero(filled).astype(np.int32)), clashes=part.clashes)
