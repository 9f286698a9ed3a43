"""Finds the row of column names among titles, export details and units."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from iotpool._core.text.parse_number import MISSING_WORDS
from iotpool.formats.time_columns import time_name_rank

SAMPLE_ROWS = 500

_TIME = re.compile(r"(\w+,? )?\w{1,9}([-/. ])\w{1,9},?\2\d{2,4}($|[T_, ]+\d)|\d\d?:\d\d|\d{8}T\d")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$")
_UNIT = re.compile(r"[\[(].*[\])]$|°|%$|deg ?[CF]?$|\w{1,3}/\w{1,3}$|(m?s|sec|k?W|m?[AV]|m?bar|[hk]?Pa|Hz)$")
_NO_UNITS = {*MISSING_WORDS, "1"} - {"-"}
_WRAP = re.compile(r"\s*[\t\r\n]\s*")
_END_OF_PREAMBLE = re.compile(r"(?i)\*+end_of_header\*+|\[data\]")
# LabVIEW and HOBO end a row early when these columns have nothing to say.
_REMARK = re.compile(r"(?i)comment|remark|event|coupler|host conn|stopped|end of file|button|(bad|good) batt")
_MAX_OPTIONAL = 16

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    """``row`` and ``body`` are the places of the names and of the first row after any units."""

    row: int
    body: int
    names: tuple[str, ...]
    #: The first row of units, if there is one.
    units: Row
    max_width: int
    #: How many cells a row may leave out at its end.
    optional: int
    score: tuple[float, ...]
    #: Whether it has a time and data below, nearly all of which fits it, and no other row could beat it.
    likely: bool
    fits: bool
    certain: bool


def find_header(rows: Sequence[Row], time_names: Sequence[str], forced: int | None = None) -> Header | None:
    """The likeliest header of the first rows of a file, none of which is blank."""
    start = _after_preamble(rows) if forced is None else 0
    anchor, is_data = _data_rows(rows[start:])
    is_data = [False] * start + is_data
    possible = [] if forced is None or not any(rows[forced]) else [forced]
    for index, row in enumerate(rows[start:] if forced is None else (), start):
        if is_data[index] and possible:
            break
        if not is_data[index] and _width(row) > 1 and not any(map(_TIME.match, row)):
            possible.append(index)
    headers = [_header_at(index, rows, anchor, is_data, time_names) for index in possible]
    return max(headers, key=lambda header: header.score, default=None)


def _after_preamble(rows: Sequence[Row]) -> int:
    """The row after the last marker, such as LabVIEW's ***End_of_Header***, that is above all data."""
    above = takewhile(lambda row: not (_NUMBER.match(row[0]) or _TIME.match(row[0])), rows)
    return max((index for index, row in enumerate(above, 1) if _END_OF_PREAMBLE.fullmatch(row[0])), default=0)


def _width(row: Row) -> int:
    """The cells of a row, without empty ones at its end."""
    width = len(row)
    while width and not row[width - 1]:
        width -= 1
    return width


def _data_rows(rows: Sequence[Row]) -> tuple[int, list[bool]]:
    """The column where the last rows have their time, or else their first number, and which rows do too."""
    votes: Counter[tuple[int, re.Pattern[str]]] = Counter()
    for row in reversed(rows[-20:]):
        for shape, weight in ((_TIME, 3), (_NUMBER, 1)):
            column = next((index for index, cell in enumerate(row[:50]) if shape.match(cell)), None)
            if column is not None:
                votes[column, shape] += weight * (2 if column == 0 else 1)
                break
    if not votes:
        return 0, [False] * len(rows)
    column, shape = votes.most_common(1)[0][0]
    return column, [column < len(row) and shape.match(row[column]) is not None for row in rows]


def _header_at(
    index: int, rows: Sequence[Row], anchor: int, is_data: list[bool], time_names: Sequence[str]
) -> Header:
    names = [_WRAP.sub(" ", name) for name in rows[index]]
    names[0] = re.sub(r"^#+\s*(?=\S)", "", names[0])  # NumPy writes its header as a comment.
    data = [rows[place] for place in range(index + 1, len(rows)) if is_data[place]][:20]
    if data and all(len(row) == len(names) + 1 and row[0].isdigit() for row in data) and _counts_up(data):
        names.insert(0, "")  # R leaves the row numbers out of its header.
    width = _width(names)
    usual = Counter(len(row) for row in data if _width(row) <= width).most_common(1)
    max_width = max(len(names), usual[0][0] if usual else 0)
    optional = _optional_cells(names[:width], data)
    fitting = sum(_width(row) <= width <= len(row) + optional for row in data) / max(len(data), 1)
    named = {name for name in names if name}
    rank = 4 if named & set(time_names) else max(map(time_name_rank, named), default=0)
    score = (
        fitting > 0 or not data,
        rank,
        round(fitting, 1),
        -sum(_NUMBER.match(name) is not None for name in named) / max(len(named), 1),
        len(named),
        -sum(_UNIT.match(name) is not None for name in named),
        index,
    )
    body = index + 1
    while data and not is_data[body] and body < index + 4 and _is_units(rows[body], anchor, data):
        body += 1
    likely = bool(rank or _TIME.match(data[0][anchor])) if data else False
    fits = fitting > 0.8 and width > 1
    units = rows[index + 1] if body > index + 1 else ()
    return Header(
        index, body, tuple(names[:width]), units, max_width, optional, score, likely, fits, fits and rank > 1
    )


def _optional_cells(names: Row, data: list[Row]) -> int:
    """The columns of remarks at the end, if most rows leave out some of them."""
    count = 0
    while count < min(len(names) - 2, _MAX_OPTIONAL) and _REMARK.match(names[-1 - count]):
        count += 1
    short = sum(len(names) - count <= len(row) < len(names) for row in data)
    return count if short * 2 > len(data) else 0


def _counts_up(data: list[Row]) -> bool:
    return [int(row[0]) for row in data] == list(range(1, len(data) + 1)) and any(row[-1] for row in data)


def _is_units(row: Row, anchor: int, data: list[Row]) -> bool:
    """Whether a row has no value of its own, and words over a column of numbers."""
    if any(_TIME.match(cell) or (_NUMBER.match(cell) and cell != "1") for cell in row):
        return False
    words = [index for index, cell in enumerate(row) if cell and cell.lower() not in _NO_UNITS]
    if words == [anchor]:
        return _UNIT.match(row[anchor]) is not None
    others = (index for index in words if index != anchor)
    return any(index < len(below) and _NUMBER.match(below[index]) for index in others for below in data)
