"""Makes a catalog's databases, tables and series on a server, and sets its TTLs.

What exists there already is never changed. TTLs come last, so that all rows are taken and counted.
"""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, sql_name, sql_path, tree_node
from iotpool.data.types import DataType
from iotpool.errors import DataError, ServerError
from iotpool.query.datasets import common_type
from iotpool.query.parallel import in_parallel
from iotpool.query.statements import execute
from iotpool.schema.catalog import Catalog, Column, Series, Table, is_within, list_tables, list_tree
from iotpool.transfer.job import THREADS, Observer

_SYNTAX_ERROR = 700


def existing_schema(executor: Executor, wanted: Catalog) -> Catalog:
    """What the server has of the place where ``wanted`` is to be made."""
    if wanted.model == "tree":
        return list_tree(executor, wanted.root)
    return list_tables(executor, wanted.tables[0].name if len(wanted.tables) == 1 else None)


def occupied(existing: Catalog) -> list[str]:
    """The tables, or the subtree, that may hold other data, which a TTL of ours could delete."""
    return [table.name for table in existing.tables] + ([existing.root] if existing.devices else [])


def missing_schema(wanted: Catalog, existing: Catalog, observer: Observer) -> list[list[str]]:
    """The statements that make what is missing, in steps. Those of one step can run in any order.

    It raises if something exists with a type or a role that does not fit.
    """
    if wanted.model == "tree":
        return [list(_tree_databases(wanted, existing)), list(_series(wanted, existing, observer))]
    tables = {table.name: table for table in existing.tables}
    steps = [[] if existing.databases else [_table_database(wanted)]]
    return steps + [[sql] for table in wanted.tables for sql in _table(table, tables.get(table.name))]


def run_steps(executor: Executor, steps: list[list[str]]) -> None:
    def run(sql: str) -> Iterator[None]:
        execute(executor, sql)
        yield

    for step in steps:
        with closing(in_parallel(run, step, THREADS)) as done:
            for _ in done:
                pass


def finish(executor: Executor, wanted: Catalog, others: list[str], observer: Observer) -> None:
    """Sets TTLs and comments. ``others`` is what was `occupied` before the transfer first began."""
    existing = existing_schema(executor, wanted)
    ttls = []
    for rule, ttl in sorted(wanted.ttls.items()) if wanted.model == "tree" else ():
        if existing.ttls.get(rule) != ttl:
            path = sql_path(rule.removesuffix(".**")) + ".**" * rule.endswith(".**")
            ttls.append((wanted.root, rule, f"SET TTL TO {path} {_word(ttl)}"))
    current = {table.name: table.ttl for table in existing.tables}
    for table in wanted.tables:
        if table.ttl not in ("INF", current[table.name]):
            sql = f"ALTER TABLE {sql_name(table.name)} SET PROPERTIES TTL={_word(table.ttl)}"
            ttls.append((table.name, table.name, sql))
        if table.name not in others:
            _comment(executor, table, observer)
    for place, subject, sql in ttls:
        if place in others:
            observer.note(
                f"The TTL of {subject} is not set, since {place} existed before. To set it, run: {sql}"
            )
        else:
            execute(executor, sql, resend=True)
    if applied := [
        subject for place, subject, sql in ttls if place not in others and not sql.endswith(" INF")
    ]:
        observer.note(
            f"Rows older than the TTL of {', '.join(applied)} are hidden from now on, as in the source."
        )


def _tree_databases(wanted: Catalog, existing: Catalog) -> Iterator[str]:
    for name, interval in wanted.databases.items():
        if not any(is_within(name, other) or is_within(other, name) for other in existing.databases):
            yield f"CREATE DATABASE {sql_path(name)} WITH TIME_PARTITION_INTERVAL={_word(interval)}"


def _series(wanted: Catalog, existing: Catalog, observer: Observer) -> Iterator[str]:
    found: dict[str, tuple[bool, dict[str, Series]]] = {}
    for devices in existing.devices:
        found |= dict.fromkeys(devices.paths, (devices.aligned, {each.name: each for each in devices.series}))
    different = []
    for devices in wanted.devices:
        for path in devices.paths:
            aligned, present = found.get(path, (devices.aligned, {}))
            for series in devices.series:
                if (old := present.get(series.name)) and (old != series or aligned != devices.aligned):
                    different.append(f"{path}.{tree_node(series.name)}")
                    _require_fit(different[-1], series.type, old.type)
            missing = [_definition(series) for series in devices.series if series.name not in present]
            if not aligned:
                yield from (f"CREATE TIMESERIES {sql_path(path)}.{definition}" for definition in missing)
            elif missing:
                yield f"CREATE ALIGNED TIMESERIES {sql_path(path)} ({', '.join(missing)})"
    if different:
        observer.note(f"{len(different):,} series, such as {different[0]}, keep their own definitions.")


def _definition(series: Series) -> str:
    parts = [backquote(series.name) + (f"({backquote(series.alias)})" if series.alias else "")]
    parts.append(
        f"{_word(series.type)} ENCODING={_word(series.encoding)} COMPRESSOR={_word(series.compression)}"
    )
    for keyword, pairs in ("TAGS", series.tags), ("ATTRIBUTES", series.attributes):
        if pairs:
            parts.append(f"{keyword}({_pairs(pairs)})")
    return " ".join(parts)


def _table_database(wanted: Catalog) -> str:
    properties = [f"TIME_PARTITION_INTERVAL={_word(interval)}" for interval in wanted.databases.values()]
    properties += [f"TTL={_word(ttl)}" for ttl in wanted.ttls.values() if ttl != "INF"]
    return f"CREATE DATABASE {sql_name(wanted.root)}" + (
        f" WITH ({', '.join(properties)})" if properties else ""
    )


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


def _comment(executor: Executor, table: Table, observer: Observer) -> None:
    name = sql_name(table.name)
    comments = {f"TABLE {name}": table.comment}
    comments |= {f"COLUMN {name}.{sql_name(column.name)}": column.comment for column in table.columns}
    try:
        for subject, comment in comments.items():
            if comment is not None:
                execute(executor, f"COMMENT ON {subject} IS ?", [comment], resend=True)
    except ServerError as error:
        if error.code != _SYNTAX_ERROR:
            raise
        observer.note(f"The comments of {table.name} are left out, since this server keeps none.")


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
