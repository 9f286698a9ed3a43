"""Parquet and Arrow files, whose columns have their own types."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from iotpool.formats.arrays import Rows, as_text, is_text
from iotpool.formats.input import Input
from iotpool.formats.source import CELLS_PER_PIECE, Block, Line, Piece, Source, csv_line

_PIECE_BYTES = 16 << 20
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ColumnarSource(Source):
    declares_types = True

    def __init__(self, file: Input, path: Path, kind: str) -> None:
        self.input, self._path, self._kind = file, path, kind
        with (
            file.reading(),
            closing(self._parquet() if kind == "Parquet" else pa.OSFile(str(path))) as opened,
        ):
            schema = opened.schema_arrow if kind == "Parquet" else self._ipc_reader(opened).schema
        # A partitioned data set keeps some columns only in the names of its folders: site=north/.
        folders = (folder.partition("=") for folder in Path(file.name).parent.parts if "=" in folder[1:])
        self.partition = {
            unquote(name): None if value == _NULL_PARTITION else unquote(value)
            for name, _, value in folders
            if unquote(name) not in schema.names
        }
        self.names = self.checked_names([*schema.names, *self.partition])
        self._rows_per_piece = max(CELLS_PER_PIECE // max(len(self.names), 1), 256)

    def describe(self) -> str:
        return self._kind

    def pieces(self) -> Iterator[Piece]:
        first_row = 1
        with self.input.reading():
            for batch, share in self._parquet_batches() if self._kind == "Parquet" else self._ipc_batches():
                batch.validate(full=self._kind != "Parquet")  # Arrow's offsets come as the file has them.
                for start in range(0, batch.num_rows, self._rows_per_piece):
                    part = batch.slice(start, self._rows_per_piece)
                    yield _BatchPiece(self, part, first_row, int(share * self.input.size))
                    first_row += part.num_rows

    def _parquet(self) -> Any:
        import pyarrow.parquet

        # Unbuffered or pre-buffered, it would load each column of a row group whole.
        return pyarrow.parquet.ParquetFile(self._path, buffer_size=256 << 10, pre_buffer=False)

    def _parquet_batches(self) -> Iterator[tuple[Any, float]]:
        with self._parquet() as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            done = 0
            size = min(self._rows_per_piece, _PIECE_BYTES // (row_bytes + 1) + 1)
            for batch in file.iter_batches(size, use_threads=False):
                done += batch.num_rows
                yield batch, done / max(file.metadata.num_rows, 1)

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
    def __init__(self, source: ColumnarSource, batch: Any, first_row: int, position: int) -> None:
        self._source, self._batch, self._first_row, self.position = source, batch, first_row, position

    def read(self) -> Block:
        block = Block(dict(zip(self._source.names, self._columns(), strict=True)), self._batch.num_rows)
        texts = {name: as_text(cells) for name, cells in block.columns.items() if is_text(cells.type)}
        block.columns |= texts
        block.marked_text = dict.fromkeys(texts, block.size)
        return block

    def _columns(self) -> list[Any]:
        constants = (pa.scalar(value, pa.string()) for value in self._source.partition.values())
        return [*self._batch.columns, *(pa.repeat(value, self._batch.num_rows) for value in constants)]

    def lines(self, rows: Rows) -> list[Line]:
        taken = (column.take(pa.array(rows)) for column in self._columns())
        cells = [
            (as_text(cells) if pa.types.is_temporal(cells.type) else cells).to_pylist() for cells in taken
        ]
        numbers = (rows + self._first_row).tolist()
        return [Line(number, csv_line(row)) for number, *row in zip(numbers, *cells, strict=True)]
