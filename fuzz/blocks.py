"""Result blocks. Two bytes pick the types of the time and of a value column; the rest is blocks.

What is decoded must read the same as Python objects and through Arrow, which checks every offset.
"""

import datetime as dt
from contextlib import suppress

import pyarrow as pa

from iotpool._core.rpc.tsblock_decoder import decode
from tests.support import blocks
from tests.support.blocks import array, block, dictionary

LARGEST_ALLOCATION = 160  # twice what a page of 8 KiB may take, since vectors double
BREAK = b"\xfe\xfd"
MOST_READ = 3000

# Each type's code, what its cells travel as, its type in Arrow, and some cells.
KINDS = [
    (None, blocks.INT64, None, [1, None, 3]),
    (blocks.TIMESTAMP, blocks.INT64, pa.int64(), [-1, None, 1_700_000_000_000]),
    (blocks.BOOLEAN, blocks.BOOLEAN, pa.bool_(), [True, None, False]),
    (blocks.INT32, blocks.INT32, pa.int32(), [1, 2, -3]),
    (blocks.FLOAT, blocks.FLOAT, pa.float32(), [None, 0.5, 2.0]),
    (blocks.DOUBLE, blocks.DOUBLE, pa.float64(), [0.1, 0.2, None]),
    (blocks.DATE, blocks.INT32, pa.date32(), [20240229, None, 10000101]),
    (blocks.TEXT, blocks.TEXT, pa.string(), ["é", None, ""]),
    (blocks.BLOB, blocks.TEXT, pa.binary(), ["ab", "ab", None]),
]


def run(data):
    chosen = [KINDS[byte % len(KINDS)] for byte in data[:2]]
    try:
        vectors = decode(data[2:].split(BREAK), [kind[0] for kind in chosen])
    except ValueError:
        return
    assert len({vector.rows for vector in vectors if vector is not None}) <= 1
    for vector, (_, _, arrow_type, _) in zip(vectors, chosen, strict=True):
        if vector is not None and vector.rows <= MOST_READ:
            compare(vector, arrow_type)


def compare(vector, arrow_type):
    try:
        cells = vector.to_list()
    except ValueError:
        assert vector.kind in (blocks.DATE, blocks.TEXT)
        return
    buffers = [buffer if buffer is None else pa.py_buffer(buffer) for buffer in vector.arrow_buffers()]
    column = pa.Array.from_buffers(arrow_type, vector.rows, buffers, vector.null_count)
    column.validate(full=True)
    assert repr(column.to_pylist()) == repr(cells)
    if vector.kind == blocks.TIMESTAMP:
        with suppress(OverflowError):
            epoch = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
            moments = vector.to_datetimes(1000, dt.UTC, None)
            assert [each and (each - epoch) // dt.timedelta(milliseconds=1) for each in moments] == cells


def seeds():
    for number, (_, sent, _, cells) in enumerate(KINDS):
        plain, entries = array(sent, cells), dictionary(array(sent, cells), 3, [2, 0, 1])
        for column in plain, blocks.run(array(sent, cells[:1])), entries, dictionary(entries, 3, [1, 1, 0]):
            yield bytes([1, number]) + BREAK.join([block(sent, 3, column)] * 2)
