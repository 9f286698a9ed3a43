"""Which client carries which topic. Only the dispatcher's thread uses this.

Order holds because a topic is in flight on one client at a time: given to another, it waits there until
all that it has in flight is confirmed.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from iotpool.mqtt.connection import Connection
from iotpool.mqtt.outbox import Message, Outbox

LOADED = 16  # messages in flight at which a client's topics are worth sharing with another
SUSPECT_LOSSES = 2  # a message that has been through this many broken connections travels alone


@dataclass(slots=True, eq=False)
class Topic:
    """A topic that has messages waiting or in flight."""

    name: str
    queue: deque[Message] = field(default_factory=deque)
    client: "Client | None" = None
    in_flight: int = 0
    sent_on: "Client | None" = None  # the client on which those are in flight
    last_qos: int = 0

    def may_send(self, message: Message) -> bool:
        # A broker may hold a QoS 2 message back until its handshake ends, and a lower QoS would overtake it.
        return not self.in_flight or (self.sent_on is self.client and (self.last_qos < 2 or message.qos == 2))


class Client:
    """A connection, and the topics that it has been given. Dicts serve as ordered sets."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.topics: dict[Topic, None] = {}
        self.ready: OrderedDict[Topic, None] = OrderedDict()  # those that may have something to send
        self.is_alive = True
        self.is_loaded = False
        self.is_alone = False  # it carries a message that may be breaking connections, and nothing else
        self.is_leaving = False  # it takes no more topics, and goes back to the pool once it is drained
        self.leased_messages: deque[Message] = deque()  # what a borrower published on it and still awaits
        self.give_back: Callable[[], object] | None = None


class Routing:
    """The queue of each topic, and the client that it is assigned to."""

    def __init__(self, outbox: Outbox) -> None:
        self.unassigned: dict[Topic, None] = {}
        self.resent = 0
        self._outbox = outbox
        self._topics: dict[str, Topic] = {}

    def enqueue(self, message: Message) -> Topic:
        topic = self._topics.get(message.topic)
        if topic is None:
            topic = self._topics[message.topic] = Topic(message.topic)
        topic.queue.append(message)
        (self.unassigned if topic.client is None else topic.client.ready)[topic] = None
        return topic

    def assign(self, topic: Topic, client: Client | None) -> None:
        self._unassign(topic)
        topic.client = client
        if client is not None:
            client.topics[topic] = None
        self._review(topic)

    def spread(self, clients: list[Client]) -> None:
        """Give unassigned topics a client, and move some from the busiest client to the least busy."""
        for topic in list(self.unassigned):
            self.assign(topic, min(clients, key=_load))
        busiest, least = max(clients, key=_load), min(clients, key=_load)
        if busiest.is_loaded:
            for topic in list(islice(busiest.topics, max(len(busiest.topics) - len(least.topics), 0) // 2)):
                self.assign(topic, least)

    def update_leased(self, client: Client) -> None:
        while client.leased_messages and client.leased_messages[0].is_done:
            client.leased_messages.popleft()
        # Its borrower waits for this message, and may hold every client that could carry it.
        if (
            client.leased_messages
            and (topic := self._topics.get(client.leased_messages[0].topic))
            and topic.client is None
        ):
            self.assign(topic, client)

    def evict(self, client: Client) -> None:
        for topic in list(client.topics):
            self.assign(topic, None)

    def feed(self, client: Client) -> None:
        """Send from the client's topics in turn until it is full."""
        connection, ready = client.connection, client.ready
        client.is_alone = client.is_alone and connection.in_flight > 0
        while ready:
            topic = next(iter(ready))
            if not topic.queue or not topic.may_send(message := topic.queue[0]):
                del ready[topic]  # until a message arrives or is confirmed
                self._forget_if_done(topic)
                continue
            if message.is_done:
                topic.queue.popleft()
            elif not self._has_room(client, message):
                break
            else:
                self._send(client, topic)
            ready.move_to_end(topic)
        client.is_loaded = bool(ready) or connection.in_flight >= LOADED

    def can_feed(self, client: Client) -> bool:
        topic = next(iter(client.ready), None)
        return topic is not None and (not topic.queue or self._has_room(client, topic.queue[0]))

    def confirm(self, message: Message) -> None:
        topic = self._topics[message.topic]
        topic.in_flight -= 1
        if not topic.in_flight:
            self._review(topic)

    def requeue(self, lost: list[Message]) -> None:
        """Put what a broken connection had in flight back at the head of its topics."""
        for message in reversed(lost):
            if not message.is_done:
                self._topics[message.topic].queue.appendleft(message)
            self.confirm(message)

    def drop_failed(self) -> None:
        """Forget failed messages that no client will come for."""
        for topic in list(self.unassigned):
            while topic.queue and topic.queue[0].is_done:
                topic.queue.popleft()
            self._review(topic)

    def _has_room(self, client: Client, message: Message) -> bool:
        if client.is_alone or (message.losses >= SUSPECT_LOSSES and client.connection.in_flight):
            return False
        return client.connection.has_room(message.qos)

    def _send(self, client: Client, topic: Topic) -> None:
        message = topic.queue.popleft()
        self._outbox.seal(message)
        if refusal := client.connection.refusal(message):
            client.connection.outcomes.append((message, refusal))
            return
        client.connection.publish(message)
        client.is_alone = message.losses >= SUSPECT_LOSSES
        self.resent += message.was_sent
        message.was_sent = True
        topic.in_flight += 1
        topic.sent_on, topic.last_qos = client, message.qos

    def _review(self, topic: Topic) -> None:
        if topic.queue:
            (self.unassigned if topic.client is None else topic.client.ready)[topic] = None
        else:
            self.unassigned.pop(topic, None)
            self._forget_if_done(topic)

    def _forget_if_done(self, topic: Topic) -> None:
        if not topic.queue and not topic.in_flight:
            self._unassign(topic)
            del self._topics[topic.name]

    def _unassign(self, topic: Topic) -> None:
        self.unassigned.pop(topic, None)
        if topic.client is not None:
            topic.client.topics.pop(topic, None)
            topic.client.ready.pop(topic, None)


def _load(client: Client) -> tuple[bool, int]:
    return client.is_loaded, len(client.topics)
