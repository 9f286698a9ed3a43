"""Works out how delimited text is laid out, from its first lines."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from iotpool._core.text.csv_normalize import Verdict, tidy
from iotpool.data.types import DataType
from iotpool.formats.header import SAMPLE_ROWS, Header, find_header
from iotpool.formats.input import Input
from iotpool.formats.source import REJECT_COLUMNS, ReadOptions

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "pipes", " ": "spaces"}
TYPED_NAME = rf"\(({'|'.join(DataType.__members__)})\)"

_SAMPLE_BYTES = 64 << 10
_ENOUGH_ROWS = 20
_REJECTS_HEADER = re.compile(rb'"?%b"?([^"\r\n\\\x80-\xff])' % REJECT_COLUMNS[0].encode())
_TIME_FIRST = rb"(%b,[^,]*,)?(?i:time)," % REJECT_COLUMNS[0].encode()
_IOTDB_HEADER = re.compile(
    _TIME_FIRST
    + rb'(?![^\r\n]*")(root\.|[^\r\n]*%b(,|\r|\n|$)|(?i:device),[^\r\n]*\s+([^,]*,){1,3}root\.)'
    % TYPED_NAME.encode()
)
_EXPORT_NAME = re.compile(r"dump\d+_\d+\.")
_SEPARATOR_LINE = re.compile(rb'"?sep=([\t !#-/:-@^|~])"?[\r\n]')
_QUOTED = '"(?:[^"]|"")*"'
# The words that R writes without quotes.
_BARE_TEXT = r"(?:^|{}) *(?!(?i:na|nan|null|inf|true|false)\b)[^\W\d]"


@dataclass(frozen=True)
class Layout:
    separator: str
    header: Header
    #: All lines above the data.
    heading: frozenset[str]
    header_text: str
    header_line: int
    units_lines: tuple[int, ...]
    #: Where the data starts, in bytes of UTF-8 and as a line number.
    body_offset: int
    body_line: int
    iotdb: bool
    #: Whether the header is one that IoTDB's tools could have written.
    time_first: bool
    #: Whether text is quoted even where nothing requires it, and whether every cell is.
    quotes_text: bool
    quotes_all: bool


class _Split:
    """The first records of a file under one separator."""

    def __init__(self, sample: bytes, separator: str, iotdb: bool, count: int) -> None:
        self.sample, self.separator, self.iotdb = sample, separator, iotdb
        strict, records, *_ = tidy(sample, ord(separator), iotdb=iotdb, width=0, max_width=0, patience=0)
        self.records: list[list[int]] = records[records[:, 0] == Verdict.GOOD][:count].tolist()
        self.rows: list[list[str]] = []
        try:
            reader = csv.reader(io.StringIO(strict.tobytes().decode(), newline=""), delimiter=separator)
            for _, row in zip(self.records, reader, strict=False):
                self.rows.append([cell.strip() for cell in row])
        except csv.Error:
            pass  # A very long cell ends the sample.

    def line(self, row: int) -> int:
        return self.records[row][3] + 1

    def text(self, row: int) -> str:
        return self.sample[self.records[row][1] : self.records[row][2]].decode()

    def header(self, options: ReadOptions, forced_line: int | None) -> Header | None:
        if forced_line is None:
            return find_header(self.rows, options.time)
        forced = next((row for row in range(len(self.rows)) if self.line(row) == forced_line), None)
        return None if forced is None else find_header(self.rows, options.time, forced)

    def layout(self, header: Header) -> Layout:
        _, _, end, _, _ = self.records[header.body - 1]
        body = [self.text(row) for row in range(header.body, min(header.body + 20, len(self.rows)))]
        if header.names[0] == REJECT_COLUMNS[0]:
            body = [line.split(self.separator, 2)[-1] for line in body]
        separator = re.escape(self.separator)
        every_cell = re.compile(f"({_QUOTED}({separator}|$))+")
        quotes_header = self.text(header.row).endswith('"') and self.separator not in header.names[-1]
        bare_text = re.compile(_BARE_TEXT.format(separator))
        return Layout(
            separator=self.separator,
            header=header,
            heading=frozenset(map(self.text, range(header.body))),
            header_text=self.text(header.row),
            header_line=self.line(header.row),
            units_lines=tuple(map(self.line, range(header.row + 1, header.body))),
            body_offset=end,
            body_line=self.line(header.body - 1) + self.text(header.body - 1).count("\n"),
            iotdb=self.iotdb,
            time_first=re.match(_TIME_FIRST, self.sample) is not None and '"' not in self.text(header.row),
            quotes_text=quotes_header
            and not any(bare_text.search(re.sub(_QUOTED, "", line)) for line in body),
            quotes_all=bool(body) and all(map(every_cell.fullmatch, body)),
        )


def find_layout(file: Input, options: ReadOptions) -> Layout | None:
    """None if the file holds nothing."""
    layout = None
    filled = False
    for sample, count, whole in _samples(file, options):
        if b"\0" in sample[:64]:
            raise file.error("this is no format that iotpool reads; if it is UTF-16 text, say --encoding")
        filled = filled or bool(sample.strip())
        layout, settled = _best_layout(sample, count, file, options) if filled else (None, False)
        if settled or (whole and sample.count(b"\n") < count):
            break
    if layout is None and filled:
        raise file.error(
            "no row of column names was found above the data;"
            " add one, or name it with --header-line and --separator"
        )
    return layout


def _samples(file: Input, options: ReadOptions) -> Iterator[tuple[bytes, int, bool]]:
    """A few lines, which settle most files, and then many."""
    lots = file.text(_SAMPLE_BYTES, options.encoding)
    sample = b""
    for wanted in (_ENOUGH_ROWS, SAMPLE_ROWS):
        count = wanted + (options.header_line or 0)
        whole = False
        while len(lines := sample.splitlines(keepends=True)) < count and not whole:
            more = next(lots, (b"", 0))[0]
            sample += more
            whole = not more or (len(lines) > 2 and len(sample) > 64 * _SAMPLE_BYTES)
        yield b"".join(lines[:count]), count, whole


def _best_layout(sample: bytes, count: int, file: Input, options: ReadOptions) -> tuple[Layout | None, bool]:
    """The layout, and whether more lines could not change it."""
    own_header = _IOTDB_HEADER.match(sample) is not None
    expected = options.prefer_iotdb or _EXPORT_NAME.match(file.path.name) is not None
    exported = expected and re.match(_TIME_FIRST, sample) is not None
    iotdb = options.dialect == "iotdb" or (options.dialect is None and (own_header or exported))
    declared = _SEPARATOR_LINE.match(sample)
    separators = options.separator or (declared[1].decode() if declared else "," if own_header else None)
    header_line = options.header_line or (1 if own_header else None)
    if rejects := _REJECTS_HEADER.match(sample):  # Those options describe the file that it came from.
        separators, header_line = rejects[1].decode(), 1
    best: tuple[_Split, Header] | None = None
    for separator in separators or SEPARATORS:
        # Spaces are in names and times too, so they part cells only where nothing else does.
        if separator == " " and best is not None and best[1].fits:
            break
        if separators or separator.encode() in sample:
            split = _Split(sample, separator, iotdb, count)
            header = split.header(options, header_line)
            if header is not None and (best is None or header.score[:-2] > best[1].score[:-2]):
                best = split, header
        if best is not None and best[1].certain:
            break
    if best is None:
        return None, False
    return best[0].layout(best[1]), best[1].certain
