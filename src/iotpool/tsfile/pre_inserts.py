"""The few rows that go ahead of a file as tablets, for what a load leaves undone."""

from collections.abc import Hashable

import numpy as np

from iotpool.data.batch import Batch, Column
from iotpool.data.types import DataType
from iotpool.tsfile.encode import stored_fields
from iotpool.tsfile.pieces import DEVICE, OWN_DEVICE, START, STOP, Catalog, Pieces, with_rows


class Pilots:
    def __init__(self) -> None:
        self._attributes: dict[Hashable, object] = {}

    def forget(self) -> None:
        self._attributes.clear()

    def choose(self, catalog: Catalog) -> tuple[list[Batch], Pieces, Pieces]:
        """What to insert first, the rows that this stores for good, and the rows left for files.

        A row that is both inserted and loaded keeps queries from using the file's statistics, so it
        stays in the file only where another piece of its device might have the same time.
        """
        pieces = catalog.pieces.copy()
        chosen = np.zeros(len(pieces), np.bool_)
        alone = np.bincount(pieces[:, DEVICE])[pieces[:, DEVICE]] == 1
        for batch, indexes in catalog.by_batch(pieces):
            alone[indexes] &= not batch.repeats
            if batch.devices.attribute_names:
                chosen[indexes] = self._note_attributes(catalog, batch, pieces[indexes])
            else:
                chosen[indexes] = _makes_empty_series(batch)
        first_rows = pieces.copy()
        first_rows[:, STOP] = first_rows[:, START] + 1
        pieces[:, START] += chosen & alone
        inserts = catalog.parts(first_rows[chosen])
        inserts += [last for batch in catalog.batches for last in _last_blobs(batch)]
        return inserts, first_rows[chosen & alone], with_rows(pieces)

    def _note_attributes(self, catalog: Catalog, batch: Batch, pieces: Pieces) -> list[bool]:
        """A load ignores attributes. True for each piece that says something new about its device's."""
        names = batch.devices.attribute_names
        labels = batch.devices.labels[-len(names) :]
        news = []
        for device, own_device in pieces[:, [DEVICE, OWN_DEVICE]].tolist():
            attributes = names, [label.value(own_device) for label in labels]
            news.append(self._attributes.get(catalog.ids[device]) != attributes)
            self._attributes[catalog.ids[device]] = attributes
        return news


def _makes_empty_series(batch: Batch) -> bool:
    """A tree file has no way to declare a series but to hold a value of it."""
    empty = {name for name, column in zip(batch.names, batch.columns, strict=True) if not _filled(column)}
    return batch.devices.table is None and not empty.isdisjoint(stored_fields(batch))


def _last_blobs(batch: Batch) -> list[Batch]:
    """A load leaves the cached last value of a BLOB as it was; an insert renews it."""
    lasts = []
    for index, column in enumerate(batch.columns):
        if column.type == DataType.BLOB and _filled(column):
            present = column.present()
            positions = np.flatnonzero(present if batch.order is None else present[batch.order])
            last = positions[np.searchsorted(positions, batch.runs[:, 2]) - 1]
            runs = np.column_stack([batch.runs[:, 0], last, last + 1])
            is_within = (batch.runs[:, 1] <= last) & (last < batch.runs[:, 2])
            lasts.append(batch.select([index]).replace(runs=runs[is_within], kept=()))
    return lasts


def _filled(column: Column) -> bool:
    return column.null_count < column.length
