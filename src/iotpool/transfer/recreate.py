"""Makes a catalog's databases, tables and series on a server, and sets its TTLs.

What exists there already is never changed. TTLs come last, so that all rows are taken and counted.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from iotpool.cluster.discovery import short_result
from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, sql_name, sql_path, tree_node
from iotpool.data.types import DataType
from iotpool.errors import DataError, ServerError
from iotpool.query.datasets import TableDataset, common_type
from iotpool.query.parallel import in_parallel
from iotpool.query.statements import execute
from iotpool.schema.catalog import (
    Catalog,
    Column,
    Series,
    Table,
    is_within,
    list_table,
    list_tables,
    list_tree,
    list_ttls,
)
from iotpool.schema.server_config import ServerConfig
from iotpool.transfer.job import THREADS, Observer, some

_SYNTAX_ERROR = 700
_MANY_DEVICES = 20
_DEFAULT_ENCODINGS = {
    "BOOLEAN": "RLE",
    **dict.fromkeys(("INT32", "INT64", "DATE", "TIMESTAMP"), "TS_2DIFF"),
    **dict.fromkeys(("FLOAT", "DOUBLE"), "GORILLA"),
}
_SETTINGS_OF_NEW_SERIES = re.compile(r"^default_\w+_encoding$|compressor$|^enable_auto_create_schema$")


class SchemaMaker:
    """Makes what a server lacks of a catalog. Each method can be repeated after a failure."""

    def __init__(self, executor: Executor, wanted: Catalog, observer: Observer) -> None:
        self._executor, self._wanted, self._observer = executor, wanted, observer
        self._is_whole = False
        self._different: set[str] = set()
        self._notes: set[str] = set()

    def check(self) -> list[str]:
        """Raises if something exists with a type or a role that does not fit. It changes nothing.

        Returns the tables, or the subtree, that exist. They may hold other data, which a TTL would delete.
        """
        existing = self._existing()
        self._steps(existing, set())
        return [table.name for table in existing.tables] + ([existing.root] if existing.devices else [])

    def make(self, *, leave_plain_devices: bool) -> None:
        """With ``leave_plain_devices``, those that the first write would make just so are left to it.

        A write makes a thousand devices in the time that statements make a hundred.
        """
        if self._is_whole:
            return
        left = self._plain_devices() if leave_plain_devices else set()
        for step in self._steps(self._existing(), left):
            list(in_parallel(lambda sql: map(partial(execute, self._executor), [sql]), step, THREADS))
        self._is_whole = not left

    def tables(self) -> dict[str, TableDataset]:
        """The wanted tables, once they are made. One that existed may have another name for its time."""
        return {
            table.name: replace(table.dataset(), time=list_table(self._executor, table.name).dataset().time)
            for table in self._wanted.tables
        }

    def finish(self, occupied: list[str]) -> None:
        """Sets comments and TTLs. ``occupied`` is what `check` returned before the transfer first began."""
        for table in self._wanted.tables:
            if table.name not in occupied:
                self._comment(table)
        applied = []
        for place, subject, ttl, sql in list(self._ttls()):
            if place in occupied:
                self._observer.note(
                    f"The TTL of {subject} is not set, as {place} existed. To set it, run: {sql}"
                )
            else:
                execute(self._executor, sql, resend=True)
                applied += [subject] if ttl != "INF" else []
        if applied:
            self._observer.note(
                f"Rows past the TTL of {some(applied)} are hidden from now on, as in the source."
            )
        for note in self._notes:
            self._observer.note(note)
        if self._different:
            self._observer.note(f"{some(sorted(self._different))} existed, and keep their own definitions.")

    def _existing(self) -> Catalog:
        wanted = self._wanted
        if wanted.model == "tree":
            return list_tree(self._executor, wanted.root)
        return list_tables(self._executor, wanted.tables[0].name if len(wanted.tables) == 1 else None)

    def _plain_devices(self) -> set[str]:
        plain = {
            path
            for devices in self._wanted.devices
            if devices.aligned and all(each == _default_series(each) for each in devices.series)
            for path in devices.paths
        }
        if len(plain) >= _MANY_DEVICES:
            with suppress(ServerError):  # The server is old, or the user may not ask.
                if not any(map(_SETTINGS_OF_NEW_SERIES.search, ServerConfig(self._executor).settings)):
                    return plain
        return set()

    def _steps(self, existing: Catalog, left: set[str]) -> list[list[str]]:
        """The statements that make what is missing. Those of one step can run in any order."""
        wanted = self._wanted
        if wanted.model == "tree":
            return [list(_tree_databases(wanted, existing)), list(self._series(existing, left))]
        tables = {table.name: table for table in existing.tables}
        steps = [[] if existing.databases else [self._table_database()]]
        return steps + [[sql] for table in wanted.tables for sql in _table(table, tables.get(table.name))]

    def _table_database(self) -> str:
        name, sql = self._wanted.root, f"CREATE DATABASE {sql_name(self._wanted.root)}"
        properties = [f"TIME_PARTITION_INTERVAL={_word(each)}" for each in self._wanted.databases.values()]
        if (ttl := self._wanted.ttls.get(name, "INF")) != "INF":
            if self._may_have_tree_database(f"root.{backquote(name)}"):
                self._notes.add(
                    f"The default TTL of {name} is left out, as it would also apply to root.{name}."
                )
            else:
                properties.append(f"TTL={_word(ttl)}")
        return f"{sql} WITH ({', '.join(properties)})" if properties else sql

    def _may_have_tree_database(self, path: str) -> bool:
        """The server applies the TTL of a database of tables to the subtree of the same name as well."""
        with suppress(ServerError), self._executor.dedicated() as connection:
            connection.execute("SET SQL_DIALECT=tree")
            return any(
                short_result(connection, f"SHOW DATABASES {each}", "Database")
                for each in (path, f"{path}.**")
            )
        return True

    def _series(self, existing: Catalog, left: set[str]) -> Iterator[str]:
        found: dict[str, tuple[bool, dict[str, Series]]] = {}
        for devices in existing.devices:
            found |= dict.fromkeys(
                devices.paths, (devices.aligned, {each.name: each for each in devices.series})
            )
        for devices in self._wanted.devices:
            definitions = {series.name: _definition(series) for series in devices.series}
            for path in devices.paths:
                aligned, present = found.get(path, (devices.aligned, {}))
                for series in devices.series if present else ():
                    if (old := present.get(series.name)) and (old != series or aligned != devices.aligned):
                        self._different.add(name := f"{path}.{tree_node(series.name)}")
                        _require_fit(name, series.type, old.type)
                missing = [definition for name, definition in definitions.items() if name not in present]
                if not aligned:
                    yield from (f"CREATE TIMESERIES {sql_path(path)}.{definition}" for definition in missing)
                elif missing and path not in left:
                    yield f"CREATE ALIGNED TIMESERIES {sql_path(path)} ({', '.join(missing)})"

    def _ttls(self) -> Iterator[tuple[str, str, str, str]]:
        """For each TTL that differs: its table or subtree, its rule, its value and its statement."""
        wanted = self._wanted
        if wanted.model == "tree":
            current = list_ttls(self._executor, wanted.root) if wanted.ttls else {}
            for rule, ttl in sorted(wanted.ttls.items()):
                if current.get(rule) != ttl:
                    path = sql_path(rule.removesuffix(".**")) + (".**" if rule.endswith(".**") else "")
                    yield wanted.root, rule, ttl, f"SET TTL TO {path} {_word(ttl)}"
            return
        current = {table.name: table.ttl for table in self._existing().tables}
        for table in wanted.tables:
            if table.ttl not in ("INF", current[table.name]):
                sql = f"ALTER TABLE {sql_name(table.name)} SET PROPERTIES TTL={_word(table.ttl)}"
                yield table.name, table.name, table.ttl, sql

    def _comment(self, table: Table) -> None:
        name = sql_name(table.name)
        comments = {f"TABLE {name}": table.comment}
        comments |= {f"COLUMN {name}.{sql_name(column.name)}": column.comment for column in table.columns}
        try:
            for subject, comment in comments.items():
                if comment is not None:
                    execute(self._executor, f"COMMENT ON {subject} IS ?", [comment], resend=True)
        except ServerError as error:
            if error.code != _SYNTAX_ERROR:
                raise
            self._observer.note(f"The comments of {table.name} are left out, since this server keeps none.")


def _tree_databases(wanted: Catalog, existing: Catalog) -> Iterator[str]:
    for name, interval in wanted.databases.items():
        if not any(is_within(name, other) or is_within(other, name) for other in existing.databases):
            yield f"CREATE DATABASE {sql_path(name)} WITH TIME_PARTITION_INTERVAL={_word(interval)}"


def _default_series(series: Series) -> Series:
    """What a server with default settings makes for a first value of this name and type."""
    return Series(series.name, series.type, _DEFAULT_ENCODINGS.get(series.type, "PLAIN"), "LZ4")


def _definition(series: Series) -> str:
    parts = [backquote(series.name) + (f"({backquote(series.alias)})" if series.alias else "")]
    parts.append(
        f"{_word(series.type)} ENCODING={_word(series.encoding)} COMPRESSOR={_word(series.compression)}"
    )
    for keyword, pairs in ("TAGS", series.tags), ("ATTRIBUTES", series.attributes):
        if pairs:
            parts.append(f"{keyword}({_pairs(pairs)})")
    return " ".join(parts)


def _table(table: Table, existing: Table | None) -> Iterator[str]:
    def definition(column: Column) -> str:
        return f"{sql_name(column.name)} {_word(column.type)} {_word(column.role)}"

    if existing is None:
        columns = ", ".join(map(definition, table.columns))
        yield f"CREATE TABLE {sql_name(table.name)} ({columns}) WITH (TTL='INF')"
        return
    present = {column.name: column for column in existing.columns}
    for column in table.columns:
        if column.role == "TIME":
            continue
        if (old := present.get(column.name)) is None:
            yield f"ALTER TABLE {sql_name(table.name)} ADD COLUMN {definition(column)}"
        elif old.role != column.role:
            raise DataError(
                f"{table.name}.{column.name} is a {column.role} in the source, but exists as a {old.role};"
                " name another table with --to, or another database with --database"
            )
        else:
            _require_fit(f"{table.name}.{column.name}", column.type, old.type)


def _require_fit(series: str, wanted: str, existing: str) -> None:
    texts = {wanted, existing} <= {"TEXT", "STRING"}
    if not texts and common_type([DataType[wanted], DataType[existing]]) != DataType[existing]:
        raise DataError(
            f"{series} is {wanted} in the source, but exists as {existing}, which would change its values;"
            " put the data elsewhere with --to"
        )


def _pairs(pairs: Mapping[str, str]) -> str:
    def literal(text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    return ", ".join(f"{literal(key)}={literal(value)}" for key, value in pairs.items())


def _word(value: Any) -> str:
    """A keyword or a number from a catalog, which may have come from a file that was edited."""
    if not str(value).replace("_", "").isalnum():
        raise DataError(f"the source's schema has {value!r} where a keyword or a number belongs")
    return str(value)
