"""Asks the server about its schema: which series exist, in which types, and where they hold rows."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, split_path, split_series, sql_name, sql_path
from iotpool.errors import AuthError, ServerError, TransientError
from iotpool.protocol import versions
from iotpool.protocol.status import NO_DATABASE, NO_PERMISSION, UNCLASSIFIED
from iotpool.query.result import Row
from iotpool.query.statements import query

Fields = dict[str, dict[str, str]]
"""For each device, the type name of each of its fields."""

# A query that names its devices costs the server some 20 times more for each than one with a pattern.
FEW_DEVICES = 8
_DEVICES_A_QUERY = 200
_SERIES_A_QUERY = 5000
_FEW_NAMES = 64
_NO_ROWS = "WHERE time < 0 AND time > 0"
# The table or its database is missing. An old server says 701.
_NO_TABLE = frozenset({NO_DATABASE, 550, 701})


def describe_table(executor: Executor, table: str, *, or_hidden: bool = True) -> list[tuple[str, str, str]]:
    """The name, type and category of each column. Empty if the table is missing or, by default, hidden."""
    try:
        return [row[:3] for row in query(executor, f"DESCRIBE {sql_name(table)}", resend=True)]
    except ServerError as error:
        has_codes = executor.server.has(versions.CODES_FOR_MISSING_OBJECTS)
        is_missing = error.code in _NO_TABLE or (error.code == UNCLASSIFIED and not has_codes)
        if is_missing or (or_hidden and error.code == NO_PERMISSION):
            return []
        raise


def find_series(
    executor: Executor, paths: Sequence[str], names: Sequence[str] | None, ordinary: set[str] | None = None
) -> Fields:
    """For each device, at least those of ``names`` that exist, be they aliases. For None, all but aliases.

    ``ordinary`` gets the devices whose series were all seen to have default encodings, and no alias.
    """
    found: Fields = {path: {} for path in paths}
    in_doubt = paths if len(paths) <= FEW_DEVICES else list(_list_families(executor, found, names, ordinary))
    step = max(1, min(_DEVICES_A_QUERY, _SERIES_A_QUERY // (len(names) if names else _FEW_NAMES)))
    for start in range(0, len(in_doubt), step):
        for series, type_name in _header(executor, map(sql_path, in_doubt[start : start + step]), names):
            _note(found, series, type_name)
    return found


def families(paths: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Devices of one depth below one node, and the narrowest pattern that matches them all."""
    grouped = defaultdict(list)
    for path in paths:
        nodes = split_path(path) if "`" in path else path.split(".")
        grouped[len(nodes), nodes[1]].append((path, nodes))
    for family in grouped.values():
        levels = itertools.islice(zip(*(nodes for _, nodes in family), strict=True), 1, None)
        pattern = "root." + ".".join(backquote(level[0]) if len(set(level)) == 1 else "*" for level in levels)
        yield pattern, [path for path, _ in family]


def _list_families(
    executor: Executor, found: Fields, names: Sequence[str] | None, ordinary: set[str] | None
) -> Iterator[str]:
    """Lists whole families of devices into ``found``, and yields the devices that this left in doubt."""
    for pattern, paths in families(found):
        if len(paths) <= FEW_DEVICES:
            yield from paths
            continue
        # A few devices of a vast family are quicker to ask for by name.
        limit = 4 * len(paths) * (len(names) if names else _FEW_NAMES) + 1000
        listed, is_ordinary = 0, True
        for row in query(executor, f"SHOW TIMESERIES {pattern}.* LIMIT {limit}", resend=True):
            listed += 1
            _note(found, row[0], row[3], alias=row[1] if names else None)
            is_ordinary = is_ordinary and _is_ordinary(row)
        if ordinary is not None and is_ordinary and listed < limit:
            ordinary.update(path for path in paths if found[path])
        # SHOW hides series from a user who may only write to them; SELECT does not.
        may_hide = executor.settings.username != "root"
        if listed == limit or (may_hide and (listed or _header(executor, [pattern], names, "SLIMIT 1"))):
            yield from (path for path in paths if not (names and found[path].keys() >= set(names)))


def _is_ordinary(row: Row) -> bool:
    """Whether a row of SHOW TIMESERIES has no alias or deadband, is no view, and is kept as by default."""
    is_exact = row[4] == "GORILLA" or row[3] not in ("FLOAT", "DOUBLE")
    return is_exact and (row[1], row[5], row[8], row[10]) == (None, "LZ4", None, "BASE")


def _header(
    executor: Executor, devices: Iterable[str], names: Sequence[str] | None, limit: str = ""
) -> list[tuple[str, str]]:
    """The path and type name of each series that a query of these devices would show.

    IoTDB 2.0.12 shows none for a device that was made above the path of a template.
    """
    fields = ", ".join(map(backquote, names)) if names and len(names) <= _FEW_NAMES else "*"
    sql = f"SELECT {fields} FROM {', '.join(devices)} {_NO_ROWS} {limit}"
    try:
        with query(executor, sql, resend=True) as result:
            return [(name, kind.name) for name, kind in zip(result.columns, result.types, strict=True)][1:]
    except AuthError as error:
        if error.code != NO_PERMISSION:
            raise
        return []


def _note(found: Fields, series: str, type_name: str, alias: str | None = None) -> None:
    path, name = split_series(series)
    if (fields := found.get(path)) is not None:
        fields[name] = type_name
        if alias:
            fields[split_path(alias)[0]] = type_name


def find_templates(executor: Executor) -> Fields:
    """For each path on which a device template is set, the fields that devices at or below it will get."""
    found: Fields = {}
    for name, paths in templates_in_use(partial(_listing, executor)):
        nodes = _listing(executor, f"SHOW NODES IN DEVICE TEMPLATE {backquote(name)}")
        fields = {split_path(node)[0]: type_name for node, type_name, *_ in nodes}
        found.update(dict.fromkeys(paths, fields))
    return found


def templates_in_use(ask: Callable[[str], Iterable[Row]]) -> Iterator[tuple[str, list[str]]]:
    """The name of each device template that is set somewhere, and those paths."""
    for (name,) in list(ask("SHOW DEVICE TEMPLATES")):
        if paths := [path for (path,) in ask(f"SHOW PATHS SET DEVICE TEMPLATE {backquote(name)}")]:
            yield name, paths


def aliases(executor: Executor, device: str) -> dict[str, str]:
    """The alias of each field of a device that has one. Empty for a user who may not read its schema."""
    listing = _listing(executor, f"SHOW TIMESERIES {sql_path(device)}.*")
    return {split_series(series)[1]: split_path(alias)[0] for series, alias, *_ in listing if alias}


def keeps_two_decimals(executor: Executor, device: str, name: str) -> bool:
    """Whether a FLOAT or DOUBLE series has an encoding that rounds its values when they go to disk."""
    listing = _listing(executor, f"SHOW TIMESERIES {sql_path(device)}.{backquote(name)}")
    return any(row[4] in ("RLE", "TS_2DIFF") for row in listing)


def require_readable(executor: Executor, devices: Sequence[str]) -> None:
    """Raises AuthError for a device that the user may not read. A tree query would only show nothing."""
    user = executor.settings.username
    if user == "root" or not devices:
        return
    grants = query(executor, f"LIST PRIVILEGES OF USER {backquote(user)}", resend=True)
    scopes = [scope for _, scope, privilege, _ in grants if privilege in ("READ_DATA", "WRITE_DATA")]
    subtrees = tuple(scope.removesuffix("**") for scope in scopes if scope.endswith(".**"))
    with_a_readable_series = {split_series(scope)[0] for scope in scopes}
    for device in devices:
        if device not in with_a_readable_series and not f"{device}.".startswith(subtrees):
            raise AuthError(
                f"the user {user!r} may not read {device};"
                f" an administrator can run: GRANT READ_DATA ON {device}.** TO USER {user}",
                code=NO_PERMISSION,
            )


def has_more_devices(executor: Executor, pattern: str, count: int) -> bool:
    """Whether more than so many devices match a pattern."""
    return bool(_listing(executor, f"SHOW DEVICES {pattern} LIMIT 1 OFFSET {count}"))


def devices_with_rows(executor: Executor, patterns: Sequence[str], first: int, last: int) -> set[str]:
    """Those of the devices that match ``patterns`` that have a row between two times."""
    span = f"time >= {first} AND time <= {last}"
    if len(patterns) == 1 and executor.settings.username == "root":  # It is five times cheaper.
        sql = f"SHOW DEVICES {patterns[0]} WHERE {span}"
        return {row[0] for row in query(executor, sql, resend=True)}
    found = set()
    for start in range(0, len(patterns), _DEVICES_A_QUERY):
        devices = ", ".join(patterns[start : start + _DEVICES_A_QUERY])
        sql = f"SELECT max_time(*) FROM {devices} WHERE {span} ALIGN BY DEVICE"
        rows = query(executor, sql, resend=True).rows(ticks=True)
        found |= {device for device, *times in rows if any(time is not None for time in times)}
    return found


def table_has_rows(executor: Executor, table: str, time: str, since: int) -> bool:
    """Whether a table, whose time column is ``time``, has a row at this time or later."""
    sql = f"SELECT {sql_name(time)} FROM {sql_name(table)} WHERE {sql_name(time)} >= {since} LIMIT 1"
    return bool(list(query(executor, sql, resend=True).rows(ticks=True)))


def has_value(executor: Executor, target: str, name: str, time: str, first: int, last: int) -> bool:
    """Whether a field of a table or device has a value between two times."""
    if executor.database is None:
        name, target = backquote(name), sql_path(target)
    else:
        name, target, time = map(sql_name, (name, target, time))
    sql = f"SELECT count({name}) FROM {target} WHERE {time} >= {first} AND {time} <= {last}"
    try:
        return any(count for (count,) in query(executor, sql, resend=True))
    except AuthError:
        return True  # Who may not read cannot rule it out.


def _listing(executor: Executor, sql: str) -> list[Row]:
    """Empty if the user may not see it, or its subject has just gone."""
    try:
        return list(query(executor, sql, resend=True))
    except TransientError:
        raise
    except ServerError:
        return []
