"""CSV and its relatives."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from iotpool._core.text.csv_normalize import Verdict, count_lines, is_plain, tidy
from iotpool.formats.arrays import Rows, one_array
from iotpool.formats.input import MAX_LINE_BYTES, Input
from iotpool.formats.layout import SEPARATORS, Layout
from iotpool.formats.source import REJECT_COLUMNS, Block, Line, Piece, ReadOptions, Source

_PIECE_BYTES = 2 << 20
_MAX_PIECE_BYTES = 8 << 20
_PIECE_BYTES_PER_COLUMN = 8 << 10
# Where text is always quoted, as R does it, these bare words are missing values in any column.
_BARE_NULLS = ["NA", "NULL", "\\N"]
# What SQL shells draw below a header, Markdown's fence, and the mark with which DOS ends a file.
_RULE = "-=+` \x1a"
# InfluxDB writes these above each of its tables.
_ANNOTATIONS = ("#datatype,", "#group,", "#default,")
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_BARE_WORD = re.compile(rb"(?:^|(?<!\\),)(?!(?:true|false|NaN|Infinity)\b)[A-Za-z]", re.MULTILINE)


class DelimitedSource(Source):
    def __init__(self, file: Input, layout: Layout, options: ReadOptions) -> None:
        self.input, self.layout, self._options = file, layout, options
        self.names = self.checked_names(layout.header.names, layout.header_line)
        self.separator, self.iotdb, self.units = layout.separator, layout.iotdb, layout.header.units
        self._dialect_open = options.dialect is None and layout.time_first
        self._misquoted = False
        self._escapes: set[bytes] = set()
        self._bare_words = False

    def describe(self) -> str:
        layout = self.layout
        parts = [f"text separated by {SEPARATORS.get(self.separator, repr(self.separator))}"]
        parts += ["IoTDB's quoting"] * self.iotdb
        parts += [f"names on line {layout.header_line}"] * (layout.header_line > 1)
        parts += [f"line {line} skipped as units" for line in layout.units_lines]
        return ", ".join(parts)

    def header_text(self) -> str:
        header = self.layout.header_text
        if self.layout.header.names[0] == "" and not header.lstrip(" ").startswith((self.separator, '""')):
            header = '""' + self.separator + header
        if self.layout.header.names[0] == REJECT_COLUMNS[0]:
            header = header.split(self.separator, 2)[2]
        return re.sub(r"^#+\s*(?=\w)", "", header)

    def rejects_line(self, line: Line, reason: str) -> str:
        if self.layout.header.names[0] == REJECT_COLUMNS[0]:
            line = line._replace(text=line.text.split(self.separator, 2)[-1])
        return super().rejects_line(line, reason)

    def is_heading(self, line: Line) -> bool:
        text = line.text.lstrip("\ufeff")
        rule = not text.strip(_RULE + self.separator)
        return rule or text in self.layout.heading or text.startswith(_ANNOTATIONS)

    def pieces(self) -> Iterator[Piece]:
        size = min(max(_PIECE_BYTES, len(self.names) * _PIECE_BYTES_PER_COLUMN), _MAX_PIECE_BYTES)
        skip, line, rest = self.layout.body_offset, self.layout.body_line, b""
        for text, position in self.input.text(size, self._options.encoding):
            if skip >= len(text):
                skip -= len(text)
                continue
            if skip:  # The offset is at the end of the header, before its line break.
                skip += 2 if text.startswith(b"\r\n", skip) else 1
                line += 1
            text, skip = rest + text[skip:], 0
            if text:
                piece = _TextPiece(self, text, line, position, patience=MAX_LINE_BYTES)
                line, rest = line + piece.line_count, text[len(piece.text) :]
                if piece.text:
                    yield piece
        if rest:
            yield _TextPiece(self, rest, line, self.input.size, patience=0)

    def note_quoting(self, piece: "_TextPiece") -> None:
        """Gathers what `reconsidered` needs."""
        if not self._dialect_open:
            return
        self._misquoted |= any(re.search(r'["\\`]', line.text) for line, _ in piece.malformed()[:100])
        if not self.iotdb and not self._bare_words:
            self._bare_words = _BARE_WORD.search(piece.text, 0, 4096) is not None
            if b"\\" in piece.text:
                self._escapes.update(_ESCAPE.findall(piece.text))

    def reconsidered(self) -> Source | None:
        if not self._dialect_open:
            return None
        other = DelimitedSource(self.input, replace(self.layout, iotdb=not self.iotdb), self._options)
        other._dialect_open = False
        # export-data quotes all text, and escapes nothing but these.
        if not self.iotdb and (self._bare_words or not self._escapes <= {b",", b"\\", b"n", b"r"}):
            return None
        if self._misquoted or b"," in self._escapes:
            return other
        if self._escapes:
            raise self.input.error(
                "its backslashes could be text, or the escapes that IoTDB's export-data writes;"
                " say which with --dialect standard or --dialect iotdb"
            )
        return None

    def parse(self, text: Any) -> Any:
        layout = self.layout
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self.names, pa.string()),
                check_utf8=False,
                null_values=["", *_BARE_NULLS] if layout.quotes_text and not layout.quotes_all else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=layout.quotes_all,
            ),
        )


class _TextPiece(Piece):
    def __init__(self, source: DelimitedSource, text: bytes, line: int, position: int, patience: int) -> None:
        self._source, self.text, self._first_line, self.position = source, text, line, position
        self._plain = is_plain(text, ord(source.separator), source.iotdb)
        self._records: Any = None
        if self._plain:
            self.line_count = count_lines(text)
        else:  # Only the quotes can tell where the last whole record ends.
            self._tidy(patience)

    def _tidy(self, patience: int = 0) -> None:
        source = self._source
        self._strict, self._records, self._quoted, used, self.line_count = tidy(
            self.text,
            ord(source.separator),
            iotdb=source.iotdb,
            width=len(source.names),
            max_width=source.layout.header.max_width,
            patience=patience,
            optional=source.layout.header.optional,
        )
        self.text = self.text[:used]

    def read(self) -> Block:
        source = self._source
        table = self._read_plain()
        if table is not None:
            return Block(dict(zip(source.names, map(one_array, table.columns), strict=True)), table.num_rows)
        if self._records is None:
            self._tidy()
        source.note_quoting(self)
        size = int(np.count_nonzero(self._records[:, 0] == Verdict.GOOD))
        columns = map(one_array, source.parse(self._strict).columns) if size else ()
        return Block(
            dict(zip(source.names, columns, strict=False)),
            size,
            marked_text=dict(zip(source.names, self._quoted.tolist(), strict=True)) if source.iotdb else {},
            malformed=len(self._records) - size,
        )

    def _read_plain(self) -> Any:
        """The table, if pyarrow makes of the text as it stands the same rows as `tidy` does."""
        if not self._plain or self._source.layout.header.max_width != len(self._source.names):
            return None
        try:
            table = self._source.parse(self.text)
        except pa.ArrowInvalid:
            return None
        # A row of bare separators is a row to pyarrow, and blank to `tidy`.
        return table if table.num_rows and any(not column.null_count for column in table.columns) else None

    def _line(self, record: list[int]) -> Line:
        _, start, end, line, _ = record
        return Line(self._first_line + line, self.text[start:end].decode())

    def lines(self, rows: Rows) -> list[Line]:
        if self._records is None:
            self._tidy()
        return list(map(self._line, self._records[self._records[:, 0] == Verdict.GOOD][rows].tolist()))

    def malformed(self) -> list[tuple[Line, str]]:
        if self._records is None:
            self._tidy()
        width = len(self._source.names)
        reasons: dict[int, str] = {
            Verdict.TOO_FEW: f"the line has only {{}} of the header's {width} cells",
            Verdict.TOO_MANY: f"the line has more cells than the header's {width}",
            Verdict.MISQUOTED: "a quote is not closed or has text after it",
        }
        bad = self._records[self._records[:, 0] != Verdict.GOOD].tolist()
        return [(self._line(record), reasons[record[0]].format(record[4])) for record in bad]
