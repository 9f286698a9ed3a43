"""Excel and OpenDocument workbooks."""

import datetime
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from iotpool.errors import missing_extra
from iotpool.formats.arrays import Rows
from iotpool.formats.header import NO_HEADER, SAMPLE_ROWS, Header, SourceWithHeader, find_header
from iotpool.formats.input import Input
from iotpool.formats.source import CELLS_PER_PIECE, Block, Fault, Line, Piece, ReadOptions, Typed, csv_line

# calamine holds 32 bytes for every cell of the rectangle around a sheet's values, and aborts the process
# if it cannot. A rectangle may be larger than this only if a fair share of its cells is filled.
_MAX_EMPTY_AREA = 10_000_000
_CELLS_PER_VALUE = 10
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*(?<!/)>(?!</)')
# A formula whose result is an empty text says so with t="str".
_UNCOMPUTED_CELL = re.compile(
    rb'<c (?![^>]*t="str")[^>]*?\br="([A-Z]{1,3})(\d+)"[^>]*>\s*<f(?: [^>]*)?(?:/>|>[^<]*</f>)'
    rb"\s*(?:<v ?/>|<v></v>)?\s*</c>"
)
_UNCOMPUTED = Typed("#FORMULA")
# A time of day of 24:00 is the number 1, which calamine gives as this date.
_DAY_ONE = "1900-01-01"
_CLOCK = re.compile(r"\d\d:\d\d:")

_NumberedRow = tuple[int, list[str]]


class ExcelSource(SourceWithHeader):
    """The one sheet of a workbook that holds a table, or the one that ``--sheet`` names."""

    prefers_point = False

    def __init__(self, file: Input, path: Path, options: ReadOptions) -> None:
        self.input, self._path = file, path
        self._loaded: tuple[str, Any, dict[int, list[int]]] | None = None
        with file.reading(), self._workbook() as workbook:
            sheets = workbook.sheet_names
        if options.sheet is not None and options.sheet not in sheets:
            raise file.error(f"there is no sheet {options.sheet!r}, only {', '.join(sheets)}")
        wanted = sheets if options.sheet is None else [options.sheet]
        tables = {sheet: table for sheet in wanted if (table := self._find_table(sheet, options))}
        tables = {sheet: table for sheet, table in tables.items() if table[0].has_times} or tables
        if not tables:
            raise file.error(NO_HEADER)
        if len(tables) > 1:
            raise file.error(f"several sheets hold tables ({', '.join(tables)}); choose one with --sheet")
        ((self._sheet, (header, above)),) = tables.items()
        lines = [_line(row, len(header.names)) for row in above]
        self._set_header(header, [cells for _, cells in above], lines, options)

    def describe(self) -> str:
        return f"workbook, sheet {self._sheet!r}"

    def _workbook(self) -> Any:
        try:
            from python_calamine import CalamineWorkbook
        except ImportError as error:
            raise missing_extra("excel", f"Reading {self.input.name}") from error
        with self._path.open("rb") as file:  # By path, calamine would go by the suffix.
            return CalamineWorkbook.from_filelike(file)

    def _rows(self, name: str) -> Iterator[_NumberedRow]:
        """The rows that are not blank. Loading is slow, so a sheet is kept until it has been read whole."""
        with self.input.reading():
            if self._loaded is None or self._loaded[0] != name:
                formulas = self._inspect(name)
                with self._workbook() as workbook:
                    self._loaded = name, workbook.get_sheet_by_name(name, load_merged_cells=False), formulas
            _, sheet, formulas = self._loaded
            self._height = max([sheet.total_height + 1, *formulas])
            first_column = sheet.start[1] if sheet.height else 0
            rows = chain(
                sheet.iter_rows(preserve_errors=True) if sheet.height else (), repeat([""] * sheet.width)
            )
            above = [""] * sheet.width
            for number, cells in enumerate(islice(rows, self._height), 1):
                row = [_spelled(cell) for cell in cells]
                for column in formulas.get(number, ()):
                    if 0 <= column - first_column < len(row):
                        row[column - first_column] = _UNCOMPUTED
                for place, cell in enumerate(row) if _DAY_ONE in row else ():
                    if cell == _DAY_ONE and _CLOCK.match(above[place]):
                        row[place] = Typed("24:00:00")
                if any(row):
                    above = row
                    yield number, row
            self._loaded = None

    def _inspect(self, sheet: str) -> dict[int, list[int]]:
        """Refuses a sheet too large to load. Returns, by row, the columns of formulas with no result."""
        formulas = defaultdict(list)
        count, last_row, last_column = 0, 0, 0
        for xml in _sheet_xml(self._path, sheet):
            cells = _FILLED_CELL.findall(xml)
            count += len(cells)
            last_row = max([last_row, *map(int, {row for _, row in cells})])
            last_column = max([last_column, *map(_column_number, {letters for letters, _ in cells})])
            for letters, row in _UNCOMPUTED_CELL.findall(xml) if b"<f" in xml else ():
                formulas[int(row)].append(_column_number(letters) - 1)
        if last_row * last_column > _MAX_EMPTY_AREA + _CELLS_PER_VALUE * count:
            raise self.input.error(
                f"the sheet {sheet!r} reaches to row {last_row:,} and column {last_column:,} but is nearly"
                " empty, and would need too much memory; delete the stray cells, or save it as CSV"
            )
        return formulas

    def _find_table(self, sheet: str, options: ReadOptions) -> tuple[Header, list[_NumberedRow]] | None:
        """The sheet's header, and the rows above its data."""
        sample = list(islice(self._rows(sheet), SAMPLE_ROWS + (options.header_line or 0)))
        numbers = [number for number, _ in sample]
        if not sample or options.header_line not in (None, *numbers):
            return None
        forced = numbers.index(options.header_line) if options.header_line else None
        header = find_header([cells for _, cells in sample], options, forced)
        return None if header is None else (header, sample[: header.body])

    def pieces(self) -> Iterator[Piece]:
        rows = islice(self._rows(self._sheet), self.header.body, None)
        previous = self.heading[-1][0].number if self.heading else 0
        while part := list(islice(rows, CELLS_PER_PIECE // 4 // len(self.names) + 1)):
            last = part[-1][0]
            yield _SheetPiece(self, part, last - previous - len(part), self.input.size * last // self._height)
            previous = last


class _SheetPiece(Piece):
    """Some rows of a sheet."""

    def __init__(self, source: ExcelSource, rows: list[_NumberedRow], blanks: int, position: int) -> None:
        self._names, self._blanks, self.position = source.names, blanks, position
        self._width = len(source.names)
        self._rows = [row for row in rows if not any(row[1][self._width :])]
        self._too_long = [row for row in rows if any(row[1][self._width :])]

    def read(self) -> Block:
        block = Block({}, len(self._rows), malformed=len(self._too_long), skipped=Counter(blank=self._blanks))
        columns = zip(*(cells for _, cells in self._rows), strict=True)
        for name, cells in zip(self._names, columns, strict=False):
            block.add(name, [None if cell is _UNCOMPUTED else cell or None for cell in cells])
            if _UNCOMPUTED in cells:
                rows = np.flatnonzero([cell is _UNCOMPUTED for cell in cells])
                reason = "the formula has no saved result (open the workbook in a spreadsheet and save it)"
                block.faults.append(Fault(rows, name, reason))
        return block

    def lines(self, rows: Rows) -> list[Line]:
        return [_line(self._rows[row], self._width) for row in rows]

    def malformed(self) -> list[tuple[Line, str]]:
        reason = "the row has a value to the right of the last named column"
        return [(_line(row, len(row[1])), reason) for row in self._too_long]


def _sheet_xml(path: Path, sheet: str) -> Iterator[bytes]:
    """The XML of a sheet of an .xlsx file, in chunks of whole rows. Other kinds of workbook give none."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            return
        sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        ids = {
            value
            for each in sheets
            if each.get("name") == sheet
            for key, value in each.items()
            if key.endswith("}id")
        }
        for link in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels")):
            if link.get("Id") in ids:
                rest = b""
                with archive.open("xl/" + link.attrib["Target"].removeprefix("/").removeprefix("xl/")) as xml:
                    while chunk := xml.read(1 << 20):
                        rows, _, rest = (rest + chunk).rpartition(b"row>")
                        yield rows


def _column_number(letters: bytes) -> int:
    """1 for A, 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _spelled(cell: Any) -> str:
    if isinstance(cell, float):
        # A sheet has only doubles, so it shows no difference between 20 and 20.0.
        if cell.is_integer() and abs(cell) <= 2**53:
            return str(int(cell))
        return Typed(cell)
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bool):
        return "true" if cell else "false"
    if cell == datetime.timedelta(days=1):
        return Typed("24:00:00")
    if isinstance(cell, datetime.date | datetime.time):
        return Typed(cell.isoformat())
    return str(getattr(cell, "value", cell))  # A duration, or an error such as #DIV/0!.


def _line(row: _NumberedRow, width: int) -> Line:
    return Line(row[0], csv_line(cell or None for cell in row[1][:width]))
