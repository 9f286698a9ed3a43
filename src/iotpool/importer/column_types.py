"""Settles from whole files how a column writes its numbers and what type it is, or says why that is open."""

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from iotpool._core.text.parse_number import Kind
from iotpool.data.types import DataType
from iotpool.formats.cells import Notation, is_unit
from iotpool.formats.source import Source
from iotpool.importer.survey import ColumnEvidence, Survey

MARK_NAMES = {".": "decimal-point", ",": "decimal-comma"}
NUMBER_TYPES = {DataType.INT32, DataType.INT64, DataType.FLOAT, DataType.DOUBLE}

# For each decimal mark: the spellings that prove it, and the one that could also be thousands.
_PROOFS = {".": (Kind.POINT, Kind.GROUPED_POINT, Kind.COMMA_GROUPS), ",": (Kind.COMMA, Kind.GROUPED_COMMA)}
_OPEN = {".": Kind.POINT_OR_GROUP, ",": Kind.COMMA_OR_GROUP}
_SURELY_GROUPED = (Kind.GROUPED_POINT, Kind.GROUPED_COMMA, Kind.COMMA_GROUPS, Kind.POINT_GROUPS)
_OTHER = {".": ",", ",": "."}

Counts = Sequence[int]
"""How many cells there are of each `Kind`."""


def _total(counts: Counts, kinds: Iterable[Kind]) -> int:
    return sum([counts[kind] for kind in kinds])


def unit_in_cells(column: ColumnEvidence, declared: DataType | None) -> str | None:
    """The one unit that follows the numbers of a column, if it is to be taken off."""
    if len(column.units) != 1 or column.units.total() * 2 <= column.filled:
        return None
    (unit,) = column.units
    if declared is not None:
        return unit if declared in NUMBER_TYPES else None
    has_fractions = (column.kinds + column.change_without_unit)[Kind.POINT :].any()
    is_apart = " " in min(column.words)
    if is_unit(unit):  # Whole numbers with one letter, such as 1A and 2A, may be the names of bays.
        is_measured = has_fractions or is_apart or len(unit) > 1 or not unit.isalpha()
    else:
        is_measured = has_fractions and is_apart and len(column.words) > 1
    return unit if is_measured and not column.marked_text else None


def kinds_of(column: ColumnEvidence, unit: str | None) -> Counts:
    counts: Counts = (column.kinds + (column.change_without_unit if unit else 0)).tolist()
    return counts


def doubt(name: str, column: ColumnEvidence, unit: str | None, *, has_bare_numbers: bool) -> str | None:
    """What to ask the user about a column whose cells could be text or numbers.

    ``has_bare_numbers`` says that the file writes the numbers of some column without quotes.
    """
    if column.marked_text:
        return None
    words, numbers = int(column.kinds[Kind.WORD]), int(column.kinds[Kind.INTEGER :].sum())
    as_text, as_numbers = (f"--type {shlex.quote(f'{name}={kind}')}" for kind in ("STRING", "DOUBLE"))
    if column.padded and has_bare_numbers and column.quoted >= column.filled:
        return (
            f"column {name!r} has {column.padded} in quotes, unlike the other numbers; say {as_text} if it is"
            f" a code, or else {as_numbers}"
        )
    if unit and numbers:
        return (
            f"in column {name!r} some numbers are in {unit} and others have no unit; say {as_numbers} if all"
            f" are in {unit}, or {as_text} to keep the text"
        )
    units = [each for each in column.units if is_unit(each)]
    if (
        len(column.units) == len(units) > 1
        and column.units.total() * 2 > column.filled
        and max(map(len, units)) > 1
    ):
        return (
            f"the numbers in column {name!r} are in several units ({', '.join(units[:5])}); export them in"
            f" one unit, or say {as_text} to keep the text"
        )
    if not unit and len(column.words) == 1 and 0 < numbers < words:
        (word,) = column.words
        null = f"--null{'=' if word.startswith('-') else ' '}{shlex.quote(word)}"
        return (
            f"column {name!r} has some numbers, and {word!r} in most rows; if that means a missing value say"
            f" {null}, or else {as_text}"
        )
    return None


def cells_marked_as_text(survey: Survey, column: ColumnEvidence) -> int:
    """How many of a column's cells the file says are text, whatever they look like."""
    # Quotes around numbers mostly mean nothing. But 12E3 in quotes, beside bare numbers, is a code.
    like_codes = column.kinds[Kind.UNMARKED] and not column.kinds[Kind.POINT :].any()
    if like_codes and column.quoted >= column.filled and not survey.source.quotes_every_cell:
        return column.quoted
    return 0 if column.is_typed else column.marked_text


def proven_marks(columns: Iterable[Counts]) -> set[str]:
    """The decimal marks that some column of numbers proves."""
    numeric = (
        counts
        for counts in columns
        if sum(counts[Kind.INTEGER :]) >= counts[Kind.WORD] + counts[Kind.BOOLEAN]
    )
    return {mark for counts in numeric if (mark := _column_mark(counts))}


def _column_mark(counts: Counts) -> str | None:
    points, commas = (_total(counts, kinds) for kinds in _PROOFS.values())
    if bool(points) != bool(commas):
        # One 1,5 among a thousand like 1.234 is a slip, and does not make thousands of them.
        mark, proofs = (".", points) if points else (",", commas)
        slip = counts[_OPEN[_OTHER[mark]]] > proofs + counts[_OPEN[mark]]
        return None if slip and not _total(counts, _SURELY_GROUPED) else mark
    return None if points == commas else "." if points > commas else ","


def notation(counts: Counts, source: Source, file_marks: set[str]) -> Notation | None:
    """How a column writes its numbers. None if 1.234 or 1,234 in it could be read both ways."""
    proven = {mark for mark, kinds in _PROOFS.items() if _total(counts, kinds)}
    mark = _column_mark(counts)
    if mark == "," and source.prefers_point and "." in file_marks:
        mark = "."  # "1,2" is a list.
    elif mark is None and len(file_marks) == 1 and not proven:
        (mark,) = file_marks
        if mark == "," and source.prefers_point and counts[Kind.POINT_OR_GROUP]:
            return None
    elif mark is None and source.prefers_point and len(file_marks) < 2 and not counts[Kind.COMMA_OR_GROUP]:
        mark = "."
    if mark is None:
        open_marks = _total(counts, _OPEN.values())
        return None if open_marks and len(file_marks) > 1 else _customary_notation(counts, source.separator)
    # Beside 1,5 alone, 1.234 is more likely a slip than a thousand; and so it is beside 1.5.
    fractions = _total(counts, (Kind.POINT, Kind.COMMA, _OPEN[mark]))
    return Notation(mark, proven <= {mark} and bool(not fractions or _total(counts, _SURELY_GROUPED)))


def _customary_notation(counts: Counts, separator: str) -> Notation | None:
    """With nothing proven: the mark that goes with the separator, if every number has it."""
    mark = "," if separator == ";" else "."
    if not _total(counts, _OPEN.values()):
        return Notation(mark)
    doubts = _total(counts, (_OPEN[_OTHER[mark]], Kind.INTEGER, Kind.POINT_GROUPS))
    return None if doubts else Notation(mark)


@dataclass
class TypeVotes:
    """The cells of one series, in all files, by the type that they speak for."""

    integers: int = 0
    big: int = 0
    codes: int = 0
    huge: int = 0
    fractions: int = 0
    booleans: int = 0
    words: int = 0
    marked_text: int = 0
    #: Text that holds nothing but words for missing.
    marked_missing: int = 0

    def add(self, counts: Counts, written: Notation, marked_text: int) -> None:
        filled = sum(counts[Kind.WORD :])
        self.marked_missing += 0 if filled else marked_text
        if marked_text >= filled > counts[Kind.BOOLEAN]:
            self.marked_text += marked_text
            return
        integer_kinds, real_kinds, thousands_kinds = written.kinds()
        integers, reals = _total(counts, integer_kinds + thousands_kinds), _total(counts, real_kinds)
        self.integers += integers
        self.big += counts[Kind.BIG]
        self.codes += counts[Kind.CODE]
        self.huge += counts[Kind.HUGE]
        self.fractions += reals - counts[Kind.HUGE]
        self.booleans += counts[Kind.BOOLEAN]
        self.words += filled - integers - reals - counts[Kind.BOOLEAN]

    def winner(self, whole_numbers: str | None) -> DataType | None:
        """The type of most cells; the others will be rejected. None if there are no cells."""
        numbers = self.integers + self.huge + self.fractions
        if self.marked_text or self.words > max(numbers, self.booleans):
            return DataType.STRING
        if self.booleans > numbers:
            return DataType.BOOLEAN
        if self.codes > self.fractions or self.huge * 2 > numbers:
            return DataType.STRING
        if self.fractions and self.fractions >= self.big:
            return DataType.DOUBLE
        if numbers:
            return DataType.DOUBLE if whole_numbers == "DOUBLE" and not self.big else DataType.INT64
        return DataType.STRING if self.marked_missing else None
