"""Finds the other nodes of a cluster, by asking one of them."""

import logging
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from iotpool._core.rpc.tsblock_decoder import decode
from iotpool.data.types import DataType
from iotpool.errors import ServerError
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection

log = logging.getLogger("iotpool.cluster")

# The first needs IoTDB 2.0.8, the second an administrator.
_LISTINGS = ("SHOW AVAILABLE URLS", "SHOW DATANODES")
_TIMEOUT_MS = 10_000


def other_nodes(connection: Connection) -> list[Address]:
    """The addresses that the other nodes advertise, if these hold from here.

    They do if the address by which we reached this node is among them. Behind Docker, a tunnel or a load
    balancer it is not, and a login there would give the password to whatever listens.
    """
    advertised = _advertised_nodes(connection)
    others = [address for address in advertised if address not in (connection.address, connection.peer)]
    if len(advertised) < 2:
        return []  # A single node is already reached, whatever it calls itself.
    is_listed = len(others) < len(advertised)
    usable = [address for address in others if is_listed and _is_reachable(address, connection.peer)]
    if unusable := [str(address) for address in others if address not in usable]:
        log.info(
            "the cluster of %s advertises %s, which may not lead to its nodes from here and will not be used;"
            " give the address of each node, or set dn_rpc_address on each to one that its clients can reach",
            connection.address,
            ", ".join(unusable),
        )
    return usable


def _advertised_nodes(connection: Connection) -> list[Address]:
    for statement in _LISTINGS:
        with suppress(ServerError):
            rows = short_result(connection, statement, "RpcAddress", "RpcPort")
            return [Address(host, int(port)) for host, port in rows]
    log.info(
        "%s does not list its cluster's nodes to this user; give the address of each", connection.address
    )
    return []


def _is_reachable(address: Address, peer: Address) -> bool:
    """A node left at the default dn_rpc_address, 0.0.0.0 or 127.0.0.1, would point us at our own machine."""
    try:
        host = ip_address("127.0.0.1" if address.host == "localhost" else address.host)
    except ValueError:
        return True  # a host name
    return not host.is_unspecified and (not host.is_loopback or ip_address(peer.host).is_loopback)


def short_result(connection: Connection, sql: str, *names: str) -> list[tuple[Any, ...]]:
    """Some columns of a short result. Unlike `Result`, this needs only a connection and no pool."""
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
