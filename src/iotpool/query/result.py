"""A query's result, as tuples, Arrow, pandas or Polars."""

import inspect
from collections.abc import Generator, Iterator, Mapping
from functools import cached_property
from typing import Any, Self

from iotpool._core.rpc.vector import Vector
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.errors import DataError, Error
from iotpool.pool.network import closed_on_error
from iotpool.query.cursor import Cursor
from iotpool.query.nano_datetime import NanoDatetime

Row = tuple[Any, ...]


class Result:
    """The rows of a query. They stream from the server, so they can be read once, in any one form.

    A result holds a session until its last page has arrived, or until it is closed or dropped.
    """

    def __init__(self, cursor: Cursor, time_converter: TimeConverter, roles: Mapping[str, str]) -> None:
        self.columns: list[str] = list(cursor.names)
        self.types: list[DataType] = list(cursor.types)
        self._cursor = cursor
        self._time_converter = time_converter
        self._roles = roles
        self._unread = [cursor]
        self._rows: Generator[Row, None, None] | None = None

    def __iter__(self) -> Iterator[Row]:
        """The rows as tuples. A second loop goes on where the first one stopped."""
        if self._rows is None or inspect.getgeneratorstate(self._rows) == inspect.GEN_CLOSED:
            self._rows = _rows(self._unread, self._time_converter)
        return self._rows

    def rows(self, *, ticks: bool = False) -> Iterator[Row]:
        """The rows as tuples. With ``ticks``, times are integers in the server's precision."""
        return _rows(self._unread, None) if ticks else iter(self)

    def pages(self, *, ticks: bool = False) -> Iterator[list[Row]]:
        """The tuples of `rows`, as a list for each page."""
        return map(list, _row_pages(self._unread, None if ticks else self._time_converter))

    def batches(self) -> Iterator[Any]:
        """A `pyarrow.RecordBatch` for each page."""
        return _batches(self._unread, self.schema)

    def to_arrow(self) -> Any:
        """All rows as a `pyarrow.Table`."""
        import pyarrow as pa

        return pa.Table.from_batches(self.batches(), self.schema)

    def to_pandas(self) -> Any:
        """All rows as a pandas frame, with nullable dtypes for integers and booleans."""
        from iotpool.query.arrow import to_pandas

        return to_pandas(self.to_arrow())

    def to_polars(self) -> Any:
        """All rows as a Polars frame."""
        from iotpool.query.arrow import to_polars

        return to_polars(self.to_arrow())

    @cached_property
    def schema(self) -> Any:
        """The `pyarrow.Schema` of every batch."""
        from iotpool.query.arrow import arrow_schema

        columns = zip(self._cursor.names, self._cursor.types, strict=True)
        return arrow_schema(columns, self._roles, self._time_converter)

    def __arrow_c_schema__(self) -> Any:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_batches(self.schema, self.batches())
        return reader.__arrow_c_stream__(requested_schema)

    def close(self) -> None:
        """Ends the query on the server, and gives the session back."""
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        columns = (f"{name} {kind.name}" for name, kind in zip(self.columns, self.types, strict=False))
        return f"<Result: {', '.join(columns)}>"


def decoded_pages(result: Result) -> Iterator[list[Vector]]:
    """A result's pages as they were decoded, for the parts of this package that do without Arrow."""
    return _claim(result._unread)


# The generators below hold no reference to their Result, so dropping it frees the session at once.
# They claim the cursor only at their first step, because some libraries open a stream just for its schema.
def _claim(unread: list[Cursor]) -> Cursor:
    if not unread:
        raise Error("a result can be read only once; keep the rows that it gave, or run the query again")
    return unread.pop()


def _rows(unread: list[Cursor], time_converter: TimeConverter | None) -> Generator[Row, None, None]:
    for page in _row_pages(unread, time_converter):
        yield from page


def _row_pages(unread: list[Cursor], time_converter: TimeConverter | None) -> Iterator[Iterator[Row]]:
    cursor = _claim(unread)
    for page in cursor:
        with closed_on_error(cursor):
            columns = [
                _values(vector, name, time_converter) for vector, name in zip(page, cursor.names, strict=True)
            ]
        yield zip(*columns, strict=True)


def _values(vector: Vector, name: str, time_converter: TimeConverter | None) -> list[Any]:
    try:
        if time_converter is not None and vector.kind == DataType.TIMESTAMP:
            return vector.to_datetimes(time_converter.per_second, time_converter.zone, NanoDatetime.of)
        return vector.to_list()
    except OverflowError as error:
        raise DataError(f"{error}; read it with rows(ticks=True) or as Arrow", column=name) from error
    except ValueError as error:
        raise _unreadable(vector, name, error) from error


def _batches(unread: list[Cursor], schema: Any) -> Iterator[Any]:
    import pyarrow as pa

    def array(vector: Vector, name: str, arrow_type: Any) -> Any:
        try:
            buffers = [None if data is None else pa.py_buffer(data) for data in vector.arrow_buffers()]
            column = pa.Array.from_buffers(arrow_type, vector.rows, buffers, vector.null_count)
            if vector.kind in (DataType.TEXT, DataType.STRING):
                column.validate(full=True)  # The server stores any bytes as text.
        except ValueError as error:
            raise _unreadable(vector, name, error) from error
        return column

    cursor, arrow_types = _claim(unread), schema.types
    for page in cursor:
        with closed_on_error(cursor):
            columns = list(map(array, page, cursor.names, arrow_types))
        yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _unreadable(vector: Vector, name: str, error: ValueError) -> DataError:
    if vector.kind == DataType.DATE:
        return DataError(str(error), column=name)
    return DataError(
        "the stored text is not UTF-8; in a table, select it with CAST(... AS BLOB)", column=name
    )
