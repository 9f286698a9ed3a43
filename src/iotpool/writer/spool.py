"""The spool: a folder that keeps a writer's rows until they are on the server's disk.

Each writer holds one *part* of the folder. The first part is the folder itself, and the others are
``part-1``, ``part-2`` and so on. `spool_format` describes the files.
"""

import bisect
import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from iotpool.data.accumulate import RowLog
from iotpool.errors import Error
from iotpool.pool.process import spawn
from iotpool.writer import spool_format
from iotpool.writer.spool_format import Progress

log = logging.getLogger("iotpool.writer")

_SEGMENT_BYTES = 8 * 2**20
_SYNC_INTERVAL = 1.0
_MOST_PARTS = 1024
_SEGMENT_NAMES = "[0-9]" * 20 + ".rows"


class SpoolError(Error):
    """A spool was made for something else, cannot record its progress, or has lost rows."""


class Block(NamedTuple):
    """Rows up to the position ``end``. If they cannot be read, ``damage`` says where."""

    end: int
    row_count: int
    rows: RowLog | None = None
    damage: str | None = None
    is_torn: bool = False


@dataclass(frozen=True)
class SpoolFolder:
    """The whole folder, which several writers may share."""

    path: Path
    database: str | None
    max_bytes: int

    def claim(self) -> "Spool":
        """The first part that no other writer holds."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._require_made_for_us()
        for number in range(_MOST_PARTS):
            if spool := Spool.open_if_free(
                self.path / f"part-{number}" if number else self.path, self.max_bytes
            ):
                return spool
        raise SpoolError(f"{_MOST_PARTS:,} other writers are using the spool {self.path}")

    def claim_abandoned(self) -> Iterator["Spool"]:
        """The parts whose writer is gone, and has left rows that may not be on the server's disk."""
        for part in self.path, *sorted(self.path.glob("part-*")):
            if _has_work_left(part) and (spool := Spool.open_if_free(part, self.max_bytes)):
                yield spool

    def _require_made_for_us(self) -> None:
        path, model = self.path / "spool.json", "table" if self.database else "tree"
        wanted = {"format": spool_format.FORMAT, "model": model, "database": self.database}
        try:
            found = json.loads(path.read_bytes())
        except FileNotFoundError:
            if any(self.path.glob(_SEGMENT_NAMES)) and not path.exists():
                raise SpoolError(
                    f"{path} is missing, so nothing says which database its rows are for"
                ) from None
            found = None
        except ValueError as error:
            raise SpoolError(
                f"{path} is damaged; for this pool it would hold {json.dumps(wanted)}"
            ) from error
        if found in (None, wanted | {"format": 1}):
            _replace(path, wanted)
        elif found != wanted:
            raise SpoolError(
                f"the spool {self.path} was made for {json.dumps(found)}, not for {json.dumps(wanted)};"
                " use another folder"
            )


class Spool:
    """One part of a spool's folder, which this writer holds. Not thread-safe."""

    @classmethod
    def open_if_free(cls, folder: Path, max_bytes: int) -> Self | None:
        folder.mkdir(mode=0o700, exist_ok=True)
        with ExitStack() as stack:
            try:
                file = stack.enter_context(_locked(folder / "spool.progress"))
            except BlockingIOError:
                return None
            spool = cls(folder, max_bytes, file)
            spool._held = stack.pop_all()
            return spool

    def __init__(self, folder: Path, max_bytes: int, progress_file: int) -> None:
        self.folder = folder
        self._held = ExitStack()
        self._max_bytes = max_bytes
        self._segment_bytes = min(_SEGMENT_BYTES, max_bytes // 8)
        self.room = max_bytes - self._segment_bytes
        """For unsent rows. The rest is for the sent ones that share a segment with them."""
        self._writing: int | None = None
        self._unsynced: set[Path] = set()
        self._synced_at = 0.0
        self._is_syncing = False
        self._progress_file = progress_file
        self._progress_error: OSError | None = None
        self._starts = sorted(int(path.stem) for path in folder.glob(_SEGMENT_NAMES))
        data = os.pread(progress_file, 64, 0)
        if (progress := Progress.parse(data)) is None and data:
            log.warning("%s is damaged, so all rows in the spool are sent again", folder / "spool.progress")
        first = self._starts[0] if self._starts else 0
        self.kept, self.sent, self.was_closed = progress or Progress(first, first, False)
        self.end = max(self.sent, self._cut_torn_tail())
        self.notes: dict[str, Any] = {}
        with suppress(FileNotFoundError, ValueError):
            self.notes = dict(json.loads((folder / "window.json").read_bytes()))
        self._record()

    def reopen(self) -> "Spool | None":
        """After `close`, unless another writer has taken the part."""
        return Spool.open_if_free(self.folder, self._max_bytes)

    @property
    def size(self) -> int:
        return self.end - self._starts[0] if self._starts else 0

    @property
    def is_synced(self) -> bool:
        return not self._unsynced

    def note(self, **notes: Any) -> None:
        """Records what the next writer must know of the acknowledged rows."""
        if self.notes | notes != self.notes:
            _replace(self.folder / "window.json", self.notes | notes)
            self.notes |= notes

    def written_at(self, position: int) -> float:
        """When the segment with this position was last written to, in seconds since 1970."""
        start = self._starts[max(bisect.bisect_right(self._starts, position) - 1, 0)] if self._starts else 0
        with suppress(FileNotFoundError):
            return self._path(start).stat().st_mtime
        return 0

    def first_written_after(self, moment: float) -> int:
        return next((start for start in self._starts if self.written_at(start) > moment), self.end)

    def _path(self, start: int) -> Path:
        return self.folder / f"{start:020}.rows"

    def _cut_torn_tail(self) -> int:
        if not self._starts:
            return 0
        start, path = self._starts[-1], self._path(self._starts[-1])
        self.end = start + path.stat().st_size
        for position, block in self.blocks(start, self.end, load=False):
            if block.is_torn and block.end == self.end:
                log.warning("%s ends in a torn block, which is dropped: its writer died in mid-write", path)
                os.truncate(path, position - start)
                return position
        return self.end

    def blocks(self, position: int, end: int, *, load: bool = True) -> Iterator[tuple[int, Block]]:
        while position < end:
            block = self.read(position, load=load)
            yield position, block
            position = block.end

    def read(self, position: int, *, load: bool = True) -> Block:
        """The block at a position before ``end``. Damage that hides the number of rows counts as one row.

        An OSError, such as a lack of descriptors, says nothing about the rows, and is raised.
        """
        index = bisect.bisect_right(self._starts, position)
        limit = self._starts[index] if index < len(self._starts) else self.end
        path = self._path(self._starts[index - 1] if index else position)
        offset = position - int(path.stem)
        damage, uncounted = (
            f"{path} is damaged at byte {offset:,}",
            "; more rows may be lost than are counted",
        )
        try:
            with path.open("rb", buffering=0) as segment:
                file, size = segment.fileno(), min(path.stat().st_size, limit - int(path.stem))
                head = spool_format.read_head(file, offset, position)
                if head is None:
                    skipped = (
                        spool_format.distance_to_next(file, offset, position, size) if offset < size else 0
                    )
                    return Block(position + skipped if skipped else limit, 1, None, damage + uncounted, True)
                if offset + head.size > size:
                    return Block(min(position + head.size, limit), head.rows, None, damage, True)
                rows = spool_format.read_log(file, offset, head) if load else None
                return Block(position + head.size, head.rows, rows, damage if load and not rows else None)
        except FileNotFoundError:
            return Block(limit, 1, None, f"{path} is missing{uncounted}")

    def append(self, rows: RowLog) -> None:
        """All of the rows or, with an OSError, none."""
        pieces = spool_format.encode(rows, self.end)
        size = sum(map(len, pieces))
        if self._writing is None or self.end + size - self._starts[-1] > self._segment_bytes:
            self._begin_segment()
        assert self._writing is not None
        # When room is short, unsent rows come before those that the server has acknowledged.
        first_to_stay = bisect.bisect_left(self._starts, self.end + size - self._max_bytes)
        self._delete_segments(before=min([self.sent, *self._starts[first_to_stay:]]))
        start = offset = self.end - self._starts[-1]
        try:
            for piece in [memoryview(piece) for piece in pieces]:
                while piece:
                    written = os.pwrite(self._writing, piece, offset)
                    piece, offset = piece[written:], offset + written
        except OSError:
            with suppress(OSError):
                os.ftruncate(self._writing, start)
            self._end_segment()  # so that it can be deleted once its rows are sent
            self._delete_segments(before=self.sent)
            raise
        self.end += size
        self._unsynced.add(self._path(self._starts[-1]))

    def _begin_segment(self) -> None:
        self._end_segment()
        self._writing = os.open(self._path(self.end), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        if self.end not in self._starts[-1:]:
            self._starts.append(self.end)
        self._unsynced.add(self.folder)

    def _end_segment(self) -> None:
        if self._writing is not None:
            file, self._writing = self._writing, None
            os.close(file)

    def advance(self, kept: int, sent: int) -> None:
        """Records progress, deletes what is no longer needed, and has the disk catch up."""
        if kept > self.kept or sent > self.sent or self._progress_error:
            self.kept, self.sent = max(kept, self.kept), max(sent, self.sent)
            if self.kept == self.end:
                self._end_segment()
            self._record()
            self._delete_segments(before=self.kept)
        if self._unsynced and not self._is_syncing and time.monotonic() > self._synced_at + _SYNC_INTERVAL:
            self._is_syncing, self._synced_at = True, time.monotonic()
            paths, self._unsynced = self._unsynced, set()
            try:
                spawn("spool-sync", self._sync, paths)
            except RuntimeError:
                self._sync(paths)

    def _record(self, *, is_closed: bool = False, sync: bool = False) -> None:
        try:
            os.pwrite(self._progress_file, Progress(self.kept, self.sent, is_closed).pack(), 0)
            if sync:
                os.fsync(self._progress_file)
        except OSError as error:
            if self._progress_error is None:
                log.error("the spool %s cannot record which rows are stored: %s", self.folder, error)
            self._progress_error = error
        else:
            self._progress_error = None

    def _delete_segments(self, before: int) -> None:
        ends = [*self._starts[1:], *([self.end] if self._writing is None and self._starts else [])]
        if count := bisect.bisect_right(ends, before):
            self.kept = max(self.kept, ends[count - 1])
            self._record(sync=True)  # first, or after a power cut the segments would seem to be missing
            for start in self._starts[:count]:
                with suppress(OSError):
                    self._path(start).unlink()
            del self._starts[:count]

    def _sync(self, paths: set[Path]) -> None:
        for path in paths:
            try:
                with _opened(path, os.O_RDONLY) as file:
                    os.fsync(file)
            except FileNotFoundError:
                pass
            except OSError as error:
                log.error("a power cut could take rows from the spool: %s", error)
        self._is_syncing = False

    def close(self, *, is_clean: bool) -> None:
        """``is_clean`` says that the server was seen to have all the rows that it has acknowledged."""
        self._sync(self._unsynced)
        self._record(is_closed=is_clean, sync=True)
        self.abandon()
        if self._progress_error is not None:
            raise SpoolError(
                f"the spool {self.folder} cannot record which rows are stored ({self._progress_error}),"
                " so its next writer may send some again, and undo later changes to them"
            )

    def abandon(self) -> None:
        """Lets go of the files without a word to them, as a forked child must."""
        self._end_segment()
        self._held.close()

    __del__ = abandon


def _has_work_left(part: Path) -> bool:
    with suppress(FileNotFoundError):
        ends = (int(path.stem) + path.stat().st_size for path in part.glob(_SEGMENT_NAMES))
        if end := max(ends, default=0):
            progress = Progress.parse((part / "spool.progress").read_bytes())
            return progress is None or progress.sent < end or not progress.is_closed
    return False


def _replace(path: Path, content: object) -> None:
    draft = path.with_suffix(f".{os.getpid()}.{time.monotonic_ns()}")
    with _opened(draft, os.O_WRONLY | os.O_CREAT) as file:
        os.write(file, json.dumps(content).encode())
        os.fsync(file)
    draft.replace(path)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)


@contextmanager
def _locked(path: Path) -> Iterator[int]:
    with _opened(path, os.O_RDWR | os.O_CREAT) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        owner = os.getpid()
        try:
            yield file
        finally:
            # Closing is not enough: a subprocess that is just starting shares the lock until its exec.
            if os.getpid() == owner:
                fcntl.flock(file, fcntl.LOCK_UN)
