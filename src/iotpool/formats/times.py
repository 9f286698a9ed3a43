"""A column of times: scanned once, and turned into ticks when the whole file has settled their order."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.text.parse_time import Form, Order, scan
from iotpool.data.time import PER_SECOND, TimeConverter, parse_zone
from iotpool.data.time_column import Sample
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.formats.arrays import (
    Array,
    Mask,
    Rows,
    as_text,
    compute,
    distinct,
    present,
    string_buffers,
    to_arrow,
    to_numpy,
    without,
)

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
# Directive: (the part that it gives, its pattern).
_DIRECTIVES = {
    "Y": ("year", r"\d{4}"),
    "y": ("year", r"\d\d"),
    "m": ("month", r"\d\d?"),
    "b": ("month", "[A-Za-z]{3,9}"),
    "B": ("month", "[A-Za-z]{3,9}"),
    "d": ("day", r"\d\d?"),
    "j": ("day_of_year", r"\d\d?\d?"),
    "H": ("hour", r"\d\d?"),
    "I": ("hour", r"\d\d?"),
    "M": ("minute", r"\d\d?"),
    "S": ("second", r"\d\d?"),
    "f": ("fraction", r"\d+"),
    "p": ("half", "[AaPp][Mm]"),
    "z": ("zone", r"Z|[-+]\d\d(?::?\d\d)?"),
    "Z": ("zone", "Z|UTC|GMT"),
    "a": ("weekday", r"\pL+"),
    "A": ("weekday", r"\pL+"),
}
_DEFAULTS = {"month": "1", "day": "1", "hour": "0", "minute": "0", "second": "0", "fraction": "0"}

_ZONE_NAME = r"^(?P<time>.*[\dMm]) +(?P<zone>[A-Z]{3,5}|[A-Z][a-z]+/[\w/+-]+) *$"
_ADVICE_FOR_POOLS = re.compile(r"; [^;]*(time_unit=|zone_id).*")
_GERMAN_ZONES = {"MEZ": "CET", "MESZ": "CEST"}

Ticks = NDArray[np.int64]
Refusals = list[tuple[Rows, str]]


@dataclass
class TimeCells:
    """Scanned times: the form of each, the orders of day and month that it fits, and its value."""

    forms: NDArray[np.uint8]
    orders: NDArray[np.uint8]
    seconds: NDArray[np.int64]
    nanos: NDArray[np.int32]
    #: Kept only while the order of day and month is open.
    text: Array | None = None
    #: For local times that name their zone, as in ``14:05 CET``, that name.
    zones: Array | None = None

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
        times = cls._from_text(cells, Order.DAY)
        if time_format == EXCEL:
            times._count_as_days()
        if (times.orders == int(Order.ANY)).all():
            times.text = None
        return times

    @classmethod
    def _from_text(cls, cells: Array, order: Order) -> Self:
        times = cls(*scan(*string_buffers(cells), order), cells)
        unreadable = times.forms == int(Form.UNREADABLE)
        if not unreadable.any():
            return times
        local, zones = compute().extract_regex(without(cells, ~unreadable), _ZONE_NAME).flatten()
        cells = _without_exponents(compute().coalesce(local, cells))
        times = cls(*scan(*string_buffers(cells), order), cells)
        if (named := present(zones)).any():
            times.forms[named & ~np.isin(times.forms, (Form.LOCAL, Form.CLOCK))] = Form.UNREADABLE
            times.zones = zones
        return times

    @classmethod
    def _of(cls, cells: Array, form: Form, seconds: Ticks, nanos: NDArray[np.number]) -> Self:
        forms = np.where(present(cells), np.uint8(form), np.uint8(Form.BLANK))
        return cls(forms, np.full(len(cells), Order.ANY, np.uint8), seconds, nanos.astype(np.int32))

    @classmethod
    def _in_one_order(cls, cells: Array, order: Order) -> Self:
        times = cls._from_text(cells, order)
        times.forms[times.orders & int(order) == 0] = Form.UNREADABLE
        times.orders[:], times.text = Order.ANY, None
        return times

    @classmethod
    def _by_format(cls, cells: Array, time_format: str) -> Self:
        day_first, days_of_year = _rewritten(cells, time_format)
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

    def is_local(self) -> Mask:
        """Which times have a date and a time of day, but say nothing of their zone."""
        local: Mask = self.forms == int(Form.LOCAL)
        return local if self.zones is None else local & ~present(self.zones)

    def take(self, rows: Rows) -> "TimeCells":
        texts = (None if each is None else each.take(to_arrow(rows)) for each in (self.text, self.zones))
        return TimeCells(self.forms[rows], self.orders[rows], self.seconds[rows], self.nanos[rows], *texts)

    @property
    def nbytes(self) -> int:
        arrays = (self.forms, self.orders, self.seconds, self.nanos, self.text, self.zones)
        return sum(int(each.nbytes) for each in arrays if each is not None)

    def possible_orders(self) -> list[Order]:
        """The orders of day and month that fit all these times. If none matters, any one."""
        common = int(np.bitwise_and.reduce(self.orders))
        return [Order.DAY] if self.text is None else [order for order in ORDERS.values() if order & common]

    def in_order(self, order: Order | None) -> tuple["TimeCells", Mask]:
        """These times read in an order, and which of them exist in it. With None, only the certain do."""
        if self.text is None or order is None:
            return self, self.orders == int(Order.ANY)
        times = replace(self, text=None)
        if order != Order.DAY:
            _, _, seconds, _ = scan(*string_buffers(self.text), order)
            times.seconds = np.where(self.orders == int(Order.ANY), self.seconds, seconds)
        return times, self.orders & int(order) != 0

    def ticks(self, converter: TimeConverter, wanted: Mask) -> tuple[Ticks, Refusals]:
        """The ticks of the wanted rows, and those among them that have none, with the reasons."""
        ticks = np.zeros(len(self.forms), np.int64)
        refused_rows: dict[str, list[int]] = defaultdict(list)
        for rows, own in self._by_zone(converter, wanted):
            if isinstance(own, str):
                refused_rows[own] += rows.tolist()
            elif len(rows):
                refused: dict[int, str] = {}
                ticks[rows] = self._convert(rows, own.lenient(refused))
                for place, reason in refused.items():
                    refused_rows[_ADVICE_FOR_POOLS.sub("", reason)].append(rows[place])
        return ticks, [(np.array(rows), reason) for reason, rows in refused_rows.items()]

    def _by_zone(self, converter: TimeConverter, wanted: Mask) -> Iterator[tuple[Rows, TimeConverter | str]]:
        """Rows that are converted alike, with their converter or the reason why they have none."""
        zoned, number = self.forms == int(Form.ZONED), self.is_number()
        named = np.zeros_like(wanted) if self.zones is None else present(self.zones)
        for group in (number, zoned, ~(number | zoned | named)):
            yield np.flatnonzero(group & wanted), converter
        if len(rows := np.flatnonzero(named & wanted)):
            names, numbers = distinct([self.take(rows).zones])
            years = np.clip(self.seconds[rows].astype("M8[s]").astype("M8[Y]").astype(int) + 1970, 1, 9999)
            for code in np.unique(codes := numbers.astype(np.int64) * 10_000 + years).tolist():
                (name,) = names[code // 10_000]
                zone = named_zone(name, converter.zone, code % 10_000)
                unknown = f"the time is in {name} which is not a zone that --zone uses"
                yield rows[codes == code], TimeConverter(converter.precision, zone) if zone else unknown

    def _convert(self, rows: Rows, converter: TimeConverter) -> Ticks:
        whole, nanos = Column(DataType.INT64, self.seconds[rows]), self.nanos[rows]
        form = self.forms[rows[0]]
        if form >= Form.DATE:
            whole = converter.instants(whole, "s", bool(form != Form.ZONED))
        else:
            nanos = nanos // PER_SECOND[converter.time_unit or converter.precision]
        # Times that passed through a float end in 999 or 001, so they are rounded to the microsecond first.
        rounding = 500 if converter.precision == "ms" else 0
        return converter.row_times(whole) + (nanos + rounding) // (_GIGA // converter.per_second)


@lru_cache(maxsize=1024)
def named_zone(name: str, zone: tzinfo, year: int) -> str | None:
    """The region or offset that a time's own zone name means, or None.

    An abbreviation means different things in different places, so it must be one that ``zone`` uses.
    """
    if "/" in name:
        with suppress(DataError):
            parse_zone(name)
            return name
    for month in (1, 7):
        moment = datetime(year, month, 15, tzinfo=zone)
        if moment.tzname() == _GERMAN_ZONES.get(name, name):
            return moment.strftime("%z")[:5]
    return None


def unit_by_size(number: int) -> str | None:
    """The one unit in which a count since 1970 is a date from 2000 to 2100, if there is one."""
    return next((unit for unit, count in PER_SECOND.items() if number // count in _THIS_CENTURY), None)


def sample_of(cells: Array) -> Sample:
    """What some cells look like as times."""
    if pa.types.is_nested(cells.type) or cells.type in (pa.binary(), pa.large_binary()):
        return Sample(Form.UNREADABLE)
    times = TimeCells.scan(cells)
    counts = np.bincount(times.forms, minlength=len(Form))
    counts[Form.BLANK] = counts[Form.UNREADABLE] = 0
    form = (
        Form(int(counts.argmax())) if counts.sum() * 2 >= len(cells) - cells.null_count else Form.UNREADABLE
    )
    seconds = times.seconds[times.forms == int(form)]
    if form == Form.LOCAL and not (seconds % _DAY).any():
        form = Form.DATE
    numbers = times.seconds[times.is_number()].tolist() if form in (Form.INTEGER, Form.FRACTION) else []
    is_epoch = (
        bool(numbers)
        and numbers == sorted(numbers)
        and any(
            10**9 * count <= numbers[0] <= numbers[-1] < 22 * 10**8 * count for count in PER_SECOND.values()
        )
    )
    could_be_hours = bool(numbers) and min(numbers) >= 0 and max(numbers) <= 24
    # Spelling a typed cell would load pandas.
    texts = cells.to_pylist() if cells.type == pa.string() else seconds.tolist()
    first = "00:00" if pa.types.is_timestamp(cells.type) else str(next(filter(None, texts), ""))
    return Sample(form, first, is_epoch, len(set(texts)) < len(texts), could_be_hours)


def joined(columns: Sequence[Array], *, counts_hours: bool = False) -> Array:
    """The one column of times, or a date and a time of day as one text.

    With ``counts_hours`` the date is followed by whole hours, and perhaps by minutes and seconds.
    """
    if len(columns) == 1:
        return columns[0]
    dates, *clocks = map(as_text, columns)
    if counts_hours:
        clocks = [compute().binary_join_element_wise(*clocks, ":")]
        clocks = [compute().replace_substring_regex(clocks[0], r"^(\d\d?)$", r"\1:00")]
    # Databases and pandas give a date a time of day, even beside the real one.
    is_clock = any(re.match(r"\s*\d", cell or "") for cell in clocks[0][:20].to_pylist())  # and not a zone
    if is_clock and any(re.search(_MIDNIGHT, date or "") for date in dates[:20].to_pylist()):
        dates = compute().replace_substring_regex(dates, _MIDNIGHT, "")
    return compute().binary_join_element_wise(dates, *clocks, " ")


def _without_exponents(cells: Array) -> Array:
    """Spells out numbers such as 1.7067e+12, which the scanner does not read."""
    scientific = compute().match_substring_regex(cells, _SCIENTIFIC).fill_null(False)
    if not scientific.true_count:
        return cells
    plain = [format(Decimal(cell), "f") for cell in cells.filter(scientific).to_pylist()]
    return compute().replace_with_mask(cells, scientific, pa.array(plain, pa.string()))


@lru_cache
def _time_pattern(time_format: str) -> str:
    """The regular expression for a strptime format."""
    expanded = time_format.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S").strip()
    pattern, parts = "", []
    for token in re.finditer(r"%(.?)|\s+|.", expanded):
        if token[1] in _DIRECTIVES:
            part, digits = _DIRECTIVES[token[1]]
            # With nothing between two numbers, only their widths part them.
            if re.search("%[YymdjHIMS]%[YymdjHIMSf]", expanded[max(token.start() - 2, 0) : token.end() + 2]):
                digits = digits.replace(r"\d?", r"\d")
            pattern += f"(?P<{part}>{digits})"
            parts.append(part)
        elif token[1] not in (None, "%"):
            known = " ".join(f"%{letter}" for letter in _DIRECTIVES)
            raise DataError(f"--time-format cannot use {token[0]}, only {known}; for numbers use --time-unit")
        else:
            pattern += r"\s+" if token[0].isspace() else re.escape(token[0][-1])
    dated = "year" in parts and ({"month", "day"} <= set(parts)) != ("day_of_year" in parts)
    if not dated or len(set(parts)) < len(parts) or ("%I" in expanded) != ("half" in parts):
        raise DataError(
            f"--time-format {time_format!r} must give the year, month and day once each, and %p with %I;"
            " an example is '%d/%m/%Y %H:%M:%S'"
        )
    return rf"^\s*{pattern}\s*$"


def _rewritten(cells: Array, time_format: str) -> tuple[Array, Array | None]:
    """The cells day first, null where they do not match; and the days of the year, if the format has %j."""
    matches = compute().extract_regex(cells, _time_pattern(time_format))
    found = dict(zip((part.name for part in matches.type), matches.flatten(), strict=True))
    template = "day - month - year _ hour : minute : second . fraction half zone".split()  # noqa: SIM905
    pieces = [found.get(part, _DEFAULTS.get(part, part if len(part) == 1 else "")) for part in template]
    return compute().binary_join_element_wise(*pieces, ""), found.get("day_of_year")
