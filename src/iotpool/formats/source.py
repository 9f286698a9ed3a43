"""What every file format gives the importer."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from iotpool.formats.arrays import Array, Mask, Rows
from iotpool.formats.input import Input

MAX_COLUMNS = 50_000
CELLS_PER_PIECE = 500_000
UNNAMED = "unnamed_"
REJECT_COLUMNS = ("iotpool_line", "iotpool_reason")

_NAME_OF_REASONS = re.compile(rf"{REJECT_COLUMNS[1]}(?:\((.*)\))?")
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_NEEDS_QUOTES = re.compile(r'[",\r\n]|^\s|\s$|^$')


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of ``iotpool import`` that bear on how a file is split into rows and columns."""

    time: tuple[str, ...] = ()
    time_unit: str | None = None
    names: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    dialect: str | None = None
    prefer_iotdb: bool = False
    sheet: str | None = None

    @classmethod
    def of(cls, options: object) -> Self:
        """Takes these options from an object that has more."""
        return cls(
            **{each.name: getattr(options, each.name) for each in fields(cls) if hasattr(options, each.name)}
        )


class Fault(NamedTuple):
    """Rows of a block that are rejected: whole, or only their cell in ``column``."""

    rows: Rows
    column: str | None
    reason: str


class Typed(str):
    """Spells a cell that is a number or a date in its file, unlike text that looks like one."""


@dataclass
class Block:
    """Some rows of a file. Strings are as yet unread text; other arrays are values."""

    columns: dict[str, Array]
    size: int
    #: For each column, how many cells the format marks as text whatever they look like.
    marked_text: Mapping[str, int] = field(default_factory=dict)
    #: Lines that are not among the rows.
    malformed: int = 0
    #: For each column, the cells that were `Typed`.
    typed: dict[str, Mask] = field(default_factory=dict)
    #: Cells that the reader could not represent, and left null.
    faults: list[Fault] = field(default_factory=list)
    #: How many lines hold no data, by the reason: "comment", "header", "blank".
    skipped: Counter[str] = field(default_factory=Counter)

    def add(self, name: str, cells: Sequence[str | None]) -> None:
        self.columns[name] = pa.array(cells, pa.string())
        self.typed[name] = np.array([type(cell) is Typed for cell in cells], np.bool_)


class Line(NamedTuple):
    """A row as it goes into the rejects file, with its number in the input."""

    number: int
    text: str


class Piece(ABC):
    """Part of a file, cheap to obtain. `read` does the work, on any thread."""

    #: How far into the file it reaches, in bytes.
    position: int

    @abstractmethod
    def read(self) -> Block: ...

    @abstractmethod
    def lines(self, rows: Rows) -> list[Line]:
        """The origins of some of the block's rows."""

    def malformed(self) -> list[tuple[Line, str]]:
        """The lines that did not become rows, each with the reason."""
        return []


class Source(ABC):
    """A table in a file. `pieces` can be run again, and then gives the same pieces."""

    input: Input
    names: Sequence[str]
    units: Sequence[str] = ()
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
    #: In a rejects file: how its original wrote dates and numbers, which a few rows may not show.
    conventions: Sequence[str] = ()
    rejects_suffix = ".csv"

    @abstractmethod
    def pieces(self) -> Iterator[Piece]: ...

    @abstractmethod
    def describe(self) -> str: ...

    @property
    def prefers_point(self) -> bool:
        """Between commas, 1.234 is a fraction unless something proves otherwise."""
        return self.separator == ","

    def rejects_header(self, conventions: Sequence[str]) -> str:
        """Files with the same one can share a rejects file."""
        line, reason = REJECT_COLUMNS
        noted = f"({'+'.join(conventions)})" if conventions else ""
        return self.separator.join([line, reason + noted, self.header_text()]) + "\n"

    def header_text(self) -> str:
        return csv_line(self.names)

    def rejects_line(self, line: Line, reason: str) -> str:
        """The reason must need no quoting, in any dialect and under any usual separator."""
        return self.separator.join([str(line.number), reason.replace(self.separator, "_"), line.text]) + "\n"

    def is_heading(self, line: Line) -> bool:
        """Whether a line that is no row only repeats or decorates what is above the data."""
        return False

    def reconsidered(self) -> "Source | None":
        """After a whole reading, another way to read the file that might fit it better."""
        return None

    def checked_names(self, names: Sequence[str], line: int | None = None) -> list[str]:
        if len(names) > MAX_COLUMNS:
            raise self.input.error(f"there are more columns than the limit of {MAX_COLUMNS:,}", line)
        for name, count in Counter(filter(None, names)).most_common(1):
            if count > 1:
                raise self.input.error(f"the column {name!r} is repeated; rename or remove one", line)
        added = _NAME_OF_REASONS.fullmatch(names[1]) if names[1:] and names[0] == REJECT_COLUMNS[0] else None
        if added:
            self.conventions, names = added[1].split("+") if added[1] else (), names[2:]
        own = [name or f"{UNNAMED}{place}" for place, name in enumerate(names, 1)]
        return [*REJECT_COLUMNS, *own] if added else own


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


def csv_line(cells: Iterable[object]) -> str:
    """A row of a format that has no lines, written so that importing it gives the same values."""
    return ",".join(map(_csv_cell, cells))


def _csv_cell(cell: object) -> str:
    if cell is None:
        return ""
    text = f"0x{cell.hex()}" if isinstance(cell, bytes) else str(cell)
    if isinstance(cell, float | Typed) and _MAYBE_THOUSANDS.fullmatch(text):
        return text + "0"
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
