"""Rows of nulls that make new series before any value is sent to them.

Two writers may both find a series missing and give it different types. The server takes the first, and
casts the other's values silently: a number can end as text. A null has nothing to lose.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from iotpool.data.batch import Batch, Column
from iotpool.schema.cache import targets_of
from iotpool.schema.rejected import by_target

# For more, asking for the series once again would cost about as much as making them.
MOST_DEVICES = 64


def founding_rows(new_series: Sequence[Batch]) -> list[Batch]:
    """Each has the device and time of a row that follows, which fills it in."""
    devices = {path for batch in new_series if batch.devices.table is None for path in targets_of(batch)}
    return list(_rows(new_series)) if len(devices) <= MOST_DEVICES else []


def _rows(new_series: Sequence[Batch]) -> Iterator[Batch]:
    founded: dict[str, set[str]] = defaultdict(set)
    for batch in new_series:
        for target, part in by_target(batch):
            counts = part.value_counts().sum(axis=0)
            types = {
                name: column.type
                for name, column, count in zip(part.names, part.columns, counts, strict=True)
                if count and name not in founded[target]
            }
            if types:
                founded[target].update(types)
                yield _null_row(part, types)


def _null_row(batch: Batch, types: Mapping[str, int]) -> Batch:
    row = batch.cut(1)[0]
    times, device = row.times[row.row_numbers()], row.runs[:, 0].astype(np.int32)
    nulls = [Column.nulls(1, kind) for kind in types.values()]
    return Batch(row.devices, times, list(types), nulls, device, aligned=row.aligned).replace(kept=set(types))
