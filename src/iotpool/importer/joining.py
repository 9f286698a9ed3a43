"""Joins small text files that have the same header, so that they are read as one.

Working out a file's layout, roles and types takes milliseconds whatever its size. For a daily file that
is many times what its rows cost.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool.errors import DataError
from iotpool.formats.arrays import Array, to_arrow
from iotpool.formats.delimited import DelimitedSource
from iotpool.formats.input import Input
from iotpool.formats.source import Line, LineKind, Piece
from iotpool.importer.lines import FOOTER, LineAccount
from iotpool.importer.survey import Survey

#: The largest file that is joined, and about how much is joined into one. Both count uncompressed bytes.
SMALL_BYTES = 256 << 10
JOINED_BYTES = 16 << 20

_DIGITS = re.compile(rb"\d+")


class Template:
    """The lines above and below the rows of a file. Other files may differ in the numbers of their prose."""

    def __init__(self, survey: Survey, lines: list[bytes]) -> None:
        heading, footer = survey.source.heading, survey.lines.examples.get(FOOTER)
        height = heading[-1][0].number + len(heading[-1][0].text.splitlines()) - 1 if heading else 0
        self.top = lines[:height]
        self._prose = {
            line.number - 1 for line, kind in heading if kind in (LineKind.TITLE, LineKind.COMMENT)
        }
        self._bottom = lines[footer[0] - 1 :] if footer else []
        self._kind_of = survey.source.kind_of
        self._outline = self._outline_of(lines)
        #: How many lines are skipped above the rows of each file, and how many below.
        self.skipped_above = +LineAccount(survey.source).skipped
        self.skipped_below = Counter(FOOTER if line.strip() else "blank" for line in self._bottom)

    def _outline_of(self, lines: list[bytes]) -> list[bytes]:
        top = enumerate(lines[: len(self.top)])
        outline = [_DIGITS.sub(b"0", line) if place in self._prose else line for place, line in top]
        if self._bottom:  # Whether a blank line sets it off can decide that it is a footer.
            above, *bottom = lines[-len(self._bottom) - 1 :]
            outline += [b"row" if above.strip() else b"", *(_DIGITS.sub(b"0", line) for line in bottom)]
        return outline

    def rows_of(self, lines: list[bytes]) -> list[bytes]:
        """The lines in between. None at all if the file does not fit."""
        rows = lines[len(self.top) : len(lines) - len(self._bottom)]
        if not rows or self._outline_of(lines) != self._outline:
            return []
        bottom = (line.decode(errors="replace").strip() for line in lines[len(self.top) + len(rows) :])
        return [] if any(text and self._kind_of(Line(0, text)) is LineKind.DATA for text in bottom) else rows


@dataclass(frozen=True, kw_only=True)
class Joined(Input):
    """The heading of the first of its ``parts``, and then the rows of each."""

    template: Template
    parts: tuple[Input, ...]
    line_counts: tuple[int, ...]

    def chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        held, position = bytearray().join(self.template.top), 0
        for part, count in zip(self.parts, self.line_counts, strict=True):
            rows = self.template.rows_of(_lines_of(part))
            if len(rows) != count:
                raise part.error("the file changed while it was being imported")
            held += b"".join(rows)
            if not held.endswith((b"\n", b"\r")):
                held += b"\n"
            position += part.size
            while len(held) >= size:
                yield bytes(memoryview(held)[:size]), position
                del held[:size]
        if held:
            yield bytes(held), position

    def constants(self, piece: Piece, size: int) -> dict[str, Array]:
        values = self._constants
        if not size or all(len(each.dictionary) == 1 and not each.null_count for each in values.values()):
            return super().constants(piece, size)
        first, last = (line.number for line in piece.lines(np.array([0, size - 1])))
        lines = np.arange(first, last + 1)
        if len(lines) != size:  # Some lines are blank, or some rows have several.
            lines = np.array([line.number for line in piece.lines(np.arange(size))])
        places = to_arrow(self.part_at(lines))
        return {name: each.dictionary.take(each.indices.take(places)) for name, each in values.items()}

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """Each tag and column, with a value for each part."""
        rows = [dict(part.columns + part.tags) for part in self.parts]
        return {
            name: pa.array([row[name] for row in rows], pa.string()).dictionary_encode() for name in rows[0]
        }

    @cached_property
    def lines_before(self) -> NDArray[np.intp]:
        """For each part, how many lines the earlier parts add."""
        return np.cumsum([0, *self.line_counts[:-1]])

    def part_at(self, lines: Any) -> Any:
        """Which part a line is in, or each of an array of lines."""
        return self.lines_before[1:].searchsorted(lines - len(self.template.top))

    def place(self, line: int | None) -> str:
        if line is None:
            return self.name
        part, own_line = original_of(self, line)
        return part.place(own_line)

    def left_out(self) -> Counter[str]:
        """How many lines of the parts are not in the joined file, by the reason for skipping them."""
        count, template = len(self.parts), self.template
        above = Counter({reason: lines * (count - 1) for reason, lines in template.skipped_above.items()})
        return above + Counter({reason: lines * count for reason, lines in template.skipped_below.items()})


def join(survey: Survey, others: Iterable[Input]) -> Joined | None:
    """The surveyed file, and the files like it with which ``others`` begins. None if there are none."""
    source, first = survey.source, survey.source.input
    is_lines = source.appendable or isinstance(source, DelimitedSource)
    if not is_lines or not survey.rows or survey.lines.rejected or survey.lines.above_header():
        return None
    template = None
    parts, line_counts, size = [], [], 0
    for file in chain([first], others):
        try:
            lines = _lines_of(file)
        except DataError:
            break
        template = template or Template(survey, lines)
        rows = template.rows_of(lines)
        text = b"".join(rows)
        # An open quote would take in the next file's lines. Zeros are a sign of UTF-16.
        if not rows or text.count(b'"') % 2 or text.startswith(codecs.BOM_UTF8) or b"\0" in text:
            break
        if size >= JOINED_BYTES or dict(file.columns).keys() != dict(first.columns).keys():
            break
        parts.append(file)
        line_counts.append(len(rows))
        size += len(text)
    if template is None or len(parts) < 2:
        return None
    return Joined(
        first.name,
        first.path,
        sum(part.size for part in parts),
        tags=first.tags,
        columns=first.columns,
        template=template,
        parts=tuple(parts),
        line_counts=tuple(line_counts),
    )


def _lines_of(file: Input) -> list[bytes]:
    """None at all for a file that is too large to be joined, or of which only the end is wanted."""
    if file.size > SMALL_BYTES or file.offset:
        return []
    chunks = [chunk for chunk, _ in islice(file.chunks(SMALL_BYTES), 2)]
    return chunks[0].splitlines(keepends=True) if len(chunks) == 1 else []


def parts_of(file: Input) -> tuple[Input, ...]:
    """The files that were joined to make this one, or else itself."""
    return file.parts if isinstance(file, Joined) else (file,)


def original_of(file: Input, line: int) -> tuple[Input, int]:
    """The file in which the user finds a line, and its number there."""
    if not isinstance(file, Joined):
        return file, line
    place = int(file.part_at(line))
    return file.parts[place], line - int(file.lines_before[place])
