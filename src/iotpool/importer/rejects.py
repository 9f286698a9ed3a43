"""Writes what could not be stored to files that can be mended and imported."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import count, groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

from iotpool.errors import DataError
from iotpool.files import sync
from iotpool.formats.input import Input
from iotpool.formats.source import Line, PieceCursor
from iotpool.importer.joining import original_of
from iotpool.importer.options import Options
from iotpool.importer.reading import Step
from iotpool.importer.report import FIRST_REJECTS, Reject

COMPRESSED = re.compile(r"\.(gz|bz2|xz|zst|lz4)$", re.IGNORECASE)
#: How much of a file's start `noted_values` needs.
NOTES_BYTES = 4096

_NAME = re.compile(r"\.rejects(-\d+)?\.(csv|jsonl|lp)$")
_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,6}$")
# With none of these, a reason is one cell in every dialect and to every spreadsheet. It starts with a
# word of ours, so no name or value inside it can begin a cell and run as a formula.
_UNSAFE = re.compile(r'[\x00-\x1f,;|"`\\]')
# A rejects file has its notes in its header or, if that has no place for them, before each reason.
_NOTES = re.compile(
    rb"(?:\W*iotpool_line\b.{,30}?iotpool_reason|\W+These lines of (?s:.*?)# line \d+)"
    rb"(?:(?:\W{1,4}with)?\(([^)]*)\))?"
)


class Rejects:
    """The rejects files of an import. Inputs with the same header and tags share one, made when needed."""

    def __init__(self, options: Options, files: Sequence[Input]) -> None:
        self.count = 0
        self.first: list[Reject] = []
        self._options = options
        self._names_inputs = len(files) > 1 or options.incremental
        self._only_counts = options.verify or (
            options.dry_run and (options.incremental or not options.rejects)
        )
        # There may be a file for each of thousands of devices, so only one is open at a time.
        self._paths: dict[str, Path] = {}
        self._unsynced: set[Path] = set()
        self._cursor = PieceCursor()
        wanted = options.rejects
        if wanted is not None and not wanted.parent.is_dir():
            raise DataError(f"--rejects {wanted}: there is no folder {wanted.parent}")
        existing = (file.path for file in files if file.path.exists())
        if wanted is not None and wanted.is_file() and any(map(wanted.samefile, existing)):
            raise DataError(f"--rejects {wanted} would overwrite a file that is being imported")

    @property
    def paths(self) -> list[Path]:
        return list(self._paths.values())

    def add(self, step: Step) -> None:
        """Rejects a piece's malformed lines, and its rows that have faults."""
        located = (
            (*original_of(step.source.input, line.number), line, why)
            for line, why in step.rejected(self._cursor)
        )
        for original, lines in groupby(located, itemgetter(0)):
            with self._output_for(original, step) as write:
                for _, number, line, reason in lines:
                    self.count += 1
                    if len(self.first) < FIRST_REJECTS:
                        self.first.append(Reject(original.name, number, reason))
                    write(line._replace(number=number), reason)

    @contextmanager
    def _output_for(self, original: Input, step: Step) -> Iterator[Callable[[Line, str], object]]:
        """A function that writes a line of this input, with its reason, to its rejects file."""
        if self._only_counts:
            yield lambda *_: None
            return
        source = step.source
        named = [(name, value) for name, value in original.tags if name not in self._options.tag]
        notes = [f"{quote(name, '')}={quote(value or '', '')}" for name, value in (*named, *original.columns)]
        header = source.rejects_header([*step.conventions, *notes])
        prefix = f"with({'+'.join(notes)}) " if notes and notes[0] not in header else ""
        key = header + prefix
        if self._names_inputs or original.member is not None:
            prefix += f"in {original.name}: "
        if key in self._paths and self._paths[key].exists():
            output: BinaryIO = self._paths[key].open("ab")
        else:
            output = self._open(original, source.rejects_suffix, header, notes)
        with output:
            self._paths[key] = Path(output.name)
            self._unsynced.add(self._paths[key])
            _restrict(output, original)
            yield lambda line, reason: output.write(
                source.rejects_line(line, _as_one_cell(prefix + reason)).encode(errors="backslashreplace")
            )

    def _open(self, original: Input, suffix: str, header: str, notes: Sequence[str]) -> BinaryIO:
        """Replaces only the file that ``--rejects`` names: somebody may be mending any other."""
        # A byte-order mark overrules --encoding, so the same command can import this file too.
        start = header.encode("utf-8-sig" if self._options.encoding else "utf-8")
        create = partial(os.open, mode=_permissions(original))
        for path in self._candidates(original, suffix):
            replaces = path == self._options.rejects and not (self._paths or self._options.incremental)
            try:
                output = open(path, "wb" if replaces else "xb", opener=create)  # noqa: SIM115
            except FileExistsError:
                # Later runs add to the file of earlier ones, whose lines the ledger will not bring again.
                if self._options.incremental and _continues(path, start, notes):
                    return path.open("ab")
            else:
                output.write(start)
                return output
        raise AssertionError

    def _candidates(self, original: Input, suffix: str) -> Iterator[Path]:
        path = self._options.rejects
        if path is None or path.is_dir():
            beside = not original.spilled and os.access(original.path.parent, os.W_OK)
            stem = _SUFFIX.sub("", COMPRESSED.sub("", Path(original.name).name))
            name = f"{'stdin' if original.spilled else stem}.rejects{suffix}"
            path = (path or (original.path.parent if beside else Path())) / name
        yield path
        yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))

    def flush(self) -> dict[str, tuple[str, int]]:
        """Puts the files on disk, and returns what `reopen` needs to go on from here."""
        for path in filter(Path.is_file, self._unsynced):
            sync(path)
        self._unsynced.clear()
        regular = {key: path for key, path in self._paths.items() if path.is_file()}
        return {key: (os.path.abspath(path), path.stat().st_size) for key, path in regular.items()}

    def reopen(self, flushed: dict[str, tuple[str, int]], rejected: int) -> None:
        self.count = rejected
        for key, (path, size) in flushed.items():
            if os.path.isfile(path) and os.path.getsize(path) >= size:
                os.truncate(path, size)
                self._paths[key] = Path(path)


def is_rejects_file(name: str, options: Options) -> bool:
    """Whether a file has the usual name of one, or an earlier run made it where ``--rejects`` says."""
    if _NAME.search(name):
        return True
    wanted = options.rejects
    if not (options.incremental and wanted and os.path.basename(name).startswith(wanted.stem)):
        return False
    with suppress(OSError), open(name, "rb") as file:
        return noted_values(file.read(NOTES_BYTES)) is not None
    return False


def noted_values(start: bytes) -> dict[str, str | None] | None:
    """The tags and columns that a rejects file keeps for its original. None for any other file."""
    if (found := _NOTES.match(start)) is None:
        return None
    return _values((found[1] or b"").decode(errors="replace").split("+"))


def _values(notes: Iterable[str]) -> dict[str, str | None]:
    pairs = (note.partition("=") for note in notes if "=" in note)
    return {unquote(name): unquote(value) or None for name, _, value in pairs}


def _continues(path: Path, header: bytes, notes: Sequence[str]) -> bool:
    """Whether lines with this header and these notes can be added to an existing file."""
    if not path.is_file():
        return not path.is_dir()
    with path.open("rb") as file:
        start = file.read(len(header) + NOTES_BYTES)
        file.seek(max(path.stat().st_size - 1, 0))
        whole = file.read(1) == b"\n"
    return whole and start.startswith(header) and noted_values(start) == _values(notes)


@lru_cache(maxsize=256)
def _as_one_cell(reason: str) -> str:
    return re.sub(r"^(?=\W)", "error: ", _UNSAFE.sub(" ", reason))


def _permissions(original: Input) -> int:
    return original.path.stat().st_mode & 0o666 | 0o600


def _restrict(output: BinaryIO, original: Input) -> None:
    """Makes a rejects file no more readable than an input whose lines it holds."""
    ours, allowed = os.fstat(output.fileno()), _permissions(original)
    if ours.st_gid != original.path.stat().st_gid:  # Its group gets only what everybody has.
        allowed &= 0o606 | (allowed & 0o006) << 3
    if stat.S_ISREG(ours.st_mode) and ours.st_mode & 0o666 & ~allowed:
        os.fchmod(output.fileno(), ours.st_mode & allowed)
