"""Asks a DataNode whether its cluster counts it as running. Until then it is given no regions."""

import ssl
from contextlib import closing

from iotpool.cluster.discovery import short_result
from iotpool.errors import AuthError, Error
from iotpool.local.folder import HOST
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection, Login

_TIMEOUT = 10


def is_running(port: int, *, tls: bool) -> bool:
    try:
        context = _unverified_context() if tls else None
        with closing(Connection.open(Address(HOST, port), tls=context, timeout=_TIMEOUT)) as connection:
            connection.log_in(Login("root", "root", "UTC"), table_model=False, database=None)
            nodes = short_result(connection, "SHOW DATANODES", "RpcPort", "Status")
    except AuthError:
        return True  # the password was changed; a node that checks it is at least serving
    except Error:
        return False
    return any(int(listed) == port and status != "Unknown" for listed, status in nodes)


def _unverified_context() -> ssl.SSLContext:
    """For our own process on loopback, to which we send only the default password."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
