"""Settles the hour that a zone repeats when its clocks go back, by the order of each device's rows."""

from bisect import bisect_left
from collections import defaultdict
from datetime import datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from iotpool._core.text.parse_time import Order
from iotpool.data.time import TimeConverter
from iotpool.formats.arrays import Rows
from iotpool.importer.scan import Scan

_YEAR, _WEEK = 31_556_952, 604_800
_LAST_YEAR = 130
# If no zone is named, the rules of these show whether the times are local after all.
_COMMON_ZONES = ("Europe/London", "Europe/Berlin", "Europe/Athens", "America/New_York", "Australia/Sydney")
_ROW = np.dtype(
    [(name, np.int64) for name in ("piece", "row", "place", "device", "seconds", "hour", "before", "after")]
)


class Offsets(NamedTuple):
    """Rows of a scan, and for each the offset from UTC in seconds."""

    rows: Rows
    seconds: NDArray[np.int64]


class RepeatedHours:
    """Gathers the rows of one file whose local time happened twice, and then says which time each was.

    A device's rows settle it if they pass through the hour once, go back, and pass through it again.
    """

    def __init__(self, time_converter: TimeConverter) -> None:
        self._zone = time_converter.zone if time_converter.zone_id else None
        self._is_needed = self._zone is None or isinstance(self._zone, ZoneInfo)
        # The order of day and month is not known yet, so rows are gathered for each that is possible.
        self._found: dict[Order, list[NDArray[np.void]]] = defaultdict(list)
        self._devices: dict[tuple[object, ...], int] = {}
        self._rows = self._forward = self._backward = 0
        self._last_time: int | None = None

    def add(self, piece: int, scan: Scan) -> None:
        if not self._is_needed or not (local := scan.times.is_local()).any():
            return
        for count, order in enumerate(scan.times.possible_orders()):
            seconds = scan.times.in_order(order)[0].seconds
            if count == 0:
                steps = np.diff(seconds, prepend=seconds[0] if self._last_time is None else self._last_time)
                self._forward += int(np.count_nonzero(steps > 0))
                self._backward += int(np.count_nonzero(steps < 0))
                self._last_time = int(seconds[-1])
            hours = self._hours_between(int(seconds.min()), int(seconds.max()))
            if len(hours):
                hour_of_row = hours[:, 0].searchsorted(seconds, "right") - 1
                rows = np.flatnonzero(local & (hour_of_row >= 0) & (seconds < hours[hour_of_row, 1]))
                starts, _, before, after = hours[hour_of_row[rows]].T
                columns: list[Any] = [
                    np.full(len(rows), piece),
                    rows,
                    self._rows + rows,
                    self._devices_of(scan, rows),
                ]
                found = np.rec.fromarrays([*columns, seconds[rows], starts, before, after], dtype=_ROW)
                for each in (Order.DAY, Order.MONTH, Order.YEAR) if scan.times.text is None else [order]:
                    self._found[each].append(found)
        self._rows += len(scan.rows)

    def settle(self, order: Order | None) -> dict[int, Offsets]:
        """By piece, the rows that their order settles. With no zone, any shows that one is needed."""
        found = np.concatenate([np.empty(0, _ROW), *self._found[order or Order.DAY]])
        if not len(found) or self._forward == self._backward:
            return {}
        found = found[np.lexsort((found["place"], found["hour"], found["device"]))]
        if self._backward > self._forward:  # The newest row comes first.
            found = found[::-1]
        starts = np.flatnonzero(np.diff(found["device"]) | np.diff(found["hour"])) + 1
        settled, offsets, turns = [], [], 0
        for rows in np.split(found, starts):
            steps = np.diff(rows["seconds"])
            back = np.flatnonzero(steps <= 0)
            # One time twice is the clock change in hourly data, and elsewhere a row that was copied.
            if len(back) != 1 or (steps[back[0]] == 0 and len(rows) > 2):
                continue
            if len(self._devices) == 0 and np.ptp(rows["place"]) >= len(rows):
                continue
            turns += int(steps[back[0]] < 0)
            settled.append(rows)
            offsets.append(np.where(np.arange(len(rows)) <= back[0], rows["before"], rows["after"]))
        along, against = sorted((self._forward, self._backward), reverse=True)
        if not settled or (against - turns) * 3 > along:
            return {}
        rows, seconds = np.concatenate(settled), np.concatenate(offsets)
        by_piece = ((piece, rows["piece"] == piece) for piece in np.unique(rows["piece"]).tolist())
        return {piece: Offsets(rows["row"][own], seconds[own]) for piece, own in by_piece}

    def _hours_between(self, first: int, last: int) -> NDArray[np.int64]:
        years = range(max(first // _YEAR - 1, 0), min(last // _YEAR + 2, _LAST_YEAR))
        zones = [self._zone] if self._zone else map(ZoneInfo, _COMMON_ZONES)
        hours = (hour for zone in zones for year in years for hour in _repeated_hours(zone, year))
        return np.array(sorted(hour for hour in hours if hour[0] <= last and first < hour[1]), np.int64)

    def _devices_of(self, scan: Scan, rows: Rows) -> list[int]:
        """A number for each row's device, or with ``--pivot`` its series."""
        columns = [
            [values[number] for number in numbers[rows].tolist()]
            for values, numbers in ((scan.keys, scan.key_of_row), (scan.names, scan.name_of_row))
            if numbers is not None
        ]
        numbers = [self._devices.setdefault(key, len(self._devices)) for key in zip(*columns, strict=True)]
        return numbers or [0] * len(rows)


@lru_cache(maxsize=4096)
def _repeated_hours(zone: tzinfo, years_since_1970: int) -> list[tuple[int, int, int, int]]:
    """The start and end of each in local seconds, and the offsets from UTC before and after the change."""

    def offset(moment: int) -> int:
        return (datetime.fromtimestamp(moment, zone).utcoffset() or timedelta()) // timedelta(seconds=1)

    hours = []
    start = years_since_1970 * _YEAR
    for week in range(start, start + _YEAR, _WEEK):
        moments = range(week, min(week + _WEEK, start + _YEAR) + 1)
        before, after = offset(moments[0]), offset(moments[-1])
        if after < before:
            change = moments[bisect_left(moments, -after, key=lambda moment: -offset(moment))]
            hours.append((change + after, change + before, before, after))
    return hours
