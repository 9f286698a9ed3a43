"""Sorts the points of an InfluxDB file into tables, for line protocol and annotated CSV alike.

Such a file mixes measurements, and the importer takes one table at a time. So the file is parsed once, and
its points wait in a temporary file, from which each table reads its own. That file takes about twice
the size of the text.
"""

import pickle
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median_low
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from iotpool.formats.arrays import Array, Rows, to_arrow, to_numpy
from iotpool.formats.input import Input
from iotpool.formats.source import CELLS_PER_PIECE, Block, Fault, Line, Piece, ReadOptions, Source
from iotpool.formats.times import unit_by_size

TIME = "_time"
#: So much text is parsed at a time.
LOT_BYTES = 4 << 20

_MAX_TABLES = 20_000
_EXACT = 2**53
_ONLY_NANOSECONDS = 5 * 10**15  # In any other unit, a larger count is beyond the year 2100.
_TYPE_WORDS = {pa.float64(): "numbers", pa.bool_(): "booleans", pa.string(): "strings"}


class Values(NamedTuple):
    """The values that a field has in one type, and their rows in rising order."""

    name: str
    rows: Rows
    array: Array


@dataclass
class Points:
    """Some rows that have one measurement and the same tag keys."""

    measurement: str | None
    tags: dict[str, Array]
    times: Array
    fields: list[Values]
    #: The number and the text of each row's line.
    numbers: Rows
    lines: Array
    faults: list[Fault] = field(default_factory=list)
    #: What must stand above a line for it to be read again.
    heading: str = ""

    def take(self, rows: Rows) -> "Points":
        """These rows. Those of any one field must stay in their order."""
        places = np.full(len(self.numbers), -1)
        places[rows] = np.arange(len(rows))
        fields = []
        for name, old_rows, array in self.fields:
            kept = np.flatnonzero(places[old_rows] >= 0)
            if len(kept):
                fields.append(Values(name, places[old_rows[kept]], array.take(to_arrow(kept))))
        faults = [fault._replace(rows=places[fault.rows][places[fault.rows] >= 0]) for fault in self.faults]
        chosen = to_arrow(rows)
        return Points(
            self.measurement,
            {key: values.take(chosen) for key, values in self.tags.items()},
            self.times.take(chosen),
            fields,
            self.numbers[rows],
            self.lines.take(chosen),
            [fault for fault in faults if len(fault.rows)],
            self.heading,
        )

    def dense_parts(self) -> Iterator["Points"]:
        """Cuts it where most of a table of its rows and fields would be empty."""
        size, cells = len(self.numbers), sum(len(values.rows) for values in self.fields)
        if size * len(self.fields) <= max(CELLS_PER_PIECE, 4 * cells):
            yield self
            return
        order = np.zeros(size, np.intp)
        filled = np.concatenate([values.rows for values in self.fields])
        if np.bincount(filled).max() == 1:  # No two fields share a row, so each can have its rows together.
            names: dict[str, int] = {}
            for values in self.fields:
                order[values.rows] = names.setdefault(values.name, len(names))
        for half in np.array_split(np.argsort(order, kind="stable"), 2):
            yield from self.take(half).dense_parts()


@dataclass
class OtherLines:
    """Lines that hold no points."""

    malformed: list[tuple[Line, str]] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)


class _Stored(NamedTuple):
    """Where `Points` or `OtherLines` are in the temporary file.

    The text of the points' lines follows them. Only rejects need it.
    """

    start: int
    lines_start: int
    size: int
    rows: int
    names: frozenset[str]


class MeasurementSource(Source):
    """The points of a file that have one measurement and the same tag keys. Each format has a subclass."""

    declares_types = True
    time = (TIME,)
    format_name: str

    def __init__(self, file: Input, path: Path, measurement: str | None, tag_keys: Sequence[str]) -> None:
        self.input, self.measurement, self._path, self._tag_keys = file, measurement, path, tag_keys
        self._points: list[_Stored] = []
        self._other_lines: list[_Stored] = []
        self._field_names: dict[str, None] = {}
        self._typical_times: list[int] = []
        self._share_of_file = 0.0
        #: The one type of each field.
        self.types: dict[str, Any] = {}

    @classmethod
    def split(
        cls, file: Input, lots: Iterable[Points | OtherLines], options: ReadOptions, stack: ExitStack
    ) -> list[Source]:
        """Reads the whole file, and gives its tables. They can be read as long as ``stack`` lasts."""
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iotpool-")), "points")
        sources: dict[tuple[str | None, ...], MeasurementSource] = {}
        counts: dict[str | None, dict[str, Counter[Any]]] = defaultdict(lambda: defaultdict(Counter))
        other_lines, first_fault = [], None
        with path.open("wb") as spill:
            for lot in lots:
                if isinstance(lot, OtherLines):
                    first_fault = first_fault or next(iter(lot.malformed), None)
                    other_lines.append(_store(spill, lot))
                    continue
                key = lot.measurement, *lot.tags
                if key not in sources:
                    if len(sources) == _MAX_TABLES:
                        raise file.error(
                            "it has more measurements, or sets of tag keys, than the limit of"
                            f" {_MAX_TABLES:,}; split the file",
                            int(lot.numbers[0]),
                        )
                    sources[key] = cls(file, path, lot.measurement, list(lot.tags))
                sources[key]._add(spill, lot)
                for name, rows, array in lot.fields:
                    counts[lot.measurement][name][array.type] += len(rows)
            total = spill.tell()
        if not sources and first_fault and not file.offset:
            raise file.error(f"no line holds a point: {first_fault[1]}", first_fault[0].number)
        tables = list(sources.values()) or [cls(file, path, None, ())]
        tables[0]._other_lines = other_lines
        unit = _time_unit(file, [time for table in tables for time in table._typical_times], options)
        for table in tables:
            table._finish(counts[table.measurement], unit, file.size / max(total, 1))
        return list(tables)

    def _add(self, spill: BinaryIO, points: Points) -> None:
        self._points += [_store(spill, part) for part in points.dense_parts()]
        self._field_names |= dict.fromkeys(values.name for values in points.fields)
        sample = map(str, points.times[:: len(points.times) // 9 + 1].to_pylist())
        self._typical_times += [int(time) for time in sample if time.removeprefix("-").isdecimal()]

    def _finish(self, counts: dict[str, Counter[Any]], time_unit: str | None, share_of_file: float) -> None:
        """Settles what only the whole file tells. ``counts`` has the measurement's cells by their type."""
        self.types = {name: _usual_type(counts[name]) for name in self._field_names}
        # InfluxDB lets a tag have the name of a field. A table does not.
        taken = {name.lower() for name in counts}
        self.tags = tuple(f"{key}_tag" if key.lower() in taken else key for key in self._tag_keys)
        self.names = self.checked_names([TIME, *self.tags, *self.types])
        self.time_unit = time_unit if self._typical_times else None
        self._share_of_file = share_of_file

    def describe(self) -> str:
        return self.format_name + (f", measurement {self.measurement}" if self.measurement else "")

    def rejects_header(self, conventions: Sequence[str]) -> str:
        return f"# These lines of {self.format_name} were rejected. Mend them, and import this file.\n"

    def rejects_line(self, line: Line, reason: str) -> str:
        return f"# line {line.number}: {reason}\n{line.text}\n"

    def pieces(self) -> Iterator[Piece]:
        done = 0
        for stored in [*_in_pieces(self._points), *([each] for each in self._other_lines)]:
            done += sum(each.size for each in stored)
            kind = _PointsPiece if stored[0].rows else _OtherLinesPiece
            yield kind(self, stored, int(done * self._share_of_file))

    def load(self, stored: _Stored, *, lines: bool = False) -> Any:
        """The `Points` without their lines, or else their lines; or the `OtherLines`."""
        with self._path.open("rb") as spill:
            spill.seek(stored.lines_start if lines else stored.start)
            return pickle.load(spill)


def _store(spill: BinaryIO, lot: Points | OtherLines) -> _Stored:
    start = spill.tell()
    if isinstance(lot, OtherLines):
        pickle.dump(lot, spill)
        return _Stored(start, spill.tell(), spill.tell() - start, 0, frozenset())
    # This protocol writes arrays without copying them. Compression would add a sixth to the parsing.
    pickle.dump(replace(lot, lines=None), spill, protocol=5)
    lines_start = spill.tell()
    pickle.dump(lot.lines, spill, protocol=5)
    names = frozenset(values.name for values in lot.fields)
    return _Stored(start, lines_start, spill.tell() - start, len(lot.numbers), names)


def _in_pieces(parts: Iterable[_Stored]) -> Iterator[list[_Stored]]:
    """Joins small parts, as a measurement has them that takes turns with many others."""
    piece: list[_Stored] = []
    rows = size = 0
    names: frozenset[str] = frozenset()
    for part in parts:
        rows, size, names = rows + part.rows, size + part.size, names | part.names
        if piece and (rows * len(names) > CELLS_PER_PIECE or size > 3 * LOT_BYTES):
            yield piece
            piece, rows, size, names = [], part.rows, part.size, part.names
        piece.append(part)
    if piece:
        yield piece


def _time_unit(file: Input, typical_times: list[int], options: ReadOptions) -> str | None:
    """InfluxDB is told the precision beside the file, so only the size of the times shows it."""
    if options.time_unit or not typical_times:
        return options.time_unit
    typical = median_low(typical_times)
    unit = "ns" if abs(typical) > _ONLY_NANOSECONDS else unit_by_size(typical)
    if unit is None:
        raise file.error(
            f"the unit of times such as {typical} is not clear from their size;"
            " say --time-unit ns, or us, ms or s"
        )
    return unit


def _usual_type(counts: Counter[Any]) -> Any:
    """The type of most values, where integers among floats count as floats."""
    if pa.float64() in counts:
        counts = counts.copy()
        counts[pa.float64()] += counts.pop(pa.int64(), 0)
    return counts.most_common(1)[0][0]


class _StoredPiece(Piece):
    def __init__(self, source: MeasurementSource, stored: list[_Stored], position: int) -> None:
        self._source, self._stored, self.position = source, stored, position


class _OtherLinesPiece(_StoredPiece):
    def read(self) -> Block:
        lines = self._source.load(self._stored[0])
        return Block({}, 0, malformed=len(lines.malformed), skipped=lines.skipped)

    def lines(self, rows: Rows) -> list[Line]:
        return []

    def malformed(self) -> list[tuple[Line, str]]:
        return list(self._source.load(self._stored[0]).malformed)


class _PointsPiece(_StoredPiece):
    def read(self) -> Block:
        source = self._source
        parts: list[Points] = [source.load(stored) for stored in self._stored]
        times = pa.concat_arrays([part.times for part in parts])
        block = Block({TIME: times}, len(times))
        for name, key in zip(source.tags, parts[0].tags, strict=True):
            block.columns[name] = pa.concat_arrays([part.tags[key] for part in parts])
        fields, start = defaultdict(list), 0
        for part in parts:
            block.faults += [fault._replace(rows=fault.rows + start) for fault in part.faults]
            for name, rows, array in part.fields:
                fields[name].append(_as_type(Values(name, rows + start, array), source.types[name], block))
            start += len(part.numbers)
        for name, values in fields.items():
            block.columns[name] = _column(values, block.size)
        block.marked_text = {name: block.size for name in fields if source.types[name] == pa.string()}
        return block

    def lines(self, rows: Rows) -> list[Line]:
        parts = [self._source.load(stored) for stored in self._stored]
        numbers = np.concatenate([part.numbers for part in parts])[rows]
        texts = pa.concat_arrays([self._source.load(each, lines=True) for each in self._stored]).take(
            to_arrow(rows)
        )
        places = np.searchsorted(np.cumsum([len(part.numbers) for part in parts]), rows, "right")
        return [
            Line(number, parts[place].heading + text)
            for number, place, text in zip(numbers.tolist(), places, texts.to_pylist(), strict=True)
        ]


def _as_type(values: Values, wanted: Any, block: Block) -> Values:
    """The values that the field's type holds unchanged. The others become faults of the block."""
    name, rows, array = values
    if array.type == wanted:
        return values
    if array.type == pa.int64() and wanted == pa.float64():
        integers = to_numpy(array, np.int64)
        fits = (integers >= -_EXACT) & (integers <= _EXACT)
        reason, array = "the integer is too large to stand among floats", to_arrow(integers[fits] * 1.0)
    else:
        fits = np.zeros(len(rows), np.bool_)
        others = _TYPE_WORDS.get(wanted, "integers" if wanted == pa.int64() else "of another type")
        reason, array = f"the field's other values are {others} and this one is not", pa.nulls(0, wanted)
    if not fits.all():
        block.faults.append(Fault(rows[~fits], name, reason))
    return Values(name, rows[fits], array)


def _column(parts: list[Values], size: int) -> Array:
    """One array with nulls in the rows that have no value."""
    if len(parts) == 1 and len(parts[0].rows) == size:
        return parts[0].array
    rows = np.concatenate([part.rows for part in parts])
    places = np.full(size, -1)
    places[rows] = np.arange(len(rows))
    return pa.concat_arrays([part.array for part in parts]).take(to_arrow(places, places >= 0))
