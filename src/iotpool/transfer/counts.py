"""The number of values in each series, which every transfer compares at its end."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.sort import distinct_rows
from iotpool.data.columns import to_column
from iotpool.data.names import tree_node
from iotpool.data.time import TimeConverter
from iotpool.errors import Error
from iotpool.query.datasets import Dataset, Device, DeviceCount, TableDataset, TimeRange

Key = tuple[str | None, ...]
"""A device: the name of its table and the values of its tags, or None and its path."""

_TEXT_ONLY = TimeConverter("ms")


class CountsDiffer(Error):
    """Fewer values arrived than the source has. Resuming cannot mend that."""


class Counts:
    """How many values each field of each device has. Of rows that were read, also their number and times."""

    def __init__(self) -> None:
        self.devices: dict[Key, Counter[str]] = defaultdict(Counter)
        self.rows, self.times = 0, TimeRange()

    @property
    def points(self) -> int:
        return sum(fields.total() for fields in self.devices.values())

    @property
    def series(self) -> int:
        return sum(map(len, self.devices.values()))

    def add_stored(self, dataset: Dataset, stored: Iterable[DeviceCount]) -> None:
        """Adds what a server has counted."""
        for each in stored:
            self.devices[key_of(dataset, each.device)].update(each.values)

    def add_rows(self, dataset: Dataset, rows: Any) -> None:
        """Counts an Arrow table of a dataset's rows."""
        ticks = rows.column(0).to_numpy().view(np.int64)
        self.rows += len(rows)
        self.times = TimeRange.around([*self.times, int(ticks.min()), int(ticks.max())])
        devices, numbers, _ = find_devices(dataset, rows)
        counters = [self.devices[key_of(dataset, device)] for device in devices]
        totals = np.bincount(numbers, minlength=len(devices))
        for name in dataset.fields:
            column, counts = rows.column(name), totals
            if column.null_count:
                nulls = column.is_null().to_numpy()
                counts = totals - np.bincount(numbers[nulls], minlength=len(devices))
            for counter, count in zip(counters, counts.tolist(), strict=True):
                if count:
                    counter[name] += count

    def add_json(self, saved: dict[str, Any]) -> Self:
        for key, fields in saved["devices"]:
            self.devices[tuple(key)].update(fields)
        self.rows += saved["rows"]
        self.times = TimeRange.around([*self.times, *saved["times"]])
        return self

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "times": self.times, "devices": list(self.devices.items())}

    def short_of(self, expected: "Counts") -> dict[tuple[Key, str], tuple[int, int]]:
        """For each series that has fewer values here than ``expected``, both numbers."""
        return {
            (key, name): (found, count)
            for key, fields in expected.devices.items()
            for name, count in fields.items()
            if (found := self.devices[key][name] if key in self.devices else 0) < count
        }


def key_of(dataset: Dataset, device: Device) -> Key:
    return (dataset.name if isinstance(dataset, TableDataset) else None, *device)


def series_name(key: Key, field: str) -> str:
    """A series as a message names it."""
    table, *device = key
    if table is None:
        return f"{device[0]}.{tree_node(field)}"
    return f"{table}.{field}" + (f" with the tags {', '.join(map(repr, device))}" if device else "")


def find_devices(dataset: Dataset, rows: Any) -> tuple[list[Device], NDArray[np.int32], list[int]]:
    """The devices of an Arrow table, each row's number among them, and the first row of each."""
    if not dataset.tags:
        return [()], np.zeros(len(rows), np.int32), [0]
    tags = [to_column(rows.column(name), _TEXT_ONLY, name) for name in dataset.tags]
    numbers, first_rows = distinct_rows(tags)
    devices = [tuple(tag.value(row) for tag in tags) for row in first_rows.tolist()]
    return devices, numbers, first_rows.tolist()
