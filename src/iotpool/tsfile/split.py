"""Shares the rows of several batches out among files.

The server moves a file into place if it lies in one time partition and one region. Otherwise it rewrites it,
which can still cost less than many small files do.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from iotpool._core.tsfile.partitions import cut_at_partitions
from iotpool.data.batch import Batch
from iotpool.data.names import split_path, tree_node
from iotpool.schema.server_config import Partitions

Pieces = NDArray[np.int64]
"""A row for each stretch of one device in one batch, by device and then by batch."""

DEVICE, BATCH, START, STOP, OWN_DEVICE = range(5)
"""The columns of `Pieces`. The last is the device's number within its batch."""

DeviceId = tuple[str | None, ...]
"""A table's name and the values of its tags, or the first nodes of a path joined and then the others."""

Tags = Mapping[str, Sequence[str]]
"""All tags of each table, in the table's order. It is empty in the tree model."""

_SERIES_BYTES = 256
_NODES_AS_TABLE = 3


@lru_cache(maxsize=65536)
def java_order(text: str | None) -> bytes:
    """A key to sort by as the server does: by UTF-16 code unit, and null first."""
    return b"" if text is None else b"\1" + text.encode("utf-16-be")


def tree_id(path: str) -> DeviceId:
    nodes = ["root", *map(tree_node, split_path(path)[1:])] if "`" in path else path.split(".")
    table = min(_NODES_AS_TABLE, len(nodes) - 1)
    return (".".join(nodes[:table]), *nodes[table:])


def table_id(table: str | None, tags: Sequence[str | None]) -> DeviceId:
    device = (table, *tags)
    while device[-1] is None:
        device = device[:-1]
    return device


def device_ids(batch: Batch, tags: Tags) -> list[DeviceId]:
    """The id of each run's device."""
    table, given, keys = batch.devices.table, batch.devices.tag_names, batch.device_keys()
    if table is None:
        return list(map(tree_id, keys))
    if given != tuple(tags[table]):
        places = [given.index(name) if name in given else None for name in tags[table]]
        keys = [[None if place is None else key[place] for place in places] for key in keys]
    return [table_id(table, key) for key in keys]


class DeviceRows:
    """The rows of prepared batches as `Pieces`, with their devices numbered in the order of a file."""

    def __init__(self, batches: Sequence[Batch], tags: Tags, time_names: Mapping[str, str]) -> None:
        self.batches, self.tags, self.time_names = batches, tags, time_names
        ids = [device for batch in batches for device in device_ids(batch, tags)]
        self.ids = sorted(dict.fromkeys(ids), key=lambda device: tuple(map(java_order, device)))
        self.numbers = {device: number for number, device in enumerate(self.ids)}
        pieces = np.empty((len(ids), 5), np.int64)
        pieces[:, DEVICE] = [self.numbers[device] for device in ids]
        pieces[:, BATCH] = np.repeat(np.arange(len(batches)), [len(batch.runs) for batch in batches])
        pieces[:, [OWN_DEVICE, START, STOP]] = np.concatenate([batch.runs for batch in batches])
        self.pieces: Pieces = pieces[np.argsort(pieces[:, DEVICE], kind="stable")]
        self._row_bytes = np.array([_row_bytes(batch) for batch in batches])
        self._widths = np.array([len(batch.columns) for batch in batches])

    @cached_property
    def paths(self) -> list[str]:
        """The path of each device of the tree model."""
        return [".".join(map(str, device)) for device in self.ids]

    def by_batch(self, pieces: Pieces) -> Iterator[tuple[Batch, NDArray[np.intp]]]:
        """Each batch that has some of these pieces, and the indexes of those in the batch's order."""
        order = np.lexsort((pieces[:, START], pieces[:, BATCH]))
        for indexes in _runs_of(order, pieces[order, BATCH]):
            yield self.batches[pieces[indexes[0], BATCH]], indexes

    def parts(self, pieces: Pieces) -> list[Batch]:
        """These pieces as parts of their batches, in the order of those."""
        runs = pieces.take((OWN_DEVICE, START, STOP), axis=1)
        return [batch.replace(runs=runs[indexes]) for batch, indexes in self.by_batch(pieces)]

    def cells(self, pieces: Pieces) -> NDArray[np.int64]:
        """How many cells each piece has, null or not."""
        cells: NDArray[np.int64] = (pieces[:, STOP] - pieces[:, START]) * self._widths[pieces[:, BATCH]]
        return cells

    def series(self, pieces: Pieces, partitions: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """How many series each piece has, counting those of a device once, or once in each partition."""
        series = self._widths[pieces[:, BATCH]]
        repeats = pieces[1:, DEVICE] == pieces[:-1, DEVICE]
        series[1:][repeats if partitions is None else repeats & (partitions[1:] == partitions[:-1])] = 0
        return series

    def sizes(self, pieces: Pieces) -> NDArray[np.float64]:
        """About how many bytes each piece takes before it is encoded."""
        sizes: NDArray[np.float64] = (pieces[:, STOP] - pieces[:, START]) * self._row_bytes[pieces[:, BATCH]]
        return sizes + _SERIES_BYTES * self.series(pieces)

    def times_at(self, pieces: Pieces, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The time at one position in each piece."""
        times = np.empty_like(positions)
        for batch, indexes in self.by_batch(pieces):
            at = positions[indexes]
            times[indexes] = batch.times[at if batch.order is None else batch.order[at]]
        return times

    def by_partition(self, pieces: Pieces, partitions: Partitions) -> tuple[Pieces, NDArray[np.int64]]:
        """The pieces cut where time partitions end, sorted by partition, and the partition of each."""
        cuts = [np.empty((0, 4), np.int64)]
        for batch, indexes in self.by_batch(pieces):
            cuts.append(cut_at_partitions(batch, pieces[indexes, START : STOP + 1], *partitions))
            cuts[-1][:, 0] = indexes[cuts[-1][:, 0]]
        cut = np.concatenate(cuts)
        cut = cut[np.lexsort((cut[:, 0], cut[:, 3]))]
        pieces = pieces[cut[:, 0]]
        pieces[:, START : STOP + 1] = cut[:, 1:3]
        return pieces, cut[:, 3]

    def first_rows(self, pieces: Pieces, chosen: NDArray[np.bool_]) -> tuple[Pieces, Pieces, Pieces]:
        """The first row of each chosen piece, those among them that leave their piece, and the rest.

        A row that is stored twice keeps queries from using a file's statistics. So it stays in its piece
        only where another row of its device might have the same time, and be meant to win.
        """
        leaves = chosen & (np.bincount(pieces[:, DEVICE])[pieces[:, DEVICE]] == 1)
        leaves &= ~np.array([batch.repeats for batch in self.batches])[pieces[:, BATCH]]
        first, rest = pieces.copy(), pieces.copy()
        first[:, STOP] = first[:, START] + 1
        rest[:, START] += leaves
        return first[chosen], first[leaves], _with_rows(rest)

    def halves(self, pieces: Pieces) -> tuple[Pieces, Pieces] | None:
        """Cuts between devices, or else in time. None if all rows have one device and time."""
        devices, sizes = pieces[:, DEVICE], self.sizes(pieces)
        if devices[0] != devices[-1]:
            middle = max(devices[_median(sizes)], devices[0] + 1)
            return pieces[devices < middle], pieces[devices >= middle]
        times = self.times_at(pieces, (pieces[:, START] + pieces[:, STOP]) // 2)
        order = np.argsort(times)
        time = int(times[order[_median(sizes[order])]])
        before, after = self._cut(pieces, time)
        if not len(before):
            before, after = self._cut(pieces, time + 1)
        return (before, after) if len(after) else None

    def _cut(self, pieces: Pieces, time: int) -> tuple[Pieces, Pieces]:
        """The rows before a time, and the others."""
        before, after = pieces.copy(), pieces.copy()
        for index, (number, start, stop) in enumerate(pieces[:, [BATCH, START, STOP]].tolist()):
            batch = self.batches[number]
            rows = range(len(batch.times)) if batch.order is None else batch.order
            position = bisect_left(rows, time, start, stop, key=batch.times.__getitem__)
            before[index, STOP] = after[index, START] = position
        return _with_rows(before), _with_rows(after)


def group_by(pieces: Pieces, partitions: NDArray[np.int64], regions: NDArray[np.int64]) -> list[Pieces]:
    """The pieces of each partition and region, given those of each piece."""
    order = np.lexsort((regions, partitions))
    return _runs_of(pieces[order], partitions[order], regions[order])


def join_partitions(pieces: Pieces, partitions: NDArray[np.int64], most: int) -> list[Pieces]:
    """The pieces of up to ``most`` partitions at a time, made whole where `by_partition` cut them."""
    if not len(pieces):
        return []
    numbers, ranks = np.unique(partitions, return_inverse=True)
    shares = ranks * -(-len(numbers) // most) // len(numbers)
    order = np.lexsort((pieces[:, START], pieces[:, BATCH], pieces[:, DEVICE], shares))
    pieces, shares = pieces[order], shares[order]
    goes_on = (pieces[1:, [DEVICE, BATCH, START]] == pieces[:-1, [DEVICE, BATCH, STOP]]).all(axis=1)
    goes_on &= shares[1:] == shares[:-1]
    is_first, is_last = np.append(True, ~goes_on), np.append(~goes_on, True)
    joined = pieces[is_first]
    joined[:, STOP] = pieces[is_last, STOP]
    return _runs_of(joined, shares[is_first])


def _runs_of(rows: NDArray[np.int64], *keys: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Cuts ``rows`` wherever one of the keys changes."""
    if len(rows) < 2:
        return [rows] if len(rows) else []
    starts = np.flatnonzero(np.logical_or.reduce([key[1:] != key[:-1] for key in keys])) + 1
    bounds = [0, *starts.tolist(), len(rows)]
    return [rows[start:stop] for start, stop in pairwise(bounds)]


def _with_rows(pieces: Pieces) -> Pieces:
    return pieces[pieces[:, START] < pieces[:, STOP]]


def _median(weights: NDArray[np.float64]) -> int:
    return int(np.searchsorted(np.cumsum(weights), weights.sum() / 2, side="right"))


def _row_bytes(batch: Batch) -> float:
    cells = sum(column.mean_size() * (1 - column.null_count / column.length) for column in batch.columns)
    return 8 + len(batch.columns) / 8 + cells
