"""The first reading: a whole file is looked at before anything of it is written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_number import Kind
from iotpool._core.text.parse_time import Form, Order
from iotpool.formats.arrays import Array, as_text, is_in, present, to_numpy
from iotpool.formats.cells import Cells, Counts, NullWords
from iotpool.formats.source import Block, Piece, Source
from iotpool.importer.options import Options
from iotpool.importer.roles import Destination, Roles
from iotpool.importer.scanning import Key, Scan, Scanner, Workers

MAX_KEYS = 500_000
#: Scans are kept up to this size in all. What lies beyond is read and scanned a second time.
KEPT_BYTES = 144 << 20


@dataclass
class Example:
    """A time, for messages. Its line is found only if one needs it."""

    piece: int
    row: int
    cell: Array

    @property
    def text(self) -> str:
        return as_text(self.cell)[0].as_py() or ""


@dataclass
class Survey:
    """What one file holds. With ``--pivot`` the columns are the names in its name column."""

    source: Source
    #: None if the file has no rows.
    scanner: Scanner | None = None
    piece_ends: list[int] = field(default_factory=list)
    kept: dict[int, Scan] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    rows: int = 0
    malformed: int = 0
    time_forms: Counts = field(default_factory=lambda: np.zeros(len(Form), np.int64))
    first_time: Example | None = None
    unreadable_time: Example | None = None
    #: For each set of orders that is all that some date fits, such a date.
    orders: dict[int, Example] = field(default_factory=dict)
    other_header: Example | None = None
    #: The middle one of the times that are numbers, in each piece.
    time_numbers: list[int] = field(default_factory=list)
    kinds: dict[str, Counts] = field(default_factory=dict)
    marked_text: dict[str, int] = field(default_factory=dict)
    #: The columns in which some cell is a number or date in the file itself.
    typed: set[str] = field(default_factory=set)
    arrow_types: dict[str, Any] = field(default_factory=dict)
    keys: dict[Key, None] = field(default_factory=dict)

    def line_of(self, example: Example) -> int:
        piece = next(piece for index, piece in enumerate(self.source.pieces()) if index == example.piece)
        return piece.lines(np.array([example.row]))[0].number

    def find(self, heading: str, kinds: Sequence[Kind]) -> tuple[int | None, str]:
        """The line and text of a column's first cell of one of these kinds."""
        assert self.scanner is not None
        pivot = self.scanner.roles.pivot
        for piece in self.source.pieces():
            block = piece.read()
            if (text := block.columns.get(pivot[1] if pivot else heading)) is not None:
                found = Cells.scan(text).among(kinds)
                if pivot:
                    found &= is_in(block.columns[pivot[0]].cast("string"), [heading])
                for row in np.flatnonzero(found)[:1]:
                    return piece.lines(np.array([row]))[0].number, text[row].as_py()
        return None, ""

    def add(self, block: Block, scan: Scan) -> None:
        assert self.scanner is not None
        self.names.update(block.columns)
        self.rows += len(scan.rows)
        self._add_times(block, scan)
        self.typed.update(name for name, cells in block.typed.items() if cells.any())
        self.keys.update(dict.fromkeys(scan.keys))
        if len(self.keys) > MAX_KEYS:
            raise self.source.input.error(f"it names more devices or series than the limit of {MAX_KEYS:,}")
        if pivot := self.scanner.roles.pivot:
            self._add_pivoted(scan, *pivot)
            return
        for column, cells in scan.values.items():
            if isinstance(cells, Cells):
                self.kinds[column] = self.kinds.get(column, 0) + cells.counts
                self.marked_text[column] = self.marked_text.get(column, 0) + scan.marked_text.get(column, 0)
            else:
                self.arrow_types[column] = cells.type

    def _add_pivoted(self, scan: Scan, name_column: str, value_column: str) -> None:
        others = [name for name, cells in scan.values.items() if name != value_column and _is_filled(cells)]
        if others:
            raise self.source.input.error(
                "with --pivot, each further column must be one of --tags, or left out with --exclude:"
                f" {','.join(others[:30])}"
            )
        names, cells = scan.labels[name_column], scan.values.get(value_column)
        if isinstance(cells, Cells):
            self._add_by_name(names, cells)
        elif cells is not None:
            self.arrow_types |= dict.fromkeys(names.dictionary.to_pylist(), cells.type)

    def _add_by_name(self, names: Any, cells: Cells) -> None:
        count = len(names.dictionary)
        codes = to_numpy(names.indices.fill_null(count), np.int32).astype(np.intp)
        counts = np.bincount(codes * len(Kind) + cells.kinds, minlength=(count + 1) * len(Kind))
        for name, row in zip(names.dictionary.to_pylist(), counts.reshape(-1, len(Kind)), strict=False):
            self.kinds[name] = self.kinds.get(name, 0) + row

    def _add_times(self, block: Block, scan: Scan) -> None:
        def example(row: Any) -> Example:
            assert self.scanner is not None
            cell = pa.concat_arrays([self.scanner.time_text(block)[row : row + 1]])
            return Example(len(self.piece_ends), int(row), cell)

        times = scan.times
        self.time_forms += np.bincount(times.forms, minlength=len(Form))
        self.time_forms[Form.UNREADABLE] += sum(len(fault.rows) for fault in scan.faults)
        if self.first_time is None and len(scan.rows):
            self.first_time = example(scan.rows[0])
        if self.unreadable_time is None and scan.faults:
            self.unreadable_time = example(scan.faults[-1].rows[0])
        if self.other_header is None and scan.other_header is not None:
            self.other_header = example(scan.other_header)
        header = self.other_header
        if header and len(scan.rows) and (len(self.piece_ends), scan.rows[-1]) > (header.piece, header.row):
            raise self.source.input.error(
                "another table with other column names begins here; split the file", self.line_of(header)
            )
        if times.text is not None:
            for orders, row in zip(*np.unique(times.orders, return_index=True), strict=True):
                if orders != Order.ANY and orders not in self.orders:
                    self.orders[int(orders)] = example(scan.rows[row])
        numbers = np.sort(times.seconds[:1000][times.is_number()[:1000]])
        if len(numbers):
            self.time_numbers.append(int(numbers[len(numbers) // 2]))


def _is_filled(cells: Cells | Array) -> bool:
    return bool(cells.counts[Kind.WORD :].any() if isinstance(cells, Cells) else present(cells).any())


class Surveyor:
    def __init__(
        self, options: Options, destination: Destination, workers: Workers, advance: Callable[[int], None]
    ) -> None:
        self._options, self._destination = options, destination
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
        if second.malformed < survey.malformed or survey.malformed == second.malformed == 0:
            return second
        self._room = room
        return survey

    def _read(self, source: Source, advance: Callable[[int], None]) -> Survey:
        survey = Survey(source)
        for piece, block, scan in self._scans(survey):
            survey.malformed += block.malformed
            if scan is not None:
                survey.add(block, scan)
                self._keep(survey, scan)
            advance(piece.position - (survey.piece_ends[-1] if survey.piece_ends else 0))
            survey.piece_ends.append(piece.position)
        return survey

    def _scans(self, survey: Survey) -> Iterator[tuple[Piece, Block, Scan | None]]:
        source = survey.source
        pieces = source.pieces()
        for first in pieces:
            sample = first.read()
            if sample.size:
                break
            yield first, sample, None
        else:
            return
        roles = Roles(source, sample, self._options, self._destination)
        scanner = survey.scanner = Scanner(source, roles, self._nulls, self._options.time_format)

        def scan(piece: Piece) -> tuple[Piece, Block, Scan | None]:
            block = sample if piece is first else piece.read()
            return piece, block, scanner.scan(block) if block.size else None

        second = next(pieces, None)
        yield from (
            [scan(first)] if second is None else self._workers.map(scan, chain([first, second], pieces))
        )

    def _keep(self, survey: Survey, scan: Scan) -> None:
        if self._room <= 0:
            return
        for name, cells in scan.values.items():
            if isinstance(cells, Cells) and not scan.marked_text.get(name):
                cells.shrink()
        self._room -= scan.nbytes
        survey.kept[len(survey.piece_ends)] = scan
