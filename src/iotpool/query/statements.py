"""Runs SQL. A statement that may have left is sent again only if `resend` says that is harmless."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any

from iotpool.cluster.executor import Executor
from iotpool.data.time import TimeConverter
from iotpool.pool.options import seconds
from iotpool.protocol.connection import Connection
from iotpool.query.cursor import Pages
from iotpool.query.parameters import bind
from iotpool.query.result import Result


def execute(caller: Executor, sql: str, params: Sequence[Any] = (), *, resend: bool = False) -> None:
    """Runs a statement and drops whatever rows it gives."""
    statement = _bound(caller, sql, params)

    def run(connection: Connection) -> None:
        reply = connection.execute(statement, fetch_size=1)
        if reply.moreData:
            connection.close_query(reply.queryId)

    caller.call(run, resend=resend)


def query(
    caller: Executor,
    sql: str,
    params: Sequence[Any] = (),
    *,
    timeout: float | None = None,
    resend: bool = False,
) -> Result:
    """`timeout` runs until the last page has arrived. Without one, the server's own limit holds."""
    timeout_ms = None if timeout is None else math.ceil(seconds("timeout", timeout, finite=True) * 1000)
    statement = _bound(caller, sql, params)

    def start(connection: Connection) -> tuple[Connection, Any]:
        # The width of a row is not known yet, so ask for a single block.
        return connection, connection.execute(statement, fetch_size=1, timeout_ms=timeout_ms)

    session = caller.pin()
    deadline = math.inf if timeout is None else monotonic() + timeout
    try:
        connection, reply = session.call(start, resend=resend)
        return Result(Pages(session, connection, reply, timeout_ms, deadline), _clock(caller))
    except BaseException:
        session.close()
        raise


def _bound(caller: Executor, sql: str, params: Sequence[Any]) -> str:
    if not isinstance(sql, str):
        raise TypeError(f"sql must be text, not {type(sql).__name__}")
    return bind(sql, params, table_model=caller.table_dialect, clock=_clock(caller))


def _clock(caller: Executor) -> TimeConverter:
    return TimeConverter(caller.server.precision, caller.settings.zone_id)
