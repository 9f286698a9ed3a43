"""Records as the JSON that IoTDB's MQTT service reads.

That service acknowledges even what it discards, so whatever it would drop or alter is refused here.
"""

import json
from functools import lru_cache
from typing import NamedTuple

from iotpool._core.rpc.mqtt_payload import encode_row
from iotpool.data.names import column_names, declared_types, tree_node
from iotpool.data.rows import RowRecord
from iotpool.data.tags import TagOrder, refuse_attributes
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError

_MIDDLE, _END = b'],"values":[', b"]}"
_BRACKETS = 2  # around the objects of several devices
_INFERRED_TYPES = [
    (b'["X', DataType.BLOB),
    (b'["', DataType.TEXT),
    (b"[t", DataType.BOOLEAN),
    (b"[f", DataType.BOOLEAN),
]


class Row(NamedTuple):
    """An encoded record. `head` is the JSON up to its time, which rows of the same fields share."""

    device: str
    head: bytes
    time: bytes
    values: bytearray


class RowEncoder:
    """Checks and encodes records."""

    def __init__(self, time_converter: TimeConverter) -> None:
        self._time_converter = time_converter
        self._tag_order = TagOrder()

    def encode(self, target: str, record: RowRecord) -> Row:
        if not isinstance(record, RowRecord):
            raise TypeError(f"a record must be a RowRecord, not {type(record).__name__}")
        if record.attributes:
            refuse_attributes(record.attributes)
        time = self._time_converter.tick(record.time)
        names, values = encode_row(record.fields, self._time_converter)
        if not names:
            raise DataError("the record has no value to send: None and NaN are null")
        if record.types:
            _check_types(record, self._time_converter)
        device = self._tag_order.device(target, record.tags)
        return Row(device, _head(device, names), b"%d" % time, values)


class RowBatch:
    """The rows of one message: an object for each run of a device's rows that have the same fields."""

    def __init__(self) -> None:
        self.size = _BRACKETS
        self._runs: list[tuple[bytes, list[bytes], list[bytearray]]] = []
        self._latest: dict[str, tuple[bytes, list[bytes], list[bytearray]]] = {}

    def add(self, row: Row, limit: int) -> int:
        """The bytes that the row added, or 0 if they would exceed `limit`."""
        device, head, time, values = row
        run = self._latest.get(device)
        growth = len(time) + len(values) + 2
        if run is None or run[0] != head:
            growth += len(head) + len(_MIDDLE) + len(_END)
            if self.size + growth > limit:
                return 0
            run = head, [time], [values]
            self._runs += (run,)
            self._latest[device] = run
        elif self.size + growth > limit:
            return 0
        else:
            # Not append(): Ctrl-C can strike after a call, which would part a time from its values.
            _, times, rows = run
            times += (time,)
            rows += (values,)
        self.size += growth
        return growth

    def payload(self) -> bytes:
        objects = [
            head + b",".join(times) + _MIDDLE + b",".join(rows) + _END for head, times, rows in self._runs
        ]
        return objects[0] if len(objects) == 1 else b"[%s]" % b",".join(objects)


@lru_cache(maxsize=65536)
def _head(device: str, names: tuple[str, ...]) -> bytes:
    fields = {
        "device": device,
        "measurements": [tree_node(name) for name in column_names(names, table=False)],
    }
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":"))[:-1].encode() + b',"timestamps":['


def _check_types(record: RowRecord, time_converter: TimeConverter) -> None:
    """The server infers a new series' type from the text, so a declared type must be that one."""
    for name, wanted in (declared_types(record.types, table=False) or {}).items():
        names, values = encode_row({name: record.fields.get(name)}, time_converter)
        inferred = next(
            (kind for start, kind in _INFERRED_TYPES if values.startswith(start)), DataType.DOUBLE
        )
        if names and wanted != inferred:
            raise DataError(
                f"MQTT would create it as {inferred.name}; create the series by SQL and leave out types",
                column=name,
            )
