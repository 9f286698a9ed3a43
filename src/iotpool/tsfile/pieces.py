"""The rows of several batches as pieces, in the order in which a TsFile lists devices."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch
from iotpool.data.names import split_path, tree_node

Pieces = NDArray[np.int64]
"""A row for each stretch of one device in one batch, by device and then by batch."""

DEVICE, BATCH, START, STOP, OWN_DEVICE = range(5)
"""The columns of `Pieces`. The last is the device's number within its batch."""

DeviceId = tuple[str | None, ...]

# A device id starts with the table's name, for which this many nodes of a path stand in.
_NODES_AS_TABLE = 3


@lru_cache(maxsize=65536)
def java_order(text: str | None) -> bytes:
    """The server sorts by UTF-16 code unit, and null first."""
    return b"" if text is None else b"\1" + text.encode("utf-16-be")


def _tree_id(path: str) -> DeviceId:
    nodes = ["root", *map(tree_node, split_path(path)[1:])] if "`" in path else path.split(".")
    table = min(_NODES_AS_TABLE, len(nodes) - 1)
    return (".".join(nodes[:table]), *nodes[table:])


def _device_ids(batch: Batch, tags: Mapping[str, Sequence[str]]) -> Iterator[DeviceId]:
    table, given = batch.devices.table, batch.devices.tag_names
    if table is None:
        yield from map(_tree_id, batch.device_keys())
        return
    places = [given.index(name) if name in given else None for name in tags[table]]
    for key in batch.device_keys():
        segments = [table, *[None if place is None else key[place] for place in places]]
        while segments[-1] is None:
            segments.pop()
        yield tuple(segments)


class Catalog:
    """Numbers the devices of prepared batches. ``tags`` has all tags of each table, in the table's order."""

    def __init__(self, batches: Sequence[Batch], tags: Mapping[str, Sequence[str]]) -> None:
        self.batches, self.tags = batches, tags
        ids = [device for batch in batches for device in _device_ids(batch, tags)]
        self.ids = sorted(dict.fromkeys(ids), key=lambda device: tuple(map(java_order, device)))
        numbers = {device: number for number, device in enumerate(self.ids)}
        pieces = np.empty((len(ids), 5), np.int64)
        pieces[:, DEVICE] = [numbers[device] for device in ids]
        pieces[:, BATCH] = np.repeat(np.arange(len(batches)), [len(batch.runs) for batch in batches])
        pieces[:, [OWN_DEVICE, START, STOP]] = np.concatenate([batch.runs for batch in batches])
        self.pieces: Pieces = pieces[np.argsort(pieces[:, DEVICE], kind="stable")]

    def by_batch(self, pieces: Pieces) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
        """Each batch that has some of these pieces, and the indexes of those."""
        order = np.lexsort((pieces[:, START], pieces[:, BATCH]))
        numbers, firsts = np.unique(pieces[order, BATCH], return_index=True)
        for number, indexes in zip(numbers.tolist(), np.split(order, firsts)[1:], strict=True):
            yield self.batches[number], indexes

    def parts(self, pieces: Pieces) -> list[Batch]:
        """These pieces as parts of their batches, in the order of those."""
        runs = pieces[:, [OWN_DEVICE, START, STOP]]
        return [batch.replace(runs=runs[indexes]) for batch, indexes in self.by_batch(pieces)]

    def times(self, pieces: Pieces) -> NDArray[np.int64]:
        """The time of every row of these pieces, one piece after another."""
        stretches = []
        for number, start, stop in pieces[:, [BATCH, START, STOP]].tolist():
            batch = self.batches[number]
            rows = slice(start, stop) if batch.order is None else batch.order[start:stop]
            stretches.append(batch.times[rows])
        return np.concatenate(stretches)

    def times_at(self, pieces: Pieces, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The time at one position, or at a row of positions, in each piece."""
        times = np.empty_like(positions)
        for batch, indexes in self.by_batch(pieces):
            at = positions[indexes]
            times[indexes] = batch.times[at if batch.order is None else batch.order[at]]
        return times

    def cut(self, pieces: Pieces, time: int) -> tuple[Pieces, Pieces]:
        """The rows before a time, and the others."""
        before, after = pieces.copy(), pieces.copy()
        for index, (number, start, stop) in enumerate(pieces[:, [BATCH, START, STOP]].tolist()):
            batch = self.batches[number]
            if batch.order is None:
                position = start + int(batch.times[start:stop].searchsorted(time))
            else:
                position = bisect_left(batch.order, time, start, stop, key=batch.times.__getitem__)
            before[index, STOP] = after[index, START] = position
        return with_rows(before), with_rows(after)


def with_rows(pieces: Pieces) -> Pieces:
    return pieces[pieces[:, START] < pieces[:, STOP]]
