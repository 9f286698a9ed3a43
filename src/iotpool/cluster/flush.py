"""Makes acknowledged writes survive a crash of the server."""

import re
import secrets

from iotpool.cluster.discovery import short_result
from iotpool.cluster.executor import Executor
from iotpool.data.names import split_path, sql_name, sql_path
from iotpool.errors import AuthError, ServerError
from iotpool.protocol.connection import Connection
from iotpool.protocol.status import NO_DATABASE, NO_PERMISSION, TransientError

# A cluster flushes every node that it can reach, and names the others in the text of its refusal.
_FAILED_NODE = re.compile(r"code:1007, message:Failed to FLUSH on DataNode: \{id=(\d+),.*?exception: ([^)]*)")


class Checkpoints:
    """A checkpoint is a FLUSH that succeeded with no connection lost since the previous one.

    Make this before the first write. One thread takes checkpoints; any may call `wrote`.
    """

    def __init__(self, caller: Executor) -> None:
        self._caller = caller
        self._interruptions = caller.interruptions
        self._families: set[str] = set()
        self._dead_nodes: set[int] = set()
        self._allowed: bool | None = None

    @property
    def allowed(self) -> bool:
        """Whether the user may FLUSH."""
        if self._allowed is None:
            self._allowed = self._ask(None)
        return self._allowed

    def _ask(self, deadline: float | None) -> bool:
        """Naming a database that cannot exist asks without flushing any."""
        name = f"iotpool_{secrets.token_hex(16)}"
        statement = f"FLUSH {name}" if self._caller.table_dialect else f"FLUSH root.{name}"
        try:
            self._caller.call(
                lambda connection: connection.execute(statement), resend=True, deadline=deadline
            )
        except ServerError as error:
            if isinstance(error, TransientError) or (
                isinstance(error, AuthError) and error.code != NO_PERMISSION
            ):
                raise
            return error.code != NO_PERMISSION
        return True

    def require(self, deadline: float | None = None) -> None:
        self._allowed = self._allowed or self._ask(deadline)
        if not self._allowed:
            raise AuthError(
                f"durable=True needs FLUSH, which the user {self._caller.settings.username!r} may not run; "
                "grant the SYSTEM privilege",
                code=NO_PERMISSION,
            )

    @property
    def interrupted(self) -> bool:
        """Whether the next `take` is already sure to be False."""
        return self._caller.interruptions != self._interruptions

    def wrote(self, target: str) -> None:
        """Notes a device or a prefix of devices, to narrow the FLUSH. With none noted, all is flushed."""
        if self._caller.database is None:
            self._families.add(_family(target))

    def take(self, deadline: float | None = None) -> bool:
        """True: all that was acknowledged before this call is durable.

        False: the server may have restarted. Resend all since the last True, then take another.
        """
        # Also after a loss: the reconnection then falls into this interval, and does not spoil the next.
        dead_nodes = self.flush(deadline)
        interruptions = self._caller.interruptions
        is_unbroken = interruptions == self._interruptions and dead_nodes <= self._dead_nodes
        self._interruptions, self._dead_nodes = interruptions, dead_nodes
        return is_unbroken

    def flush(self, deadline: float | None = None) -> set[int]:
        """The FLUSH alone, which vouches for nothing. Returns the ids of the nodes that are down."""
        return self._caller.call(
            lambda connection: _flush(connection, self._databases(connection)), resend=True, deadline=deadline
        )

    def flush_late_rows(self) -> None:
        """Flushes only rows that came out of order, so that live data is not cut into small files."""
        self._caller.call(
            lambda connection: _flush(connection, self._databases(connection), "FALSE"), resend=True
        )

    def _databases(self, connection: Connection) -> list[str]:
        """Those to flush, as SQL. An empty list stands for all."""
        if self._caller.database is not None:
            return [sql_name(self._caller.database)]
        families = self._families.copy()
        if not families or self._caller.table_dialect:
            return []
        try:
            listed = [name for (name,) in short_result(connection, "SHOW DATABASES", "Database")]
        except AuthError:
            return []
        written = [name for name in listed if _family(name) in families]
        return [sql_path(name) for name in written] if set(map(_family, written)) == families else []


def _flush(connection: Connection, databases: list[str], in_order: str = "") -> set[int]:
    try:
        connection.execute(f"FLUSH {', '.join(databases)} {in_order}".rstrip())
    except ServerError as error:
        if error.code == NO_DATABASE and databases:
            return _flush(connection, [], in_order)
        failed = {int(node_id): cause for node_id, cause in _FAILED_NODE.findall(str(error))}
        if not failed or len(failed) != str(error).count("TSStatus(code:"):
            raise
        # A node that is only slow still holds rows in memory. One that refuses connections holds none.
        doubtful = {node_id for node_id, cause in failed.items() if "Connection refused" not in cause}
        if doubtful and not doubtful <= _given_up_nodes(connection):
            raise TransientError(str(error), code=error.code) from error
        return set(failed)
    return set()


def _given_up_nodes(connection: Connection) -> set[int]:
    nodes = short_result(connection, "SHOW DATANODES", "NodeID", "Status")
    return {node_id for node_id, status in nodes if status == "Unknown"}


def _family(path: str) -> str:
    """The node below ``root``. A device's database, however deep, shares it."""
    return "".join(split_path(path)[1:2])
