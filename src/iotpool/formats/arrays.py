"""Small tools for Arrow arrays. None uses their ``to_numpy``, which loads pandas."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.columns.sort import distinct_rows
from iotpool.data.batch import Column
from iotpool.data.types import DataType

Array: TypeAlias = Any
"""A ``pyarrow.Array``; pyarrow ships no types."""
Mask: TypeAlias = NDArray[np.bool_]
Rows: TypeAlias = NDArray[np.intp]


def compute() -> Any:
    """``pyarrow.compute``, which is slow to load and which a plain file never needs."""
    import pyarrow.compute

    return pyarrow.compute


def to_arrow(values: NDArray[Any], present: Mask | None = None, arrow_type: Any = None) -> Array:
    arrow_type = arrow_type or pa.from_numpy_dtype(values.dtype)
    data = _bitmap(values) if values.dtype == np.bool_ else pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(arrow_type, len(values), [_bitmap(present), data])


def _bitmap(mask: Mask | None) -> Any:
    return None if mask is None else pa.py_buffer(np.packbits(mask, bitorder="little"))


def to_numpy(array: Array, dtype: Any) -> NDArray[Any]:
    """The values of an array of numbers or booleans. Those under nulls mean nothing."""
    if dtype is np.bool_:
        return to_numpy(array.cast(pa.uint8()), np.uint8).view(np.bool_)
    return np.frombuffer(array.buffers()[1] or b"", dtype, array.offset + len(array))[array.offset :]


def present(array: Array) -> Mask:
    if not array.null_count:
        return np.ones(len(array), np.bool_)
    bitmap = array.buffers()[0]
    if bitmap is None or pa.types.is_dictionary(array.type):  # The bitmap does not tell all.
        return to_numpy(array.is_valid(), np.bool_)
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(np.bool_)


def string_buffers(strings: Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """The offsets and bytes of a string array."""
    _, offsets, text = strings.buffers()
    end = strings.offset + len(strings) + 1
    return np.frombuffer(offsets, np.int32, end)[strings.offset :], np.frombuffer(text or b"\0", np.uint8)


def distinct(strings: Sequence[Array]) -> tuple[list[tuple[Any, ...]], NDArray[np.int32]]:
    """The distinct rows of some string arrays, as they appear, and each row's number among them."""
    columns = []
    for cells in strings:
        offsets, text = string_buffers(cells)
        columns.append(Column(DataType.STRING, text, cells.buffers()[0], cells.offset, offsets))
    numbers, first_rows = distinct_rows(columns)
    rows = first_rows.tolist()
    return list(zip(*(map(column.value, rows) for column in columns), strict=True)), numbers


def is_text(arrow_type: Any) -> bool:
    if pa.types.is_dictionary(arrow_type):
        return is_text(arrow_type.value_type)
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def as_text(cells: Array) -> Array:
    return cells if cells.type == pa.string() else cells.cast(pa.string())


def is_in(strings: Array, words: Sequence[str]) -> Mask:
    return to_numpy(compute().is_in(strings, pa.array(words, pa.string())), np.bool_).copy()


def without(array: Array, rows: Mask) -> Array:
    """The array with nulls in these rows."""
    return compute().if_else(to_arrow(rows), pa.scalar(None, array.type), array)


def one_array(column: Any) -> Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
