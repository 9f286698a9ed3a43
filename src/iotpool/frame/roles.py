"""Decides which column of a frame is the time, which name devices, and which are fields."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from iotpool.data.names import backquote, split_series
from iotpool.data.time_column import Kind, typed_candidates
from iotpool.data.types import Types
from iotpool.errors import DataError
from iotpool.frame.inputs import Frame, label_name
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
    time_unit: str | None = None
    aligned: bool = True

    def __post_init__(self) -> None:
        self.tags, self.attributes = _labels(self.tags), _labels(self.attributes)
        if self.pivot is not None and (not isinstance(self.pivot, tuple | list) or len(self.pivot) != 2):
            raise TypeError("pivot must be a pair: the column of names and the column of values")


@dataclass(slots=True)
class Roles:
    """The number of the column for each role. ``tags``, ``attributes`` and ``fields`` have them by name."""

    time: int
    time_name: str
    tags: dict[str, int] = field(default_factory=dict)
    attributes: dict[str, int] = field(default_factory=dict)
    fields: dict[str, int] = field(default_factory=dict)
    """Under a pivot, the column of names and then that of values."""
    device: int | None = None
    """A column of full device paths."""
    dropped_devices: list[str] = field(default_factory=list)
    """The devices of full paths that were cut down to field names, for a table."""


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
    roles = Roles(time, time_name, tags, attributes, free, device)
    if table is not None:
        for existing, role in ((table.tags, tags), (table.attributes, attributes)):
            for name in [name for name in free if name.lower() in existing] if existing else ():
                role[name] = free.pop(name)
    for name, mark in frame.marked_roles().items():
        if name in free and not (table and name.lower() in table.types):
            if mark == "tag" and not layout.tags:
                tags[name] = free.pop(name)
            elif mark == "attribute" and table is not None and not layout.attributes:
                attributes[name] = free.pop(name)
    if time_name == "Time" or (layout.target is None and "Device" in free):
        _read_as_tree_result(frame, roles, layout, table)
    if pivot:
        for name in roles.fields:
            raise DataError(
                "a pivot has no place for it; drop it, or name it in tags= or attributes=", column=name
            )
        roles.fields = pivot
    return roles


def _read_as_tree_result(frame: Frame, roles: Roles, layout: Layout, table: Series | None) -> None:
    """A tree query calls its time Time, spells names as SQL does, and gives full paths or a column Device."""
    fields = roles.fields
    if "Device" in fields and roles.device is None:
        if layout.target is None or (
            table is None and not roles.tags and frame.kind(fields["Device"]) is Kind.PATH
        ):
            roles.device = fields.pop("Device")
        elif table and "device" not in table.types and frame.kind(fields["Device"]) is Kind.PATH:
            roles.tags["Device"] = fields.pop("Device")
    roles.fields = {}
    for label, number in fields.items():
        name = _unquoted(label)
        if table is not None and label.startswith("root.") and label.lower() not in table.types:
            device, name = split_series(label)
            roles.dropped_devices.append(device)
        roles.fields[label if name != label and (name in fields or name in roles.fields) else name] = number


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


def _unquoted(name: str) -> str:
    raw = name[1:-1].replace("``", "`")
    return raw if backquote(raw) == name and raw else name


def _labels(given: Any) -> tuple[Hashable, ...]:
    if given is None or type(given) is tuple:
        return given or ()
    if isinstance(given, set | frozenset):
        raise TypeError("tags and attributes need an order: give a list, not a set")
    if isinstance(given, Mapping):
        raise TypeError("tags and attributes name columns; make a column of a constant with assign()")
    return (given,) if isinstance(given, str) or not isinstance(given, Iterable) else tuple(given)


def _evident_time(frame: Frame, free: dict[str, int], usual_name: str) -> tuple[str, int]:
    first_level = frame.first_level
    index = [name for name, number in free.items() if number >= first_level]
    found = typed_candidates(list(free), lambda name: frame.kind(free[name]), index, usual_name)
    if len(found) == 1:
        return found[0], free[found[0]]
    if found:
        raise DataError(f"any of {_few(found)} could be the time; say which with time=")
    raise DataError(
        f"there is no time index, and none of {_few(list(free))} is evidently the time;"
        " name the column or index level with time="
    )


def _few(names: Any) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + (", ..." if len(names) > _SHOWN else "")
