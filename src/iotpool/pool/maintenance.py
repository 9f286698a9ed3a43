"""A pool's maintenance thread, which decides when to connect, retry, check, evict and close.

One thread makes every decision, so its state needs no lock and Ctrl-C cannot reach it. Other threads
send it messages. Whatever may block (connecting, checking, closing) runs on short-lived threads.
"""

import math
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from iotpool._core.pool.slots import Slot, Slots
from iotpool.errors import AuthError, ConnectError, Error
from iotpool.pool.callbacks import Callbacks, spawn_or_run
from iotpool.pool.process import log

FIRST_RETRY = 0.05
LONGEST_RETRY_WITH_WAITERS = 0.5
CLOSE_GRACE = 1.0  # how long a resource that is being closed still counts against max_size
JUST_MADE = 1.0  # a resource found broken sooner than this, and never used, counts as a failed connect
MOST_CONNECTS = 32  # at a time
IDLE_SAMPLES = 4  # per max_idle
LONGEST_SLEEP = 3600.0
PAUSE_AFTER_ERROR = 0.5

_random = random.SystemRandom()  # neither draws from the user's seeded generator nor repeats after fork


@dataclass
class Policy:
    """The options of a pool that its maintenance follows. Times are in seconds."""

    create: Callable[[], Any]
    dispose: Callable[[Any], None]
    min_size: int
    max_idle: float
    max_lifetime: float
    reconnect_interval: float
    check_interval: float


class Maintenance:
    """The state of a pool's maintenance thread, and the messages that other threads send it."""

    def __init__(self, slots: Slots, policy: Policy, name: str) -> None:
        self.slots = slots
        self.policy = policy
        self.name = name
        self.callbacks = Callbacks()
        self.disconnected = False
        self.reset()

    def reset(self) -> None:
        """Reset everything that belongs to one process. The thread starts on first use."""
        self.created = self.connect_errors = 0
        self.first_error: BaseException | None = None
        self.last_error: BaseException | None = None
        self._connecting = 0
        self._closing: dict[object, float] = {}  # for each resource being closed, until when it counts
        self._generation = 0  # grows with each `renew`, so that connects begun before it are discarded
        self._failures = 0
        self._failed_at = -math.inf
        self._jitter = 1.0
        self._arrivals_seen = 0
        self._expiries: dict[Slot, float] = {}
        self._expire_at = math.inf
        self._unneeded: deque[int] = deque(maxlen=IDLE_SAMPLES)
        self._sample_at = monotonic() + self.policy.max_idle / IDLE_SAMPLES
        self._check_at = monotonic() + self.policy.check_interval
        self._is_checking = False
        self._watchers: list[tuple[Callable[[], bool], SimpleQueue[None]]] = []
        self._only_thread = threading.Lock()
        self._has_ended = False
        self.callbacks.reset()
        self.slots.set_starter(self._start)

    # For any thread

    @property
    def is_active(self) -> bool:
        is_down = self._failures and not self.slots.size
        return not (self.slots.closed or self.disconnected or is_down)

    def tell(self, action: Callable[[], object]) -> None:
        """Have the maintenance thread run `action`."""
        self.slots.inbox.put(action)
        self.slots.require_maintenance()

    def wait_until(self, condition: Callable[[], bool], timeout: float) -> bool:
        """Wait until the thread has acted on all earlier messages and finds `condition` true."""
        reply: SimpleQueue[None] = SimpleQueue()
        self.tell(lambda: self._watchers.append((condition, reply)))
        try:
            if not self._has_ended:
                reply.get(timeout=min(timeout, LONGEST_SLEEP))
        except Empty:
            return False
        self.callbacks.drain()
        return True

    def close(self) -> None:
        """Never blocks, so a finalizer may call it."""
        self.slots.inbox.put(self)
        self.slots.close()
        self.slots.inbox.put(None)

    # Conditions and actions, for the maintenance thread

    def has_closed_all(self) -> bool:
        return not self._closing

    def has_tried_to_fill(self) -> bool:
        is_blocked = not self._connecting and not self._closing
        return is_blocked or self._failures > 0 or self.slots.size >= max(self.policy.min_size, 1)

    def renew(self, *, disconnected: bool | None = None) -> None:
        """Retire every resource, including those being made."""
        if disconnected is not None:
            self.disconnected = disconnected
            self._failures = 0
            self.slots.missed = not disconnected  # try at least once, whatever min_size is
        self._generation += 1
        self.slots.retire_all()

    def resize(self, min_size: int, max_size: int) -> None:
        self.policy.min_size, self.slots.max_size = min_size, max_size
        self._trim()

    # The loop

    def _start(self) -> None:
        # Started before it is marked so: Ctrl-C in between gives a second thread, which leaves at once.
        arguments = weakref.ref(self), self.slots.inbox, self._only_thread
        threading.Thread(target=_run, args=arguments, name="iotpool-maintenance", daemon=True).start()
        self.slots.set_starter(None)

    def step(self, message: object) -> float | None:
        """Handle a message. Returns how long to sleep, or None when there will never be more to do."""
        if isinstance(message, Slot):
            self._removed(message)
        elif callable(message):
            message()
        now = monotonic()
        wake_at = min(self._expire(now), self._evict(now), self._check_if_due(now))
        self._report()
        if not self.slots.inbox.empty():
            return 0  # Read every message before deciding.
        wake_at = min(wake_at, self._grow(now))
        is_busy = self.slots.size or self._connecting or self._closing or not self.slots.inbox.empty()
        if self.slots.closed and not is_busy:
            self._has_ended = True
            if not self.slots.inbox.empty():
                return 0
        for watcher in self._watchers.copy():
            condition, reply = watcher
            if self._has_ended or condition():
                self._watchers.remove(watcher)
                reply.put(None)
        return None if self._has_ended else min(max(wake_at - now, 0), LONGEST_SLEEP)

    def _report(self) -> None:
        size = self.slots.size
        self.callbacks.report(size, (True if size else None) if self.is_active else False)

    # Making

    def _grow(self, now: float) -> float:
        slots = self.slots
        if slots.closed or self.disconnected:
            slots.can_grow = False
            return math.inf
        room = slots.max_size - slots.size - self._connecting
        slots.can_grow = room > 0  # set before `waiting` is read; a new waiter does the reverse
        floor = max(self.policy.min_size, 1 if self._failures else 0)
        wanted = max(floor - slots.size, slots.waiting, slots.missed) - self._connecting
        if wanted <= 0 or room <= 0:
            return math.inf
        if self._failures:
            if self._connecting:
                return math.inf
            if now < (retry_at := self._retry_at()):
                return retry_at
            wanted = 1  # During an outage, one attempt at a time is enough.
        closing_until = [until for until in self._closing.values() if until > now]
        count = min(wanted, room - len(closing_until), MOST_CONNECTS - self._connecting)
        self._arrivals_seen = slots.arrivals
        for _ in range(count):
            self._connecting += 1
            spawn_or_run("connect", self._connect, self._generation)
        return min(closing_until) if closing_until and count < wanted else math.inf

    def _retry_at(self) -> float:
        delay = FIRST_RETRY * 2.0 ** min(self._failures - 1, 30)
        if isinstance(self.last_error, AuthError):
            delay = math.inf  # repeating a wrong password quickly may lock the account
        if self.slots.waiting:
            # A new borrower must not wait out a back-off that began before the server returned.
            is_new = self.slots.arrivals != self._arrivals_seen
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
        self.created += 1
        self.slots.missed = False
        if self.slots.closed or generation != self._generation or self.slots.size >= self.slots.max_size:
            self._dispose(value)
            return
        had_failed, self._failures, self.last_error = self._failures > 0, 0, None
        slot = self.slots.add(value)
        # Resources made together should not expire together.
        self._expiries[slot] = monotonic() + self.policy.max_lifetime * _random.uniform(0.95, 1)
        self._expire_at = min(self._expire_at, self._expiries[slot])
        if had_failed:
            log.info("%s: connected again", self.name)

    def _connect_failed(self, error: BaseException) -> None:
        self._connecting -= 1
        self.first_error = self.first_error or error
        self._note_failure(error)
        if isinstance(error, AuthError):
            self.slots.wake_waiters(error)

    def _note_failure(self, error: BaseException) -> None:
        self.connect_errors += 1
        self.last_error = error
        self._failures += 1
        self._failed_at = monotonic()
        self._jitter = _random.uniform(0.8, 1)
        if self._failures == 1:
            self.check_idle()  # The idle ones may be dead too.
            log.info("%s: cannot connect: %s", self.name, error)

    # Destroying

    def _removed(self, slot: Slot) -> None:
        self._expiries.pop(slot, None)
        if slot.removed_as != "closed":
            self._dispose(slot.value)
        if slot.removed_as == "forgotten":
            log.warning("%s: a lease was dropped unreleased, so its resource is closed", self.name)
        cause = slot.check_error
        if isinstance(cause, Error | OSError):
            log.info("%s: a resource failed its check: %s", self.name, cause)
        elif cause is not None:  # more likely a bug in the check than a broken connection
            log.warning("%s: the check raised %r", self.name, cause, exc_info=cause)
        if slot.removed_as == "broken" and not slot.uses and slot.age < JUST_MADE:
            error = ConnectError("a new connection failed its check" + (f": {cause!r}" if cause else ""))
            error.__cause__ = cause
            self._note_failure(error)

    def _dispose(self, value: object) -> None:
        key = object()
        self._closing[key] = monotonic() + CLOSE_GRACE

        def close() -> None:
            try:
                self.policy.dispose(value)
            finally:
                self.tell(partial(self._closing.pop, key))

        spawn_or_run("close", close)

    def _trim(self) -> None:
        """Come down to max_size: idle resources now, lent ones when they return."""
        self.slots.sweep(self._surplus(self.slots.max_size))
        for slot in self.slots.unretired()[self.slots.max_size :]:
            slot.retire()
        self.slots.sweep()

    def _surplus(self, limit: int) -> int:
        return len(self.slots.unretired()) - limit

    def _expire(self, now: float) -> float:
        if now >= self._expire_at:
            for slot, expiry in list(self._expiries.items()):
                if expiry <= now:
                    slot.retire()
                    del self._expiries[slot]
            self.slots.sweep()
            self._expire_at = min(self._expiries.values(), default=math.inf)
        return self._expire_at

    def _evict(self, now: float) -> float:
        """Close as many as went unneeded for all of max_idle.

        The ring lends resources in turn, so under a light load none of them ever looks idle by itself.
        """
        if now >= self._sample_at:
            self._sample_at = now + self.policy.max_idle / IDLE_SAMPLES
            self._unneeded.append(self.slots.take_fewest_idle())
            count = min(*self._unneeded, self._surplus(self.policy.min_size))
            if len(self._unneeded) == IDLE_SAMPLES and count > 0:
                self.slots.sweep(count)
                self._unneeded.extend([sample - count for sample in self._unneeded])
        return self._sample_at

    # Checking

    def _check_if_due(self, now: float) -> float:
        if now >= self._check_at:
            self._check_at = now + self.policy.check_interval
            self.check_idle(self.policy.check_interval)
        return self._check_at

    def check_idle(self, age: float = 0) -> None:
        if self.policy.check_interval < math.inf and self.slots.idle and not self._is_checking:
            self._is_checking = True
            spawn_or_run("check", self._check_each, age)

    def _check_each(self, age: float) -> None:
        try:
            for _ in range(self.slots.idle):
                if not self.slots.recheck(age):
                    break
        finally:
            self._is_checking = False


def _run(
    find_maintenance: Callable[[], Maintenance | None],
    inbox: SimpleQueue[object],
    only_thread: threading.Lock,
) -> None:
    """The thread. Asleep, it holds its state weakly, so that an unused pool can be collected and closed."""
    if not only_thread.acquire(blocking=False):
        return
    closing: Maintenance | None = None
    unread: deque[object] = deque()
    sleep: float | None = 0
    while sleep is not None:
        try:
            unread.append(inbox.get(timeout=sleep))
        except Empty:
            unread.append(None)
        if isinstance(unread[-1], Maintenance):
            closing = unread[-1]
        # There is none while the pool is being collected; its finalizer will send the object itself.
        maintenance = closing or find_maintenance()
        sleep = LONGEST_SLEEP
        while maintenance is not None and unread:
            try:
                sleep = maintenance.step(unread.popleft())
            except Exception:  # Without this thread, the pool would never connect again.
                sleep = PAUSE_AFTER_ERROR
                with suppress(Exception):  # The fault may lie in a handler of the log.
                    log.exception("%s: maintenance failed, and goes on", maintenance.name)
        del maintenance
