"""Asks the server for the types of existing series."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from iotpool.cluster.executor import Executor
from iotpool.data.names import backquote, split_path, split_series, sql_name, sql_path
from iotpool.errors import AuthError, ServerError
from iotpool.protocol.status import NO_DATABASE, NO_PERMISSION, UNCLASSIFIED, TransientError
from iotpool.query.result import Row
from iotpool.query.statements import query

Found = dict[str, dict[str, str]]
"""For each device, its fields' type names."""

_NO_ROWS = "WHERE time < 0 AND time > 0"
_FEW_DEVICES = 8
_FEW_NAMES = 64
_SERIES_A_QUERY = 5000
# The table or its database is missing (an old server says 701).
_NO_TABLE = frozenset({NO_DATABASE, 550, 701})


def describe_table(caller: Executor, table: str, *, or_hidden: bool = True) -> list[tuple[str, str, str]]:
    """The name, type and category of each column; none if there is no such table."""
    try:
        return [(row[0], row[1], row[2]) for row in query(caller, f"DESCRIBE {sql_name(table)}", resend=True)]
    except ServerError as error:
        is_missing = error.code in _NO_TABLE or (error.code == UNCLASSIFIED and caller.server.is_beta)
        if is_missing or (or_hidden and error.code == NO_PERMISSION):
            return []
        raise


def require_readable(caller: Executor, devices: Sequence[str]) -> None:
    """Raises AuthError for a device that the user may not read. A tree query would only show nothing."""
    user = caller.settings.username
    if user == "root" or not devices:
        return
    grants = query(caller, f"LIST PRIVILEGES OF USER {backquote(user)}", resend=True)
    scopes = [scope for _, scope, privilege, _ in grants if privilege in ("READ_DATA", "WRITE_DATA")]
    subtrees = tuple(scope.removesuffix("**") for scope in scopes if scope.endswith(".**"))
    singles = {split_series(scope)[0] for scope in scopes}
    for device in devices:
        if device not in singles and not f"{device}.".startswith(subtrees):
            raise AuthError(
                f"the user {user!r} may not read {device};"
                f" an administrator can run: GRANT READ_DATA ON {device}.** TO USER {user}",
                code=NO_PERMISSION,
            )


def find_series(caller: Executor, paths: Sequence[str], names: Sequence[str]) -> Found:
    """At least those of ``names`` that exist, for each device."""
    found: Found = {path: {} for path in paths}
    unsettled = paths if len(paths) <= _FEW_DEVICES else list(_by_pattern(caller, found, names))
    step = max(1, min(200, _SERIES_A_QUERY // len(names)))
    for start in range(0, len(unsettled), step):
        for series, type_name in _select(caller, map(sql_path, unsettled[start : start + step]), names):
            _note(found, series, type_name)
    return found


def keeps_two_decimals(caller: Executor, device: str, name: str) -> bool:
    """Whether a FLOAT or DOUBLE series has an encoding that rounds its values when they go to disk."""
    listing = _listing(caller, f"SHOW TIMESERIES {sql_path(device)}.{backquote(name)}")
    return any(row[4] in ("RLE", "TS_2DIFF") for row in listing)


def find_templates(caller: Executor) -> Found:
    """For each path on which a device template is set, the fields that devices at or below it will get."""
    found: Found = {}
    for name, paths in templates_in_use(partial(_listing, caller)):
        nodes = _listing(caller, f"SHOW NODES IN DEVICE TEMPLATE {backquote(name)}")
        fields = {split_path(node)[0]: type_name for node, type_name, *_ in nodes}
        found.update(dict.fromkeys(paths, fields))
    return found


def templates_in_use(ask: Callable[[str], Iterable[Row]]) -> Iterator[tuple[str, list[str]]]:
    """The name of each device template that is set somewhere, and those paths."""
    for (name,) in list(ask("SHOW DEVICE TEMPLATES")):
        if paths := [path for (path,) in ask(f"SHOW PATHS SET DEVICE TEMPLATE {backquote(name)}")]:
            yield name, paths


def families(paths: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Devices of one depth below one node, and the narrowest pattern that matches them all."""
    grouped = defaultdict(list)
    for path in paths:
        nodes = split_path(path)
        grouped[len(nodes), nodes[1]].append((path, nodes))
    for family in grouped.values():
        levels = itertools.islice(zip(*(nodes for _, nodes in family), strict=True), 1, None)
        pattern = "root." + ".".join(backquote(level[0]) if len(set(level)) == 1 else "*" for level in levels)
        yield pattern, [path for path, _ in family]


def _by_pattern(caller: Executor, found: Found, names: Sequence[str]) -> Iterator[str]:
    """Lists whole families of devices, a query each, and yields the devices that this left in doubt."""
    for pattern, paths in families(found):
        if len(paths) <= _FEW_DEVICES:
            yield from paths
            continue
        # A few devices of a vast family are quicker to ask for by name.
        limit = 4 * len(paths) * len(names) + 1000
        listed = 0
        for row in query(caller, f"SHOW TIMESERIES {pattern}.* LIMIT {limit}", resend=True):
            listed += 1
            _note(found, row[0], row[3], alias=row[1])
        # SHOW hides series from a user who may only write to them; SELECT does not.
        may_hide = caller.settings.username != "root"
        if listed == limit or (may_hide and (listed or _select(caller, [pattern], names, "SLIMIT 1"))):
            yield from (path for path in paths if not found[path].keys() >= set(names))


def _select(
    caller: Executor, devices: Iterable[str], names: Sequence[str], limit: str = ""
) -> list[tuple[str, str]]:
    fields = ", ".join(map(backquote, names)) if len(names) <= _FEW_NAMES else "*"
    try:
        with query(
            caller, f"SELECT {fields} FROM {', '.join(devices)} {_NO_ROWS} {limit}", resend=True
        ) as result:
            return [(name, kind.name) for name, kind in zip(result.columns, result.types, strict=True)][1:]
    except ServerError as error:
        if error.code != NO_PERMISSION:
            raise
        return []


def _listing(caller: Executor, sql: str) -> list[Row]:
    """Empty if the user may not see it, or its subject has just gone."""
    try:
        return list(query(caller, sql, resend=True))
    except TransientError:
        raise
    except ServerError:
        return []


def _note(found: Found, series: str, type_name: str, alias: str | None = None) -> None:
    path, name = split_series(series)
    if (fields := found.get(path)) is not None:
        fields[name] = type_name
        if alias:
            fields[split_path(alias)[0]] = fields[name]
