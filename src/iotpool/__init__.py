"""Fast, safe writes from Python into Apache IoTDB."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from iotpool.errors import (
    AuthError,
    ConnectError,
    DataError,
    Error,
    NoSuchService,
    OutcomeUnknown,
    PartialCast,
    PartialWrite,
    PoolClosed,
    PoolTimeout,
    ServerError,
    TransientError,
    WriteError,
)

if TYPE_CHECKING:
    from iotpool.aio import AsyncSessionPool
    from iotpool.data.names import device_path
    from iotpool.data.rows import RowRecord, Tablet
    from iotpool.data.types import DataType
    from iotpool.frame import Report
    from iotpool.pool import Lease, Pool, PoolGroup, TcpPool
    from iotpool.query.result import Result
    from iotpool.session_pool import Session, SessionPool
    from iotpool.writer import Writer

__all__ = [
    "AsyncSessionPool",
    "AuthError",
    "ConnectError",
    "DataError",
    "DataType",
    "Error",
    "Lease",
    "NoSuchService",
    "OutcomeUnknown",
    "PartialCast",
    "PartialWrite",
    "Pool",
    "PoolClosed",
    "PoolGroup",
    "PoolTimeout",
    "Report",
    "Result",
    "RowRecord",
    "ServerError",
    "Session",
    "SessionPool",
    "Tablet",
    "TcpPool",
    "TransientError",
    "WriteError",
    "Writer",
    "device_path",
]

# Loaded on first use, so that `iotpool --help` and users of one part do not wait for the others.
_MODULES = {
    "AsyncSessionPool": "aio",
    "Result": "query.result",
    "DataType": "data.types",
    "device_path": "data.names",
    "Report": "frame",
    "Writer": "writer",
    **dict.fromkeys(("RowRecord", "Tablet"), "data.rows"),
    **dict.fromkeys(("Lease", "Pool", "PoolGroup", "TcpPool"), "pool"),
    **dict.fromkeys(("Session", "SessionPool"), "session_pool"),
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'iotpool' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"iotpool.{_MODULES[name]}"), name)
        return globals()[name]
