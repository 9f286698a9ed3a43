"""Joins small batches that are alike, since a table takes one batch a request."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from iotpool._core.columns.concat import join_columns
from iotpool.data.batch import Batch, Devices
from iotpool.data.types import UNTYPED

# Larger batches fill requests by themselves, and are not worth copying.
_SMALL_CELLS = 50_000


@dataclass
class Joined:
    """Batches that will be joined into one. They have the same names, and no two types for one name."""

    types: list[int]
    parts: list[Batch] = field(default_factory=list)

    def admits(self, types: list[int]) -> bool:
        """Whether a batch with these types may join. If so, they fill in the types that were not known."""
        if types != self.types:
            pairs = list(zip(self.types, types, strict=True))
            if any(UNTYPED not in pair and pair[0] != pair[1] for pair in pairs):
                return False
            self.types = [max(pair) for pair in pairs]
        return True

    def row_in_part(self, row: int) -> int:
        """The number that a row of the joined batch has in the batch that it came from."""
        for part in self.parts:
            if row < part.rows:
                break
            row -= part.rows
        return row

    def batch(self) -> Batch:
        first = self.parts[0]
        if len(self.parts) == 1:
            return first
        numbers: dict[Hashable, int] = {}
        device_numbers = np.empty(sum(part.rows for part in self.parts), np.int32)
        start = 0
        for part in self.parts:
            own = device_numbers[start : start + part.rows]
            of_runs = [numbers.setdefault(key, len(numbers)) for key in part.device_keys()]
            if len(of_runs) == 1:
                own[:] = of_runs[0]
            else:
                own[part.row_numbers()] = np.repeat(of_runs, part.runs[:, 2] - part.runs[:, 1])
            start += part.rows
        devices = Devices(
            first.devices.table, list(numbers), first.devices.tag_names, self._attributes(numbers)
        )
        times = np.concatenate([part.times for part in self.parts])
        columns = map(join_columns, zip(*(part.columns for part in self.parts), strict=True), self.types)
        return Batch(
            devices, times, first.names, columns, device_numbers, types=first.types, aligned=first.aligned
        )

    def _attributes(self, numbers: dict[Hashable, int]) -> dict[str, list[str | None]]:
        first = self.parts[0].devices
        attributes = {}
        for index, name in enumerate(first.attribute_names, len(first.tag_names)):
            last: list[str | None] = [None] * len(numbers)
            for part in self.parts:
                for device, key in enumerate(part.devices.keys):
                    if (value := part.devices.labels[index].value(device)) is not None:
                        last[numbers[key]] = value
            attributes[name] = last
        return attributes


def join_small(batches: Iterable[Batch], small_cells: int = _SMALL_CELLS) -> Iterator[Joined]:
    """Groups the batches for joining. One overtakes earlier ones only if they have none of its devices."""
    waiting: dict[Hashable, Joined] = {}
    shape_of: dict[Hashable, Hashable] = {}
    for batch in batches:
        if not batch.rows:
            continue
        devices, types = batch.devices, [column.type for column in batch.columns]
        declared = tuple((batch.types or {}).items())
        shape = (
            devices.table,
            devices.tag_names,
            devices.attribute_names,
            batch.names,
            declared,
            batch.aligned,
        )
        # Under other tag names, one device of a table has another key.
        targets = devices.keys if devices.table is None else [devices.table]
        small = batch.rows * len(types) <= small_cells
        if (
            not small
            or any(shape_of.get(target, shape) != shape for target in targets)
            or (shape in waiting and not waiting[shape].admits(types))
        ):
            yield from waiting.values()
            waiting, shape_of = {}, {}
        if small:
            waiting.setdefault(shape, Joined(types)).parts.append(batch)
            shape_of.update(dict.fromkeys(targets, shape))
        else:
            yield Joined(types, [batch])
    yield from waiting.values()
