"""The Arrow form of stored data, and its conversion to pandas and Polars."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError, missing_extra

# Where a column is marked as a "tag" or an "attribute", which `write_frame` then needs no option for.
ARROW_ROLE = b"iotpool.role"  # in the metadata of the column's field
PANDAS_ROLES = "iotpool.roles"  # in the frame's attrs, by the column's name

_ARROW_TYPES = {
    DataType.BOOLEAN: pa.bool_(),
    DataType.INT32: pa.int32(),
    DataType.INT64: pa.int64(),
    DataType.FLOAT: pa.float32(),
    DataType.DOUBLE: pa.float64(),
    DataType.TEXT: pa.string(),
    DataType.STRING: pa.string(),
    DataType.BLOB: pa.binary(),
    DataType.DATE: pa.date32(),
}
_MIN_ROWS_FOR_THREADS = 10_000


def arrow_schema(
    columns: Iterable[tuple[str, DataType]], roles: Mapping[str, str], time_converter: TimeConverter
) -> Any:
    """The schema of columns with these names and types. ``roles`` has the tags and attributes among them."""
    types = _ARROW_TYPES | {DataType.TIMESTAMP: pa.timestamp(time_converter.precision, time_converter.zone)}
    return pa.schema(
        pa.field(name, types[kind], metadata={ARROW_ROLE: roles[name]} if name in roles else None)
        for name, kind in columns
    )


def in_chunks(batches: Iterable[Any], size: int) -> Iterator[Any]:
    """Gathers record batches into tables of about ``size`` bytes."""
    chunk, chunk_size = [], 0
    for batch in batches:
        chunk.append(batch)
        chunk_size += batch.get_total_buffer_size()
        if chunk_size >= size:
            yield pa.Table.from_batches(chunk)
            chunk, chunk_size = [], 0
    if chunk:
        yield pa.Table.from_batches(chunk)


def to_pandas(table: Any) -> Any:
    """Integers and booleans get pandas' nullable dtypes, so that a null changes neither type nor value."""
    try:
        import pandas as pd
    except ImportError as error:
        raise missing_extra("pandas", "a pandas frame") from error

    nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    names, use_threads = table.column_names, table.num_rows > _MIN_ROWS_FOR_THREADS
    roles = {field.name: field.metadata[ARROW_ROLE].decode() for field in table.schema if field.metadata}
    table, unions = _without_unions(table)
    has_repeats = len(set(names)) < len(names)
    if has_repeats:  # SQL allows a name twice, but pyarrow picks dtypes by name.
        table = table.rename_columns([str(index) for index in range(len(names))])
    frame = table.to_pandas(types_mapper=nullable.get, use_threads=use_threads)
    if has_repeats:
        frame.columns = names
    for name, values in unions.items():
        frame[name] = pd.Series(values, dtype=object)
    if roles:
        frame.attrs[PANDAS_ROLES] = roles
    return frame


def to_polars(table: Any) -> Any:
    try:
        import polars as pl
    except ImportError as error:
        raise missing_extra("polars", "a Polars frame") from error

    require_distinct(table.column_names, "a Polars frame")
    for index, field in enumerate(table.schema):
        # Polars knows named zones, and offsets of whole hours. For any other, it gets the same times in UTC.
        if pa.types.is_timestamp(field.type) and ":" in field.type.tz and not field.type.tz.endswith(":00"):
            in_utc = table.column(index).cast(pa.timestamp(field.type.unit, "UTC"))
            table = table.set_column(index, field.name, in_utc)
    table, unions = _without_unions(table)
    objects = [pl.Series(name, values, pl.Object) for name, values in unions.items()]
    return pl.from_arrow(table, rechunk=False).with_columns(objects)


def _without_unions(table: Any) -> tuple[Any, dict[str, list[Any]]]:
    """The table with nulls for its unions, which neither library takes, and their values as objects."""
    unions = {}
    for index, field in enumerate(table.schema):
        if pa.types.is_union(field.type):
            unions[field.name] = table.column(index).to_pylist()
            table = table.set_column(index, field.name, pa.nulls(len(table)))
    return table, unions


def require_distinct(names: Iterable[str], container: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise DataError(
                f"{container} cannot hold two columns of one name; rename one with AS", column=name
            )
