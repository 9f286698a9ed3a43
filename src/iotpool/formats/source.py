"""What the reader of every format offers: a `Source` is cut into `Piece`s, and each is read as a `Block`."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from iotpool.formats.arrays import Array, Mask, Rows, to_arrow
from iotpool.formats.input import Input

MAX_COLUMNS = 50_000
CELLS_PER_PIECE = 500_000
UNNAMED = "unnamed_"
REJECT_COLUMNS = ("iotpool_line", "iotpool_reason")

_LINES_AT_A_TIME = 10_000
_NAME_OF_REASONS = re.compile(rf"{REJECT_COLUMNS[1]}(?:\((.*)\))?")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NEEDS_QUOTES = re.compile(r'[",\r\n]|^\s|\s$|^$')


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of ``iotpool import`` that bear on how a file is split into rows and columns."""

    time: tuple[str, ...] = ()
    time_unit: str | None = None
    names: tuple[str, ...] = ()
    pivot: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    dialect: str | None = None
    prefer_iotdb: bool = False
    sheet: str | None = None

    @classmethod
    def of(cls, options: object) -> Self:
        """Takes these options from an object that has more."""
        return cls(**{each.name: getattr(options, each.name) for each in fields(cls)})


class LineKind(StrEnum):
    """What a line is, if it is not a row with a time."""

    # These are skipped wherever they stand.
    TITLE = "title"
    HEADER = "header"
    UNITS = "units"
    COMMENT = "comment"
    DECORATION = "decoration"
    #: Prose, which is a footer below the last row, and is rejected elsewhere.
    PROSE = "prose"
    #: Prose or a damaged row. It is a footer only if a blank line also sets it off from the rows.
    WORDS = "words"
    OTHER_HEADER = "other header"
    DATA = "data"

    @property
    def is_skipped(self) -> bool:
        return self in ("title", "header", "units", "comment", "decoration")


class Line(NamedTuple):
    """A row as it goes into the rejects file, with its number in the input."""

    number: int
    text: str


class Fault(NamedTuple):
    """Rows of a block that are rejected: whole, or only their cell in ``column``."""

    rows: Rows
    column: str | None
    reason: str


class Typed(str):
    """The spelling of a cell that is a number or a date in its file, unlike text that looks like one."""

    __slots__ = ()


@dataclass
class Block:
    """The rows of a piece, as columns. Strings are text that is still to be read; other arrays are values."""

    columns: dict[str, Array]
    size: int
    #: For each column, how many cells the format marks as text, whatever they look like.
    marked_text: Mapping[str, int] = field(default_factory=dict)
    #: How many lines `Piece.malformed` gives.
    malformed: int = 0
    #: For each column, the cells that were `Typed`.
    typed: dict[str, Mask] = field(default_factory=dict)
    #: Cells that the reader could not represent, and left null.
    faults: list[Fault] = field(default_factory=list)
    #: How many lines the reader itself passed over, by the reason, such as "blank".
    skipped: Counter[str] = field(default_factory=Counter)
    #: For each column, how many cells are in quotes.
    quoted: Mapping[str, int] = field(default_factory=dict)
    #: For each column that leaves out its empty cells to save memory, the rows that it has.
    sparse: dict[str, Rows] = field(default_factory=dict)

    def add(self, name: str, cells: Sequence[str | None]) -> None:
        self.columns[name] = pa.array(cells, pa.string())
        self.typed[name] = np.array([type(cell) is Typed for cell in cells], np.bool_)

    def column(self, name: str) -> Array:
        """A column with a cell for every row, even if it is sparse or absent."""
        if name not in self.columns:
            return pa.nulls(self.size, pa.string())
        if name not in self.sparse:
            return self.columns[name]
        places = np.full(self.size, -1)
        places[self.sparse[name]] = np.arange(len(self.sparse[name]))
        return self.columns[name].take(to_arrow(places, places >= 0))


class Piece(ABC):
    """A part of a file that is cheap to cut off. `read` does the work, on any thread."""

    #: How far into the file it reaches, in bytes.
    position: int

    @abstractmethod
    def read(self) -> Block: ...

    @abstractmethod
    def lines(self, rows: Rows) -> list[Line]:
        """The lines from which some of the block's rows came."""

    def malformed(self) -> Iterable[tuple[Line, str]]:
        """The lines that did not become rows, in order, each with the reason."""
        return ()

    def each_line(self, rows: Rows) -> Iterator[Line]:
        """As `lines`, with few in memory at a time."""
        for start in range(0, len(rows), _LINES_AT_A_TIME):
            yield from self.lines(rows[start : start + _LINES_AT_A_TIME])


class Source(ABC):
    """One table in a file. `pieces` can be run again, and then gives the same pieces."""

    input: Input
    names: Sequence[str]
    units: Sequence[str] = ()
    #: The lines above the first piece.
    heading: Sequence[tuple[Line, LineKind]] = ()

    # What the format itself says of the columns. The measurement is a table, or a node below the target.
    measurement: str | None = None
    tags: tuple[str, ...] = ()
    time: tuple[str, ...] = ()
    time_unit: str | None = None
    #: Whether values that are not strings have the one type that the file declares for their column.
    declares_types = False

    #: Whether IoTDB's own conventions for quoting and text apply.
    iotdb = False
    separator = ","
    quotes_every_cell = False
    #: How earlier parts of the same data wrote dates and numbers. It counts where this part does not show it.
    conventions: Sequence[str] = ()
    rejects_suffix = ".csv"
    #: Whether `pieces` starts at ``input.offset``, so that only the new lines of a file can be read.
    appendable = False

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def describe(self) -> str:
        """The format, in words for the plan."""

    @property
    def prefers_point(self) -> bool:
        """Between commas, 1.234 is a fraction unless something proves otherwise."""
        return self.separator == ","

    def kind_of(self, line: Line) -> LineKind:
        """What a line is that is malformed or has no time."""
        return LineKind.DATA

    def reconsidered(self) -> "Source | None":
        """After a whole reading, another way to read the file that might fit it better."""
        return None

    def rejects_header(self, conventions: Sequence[str]) -> str:
        """The first line of a rejects file. Inputs with the same one can share that file."""
        line, reason = REJECT_COLUMNS
        noted = f"({'+'.join(conventions)})" if conventions else ""
        return self.separator.join([line, reason + noted, self.header_text()]) + "\n"

    def header_text(self) -> str:
        return csv_line(self.names)

    def rejects_line(self, line: Line, reason: str) -> str:
        """A line of a rejects file. The reason must need no quoting, in any dialect."""
        return self.separator.join([str(line.number), reason.replace(self.separator, "_"), line.text]) + "\n"

    def checked_names(self, names: Sequence[str], line: int | None = None) -> list[str]:
        """A distinct name for each column: ``unnamed_3`` for none, and ``flow_2`` for a second ``flow``."""
        if len(names) > MAX_COLUMNS:
            raise self.input.error(f"there are more columns than the limit of {MAX_COLUMNS:,}", line)
        added = _NAME_OF_REASONS.fullmatch(names[1]) if names[1:] and names[0] == REJECT_COLUMNS[0] else None
        if added:
            self.conventions, names = added[1].split("+") if added[1] else (), names[2:]
        distinct = list(REJECT_COLUMNS) if added else []
        taken, seen = set(names), Counter[str]()
        for place, given in enumerate(names, 1):
            name = given or f"{UNNAMED}{place}"
            seen[name] += 1
            if seen[name] > 1 and name.startswith("root."):
                raise self.input.error(f"the series {name} has two columns; remove one", line)
            while seen[name] > 1 and f"{name}_{seen[name]}" in taken:
                seen[name] += 1
            distinct.append(f"{name}_{seen[name]}" if seen[name] > 1 else name)
        return distinct


class PieceCursor:
    """Finds pieces again by their number, reading forward where it can."""

    def __init__(self) -> None:
        self._source: Source | None = None
        self._pieces: Iterator[Piece] = iter(())
        self._next = 0

    def get(self, source: Source, number: int) -> Piece:
        if source is not self._source or number < self._next:
            self._source, self._pieces, self._next = source, source.pieces(), 0
        for piece in self._pieces:
            self._next += 1
            if self._next > number:
                return piece
        raise source.input.error("the file changed while it was being imported")


def csv_line(cells: Iterable[object], separator: str = ",") -> str:
    """A row of a format that has no lines, written so that importing it gives the same values."""
    return separator.join(_csv_cell(cell, separator) for cell in cells)


def _csv_cell(cell: object, separator: str) -> str:
    if cell is None:
        return ""
    text = f"0x{cell.hex()}" if isinstance(cell, bytes) else str(cell)
    if isinstance(cell, float | Typed) and _MAYBE_THOUSANDS.fullmatch(text):
        return text + "0"
    return '"' + text.replace('"', '""') + '"' if separator in text or _NEEDS_QUOTES.search(text) else text
