"""Streams a query's result as a table, CSV, JSON Lines or Parquet. Each writer returns the number of rows."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, BinaryIO

import click
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from rich.cells import cell_len

from iotpool.data.time import PER_SECOND
from iotpool.query.arrow import in_chunks, require_distinct
from iotpool.query.result import Result

_FORMULA = r"^(\s*[-=+@]|[\t\r])"
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MAX_PADDED_WIDTH = 60
_ROW_GROUP_BYTES = 64 << 20
_SECONDS_OF_YEARS_1_TO_9999 = range(-62135596800, 253402300800)
_json_text = json.JSONEncoder(ensure_ascii=False).encode


def print_table(result: Result) -> int:
    """Prints every value whole. A later page may widen a column, since the earlier ones are already out."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    header = [_visible(name) for name in result.columns]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in result.schema.types]
    widths = [cell_len(name) for name in header]
    rows = 0

    def print_rows(columns: list[list[str]]) -> None:
        padded = map(_padded, columns, widths, numeric)
        sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True))
        sys.stdout.flush()

    def print_header() -> None:
        print_rows([[name, "-" * width] for name, width in zip(header, widths, strict=True)])

    for batch in result.batches():
        columns = [_table_cells(column) for column in batch.columns]
        for index, cells in enumerate(columns):
            widest = max(map(len if "".join(cells).isascii() else cell_len, cells))
            widths[index] = max(widths[index], min(widest, _MAX_PADDED_WIDTH))
        if not rows:
            print_header()
        print_rows(columns)
        rows += batch.num_rows
    if not rows:
        print_header()
    return rows


def write_csv(result: Result, file: BinaryIO, *, verbatim: bool) -> int:
    """Unless ``verbatim``, puts a ' before text that a spreadsheet would run as a formula, and says so."""
    rows = 0
    formulas: Counter[str] = Counter()

    def cells(column: Any, place: str) -> Any:
        if not pa.types.is_string(column.type):
            return _as_text(column).fill_null("")
        if not verbatim:
            is_formula = pc.and_not(*(pc.match_substring_regex(column, rule) for rule in (_FORMULA, _NUMBER)))
            formulas[place] += is_formula.true_count
            column = pc.if_else(is_formula, _join("'", column), column)
        return _join('"', pc.replace_substring(column, '"', '""'), '"').fill_null("")

    file.write(",".join(cells(pa.array(result.columns), "the header").to_pylist()).encode() + b"\n")
    for batch in result.batches():
        columns = [
            cells(column, repr(name)) for name, column in zip(result.columns, batch.columns, strict=True)
        ]
        _write_lines(file, _join(pc.binary_join_element_wise(*columns, ","), "\n"))
        rows += batch.num_rows
    if +formulas:
        click.echo(
            f"Put a ' before text that a spreadsheet would run as a formula: {formulas.total():,} in "
            f"{', '.join(+formulas)}. --verbatim, JSON Lines and Parquet keep such text as it is.",
            err=True,
        )
    return rows


def write_json_lines(result: Result, file: BinaryIO) -> int:
    require_distinct(result.columns, "JSON Lines")
    rows = 0
    for batch in result.batches():
        parts: list[Any] = []
        for name, column in zip(result.columns, batch.columns, strict=True):
            parts += [f"{',' if parts else '{'}{_json_text(name)}:", _json_values(column).fill_null("null")]
        _write_lines(file, _join(*parts, "}\n"))
        rows += batch.num_rows
    return rows


def write_parquet(result: Result, file: BinaryIO) -> int:
    require_distinct(result.columns, "Parquet")
    rows = 0
    with pyarrow.parquet.ParquetWriter(file, result.schema) as writer:
        for row_group in in_chunks(result.batches(), _ROW_GROUP_BYTES):
            writer.write_table(row_group)
            rows += row_group.num_rows
    return rows


def _table_cells(column: Any) -> list[str]:
    if pa.types.is_string(column.type):
        return ["null" if text is None else _visible(text) for text in column.to_pylist()]
    return list(_as_text(column).fill_null("null").to_pylist())


def _visible(text: str) -> str:
    """Text as it is, or as a Python literal where the bare text would mislead or act on the terminal."""
    is_plain = text.isprintable() and text == text.strip() and text != "null" and text[:1] not in "'\""
    return text if is_plain else repr(text)


def _padded(cells: list[str], width: int, is_numeric: bool) -> list[str]:
    justify = str.rjust if is_numeric else str.ljust
    return [justify(cell, width if cell.isascii() else width + len(cell) - cell_len(cell)) for cell in cells]


def _json_values(column: Any) -> Any:
    kind = column.type
    if pa.types.is_string(kind):
        return _map_distinct(column, _json_text)
    text = _as_text(column)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return text
    quoted = _join('"', text, '"')
    return pc.if_else(pc.is_finite(column), text, quoted) if pa.types.is_floating(kind) else quoted


def _write_lines(file: BinaryIO, lines: Any) -> None:
    file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "")[0].as_buffer())


def _as_text(column: Any) -> Any:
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
    """An Arrow array of timestamps as ISO 8601 text. A time outside the years 1 to 9999 stays a number."""
    ticks, per_second = column.cast(pa.int64()), PER_SECOND[column.type.unit]
    first = max(_SECONDS_OF_YEARS_1_TO_9999.start * per_second, -(2**63))
    last = min(_SECONDS_OF_YEARS_1_TO_9999.stop * per_second, 2**63) - 1
    is_date = pc.and_(pc.greater_equal(ticks, first), pc.less_equal(ticks, last))
    text = pc.strftime(pc.if_else(is_date, column, None), "%Y-%m-%dT%H:%M:%S%Ez")
    return pc.coalesce(text, ticks.cast(pa.string()))


def _map_distinct(column: Any, convert: Callable[[Any], str]) -> Any:
    encoded = column.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def _join(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, "")
