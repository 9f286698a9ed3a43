"""Streams a result into CSV, JSON Lines or Parquet. Each writer returns the number of rows."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

import click
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from iotpool.data.time import PER_SECOND
from iotpool.errors import DataError
from iotpool.query.result import Result

_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_ROW_GROUP_BYTES = 64 << 20
_SECONDS_OF_YEARS_1_TO_9999 = range(-62135596800, 253402300800)


def as_text(column: Any) -> Any:
    """An Arrow array as text that reads back to the same values. Nulls stay null."""
    if pa.types.is_binary(column.type):
        return _map_distinct(column, lambda blob: "0x" + blob.hex())
    if pa.types.is_timestamp(column.type):
        return _format_times(column)
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.match_substring_regex(text, r"^-?\d+$"), _join(text, ".0"), text)
    return text


def _format_times(column: Any) -> Any:
    """An Arrow array of timestamps as ISO 8601 text. One that is in no year 1 to 9999 stays a number."""
    ticks, per_second = column.cast(pa.int64()), PER_SECOND[column.type.unit]
    first = max(_SECONDS_OF_YEARS_1_TO_9999.start * per_second, -(2**63))
    last = min(_SECONDS_OF_YEARS_1_TO_9999.stop * per_second, 2**63) - 1
    is_date = pc.and_(pc.greater_equal(ticks, first), pc.less_equal(ticks, last))
    text = pc.strftime(pc.if_else(is_date, column, None), "%Y-%m-%dT%H:%M:%S%Ez")
    return pc.coalesce(text, ticks.cast(pa.string()))


def write_csv(result: Result, file: BinaryIO, *, verbatim: bool) -> int:
    rows = 0
    guarded: Counter[str] = Counter()

    def cells(column: Any, place: str) -> Any:
        if not pa.types.is_string(column.type):
            return as_text(column).fill_null("")
        if not verbatim:
            is_formula = pc.and_not(*(pc.match_substring_regex(column, rule) for rule in (_FORMULA, _NUMBER)))
            guarded[place] += is_formula.true_count
            column = pc.if_else(is_formula, _join("'", column), column)
        return _join('"', pc.replace_substring(column, '"', '""'), '"').fill_null("")

    file.write(",".join(cells(pa.array(result.columns), "the header").to_pylist()).encode() + b"\n")
    for batch in result.batches():
        columns = [
            cells(column, repr(name)) for name, column in zip(result.columns, batch.columns, strict=True)
        ]
        _write_lines(file, _join(pc.binary_join_element_wise(*columns, ","), "\n"))
        rows += batch.num_rows
    if +guarded:
        click.echo(
            f"Put a ' before text that a spreadsheet would run as a formula: {guarded.total():,} in "
            f"{', '.join(+guarded)}. --verbatim, JSON Lines and Parquet keep such text as it is.",
            err=True,
        )
    return rows


def write_json_lines(result: Result, file: BinaryIO) -> int:
    _require_distinct(result.columns)
    rows = 0
    for batch in result.batches():
        parts: list[Any] = []
        for name, column in zip(result.columns, batch.columns, strict=True):
            parts += [f"{',' if parts else '{'}{_json_text(name)}:", _json_values(column).fill_null("null")]
        _write_lines(file, _join(*parts, "}\n"))
        rows += batch.num_rows
    return rows


def write_parquet(result: Result, file: BinaryIO) -> int:
    _require_distinct(result.columns)
    rows = size = 0
    group = []
    with pyarrow.parquet.ParquetWriter(file, result.schema) as writer:
        for batch in result.batches():
            group.append(batch)
            rows, size = rows + batch.num_rows, size + batch.nbytes
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return rows


def _json_values(column: Any) -> Any:
    kind = column.type
    if pa.types.is_string(kind):
        return _map_distinct(column, _json_text)
    text = as_text(column)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return text
    quoted = _join('"', text, '"')
    return pc.if_else(pc.is_finite(column), text, quoted) if pa.types.is_floating(kind) else quoted


_json_text = json.JSONEncoder(ensure_ascii=False).encode


def _map_distinct(column: Any, convert: Callable[[Any], str]) -> Any:
    encoded = column.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _join(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, "")


def _write_lines(file: BinaryIO, lines: Any) -> None:
    file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())


def _require_distinct(names: list[str]) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError("this format cannot hold a name twice; rename one with AS", column=name)
