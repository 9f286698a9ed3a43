"""The tasks of `write_dask`, which run on the workers."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iotpool.dask.shared import SharedPool
from iotpool.data.batch import Batch
from iotpool.data.duplicates import device_identities, merge_rows
from iotpool.data.origin import Origin, Rows
from iotpool.errors import DataError, Error
from iotpool.frame import Report, write_frame
from iotpool.frame.inputs import as_frame
from iotpool.frame.roles import Layout
from iotpool.frame.to_batch import Converter, TypesSeen

Hashes = NDArray[np.int64]


class Summary(NamedTuple):
    """What the check of one partition found."""

    types: TypesSeen
    span: tuple[int, int] | None
    other_devices: dict[str, str]
    """The `PathRule.examples` of its full paths."""


class Overlap(NamedTuple):
    """Rows of a partition whose points another partition may have too."""

    frame: Any
    partition: int
    rows: NDArray[np.intp]


@dataclass(frozen=True)
class Job:
    """What all tasks of one write share. ``options`` are the other options of `write_frame`."""

    pool: SharedPool
    layout: Layout
    options: dict[str, Any]

    def write(self, frame: Any, number: int, *, dry_run: bool = False) -> Report:
        try:
            return self._write(frame, dry_run, "row {}".format)
        except Error as error:
            error.add_note(f"In partition {number}.")
            raise

    def survey(self, frame: Any, number: int) -> tuple[Summary, Any]:
        """Checks a partition, and gives a frame with a hash for each of its devices' times."""
        self.write(frame, number, dry_run=True)
        batches, converter = self._convert(frame)
        types: TypesSeen = {}
        converter.note_types(types, batches)
        times = [batch.times for batch in batches if batch.rows]
        span = (min(int(t.min()) for t in times), max(int(t.max()) for t in times)) if times else None
        hashes = [keys for batch in batches for _, keys in _point_hashes(batch, bool(self.layout.pivot))]
        joined = np.concatenate([np.empty(0, np.int64), *hashes])
        return Summary(types, span, converter.paths.examples), pd.DataFrame({"hash": joined})

    def overlaps(self, frame: Any, number: int, repeated: Hashes, groups: int) -> list[Overlap]:
        """The rows whose hash is among the sorted ``repeated``, dealt into groups by their time."""
        group_of_row = np.full(len(frame), -1)
        for batch in self._convert(frame)[0]:
            found = [
                rows[repeated.take(repeated.searchsorted(keys), mode="clip") == keys]
                for rows, keys in _point_hashes(batch, bool(self.layout.pivot))
            ]
            rows = np.unique(np.concatenate(found))
            group = pd.util.hash_array(batch.times[rows]) % groups
            for name, column in zip(batch.names, batch.columns, strict=True):
                filled = column.present()[rows]
                group_of_row[Origin.of(batch).rows_of(name, rows[filled])] = group[filled]
        members = [np.flatnonzero(group_of_row == group) for group in range(groups)]
        return [Overlap(frame.iloc[rows], number, rows) for rows in members]

    def write_together(self, overlaps: Sequence[Overlap], *, dry_run: bool) -> Report:
        """Writes the overlaps as one frame, in order. The report corrects the counts of their partitions."""
        pieces = [overlap.frame for overlap in overlaps if len(overlap.rows)]
        if not pieces:
            return Report(durable=True)

        def place(row: int) -> str:
            for overlap in overlaps:
                if row < len(overlap.rows):
                    break
                row -= len(overlap.rows)
            return f"partition {overlap.partition}, row {overlap.rows[row]}"

        # Joining integers with floats would round the large ones.
        uneven = [name for name in pieces[0] if len({str(piece[name].dtype) for piece in pieces}) > 1]
        joined = pd.concat([piece.astype(dict.fromkeys(uneven, object)) for piece in pieces])
        try:
            together = self._write(joined, dry_run, place)
        except DataError as error:
            error.row = None
            raise
        apart = [self._write(piece, True, place) for piece in pieces]
        return Report(
            points=together.points - sum(report.points for report in apart),
            duplicates=together.duplicates - sum(report.duplicates for report in apart),
            durable=together.durable or dry_run,
        )

    def _write(self, frame: Any, dry_run: bool, place: Callable[[int], str]) -> Report:
        options = self.options | {field.name: getattr(self.layout, field.name) for field in fields(Layout)}
        # Asking for the pool again stops this task once the write has ended without it.
        return write_frame(
            self.pool.get().client,
            frame,
            dry_run=dry_run,
            place=place,
            progress=lambda _: self.pool.get(),
            **options,
        )

    def _convert(self, frame: Any) -> tuple[list[Batch], Converter]:
        whole, converter = as_frame(frame), Converter(self.pool.get().client, self.layout)
        batches = converter.convert(whole) if whole and whole.rows else []
        last_wins = self.options.get("duplicates") == "last"
        return [merge_rows(batch, last_wins).batch for batch in batches], converter


def _point_hashes(batch: Batch, by_name: bool) -> Iterator[tuple[Rows, Hashes]]:
    """Rows, and hashes of their device and time that are the same in every process.

    With ``by_name`` each column's cells are hashed apart, with its name.
    """

    def digest(key: object) -> int:
        return int.from_bytes(blake2b(json.dumps(key).encode(), digest_size=8).digest(), signed=True)

    rows = batch.row_numbers()
    devices = np.array([digest([key]) for key in device_identities(batch)], np.int64)
    hashes = batch.times[rows] + np.repeat(devices, batch.runs[:, 2] - batch.runs[:, 1])
    if not by_name:
        yield rows, hashes
        return
    for name, column in zip(batch.names, batch.columns, strict=True):
        filled = column.present()[rows]
        yield rows[filled], hashes[filled] + digest(name)
