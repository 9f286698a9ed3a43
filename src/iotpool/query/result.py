"""A query's result, as rows, Arrow or pandas."""

import inspect
from collections.abc import Generator, Iterator
from functools import cached_property
from typing import Any, Self

from iotpool._core.rpc.vector import Vector
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError, Error, missing_extra
from iotpool.protocol.connection import closed_on_error
from iotpool.query.cursor import Pages
from iotpool.query.nano_datetime import NanoDatetime

Row = tuple[Any, ...]

_ROWS_WORTH_THREADS = 10_000


class Result:
    """Streams from the server, so it can be read once, in any one of its forms.

    It holds a session until its last page has arrived, or it is closed or dropped.
    """

    def __init__(self, pages: Pages, clock: TimeConverter) -> None:
        self.columns: list[str] = list(pages.names)
        self.types: list[DataType] = list(pages.types)
        self._pages = pages
        self._clock = clock
        self._unread = [pages]
        self._rows: Generator[Row, None, None] | None = None

    def __iter__(self) -> Iterator[Row]:
        """A loop that was left early can be taken up again."""
        if self._rows is None or inspect.getgeneratorstate(self._rows) == inspect.GEN_CLOSED:
            self._rows = _rows(self._unread, self._clock)
        return self._rows

    def rows(self, *, ticks: bool = False) -> Iterator[Row]:
        """Tuples. With `ticks`, times are integers in the server's precision, not datetimes."""
        return _rows(self._unread, None) if ticks else iter(self)

    def pages(self, *, ticks: bool = False) -> Iterator[list[Row]]:
        """The tuples of `rows`, as a list for each page."""
        return map(list, _row_pages(self._unread, None if ticks else self._clock))

    def batches(self) -> Iterator[Any]:
        """A `pyarrow.RecordBatch` for each page."""
        return _batches(self._unread, self.schema)

    def to_arrow(self) -> Any:
        import pyarrow as pa

        return pa.Table.from_batches(self.batches(), self.schema)

    def to_pandas(self) -> Any:
        """Integers and booleans get pandas' nullable dtypes, so nulls change neither type nor value."""
        try:
            import pandas as pd
        except ImportError as error:
            raise missing_extra("pandas", "to_pandas()") from error
        import pyarrow as pa

        nullable = {pa.int32(): pd.Int32Dtype(), pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
        table, has_twins = self.to_arrow(), len(set(self.columns)) < len(self.columns)
        if has_twins:  # SQL allows a name twice, and pyarrow picks dtypes by name.
            table = table.rename_columns([str(index) for index in range(len(self.columns))])
        frame = table.to_pandas(types_mapper=nullable.get, use_threads=table.num_rows > _ROWS_WORTH_THREADS)
        if has_twins:
            frame.columns = self.columns
        return frame

    @cached_property
    def schema(self) -> Any:
        """The `pyarrow.Schema` of every batch."""
        import pyarrow as pa

        arrow_types = {
            DataType.BOOLEAN: pa.bool_(),
            DataType.INT32: pa.int32(),
            DataType.INT64: pa.int64(),
            DataType.FLOAT: pa.float32(),
            DataType.DOUBLE: pa.float64(),
            DataType.TEXT: pa.string(),
            DataType.STRING: pa.string(),
            DataType.BLOB: pa.binary(),
            DataType.DATE: pa.date32(),
            DataType.TIMESTAMP: pa.timestamp(self._clock.precision, self._clock.zone),
        }
        return pa.schema(zip(self._pages.names, map(arrow_types.get, self._pages.types), strict=True))

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        import pyarrow as pa

        return pa.RecordBatchReader.from_batches(self.schema, self.batches()).__arrow_c_stream__(
            requested_schema
        )

    def close(self) -> None:
        """Ends the query on the server, and gives the session back."""
        self._pages.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        columns = ", ".join(
            f"{name} {kind.name}" for name, kind in zip(self.columns, self.types, strict=False)
        )
        return f"<Result: {columns}>"


# The readers hold no reference to their Result, so dropping it frees the session without the collector.
# They claim the pages at their first step, because some consumers open a stream only to see its schema.
def _claim(unread: list[Pages]) -> Pages:
    if not unread:
        raise Error("a result can be read only once; keep what it gave, or run the query again")
    return unread.pop()


def _rows(unread: list[Pages], clock: TimeConverter | None) -> Generator[Row, None, None]:
    for page in _row_pages(unread, clock):
        yield from page


def _row_pages(unread: list[Pages], clock: TimeConverter | None) -> Iterator[Iterator[Row]]:
    pages = _claim(unread)
    for page in pages:
        with closed_on_error(pages):
            columns = [_cells(vector, name, clock) for vector, name in zip(page, pages.names, strict=True)]
        yield zip(*columns, strict=True)


def _cells(vector: Vector, name: str, clock: TimeConverter | None) -> list[Any]:
    try:
        if clock is not None and vector.kind == DataType.TIMESTAMP:
            return vector.to_datetimes(clock.per_second, clock.zone, NanoDatetime.of)
        return vector.to_list()
    except OverflowError as error:
        raise DataError(f"{error}; read it with rows(ticks=True) or as Arrow", column=name) from error
    except ValueError as error:
        raise _unreadable(vector, name, error) from error


def _batches(unread: list[Pages], schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    def array(vector: Vector, name: str, kind: Any) -> Any:
        try:
            buffers = [None if data is None else pa.py_buffer(data) for data in vector.arrow_buffers()]
            column = pa.Array.from_buffers(kind, vector.rows, buffers, vector.null_count)
            if vector.kind in (DataType.TEXT, DataType.STRING):
                column.validate(full=True)  # The server stores any bytes as text.
        except ValueError as error:
            raise _unreadable(vector, name, error) from error
        return column

    pages, kinds = _claim(unread), schema.types
    for page in pages:
        with closed_on_error(pages):
            columns = list(map(array, page, pages.names, kinds))
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _unreadable(vector: Vector, name: str, error: ValueError) -> DataError:
    if vector.kind == DataType.DATE:
        return DataError(str(error), column=name)
    return DataError("the stored text is not UTF-8; the table dialect can CAST it AS BLOB", column=name)
