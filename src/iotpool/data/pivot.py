"""Turns one reading a row into a column for each name, without filling the gaps between them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import number_moments, scatter, take
from iotpool._core.columns.sort import group
from iotpool._core.columns.values import is_null
from iotpool.data.batch import Batch, Column
from iotpool.data.columns import to_column
from iotpool.data.names import column_names
from iotpool.data.origin import Origin, Rows
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError

# Names share a batch while it has at most this many cells for each reading, or is small anyway.
_MAX_SPARSENESS = 3
_SMALL_CELLS = 4096


def pivot(
    batch: Batch,
    names: Sequence[str],
    name_numbers: Rows,
    values: Column | NDArray[np.object_],
    *,
    types: Mapping[str, int] | None = None,
    label: str = "value",
    time_converter: TimeConverter | None = None,
) -> list[Batch]:
    """Batches with a column for each name. A reading that repeats another gets a row of its own.

    ``batch`` has the readings' times and devices, and ``label`` is what the input calls ``values``.
    Python objects need a ``clock``, and may have another type under each name.
    """
    devices, origin = batch.devices, Origin.of(batch)
    labels = (*devices.tag_names, *devices.attribute_names)
    stored = column_names((*names, *labels), table=devices.table is not None)
    readings = _readings_by_name(name_numbers, len(names), values)
    # A moment is a pair of device and time, and becomes a row.
    moments, moment_rows, moment_devices = number_moments(batch)
    moments_of = {name: moments.take(rows) for name, rows in readings.items()}
    if batch.repeats and (copies := _separate_repeats(moments_of, len(moment_rows))) is not None:
        moment_rows, moment_devices = moment_rows.repeat(copies), moment_devices.repeat(copies)
    row_of_moment = np.empty(len(moment_rows), np.int32)
    batches = []
    for members, shared in _clusters(moments_of, len(moment_rows)):
        row_of_moment[shared] = np.arange(len(shared), dtype=np.int32)
        columns, origins = {}, {}
        for name in members:
            # Where the batch has every moment, its rows are the moments.
            rows = (
                moments_of[name] if len(shared) == len(moment_rows) else row_of_moment.take(moments_of[name])
            )
            picks = np.full(len(shared), -1, np.int32)
            scatter(picks, rows, readings[name])
            columns[stored[name]] = _take(values, picks, label, time_converter)
            origins[stored[name]] = origin.rows_of(label, picks)
        batches.append(
            Batch(
                devices,
                batch.times[moment_rows[shared]],
                columns,
                columns.values(),
                moment_devices[shared],
                types={
                    stored[name]: types[names[name]] for name in members if types and names[name] in types
                },
                aligned=batch.aligned,
                source=Origin(origin.source, origins, dict.fromkeys(columns, label)),
            )
        )
    return batches


def _readings_by_name(name_numbers: Rows, names: int, values: Column | NDArray[Any]) -> dict[int, Rows]:
    """The rows that hold a value, in their order. A negative name number leaves a row out."""
    count = len(name_numbers)
    if isinstance(values, Column):
        present = values.present()
    else:
        present = ~np.fromiter(map(is_null, values), np.bool_, count)
    numbers = np.where(present & (name_numbers >= 0), name_numbers, np.int32(names))
    order, runs, _ = group(np.zeros(count, np.int64), numbers, names + 1)
    rows = np.arange(count, dtype=np.int32) if order is None else order.view(np.int32)
    return {name: rows[start:stop] for name, start, stop in runs.tolist() if name != names}


def _separate_repeats(moments_of: dict[int, Rows], count: int) -> Rows | None:
    """Renumber the moments so that no name has one twice. Returns how many each became; None if all one."""
    ranks, last_name = {}, np.full(count, -1, np.int32)
    copies = np.ones(count, np.int32)
    for name, moments in moments_of.items():
        if scatter(last_name, moments, np.full(len(moments), name, np.int32)):
            order = np.argsort(moments, kind="stable")
            ascending = moments[order]
            ranks[name] = rank = np.empty_like(moments)
            rank[order] = np.arange(len(moments)) - ascending.searchsorted(ascending)
            np.maximum.at(copies, moments, rank + 1)
    if not ranks:
        return None
    starts = copies.cumsum(dtype=np.int32) - copies
    for name, moments in moments_of.items():
        moments_of[name] = starts[moments] + ranks.get(name, 0)
    return copies


def _take(
    values: Column | NDArray[Any], rows: Rows, label: str, time_converter: TimeConverter | None
) -> Column:
    if isinstance(values, Column):
        return take(values, rows)
    assert time_converter is not None
    try:
        return to_column(np.where(rows < 0, np.array(None), values[rows]), time_converter, label)
    except DataError as error:
        error.row = None if error.row is None else int(rows[error.row])
        raise


def _clusters(moments_of: Mapping[int, Rows], count: int) -> Iterator[tuple[list[int], Rows]]:
    """Names that are mostly read at the same moments, and those moments in order."""
    if not moments_of:
        return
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
