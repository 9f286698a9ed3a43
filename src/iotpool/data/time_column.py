"""Chooses the column that holds the time, where the user has not named it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto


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
