"""Turns a tree target and its tags into a device."""

import threading
from collections.abc import Iterable, Mapping

from iotpool.data.names import device_path, label_text, tag_path
from iotpool.errors import DataError

__all__ = ["TagOrder", "label_text", "refuse_attributes", "tag_path"]

_MAX_TARGETS = 100_000


def refuse_attributes(attributes: Iterable[str] | None) -> None:
    for name in attributes or ():
        raise DataError("only the table model has attributes; write it as a field", column=name)


class TagOrder:
    """Remembers the order in which each tree target's tags were first given."""

    def __init__(self) -> None:
        self._orders: dict[str, tuple[str, ...]] = {}
        self._lock = threading.Lock()

    def arrange(self, path: str, names: tuple[str, ...]) -> tuple[str, ...]:
        """The tag names in the order in which they become path nodes."""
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
