"""Settles how a file's times are read, and stops where they could be read in more than one way.

Advice offers only readings that give plausible times, since users do as it says.
"""

import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median_high

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_time import Form, Order
from iotpool.data.time import PER_SECOND, TimeConverter, parse_zone
from iotpool.errors import DataError
from iotpool.formats.times import EXCEL, ORDERS, Refusals, Ticks, TimeCells, named_zone, unit_by_size
from iotpool.importer.clock_changes import Offsets
from iotpool.importer.options import Options
from iotpool.importer.survey import Example, Survey

ORDER_NAMES = {order: name for name, order in ORDERS.items()}

_DAY, _YEAR = 86_400, 31_556_952
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-4])([0-5]\d){0,2})?")
_DOTTED_DATE = re.compile(r"\s*\d\d?\.\s?\d\d?\.")
_EXCEL_DAYS = range(29_000, 73_000)  # 1979 to 2099
# More unreadable times than this, and than readable ones, are no slips.
_SLIPS = 20
_WORD = "(?<![A-Za-z])(?:{})(?![A-Za-z])"
_OFFSET_IN_NAME = re.compile(
    _WORD.format(r"(?i:UTC|GMT)(?:\s?([-+\u2212]\s?\d\d?(?::?\d\d)?)(?!\.?\d)|(?!\s?[-+\u2212]\s?\d))")
)
# Abbreviations mean different zones in different places, so these only show that the zone is not UTC.
_OTHER_ZONE = (
    r"(?:[ECMPAH]|AK|NZ|A[ECW])[SD]T|[CEW]ES?T|[BIJKL]ST|SGT|HKT|MES?Z"
    r"|(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific|US)/[\w/]+|(?:UTC|GMT)\s?[-+][\d.:]+"
)
_ZONE_HINT = re.compile(_WORD.format(f"{_OTHER_ZONE}|(?i:local)"))
_ZONE_COLUMN = re.compile(r"(?i).*(time[ _-]?zone|zeitzone|(utc|gmt)[ _-]?offset).*|(.*[ _])?tz([ _].*)?")
_MEANS_UTC = re.compile(r"(?i)(etc/)?(utc|gmt|z|none|)[-+0:.]*")
_UNIT_IN_NAME = re.compile(r"(?i)[(\[_ /](?:([mnu]?s)(?:ec)?|seconds?|min|h)[)\]]?$")
_NAME_A_ZONE = "name their region or offset with --zone, in the form Europe/Rome or +01:00"
# Advice suggests those of these regions that use an abbreviation.
_REGIONS = (
    *("Europe/London", "Europe/Lisbon", "Europe/Berlin", "Europe/Athens", "Asia/Kolkata", "Asia/Shanghai"),
    *("Asia/Tokyo", "Asia/Seoul", "Australia/Sydney", "Pacific/Auckland", "America/Halifax"),
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles", "America/Anchorage"),
)


@dataclass(frozen=True)
class TimePlan:
    """How the times of one file become ticks."""

    time_converter: TimeConverter
    order: Order | None
    #: The forms that are times in this file; a stray number among dates is not one.
    forms: tuple[Form, ...]
    description: str
    #: The tick from which numbers count.
    origin: int = 0
    #: Numbers outside these bounds have lost or gained digits.
    bounds: tuple[int, int] | None = None
    #: By piece, the local times that happened twice, and that the order of the rows has settled.
    offsets: dict[int, Offsets] = field(default_factory=dict)

    def ticks(self, cells: TimeCells, piece: int | None = None) -> tuple[Ticks, Refusals]:
        times, _ = cells.in_order(self.order)
        if piece in self.offsets:
            times = replace(times, forms=times.forms.copy(), seconds=times.seconds.copy())
            rows, offsets = self.offsets[piece]
            times.forms[rows] = Form.ZONED
            times.seconds[rows] -= offsets
        usual = np.isin(np.arange(len(Form)), self.forms)[times.forms]
        torn = np.zeros_like(usual)
        if self.bounds:
            torn = usual & ((times.seconds < self.bounds[0]) | (times.seconds > self.bounds[1]))
        ticks, refusals = times.ticks(self.time_converter, usual & ~torn)
        if self.origin:
            ticks[times.is_number()] += self.origin
        for refused, reason in (
            (~usual, "the time is not written like the others"),
            (torn, "the time has more or fewer digits than the others"),
        ):
            if refused.any():
                refusals.append((np.flatnonzero(refused), reason))
        return ticks, refusals


def plan_time(
    survey: Survey, time_converter: TimeConverter, options: Options, orders_of_like_files: int
) -> TimePlan:
    name, source = " ".join(survey.roles.time), survey.source
    if survey.rows or not source.input.offset:
        _check_readable(survey, options)
    order = ORDERS.get(options.time_format or "") or _date_order(survey, orders_of_like_files)
    time_converter = time_converter.with_unit(options.time_unit or source.time_unit)
    try:
        plan = _plan(survey, _in_stated_zone(time_converter, options, name), options, order)
    except DataError as error:
        example = survey.times.first or survey.times.unreadable
        line = None if example is None else survey.line_of(example)
        raise source.input.error(f"column {name!r}: {error.args[0]}", line) from error
    offsets = (
        survey.repeated_hours.settle(order) if plan.time_converter.zone_id == time_converter.zone_id else {}
    )
    if offsets and time_converter.zone_id is None:
        raise source.input.error(
            "the times from here on pass through one hour twice, as local times do at the clock change in"
            " autumn; name their region, such as --zone Europe/Berlin",
            survey.line_of(Example(min(offsets), offsets[min(offsets)].rows.min(), None)),
        )
    return replace(plan, offsets=offsets)


def _check_readable(survey: Survey, options: Options) -> None:
    example, names = survey.times.unreadable, " and ".join(map(repr, survey.roles.time))
    if example is None or not example.text:
        return
    # Under the wrong order of day and month, the few dates that can be read are all wrong.
    misfit = options.time_format and survey.times.forms[Form.UNREADABLE] > max(survey.rows, _SLIPS)
    if survey.rows and not misfit:
        return
    if options.time_format:
        problem = (
            f"most times in {names} do not fit the format, such as {example.text!r}; check --time-format"
        )
    else:
        problem = (
            f"no time in {names} can be read, such as {example.text!r}; describe them with --time-format"
            " in the codes of strptime"
        )
        if len(survey.roles.time) == 1:  # Of a date and a time of day, the date alone would be no remedy.
            problem += ", or name another column with --time"
    raise survey.source.input.error(problem, survey.line_of(example))


def possible_orders(surveys: Sequence[Survey]) -> int:
    """The orders of day, month and year that all their dates fit."""
    orders = int(Order.ANY)
    for survey in surveys:
        for fitting in survey.times.orders:
            orders &= fitting
    dates = [date for survey in surveys for date in survey.times.open_dates]
    if orders & Order.YEAR and orders != Order.YEAR and dates and _DOTTED_DATE.match(dates[0]):
        # With dots the year is nearly always last, so that is taken if it leaves the dates closer together.
        by_year = _seconds(dates, Order.YEAR)
        others = [_seconds(dates, order) for order in (Order.DAY, Order.MONTH) if order & orders]
        if not _is_plausible(by_year.max()) or any(np.ptp(other) < np.ptp(by_year) for other in others):
            orders &= ~Order.YEAR
    return orders


def _date_order(survey: Survey, orders_of_like_files: int) -> Order | None:
    """None if no date needs one."""
    examples, error = survey.times.orders, survey.source.input.error
    if not examples:
        return None
    own = possible_orders([survey])
    inherited = sum(order for name, order in ORDERS.items() if name in survey.source.conventions)
    fitting, example = min(examples.items(), key=lambda item: 0 if own else item[0].bit_count())
    if survey.has_typed_times:
        raise error(
            f"{example.text!r} is text among real dates, which the spreadsheet may have read with day and"
            " month swapped; import the original text, or if they are right say --time-format day-first"
            " or --time-format month-first",
            survey.line_of(example),
        )
    for orders in (own, own & inherited, own & orders_of_like_files):
        if orders in ORDER_NAMES:
            return Order(orders)
    if not own:
        other = next(other for orders, other in examples.items() if fitting & ~orders)
        raise error(
            f"{example.text!r} and {other.text!r} on line {survey.line_of(other)} cannot be in the same"
            " order; say --time-format day-first or --time-format month-first to reject the others",
            survey.line_of(example),
        )
    dates = survey.times.open_dates
    readings = {name: _seconds(dates, order) for name, order in ORDERS.items() if order & own}
    plausible = [name for name in readings if _is_plausible(readings[name].max())] or list(readings)
    # Readings taken many times a day do not skip a year at each midnight.
    spans = {name: np.ptp(readings[name]) for name in plausible}
    if np.ptp(readings[plausible[0]] % _DAY):
        plausible = [name for name in plausible if spans[name] < 100 * min(spans.values()) + 360 * _DAY]
    choices = " or ".join(f"--time-format {name} ({_days(readings[name])})" for name in plausible)
    raise error(
        f"{example.text!r} could be read in more than one order, and no date in the file settles it;"
        f" say {choices}",
        survey.line_of(example),
    )


def _seconds(dates: Sequence[str], order: Order) -> Ticks:
    return TimeCells.scan(pa.array(dates, pa.string()), ORDER_NAMES[order]).seconds


def _is_plausible(seconds: float) -> bool:
    """Whether a reading could have been taken, or forecast, at this time."""
    return bool(_YEAR < seconds < time.time() + _YEAR)


def _days(seconds: Ticks) -> str:
    days = np.array([seconds.min(), seconds.max()], "M8[s]").astype("M8[D]")
    return " to ".join(dict.fromkeys(map(str, days)))


def _in_stated_zone(time_converter: TimeConverter, options: Options, name: str) -> TimeConverter:
    """An offset in the column's name is that of all its times."""
    stated = _OFFSET_IN_NAME.search(name)
    if stated is None:
        return time_converter
    zone = (stated[1] or "UTC").replace(" ", "").replace("\u2212", "-")
    if options.zone and parse_zone(options.zone).utcoffset(None) != parse_zone(zone).utcoffset(None):
        raise DataError(f"its name says {stated[0]}, unlike --zone; leave that out, or correct the name")
    return TimeConverter(time_converter.precision, zone, time_converter.time_unit)


def _plan(survey: Survey, time_converter: TimeConverter, options: Options, order: Order | None) -> TimePlan:
    source, counts = survey.source, survey.times.forms.tolist()
    units = dict(zip(source.names, source.units, strict=False))
    heading = " ".join([*survey.roles.time, *filter(None, map(units.get, survey.roles.time))])
    numbers, dates = counts[Form.INTEGER] + counts[Form.FRACTION], sum(counts[Form.DATE :])
    forms: list[Form] = []
    parts, bounds = [], None
    if numbers > dates or (numbers and source.iotdb):
        middle = median_high(each.middle for each in survey.times.numbers)
        _check_numbers(middle, counts[Form.FRACTION] * 10 > counts[Form.INTEGER], time_converter, heading)
        # Only text gets torn. Line protocol is text, though it has types, and is the one to state a unit.
        is_text = source.time_unit or not source.declares_types
        if is_text and not (source.iotdb or options.time_origin):
            bounds = _bounds(survey, middle)
        forms += [Form.INTEGER, Form.FRACTION] if time_converter.time_unit else [Form.INTEGER]
        parts.append(
            f"{time_converter.time_unit or time_converter.precision} since {options.time_origin or 1970}"
        )
    elif dates and options.time_origin:
        raise DataError("--time-origin is for times that are numbers, and these are dates")
    if dates >= numbers or source.iotdb:
        forms += [Form.DATE, Form.LOCAL, Form.ZONED]
        parts += [options.time_format or (ORDER_NAMES[order] if order else "dates")] if dates else []
        parts += ["with offsets"] if counts[Form.ZONED] else []
        _check_named_zones(survey, time_converter)
        if counts[Form.DATE] + counts[Form.LOCAL] > survey.times.zones.total():
            _check_zone(survey, time_converter, heading)
            parts.append(f"zone {time_converter.zone_id or 'UTC'}")
    origin = _origin(options.time_origin, time_converter) if options.time_origin else 0
    return TimePlan(time_converter, order, tuple(forms), ", ".join(parts), origin, bounds)


def _check_zone(survey: Survey, time_converter: TimeConverter, heading: str) -> None:
    """Times without a zone are UTC only where nothing suggests otherwise."""
    if time_converter.zone_id is not None:
        return
    if hint := _ZONE_HINT.search(heading):
        advice = _NAME_A_ZONE
        if len(regions := _regions_with(hint[0])) == 1:
            offset = named_zone(hint[0], parse_zone(regions[0]), datetime.now(UTC).year)
            advice = f"say --zone={offset} if that holds all year, or else --zone {regions[0]}"
        raise DataError(f"its header says {hint[0]}, so the times are not in UTC; {advice}")
    beside = [after for before, after in pairwise(survey.source.names) if before == survey.roles.time[-1]]
    for name, cell in survey.times.first_cells.items():
        is_zone = (name in beside or "zone" in name.lower()) and re.fullmatch(
            rf"{_OTHER_ZONE}|[-+]\d\d:\d\d", cell
        )
        if (is_zone or _ZONE_COLUMN.fullmatch(name)) and not _MEANS_UTC.fullmatch(cell):
            advice, both = _NAME_A_ZONE, shlex.quote(",".join([*survey.roles.time, name]))
            if "/" in cell or re.fullmatch(r"[-+]\d\d:\d\d", cell):
                advice = (
                    f"say --time {both} to follow it row by row, or --zone={shlex.quote(cell)} for all rows"
                )
            elif regions := _regions_with(cell):
                advice = f"say --time {both} --zone {' or '.join(regions)} to follow it row by row"
            raise DataError(f"the column {name!r} says {cell}, so the times may not be in UTC; {advice}")
    if time.timezone or time.altzone:
        raise DataError(f"the times have no zone, and could be in this host's or in UTC; {_NAME_A_ZONE}")


def _check_named_zones(survey: Survey, time_converter: TimeConverter) -> None:
    """Stops if most times name a zone that cannot be looked up. A few such are only rejected."""
    year = datetime.now(UTC).year
    unknown = {
        name: count
        for name, count in survey.times.zones.items()
        if not any(named_zone(name, time_converter.zone, each) for each in (year, year - 15, year - 30))
    }
    if sum(unknown.values()) * 2 > survey.rows:
        problem = (
            f"--zone {time_converter.zone_id} does not use"
            if time_converter.zone_id
            else "means different offsets in different places"
        )
        name = min(unknown)
        examples = "".join(f", such as --zone {region}" for region in _regions_with(name)[:1])
        raise DataError(f"the times are in {name}, which {problem}; name their region with --zone{examples}")


def _regions_with(abbreviation: str) -> list[str]:
    year = datetime.now(UTC).year
    return [
        name
        for name in _REGIONS
        if "/" not in abbreviation and named_zone(abbreviation, parse_zone(name), year)
    ]


def _origin(text: str, time_converter: TimeConverter) -> int:
    times, certain = TimeCells.scan(pa.array([text], pa.string())).in_order(None)
    if times.forms[0] < Form.DATE or not certain[0]:
        raise DataError(f"--time-origin must be like 2024-01-31T14:05:09+01:00, not {text!r}")
    if times.forms[0] != Form.ZONED and time_converter.zone_id is None and (time.timezone or time.altzone):
        raise DataError(f"--time-origin has no zone; {_NAME_A_ZONE}")
    ticks, refusals = times.ticks(time_converter, certain)
    if refusals:
        raise DataError(f"--time-origin: {refusals[0][1]}")
    return int(ticks[0])


def _check_numbers(middle: int, fractional: bool, time_converter: TimeConverter, heading: str) -> None:
    """Refuses numbers that are probably not in the unit that they would be taken for."""
    if time_converter.time_unit is None:
        unit = unit_by_size(middle)
        plausible = unit is not None and _is_plausible(middle / PER_SECOND[unit])
        if _COMPACT_DATE.fullmatch(str(middle)):
            time_format = "%Y%m%d%H%M%S"[: len(str(middle)) - 2]
            or_unit = f", or --time-unit {unit} if it counts from 1970" if plausible else ""
            raise DataError(f"{middle} looks like a date; say --time-format {time_format}{or_unit}")
        if middle in _EXCEL_DAYS and (fractional or "dat" in heading.lower()):
            raise DataError(f"{middle} looks like a spreadsheet's day number; say --time-format {EXCEL}")
        if plausible and (fractional or unit != time_converter.precision):
            day = _days(np.array([middle // PER_SECOND[unit or ""]]))
            raise DataError(f"{middle} looks like {unit} since 1970 ({day}); say --time-unit {unit}")
        stated = _UNIT_IN_NAME.search(heading)
        if (
            fractional
            or unit not in (None, time_converter.precision)
            or (stated and (stated[1] or "s").lower() != time_converter.precision)
        ):
            raise DataError(
                f"times such as {middle} do not seem to be {time_converter.precision} since 1970;"
                " say what they count and from when, such as --time-unit s --time-origin START"
            )
    counted_in = time_converter.time_unit or time_converter.precision
    if abs(middle) // PER_SECOND[counted_in] >= 10**10:
        unit = unit_by_size(middle)
        advice = f"say --time-unit {unit}" if unit else "check --time and --time-unit"
        raise DataError(f"{middle} {counted_in} is beyond the range of the server; {advice}")


def _bounds(survey: Survey, middle: int) -> tuple[int, int] | None:
    """Where numbers that count from 1970 must lie, if they have more or fewer digits than most."""
    if (unit := unit_by_size(middle)) is None:
        return None
    least = 10 ** (len(str(middle)) - 1)
    alike = [each for each in survey.times.numbers if len(str(each.middle)) == len(str(middle))]
    low, high = min(each.low for each in alike), max(each.high for each in alike)
    # Real times gained a digit in September 2001, so a series may reach across that.
    reach = max(high - low, _YEAR * PER_SECOND[unit])
    return min(low - reach, least), min(max(high + reach, least * 10 - 1), 2**63 - 1)
