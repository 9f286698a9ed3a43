"""Line protocol, read as a file and as a message. Both must find the same points, and lose no line."""

import numpy as np
import pyarrow as pa

from iotpool._core.text.line_protocol import FieldType, Verdict, read_columns, read_points

LARGEST_ALLOCATION = 8
TYPES = {FieldType.FLOAT: pa.float64(), FieldType.INTEGER: pa.int64(), FieldType.HUGE: pa.uint64()}
TYPES |= {FieldType.BOOLEAN: pa.bool_(), FieldType.STRING: pa.string()}


def run(data):
    text = data.decode(errors="replace").encode()  # Both callers check that it is UTF-8.
    points, faults = read_points(text)
    groups, records, used, line_count = read_columns(text, True)
    records = np.frombuffer(records, np.int32).reshape(-1, 4).tolist()
    assert (used, line_count) == (len(text), len(text.splitlines()))
    assert [line for _, start, end, _ in records for line in text[start:end].splitlines() or [b""]] == (
        text.splitlines()
    )
    assert len(points) + len(faults) == sum(
        each[0] not in (Verdict.BLANK, Verdict.COMMENT) for each in records
    )
    rows = [row for _, *row in sorted(row for group in groups for row in rows_of(group))]
    timed = [point for _, *point in points if point[-1] is not None]
    for (*series, values, time), (*same_series, fields, same_time) in zip(rows, timed, strict=True):
        assert (series, time, {name for name, _ in values}) == (same_series, same_time, fields.keys())
        # A field that is on the line in two types has both in the columns.
        assert all(pair in values for pair in fields.items())
    assert read_columns(text, False)[2] <= len(text)


def rows_of(group):
    records, series = (
        np.frombuffer(each, np.int32).tolist() for each in (group.records.view(), group.series_of_rows.view())
    )
    values = [[] for _ in records]
    for column in group.columns:
        rows = np.frombuffer(column.rows.view(), np.int32).tolist()
        cells = pa.StringArray.from_buffers(
            len(rows), pa.py_buffer(column.offsets.view()), pa.py_buffer(column.text.view())
        )
        cells.validate(full=True)
        for row, value in zip(rows, cells.cast(TYPES[column.type]).to_pylist(), strict=True):
            values[row].append((column.name, value))
    for row, time in enumerate(np.frombuffer(group.times.view(), np.int64).tolist()):
        tags = dict(zip(group.tag_keys, group.series[series[row]], strict=True))
        yield records[row], group.measurement, tags, values[row], time


def seeds():
    for end in b"\n", b"\r\n":
        yield b"kiln,zone=a,hall=n temp=810.5,fan=1i 1714550400000000000" + end + b"kiln temp=-1e-3 5" + end
        yield rb'a\ b\,,k\==v\\ s="q\"\\",b=T,c=false -1' + end + b"# note" + end + end
        yield b'm s="two' + end + b'lines",u=18446744073709551615u,i=-9223372036854775808i 1' + end
        yield b'm v=1,v=2,v=3i 1%bm,t=a,t=b v=1 1%bm s="open%b\0\0m v=1.7e308' % (end, end, end)
