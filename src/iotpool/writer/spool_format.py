"""The files of a spool, in format 2. Numbers are little-endian, and checksums are CRC-32.

A *position* counts the bytes that a part of the spool has ever taken.

``spool.json``
    ``format``, ``model`` and ``database``. Only the folder itself has it, and ``failed*.jsonl``.
``spool.progress``
    The u64 positions at which the acknowledged rows begin (twice) and the unsent rows do, a byte that is 1
    after a clean close, and their checksum. The part's writer holds a ``flock`` on it.
``window.json``
    ``servers``: the signs of the server's run when it last had the acknowledged rows. ``deleted_before``:
    the position before which the pool may have deleted rows.
``<position, 20 digits>.rows``
    A segment of blocks. A block's head is ``iotpool`` and the byte 1; u64 position; u64 size of the rows;
    u32 size of the names; u32 number of rows; u32 checksum of names and rows; u32 checksum of the head so
    far. The names are the JSON ``[origins, layouts]`` of a `RowLog`, and the rows are its ``dump``.

Format 1 has no further parts, no ``window.json`` and one kind of cell less, so it is read as it is.
"""

import json
import os
import struct
import zlib
from typing import Any, NamedTuple

from iotpool.data.accumulate import RowLog

FORMAT = 2

_MAGIC = b"iotpool\1"
_PROGRESS = struct.Struct("<QQQ?")
_HEAD = struct.Struct("<8sQQIII")
_CHECKED_HEAD = _HEAD.size + 4
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Progress(NamedTuple):
    """How far a part's rows have got."""

    kept: int
    sent: int
    is_closed: bool

    def pack(self) -> bytes:
        return with_checksum(_PROGRESS.pack(self.kept, *self))

    @classmethod
    def parse(cls, data: bytes) -> "Progress | None":
        if len(data) != _PROGRESS.size + 4 or with_checksum(data[:-4]) != data:
            return None
        kept, _, sent, is_closed = _PROGRESS.unpack_from(data)
        return cls(kept, sent, is_closed)


class Head(NamedTuple):
    """The start of a block."""

    magic: bytes
    position: int  # so that a BLOB which holds a block is never taken for one
    data_size: int
    names_size: int
    rows: int
    checksum: int

    @property
    def size(self) -> int:
        return _CHECKED_HEAD + self.names_size + self.data_size


def with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(4, "little")


def encode(log: RowLog, position: int) -> list[bytes]:
    names, data = _to_json([log.origins, log.layouts]).encode(), log.dump()
    head = Head(_MAGIC, position, len(data), len(names), log.rows, zlib.crc32(data, zlib.crc32(names)))
    return [with_checksum(_HEAD.pack(*head)) + names, data]


def read_head(file: int, offset: int, position: int) -> Head | None:
    return _parse_head(os.pread(file, _CHECKED_HEAD, offset), position)


def _parse_head(data: bytes, position: int) -> Head | None:
    if len(data) != _CHECKED_HEAD or with_checksum(data[: _HEAD.size]) != data:
        return None
    head = Head(*_HEAD.unpack_from(data))
    return head if (head.magic, head.position) == (_MAGIC, position) else None


def read_log(file: int, offset: int, head: Head) -> RowLog | None:
    names = os.pread(file, head.names_size, offset + _CHECKED_HEAD)
    data = os.pread(file, head.data_size, offset + _CHECKED_HEAD + head.names_size)
    if zlib.crc32(data, zlib.crc32(names)) != head.checksum:
        return None
    try:
        origins, layouts = _as_tuples(json.loads(names))
        log = RowLog.load(list(origins), list(layouts), data)
    except (TypeError, ValueError):
        return None
    return log if log.rows == head.rows else None


def distance_to_next(file: int, offset: int, position: int, size: int) -> int:
    """From a damaged place to the next head that is whole, or else to the end of the file."""
    rest, at = os.pread(file, size - offset, offset), 0
    while (at := rest.find(_MAGIC, at + 1)) > 0:
        if _parse_head(rest[at : at + _CHECKED_HEAD], position + at):
            return at
    return size - offset


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if type(value) is list else value
