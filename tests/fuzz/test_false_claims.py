"""What a reply or a spool claims is checked before memory is spent on it, or anything trusts it."""

import struct
import tracemalloc
from contextlib import contextmanager

import pytest

from fuzz.replay import framed, reply
from iotpool import DataType
from iotpool._core.rpc.tsblock_decoder import decode
from iotpool.data.accumulate import RowLog
from iotpool.protocol import structs
from iotpool.protocol.messages import BINARY, COMPACT
from tests.support.blocks import INT64, array, block, run

PADDING = bytes(1 << 18)


@contextmanager
def refused_within(size, reason):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=reason):
            yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("encoding", "fields", "reason"),
    [
        (BINARY, b"\x0f\0\3\x0c\0\4\0\0" * 12, "more bytes"),
        (COMPACT, b"\x39\xfc\x80\x80\x10" * 12, "more bytes"),
        (BINARY, b"\x0f\0\3\x0c\0\0\0\1" * 100_000, "nests"),
        (COMPACT, b"\x39\x1c" * 100_000, "nests"),
        (BINARY, b"\x0c\0\x63" * 100_000, "nests"),
        (BINARY, b"\x0b\0\2\x7f\xff\xff\xff", "more bytes"),
        (BINARY, b"\x0b\0\2\xff\xff\xff\xff", "negative"),
        (COMPACT, b"\x28\xff\xff\xff\xff\x0f", "too large"),
        (COMPACT, b"\x15" + b"\xff" * 100_000, "too large"),
        (COMPACT, b"\x15\x90\x83\x80\x80\x10", "too large"),  # Its low 32 bits say 200.
        (BINARY, b"\x0f\0\x63\0\x7f\xff\xff\xff", "unknown type"),
        (COMPACT, b"\x9b\xff\xff\xff\xff\x07\x33", "more bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reply_is_refused_before_thrift_allocates_or_recurses(encoding, fields, reason):
    opening = reply(encoding, "openSession", structs.TSOpenSessionResp(structs.TSStatus()))[4:-3]
    frame = framed(opening + fields + PADDING)
    with refused_within(100_000, reason):
        encoding.decode(frame)


def test_the_parts_of_a_long_status_must_be_statuses():
    opening = reply(BINARY, "insertRecord", structs.TSStatus())[4:-2]
    hidden = b"\x0f\0\3\x0c\x01\0\0\0"  # As bytes it is harmless. As a status it claims 16 million parts.
    frame = framed(opening + b"\x0f\0\3\x03\0\0\0\x08" + hidden + PADDING)
    with refused_within(1 << 20, "not a list of statuses"):
        BINARY.decode(frame)


def test_a_small_reply_cannot_expand_to_gigabytes():
    with refused_within(160 << 20, "limit"):
        decode([block(INT64, 2**20, run(array(INT64, [1])))] * 200, [None, INT64])


ORIGIN, LAYOUT = ("t", (("k", None),), (("m", "x"),)), (("a", "b"), (-1, 4), True)


@pytest.mark.parametrize(
    ("origin", "layout"),
    [
        (("t",), LAYOUT),
        ((None, (), ()), LAYOUT),
        (("t", (("k",),), ()), LAYOUT),
        (("t", (), (("m", 1),)), LAYOUT),
        (("\ud800", (), ()), LAYOUT),
        (ORIGIN, ()),
        (ORIGIN, (("a", "b"), (), True)),
        (ORIGIN, (("a", "a"), (-1, -1), True)),
        (ORIGIN, (("a",), (7,), True)),
        (ORIGIN, (("a",), (2**40,), True)),
        (ORIGIN, (("a",), (-1,), None)),
    ],
    ids=ascii,
)
def test_a_log_with_malformed_names_is_refused(origin, layout):
    assert RowLog.load([ORIGIN], [LAYOUT], b"").origins == [ORIGIN]
    with pytest.raises(ValueError, match=r"malformed|surrogate"):
        RowLog.load([origin], [layout], b"")


@pytest.mark.parametrize(("kind", "good"), [("BOOLEAN", 1), ("INT32", -5), ("DATE", 20240229)])
def test_a_log_with_a_number_too_wide_for_its_type_is_refused(kind, good):
    def load(number):
        row = struct.pack("<IIIBqBq", 30, 0, 0, 3, 1, DataType[kind], number)
        return RowLog.load([ORIGIN], [(("a",), (-1,), True)], row)

    assert load(good).rows == 1
    with pytest.raises(ValueError, match="malformed"):
        load(good + 2**48)
