"""Reads InfluxDB's line protocol, from a file or from a message."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.text.csv_normalize import count_lines
from iotpool._core.text.line_protocol import FieldType, Group, Verdict, read_columns, read_points
from iotpool.formats.arrays import Array, to_arrow
from iotpool.formats.input import Input
from iotpool.formats.measurements import LOT_BYTES, MeasurementSource, OtherLines, Points, Values
from iotpool.formats.source import Fault, Line, ReadOptions, Source

__all__ = ["REASONS", "open_sources", "read_points", "recognizes"]

REASONS = {
    Verdict.BAD_MEASUREMENT: "the line does not start with a measurement",
    Verdict.BAD_TAG: "a tag is not written as key=value",
    Verdict.REPEATED_TAG: "a tag key is on the line twice",
    Verdict.NO_FIELDS: "the line has no fields",
    Verdict.BAD_FIELD: "a field is not written as key=value",
    Verdict.BAD_VALUE: "a field's value is not a number or a boolean or a string in double quotes",
    Verdict.OUT_OF_RANGE: "a number is too large for its type",
    Verdict.OPEN_STRING: "a string has no closing quote",
    Verdict.BAD_TIME: "what follows the fields is not a timestamp",
    Verdict.NO_TIME: "the line has no timestamp",
}
_OTHER_LINES_AT_A_TIME = 20_000
_SKIPPED = {Verdict.BLANK: "blank", Verdict.COMMENT: "comment"}
_ARROW_TYPES = {
    FieldType.FLOAT: pa.float64(),
    FieldType.INTEGER: pa.int64(),
    FieldType.BOOLEAN: pa.bool_(),
    FieldType.STRING: pa.string(),
}
# `influx_inspect export` writes these above the points.
_STATEMENT = "CREATE DATABASE "
_CONTEXT = re.compile(rb"# CONTEXT-(DATABASE|RETENTION-POLICY): *(\S+)")
_OPENINGS = (b"# INFLUXDB EXPORT", b"# DDL", b"# DML", b"# These lines of line protocol")

# For each line: its verdict, its start and end in the text, and how many lines are before it.
Records = NDArray[np.int32]


class LineProtocolSource(MeasurementSource):
    """One measurement of a file of line protocol."""

    format_name = "line protocol"
    rejects_suffix = ".lp"


def recognizes(start: bytes) -> bool:
    """Whether a file that starts so is line protocol: at least half of its first lines are points."""
    lines = start.replace(b"\0", b"").decode(errors="replace").encode().splitlines(keepends=True)
    points, faults = read_points(b"".join(lines[:200]))
    # A single line without a time, such as "sensor id=5", may as well be the title of a table.
    timed = any(time is not None for *_, time in points)
    return len(points) >= max(len(faults) + (not timed), 1) or start.startswith(_OPENINGS)


def open_sources(file: Input, options: ReadOptions, stack: ExitStack) -> list[Source]:
    return LineProtocolSource.split(file, _lots(file, options), options, stack)


def _lots(file: Input, options: ReadOptions) -> Iterator[Points | OtherLines]:
    skip, earlier_lines = file.before_offset(options.encoding) if file.is_plain() else (0, 0)
    first_line, rest = earlier_lines + 1, b""
    contexts: dict[bytes, bytes] = {}
    for more, _ in chain(file.text(LOT_BYTES, options.encoding), [(b"", 0)]):
        text, skip = rest + more[skip:], max(skip - len(more), 0)
        groups, packed_records, used, line_count = read_columns(text, not more)
        records = np.frombuffer(packed_records, np.int32).reshape(-1, 4)
        for context in _CONTEXT.finditer(text, 0, used) if b"#" in text else ():
            if contexts.setdefault(context[1], context[2]) != context[2]:
                raise file.error(
                    "another database or retention policy begins here, and its points would mix with those"
                    " above; export one at a time, with influx_inspect's -database and -retention",
                    first_line + count_lines(text[: context.start()]),
                )
        # The lines and the breaks between them take turns in this array.
        spans = pa.py_buffer(np.append(records[:, 1:3], np.int32(used)))
        lines = pa.StringArray.from_buffers(2 * len(records), spans, pa.py_buffer(text))
        for group in groups:
            yield _points(group, records, lines, first_line)
        others = records[records[:, 0] != Verdict.POINT]
        for start in range(0, len(others), _OTHER_LINES_AT_A_TIME):
            yield _other_lines(text, others[start : start + _OTHER_LINES_AT_A_TIME], first_line)
        first_line, rest = first_line + line_count, text[used:]


def _points(group: Group, records: Records, lines: Array, first_line: int) -> Points:
    own = np.frombuffer(group.records.view(), np.int32)
    series = to_arrow(np.frombuffer(group.series_of_rows.view(), np.int32))
    tags = zip(group.tag_keys, zip(*group.series, strict=True), strict=True)
    points = Points(
        group.measurement,
        {key: pa.array(values, pa.string()).take(series) for key, values in tags},
        to_arrow(np.frombuffer(group.times.view(), np.int64)),
        [],
        records[own, 3].astype(np.intp) + first_line,
        lines.take(to_arrow(2 * own)),
    )
    for column in group.columns:
        rows: NDArray[Any] = np.frombuffer(column.rows.view(), np.int32)
        if column.type == FieldType.HUGE:
            points.faults.append(Fault(rows, column.name, "the unsigned integer is too large for INT64"))
            continue
        text = pa.StringArray.from_buffers(
            len(rows), pa.py_buffer(column.offsets.view()), pa.py_buffer(column.text.view())
        )
        points.fields.append(Values(column.name, rows, text.cast(_ARROW_TYPES[column.type])))
    return points


def _other_lines(text: bytes, records: Records, first_line: int) -> OtherLines:
    others = OtherLines()
    for verdict, start, end, number in records.tolist():
        line = Line(first_line + number, text[start:end].decode())
        if verdict in _SKIPPED or line.text.startswith(_STATEMENT):
            others.skipped[_SKIPPED.get(verdict, "header")] += 1
        else:
            others.malformed.append((line, REASONS[verdict]))
    return others
