"""The whole schema of a subtree or of tables, as `read_frame`, an export and a copy need it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from iotpool.cluster.executor import Executor
from iotpool.data.names import split_path, split_series, sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.errors import AuthError, DataError
from iotpool.query.datasets import Dataset, TableDataset, tree_datasets
from iotpool.query.statements import query
from iotpool.schema.introspect import describe_table

_TIMEOUT = 600
_SERIES_COLUMNS = "Alias", "DataType", "Encoding", "Compression", "Tags", "Attributes", "DeadbandParameters"
# The server shows a series' tags like JSON, but escapes nothing in them.
_PAIR = re.compile(r'"(.*?)":"(.*?)"(?:,(?=".*?":")|\Z)', re.DOTALL)


@dataclass(frozen=True, slots=True)
class Series:
    """A series of a tree device. Its name and alias are without backticks."""

    name: str
    type: str
    encoding: str
    compression: str
    alias: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, str] = field(default_factory=dict)
    deadband: str | None = None
    """The parameters of its swinging door (SDT), if it has one."""


@dataclass(frozen=True)
class Devices:
    """Tree devices that have the same series."""

    paths: list[str]
    aligned: bool
    series: list[Series]


@dataclass(frozen=True)
class Column:
    """A column of a table. Its ``role`` is TIME, TAG, ATTRIBUTE or FIELD."""

    name: str
    type: str
    role: str
    comment: str | None = None


@dataclass(frozen=True)
class Table:
    """A table. Like every TTL, its ``ttl`` is in milliseconds, or INF."""

    name: str
    columns: list[Column]
    ttl: str = "INF"
    comment: str | None = None

    def dataset(self) -> TableDataset:
        def having(role: str) -> tuple[str, ...]:
            return tuple(column.name for column in self.columns if column.role == role)

        fields = {column.name: _data_type(column.type) for column in self.columns if column.role == "FIELD"}
        return TableDataset(
            name=self.name,
            time=having("TIME")[0],
            tags=having("TAG"),
            attributes=having("ATTRIBUTE"),
            fields=fields,
        )


@dataclass
class Catalog:
    """The schema of a subtree, or of some tables of a database."""

    model: str
    """``tree`` or ``table``."""
    root: str
    """The subtree's path, or the tables' database."""
    precision: str
    devices: list[Devices] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    databases: dict[str, int] = field(default_factory=dict)
    """The time partition interval, in milliseconds, of each database that holds some of it."""
    ttls: dict[str, str] = field(default_factory=dict)
    """By path pattern in the tree. For tables, the default of their database, by its name."""
    unrounded: list[str] = field(default_factory=list)
    """The RLE and TS_2DIFF series that hold more than two decimals. No listing says how many they keep."""
    left_out: list[str] = field(default_factory=list)
    """A sentence for each thing of the source that cannot be made from this catalog."""

    def datasets(self) -> list[Dataset]:
        types: dict[str, dict[str, DataType | None]] = {}
        for devices in self.devices:
            types |= dict.fromkeys(devices.paths, _types(devices.series))
        return [*tree_datasets(types), *(table.dataset() for table in self.tables)]

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Catalog":
        """The inverse of `dataclasses.asdict`."""
        devices = [
            Devices(**each | {"series": [Series(**series) for series in each["series"]]})
            for each in saved["devices"]
        ]
        tables = [
            Table(**each | {"columns": [Column(**column) for column in each["columns"]]})
            for each in saved["tables"]
        ]
        return cls(**{**saved, "devices": devices, "tables": tables})


def readable_fields(executor: Executor, devices: str) -> dict[str, dict[str, DataType | None]]:
    """The type of each field of the devices that match a pattern. An alias has the type None."""
    found: dict[str, dict[str, DataType | None]] = defaultdict(dict)
    for series, alias, kind in _show(executor, f"TIMESERIES {devices}.*", "Timeseries", "Alias", "DataType"):
        path, name = split_series(series)
        found[path][name] = _data_type(kind)
        if alias:
            found[path][split_path(alias)[0]] = None
    if not found:  # SHOW hides series from a user who has only READ_DATA. The header of a query does not.
        with query(executor, f"SELECT * FROM {devices} WHERE time < 0 AND time > 0", resend=True) as result:
            for series, kind in zip(result.columns[1:], result.types[1:], strict=True):
                path, name = split_series(series)
                found[path][name] = kind
    return found


def list_table(executor: Executor, name: str) -> Table:
    """The columns of a table, without their comments."""
    if not (columns := describe_table(executor, name, or_hidden=False)):
        raise DataError(f"there is no table {name!r} in the database {executor.database!r}")
    return Table(name, [Column(*column) for column in columns])


def list_tables(executor: Executor, only: str | None = None) -> Catalog:
    """The schema of the executor's database, or of one table of it. It is empty if there is none."""
    database = str(executor.database)
    catalog = Catalog("table", database, executor.server.precision)
    for name, ttl, interval in _show(executor, "DATABASES", "Database", "TTL(ms)", "TimePartitionInterval"):
        if name == database:
            catalog.databases[name] = interval
            catalog.ttls = {} if only else {name: ttl}
    if not catalog.databases:
        return catalog
    details = "TableName", "TTL(ms)", "Comment", "TableType"
    for name, ttl, comment, kind in list(_show(executor, "TABLES DETAILS", *details)):
        if only not in (None, name):
            continue
        if kind not in (None, "BASE TABLE"):
            catalog.left_out.append(f"The view {name} is left out. Its rows belong to the tree.")
            continue
        described = _listing(
            executor, f"DESCRIBE {sql_name(name)} DETAILS", "ColumnName", "DataType", "Category", "Comment"
        )
        catalog.tables.append(Table(name, [Column(*column) for column in described], ttl, comment))
    catalog.tables.sort(key=lambda table: table.name)
    return catalog


def list_tree(executor: Executor, root: str) -> Catalog:
    """The schema of a path and of all below it, but for the server's own databases."""
    catalog = Catalog("tree", root, executor.server.precision)
    _list_devices(executor, catalog)
    for name, interval in _show(executor, "DATABASES", "Database", "TimePartitionInterval"):
        if (is_within(name, root) or is_within(root, name)) and not name.startswith("root.__"):
            catalog.databases[name] = interval
    catalog.ttls = list_ttls(executor, root)
    return catalog


def list_ttls(executor: Executor, root: str) -> dict[str, str]:
    """The TTL rules of a subtree. The nearest rule above it counts as one of its own."""
    ttls: dict[str, str] = dict(_show(executor, "ALL TTL", "Device", "TTL(ms)"))
    own = {rule: ttl for rule, ttl in ttls.items() if is_within(rule, root) and rule != "root.**"}
    above = [rule for rule in ttls if rule.endswith(".**") and is_within(root, rule.removesuffix(".**"))]
    if not above or ttls[nearest := max(above, key=len)] == "INF":
        return own
    # A pattern that ends in ** does not cover the device that it starts from.
    rules = [f"{root}.**"] if nearest == f"{root}.**" else [root, f"{root}.**"]
    return {**dict.fromkeys(rules, ttls[nearest]), **own}


def list_automations(executor: Executor, root: str) -> Iterator[str]:
    """A sentence for each trigger and continuous query that may concern a subtree."""
    try:
        for name, pattern in list(_show(executor, "TRIGGERS", "TriggerName", "PathPattern")):
            prefix = pattern.partition("*")[0].rpartition(".")[0] if "*" in pattern else pattern
            if is_within(prefix, root) or is_within(root, prefix):
                yield f"The trigger {name} on {pattern} is left out."
        for name, sql in list(_show(executor, "CQS", "CQId", "Query")):
            if ".".join(root.split(".")[:2]) in sql:
                yield f"The continuous query {name} is left out: {sql}"
    except AuthError:
        yield "Any triggers and continuous queries are left out. This user may not list them."


def is_within(path: str, root: str) -> bool:
    """Whether a path is ``root`` or lies below it. Both are spelled as the server shows them."""
    return f"{path}.".startswith(f"{root}.")


def _list_devices(executor: Executor, catalog: Catalog) -> None:
    root, aligned, templates = sql_path(catalog.root), {}, set()
    for pattern in [f"{root}.**"] if root == "root" else [root, f"{root}.**"]:
        for path, is_aligned, template in _show(
            executor, f"DEVICES {pattern}", "Device", "IsAligned", "Template"
        ):
            aligned[path] = is_aligned == "true"
            templates.add(template)
    for template in sorted(templates - {None, "null"}):
        catalog.left_out.append(
            f"The device template {template} is left out. Its series become ordinary ones."
        )

    rows: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    distinct: dict[tuple[Any, ...], tuple[Any, ...]] = {}  # Devices that are alike share their rows' memory.
    listing = _show(executor, f"TIMESERIES {root}.**", "Timeseries", "ViewType", *_SERIES_COLUMNS)
    for series, view_type, *details in listing:
        if view_type == "VIEW":
            catalog.left_out.append(f"The view {series} is left out.")
        elif not series.startswith("root.__"):
            path, name = split_series(series)
            row = (name, *details)
            rows[path].append(distinct.setdefault(row, row))
    alike = defaultdict(list)
    for path in sorted(rows):
        alike[aligned.get(path, True), tuple(sorted(rows[path], key=lambda row: row[0]))].append(path)
    for (is_aligned, signature), paths in alike.items():
        catalog.devices.append(Devices(paths, is_aligned, [_series(*row) for row in signature]))


def _series(
    name: str,
    alias: str | None,
    kind: str,
    encoding: str,
    compression: str,
    tags: str | None,
    attributes: str | None,
    deadband: str | None,
) -> Series:
    def pairs(shown: str | None) -> dict[str, str]:
        return dict(sorted(_PAIR.findall((shown or "{}")[1:-1])))

    alias = split_path(alias)[0] if alias else None
    return Series(name, kind, encoding, compression, alias, pairs(tags), pairs(attributes), deadband)


def _types(series: list[Series]) -> dict[str, DataType | None]:
    aliases: dict[str, DataType | None] = {each.alias: None for each in series if each.alias}
    return aliases | {each.name: _data_type(each.type) for each in series}


def _data_type(name: str) -> DataType:
    with suppress(KeyError):
        return DataType[name]
    raise DataError(f"the server has a series of the type {name}, which iotpool cannot read")


def _show(executor: Executor, what: str, *columns: str) -> Iterator[tuple[Any, ...]]:
    return _listing(executor, f"SHOW {what}", *columns)


def _listing(executor: Executor, sql: str, *columns: str) -> Iterator[tuple[Any, ...]]:
    """Some columns of a listing. One that an older server does not have is None."""
    with query(executor, sql, timeout=_TIMEOUT, resend=True) as result:
        positions = [result.columns.index(name) if name in result.columns else None for name in columns]
        for page in result.pages():
            cells = list(zip(*page, strict=True))
            yield from zip(
                *([None] * len(page) if position is None else cells[position] for position in positions),
                strict=True,
            )
