"""The cells that were not stored, with the reason, and the one error that tells a caller of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch
from iotpool.data.names import series_name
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
    explain: Callable[[int | None], str] | None = None
    """Gives the reason with one row's own value, or for None with no value."""

    @property
    def reason(self) -> str:
        """What holds for all the rows. It quotes a value only if there is just one."""
        return self.explain(None) if self.explain and len(self.rows) > 1 else str(self.error.args[0])

    def reason_at(self, row: int) -> str:
        return self.explain(row) if self.explain else self.reason

    def error_at(self, row: int) -> DataError | ServerError:
        """The error for one of the rows, which quotes that row's value. ``error`` is that of the first."""
        if self.explain is None:
            return self.error
        return DataError(self.explain(row), column=self.batch.names[0], row=row)

    def of_row(self, row: int) -> "RejectedCells":
        """Just one of ``rows``, with its own error."""
        return replace(self, rows=np.array([row], np.int32), error=self.error_at(row))

    def points(self) -> int:
        if len(self.batch.names) == 1:
            return len(self.rows)
        return sum(int(column.present()[self.rows].sum()) for column in self.batch.columns)

    def series(self) -> list[str]:
        is_table = self.batch.devices.table is not None
        return [series_name(self.target, name, table=is_table) for name in self.batch.names]


def by_target(batch: Batch) -> Iterator[tuple[str, Batch]]:
    """A batch with its table, or each of its runs with its device."""
    if batch.devices.table is not None:
        yield batch.devices.table, batch
    else:
        for run, path in enumerate(batch.device_keys()):
            yield path, batch.replace(runs=batch.runs[run])


def refuse_whole(batch: Batch, error: DataError | ServerError) -> Iterator[RejectedCells]:
    """Rejects all that a batch holds."""
    present = batch.columns[0].present() if len(batch.columns) == 1 else None
    for target, part in by_target(batch):
        rows = part.row_numbers()
        filled = np.flatnonzero(part.value_counts().any(axis=0)).tolist()
        if filled:
            yield RejectedCells(
                part.select(filled), target, rows if present is None else rows[present[rows]], error
            )


def summary(failures: Mapping[str, str]) -> str:
    """The first few series, each with its reason."""
    shown = [f"{series}: {reason}" for series, reason in list(failures.items())[:_SHOWN]]
    if len(failures) > _SHOWN:
        shown.append(f"and {len(failures) - _SHOWN:,} more series")
    return "; ".join(shown)


def error_for(refusals: Sequence[RejectedCells], points: int) -> Error:
    """The one exception that tells a caller who gave this many points of all its refusals."""
    others_stored = sum(refusal.points() for refusal in refusals) < points
    first = refusals[0].error
    if not others_stored and isinstance(first, ServerError) and first.code not in (WRONG_TYPE, EXPIRED):
        return first
    # The error names the row of the first cell that we refused, so that cell's reason comes first.
    refusals = sorted(refusals, key=lambda refusal: not isinstance(refusal.error, DataError))
    failures: dict[str, str] = {}
    for refusal in refusals:
        for series in refusal.series():
            failures.setdefault(series, str(refusal.error.args[0]))
    message = summary(failures) + (". All other values were stored" if others_stored else "")
    ours = refusals[0].error
    code = first.code if isinstance(first, ServerError) else WRONG_TYPE
    if not isinstance(ours, DataError):
        return PartialWrite(message, code=code, failures=failures)
    error = PartialCast(message, code=code, failures=failures)
    error.column, error.row = ours.column, ours.row
    return error
