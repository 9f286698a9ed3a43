"""Excel and OpenDocument workbooks."""

import datetime
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from iotpool.errors import missing_extra
from iotpool.formats.arrays import Rows
from iotpool.formats.header import SAMPLE_ROWS, Header, find_header
from iotpool.formats.input import Input
from iotpool.formats.source import CELLS_PER_PIECE, Block, Line, Piece, ReadOptions, Source, Typed, csv_line

_NumberedRow = tuple[int, list[str]]


class ExcelSource(Source):
    prefers_point = False

    def __init__(self, file: Input, path: Path, options: ReadOptions) -> None:
        self.input, self._path = file, path
        self._loaded: tuple[str, Any] | None = None
        with file.reading(), self._workbook() as workbook:
            sheets = workbook.sheet_names
        if options.sheet is not None and options.sheet not in sheets:
            raise file.error(f"there is no sheet {options.sheet!r}, only {', '.join(sheets)}")
        wanted = sheets if options.sheet is None else [options.sheet]
        tables = {sheet: table for sheet in wanted if (table := self._find_table(sheet, options))}
        tables = {sheet: table for sheet, table in tables.items() if table[0].likely} or tables
        if not tables:
            raise file.error("no row of column names was found; add one, or name it with --header-line")
        if len(tables) > 1:
            raise file.error(f"several sheets hold tables ({', '.join(tables)}); choose one with --sheet")
        ((self._sheet, (self._header, self._header_line)),) = tables.items()
        self.names = self.checked_names(self._header.names, self._header_line)
        self.units = self._header.units

    def describe(self) -> str:
        units = ", units skipped" * bool(self.units)
        return f"workbook, sheet {self._sheet!r}, names in row {self._header_line}{units}"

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
                with self._workbook() as workbook:
                    self._loaded = name, workbook.get_sheet_by_name(name, load_merged_cells=False)
            sheet = self._loaded[1]
            self._height = sheet.total_height + 1
            for number, cells in enumerate(sheet.iter_rows(preserve_errors=True) if sheet.height else (), 1):
                row = [_spelled(cell) for cell in cells]
                if any(row):
                    yield number, row
            self._loaded = None

    def _find_table(self, sheet: str, options: ReadOptions) -> tuple[Header, int] | None:
        sample = dict(islice(self._rows(sheet), SAMPLE_ROWS + (options.header_line or 0)))
        numbers = list(sample)
        if options.header_line is not None and options.header_line not in sample:
            return None
        forced = numbers.index(options.header_line) if options.header_line else None
        header = find_header(list(sample.values()), options.time, forced)
        return None if header is None else (header, numbers[header.row])

    def pieces(self) -> Iterator[Piece]:
        rows = islice(self._rows(self._sheet), self._header.body, None)
        while part := list(islice(rows, CELLS_PER_PIECE // 4 // len(self.names) + 1)):
            yield _SheetPiece(self, part, self.input.size * part[-1][0] // self._height)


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
    if isinstance(cell, datetime.date | datetime.time):
        return Typed(cell.isoformat())
    return str(getattr(cell, "value", cell))  # A duration, or an error such as #DIV/0!.


class _SheetPiece(Piece):
    def __init__(self, source: ExcelSource, rows: list[_NumberedRow], position: int) -> None:
        self._names, self.position = source.names, position
        self._width = len(source.names)
        self._rows = [row for row in rows if not any(row[1][self._width :])]
        self._too_long = [row for row in rows if any(row[1][self._width :])]

    def read(self) -> Block:
        block = Block({}, len(self._rows), malformed=len(self._too_long))
        columns = zip(*(cells for _, cells in self._rows), strict=True)
        for name, cells in zip(self._names, columns, strict=False):
            block.add(name, [cell or None for cell in cells])
        return block

    def lines(self, rows: Rows) -> list[Line]:
        return [_line(self._rows[row], self._width) for row in rows]

    def malformed(self) -> list[tuple[Line, str]]:
        reason = "the row has a value to the right of the last named column"
        return [(_line(row, len(row[1])), reason) for row in self._too_long]


def _line(row: _NumberedRow, width: int) -> Line:
    return Line(row[0], csv_line(cell or None for cell in row[1][:width]))
