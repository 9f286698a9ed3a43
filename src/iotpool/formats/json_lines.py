"""JSON Lines: one flat object a line."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.json

from iotpool._core.text.csv_normalize import count_lines
from iotpool.formats.arrays import Rows, compute, one_array, present
from iotpool.formats.input import Input
from iotpool.formats.source import REJECT_COLUMNS, Block, Line, Piece, ReadOptions, Source, Typed
from iotpool.formats.values import flattened

_PIECE_BYTES = 4 << 20
_DECORATION = re.compile(r"\s*(//|```\w*\s*$|[][]\s*$)")
_LINE_START = re.compile(r'^\s*\{("iotpool_line": \d+, "iotpool_reason": "[^"]*", )?')


class JsonLinesSource(Source):
    """Keys may first appear on any line, so ``names`` are only those of the first lines."""

    rejects_suffix = ".jsonl"

    def __init__(self, file: Input, options: ReadOptions) -> None:
        self.input, self._encoding = file, options.encoding
        first_lines = next(file.text(16 << 10, options.encoding))[0]
        sample = _JsonPiece(self, first_lines, 1, 0).objects
        if not sample:
            raise file.error("only JSON Lines can be imported: one whole object on each line")
        self.names = self.checked_names(list(dict.fromkeys(key for _, row in sample for key in row)))
        # Left to itself, pyarrow would turn these into timestamps and forget their offsets.
        texts = {key for _, row in sample for key, value in row.items() if type(value) is str}
        self.text_schema = pa.schema([(name, pa.string()) for name in self.names if name in texts])

    def describe(self) -> str:
        return "JSON Lines"

    def rejects_header(self, conventions: Sequence[str]) -> str:
        return ""

    def rejects_line(self, line: Line, reason: str) -> str:
        added = json.dumps(dict(zip(REJECT_COLUMNS, (line.number, reason), strict=True)), ensure_ascii=False)
        return f"{added[:-1]}, {_LINE_START.sub('', line.text)}\n"

    def is_heading(self, line: Line) -> bool:
        return _DECORATION.match(line.text) is not None

    def pieces(self) -> Iterator[Piece]:
        line = 1
        for text, position in self.input.text(_PIECE_BYTES, self._encoding):
            yield _JsonPiece(self, text, line, position)
            line += count_lines(text)


class _JsonPiece(Piece):
    def __init__(self, source: JsonLinesSource, text: bytes, first_line: int, position: int) -> None:
        self._source, self._text, self._first_line, self.position = source, text, first_line, position

    def read(self) -> Block:
        block = self._read_uniform() or self._read_mixed()
        self._source.checked_names(list(block.columns))
        return block

    def _read_uniform(self) -> Block | None:
        """pyarrow's reading, if every line is an object and every value came through unchanged."""
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(self._text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(self._text) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self._source.text_schema),
            )
        except pa.ArrowException:
            return None
        columns = dict(zip(table.column_names, map(one_array, table.columns), strict=True))
        lines = count_lines(self._text) + (not self._text.endswith(b"\n"))
        if table.num_rows != lines or not all(map(_is_exact, columns.values())):
            return None
        texts = {name: table.num_rows for name, cells in columns.items() if cells.type == pa.string()}
        typed = {name: present(cells) for name, cells in columns.items() if name not in texts}
        return Block(columns, table.num_rows, texts, typed=typed)

    def _read_mixed(self) -> Block:
        rows = [row for _, row in self.objects]
        texts = Counter(key for row in rows for key, value in row.items() if type(value) is str)
        block = Block({}, len(rows), texts, len(self.malformed()))
        names = list(dict.fromkeys(key for row in rows for key in row))
        self._source.checked_names(names)
        for name in names:
            block.add(name, [_spelled(row.get(name)) for row in rows])
        return block

    @cached_property
    def _parsed(self) -> list[tuple[Line, dict[str, Any] | str]]:
        numbered = enumerate(self._text.splitlines(), self._first_line)
        lines = [Line(number, text.decode()) for number, text in numbered if text.strip()]
        return [(line, _parse(line.text)) for line in lines]

    @property
    def objects(self) -> list[tuple[Line, dict[str, Any]]]:
        return [(line, row) for line, row in self._parsed if isinstance(row, dict)]

    def lines(self, rows: Rows) -> list[Line]:
        objects = self.objects
        return [objects[row][0] for row in rows]

    def malformed(self) -> list[tuple[Line, str]]:
        return [(line, reason) for line, reason in self._parsed if isinstance(reason, str)]


def _is_exact(cells: Any) -> bool:
    if cells.type == pa.float64():  # Among fractions, pyarrow rounds a large integer.
        return (compute().max(compute().abs(cells)).as_py() or 0) < 2**53
    return cells.type in (pa.string(), pa.int64(), pa.bool_(), pa.null())


def _flat_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError("a key is repeated")
    return row


_DECODER = json.JSONDecoder(
    parse_int=Typed, parse_float=Typed, parse_constant=Typed, object_pairs_hook=_flat_object
)


def _parse(text: str) -> dict[str, Any] | str:
    """The line's object, or what is wrong with it."""
    try:
        row = _DECODER.decode(text.rstrip().removesuffix(","))
        if not isinstance(row, dict):
            return "the line is not a JSON object"
        flat = _flat_object(list(flattened(row, "")))
        if "\\u" in text:
            json.dumps(flat, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
        return flat
    except (ValueError, RecursionError) as error:
        return f"the line is not valid JSON ({getattr(error, 'msg', error)})"


def _spelled(value: Any) -> str | None:
    return Typed("true" if value else "false") if isinstance(value, bool) else value
