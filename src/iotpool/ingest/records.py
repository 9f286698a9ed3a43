"""The short way for a lone record into series that are known."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from iotpool._core.rpc.record import RecordEncoder
from iotpool.data.names import column_names, device_path, label_text, table_name
from iotpool.data.rows import RowRecord
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.protocol.tablets import wire_names
from iotpool.schema.cache import SchemaCache, Series
from iotpool.schema.silent_casts import Columns

_TAG, _FIELD, _ATTRIBUTE = b"\0", b"\1", b"\2"


class EncodedRecord(NamedTuple):
    """A record's request, and what it writes, under the names that the server has."""

    request: bytes
    target: str
    tick: int
    fields: Mapping[str, object]
    tags: Iterable[tuple[str, str | None]]
    columns: Columns


def encode_record(
    target: str,
    record: RowRecord,
    clock: TimeConverter,
    schema: SchemaCache,
    tag_order: TagOrder,
    table: bool,
) -> EncodedRecord | None:
    """None if the record must take the way of a batch, which also explains all errors."""
    if not isinstance(record, RowRecord):
        raise TypeError(f"need a RowRecord, not {type(record).__name__}")
    try:
        # Copies, so that names and values match even if another thread changes the mappings.
        fields = {**record.fields}
        tags = None if record.tags is None else {**record.tags}
        attributes = None if record.attributes is None else {**record.attributes}
        target = (
            table_name(target) if table else tag_order.device(target, tags) if tags else device_path(target)
        )
        entry = schema.live(target)
        if entry is None or (attributes and not table):
            return None
        tick, aligned = clock.tick(record.time), record.aligned if entry.aligned is None else entry.aligned
        tag_texts: Iterable[tuple[str, str | None]] = ()
        if table:
            tag_names = tuple(tags or ())
            encoder, names, columns = _table_encoder(
                entry.series, tuple(fields), tag_names, tuple(attributes or ())
            )
            labels = [
                label_text(value, name)
                for name, value in [*(tags or {}).items(), *(attributes or {}).items()]
            ]
            values = (*labels, *fields.values())
            tag_texts = zip(names, labels[: len(tag_names)], strict=False)
            fields = dict(zip(names[len(labels) :], fields.values(), strict=True))
        else:
            (encoder, columns), values = _tree_encoder(entry.series, tuple(fields)), tuple(fields.values())
        request = encoder.encode(target, clock, record.time, values, aligned)
    except (DataError, TypeError, AttributeError):
        return None
    return EncodedRecord(request, target, tick, fields, tag_texts, columns) if request else None


def _columns(series: Series, names: Iterable[str]) -> Columns:
    return tuple((name, series.types.get(name, UNTYPED)) for name in names)


@lru_cache(maxsize=4096)
def _tree_encoder(series: Series, fields: tuple[str, ...]) -> tuple[RecordEncoder, Columns]:
    names = column_names(fields, table=False)
    columns = _columns(series, names)
    return RecordEncoder(wire_names(names, table=False), [kind for _, kind in columns]), columns


@lru_cache(maxsize=4096)
def _table_encoder(
    series: Series, fields: tuple[str, ...], tags: tuple[str, ...], attributes: tuple[str, ...]
) -> tuple[RecordEncoder, tuple[str, ...], Columns]:
    """The encoder, all the names as the server has them, and the fields' types."""
    names = column_names((*tags, *attributes, *fields), table=True)
    labels = len(tags) + len(attributes)
    categories = _TAG * len(tags) + _ATTRIBUTE * len(attributes) + _FIELD * len(fields)
    columns = _columns(series, names[labels:])
    types = [*[DataType.STRING] * labels, *[kind for _, kind in columns]]
    return RecordEncoder(wire_names(names, table=True), types, categories), names, columns
