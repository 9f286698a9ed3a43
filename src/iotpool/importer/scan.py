"""Scans a block of rows: the work that does not depend on the rest of the file, and runs on many threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.text.parse_time import Form
from iotpool.data.time_column import HOUR_NAME
from iotpool.formats.arrays import Array, Rows, as_text, distinct, to_arrow, to_numpy, without
from iotpool.formats.cells import Cells, NullWords
from iotpool.formats.source import Block, Fault, Piece, Source
from iotpool.formats.times import TIME_FAULTS, TimeCells, joined
from iotpool.importer.roles import Roles

_THREADS = min(os.cpu_count() or 1, 4)

Key = tuple[str | None, ...]
"""The values that a row has in the label columns of `Roles`."""
T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Scan:
    """The rows of a block that have a time. ``rows`` are their places in the block, which has ``size``."""

    size: int
    rows: Rows
    times: TimeCells
    faults: list[Fault]
    #: Text is scanned into `Cells`; a column with a type of its own stays an array.
    values: dict[str, Cells | Array] = field(default_factory=dict)
    #: For each sparse column, which of the scan's rows it has.
    sparse: dict[str, Rows] = field(default_factory=dict)
    keys: list[Key] = field(default_factory=lambda: [()])
    #: None if there are no labels.
    key_of_row: NDArray[np.int32] | None = None
    #: With ``--pivot``, the distinct names, and which of them each row has.
    names: list[str | None] = field(default_factory=list)
    name_of_row: NDArray[np.int32] | None = None

    @property
    def nbytes(self) -> int:
        columns = sum(int(column.nbytes) + 1000 for column in [self.times, *self.values.values()])
        return 16 * len(self.rows) + 8 * len(self.keys) + 60 * len(self.names) + columns


def read_block(source: Source, piece: Piece) -> Block:
    """A piece's rows, with the columns that are constant for its file."""
    block = piece.read()
    tags = dict(source.input.tags)
    for name, cells in source.input.constants(piece, block.size).items():
        if name in tags or name not in block.columns:
            block.columns[name] = cells
            block.sparse.pop(name, None)
            block.marked_text = {**block.marked_text, name: block.size}
    return block


@dataclass(frozen=True)
class Scanner:
    """Scans the blocks of one file."""

    source: Source
    roles: Roles
    nulls: NullWords
    time_format: str | None

    def time_text(self, block: Block) -> Array:
        names = self.roles.time
        counts_hours = (
            len(names) > 1 and HOUR_NAME.fullmatch(names[1]) and "%" not in (self.time_format or "")
        )
        return joined(
            [self.nulls.blanked(block.column(name)) for name in names], counts_hours=bool(counts_hours)
        )

    def scan(self, block: Block) -> Scan:
        roles = self.roles
        with self.source.input.reading():  # Not every Arrow type can be text.
            times = TimeCells.scan(self.time_text(block), self.time_format)
        faults = [fault for fault in block.faults if fault.column not in roles.excluded]
        scan = Scan(block.size, np.arange(block.size), times, faults)
        timed = times.forms >= int(Form.INTEGER)
        if not timed.all():
            for form, reason in TIME_FAULTS.items():
                if len(rows := np.flatnonzero(times.forms == int(form))):
                    faults.append(Fault(rows, None, reason))
            scan.rows = np.flatnonzero(timed)
            scan.times = times.take(scan.rows)
        if not len(scan.rows):
            return scan
        if roles.labels:
            scan.keys, scan.key_of_row = distinct([self.label(block, scan, name) for name in roles.labels])
        if roles.pivot:
            names, scan.name_of_row = distinct([self.label(block, scan, roles.pivot[0])])
            scan.names = [name for (name,) in names]
        for name in filter(roles.is_value, block.columns):
            cells, typed, own_rows = block.columns[name], block.typed.get(name), block.sparse.get(name)
            if own_rows is not None and roles.pivot:
                cells, typed, own_rows = block.column(name), None, None
            if len(scan.rows) < block.size:
                kept = scan.rows if own_rows is None else np.flatnonzero(timed[own_rows])
                cells, typed = cells.take(to_arrow(kept)), None if typed is None else typed[kept]
            if own_rows is not None:
                scan.sparse[name] = np.searchsorted(scan.rows, own_rows[timed[own_rows]])
            if self.source.declares_types and cells.type != pa.string():
                scan.values[name] = self.nulls.blanked(cells)
                continue
            scan.values[name] = scanned = Cells.scan(cells)
            if typed is not None:
                scanned.unmark(typed)
            scanned.blank(self.nulls)
        return scan

    def label(self, block: Block, scan: Scan, name: str) -> Array:
        """A column as text, for the rows of the scan."""
        cells = block.column(name)
        if len(scan.rows) < block.size:
            cells = cells.take(to_arrow(scan.rows))
        if pa.types.is_floating(cells.type):
            cells = without(cells, to_numpy(cells.is_null(nan_is_null=True), np.bool_))
        with self.source.input.reading():
            return self.nulls.blanked(as_text(cells))


class Workers:
    """Threads that map a function over items in order, only a few ahead, so that memory stays bounded."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "iotpool-import")

    def map(
        self, function: Callable[[T], R], items: Iterable[T], inline: Callable[[T], bool] = lambda _: False
    ) -> Iterator[R]:
        """``inline`` picks the items that are done in the caller's thread."""
        running: deque[Future[R]] = deque()
        for item in items:
            if inline(item):
                while running:
                    yield running.popleft().result()
                yield function(item)
                continue
            running.append(self._executor.submit(function, item))
            if len(running) > _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
