from collections.abc import Hashable, Iterable
from typing import Any, final

from iotpool._core.pool.lease import Lease
from iotpool._core.pool.slots import Shelf

@final
class Member:
    def __init__(self, server_id: Hashable, shelf: Shelf) -> None: ...

@final
class Route:
    def __init__(self, members: Iterable[Member]) -> None: ...
    def outdate(self) -> None: ...

class Borrowing:
    wait_timeout: float
    _waits: int
    _timeouts: int
    _wait_seconds: float
    _longest_wait: float

class Lender(Borrowing):
    _shelf: Shelf
    server_id: Any
    def __init__(self, shelf: Shelf, server_id: Hashable) -> None: ...
    def lease(self, timeout: float | None = None) -> Lease[Any]: ...
    def try_lease(self) -> Lease[Any] | None: ...

class Router(Borrowing):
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
