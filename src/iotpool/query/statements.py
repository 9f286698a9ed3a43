"""Runs SQL statements. One that may have left is sent again only if the caller passes ``resend``."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from iotpool.cluster.executor import Executor
from iotpool.data.time import TimeConverter
from iotpool.errors import ServerError
from iotpool.pool.options import seconds
from iotpool.protocol.connection import Connection
from iotpool.query.cursor import Cursor
from iotpool.query.parameters import bind
from iotpool.query.result import Result

_NAME = r'(?:\w++|"(?:[^"]|"")*+")'
_SOURCE_TABLE = re.compile(rf"\b(?:from\b|join\b|data\s*+=>)\s*+({_NAME}(?:\.{_NAME})?)", re.IGNORECASE)


def execute(executor: Executor, sql: str, params: Sequence[Any] = (), *, resend: bool = False) -> None:
    """Runs a statement, and drops whatever rows it gives."""
    statement = _with_params(executor, sql, params)

    def run(connection: Connection) -> None:
        reply = connection.execute(statement, fetch_size=1)
        if reply.moreData:
            connection.close_query(reply.queryId)

    executor.call(run, resend=resend)


def query(
    executor: Executor,
    sql: str,
    params: Sequence[Any] = (),
    *,
    timeout: float | None = None,
    resend: bool = False,
) -> Result:
    """Runs a query. ``timeout`` runs until the last page has arrived, and replaces the server's limit."""
    timeout_ms = None if timeout is None else math.ceil(seconds("timeout", timeout, finite=True) * 1000)
    statement = _with_params(executor, sql, params)

    def start(connection: Connection) -> tuple[Connection, Any]:
        # The width of a row is not known yet, so ask for a single block.
        return connection, connection.execute(statement, fetch_size=1, timeout_ms=timeout_ms)

    session = executor.pin()
    try:
        connection, reply = session.call(start, resend=resend)
        may_have_tags = session.table_dialect and "STRING" in (reply.dataTypeList or ())
        # Only our own queries are resent, and those know their tags.
        roles = _roles(session, sql) if may_have_tags and not resend else {}
        return Result(Cursor(session, connection, reply, timeout_ms), clock_of(executor), roles)
    except BaseException:
        session.close()
        raise


def clock_of(executor: Executor) -> TimeConverter:
    """The converter between the server's ticks and times in the pool's zone."""
    settings = executor.settings
    return TimeConverter(executor.server.precision, settings.zone_id, settings.time_unit)


def _with_params(executor: Executor, sql: str, params: Sequence[Any]) -> str:
    if not isinstance(sql, str):
        raise TypeError(f"sql must be text, not {type(sql).__name__}")
    return bind(sql, params, table_model=executor.table_dialect, time_converter=clock_of(executor))


def _roles(session: Executor, sql: str) -> dict[str, str]:
    """The tags and attributes of the tables that a query reads. The reply to a query does not mark them."""
    roles = {}
    for table in dict.fromkeys(_SOURCE_TABLE.findall(sql)):
        with suppress(ServerError):  # It may be the name of a subquery or of a function.
            for name, _, category in query(session, f"DESCRIBE {table}"):
                if category in ("TAG", "ATTRIBUTE"):
                    roles[name] = category.lower()
    return roles
