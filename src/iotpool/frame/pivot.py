"""Turns one reading a row into a column for each name, without filling the gaps between them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import number_moments, settle, take
from iotpool._core.columns.sort import group
from iotpool._core.columns.values import is_null
from iotpool.data.batch import Batch, Column
from iotpool.data.columns import to_column
from iotpool.data.names import column_names
from iotpool.data.time import TimeConverter
from iotpool.data.types import UNTYPED, Types, parse_type
from iotpool.errors import DataError
from iotpool.frame.parts import Part, Rows

# Names share a batch while it has at most this many cells for each reading, or is small anyway.
_MAX_SPARSENESS = 3
_SMALL_CELLS = 4096


class Field(NamedTuple):
    name: str
    declared: int
    """The type that the user asked for, or UNTYPED. With full paths it may differ between devices."""


@dataclass(slots=True)
class Readings:
    batch: Batch
    """The times and devices."""
    fields: Sequence[Field]
    field_numbers: Rows
    values: Column | NDArray[Any]
    """An array holds Python objects."""
    value_label: str


def declare(
    names: Sequence[str], series: Sequence[tuple[str, str]], types: Types, value_label: str, *, table: bool
) -> list[Field]:
    """``series`` has each name's device and field. A type may be for a name, a field or all values."""
    fold = str.lower if table else str
    wanted = {fold(name): parse_type(wish, name) for name, wish in types.items()}
    own = {
        place: wanted[fold(name)] for name, place in zip(names, series, strict=True) if fold(name) in wanted
    }
    default = UNTYPED if value_label in names else wanted.get(fold(value_label), UNTYPED)
    return [Field(place[1], own.get(place, wanted.get(place[1], default))) for place in series]


def spread(readings: Readings, clock: TimeConverter, last_wins: bool) -> list[Part]:
    batch, devices, fields = readings.batch, readings.batch.devices, readings.fields
    given = (*dict(fields), *devices.tag_names, *devices.attribute_names)
    stored = dict(zip(given, column_names(given, table=devices.table is not None), strict=True))
    moments, moment_rows, moment_devices = number_moments(batch)
    rows_of = _rows_by_field(readings)
    moments_of = {field: moments[rows] for field, rows in rows_of.items()}
    slots = np.empty(len(moment_rows), np.int32)
    parts = []
    for members, shared in _batches(moments_of, fields, len(moment_rows)):
        slots[shared] = np.arange(len(shared), dtype=np.int32)
        columns, origins, clashes = [], [], []
        for index, field in enumerate(members):
            rows = rows_of[field]
            values = _values(readings, rows, clock)
            holders, clashing = settle(values, slots[moments_of[field]], len(shared), last_wins)
            columns.append(take(values, holders))
            origins.append(rows[holders])
            if len(clashing):
                clashes.append((index, rows[clashing]))
        declared = dict([fields[field] for field in members])
        types = {stored[name]: kind for name, kind in declared.items() if kind != UNTYPED}
        times, names = batch.times[moment_rows[shared]], [stored[name] for name in declared]
        wide = Batch(
            devices, times, names, columns, moment_devices[shared], types=types, aligned=batch.aligned
        )
        parts.append(Part(wide, list(declared), origins, readings.value_label, clashes))
    return parts


def _rows_by_field(readings: Readings) -> dict[int, Rows]:
    """The rows that hold a value, in their order."""
    values, count = readings.values, len(readings.field_numbers)
    if isinstance(values, Column):
        present = values.present()
    else:
        present = ~np.fromiter(map(is_null, values), np.bool_, count)
    nameless = len(readings.fields)
    numbers = np.where(present, readings.field_numbers, np.int32(nameless))
    order, runs, _ = group(np.zeros(count, np.int64), numbers, nameless + 1)
    rows = np.arange(count, dtype=np.int32) if order is None else order.view(np.int32)
    return {name: rows[start:stop] for name, start, stop in runs.tolist() if name != nameless}


def _values(readings: Readings, rows: Rows, clock: TimeConverter) -> Column:
    if isinstance(readings.values, Column):
        return take(readings.values, rows)
    try:
        return to_column(readings.values[rows], clock, readings.value_label)
    except DataError as error:
        error.row = None if error.row is None else int(rows[error.row])
        raise


def _batches(
    moments_of: Mapping[int, Rows], fields: Sequence[Field], count: int
) -> Iterator[tuple[list[int], Rows]]:
    """`_clusters`, in none of which two fields have one name."""
    layers: dict[int, dict[int, Rows]] = defaultdict(dict)
    uses: Counter[str] = Counter()
    for field, moments in moments_of.items():
        layers[uses[fields[field].name]][field] = moments
        uses[fields[field].name] += 1
    for layer in layers.values():
        yield from _clusters(layer, count)


def _clusters(moments_of: Mapping[int, Rows], count: int) -> Iterator[tuple[list[int], Rows]]:
    """Names that are mostly read at the same moments, and those moments in order."""
    if count * len(moments_of) <= _MAX_SPARSENESS * sum(map(len, moments_of.values())):
        # Names that are read together are the rule, and need no search.
        used = np.zeros(count, np.bool_)
        for moments in moments_of.values():
            used[moments] = True
        yield list(moments_of), np.flatnonzero(used).astype(np.int32)
        return

    def likeness(name: int) -> tuple[int, int]:
        return len(moments_of[name]).bit_length() // 2, int(moments_of[name].min())

    owner = np.full(count, -1, np.int32)
    names: list[int] = []
    found: list[Rows] = []
    rows = readings = 0
    for name in sorted(moments_of, key=likeness):
        moments = moments_of[name]
        new = moments[owner[moments] != names[0]] if names else moments
        cells = (rows + len(new)) * (len(names) + 1)
        if names and cells > max(_SMALL_CELLS, _MAX_SPARSENESS * (readings + len(moments))):
            yield names, np.unique(np.concatenate(found))
            names, found, rows, readings, new = [], [], 0, 0, moments
        names.append(name)
        found.append(new)
        owner[new] = names[0]
        rows, readings = rows + len(new), readings + len(moments)
    yield names, np.unique(np.concatenate(found))
