"""Recognises the frames and streams that users give, and gives all kinds of frame one interface."""

import datetime
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from iotpool.data.time_column import Kind
from iotpool.errors import DataError

_SAMPLE = 256
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d\d:\d\d)")


@dataclass(slots=True)
class Frame(ABC):
    """Labelled columns that can be sliced without copying.

    The last ``levels`` columns stand for a pandas index. An unnamed level has the label None.
    """

    labels: Sequence[Hashable]
    rows: int
    levels: int = 0

    @property
    def first_level(self) -> int:
        return len(self.labels) - self.levels

    @abstractmethod
    def column(self, index: int) -> Any:
        """Values that `to_column` reads, or `Instants`."""

    @abstractmethod
    def kind(self, index: int) -> Kind: ...

    @abstractmethod
    def slice(self, start: int, stop: int) -> "Frame": ...

    @abstractmethod
    def size(self) -> int:
        """Roughly its bytes once converted."""

    def marked_roles(self) -> Mapping[str, str]:
        """``tag`` or ``attribute``, for the columns that a query has marked so."""
        return {}

    def copy(self) -> "Frame":
        """The same rows, in memory that their owner cannot fill again."""
        return self

    def can_join(self, other: "Frame") -> bool:
        """Whether the two are better converted as one, which would change no value or type."""
        return False

    def joined(self, others: Sequence[Self]) -> "Frame":
        raise NotImplementedError


@dataclass(slots=True)
class Instants:
    """NumPy datetimes that are known to be in UTC."""

    values: Any


@dataclass(slots=True)
class RecordsFrame(Frame):
    """A list of dicts, copied into a column of Python objects for each key. A missing key is a null."""

    arrays: Sequence[Any] = ()

    @classmethod
    def of(cls, records: Sequence[Any]) -> "RecordsFrame":
        arrays: dict[Hashable, Any] = {}
        for row, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise DataError(f"this is a {type(record).__name__}, in a list of dicts", row=row)
            for key, value in record.items():
                if key not in arrays:
                    arrays[key] = np.empty(len(records), np.object_)
                arrays[key][row] = value
        return cls(list(arrays), len(records), 0, list(arrays.values()))

    def column(self, index: int) -> Any:
        return self.arrays[index]

    def kind(self, index: int) -> Kind:
        return kind_of_cells(self.arrays[index])

    def slice(self, start: int, stop: int) -> "RecordsFrame":
        arrays = [array[start:stop] for array in self.arrays]
        return RecordsFrame(self.labels, min(stop, self.rows) - start, 0, arrays)

    def size(self) -> int:
        return 8 * self.rows * len(self.labels) + sum(map(text_size, self.arrays))


def as_frame(data: Any) -> Frame | None:
    """A frame that is in memory; None for anything else."""
    if _is_from(data, "pandas", "DataFrame", "Series"):
        from iotpool.frame.pandas import PandasFrame

        return PandasFrame.of(data)
    if _is_from(data, "pyarrow", "Table", "RecordBatch") or _is_from(data, "polars", "DataFrame"):
        from iotpool.frame.arrow import ArrowFrame

        return ArrowFrame.of(data)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return RecordsFrame.of(data)
    return None


def as_stream(data: Any) -> Iterator[Frame]:
    """The frames of a stream, which may be held after it has moved on."""
    may_refill = False
    if hasattr(data, "collect_batches"):  # Polars' LazyFrame
        parts = data.collect_batches()
    elif _is_from(data, "pyarrow.parquet", "ParquetFile"):
        # One reader of the whole file would keep all that it has read.
        parts = (
            part for group in range(data.num_row_groups) for part in data.iter_batches(row_groups=[group])
        )
    elif _is_from(data, "pyarrow.dataset", "Dataset"):
        parts = data.to_batches(batch_readahead=2, fragment_readahead=1)
    elif _is_from(data, "pyarrow.dataset", "Scanner"):
        parts = data.to_batches()
    elif hasattr(data, "__arrow_c_stream__"):
        from iotpool.frame.arrow import open_stream

        parts = open_stream(data)
    elif hasattr(data, "to_arrow_reader"):  # DuckDB's connection, after execute()
        parts = data.to_arrow_reader()
    elif hasattr(data, "__dask_graph__"):
        raise TypeError("write_frame does not take a Dask frame; use iotpool.dask.write_dask")
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes | Mapping | np.ndarray):
        parts, may_refill = data, not isinstance(data, Sequence)
    else:
        raise _not_a_frame(data)
    for part in parts:
        if (frame := as_frame(part)) is None:
            raise _not_a_frame(part)
        yield frame.copy() if may_refill else frame


def label_name(label: Hashable) -> str:
    """The name that a column's label gives its series."""
    if type(label) is str:
        return label
    if isinstance(label, tuple):
        return "_".join(filter(None, map(label_name, label)))
    if isinstance(label, bytes):
        raise DataError(f"the column label {label!r} is bytes; decode it")
    return str.__str__(label) if isinstance(label, str) else str(label)


def sample(values: Any) -> Any:
    return values[:: max(1, len(values) // _SAMPLE)]


def kind_of_cells(cells: Any) -> Kind:
    """Judges Python objects by the first date or text in a sample."""
    for cell in sample(cells):
        if isinstance(cell, str):
            return (
                Kind.ISO_TEXT
                if _ISO_TIME.match(cell)
                else Kind.PATH
                if cell.startswith("root.")
                else Kind.OTHER
            )
        if isinstance(cell, datetime.date | np.datetime64) and cell == cell:
            return Kind.DATETIME if isinstance(cell, datetime.datetime | np.datetime64) else Kind.DATE
    return Kind.OTHER


def text_size(cells: Any) -> int:
    """Roughly the bytes of text among Python objects."""
    some = sample(cells)
    return sum([len(cell) for cell in some if isinstance(cell, str | bytes)]) * len(cells) // len(some)


def _is_from(data: Any, module: str, *classes: str) -> bool:
    """Imports nothing, and bears with a module that another thread has only begun to import."""
    return any(isinstance(data, getattr(sys.modules.get(module), name, ())) for name in classes)


def _not_a_frame(data: object) -> TypeError:
    return TypeError(
        "need a pandas or Polars frame, an Arrow table or stream, a list of dicts, or an iterable of frames,"
        f" not {type(data).__name__}"
    )
