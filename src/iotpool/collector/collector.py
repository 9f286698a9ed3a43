"""`Collector`: the loop that takes messages, spools their rows, and then acknowledges them."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import NamedTuple, Self

from paho.mqtt.client import MQTTMessage

from iotpool.collector.decoder import Decoder, Reject, Row, write_row
from iotpool.collector.devices import Devices
from iotpool.collector.options import Broker, Limits, Subscription
from iotpool.collector.state import RejectsFile, State
from iotpool.collector.subscriber import Subscriber, contents
from iotpool.data.time import PER_SECOND
from iotpool.errors import DataError, PoolTimeout, WriteError
from iotpool.session_pool import SessionPool

log = logging.getLogger("iotpool.collector")

_WRITER_BYTES = 32 << 20
# While the spool is full, so much is still read from the broker, to keep the connection alive.
_BACKLOG_BYTES = 16 << 20
_BYTES_BESIDE_PAYLOAD = 1000
_IDLE_SECONDS = 0.5
_FULL_SECONDS = 0.05
_STALLED_SECONDS = 10.0
# A drain gives up when no row has been stored for so long. The rest stay in the spool.
_DRAIN_PATIENCE = 3.0
_DRAIN_SECONDS = 60.0


@dataclass(frozen=True)
class CollectorStats:
    """Counts since the start, and the state now. ``oldest_pending`` is in seconds."""

    messages: int
    rows: int
    stored: int
    rejects: int
    skipped: int
    pending: int
    spool_bytes: int
    oldest_pending: float
    is_connected: bool
    is_full: bool
    #: Why rows are waiting, if the last attempt to store them failed.
    server_error: str | None

    @property
    def problem(self) -> str | None:
        """What keeps messages from being stored, if anything does."""
        if self.is_full:
            return "the spool is full, so messages wait in the broker"
        if not self.is_connected:
            return "the broker is not connected"
        if self.oldest_pending > _STALLED_SECONDS:
            return "rows are waiting for IoTDB"
        return None


class _Lot(NamedTuple):
    """Messages that came together, on the connection with this number."""

    messages: list[MQTTMessage]
    connection: int
    size: int


class Collector:
    """Stores the messages of some subscriptions through a pool, in a thread of its own.

    A message is acknowledged to the broker when its rows are in the spool, or in the rejects. Both are in the
    folder ``state``. Give the pool ``min_size=0`` if the collector should start while the server is away.
    """

    def __init__(
        self,
        pool: SessionPool,
        broker: Broker | str,
        subscriptions: Iterable[Subscription],
        *,
        state: str | os.PathLike[str],
        limits: Limits | None = None,
    ) -> None:
        subscriptions, limits, client = list(subscriptions), limits or Limits(), pool.client
        broker = Broker(broker) if isinstance(broker, str) else broker
        filters = _filters(subscriptions, table=client.table_model)
        folder = Path(state)
        self._client = client
        self._rejects = RejectsFile(folder, limits.rejects_bytes, table=client.table_model)
        self.rejects_path = self._rejects.path
        self._devices = Devices(client, limits, table=client.table_model)
        self._rows: deque[Row] = deque()
        self._new_rejects: list[Reject] = []
        self._decoder = Decoder(
            subscriptions, self._devices, limits, self._rows.append, self._new_rejects.append
        )
        self._backlog: deque[_Lot] = deque()
        self._backlog_bytes = self._message_count = self._row_count = 0
        self._spooling: deque[tuple[Future[None], _Lot]] = deque()
        self._is_stopping = self._is_full = self._is_decoded = False
        self._error: BaseException | None = None
        self._finished = threading.Event()
        with ExitStack() as stack:
            self._state = stack.enter_context(closing(State(folder)))
            self._writer = pool.writer(
                spool=folder / "spool",
                spool_bytes=limits.spool_bytes,
                max_bytes=_WRITER_BYTES,
                on_full="raise",
                on_error=self._reject_failed_rows,
            )
            stack.callback(self._close_writer, 0)
            self._devices.start_after(self._state.arrival_mark)
            old_filters = self._state.filters
            self._subscriber = Subscriber(
                broker, filters, self._state.client_id, old_filters, lambda: self._state.note_filters(filters)
            )
            threading.Thread(target=self._run, name="iotpool-collector", daemon=True).start()
            stack.pop_all()

    def stats(self) -> CollectorStats:
        writer = self._writer.stats()
        return CollectorStats(
            messages=self._message_count,
            rows=self._row_count,
            stored=writer.stored,
            rejects=self._rejects.count,
            skipped=self._decoder.skipped,
            pending=writer.pending,
            spool_bytes=writer.spool_bytes,
            oldest_pending=writer.oldest_pending,
            is_connected=self._subscriber.is_subscribed,
            is_full=self._is_full,
            server_error=str(writer.last_error) if writer.last_error else None,
        )

    def stop(self) -> None:
        """Asks the collector to take no more messages, and to drain. A signal handler may call it."""
        self._is_stopping = True
        self._subscriber.wake()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the collector has ended. Raises what ended it, such as a login that the broker refused."""
        has_ended = self._finished.wait(timeout)
        if has_ended and self._error is not None:
            error, self._error = self._error, None
            raise error
        return has_ended

    def close(self) -> None:
        """Stops, and waits for the drain. Rows that the server does not take stay in the spool."""
        self.stop()
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                stack.callback(self._state.close)
                stack.callback(self._drain)
                stack.enter_context(closing(self._subscriber))
                while not self._is_stopping:
                    self._receive()
                    self._write_backlog()
                    self._acknowledge(0)
                self._acknowledge(_DRAIN_PATIENCE)
        except BaseException as error:
            self._error = error
        finally:
            self._finished.set()

    def _receive(self) -> None:
        messages = self._subscriber.receive(
            _FULL_SECONDS if self._backlog else _IDLE_SECONDS,
            may_connect=not self._backlog,
            may_read=self._backlog_bytes < _BACKLOG_BYTES,
        )
        if messages:
            size = sum([len(message.payload) for message in messages]) + len(messages) * _BYTES_BESIDE_PAYLOAD
            self._backlog.append(_Lot(messages, self._subscriber.connection, size))
            self._backlog_bytes += size

    def _write_backlog(self) -> None:
        """Hands the waiting messages to the writer, as far as it has room."""
        decode, rows = self._decoder.decode, self._rows
        while self._backlog:
            lot = self._backlog[0]
            if not self._is_decoded:
                for message in lot.messages:
                    decode(*contents(message))
                self._is_decoded = True
                self._message_count += len(lot.messages)
                self._state.note_arrival(self._devices.last_arrival)
            self._is_full = not self._write_rows(rows)
            if self._new_rejects:
                self._rejects.add(self._new_rejects)
                self._new_rejects.clear()
            if self._is_full:
                return
            spooled = self._writer.spooled()
            if not spooled.done():
                spooled.add_done_callback(lambda _: self._subscriber.wake())
            self._spooling.append((spooled, self._backlog.popleft()))
            self._is_decoded = False

    def _write_rows(self, rows: deque[Row]) -> bool:
        """False if the writer became full."""
        writer, reject = self._writer, self._new_rejects.append
        counts_nanoseconds = self._client.executor.settings.time_unit == "ns"
        try:
            while rows:
                self._row_count += write_row(writer, rows[0], reject, counts_nanoseconds)
                rows.popleft()
        except PoolTimeout:
            return False
        return True

    def _acknowledge(self, timeout: float) -> None:
        """Acknowledges the messages whose rows are in the spool, in the order in which they came."""
        while self._spooling:
            spooled, lot = self._spooling[0]
            try:
                spooled.result(timeout)
            except TimeoutError:
                return
            self._subscriber.acknowledge(lot.messages, lot.connection)
            self._spooling.popleft()
            self._backlog_bytes -= lot.size

    def _drain(self) -> None:
        """Stores what is spooled, for as long as the server goes on taking it."""
        deadline, stored = monotonic() + _DRAIN_SECONDS, -1
        while monotonic() < deadline:
            stats = self._writer.stats()
            if stats.stored == stored or stats.last_error or self._client.executor.is_cut_off:
                break
            stored = stats.stored
            with suppress(WriteError):
                self._writer.flush(_DRAIN_PATIENCE)
                self._close_writer(deadline - monotonic() + _DRAIN_PATIENCE)
                return
        self._close_writer(0)

    def _close_writer(self, timeout: float) -> None:
        try:
            self._writer.close(max(timeout, 0))
        except WriteError as error:
            log.warning("the spool keeps rows for the next start: %s", error)

    def _reject_failed_rows(self, error: WriteError) -> None:
        """The writer's ``on_error``, for values that the server or their series' type refused."""
        if not error.rows:
            log.error("%s", error)
            return
        tick = 10**9 // PER_SECOND[self._client.time_converter.precision]
        rejects = []
        for row in error.rows:
            topic = self._devices.topic_of(row.target, row.tags, next(iter(row.columns), ""))
            fields = {name: row.fields[name] for name in row.columns}
            rejects.append(Reject(topic, row.reason, None, row.target, row.tags, row.time * tick, fields))
        self._rejects.add(rejects)


def _filters(subscriptions: list[Subscription], *, table: bool) -> list[str]:
    if not subscriptions:
        raise DataError("there is nothing to subscribe to; give --topic")
    for subscription in subscriptions:
        subscription.check_target(table=table)
    return list(dict.fromkeys(subscription.pattern.filter for subscription in subscriptions))
