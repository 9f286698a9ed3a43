"""Writes what could not be stored to files that can be mended and imported."""

import os
import re
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

from iotpool.errors import DataError
from iotpool.formats.input import Input
from iotpool.formats.source import Line, PieceCursor, Source
from iotpool.importer.options import Options
from iotpool.importer.reading import Step

_SHOWN = 5
_REASONS_A_LINE = 10
# With none of these, a reason is one cell in every dialect and to every spreadsheet. It starts with a
# word of ours, so no name or value inside it can begin a cell and run as a formula.
_UNSAFE = re.compile(r'[\x00-\x1f,;|"`\\]')
_SUFFIXES = re.compile(r"(\.[A-Za-z]\w{0,6})?(\.(gz|bz2|xz|zst|lz4))?$", re.IGNORECASE)


class Reject(NamedTuple):
    file: str
    line: int
    reason: str


class Rejects:
    """Inputs with one header share a file. None is made until a row is rejected."""

    def __init__(self, options: Options, inputs: Sequence[Input]) -> None:
        self.count = 0
        self.first: list[Reject] = []
        self._options, self._several = options, len(inputs) > 1
        self._files: dict[str, BinaryIO] = {}
        self._cursor = PieceCursor()
        wanted = options.rejects
        if wanted is not None and wanted.is_file() and any(wanted.samefile(file.path) for file in inputs):
            raise DataError(f"--rejects {wanted} would overwrite a file that is being imported")
        if wanted is not None and not wanted.parent.is_dir():
            raise DataError(f"--rejects {wanted}: there is no folder {wanted.parent}")

    @property
    def paths(self) -> list[Path]:
        return [Path(file.name) for file in self._files.values()]

    def add(self, step: Step) -> None:
        """Rejects a piece's malformed lines, and its rows that have faults."""
        source, rejected = step.source, list(step.rejected(self._cursor))
        self.count += len(rejected)
        self.first += [
            Reject(source.input.name, line.number, why) for line, why in rejected[: _SHOWN - len(self.first)]
        ]
        if rejected and (self._options.rejects is not None or not self._options.dry_run):
            self._write(source, source.rejects_header(step.conventions), rejected)

    def _write(self, source: Source, header: str, rejected: list[tuple[Line, str]]) -> None:
        if header not in self._files:
            self._files[header] = self._create(source)
            # The mark overrules --encoding, so the same command can import this file too.
            self._files[header].write(header.encode("utf-8-sig" if self._options.encoding else "utf-8"))
        prefix = f"in {source.input.name}: " if self._several else ""
        safe = {
            why: re.sub(r"^(?=\W)", "error: ", _UNSAFE.sub(" ", prefix + why))
            for why in {why for _, why in rejected}
        }
        text = "".join(source.rejects_line(line, safe[why]) for line, why in rejected)
        self._files[header].write(text.encode(errors="backslashreplace"))

    def _create(self, source: Source) -> BinaryIO:
        wanted, file = self._options.rejects, source.input
        if wanted is not None and not wanted.is_dir():
            if not self._files:
                return wanted.open("wb")
            return _create_new(wanted.parent, wanted.stem, wanted.suffix)
        beside = not file.spilled and os.access(file.path.parent, os.W_OK)
        name = "stdin" if file.spilled else _SUFFIXES.sub("", Path(file.name).name, count=1)
        return _create_new(
            wanted or (file.path.parent if beside else Path()), f"{name}.rejects", source.rejects_suffix
        )

    def flush(self) -> dict[str, tuple[str, int]]:
        """Puts the files on disk, and returns what `reopen` needs to go on from here."""
        for file in self._files.values():
            file.flush()
            if os.path.isfile(file.name):
                os.fsync(file.fileno())
        return {header: (os.path.abspath(file.name), file.tell()) for header, file in self._files.items()}

    def reopen(self, flushed: dict[str, tuple[str, int]], rejected: int) -> None:
        self.count = rejected
        for header, (path, size) in flushed.items():
            if os.path.isfile(path) and os.path.getsize(path) >= size:
                os.truncate(path, size)
                self._files[header] = open(path, "ab")  # noqa: SIM115

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _create_new(folder: Path, stem: str, suffix: str) -> BinaryIO:
    """Never replaces a file: somebody may be mending it."""
    for number in count(1):
        try:
            return (folder / f"{stem}{f'-{number}' * (number > 1)}{suffix}").open("xb")
        except FileExistsError:
            continue
    raise AssertionError
