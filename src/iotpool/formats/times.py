"""A column of times: scanned once, and turned into ticks when the whole file has settled their order."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.text.parse_time import Form, Order, scan
from iotpool.data.time import PER_SECOND, TimeConverter
from iotpool.data.types import DataType
from iotpool.formats.arrays import (
    Array,
    Mask,
    Rows,
    as_text,
    compute,
    present,
    string_buffers,
    to_arrow,
    to_numpy,
)
from iotpool.formats.time_format import rewritten

#: What ``--time-format`` takes beside strptime formats.
EXCEL = "excel"
ORDERS = {"day-first": Order.DAY, "month-first": Order.MONTH, "year-first": Order.YEAR}
TIME_FAULTS = {
    Form.BLANK: "the time is missing",
    Form.UNREADABLE: "the time is not valid or not in a known format",
    Form.CLOCK: "the time has no date",
}
_DAY = 86_400
_THIS_CENTURY = range(946_684_800, 4_133_980_800)
_GIGA = 10**9
_EXCEL_DAYS_TO_1970 = 25_569
# Excel's own 1.70407E+12 has lost its last digits, and does not match.
_SCIENTIFIC = r"^\d(\.\d+)?e\+?\d\d?$|^\d\.\d{7,}E\+?\d\d?$"
_MIDNIGHT = r"[ T](0?0:00(:00(\.0+)?)?|12:00(:00)? AM)$"

Ticks = NDArray[np.int64]
Refusals = list[tuple[Rows, str]]


@dataclass
class TimeCells:
    forms: NDArray[np.uint8]
    orders: NDArray[np.uint8]
    seconds: NDArray[np.int64]
    nanos: NDArray[np.int32]
    #: Kept only while the order of day and month is open.
    text: Array | None = None

    @classmethod
    def scan(cls, cells: Array, time_format: str | None = None) -> Self:
        kind = cells.type
        if pa.types.is_timestamp(kind):
            seconds, parts = np.divmod(to_numpy(cells, np.int64), PER_SECOND[kind.unit])
            nanos = parts * (_GIGA // PER_SECOND[kind.unit])
            return cls._of(cells, Form.LOCAL if kind.tz is None else Form.ZONED, seconds, nanos)
        if pa.types.is_signed_integer(kind) and time_format is None:
            seconds = to_numpy(cells.cast(pa.int64()), np.int64)
            return cls._of(cells, Form.INTEGER, seconds, np.zeros(len(cells)))
        if pa.types.is_duration(kind):
            return cls._of(cells, Form.UNREADABLE, to_numpy(cells, np.int64), np.zeros(len(cells)))
        cells = as_text(cells)
        if time_format in ORDERS:
            return cls._in_one_order(cells, ORDERS[time_format])
        if time_format not in (None, EXCEL):
            return cls._by_format(cells, time_format)
        times = cls(*scan(*string_buffers(cells), Order.DAY), cells)
        if (times.forms == int(Form.UNREADABLE)).any():
            times = cls(*scan(*string_buffers(_without_exponents(cells)), Order.DAY), cells)
        if time_format == EXCEL:
            times._count_as_days()
        if (times.orders == int(Order.ANY)).all():
            times.text = None
        return times

    @classmethod
    def _of(cls, cells: Array, form: Form, seconds: Ticks, nanos: NDArray[np.number]) -> Self:
        forms = np.where(present(cells), np.uint8(form), np.uint8(Form.BLANK))
        return cls(forms, np.full(len(cells), Order.ANY, np.uint8), seconds, nanos.astype(np.int32))

    @classmethod
    def _in_one_order(cls, cells: Array, order: Order) -> Self:
        times = cls(*scan(*string_buffers(cells), order))
        times.forms[times.orders & int(order) == 0] = Form.UNREADABLE
        times.orders[:] = Order.ANY
        return times

    @classmethod
    def _by_format(cls, cells: Array, time_format: str) -> Self:
        day_first, days_of_year = rewritten(cells, time_format)
        times = cls._in_one_order(day_first, Order.DAY)
        readable = times.forms >= int(Form.DATE)
        if days_of_year is not None:
            days = to_numpy(days_of_year.fill_null("1").cast(pa.int64()), np.int64)
            year = (times.seconds + _DAY).astype("M8[s]").astype("M8[Y]")
            readable &= (days >= 1) & (year + days.astype("m8[D]") <= year + np.timedelta64(1, "Y"))
            times.seconds += (days - 1) * _DAY
        times.forms[~readable & present(cells)] = Form.UNREADABLE
        return times

    def _count_as_days(self) -> None:
        rows = np.flatnonzero(self.is_number() & (np.abs(self.seconds) < 10**7))
        # Spreadsheets keep milliseconds; the digits below are the noise of a binary fraction.
        millis = (self.nanos[rows].astype(np.int64) * _DAY + 500_000) // 10**6
        self.seconds[rows] = (self.seconds[rows] - _EXCEL_DAYS_TO_1970) * _DAY + millis // 1000
        self.nanos[rows] = millis % 1000 * 10**6
        self.forms[rows] = Form.LOCAL

    def is_number(self) -> Mask:
        return (self.forms == int(Form.INTEGER)) | (self.forms == int(Form.FRACTION))  # type: ignore[no-any-return]

    def take(self, rows: Rows) -> "TimeCells":
        text = None if self.text is None else self.text.take(to_arrow(rows))
        return TimeCells(self.forms[rows], self.orders[rows], self.seconds[rows], self.nanos[rows], text)

    @property
    def nbytes(self) -> int:
        return 14 * len(self.forms) + (0 if self.text is None else int(self.text.nbytes))

    def in_order(self, order: Order | None) -> tuple["TimeCells", Mask]:
        """These times read in an order, and which of them exist in it. With None, only the certain do."""
        if self.text is None or order is None:
            return self, self.orders == int(Order.ANY)
        times = self if order == Order.DAY else TimeCells(*scan(*string_buffers(self.text), order))
        return times, self.orders & int(order) != 0

    def ticks(self, clock: TimeConverter, wanted: Mask) -> tuple[Ticks, Refusals]:
        """The ticks of the wanted rows, and those among them that the clock refuses."""
        ticks = np.zeros(len(self.forms), np.int64)
        refused_rows = defaultdict(list)
        zoned, number = self.forms == int(Form.ZONED), self.is_number()
        for group, convert in (
            (number, self._from_numbers),
            (zoned, self._from_moments),
            (~number & ~zoned, self._from_moments),
        ):
            rows = np.flatnonzero(group & wanted)
            refused: dict[int, str] = {}
            if len(rows):
                ticks[rows] = convert(rows, clock.lenient(refused))
            for place, reason in refused.items():
                refused_rows[reason].append(rows[place])
        return ticks, [(np.array(rows), reason) for reason, rows in refused_rows.items()]

    def _from_numbers(self, rows: Rows, clock: TimeConverter) -> Ticks:
        ticks = clock.row_times(Column(DataType.INT64, self.seconds[rows]))
        per_unit = clock.per_second // PER_SECOND[clock.time_unit or clock.precision]
        return ticks + self.nanos[rows].astype(np.int64) * per_unit // _GIGA if per_unit > 1 else ticks

    def _from_moments(self, rows: Rows, clock: TimeConverter) -> Ticks:
        naive = bool(self.forms[rows[0]] != Form.ZONED)
        ticks = clock.row_times(clock.instants(Column(DataType.INT64, self.seconds[rows]), "s", naive))
        return ticks + self.nanos[rows] // (_GIGA // clock.per_second)


def unit_by_size(number: int) -> str | None:
    """The one unit in which a count since 1970 is a date from 2000 to 2100, if there is one."""
    return next((unit for unit, count in PER_SECOND.items() if number // count in _THIS_CENTURY), None)


def joined(columns: Sequence[Array]) -> Array:
    """The one column of times, or a date and a time with a space between."""
    if len(columns) == 1:
        return columns[0]
    dates, *clocks = map(as_text, columns)
    # Databases and pandas give a date a time of day, even beside the real one.
    if any(re.search(_MIDNIGHT, date or "") for date in dates[:20].to_pylist()):
        dates = compute().replace_substring_regex(dates, _MIDNIGHT, "")
    return compute().binary_join_element_wise(dates, *clocks, " ")


def _without_exponents(cells: Array) -> Array:
    scientific = compute().match_substring_regex(cells, _SCIENTIFIC).fill_null(False)
    if not scientific.true_count:
        return cells
    plain = [format(Decimal(cell), "f") for cell in cells.filter(scientific).to_pylist()]
    return compute().replace_with_mask(cells, scientific, pa.array(plain, pa.string()))
