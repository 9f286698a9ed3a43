"""Parquet and Arrow files, whose columns have their own types."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool.formats.arrays import Array, Rows, as_text, compute, is_text, present, to_arrow, to_numpy
from iotpool.formats.input import Input
from iotpool.formats.source import CELLS_PER_PIECE, Block, Fault, Line, Piece, Source, csv_line

_PIECE_BYTES = 16 << 20
# Text that shares its beginning with the previous value has no size that the file would tell.
_ROWS_OF_DELTA_TEXT = 1024
# A pandas Period is a count of such units since 1970, as NumPy spells them.
_PERIOD_UNITS = {
    "Y-DEC": "Y",
    "A-DEC": "Y",
    "Q-DEC": "3M",
    "H": "h",
    "T": "m",
    "min": "m",
    "S": "s",
    "L": "ms",
}
_PERIOD_UNITS |= {unit: unit for unit in ("M", "D", "h", "s", "ms", "us")}


class ColumnarSource(Source):
    """A Parquet file, an Arrow file or an Arrow stream, as ``kind`` says."""

    declares_types = True

    def __init__(self, file: Input, path: Path, kind: str) -> None:
        self.input, self._path, self._kind = file, path, kind
        with file.reading(), pa.OSFile(str(path)) as opened:
            schema = _parquet(opened).schema_arrow if kind == "Parquet" else self._ipc_reader(opened).schema
        self.names = self.checked_names(schema.names)
        self._rows_per_piece = max(CELLS_PER_PIECE // max(len(self.names), 1), 256)

    def describe(self) -> str:
        return self._kind

    def pieces(self) -> Iterator[Piece]:
        first_row = 1
        with self.input.reading():
            for batch, share in self._parquet_batches() if self._kind == "Parquet" else self._ipc_batches():
                batch.validate(full=self._kind != "Parquet")  # Arrow's offsets come as the file has them.
                rows = min(self._rows_per_piece, _PIECE_BYTES // (_widest_row(batch) + 1) + 1)
                for start in range(0, batch.num_rows, rows):
                    part = batch.slice(start, rows)
                    yield _BatchPiece(self, part, first_row, int(share * self.input.size))
                    first_row += part.num_rows

    def _parquet_batches(self) -> Iterator[tuple[Any, float]]:
        """Each batch, and the share of the file that has been read."""
        with ExitStack() as stack:
            plain = stack.enter_context(_parquet(self._path))
            metadata, columns = plain.metadata, list(plain.schema)
            groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            rows = min(self._rows_per_piece, _PIECE_BYTES // (row_bytes + 1) + 1)
            # Text stays a dictionary until it is cut into pieces, since a long value may fill every row.
            texts = []
            for place, column in enumerate(columns):
                if column.physical_type == "BYTE_ARRAY" and column.path in plain.schema_arrow.names:
                    if any("DELTA" in "".join(group.column(place).encodings) for group in groups):
                        rows = min(rows, _ROWS_OF_DELTA_TEXT)
                    else:
                        texts.append(column.path)
            file = stack.enter_context(
                _parquet(self._path, read_dictionary=texts, coerce_int96_timestamp_unit="us")
            )
            int96 = [
                each.path for each in columns if each.physical_type == "INT96" and each.path in self.names
            ]
            in_nanoseconds = plain.iter_batches(rows, columns=int96, use_threads=False)
            done, fine = 0, None
            for batch in file.iter_batches(rows, use_threads=False):
                # The two readers may end their batches at different rows.
                while int96 and (fine is None or fine.num_rows < batch.num_rows):
                    fine = pa.concat_batches(
                        [each for each in (fine, next(in_nanoseconds)) if each is not None]
                    )
                for name in int96:
                    assert fine is not None
                    moments = _int96_moments(batch[name], fine[name][: batch.num_rows])
                    batch = batch.set_column(batch.schema.get_field_index(name), name, moments)
                done, fine = done + batch.num_rows, fine and fine.slice(batch.num_rows)
                yield batch, done / max(metadata.num_rows, 1)

    def _ipc_reader(self, file: Any) -> Any:
        return pa.ipc.open_file(file) if self._kind == "Arrow" else pa.ipc.open_stream(file)

    def _ipc_batches(self) -> Iterator[tuple[Any, float]]:
        with pa.OSFile(str(self._path)) as file:
            reader = self._ipc_reader(file)
            if self._kind == "Arrow":
                for index in range(reader.num_record_batches):
                    yield reader.get_batch(index), (index + 1) / reader.num_record_batches
            else:
                for batch in reader:
                    yield batch, file.tell() / file.size()


class _BatchPiece(Piece):
    """A slice of a record batch. Its line numbers count rows from 1."""

    def __init__(self, source: ColumnarSource, batch: Any, first_row: int, position: int) -> None:
        self._names, self._batch, self._first_row, self.position = source.names, batch, first_row, position

    def read(self) -> Block:
        block = Block({}, self._batch.num_rows)
        for name, field, cells in zip(self._names, self._batch.schema, self._batch.columns, strict=True):
            frequency = _period_frequency(field)
            if frequency is not None and frequency not in _PERIOD_UNITS:
                reason = (
                    f"a pandas Period of frequency {frequency} cannot be read (convert it with to_timestamp)"
                )
                block.faults.append(Fault(np.flatnonzero(present(cells)), name, reason))
                cells = pa.nulls(block.size)
            block.columns[name] = _decoded(cells, frequency)
        block.marked_text = {name: block.size for name, cells in block.columns.items() if is_text(cells.type)}
        return block

    def lines(self, rows: Rows) -> list[Line]:
        taken = self._batch.take(pa.array(rows))
        columns = map(_decoded, taken.columns, map(_period_frequency, taken.schema))
        cells = [(as_text(each) if pa.types.is_temporal(each.type) else each).to_pylist() for each in columns]
        numbers = (rows + self._first_row).tolist()
        return [Line(number, csv_line(row)) for number, *row in zip(numbers, *cells, strict=True)]


def _parquet(file: Any, **options: Any) -> Any:
    import pyarrow.parquet

    # Unbuffered or pre-buffered, it would load each column of a row group whole.
    return pyarrow.parquet.ParquetFile(file, buffer_size=256 << 10, pre_buffer=False, **options)


def _widest_row(batch: Any) -> int:
    """The most bytes that the dictionaries of a batch can give one row."""
    dictionaries = [cells.dictionary for cells in batch.columns if pa.types.is_dictionary(cells.type)]
    sized = [entries for entries in dictionaries if is_text(entries.type) or entries.type == pa.binary()]
    return sum(compute().max(compute().binary_length(entries)).as_py() or 0 for entries in sized)


def _int96_moments(microseconds: Array, nanoseconds: Array) -> Array:
    """Spark's old timestamps, which are in UTC. As nanoseconds, years such as 1 and 9999 wrap around."""
    filled = present(microseconds)
    fits = to_numpy(nanoseconds, np.int64)[filled] // 1000 == to_numpy(microseconds, np.int64)[filled]
    moments = nanoseconds if fits.all() else microseconds
    return moments.view(pa.timestamp(moments.type.unit, "UTC"))


def _period_frequency(field: Any) -> str | None:
    """That of a column of pandas Periods, whose type pyarrow knows only once pandas is loaded."""
    if getattr(field.type, "extension_name", None) == "pandas.period":
        return str(field.type.freq)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return str(json.loads(metadata[b"ARROW:extension:metadata"])["freq"])
    return None


def _decoded(cells: Array, period_frequency: str | None) -> Array:
    """A column without its dictionary, and with each period as the local time at which it starts."""
    if period_frequency in _PERIOD_UNITS:
        cells = getattr(cells, "storage", cells)
        starts = to_numpy(cells, np.int64).view(f"M8[{_PERIOD_UNITS[period_frequency]}]").astype("M8[us]")
        return to_arrow(starts.view(np.int64), present(cells), pa.timestamp("us"))
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    return as_text(cells) if is_text(cells.type) else cells
