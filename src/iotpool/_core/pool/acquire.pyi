from collections.abc import Hashable, Iterable
from typing import Any, final

from iotpool._core.pool.lease import Lease
from iotpool._core.pool.slots import Slots

@final
class Member:
    def __init__(self, server_id: Hashable, slots: Slots) -> None: ...

@final
class Route:
    def __init__(self, members: Iterable[Member]) -> None: ...
    def outdate(self) -> None: ...

class Acquirer:
    wait_timeout: float
    _waits: int
    _timeouts: int
    _wait_seconds: float
    _longest_wait: float

class PoolBase(Acquirer):
    _slots: Slots
    server_id: Any
    def __init__(self, slots: Slots, server_id: Hashable) -> None: ...
    def lease(self, timeout: float | None = None) -> Lease[Any]: ...
    def try_lease(self) -> Lease[Any] | None: ...

class GroupBase(Acquirer):
    _routes: dict[tuple[Hashable, Hashable], Route]
    def lease(
        self,
        timeout: float | None = None,
        *,
        pool_type: Hashable = None,
        service: Hashable = None,
        prefer: Hashable = None,
    ) -> Lease[Any]: ...
    def try_lease(
        self, *, pool_type: Hashable = None, service: Hashable = None, prefer: Hashable = None
    ) -> Lease[Any] | None: ...
