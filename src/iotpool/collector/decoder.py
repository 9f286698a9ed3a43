"""Turns messages into rows, and what cannot become a row into rejects."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from iotpool.collector.devices import Device, Devices, Tags, check_length
from iotpool.collector.options import ARRIVAL, FIELD, Limits, Subscription
from iotpool.collector.payloads import TimeReader, read_json, read_text
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.names import tree_node
from iotpool.data.rows import RowRecord
from iotpool.data.types import DataType, Types, parse_type
from iotpool.errors import DataError
from iotpool.formats.cells import NullWords
from iotpool.formats.line_protocol import REASONS, read_points
from iotpool.formats.values import flattened, rows_in

TIME_KEYS = ("time", "timestamp", "ts")

_CACHED_TOPICS = 50_000
_CACHED_LAYOUTS = 256
_NUMBERS = frozenset({float, int, bool})
_TEXT_TYPES = (DataType.STRING, DataType.TEXT)
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_JSON_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{[]")

#: A device, a time in nanoseconds, the fields, the types for those that are new, and the topic.
Row = tuple[Device, int, dict[str, Any], Types | None, str]


@dataclass(frozen=True)
class Reject:
    """Values that cannot be stored, or else a payload that cannot be read. ``time`` is in nanoseconds."""

    topic: str | None
    reason: str
    payload: bytes | None = None
    target: str | None = None
    tags: Tags | None = None
    time: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)


def write_row(
    writer: RowAccumulator, row: Row, reject: Callable[[Reject], object], counts_nanoseconds: bool = True
) -> bool:
    """Writes a row, less the values that the writer refuses. False if none was left."""
    device, nanoseconds, fields, types, topic = row
    time = nanoseconds if counts_nanoseconds else np.datetime64(nanoseconds, "ns")
    while fields:
        try:
            if types is None:
                writer.write(device.target, time, fields, device.tags)
            else:
                writer.add_record(device.target, RowRecord(time, fields, tags=device.tags, types=types))
            return True
        except DataError as error:
            names = [error.column] if error.column in fields else list(fields)
            refused = {name: fields.pop(name) for name in names}
            reject(Reject(topic, str(error), None, device.target, device.tags, nanoseconds, refused))
    return False


class _Layout(NamedTuple):
    """What the keys of an object are for."""

    #: The keys under their new names, with None for those that are left out. None if all stay as they are.
    names: tuple[str | None, ...] | None
    time: tuple[str, ...]
    tags: dict[str, str]


class _Route:
    """One topic as one subscription sees it."""

    __slots__ = ("device", "field", "reader", "tags", "topic")

    def __init__(self, reader: "_Reader", topic: str, captured: dict[str, str]) -> None:
        self.reader, self.topic = reader, topic
        self.field = captured.pop(FIELD, None)
        self.tags = {**reader.subscription.tag, **captured}
        #: Where its objects go, once known, unless they have tags of their own.
        self.device: Device | None = None


class Decoder:
    """Reads the messages of all subscriptions. Rows go to ``on_row``, and rejects to ``on_reject``."""

    def __init__(
        self,
        subscriptions: Sequence[Subscription],
        devices: Devices,
        limits: Limits,
        on_row: Callable[[Row], object],
        on_reject: Callable[[Reject], object],
    ) -> None:
        self.devices, self.limits, self.on_row, self.on_reject = devices, limits, on_row, on_reject
        #: How many messages held nothing to store: no value, or a retained one without its time.
        self.skipped = 0
        self._readers = [_Reader(subscription, self) for subscription in subscriptions]
        self._routes = lru_cache(_CACHED_TOPICS)(self._find_routes)

    def decode(self, topic: str, payload: bytes, retained: bool) -> None:
        try:
            routes = self._routes(topic)
            if len(payload) > self.limits.message_bytes:
                raise DataError(
                    f"the payload has {len(payload):,} bytes, and the limit is {self.limits.message_bytes:,};"
                    " raise --max-message-size"
                )
        except DataError as error:
            self.on_reject(Reject(topic, str(error), payload))
            return
        for route in routes:
            try:
                route.reader.read(route, payload, retained)
            except Exception as error:  # Unacknowledged, the message would come again after each restart.
                self.on_reject(Reject(topic, _reason(error), payload))

    def _find_routes(self, topic: str) -> list[_Route]:
        check_length("the topic", topic)
        matches = ((reader, reader.pattern.match(topic)) for reader in self._readers)
        routes = [_Route(reader, topic, captured) for reader, captured in matches if captured is not None]
        if not routes:
            raise DataError("the topic fits no --topic pattern")
        return routes


class _Reader:
    """Reads payloads by the options of one subscription."""

    def __init__(self, subscription: Subscription, decoder: Decoder) -> None:
        self.subscription, self.pattern = subscription, subscription.pattern
        self._decoder, self._devices = decoder, decoder.devices
        self._format, self._types = subscription.format, subscription.types or None
        self._times, self._nulls = TimeReader(subscription), NullWords(subscription.null)
        self._null_numbers = {*self._nulls.numbers, *self._nulls.integers}
        time_keys = subscription.time or [
            spell(key) for key in TIME_KEYS for spell in (str, str.title, str.upper)
        ]
        self._time_keys = [*time_keys, *(old for old, new in subscription.rename.items() if new in time_keys)]
        self._layout = lru_cache(_CACHED_LAYOUTS)(self._find_layout)
        #: The last levels of the topics that have brought JSON or line protocol.
        self._structured_levels: set[str] = set()

    def read(self, route: _Route, payload: bytes, retained: bool) -> None:
        form = self._format
        if form == "auto" and (payload[:1] == b"{" or _JSON_START.match(payload)):
            form = "json"
        elif not payload.strip():  # An empty message clears a retained one.
            self._decoder.skipped += 1
            return
        if form == "json":
            self._read_json(route, read_json(payload, self._decoder.limits.depth), retained)
        elif form == "value" or not self._read_lines(route, payload, retained):
            self._read_value(route, payload.decode("utf-8-sig").strip(), retained)

    def _read_json(self, route: _Route, value: Any, retained: bool) -> None:
        if type(value) is dict:
            self._add_object(route, value, retained)
        elif type(value) is list and any(type(item) is dict for item in value):
            self._read_list(route, value, retained)
        else:
            self._add_fields(route, dict(flattened(value, self._field_name(route))), retained)

    def _read_list(self, route: _Route, items: list[Any], retained: bool) -> None:
        for item in items:
            try:
                if type(item) is not dict:
                    raise DataError("this item of the list is not an object")
                is_nested = any(isinstance(value, dict | list) for value in item.values())
                self._add_object(route, deepcopy(item) if is_nested else item.copy(), retained)
            except ValueError as error:
                self._decoder.on_reject(Reject(route.topic, _reason(error), json.dumps(item).encode()))

    def _read_lines(self, route: _Route, payload: bytes, retained: bool) -> bool:
        """False if the format is not known and this is not line protocol."""
        if self._format == "auto" and b"=" not in payload:
            return False
        points, faults = read_points(payload.decode("utf-8-sig").encode())
        if self._format == "auto" and not points and route.field is not None:
            return False
        if faults and not points:
            raise DataError(f"the payload is not line protocol: {REASONS[faults[0][1]]}")
        self._note_structure(route)
        self._decoder.skipped += not points
        for line, verdict in faults:
            self._decoder.on_reject(Reject(route.topic, REASONS[verdict], line))
        for line, measurement, tags, fields, time in points:
            try:
                self._add_point(route, measurement, tags, fields, time, retained)
            except DataError as error:
                self._decoder.on_reject(Reject(route.topic, str(error), line))
        return True

    def _read_value(self, route: _Route, text: str, retained: bool) -> None:
        if _CONTROL_CHARACTER.search(text):
            raise DataError("the payload is binary data, not text")
        name = self._field_name(route)
        if self._format == "auto" and route.field is None and name in self._structured_levels:
            raise DataError("the payload is not JSON or line protocol, unlike others on such topics")
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
        value = read_json(text.encode(), 0) if is_quoted else _BareText(text)
        self._add_fields(route, {name: value}, retained)

    def _field_name(self, route: _Route) -> str:
        return route.field or route.topic.rpartition("/")[2]

    def _note_structure(self, route: _Route) -> None:
        if len(self._structured_levels) < _CACHED_TOPICS:
            self._structured_levels.add(self._field_name(route))

    def _add_object(self, route: _Route, members: dict[str, Any], retained: bool) -> None:
        """The object is used up."""
        types = set(map(type, members.values()))
        if dict in types or list in types:
            rows = rows_in(members, self._time_keys)
            if len(rows) > 1:
                return self._read_list(route, rows, retained)
            (members,) = rows
        layout = self._layout(tuple(members))
        if layout.names is not None:
            members = _renamed(members, layout.names)
        if len(layout.time) == 1:
            time = members.pop(layout.time[0])
        else:
            time = " ".join([str(members.pop(key)) for key in layout.time]) or None
        device = None if layout.tags else route.device
        if device is None:
            self._note_structure(route)
            device = self._device(route, {name: members.pop(key) for name, key in layout.tags.items()})
        if route.field is not None:
            members = {route.field + f".{key}" * (key != "value"): value for key, value in members.items()}
        self._add_row(route, device, time, members, self._types, retained, types <= _NUMBERS)

    def _add_fields(self, route: _Route, fields: dict[str, Any], retained: bool) -> None:
        """Adds values that have no object around them, and so no time and no tags."""
        if (names := self._layout(tuple(fields)).names) is not None:
            fields = _renamed(fields, names)
        self._add_row(route, route.device or self._device(route, {}), None, fields, self._types, retained)

    def _add_point(
        self,
        route: _Route,
        measurement: str,
        tags: dict[str, Any],
        fields: dict[str, Any],
        time: int | None,
        retained: bool,
    ) -> None:
        subscription = self.subscription
        tags, fields = (_renamed(each, self._new_names(tuple(each))) for each in (tags, fields))
        tags |= {name: fields.pop(name) for name in subscription.tags if name in fields}
        target = measurement if self._devices.table else f"{subscription.target}.{tree_node(measurement)}"
        device = self._devices.get(target, self._in_order(route, tags))
        types = {name: DataType.INT64 for name, value in fields.items() if type(value) is int}
        for name, value in fields.items():
            if type(value) is str and name not in subscription.types:
                fields[name] = _MarkedText(value)
        time = None if subscription.time == (ARRIVAL,) else time
        self._add_row(route, device, time, fields, {**types, **subscription.types} or None, retained)

    def _new_names(self, keys: tuple[str, ...]) -> tuple[str | None, ...]:
        """What --rename and --exclude make of these keys. To exclude an object is to exclude all in it."""
        excluded = tuple(f"{name.lower()}." for name in self.subscription.exclude)
        renamed = (self.subscription.rename.get(key, key) for key in keys)
        return tuple(None if f"{name.lower()}.".startswith(excluded) else name for name in renamed)

    def _find_layout(self, keys: tuple[str, ...]) -> _Layout:
        subscription, names = self.subscription, self._new_names(keys)
        # Twice the limit leaves room for the time and the tags, and keeps the cache of layouts small.
        if len(names) - names.count(None) > 2 * self._decoder.limits.fields + 100:
            raise DataError(f"the message has {len(keys):,} values for one row; raise --max-fields")
        present = {name.lower(): name for name in names if name is not None}
        present |= {name: name for name in names if name is not None}

        def find(wanted: Sequence[str]) -> dict[str, str]:
            return {name: key for name in wanted if (key := present.get(name, present.get(name.lower())))}

        if not subscription.time:
            time = tuple(find(TIME_KEYS).values())[:1]
        else:
            time = () if subscription.time == (ARRIVAL,) else tuple(find(subscription.time).values())
            if 0 < len(time) < len(subscription.time):
                raise DataError(f"the message has only a part of --time {','.join(subscription.time)}")
        # A payload often repeats a tag of its topic, and in a table no field can have a tag's name.
        repeated = {*self.pattern.names, *subscription.tag} - {FIELD} if self._devices.table else ()
        return _Layout(None if names == keys else names, time, find([*subscription.tags, *repeated]))

    def _device(self, route: _Route, tags: dict[str, Any]) -> Device:
        subscription = self.subscription
        if subscription.target is None:
            raise DataError("only line protocol names its own table; say where this goes with --to TABLE")
        device = self._devices.get(subscription.target, self._in_order(route, tags))
        if not tags:
            route.device = device
        return device

    def _in_order(self, route: _Route, own_tags: dict[str, Any]) -> dict[str, Any]:
        """The tags of --tag, the topic and the payload. Those that --tags lists come last, in its order."""
        for name in own_tags.keys() & route.tags.keys():
            if str(own_tags[name]) != route.tags[name]:
                raise DataError(
                    f"{name!r} is {route.tags[name]!r} by the topic or --tag, but not in the payload;"
                    " --exclude or --rename the payload's"
                )
        tags, listed = route.tags | own_tags, self.subscription.tags
        unlisted = {name: value for name, value in tags.items() if name not in listed}
        return unlisted | {name: tags.get(name) for name in listed}

    def _add_row(
        self,
        route: _Route,
        device: Device,
        time: Any,
        fields: dict[str, Any],
        types: Types | None,
        retained: bool,
        all_numbers: bool = False,
    ) -> None:
        if time is not None:
            time = self._times.read(time)
        elif retained:  # Nobody can tell how old it is.
            self._decoder.skipped += 1
            return
        elif self.subscription.is_shared and self.subscription.time != (ARRIVAL,):
            raise DataError(
                "the message has no time, and collectors that share a feed could give two messages the same"
                " one; send a time, or accept that risk with --time arrival"
            )
        refused: dict[str, dict[str, Any]] = {}
        is_known = fields.keys() <= device.topics.keys() and None not in device.holds_text.values()
        if not (all_numbers and is_known) or self._null_numbers:
            fields = self._clean(route, device, fields, refused)
        if time is None:
            time = self._devices.arrival_time(device, fields)
        for reason, values in refused.items():
            self._decoder.on_reject(
                Reject(route.topic, reason, None, device.target, device.tags, time, values)
            )
        if fields:
            self._decoder.on_row((device, time, fields, types, route.topic))
        elif not refused:
            self._decoder.skipped += 1

    def _clean(
        self, route: _Route, device: Device, fields: dict[str, Any], refused: dict[str, dict[str, Any]]
    ) -> dict[str, Any]:
        """The values to store, with text read and missing values left out. Adds the others to ``refused``."""
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            is_new = name not in device.topics
            if is_new:
                try:
                    self._devices.add_field(device, name, route.topic)
                except DataError as error:
                    refused.setdefault(error.args[0], {})[name] = value
                    continue
            if isinstance(value, str):
                value = self._read_text(device, name, value, is_new)
            elif device.holds_text.get(name) is None:
                device.holds_text[name] = False
            if value is not None and (type(value) is bool or value not in self._null_numbers):
                kept[name] = value
        return kept

    def _read_text(self, device: Device, name: str, text: str, is_new: bool) -> Any:
        """Text stays text in a series of text. In any other it is read as a number, a boolean or missing."""
        if text in self._nulls.words:
            return None
        if type(text) is _MarkedText:
            return str(text)
        holds_text = device.holds_text.get(name)
        if holds_text:
            return str(text)
        value = read_text(str(text), self._nulls)
        seems_text = name in device.holds_text
        if holds_text is None and (value is not None or is_new or seems_text):
            # For a new series, JSON's quotes say that it is text.
            is_quoted = type(text) is not _BareText
            guess = (seems_text or None) if value is None else (is_quoted or isinstance(value, str))
            holds_text = self._holds_text(device, name, guess)
        return str(text) if holds_text else value

    def _holds_text(self, device: Device, name: str, guess: bool | None) -> bool | None:
        """An existing series decides, then --type, and then the guess. Remembers what is certain."""
        kind, is_certain = None, True
        try:
            kind = self._devices.existing_type(device, name)
        except TimeoutError:
            is_certain = False
        if kind is None and name in self.subscription.types:
            kind = parse_type(self.subscription.types[name], name)
        holds_text = guess if kind is None else kind in _TEXT_TYPES
        if holds_text or (is_certain and holds_text is not None):
            device.holds_text[name] = holds_text if is_certain else None
        else:
            device.holds_text.pop(name, None)
        return holds_text


class _BareText(str):
    """A whole payload, of which nothing says whether it is text or a number."""


class _MarkedText(str):
    """A string of line protocol, which is text whatever it looks like."""


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return "the payload is not valid UTF-8 text"
    return str(error) if isinstance(error, ValueError) else f"iotpool itself failed: {error!r}"


def _renamed(members: dict[str, Any], names: Sequence[str | None]) -> dict[str, Any]:
    pairs = [(name, value) for name, value in zip(names, members.values(), strict=True) if name is not None]
    renamed = dict(pairs)
    if len(renamed) < len(pairs):
        raise DataError("--rename gives a key the name of another key")
    return renamed
