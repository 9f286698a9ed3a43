"""The first reading: every cell of a file is scanned, and the evidence kept, before anything is written."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_number import Kind
from iotpool._core.text.parse_time import Form, Order
from iotpool.formats.arrays import Array, as_text, distinct, is_in, present
from iotpool.formats.cells import Cells, Counts, NullWords
from iotpool.formats.source import Block, Piece, PieceCursor, Source
from iotpool.importer.clock_changes import RepeatedHours
from iotpool.importer.lines import LineAccount
from iotpool.importer.mixed_devices import DeviceColumns
from iotpool.importer.options import Options
from iotpool.importer.roles import Roles, ServerFacts
from iotpool.importer.scan import Key, Scan, Scanner, Workers, read_block

__all__ = ["Survey", "Surveyor", "Workers"]

MAX_KEYS = 500_000
#: Scans are kept up to this size in all. What lies beyond is read and scanned a second time.
KEPT_BYTES = 144 << 20

_PADDED = re.compile(r"\d+\.\d+0")
_POINTS = [Kind.POINT, Kind.GROUPED_POINT, Kind.COMMA_GROUPS]
_COMMAS = [Kind.COMMA, Kind.GROUPED_COMMA]


class Example(NamedTuple):
    """One time, for messages. Its line is found only if one needs it."""

    piece: int
    row: int
    cell: Array

    @property
    def text(self) -> str:
        return as_text(self.cell)[0].as_py() or ""


class NumberRange(NamedTuple):
    """Of a piece's times that are numbers: the middle one, and the extremes of those with as many digits."""

    middle: int
    low: int
    high: int
    has_others: bool


@dataclass
class TimeEvidence:
    """What the times of a file look like."""

    forms: Counts = field(default_factory=lambda: np.zeros(len(Form), np.int64))
    first: Example | None = None
    unreadable: Example | None = None
    #: For each set of orders of day and month that is all that some date fits, such a date.
    orders: dict[int, Example] = field(default_factory=dict)
    #: The first and the last date of each piece that depends on the order.
    open_dates: list[str] = field(default_factory=list)
    numbers: list[NumberRange] = field(default_factory=list)
    #: How many times name each zone, as in ``14:05 CET``.
    zones: Counter[str] = field(default_factory=Counter)
    #: The first cell of each text column, which may state the zone.
    first_cells: dict[str, str] = field(default_factory=dict)


@dataclass
class ColumnEvidence:
    """What the cells of a column look like."""

    kinds: Counts = field(default_factory=lambda: np.zeros(len(Kind), np.int64))
    #: The type that the file declares. The cells are then not scanned, and nothing else here is set.
    arrow_type: Any = None
    marked_text: int = 0
    quoted: int = 0
    #: A quoted cell such as 1.10, whose last digit a number would lose.
    padded: str | None = None
    #: Whether some cell is a number or a date in the file itself.
    is_typed: bool = False
    #: Up to two of the cells that are no numbers.
    words: set[str] = field(default_factory=set)
    #: How many cells end in each unit, and how ``kinds`` changes if the commonest is taken off.
    units: Counter[str] = field(default_factory=Counter)
    change_without_unit: Counts | int = 0

    def add(self, name: str, block: Block, cells: Cells) -> None:
        self.kinds += cells.counts
        self.marked_text += block.marked_text.get(name, 0)
        self.quoted += block.quoted.get(name, 0)
        if self.quoted and self.padded is None and not cells.counts[Kind.WORD]:
            self.padded = next(filter(_PADDED.fullmatch, filter(None, cells.text[:20].to_pylist())), None)
        if not cells.counts[Kind.WORD]:
            return
        if len(self.words) < 2:
            self.words.update(list(set(cells.some_words()))[:2])
        if units := cells.units():
            self.units += units
            self.change_without_unit += cells.without_unit(units.most_common(1)[0][0]).counts - cells.counts

    @property
    def filled(self) -> int:
        return int(self.kinds[Kind.WORD :].sum())

    @property
    def has_values(self) -> bool:
        return bool(self.filled or self.marked_text or self.arrow_type is not None)


class Survey:
    """What one file holds. With ``--pivot``, ``columns`` go by the names in its name column."""

    def __init__(self, source: Source, facts: ServerFacts) -> None:
        self.source = source
        #: None if the file has no rows.
        self.scanner: Scanner | None = None
        self.piece_ends: list[int] = []
        #: By piece: how many lines are malformed, and the scan if there was room to keep it.
        self.malformed: list[int] = []
        self.kept: dict[int, Scan] = {}
        self.names: set[str] = set(source.names)
        #: How many rows have a time, and whether some of them may have no value.
        self.rows = 0
        self.has_empty_rows = False
        #: Whether some cell or row is rejected whatever the plan is.
        self.has_rejects = False
        self.keys: dict[Key, Key] = {}
        self.lines = LineAccount(source)
        self.times = TimeEvidence()
        self.columns: dict[str, ColumnEvidence] = defaultdict(ColumnEvidence)
        self.repeated_hours = RepeatedHours(facts.time_converter)
        self.device_columns: DeviceColumns | None = None
        #: Whether some time is a date in the file itself, as in a sheet.
        self.has_typed_times = False

    @property
    def roles(self) -> Roles:
        assert self.scanner is not None
        return self.scanner.roles

    @property
    def is_uniform(self) -> bool:
        """Whether all lines are rows written alike, so that any part would be read as the whole is."""
        times, kinds = (
            self.times,
            sum((column.kinds for column in self.columns.values()), np.zeros(len(Kind))),
        )
        one_order = np.bitwise_and.reduce([Order.ANY, *times.orders]) != 0
        one_unit = len({len(str(each.middle)) for each in times.numbers}) < 2
        one_unit = one_unit and not any(each.has_others for each in times.numbers)
        one_unit = one_unit and not (times.numbers and times.forms[Form.DATE :].any())
        commas = kinds[_COMMAS].any()
        points = kinds[_POINTS].any() or (self.source.prefers_point and not commas)
        # 1.234 and 1,234 are read by what stands near them, unless their mark is the proven decimal mark.
        is_open = (kinds[Kind.POINT_OR_GROUP] and not points) or (kinds[Kind.COMMA_OR_GROUP] and not commas)
        one_mark = not (points and commas) and not is_open
        return bool(self.lines.is_regular and one_order and one_unit and one_mark)

    def line_of(self, example: Example) -> int:
        return PieceCursor().get(self.source, example.piece).lines(np.array([example.row]))[0].number

    def find(self, heading: str, kinds: Sequence[Kind]) -> tuple[int | None, str]:
        """The line and text of a column's first cell of one of these kinds."""
        pivot = self.roles.pivot
        for piece in self.source.pieces():
            block = read_block(self.source, piece)
            text = block.column(pivot[1] if pivot else heading)
            found = Cells.scan(text).among(kinds)
            if pivot:
                found &= is_in(as_text(block.column(pivot[0])), [heading])
            for row in np.flatnonzero(found)[:1]:
                return piece.lines(np.array([row]))[0].number, text[row].as_py()
        return None, ""

    def add(self, piece: Piece, block: Block, scan: Scan | None) -> None:
        number = len(self.piece_ends)
        self.lines.add(number, piece, block, np.arange(0) if scan is None else scan.rows)
        if scan is not None:
            self.names.update(block.columns)
            self.has_rejects = self.has_rejects or bool(scan.faults)
            self._add_times(number, block, scan)
            if len(scan.rows):
                self._add_rows(number, block, scan)
        self.piece_ends.append(piece.position)
        self.malformed.append(block.malformed)

    def _add_rows(self, number: int, block: Block, scan: Scan) -> None:
        assert self.scanner is not None
        self.rows += len(scan.rows)
        self.repeated_hours.add(number, scan)
        self.device_columns = self.device_columns or DeviceColumns(self.scanner, block, scan)
        self.device_columns.add(block, scan)
        if len(self.keys) <= MAX_KEYS:  # Pieces share equal keys. Only the tree needs to know them all.
            scan.keys = [self.keys.setdefault(key, key) for key in scan.keys]
        if self.roles.pivot:
            self._add_pivoted(scan)
        else:
            self._add_columns(block, scan)
        if max(len(self.columns), 0 if self.roles.table else len(self.keys)) > MAX_KEYS:
            raise self.source.input.error(f"it names more devices or series than the limit of {MAX_KEYS:,}")
        self.has_empty_rows = self.has_empty_rows or _has_empty_row(scan)

    def _add_columns(self, block: Block, scan: Scan) -> None:
        for name, cells in scan.values.items():
            column = self.columns[name]
            if isinstance(cells, Cells):
                column.add(name, block, cells)
                column.is_typed = column.is_typed or (name in block.typed and bool(block.typed[name].any()))
            elif cells.null_count < len(cells):
                column.arrow_type = cells.type

    def _add_pivoted(self, scan: Scan) -> None:
        value_column = self.roles.pivot[1]
        others = [
            name for name, cells in scan.values.items() if name != value_column and _filled(cells).any()
        ]
        if others:
            raise self.source.input.error(
                "with --pivot, each further column must be one of --tags, or left out with --exclude:"
                f" {','.join(others[:30])}"
            )
        cells = scan.values.get(value_column, pa.nulls(0))
        assert scan.name_of_row is not None
        if isinstance(cells, Cells):
            pairs = scan.name_of_row.astype(np.intp) * len(Kind) + cells.kinds
            counts = np.bincount(pairs, minlength=len(scan.names) * len(Kind)).reshape(-1, len(Kind))
        for place, name in enumerate(scan.names):
            if name and isinstance(cells, Cells):
                self.columns[name].kinds += counts[place]
            elif name:
                self.columns[name].arrow_type = cells.type

    def _add_times(self, number: int, block: Block, scan: Scan) -> None:
        def example(row: Any) -> Example:
            assert self.scanner is not None
            return Example(number, int(row), pa.concat_arrays([self.scanner.time_text(block)[row : row + 1]]))

        times, evidence = scan.times, self.times
        evidence.forms += np.bincount(times.forms, minlength=len(Form))
        evidence.forms[Form.UNREADABLE] += scan.size - len(scan.rows)
        self.has_typed_times |= any(
            block.typed[name].any() for name in self.roles.time if name in block.typed
        )
        if evidence.unreadable is None and len(scan.rows) < scan.size:
            evidence.unreadable = example(
                [fault for fault in scan.faults if fault.column is None][-1].rows[0]
            )
        if evidence.first is None and len(scan.rows):
            evidence.first = example(scan.rows[0])
            texts = (
                name
                for name, cells in scan.values.items()
                if isinstance(cells, Cells) and name not in block.sparse
            )
            evidence.first_cells = {name: str(block.columns[name][scan.rows[0]]) for name in texts}
        if times.text is not None and len(open_rows := np.flatnonzero(times.orders != int(Order.ANY))):
            evidence.open_dates += [times.text[row].as_py() for row in open_rows[[0, -1]]]
            for orders, row in zip(*np.unique(times.orders, return_index=True), strict=True):
                if orders != Order.ANY and orders not in evidence.orders:
                    evidence.orders[int(orders)] = example(scan.rows[row])
        if times.zones is not None and len(scan.rows):
            names, numbers = distinct([times.zones])
            counts = zip(names, np.bincount(numbers).tolist(), strict=True)
            evidence.zones.update({name: count for (name,), count in counts if name})
        if evidence.forms[[Form.INTEGER, Form.FRACTION]].any() and len(
            counts_of_time := times.seconds[times.is_number()]
        ):
            evidence.numbers.append(_number_range(counts_of_time))


def _number_range(numbers: Counts) -> NumberRange:
    some = np.sort(numbers[:: len(numbers) // 1000 + 1])
    middle, low, high = int(some[len(some) // 2]), int(numbers.min()), int(numbers.max())
    if middle <= 0 or len(str(low)) == len(str(high)):
        return NumberRange(middle, low, high, False)
    least = 10 ** (len(str(middle)) - 1)
    alike = numbers[(numbers >= least) & (numbers // 10 < least)]
    return NumberRange(middle, int(alike.min()), int(alike.max()), True)


def _filled(cells: Cells | Array) -> Any:
    return cells.kinds > int(Kind.MISSING) if isinstance(cells, Cells) else present(cells)


def _has_empty_row(scan: Scan) -> bool:
    filled = np.zeros(len(scan.rows), np.bool_)
    for name, cells in scan.values.items():
        filled[scan.sparse.get(name, slice(None))] |= _filled(cells)
        if name not in scan.sparse and filled.all():
            break
    return not filled.all()


class Surveyor:
    """Surveys one file after another. ``advance`` is told how many more bytes have been read."""

    def __init__(
        self, options: Options, facts: ServerFacts, workers: Workers, advance: Callable[[int], None]
    ) -> None:
        self._options, self._facts = options, facts
        self._workers, self._advance = workers, advance
        self._nulls = NullWords(options.null)
        self._room = KEPT_BYTES

    def survey(self, source: Source) -> Survey:
        room = self._room
        survey = self._read(source, self._advance)
        other = source.reconsidered()
        if other is None:
            return survey
        survey.kept.clear()
        self._room = room
        second = self._read(other, lambda _: None)
        # A tie means that no line misfits either way, and only an export's escapes led here.
        if second.lines.rejected < survey.lines.rejected or not any(survey.malformed + second.malformed):
            return second
        self._room = room
        return survey

    def _read(self, source: Source, advance: Callable[[int], None]) -> Survey:
        survey = Survey(source, self._facts)
        for piece, block, scan in self._scans(survey):
            advance(piece.position - (survey.piece_ends[-1] if survey.piece_ends else 0))
            survey.add(piece, block, scan)
            if scan is not None and self._room > 0:
                for name, cells in scan.values.items():
                    if isinstance(cells, Cells) and not block.marked_text.get(name):
                        cells.shrink()
                self._room -= scan.nbytes
                survey.kept[len(survey.piece_ends) - 1] = scan
        survey.lines.finish()
        return survey

    def _scans(self, survey: Survey) -> Iterator[tuple[Piece, Block, Scan | None]]:
        source = survey.source
        pieces = source.pieces()
        for first in pieces:
            first_block = read_block(source, first)
            if first_block.size:
                break
            yield first, first_block, None
        else:
            return
        roles = Roles(source, _block_at_the_top(source) or first_block, self._options, self._facts)
        scanner = survey.scanner = Scanner(source, roles, self._nulls, self._options.time_format)

        def scan(piece: Piece) -> tuple[Piece, Block, Scan | None]:
            block = first_block if piece is first else read_block(source, piece)
            return piece, block, scanner.scan(block) if block.size else None

        second = next(pieces, None)
        yield from (
            [scan(first)] if second is None else self._workers.map(scan, chain([first, second], pieces))
        )


def _block_at_the_top(source: Source) -> Block | None:
    """The first rows of a file of which only the end is wanted, so that its columns get the same roles."""
    if not (source.appendable and source.input.offset):
        return None
    top = copy(source)
    top.input = replace(source.input, offset=0)
    return next((block for piece in top.pieces() if (block := read_block(top, piece)).size), None)
