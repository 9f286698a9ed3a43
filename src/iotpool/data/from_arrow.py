"""Reads an Arrow array as a `Column`. Only this module of the package's data layer loads pyarrow."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.columns.time_converter import TimeConverter
from iotpool.data.columns import NATIVE_TYPES, read_numpy
from iotpool.data.types import DataType
from iotpool.errors import DataError

# By the types' ids, since a type hashes as its text, which is slow.
_NUMBERS: dict[int, np.dtype[Any]] = {
    pa.from_numpy_dtype(dtype).id: np.dtype(dtype)
    for dtype in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
}
_DATES: dict[Any, tuple[type, int]] = {pa.date32(): (np.int32, 1), pa.date64(): (np.int64, 86_400_000)}
_BYTES: dict[Any, tuple[DataType, type]] = {
    pa.string(): (DataType.STRING, np.int32),
    pa.large_string(): (DataType.STRING, np.int64),
    pa.binary(): (DataType.BLOB, np.int32),
    pa.large_binary(): (DataType.BLOB, np.int64),
}
# A DOUBLE holds these powers of ten exactly, and keeps any number of fewer digits than this.
_EXACT_POWERS, _SURE_DIGITS = 22, 10**15


def read_arrow(values: Any, time_converter: TimeConverter, dates_as_times: bool) -> Any:
    """A `Column`, or else Python objects. Buffers are read directly: ``to_numpy`` would load pandas."""
    array = _one_array(values)
    kind = array.type
    if kind.id in _NUMBERS:
        numbers = _items(array, _NUMBERS[kind.id])
        if numbers.dtype in NATIVE_TYPES:
            return Column(NATIVE_TYPES[numbers.dtype], numbers, *_validity(array))
        return read_numpy(_masked(numbers, array), time_converter, dates_as_times)
    if kind in _BYTES:
        return _bytes_column(array, array, None)
    if pa.types.is_timestamp(kind):
        counts = Column(DataType.INT64, _items(array, np.int64), *_validity(array))
        return time_converter.instants(counts, kind.unit, kind.tz is None)
    if pa.types.is_boolean(kind):
        return Column(DataType.BOOLEAN, _bits(array, 1), *_validity(array))
    if pa.types.is_null(kind):
        return Column.nulls(len(array))
    if kind in _DATES:
        storage, per_day = _DATES[kind]
        days = (_items(array, storage) // per_day).astype("M8[D]")
        return read_numpy(_masked(days, array), time_converter, dates_as_times)
    if pa.types.is_decimal(kind):
        return _decimals(array)
    if pa.types.is_dictionary(kind):
        entries = _with_offsets(array.dictionary)
        if entries.type in _BYTES and not entries.null_count:
            indices = _items(array, _NUMBERS[kind.index_type.id]).astype(np.int32, copy=False)
            return _bytes_column(array, entries, indices)
        return read_arrow(entries.take(array.indices), time_converter, dates_as_times)
    timed = pa.types.is_duration(kind) or pa.types.is_time(kind)
    remedy = "a number of seconds" if timed else "numbers, text or bytes, a column for each part"
    raise DataError(f"IoTDB has no type for {kind}; convert it to {remedy}")


def _decimals(array: Any) -> Any:
    """Whole decimals are INT64, and others DOUBLE if that shows the same digits."""
    kind = array.type
    word = np.int32 if kind.byte_width == 4 else np.int64
    count = max(1, kind.byte_width // 8)
    if len(array) and 0 <= kind.scale <= _EXACT_POWERS:
        words = np.frombuffer(array.buffers()[1], word, (array.offset + len(array)) * count)
        words = words.reshape(-1, count)[array.offset :]
        digits = words[:, 0].astype(np.int64)
        fits = (words[:, 1:] == (digits >> 63)[:, None]).all(axis=1)
        if kind.scale:
            fits &= (digits > -_SURE_DIGITS) & (digits < _SURE_DIGITS)
        if (fits | ~_bits(array, 0) if array.null_count else fits).all():
            if kind.scale:
                return Column(DataType.DOUBLE, digits / float(10**kind.scale), *_validity(array))
            return Column(DataType.INT64, digits, *_validity(array))
    return [cell if cell is None or kind.scale > 0 else int(cell) for cell in array.to_pylist()]


def _one_array(values: Any) -> Any:
    if not isinstance(values, (pa.Array, pa.ChunkedArray)):
        values = pa.chunked_array(values) if hasattr(values, "__arrow_c_stream__") else pa.array(values)
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else _joined(values)
    if isinstance(values, pa.NumericArray):
        return values
    if isinstance(values, pa.ExtensionArray):
        if values.type.extension_name not in ("arrow.json", "arrow.uuid"):
            raise DataError(f"IoTDB has no type for {values.type}; convert it to numbers, text or datetimes")
        values = values.storage
    if pa.types.is_run_end_encoded(values.type):
        from pyarrow.compute import run_end_decode

        values = run_end_decode(values)
    return _with_offsets(values)


def _joined(column: Any) -> Any:
    if pa.types.is_dictionary(column.type) and column.num_chunks:
        try:
            return column.combine_chunks()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            # Joined dictionaries can outgrow their indices, and Arrow joins none that holds a null.
            column = pa.chunked_array(
                [_with_offsets(part.dictionary).take(part.indices) for part in column.chunks]
            )
    # Joined text can outgrow 32-bit offsets.
    wide = {pa.string(): pa.large_string(), pa.binary(): pa.large_binary()}.get(column.type)
    return (column.cast(wide) if wide and column.nbytes >= 2**31 else column).combine_chunks()


def _with_offsets(array: Any) -> Any:
    if pa.types.is_string_view(array.type):
        return array.cast(pa.large_string())
    if pa.types.is_binary_view(array.type) or pa.types.is_fixed_size_binary(array.type):
        return array.cast(pa.large_binary())
    return array


def _items(array: Any, dtype: Any, extra: int = 0) -> NDArray[Any]:
    if not len(array):
        return np.zeros(extra, dtype)
    count = array.offset + len(array) + extra
    return np.frombuffer(array.buffers()[1], dtype, count)[array.offset :]


def _bits(array: Any, buffer: int) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(np.bool_)


def _validity(array: Any) -> tuple[Any, int]:
    return (array.buffers()[0], array.offset) if array.null_count else (None, 0)


def _masked(items: NDArray[Any], array: Any) -> NDArray[Any]:
    return np.ma.MaskedArray(items, ~_bits(array, 0)) if array.null_count else items


def _bytes_column(rows: Any, entries: Any, indices: NDArray[np.int32] | None) -> Column:
    data_type, offset_type = _BYTES[entries.type]
    offsets = _items(entries, offset_type, extra=1)
    return Column(data_type, entries.buffers()[2] or b"", *_validity(rows), offsets, indices)
