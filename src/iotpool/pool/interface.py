"""What a `Pool` and a `PoolGroup` have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, runtime_checkable

from iotpool._core.pool.lease import Lease

T = TypeVar("T")
CountCallback = Callable[[Any, int], object]
StateCallback = Callable[[Any, bool], object]


@dataclass(frozen=True)
class PoolStats:
    """A snapshot. The first six describe the present, and the rest count from the start."""

    size: int
    idle: int
    in_use: int
    waiting: int
    min_size: int
    max_size: int
    leases: int
    waits: int
    timeouts: int
    wait_seconds: float
    longest_wait: float
    created: int
    connect_errors: int
    discarded: int
    forgotten: int


@runtime_checkable
class PoolLike(Protocol[T]):
    """A source of leases, for code that need not know whether it has one server or many."""

    @property
    def is_active(self) -> bool: ...
    def lease(self, timeout: float | None = None) -> Lease[T]: ...
    def try_lease(self) -> Lease[T] | None: ...
    def stats(self) -> PoolStats: ...
    def resize(self, min_size: int | None = None, max_size: int | None = None) -> None: ...
    def disconnect(self) -> None: ...
    def reconnect(self) -> None: ...
    def close(self) -> None: ...
