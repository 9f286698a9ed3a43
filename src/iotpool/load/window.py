"""The rows of a load that are sent together: joins small batches, and counts the rows stored."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch
from iotpool.data.duplicates import Resolved
from iotpool.data.joining import join_small
from iotpool.data.origin import Origin, Rows, device_numbers, gather

JOINED_BYTES = 2**25
"""How much of the input is joined at a time."""
_SHORT_RUN = 1000  # With fewer rows of a device in a batch, even large batches gain from being joined.
_COLUMN_BYTES = 512  # What a column costs to hold, beyond its cells.


class Block(NamedTuple):
    """Where one block of the input lies among a window's rows."""

    first_row: int
    rows: int


class JoinedSource:
    """The source of a batch that is sent. Its rows are those of the joined batches' blocks, end to end."""

    def __init__(self, window: "Window", origins: Sequence[Origin], blocks: Sequence[Block]) -> None:
        self.window = window
        self._origins = [Origin(origin.source, None, origin.labels) for origin in origins]
        self._first_rows = [block.first_row for block in blocks]
        self.starts = [0, *accumulate(block.rows for block in blocks)]

    def place(self, row: int) -> str:
        ((origin, rows),) = self.split(np.array([row]))
        return origin.place("", rows[0])

    def split(self, rows: NDArray[Any]) -> Iterator[tuple[Origin, NDArray[Any]]]:
        """Rows by block, ascending, under the numbers that they have there."""
        rows = np.sort(rows)
        cuts = rows.searchsorted(self.starts)
        for index in np.flatnonzero(np.diff(cuts)).tolist():
            yield self._origins[index], rows[cuts[index] : cuts[index + 1]] - self.starts[index]

    def window_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        shifts = np.subtract(self._first_rows, self.starts[:-1])
        shifted: NDArray[Any] = rows + shifts[np.searchsorted(self.starts, rows, "right") - 1]
        return shifted


class Window:
    """Batches that are sent together, and how many of their rows the server has answered for."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self.size = self.rows = self.counted = 0
        self.sent = self.unanswered = 0  # rows of batches, which a pivot or a merge makes differ from `rows`
        self._rows_are_the_inputs = True
        self._resent: dict[tuple[JoinedSource, str], NDArray[np.bool_]] = {}
        self._rejected: dict[tuple[JoinedSource, str], list[Rows]] = defaultdict(list)
        self._hit: list[NDArray[Any]] = []  # rows of the input that lost a cell

    def reserve(self, batches: Sequence[Batch], rows: int) -> Block:
        self._rows_are_the_inputs &= len(batches) == 1 and batches[0].rows == rows
        self.rows += rows
        return Block(self.rows - rows, rows)

    def join(self, groups: Sequence[Sequence[Batch]], blocks: Sequence[Block]) -> list[Batch]:
        """The batches of these blocks, with those that are small and alike made one."""
        block_of = {
            _without_empty_rows(batch): block
            for group, block in zip(groups, blocks, strict=True)
            for batch in group
        }
        joins = [(batch, [batch]) for batch in block_of]
        if len(blocks) > 1:
            if sum(len(batch.runs) * _SHORT_RUN - batch.rows for batch in block_of) > 0:
                joins = [(join.batch(), join.parts) for join in join_small(block_of, JOINED_BYTES // 8)]
            elif any(batch.devices.table for batch in block_of):  # A table takes one batch a request.
                joins = [(join.batch(), join.parts) for join in join_small(block_of)]
        joined = []
        for batch, parts in joins:
            source = JoinedSource(self, list(map(Origin.of, parts)), [block_of[part] for part in parts])
            joined.append(batch.replace(source=Origin(source, _joined_rows(parts, source.starts))))
        return joined

    def add(self, resolved: Resolved) -> None:
        batch = resolved.batch
        self.batches.append(batch)
        self._resent.update({(batch.source.source, name): cells for name, cells in resolved.resent.items()})

    def lose(self, batch: Batch, name: str, rows: Rows, *, sent: bool) -> None:
        """Note cells that are not stored: some of a batch that is ``sent``, or some that were left out."""
        origin = batch.source
        self._hit.append(origin.source.window_rows(origin.rows_of(name, rows)))
        if sent:
            self._rejected[origin.source, name].append(rows)

    def rows_stored(self) -> int:
        """How many of its rows are known to be stored. A row that lost every cell is not."""
        if self.unanswered:
            is_exact = self._rows_are_the_inputs and self.sent == self.rows and not self._hit
            return self.sent - self.unanswered if is_exact else self.counted
        if not self._hit:
            return self.rows
        lost = np.zeros(self.rows, np.bool_)
        lost[np.concatenate(self._hit)] = True
        for batch in self.batches:
            origin = batch.source
            for name, column in zip(batch.names, batch.columns, strict=True):
                stored = np.flatnonzero(self._unrejected(origin.source, name, column.present()))
                lost[origin.source.window_rows(origin.rows_of(name, stored))] = False
        return self.rows - int(lost.sum())

    def finish(self) -> int:
        """Let go of the rows. Returns how many of the stored points had been counted before."""
        count = sum(int(self._unrejected(*key, cells).sum()) for key, cells in self._resent.items())
        for held in self.batches, self._resent, self._rejected, self._hit:
            held.clear()
        return count

    def _unrejected(self, source: JoinedSource, name: str, cells: NDArray[np.bool_]) -> NDArray[np.bool_]:
        for rows in self._rejected.get((source, name), ()):
            cells[rows] = False
        return cells


def size_of(batch: Batch) -> int:
    cells = [batch.rows * column.mean_size() + _COLUMN_BYTES for column in batch.columns]
    return 8 * batch.rows + sum(cells)


def _joined_rows(parts: Sequence[Batch], starts: Sequence[int]) -> Any:
    """The `Origin.rows` of batches that were joined."""
    origins = list(map(Origin.of, parts))
    if len(parts) == 1:
        return origins[0].rows
    if all(origin.rows is None for origin in origins) and sum(part.rows for part in parts) == starts[-1]:
        return None
    kind = np.int32 if starts[-1] < 2**31 else np.int64

    def rows_of(name: str) -> NDArray[Any]:
        return np.concatenate(
            [
                origin.rows_of(name, np.arange(part.rows, dtype=kind)).astype(kind) + start
                for part, origin, start in zip(parts, origins, starts, strict=False)
            ]
        )

    if any(isinstance(origin.rows, Mapping) for origin in origins):
        return {name: rows_of(name) for name in parts[0].names}
    return rows_of("")


def _without_empty_rows(batch: Batch) -> Batch:
    """The tree model shows no row of nulls, so where they are most of the rows they need not be sent."""
    if batch.devices.table is not None or not 0 < 2 * batch.points() < batch.rows == len(batch.times):
        return batch
    filled = np.zeros(batch.rows, np.bool_)
    for column in batch.columns:
        filled |= column.present()
    rows = np.flatnonzero(filled).astype(np.int32)
    return gather(batch, rows, device_numbers(batch)[rows])
