"""Pools that count, wait, make and destroy. They know nothing of IoTDB or MQTT."""

from iotpool._core.pool.lease import Lease
from iotpool.pool.group import PoolGroup
from iotpool.pool.interface import PoolLike, PoolStats
from iotpool.pool.pool import Pool
from iotpool.pool.tcp import TcpPool

__all__ = ["Lease", "Pool", "PoolGroup", "PoolLike", "PoolStats", "TcpPool"]
