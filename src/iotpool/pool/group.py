"""`PoolGroup`: many pools behind the interface of one."""

import threading
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from iotpool._core.pool.acquire import GroupBase, Member, Route
from iotpool._core.pool.lease import Lease
from iotpool._core.pool.locking import synchronized
from iotpool.errors import NoSuchService, PoolClosed, PoolTimeout
from iotpool.pool.callbacks import CountCallback, Listener, StateCallback
from iotpool.pool.options import seconds
from iotpool.pool.pool import Pool, PoolStats, timeout_error
from iotpool.pool.process import after_fork

T = TypeVar("T")


class _Membership(NamedTuple):
    """A pool of the group, and the requests that it serves."""

    pool: Pool[Any]
    member: Member
    pool_type: Hashable
    services: frozenset[Hashable] | None

    def matches(self, pool_type: Hashable, service: Hashable) -> bool:
        offers = service is None or (self.services is not None and service in self.services)
        return offers and (pool_type is None or pool_type == self.pool_type)


class PoolGroup(GroupBase, Generic[T]):
    """A group of pools that lends from the least loaded one. Closing it closes them."""

    def __init__(
        self,
        *,
        wait_timeout: float = 30,
        on_count_change: CountCallback | None = None,
        on_state_change: StateCallback | None = None,
    ) -> None:
        self.wait_timeout = seconds("wait_timeout", wait_timeout, allow_zero=True)
        self._callbacks = on_count_change, on_state_change
        self._entries: dict[Hashable, _Membership] = {}
        self._closed = False
        self._make_lock()
        after_fork(self, PoolGroup._make_lock)

    if TYPE_CHECKING:

        def lease(
            self,
            timeout: float | None = None,
            *,
            pool_type: Hashable = None,
            service: Hashable = None,
            prefer: Hashable = None,
        ) -> Lease[T]: ...
        def try_lease(
            self, *, pool_type: Hashable = None, service: Hashable = None, prefer: Hashable = None
        ) -> Lease[T] | None: ...

    @synchronized
    def add(
        self,
        server_id: Hashable,
        pool: Pool[T],
        *,
        pool_type: Hashable = None,
        services: Iterable[Hashable] | None = None,
    ) -> None:
        """Start lending from `pool`, also to those already waiting."""
        if not isinstance(pool, Pool):
            raise TypeError(f"a group holds Pool objects, not {type(pool).__name__}")
        if isinstance(services, str):
            services = [services]
        offered = None if services is None else frozenset(services)
        entry = _Membership(pool, Member(server_id, pool._slots), pool_type, offered)
        self._check_open()
        if server_id in self._entries:
            raise ValueError(f"the group already has a pool for {server_id!r}")
        if pool in self.pools.values():
            raise ValueError("this pool is already in the group")
        self._entries[server_id] = entry
        self._forget_routes()
        maintenance = pool._maintenance
        maintenance.tell(
            partial(maintenance.callbacks.add, entry.member, Listener(server_id, *self._callbacks))
        )

    @synchronized
    def remove(self, server_id: Hashable) -> Pool[T]:
        """Stop lending from a pool, and return it still open. Leases already out finish."""
        entry = self._entries.pop(server_id)
        self._forget_routes()
        maintenance = entry.pool._maintenance
        maintenance.tell(partial(maintenance.callbacks.remove, entry.member))
        return entry.pool

    @property
    def pools(self) -> dict[Any, Pool[T]]:
        """The pools by server id, as a copy."""
        return {server_id: entry.pool for server_id, entry in self._entries.copy().items()}

    @property
    def is_active(self) -> bool:
        return any(pool.is_active for pool in self.pools.values())

    def stats(self) -> PoolStats:
        """Sums over the pools. A waiter counts once, however many pools it waits for."""
        parts = [pool.stats() for pool in self.pools.values()]
        total = {field.name: sum(getattr(part, field.name) for part in parts) for field in fields(PoolStats)}
        total["waiting"] = len(
            {waiter for pool in self.pools.values() for waiter in pool._slots.all_waiters()}
        )
        total["waits"] += self._waits
        total["timeouts"] += self._timeouts
        total["wait_seconds"] += self._wait_seconds
        total["longest_wait"] = max([self._longest_wait, *(part.longest_wait for part in parts)])
        return PoolStats(**total)

    def resize(self, min_size: int | None = None, max_size: int | None = None) -> None:
        """Give each pool these limits."""
        for pool in self.pools.values():
            pool.resize(min_size, max_size)

    def disconnect(self) -> None:
        for pool in self.pools.values():
            pool.disconnect()

    def reconnect(self) -> None:
        for pool in self.pools.values():
            pool.reconnect()

    def close(self) -> None:
        self._stop_lending()
        with ExitStack() as stack:  # closes the rest even if one raises
            for pool in self.pools.values():
                stack.callback(pool.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<PoolGroup of {list(self.pools)}>"

    def _make_lock(self) -> None:
        self._lock = threading.RLock()

    @synchronized
    def _stop_lending(self) -> None:
        self._closed = True
        self._forget_routes()

    def _check_open(self) -> None:
        if self._closed:
            raise PoolClosed("the pool group is closed")

    def _forget_routes(self) -> None:
        for route in self._routes.values():
            route.outdate()
        self._routes.clear()

    @synchronized
    def _find_route(self, pool_type: Hashable, service: Hashable) -> Route:
        self._check_open()
        members = [entry.member for entry in self._entries.values() if entry.matches(pool_type, service)]
        if not members:
            wanted = "" if pool_type is None else f" of type {pool_type!r}"
            wanted += "" if service is None else f" that offers {service!r}"
            raise NoSuchService(f"the group has no pool{wanted}")
        return self._routes.setdefault((pool_type, service), Route(members))

    def _timeout_error(self, waited: float, server_ids: Iterable[Hashable]) -> PoolTimeout:
        return timeout_error({key: pool for key, pool in self.pools.items() if key in server_ids}, waited)
