"""Looks for stored values that a load would leave under its nulls.

Where three files hold a row and the newest has a null, IoTDB 2.0.12 may show the oldest value. Inserts
that follow each other share a file, so a load can bring back a value that they had corrected.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from iotpool.client import Client
from iotpool.data.batch import Batch
from iotpool.data.names import split_series, sql_name, sql_path
from iotpool.errors import AuthError
from iotpool.query.statements import query

# Asking about every row would cost more than the load saves.
_DEVICES, _CELLS = 3, 10_000

_Columns = Mapping[str, Sequence[Any]]


def leaves_gaps(client: Client, batches: Sequence[Batch]) -> str | None:
    """Judges by the first stored rows of a few devices."""
    runs = [(batch, run) for batch in batches for run in range(len(batch.runs))]
    stored_rows = _in_table if client.table_model else _in_tree
    with suppress(AuthError):
        for batch, run in runs[:: -(-len(runs) // _DEVICES)]:
            device = batch.replace(runs=batch.runs[run])
            times, fields = stored_rows(client, device)
            for name, cells in fields.items():
                filled = [time for time, cell in zip(times, cells, strict=True) if cell is not None]
                if filled and _has_null(device, name, filled):
                    return f"the rows have no {name!r} where one is stored; a file could undo a correction"
    return None


def _in_tree(client: Client, device: Batch) -> tuple[Sequence[int], _Columns]:
    columns = _first_rows(client, device, f"* FROM {sql_path(device.device_keys()[0])}", "time", {})
    return columns.pop("Time", ()), {split_series(series)[1]: cells for series, cells in columns.items()}


def _in_table(client: Client, device: Batch) -> tuple[Sequence[int], _Columns]:
    table = str(device.devices.table)
    entry = client.schema.entries.get(table)
    full = {name for name, column in zip(device.names, device.columns, strict=True) if not column.null_count}
    if entry is None or not (names := [name for name in entry.series.types if name not in full]):
        return (), {}
    given = dict(zip(device.devices.tag_names, device.device_keys()[0], strict=True))
    tags = {tag: given.get(tag) for tag in entry.series.tags}
    source = f"{', '.join(map(sql_name, [entry.series.time, *names]))} FROM {sql_name(table)}"
    columns = _first_rows(client, device, source, sql_name(entry.series.time), tags)
    return columns.pop(entry.series.time, ()), columns


def _first_rows(
    client: Client, device: Batch, source: str, time: str, tags: Mapping[str, str | None]
) -> dict[str, Sequence[Any]]:
    """The columns of what is stored within the device's span of times; none if nothing is."""
    first, last = device.spans()[0].tolist()
    tests = [f"{sql_name(tag)} {'IS NULL' if value is None else '= ?'}" for tag, value in tags.items()]
    tests.append(f"{time} >= {first} AND {time} <= {last}")
    sql = f"SELECT {source} WHERE {' AND '.join(tests)} LIMIT {_CELLS // len(device.names) + 1}"
    values = [value for value in tags.values() if value is not None]
    with query(client.caller, sql, values, resend=True) as result:
        return dict(zip(result.columns, zip(*result.rows(ticks=True), strict=True), strict=False))


def _has_null(device: Batch, name: str, times: Sequence[int]) -> bool:
    rows = device.row_numbers()
    if name in device.names:
        rows = rows[~device.columns[device.names.index(name)].present()[rows]]
    return bool(np.isin(device.times[rows], times).any())
