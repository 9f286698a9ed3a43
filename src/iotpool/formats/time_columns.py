"""Finds the column of times, or the date and time that make one, by name and by content."""

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import pyarrow as pa

from iotpool._core.text.parse_time import Form
from iotpool.formats.arrays import Array
from iotpool.formats.times import TimeCells

_SAMPLE_ROWS = 100
_MAX_UNNAMED_CANDIDATES = 200
_NAMES = (
    (
        3,
        re.compile(
            r"time|timestamp|datetime|zeit|zeitstempel|zeitpunkt|horodatage|时间|时间戳|時間|時刻|日時"
        ),
    ),
    (2, re.compile(r"date|datum|fecha|日期|日付")),
    (
        1,
        re.compile(
            r"t|ts|dt|tstamp|epoch|unix|utc|when|day|hour|uhrzeit|heure|hora|.*time|time.*|.*date|date.*"
        ),
    ),
)
HOUR_NAME = re.compile(r"(?i)hour|hr|hh|stunde|heure|hora|ora|uur|hour[ _]?(of[ _]?day|ending|beginning)")
_MINUTE_NAME = re.compile(r"(?i)minute|minuto|mm")
_LIKE_CLOCK = re.compile(r"\D{0,5}\d\d?\s?[:h時时]\s?\d\d")
_DOTTED_CLOCK = re.compile(r"\d\d?\.\d\d\.\d\d")


@lru_cache(maxsize=1024)
def time_name_rank(name: str) -> int:
    """How surely a name means the time, from 0 to 3. Case, punctuation and a unit do not count."""
    letters = re.sub(r"[(\[][^)\]]*[)\]]\s*$|[\W_]", "", name.lower()) if len(name) < 40 else ""
    return next((rank for rank, pattern in _NAMES if pattern.fullmatch(letters)), 0)


def time_candidates(columns: Mapping[str, Array]) -> list[tuple[str, ...]]:
    """The best choices for the time, all equally good. Each is one column, or a date and a time."""
    ranks = {name: time_name_rank(name) for name in columns}
    names = [name for place, name in enumerate(columns) if ranks[name] or place < _MAX_UNNAMED_CANDIDATES]
    forms = {name: _form(columns[name][:_SAMPLE_ROWS]) for name in names if ranks[name]}
    # In most files a well-named column holds whole times, and the others need no look.
    if not any(ranks[name] == 3 and (form > Form.DATE or epoch) for name, (form, epoch) in forms.items()):
        forms = {name: forms.get(name) or _form(columns[name][:_SAMPLE_ROWS]) for name in names}
    dates = [name for name in forms if forms[name][0] == Form.DATE]
    scores: dict[tuple[str, ...], float] = {}
    for name, (form, this_century) in forms.items():
        others = [date for date in dates if date != name]
        dotted = form == Form.DATE and others and _DOTTED_CLOCK.fullmatch(str(columns[name][0]))
        if form == Form.CLOCK or dotted:
            scores |= {(date, name): ranks[date] + ranks[name] / 4 + 1 for date in others}
        elif form >= Form.DATE:
            scores[name,] = ranks[name] + (0.5 if form > Form.DATE else 0.25)
        elif this_century:
            scores[name,] = ranks[name] + 0.1
        elif ranks[name] > 1 or (ranks[name] and form >= Form.INTEGER and name.lower() in ("t", "ts")):
            scores[name,] = ranks[name] / 2 - 0.4 * (form == Form.UNREADABLE)
    if not scores:
        scores = {(name,): 0 for name in names if ranks[name] > 1}
    best = [choice for choice, score in scores.items() if score == max(scores.values())]
    if len(best) == 1 and len(best[0]) == 1 and best[0][0] in dates:
        return _beside_a_date(best[0][0], columns, forms)
    return best


def _beside_a_date(
    date: str, columns: Mapping[str, Array], forms: Mapping[str, tuple[Form, bool]]
) -> list[tuple[str, ...]]:
    """The choices where the best name has only dates. Another column may hold the time of day."""
    cells = columns[date][:_SAMPLE_ROWS].to_pylist()
    # A daily logger's TIMESTAMP is at midnight, and its other times are those of the day's extremes.
    states_midnight = time_name_rank(date) == 3 and ":" in str(cells[0])
    choices: list[tuple[str, ...]] = []
    for name, (form, this_century) in forms.items():
        is_number = form in (Form.INTEGER, Form.FRACTION)
        if form > Form.DATE or (this_century and time_name_rank(name)):
            choices += [] if states_midnight and len(set(cells)) == len(cells) else [(name,)]
        elif is_number and HOUR_NAME.fullmatch(name):
            choices.append((date, name, *filter(_MINUTE_NAME.fullmatch, columns)))
        elif is_number and time_name_rank(name) == 3:
            choices.append((date, name))
        elif form == Form.UNREADABLE and _LIKE_CLOCK.match(str(columns[name][0])):
            return [(date, name)]  # It is better to say that it cannot be read than to store at midnight.
    # If dates repeat, then by themselves they would put several rows at one time.
    return choices if choices and len(set(cells)) < len(cells) else [*choices, (date,)]


def _form(cells: Array) -> tuple[Form, bool]:
    """The form of most cells, and whether they are rising numbers that could count time since 1970."""
    if pa.types.is_nested(cells.type) or cells.type in (pa.binary(), pa.large_binary()):
        return Form.UNREADABLE, False
    times = TimeCells.scan(cells)
    counts = np.bincount(times.forms, minlength=len(Form))
    counts[Form.BLANK] = counts[Form.UNREADABLE] = 0
    form = Form(int(counts.argmax()))
    if counts.sum() * 2 < len(cells) - cells.null_count:
        return Form.UNREADABLE, False
    if form == Form.LOCAL and not (times.seconds[times.forms == int(form)] % 86_400).any():
        return Form.DATE, False
    numbers = times.seconds[times.is_number()].tolist()
    if form not in (Form.INTEGER, Form.FRACTION) or numbers != sorted(numbers):
        return form, False
    return form, any(10**9 * scale <= numbers[0] <= numbers[-1] < 22 * 10**8 * scale for scale in _SCALES)


_SCALES = (1, 10**3, 10**6, 10**9)
