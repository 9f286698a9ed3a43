"""Arrow tables and Polars frames as a `Frame`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool.data.time_column import Kind
from iotpool.errors import DataError
from iotpool.frame.inputs import Frame, kind_of_cells, sample
from iotpool.query.arrow import ARROW_ROLE

_SMALL = 2**16
_TEXTS_LOOKED_AT = 8
_UNNAMED_INDEX = "__index_level_"
# Polars exports the addresses of objects as if they were bytes, and these integers in a format of its own.
_NOT_IN_ARROW = frozenset({"Object", "Int128", "UInt128"})


@dataclass(slots=True)
class ArrowFrame(Frame):
    """An Arrow table."""

    table: Any = None

    @classmethod
    def of(cls, data: Any) -> "ArrowFrame":
        if isinstance(data, pa.RecordBatch):
            data = pa.Table.from_batches([data])
        elif not isinstance(data, pa.Table):
            _check_polars(data)
            data = open_stream(data).read_all()
        labels, levels = data.schema.names, 0
        # pandas leaves an unnamed index behind under a name of its own making.
        while levels < len(labels) and labels[-1 - levels].startswith(_UNNAMED_INDEX):
            levels += 1
            labels[-levels] = None
        return cls(labels, data.num_rows, levels, data)

    def joined(self, others: Sequence["ArrowFrame"]) -> "ArrowFrame":
        return self.of(pa.concat_tables([frame.table for frame in (self, *others)]))

    def can_join(self, other: Frame) -> bool:
        return isinstance(other, ArrowFrame) and bool(
            self.table.schema.equals(other.table.schema, check_metadata=True)
        )

    def column(self, index: int) -> Any:
        return self.table.column(index)

    def kind(self, index: int) -> Kind:
        return arrow_kind(self.table.column(index))

    def marked_roles(self) -> Mapping[str, str]:
        fields = [field for field in self.table.schema if field.metadata]
        return {field.name: field.metadata.get(ARROW_ROLE, b"").decode() for field in fields}

    def slice(self, start: int, stop: int) -> "ArrowFrame":
        table = self.table.slice(start, stop - start)
        return ArrowFrame(self.labels, table.num_rows, self.levels, table)

    def copy(self) -> "ArrowFrame":
        """Arrow and Polars wrap the numbers of a NumPy array without copying them."""
        columns = [
            pa.concat_arrays(column.chunks) if len(column) and pa.types.is_primitive(column.type) else column
            for column in self.table.itercolumns()
        ]
        return self.of(pa.Table.from_arrays(columns, schema=self.table.schema))

    def size(self) -> int:
        size: int = self.table.get_total_buffer_size()  # quick, but it counts all that a slice was cut from
        if size > _SMALL:
            size = sum(map(_size, self.table.itercolumns()))
        return max(size, 4 * self.rows * len(self.labels))  # Narrow numbers are widened.


def open_stream(data: Any) -> Any:
    if isinstance(data, pa.RecordBatchReader):
        return data
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise TypeError(f"this {type(data).__name__} is not a stream of Arrow tables: {error}") from error


def _check_polars(frame: Any) -> None:
    for name, dtype in zip(frame.columns, frame.dtypes, strict=True):
        if type(dtype).__name__ in _NOT_IN_ARROW:
            raise DataError(
                f"IoTDB has no type for {dtype}; convert it to Int64, Float64 or String", column=name
            )


def arrow_kind(column: Any) -> Kind:
    kind = column.type
    if pa.types.is_timestamp(kind):
        return Kind.DATETIME
    if pa.types.is_date(kind):
        return Kind.DATE
    if pa.types.is_integer(kind):
        return Kind.INTEGER
    is_text = getattr(kind, "value_type", kind) in (pa.string(), pa.large_string(), pa.string_view())
    return kind_of_cells(column[:_TEXTS_LOOKED_AT].to_pylist()) if is_text else Kind.OTHER


def _size(column: Any) -> int:
    """Dictionaries and the buffers of views are shared between slices, so each row counts its share."""
    if pa.types.is_dictionary(column.type):
        return 8 * len(column) + sum(
            chunk.dictionary.nbytes * len(chunk) // max(len(chunk), len(chunk.dictionary), 1)
            for chunk in column.chunks
        )
    if pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type):
        # A view begins with the length of its text.
        views = (
            np.frombuffer(chunk.buffers()[1], np.int32)[4 * chunk.offset :: 4][: len(chunk)]
            for chunk in column.chunks
            if len(chunk)
        )
        return 16 * len(column) + sum(int(sample(lengths).clip(0).mean() * len(lengths)) for lengths in views)
    return int(column.nbytes)
