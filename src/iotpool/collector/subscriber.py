"""The connection to the broker: it subscribes, hands messages over, and acknowledges them when told to.

paho is driven from the collector's own thread, so that a message and its acknowledgement pass no queue.
"""

import io
import logging
import select
import socket
import ssl
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from time import monotonic
from typing import Any

from paho.mqtt.client import Client, ConnectFlags, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion, MessageType, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from iotpool.collector.options import Broker
from iotpool.errors import AuthError, ConnectError, Error
from iotpool.mqtt.transport import CHUNK, WOULD_BLOCK, Transport

log = logging.getLogger("iotpool.collector")

# So many unacknowledged messages may an MQTT 5 broker send.
_WINDOW = 1000
_PUBACK = bytes([MessageType.PUBACK, 2])
_FOREVER = 0xFFFFFFFF
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_UPKEEP_SECONDS = 0.5
_GOODBYE_SECONDS = 2.0
_UNUSED_FILTER = "iotpool/unused"
_PASSING_REFUSALS = ("Server unavailable", "Server busy", "Quota exceeded", "Connection rate exceeded")


def contents(message: MQTTMessage) -> tuple[str, bytes, bool]:
    """A message's topic and payload, and whether it is an old one that the broker had retained."""
    try:
        return message.topic, bytes(message.payload), message.retain
    except UnicodeDecodeError:  # No broker should pass such a topic on.
        return "", bytes(message.payload), message.retain


class Subscriber:
    """A session on a broker, which it connects to again and again.

    Without a ``client_id`` the session ends with the connection. ``old_filters`` are those that an earlier
    run subscribed to. A refusal raises if the broker has never let us subscribe, and else is only logged.
    """

    def __init__(
        self,
        broker: Broker,
        filters: Collection[str],
        client_id: str = "",
        old_filters: Collection[str] = (),
        on_subscribed: Callable[[], object] = lambda: None,
    ) -> None:
        self.is_subscribed = False
        #: Grows with each connection. A message can be acknowledged only on the one that brought it.
        self.connection = 0
        self._broker, self._filters, self._on_subscribed = broker, list(filters), on_subscribed
        self._dropped_filters = [each for each in old_filters if each not in filters]
        self._is_persistent, self._expects_session = bool(client_id), bool(old_filters)
        self._has_subscribed = self._is_open = False
        self._answered = 0
        self._messages: list[MQTTMessage] = []
        self._refusal: Error | None = None
        self._last_problem: str | None = None
        self._pause, self._next_attempt, self._next_upkeep = _FIRST_PAUSE, 0.0, 0.0
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._transport = Transport.to(broker.host, broker.tls)
        self._paho = self._new_client(client_id)

    def _new_client(self, client_id: str) -> Client:
        broker, version = self._broker, CallbackAPIVersion.VERSION2
        if broker.protocol == "5":
            paho = Client(version, client_id, protocol=MQTTProtocolVersion.MQTTv5, manual_ack=True)
        else:
            paho = Client(version, client_id, not client_id, reconnect_on_failure=False, manual_ack=True)
        if broker.username is not None:
            paho.username_pw_set(broker.username, broker.password)
        paho.tls_set_context(self._transport)
        paho.on_connect, paho.on_disconnect = self._on_connect, self._on_disconnect
        paho.on_subscribe, paho.on_unsubscribe = self._on_subscribe, self._on_unsubscribe
        paho.on_message = lambda _client, _data, message: self._messages.append(message)
        return paho

    def receive(
        self, timeout: float, *, may_connect: bool = True, may_read: bool = True
    ) -> list[MQTTMessage]:
        """The messages that have come. If there are none, waits for one, for `wake` or for the timeout."""
        paho, now = self._paho, monotonic()
        self._flush()
        if not self._is_open and may_connect:
            if now >= self._next_attempt:
                self._connect()
            timeout = min(timeout, max(self._next_attempt - now, 0))
        if now >= self._next_upkeep:
            self._next_upkeep = now + _UPKEEP_SECONDS
            if may_read:
                paho.loop_misc()
            else:  # paho would miss the answer to its ping and hang up. Any request keeps the link open.
                paho.unsubscribe(_UNUSED_FILTER)
        self._exchange(timeout, may_read)
        if self._refusal is not None:
            raise self._refusal
        messages, self._messages = self._messages, []
        return messages

    def _exchange(self, timeout: float, may_read: bool) -> None:
        """Sends what is waiting, waits for the broker or `wake`, and gives paho what has come."""
        self._flush()
        transport, poll = self._transport, select.poll()
        poll.register(self._woken, select.POLLIN)
        if self._is_open and may_read:
            poll.register(transport.socket, select.POLLIN | select.POLLOUT * transport.wants_to_write)
        for ready, _ in poll.poll(timeout * 1000):
            if ready == self._woken.fileno():
                self._woken.recv(4096)
            else:
                self._read()

    def _read(self) -> None:
        paho, transport = self._paho, self._transport
        try:
            data = transport.socket.recv(CHUNK)
        except WOULD_BLOCK:
            return
        except OSError:
            data = b""
        transport.incoming, transport.has_ended = io.BytesIO(data), not data
        position, read, size = transport.incoming.tell, paho.loop_read, len(data)
        while not read() and position() < size:
            pass

    def _flush(self) -> None:
        """Also closes the socket once paho is done with it."""
        if not self._is_open:
            return
        self._paho.loop_write()
        try:
            self._transport.flush()
        except OSError:
            self._transport.has_ended = True
            self._paho.loop_read()
        if self._paho.socket() is None:
            self._transport.socket.close()
            self._is_open = False

    def wake(self) -> None:
        """Ends the wait in `receive`. Any thread may call it."""
        with suppress(OSError):
            self._waker.send(b"\0")

    def acknowledge(self, messages: Iterable[MQTTMessage], connection: int) -> None:
        if connection != self.connection or not self._paho.is_connected():
            return
        # These are the bytes that paho's `ack` writes, at a tenth of the cost.
        self._paho.loop_write()
        self._transport.outgoing += b"".join(
            [_PUBACK + each.mid.to_bytes(2) for each in messages if each.qos]
        )
        self._flush()

    def close(self) -> None:
        """Disconnects, and leaves the session for the broker to keep."""
        if self._paho.is_connected():
            # Closing a socket with unread messages resets it, and the broker may then miss our last
            # acknowledgements. Its answer to this request shows that it has read them.
            deadline = monotonic() + _GOODBYE_SECONDS
            _, request = self._paho.unsubscribe(_UNUSED_FILTER)
            while self._paho.is_connected() and self._answered != request and monotonic() < deadline:
                self._exchange(0.1, True)
                self._messages.clear()
        self._paho.on_disconnect = None
        self._paho.disconnect()
        self._flush()
        self.is_subscribed = False
        self._woken.close()
        self._waker.close()

    def _connect(self) -> None:
        broker = self._broker
        options: dict[str, Any] = {}
        if broker.protocol == "5":
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = _FOREVER * self._is_persistent
            properties.ReceiveMaximum = _WINDOW
            options = {"clean_start": not self._is_persistent, "properties": properties}
        self.connection += 1
        try:
            self._paho.connect(broker.host, broker.port, broker.keepalive, **options)
        except ssl.SSLCertVerificationError as error:
            advice = "give the certificate that signed it with --broker-ca-file"
            self._refused(
                ConnectError(f"the broker {broker} is not trusted: {error.verify_message}; {advice}")
            )
        except OSError as error:
            self._note_problem(f"cannot connect to the broker {broker}: {error}")
        else:
            self._transport.socket.setblocking(False)
            self._is_open = True
        self._next_attempt = monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _note_problem(self, problem: str) -> None:
        if problem != self._last_problem:
            self._last_problem = problem
            log.warning("%s; trying again", problem)

    def _refused(self, error: Error) -> None:
        if self._has_subscribed:
            self._note_problem(str(error))
        else:
            self._refusal = error

    def _on_connect(self, paho: Client, _: Any, flags: ConnectFlags, reason: ReasonCode, __: Any) -> None:
        if str(reason) in _PASSING_REFUSALS:
            self._note_problem(f"the broker {self._broker} answers: {reason}")
        elif reason.is_failure:
            advice = "check the user, the password and --mqtt-version"
            self._refused(AuthError(f"the broker {self._broker} refuses the login: {reason}; {advice}"))
        else:
            if self._expects_session and not flags.session_present:
                log.warning("the broker has forgotten our session, and any messages that it kept for us")
            if self._dropped_filters:
                paho.unsubscribe(self._dropped_filters)
            paho.subscribe([(each, 1) for each in self._filters])

    def _on_subscribe(self, paho: Client, _: Any, __: int, grants: list[ReasonCode], ___: Any) -> None:
        for topic, grant in zip(self._filters, grants, strict=False):
            if grant.is_failure:
                self._refused(AuthError(f"the broker refuses the subscription to {topic!r}: {grant}"))
                paho.disconnect()
                return
            if grant.value == 0:
                log.warning("the broker grants only QoS 0 for %r, so its messages can be lost", topic)
        log.info("subscribed to %s at %s", ", ".join(self._filters), self._broker)
        self._on_subscribed()
        self.is_subscribed = self._has_subscribed = True
        self._expects_session = self._is_persistent
        self._dropped_filters, self._last_problem, self._pause = [], None, _FIRST_PAUSE

    def _on_unsubscribe(self, _: Client, __: Any, request: int, *___: Any) -> None:
        self._answered = request

    def _on_disconnect(self, _: Client, __: Any, ___: Any, reason: ReasonCode, ____: Any) -> None:
        if self.is_subscribed:
            self._note_problem(f"lost the broker {self._broker}: {reason}")
        elif self._last_problem is None and self._refusal is None:
            self._note_problem(
                f"the broker {self._broker} hangs up; does it want TLS or a client certificate?"
            )
        self.is_subscribed = False
