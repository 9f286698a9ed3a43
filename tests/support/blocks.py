"""Builds the blocks of a query's reply. A column is (encoding, bytes)."""

import struct

import numpy as np

from iotpool.protocol import structs

BOOLEAN, INT32, INT64, FLOAT, DOUBLE, TEXT, TIMESTAMP, DATE, BLOB = 0, 1, 2, 3, 4, 5, 8, 9, 10
FORMATS = {INT32: ">i", INT64: ">q", FLOAT: ">f", DOUBLE: ">d"}


def count(number):
    return struct.pack(">i", number)


def bits(flags):
    return np.packbits(np.array(flags, bool)).tobytes()


def array(kind, values):
    nulls = b"\1" + bits([value is None for value in values]) if None in values else b"\0"
    stored = [value for value in values if value is not None]
    if kind == BOOLEAN:
        return 0, nulls + bits([bool(value) for value in values])
    if kind == TEXT:
        return 3, nulls + b"".join(count(len(text.encode())) + text.encode() for text in stored)
    data = b"".join(struct.pack(FORMATS[kind], value) for value in stored)
    return struct.calcsize(FORMATS[kind]) // 4, nulls + data


def run(column):
    return 4, bytes([column[0]]) + column[1]


def dictionary(column, size, indexes):
    return 5, bytes([column[0]]) + count(size) + column[1] + b"".join(map(count, [len(indexes), *indexes]))


def block(kind, rows, column):
    time = run(array(INT64, [7]))
    return count(1) + bytes([kind]) + count(rows) + bytes([time[0], column[0]]) + time[1] + column[1]


def answer(**columns):
    """The reply to a query whose columns are these lists of text or integers."""
    kinds = [TEXT if isinstance(values[0], str) else INT32 for values in columns.values()]
    encoded = [run(array(INT64, [7])), *map(array, kinds, columns.values())]
    head = count(len(kinds)) + bytes(kinds) + count(len(next(iter(columns.values()))))
    rows = head + bytes(encoding for encoding, _ in encoded) + b"".join(data for _, data in encoded)
    types = ["TEXT" if kind == TEXT else "INT32" for kind in kinds]
    return structs.TSExecuteStatementResp(
        structs.TSStatus(200), 1, list(columns), ignoreTimeStamp=True, dataTypeList=types, queryResult=[rows]
    )
