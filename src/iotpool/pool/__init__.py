"""Generic pools of connections or other resources. They know nothing of IoTDB or MQTT."""

from iotpool._core.pool.lease import Lease
from iotpool.pool.group import PoolGroup
from iotpool.pool.pool import Pool, PoolLike, PoolStats
from iotpool.pool.tcp import TcpPool

__all__ = ["Lease", "Pool", "PoolGroup", "PoolLike", "PoolStats", "TcpPool"]
