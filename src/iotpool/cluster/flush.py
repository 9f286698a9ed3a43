"""Runs FLUSH, which moves acknowledged rows from a server's memory to its disk."""

import re
import secrets
from collections.abc import Collection
from functools import partial

from iotpool.cluster.discovery import short_result
from iotpool.cluster.executor import Executor
from iotpool.cluster.retry import is_transient
from iotpool.data.names import sql_name, sql_path
from iotpool.errors import AuthError, ServerError, TransientError
from iotpool.protocol import versions
from iotpool.protocol.connection import Connection
from iotpool.protocol.status import NO_DATABASE, NO_PERMISSION

# A cluster flushes every node that it can reach, and names the others in the text of its refusal.
_FAILED_NODE = re.compile(
    r"code:(?:1007|301), message:Failed to FLUSH on DataNode: \{id=(\d+),.*?exception: ([^)]*)"
)


def may_flush(executor: Executor) -> bool:
    try:
        executor.call(_try_flushing, resend=True)
    except AuthError as error:
        if is_transient(error):
            raise
        return False
    return True


def _try_flushing(connection: Connection) -> None:
    """Raises unless the user may flush. It names a database that cannot exist, and so flushes nothing."""
    name = f"iotpool_{secrets.token_hex(16)}"
    try:
        connection.execute(f"FLUSH {name}" if _speaks_tables(connection) else f"FLUSH root.{name}")
    except ServerError as error:
        if isinstance(error, AuthError | TransientError):
            raise


def _speaks_tables(connection: Connection) -> bool:
    return connection.state is not None and connection.state.table_model


def flush_denied(executor: Executor) -> AuthError:
    """The error for a user who asks for durability and may not flush."""
    advice = "grant the SYSTEM privilege"
    if not executor.server.has(versions.FLUSH_PRIVILEGE):
        advice = "on this server only root may"
    user = executor.settings.username
    return AuthError(
        f"the user {user!r} may not run FLUSH, which puts rows on the server's disk; {advice}",
        code=NO_PERMISSION,
    )


def flush(executor: Executor, places: Collection[str], *, late_rows_only: bool = False) -> set[int]:
    """Flushes the databases of ``places``: tree paths, or names of databases with tables.

    Flushing only rows that came out of order keeps live data from being cut into small files.
    Returns the ids of the cluster's nodes that are down.
    """
    return executor.call(partial(_flush, places, "FALSE" if late_rows_only else ""), resend=True)


def _flush(places: Collection[str], option: str, connection: Connection) -> set[int]:
    is_table = _speaks_tables(connection)
    databases = sorted(map(sql_name, places)) if is_table else _tree_databases(connection, places)
    if databases == []:
        _try_flushing(connection)  # They have been dropped, unless they are hidden from this user.
        return set()
    try:
        connection.execute(f"FLUSH {', '.join(databases or ())} {option}".rstrip())
    except ServerError as error:
        if error.code != NO_DATABASE:
            return _dead_nodes(connection, error)
        if not is_table:
            raise TransientError(str(error), code=error.code) from error  # Another look will not list it.
        if len(places) > 1:
            return {node for place in places for node in _flush([place], option, connection)}
    return set()


def _tree_databases(connection: Connection, paths: Collection[str]) -> list[str] | None:
    """As SQL. None stands for all, if the server will not list them."""
    try:
        listed = {name for (name,) in short_result(connection, "SHOW DATABASES", "Database")}
    except ServerError as error:
        if is_transient(error):
            raise
        return None
    written: set[str] = set()
    while paths:
        written |= listed.intersection(paths)
        paths = {path.rpartition(".")[0] for path in paths if "." in path}
    return sorted(map(sql_path, written))


def _dead_nodes(connection: Connection, error: ServerError) -> set[int]:
    """Raises unless the FLUSH failed only on nodes that are down."""
    failed = {int(node_id): cause for node_id, cause in _FAILED_NODE.findall(str(error))}
    if not failed or len(failed) != str(error).count("TSStatus(code:"):
        raise error
    # A node that is only slow still holds rows in memory. One that refuses connections holds none.
    if doubtful := {node_id for node_id, cause in failed.items() if "Connection refused" not in cause}:
        nodes = short_result(connection, "SHOW DATANODES", "NodeID", "Status")
        if not doubtful <= {node_id for node_id, status in nodes if status == "Unknown"}:
            raise TransientError(str(error), code=error.code) from error
    return set(failed)
