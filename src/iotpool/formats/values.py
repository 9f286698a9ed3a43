"""The rules for values, times and JSON objects that files and messages share."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_number import Kind
from iotpool._core.text.parse_time import Form
from iotpool.data.time import TimeConverter
from iotpool.data.time_column import time_name_rank
from iotpool.formats.cells import Cells, NullWords
from iotpool.formats.source import MAX_COLUMNS
from iotpool.formats.times import TIME_FAULTS, Ticks, TimeCells, unit_by_size

Value = bool | int | float | str | None

#: Of one JSON object. It is decoded whole, which takes about 150 bytes for each.
MAX_VALUES = 2_000_000

_MAX_NESTED_NAME = 1000
_FRACTIONS = (Kind.UNMARKED, Kind.POINT, Kind.POINT_OR_GROUP)


def read_values(texts: Sequence[str], nulls: NullWords | None = None) -> list[Value]:
    """What each text stands for by itself, with None for a word that means a missing value.

    Text stays text where a number would change it (``007``) or could mean two things (``1,234``).
    """
    cells = Cells.scan(pa.array(texts, pa.string()))
    if nulls is not None:
        cells.blank(nulls)
    values = np.array(texts, object)
    values[cells.among([Kind.EMPTY, Kind.MISSING])] = None
    for kinds, numbers in (
        ([Kind.BOOLEAN], cells.values != 0),
        ([Kind.INTEGER, Kind.BIG], cells.values),
        (_FRACTIONS, cells.values.view(np.float64)),
    ):
        found = cells.among(kinds)
        values[found] = numbers[found]
    return list(values)


def read_times(
    times: Sequence[str | int | float], converter: TimeConverter, time_format: str | None = None
) -> tuple[Ticks, dict[int, str]]:
    """The ticks of texts or numbers, and by their place the reasons for those that have none.

    A number counts the converter's ``time_unit`` or, without one, the unit that its size shows.
    """
    cells = TimeCells.scan(pa.array(map(str, times), pa.string()), time_format)
    cells, certain = cells.in_order(None)
    reasons = {row: TIME_FAULTS[cells.forms[row]] for row in np.flatnonzero(cells.forms < Form.INTEGER)}
    for row in np.flatnonzero(~certain):
        reasons[row] = "day and month could be swapped; say --time-format day-first or month-first"
    units = np.full(len(times), converter.time_unit or converter.precision, object)
    if converter.time_unit is None:
        for row in np.flatnonzero(cells.is_number()):
            units[row] = unit_by_size(int(cells.seconds[row]))
            if units[row] is None:
                reasons[row] = "the time is not a date of this century in any unit; say --time-unit"
    ticks = np.zeros(len(times), np.int64)
    for unit in set(units) - {None}:
        wanted = (units == unit) & certain & (cells.forms >= Form.INTEGER)
        found, refusals = cells.ticks(converter.with_unit(unit), wanted)
        ticks[wanted] = found[wanted]
        reasons |= {row: reason for rows, reason in refusals for row in rows}
    return ticks, {int(row): reason for row, reason in reasons.items()}


def flattened(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Names the leaves of JSON: ``{"gps": {"lat": 1}, "axes": [2]}`` has ``gps.lat`` and ``axes.0``."""
    if not isinstance(value, dict | list):
        yield name, value
        return
    if len(name) > _MAX_NESTED_NAME:  # Every leaf would repeat it.
        raise ValueError(f"the name of a nested key is longer than {_MAX_NESTED_NAME:,} characters")
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from flattened(inner, f"{name}.{key}" if name else str(key))


def rows_in(value: dict[str, Any], time_names: Sequence[str] = ()) -> list[dict[str, Any]]:
    """A JSON object as one flat row, or as one for each reading if it lists readings with their own times.

    Such lists are emptied. Raises `ValueError` if two leaves would have one name, or past a limit.
    """
    if not any(isinstance(inner, dict | list) for inner in value.values()):
        return [value]

    def rank(keys: Iterable[str]) -> int:
        return max((key in time_names if time_names else time_name_rank(key) for key in keys), default=0)

    readings = []
    for objects in _lists_of_objects(value):
        if rank(objects[0]) >= max(rank(value), 1):
            readings += objects
            objects.clear()
    shared = distinct_keys(islice(flattened(value), MAX_COLUMNS + 1))
    rows = [row for reading in readings for row in rows_in(reading, time_names)]
    if len(shared) * len(rows) > MAX_VALUES:
        raise ValueError(f"its readings would repeat more than {MAX_VALUES:,} values")
    # A reading's own key keeps its name, as the first of two columns with one name does.
    return [{f"{key}_2" if key in row else key: shared[key] for key in shared} | row for row in rows] or [
        shared
    ]


def distinct_keys(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    pairs = list(pairs)
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key is repeated")
    return row


def _lists_of_objects(value: dict[str, Any]) -> Iterator[list[dict[str, Any]]]:
    for inner in value.values():
        if isinstance(inner, dict):
            yield from _lists_of_objects(inner)
        elif isinstance(inner, list) and inner and all(isinstance(each, dict) for each in inner):
            yield inner
