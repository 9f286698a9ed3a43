"""The thread that drives all of a pool's clients, borrowing them as the load asks."""

import math
import selectors
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import Any

from iotpool.errors import AuthError, ConnectError, Error, OutcomeUnknown, PoolClosed, PoolTimeout
from iotpool.mqtt.connection import Connection
from iotpool.mqtt.outbox import Message, Outbox, Outcomes
from iotpool.mqtt.routing import SUSPECT_LOSSES, Client, Routing
from iotpool.pool import Lease, Pool
from iotpool.pool.process import log, spawn

BUSY_TICK, IDLE_TICK = 0.05, 0.5
MOST_LOSSES = SUSPECT_LOSSES + 4  # a message fails once this many connections have broken under it
TAKEOVER_PAUSE = 0.25
CALL_SECONDS = 1.0  # how long another thread waits for this one


class Dispatcher:
    """The thread's state. Other threads call only the public methods, which post it a command."""

    def __init__(self, pool: Pool[Any], outbox: Outbox) -> None:
        self._find_pool = weakref.ref(pool)  # pending messages keep it alive
        self._outbox = outbox
        self.reset()

    def reset(self) -> None:
        self._commands: deque[Callable[[], object]] = deque()
        self._routing = Routing(self._outbox)
        self._clients: dict[Client, int] = {}  # with the events that each is registered for
        self._leases: dict[Client, Lease[Any]] = {}
        self._outcomes: Outcomes = []
        self._is_borrowing = self._is_asleep = self._is_started = self._is_stopping = False
        self._resume_at = 0.0  # until then, no topic gets a new client
        self._last_failure = ""
        self._only_thread = threading.Lock()
        self._wakeup: socket.socket | None = None

    @property
    def in_flight(self) -> int:
        return sum(client.connection.in_flight for client in self._clients.copy())

    @property
    def resent(self) -> int:
        return self._routing.resent

    def start(self) -> None:
        """Start the thread unless it runs. Raises RuntimeError if none can be had."""
        if not self._is_started:
            spawn("mqtt", self._run)
            self._is_started = True

    def wake(self) -> None:
        if self._is_asleep and self._wakeup is not None:
            self._is_asleep = False
            with suppress(OSError):
                self._wakeup.send(b"!")

    def add(self, client: Client) -> None:
        self._post(partial(self._watch, client))

    def remove(self, client: Client) -> None:
        """Disconnect a client. What is in flight goes to another client."""
        self._call(partial(self._drop, client, "the client was closed"))
        if self._outbox.dispatcher_id is None:  # it connected after the thread had ended
            client.connection.close()

    def when_drained(self, client: Client) -> Future[None]:
        drained: Future[None] = Future()
        self._post(partial(self._release_when_drained, client, partial(drained.set_result, None)))
        return drained

    def fail_all(self) -> None:
        self._call(partial(self._fail, math.inf, "the pool was closed"))

    def stop(self) -> None:
        """End the thread once its last client is closed. Never blocks."""
        self._is_stopping = True
        self.wake()

    def _post(self, action: Callable[[], object]) -> None:
        self.start()
        self._commands.append(action)
        self.wake()

    def _call(self, action: Callable[[], object]) -> None:
        """Have the thread run `action`, and wait briefly for that."""
        done: SimpleQueue[None] = SimpleQueue()
        self._post(action)
        self._post(partial(done.put, None))
        if threading.get_ident() != self._outbox.dispatcher_id:
            with suppress(Empty):
                done.get(timeout=CALL_SECONDS)

    # The loop

    def _run(self) -> None:
        if not self._only_thread.acquire(blocking=False):
            return
        self._outbox.dispatcher_id = threading.get_ident()
        self._tick_at = 0.0
        with ExitStack() as resources:
            while not self._is_stopping or self._clients or self._commands or self._outbox.pending:
                try:
                    if self._wakeup is None:
                        resources.enter_context(self._open_selector())
                    self._step()
                except Exception as error:  # Without this thread, no future would ever complete.
                    self._survive(error)
        self._outbox.dispatcher_id = None

    def _open_selector(self) -> ExitStack:
        with ExitStack() as stack:
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._wakeups, wakeup = map(stack.enter_context, socket.socketpair())
            self._selector.register(self._wakeups, selectors.EVENT_READ)
            wakeup.setblocking(False)
            self._wakeup = wakeup
            return stack.pop_all()

    def _survive(self, error: Exception) -> None:
        """The cause may pass, as a lack of descriptors does. Until then, messages fail by their deadlines."""
        with suppress(Exception):
            self._fail(monotonic(), f"the pool failed with {error!r}")
        if repr(error) != self._last_failure:
            self._last_failure = repr(error)
            with suppress(Exception):  # The fault may lie in a handler of the log.
                log.exception("the MQTT thread failed, and goes on")
        sleep(BUSY_TICK)

    def _step(self) -> None:
        if (now := monotonic()) >= self._tick_at:
            self._tick_at = now + BUSY_TICK
            self._tick(now)
        self._work()
        self._is_asleep = True  # set before the last look; a producer does the reverse
        has_work = self._commands or self._outbox.arrivals or self._has_more_to_send()
        events = self._selector.select(0 if has_work else BUSY_TICK if self._outbox.pending else IDLE_TICK)
        self._is_asleep = False
        for key, event in events:
            if key.data is None:
                self._wakeups.recv(4096)
            elif event & selectors.EVENT_READ:
                self._drive(key.data, key.data.connection.read)

    def _work(self) -> None:
        # Counted before the messages are taken, since a command may refer to those published before it.
        commands = len(self._commands)
        arrivals = self._outbox.arrivals
        for _ in range(len(arrivals)):
            self._accept(arrivals.popleft())
        for _ in range(commands):
            self._commands.popleft()()
        self._complete()
        if (pool := self._find_pool()) is not None:
            self._release_wanted_clients(pool)
            self._place_topics(pool)
        for client in list(self._clients):
            if client.ready or client.is_loaded:
                self._drive(client, partial(self._routing.feed, client))
            self._drive(client, client.connection.write)
        self._complete()

    def _tick(self, now: float) -> None:
        for client in list(self._clients):
            self._drive(client, client.connection.keep_alive)
            connection = client.connection
            if connection.in_flight and now - connection.progress_at > self._outbox.publish_timeout:
                self._drop(client, "the broker stopped acknowledging")
        self._fail(now, f"{self._outbox.publish_timeout:g} s passed")

    def _has_more_to_send(self) -> bool:
        """Whether there is work that no socket will announce."""
        routing = self._routing
        can_place = self._outbox.pending and not self._is_borrowing and monotonic() >= self._resume_at
        return bool(can_place and routing.unassigned) or any(map(routing.can_feed, self._clients))

    # Clients

    def _watch(self, client: Client) -> None:
        if client.connection.socket.fileno() >= 0:
            self._clients[client] = selectors.EVENT_READ
            self._selector.register(client.connection.socket, selectors.EVENT_READ, client)

    def _drive(self, client: Client, step: Callable[[], object]) -> None:
        """Runs a step of a client's connection, and takes its results, or drops the client if it fails."""
        if not client.is_alive:
            return
        try:
            step()
        except Exception as error:  # paho raises many kinds on bytes that it cannot parse
            self._drop(client, str(error))
            return
        self._collect(client)
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.connection.wants_to_write else 0)
        if events != self._clients[client]:
            self._clients[client] = events
            self._selector.modify(client.connection.socket, events, client)

    def _collect(self, client: Client) -> None:
        connection = client.connection
        self._outcomes += connection.outcomes
        for message in connection.confirmed:
            self._routing.confirm(message)
        connection.outcomes.clear()
        connection.confirmed.clear()

    def _drop(self, client: Client, reason: str) -> None:
        if self._clients.pop(client, None) is None:
            return
        client.is_alive = False
        self._selector.unregister(client.connection.socket)
        lost = client.connection.close()
        self._collect(client)
        self._routing.evict(client)
        if lost:
            self._resume_at = monotonic() + 2 * BUSY_TICK  # the other clients may be about to break too
            try:
                spawn("mqtt-takeover", self._take_over, client.connection, lost)
            except RuntimeError:
                self._routing.requeue(lost)
        for message in lost:
            message.losses += 1
            if message.losses >= MOST_LOSSES:
                text = f"the broker hangs up on this message, which may be too large or forbidden: {reason}"
                self._outcomes.append((message, OutcomeUnknown(text)))
        if lease := self._leases.pop(client, None):
            lease.discard()
        elif client.give_back is not None:
            client.give_back()
        if (pool := self._find_pool()) is not None:
            pool._maintenance.tell(pool._maintenance.check_idle)
        if lost:
            client_id = client.connection.client_id
            log.warning("MQTT client %s: %s; %d messages were in flight", client_id, reason, len(lost))

    def _take_over(self, broken: Connection, lost: list[Message]) -> None:
        """Has the broker end a broken connection, and only then lets the topics of its messages go on.

        Its bytes may be stalled on the way, and would arrive after newer messages. A broker closes a
        connection when another logs in with the same client id. This runs on a thread of its own.
        """
        outbox, deadline = self._outbox, max(message.deadline for message in lost)
        try:
            while monotonic() < deadline and (outbox.pending or not self._is_stopping):
                try:
                    Connection(broken.broker, broken.client_id).close()
                    break
                except ConnectError:
                    sleep(TAKEOVER_PAUSE)
                except AuthError:
                    break  # The messages will meet it too.
        finally:
            self._post(partial(self._routing.requeue, lost))

    def _release_when_drained(self, client: Client, give_back: Callable[[], object]) -> None:
        if client.is_alive:
            client.is_leaving, client.give_back = True, give_back
        else:
            give_back()

    def _give_back_if_done(self, client: Client) -> None:
        self._routing.update_leased(client)
        if client.is_leaving and not client.leased_messages:
            self._routing.evict(client)
        if client.give_back and not (client.topics or client.leased_messages or client.connection.in_flight):
            give_back, client.give_back = client.give_back, None
            client.is_leaving = client.is_loaded = False
            self._leases.pop(client, None)
            give_back()

    # Borrowing

    def _hold(self, lease: Lease[Any]) -> Client | None:
        """Keeps a borrowed client for the pool's own messages. None if it has broken meanwhile."""
        client: Client = lease.value._client
        if not client.is_alive:
            lease.discard()
            return None
        self._leases[client], client.give_back = lease, lease.release
        return client

    def _try_borrow(self, pool: Pool[Any]) -> Client | None:
        with suppress(PoolClosed):
            if lease := pool.try_lease():
                return self._hold(lease)
        return None

    def _borrow_in_background(self, pool: Pool[Any]) -> None:
        """Queue like any other borrower, and learn of errors as they do."""
        outcome: Lease[Any] | Error | None = None
        try:
            outcome = pool.lease(self._outbox.publish_timeout)
        except PoolTimeout:
            pass
        except Error as error:
            outcome = error
        finally:
            self._post(partial(self._borrowed, outcome))

    def _borrowed(self, outcome: Lease[Any] | Error | None) -> None:
        self._is_borrowing = False
        if isinstance(outcome, Error):
            self._outcomes += [
                (message, outcome) for topic in self._routing.unassigned for message in topic.queue
            ]
        elif outcome is not None and (client := self._hold(outcome)):
            # Placed at once, so that it does some work even if it is wanted back already.
            for topic in list(self._routing.unassigned):
                self._routing.assign(topic, client)
            self._drive(client, partial(self._routing.feed, client))

    def _release_wanted_clients(self, pool: Pool[Any]) -> None:
        """Under a steady load no client ever drains by itself, so let go of those that are wanted."""
        wanted = pool._slots.waiting - self._is_borrowing - sum(client.is_leaving for client in self._leases)
        for client, lease in self._leases.items():
            if not client.is_leaving and (lease.is_retired or wanted > 0):
                client.is_leaving = True
                wanted -= 1
                self._routing.evict(client)

    def _place_topics(self, pool: Pool[Any]) -> None:
        routing = self._routing
        clients = [client for client in self._leases if not client.is_leaving]
        if monotonic() < self._resume_at or not (clients or routing.unassigned):
            return
        is_crowded = all(client.is_loaded for client in clients) and (
            routing.unassigned or any(len(client.topics) > 1 for client in clients)
        )
        if is_crowded and not self._is_borrowing and (client := self._try_borrow(pool)):
            clients.append(client)
        if clients:
            routing.spread(clients)
        elif not self._is_borrowing:
            try:
                spawn("mqtt-borrow", self._borrow_in_background, pool)
                self._is_borrowing = True
            except RuntimeError:  # No thread can be had, so ask `try_lease` again soon.
                self._resume_at = monotonic() + BUSY_TICK

    # Messages

    def _accept(self, message: Message) -> None:
        topic = self._routing.enqueue(message)
        client = message.client
        if isinstance(client, Client) and not message.is_done:
            client.leased_messages.append(message)
            is_on_other_lease = (
                topic.client is not None and topic.client not in self._leases and topic.client.leased_messages
            )
            if client in self._clients and not is_on_other_lease:
                self._routing.assign(topic, client)

    def _fail(self, now: float, reason: str) -> None:
        """Fails the messages whose deadline is `now` or earlier."""
        if overdue := self._outbox.overdue(now):
            pool = self._find_pool()
            kind = PoolClosed if now == math.inf else PoolTimeout
            unsent = kind(f"{reason} before the message could be sent ({pool and pool._describe()})")
            sent = OutcomeUnknown(f"the message was sent, but {reason} before an acknowledgement came")
            self._outcomes += [(message, sent if message.was_sent else unsent) for message in overdue]
        self._complete()

    def _complete(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        done = self._outbox.complete(outcomes)
        try:
            for client in list(self._clients):  # first, so that after a flush they are idle
                self._give_back_if_done(client)
        finally:
            if done:
                self._outbox.forget(done)
                self._routing.drop_failed()
