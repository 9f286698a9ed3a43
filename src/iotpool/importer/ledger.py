"""The ledger of ``--only-new`` and ``--watch``: how much of each file is on the server's disk.

A ledger is an SQLite database in the user's state folder, one for each server and target. Its
``user_version`` is the format's version. Table ``files`` has an `_Entry` for each absolute path. Table
``conventions`` has the order of dates and the decimal mark that files with a given header have proved.
Table ``series`` names some series that were stored, so that a server which has been emptied is noticed.
"""

import codecs
import json
import os
import re
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple

from iotpool.data.batch import Batch
from iotpool.files import checksum, state_path
from iotpool.formats.input import MAX_LINE_BYTES, Input
from iotpool.importer.options import Options

FORMAT_VERSION = 1
#: A last line without a line end counts as whole once its file has been unchanged for so long.
#: Loggers write in blocks, and a slow one leaves half a line in its file for many minutes.
LAST_LINE_SECONDS = 3600
UNFINISHED_LINE = "the last line may be half written, so it waits for its line end or an hour without change"
#: Under ``--watch``, a file that is not lines of text must have been unchanged for so long.
WHOLE_FILE_SECONDS = 2

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (path BLOB PRIMARY KEY, stamp TEXT, size INTEGER, checksum INTEGER);
CREATE TABLE IF NOT EXISTS conventions (header TEXT PRIMARY KEY, names TEXT);
CREATE TABLE IF NOT EXISTS series (target TEXT PRIMARY KEY, name TEXT);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Binary formats, and a JSON array.
_NOT_LINES = re.compile(r"[\x00-\x08\x0e-\x19]|\A[^\[\w]{,8}\[\s*\{")
_OPEN_QUOTE = re.compile(r'(^|[,;\t|])"(?:[^"]|"")*\n[^"]*\Z', re.MULTILINE)
_TAIL_BYTES = 16 << 10


class _Entry(NamedTuple):
    """The first ``size`` bytes of a file are stored. While it has this ``stamp``, it has nothing new."""

    stamp: str = ""
    size: int = 0
    checksum: int = 0


@dataclass
class Selection:
    """Files, sorted by what the ledger knows of them. ``new`` ones are cut down to their new part."""

    new: list[Input] = field(default_factory=list)
    unchanged: int = 0
    #: Files of which the last line, or else the whole, may still be being written.
    unfinished_lines: list[Input] = field(default_factory=list)
    unfinished_files: list[Input] = field(default_factory=list)


def stamp_of(status: os.stat_result) -> str:
    """Changes with every write, even one that keeps the size and sets the time of modification back."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


class Ledger:
    """What earlier runs have stored. Several processes may use one ledger at once."""

    def __init__(self, server: str, options: Options) -> None:
        self._options = options
        # Tags choose the devices, so they are part of the target.
        target = [options.target, options.tags, [*options.tag.items()], options.tags_from_name, options.sheet]
        self.path = state_path("ledger", json.dumps([server, *target]), ".sqlite")
        self._selected: dict[bytes, _Entry] = {}
        self._new_conventions: dict[str, Sequence[str]] = {}
        self._new_series: dict[str, str] = {}
        self._is_forgotten = False  # by a dry run, which must not change the ledger
        # What a user who may not FLUSH has stored is remembered only as long as the process runs.
        self._not_durable: dict[bytes, _Entry] = {}
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._explained():
            self._database = sqlite3.connect(self.path, timeout=60)
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._database.executescript(_SCHEMA)
            elif version != FORMAT_VERSION:
                raise sqlite3.DatabaseError(f"it has format version {version}, not {FORMAT_VERSION}")
            rows = self._database.execute("SELECT header, names FROM conventions")
            self.conventions: dict[str, Sequence[str]] = {header: names.split() for header, names in rows}

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(
                f"the ledger {self.path} cannot be used ({error}); without it, every file is imported again"
            ) from error

    def select(self, files: Iterable[Input]) -> Selection:
        selection = Selection()
        confirmed = {}
        with self._explained():
            for file in files:
                try:
                    if (entry := self._select(file, selection)) is not None:
                        confirmed[_key(file)] = entry
                except OSError:  # Reading it will fail too, and report the file.
                    selection.new.append(file)
        self._write(confirmed, durable=not self._not_durable)
        return selection

    def _select(self, file: Input, selection: Selection) -> _Entry | None:
        """Adds a file to the selection. Returns a new entry for it if only its stamp has changed."""
        key, status = _key(file), file.path.stat()
        old = self._not_durable.get(key) or self._read(key)
        if old.stamp == stamp_of(status):
            selection.unchanged += 1
            return None
        with file.path.open("rb") as raw:
            lines_end = _end_of_lines(raw, status.st_size, self._options.encoding)
            if lines_end is None and self._options.watch and _age(status.st_ctime) < WHOLE_FILE_SECONDS:
                selection.unfinished_files.append(file)
                return None
            # A last line without a line end is never recorded, so it is taken again if it grows.
            recorded = end = status.st_size if lines_end is None else lines_end
            if end < status.st_size and _age(status.st_mtime) < LAST_LINE_SECONDS:
                selection.unfinished_lines.append(file)
            else:
                end = status.st_size
            grown = old.size <= recorded and checksum(raw, 0, old.size) == old.checksum
            start = old if grown else _Entry()
            stamp = stamp_of(status) if end == status.st_size else ""
            entry = _Entry(stamp, recorded, checksum(raw, start.size, recorded, start.checksum))
        if start.size == end:
            selection.unchanged += end == status.st_size
            return None if entry == old else entry
        self._selected[key] = entry
        selection.new.append(replace(file, size=end, offset=start.size))
        return None

    def _read(self, key: bytes) -> _Entry:
        row = self._database.execute("SELECT stamp, size, checksum FROM files WHERE path = ?", [key])
        return _Entry() if self._is_forgotten else _Entry(*row.fetchone() or ())

    def note(self, header: str, conventions: Sequence[str], batches: Iterable[Batch]) -> None:
        """Takes what a piece of a file tells, for the next `record`."""
        if conventions:
            self._new_conventions[header] = conventions
        for batch in batches:
            for name, cells in zip(batch.names, batch.columns, strict=True):
                if batch.rows and cells.null_count < len(cells):
                    self._new_series[batch.devices.table or batch.device_keys()[0]] = name
                    break

    def note_no_rows(self, file: Input) -> None:
        """A file that has no rows yet will be read from its start, since its header may be incomplete."""
        if not file.offset and _key(file) in self._selected:
            self._selected[_key(file)] = _Entry(self._selected[_key(file)].stamp)

    def record(self, files: Iterable[Input], *, durable: bool) -> None:
        """Notes that what `select` found new in these files is stored."""
        entries = {key: self._selected.pop(key) for key in map(_key, files) if key in self._selected}
        self.conventions |= self._new_conventions
        self._write(entries, durable=durable)

    def _write(self, entries: Mapping[bytes, _Entry], *, durable: bool) -> None:
        if self._not_durable or not durable:
            self._not_durable |= entries
        if not (durable and entries) or self._options.dry_run:
            return
        conventions = [(header, " ".join(names)) for header, names in self._new_conventions.items()]
        with self._explained(), self._database as database:
            database.executemany(
                "REPLACE INTO files VALUES (?, ?, ?, ?)", [(key, *entry) for key, entry in entries.items()]
            )
            database.executemany("REPLACE INTO conventions VALUES (?, ?)", conventions)
            database.executemany("REPLACE INTO series VALUES (?, ?)", self._new_series.items())
        self._new_conventions, self._new_series = {}, {}

    def latest_series(self) -> tuple[list[str], list[str]]:
        """Some devices or tables that were written last, and a field of each."""
        with self._explained():
            rows = self._database.execute(
                "SELECT target, name FROM series ORDER BY rowid DESC LIMIT 20"
            ).fetchall()
        return [target for target, _ in rows], list({name for _, name in rows})

    def forget(self) -> None:
        """Makes every file new again."""
        self._is_forgotten = self._options.dry_run
        if not self._is_forgotten:
            with self._explained(), self._database as database:
                database.execute("DELETE FROM files")
                database.execute("DELETE FROM series")


def _key(file: Input) -> bytes:
    return os.fsencode(os.path.abspath(file.path))


def _age(moment: float) -> float:
    """A file from a machine whose clock is ahead must not wait for our clock to catch up."""
    return abs(time.time() - moment)


def _end_of_lines(raw: BinaryIO, size: int, encoding: str | None) -> int | None:
    """Where the last whole line of a file ends. None if the file is not lines of text."""
    start = raw.read(512)
    marked = (name for name in _WIDE_ENCODINGS if start.startswith("\ufeff".encode(name)))
    encoding = next(marked, codecs.lookup(encoding or "ascii").name)
    # In all other encodings, line ends and quotes are the bytes that they are in ASCII.
    encoding = encoding if encoding in _WIDE_ENCODINGS else "latin-1"
    if _NOT_LINES.search(start.removeprefix(codecs.BOM_UTF8).decode(encoding, "ignore")):
        return None
    width = len("\n".encode(encoding))
    for length in (_TAIL_BYTES, MAX_LINE_BYTES):
        offset = raw.seek(max(size - length, 0) // width * width)
        tail = raw.read((size - offset) // width * width)
        text = codecs.getincrementaldecoder(encoding)("surrogatepass").decode(tail)
        text = text[: text.rfind("\n") + 1 or text.rfind("\r") + 1]
        if '"' in text and (cell := _OPEN_QUOTE.search(text)):  # The last line end may be in a quoted cell.
            row_start = text.rfind("\n", 0, cell.start()) + 1
            text = text[:row_start] if text.count('"', row_start) % 2 else text
        if text or not offset:
            return offset + len(text.encode(encoding, "surrogatepass"))
    return size  # The reader refuses a line this long.
