"""Leads from the cells of a batch back to the rows and columns of the user's input."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import take
from iotpool.data.batch import Batch, Column

Rows = NDArray[np.int32]


class Source(Protocol):
    """A block of the input, such as a slice of a frame or a piece of a file."""

    def place(self, row: int) -> str:
        """Where the user finds one of the block's rows, as in ``a.csv, line 19``."""


@dataclass(slots=True, eq=False)
class Origin:
    """The `Batch.source` of a load's batches."""

    source: Source | None = None
    rows: NDArray[Any] | Mapping[str, NDArray[Any]] | None = None
    """The block's row for each of the batch's, or that for each column. None if they are the same."""
    labels: Mapping[str, str] | None = None
    """What the input calls each column."""

    @staticmethod
    def of(batch: Batch) -> "Origin":
        return batch.source or Origin()

    def rows_of(self, name: str, rows: Any) -> Any:
        """The block's rows for one or more cells of a column."""
        if self.rows is None:
            return rows
        return (self.rows[name] if isinstance(self.rows, Mapping) else self.rows)[rows]

    def label(self, name: str) -> str:
        return (self.labels or {}).get(name, name)

    def place(self, name: str, row: int) -> str:
        row = int(self.rows_of(name, row))
        return f"row {row}" if self.source is None else self.source.place(row)


def device_numbers(batch: Batch) -> Rows:
    """For each row of a whole batch, its place in ``batch.devices.keys``."""
    numbers = np.empty(len(batch.times), np.int32)
    numbers[batch.row_numbers()] = np.repeat(batch.runs[:, 0], batch.runs[:, 2] - batch.runs[:, 1])
    return numbers


def gather(batch: Batch, rows: Rows, devices: Rows, cells: Iterable[Rows] | None = None) -> Batch:
    """A copy of some rows, given each one's device number. With ``cells``, each column has its own rows."""
    origin = Origin.of(batch)
    picks = dict(zip(batch.names, cells or [rows] * len(batch.names), strict=True))
    columns: list[Column] = list(map(take, batch.columns, picks.values()))
    origin = replace(origin, rows={name: origin.rows_of(name, picked) for name, picked in picks.items()})
    return Batch(
        batch.devices,
        batch.times[rows],
        batch.names,
        columns,
        devices,
        types=batch.types,
        aligned=batch.aligned,
        source=origin,
    )
