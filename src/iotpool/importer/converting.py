"""The second step: a scanned block becomes typed Arrow tables, and faults for what does not fit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool.data.names import tree_node
from iotpool.data.types import DataType
from iotpool.formats.arrays import Array, Rows, present, to_arrow, to_numpy
from iotpool.formats.cells import Cells, Notation
from iotpool.formats.source import Fault
from iotpool.importer.options import in_option_terms
from iotpool.importer.plan import ColumnPlan, FilePlan, Plan
from iotpool.importer.scanning import Key, Scan
from iotpool.importer.values import FROM_NUMBERS, from_arrow, from_text, why_refused

# No series can have these names, so they cannot clash with a field.
TIME, DEVICE = "time", "timestamp"
NAME, VALUE = "iotpool_name", "iotpool_value"

_Reading = tuple[DataType | None, Notation | None, str | None]


@dataclass
class Part:
    """A table for the loader. ``rows`` are its rows' places in the block."""

    target: str | None
    table: Any
    tags: list[str]
    attributes: list[str]
    types: dict[str, DataType]
    rows: Rows
    #: Whether it has `NAME` and `VALUE` in place of fields.
    pivoted: bool


@dataclass
class Converted:
    #: For each row of the block, how many values the parts hold.
    filled: NDArray[np.int32]
    parts: list[Part] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    malformed: int = 0
    #: Rows without a value that are stored all the same, as a table does.
    empty_rows: int = 0


class Converter:
    def __init__(self, plan: Plan, file: FilePlan) -> None:
        self._plan, self.file, self._roles = plan, file, file.roles
        self._readings_by_series: dict[tuple[Any, ...], tuple[_Reading, ...]] = {}
        # Devices whose series have the same types are converted together.
        self._families: dict[tuple[_Reading, ...], int] = {}
        self._family_of = {key: self._family(key) for key in file.routes}
        self._readings = list(self._families)
        self._by_path = not file.roles.keys and len(file.targets) > 1
        self._needing_text = {
            self._roles.pivot[1] if self._roles.pivot else heading
            for heading, column in file.columns.items()
            if plan.types_in(file, column) - FROM_NUMBERS
        }

    def _family(self, key: Key) -> int:
        target = self.file.routes[key].target
        if target is None:
            return -1
        name = key[-1] if self._roles.pivot else None
        series = id(self._plan.existing[target]), name
        if series not in self._readings_by_series:
            columns = self.file.columns.values() if name is None else [self.file.columns[name]]
            self._readings_by_series[series] = tuple(self._reading(column, target) for column in columns)
        return self._families.setdefault(self._readings_by_series[series], len(self._families))

    def _reading(self, column: ColumnPlan, target: str | None) -> _Reading:
        return self._plan.type_of(column, target), column.notation, column.refusal

    def can_convert(self, scan: Scan) -> bool:
        """False if the scan let go of text that turned out to be needed."""
        columns = (scan.values.get(name) for name in self._needing_text)
        return not any(isinstance(cells, Cells) and cells.source is None for cells in columns)

    def convert(self, scan: Scan) -> Converted:
        size = int(scan.rows[-1]) + 1 if len(scan.rows) else 0
        result = Converted(np.zeros(size, np.int32), faults=list(scan.faults), malformed=scan.malformed)
        ticks, refusals = self.file.time.ticks(scan.times)
        family = np.zeros(len(ticks), np.int32)
        if scan.key_of_row is not None:
            family = np.array([self._family_of[key] for key in scan.keys], np.int32)[scan.key_of_row]
            for code, key in enumerate(scan.keys):
                if (reason := self.file.routes[key].refusal) is not None:
                    refusals.append((np.flatnonzero(scan.key_of_row == code), reason))
        for rows, reason in refusals:
            result.faults.append(Fault(scan.rows[rows], None, in_option_terms(reason)))
            family[rows] = -1
        for number in np.flatnonzero(np.bincount(family + 1)[1:]).tolist():
            chosen = family == number
            selection = _Selection(scan, None if chosen.all() else np.flatnonzero(chosen))
            labels = {TIME: to_arrow(selection.of(ticks)), **self._labels(selection)}
            add = self._add_pivoted if self._roles.pivot else self._add_wide
            add(result, selection, labels, self._readings[number] if self._roles.keys else None)
        return result

    def _labels(self, selection: "_Selection") -> dict[str, Array]:
        scan, roles = selection.scan, self._roles
        if roles.table:
            return {name.lower(): selection.of(scan.labels[name]) for name in roles.tags + roles.attributes}
        if roles.keys in ((), roles.pivot[:1]):
            return {}
        return {DEVICE: selection.by_key([self.file.routes[key].target or "" for key in scan.keys])}

    def _add_wide(
        self,
        result: Converted,
        selection: "_Selection",
        labels: dict[str, Array],
        readings: tuple[_Reading, ...] | None,
    ) -> None:
        fields, types = {}, {}
        for place, (heading, column) in enumerate(self.file.columns.items()):
            reading = self._reading(column, column.target) if readings is None else readings[place]
            array = self._read(result, selection, heading, reading)
            if array is not None and reading[0] is not None:
                name = f"{column.target}.{tree_node(column.name)}" if self._by_path else column.name
                fields[name], types[name] = array, reading[0]
        if fields:
            if self._roles.table:
                result.empty_rows += int(np.count_nonzero(result.filled[selection.rows] == 0))
            target = None if self._by_path or DEVICE in labels else self.file.targets[0]
            result.parts.append(self._part(target, labels | fields, types, selection))
        elif self._roles.attributes:
            result.faults.append(Fault(selection.rows, None, "attributes cannot be stored without any value"))

    def _part(
        self,
        target: str | None,
        columns: dict[str, Array],
        types: dict[str, DataType],
        selection: "_Selection",
    ) -> Part:
        tags = [name.lower() for name in self._roles.tags if self._roles.table]
        attributes = [name.lower() for name in self._roles.attributes]
        return Part(
            target, pa.table(columns), tags, attributes, types, selection.rows, bool(self._roles.pivot)
        )

    def _add_pivoted(
        self,
        result: Converted,
        selection: "_Selection",
        labels: dict[str, Array],
        readings: tuple[_Reading, ...] | None,
    ) -> None:
        assert readings is not None
        values, kind = self._read(result, selection, self._roles.pivot[1], readings[0]), readings[0][0]
        if values is not None and kind is not None:
            columns = self.file.columns
            names = selection.by_key(
                [columns[key[-1]].name if key[-1] else "" for key in selection.scan.keys]
            )
            types = dict.fromkeys(names.dictionary.to_pylist(), kind)
            target = None if DEVICE in labels else self._roles.target
            result.parts.append(self._part(target, labels | {NAME: names, VALUE: values}, types, selection))

    def _read(self, result: Converted, selection: "_Selection", heading: str, reading: _Reading) -> Array:
        """A column's values, or None if it has none here."""
        cells, (kind, notation, refusal) = selection.scan.values.get(heading), reading
        if cells is None:
            return None
        cells = selection.of(cells)
        if kind is None:
            filled = (
                cells.converted(pa.nulls(len(selection.rows))).refused
                if isinstance(cells, Cells)
                else present(cells)
            )
            if refusal is not None and filled is not None:
                result.faults.append(Fault(selection.rows[filled], heading, refusal))
            return None
        if isinstance(cells, Cells):
            array, refused = from_text(cells, kind, notation or Notation(), self.file.time)
        else:
            array, refused = from_arrow(cells, self.file.time)
        if refused is not None and refused.any():
            result.faults.append(Fault(selection.rows[refused], heading, why_refused(kind)))
        if array.null_count == len(array):
            return None
        selection.count(result.filled, array, may_be_nan=array is cells)
        return array


class _Selection:
    """Some rows of a scan, or with None all of them."""

    def __init__(self, scan: Scan, places: Rows | None) -> None:
        self.scan, self._places = scan, places
        self.rows: Rows = self.of(scan.rows)

    def of(self, column: Any) -> Any:
        if self._places is None:
            return column
        return column.take(to_arrow(self._places) if isinstance(column, pa.Array) else self._places)

    def by_key(self, texts: list[str]) -> Array:
        """A dictionary array of a text for each key, holding only the texts of these rows."""
        keys = self.of(self.scan.key_of_row)
        used = np.flatnonzero(np.bincount(keys, minlength=len(texts)))
        distinct = pa.array([texts[key] for key in used.tolist()], pa.string()).dictionary_encode()
        codes = np.zeros(len(texts), np.int32)
        codes[used] = to_numpy(distinct.indices, np.int32)
        return pa.DictionaryArray.from_arrays(to_arrow(codes[keys]), distinct.dictionary, safe=False)

    def count(self, filled: NDArray[np.int32], array: Array, *, may_be_nan: bool) -> None:
        rows = slice(None) if len(self.rows) == len(filled) else self.rows
        if may_be_nan:
            filled[rows] += ~to_numpy(array.is_null(nan_is_null=True), np.bool_)
        else:
            filled[rows] += present(array) if array.null_count else 1
