"""Converts a source's Arrow rows into what is sent to the destination."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool.data.batch import Batch, Devices
from iotpool.data.columns import to_column
from iotpool.data.names import backquote, sql_name, sql_path
from iotpool.data.time import TimeConverter
from iotpool.query.datasets import Dataset, TableDataset
from iotpool.transfer.counts import Key, find_devices, key_of
from iotpool.transfer.destination import Destination

Statement = tuple[str, list[Any]]
"""SQL and its parameters."""

_NANS_PER_STATEMENT = 1000


@dataclass(frozen=True)
class Chunk:
    """Rows that are ready to send. A batch takes NaN for null, so the NaNs of other clients go by SQL."""

    batch: Batch
    nans: list[Statement]


@dataclass(frozen=True)
class Converter:
    """Makes chunks for a destination and its ``tables``. Any thread may use it."""

    destination: Destination
    tables: Mapping[str, TableDataset]
    time_converter: TimeConverter

    def convert(self, dataset: Dataset, rows: Any) -> Chunk:
        found, numbers, first_rows = find_devices(dataset, rows)
        keys = [self.destination.key(key_of(dataset, device)) for device in found]
        if (table := keys[0][0]) is None:
            devices = Devices(None, [path for _, path in keys])
        else:
            attributes = {name: rows.column(name).take(first_rows).to_pylist() for name in dataset.attributes}
            devices = Devices(table, [key[1:] for key in keys], self.tables[table].tags, attributes)
        times = to_ticks(rows.column(0), self.time_converter.precision).to_numpy()

        columns = {}
        nans: list[Statement] = []
        for name in dataset.fields:
            values, field = rows.column(name), self.destination.field(name)
            column = columns[field] = to_column(values, self.time_converter, name)
            if column.null_count > values.null_count:
                nan_times = defaultdict(list)
                for row in np.flatnonzero(values.is_valid().to_numpy() & ~column.present()):
                    nan_times[keys[numbers[row]]].append(int(times[row]))
                for key, ticks in nan_times.items():
                    nans += self._insert_nans(key, field, ticks)
        types = dataset.fields if table is None else None
        return Chunk(Batch(devices, times, columns, columns.values(), numbers, types=types), nans)

    def _insert_nans(self, key: Key, field: str, ticks: list[int]) -> Iterator[Statement]:
        table, *device = key
        if table is None:
            into, cells, params = f"{sql_path(str(device[0]))} (time, {backquote(field)})", "NaN", []
        else:
            names = self.tables[table].time, *self.tables[table].tags, field
            into = f"{sql_name(table)} ({', '.join(map(sql_name, names))})"
            cells, params = "?, " * len(device) + "'NaN'", device
        for start in range(0, len(ticks), _NANS_PER_STATEMENT):
            rows = [f"({tick}, {cells})" for tick in ticks[start : start + _NANS_PER_STATEMENT]]
            yield f"INSERT INTO {into} VALUES {', '.join(rows)}", params * len(rows)


def to_ticks(times: Any, precision: str) -> Any:
    """Arrow timestamps as integers in a precision. It raises rather than drop a digit or overflow."""
    return times.cast(pa.timestamp(precision, times.type.tz)).cast(pa.int64())
