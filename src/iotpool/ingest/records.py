"""The short way for a lone record into series that are known."""

from functools import lru_cache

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


EncodedRecord = tuple[bytes, str, int, Columns, tuple[object, ...], tuple[str, ...]]
"""A record's request, target, tick and fields; its values, those of tags first; and the tags' names."""


def encode_record(
    target: str,
    record: RowRecord,
    time_converter: TimeConverter,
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
        if table:
            encoder, columns, tag_names = _table_encoder(
                entry.series, tuple(fields), tuple(tags or ()), tuple(attributes or ())
            )
            labels = [*(tags or {}).items(), *(attributes or {}).items()]
            values = (*[label_text(value, name) for name, value in labels], *fields.values())
        else:
            encoder, columns = _tree_encoder(entry.series, tuple(fields))
            values, tag_names = tuple(fields.values()), ()
        time, aligned = record.time, record.aligned if entry.aligned is None else entry.aligned
        request = encoder.encode(target, time_converter, time, values, aligned)
        return (request, target, time_converter.tick(time), columns, values, tag_names) if request else None
    except (DataError, TypeError, AttributeError):
        return None


def _columns(series: Series, names: tuple[str, ...]) -> Columns:
    return Columns(names, tuple(series.types.get(name, UNTYPED) for name in names))


@lru_cache(maxsize=4096)
def _tree_encoder(series: Series, fields: tuple[str, ...]) -> tuple[RecordEncoder, Columns]:
    columns = _columns(series, column_names(fields, table=False))
    return RecordEncoder(wire_names(columns.names, table=False), columns.types), columns


@lru_cache(maxsize=4096)
def _table_encoder(
    series: Series, fields: tuple[str, ...], tags: tuple[str, ...], attributes: tuple[str, ...]
) -> tuple[RecordEncoder, Columns, tuple[str, ...]]:
    """Also gives the fields and the tags' names as the server has them."""
    names = column_names((*tags, *attributes, *fields), table=True)
    labels = len(tags) + len(attributes)
    categories = _TAG * len(tags) + _ATTRIBUTE * len(attributes) + _FIELD * len(fields)
    columns = _columns(series, names[labels:])
    types = [*[DataType.STRING] * labels, *columns.types]
    return RecordEncoder(wire_names(names, table=True), types, categories), columns, names[: len(tags)]
