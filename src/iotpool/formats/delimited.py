"""CSV and its relatives: works out the layout from the first lines, and reads the rows by it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from iotpool._core.text.csv_normalize import Verdict, count_lines, is_plain, normalize
from iotpool.data.types import DataType
from iotpool.formats.arrays import Rows, one_array
from iotpool.formats.header import NO_HEADER, SAMPLE_ROWS, Header, SourceWithHeader, find_header
from iotpool.formats.input import MAX_LINE_BYTES, Input
from iotpool.formats.source import MAX_COLUMNS, REJECT_COLUMNS, Block, Line, Piece, ReadOptions, Source

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes", " ": "spaces"}
TYPED_NAME = rf"\(({'|'.join(DataType.__members__)})\)"

_PIECE_BYTES = 2 << 20
_MAX_PIECE_BYTES = 8 << 20
_PIECE_BYTES_PER_COLUMN = 8 << 10
_SAMPLE_BYTES = 64 << 10
_ENOUGH_ROWS = 20
# The columns of the records that `normalize` returns.
_VERDICT, _START, _END, _LINE, _CELLS = range(5)

_REJECTS_HEADER = re.compile(rb'"?%b"?([^"\r\n\\\x80-\xff])' % REJECT_COLUMNS[0].encode())
_SEPARATOR_LINE = re.compile(rb'"?sep=([\t !#-/:-@^|~])"?[\r\n]')
_LONE_NULS = re.compile(rb"[^\0]\0{1,3}[^\0]")
_QUOTED = '"(?:[^"]|"")*"'
# Where text is always quoted, as R does it, these bare words are missing values in any column.
_BARE_NULLS = ["NA", "NULL", "\\N"]
_BARE_TEXT = r"(?:^|{}) *(?!(?i:na|nan|null|inf|true|false)\b)[^\W\d]"

# The signs of a file that IoTDB's own tools wrote.
_TIME_FIRST = rb"(%b,[^,]*,)?(?i:time)," % REJECT_COLUMNS[0].encode()
_IOTDB_HEADER = re.compile(
    _TIME_FIRST
    + rb'(?![^\r\n]*")(root\.|[^\r\n]*%b(,|\r|\n|$)|(?i:device),[^\r\n]*\s+([^,]*,){1,3}root\.)'
    % TYPED_NAME.encode()
)
_EXPORT_NAME = re.compile(r"dump\d+_\d+\.")
_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_BARE_WORD = re.compile(rb"(?:^|(?<!\\),)(?!(?:true|false|NaN|Infinity)\b)[A-Za-z]", re.MULTILINE)


def open_delimited(file: Input, options: ReadOptions) -> "DelimitedSource | None":
    """None if the file holds nothing."""
    best = None
    filled = False
    for text, count, whole in _samples(file, options):
        if _LONE_NULS.search(text, 0, 64):
            raise file.error(
                "this is no format that iotpool reads; if it is UTF-16 text, say --encoding utf-16-le"
            )
        filled = filled or bool(text.strip(b"\0 \t\r\n"))
        best = _best_split(text, count, file, options) if filled else None
        if (best and best[1].certain) or (whole and text.count(b"\n") < count):
            break
    if best is None and filled:
        raise file.error(NO_HEADER)
    return best and DelimitedSource(file, *best, options)


def _samples(file: Input, options: ReadOptions) -> Iterator[tuple[bytes, int, bool]]:
    """A few lines, which settle most files, then many: each time with the count, and whether that is all."""
    chunks = file.text(_SAMPLE_BYTES, options.encoding)
    text = b""
    for wanted in (_ENOUGH_ROWS, SAMPLE_ROWS):
        count = wanted + (options.header_line or 0)
        whole = False
        while len(lines := text.splitlines(keepends=True)) < count and not whole:
            more = next(chunks, (b"", 0))[0]
            text += more
            whole = not more or (len(lines) > 2 and len(text) > 64 * _SAMPLE_BYTES)
        yield b"".join(lines[:count]), count, whole


def _best_split(text: bytes, count: int, file: Input, options: ReadOptions) -> "tuple[_Split, Header] | None":
    """Tries each separator, and keeps the one that gives the likeliest header."""
    iotdb_header = _IOTDB_HEADER.match(text) is not None
    expected = options.prefer_iotdb or _EXPORT_NAME.match(file.path.name) is not None
    exported = iotdb_header or (expected and re.match(_TIME_FIRST, text) is not None)
    iotdb = options.dialect == "iotdb" or (options.dialect is None and exported)
    declared = _SEPARATOR_LINE.match(text)
    given = options.separator or (declared[1].decode() if declared else "," if iotdb_header else None)
    header_line = options.header_line or (1 if iotdb_header else None)
    if rejects := _REJECTS_HEADER.match(text):  # The options describe the file that it came from.
        given, header_line = rejects[1].decode(), 1
    best: tuple[_Split, Header] | None = None
    for separator in given or SEPARATORS:
        # Spaces are in names and times too, so they part cells only where nothing else does.
        if best is not None and (best[1].certain or (separator == " " and best[1].fits)):
            break
        if given or separator.encode() in text:
            split = _Split(file, text, separator, iotdb, count)
            header = split.header(options, header_line)
            if header is not None and (best is None or header.score > best[1].score):
                best = split, header
    return best


class _Split:
    """The first lines of a file, split at one separator."""

    def __init__(self, file: Input, text: bytes, separator: str, iotdb: bool, count: int) -> None:
        self.text, self.separator, self.iotdb = text, separator, iotdb
        strict, records, *_ = normalize(text, ord(separator), iotdb=iotdb, width=0, max_width=0, patience=0)
        #: Lines whose quotes are broken, and so have no cells.
        self.broken = [
            _line(text, record) for record in records[records[:, _VERDICT] != Verdict.GOOD].tolist()
        ]
        records = records[records[:, _VERDICT] == Verdict.GOOD][:count]
        if separator != " " and len(records) and records[0, _CELLS] > MAX_COLUMNS:
            raise file.error(f"there are more columns than the limit of {MAX_COLUMNS:,}", 1)
        too_wide = np.flatnonzero(records[:, _CELLS] > 2 * MAX_COLUMNS)
        self.records: list[list[int]] = records[: too_wide[0] if len(too_wide) else count].tolist()
        self.lines = [_line(text, record) for record in self.records]
        self.rows: list[list[str]] = []
        reader = csv.reader(io.StringIO(strict.tobytes().decode(), newline=""), delimiter=separator)
        with suppress(csv.Error):  # A very long cell ends the sample.
            self.rows.extend([cell.strip() for cell in row] for row in islice(reader, len(self.records)))

    def header(self, options: ReadOptions, line: int | None) -> Header | None:
        numbers = [each.number for each in self.lines[: len(self.rows)]]
        if not numbers or (line is not None and line not in numbers):
            return None
        last = self.lines[-1].text
        first_is_quoted = last.startswith('"') and not self.quotes_every_cell(last)
        forced = None if line is None else numbers.index(line)
        return find_header(self.rows, options, forced, first_is_quoted=first_is_quoted)

    def quotes_every_cell(self, line: str) -> bool:
        return re.fullmatch(f"({_QUOTED}({re.escape(self.separator)}|$))+", line) is not None


class DelimitedSource(SourceWithHeader):
    """Text with a row on each line, and a separator between its cells."""

    def __init__(self, file: Input, split: _Split, header: Header, options: ReadOptions) -> None:
        self.input, self._encoding, self._renamed = file, options.encoding, bool(options.names)
        self.separator, self.iotdb, self.appendable = split.separator, split.iotdb, file.is_plain()
        above = split.lines[: header.body]
        last_above = above[-1].number + count_lines(above[-1].text.encode() + b" ") if above else 0
        broken = [line for line in split.broken if line.number < last_above]
        self._set_header(header, split.rows, above, options, broken)
        self._header_line = split.lines[header.rows[-1]].text if header.rows else ""
        #: Where the rows begin: in bytes of UTF-8, and as a line number.
        self._body = (
            _after_break(split.text, split.records[header.body - 1][_END]) if above else 0,
            last_above + 1,
        )
        self._null_values, self.quotes_every_cell = self._quoting(split)
        # Whether the file could be in either dialect, and the evidence that reading it gathers.
        time_first = re.match(_TIME_FIRST, split.text) is not None and '"' not in self._header_line
        quotes_time = any(line.text.startswith('"') for line in split.lines[header.body :])
        self._dialect_is_open = options.dialect is None and time_first and not quotes_time
        self.trusts_quotes = options.dialect is not None
        self._misquoted = self._bare_words = False
        self._escapes: set[bytes] = set()

    def _quoting(self, split: _Split) -> tuple[list[str], bool]:
        """The cells that mean no value, and whether every cell is quoted."""
        body = [line.text for line in split.lines[self.header.body : self.header.body + _ENOUGH_ROWS]]
        if self.names[0] == REJECT_COLUMNS[0]:
            body = [line.split(self.separator, 2)[-1] for line in body]
        if body and all(map(split.quotes_every_cell, body)):
            return [""], True
        bare_text = re.compile(_BARE_TEXT.format(re.escape(self.separator)))
        quotes_names = self._header_line.endswith('"') and self.separator not in self.header.names[-1]
        quotes_text = quotes_names and not any(bare_text.search(re.sub(_QUOTED, "", line)) for line in body)
        return ["", *_BARE_NULLS] if quotes_text else [""], False

    def describe(self) -> str:
        quoting = ", IoTDB's quoting" if self.iotdb else ""
        return f"text separated by {SEPARATORS.get(self.separator, repr(self.separator))}{quoting}"

    def header_text(self) -> str:
        """The file's own line where it has all the names, since its quotes say how text is written."""
        if self._renamed or len(self.header.rows) != 1:
            return super().header_text()
        text = self._header_line
        if self.header.names[0] == "" and not text.lstrip(" ").startswith((self.separator, '""')):
            text = '""' + self.separator + text
        if self.names[0] == REJECT_COLUMNS[0]:
            text = text.split(self.separator, 2)[2]
        return re.sub(r"^#+\s*(?=\w)", "", text)

    def rejects_line(self, line: Line, reason: str) -> str:
        if self.names[0] == REJECT_COLUMNS[0]:
            line = line._replace(text=line.text.split(self.separator, 2)[-1])
        return super().rejects_line(line, reason)

    def pieces(self) -> Iterator[Piece]:
        size = min(max(_PIECE_BYTES, len(self.names) * _PIECE_BYTES_PER_COLUMN), _MAX_PIECE_BYTES)
        earlier_bytes, earlier_lines = self.input.before_offset(self._encoding) if self.appendable else (0, 0)
        skip, line = max(self._body, (earlier_bytes, earlier_lines + 1))
        rest = b""
        for text, position in self.input.text(size, self._encoding):
            text, skip = rest + text[skip:], max(skip - len(text), 0)
            if text:
                piece = _TextPiece(self, text, line, position, patience=MAX_LINE_BYTES)
                line, rest = line + piece.line_count, text[len(piece.text) :]
                if piece.text:
                    yield piece
        if rest:
            yield _TextPiece(self, rest, line, self.input.size, patience=0)

    def note_quoting(self, piece: "_TextPiece") -> None:
        """Gathers the evidence for `reconsidered`."""
        if not self._dialect_is_open:
            return
        self._misquoted |= any(re.search(r'["\\`]', line.text) for line, _ in islice(piece.malformed(), 100))
        if not self.iotdb and not self._bare_words:
            self._bare_words = _BARE_WORD.search(piece.text, 0, 4096) is not None
            if b"\\" in piece.text:
                self._escapes.update(_ESCAPE.findall(piece.text))

    def reconsidered(self) -> Source | None:
        # export-data quotes all text, and escapes nothing but these.
        not_exported = self._bare_words or not self._escapes <= {b",", b"\\", b"n", b"r"}
        if not self._dialect_is_open or (not self.iotdb and not_exported):
            return None
        if self._misquoted or b"," in self._escapes:
            other = copy(self)
            other.iotdb, other._dialect_is_open = not self.iotdb, False
            return other
        if self._escapes:
            raise self.input.error(
                "its backslashes could be text, or the escapes that IoTDB's export-data writes;"
                " say which with --dialect standard or --dialect iotdb"
            )
        return None

    def parse(self, text: Any) -> Any:
        """A table of strings, from strict CSV."""
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(text)),
            pyarrow.csv.ReadOptions(column_names=self.names, use_threads=False, block_size=len(text) + 1),
            pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(self.names, pa.string()),
                check_utf8=False,
                null_values=self._null_values,
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_every_cell,
            ),
        )


class _TextPiece(Piece):
    """Whole records of delimited text. It gives back a record whose quote may close within ``patience``."""

    def __init__(self, source: DelimitedSource, text: bytes, line: int, position: int, patience: int) -> None:
        self._source, self.text, self._first_line, self.position = source, text, line, position
        self._plain = is_plain(text, ord(source.separator), source.iotdb)
        self._normalized = False
        if self._plain:
            self.line_count = count_lines(text)
        else:  # Only the quotes can tell where the last whole record ends.
            self._normalize(patience)

    def _normalize(self, patience: int = 0) -> None:
        if self._normalized:
            return
        source = self._source
        self._strict, self._records, self._quoted, used, self.line_count, self._blanks = normalize(
            self.text,
            ord(source.separator),
            iotdb=source.iotdb,
            width=len(source.names),
            max_width=source.header.max_width,
            patience=patience,
            optional=source.header.optional,
        )
        self.text, self._normalized = self.text[:used], True

    @cached_property
    def _good(self) -> Rows:
        """Which records are rows."""
        self._normalize()
        return np.flatnonzero(self._records[:, _VERDICT] == Verdict.GOOD)

    def read(self) -> Block:
        source = self._source
        if (table := self._read_plain()) is not None:
            blanks = self.line_count + (not self.text.endswith((b"\n", b"\r"))) - table.num_rows
            columns = dict(zip(source.names, map(one_array, table.columns), strict=True))
            return Block(columns, table.num_rows, skipped=Counter(blank=blanks))
        size = len(self._good)
        source.note_quoting(self)
        self._check_quotes()
        arrays = map(one_array, source.parse(self._strict).columns) if size else ()
        quoted = dict(zip(source.names, self._quoted.tolist(), strict=True))
        return Block(
            dict(zip(source.names, arrays, strict=False)),
            size,
            marked_text=quoted if source.iotdb else {},
            quoted=quoted,
            malformed=len(self._records) - size,
            skipped=Counter(blank=self._blanks),
        )

    def _read_plain(self) -> Any:
        """The table, if pyarrow makes of the text as it stands the same rows as `normalize` does."""
        if not self._plain or self._source.header.max_width != len(self._source.names):
            return None
        try:
            table = self._source.parse(self.text)
        except pa.ArrowInvalid:
            return None
        # A row of bare separators is a row to pyarrow, and blank to `normalize`.
        return table if table.num_rows and any(not column.null_count for column in table.columns) else None

    def _check_quotes(self) -> None:
        """Refuses a quoted cell that holds whole rows: two stray quotes, such as ditto marks, make one."""
        source = self._source
        if source.iotdb or source.trusts_quotes:
            return
        spans = np.diff(self._records[:, _LINE], append=self.line_count + 1)
        for record in self._records[spans > 1].tolist():
            line = _line(self.text, record, self._first_line)
            inner = line.text.splitlines()[1:]
            rows = (source.cells_of(text.replace('"', "")) for text in inner)
            if any(len(row) >= len(source.names) and source.header.is_like_data(row) for row in rows):
                raise source.input.error(
                    f"a quote opens here and closes on line {line.number + len(inner)}, which would make the"
                    " rows between them one cell; remove the stray quotes, or if that is meant say"
                    " --dialect standard",
                    line.number,
                )

    def lines(self, rows: Rows) -> list[Line]:
        good = self._good
        return [_line(self.text, record, self._first_line) for record in self._records[good[rows]].tolist()]

    def malformed(self) -> Iterator[tuple[Line, str]]:
        self._normalize()
        width = len(self._source.names)
        reasons: dict[int, str] = {
            Verdict.TOO_FEW: f"the line has only {{}} of the header's {width} cells",
            Verdict.TOO_MANY: f"the line has more cells than the header's {width}",
            Verdict.MISQUOTED: "a quote is not closed or has text after it",
            Verdict.TORN: "the line breaks off in NUL bytes as after a power cut",
        }
        for record in map(np.ndarray.tolist, self._records[self._records[:, _VERDICT] != Verdict.GOOD]):
            yield _line(self.text, record, self._first_line), reasons[record[_VERDICT]].format(record[_CELLS])


def _line(text: bytes, record: list[int], first_line: int = 1) -> Line:
    return Line(first_line + record[_LINE], text[record[_START] : record[_END]].decode())


def _after_break(text: bytes, end: int) -> int:
    return end + (2 if text.startswith(b"\r\n", end) else 1)
