"""Gives every column the type of its series, and rejects the cells that this would change."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.values import mixed_type
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Column
from iotpool.data.names import sql_name, tree_node
from iotpool.data.types import UNTYPED, WHOLE_NUMBER, DataType
from iotpool.errors import DataError
from iotpool.protocol import versions
from iotpool.schema.cache import Entry, SchemaCache, Series, targets_of
from iotpool.schema.rejected import RejectedCells, by_target, refuse_whole

# Room in a frame for the envelope, the names and the tags that travel with a cell.
_ENVELOPE = 4096
# Up to here a DOUBLE holds every integer.
_LARGEST_SURE_INTEGER = 2**53
_WIDER_TYPES = {
    DataType.INT32: [DataType.INT64, DataType.DOUBLE],
    DataType.INT64: [DataType.DOUBLE],
    DataType.FLOAT: [DataType.DOUBLE],
}

_NewTypes = Mapping[str, tuple[tuple[str, int], ...]]
"""For a target, the types that fields get if their series are new."""


@dataclass(slots=True)
class Prepared:
    """Batches that the server will store unchanged, with a null for each cell in ``refusals``."""

    batches: list[Batch] = field(default_factory=list)
    refusals: list[RejectedCells] = field(default_factory=list)
    new_series: list[Batch] = field(default_factory=list)
    """Parts of the batches, with only the typed columns whose series were not found."""
    is_distinct: bool = False
    """Set by a bulk write that has repeated no point so far, and so cannot have corrected one."""

    @property
    def creates(self) -> bool:
        return bool(self.new_series)


@dataclass(frozen=True, slots=True)
class Rules:
    """What a cast must know of the pool and its server."""

    frame_limit: int
    whole_numbers: int
    can_alter: bool
    database: str | None

    @property
    def largest_cell(self) -> int:
        return self.frame_limit - _ENVELOPE


def prepare(executor: Executor, schema: SchemaCache, batches: Sequence[Batch]) -> Prepared:
    """Looks the types up and casts, and sends no rows. No cell is rejected on the word of an old lookup."""
    server = executor.server
    batches = [batch for batch in batches if batch.rows and (batch.names or batch.devices.attribute_names)]
    series = schema.shared(targets_of(batches[0])) if len(batches) == 1 else None
    if series and (ready := _as_stored(batches[0], series, server.frame_limit)):
        return Prepared([ready])
    whole_numbers = DataType[executor.settings.whole_numbers]
    rules = Rules(server.frame_limit, whole_numbers, server.has(versions.ALTER_DATA_TYPE), executor.database)
    entries, is_fresh = schema.entries_for(executor, batches)
    prepared = cast(batches, entries, rules)
    if prepared.refusals and not is_fresh:
        schema.forget(refusal.batch for refusal in prepared.refusals)
        prepared = cast(batches, schema.entries_for(executor, batches)[0], rules)
    return prepared


def _as_stored(batch: Batch, series: Series, frame_limit: int) -> Batch | None:
    """The short way, for a batch whose series all exist and take all its values. Else None."""
    ready = batch.cast(series.types, frame_limit - _ENVELOPE)
    if ready is None or batch.devices.table is None:
        return ready
    if not batch.names or _wrong_category(batch, series):
        return None
    return ready.replace(kept=frozenset(batch.names[:1]))


def cast(batches: Sequence[Batch], entries: Mapping[str, Entry], rules: Rules) -> Prepared:
    """Casts the batches to the types in ``entries``. Devices of a batch that differ in them are parted."""
    prepared = Prepared()
    batches = [_with_a_field(batch, batches, entries) for batch in batches]
    new_types = _new_types(batches, rules)
    for batch in batches:
        alike = defaultdict(list)
        for run, target in enumerate(targets_of(batch)):
            entry = entries[target]
            alike[entry.series, entry.aligned, new_types.get(target, ()) + entry.template].append(run)
        casts: dict[tuple[str, int], _Cast] = {}
        for (series, aligned, types), runs in alike.items():
            part = batch.replace(runs=None if len(alike) == 1 else batch.runs[runs], aligned=aligned)
            _cast_part(prepared, part, series, dict(types), casts, rules)
    return prepared


def _with_a_field(batch: Batch, batches: Sequence[Batch], entries: Mapping[str, Entry]) -> Batch:
    """Attributes need a field. If a new table gets its first from another batch, this adds it, as nulls."""
    table = batch.devices.table
    if not (table and batch.devices.attribute_names) or entries[table].series.types or batch.points():
        return batch
    for other in batches:
        for name, column in zip(other.names, other.columns, strict=True):
            if other.devices.table == table and column.null_count < len(column):
                columns = dict(zip(batch.names, batch.columns, strict=True))
                columns[name] = Column.nulls(len(batch.times), column.type)
                return batch.replace(names=columns, columns=columns.values())
    return batch


def _cast_part(
    prepared: Prepared,
    batch: Batch,
    series: Series,
    new_types: Mapping[str, int],
    casts: dict[tuple[str, int], "_Cast"],
    rules: Rules,
) -> None:
    """Adds to ``prepared`` a batch whose devices all have these ``series``."""
    table = batch.devices.table
    batch, refusals = _without_labels_as_fields(batch, series)
    if error := _wrong_category(batch, series):
        prepared.refusals += [*refusals, *refuse_whole(batch, error)]
        return
    columns, kept, new = [], [], []
    for index, (name, column) in enumerate(zip(batch.names, batch.columns, strict=True)):
        wanted = series.types.get(name)
        if wanted is None:
            wanted = new_types[name] if name in new_types else _own_type(batch, name, column, rules)
            if wanted != UNTYPED:
                new.append(index)
                # A typed column of nulls still makes its series, but not in each device of a fleet.
                if column.null_count == len(column) and (table or len(batch.devices.keys) == 1):
                    kept.append(name)
        if wanted != column.type or column.text_bytes() > rules.largest_cell:
            if (name, wanted) not in casts:
                casts[name, wanted] = _Cast(name, column, wanted, rules)
            refusals += casts[name, wanted].rejected(batch.select([index]), exists=name in series.types)
            column = casts[name, wanted].column
        columns.append(column)
    batch = batch.replace(columns=columns, kept=frozenset(kept))
    prepared.refusals += refusals
    if table and refusals:
        batch = _without_emptied_rows(batch, refusals)
    if new and batch.rows:
        prepared.new_series.append(batch.select(new))
    if table is None:
        prepared.batches.append(batch)
    elif batch.rows:
        _add_table_batch(prepared, batch, table, series)


def _own_type(batch: Batch, name: str, column: Column, rules: Rules) -> int:
    """The type of a new series that gets just this column."""
    declared = (batch.types or {}).get(name, column.type)
    if declared != WHOLE_NUMBER:
        return declared
    return rules.whole_numbers if column.type == DataType.INT64 else column.type


def _new_types(batches: Sequence[Batch], rules: Rules) -> _NewTypes:
    """Where `_own_type` does not suffice: the first type that is declared, or one that holds all values."""
    seen = defaultdict(set)
    huge: set[tuple[str, str]] = set()
    for batch in batches:
        for name, column in zip(batch.names, batch.columns, strict=True):
            seen[name].add(_own_type(batch, name, column, rules))
            if column.type == DataType.INT64 and (batch.types or {}).get(name) == WHOLE_NUMBER:
                huge.update((target, name) for target in _targets_of_huge_integers(batch, column))
    unsure = {name for name, types in seen.items() if len(types - {UNTYPED}) > 1} | {name for _, name in huge}
    found: dict[str, dict[str, int]] = defaultdict(dict)
    declared: dict[str, dict[str, int]] = defaultdict(dict)
    for batch in batches if unsure else ():
        for name, column in zip(batch.names, batch.columns, strict=True):
            given = (batch.types or {}).get(name, WHOLE_NUMBER)
            for target in targets_of(batch) if name in unsure else ():
                if given != WHOLE_NUMBER:
                    declared[target].setdefault(name, given)
                elif column.null_count < len(column):
                    own = column.type if (target, name) in huge else _own_type(batch, name, column, rules)
                    found[target][name] = mixed_type([found[target].get(name, UNTYPED), own])
    return {target: tuple((found[target] | declared[target]).items()) for target in {*found, *declared}}


def _targets_of_huge_integers(batch: Batch, column: Column) -> list[str]:
    is_huge = (column.values > _LARGEST_SURE_INTEGER) | (column.values < -_LARGEST_SURE_INTEGER)
    return targets_of(_only(batch, is_huge & column.present())) if is_huge.any() else []


def _add_table_batch(prepared: Prepared, batch: Batch, table: str, series: Series) -> None:
    """In a table a row of nulls is a row, and may carry attributes, but a tablet needs one field."""
    new = [
        name
        for name, column in zip(batch.names, batch.columns, strict=True)
        if name not in series.types and (column.null_count < len(column) or name in batch.kept)
    ]
    devices, rows = batch.devices, len(batch.times)
    if fields := [name for name in batch.names if name in series.types] or new:
        prepared.batches.append(batch.replace(kept=frozenset([fields[0], *batch.kept])))
    elif series.types:
        name, kind = next(iter(series.types.items()))
        nulls = Column.nulls(rows, kind)
        prepared.batches.append(batch.replace(names=[name], columns=[nulls], kept=frozenset([name])))
    elif any(label.null_count < len(label) for label in devices.labels[len(devices.tag_names) :]):
        names = devices.attribute_names
        error = DataError("attributes need a table with a field; give one a value or a type", column=names[0])
        lost = batch.replace(names=names, columns=[Column.nulls(rows)] * len(names))
        prepared.refusals.append(RejectedCells(lost, table, batch.row_numbers(), error))
    else:
        prepared.batches.append(batch)


def _without_emptied_rows(batch: Batch, refusals: Sequence[RejectedCells]) -> Batch:
    """A row whose every value was rejected must not be stored as a row of nulls."""
    keep = np.ones(len(batch.times), np.bool_)
    for refusal in refusals:
        keep[refusal.rows] = False
    for column in batch.columns:
        keep |= column.present()
    return _only(batch, keep)


def _only(batch: Batch, keep: NDArray[np.bool_]) -> Batch:
    """The part of a batch that has the rows for which ``keep`` is true."""
    keep = keep if batch.order is None else keep[batch.order]
    runs = []
    for device, start, stop in batch.runs.tolist():
        edges = start + np.flatnonzero(np.diff(keep[start:stop], prepend=False, append=False))
        runs += [(device, *stretch) for stretch in edges.reshape(-1, 2).tolist()]
    return batch.replace(runs=runs)


def _without_labels_as_fields(batch: Batch, series: Series) -> tuple[Batch, list[RejectedCells]]:
    """Rejects whole rows that give a tag or attribute as a field: the rest would go to another device."""
    labels, refusals = series.tags + series.attributes, list[RejectedCells]()
    if not labels or set(labels).isdisjoint(batch.names):
        return batch, refusals
    for index, name in enumerate(batch.names):
        if name in labels and (error := _wrong_category(batch.select([index]), series)):
            misplaced = batch.columns[index].present()
            refusals += refuse_whole(_only(batch, misplaced), error)
            batch = _only(batch, ~misplaced)
    return batch.select([index for index, name in enumerate(batch.names) if name not in labels]), refusals


def _wrong_category(batch: Batch, series: Series) -> DataError | None:
    """The error for a name that is a tag, attribute or field here, and another of these in the table."""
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

    def __init__(self, name: str, given: Column, wanted: int, rules: Rules) -> None:
        self._name, self._given, self._wanted, self._rules = name, given, DataType(wanted), rules
        self.column = self._of_any_size = given.cast(wanted)
        if self.column.text_bytes() > rules.largest_cell:
            self.column = self.column.without(self.column.sizes() > rules.largest_cell)
        self._lost: NDArray[np.bool_] | None = None
        if self.column.null_count > given.null_count:
            self._lost = given.present() & ~self.column.present()

    def rejected(self, batch: Batch, *, exists: bool) -> Iterator[RejectedCells]:
        """The cells of this part of the column that the cast has lost. ``exists`` speaks of their series."""
        if self._lost is None:
            return
        for target, part in by_target(batch):
            rows = part.row_numbers()
            if len(rows := np.sort(rows[self._lost[rows]])):
                first = int(rows[0])
                explain = partial(self._explain, target if exists else None, first)
                error = DataError(explain(first), column=self._name, row=first)
                yield RejectedCells(part, target, rows, error, explain)

    def _explain(self, target: str | None, first: int, row: int | None) -> str:
        """Why a row's cell is rejected. Without a row, the reason of the first, but not its value."""
        value = self._given.value(first if row is None else row)
        if self._of_any_size.value(first if row is None else row) is not None:
            size = len(value.encode() if isinstance(value, str) else value)
            cell = "a cell" if row is None else f"a cell of {size:,} bytes"
            return (
                f"{cell} exceeds the {self._rules.largest_cell:,} bytes that the server takes;"
                " raise its dn_thrift_max_frame_size"
            )
        given = f"{DataType(self._given.type).name} {'value' if row is None else f'{value!r:.60}'}"
        remedy = "convert the value, or write it to another series"
        if target and (statement := self._widening(target, value)):
            remedy = f"convert the value, or widen the series with: {statement}"
        return f"the series is {self._wanted.name}, which cannot hold the {given} unchanged; {remedy}"

    def _widening(self, target: str, value: object) -> str | None:
        """The statement after which the series would hold this value, if the server has one."""
        is_number = self._given.type in (DataType.DOUBLE, *_WIDER_TYPES)
        if not (self._rules.can_alter and is_number and self._wanted in _WIDER_TYPES):
            return None
        cell = Column(self._given.type, np.array([value], self._given.values.dtype))
        # A feed that sends floats will send a fraction sooner or later.
        wider = [DataType.DOUBLE] if isinstance(value, float) else _WIDER_TYPES[self._wanted]
        for kind in wider:
            if not cell.cast(kind).null_count:
                if self._rules.database is None:
                    return f"ALTER TIMESERIES {target}.{tree_node(self._name)} SET DATA TYPE {kind.name}"
                table = f"{sql_name(self._rules.database)}.{sql_name(target)}"
                return f"ALTER TABLE {table} ALTER COLUMN {sql_name(self._name)} SET DATA TYPE {kind.name}"
        return None
