"""The reading side as a whole: files in, a plan and typed tables out. It needs no server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.formats.detect import open_source
from iotpool.formats.input import Input
from iotpool.formats.source import Piece, PieceCursor, ReadOptions, Source
from iotpool.importer.converting import Converted, Converter
from iotpool.importer.options import Options
from iotpool.importer.plan import Lookup, Plan
from iotpool.importer.roles import Destination
from iotpool.importer.scanning import Scan, Workers
from iotpool.importer.survey import Survey, Surveyor


@dataclass(frozen=True)
class ServerFacts:
    """What reading needs to know of the server. The defaults describe an empty one."""

    clock: TimeConverter
    destination: Destination
    lookup: Lookup = lambda targets, _: [{}] * len(targets)
    tag_order: TagOrder = field(default_factory=TagOrder)


class Step(NamedTuple):
    """One piece of a file, ready to send. ``size`` is in bytes of the file."""

    source: Source
    piece: int
    size: int
    converted: Converted
    conventions: Sequence[str]


class _Work(NamedTuple):
    survey: Survey
    converter: Converter | None
    number: int
    ready: Scan | Piece


class Reading:
    def __init__(
        self,
        inputs: Sequence[Input],
        options: Options,
        facts: ServerFacts,
        stack: ExitStack,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """Reads every file once. Threads and temporary files last as long as ``stack``."""
        self._workers = stack.enter_context(closing(Workers()))
        surveyor = Surveyor(options, facts.destination, self._workers, advance)
        self.empty: list[Input] = []
        surveys = []
        for file in inputs:
            source = open_source(file, ReadOptions.of(options), stack)
            if source is None:
                self.empty.append(file)
            else:
                surveys.append(surveyor.survey(source))
        if not surveys:
            raise inputs[0].error("the file is empty")
        self.plan = Plan(surveys, options, facts.clock, facts.tag_order, facts.lookup)
        self.sizes = [int(size) for survey in surveys for size in np.diff([0, *survey.piece_ends])]

    def steps(self, skipped: int = 0) -> Iterator[Step]:
        """The pieces of all files in order, but for the first ``skipped``."""
        converted = self._workers.map(_convert, self._work(skipped), inline=_is_small)
        for size, (work, result) in zip(self.sizes[skipped:], converted, strict=True):
            conventions = work.converter.file.conventions if work.converter else ()
            yield Step(work.survey.source, work.number, size, result, conventions)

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


def _is_small(work: _Work) -> bool:
    """Threads only slow down small files, whose time goes to Python."""
    return len(work.survey.piece_ends) == 1


def _convert(work: _Work) -> tuple[_Work, Converted]:
    scan = work.ready
    if isinstance(scan, Piece):
        block = scan.read()
        if not block.size or work.survey.scanner is None:
            return work, Converted(np.zeros(0, np.int32), malformed=block.malformed)
        scan = work.survey.scanner.scan(block)
    assert work.converter is not None
    return work, work.converter.convert(scan)
