"""Asking a node who else is in its cluster, and proving that a node is in it."""

import secrets
from contextlib import suppress
from typing import Any

from iotpool._core.rpc.tsblock_decoder import decode
from iotpool.data.types import DataType
from iotpool.errors import ServerError
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection

# The first needs IoTDB 2.0.8, the second an administrator.
_LISTINGS = ("SHOW AVAILABLE URLS", "SHOW DATANODES")
_WILDCARD_HOSTS = ("0.0.0.0", "::")
_TIMEOUT_MS = 10_000


def advertised_nodes(connection: Connection) -> list[Address]:
    """The addresses that the cluster's nodes give for themselves. Empty if the server will not tell."""
    for statement in _LISTINGS:
        with suppress(ServerError):
            rows = short_result(connection, statement, "RpcAddress", "RpcPort")
            return [Address(host, int(port)) for host, port in rows if host not in _WILDCARD_HOSTS]
    return []


def cluster_id(connection: Connection) -> str | None:
    """None if the user may not ask."""
    try:
        return next((found for (found,) in short_result(connection, "SHOW CLUSTERID", "ClusterId")), None)
    except ServerError:
        return None


def shares_queries(member: Connection, candidate: Connection) -> bool:
    """A proof that needs no privilege: `candidate` sees a query with a random name that `member` holds open.

    Both must speak the table dialect. The join's only purpose is to fill more than one page.
    """
    mark = f"iotpool_{secrets.token_hex(16)}"
    keywords = "information_schema.keywords"
    held = member.execute(f"SELECT a.word AS {mark} FROM {keywords} a, {keywords} b", fetch_size=1)
    if not held.moreData:
        raise ServerError("the server finished the query that it was to hold open")
    try:
        return any(mark in statement for (statement,) in short_result(candidate, "SHOW QUERIES", "Statement"))
    finally:
        member.close_query(held.queryId)


def short_result(connection: Connection, sql: str, *names: str) -> list[tuple[Any, ...]]:
    """Some columns of a short result. `Result` cannot serve here, since it stands on the finished pool."""
    reply = connection.execute(sql, timeout_ms=int(min(_TIMEOUT_MS, connection.timeout * 1000)))
    blocks, page = list(reply.queryResult or ()), reply
    while page.moreData:
        page = connection.fetch(reply.queryId, 1)
        blocks += page.queryResult or ()
    columns = [column.lower() for column in reply.columns or ()]
    if not all(name.lower() in columns for name in names):
        raise ServerError(f"the answer to {sql} lacks {' or '.join(names)}")
    indexes = [columns.index(name.lower()) for name in names]
    places = reply.columnIndex2TsBlockColumnIndexList or range(len(columns))
    wanted = {places[index]: DataType[reply.dataTypeList[index]] for index in indexes}
    _, *vectors = decode(blocks, [None, *map(wanted.get, range(len(columns)))])
    return list(
        zip(*(vector.to_list() for index in indexes if (vector := vectors[places[index]])), strict=True)
    )
