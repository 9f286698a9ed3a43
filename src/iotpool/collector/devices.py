"""What the collector remembers of each device: its fields, and the last time of arrival that it was given."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from threading import Thread
from time import monotonic, time_ns

from iotpool.client import Client
from iotpool.collector.options import Limits
from iotpool.data.names import column_name, device_path, table_name
from iotpool.data.tags import label_text, tag_path
from iotpool.data.time import PER_SECOND
from iotpool.data.types import DataType
from iotpool.errors import DataError, Error

_LONGEST_NAME = 1000
_LOOKUP_PATIENCE = 1.0
_LOOKUP_PAUSE = 30.0

Tags = Mapping[str, str | None]


class Device:
    """A device of the tree, or the rows of a table that have the same tags."""

    __slots__ = ("arrival", "arrived_fields", "holds_text", "tags", "target", "topics")

    def __init__(self, target: str, tags: Tags | None) -> None:
        self.target, self.tags = target, tags
        #: For each field, the topic on which it first came.
        self.topics: dict[str, str] = {}
        #: Whether each field's series holds text. None if it seems to, but the server could not be asked.
        self.holds_text: dict[str, bool | None] = {}
        self.arrival = 0
        self.arrived_fields: Collection[str] = ()


class Devices:
    """The devices that messages have named, within the limits. ``client`` is None in a dry run."""

    def __init__(self, client: Client | None, limits: Limits, *, table: bool) -> None:
        self.table = table
        #: The latest time of arrival given to any row.
        self.last_arrival = self._first_arrival = 0
        self._client, self._limits = client, limits
        self._devices: dict[tuple[object, ...], Device] = {}
        self._columns: dict[str, set[str]] = {}
        self._series = 0
        self._next_lookup = 0.0

    def start_after(self, time: int) -> None:
        """Gives no time of arrival up to this one, since an earlier run may have used it."""
        self._first_arrival = time

    def get(self, target: str, tags: Mapping[str, object]) -> Device:
        """In the tree, each tag's value is a node below the target."""
        if self.table:
            table_name(target)
            labels = {column_name(name, table=True): label_text(tags[name], name) for name in tags}
            if len(labels) < len(tags):
                raise DataError("two tags differ only in their letter case; --rename one")
        else:
            target, labels = tag_path(device_path(target), tags, tags.values()), {}
        key = self._key(target, labels)
        if key not in self._devices:
            check_length("the device's name", target + "".join(filter(None, [*labels, *labels.values()])))
            if len(self._devices) >= self._limits.devices:
                raise _beyond("devices", self._limits.devices, "does a topic or a tag hold a time or an id?")
            self._devices[key] = Device(target, labels or None)
        return self._devices[key]

    def _key(self, target: str, tags: Tags) -> tuple[object, ...]:
        labels = sorted((name, value) for name, value in tags.items() if value is not None)
        return table_name(target) if self.table else target, *labels

    def topic_of(self, target: str, tags: Tags, name: str) -> str | None:
        """The topic of a field as the writer names it, if it has come since the start."""
        device = self._devices.get(self._key(target, tags))
        topics = device.topics.copy() if device else {}
        return topics.get(name) or next((topics[own] for own in topics if own.lower() == name), None)

    def add_field(self, device: Device, name: str, topic: str) -> None:
        """Raises `DataError` if the field cannot have this name, or is one too many."""
        check_length("the field's name", name)
        column = column_name(name, table=self.table)
        columns = self._columns.setdefault(device.target, set()) if self.table else device.topics
        if column not in columns and len(columns) >= self._limits.fields:
            raise _beyond("fields", self._limits.fields, "does a key hold a time or an id?")
        if self._series >= self._limits.series:
            raise _beyond("series", self._limits.series, "does a key hold a time or an id?")
        if isinstance(columns, set):
            columns.add(column)
        device.topics[name] = topic
        self._series += 1

    def arrival_time(self, device: Device, fields: Collection[str]) -> int:
        """Now in nanoseconds, or the next tick of the server at which these fields have no value yet."""
        server = self._client and self._client.executor.known_server
        tick = 10**9 // PER_SECOND[server.precision if server else "ms"]
        time = max(time_ns(), self._first_arrival + tick) // tick * tick
        if time > device.arrival:
            device.arrival, device.arrived_fields = time, tuple(fields)
        elif any(name in fields for name in device.arrived_fields):
            device.arrival, device.arrived_fields = device.arrival + tick, tuple(fields)
        else:
            device.arrived_fields = (*device.arrived_fields, *fields)
        self.last_arrival = max(self.last_arrival, device.arrival)
        return device.arrival

    def existing_type(self, device: Device, name: str) -> DataType | None:
        """The type of a series, if it exists. Raises `TimeoutError` if the server does not say so at once."""
        client = self._client
        if client is None:
            return None
        if monotonic() < self._next_lookup:
            raise TimeoutError
        answer: Future[int | None] = Future()
        column = column_name(name, table=self.table)

        def ask() -> None:
            try:
                if self.table:
                    series = client.schema.table(client.executor, table_name(device.target))
                else:
                    (series,) = client.schema.devices(client.executor, [device.target], [column])
                answer.set_result(series.types.get(column))
            except Error as error:
                answer.set_exception(TimeoutError(error))

        Thread(target=ask, name="iotpool-collector-lookup", daemon=True).start()
        self._next_lookup = monotonic() + _LOOKUP_PAUSE
        found = answer.result(_LOOKUP_PATIENCE)
        self._next_lookup = 0.0
        return None if found is None else DataType(found)


def check_length(what: str, name: str) -> None:
    """Names are remembered, so their length is limited as well as their number."""
    if len(name) > _LONGEST_NAME:
        raise DataError(f"{what} is longer than the limit of {_LONGEST_NAME:,} characters")


def _beyond(what: str, limit: int, question: str) -> DataError:
    return DataError(f"it would pass the limit of {limit:,} {what}; {question} If not, raise --max-{what}")
