"""Says exactly which cells were not stored, and why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch
from iotpool.data.names import tree_node
from iotpool.errors import DataError, Error, PartialCast, PartialWrite, ServerError
from iotpool.protocol.status import EXPIRED, WRONG_TYPE

_SHOWN = 5


@dataclass(frozen=True, slots=True, eq=False)
class RejectedCells:
    """Cells of one device or table that were refused for good.

    ``batch`` is cut down to the columns concerned. It shares ``times`` and ``devices`` with the batch
    that was given, whose row numbers are those in ``rows``. ``error`` is a `DataError` if we refused
    them, and a `ServerError` if the server did.
    """

    batch: Batch
    target: str
    rows: NDArray[np.int32]
    error: DataError | ServerError

    @property
    def reason(self) -> str:
        return str(self.error.args[0])

    def points(self) -> int:
        return len(self.rows) if len(self.batch.names) == 1 else self.batch.points()

    def series(self) -> list[str]:
        tree = self.batch.devices.table is None
        return [f"{self.target}.{tree_node(name) if tree else name}" for name in self.batch.names]


def by_target(batch: Batch) -> Iterator[tuple[str, Batch]]:
    if batch.devices.table is not None:
        yield batch.devices.table, batch
    else:
        for run, path in enumerate(batch.device_keys()):
            yield path, batch.replace(runs=batch.runs[run])


def refuse_whole(batch: Batch, error: DataError | ServerError) -> Iterator[RejectedCells]:
    """A refusal of all that a batch holds."""
    present = batch.columns[0].present() if len(batch.columns) == 1 else None
    for target, part in by_target(batch):
        rows = part.row_numbers()
        filled = np.flatnonzero(part.value_counts().any(axis=0)).tolist()
        if filled:
            yield RejectedCells(
                part.select(filled), target, rows if present is None else rows[present[rows]], error
            )


def error_for(refusals: Sequence[RejectedCells], points: int) -> Error:
    """The one exception that tells a caller who gave this many points of all its refusals."""
    others_stored = sum(refusal.points() for refusal in refusals) < points
    first = refusals[0].error
    if not others_stored and isinstance(first, ServerError) and first.code not in (WRONG_TYPE, EXPIRED):
        return first
    failures = {series: refusal.reason for refusal in refusals for series in refusal.series()}
    shown = [f"{series}: {reason}" for series, reason in list(failures.items())[:_SHOWN]]
    if len(failures) > _SHOWN:
        shown.append(f"and {len(failures) - _SHOWN:,} more series")
    message = "; ".join(shown) + (". All other values were stored" if others_stored else "")
    ours = next((refusal.error for refusal in refusals if isinstance(refusal.error, DataError)), None)
    code = first.code if isinstance(first, ServerError) else WRONG_TYPE
    if ours is None:
        return PartialWrite(message, code=code, failures=failures)
    error = PartialCast(message, code=code, failures=failures)
    error.column, error.row = ours.column, ours.row
    return error
