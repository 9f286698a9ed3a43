"""From surveyed files to batches, a piece at a time, with an account of every line. It needs no server."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from iotpool.data.batch import Batch
from iotpool.data.types import DataType
from iotpool.formats.arrays import Rows
from iotpool.formats.source import Fault, Line, Piece, PieceCursor, Source
from iotpool.importer.convert import Converted, Converter
from iotpool.importer.joining import parts_of
from iotpool.importer.options import Options
from iotpool.importer.plan import Plan
from iotpool.importer.roles import ServerFacts
from iotpool.importer.scan import Scan, Workers, read_block
from iotpool.importer.survey import Survey

NO_VALUES = "no values"
_REASONS_A_LINE = 10
_TEXT_TYPES = (DataType.STRING, DataType.BLOB)


@dataclass(frozen=True, slots=True)
class Place:
    """One piece of a file. It leads from the rows of a batch back to their lines."""

    source: Source
    piece: int

    def line(self, row: int) -> int:
        return PieceCursor().get(self.source, self.piece).lines(np.array([row]))[0].number

    def place(self, row: int) -> str:
        return self.source.input.place(self.line(row))


class Step:
    """One piece of a file, ready to send. Each of its lines ends as stored, rejected or skipped.

    A row that loses only some of its cells counts both as stored and as rejected.
    """

    def __init__(
        self,
        survey: Survey,
        piece: int,
        converted: Converted,
        conventions: Sequence[str],
        again: Callable[[], list[Batch]],
    ) -> None:
        self._survey, self._converted = survey, converted
        self.source, self.piece, self.place = survey.source, piece, Place(survey.source, piece)
        #: How many bytes of the file it covers, and how many rows it has.
        self.size = survey.piece_ends[piece] - (survey.piece_ends[piece - 1] if piece else 0)
        self.rows = len(converted.filled)
        self.batches, converted.batches = converted.batches, []
        self.conventions = conventions
        #: Reads the piece from the file once more, and makes the same batches.
        self.again = again

    def reject(self, rows: Rows, column: str | None, reason: str) -> None:
        """Notes cells that the load or the server refused."""
        self._converted.faults.append(Fault(rows, column, reason))
        self._converted.filled[rows] -= 1

    @property
    def stored_rows(self) -> int:
        return int(np.count_nonzero(self._converted.filled > 0)) + sum(map(len, self._converted.empty_rows))

    @property
    def points(self) -> int:
        return int(self._converted.filled.sum())

    @property
    def skipped(self) -> Counter[str]:
        """How many lines are skipped, by the reason. Those that the survey found count in the last piece."""
        unaccounted = self._converted.filled == 0
        for rows in [*self._converted.empty_rows, *(fault.rows for fault in self._converted.faults)]:
            unaccounted[rows] = False
        is_last = self.piece == len(self._survey.piece_ends) - 1
        return Counter({NO_VALUES: int(unaccounted.sum())}) + (
            self._survey.lines.skipped if is_last else Counter()
        )

    @property
    def nbytes(self) -> int:
        """Roughly how much memory it holds."""
        cells = sum(len(batch.times) * (len(batch.names) + 1) for batch in self.batches)
        columns = (column for batch in self.batches for column in batch.columns)
        text = sum(column.text_bytes() for column in columns if column.type in _TEXT_TYPES)
        return 8 * cells + text + 4 * self.rows + sum(fault.rows.nbytes for fault in self._converted.faults)

    def rejected(self, cursor: PieceCursor) -> Iterator[tuple[Line, str]]:
        """Its rejected lines in order, each with the reason. ``cursor`` finds the piece again."""
        account, is_malformed = self._survey.lines, self._survey.malformed[self.piece]
        if self.piece == 0:
            yield from account.above_header()
        if self._converted.faults or is_malformed:
            piece, skipped = cursor.get(self.source, self.piece), account.skipped_in(self.piece)
            found = heapq.merge(self._faulty_rows(piece), piece.malformed() if is_malformed else ())
            yield from ((line, reason) for line, reason in found if line.number not in skipped)

    def _faulty_rows(self, piece: Piece) -> Iterator[tuple[Line, str]]:
        faults = self._converted.faults
        if not faults:
            return
        reasons = [why if name is None else f"column '{name}': {why}" for _, name, why in faults]
        rows = np.concatenate([fault.rows for fault in faults])
        order = np.argsort(rows, kind="stable")
        numbers = np.repeat(np.arange(len(faults)), [len(fault.rows) for fault in faults])
        by_row = groupby(zip(rows[order], numbers[order], strict=True), itemgetter(0))
        for line, (_, found) in zip(piece.each_line(np.unique(rows)), by_row, strict=True):
            yield line, " / ".join([reasons[number] for _, number in found][:_REASONS_A_LINE])


class _Work(NamedTuple):
    """A piece to convert: its scan if that was kept and will do, or else the piece itself."""

    survey: Survey
    converter: Converter | None
    number: int
    ready: Scan | Piece


class Reading:
    """Plans an import from the surveys of its files, and then converts them."""

    def __init__(
        self, surveys: Sequence[Survey], options: Options, facts: ServerFacts, workers: Workers
    ) -> None:
        self._workers, self._cursor_for_again = workers, PieceCursor()
        self.plan = Plan(surveys, options, facts)
        #: For each piece of all files, how many bytes it covers.
        self.sizes = [int(size) for survey in surveys for size in np.diff([0, *survey.piece_ends])]

    @property
    def advice(self) -> str:
        """What to tell the user about two values for one series and time."""
        several_files = (
            len({part.name for each in self.plan.surveys for part in parts_of(each.source.input)}) > 1
        )
        causes = ["If the rows are of different devices, name the column that tells them apart with --tags."]
        if several_files:
            causes.append("If each file is a device, say --tags-from-name.")
        if not self.plan.options.pivot:
            causes.append("If a column names what was measured, say --pivot NAME,VALUE.")
        return " ".join([*causes, "Only if the later value corrects the earlier, say --duplicates last."])

    def steps(self, skipped: int = 0) -> Iterator[Step]:
        """The pieces of all files in order, but for the first ``skipped``."""
        # Threads only slow down small files, whose time goes to Python.
        return self._workers.map(
            self._step, self._work(skipped), lambda work: len(work.survey.piece_ends) == 1
        )

    def _work(self, skipped: int) -> Iterator[_Work]:
        cursor = PieceCursor()
        for place, survey in enumerate(self.plan.surveys):
            file = self.plan.files.get(place)
            converter = None if file is None else Converter(self.plan, file)
            for number in range(len(survey.piece_ends)):
                scan = survey.kept.pop(number, None)
                skipped -= 1
                if skipped >= 0:
                    continue
                if scan is not None and converter is not None and converter.can_convert(scan):
                    yield _Work(survey, converter, number, scan)
                else:
                    yield _Work(survey, converter, number, cursor.get(survey.source, number))

    def _step(self, work: _Work) -> Step:
        survey, converter, number, _ = work

        def again() -> list[Batch]:
            piece = self._cursor_for_again.get(survey.source, number)
            return _convert(_Work(survey, converter, number, piece)).batches

        return Step(survey, number, _convert(work), converter.file.conventions if converter else (), again)


def _convert(work: _Work) -> Converted:
    survey, converter, number, scan = work
    if isinstance(scan, Piece):
        block = read_block(survey.source, scan)
        if not block.size or survey.scanner is None:
            return Converted(np.zeros(0, np.int32))
        scan = survey.scanner.scan(block)
    assert converter is not None
    return converter.convert(scan, number, Place(survey.source, number))
