"""Cuts and packs batches into insert requests of a wanted size."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from iotpool._core.rpc.tablet import encode_tablets
from iotpool.data.batch import Batch
from iotpool.data.names import tree_node

REQUEST_BYTES = 2**21
# A cluster's answer to a table tablet can name a host for each row, and must fit in a frame too.
_ADVICE_BYTES = 128
_FEW_CELLS, _FEW_BYTES = 2000, 2**15

Group = Sequence[Batch]
"""What one request carries: one table batch, or tree batches of equal alignment."""


@lru_cache(maxsize=1024)
def wire_names(names: tuple[str, ...], *, table: bool) -> tuple[bytes, ...]:
    return tuple([(name if table else tree_node(name)).encode() for name in names])


def encode(group: Group, limit: int) -> bytes | None:
    """The frame; empty if there is no value to send, and None if it would exceed ``limit`` bytes."""
    return encode_tablets(tuple(group), tuple([_names(batch) for batch in group]), limit)


def _names(batch: Batch) -> tuple[bytes, ...]:
    devices = batch.devices
    if devices.table is None:
        return wire_names(batch.names, table=False)
    return wire_names((devices.table, *devices.tag_names, *devices.attribute_names, *batch.names), table=True)


def pack(batches: Iterable[Batch], limit: int, size: int = REQUEST_BYTES) -> Iterator[Group]:
    """Groups of about ``size`` bytes at most, in order. Text is estimated, so `encode` has the last word."""
    group: list[Batch] = []
    room = size = min(size, limit // 2)
    for batch in batches:
        for piece, cost in _pieces(batch, size, limit):
            apart = group and (piece.devices.table is not None or piece.aligned != group[0].aligned)
            if apart or (group and cost > room):
                yield group
                group, room = [], size
            group.append(piece)
            room -= cost
    if group:
        yield group


def without_null_rows(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Leaves out the tree rows that have no value, for a server that lacks `versions.NULL_ROWS`."""
    for batch in batches:
        lengths = batch.runs[:, 2] - batch.runs[:, 1]
        if batch.devices.table is not None or (batch.value_counts() == lengths[:, None]).any(axis=1).all():
            yield batch
            continue
        rows = batch.row_numbers()
        has_value = np.zeros(batch.rows, bool)
        for column in batch.columns:
            has_value |= column.present()[rows]
        runs = []
        for (device, start, _), flags in zip(
            batch.runs, np.split(has_value, np.cumsum(lengths)), strict=False
        ):
            edges = start + np.flatnonzero(np.diff(flags, prepend=False, append=False))
            runs += [(device, first, stop) for first, stop in edges.reshape(-1, 2)]
        if runs:
            yield batch.replace(runs=runs)


def is_small(batch: Batch) -> bool:
    """Whether it is one tablet, and too small to cut, route or time a link for."""
    is_table = batch.devices.table is not None
    if not (is_table or len(batch.runs) == 1) or not 0 < batch.rows * len(batch.names) < _FEW_CELLS:
        return False
    return batch.rows * (row_bytes(batch) + _label_bytes(batch) * is_table) < _FEW_BYTES


def row_bytes(batch: Batch) -> int:
    """Roughly what a row's time and fields take in a tablet."""
    return 8 + sum([column.mean_size() for column in batch.columns])


def _label_bytes(batch: Batch) -> int:
    return sum([label.mean_size() for label in batch.devices.labels])


def _pieces(batch: Batch, size: int, limit: int) -> Iterator[tuple[Batch, int]]:
    tree = batch.devices.table is None
    labels = _label_bytes(batch)
    each_row = row_bytes(batch) + (0 if tree else labels)
    header = sum(map(len, batch.names)) + 10 * len(batch.names) + labels + 32
    # Every request repeats the names, so very wide rows get larger requests.
    size = min(max(size, 64 * header), limit // 2)
    waiting = [batch] if batch.rows else []
    while waiting:
        piece = waiting.pop()
        cost = piece.rows * each_row + header * (len(piece.runs) if tree else 1)
        if (cost <= size and (tree or piece.rows * _ADVICE_BYTES <= limit)) or piece.rows == 1:
            yield piece, cost
        else:
            shares = max(2, math.ceil(cost / size))
            waiting += reversed(halves(piece, shares // 2 / shares))


def halves(batch: Batch, share: float = 0.5) -> tuple[Batch, Batch]:
    """About this share of a batch of several rows, and the rest. It cuts between devices if it can."""
    if len(batch.runs) == 1:
        return batch.cut(max(1, int(batch.rows * share)))
    middle = max(1, int(len(batch.runs) * share))
    return batch.replace(runs=batch.runs[:middle]), batch.replace(runs=batch.runs[middle:])
