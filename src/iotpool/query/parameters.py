"""Binds ``?`` parameters as literals.

The server's own prepared statements exist only in the table dialect of recent versions, and not for INSERT.
Both dialects escape a quote by doubling it, and give a backslash no meaning.
"""

import re
from collections.abc import Mapping, Sequence, Set, Sized
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import numpy as np

from iotpool._core.columns.values import is_null
from iotpool.data.names import is_unicode
from iotpool.data.time import ISO_TIME, TimeConverter
from iotpool.errors import DataError

# An unclosed quote or comment runs to the end, so no parameter after it is bound.
_QUOTED = r"""'[^']*+'?|"[^"]*+"?|`[^`]*+`?"""
_TREE_TOKENS = re.compile(rf"{_QUOTED}|\?")  # This dialect has no comments: "--" is two minus signs.
_TABLE_TOKENS = re.compile(rf"{_QUOTED}|\?|--[^\r\n]*+|/\*.*?(?:\*/|\Z)|\w++", re.S)
# Where ISO 8601 text is a time. The server takes no text there; anywhere else, text stays text.
_TIME, _OPERAND = r"""(?:\btime\b|"time")""", r"(?:\?|[\w:.+-]+)"
_TIME_PLACES = re.compile(
    rf"""{_TIME} \s* [<>=!]+ \s* \?
    | {_TIME} \s+ (?:not\s+)? (?: in \s* (?:\?|\([^()]*\)) | between \s+ {_OPERAND} \s+ and \s+ {_OPERAND} )
    | \? \s* [<>=!]+ \s* (?:\w+\.)? {_TIME}
    | \bgroup \s+ by \s* \( \s* [\[(] [\s\w:.+,?-]*""",
    re.IGNORECASE | re.VERBOSE,
)
# The tree dialect's INSERT starts each row with its time. The table dialect reads such text by itself.
_TREE_INSERT = re.compile(r"\s*insert\s[^(]*\(\s*time(?:stamp)?\s*,", re.IGNORECASE)
_ROW_START = re.compile(r"\(\s*\?")
_NANOSECONDS_IN = {"ms": 10**6, "us": 10**3, "ns": 1} | {
    unit: seconds * 10**9 for unit, seconds in {"W": 604800, "D": 86400, "h": 3600, "m": 60, "s": 1}.items()
}


def bind(sql: str, params: Sequence[Any], *, table_model: bool, time_converter: TimeConverter) -> str:
    if not isinstance(params, Sized) or isinstance(params, str | bytes | bytearray | Mapping | Set):
        raise TypeError(
            f"params must be a list or tuple with a value for each ?, not {type(params).__name__}"
        )
    if len(params) == 0:
        return sql
    marks, keywords = [], []
    for token in (_TABLE_TOKENS if table_model else _TREE_TOKENS).finditer(sql):
        if token[0] == "?":
            marks.append(token.start())
        elif not marks and token[0].isalpha():
            keywords.append(token[0].lower())
    if len(marks) != len(params):
        raise DataError(
            f"the statement has {len(marks)} ? outside quotes, but {len(params)} values were given"
        )

    # The table dialect compares a DATE only with a cast, and takes no cast among the values of an INSERT.
    cast_dates = table_model and not (keywords[:1] == ["insert"] and "values" in keywords)
    places = _ROW_START if not table_model and _TREE_INSERT.match(sql) else _TIME_PLACES
    times = {position for place in places.finditer(sql) for position in range(*place.span())}
    pieces, start = [], 0
    for number, (mark, value) in enumerate(zip(marks, params, strict=True), 1):
        try:
            literal = _literal(value, time_converter, cast_dates, mark in times)
        except DataError as error:
            raise DataError(f"parameter {number}: {error}") from error
        # The spaces keep a literal from fusing with its neighbour, as in 1-? with -1, or X? with text.
        pieces += [sql[start:mark], " ", literal, " "]
        start = mark + 1
    return "".join([*pieces, sql[start:]])


def _literal(value: Any, time_converter: TimeConverter, cast_dates: bool, is_time: bool) -> str:
    """Subclasses, such as enums, are spelled by their base type, whatever their own text is."""
    if is_null(value):
        return "null"
    if isinstance(value, np.datetime64) and np.datetime_data(value.dtype)[0] == "D":
        value = value.item()
    match value:
        case str():
            return (
                str(time_converter.instant(value)) if is_time and ISO_TIME.fullmatch(value) else _text(value)
            )
        case bool() | np.bool_():
            return "true" if value else "false"
        case datetime() | np.datetime64():
            return str(time_converter.instant(value))
        case date():
            day = f"'{date.isoformat(value)}'"
            return f"CAST({day} AS DATE)" if cast_dates else day
        case timedelta() | np.timedelta64():
            return _duration(value)
        case int() | np.integer():
            if not -(2**63) <= int(value) < 2**63:
                raise DataError("the integer does not fit in 64 bits")
            return str(int(value))
        case float() | np.floating():
            return repr(float(value)).replace("inf", "1e999")
        case Decimal() if value.is_finite():
            return Decimal.__str__(value)
        case bytes() | bytearray() | memoryview():
            return f"X'{memoryview(value).hex()}'"
        case list() | tuple() | set() | frozenset() | np.ndarray():
            if len(value) == 0:
                raise DataError("SQL has no empty list")
            return f"({', '.join(_literal(item, time_converter, cast_dates, is_time) for item in value)})"
    raise DataError(f"a {type(value).__name__} has no literal; pass text, a number, bytes, a date or a time")


def _text(value: str) -> str:
    if not is_unicode(value):
        raise DataError("the text holds a lone surrogate, which UTF-8 cannot carry")
    return "'" + str.replace(value, "'", "''") + "'"


def _duration(value: timedelta | np.timedelta64) -> str:
    if isinstance(value, timedelta):
        nanoseconds = timedelta.__floordiv__(value, timedelta(microseconds=1)) * 1000
        nanoseconds += getattr(value, "nanoseconds", 0)
    else:
        unit, step = np.datetime_data(value.dtype)
        if unit not in _NANOSECONDS_IN:
            raise DataError(f"a duration in the unit {unit!r} is no whole number of nanoseconds")
        nanoseconds = int(value.astype(np.int64)) * step * _NANOSECONDS_IN[unit]
    unit = next(unit for unit in ("ms", "us", "ns") if nanoseconds % _NANOSECONDS_IN[unit] == 0)
    return f"{nanoseconds // _NANOSECONDS_IN[unit]}{unit}"
