"""Shares rows out among files: each of bounded size, and within one of the server's time partitions."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch
from iotpool.schema.server_config import Partitions
from iotpool.tsfile.encode import TsFile, encode
from iotpool.tsfile.pieces import BATCH, DEVICE, START, STOP, Catalog, Pieces

FILE_BYTES = 2**24
"""The most that a file's cells take before they are encoded, going by the mean size of text."""
_MISJUDGED = 4
_SERIES_BYTES = 256


def by_partition(catalog: Catalog, pieces: Pieces, partitions: Partitions) -> list[Pieces]:
    """The server rewrites a file that spans partitions, at ten times the cost."""
    ends = partitions.of(catalog.times_at(pieces, pieces[:, [START, STOP]] - (0, 1)))
    numbers = ends[:, 0]
    if (numbers != ends[:, 1]).any():
        each_row = partitions.of(catalog.times(pieces))
        rows = pieces[:, STOP] - pieces[:, START]
        first_rows = np.cumsum(rows) - rows
        cuts = np.union1d(first_rows, np.flatnonzero(each_row[1:] != each_row[:-1]) + 1)
        owners = np.searchsorted(first_rows, cuts, side="right") - 1
        pieces, numbers = pieces[owners], each_row[cuts]
        pieces[:, START] += cuts - first_rows[owners]
        pieces[:, STOP] = pieces[:, START] + np.diff(cuts, append=len(each_row))
    order = np.argsort(numbers, kind="stable")
    return np.split(pieces[order], np.flatnonzero(np.diff(numbers[order])) + 1) if len(pieces) else []


class Files:
    """Builds files one at a time. All values of one series and time are in the same file."""

    def __init__(self, catalog: Catalog, shares: list[Pieces]) -> None:
        self.catalog = catalog
        self.waiting = shares[::-1]
        self._row_bytes = np.array([_row_bytes(batch) for batch in catalog.batches])
        self._series_bytes = np.array([_SERIES_BYTES * len(batch.columns) for batch in catalog.batches])

    def __iter__(self) -> Iterator[tuple[Pieces, TsFile]]:
        while self.waiting:
            pieces = self.waiting[-1]
            sizes = self._sizes(pieces)
            is_small = sizes.sum() <= FILE_BYTES
            file = encode(self.catalog, pieces, _MISJUDGED * FILE_BYTES) if is_small else None
            if file is None and (halves := self._halves(pieces, sizes)):
                self.waiting[-1:] = reversed(halves)
                continue
            file = file or encode(self.catalog, pieces, 2**31) or []
            self.waiting.pop()
            yield pieces, file

    def _sizes(self, pieces: Pieces) -> NDArray[np.float64]:
        rows, batches = pieces[:, STOP] - pieces[:, START], pieces[:, BATCH]
        is_first = np.diff(pieces[:, DEVICE], prepend=-1) != 0
        sizes: NDArray[np.float64] = rows * self._row_bytes[batches] + is_first * self._series_bytes[batches]
        return sizes

    def _halves(self, pieces: Pieces, sizes: NDArray[np.float64]) -> tuple[Pieces, Pieces] | None:
        """Cut between devices, or else in time. None for a single row."""
        devices = pieces[:, DEVICE]
        if devices[0] != devices[-1]:
            middle = max(devices[_median(sizes)], devices[0] + 1)
            return pieces[devices < middle], pieces[devices >= middle]
        times = self.catalog.times_at(pieces, (pieces[:, START] + pieces[:, STOP]) // 2)
        order = np.argsort(times)
        time = int(times[order[_median(sizes[order])]])
        before, after = self.catalog.cut(pieces, time)
        if not len(before):
            before, after = self.catalog.cut(pieces, time + 1)
        return (before, after) if len(after) else None


def _median(weights: NDArray[np.float64]) -> int:
    return int(np.searchsorted(np.cumsum(weights), weights.sum() / 2, side="right"))


def _row_bytes(batch: Batch) -> float:
    cells = sum(column.mean_size() * (1 - column.null_count / column.length) for column in batch.columns)
    return 8 + len(batch.columns) / 8 + cells
