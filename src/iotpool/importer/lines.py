"""Accounts for the lines of a file that are not rows with a time: which are skipped, and why."""

import heapq
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from iotpool.formats.arrays import Rows
from iotpool.formats.source import Block, Line, LineKind, Piece, Source

FOOTER = "footer"
_MAX_FOOTER_LINES = 500
_SHOWN_LINES = 6


class LineAccount:
    """Takes the pieces of a file in order. Every line that is no row and is not skipped gets rejected."""

    def __init__(self, source: Source) -> None:
        self._source = source
        #: How many lines are skipped for each reason, and the numbers of the first few.
        self.skipped: Counter[str] = Counter()
        self.examples: dict[str, list[int]] = defaultdict(list)
        #: How many lines are rejected for being no row with a time, and the first one that is malformed.
        self.rejected = 0
        self.first_malformed: tuple[Line, str] | None = None
        #: Whether every line of the pieces is a row or blank.
        self.is_regular = True
        self._skipped_in: dict[int, array[int]] = defaultdict(lambda: array("q"))
        # The last row so far, the lines after it that could be a footer, and the last one that could not.
        self._last_row: tuple[Piece, int] | None = None
        self._tail: list[tuple[int, Line, LineKind]] = []
        self._last_data: Line | None = None
        self._other_header: Line | None = None
        for line, kind in () if source.input.offset else source.heading:
            if kind.is_skipped:
                self._note(kind, line)
        if source.heading and not source.input.offset:
            heights = (len(line.text.splitlines()) for line, _ in source.heading[:-1])
            self.skipped["blank"] += source.heading[-1][0].number - 1 - sum(heights)

    def above_header(self) -> list[tuple[Line, str]]:
        """The lines above the header that are rejected because they read like data."""
        heading = () if self._source.input.offset else self._source.heading
        return [(line, "the line is above the header") for line, kind in heading if not kind.is_skipped]

    def skipped_in(self, piece: int) -> set[int]:
        """The numbers of the malformed or timeless lines of a piece that are not rejected."""
        return set(self._skipped_in.get(piece, ()))

    def add(self, number: int, piece: Piece, block: Block, timed: Rows) -> None:
        """``timed`` are the rows of the block that have a time."""
        self.skipped.update(block.skipped)
        last_row = 0
        if len(timed):
            self._refuse_other_header()
            self._last_row, self._tail, self._last_data = (piece, int(timed[-1])), [], None
        if not block.malformed and len(timed) == block.size:
            return
        self.is_regular = False
        if len(timed) and not self._source.declares_types:
            last_row = piece.lines(timed[-1:])[0].number
        for line, reason in self._other_lines(piece, block, timed):
            kind = self._source.kind_of(line)
            if kind.is_skipped:
                self._skip(number, line, kind)
                continue
            self.rejected += 1
            if reason and self.first_malformed is None:
                self.first_malformed = line, reason
            if kind is LineKind.OTHER_HEADER:
                self._other_header = self._other_header or line
            if line.number < last_row or kind is LineKind.DATA:
                self._refuse_other_header()
            if line.number <= last_row:
                continue
            if kind is LineKind.DATA or len(self._tail) == _MAX_FOOTER_LINES:
                self._tail, self._last_data = [], line
            else:
                self._tail.append((number, line, kind))

    def finish(self) -> None:
        """Settles which of the lines after the last row are a footer."""
        if self._tail and self._last_row is not None:
            piece, row = self._last_row
            previous, set_off = self._last_data or piece.lines(np.array([row]))[0], False
            for number, line, kind in self._tail:
                set_off = set_off or line.number > previous.number + len(previous.text.splitlines())
                if set_off or kind is LineKind.PROSE:
                    self._skip(number, line, FOOTER)
                    self.rejected -= 1
                previous = line
        self._last_row, self._tail, self.skipped = None, [], +self.skipped

    def _other_lines(self, piece: Piece, block: Block, timed: Rows) -> Iterator[tuple[Line, str]]:
        """The malformed lines with their reasons and the timeless rows with none, in order."""
        timeless = np.setdiff1d(np.arange(block.size), timed, assume_unique=True)
        if self._source.declares_types:  # Such rows are data, and costly to spell as lines.
            self.rejected += len(timeless)
            timeless = timeless[:0]
        malformed = piece.malformed() if block.malformed else ()
        return heapq.merge(malformed, ((line, "") for line in piece.each_line(timeless)))

    def _refuse_other_header(self) -> None:
        if self._other_header is not None:
            raise self._source.input.error(
                "another table with other column names begins here; split the file at this line",
                self._other_header.number,
            )

    def _skip(self, piece: int, line: Line, reason: str) -> None:
        self._skipped_in[piece].append(line.number)
        self._note(reason, line)

    def _note(self, reason: str, line: Line) -> None:
        self.skipped[str(reason)] += 1
        if len(self.examples[str(reason)]) < _SHOWN_LINES:
            self.examples[str(reason)].append(line.number)
