"""Reads the files of an import together: a bad one is set aside, and small ones are joined."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from iotpool.errors import DataError
from iotpool.formats.delimited import DelimitedSource
from iotpool.formats.detect import open_sources
from iotpool.formats.input import Input
from iotpool.formats.source import ReadOptions, Source
from iotpool.importer.inputs import Unpacker
from iotpool.importer.joining import Joined, join, parts_of
from iotpool.importer.options import Options
from iotpool.importer.reading import Reading
from iotpool.importer.report import FailedFile
from iotpool.importer.roles import ServerFacts
from iotpool.importer.survey import Survey, Surveyor, Workers

# Joined files that turn out to differ are split into so many groups, and each is tried again.
_SPLIT = 8


class Folder:
    """Surveys and plans some files. Threads and temporary files last as long as ``stack``.

    ``conventions`` are those that earlier runs found, by `header_of`.
    """

    def __init__(
        self,
        files: Sequence[Input],
        options: Options,
        facts: ServerFacts,
        stack: ExitStack,
        *,
        advance: Callable[[int], None] = lambda _: None,
        conventions: Mapping[str, Sequence[str]] | None = None,
        joins: bool = True,
    ) -> None:
        self._options, self._facts, self._stack = options, facts, stack
        self._advance, self._conventions, self._joins = advance, conventions or {}, joins
        self._read_options = ReadOptions.of(options)
        self._workers = stack.enter_context(closing(Workers()))
        self._is_trial = False
        self._surveyor = Surveyor(options, facts, self._workers, self._on_advance)
        self._surveys: list[Survey] = []
        self._errors: list[DataError] = []
        self.failed: list[FailedFile] = []
        self.empty: list[Input] = []
        self._add_all(self._unpacked(files))
        self.reading = self._plan()

    def _unpacked(self, files: Sequence[Input]) -> list[Input]:
        unpacker = Unpacker(self._options, self._stack)
        inputs = []
        for file in files:
            try:
                inputs += unpacker.inputs(file)
            except DataError as error:
                self._fail(file, error)
        return inputs

    def _add_all(self, files: Sequence[Input]) -> None:
        done = 0
        while done < len(files):
            file, done = files[done], done + 1
            try:
                surveys = self._survey(file)
            except DataError as error:
                if not hasattr(error, "input"):  # A fault of the options would meet every file.
                    raise
                self._fail(file, error)
                continue
            others = (files[place] for place in range(done, len(files)))
            if self._joins and len(surveys) == 1 and (joined := join(surveys[0], others)):
                self._add_joined(joined)
                done += len(joined.parts) - 1
            elif surveys:
                self._surveys += surveys
            else:
                self.empty.append(file)

    def _add_joined(self, joined: Joined) -> None:
        """Keeps the joined files only if each of them would be read in the same way by itself."""
        self._is_trial = True
        try:
            surveys = self._survey(joined)
        except DataError:
            surveys = []
        self._is_trial = False
        if surveys and all(survey.is_uniform for survey in surveys):
            surveys[0].lines.skipped += joined.left_out()
            self._surveys += surveys
            self._advance(joined.size - joined.parts[0].size)
        else:
            self._split(joined)

    def _split(self, joined: Joined) -> None:
        step = math.ceil(len(joined.parts) / _SPLIT)
        for start in range(0, len(joined.parts), step):
            self._add_all(joined.parts[start : start + step])

    def _on_advance(self, size: int) -> None:
        if not self._is_trial:
            self._advance(size)

    def _survey(self, file: Input) -> list[Survey]:
        """A survey for each table in a file."""
        sources = open_sources(file, self._read_options, self._stack)
        for source in sources:
            earlier = self._conventions.get(header_of(source, self._options), ())
            source.conventions = source.conventions or earlier
        return list(map(self._surveyor.survey, sources))

    def _fail(self, file: Input, error: DataError) -> None:
        self._errors.append(error)
        self.failed.append(FailedFile(file.path, str(error)))

    def _raise_first_error(self) -> None:
        if len(self._errors) > 1:
            self._errors[0].add_note(f"None of the {len(self._errors):,} files could be read.")
        if self._errors:
            raise self._errors[0]
        if self.empty:
            raise self.empty[0].error("the file is empty")
        raise DataError("there is no file to import")

    def _plan(self) -> Reading:
        """A doubt that needs an option stops a single import, but must not hold up a folder for ever."""
        while True:
            if not (self._surveys or self._options.incremental):
                self._raise_first_error()
            try:
                return Reading(self._surveys, self._options, self._facts, self._workers)
            except DataError as error:
                culprit = getattr(error, "input", None)
                its = [survey for survey in self._surveys if survey.source.input is culprit]
                if not its or (any(survey.rows for survey in its) and not self._options.incremental):
                    raise
                place, file = self._surveys.index(its[0]), its[0].source.input
                self._surveys, later = self._surveys[:place], self._surveys[place + len(its) :]
                if isinstance(file, Joined):
                    self._split(file)
                else:
                    self._fail(file, error)
                self._surveys += later

    def is_delimited_text(self) -> bool:
        return all(isinstance(survey.source, DelimitedSource) for survey in self._surveys)

    def in_order_of_ending(self, files: Sequence[Input]) -> list[tuple[int, Input]]:
        """The files that have not failed, each with how many pieces of the import are done when it is."""
        ends: dict[Path, int] = {}
        done = 0
        for survey in self._surveys:
            done += len(survey.piece_ends)
            ends |= dict.fromkeys((part.path for part in parts_of(survey.source.input)), done)
        failed = {failure.path for failure in self.failed}
        good = [(ends.get(file.path, 0), file) for file in files if file.path not in failed]
        return sorted(good, key=lambda pair: pair[0])

    def paths_with_rows(self) -> set[Path]:
        filled = (survey for survey in self._surveys if survey.rows or survey.lines.rejected)
        return {part.path for survey in filled for part in parts_of(survey.source.input)}


def header_of(source: Source, options: Options) -> str:
    """Files with the same one follow each other's order of dates and decimal mark."""
    return source.separator.join(options.rename.get(name, name) for name in source.names)
