"""Prints a result as a table, page by page. No value is cut, and none can act on the terminal."""

import sys
from typing import Any

import click
import pyarrow as pa
from rich.cells import cell_len

from iotpool.cli.export import as_text
from iotpool.query.result import Result

_NULL = "null"
_WIDEST_PADDING = 60


def print_table(result: Result) -> int:
    """Returns the number of rows. A later page may widen a column, since earlier ones are already out."""
    header = [_visible(name) for name in result.columns]
    numeric = [pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in result.schema.types]
    widths = [cell_len(name) for name in header]
    rows = 0

    def pad(cells: list[str], index: int) -> list[str]:
        width = widths[index]
        justify = str.rjust if numeric[index] else str.ljust
        return [
            justify(cell, width if cell.isascii() else width + len(cell) - cell_len(cell)) for cell in cells
        ]

    def print_header() -> None:
        click.secho("  ".join(pad([name], index)[0] for index, name in enumerate(header)).rstrip(), bold=True)
        click.echo("  ".join("-" * width for width in widths))

    for batch in result.batches():
        columns = [_cells(column) for column in batch.columns]
        for index, cells in enumerate(columns):
            widths[index] = max(widths[index], min(max(map(len, cells)), _WIDEST_PADDING))
            if not "".join(cells).isascii():
                widths[index] = max(widths[index], min(max(map(cell_len, cells)), _WIDEST_PADDING))
        if not rows:
            print_header()
        padded = [pad(cells, index) for index, cells in enumerate(columns)]
        sys.stdout.writelines("  ".join(row).rstrip() + "\n" for row in zip(*padded, strict=True))
        sys.stdout.flush()
        rows += batch.num_rows
    if not rows:
        print_header()
    return rows


def _cells(column: Any) -> list[str]:
    if pa.types.is_string(column.type):
        return [_NULL if text is None else _visible(text) for text in column.to_pylist()]
    cells: list[str] = as_text(column).fill_null(_NULL).to_pylist()
    return cells


def _visible(text: str) -> str:
    """Text as it is, or as a Python literal where the bare text would mislead or hold control codes."""
    is_plain = text.isprintable() and text == text.strip() and text != _NULL and text[:1] not in "'\""
    return text if is_plain else repr(text)
