"""Chooses the column that holds the time, where the user has not named it.

A frame's columns have types, which say most of it. A file's are often text, and are judged by a sample.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from iotpool._core.text.parse_time import Form

HOUR_NAME = re.compile(r"(?i)(?:(hour|stunde|heure|hora)|hr|hh?|he|uhr|ora|uur)(?:[ _(\[].*|ending|ofday)?")

_MINUTE_NAME = re.compile(r"(?i)minute|minuto|mm")
_NAMES_BY_RANK = {
    3: "time|timestamp|datetime|zeit|zeitstempel|zeitpunkt|horodatage|时间|时间戳|時間|時刻|日時",
    2: "date|datum|fecha|日期|日付",
    1: "t|ts|dt|tstamp|epoch|unix|utc|when|day|hour|uhrzeit|heure|hora|.*time|time.*|.*date|date.*",
}
_LIKE_CLOCK = re.compile(r"[^-+\d]{0,5}\d\d?\s?[:h時时]\s?\d\d")
_DOTTED_CLOCK = re.compile(r"\d\d?\.\d\d\.\d\d")
# Beyond so many columns, only those with the name of a time are looked at.
_MAX_UNNAMED = 200


class Kind(Enum):
    """As much of a typed column as it takes to find its role."""

    DATETIME = auto()
    DATE = auto()
    ISO_TEXT = auto()
    PATH = auto()
    INTEGER = auto()
    OTHER = auto()


def typed_candidates(
    names: Sequence[str], kind: Callable[[str], Kind], index: Sequence[str] = (), usual_name: str = "time"
) -> list[str]:
    """The best choices among typed columns, all equally good. ``index`` names those that are an index."""

    def called(word: str) -> list[str]:
        return [name for name in names if name.lower() == word]

    def holding(wanted: Kind) -> list[str]:
        return [name for name in names if kind(name) is wanted]

    time_index = [name for name in index if kind(name) in (Kind.DATETIME, Kind.DATE)]
    if len(time_index) == 1:
        return time_index
    return (
        called(usual_name)
        or called("time")
        or called("timestamp")
        or time_index
        or [name for name in called("ts") if kind(name) is Kind.DATETIME]
        or holding(Kind.DATETIME) + called("ts")
        or holding(Kind.DATE)
        or holding(Kind.ISO_TEXT)
    )


class Sample(NamedTuple):
    """What the first cells of a column look like as times."""

    #: The form of most cells. Times that are all at midnight count as dates.
    form: Form
    first: str = ""
    #: Whether they are rising numbers that could count time since 1970.
    is_epoch: bool = False
    repeats: bool = False
    #: Whether they are numbers from 0 to 24.
    could_be_hours: bool = False


@lru_cache(maxsize=1024)
def time_name_rank(name: str) -> int:
    """How surely a name means the time, from 0 to 3. Case, punctuation and a unit do not count."""
    letters = re.sub(r"[(\[][^)\]]*[)\]]\s*$|[\W_]", "", name.lower()) if len(name) < 40 else ""
    return next((rank for rank, names in _NAMES_BY_RANK.items() if re.fullmatch(names, letters)), 0)


def text_candidates(names: Sequence[str], sample: Callable[[str], Sample]) -> list[tuple[str, ...]]:
    """The best choices in a file, all equally good. Each is one column, or a date and its time of day."""
    ranks = {name: time_name_rank(name) for name in names}
    samples = {name: sample(name) for name in names if ranks[name]}
    # In most files a well-named column holds whole times, and the others need no look.
    if not any(
        ranks[name] == 3 and (each.form > Form.DATE or each.is_epoch) for name, each in samples.items()
    ):
        samples = {name: samples.get(name) or sample(name) for name in names[:_MAX_UNNAMED]} | samples
    dates = [name for name in samples if samples[name].form == Form.DATE]
    # The name counts most. Among equal names: a date with a time of day, a time, a date, a number.
    scores: dict[tuple[str, ...], float] = {}
    for name, (form, first, is_epoch, *_) in samples.items():
        others = [date for date in dates if date != name]
        if form == Form.CLOCK or (form == Form.DATE and others and _DOTTED_CLOCK.fullmatch(first)):
            scores |= {(date, name): ranks[date] + ranks[name] / 4 + 1 for date in others}
        elif form >= Form.DATE:
            scores[name,] = ranks[name] + (0.5 if form > Form.DATE else 0.25)
        elif is_epoch:
            scores[name,] = ranks[name] + 0.1
        elif ranks[name] > 1 or (form >= Form.INTEGER and name.lower() in ("t", "ts")):
            scores[name,] = ranks[name] / 2 - (0.4 if form == Form.UNREADABLE else 0)
    scores = scores or {(name,): 0 for name in names if ranks[name] > 1}
    best = [choice for choice, score in scores.items() if score == max(scores.values())]
    if len(best) == 1 and len(best[0]) == 1 and best[0][0] in dates:
        return _choices_beside(best[0][0], samples)
    return best


def _choices_beside(date: str, samples: Mapping[str, Sample]) -> list[tuple[str, ...]]:
    """The choices where the best name has only dates, and another column may hold the time of day."""
    own = samples[date]
    # A daily logger's TIMESTAMP is at midnight, and its other times are those of the day's extremes.
    is_daily = time_name_rank(date) == 3 and ":" in own.first and not own.repeats
    choices: list[tuple[str, ...]] = []
    for name, (form, first, is_epoch, _, could_be_hours) in samples.items():
        if form > Form.DATE or (is_epoch and time_name_rank(name)):
            choices += [] if is_daily else [(name,)]
        elif could_be_hours and (hour := HOUR_NAME.fullmatch(name)):
            choices.append((date, name, *filter(_MINUTE_NAME.fullmatch, samples)))
            # The date alone would put several rows at one time. A short name may be a height or a humidity.
            if own.repeats and hour[1]:
                return choices[-1:]
        elif form in (Form.INTEGER, Form.FRACTION) and time_name_rank(name) == 3:
            choices.append((date, name))
        elif form == Form.UNREADABLE and (_LIKE_CLOCK.match(first) or time_name_rank(name) == 3):
            return [(date, name)]  # It is better to say that it cannot be read than to store at midnight.
    return [*choices, (date,)]
