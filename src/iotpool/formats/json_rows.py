"""JSON: an object on each line, or a document that is an array of objects."""

import codecs
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from iotpool._core.text.csv_normalize import count_lines
from iotpool.errors import DataError
from iotpool.formats.arrays import Rows, compute, one_array, present
from iotpool.formats.input import MAX_LINE_BYTES, Input
from iotpool.formats.source import (
    MAX_COLUMNS,
    REJECT_COLUMNS,
    Block,
    Line,
    LineKind,
    Piece,
    ReadOptions,
    Source,
    Typed,
)
from iotpool.formats.values import MAX_VALUES, distinct_keys, rows_in

_PIECE_BYTES = 4 << 20
_SAMPLE_BYTES = 16 << 10
_SAMPLE_LINES = 64
# A column leaves out its empty cells if it has a value in fewer than one of so many rows.
_SPARSE = 8
_DECORATION = re.compile(r"\s*(```\w*|[][]|\[\s*\])\s*$")
_LINE_START = re.compile(r'^\s*\{("iotpool_line": \d+, "iotpool_reason": "[^"]*", )?')
_BETWEEN_OBJECTS = re.compile(r"(?:[][\s,\0]|//.*\n|```\w*)*")
_ARRAY_ON_A_LINE = re.compile(r"\[[ \t]*\{")
_ARROW_TYPES = {
    str: pa.string(),
    float: pa.float64(),
    int: pa.int64(),
    bool: pa.bool_(),
    type(None): pa.null(),
}

_Row = dict[str, Any]


class JsonSource(Source):
    """Objects as rows. Keys may first appear in any of them, so ``names`` are only those of the first."""

    rejects_suffix = ".jsonl"

    def __init__(self, file: Input, options: ReadOptions) -> None:
        self.input, self._encoding, self.time_names = file, options.encoding, options.time
        self._is_document = self._starts_as_document()
        self.appendable = not self._is_document and file.is_plain()
        self.names = self.checked_names(
            list(dict.fromkeys(key for _, row in self._first_rows() for key in row))
        )

    def _first_rows(self) -> list[tuple[Line, _Row]]:
        pieces = (
            self._document_pieces(_SAMPLE_BYTES)
            if self._is_document
            else self._line_pieces(_SAMPLE_BYTES, 0, 1)
        )
        error = None
        for piece in islice(pieces, _SAMPLE_LINES):
            if piece.rows:
                return piece.rows
            for line, reason in piece.malformed():
                if error is None and self.kind_of(line) is LineKind.DATA:
                    error = self.input.error(reason, line.number)
        raise error or self.input.error("no JSON object was found")

    def _starts_as_document(self) -> bool:
        """Whether the first object spans lines, or shares its line with the start of an array."""
        head = next(self.input.utf8_chunks(_SAMPLE_BYTES, self._encoding))[0].decode(errors="ignore")
        start = head.index("{")
        if _ARRAY_ON_A_LINE.search(head, 0, start + 1):
            return True
        lines = head[start:].split("\n", 2)
        if len(lines) == 1 or not isinstance(_decode(lines[0]), str):
            return False
        try:
            return "\n" in next(self._objects()).text
        except DataError:  # Its first line is damaged.
            return False

    def describe(self) -> str:
        return "JSON" if self._is_document else "JSON Lines"

    def rejects_header(self, conventions: Sequence[str]) -> str:
        return ""

    def rejects_line(self, line: Line, reason: str) -> str:
        added = json.dumps(dict(zip(REJECT_COLUMNS, (line.number, reason), strict=True)), ensure_ascii=False)
        one_line = re.sub(r"[\r\n]\s*", " ", line.text)
        return f"{added[:-1]}, {_LINE_START.sub('', one_line)}\n"

    def kind_of(self, line: Line) -> LineKind:
        if line.text.lstrip().startswith("//"):
            return LineKind.COMMENT
        return LineKind.DECORATION if _DECORATION.match(line.text) else LineKind.DATA

    def pieces(self) -> Iterator[Piece]:
        if self._is_document:
            return self._document_pieces(_PIECE_BYTES // 2)
        skip, lines = self.input.before_offset(self._encoding) if self.appendable else (0, 0)
        return self._line_pieces(_PIECE_BYTES, skip, lines + 1)

    def _line_pieces(self, size: int, skip: int, line: int) -> Iterator["_JsonPiece"]:
        for text, position in self.input.text(size, self._encoding):
            text, skip = text[skip:], max(skip - len(text), 0)
            if text:
                yield _JsonPiece(self, text, position, first_line=line)
                line += count_lines(text)

    def _document_pieces(self, size: int) -> Iterator["_JsonPiece"]:
        objects: list[Line] = []
        filled = done = 0
        for each in self._objects():
            if filled >= size:
                yield _JsonPiece(self, b"", min(done, self.input.size), objects=objects)
                objects, filled = [], 0
            objects.append(each)
            filled, done = filled + len(each.text), done + len(each.text)
        yield _JsonPiece(self, b"", self.input.size, objects=objects)

    def _objects(self) -> Iterator[Line]:
        """The outermost objects of a document, however it is laid out in lines, with few in memory."""
        chunks = codecs.iterdecode(
            (chunk for chunk, _ in self.input.utf8_chunks(1 << 20, self._encoding)), "utf-8"
        )
        text, place, line = "", 0, 1
        while True:
            start = _BETWEEN_OBJECTS.match(text, place).end()  # type: ignore[union-attr]
            try:
                end = _FIND_END.raw_decode(text, start)[1]
            except (ValueError, RecursionError) as error:
                if len(text) - start > MAX_LINE_BYTES:
                    problem = f"is larger than the limit of {MAX_LINE_BYTES >> 20} MiB, or is not valid JSON"
                elif more := "".join(islice(chunks, 1 + ((len(text) - start) >> 20))):
                    text, place = text[place:] + more, 0
                    continue
                elif start == len(text):
                    return
                else:
                    problem = f"is not valid JSON ({getattr(error, 'msg', error)})"
                line += text.count("\n", place, start)
                raise self.input.error(f"the object that begins here {problem}", line) from error
            line += text.count("\n", place, start)
            yield Line(line, text[start:end])
            line, place = line + text.count("\n", start, end), end


class _JsonPiece(Piece):
    """Some lines of JSON Lines as ``text``, or some ``objects`` of a document."""

    def __init__(
        self,
        source: JsonSource,
        text: bytes,
        position: int,
        *,
        first_line: int = 1,
        objects: Sequence[Line] = (),
    ) -> None:
        self._source, self._text, self.position = source, text, position
        self._first_line, self._objects = first_line, objects
        self._malformed = self._blanks = 0

    def read(self) -> Block:
        block = self._read_uniform() or self._read_mixed()
        self._source.checked_names(list(block.columns))
        return block

    def _read_uniform(self) -> Block | None:
        """pyarrow's reading, if every line is a flat object like some examples, and no value is changed."""
        text = self._text or "\n".join(each.text.replace("\n", " ") for each in self._objects).encode()
        lines = count_lines(text) + (not text.endswith(b"\n"))
        if (schema := _schema_of(text, lines)) is None:
            return None
        try:
            table = pyarrow.json.read_json(
                pa.BufferReader(text),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
            )
        except pa.ArrowException:
            return None
        columns = dict(zip(table.column_names, map(one_array, table.columns), strict=True))
        if table.num_rows != lines or any(map(_may_be_rounded, columns.values())):
            return None
        texts = {name: table.num_rows for name, cells in columns.items() if cells.type == pa.string()}
        typed = {name: present(cells) for name, cells in columns.items() if name not in texts}
        return Block(columns, table.num_rows, texts, typed=typed)

    def _read_mixed(self) -> Block:
        rows_of, cells_of = defaultdict(list), defaultdict(list)
        for place, (_, row) in enumerate(self.rows):
            for name, value in row.items():
                rows_of[name].append(place)
                cells_of[name].append(Typed("true" if value else "false") if type(value) is bool else value)
        self._source.checked_names(list(cells_of))
        texts = {name: sum(type(cell) is str for cell in cells) for name, cells in cells_of.items()}
        block = Block({}, len(self.rows), texts, self._malformed, skipped=Counter(blank=self._blanks))
        is_small = block.size * len(cells_of) <= _SPARSE * sum(map(len, cells_of.values()))
        for name, cells in cells_of.items():
            if not is_small and len(cells) * _SPARSE < block.size:
                block.sparse[name] = np.array(rows_of[name])
            elif len(cells) < block.size:
                by_row = dict(zip(rows_of[name], cells, strict=True))
                cells = list(map(by_row.get, range(block.size)))
            block.add(name, cells)
        return block

    def _parsed(self) -> Iterator[tuple[Line, list[_Row] | str]]:
        """Each line with its rows, or with what is wrong with it."""
        numbered = enumerate(self._text.splitlines(), self._first_line)
        lines: Iterable[Line] = (Line(number, text.strip(b"\0").decode()) for number, text in numbered)
        for line in self._objects or lines:
            value: _Row | list[_Row] | str = _decode(line.text) if line.text.strip() else []
            try:
                yield line, rows_in(value, self._source.time_names) if isinstance(value, dict) else value
            except (ValueError, RecursionError) as error:
                yield line, f"the object cannot be made a row ({error})"

    @cached_property
    def rows(self) -> list[tuple[Line, _Row]]:
        """Each row with its line. One of several readings in an object gets a line that holds only itself."""
        found = []
        for line, rows in self._parsed():
            self._malformed += isinstance(rows, str)
            self._blanks += not rows
            if not isinstance(rows, str):
                found += [(line if len(rows) == 1 else Line(line.number, ""), row) for row in rows]
        return found

    def lines(self, rows: Rows) -> list[Line]:
        found = (self.rows[row] for row in rows)
        return [line if line.text else Line(line.number, _encode(row)) for line, row in found]

    def malformed(self) -> Iterator[tuple[Line, str]]:
        return ((line, reason) for line, reason in self._parsed() if isinstance(reason, str))


def _schema_of(text: bytes, lines: int) -> Any:
    """The columns that some lines from all over the text have. None if they are nested or mostly empty.

    Left to find them itself, pyarrow would give every key a cell in every row, and read times its own way.
    """
    starts = {text.rfind(b"\n", 0, len(text) * step // _SAMPLE_LINES) + 1 for step in range(_SAMPLE_LINES)}
    types: dict[str, set[type]] = defaultdict(set)
    for start in sorted(starts):
        end = text.find(b"\n", start)
        line = text[start : end if end >= 0 else None]
        try:
            for name, value in json.loads(line if line.count(b",") < MAX_COLUMNS else b"").items():
                types[name].add(type(value))
        except (ValueError, AttributeError, RecursionError):
            return None
    if any(kinds - set(_ARROW_TYPES) for kinds in types.values()) or len(types) * lines > len(text):
        return None
    widest = {name: next(kind for kind in _ARROW_TYPES if kind in kinds) for name, kinds in types.items()}
    return pa.schema([(name, _ARROW_TYPES[kind]) for name, kind in widest.items()])


def _may_be_rounded(cells: Any) -> bool:
    """Among fractions, pyarrow rounds a large integer."""
    return bool(cells.type == pa.float64() and (compute().max(compute().abs(cells)).as_py() or 0) >= 2**53)


_DECODER = json.JSONDecoder(
    parse_int=Typed, parse_float=Typed, parse_constant=Typed, object_pairs_hook=distinct_keys
)
_FIND_END = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)


def _decode(text: str) -> _Row | str:
    """A line's object, with numbers as they are spelled, or what is wrong with the line."""
    if not text.lstrip().startswith("{"):
        return "the line is not a JSON object"
    if len(text) > MAX_VALUES and text.count(",") > MAX_VALUES:
        return f"the object has more values than the limit of {MAX_VALUES:,}"
    try:
        value: _Row = _DECODER.decode(text.rstrip().removesuffix(","))
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()  # Refuses half a surrogate pair.
    except (ValueError, RecursionError) as error:
        return f"the line is not valid JSON ({getattr(error, 'msg', error)})"
    return value


def _encode(row: _Row) -> str:
    cells = (cell if type(cell) is Typed else json.dumps(cell, ensure_ascii=False) for cell in row.values())
    return "{" + ", ".join(f"{json.dumps(key)}: {cell}" for key, cell in zip(row, cells, strict=True)) + "}"
