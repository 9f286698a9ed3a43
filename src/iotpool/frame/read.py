"""`read_frame`, which reads a table or tree devices back in the shape that `write_frame` takes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from iotpool.client import Client
from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, device_path, split_path, sql_path, table_name, tree_node
from iotpool.data.tags import label_text
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.query.arrow import arrow_schema, to_pandas, to_polars
from iotpool.query.datasets import Device, Filter, TimeRange, TreeDataset, tree_datasets
from iotpool.query.parallel import in_parallel, threads_for
from iotpool.query.statements import clock_of
from iotpool.schema.catalog import list_table, readable_fields
from iotpool.schema.introspect import require_readable

_MAX_PATTERNS = 32  # Beyond this, it is quicker to list all devices than those that ``where`` names.
_NAMES_SHOWN = 12


def read_frame(
    client: Client,
    target: str,
    *,
    tags: str | Iterable[str] = (),
    fields: str | Iterable[str] | None = None,
    start: Any = None,
    end: Any = None,
    where: Mapping[str, Any] | None = None,
    into: str = "pandas",
) -> Any:
    """See `Session.read_frame`."""
    if into not in ("pandas", "polars", "arrow"):
        raise ValueError(f"into must be 'pandas', 'polars' or 'arrow', not {into!r}")
    if not isinstance(where, Mapping | None):
        raise TypeError(
            f"where must map a tag to a value or a list, as in {{'site': 'north'}}, not {where!r}"
        )
    time_converter = client.time_converter
    times = TimeRange(
        None if start is None else time_converter.tick(start),
        None if end is None else time_converter.tick(end) - 1,
    )
    wanted = None if fields is None else _names(fields, "fields")
    values = {tag: _tag_values(tag, given) for tag, given in (where or {}).items()}

    if client.table_model:
        parts = [_read_table(client.executor, target, _names(tags, "tags"), wanted, values, times)]
        names = parts[0].column_names
    else:
        names, parts = _read_tree(client.executor, target, _names(tags, "tags"), wanted, values, times)
    table = _concatenate(parts, names)
    if into == "arrow":
        return table
    return to_pandas(table) if into == "pandas" else to_polars(table)


def _read_table(
    executor: Executor,
    target: str,
    tags: list[str],
    fields: list[str] | None,
    where: Filter,
    times: TimeRange,
) -> Any:
    table = list_table(executor, table_name(target)).dataset()
    labels = [*table.tags, *table.attributes]
    where = {tag.lower(): values for tag, values in where.items()}
    _require_among(map(str.lower, tags), table.tags, f"tags= names a tag that {target} lacks")
    _require_among(where, labels, f"where= names a tag that {target} lacks")
    if fields is not None:
        fields = [name.lower() for name in fields]
        _require_among(fields, [*labels, *table.fields], f"fields= names a column that {target} lacks")
        table = replace(
            table,
            attributes=tuple(name for name in table.attributes if name in fields),
            fields={name: table.fields[name] for name in fields if name in table.fields},
        )
    schema = table.schema(executor)
    threads = threads_for(executor)
    limit = 2 * threads * table.devices_per_query  # Many more queries than threads would be slower than one.
    devices = table.find_devices(executor, where, limit) if table.tags and threads > 1 else []
    if 1 < len(devices) < limit:
        devices.sort(key=lambda device: [(value is None, value) for value in device])
        reads = [partial(table.read, executor, part, times) for part in table.parts(devices, threads)]
    else:
        reads = [partial(table.read_matching, executor, [where], times)]
    rows = pa.Table.from_batches(itertools.chain.from_iterable(_run_all(reads, threads)), schema)
    if "time" in schema.names:
        return rows
    return pa.Table.from_arrays(rows.columns, schema=schema.set(0, schema.field(0).with_name("time")))


def _read_tree(
    executor: Executor,
    target: str,
    tags: list[str],
    fields: list[str] | None,
    where: Filter,
    times: TimeRange,
) -> tuple[list[str], list[Any]]:
    """The names of the frame's columns, and a table for each group of devices that was read together."""
    _require_among(where, tags, "where= names a tag that is not in tags=")
    devices, types = _find_devices(executor, device_path(target), tags, fields, where)
    names = ["time", *tags, *types]
    for name in tags:
        if names.count(name) > 1:
            raise DataError("tags= gives a name that another column has; choose another", column=name)
    roles, time_converter = dict.fromkeys(tags, "tag"), clock_of(executor)
    leading = arrow_schema(
        [("time", DataType.TIMESTAMP), *((tag, DataType.STRING) for tag in tags)], roles, time_converter
    )

    def read(dataset: TreeDataset, part: Sequence[Device]) -> Iterator[Any]:
        schema = dataset.schema(executor)
        rows = pa.Table.from_batches(dataset.read(executor, part, times), schema)
        columns = [rows.column(0), *_last_nodes(rows.column(1), len(tags)), *rows.columns[2:]]
        yield pa.Table.from_arrays(columns, schema=pa.schema([*leading, *list(schema)[2:]]))

    datasets, threads = tree_datasets(devices), threads_for(executor)
    reads = [partial(read, each, part) for each in datasets for part in each.parts(each.devices, threads)]
    # A table without rows gives its type to a field that none of the chosen devices has.
    unread = [item for item in types.items() if not any(item[0] in each.fields for each in datasets)]
    empty = pa.schema([*leading, *arrow_schema(unread, {}, time_converter)]).empty_table()
    return names, [empty, *itertools.chain.from_iterable(_run_all(reads, threads))]


def _run_all(reads: Sequence[Callable[[], Iterator[Any]]], threads: int) -> list[list[Any]]:
    """What each read gives, in their order."""
    results: list[list[Any]] = [[] for _ in reads]
    for number, item in in_parallel(lambda number: reads[number](), range(len(reads)), threads):
        results[number].append(item)
    return results


def _find_devices(
    executor: Executor, target: str, tags: list[str], fields: list[str] | None, where: Filter
) -> tuple[dict[str, dict[str, DataType | None]], dict[str, DataType]]:
    """The chosen devices with their wanted fields, and a type for each of the frame's fields, in order."""
    below = sql_path(target) + ".*" * len(tags)
    choices = [_nodes(where[tag]) if tag in where else ["*"] for tag in tags]
    patterns = [below]
    if math.prod(map(len, choices)) <= _MAX_PATTERNS:
        patterns = [".".join([sql_path(target), *nodes]) for nodes in itertools.product(*choices)]
    found = {
        path: types for pattern in patterns for path, types in readable_fields(executor, pattern).items()
    }
    known = _field_types(found)
    if where and not (known and known.keys() >= set(fields or ())):
        known = _field_types(readable_fields(executor, below)) | known
    if not known:
        raise DataError(
            f"there is no device {target}{'.*' * len(tags)} that this user may read;"
            " tags= needs a name for each node of a device's path below the target"
        )
    _require_among(fields or (), sorted(known), f"fields= names a field that no device of {target} has")

    tests = [(index - len(tags), set(where[tag])) for index, tag in enumerate(tags) if tag in where]
    wanted = {name: known[name] for name in (sorted(known) if fields is None else fields)}
    devices = {}
    for path, types in found.items():
        chosen = {name: kind for name, kind in types.items() if name in wanted}
        is_match = all(split_path(path)[level] in values for level, values in tests)
        if is_match and any(kind is not None for kind in chosen.values()):
            devices[path] = chosen
    require_readable(executor, list(devices))
    return devices, wanted


def _nodes(values: Iterable[str | None]) -> list[str]:
    """Tag values as path nodes in SQL. A value that cannot be a node matches no device."""
    nodes = []
    for value in filter(None, values):
        with suppress(DataError):
            tree_node(value)
            nodes.append(backquote(value))
    return nodes


def _field_types(devices: Mapping[str, Mapping[str, DataType | None]]) -> dict[str, DataType]:
    return {name: kind for types in devices.values() for name, kind in types.items() if kind is not None}


def _last_nodes(paths: Any, count: int) -> list[Any]:
    """A column for each of the last ``count`` nodes of a column of paths."""
    if not count:
        return []
    encoded = paths.combine_chunks().dictionary_encode()
    nodes = [split_path(path) for path in encoded.dictionary.to_pylist()]
    return [
        pa.array([each[level] for each in nodes], pa.string()).take(encoded.indices)
        for level in range(-count, 0)
    ]


def _concatenate(parts: list[Any], names: list[str]) -> Any:
    """One table of all parts, with nulls where a part lacks a column."""
    fields, columns = [], []
    for name in names:
        field = next(part.field(name) for part in parts if part.schema.get_field_index(name) >= 0)
        chunks: list[Any] = []
        for part in parts:
            has_it = part.schema.get_field_index(name) >= 0
            chunks += part.column(name).chunks if has_it else [pa.nulls(len(part), field.type)]
        columns.append(pa.chunked_array(_in_one_type(chunks or [pa.nulls(0, field.type)])))
        fields.append(field.with_type(columns[-1].type))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def _in_one_type(arrays: list[Any]) -> list[Any]:
    """The arrays as the narrowest type that changes no value, which may be a union of their own types."""
    types = list(dict.fromkeys(array.type for array in arrays))
    if len(types) == 1:
        return arrays
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in types):
        wide = pa.int64() if all(map(pa.types.is_integer, types)) else pa.float64()
        with suppress(pa.ArrowInvalid):  # An integer may be beyond 2**53.
            return [array.cast(wide) for array in arrays]
    return [
        pa.UnionArray.from_dense(
            pa.array(np.full(len(array), types.index(array.type), np.int8)),
            pa.array(np.arange(len(array), dtype=np.int32)),
            [array if kind == array.type else pa.nulls(0, kind) for kind in types],
            list(map(str, types)),
        )
        for array in arrays
    ]


def _names(given: str | Iterable[str], option: str) -> list[str]:
    if isinstance(given, set | frozenset | Mapping) and option == "tags":
        raise TypeError(
            "tags names the nodes of a path in order, so give a list; where= chooses their values"
        )
    names = [given] if isinstance(given, str) else list(given or ())
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{option} must be a list of names, not {given!r}")
    return names if option == "tags" else list(dict.fromkeys(names))


def _tag_values(tag: str, given: Any) -> list[str | None]:
    """The values as `write_frame` would have stored them."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str | bytes)
    values = given.to_pylist() if hasattr(given, "to_pylist") else given if is_list else [given]
    return list(dict.fromkeys(label_text(value, tag) for value in values))


def _require_among(names: Iterable[str], known: Sequence[str], problem: str) -> None:
    for name in names:
        if name not in known:
            raise DataError(f"{problem}; choose among: {_some(known) or 'none'}", column=name)


def _some(names: Iterable[str]) -> str:
    shown = list(map(repr, itertools.islice(names, _NAMES_SHOWN + 1)))
    return ", ".join([*shown[:_NAMES_SHOWN], "..."] if len(shown) > _NAMES_SHOWN else shown)
