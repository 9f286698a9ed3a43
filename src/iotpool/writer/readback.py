"""Asks the server what it holds where a batch has written, or is about to."""

from collections.abc import Hashable, Iterator
from datetime import date
from typing import Any

from iotpool.client import Client
from iotpool.data.accumulate import device_of
from iotpool.data.batch import Batch
from iotpool.data.names import backquote, split_series, sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.protocol.tablets import halves
from iotpool.query.statements import query
from iotpool.schema.cache import Series, targets_of

_DEVICES_A_QUERY = 256
_SPARE_ROWS = 1000
# ALIGN BY DEVICE fails on a field of this name, so each device that has one is asked alone.
_OWN_COLUMN = "Device"

_Row = tuple[tuple[Any, int], tuple[Any, ...]]


def device_in(batch: Batch, key: Any) -> Hashable:
    """A batch's device as `device_of` has it."""
    table = batch.devices.table
    return device_of((table, tuple(zip(batch.devices.tag_names, key, strict=True)), ())) if table else key


def read_back(client: Client, batch: Batch, series: Series) -> dict[tuple[Any, int], tuple[Any, ...]]:
    """By device key and time, a value or None for each of the batch's names. Other rows may be among them.

    All of its devices have these ``series``. Raises AuthError if the user may not read them.
    """
    most_devices = 1 if batch.devices.table is None and _OWN_COLUMN in batch.names else _DEVICES_A_QUERY
    if len(batch.runs) <= most_devices:
        limit = 2 * batch.rows + _SPARE_ROWS
        rows = list(_select(client, batch, series, limit, int(batch.spans().max())))
        # Otherwise the batch's times are scattered over much other data.
        if len(rows) < limit or batch.rows == 1:
            return dict(rows)
    first, second = halves(batch)
    return read_back(client, first, series) | read_back(client, second, series)


def read_onward(client: Client, batch: Batch, limit: int) -> dict[int, dict[str, Any]]:
    """The first rows that a batch's one device has from the batch's first time on."""
    entries, _ = client.schema.entries_for(client.caller, [batch])
    rows = _select(client, batch, entries[targets_of(batch)[0]].series, limit, None)
    return {time: dict(zip(batch.names, values, strict=True)) for (_, time), values in rows}


def _select(client: Client, batch: Batch, series: Series, limit: int, last: int | None) -> Iterator[_Row]:
    names = [name for name in batch.names if name in series.types]
    if not names:
        return
    span = f"time >= {batch.spans().min()}" + ("" if last is None else f" AND time <= {last}")
    select = _select_tree if batch.devices.table is None else _select_table
    is_plain = len(names) == len(batch.names) and all(series.types[name] != DataType.DATE for name in names)
    for point, values in select(client, batch, series, names, span, limit):
        if not is_plain:
            found = dict(zip(names, map(_as_stored, values), strict=True))
            values = tuple(map(found.get, batch.names))
        yield point, values


def _as_stored(value: Any) -> Any:
    return value.year * 10000 + value.month * 100 + value.day if isinstance(value, date) else value


def _select_tree(
    client: Client, batch: Batch, _: Series, names: list[str], span: str, limit: int
) -> Iterator[_Row]:
    keys, fields = batch.device_keys(), ", ".join(map(backquote, names))
    sql = f"SELECT {fields} FROM {', '.join(map(sql_path, keys))} WHERE {span} LIMIT {limit}"
    if _OWN_COLUMN in names:
        result = query(client.caller, sql, resend=True)
        given = [split_series(column)[1] for column in result.columns[1:]]
        for time, *values in result.rows(ticks=True):
            yield (keys[0], time), tuple(map(dict(zip(given, values, strict=True)).get, names))
    else:
        for row in query(client.caller, f"{sql} ALIGN BY DEVICE", resend=True).rows(ticks=True):
            yield (row[1], row[0]), row[2:]


def _select_table(
    client: Client, batch: Batch, series: Series, names: list[str], span: str, limit: int
) -> Iterator[_Row]:
    # A batch's devices all have their nulls in the same tags.
    keys, table = batch.device_keys(), sql_name(batch.devices.table or "")
    given = {name: index for index, name in enumerate(batch.devices.tag_names) if keys[0][index] is not None}
    if not given.keys() <= set(series.tags):
        return
    key_of = {tuple([key[index] for index in given.values()]): key for key in keys}
    tests = [f"{sql_name(name)} IN ?" for name in given]
    tests += [f"{sql_name(name)} IS NULL" for name in series.tags if name not in given]
    columns = ", ".join(map(sql_name, ["time", *given, *names]))
    order = " ORDER BY time" if len(keys) == 1 else ""
    sql = f"SELECT {columns} FROM {table} WHERE {' AND '.join([span, *tests])}{order} LIMIT {limit}"
    params = [{key[index] for key in keys} for index in given.values()]
    for row in query(client.caller, sql, params, resend=True).rows(ticks=True):
        yield (key_of.get(row[1 : 1 + len(given)]), row[0]), row[1 + len(given) :]
