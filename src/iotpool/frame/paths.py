"""Reads names and full paths out of a frame's labels and cells."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.sort import distinct_rows
from iotpool.data.batch import Column, text_at
from iotpool.data.names import device_path, join_path, split_path
from iotpool.errors import DataError

T = TypeVar("T")


def numbered(items: Sequence[T]) -> tuple[list[T], NDArray[np.int32]]:
    """The distinct items, and the number of each one given."""
    numbers = {item: number for number, item in enumerate(dict.fromkeys(items))}
    return list(numbers), np.array([numbers[item] for item in items], np.int32)


def number_texts(
    column: Column, label: str, canonical: Callable[[str], str]
) -> tuple[list[str], NDArray[np.int32]]:
    """`numbered` for the cells of a column, none of which may be null."""
    numbers, first_rows = distinct_rows([column])
    texts = []
    for row in first_rows.tolist():
        try:
            if (text := text_at(column, row, label)) is None:
                raise DataError("the name is missing")
            texts.append(canonical(text))
        except DataError as error:
            error.column, error.row = label, row
            raise
    distinct, renumbered = numbered(texts)
    return distinct, numbers if len(distinct) == len(texts) else renumbered[numbers]


class Places:
    """Paths are kept if they lie under the target. Otherwise they must be of one device, which it replaces.

    That holds for all frames of a write together, or two devices could end up as one.
    """

    def __init__(self) -> None:
        self.examples: dict[str, str] = {}
        """For each target, one of the other devices that paths have named."""

    def of(self, labels: Sequence[str], target: str | None) -> list[tuple[str, str]]:
        """The device and field for each label, which is a full path or else a field of ``target``."""
        home = None if target is None else device_path(target)
        places = [_place(label, home) for label in labels]
        if home is None:
            return places
        for device in {device for device, _ in places} - {home}:
            self.admit(home, device)
        return [(device if device.startswith(f"{home}.") else home, field) for device, field in places]

    def admit(self, home: str, device: str) -> None:
        first = self.examples.setdefault(home, device)
        if first != device and not (first.startswith(f"{home}.") and device.startswith(f"{home}.")):
            raise DataError(
                f"the paths name several devices, such as {first} and {device}, that are not all under"
                f" {home}; leave out the target to write to those paths, or change them"
            )


def _place(label: str, home: str | None) -> tuple[str, str]:
    try:
        if label.startswith("root."):
            _, *nodes, field = split_path(label)
            return device_path(join_path(nodes)), field
        if home is None:
            raise DataError("it is not a full path, so name a target to write it to")
    except DataError as error:
        error.column = label
        raise
    return home, label
