"""Turns the log's requests back into batches, for comparing them with the server."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch, Column, Devices
from iotpool.data.names import split_path
from iotpool.data.types import DataType
from iotpool.ingest.unflushed import LogEntry, Owner
from iotpool.protocol.messages import BINARY

_TAG, _FIELD = 0, 1
_NUMBERS: dict[int, np.dtype[Any]] = {
    DataType.BOOLEAN: np.dtype("u1"),
    DataType.INT32: np.dtype(">i4"),
    DataType.DATE: np.dtype(">i4"),
    DataType.INT64: np.dtype(">i8"),
    DataType.TIMESTAMP: np.dtype(">i8"),
    DataType.FLOAT: np.dtype(">f4"),
    DataType.DOUBLE: np.dtype(">f8"),
}


@dataclass(frozen=True)
class LoggedRows:
    """The ``source`` of a batch that was made from the log."""

    owner: Owner
    database: str | None
    positions: NDArray[np.int64]
    """For each row, how many rows of the log come before it."""
    device_numbers: NDArray[np.int32]


class _Tablet(NamedTuple):
    """A tablet or record as it was sent. Each column is a list of byte strings, and a bitmap of nulls."""

    target: str
    times: bytes
    names: Sequence[str]
    types: Sequence[int]
    cells: list[list[bytes]]
    nulls: list[bytes | None]


def to_batches(entries: Sequence[LogEntry]) -> tuple[list[Batch], NDArray[np.int64]]:
    """A batch for each owner and set of columns, and the position at which each entry's rows begin.

    Attributes are left out: the server keeps them with its schema, which a crash does not take.
    """
    builders: dict[Hashable, _Builder] = {}
    starts, position = [], 0
    for entry in entries:
        starts.append(position)
        method, request = BINARY.decode(entry.request)
        roles = tuple(getattr(request, "columnCategories", None) or ())
        for tablet in _tablets(method, request):
            table = tablet.target if roles else None
            shape = entry.owner, entry.database, table, request.isAligned, roles, *tablet.names, *tablet.types
            if shape not in builders:
                builders[shape] = _Builder(entry, tablet, roles, request.isAligned)
            position += builders[shape].add(tablet, position)
    return [builder.batch() for builder in builders.values()], np.array([*starts, position])


def _tablets(method: str, request: Any) -> Iterator[_Tablet]:
    if method == "insertRecord":
        types, cells, offset = [], [], 0
        for _ in request.measurements:
            types.append(request.values[offset])
            cell, offset = _read_cells(request.values, offset + 1, types[-1], 1)
            cells.append(cell)
        time = request.timestamp.to_bytes(8, signed=True)
        yield _Tablet(request.prefixPath, time, request.measurements, types, cells, [None] * len(types))
    elif method == "insertTablet":
        yield _tablet(
            request.prefixPath, request.timestamps, request.measurements, request.types, request.values
        )
    else:
        lists = request.timestampsList, request.measurementsList, request.typesList, request.valuesList
        yield from map(_tablet, request.prefixPaths, *lists)


def _tablet(target: str, times: bytes, names: Sequence[str], types: Sequence[int], values: bytes) -> _Tablet:
    rows, offset = len(times) // 8, 0
    cells, nulls = [], []
    for kind in types:
        column, offset = _read_cells(values, offset, kind, rows)
        cells.append(column)
    for _ in types:
        size = rows // 8 + 1 if offset < len(values) and values[offset] else 0
        nulls.append(values[offset + 1 : offset + 1 + size] or None)
        offset += 1 + size
    return _Tablet(target, times, names, types, cells, nulls)


def _read_cells(values: bytes, offset: int, kind: int, rows: int) -> tuple[list[bytes], int]:
    """All numbers of a column as one string, or each text as its own; and the offset after them."""
    if kind in _NUMBERS:
        end = offset + rows * _NUMBERS[kind].itemsize
        return [values[offset:end]], end
    texts = []
    for _ in range(rows):
        start = offset + 4
        offset = start + int.from_bytes(values[offset:start])
        texts.append(values[start:offset])
    return texts, offset


class _Builder:
    """Joins tablets that have the same columns into one batch."""

    def __init__(self, entry: LogEntry, first: _Tablet, roles: Sequence[int], aligned: bool) -> None:
        self._entry, self._first, self._aligned = entry, first, aligned
        self._roles = roles or [_FIELD] * len(first.names)
        self._is_table = bool(roles)
        self._cells: list[list[bytes]] = [[] for _ in first.names]
        self._nulls: list[list[tuple[int, bytes]]] = [[] for _ in first.names]
        self._times: list[bytes] = []
        self._paths: list[str] = []
        self._positions: list[int] = []

    def add(self, tablet: _Tablet, position: int) -> int:
        rows = len(tablet.times) // 8
        for index, (cells, bitmap) in enumerate(zip(tablet.cells, tablet.nulls, strict=True)):
            self._cells[index] += cells
            if bitmap:
                self._nulls[index].append((len(self._positions), bitmap))
        self._times.append(tablet.times)
        self._paths += [tablet.target] * rows
        self._positions += range(position, position + rows)
        return rows

    def batch(self) -> Batch:
        first = self._first
        tags, fields = ([i for i, role in enumerate(self._roles) if role == kind] for kind in (_TAG, _FIELD))
        keys: Sequence[Any] = self._paths
        if self._is_table:
            keys = list(zip(*map(self._texts, tags), strict=True)) or [()] * len(self._paths)
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        device_numbers = np.fromiter(map(numbers.__getitem__, keys), np.int32, len(keys))
        table = first.target if self._is_table else None
        return Batch(
            Devices(table, list(numbers), [first.names[index] for index in tags]),
            np.frombuffer(b"".join(self._times), ">i8").astype(np.int64),
            [first.names[index] if table else _unquoted(first.names[index]) for index in fields],
            map(self._column, fields),
            device_numbers,
            aligned=bool(self._aligned),
            source=LoggedRows(
                self._entry.owner, self._entry.database, np.array(self._positions), device_numbers
            ),
        )

    def _present(self, index: int) -> NDArray[np.bool_]:
        present = np.ones(len(self._positions), np.bool_)
        for start, bitmap in self._nulls[index]:
            nulls = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
            present[start + np.flatnonzero(nulls)] = False
        return present

    def _texts(self, index: int) -> list[str | None]:
        cells = zip(self._cells[index], self._present(index).tolist(), strict=True)
        return [cell.decode() if is_present else None for cell, is_present in cells]

    def _column(self, index: int) -> Column:
        kind, cells = self._first.types[index], self._cells[index]
        validity = np.packbits(self._present(index), bitorder="little")
        if kind not in _NUMBERS:
            return Column(kind, b"".join(cells), validity, offsets=np.cumsum([0, *map(len, cells)]))
        numbers = np.frombuffer(b"".join(cells), _NUMBERS[kind])
        return Column(kind, numbers.astype(numbers.dtype.newbyteorder("=")), validity)


@lru_cache(maxsize=4096)
def _unquoted(node: str) -> str:
    return split_path(node)[0]
