"""The messages that a pool has accepted and that have no outcome yet, and their futures."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import takewhile
from queue import Empty, SimpleQueue
from time import monotonic

from iotpool._core.pool.locking import synchronized
from iotpool.errors import DataError, PoolClosed, PoolTimeout, WriteError
from iotpool.mqtt.records import Row, RowBatch
from iotpool.pool.process import log

MOST_PENDING_BYTES = 64 << 20
BATCH_BYTES = 64 << 10  # larger messages are no faster, and take longer to send again


class PublishFuture(Future[None]):
    """The future of one message or row. It cannot be cancelled, and notes when its error is looked at."""

    unseen: list[None] | None = None  # `Outbox._unseen`, from its failure until somebody looks

    def cancel(self) -> bool:
        return False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None and (unseen := vars(self).pop("unseen", None)):  # pop() is atomic
            unseen.pop()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


@dataclass(slots=True, eq=False)
class Message:
    """One MQTT message, with a future for its `publish` or for each of its rows."""

    topic: str
    payload: bytes
    qos: int
    retain: bool
    owner: object  # the pool, which must outlive its messages
    futures: list[PublishFuture]
    client: object = None  # the leased client that it was published on
    batch: RowBatch | None = None  # its rows, while more may join
    size: int = 0
    number: int = 0
    deadline: float = 0
    losses: int = 0  # connections that broke while it was in flight
    was_sent: bool = False
    is_done: bool = False


Outcomes = list[tuple[Message, BaseException | None]]


class Outbox:
    """A bounded set of pending messages.

    Producers add to it. The dispatcher's thread takes messages from `arrivals`, and completes them.
    The counts are of futures: one for each `publish` or `publish_record`.
    """

    def __init__(self, max_pending: int, wait_timeout: float, publish_timeout: float) -> None:
        self.max_pending = max_pending
        self.wait_timeout = wait_timeout
        self.publish_timeout = publish_timeout
        self.is_closed = False
        self.reset()

    def reset(self) -> None:
        self.arrivals: deque[Message] = deque()
        self.dispatcher_id: int | None = None
        self.pending = self.acknowledged = self.failed = 0
        self._bytes = self._leased = self._leased_bytes = 0
        self._last_number = 0
        self._messages: OrderedDict[int, Message] = OrderedDict()
        self._open: dict[str, Message] = {}  # by topic: messages that can still take rows
        self._unseen: list[None] = []  # an item for each failure that nobody has looked at
        self._last_error: BaseException | None = None
        self._lock = threading.RLock()
        self._waiters: list[SimpleQueue[None]] = []

    # For producers

    def add(self, message: Message) -> None:
        self._wait_for_room(self._has_room if message.client is None else self._has_room_for_leased)
        self._admit(message)

    def add_row(self, topic: str, row: Row, limit: int, can_share: bool, owner: object) -> PublishFuture:
        """Put the row into the topic's waiting message, or into a new one of at most `limit` bytes."""
        self._wait_for_room(self._has_room)
        return self._admit_row(topic, row, limit, can_share, owner)

    def flush(self, timeout: float | None) -> None:
        """Wait for what is pending now. Raise for what is unacknowledged, and for unseen failures."""
        self.refuse_dispatcher()
        awaited, last = self._snapshot()
        # Every message fails by its deadline; the margin only matters if a callback is stuck.
        seconds = self.publish_timeout + 5 if timeout is None else timeout
        self._wait(lambda: next(iter(self._messages), last + 1) > last, seconds)
        late, failed = self._count_unacknowledged(awaited)
        if late or failed:
            parts = [f"{late} still pending"] if late else []
            parts += [f"{failed} failed, the last because {self._last_error}"] if failed else []
            text = f"{late + failed} messages lack an acknowledgement: {'; '.join(parts)}"
            raise WriteError(text, count=late + failed) from (self._last_error if failed else None)

    def refuse_dispatcher(self) -> None:
        if threading.get_ident() == self.dispatcher_id:
            raise RuntimeError("a future's callback cannot wait for the pool, whose thread it runs on")

    @synchronized
    def close(self) -> bool:
        """Accept no more. False if it was closed already."""
        was_closed, self.is_closed = self.is_closed, True
        self._open = {}
        self._wake_waiters()
        return not was_closed

    @synchronized
    def _snapshot(self) -> tuple[list[Message], int]:
        return list(self._messages.values()), self._last_number

    @synchronized
    def _count_unacknowledged(self, awaited: list[Message]) -> tuple[int, int]:
        """How many are late, and how many failed. After this every failure counts as seen."""
        late = failed = 0
        for message in awaited:
            if not message.futures[-1].done():
                late += len(message.futures)
            elif message.futures[0].exception():
                failed += sum(future.exception() is not None for future in message.futures)
        unseen, self._unseen = self._unseen, []
        return late, failed + len(unseen)

    def _wait_for_room(self, has_room: Callable[[], bool]) -> None:
        # The dispatcher's own thread, running a callback, would wait for itself.
        is_stuck = not has_room() and threading.get_ident() != self.dispatcher_id
        if is_stuck and not self._wait(has_room, self.wait_timeout):
            raise PoolTimeout(
                f"the message was not accepted: after {self.wait_timeout:g} s, {self.pending} messages of"
                f" {self._bytes} bytes still await the broker; publish it later, or raise max_pending"
            )

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        # Not a threading.Condition, whose wait() can lose its lock to Ctrl-C.
        deadline = monotonic() + seconds
        wakeup: SimpleQueue[None] = SimpleQueue()
        while True:
            left = deadline - monotonic()
            if (holds := self._check_or_listen(condition, wakeup if left > 0 else None)) or left <= 0:
                return holds
            with suppress(Empty):
                wakeup.get(timeout=min(left, threading.TIMEOUT_MAX))

    @synchronized
    def _check_or_listen(self, condition: Callable[[], bool], wakeup: SimpleQueue[None] | None) -> bool:
        holds = condition()
        if not holds and wakeup is not None:
            self._waiters.append(wakeup)
        return holds

    def _wake_waiters(self) -> None:
        for wakeup in self._waiters:
            wakeup.put(None)
        self._waiters = []

    def _has_room(self) -> bool:
        return (self.pending < self.max_pending and self._bytes < MOST_PENDING_BYTES) or self.is_closed

    def _has_room_for_leased(self) -> bool:
        # Counted apart, since the other messages may be waiting for the very client that this borrower holds.
        return (self._leased < self.max_pending and self._leased_bytes < MOST_PENDING_BYTES) or self.is_closed

    @synchronized
    def _admit_row(self, topic: str, row: Row, limit: int, can_share: bool, owner: object) -> PublishFuture:
        future = PublishFuture()
        message = self._open.get(topic)
        if message and message.batch and (growth := message.batch.add(row, min(limit, BATCH_BYTES))):
            message.size += growth
            self._bytes += growth
            self.pending += 1
            message.futures.append(future)
            return future
        message = Message(topic, b"", 1, False, owner, [future], batch=(batch := RowBatch()))
        message.size = batch.add(row, limit)
        if not message.size:
            raise DataError(f"the record is larger than the {limit} bytes that a message can carry")
        self._admit(message)
        if can_share:
            self._open[topic] = message
        return future

    @synchronized
    def _admit(self, message: Message) -> None:
        if self.is_closed:
            raise PoolClosed("the pool is closed")
        self._open.pop(message.topic, None)  # later rows must not overtake this message
        message.deadline = monotonic() + self.publish_timeout
        # No call until the last line, so that Ctrl-C finds all of this done or none.
        message.number = self._last_number = self._last_number + 1
        self._messages[message.number] = message
        self._bytes += message.size
        self.pending += 1
        if message.client is not None:
            self._leased += 1
            self._leased_bytes += message.size
        self.arrivals.append(message)

    # For the dispatcher

    def seal(self, message: Message) -> None:
        """Let no more rows join the message, and give it its payload."""
        if message.batch is not None:
            with self._lock:
                batch, message.batch = message.batch, None
                if self._open.get(message.topic) is message:
                    del self._open[message.topic]
            message.payload = batch.payload()

    def overdue(self, now: float) -> list[Message]:
        with self._lock:
            # A row shares the deadline of its message, so it may join only a young one.
            youngest = now + 0.95 * self.publish_timeout
            self._open = {
                topic: message for topic, message in self._open.items() if message.deadline > youngest
            }
            return list(takewhile(lambda message: message.deadline <= now, self._messages.values()))

    def complete(self, outcomes: Outcomes) -> list[Message]:
        """Give messages their outcome; the first one counts. Returns them for `forget`."""
        done = []
        for message, error in outcomes:
            if not message.is_done:
                self.seal(message)
                message.is_done = True
                done.append(message)
                self._resolve(message.futures, error)
        return done

    def forget(self, done: list[Message]) -> None:
        """Free their room, and wake those who wait for it or for them."""
        with self._lock:
            for message in done:
                del self._messages[message.number]
                self._bytes -= message.size
                self.pending -= len(message.futures)
                if message.client is not None:
                    self._leased -= 1
                    self._leased_bytes -= message.size
                message.owner, message.payload = None, b""
            self._wake_waiters()

    def _resolve(self, futures: list[PublishFuture], error: BaseException | None) -> None:
        with self._lock:
            if error is None:
                self.acknowledged += len(futures)
            else:
                self.failed += len(futures)
                self._last_error = error
                self._unseen += [None] * len(futures)
                for future in futures:
                    future.unseen = self._unseen
        for future in futures:
            try:
                if error is None:
                    future.set_result(None)
                else:
                    future.set_exception(copy(error))
            except BaseException:  # Future lets a callback's SystemExit through
                log.exception("a future's callback failed")
