"""`Pool`, the generic pool, and the interface that it shares with `PoolGroup`."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, runtime_checkable

from iotpool._core.pool.acquire import PoolBase
from iotpool._core.pool.lease import Lease
from iotpool._core.pool.slots import Slots
from iotpool.errors import PoolClosed, PoolTimeout
from iotpool.pool.callbacks import CountCallback, Listener, StateCallback
from iotpool.pool.maintenance import Maintenance, Policy
from iotpool.pool.options import count, seconds
from iotpool.pool.process import after_fork, at_exit, log

T = TypeVar("T")

LARGEST_POOL = 65536
SMALLEST_RING = 1024  # a ring cannot grow, so this is the room that resize() has
CLOSE_SECONDS = 5.0
EXIT_SECONDS = 1.0


@dataclass(frozen=True)
class PoolStats:
    """A pool's statistics. The first six describe the present, and the rest count from its start."""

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


class Pool(PoolBase, Generic[T]):
    """A pool of the resources that `create` makes. It lends in order of arrival, and replaces what breaks.

    The constructor opens `min_size` resources and raises the error of `create` if it cannot. With
    ``fail_fast=False`` it returns at once and fills in the background.

    `check` runs before lending a resource that has been idle for `check_after` seconds, and on idle ones
    every `reconnect_interval`; it fails by raising or returning False. A resource whose `with` block raised
    is closed unless `is_clean` returns True. `busy_until` may give a future that a returned resource must
    wait for. In a forked child `abandon` is called instead of `close`, and must send nothing.
    """

    def __init__(
        self,
        create: Callable[[], T],
        *,
        close: Callable[[T], object] | None = None,
        check: Callable[[T], object] | None = None,
        min_size: int = 0,
        max_size: int = 4,
        wait_timeout: float = 30,
        max_idle: float | None = 600,
        max_lifetime: float | None = None,
        reconnect_interval: float = 5,
        on_count_change: CountCallback | None = None,
        on_state_change: StateCallback | None = None,
        server_id: Hashable = None,
        check_after: float = 0.5,
        is_clean: Callable[[T], bool] | None = None,
        busy_until: Callable[[T], Future[Any] | None] | None = None,
        abandon: Callable[[T], object] | None = None,
        fail_fast: bool = True,
    ) -> None:
        if not callable(create):
            raise TypeError(f"create must be a function that makes a resource, not {type(create).__name__}")
        # Errors of these hooks are only logged, so a wrong one is refused here.
        for name, hook in {"close": close, "check": check, "abandon": abandon}.items():
            if hook is not None and not callable(hook):
                raise TypeError(f"{name} must be a function that takes a resource, not {type(hook).__name__}")
        _check_sizes(min_size, max_size, LARGEST_POOL)
        self.wait_timeout = seconds("wait_timeout", wait_timeout, allow_zero=True)
        check_after = seconds("check_after", check_after, allow_zero=True)
        reconnect_interval = seconds("reconnect_interval", reconnect_interval)
        policy = Policy(
            create=create,
            dispose=partial(_call_quietly, close),
            min_size=min_size,
            max_idle=seconds("max_idle", max_idle),
            max_lifetime=seconds("max_lifetime", max_lifetime),
            reconnect_interval=reconnect_interval,
            check_interval=math.inf if check is None else max(reconnect_interval, check_after),
        )
        capacity = max(max_size, SMALLEST_RING)
        slots = Slots(
            capacity,
            check=check,
            check_after=check_after,
            is_clean=is_clean,
            busy_until=busy_until,
            dispose=policy.dispose,
        )
        slots.max_size = max_size
        super().__init__(slots, server_id)
        self._abandon = abandon
        self._maintenance = Maintenance(slots, policy, "pool" if server_id is None else str(server_id))
        self._maintenance.callbacks.add(None, Listener(server_id, on_count_change, on_state_change))
        after_fork(self, type(self)._after_fork)
        at_exit(self, Pool._at_exit, last=True)
        try:
            self._open(fail_fast and min_size > 0)
        except BaseException:
            self.close()
            raise

    if TYPE_CHECKING:

        def lease(self, timeout: float | None = None) -> Lease[T]: ...
        def try_lease(self) -> Lease[T] | None: ...

    @property
    def is_active(self) -> bool:
        """False when closed, disconnected, or left with nothing and unable to connect."""
        return self._maintenance.is_active

    @property
    def last_error(self) -> BaseException | None:
        """Why the latest attempt to connect failed, or None if it did not."""
        return self._maintenance.last_error

    def stats(self) -> PoolStats:
        return PoolStats(
            **self._slots.counts(),
            min_size=self._maintenance.policy.min_size,
            waits=self._waits,
            timeouts=self._timeouts,
            wait_seconds=self._wait_seconds,
            longest_wait=self._longest_wait,
            created=self._maintenance.created,
            connect_errors=self._maintenance.connect_errors,
        )

    def resize(self, min_size: int | None = None, max_size: int | None = None) -> None:
        """Change the limits. One left out moves only as far as it must. Leases already out finish."""
        old_min, old_max = self._maintenance.policy.min_size, self._slots.max_size
        if max_size is None:
            max_size = max(old_max, min_size or 0)
        if min_size is None:
            min_size = min(old_min, max_size)
        _check_sizes(min_size, max_size, self._slots.capacity)
        self._command(partial(self._maintenance.resize, min_size, max_size), lambda: True)

    def renew(self) -> None:
        """Replace every resource: idle ones now, lent ones when they return. Does not wait."""
        self._maintenance.tell(self._maintenance.renew)
        self._slots.retire_all()

    def disconnect(self) -> None:
        """Close every resource and make no more until `reconnect`. Borrowers wait meanwhile."""
        self._command(partial(self._maintenance.renew, disconnected=True), self._maintenance.has_closed_all)

    def reconnect(self) -> None:
        """Replace every resource, and wait for the first attempt. `is_active` tells how it went."""
        maintenance = self._maintenance
        self._command(partial(maintenance.renew, disconnected=False), maintenance.has_tried_to_fill)

    def close(self) -> None:
        """Fail the waiters and close idle resources. Lent ones are closed when they return."""
        self._maintenance.close()
        with suppress(RuntimeError):  # If its thread cannot start, the pool has made nothing to close.
            self._maintenance.wait_until(self._maintenance.has_closed_all, CLOSE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_maintenance"):
            self._maintenance.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe()}>"

    def _open(self, must_fill: bool) -> None:
        maintenance = self._maintenance
        self._slots.require_maintenance()
        if not must_fill:
            return
        # wait_timeout=0 means "never queue", not "never connect".
        timeout = max(self.wait_timeout, 30)
        if not maintenance.wait_until(maintenance.has_tried_to_fill, timeout):
            raise self._timeout_error(timeout, ())
        if maintenance.first_error is not None:
            raise maintenance.first_error

    def _command(self, action: Callable[[], object], is_done: Callable[[], bool]) -> None:
        if self._slots.closed:
            raise PoolClosed("the pool is closed")
        self._maintenance.tell(action)
        self._maintenance.wait_until(is_done, CLOSE_SECONDS)

    def _describe(self) -> str:
        stats = self.stats()
        text = f"{stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting, max_size {stats.max_size}"
        if self._slots.closed:
            return f"{text}; closed"
        if self._maintenance.disconnected:
            return f"{text}; disconnected until reconnect()"
        if (error := self.last_error) is not None:
            return f"{text}; last connect error: {type(error).__name__}: {error}"
        return text

    def _timeout_error(self, waited: float, _: Iterable[Hashable]) -> PoolTimeout:
        return timeout_error({self.server_id: self}, waited)

    def _after_fork(self) -> None:
        inherited = self._slots.reset()
        self._maintenance.reset()
        for value in inherited:
            _call_quietly(self._abandon, value)

    def _at_exit(self) -> None:
        """Close what is idle, but stay usable for exit handlers that run later."""
        if self._slots.size:
            self._maintenance.tell(partial(self._maintenance.resize, 0, self._slots.max_size))
            self._maintenance.tell(self._maintenance.renew)
            self._maintenance.wait_until(self._maintenance.has_closed_all, EXIT_SECONDS)


def timeout_error(pools: Mapping[Any, Pool[Any]], waited: float) -> PoolTimeout:
    """The error for a borrower who got nothing from these pools. It names an outage first."""
    failures = [failure for pool in pools.values() if (failure := pool.last_error)]
    if failures and not any(pool.is_active for pool in pools.values()):
        reasons = "; ".join(str(failure) or repr(failure) for failure in failures)
        error = PoolTimeout(f"the server is down or cannot be reached (tried for {waited:.3g} s): {reasons}")
    else:
        states = " | ".join(
            ("" if name is None else f"{name}: ") + pool._describe() for name, pool in pools.items()
        )
        error = PoolTimeout(f"no connection became free within {waited:.3g} s ({states})")
    error.__cause__ = next(iter(failures), None)
    return error


def _check_sizes(min_size: int, max_size: int, limit: int) -> None:
    count("min_size", min_size, 0, count("max_size", max_size, 1, limit))


def _call_quietly(hook: Callable[[T], object] | None, value: T) -> None:
    """Calls a hook that closes a resource, which may well be broken."""
    if hook is not None:
        try:
            hook(value)
        except Exception as error:
            log.debug("closing a resource failed: %r", error)
