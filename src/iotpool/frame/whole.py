"""Checks a frame that is converted a piece at a time as if it were one, before any of it is sent."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.values import mixed_type
from iotpool.data.types import UNTYPED, DataType, Types
from iotpool.frame.base import Frame, label_name
from iotpool.frame.checker import Checker
from iotpool.frame.history import History, Spans, device_identities, runs_of
from iotpool.frame.parts import Part, Rows
from iotpool.frame.roles import Layout
from iotpool.frame.units import Unit


def pieces(frame: Frame, size: int, piece_bytes: int) -> Iterator[tuple[Frame, int]]:
    """Slices of equal length, each with the number of its first row."""
    count = -(-size // piece_bytes)
    step = max(1, -(-frame.rows // count))
    for start in range(0, frame.rows, step):
        yield frame.slice(start, start + step), start


class WholeCheck:
    def __init__(self, checker: Checker, frame: Frame, size: int, piece_bytes: int) -> None:
        self._checker, self._pieces = checker, list(pieces(frame, size, piece_bytes))

    def run(self, layout: Layout, last_wins: bool) -> Layout:
        """Returns the layout with a type for each column whose pieces differ in theirs."""
        types: dict[str, set[int]] = defaultdict(set)
        spans = Spans()
        overlapping = False
        for unit in self.units(layout):
            self._checker.conform([unit])
            note_types(types, unit.parts)
            overlapping = overlapping or (not last_wins and _extend(spans, unit))
        if mixed := {label: seen for label, seen in types.items() if len(seen) > 1}:
            layout = replace(layout, types=settled_types(mixed, layout.types))
            for unit in self.units(layout):
                self._checker.conform([unit])
        if overlapping:
            self._compare_pieces(layout)
        return layout

    def units(self, layout: Layout) -> Iterator[Unit]:
        for piece, start in self._pieces:
            unit = Unit(layout).add(piece, None, start)
            self._checker.convert(unit)
            yield unit

    def _compare_pieces(self, layout: Layout) -> None:
        """Hashes find the few rows that may share a series and time, and only those are kept and compared."""
        found = [keys for unit in self.units(layout) for part in unit.parts for _, keys in row_hashes(part)]
        hashes = np.concatenate(found)
        del found
        hashes.sort()
        repeated = hashes[1:][hashes[1:] == hashes[:-1]]
        del hashes
        for unit in self.units(layout) if len(repeated) else ():
            suspects = [rows_among(part, repeated) for part in unit.parts]
            unit.parts = [
                part.pick(rows) for part, rows in zip(unit.parts, suspects, strict=True) if len(rows)
            ]
            self._checker.compare(unit)
        self._checker.history = History()


def note_types(types: dict[str, set[int]], parts: list[Part]) -> None:
    """Add the type of each column for which the user has named none."""
    for part in parts:
        for label, name, column in zip(part.labels, part.batch.names, part.batch.columns, strict=True):
            if column.type != UNTYPED and name not in (part.batch.types or ()):
                types[label].add(column.type)


def settled_types(seen: Mapping[str, set[int]], given: Types | None) -> Types:
    """The given types, and for each other column the one that holds all that it was seen to have."""
    settled = {label: DataType(mixed_type(sorted(kinds))) for label, kinds in seen.items()}
    return settled | {label_name(label): wanted for label, wanted in (given or {}).items()}


def _extend(spans: Spans, unit: Unit) -> bool:
    """Widen each device's span of times, and say whether the unit reached into one."""
    runs = [run for part in unit.parts for run in runs_of(part.batch)]
    reached = any(spans.reached_by(*run) for run in runs)
    for run in runs:
        spans.widen(*run)
    return reached


def row_hashes(part: Part, digest: Callable[[Any], int] = hash) -> Iterator[tuple[Rows, NDArray[np.int64]]]:
    """Rows and a hash of their device and time; under a pivot, of the name as well."""
    batch = part.batch
    rows = batch.row_numbers()
    devices = np.array([digest((key,)) for key in device_identities(batch)], np.int64)
    hashes = batch.times[rows] + np.repeat(devices, batch.runs[:, 2] - batch.runs[:, 1])
    if part.value_label is None:
        yield rows, hashes
    else:
        for name, column in zip(batch.names, batch.columns, strict=True):
            filled = column.present()[rows]
            yield rows[filled], hashes[filled] + digest(name)


def rows_among(part: Part, wanted: NDArray[np.int64], digest: Callable[[Any], int] = hash) -> Rows:
    """The rows with one of these sorted `row_hashes`."""
    found = [
        rows[wanted.take(wanted.searchsorted(keys), mode="clip") == keys]
        for rows, keys in row_hashes(part, digest)
    ]
    return np.unique(np.concatenate(found))
