"""Decides which column of a frame is the time, which name devices, and which are fields."""

from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from iotpool.data.names import backquote
from iotpool.data.types import Types
from iotpool.errors import DataError
from iotpool.frame.base import Frame, Kind, label_name
from iotpool.schema.cache import Series

_SHOWN = 12
_TIMES = (Kind.DATETIME, Kind.DATE)


@dataclass(slots=True)
class Layout:
    """What the user said about a frame."""

    target: str | None = None
    time: Any = None
    tags: Any = ()
    attributes: Any = ()
    pivot: tuple[Any, Any] | None = None
    device: Any = None
    """A column of full device paths."""
    types: Types | None = None

    def __post_init__(self) -> None:
        self.tags, self.attributes = _labels(self.tags), _labels(self.attributes)
        if self.pivot is not None and (not isinstance(self.pivot, tuple | list) or len(self.pivot) != 2):
            raise TypeError("pivot must be a pair: the column of names and the column of values")


@dataclass(slots=True)
class Roles:
    """Column numbers. ``tags``, ``attributes`` and ``fields`` have them by name."""

    time: int
    time_name: str
    tags: dict[str, int] = field(default_factory=dict)
    attributes: dict[str, int] = field(default_factory=dict)
    fields: dict[str, int] = field(default_factory=dict)
    """Under a pivot, the column of names and then that of values."""
    device: int | None = None


def assign_roles(frame: Frame, layout: Layout, table: Series | None) -> Roles:
    """``table`` is the existing table, whose tags and attributes need not be named again."""
    free = _by_name(frame)
    known = tuple(free)

    def claim(label: Hashable, option: str) -> tuple[str, int]:
        name = label_name(label)
        if name not in free:
            problem = (
                "it is given two roles" if name in known else f"there is no such column among {_few(known)}"
            )
            raise DataError(f"{option}= names it, but {problem}", column=name)
        return name, free.pop(name)

    given = None if layout.time is None else claim(layout.time, "time")
    tags = dict([claim(label, "tags") for label in layout.tags])
    attributes = dict([claim(label, "attributes") for label in layout.attributes])
    pivot = dict([claim(label, "pivot") for label in layout.pivot or ()])
    device = None if layout.device is None else claim(layout.device, "device")[1]
    time_name, time = given or _evident_time(frame, free, table.time if table else "time")
    free.pop(time_name, None)
    _drop_unnamed_levels(frame, free)
    if table is None and layout.target is None and device is None and "Device" in free:
        # The result of ALIGN BY DEVICE, which spells its fields as SQL does.
        device = free.pop("Device")
        free = {_unquoted(name, free): number for name, number in free.items()}
    if table is not None:
        for existing, role in ((table.tags, tags), (table.attributes, attributes)):
            for name in [name for name in free if name.lower() in existing] if existing else ():
                role[name] = free.pop(name)
    if pivot and free:
        raise DataError(
            "a pivot has no place for it; drop it, or name it in tags= or attributes=",
            column=next(iter(free)),
        )
    return Roles(time, time_name, tags, attributes, pivot or free, device)


def _by_name(frame: Frame) -> dict[str, int]:
    """Every column, and the levels of the index that are not also columns."""
    columns = frame.first_level
    numbers: dict[str, int] = {}
    for number, label in enumerate(frame.labels):
        if label is None and number >= columns:  # It gets the name that reset_index would give it.
            label = "index" if frame.levels == 1 and "index" not in numbers else f"level_{number - columns}"
            while label in numbers:
                label += "_"
        first = numbers.setdefault(name := label_name(label), number)
        if first != number and (number < columns or first >= columns):
            raise DataError("two columns have this name; rename one", column=name)
    return numbers


def _drop_unnamed_levels(frame: Frame, free: dict[str, int]) -> None:
    """Row numbers and a spare time index may go. Any other level could be what tells devices apart."""
    for name, number in list(free.items())[::-1][: frame.levels]:
        if number >= frame.first_level and frame.labels[number] is None:
            kind = frame.kind(free.pop(name))
            numbers_rows = kind is Kind.INTEGER and number == len(frame.labels) - 1
            if not numbers_rows and not (kind in _TIMES and frame.levels == 1):
                raise DataError(
                    "this unnamed level of the index has no role; give it in tags=, or drop it with"
                    " reset_index(drop=True) or droplevel()",
                    column=name,
                )


def _unquoted(name: str, others: Container[str]) -> str:
    raw = name[1:-1].replace("``", "`")
    return raw if backquote(raw) == name and raw not in others else name


def _labels(given: Any) -> tuple[Hashable, ...]:
    if given is None:
        return ()
    if isinstance(given, set | frozenset):
        raise TypeError("tags and attributes need an order: give a list, not a set")
    if isinstance(given, Mapping):
        raise TypeError("tags and attributes name columns; make a column of a constant with assign()")
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)


def _evident_time(frame: Frame, free: dict[str, int], usual_name: str) -> tuple[str, int]:
    """A time index, a column called time or as the table calls it, or the only column of datetimes."""
    first_level = frame.first_level
    levels = [item for item in free.items() if item[1] >= first_level and frame.kind(item[1]) in _TIMES]
    if len(levels) == 1:
        return levels[0]

    def called(word: str) -> list[tuple[str, int]]:
        return [item for item in free.items() if item[0].lower() == word]

    def holding(kind: Kind) -> list[tuple[str, int]]:
        return [item for item in free.items() if frame.kind(item[1]) is kind]

    found = (
        called(usual_name)
        or called("time")
        or called("timestamp")
        or levels
        or [item for item in called("ts") if frame.kind(item[1]) is Kind.DATETIME]
        or holding(Kind.DATETIME) + called("ts")
        or holding(Kind.DATE)
    )
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"any of {_few([name for name, _ in found])} could be the time; say which with time=")
    raise DataError(
        f"there is no time index, and none of {_few(list(free))} is evidently the time;"
        " name the column or index level with time="
    )


def _few(names: Any) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
