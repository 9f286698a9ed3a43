"""Settles how a file's times are read, and stops where they could be read in more than one way."""

import re
from dataclasses import dataclass
from datetime import datetime
from statistics import median_low

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_time import Form, Order
from iotpool.data.time import TimeConverter, parse_zone
from iotpool.errors import DataError
from iotpool.formats.times import EXCEL, ORDERS, Refusals, Ticks, TimeCells
from iotpool.importer.inference import ORDER_NAMES, date_order
from iotpool.importer.options import Options, in_option_terms
from iotpool.importer.survey import Survey

_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(([01]\d|2[0-3])([0-5]\d){0,2})?")
_EXCEL_DAYS = range(29_000, 73_000)  # 1979 to 2099
# More unreadable times than this, and than readable ones, are no slips.
_SLIPS = 20
_WORD = "(?<![A-Za-z])(?:{})(?![A-Za-z])"
_OFFSET_IN_NAME = re.compile(
    _WORD.format(r"(?i:UTC|GMT)(?:\s?([-+\u2212]\s?\d\d?(?::?\d\d)?)(?!\.?\d)|(?!\s?[-+\u2212]\s?\d))")
)
# Abbreviations mean different zones in different places, so these only show that the zone is not UTC.
_ZONE_HINT = re.compile(
    _WORD.format(
        r"(?:[ECMPAH]|AK|NZ|A[ECW])[SD]T|[CEW]ES?T|[BIJKL]ST|SGT|HKT|MES?Z|(?i:local)"
        r"|(?:Africa|America|Asia|Atlantic|Australia|Europe|Pacific)/\w+|(?:UTC|GMT)\s?[-+][\d.:]+"
    )
)
_UNIT_IN_NAME = re.compile(r"(?i)[(\[_ /](?:([mnu]?s)(?:ec)?|seconds?|min|h)[)\]]?$")


@dataclass(frozen=True)
class TimePlan:
    clock: TimeConverter
    order: Order | None
    #: The forms that are times in this file; a stray number among dates is not one.
    forms: tuple[Form, ...]
    description: str
    #: The tick from which numbers count.
    origin: int = 0

    def ticks(self, cells: TimeCells) -> tuple[Ticks, Refusals]:
        times, _ = cells.in_order(self.order)
        usual = np.isin(np.arange(len(Form)), self.forms)[times.forms]
        ticks, refusals = times.ticks(self.clock, usual)
        if self.origin:
            ticks[times.is_number()] += self.origin
        if not usual.all():
            refusals.append((np.flatnonzero(~usual), "the time is not written like the others"))
        return ticks, refusals


def plan_time(survey: Survey, clock: TimeConverter, options: Options, orders_of_like_files: int) -> TimePlan:
    assert survey.scanner is not None
    name = " ".join(survey.scanner.roles.time)
    _check_readable(survey, options, name)
    order = ORDERS.get(options.time_format or "") or date_order(survey, orders_of_like_files)
    try:
        return _plan(survey, _in_stated_zone(clock, options, name), options, order, name)
    except DataError as error:
        example = survey.first_time or survey.unreadable_time
        line = None if example is None else survey.line_of(example)
        raise survey.source.input.error(f"column {name!r}: {in_option_terms(error.args[0])}", line) from error


def _check_readable(survey: Survey, options: Options, name: str) -> None:
    example = survey.unreadable_time
    if example is None or not example.text:
        return
    # Under the wrong order of day and month, the few dates that can be read are all wrong.
    misfit = options.time_format and survey.time_forms[Form.UNREADABLE] > max(survey.rows, _SLIPS)
    if misfit or not survey.rows:
        problem = f"most times in {name!r} cannot" if survey.rows else f"no time in {name!r} can"
        remedy = "check --time-format" if options.time_format else "say --time-format, or --time"
        raise survey.source.input.error(
            f"{problem} be read, such as {example.text!r}; {remedy}", survey.line_of(example)
        )


def _in_stated_zone(clock: TimeConverter, options: Options, name: str) -> TimeConverter:
    """An offset in the column's name is that of all its times."""
    stated = _OFFSET_IN_NAME.search(name)
    if stated is None:
        return clock
    zone = (stated[1] or "UTC").replace(" ", "").replace("\u2212", "-")
    if options.zone and parse_zone(options.zone).utcoffset(None) != parse_zone(zone).utcoffset(None):
        raise DataError(f"its name says {stated[0]}, unlike --zone; leave that out, or correct the name")
    return TimeConverter(clock.precision, zone, clock.time_unit)


def _plan(survey: Survey, clock: TimeConverter, options: Options, order: Order | None, name: str) -> TimePlan:
    assert survey.scanner is not None
    units = dict(zip(survey.source.names, survey.source.units, strict=False))
    label = " ".join([name, *filter(None, map(units.get, survey.scanner.roles.time))])
    counts = survey.time_forms.tolist()
    numbers, dates = counts[Form.INTEGER] + counts[Form.FRACTION], sum(counts[Form.DATE :])
    forms: list[Form] = []
    parts = []
    if numbers > dates or (numbers and survey.source.iotdb):
        _check_numbers(survey, clock, label)
        forms += [Form.INTEGER, Form.FRACTION] if clock.time_unit else [Form.INTEGER]
        parts.append(f"{clock.time_unit or clock.precision} since {options.time_origin or 1970}")
    elif dates and options.time_origin:
        raise DataError("--time-origin is for times that are numbers, and these are dates")
    if dates >= numbers or survey.source.iotdb:
        forms += [Form.DATE, Form.LOCAL, Form.ZONED]
        parts += [options.time_format or (ORDER_NAMES[order] if order else "dates")] * bool(dates)
        parts += ["with offsets"] * bool(counts[Form.ZONED])
        if counts[Form.DATE] or counts[Form.LOCAL]:
            if clock.zone_id is None and (hint := _ZONE_HINT.search(label)):
                raise DataError(f"its header says {hint[0]}; name that zone or its offset with --zone")
            clock.instant(datetime(2000, 1, 15, 12))  # Refuses where the zone has to be named.
            parts.append(f"zone {clock.zone_id or 'UTC'}")
    origin = _origin(options.time_origin, clock) if options.time_origin else 0
    return TimePlan(clock, order, tuple(forms), ", ".join(parts), origin)


def _origin(text: str, clock: TimeConverter) -> int:
    times, certain = TimeCells.scan(pa.array([text], pa.string())).in_order(None)
    if times.forms[0] < Form.DATE or not certain[0]:
        raise DataError(f"--time-origin must be like 2024-01-31T14:05:09+01:00, not {text!r}")
    ticks, refusals = times.ticks(clock, certain)
    if refusals:
        raise DataError(f"--time-origin: {refusals[0][1]}")
    return int(ticks[0])


def _check_numbers(survey: Survey, clock: TimeConverter, name: str) -> None:
    """Refuses numbers that are probably not in the unit that they would be taken for."""
    typical = median_low(survey.time_numbers or [0])
    fractional = survey.time_forms[Form.FRACTION] * 10 > survey.time_forms[Form.INTEGER]
    if clock.time_unit is None:
        or_unit = f"or --time-unit {clock.precision} if it counts from 1970"
        if _COMPACT_DATE.fullmatch(str(typical)) and len(str(typical)) != 10:
            time_format = "%Y%m%d%H%M%S"[: len(str(typical)) - 2]
            raise DataError(f"{typical} looks like a date; say --time-format {time_format}, {or_unit}")
        if typical in _EXCEL_DAYS and (fractional or "dat" in name.lower()):
            raise DataError(
                f"{typical} looks like a spreadsheet's date; say --time-format {EXCEL}, {or_unit}"
            )
        stated = _UNIT_IN_NAME.search(name)
        if fractional or (stated and (stated[1] or "s").lower() != clock.precision):
            raise DataError(
                f"the times are not whole {clock.precision}; name their unit, such as --time-unit s,"
                " and with --time-origin their start if that is not 1970"
            )
    clock.tick(typical)
