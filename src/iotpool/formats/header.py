"""Finds the row of column names in text or in a sheet, and tells the other lines from the rows of data."""

import csv
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile, zip_longest

from iotpool._core.text.parse_number import MISSING_WORDS
from iotpool.data.time_column import time_name_rank
from iotpool.formats.source import REJECT_COLUMNS, Line, LineKind, ReadOptions, Source, csv_line

SAMPLE_ROWS = 500
NO_HEADER = (
    "no row of column names was found above the data; give the names with --names, such as"
    " --names time,flow,level, or point to their row with --header-line"
)

_CLOCK = re.compile(r"\d\d?:\d\d")
_TIME = re.compile(r"(\w+,? )?\w{1,9}([-/. ])\w{1,9},?\2\d{2,4}($|[T_, ]+\d)|\d\d?:\d\d|\d{8}T\d")
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$")
_UNIT = re.compile(
    r"[\[(].*[\])]$|°|%$|[dD]eg ?[CF]?$|\w{1,3}/\w{1,3}$|(m?s|sec|TS|k?W|m?[AV]|m?bar|[hk]?Pa|Hz)$"
)
_NO_UNITS = {*MISSING_WORDS, "1"} - {"-"}
_MAX_UNIT_ROWS = 3
_LINE_WRAP = re.compile(r"\s*[\t\r\n]\s*")
_END_OF_PREAMBLE = re.compile(r"(?i)\*+end_of_header\*+|\[data\]")
# LabVIEW and HOBO end a row early when these columns have nothing to say.
_REMARK = re.compile(r"(?i)comment|remark|event|coupler|host conn|stopped|end of file|button|(bad|good) batt")
_MAX_OPTIONAL = 16
# What SQL shells draw below a header, Markdown's fence, and the mark with which DOS ends a file.
_DECORATION = "-=+` \x1a"
_AROUND_NAMES = '\ufeff"# '
# The lines of a footer that begin with a number or have one: "1 = good", "Total,42", "(3 rows)".
_LEGEND = re.compile(r"\d{1,4} ?[=:)-] +[^\W\d]")
_SUMMARY = re.compile(
    r"(?i)((grand )?totals?|sum|summe|gesamt|average|avg|mean|min(imum)?|max(imum)?|count):?$"
    r"|\(?\d+ (rows?|records?|lines?)\b"
)

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    """Where the names and the data stand among the first rows of a table. Places count rows from 0."""

    #: The places of the names: none, one, or two if a row of groups stands above them.
    rows: range
    #: The place of the first row after the names and any units.
    body: int
    names: tuple[str, ...]
    units: Row
    #: Some rows of data, and the column in which they have their time, or else their first number.
    examples: Sequence[Row]
    anchor: int
    #: How many cells a row may have if the surplus are empty, and how many it may leave out at its end.
    max_width: int
    optional: int
    #: The share of the examples that have as many cells as there are names.
    fitting: float
    #: How surely one of the names means the time.
    time_rank: int

    @property
    def score(self) -> tuple[float, ...]:
        """Of two ways to read a file, the one with the higher score is the likelier."""
        named = set(self.names) - {""}
        numbers = sum(_NUMBER.match(name) is not None for name in named) / max(len(named), 1)
        return (
            self.fitting > 0 or not self.examples,
            self.time_rank,
            round(self.fitting, 1),
            -numbers,
            len(named),
        )

    @property
    def has_times(self) -> bool:
        return bool(self.examples and (self.time_rank or _TIME.match(self.examples[0][self.anchor])))

    @property
    def fits(self) -> bool:
        return self.fitting > 0.8 and len(self.names) > 1

    @property
    def certain(self) -> bool:
        """Whether no other row or separator could beat it."""
        return self.fits and self.time_rank > 1

    def is_like_data(self, row: Row) -> bool:
        """Whether a row has a time where the data has it, and mostly numbers or words where the data does."""
        if self.anchor >= len(row):
            return False
        if not self.examples:
            return _shape(row[self.anchor]) is not None and row[0][:1].isdigit()
        return any(_are_alike(row, example, self.anchor) for example in self.examples)


class SourceWithHeader(Source):
    """A table whose columns are named by one of its rows, and which may have other lines around its data."""

    def _set_header(
        self,
        header: Header,
        rows: Sequence[Row],
        lines: Sequence[Line],
        options: ReadOptions,
        broken: Sequence[Line] = (),
    ) -> None:
        """``lines`` are those above the data, ``rows`` has their cells, and ``broken`` ones have none."""
        forced = options.header_line is not None
        self.header, self.units = header, header.units
        number = lines[header.rows[-1]].number if header.rows else None
        self.names = self.checked_names(header.names, number)
        self.heading = [(line, self._kind_above(place, rows[place])) for place, line in enumerate(lines)]
        for line in broken:
            is_data = header.is_like_data(self.cells_of(line.text.replace('"', "")))
            self.heading.append((line, LineKind.DATA if is_data else LineKind.TITLE))
        self.heading.sort()
        self._kinds = {line.text: kind for line, kind in self.heading if kind.is_skipped}
        self._plain_names = [_plain(name) for name in header.names]
        self._time_names = set(self._plain_names[header.anchor : header.anchor + 1]) - {""}
        data = [line.number for line, kind in self.heading if kind is LineKind.DATA]
        if data and not forced:
            lines_above = f"lines {data[0]} to {data[-1]} read" if data[1:] else f"line {data[0]} reads"
            raise self.input.error(
                f"{lines_above} like data, above the column names on line {number}; if these are the same"
                f" columns, say --names {shlex.quote(','.join(self.names))}, or else --header-line {number}"
                " to put those lines into the rejects file"
            )
        first = rows[header.rows[0]] if forced and header.rows else ()
        # Numbers can be names, as when pandas had none. The user then says which of them is the time.
        if header.is_like_data(first) and (_TIME.match(first[header.anchor]) or not options.time):
            raise self.input.error(
                "this line is data, not column names; leave out --header-line and give the names with"
                " --names, such as --names time,flow,level",
                number,
            )

    def _kind_above(self, place: int, row: Row) -> LineKind:
        if place in self.header.rows:
            return LineKind.HEADER
        if self.header.rows and place > self.header.rows[-1]:
            return LineKind.UNITS
        return LineKind.DATA if self.header.is_like_data(row) else LineKind.TITLE

    def header_text(self) -> str:
        added = self.names[0] == REJECT_COLUMNS[0]
        return csv_line((name or None for name in self.header.names[2 * added :]), self.separator)

    def cells_of(self, text: str) -> list[str]:
        """The cells of one line, which may be damaged."""
        if self.separator == " ":
            return [cell.strip('"') for cell in text.split()]
        if '"' not in text or len(text) > csv.field_size_limit():
            return [cell.strip() for cell in text.split(self.separator)]
        one_line = " ".join(text.splitlines())
        cells = next(csv.reader([one_line], delimiter=self.separator, skipinitialspace=True))
        return [cell.strip() for cell in cells]

    def kind_of(self, line: Line) -> LineKind:
        text = line.text.lstrip("\ufeff")
        if text in self._kinds:
            return self._kinds[text]
        if not text.strip(_DECORATION + self.separator):
            return LineKind.DECORATION
        is_comment = text.startswith(("#", "//"))
        cells = self.cells_of(text.lstrip("#/ ") if is_comment else text) or [""]
        in_anchor = "".join(cells[self.header.anchor : self.header.anchor + 1])
        label = next(filter(None, cells), "")
        if _SUMMARY.match(label) and not (_shape(in_anchor) or any(map(_TIME.match, cells))):
            return LineKind.PROSE
        if _TIME.match(in_anchor) or (in_anchor[:1].isdigit() and not _LEGEND.match(in_anchor)):
            return LineKind.DATA
        words = [_plain(cell) for cell in cells[: _width(cells)]]
        if words == self._plain_names:
            return LineKind.HEADER
        if is_comment and len(cells) != len(self.names):
            return LineKind.COMMENT
        # Between spaces, "time" is a word like any other unless it stands where the times do.
        has_time_name = self.separator != " " and self._time_names.intersection(words)
        if len(words) > 1 and (has_time_name or time_name_rank(in_anchor) > 1):
            return LineKind.OTHER_HEADER
        if any(map(_NUMBER.match, cells)):
            return LineKind.DATA
        if is_comment:
            return LineKind.COMMENT
        # What is left of a row whose end is torn off still begins like one.
        starts = {row[0][:3] for row in self.header.examples}
        if not all(start[:1].isdigit() for start in starts):
            return LineKind.DATA if " " not in text or cells[0][:3] in starts else LineKind.WORDS
        is_sentence = " " in cells[0] and not cells[0][0].isdigit() and len(words) < len(self.names)
        return LineKind.PROSE if is_sentence else LineKind.WORDS


def find_header(
    rows: Sequence[Row], options: ReadOptions, forced: int | None = None, *, first_is_quoted: bool = False
) -> Header | None:
    """The likeliest header of the first rows of a table, none of which is blank.

    ``forced`` is the place that the user gave it. ``first_is_quoted`` says that rows begin with a quote.
    """
    sample = _Sample(rows, options.time, 0 if forced is not None else _after_preamble(rows), first_is_quoted)
    if options.names and rows and rows[0][0] != REJECT_COLUMNS[0]:
        return sample.named(options.names, forced)
    if forced is not None:
        return sample.header_at(forced) if any(rows[forced]) else None
    headers = [sample.header_at(place) for place in sample.possible_headers()]

    def score(header: Header) -> tuple[float, ...]:
        return *header.score, -sum(_UNIT.match(name) is not None for name in header.names), header.rows[0]

    return sample.with_groups(max(headers, key=score)) if headers else None


class _Sample:
    """The first rows of a table, and which of them are data."""

    def __init__(
        self, rows: Sequence[Row], time_names: Sequence[str], start: int, first_is_quoted: bool
    ) -> None:
        self._rows, self._time_names, self._start = rows, time_names, start
        self._first_is_quoted = first_is_quoted
        self._anchor, is_data = _find_data(rows[start:])
        self._is_data = [False] * start + is_data

    def possible_headers(self) -> list[int]:
        places: list[int] = []
        for place, row in enumerate(self._rows[self._start :], self._start):
            if self._is_data[place] and places:
                break
            times = [cell for cell in row if _TIME.match(cell)]
            # One time makes a line an export detail. Several times of day can be the names of slots.
            names_slots = len(times) > 1 and all(map(_CLOCK.match, times))
            if not self._is_data[place] and _width(row) > 1 and (not times or names_slots):
                places.append(place)
        return places

    def header_at(self, place: int) -> Header:
        names = [_LINE_WRAP.sub(" ", name) for name in self._rows[place]]
        names[0] = re.sub(r"^#+\s*(?=\S)", "", names[0])  # NumPy writes its header as a comment.
        examples = self._examples(place + 1)
        if self._has_row_names(names, examples):
            names.insert(0, "")
        body = place + 1
        end = min(body + _MAX_UNIT_ROWS, len(self._rows))
        while body < end and self._is_units(body, place, examples):
            body += 1
        return self._header(names, range(place, place + 1), body)

    def named(self, names: Sequence[str], forced: int | None) -> Header:
        """The header for ``--names``, which take the place of any that the file has."""
        if forced is not None:
            return self._header(names, range(forced, forced + 1), self.header_at(forced).body)
        full = [
            place for place, row in enumerate(self._rows) if place >= self._start and len(row) == len(names)
        ]
        data = [place for place in full if any(map(_NUMBER.match, self._rows[place]))]
        data += [place for place, is_data in enumerate(self._is_data) if is_data]
        body = min(data, default=self._start)
        own = next((place for place in full if place < body), body)
        return self._header(names, range(own, min(own + 1, body)), body)

    def with_groups(self, header: Header) -> Header:
        """Joins two rows of names, such as ``Pump 1`` above ``flow``, if one alone leaves columns alike."""
        (place,), rows = header.rows, self._rows
        named = [name for name in header.names if name]
        repeats = len(set(named)) < len(named)
        pairs = zip(header.names[1:], header.units[1:], strict=False)
        gaps = any(below and not name for name, below in pairs)
        names_below = header.units and not any(map(_UNIT.match, header.units))
        uppers = [place] if names_below and (repeats or gaps) else []
        if repeats and place > self._start and sum(map(bool, rows[place - 1])) > 1:
            uppers.append(place - 1)
        for upper in uppers:
            names = _joined_names(rows[upper], rows[upper + 1], self._anchor)
            if len(set(names)) == len(names):
                return self._header(names, range(upper, upper + 2), header.body)
        return header

    def _header(self, names: Sequence[str], places: range, body: int) -> Header:
        examples, width = self._examples(body), _width(names)
        usual = Counter(len(row) for row in examples if _width(row) <= width).most_common(1)
        optional = _optional_cells(names[:width], examples)
        fitting = sum(_width(row) <= width <= len(row) + optional for row in examples)
        return Header(
            rows=places,
            body=body,
            names=tuple(names[:width]),
            units=self._rows[places.stop] if places and body > places.stop else (),
            examples=examples,
            anchor=self._anchor,
            max_width=max(len(names), usual[0][0] if usual else 0),
            optional=optional,
            fitting=fitting / max(len(examples), 1),
            time_rank=4 if set(names) & set(self._time_names) else max(map(time_name_rank, names)),
        )

    def _examples(self, start: int) -> list[Row]:
        return [self._rows[place] for place in range(start, len(self._rows)) if self._is_data[place]][:20]

    def _has_row_names(self, names: Row, examples: list[Row]) -> bool:
        """Whether each row begins with a name of its own that has no column name, as R writes them."""
        if not any(row[-1] for row in examples) or any(len(row) != len(names) + 1 for row in examples):
            return False
        firsts, anchor = [row[0] for row in examples], self._anchor
        if firsts == [str(number) for number in range(1, len(examples) + 1)]:
            return True
        if len(set(firsts)) < len(firsts) or not 0 < anchor <= len(names):
            return False
        shifted, in_place = (time_name_rank([*names, ""][place]) for place in (anchor - 1, anchor))
        return shifted > in_place or (shifted == in_place and self._first_is_quoted)

    def _is_units(self, place: int, header: int, examples: list[Row]) -> bool:
        """Whether a row has no value of its own, and words above a column of numbers."""
        row, anchor = self._rows[place], self._anchor
        if self._is_data[place] or any(_shape(cell) and cell != "1" for cell in row):
            return False
        if any(sum(map(str.isdigit, cell)) > 3 for cell in row[anchor : anchor + 1]):  # A damaged time.
            return False
        if not examples:  # A logger's new file has its units before it has a row.
            return any(map(_UNIT.match, self._rows[header + 1])) and not re.search(r"\d\d", "".join(row))
        words = [index for index, cell in enumerate(row) if cell and cell.lower() not in _NO_UNITS]
        if words == [anchor]:
            return _UNIT.match(row[anchor]) is not None or time_name_rank(row[anchor]) > 1
        others = (index for index in words if index != anchor)
        return any(
            index < len(below) and _NUMBER.match(below[index]) for index in others for below in examples
        )


def _after_preamble(rows: Sequence[Row]) -> int:
    """The row after the last marker, such as LabVIEW's ***End_of_Header***, that is above all data."""
    above = takewhile(lambda row: not _shape(row[0]), rows)
    return max((place for place, row in enumerate(above, 1) if _END_OF_PREAMBLE.fullmatch(row[0])), default=0)


def _find_data(rows: Sequence[Row]) -> tuple[int, list[bool]]:
    """The column where the last rows have their time, or else their first number, and which rows do too."""
    votes: Counter[tuple[int, re.Pattern[str]]] = Counter()
    for row in reversed(rows[-20:]):
        for shape, weight in ((_TIME, 3), (_NUMBER, 1)):
            column = next((index for index, cell in enumerate(row[:50]) if shape.match(cell)), None)
            if column is not None:
                votes[column, shape] += weight * (2 if column == 0 else 1)
                break
    if not votes:
        return 0, [False] * len(rows)
    column, shape = votes.most_common(1)[0][0]
    return column, [column < len(row) and shape.match(row[column]) is not None for row in rows]


def _are_alike(row: Row, example: Row, anchor: int) -> bool:
    shape = _shape(example[anchor])
    if _shape(row[anchor]) is not shape:
        return False
    # Export details have numbers too, but not as many cells, nor numbers as long as a time since 1970.
    if shape is _NUMBER and len(row) != len(example) and not len(row[anchor]) == len(example[anchor]) > 9:
        return False
    alike = [_shape(own) is _shape(other) for own, other in zip(row, example, strict=False) if own and other]
    return sum(alike) > 1 and sum(alike) * 2 > len(alike)


def _joined_names(groups: Row, names: Row, anchor: int) -> list[str]:
    """A group's name stands only above its first column, where cells are merged."""
    joined, group = [], ""
    for place, (upper, lower) in enumerate(zip_longest(groups, names, fillvalue="")):
        group = upper or group
        if place == anchor:
            joined.append(max(lower, upper, key=lambda name: (time_name_rank(name), bool(name))))
            group = ""
        else:
            joined.append(f"{group}_{lower}" if group and lower else upper or lower)
    return [_LINE_WRAP.sub(" ", name) for name in joined[: _width(joined)]]


def _optional_cells(names: Row, examples: list[Row]) -> int:
    """How many columns of remarks stand at the end, if most rows leave out some of them."""
    count = 0
    while count < min(len(names) - 2, _MAX_OPTIONAL) and _REMARK.match(names[-1 - count]):
        count += 1
    short = sum(len(names) - count <= len(row) < len(names) for row in examples)
    return count if short * 2 > len(examples) else 0


def _shape(cell: str) -> re.Pattern[str] | None:
    return next((shape for shape in (_TIME, _NUMBER) if shape.match(cell)), None)


def _width(row: Row) -> int:
    """The number of cells in a row, without empty ones at its end."""
    width = len(row)
    while width and not row[width - 1]:
        width -= 1
    return width


def _plain(name: str) -> str:
    return name.strip(_AROUND_NAMES).lower()
