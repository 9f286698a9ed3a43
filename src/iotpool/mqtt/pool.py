"""`MqttPool`, and the `Publisher` that it lends."""

import re
import weakref
from concurrent.futures import Future
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from numbers import Real
from typing import Any

from paho.mqtt.enums import MQTTProtocolVersion

from iotpool.data.rows import RowRecord
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError, PoolClosed, WriteError
from iotpool.mqtt.connection import LARGEST_PACKET, PACKET_OVERHEAD, Broker, Connection
from iotpool.mqtt.dispatcher import Dispatcher
from iotpool.mqtt.outbox import Message, Outbox, PublishFuture
from iotpool.mqtt.records import RowEncoder
from iotpool.mqtt.routing import Client
from iotpool.pool import Pool, PoolStats
from iotpool.pool.network import SslOption, split_address, ssl_context
from iotpool.pool.options import choice, count, seconds, text
from iotpool.pool.process import at_exit, log

Payload = bytes | bytearray | memoryview | str | int | float | None

IOTDB_MESSAGE_SIZE = 1 << 20
EXIT_FLUSH_SECONDS = 10.0
_PROTOCOLS = {"3.1.1": MQTTProtocolVersion.MQTTv311, "5": MQTTProtocolVersion.MQTTv5}
# Wildcards, and the control characters and non-characters on which a broker may hang up.
_NOT_IN_TOPICS = re.compile(
    "[+#\x00-\x1f\x7f-\x9f\ud800-\udfff\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | last) for plane in range(17) for last in (0xFFFE, 0xFFFF))
    + "]"
)


@dataclass(frozen=True)
class MqttStats(PoolStats):
    """An `MqttPool`'s statistics. Acknowledged means that the broker has a message, not that it is stored."""

    busy: int
    in_flight: int
    pending: int
    acknowledged: int
    failed: int
    resent: int


class Publisher:
    """A borrowed MQTT client. Given back, it stays busy until all that was published on it has an outcome."""

    def __init__(self, broker: Broker, dispatcher: Dispatcher, find_pool: "weakref.ref[MqttPool]") -> None:
        self._dispatcher = dispatcher
        self._find_pool = find_pool
        self._has_published = False
        self._client = Client(Connection(broker))
        self.client_id = self._client.connection.client_id
        if pool := find_pool():
            pool._size_limit, pool._knows_limit = self._client.connection.max_message_size, True
        dispatcher.add(self._client)

    def publish(self, topic: str, payload: Payload, qos: int = 1, retain: bool = False) -> Future[None]:
        if (pool := self._find_pool()) is None:
            raise PoolClosed("the pool is closed")
        self._has_published = True
        return pool._publish(topic, payload, qos, retain, self._client)

    def is_connected(self) -> bool:
        return self._client.is_alive

    def _busy_until(self) -> Future[None] | None:
        has_published, self._has_published = self._has_published, False
        return self._dispatcher.when_drained(self._client) if has_published else None

    def _close(self) -> None:
        self._dispatcher.remove(self._client)

    def _abandon(self) -> None:
        self._client.connection.socket.close()


class MqttPool(Pool[Publisher]):
    """A pool of MQTT clients. It uses as many as the load needs, and keeps the order within each topic.

    A message is sent again on another client if its own breaks, until `publish_timeout` has passed.
    `precision`, `zone_id` and `time_unit` apply to `publish_record`, which cannot ask the server.
    """

    def __init__(
        self,
        address: str,
        *,
        username: str | None = None,
        password: str | None = None,
        ssl: SslOption = None,
        protocol: str | int = "3.1.1",
        publish_timeout: float = 60,
        max_in_flight: int = 256,
        max_pending: int = 10_000,
        max_message_size: int | None = None,
        keepalive: int = 15,
        connect_timeout: float = 10,
        client_id_prefix: str = "iotpool",
        precision: str = "ms",
        zone_id: str | None = None,
        time_unit: str | None = None,
        min_size: int = 1,
        wait_timeout: float = 30,
        **pool_options: Any,
    ) -> None:
        tls = ssl_context(ssl)
        host, port = split_address(address, 1883 if tls is None else 8883)
        choice("precision", precision, "ms", "us", "ns")
        if password is not None and username is None:
            raise ValueError("a password needs a username")
        size_limit = LARGEST_PACKET if max_message_size is None else max_message_size
        broker = Broker(
            host=host,
            port=port,
            tls=tls,
            username=None if username is None else text("username", username),
            password=None if password is None else text("password", password),
            protocol=_PROTOCOLS[choice("protocol", str(protocol), *_PROTOCOLS)],
            client_id_prefix=text("client_id_prefix", client_id_prefix),
            keepalive=count("keepalive", keepalive, 1, 65535),
            connect_timeout=seconds("connect_timeout", connect_timeout, finite=True),
            max_in_flight=count("max_in_flight", max_in_flight, 1, 65535),
            max_message_size=count("max_message_size", size_limit, 1, LARGEST_PACKET),
        )
        self._max_record_size = max_message_size or IOTDB_MESSAGE_SIZE
        self._size_limit = broker.max_message_size
        self._knows_limit = (
            broker.protocol != MQTTProtocolVersion.MQTTv5
        )  # MQTT 5 announces one on connecting
        self._encoder = RowEncoder(TimeConverter(precision, zone_id, time_unit))
        self._outbox = Outbox(
            count("max_pending", max_pending, 1, 10**9),
            seconds("wait_timeout", wait_timeout, allow_zero=True),
            seconds("publish_timeout", publish_timeout),
        )
        self._dispatcher = Dispatcher(self, self._outbox)
        super().__init__(
            partial(Publisher, broker, self._dispatcher, weakref.ref(self)),
            close=Publisher._close,
            abandon=Publisher._abandon,
            check=Publisher.is_connected,
            check_after=0,
            is_clean=Publisher.is_connected,
            busy_until=Publisher._busy_until,
            min_size=min_size,
            wait_timeout=wait_timeout,
            **{"server_id": address, **pool_options},
        )
        at_exit(self, MqttPool._flush_at_exit)

    def publish(self, topic: str, payload: Payload, *, qos: int = 1, retain: bool = False) -> Future[None]:
        """The future completes when the broker acknowledges, or for QoS 0 when the message is written.

        Waits up to `wait_timeout` while `max_pending` messages have no outcome.
        """
        return self._publish(topic, payload, qos, retain, None)

    def publish_record(self, target: str, record: RowRecord, *, topic: str = "iotdb") -> Future[None]:
        """Publish a row as IoTDB's JSON at QoS 1, in one message with other rows that are waiting."""
        row = self._encoder.encode(target, record)
        limit = min(self._max_record_size, self._size_limit) - _header_size(topic)
        self._dispatcher.start()
        future = self._outbox.add_row(topic, row, limit, self._knows_limit, self)
        self._dispatcher.wake()
        return future

    def flush(self, timeout: float | None = None) -> None:
        """Wait for the messages published so far, by default until their deadlines.

        Raises `WriteError` with the `count` of those that lack an acknowledgement. It includes earlier
        failures whose futures nobody has looked at.
        """
        self._outbox.flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """`flush`, then fail whatever is left and disconnect."""
        self._outbox.refuse_dispatcher()
        if not self._outbox.close():
            return
        try:
            self.flush(timeout)
        finally:
            if self._outbox.pending:
                self._dispatcher.fail_all()
            super().close()
            self._dispatcher.stop()

    def stats(self) -> MqttStats:
        clients, outbox = super().stats(), self._outbox
        return MqttStats(
            **asdict(clients),
            busy=clients.in_use,
            in_flight=self._dispatcher.in_flight,
            pending=outbox.pending,
            acknowledged=outbox.acknowledged,
            failed=outbox.failed,
            resent=self._dispatcher.resent,
        )

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_dispatcher"):
            self._dispatcher.stop()

    def _publish(
        self, topic: str, payload: Payload, qos: int, retain: bool, client: Client | None
    ) -> Future[None]:
        if qos not in (0, 1, 2):
            raise DataError(f"qos must be 0, 1 or 2, not {qos!r}")
        data = payload if type(payload) is bytes else _payload_bytes(payload)
        if len(data) + _header_size(topic) > self._size_limit:
            raise DataError(f"the message exceeds the limit of {self._size_limit} bytes")
        future = PublishFuture()
        self._dispatcher.start()
        self._outbox.add(Message(topic, data, int(qos), bool(retain), self, [future], client, size=len(data)))
        self._dispatcher.wake()
        return future

    def _after_fork(self) -> None:
        super()._after_fork()
        self._outbox.reset()
        self._dispatcher.reset()

    def _flush_at_exit(self) -> None:
        try:
            if not self._outbox.is_closed:
                self.flush(EXIT_FLUSH_SECONDS)
        except WriteError as error:
            log.error("at exit, %s", error)


@lru_cache(maxsize=65536)
def _header_size(topic: str) -> int:
    """The bytes of a message beside its payload. Refuses a topic that cannot be published to."""
    if not isinstance(topic, str) or _NOT_IN_TOPICS.search(topic) or not 0 < len(topic.encode()) <= 65535:
        raise DataError(
            f"a topic is 1 to 65,535 bytes of text without +, # or control characters, not {topic!r:.80}"
        )
    return len(topic.encode()) + PACKET_OVERHEAD


def _payload_bytes(payload: Payload) -> bytes:
    if payload is None:
        return b""
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload)
    if isinstance(payload, str):
        return payload.encode()
    if isinstance(payload, Real):
        return str(payload).encode()
    raise TypeError(f"a payload is bytes, text or a number, not {type(payload).__name__}")
