"""The thread that drives all of a pool's clients, borrowing them as the load asks."""

import math
import selectors
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from iotpool.errors import Error, OutcomeUnknown, PoolClosed, PoolTimeout
from iotpool.mqtt.outbox import Message, Outbox, Outcomes
from iotpool.mqtt.routing import SUSPECT_LOSSES, Client, Routing
from iotpool.pool import Lease, Pool
from iotpool.pool.process import log, spawn

BUSY_TICK, IDLE_TICK = 0.05, 0.5
MOST_LOSSES = SUSPECT_LOSSES + 4
GOODBYE_SECONDS = 1.0


class Dispatcher:
    """Other threads only call the public methods, which leave it an order."""

    def __init__(self, pool: Pool[Any], outbox: Outbox) -> None:
        self._find_pool = weakref.ref(pool)  # pending messages keep it alive
        self._outbox = outbox
        self.reset()

    def reset(self) -> None:
        self._orders: deque[Callable[[], object]] = deque()
        self._routing = Routing(self._outbox)
        self._clients: dict[Client, int] = {}  # with the events that each is registered for
        self._leases: dict[Client, Lease[Any]] = {}
        self._outcomes: Outcomes = []
        self._is_borrowing = self._is_asleep = self._is_started = self._is_stopping = False
        self._resume_at = 0.0
        self._only_thread = threading.Lock()
        self._bell: socket.socket | None = None

    @property
    def in_flight(self) -> int:
        return sum(client.connection.in_flight for client in self._clients.copy())

    @property
    def resent(self) -> int:
        return self._routing.resent

    def wake(self) -> None:
        if self._is_asleep and self._bell is not None:
            self._is_asleep = False
            with suppress(OSError):
                self._bell.send(b"!")
        elif not self._is_started:
            threading.Thread(target=self._run, name="iotpool-mqtt", daemon=True).start()
            self._is_started = True

    def adopt(self, client: Client) -> None:
        self._order(partial(self._watch, client))

    def dismiss(self, client: Client) -> None:
        """Say goodbye and close. What is in flight goes to another client."""
        self._call(partial(self._drop, client, "the client was closed"))
        if self._outbox.dispatcher_id is None:  # it connected after the thread had ended
            client.connection.close()

    def when_drained(self, client: Client) -> Future[None]:
        drained: Future[None] = Future()
        self._order(partial(self._recall, client, partial(drained.set_result, None)))
        return drained

    def fail_all(self) -> None:
        self._call(partial(self._fail, math.inf, "the pool was closed"))

    def stop(self) -> None:
        """End the thread once its last client is closed. Never blocks."""
        self._is_stopping = True
        if self._is_started:
            self.wake()

    def _order(self, action: Callable[[], object]) -> None:
        self._orders.append(action)
        self.wake()

    def _call(self, action: Callable[[], object]) -> None:
        """Have the thread run `action`, and wait briefly for that."""
        done: SimpleQueue[None] = SimpleQueue()
        self._order(action)
        self._order(partial(done.put, None))
        if threading.get_ident() != self._outbox.dispatcher_id:
            with suppress(Empty):
                done.get(timeout=GOODBYE_SECONDS)

    # The loop

    def _run(self) -> None:
        if not self._only_thread.acquire(blocking=False):
            return
        self._outbox.dispatcher_id = threading.get_ident()
        ear, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector = selectors.DefaultSelector()
        with ear, self._bell, self._selector:
            self._selector.register(ear, selectors.EVENT_READ)
            tick_at = 0.0
            while not self._is_stopping or self._clients or self._orders or self._outbox.pending:
                if (now := monotonic()) >= tick_at:
                    tick_at = now + BUSY_TICK
                    self._tick(now)
                self._work()
                self._is_asleep = True  # set before the last look; a producer does the reverse
                has_work = self._orders or self._outbox.arrivals or self._has_more_to_send()
                events = self._selector.select(
                    0 if has_work else BUSY_TICK if self._outbox.pending else IDLE_TICK
                )
                self._is_asleep = False
                for key, event in events:
                    if key.data is None:
                        ear.recv(4096)
                    elif event & selectors.EVENT_READ:
                        self._attend(key.data, key.data.connection.read)
        self._outbox.dispatcher_id = None

    def _work(self) -> None:
        # Counted before the messages are taken, since an order may speak of those published before it.
        orders = len(self._orders)
        arrivals = self._outbox.arrivals
        for _ in range(len(arrivals)):
            self._accept(arrivals.popleft())
        for _ in range(orders):
            self._orders.popleft()()
        self._settle()
        if (pool := self._find_pool()) is not None:
            self._yield_clients(pool)
            self._place_topics(pool)
        for client in list(self._clients):
            if client.ready or client.is_loaded:
                self._attend(client, partial(self._routing.feed, client))
            self._attend(client, client.connection.write)
        self._settle()

    def _tick(self, now: float) -> None:
        for client in list(self._clients):
            self._attend(client, client.connection.keep_alive)
            connection = client.connection
            if connection.in_flight and now - connection.progress_at > self._outbox.publish_timeout:
                self._drop(client, "the broker stopped acknowledging")
        self._fail(now, f"{self._outbox.publish_timeout:g} s passed")

    def _has_more_to_send(self) -> bool:
        """Whether there is work that no socket will announce."""
        routing = self._routing
        can_place = self._outbox.pending and not self._is_borrowing and monotonic() >= self._resume_at
        return bool(can_place and routing.homeless) or any(map(routing.can_feed, self._clients))

    # Clients

    def _watch(self, client: Client) -> None:
        if client.connection.socket.fileno() >= 0:
            self._clients[client] = selectors.EVENT_READ
            self._selector.register(client.connection.socket, selectors.EVENT_READ, client)

    def _attend(self, client: Client, step: Callable[[], object]) -> None:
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
        for message in connection.landed:
            self._routing.land(message)
        connection.outcomes.clear()
        connection.landed.clear()

    def _drop(self, client: Client, reason: str) -> None:
        if self._clients.pop(client, None) is None:
            return
        client.is_alive = False
        self._selector.unregister(client.connection.socket)
        lost = client.connection.close()
        self._collect(client)
        self._routing.evict(client)
        self._routing.requeue(lost)
        if lost:
            log.warning(
                "MQTT client %s: %s; %d messages were in flight",
                client.connection.client_id,
                reason,
                len(lost),
            )
            self._resume_at = monotonic() + 2 * BUSY_TICK  # the other clients may be about to break too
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

    def _recall(self, client: Client, give_back: Callable[[], object]) -> None:
        if client.is_alive:
            client.is_leaving, client.give_back = True, give_back
        else:
            give_back()

    def _give_back_if_done(self, client: Client) -> None:
        self._routing.update_owed(client)
        if client.is_leaving and not client.owed:
            self._routing.evict(client)
        if client.give_back and not (client.topics or client.owed or client.connection.in_flight):
            give_back, client.give_back = client.give_back, None
            client.is_leaving = client.is_loaded = False
            self._leases.pop(client, None)
            give_back()

    # Borrowing

    def _hold(self, lease: Lease[Any]) -> Client | None:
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
            self._order(partial(self._borrowed, outcome))

    def _borrowed(self, outcome: Lease[Any] | Error | None) -> None:
        self._is_borrowing = False
        if isinstance(outcome, Error):
            self._outcomes += [
                (message, outcome) for topic in self._routing.homeless for message in topic.queue
            ]
        elif outcome is not None and (client := self._hold(outcome)):
            # Placed at once, so that it does some work even if it is wanted back already.
            for topic in list(self._routing.homeless):
                self._routing.assign(topic, client)
            self._attend(client, partial(self._routing.feed, client))

    def _yield_clients(self, pool: Pool[Any]) -> None:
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
        if monotonic() < self._resume_at or not (clients or routing.homeless):
            return
        is_crowded = all(client.is_loaded for client in clients) and (
            routing.homeless or any(len(client.topics) > 1 for client in clients)
        )
        if is_crowded and not self._is_borrowing and (client := self._try_borrow(pool)):
            clients.append(client)
        if clients:
            routing.spread(clients)
        elif not self._is_borrowing:
            self._is_borrowing = True
            spawn("mqtt-borrow", self._borrow_in_background, pool)

    # Messages

    def _accept(self, message: Message) -> None:
        topic = self._routing.enqueue(message)
        client = message.client
        if isinstance(client, Client) and not message.is_settled:
            client.owed.append(message)
            is_on_other_lease = (
                topic.client is not None and topic.client not in self._leases and topic.client.owed
            )
            if client in self._clients and not is_on_other_lease:
                self._routing.assign(topic, client)

    def _fail(self, now: float, reason: str) -> None:
        if overdue := self._outbox.overdue(now):
            pool = self._find_pool()
            kind = PoolClosed if now == math.inf else PoolTimeout
            unsent = kind(f"{reason} before the message could be sent ({pool and pool._describe()})")
            sent = OutcomeUnknown(f"the message was sent, but {reason} before an acknowledgement came")
            self._outcomes += [(message, sent if message.was_sent else unsent) for message in overdue]
        self._settle()

    def _settle(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        settled = self._outbox.settle(outcomes)
        for client in list(self._clients):  # first, so that after a flush they are idle
            self._give_back_if_done(client)
        if settled:
            self._outbox.forget(settled)
            self._routing.drop_settled()
