"""Joins small text files that have the same header, so that they are read as one.

Working out a file's layout, roles and types takes milliseconds whatever its size. For a daily file that
is many times what its rows cost.
"""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.text.csv_normalize import count_lines
from iotpool.formats.arrays import Array, to_arrow
from iotpool.formats.input import Input
from iotpool.formats.source import Piece

SMALL_BYTES = 512 << 10
JOINED_BYTES = 16 << 20


@dataclass(frozen=True)
class Joined(Input):
    """The ``heading`` that its ``parts`` share, and then the rows of each."""

    heading: bytes = b""
    parts: tuple[Input, ...] = ()

    def chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        held, position = bytearray(self.heading), 0
        for part in self.parts:
            held += self._body(part)
            position += part.size
            while len(held) >= size:
                yield bytes(memoryview(held)[:size]), max(position - len(held) + size, 0)
                del held[:size]
        if held:
            yield bytes(held), position

    def _body(self, part: Input) -> bytes:
        with part.reading():
            content = _content(part)
        if len(content) != part.size or not content.startswith(self.heading):
            raise part.error("the file changed while it was being imported")
        body = content[len(self.heading) :]
        return body if body.endswith((b"\n", b"\r")) else body + b"\n"

    @cached_property
    def lines_before(self) -> NDArray[np.intp]:
        """For each part, how many lines the earlier parts add."""
        return np.cumsum([0, *(count_lines(self._body(part)) for part in self.parts[:-1])])

    def constants(self, piece: Piece, size: int) -> dict[str, Array]:
        values = self._constants
        if not size or all(len(each.dictionary) == 1 and not each.null_count for each in values.values()):
            return super().constants(piece, size)
        first, last = (line.number for line in piece.lines(np.array([0, size - 1])))
        lines = np.arange(first, last + 1)
        if len(lines) != size:  # Some lines are blank, or some rows have several.
            lines = np.array([line.number for line in piece.lines(np.arange(size))])
        places = to_arrow(self.part_at(lines))
        return {name: each.take(places).dictionary_decode() for name, each in values.items()}

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """Each tag and column, with a value for each part."""
        rows = [dict(part.columns + part.tags) for part in self.parts]
        return {
            name: pa.array([row[name] for row in rows], pa.string()).dictionary_encode() for name in rows[0]
        }

    def part_at(self, lines: Any) -> Any:
        """Which part a line is in, or each of an array of lines."""
        return self.lines_before[1:].searchsorted(lines - count_lines(self.heading))

    def place(self, line: int | None) -> str:
        if line is None:
            return self.name
        part, own_line = original_of(self, line)
        return part.place(own_line)


def join(first: Input, body_start: int | None, others: Iterable[Input]) -> Joined | None:
    """``first``, whose rows begin at ``body_start``, and the files like it with which ``others`` begins."""
    if body_start is None or not _is_small(first):
        return None
    heading = _content(first)[:body_start]
    parts: list[Input] = []
    size = 0
    for file in chain([first], others):
        if size >= JOINED_BYTES or not _is_small(file) or not _fits(file, first, heading):
            break
        parts.append(file)
        size += file.size
    if len(parts) < 2:
        return None
    return Joined(
        first.name,
        first.path,
        size,
        tags=first.tags,
        columns=first.columns,
        heading=heading,
        parts=tuple(parts),
    )


def _is_small(file: Input) -> bool:
    return file.size <= SMALL_BYTES and file.member is None and not file.offset and not file.spilled


def _fits(file: Input, first: Input, heading: bytes) -> bool:
    try:
        content = _content(file)
    except OSError:
        return False
    return (
        dict(file.columns).keys() == dict(first.columns).keys()
        and content.startswith(heading)
        and len(content) > len(heading)
        and not content.startswith(codecs.BOM_UTF8, len(heading))
        and content.count(b'"') % 2 == 0  # An open quote would take in the next file's lines.
    )


def _content(file: Input) -> bytes:
    with open(file.path, "rb", buffering=0) as raw:
        return raw.read(file.size)


def parts_of(file: Input) -> tuple[Input, ...]:
    """The files that were joined to make this one, or else itself."""
    return file.parts if isinstance(file, Joined) else (file,)


def original_of(file: Input, line: int) -> tuple[Input, int]:
    """The file in which the user finds a line, and its number there."""
    if not isinstance(file, Joined):
        return file, line
    place = int(file.part_at(line))
    return file.parts[place], line - int(file.lines_before[place])
