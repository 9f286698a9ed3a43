"""Turns a target and tag values into a device."""

import datetime
import numbers
import threading
import uuid
from collections.abc import Iterable, Mapping
from decimal import Decimal

import numpy as np

from iotpool._core.columns.values import is_null
from iotpool.data.names import device_path, tree_node
from iotpool.errors import DataError

_MAX_TARGETS = 100_000


def label_text(value: object, column: str) -> str | None:
    """The text of a tag or attribute value."""
    if isinstance(value, str):
        return str.__str__(value)
    if type(value) is int:
        return str(value)
    if is_null(value):
        return None
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Decimal) and Decimal(repr(float(value))) == value:
        value = float(value)  # as in a column of decimals
    # One missing cell turns pandas' integers into floats, which must not rename their devices.
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, numbers.Number | datetime.date | uuid.UUID):
        return str(value)
    raise DataError(f"a tag or attribute must be text, not {type(value).__name__}", column=column)


def tag_path(path: str, names: Iterable[str], values: Iterable[object]) -> str:
    """A canonical path with a further node for each tag value."""
    for name, value in zip(names, values, strict=True):
        text = label_text(value, name)
        if text is None:
            raise DataError("a tag cannot be null in the tree model; fill it in", column=name)
        try:
            path += "." + tree_node(text)
        except DataError as error:
            error.column = name
            raise
    return path


def refuse_attributes(attributes: Iterable[str] | None) -> None:
    for name in attributes or ():
        raise DataError("only the table model has attributes; write it as a field", column=name)


class TagOrder:
    """Remembers the order in which each tree target's tags were first given."""

    def __init__(self) -> None:
        self._orders: dict[str, tuple[str, ...]] = {}
        self._lock = threading.Lock()

    def arrange(self, path: str, names: tuple[str, ...]) -> tuple[str, ...]:
        if len(names) < 2 or self._orders.get(path) == names:
            return names
        with self._lock:
            known = self._orders.pop(path, ())
            self._orders[path] = order = tuple(dict.fromkeys(known + names))
            if len(self._orders) > _MAX_TARGETS:
                del self._orders[next(iter(self._orders))]
        return tuple(name for name in order if name in names)

    def device(self, target: str, tags: Mapping[str, object] | None) -> str:
        """The canonical path of a tree target with one value for each tag."""
        path = device_path(target)
        if not tags:
            return path
        names = self.arrange(path, tuple(tags))
        return tag_path(path, names, [tags[name] for name in names])
