"""One MQTT connection. paho encodes and decodes the packets, and this module moves them.

paho gets buffers in place of a socket, for three reasons. It takes an MQTT 5 broker's refusal of a QoS 2
message for success. It has no way to send a ping on demand, which is how a QoS 0 message is confirmed. And
it makes four system calls a message, each of which may wait 5 ms for the GIL beside a busy thread.
"""

import io
import secrets
import ssl
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MessageType, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from iotpool.errors import AuthError, ConnectError, DataError, Error, ServerError
from iotpool.mqtt.outbox import Message, Outcomes
from iotpool.mqtt.transport import CHUNK, WOULD_BLOCK, Transport
from iotpool.pool.network import closed_on_error

LARGEST_PACKET = 268_435_455
PACKET_OVERHEAD = 10  # fixed header, topic length, packet id and empty properties
_PING = bytes([MessageType.PINGREQ, 0])
_REFUSED = 0x80  # and every higher reason code
_LOGIN_CODES = {0x86, 0x87, 0x8A, 0x8C}  # bad password, not authorized, banned, bad method
# MQTT 3.1.1 cannot announce a limit, and Mosquitto acknowledges and drops QoS 2 messages beyond this one.
_SAFE_QOS_2_WINDOW = 20


@dataclass(frozen=True)
class Broker:
    """Where and how to connect."""

    host: str
    port: int
    tls: ssl.SSLContext | None
    username: str | None
    password: str | None = field(repr=False)
    protocol: MQTTProtocolVersion
    client_id_prefix: str
    keepalive: int
    connect_timeout: float
    max_in_flight: int
    max_message_size: int


class Connection:
    """A logged-in client. Only the constructor blocks; after that it belongs to the dispatcher's thread.

    A message is in flight until the broker is known to have it: by its acknowledgement, or for QoS 0 by
    the answer to a later ping. Then it goes to `confirmed`. What its future should say goes to `outcomes`.
    It never reconnects: the pool replaces a broken one.
    """

    def __init__(self, broker: Broker, client_id: str | None = None) -> None:
        self.broker = broker
        self.client_id = client_id or broker.client_id_prefix + secrets.token_hex(8)
        self.outcomes: Outcomes = []
        self.confirmed: list[Message] = []
        self.in_flight = 0
        self.progress_at = self._heard_at = self._pinged_at = monotonic()
        self._unacknowledged: dict[int, Message] = {}  # by packet id
        self._unwritten: list[Message] = []  # of QoS 0
        self._unconfirmed: deque[tuple[int, Message]] = (
            deque()
        )  # of QoS 0, with the ping that will confirm it
        self._pings = self._pongs = 0
        self._received = bytearray()
        self._connack: tuple[ReasonCode, Any] | None = None
        self._close_reason = "the broker closed the connection"
        self._transport = Transport.to(broker.host, broker.tls)
        self._paho = self._make_client()
        limits = self._log_in()
        self._window = min(broker.max_in_flight, getattr(limits, "ReceiveMaximum", broker.max_in_flight))
        is_mqtt_5 = broker.protocol == MQTTProtocolVersion.MQTTv5
        self._qos_2_window = self._window if is_mqtt_5 else min(self._window, _SAFE_QOS_2_WINDOW)
        self.max_message_size: int = min(
            broker.max_message_size, getattr(limits, "MaximumPacketSize", LARGEST_PACKET)
        )
        # A broker that announces 0 needs no pings, but they still show us a dead connection.
        self._keepalive: int = getattr(limits, "ServerKeepAlive", 0) or broker.keepalive
        self._max_qos = getattr(limits, "MaximumQoS", 2)
        self._can_retain = getattr(limits, "RetainAvailable", True)

    def _make_client(self) -> Client:
        broker = self.broker
        paho = Client(
            CallbackAPIVersion.VERSION2, self.client_id, protocol=broker.protocol, reconnect_on_failure=False
        )
        paho.tls_set_context(self._transport)
        paho.connect_timeout = broker.connect_timeout
        paho.max_inflight_messages = 0  # `has_room` keeps the window
        paho.on_connect = self._on_connect
        paho.on_publish = self._on_publish
        paho.on_disconnect = self._on_disconnect
        if broker.username is not None:
            paho.username_pw_set(broker.username, broker.password)
        return paho

    def _log_in(self) -> Any:
        """Returns the limits that the broker announces."""
        broker = self.broker
        place = f"the MQTT broker at {broker.host}:{broker.port}"
        try:
            self._paho.connect(broker.host, broker.port, broker.keepalive)
            self.socket = self._transport.socket
            deadline = monotonic() + broker.connect_timeout
            with closed_on_error(self.socket):
                self.write()
                while self._connack is None:
                    self.socket.settimeout(max(deadline - monotonic(), 1e-6))
                    self.read()
        except OSError as error:
            if self._connack is None or not self._connack[0].is_failure:
                raise ConnectError(f"cannot connect to {place}: {error}") from error
        reason, limits = self._connack
        if reason.is_failure:
            self.socket.close()
            text = f"{place} refused the connection: {reason}"
            raise AuthError(text, code=reason.value) if reason.value in _LOGIN_CODES else ConnectError(text)
        self.socket.setblocking(False)
        return limits

    @property
    def wants_to_write(self) -> bool:
        return self._transport.wants_to_write

    def has_room(self, qos: int) -> bool:
        if len(self._transport.outgoing) >= CHUNK:
            return False
        return qos == 0 or len(self._unacknowledged) < (self._window if qos == 1 else self._qos_2_window)

    def refusal(self, message: Message) -> Error | None:
        """The error for a message beyond the limits that the broker announced, on which it would hang up."""
        if message.qos > self._max_qos:
            return ServerError(
                f"the broker takes no QoS above {self._max_qos}; publish with a lower qos", code=0x9B
            )
        if message.retain and not self._can_retain:
            return ServerError("the broker does not retain messages; publish without retain", code=0x9A)
        if len(message.payload) + len(message.topic.encode()) + PACKET_OVERHEAD > self.max_message_size:
            return DataError(f"the message exceeds the broker's limit of {self.max_message_size} bytes")
        return None

    def publish(self, message: Message) -> None:
        if not self.in_flight:
            self.progress_at = monotonic()
        self.in_flight += 1
        paho = self._paho
        if not message.qos:
            paho.on_publish = None  # It would report the message as written once it is in the buffer.
            paho.publish(message.topic, message.payload, 0, message.retain)
            paho.on_publish = self._on_publish
            self._unwritten.append(message)
            return
        while True:
            sent = paho.publish(message.topic, message.payload, message.qos, message.retain)
            if sent.rc != MQTTErrorCode.MQTT_ERR_QUEUE_SIZE:  # which means that the packet id is still taken
                self._unacknowledged[sent.mid] = message
                return

    def write(self) -> None:
        """Send as much as the socket takes."""
        if self._paho.want_write():
            self._paho.loop_write()
        if self._unconfirmed and self._pings == self._pongs:
            self._ping()
        self._transport.flush()
        if self._unwritten and not self.wants_to_write:
            written, self._unwritten = self._unwritten, []
            self.outcomes += [(message, None) for message in written]
            self._unconfirmed += [(self._pings + 1, message) for message in written]
            self.write()

    def read(self) -> None:
        try:
            data = self.socket.recv(CHUNK)
        except WOULD_BLOCK:
            return
        if not data:
            raise ConnectionError(self._close_reason)
        self._heard_at = monotonic()
        self._received += data
        packets = self._take_packets()
        self._transport.incoming = incoming = io.BytesIO(packets)
        while incoming.tell() < len(packets):
            if self._paho.loop_read() or self._paho.socket() is None:
                raise ConnectionError(self._close_reason)
        while self._unconfirmed and self._unconfirmed[0][0] <= self._pongs:
            self._confirm(self._unconfirmed.popleft()[1])

    def _take_packets(self) -> bytearray:
        """The whole packets received so far, for paho, with the two kinds that it mishandles seen to."""
        received, start = self._received, 0
        while bounds := _body_bounds(received, start):
            body, end = bounds
            if received[start] == MessageType.PINGRESP:
                self._pongs += 1
            elif received[start] == MessageType.PUBREC and end > body + 2 and received[body + 2] >= _REFUSED:
                # This ends the exchange, as a refusing PUBACK does. They differ in nothing but their type.
                received[start] = MessageType.PUBACK
            start = end
        packets, self._received = received[:start], received[start:]
        return packets

    def keep_alive(self) -> None:
        """Pings in time for the broker, and raises if that has gone silent."""
        now = monotonic()
        # On a slow line a ping queues behind the messages, whose acknowledgements are proof enough.
        if self._pings > self._pongs:
            if now - max(self._pinged_at, self._heard_at) > 1.5 * self._keepalive:
                raise TimeoutError(f"the broker has not answered for {now - self._heard_at:.0f} s")
        elif now - self._pinged_at > self._keepalive / 2:
            self._ping()

    def _ping(self) -> None:
        self._transport.outgoing += _PING
        self._pings += 1
        self._pinged_at = monotonic()

    def close(self) -> list[Message]:
        """Disconnects. Returns what was in flight, oldest first."""
        with suppress(OSError):
            self._paho.disconnect()
            self.write()
        self.socket.close()
        lost = [*self._unacknowledged.values(), *self._unwritten, *(entry[1] for entry in self._unconfirmed)]
        self.in_flight = 0
        return sorted(lost, key=lambda message: message.number)

    def _confirm(self, message: Message) -> None:
        self.in_flight -= 1
        self.progress_at = monotonic()
        self.confirmed.append(message)

    def _on_connect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, limits: Any) -> None:
        self._connack = reason, limits

    def _on_disconnect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        self._close_reason = f"the connection ended: {reason}"

    def _on_publish(self, _: Client, __: Any, mid: int, reason: ReasonCode, ___: Any) -> None:
        message = self._unacknowledged.pop(mid)
        error = None
        if reason.value >= _REFUSED:
            kind = AuthError if reason.value in _LOGIN_CODES else ServerError
            error = kind(f"the broker refused a message on {message.topic!r}: {reason}", code=reason.value)
        self.outcomes.append((message, error))
        self._confirm(message)


def _body_bounds(data: bytearray, start: int) -> tuple[int, int] | None:
    """Where the body of the packet at `start` begins and ends, or None if it is not all there yet."""
    length = 0
    for index, byte in enumerate(data[start + 1 : start + 5]):  # seven bits a byte, the lowest first
        length |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            body = start + 2 + index
            return (body, body + length) if body + length <= len(data) else None
    if len(data) >= start + 5:
        raise ConnectionError("the reply is not MQTT")
    return None
