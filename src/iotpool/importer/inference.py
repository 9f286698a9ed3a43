"""Settles from whole files how numbers and dates are written, and what type a column is. Or asks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from iotpool._core.text.parse_number import Kind
from iotpool._core.text.parse_time import Order
from iotpool.data.types import DataType
from iotpool.formats.cells import Notation
from iotpool.formats.times import ORDERS
from iotpool.importer.survey import Survey

ORDER_NAMES = {order: name for name, order in ORDERS.items()}
MARK_NAMES = {".": "decimal-point", ",": "decimal-comma"}
_PROOFS = {
    ".": (Kind.POINT, Kind.GROUPED_POINT, Kind.COMMA_GROUPS),
    ",": (Kind.COMMA, Kind.GROUPED_COMMA),
}
_SURELY_GROUPED = (Kind.GROUPED_POINT, Kind.GROUPED_COMMA, Kind.COMMA_GROUPS, Kind.POINT_GROUPS)
_OPEN = {".": Kind.POINT_OR_GROUP, ",": Kind.COMMA_OR_GROUP}
_OTHER = {".": ",", ",": "."}

Counts = Sequence[int]


def _total(counts: Counts, kinds: Iterable[Kind]) -> int:
    return sum([counts[kind] for kind in kinds])


def _mostly_numbers(counts: Counts) -> bool:
    return sum(counts[Kind.INTEGER :]) >= counts[Kind.WORD] + counts[Kind.BOOLEAN]


def proven_marks(survey: Survey) -> set[str]:
    """The decimal marks that some column of numbers proves, here or in the file that rejects came from."""
    columns = [counts for kinds in survey.kinds.values() if _mostly_numbers(counts := kinds.tolist())]
    inherited = {mark for mark, name in MARK_NAMES.items() if name in survey.source.conventions}
    return inherited | {mark for counts in columns if (mark := _column_mark(counts))}


def _column_mark(counts: Counts) -> str | None:
    points, commas = (_total(counts, kinds) for kinds in _PROOFS.values())
    if bool(points) != bool(commas):
        # One 1,5 among a thousand like 1.234 is a slip, and does not make thousands of them.
        mark, proofs = (".", points) if points else (",", commas)
        slip = counts[_OPEN[_OTHER[mark]]] > proofs + counts[_OPEN[mark]]
        return None if slip and not _total(counts, _SURELY_GROUPED) else mark
    return None if points == commas else "." if points > commas else ","


def notation(survey: Survey, column: str, file_marks: set[str]) -> Notation | None:
    """How a column writes its numbers. None if 1.234 or 1,234 in it could be read both ways."""
    counts, source = survey.kinds[column].tolist(), survey.source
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
class Tally:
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

    def type(self) -> DataType | None:
        """The type of most cells; the others will be rejected. None if there are none."""
        numbers = self.integers + self.huge + self.fractions
        if self.marked_text or self.words > max(numbers, self.booleans):
            return DataType.STRING
        if self.booleans > numbers:
            return DataType.BOOLEAN
        if self.codes > self.fractions or self.huge * 2 > numbers:
            return DataType.STRING
        if self.fractions and self.fractions >= self.big:
            return DataType.DOUBLE
        return DataType.INT64 if numbers else DataType.STRING if self.marked_missing else None


def possible_orders(surveys: Iterable[Survey]) -> int:
    """The orders of day, month and year that all their dates fit."""
    orders = int(Order.ANY)
    for survey in surveys:
        for fitting in survey.orders:
            orders &= fitting
    return orders


def date_order(survey: Survey, orders_of_like_files: int) -> Order | None:
    """None if no date needs one."""
    if not survey.orders:
        return None
    own = possible_orders([survey])
    inherited = sum(order for name, order in ORDERS.items() if name in survey.source.conventions)
    fitting, example = min(survey.orders.items(), key=lambda item: item[0].bit_count() if not own else 0)
    if survey.scanner is not None and survey.typed.intersection(survey.scanner.roles.time):
        raise survey.source.input.error(
            f"{example.text!r} is text among real dates, which the spreadsheet may have read with day and"
            " month swapped; import the original text, or if they are right say --time-format day-first"
            " or month-first",
            survey.line_of(example),
        )
    for orders in (own, own & inherited, orders_of_like_files):
        if orders in ORDER_NAMES:
            return Order(orders)
    if own:
        problem = "could be read in more than one order, and no date in the file settles it"
    else:
        other = next(other for orders, other in survey.orders.items() if fitting & ~orders)
        problem = f"and {other.text!r} on line {survey.line_of(other)} cannot be in the same order"
    choices = (name for name, order in ORDERS.items() if order & (own or Order.DAY | Order.MONTH))
    raise survey.source.input.error(
        f"{example.text!r} {problem}; say --time-format {' or '.join(choices)}", survey.line_of(example)
    )
