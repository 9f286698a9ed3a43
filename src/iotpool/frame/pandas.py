"""pandas frames as a `Frame`. NumPy memory is read where it lies: Arrow is slow to start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from iotpool.data.time_column import Kind
from iotpool.errors import DataError
from iotpool.frame.inputs import Frame, Instants, kind_of_cells, text_size

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
# Joining copies. It pays for frames that would each make a small request.
_JOINED_CELLS = 50_000


@dataclass(slots=True)
class PandasFrame(Frame):
    """A pandas frame, and the array of each column."""

    frame: Any = None
    arrays: Sequence[Any] = ()

    @classmethod
    def of(cls, frame: Any) -> "PandasFrame":
        if isinstance(frame, pd.Series):
            if frame.name is None:
                raise DataError("the series has no name to store it under; give it one with rename()")
            frame = frame.to_frame()
        index = frame.index
        arrays = [column.array for _, column in frame.items()]
        return cls([*_labels(frame.columns), *index.names], len(index), index.nlevels, frame, arrays)

    def joined(self, others: Sequence["PandasFrame"]) -> "PandasFrame":
        frame = pd.concat([part.frame for part in (self, *others)])
        frame.attrs = self.frame.attrs
        return self.of(frame)

    def can_join(self, other: Frame) -> bool:
        return (
            isinstance(other, PandasFrame)
            and max(self.rows, other.rows) * len(self.labels) <= _JOINED_CELLS
            and self.levels == other.levels == 1
            and self.labels == other.labels
            and self.marked_roles() == other.marked_roles()
            and self.frame.index.dtype == other.frame.index.dtype
            and all(one.dtype == two.dtype for one, two in zip(self.arrays, other.arrays, strict=True))
        )

    def column(self, index: int) -> Any:
        array = self.arrays[index] if index < len(self.arrays) else self._level(index)
        return array if type(array) is np.ndarray else _readable(array)

    def kind(self, index: int) -> Kind:
        if index < len(self.arrays):
            return _kind(self.arrays[index])
        return Kind.INTEGER if isinstance(self.frame.index, pd.RangeIndex) else _kind(self._level(index))

    def marked_roles(self) -> Mapping[str, str]:
        if not self.frame.attrs:
            return {}
        from iotpool.query.arrow import PANDAS_ROLES

        return self.frame.attrs.get(PANDAS_ROLES) or {}

    def slice(self, start: int, stop: int) -> "PandasFrame":
        return self.of(self.frame.iloc[start:stop])

    def copy(self) -> "PandasFrame":
        frame = self.frame.copy()
        frame.index = frame.index.copy(deep=True)
        return self.of(frame)

    def size(self) -> int:
        texts = [array for array in self.arrays if array.dtype.kind not in "biufM"] if self.rows else ()
        return 8 * self.rows * len(self.labels) + sum(map(_text_size, texts))

    def _level(self, index: int) -> Any:
        level = index - len(self.arrays)
        if self.levels == 1:
            return self.frame.index.array
        codes, values = self.frame.index.codes[level], self.frame.index.levels[level]
        # As categories, pandas would refuse a null, and swap a categorical level for all its own categories.
        if isinstance(values, pd.CategoricalIndex) or values.hasnans:
            return values.array.take(codes, allow_fill=True)
        return pd.Categorical.from_codes(codes, values)


def _labels(columns: Any) -> Any:
    if isinstance(columns.dtype, pd.StringDtype) and columns.dtype.storage == "pyarrow":
        texts = columns.array.__arrow_array__()
        if not texts.null_count:
            return texts.to_pylist()  # pandas' own way takes a tenth of a small write
    return columns.tolist()


def _readable(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, pd.arrays.DatetimeArray):
        moments = array.asi8.view(f"M8[{array.unit}]")
        return moments if array.tz is None else Instants(moments)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return array.__arrow_array__()
    if isinstance(array, _MASKED):
        return np.ma.MaskedArray(array.to_numpy(array.dtype.numpy_dtype, na_value=0), array.isna())
    if isinstance(array, pd.Categorical):
        return _categories(array)
    if isinstance(array, pd.arrays.SparseArray | pd.arrays.NumpyExtensionArray | pd.arrays.TimedeltaArray):
        return _densified(array)
    remedy = (
        "datetimes with to_timestamp()" if isinstance(array, pd.arrays.PeriodArray) else "numbers or text"
    )
    raise DataError(f"IoTDB has no type for {array.dtype}; convert it to {remedy}")


def _densified(array: Any) -> Any:
    if not isinstance(array, pd.arrays.SparseArray) or array.sp_values.dtype.kind not in "iubf":
        return np.asarray(array)
    # pandas would pick a dtype that suits the fill value too, and turn integers into floats.
    is_null = pd.isna(array.fill_value)
    dense = np.ma.MaskedArray(
        np.full(len(array), 0 if is_null else array.fill_value, array.sp_values.dtype), is_null
    )
    dense[array.sp_index.indices] = array.sp_values
    return dense


def _categories(array: Any) -> Any:
    categories = array.categories
    if categories.inferred_type != "string":
        if categories.dtype.kind in "iub" and isinstance(categories.dtype, np.dtype) and len(categories):
            return np.ma.MaskedArray(categories.to_numpy()[array.codes], array.codes < 0)
        return _readable(categories.array.take(array.codes, allow_fill=True))
    import pyarrow as pa

    codes = pa.array(array.codes, mask=array.codes < 0)
    try:
        texts = pa.array(categories.array, pa.large_string())
    except UnicodeEncodeError:
        return np.asarray(array)  # The row is named, if one has that category.
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return pa.DictionaryArray.from_arrays(codes, texts, safe=False)


def _kind(array: Any) -> Kind:
    if isinstance(array, pd.Categorical):
        return _kind(array.categories.array)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        from iotpool.frame.arrow import arrow_kind

        return arrow_kind(array.__arrow_array__())
    if array.dtype.kind in "Miu":
        return Kind.DATETIME if array.dtype.kind == "M" else Kind.INTEGER
    return kind_of_cells(array) if array.dtype.kind == "O" else Kind.OTHER


def _text_size(array: Any) -> int:
    """What a column takes beyond eight bytes a cell."""
    if isinstance(array, pd.Categorical):
        return 0
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return max(0, int(array.nbytes) - 8 * len(array))
    return text_size(array)
