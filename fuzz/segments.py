"""A spool's segment. The first byte picks the model, and whether the rest is the file as it is.

If not, it is a count of rows, names and rows, which get a true head: no fuzzer gets past a checksum.
Every byte must be accounted for, as rows or as damage, and rows that load must make a request.
"""

import datetime as dt
import json
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from iotpool import DataError
from iotpool.data.accumulate import RowAccumulator, to_batches
from iotpool.data.tags import TagOrder
from iotpool.protocol.tablets import encode
from iotpool.writer import spool_format
from iotpool.writer.spool import Spool

LARGEST_ALLOCATION = 8
TABLE, RAW = 1, 2
FOLDER = tempfile.TemporaryDirectory(prefix="iotpool-fuzz-")


def with_head(body):
    names, _, data = body[1:].partition(b"\0")
    head = spool_format.Head(
        spool_format._MAGIC, 0, len(data), len(names), sum(body[:1]), zlib.crc32(names + data)
    )
    return spool_format.with_checksum(spool_format._HEAD.pack(*head)) + names + data


def run(data):
    if not data:
        return
    folder = Path(FOLDER.name)
    (folder / "spool.progress").write_bytes(b"")
    segment = folder / f"{0:020}.rows"
    segment.write_bytes(data[1:] if data[0] & RAW else with_head(data[1:]))
    spool = Spool.open_if_free(folder, 1 << 20)
    try:
        position = 0
        while position < spool.end:
            block = spool.read(position)
            assert position < block.end <= spool.end and (block.rows or block.damage)
            if block.rows:
                send(block.rows, table=bool(data[0] & TABLE))
            position = block.end
    finally:
        spool.abandon()


def send(log, table):
    log.retime("us")
    with suppress(ValueError):  # a date or text that is none
        assert len(log.read(log.rows)) == log.rows
    for batch in to_batches(log, table):
        with suppress(DataError):  # a name that the model refuses
            assert encode([batch], 1 << 20) is not None


def seeds():
    fields = {"v": 0.5, "i": 2**40, "b": True, "s": "é", "x": b"\1", "d": dt.date(2024, 2, 29), "n": None}
    fields["t"] = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    for table in False, True:
        for precision in "ms", None:
            rows = RowAccumulator(TagOrder(), table=table, types={"v": "FLOAT"})
            rows.follow(precision, "UTC", None)
            target, attributes = ("t", {"model": "m"}) if table else ("root.a", None)
            rows.write(target, 1, fields, {"k": "a"}, attributes)
            for time, value in enumerate([1, 2.5, "text", 2**53 + 1]):
                rows.write(target, time // 2, {"v": value}, {"k": "b"})
            log = rows.take()
            names = json.dumps([log.origins, log.layouts], separators=(",", ":")).encode()
            yield bytes([table, log.rows]) + names + b"\0" + log.dump()
            first = b"".join(spool_format.encode(log, 0))
            yield bytes([table | RAW]) + first + b"".join(spool_format.encode(log, len(first)))
