"""A pool's background half: when to connect, retry, check, evict and close.

One thread makes every decision, so its state needs no lock and Ctrl-C cannot reach it. Other threads
send it messages. Whatever may block (connecting, checking, closing) runs on short-lived threads.
"""

import math
import random
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from iotpool._core.pool.slots import Shelf, Slot
from iotpool.errors import AuthError, ConnectError
from iotpool.pool.notifier import Notifier
from iotpool.pool.process import log, spawn

FIRST_RETRY = 0.05
LONGEST_RETRY_WITH_WAITERS = 0.5
CLOSE_GRACE = 1.0  # how long a resource that is being closed still counts against max_size
NEWBORN = 1.0  # a resource found broken sooner than this, and never used, was a failed connect
MOST_CONNECTS = 32  # at a time
IDLE_SAMPLES = 4  # per max_idle
LONGEST_SLEEP = 3600.0

_random = random.SystemRandom()  # neither draws from the user's seeded generator nor repeats after fork


@dataclass
class Policy:
    create: Callable[[], Any]
    dispose: Callable[[Any], None]
    min_size: int
    max_idle: float
    max_lifetime: float
    reconnect_interval: float
    check_interval: float


class Keeper:
    def __init__(self, shelf: Shelf, policy: Policy, name: str) -> None:
        self.shelf = shelf
        self.policy = policy
        self.name = name
        self.notifier = Notifier()
        self.disconnected = False
        self.start_afresh()

    def start_afresh(self) -> None:
        """Reset everything that belongs to one process. The thread starts on first use."""
        self.counts: Counter[str] = Counter()
        self.first_error: BaseException | None = None
        self.last_error: BaseException | None = None
        self._connecting = 0
        self._closing: dict[object, float] = {}
        self._generation = 0
        self._failures = 0
        self._failed_at = -math.inf
        self._jitter = 1.0
        self._arrivals_seen = 0
        self._expiries: dict[Slot, float] = {}
        self._expire_at = math.inf
        self._unneeded: deque[int] = deque(maxlen=IDLE_SAMPLES)
        self._sample_at = monotonic() + self.policy.max_idle / IDLE_SAMPLES
        self._check_at = monotonic() + self.policy.check_interval
        self._is_patrolling = False
        self._watchers: list[tuple[Callable[[], bool], SimpleQueue[None]]] = []
        self._only_thread = threading.Lock()
        self._has_ended = False
        self.notifier.start_afresh()
        self.shelf.start_keeper = self._start

    # For any thread

    @property
    def is_active(self) -> bool:
        is_down = self._failures and not self.shelf.size
        return not (self.shelf.closed or self.disconnected or is_down)

    def tell(self, action: Callable[[], object]) -> None:
        """Have the keeper's thread run `action`."""
        self.shelf.inbox.put(action)
        if self.shelf.start_keeper is not None:
            self._start()

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        """Wait until the keeper has acted on all earlier messages and finds `condition` true."""
        reply: SimpleQueue[None] = SimpleQueue()
        self.tell(lambda: self._watchers.append((condition, reply)))
        try:
            if not self._has_ended:
                reply.get(timeout=min(timeout, LONGEST_SLEEP))
        except Empty:
            return False
        self.notifier.drain()
        return True

    def close(self) -> None:
        """Never blocks, so a finalizer may call it."""
        self.shelf.inbox.put(self)
        self.shelf.close()
        self.shelf.inbox.put(None)

    # Conditions and actions, for the keeper's thread

    def has_closed_all(self) -> bool:
        return not self._closing

    def has_tried_to_fill(self) -> bool:
        is_blocked = not self._connecting and not self._closing
        return is_blocked or self._failures > 0 or self.shelf.size >= max(self.policy.min_size, 1)

    def renew(self, *, disconnected: bool | None = None) -> None:
        """Retire every resource, including those being made."""
        if disconnected is not None:
            self.disconnected = disconnected
            self._failures = 0
            self.shelf.missed = not disconnected  # try at least once, whatever min_size is
        self._generation += 1
        self.shelf.retire_all()

    def resize(self, min_size: int, max_size: int) -> None:
        self.policy.min_size, self.shelf.max_size = min_size, max_size
        self._trim()

    # The loop

    def _start(self) -> None:
        # Started before it is marked so: Ctrl-C in between gives a second thread, which leaves at once.
        arguments = weakref.ref(self), self.shelf.inbox, self._only_thread
        threading.Thread(target=_run, args=arguments, name="iotpool-keeper", daemon=True).start()
        self.shelf.start_keeper = None

    def step(self, message: object) -> float | None:
        """Handle a message. Returns how long to sleep, or None when there will never be more to do."""
        if isinstance(message, Slot):
            self._removed(message)
        elif callable(message):
            message()
        now = monotonic()
        wake_at = min(self._expire(now), self._evict(now), self._patrol(now))
        self._report()
        if not self.shelf.inbox.empty():
            return 0  # hear everything before deciding
        wake_at = min(wake_at, self._grow(now))
        is_busy = self.shelf.size or self._connecting or self._closing or not self.shelf.inbox.empty()
        if self.shelf.closed and not is_busy:
            self._has_ended = True
            if not self.shelf.inbox.empty():
                return 0
        for watcher in self._watchers.copy():
            condition, reply = watcher
            if self._has_ended or condition():
                self._watchers.remove(watcher)
                reply.put(None)
        return None if self._has_ended else min(max(wake_at - now, 0), LONGEST_SLEEP)

    def _report(self) -> None:
        size = self.shelf.size
        self.notifier.report(size, (True if size else None) if self.is_active else False)

    # Making

    def _grow(self, now: float) -> float:
        shelf = self.shelf
        if shelf.closed or self.disconnected:
            shelf.can_grow = False
            return math.inf
        room = shelf.max_size - shelf.size - self._connecting
        shelf.can_grow = room > 0  # set before `waiting` is read; a new waiter does the reverse
        floor = max(self.policy.min_size, 1 if self._failures else 0)
        wanted = max(floor - shelf.size, shelf.waiting, shelf.missed) - self._connecting
        if wanted <= 0 or room <= 0:
            return math.inf
        if self._failures:
            if self._connecting:
                return math.inf
            if now < (retry_at := self._retry_at()):
                return retry_at
            wanted = 1  # one probe, not a storm
        graces = [until for until in self._closing.values() if until > now]
        count = min(wanted, room - len(graces), MOST_CONNECTS - self._connecting)
        self._arrivals_seen = shelf.arrivals
        for _ in range(count):
            self._connecting += 1
            spawn("connect", self._connect, self._generation)
        return min(graces) if graces and count < wanted else math.inf

    def _retry_at(self) -> float:
        delay = FIRST_RETRY * 2.0 ** min(self._failures - 1, 30)
        if isinstance(self.last_error, AuthError):
            delay = math.inf  # repeating a wrong password quickly may lock the account
        if self.shelf.waiting:
            # A newcomer must not sit out a back-off that began before the server returned.
            is_new = self.shelf.arrivals != self._arrivals_seen
            delay = min(delay, FIRST_RETRY if is_new else LONGEST_RETRY_WITH_WAITERS)
        return self._failed_at + min(delay, self.policy.reconnect_interval) * self._jitter

    def _connect(self, generation: int) -> None:
        try:
            value = self.policy.create()
        except BaseException as error:
            self.tell(partial(self._connect_failed, error))
        else:
            self.tell(partial(self._connected, value, generation))

    def _connected(self, value: object, generation: int) -> None:
        self._connecting -= 1
        self.counts["created"] += 1
        self.shelf.missed = False
        if self.shelf.closed or generation != self._generation or self.shelf.size >= self.shelf.max_size:
            self._dispose(value)
            return
        if self._failures:
            log.info("%s: connected again", self.name)
        self._failures, self.last_error = 0, None
        slot = self.shelf.add(value)
        # Resources made together should not expire together.
        self._expiries[slot] = monotonic() + self.policy.max_lifetime * _random.uniform(0.95, 1)
        self._expire_at = min(self._expire_at, self._expiries[slot])

    def _connect_failed(self, error: BaseException) -> None:
        self._connecting -= 1
        self.first_error = self.first_error or error
        self._note_failure(error)
        if isinstance(error, AuthError):
            self.shelf.wake_waiters(error)

    def _note_failure(self, error: BaseException) -> None:
        if not self._failures:
            log.info("%s: cannot connect: %s", self.name, error)
            self.check_idle()  # the idle ones may be dead too
        self.counts["connect_errors"] += 1
        self.last_error = error
        self._failures += 1
        self._failed_at = monotonic()
        self._jitter = _random.uniform(0.8, 1)

    # Destroying

    def _removed(self, slot: Slot) -> None:
        self._expiries.pop(slot, None)
        if slot.fate == "forgotten":
            log.warning("%s: a lease was dropped unreleased, so its resource is closed", self.name)
        if slot.fate == "broken" and not slot.uses and slot.age < NEWBORN:
            self._note_failure(ConnectError("a new connection failed its check"))
        if slot.fate != "closed":
            self._dispose(slot.value)

    def _dispose(self, value: object) -> None:
        key = object()
        self._closing[key] = monotonic() + CLOSE_GRACE

        def close() -> None:
            try:
                self.policy.dispose(value)
            finally:
                self.tell(partial(self._closing.pop, key))

        spawn("close", close)

    def _trim(self) -> None:
        """Come down to max_size: idle resources now, lent ones when they return."""
        self.shelf.sweep(self._surplus(self.shelf.max_size))
        for slot in self.shelf.staying()[self.shelf.max_size :]:
            slot.retire()
        self.shelf.sweep()

    def _surplus(self, limit: int) -> int:
        return len(self.shelf.staying()) - limit

    def _expire(self, now: float) -> float:
        if now >= self._expire_at:
            for slot, expiry in list(self._expiries.items()):
                if expiry <= now:
                    slot.retire()
                    del self._expiries[slot]
            self.shelf.sweep()
            self._expire_at = min(self._expiries.values(), default=math.inf)
        return self._expire_at

    def _evict(self, now: float) -> float:
        """Close as many as went unneeded for all of max_idle.

        The ring lends resources in turn, so under a light load none of them ever looks idle by itself.
        """
        if now >= self._sample_at:
            self._sample_at = now + self.policy.max_idle / IDLE_SAMPLES
            self._unneeded.append(self.shelf.take_fewest_idle())
            count = min(*self._unneeded, self._surplus(self.policy.min_size))
            if len(self._unneeded) == IDLE_SAMPLES and count > 0:
                self.shelf.sweep(count)
                self._unneeded.extend([sample - count for sample in self._unneeded])
        return self._sample_at

    # Checking

    def _patrol(self, now: float) -> float:
        if now >= self._check_at:
            self._check_at = now + self.policy.check_interval
            self.check_idle(self.policy.check_interval)
        return self._check_at

    def check_idle(self, age: float = 0) -> None:
        if self.policy.check_interval < math.inf and self.shelf.idle and not self._is_patrolling:
            self._is_patrolling = True
            spawn("check", self._check_each, age)

    def _check_each(self, age: float) -> None:
        try:
            for _ in range(self.shelf.idle):
                if not self.shelf.recheck(age):
                    break
        finally:
            self._is_patrolling = False


def _run(
    find_keeper: Callable[[], Keeper | None], inbox: SimpleQueue[object], only_thread: threading.Lock
) -> None:
    """Holds the keeper weakly while asleep, so that a pool nobody refers to is collected and closed."""
    if not only_thread.acquire(blocking=False):
        return
    closing: Keeper | None = None
    unheard: deque[object] = deque()
    sleep: float | None = 0
    while sleep is not None:
        try:
            unheard.append(inbox.get(timeout=sleep))
        except Empty:
            unheard.append(None)
        if isinstance(unheard[-1], Keeper):
            closing = unheard[-1]
        # There is none while the pool is being collected; its finalizer will send the keeper itself.
        keeper = closing or find_keeper()
        sleep = LONGEST_SLEEP
        while keeper is not None and unheard:
            sleep = keeper.step(unheard.popleft())
        del keeper
