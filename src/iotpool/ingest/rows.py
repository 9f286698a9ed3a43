"""Stores the single rows of a writer or of concurrent calls, and says what became of each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from iotpool.cluster.retry import is_transient
from iotpool.data.accumulate import RowLog, to_batches
from iotpool.data.batch import Batch
from iotpool.errors import DataError, Error, PoolClosed, ServerError
from iotpool.ingest.inserter import Inserter
from iotpool.protocol.status import NO_PERMISSION, UNEXPLAINED
from iotpool.schema.rejected import RejectedCells, by_target

Write = Callable[[Sequence[Batch]], list[RejectedCells]]


@dataclass(slots=True)
class RowError:
    """Why a row is not stored, whole or in part."""

    error: Error
    cells: list[RejectedCells] = field(default_factory=list)
    """Empty if none of the row was sent."""
    is_target_denied: bool = False
    """Whether the user may not write to its device or table at all."""

    @property
    def columns(self) -> set[str]:
        return {name for cells in self.cells for name in cells.batch.names}

    @property
    def is_unexplained(self) -> bool:
        """Whether the server leaves open whose fault it is, as one that starts or stops does."""
        return isinstance(self.error, ServerError) and self.error.code in UNEXPLAINED


@dataclass(slots=True)
class Outcome:
    """The batches that were made of some rows, and an error for each row that needs one, by its number."""

    batches: list[Batch] = field(default_factory=list)
    errors: dict[int, RowError] = field(default_factory=dict)


def store_rows(inserter: Inserter, rows: RowLog, write: Write | None = None) -> Outcome:
    """Raises only transient errors, after which all the rows can be stored again."""
    write = write or inserter.write
    if bad_times := rows.retime(inserter.executor.server.precision):
        outcome = _store_apart(inserter, rows, [[row not in bad_times for row in range(rows.rows)]], write)
        outcome.errors.update({row: RowError(error) for row, error in bad_times.items()})
        return outcome
    outcome = Outcome(to_batches(rows, inserter.executor.settings.database is not None))
    try:
        rejected = write(outcome.batches)
    except Error as error:
        if is_transient(error) or isinstance(error, PoolClosed):
            raise
        # A lookup has failed, and does not say for which target.
        targets = sorted({origin[0] for origin in rows.origins})
        if len(targets) == 1:
            row_error = RowError(error, is_target_denied=_is_denial(error))
            return Outcome(errors=dict.fromkeys(range(rows.rows), row_error))
        is_first = np.array([origin[0] < targets[len(targets) // 2] for origin in rows.origins])[
            rows.heads()[1]
        ]
        return _store_apart(inserter, rows, [is_first.tolist(), (~is_first).tolist()], write)
    inserter.report_casts(if_due=True)
    denied = _denied_targets(inserter, outcome.batches, rejected)
    for cells in rejected:
        for row in cells.rows.tolist():
            own = cells.of_row(row)
            if isinstance(own.error, DataError):
                own.error.row = None  # a row of a batch, which the user never saw
            row_error = RowError(own.error, is_target_denied=cells.target in denied)
            outcome.errors.setdefault(int(cells.batch.source[row]), row_error).cells.append(own)
    return outcome


def _store_apart(inserter: Inserter, rows: RowLog, shares: Iterable[list[bool]], write: Write) -> Outcome:
    whole = Outcome()
    for share in shares:
        numbers = np.flatnonzero(share)
        outcome = store_rows(inserter, rows.select(share), write)
        whole.batches += [batch.replace(source=numbers[batch.source]) for batch in outcome.batches]
        whole.errors.update({int(numbers[row]): error for row, error in outcome.errors.items()})
    return whole


def _denied_targets(
    inserter: Inserter, batches: Sequence[Batch], rejected: Sequence[RejectedCells]
) -> set[str]:
    """Those of which no cell was stored for want of a privilege, unless that was one to add columns."""
    denied_names: dict[str, set[str]] = defaultdict(set)
    points: Counter[str] = Counter()
    for cells in rejected:
        points[cells.target] -= cells.points()
        if _is_denial(cells.error):
            denied_names[cells.target].update(cells.batch.names)
    for batch in batches if denied_names else ():
        for target, part in by_target(batch):
            points[target] += part.points()

    def lacks_only_columns(target: str) -> bool:
        entry = inserter.schema.entries.get(target)
        return bool(entry and entry.series.types and denied_names[target].isdisjoint(entry.series.types))

    return {target for target in denied_names if points[target] <= 0 and not lacks_only_columns(target)}


def _is_denial(error: Error) -> bool:
    return isinstance(error, ServerError) and error.code == NO_PERMISSION
