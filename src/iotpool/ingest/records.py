"""The short way for a lone record into series that are known."""

from functools import lru_cache

from iotpool._core.rpc.record import RecordEncoder
from iotpool.data.names import column_names, device_path, table_name
from iotpool.data.rows import RowRecord
from iotpool.data.tags import TagOrder, label_text
from iotpool.data.time import TimeConverter
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.protocol.tablets import wire_names
from iotpool.schema.cache import SchemaCache, Series

_TAG, _FIELD, _ATTRIBUTE = b"\0", b"\1", b"\2"


def encode_record(
    target: str,
    record: RowRecord,
    clock: TimeConverter,
    schema: SchemaCache,
    tag_order: TagOrder,
    table: bool,
) -> bytes | None:
    """The request, or None if the record must take the way of a batch, which also explains all errors."""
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
        if table:
            labels = [*(tags or {}).items(), *(attributes or {}).items()]
            encoder = _table_encoder(entry.series, tuple(fields), tuple(tags or ()), tuple(attributes or ()))
            values = (*[label_text(value, name) for name, value in labels], *fields.values())
        else:
            encoder, values = _tree_encoder(entry.series, tuple(fields)), tuple(fields.values())
        aligned = record.aligned if entry.aligned is None else entry.aligned
        return encoder.encode(target, clock, record.time, values, aligned)
    except (DataError, TypeError, AttributeError):
        return None


@lru_cache(maxsize=4096)
def _tree_encoder(series: Series, fields: tuple[str, ...]) -> RecordEncoder:
    names = column_names(fields, table=False)
    return RecordEncoder(wire_names(names, table=False), [series.types.get(name, UNTYPED) for name in names])


@lru_cache(maxsize=4096)
def _table_encoder(
    series: Series, fields: tuple[str, ...], tags: tuple[str, ...], attributes: tuple[str, ...]
) -> RecordEncoder:
    names = column_names((*tags, *attributes, *fields), table=True)
    categories = _TAG * len(tags) + _ATTRIBUTE * len(attributes) + _FIELD * len(fields)
    types: list[int] = [DataType.STRING] * (len(tags) + len(attributes))
    types += [series.types.get(name, UNTYPED) for name in names[len(types) :]]
    return RecordEncoder(wire_names(names, table=True), types, categories)
