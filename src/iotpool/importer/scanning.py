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
from iotpool.formats.arrays import (
    Array,
    Mask,
    Rows,
    as_dictionary,
    as_text,
    compute,
    is_in,
    to_arrow,
    to_numpy,
    without,
)
from iotpool.formats.cells import Cells, NullWords
from iotpool.formats.source import Block, Fault, Source
from iotpool.formats.times import TIME_FAULTS, TimeCells, joined
from iotpool.importer.roles import Roles

_THREADS = min(os.cpu_count() or 1, 4)
_AROUND_NAMES = '\ufeff"# '

Key = tuple[str | None, ...]
T = TypeVar("T")
R = TypeVar("R")


@dataclass
class Scan:
    """The rows of a block that have a time. ``rows`` are their places in the block."""

    rows: Rows
    times: TimeCells
    labels: dict[str, Array] = field(default_factory=dict)
    values: dict[str, Cells | Array] = field(default_factory=dict)
    #: The distinct values of the roles' key columns, and which of them each row has.
    keys: list[Key] = field(default_factory=list)
    key_of_row: NDArray[np.int32] | None = None
    faults: list[Fault] = field(default_factory=list)
    #: The row, if any, that names other columns than the header does.
    other_header: int | None = None
    malformed: int = 0
    marked_text: dict[str, int] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        columns = [self.times, *self.labels.values(), *self.values.values()]
        return 12 * len(self.rows) + sum(int(column.nbytes) + 1000 for column in columns)


@dataclass(frozen=True)
class Scanner:
    source: Source
    roles: Roles
    nulls: NullWords
    time_format: str | None

    def time_text(self, block: Block) -> Array:
        absent = pa.nulls(block.size, pa.string())
        return joined([self.nulls.blanked(block.columns.get(name, absent)) for name in self.roles.time])

    def scan(self, block: Block) -> Scan:
        roles, columns = self.roles, block.columns
        with self.source.input.reading():  # Not every Arrow type can be text.
            scan = Scan(np.arange(block.size), TimeCells.scan(self.time_text(block), self.time_format))
        scan.malformed, scan.marked_text = block.malformed, dict(block.marked_text)
        timeless = scan.times.forms < int(Form.INTEGER)
        if timeless.any():
            rows = np.flatnonzero(timeless)
            repeats, others = _headers(block, rows, roles.time[0])
            scan.faults = _time_faults(rows[~repeats], scan.times)
            scan.other_header = next(iter(rows[others].tolist()), None)
            scan.rows = np.flatnonzero(~timeless)
            scan.times = scan.times.take(scan.rows)
            columns = {name: cells.take(to_arrow(scan.rows)) for name, cells in columns.items()}
        scan.faults += block.faults
        for name in roles.labels:
            scan.labels[name] = self._label(columns.get(name, pa.nulls(len(scan.rows), pa.string())))
        if roles.keys:
            scan.keys, scan.key_of_row = _distinct([scan.labels[name] for name in roles.keys])
        for name, cells in columns.items():
            if not roles.is_value(name):
                continue
            if self.source.declares_types and cells.type != pa.string():
                scan.values[name] = self.nulls.blanked(cells)
            else:
                scan.values[name] = scanned = Cells.scan(cells)
                if name in block.typed:
                    scanned.unmark(block.typed[name][scan.rows])
                scanned.blank(self.nulls)
        return scan

    def _label(self, cells: Array) -> Array:
        if pa.types.is_floating(cells.type):
            cells = without(cells, to_numpy(cells.is_null(nan_is_null=True), np.bool_))
        with self.source.input.reading():
            return as_dictionary(self.nulls.blanked(as_text(cells)))


def _headers(block: Block, rows: Rows, time_name: str) -> tuple[Mask, Mask]:
    """Which rows repeat the header, as in files that were joined, and which are another table's."""
    named, differs = np.zeros((2, len(rows)), np.bool_)
    if any(cells.type != pa.string() for cells in block.columns.values()):
        return named, named
    for name, cells in block.columns.items():
        words = compute().utf8_lower(compute().utf8_trim(cells.take(to_arrow(rows)), _AROUND_NAMES))
        named |= is_in(words, [time_name.strip(_AROUND_NAMES).lower()])
        differs |= ~is_in(words.fill_null(""), [name.strip(_AROUND_NAMES).lower(), ""])
    return named & ~differs, named & differs


def _time_faults(rows: Rows, times: TimeCells) -> list[Fault]:
    faults = [Fault(rows[times.forms[rows] == int(form)], None, why) for form, why in TIME_FAULTS.items()]
    return [fault for fault in faults if len(fault.rows)]


def _distinct(labels: list[Array]) -> tuple[list[Key], NDArray[np.int32]]:
    codes = np.zeros(len(labels[0]), np.int32)
    count = 1
    for column in labels:
        size = len(column.dictionary)
        pairs = codes.astype(np.int64) * (size + 1) + to_numpy(column.indices.fill_null(size), np.int32)
        encoded = to_arrow(pairs).dictionary_encode()
        codes, count = to_numpy(encoded.indices, np.int32), len(encoded.dictionary)
    examples = np.empty(count, np.intp)
    examples[codes] = np.arange(len(codes))
    values = [column.dictionary.take(column.indices.take(to_arrow(examples))) for column in labels]
    return list(zip(*(column.to_pylist() for column in values), strict=True)), codes


class Workers:
    """Maps in order, a few items ahead, so that memory stays bounded."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "iotpool-import")

    def map(
        self, function: Callable[[T], R], items: Iterable[T], inline: Callable[[T], bool] = lambda _: False
    ) -> Iterator[R]:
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
