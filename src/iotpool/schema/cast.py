"""Gives every column the type of its series, and refuses the cells that this would change."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.values import mixed_type
from iotpool.data.batch import Batch, Column
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.schema.cache import Entry, Series, targets_of
from iotpool.schema.rejected import RejectedCells, by_target, refuse_whole

# Room in a frame for the envelope, the names and the tags that travel with a cell.
_ENVELOPE = 4096

_Agreements = Mapping[str, tuple[tuple[str, int], ...]]


@dataclass(slots=True)
class Prepared:
    """Batches that the server will store unchanged, with a null for each cell in ``refusals``."""

    batches: list[Batch] = field(default_factory=list)
    refusals: list[RejectedCells] = field(default_factory=list)
    new_series: list[Batch] = field(default_factory=list)
    """Parts of the batches, with only the typed columns whose series were not found."""

    @property
    def creates(self) -> bool:
        return bool(self.new_series)


def as_stored(batch: Batch, series: Series, frame_limit: int) -> Batch | None:
    """The short way for a batch that has just the types of its targets' series. Else None."""
    if not batch.has_types(series.types, frame_limit - _ENVELOPE):
        return None
    if batch.devices.table is None:
        return batch
    if not batch.names or _wrong_category(batch, series):
        return None
    return batch.replace(kept=frozenset(batch.names[:1]))


def conform(batches: Sequence[Batch], entries: Mapping[str, Entry], frame_limit: int) -> Prepared:
    result = Prepared()
    agreements = _agreed_types(batches) if len(batches) > 1 else {}
    for batch in batches:
        alike = defaultdict(list)
        for run, target in enumerate(targets_of(batch)):
            entry = entries[target]
            alike[entry.series, entry.aligned, agreements.get(target, ()) + entry.template].append(run)
        casts: dict[tuple[int, int], _Cast] = {}
        for (series, aligned, agreed), runs in alike.items():
            part = batch if len(alike) == 1 else batch.replace(runs=batch.runs[runs])
            earlier_refusals = len(result.refusals)
            if series.tags or series.attributes:
                part = _without_labels(part, series, result.refusals)
            if error := _wrong_category(part, series):
                result.refusals += refuse_whole(part, error)
                continue
            wishes = {**(part.types or {}), **dict(agreed)}
            columns, kept, new = [], [], []
            for index, name in enumerate(part.names):
                column = part.columns[index]
                wanted = series.types.get(name)
                if wanted is None:
                    wanted = wishes.get(name, column.type)
                    new += [index] if wanted != UNTYPED else []
                    # A typed column of nulls still makes its series, but not in each device of a fleet.
                    is_typed_void = wanted != UNTYPED and column.null_count == column.length
                    if is_typed_void and (batch.devices.table is not None or len(batch.devices.keys) == 1):
                        kept.append(name)
                if wanted != column.type or column.text_bytes() > frame_limit - _ENVELOPE:
                    if (index, wanted) not in casts:
                        casts[index, wanted] = _Cast(column, wanted, frame_limit - _ENVELOPE)
                    column = casts[index, wanted].apply(part.select([index]), result.refusals.append)
                columns.append(column)
            part = part.replace(columns=columns, aligned=aligned, kept=frozenset(kept))
            table = part.devices.table
            if table is not None and len(result.refusals) > earlier_refusals:
                part = _without_emptied_rows(part, result.refusals[earlier_refusals:])
            if new and part.rows:
                result.new_series.append(part.select(new))
            if table is None:
                result.batches.append(part)
            elif part.rows:
                _add_table_batch(result, part, table, series)
    return result


def _add_table_batch(result: Prepared, batch: Batch, table: str, series: Series) -> None:
    """In a table a row of nulls is a row, and may carry attributes, but a tablet needs one field."""
    new = [
        name
        for name, column in zip(batch.names, batch.columns, strict=True)
        if name not in series.types and (column.null_count < column.length or name in batch.kept)
    ]
    devices, rows = batch.devices, len(batch.times)
    if fields := [name for name in batch.names if name in series.types] or new:
        kept = frozenset(name for name in batch.names if name == fields[0] or name in batch.kept)
        result.batches.append(batch.replace(kept=kept))
    elif series.types:
        name, kind = next(iter(series.types.items()))
        nulls = Column.nulls(rows, kind)
        result.batches.append(batch.replace(names=[name], columns=[nulls], kept=frozenset([name])))
    elif any(label.null_count < label.length for label in devices.labels[len(devices.tag_names) :]):
        names = devices.attribute_names
        error = DataError("attributes need a table with a field; give one a value or a type", column=names[0])
        lost = batch.replace(names=names, columns=[Column.nulls(rows)] * len(names))
        result.refusals.append(RejectedCells(lost, table, batch.row_numbers(), error))
    else:
        result.batches.append(batch)


def _without_emptied_rows(batch: Batch, refusals: Sequence[RejectedCells]) -> Batch:
    """A row whose every value was refused must not be stored as a row of nulls."""
    keep = np.ones(len(batch.times), np.bool_)
    for refusal in refusals:
        keep[refusal.rows] = False
    for column in batch.columns:
        keep |= column.present()
    return _only(batch, keep)


def _only(batch: Batch, keep: NDArray[np.bool_]) -> Batch:
    keep = keep if batch.order is None else keep[batch.order]
    runs = []
    for device, start, stop in batch.runs.tolist():
        edges = start + np.flatnonzero(np.diff(keep[start:stop], prepend=False, append=False))
        runs += [(device, *stretch) for stretch in edges.reshape(-1, 2).tolist()]
    return batch.replace(runs=runs)


def _agreed_types(batches: Sequence[Batch]) -> _Agreements:
    """For each target that gets one field in several types: the first declared, or one that holds all."""
    seen = defaultdict(set)
    for batch in batches:
        for name, column in zip(batch.names, batch.columns, strict=True):
            seen[name].add((batch.types or {}).get(name, column.type))
    if all(len(types - {UNTYPED}) < 2 for types in seen.values()):
        return {}
    given: dict[str, dict[str, int]] = defaultdict(dict)
    declared: dict[str, dict[str, int]] = defaultdict(dict)
    for batch in batches:
        wishes = batch.types or {}
        for target in targets_of(batch):
            for name, column in zip(batch.names, batch.columns, strict=True):
                if len(seen[name]) > 1 and name in wishes:
                    declared[target].setdefault(name, wishes[name])
                elif len(seen[name]) > 1 and column.null_count < column.length:
                    given[target][name] = mixed_type([given[target].get(name, UNTYPED), column.type])
    return {target: tuple((given[target] | declared[target]).items()) for target in {*given, *declared}}


def _without_labels(batch: Batch, series: Series, refusals: list[RejectedCells]) -> Batch:
    """Refuses the rows that give a tag or attribute as a field: the rest would go to another device."""
    good = [i for i, name in enumerate(batch.names) if name not in series.tags + series.attributes]
    if len(good) == len(batch.names):
        return batch
    for index in sorted(set(range(len(batch.names))) - set(good)):
        if error := _wrong_category(batch.select([index]), series):
            misplaced = batch.columns[index].present()
            refusals += refuse_whole(_only(batch, misplaced), error)
            batch = _only(batch, ~misplaced)
    return batch.select(good)


def _wrong_category(batch: Batch, series: Series) -> DataError | None:
    devices = batch.devices
    if devices.table is None or not (devices.labels or series.tags or series.attributes):
        return None
    existing = {"a tag": series.tags, "an attribute": series.attributes, "a field": series.types}
    for role, names in zip(existing, (devices.tag_names, devices.attribute_names, batch.names), strict=True):
        for other, taken in existing.items():
            for name in names if other != role else ():
                if name in taken:
                    return DataError(f"table {devices.table!r} has it as {other}, not as {role}", column=name)
    return None


class _Cast:
    """A whole column in another type, made once for all the devices that want that type."""

    def __init__(self, column: Column, wanted: int, max_bytes: int) -> None:
        self._given, self._wanted, self._max_bytes = column, wanted, max_bytes
        self._cast = column.cast(wanted)
        if self._cast.text_bytes() > max_bytes:
            self._cast = self._cast.without(self._cast.sizes() > max_bytes)
        self._lost: NDArray[np.bool_] | None = None
        if self._cast.null_count > column.null_count:
            self._lost = column.present() & ~self._cast.present()

    def apply(self, batch: Batch, refuse: Callable[[RejectedCells], None]) -> Column:
        if self._lost is not None:
            for target, part in by_target(batch):
                rows = part.row_numbers()
                if len(rows := np.sort(rows[self._lost[rows]])):
                    error = DataError(self._reason(int(rows[0])), column=batch.names[0], row=int(rows[0]))
                    refuse(RejectedCells(part, target, rows, error))
        return self._cast

    def _reason(self, row: int) -> str:
        value, given, wanted = self._given.value(row), DataType(self._given.type), DataType(self._wanted)
        if self._given.cast(wanted).text_bytes():
            size = len(value.encode() if isinstance(value, str) else value)
            return (
                f"a cell of {size:,} bytes exceeds the {self._max_bytes:,} that the server takes;"
                " raise its dn_thrift_max_frame_size"
            )
        return (
            f"the series is {wanted.name}, which cannot hold the {given.name} {value!r:.60} unchanged;"
            " convert the value, or write it to another series"
        )
