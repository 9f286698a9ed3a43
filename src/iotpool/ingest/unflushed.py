"""The one log of a pool: the requests that the server has acknowledged, and may not have on its disk yet.

A default server acknowledges a write while it is only in memory, and a crash takes the end of its own log.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from iotpool.cluster.executor import Executor
from iotpool.errors import PoolTimeout
from iotpool.ingest.failures import Failure
from iotpool.protocol.status import Status

LOG_BYTES = 96 * 2**20
_ENTRY_BYTES = 160
# A running write may need the session of one that waits for the pause to end, so a pause gives up soon.
_PAUSE_PATIENCE = 2.0


def _nothing(*_: object) -> None:
    pass


@dataclass(eq=False)
class Owner:
    """Whoever sent some of the log's requests, and must hear what became of them."""

    on_failure: Callable[[Failure], None]
    on_resent: Callable[[int], None] = _nothing
    on_flushed: Callable[[], None] = _nothing
    on_deleted: Callable[[], None] = _nothing
    """Called when a statement of the pool has, or may have, deleted some of its rows."""
    is_in_progress: bool = False
    """A frame or import that has not returned yet. Its values replace whatever the server has."""
    is_spooled: bool = False


@dataclass(slots=True, eq=False)
class LogEntry:
    """One acknowledged insert. The request is kept, since a batch shares memory that its owner may reuse."""

    request: bytes
    database: str | None
    owner: Owner
    acknowledged_at: float  # seconds since 1970
    is_before_restart: bool
    """Whether the server had all the entries before it when it acknowledged this one."""
    may_be_deleted: bool = False
    void: dict[str, NDArray[np.int64]] | None = None
    """By field, the rows of the request that must never be restored."""


class UnflushedLog:
    """Holds requests in the order of their acknowledgement, within a bound on bytes. It does no I/O.

    Entries are numbered: ``flushed <= first <= end``. Those before ``flushed`` are on the server's disk,
    and those from there to ``first`` were dropped for want of room.
    """

    def __init__(
        self, executor: Executor, *, on_growth: Callable[[], None], make_room: Callable[[], bool]
    ) -> None:
        """``on_growth`` is called at the first entry and when half full. ``make_room`` is when full.

        Old entries are dropped only if that says that it cannot. Requests in flight may pass the bound.
        """
        self._executor, self._on_growth, self._make_room = executor, on_growth, make_room
        self.capacity = LOG_BYTES if executor.settings.durable else 0
        self.reset()

    def reset(self) -> None:
        """Starts empty, as a forked child must."""
        self.flushed = self.first = self.end = self.size = 0
        self.restarts = 0
        """The executor's count when the server was last known to have all of the log."""
        self.began_at = time.time()
        """Since then, all that the pool has written is in the log."""
        self.before_next_write: dict[object, Callable[[], None]] = {}
        self.closed_spools: dict[Hashable, Owner] = {}
        """The owners of the entries that closed writers have left here, and in their spools too."""
        self._entries: deque[LogEntry] = deque()
        # For each device, or database with tables, `end` after its last write.
        self._places: dict[str, int] = {}
        self._dropped: dict[Owner, int] = {}  # the same for the owners of dropped entries
        self._created: dict[str, frozenset[str]] = {}
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._writing: set[int] = set()  # by thread, so that Ctrl-C cannot leave a count wrong
        self._paused_by: int | None = None

    def __bool__(self) -> bool:
        """Whether anything was written since the last checkpoint."""
        return self.end > self.flushed

    def write(
        self,
        send: Callable[[], Status | None],
        request: bytes,
        database: str | None,
        devices: Iterable[str],
        owner: Owner,
    ) -> Status | None:
        """Runs ``send``, which sends ``request``, and logs that if it succeeds."""
        thread = threading.get_ident()
        if (
            self.before_next_write or self.size + len(request) + _ENTRY_BYTES > self.capacity
        ) and self._paused_by != thread:
            self.catch_up()
            if (
                self.size
                and self.size + len(request) + _ENTRY_BYTES > self.capacity
                and not self._make_room()
            ):
                self._drop_until(self.capacity - len(request) - _ENTRY_BYTES)
        try:
            with self._lock:
                if self._paused_by is not None:
                    self._await_end_of_pause(thread)
                if self.end == self.flushed and not self._writing:
                    self.restarts = self._executor.restarts
                self._writing.add(thread)
            status = send()
            if status is not None and status.ok:
                self._append(request, database, devices, owner)
            return status
        except BaseException:
            self._created.clear()  # The request may have left values that the log does not know.
            raise
        finally:
            with self._lock:
                self._writing.discard(thread)
                if self._paused_by is not None:
                    self._changed.notify_all()

    def _append(self, request: bytes, database: str | None, devices: Iterable[str], owner: Owner) -> None:
        is_before_restart = self._executor.is_unbroken_since(self.restarts)
        entry = LogEntry(request, database, owner, time.time(), is_before_restart)
        with self._lock:
            before = self.size
            self._entries.append(entry)
            self.size += len(request) + _ENTRY_BYTES
            self.end += 1
            for place in devices if database is None else (database,):
                self._places[place] = self.end
            if not self.capacity:
                self._drop_until(0)
        if self.size and (not before or before < self.capacity // 2 <= self.size):
            self._on_growth()

    def _drop_until(self, size: int) -> None:
        with self._lock:
            while self._entries and self.size > size:
                owner = self._drop_first().owner
                self._dropped[owner] = self.first

    def _drop_first(self) -> LogEntry:
        entry = self._entries.popleft()
        self.size -= len(entry.request) + _ENTRY_BYTES
        self.first += 1
        self._created.clear()
        self.began_at = max(self.began_at, entry.acknowledged_at)
        return entry

    def catch_up(self) -> None:
        """Does what an interrupted write has left undone."""
        for task in self.before_next_write.copy().values():
            task()

    def note_statement(self, place: str, owner: Owner) -> None:
        """SQL has written rows here. The next checkpoint covers them, but they cannot be restored."""
        with self._lock:
            if not self:
                self.restarts = self._executor.restarts
            self._append(b"", None, [place], owner)
            self._dropped[owner] = self.end
            self._created.clear()

    def hand_over(self, owner: Owner, heir: Owner, since: int | None = None) -> None:
        """An owner has ended. None of its entries has a number before ``since``."""
        with self._lock:
            owner.on_failure, owner.is_in_progress = heir.on_failure, False  # for requests still under way
            count = None if since is None else self.end - since
            for entry in islice(reversed(self._entries), count):
                if entry.owner is owner:
                    entry.owner = heir
            if owner in self._dropped:
                self._dropped[heir] = max(self._dropped.pop(owner), self._dropped.get(heir, 0))

    def note_created(self, series: Mapping[str, frozenset[str]]) -> None:
        """These fields of these targets are new, so they hold no value from before the log."""
        if self.capacity:
            self._created.update(series)

    def prepend(self, entries: Sequence[LogEntry], places: Iterable[str]) -> None:
        """Takes on what an earlier process has written. All of the pool's own writes come after that."""
        with self._lock:
            if not self:
                self.restarts = self._executor.restarts
            self._entries.extendleft(reversed(entries))
            self.size += sum(len(entry.request) + _ENTRY_BYTES for entry in entries)
            self.first -= len(entries)
            self.flushed = min(self.flushed, self.first)
            self._places.update(dict.fromkeys(places, self.end))
        self._on_growth()

    def entries(self) -> list[LogEntry]:
        with self._lock:
            return list(self._entries)

    def created(self) -> dict[str, frozenset[str]]:
        return self._created.copy()

    def take_owners_of_dropped(self) -> list[Owner]:
        with self._lock:
            owners, self._dropped = list(self._dropped), {}
            return owners

    def places(self) -> tuple[int, list[str]]:
        """The log's `end`, and the places that must be flushed to make all up to there durable."""
        with self._lock:
            return self.end, list(self._places)

    def release(self, end: int) -> set[Owner]:
        """The entries before this number are on the server's disk. Returns whose they were."""
        with self._lock:
            owners = {self._drop_first().owner for _ in range(end - self.first)}
            self.flushed = end
            self._places = {place: last for place, last in self._places.items() if last > end}
            self._dropped = {owner: last for owner, last in self._dropped.items() if last > end}
            return owners

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lets only this thread write, so that what it resends cannot overtake a newer value."""
        try:
            with self._lock:
                self._paused_by = threading.get_ident()
                if not self._changed.wait_for(lambda: not self._writing, _PAUSE_PATIENCE):
                    raise PoolTimeout("rows cannot be checked yet, since requests are still under way")
            yield
        finally:
            with self._lock:
                self._paused_by = None
                self._changed.notify_all()

    def _await_end_of_pause(self, thread: int) -> None:
        seconds = self._executor.pool.wait_timeout + _PAUSE_PATIENCE
        if not self._changed.wait_for(lambda: self._paused_by in (None, thread), min(seconds, 86_400)):
            raise PoolTimeout("the pool is still checking its rows after a restart; this write was not sent")
