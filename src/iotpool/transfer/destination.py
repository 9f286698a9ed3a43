"""Where a restore or a copy puts things: the schema to make there, and each device's and field's new name."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from iotpool.data.names import column_names, device_path, split_path, table_name, tree_node
from iotpool.data.types import DataType
from iotpool.errors import DataError
from iotpool.query.datasets import common_type
from iotpool.schema.catalog import Catalog, Column, Devices, Series, Table, is_within
from iotpool.transfer.counts import Counts, Key
from iotpool.transfer.job import some


class Destination:
    """The place of a source's data in the tree or, if there is a ``database``, in tables.

    ``catalog`` is the schema that must exist there. Its ``left_out`` names all that it lacks of the source's.
    """

    def __init__(
        self, source: Catalog, database: str | None, target: str | None, tags: Sequence[str]
    ) -> None:
        self._source, self._tags = source, tags
        self._to_table = source.model == "tree" and database is not None
        if tags and not self._to_table:
            raise DataError(
                "--tags names path nodes that become a table's tags; it needs a tree and --database"
            )
        if source.model == "table":
            self.catalog = self._tables(database, target)
        elif database is None:
            self.catalog = self._tree(target)
        else:
            self.catalog = self._table_of_tree(database, target)
        self._table_names = {
            old.name: new.name for old, new in zip(source.tables, self.catalog.tables, strict=False)
        }

    @property
    def keeps_names(self) -> bool:
        return self.catalog.root == self._source.root and all(
            old == new for old, new in self._table_names.items()
        )

    def key(self, key: Key) -> Key:
        """The new name of a device. One that has fewer nodes than there are tags gets nulls for the rest."""
        table, *device = key
        if table is not None:
            return (self._table_names[table], *device)
        if not self._to_table:
            return None, self._moved(str(device[0]), self.catalog.root)
        nodes = self._nodes_below(str(device[0]))
        return (self.catalog.tables[0].name, *nodes, *[None] * (len(self._tags) - len(nodes)))

    def field(self, name: str) -> str:
        return name.lower() if self._to_table else name

    def counts(self, source: Counts) -> Counts:
        """The same counts under the new names."""
        counts = Counts()
        for key, fields in source.devices.items():
            counts.devices[self.key(key)].update({self.field(name): count for name, count in fields.items()})
        return counts

    def _tables(self, database: str | None, target: str | None) -> Catalog:
        source = self._source
        if database is None:
            raise DataError(f"tables cannot go into the tree; add --database {shlex.quote(source.root)}")
        tables = source.tables
        if target is not None:
            if len(tables) != 1:
                raise DataError(
                    f"--to names one table, but the source has {len(tables)}; use only --database"
                )
            tables = [replace(tables[0], name=table_name(target))]
        return replace(
            source,
            root=database,
            tables=tables,
            databases=dict.fromkeys([database], source.databases[source.root]),
            ttls={database: source.ttls[source.root]} if source.ttls else {},
        )

    def _tree(self, target: str | None) -> Catalog:
        source = self._source
        root = source.root if target is None else device_path(target)
        databases = {name: interval for name, interval in source.databases.items() if is_within(root, name)}
        if len(split_path(root)) == len(
            split_path(source.root)
        ):  # Otherwise the server chooses the databases.
            inside = [name for name in source.databases if is_within(name, source.root)]
            databases |= {self._moved(name, root): source.databases[name] for name in inside}

        # Values that a lossy series has kept must not pass through its filter again, which could drop more.
        left_out, unrounded = list(source.left_out), set(source.unrounded)
        if with_deadband := [
            f"{path}.{tree_node(series.name)}"
            for devices in source.devices
            for series in devices.series
            for path in (devices.paths if series.deadband else ())
        ]:
            left_out.append(f"The deadband of {some(with_deadband)} is left out, since it would drop values.")
        if unrounded:
            left_out.append(
                f"The encoding of {some(source.unrounded)} becomes GORILLA, since it would round values."
            )

        def lossless(path: str, series: Series) -> Series:
            is_unrounded = f"{path}.{tree_node(series.name)}" in unrounded
            return replace(series, deadband=None, encoding="GORILLA" if is_unrounded else series.encoding)

        groups = []
        for devices in source.devices:
            for paths in [[path] for path in devices.paths] if unrounded else [devices.paths]:
                series = [lossless(paths[0], each) for each in devices.series]
                groups.append(Devices([self._moved(path, root) for path in paths], devices.aligned, series))
        ttls = {self._moved(rule, root): ttl for rule, ttl in source.ttls.items()}
        return replace(source, root=root, devices=groups, databases=databases, ttls=ttls, left_out=left_out)

    def _table_of_tree(self, database: str, target: str | None) -> Catalog:
        source = self._source
        name = table_name(split_path(source.root)[-1] if target is None else target)
        examples: dict[str, dict[DataType, str]] = defaultdict(dict)
        for devices in source.devices:
            for series in devices.series:
                examples[series.name].setdefault(DataType[series.type], devices.paths[0])
            for path in devices.paths:
                if len(nodes := self._nodes_below(path)) > len(self._tags):
                    tags = [*self._tags, *(f"level{n + 1}" for n in range(len(self._tags), len(nodes)))]
                    raise DataError(
                        f"each node of {path} below {source.root} needs the name of a tag,"
                        f" as in --tags {shlex.quote(','.join(tags))}"
                    )
        names = column_names((*self._tags, *sorted(examples)), table=True)
        columns = [Column("time", "TIMESTAMP", "TIME")]
        columns += [Column(tag, "STRING", "TAG") for tag in names[: len(self._tags)]]
        for field, types in sorted(examples.items()):
            if (kind := common_type(types)) is None:
                found = " and ".join(f"{each.name} in {path}" for each, path in types.items())
                raise DataError(
                    f"it is {found}, but a table's column has one type; give those devices separate tables",
                    column=field,
                )
            columns.append(Column(field.lower(), kind.name, "FIELD"))

        left_out, ttl = list(source.left_out), source.ttls.get(f"{source.root}.**", "INF")
        if others := [f"{rule} ({value})" for rule, value in source.ttls.items() if value != ttl]:
            left_out.append(f"The TTLs of {some([*others, f'{source.root}.** ({ttl})'])} are left out.")
            ttl = "INF"
        if described := {
            series.name: None
            for devices in source.devices
            for series in devices.series
            if series.alias or series.tags or series.attributes
        }:
            left_out.append(
                f"The aliases, tags and attributes of the series {some(list(described))} are left out."
            )
        return Catalog(
            "table", database, source.precision, tables=[Table(name, columns, ttl)], left_out=left_out
        )

    def _moved(self, path: str, root: str) -> str:
        if not is_within(path, self._source.root):
            raise DataError(f"the source names {path}, which is not below its own root {self._source.root}")
        return root + path.removeprefix(self._source.root)

    def _nodes_below(self, path: str) -> list[str]:
        return split_path(self._moved(path, "root"))[1:]
