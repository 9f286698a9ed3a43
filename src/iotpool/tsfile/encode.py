"""Makes one TsFile of pieces of batches. `ext/` writes the data, and this the index and the schemas."""

import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.sort import group
from iotpool._core.tsfile.pages import Pages
from iotpool.data.batch import Batch, Column
from iotpool.data.names import tree_node
from iotpool.data.types import UNTYPED, DataType
from iotpool.tsfile.pieces import BATCH, DEVICE, START, STOP, Catalog, DeviceId, Pieces, java_order

TsFile = Sequence[bytes | memoryview]
"""A file's bytes, in parts."""

# As in the server's own files, since a query that wants one row decodes a whole page.
_PAGE_ROWS = 10_000
_PAGE_BYTES = 2**17
_NODE_ENTRIES = 256

_INNER_DEVICE_NODE, _LEAF_DEVICE_NODE = b"\0", b"\1"
_TAG, _FIELD = 0, 1
_LZ4 = 7
# It matches every series. Without one, a server that turns the file into inserts stores nothing.
_BLOOM_FILTER = b"\x01\xff\x08\x01"
_NO_PROPERTIES = b"\0"

_Entry = tuple[bytes, int, int]
"""A key of the index, and where its target starts and ends."""


def encode(catalog: Catalog, pieces: Pieces, limit: int) -> TsFile | None:
    """Empty if there is nothing to store, and None if the pages would take more than ``limit`` bytes."""
    from iotpool._core.tsfile.layout import lay_out  # It loads pyarrow.

    devices, device_numbers = np.unique(pieces[:, DEVICE], return_inverse=True)
    used, batch_numbers = np.unique(pieces[:, BATCH], return_inverse=True)
    batches = [catalog.batches[number] for number in used.tolist()]
    names, fields = _number_fields(batches)
    widest = max([column.mean_size() for pairs in fields for _, column in pairs], default=1)
    page_rows = min(_PAGE_ROWS, _PAGE_BYTES // widest + 1)
    pages = Pages(batches, fields, page_rows, limit, keeps_empty_rows=bool(catalog.tags))
    renumbered = np.column_stack([device_numbers, batch_numbers, pieces[:, START], pieces[:, STOP]])
    times, rows = catalog.times(pieces), pieces[:, STOP] - pieces[:, START]
    if len(devices) < len(pieces) or any(batch.repeats for batch in batches):
        filled = pages.fill(renumbered, *_merge(times, np.repeat(device_numbers.astype(np.int32), rows)))
    else:
        filled = pages.fill(renumbered, times, np.cumsum(rows))
    if not filled:
        return None
    ids = [catalog.ids[number] for number in devices.tolist()]
    keys = list(map(_device_key, ids))
    body, end_of_data, spans = lay_out(pages, _column(keys), _column([name.encode() for name in names]))
    tables: dict[str | None, list[_Entry]] = {}
    for device, key, (start, end) in zip(ids, keys, spans.tolist(), strict=True):
        if start:
            tables.setdefault(device[0], []).append((key, start, end))
    return [body, _tail(len(body), tables, _schemas(batches, catalog.tags), end_of_data)] if tables else []


def _number_fields(batches: Sequence[Batch]) -> tuple[list[str], list[list[tuple[int, Column]]]]:
    """The sorted names of all fields that have a value, and each batch's columns under those numbers."""
    spell = tree_node if batches[0].devices.table is None else str
    filled = [
        {
            spell(name): column
            for name, column in zip(batch.names, batch.columns, strict=True)
            if column.null_count < column.length
        }
        for batch in batches
    ]
    names = sorted({name for columns in filled for name in columns}, key=java_order)
    numbers = {name: number for number, name in enumerate(names)}
    return names, [sorted((numbers[name], column) for name, column in columns.items()) for columns in filled]


def _merge(
    times: NDArray[np.int64], devices: NDArray[np.int32]
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.uint32]]:
    """The distinct times of one device after another, where each device's end, and each row's place."""
    order, runs, _ = group(times, devices, int(devices[-1]) + 1)
    times = times if order is None else times[order]
    is_new = np.ones(len(times), np.bool_)
    np.not_equal(times[1:], times[:-1], out=is_new[1:])
    is_new[runs[:, 1]] = True
    counts = np.cumsum(is_new, dtype=np.uint32)
    slots = np.empty_like(counts)
    slots[slice(None) if order is None else order] = counts - 1
    return times[is_new], counts[runs[:, 2] - 1].astype(np.int64), slots


def _column(cells: Sequence[bytes]) -> Column:
    return Column(DataType.BLOB, b"".join(cells), offsets=np.cumsum([0, *map(len, cells)]))


def _uvar(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _uvar(number >> 7)


@lru_cache(maxsize=65536)
def _text(text: str | None) -> bytes:
    if text is None:
        return b"\1"
    encoded = text.encode()
    return _uvar(2 * len(encoded)) + encoded


def _counted(items: Iterable[bytes]) -> bytes:
    items = list(items)
    return _uvar(len(items)) + b"".join(items)


def _device_key(device: DeviceId) -> bytes:
    return _counted(map(_text, device))


def _node(entries: Sequence[_Entry], kind: bytes) -> bytes:
    """Its targets lie back to back, so only the last one's end is written."""
    return (
        _counted([key + start.to_bytes(8) for key, start, _ in entries]) + entries[-1][2].to_bytes(8) + kind
    )


def _tail(offset: int, tables: Mapping[str | None, list[_Entry]], schemas: bytes, end_of_data: int) -> bytes:
    """The index of devices, which starts at ``offset``, and the file's metadata."""
    lower_nodes, top_nodes = [], []
    for table, entries in tables.items():
        kind = _LEAF_DEVICE_NODE
        while len(entries) > _NODE_ENTRIES:
            groups = [entries[at : at + _NODE_ENTRIES] for at in range(0, len(entries), _NODE_ENTRIES)]
            nodes = [_node(children, kind) for children in groups]
            spans = itertools.pairwise(itertools.accumulate(map(len, nodes), initial=offset))
            entries = [(children[0][0], *span) for children, span in zip(groups, spans, strict=True)]
            lower_nodes += nodes
            offset, kind = entries[-1][2], _INNER_DEVICE_NODE
        top_nodes.append(_text(table) + _node(entries, kind))
    metadata = _counted(top_nodes) + schemas + end_of_data.to_bytes(8) + _BLOOM_FILTER + _NO_PROPERTIES
    return b"".join([*lower_nodes, metadata, len(metadata).to_bytes(4), b"TsFile"])


def stored_fields(batch: Batch) -> dict[str, int]:
    """The type of each column for which tablets would have a series."""
    return {
        name: column.type
        for name, column in zip(batch.names, batch.columns, strict=True)
        if column.null_count < column.length or (name in batch.kept and column.type != UNTYPED)
    }


def _schemas(batches: Sequence[Batch], tags: Mapping[str, Sequence[str]]) -> bytes:
    tables: dict[str, dict[str, int]] = {}
    for batch in batches:
        if batch.devices.table is not None:
            tables.setdefault(batch.devices.table, {}).update(stored_fields(batch))
    return _counted(_text(table) + _schema(tags[table], fields) for table, fields in tables.items())


def _schema(tags: Sequence[str], fields: Mapping[str, int]) -> bytes:
    from iotpool._core.tsfile.layout import encoding

    columns = [(name.encode(), int(DataType.STRING), _TAG) for name in tags]
    columns += [(name.encode(), kind, _FIELD) for name, kind in fields.items()]
    return _counted(
        len(name).to_bytes(4) + name + struct.pack(">BBBii", kind, encoding(kind), _LZ4, 0, category)
        for name, kind, category in columns
    )
