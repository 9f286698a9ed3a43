"""Encodes pieces of batches as TsFiles of version 4. `ext/tsfile` writes the data, and this the index.

A file is its data, the metadata of its series, an index over those for each device, an index over the
devices, and its own metadata. The server checks almost none of it: a wrong file usually loads, and queries
then fail or miss rows. Names and device ids must be sorted in `java_order`.
"""

import itertools
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.sort import group
from iotpool._core.tsfile.layout import Compressor, encoding, lay_out
from iotpool._core.tsfile.pages import Pages
from iotpool.data.batch import Batch, Column
from iotpool.data.names import tree_node
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.schema.server_config import Partitions
from iotpool.tsfile.split import DEVICE, START, STOP, DeviceRows, Pieces, java_order, tree_id

COMPRESSIONS = {"UNCOMPRESSED": 0, "SNAPPY": 1, "GZIP": 2, "LZ4": 7, "ZSTD": 8, "LZMA2": 9}
TIME_TYPE = 6
FILE_BYTES = 2**24
"""The most that a file's cells take before they are encoded, going by the mean size of text."""
_MISJUDGED = 4  # how far text may exceed its mean size before a file is cut again

Parts = Sequence[bytes | memoryview]
"""A file's bytes. There are none if it would store nothing."""

# As in the server's own files, since a query that wants one row decodes a whole page.
_PAGE_ROWS = 10_000
_PAGE_BYTES = 2**17
_NODE_ENTRIES = 256

_INNER_DEVICE_NODE, _LEAF_DEVICE_NODE = b"\0", b"\1"
_TAG, _FIELD, _TIME = 0, 1, 3
# It matches every series. Without one, a server that turns the file into inserts stores nothing.
_BLOOM_FILTER = b"\x01\xff\x08\x01"
_NO_PROPERTIES = b"\0"

_Entry = tuple[bytes, int, int]
"""A key of the index, and where its target starts and ends."""


@dataclass
class Storage:
    """How the server keeps series, which a file must follow. The defaults are the server's."""

    compression_by_type: dict[int, str] = field(default_factory=dict)
    compression_by_series: dict[str, dict[str, str]] = field(default_factory=dict)
    """By a device's path and a field's name, where it may differ from that of the type."""
    aligned: dict[str, bool] = field(default_factory=dict)
    """By a device's path."""


class Encoder:
    """Encodes one file after another from the same rows. What the files share is worked out once."""

    def __init__(self, rows: DeviceRows, partitions: Partitions, storage: Storage) -> None:
        self._rows = rows
        names, fields = _number_fields(rows.batches)
        widest = max([column.mean_size() for pairs in fields for _, column in pairs], default=1)
        page_rows = min(_PAGE_ROWS, _PAGE_BYTES // widest + 1)
        if rows.tags:
            aligned = [True] * len(rows.ids)
        else:
            aligned = [storage.aligned.get(path, True) for path in rows.paths]
        self._pages = Pages(
            rows.batches, fields, aligned, partitions, page_rows, keeps_empty_rows=bool(rows.tags)
        )
        by_type = {
            kind: COMPRESSIONS[storage.compression_by_type.get(kind, "LZ4")]
            for kind in (*DataType, TIME_TYPE)
        }
        self._compressor = Compressor(
            _codecs(), by_type, _compressions(rows, names, storage), len(names), makes_series=not rows.tags
        )
        self._tables = [device[0] for device in rows.ids]
        self._keys = [_uvar(len(device)) + b"".join(map(_text, device)) for device in rows.ids]
        self._key_column, self._name_column = _column(self._keys), _column([name.encode() for name in names])
        self._schemas = _schemas(rows, by_type)
        self._spare_memory: list[NDArray[np.uint8]] = []

    def files(self, waiting: list[Pieces]) -> Iterator[tuple[Pieces, Parts]]:
        """Empties the list from its end, making a file of each item, or several if it is too large."""
        while waiting:
            pieces = waiting[-1]
            is_small = self._rows.sizes(pieces).sum() <= FILE_BYTES
            parts = self.encode(pieces, _MISJUDGED * FILE_BYTES) if is_small else None
            if parts is None and (halves := self._rows.halves(pieces)):
                waiting[-1:] = reversed(halves)
                continue
            if parts is None and (parts := self.encode(pieces, 2**31)) is None:
                raise DataError("one row holds more than 2 GB, which is too much for a TsFile")
            yield waiting.pop(), parts

    def encode(self, pieces: Pieces, limit: int) -> Parts | None:
        """One file, or None if it would exceed ``limit`` bytes."""
        times, ends, may_repeat = self._pages.times(pieces)
        slots = None
        if may_repeat:
            devices = np.unique(pieces[:, DEVICE], return_inverse=True)[1].astype(np.int32)
            times, ends, slots = _merge(times, np.repeat(devices, pieces[:, STOP] - pieces[:, START]))
        if not self._pages.fill(pieces, limit, times, ends, slots):
            return None
        self._compressor.compress(self._pages)
        body, end_of_data, spans = lay_out(self._pages, self._key_column, self._name_column, self._allocate)
        tables: dict[str | None, list[_Entry]] = {}
        for device, start, end in spans:
            tables.setdefault(self._tables[device], []).append((self._keys[device], start, end))
        schemas = _counted([self._schemas[table] for table in tables if table in self._schemas])
        return [body, _tail(len(body), tables, schemas, end_of_data)] if tables else []

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        """Reuses the memory of a file that has been dropped, since new memory is slow to touch."""
        memory = self._spare_memory.pop() if self._spare_memory else None
        if memory is None or len(memory) < size:
            memory = np.empty(size + size // 8, np.uint8)
        lent = memory[:size]
        weakref.finalize(lent, self._spare_memory.append, memory)
        return lent


def _codecs() -> dict[int, Callable[[memoryview], bytes]]:
    import pyarrow as pa  # slow to load, and a program may never write a file

    codecs = {
        "SNAPPY": pa.Codec("snappy"),
        "GZIP": pa.Codec("gzip", compression_level=6),
        "LZ4": pa.Codec("lz4_raw"),
        "ZSTD": pa.Codec("zstd", compression_level=3),
    }
    return {
        COMPRESSIONS["UNCOMPRESSED"]: bytes,
        COMPRESSIONS["LZMA2"]: _lzma,
        **{COMPRESSIONS[name]: partial(codec.compress, asbytes=True) for name, codec in codecs.items()},
    }


def _lzma(page: memoryview) -> bytes:
    import lzma  # Some builds of Python lack it.

    return lzma.compress(page, preset=0)


def _compressions(rows: DeviceRows, names: Sequence[str], storage: Storage) -> dict[int, dict[int, int]]:
    """`Storage.compression_by_series` in the numbers of devices, fields and compressions."""
    fields = {name: number for number, name in enumerate(names)}
    return {
        rows.numbers[device]: {
            fields[node]: COMPRESSIONS[compression]
            for name, compression in series.items()
            if (node := tree_node(name)) in fields
        }
        for path, series in storage.compression_by_series.items()
        if (device := tree_id(path)) in rows.numbers
    }


def _number_fields(batches: Sequence[Batch]) -> tuple[list[str], list[list[tuple[int, Column]]]]:
    """The sorted names of all fields that have a value, and each batch's columns under those numbers."""
    spell = tree_node if batches[0].devices.table is None else str
    filled = [
        {
            spell(name): column
            for name, column in zip(batch.names, batch.columns, strict=True)
            if has_value(column)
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


def _counted(items: Sequence[bytes]) -> bytes:
    return _uvar(len(items)) + b"".join(items)


def _node(entries: Sequence[_Entry], kind: bytes) -> bytes:
    """A node of the index. Its targets lie back to back, so only the last one's end is written."""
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


def has_value(column: Column) -> bool:
    return column.null_count < column.length


def stored_fields(batch: Batch) -> dict[str, int]:
    """The type of each column for which tablets would have a series."""
    return {
        name: column.type
        for name, column in zip(batch.names, batch.columns, strict=True)
        if has_value(column) or (name in batch.kept and column.type != UNTYPED)
    }


def _schemas(rows: DeviceRows, compressions: Mapping[int, int]) -> dict[str | None, bytes]:
    """Each table's name and columns. The server rewrites a file that does not list the time column."""
    fields: dict[str, dict[str, int]] = {table: {} for table in rows.tags}
    for batch in rows.batches:
        if batch.devices.table is not None:
            fields[batch.devices.table].update(stored_fields(batch))
    schemas: dict[str | None, bytes] = {}
    for table, tags in rows.tags.items():
        columns = [(rows.time_names[table], int(DataType.TIMESTAMP), _TIME)]
        columns += [(name, int(DataType.STRING), _TAG) for name in tags]
        columns += [(name, kind, _FIELD) for name, kind in fields[table].items()]
        schemas[table] = _text(table) + _counted(
            [
                sized(name) + struct.pack(">BBBii", kind, encoding(kind), compressions[kind], 0, category)
                for name, kind, category in columns
            ]
        )
    return schemas


def sized(text: str) -> bytes:
    encoded = text.encode()
    return len(encoded).to_bytes(4) + encoded
