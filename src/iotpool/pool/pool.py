"""The generic pool."""

import math
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from iotpool._core.pool.acquire import Lender
from iotpool._core.pool.lease import Lease
from iotpool._core.pool.slots import Shelf
from iotpool.errors import PoolClosed, PoolTimeout
from iotpool.pool.interface import CountCallback, PoolStats, StateCallback
from iotpool.pool.keeper import Keeper, Policy
from iotpool.pool.notifier import Listener
from iotpool.pool.options import count, seconds
from iotpool.pool.process import after_fork, at_exit, log

T = TypeVar("T")

LARGEST_POOL = 65536
SMALLEST_RING = 1024  # a ring cannot grow, so this is the room that resize() has
CLOSE_SECONDS = 5.0
EXIT_SECONDS = 1.0


class Pool(Lender, Generic[T]):
    """Lends what `create` makes, in order of arrival, and replaces what breaks.

    The constructor opens `min_size` resources and raises the error of `create` if it cannot. With
    ``fail_fast=False`` it returns at once and fills in the background.

    `check` runs before lending a resource that has rested for `check_after` seconds, and on idle ones every
    `reconnect_interval`; it fails by raising or returning False. A resource whose `with` block raised is
    closed unless `is_clean` vouches for it. `busy_until` may give a future that a returned resource must wait
    for. In a forked child `abandon` is called instead of `close`, and must send nothing.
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
        # Errors of these hooks are swallowed, so a wrong one would never be heard of.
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
        shelf = Shelf(
            capacity,
            check=check,
            check_after=check_after,
            is_clean=is_clean,
            busy_until=busy_until,
            dispose=policy.dispose,
        )
        shelf.max_size = max_size
        super().__init__(shelf, server_id)
        self._abandon = abandon
        self._keeper = Keeper(shelf, policy, "pool" if server_id is None else f"pool {server_id}")
        self._keeper.notifier.introduce(None, Listener(server_id, on_count_change, on_state_change))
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
        return self._keeper.is_active

    @property
    def last_error(self) -> BaseException | None:
        """Why the latest attempt to connect failed, or None if it did not."""
        return self._keeper.last_error

    def stats(self) -> PoolStats:
        shelf, counts = self._shelf, self._keeper.counts
        size, idle, waiting, leases, discarded, forgotten = shelf.snapshot()
        return PoolStats(
            size=size,
            idle=idle,
            in_use=size - idle,
            waiting=waiting,
            min_size=self._keeper.policy.min_size,
            max_size=shelf.max_size,
            leases=leases,
            waits=self._waits,
            timeouts=self._timeouts,
            wait_seconds=self._wait_seconds,
            longest_wait=self._longest_wait,
            created=counts["created"],
            connect_errors=counts["connect_errors"],
            discarded=discarded,
            forgotten=forgotten,
        )

    def resize(self, min_size: int | None = None, max_size: int | None = None) -> None:
        """Change the limits. One left out moves only as far as it must. Leases already out finish."""
        old_min, old_max = self._keeper.policy.min_size, self._shelf.max_size
        if max_size is None:
            max_size = max(old_max, min_size or 0)
        if min_size is None:
            min_size = min(old_min, max_size)
        _check_sizes(min_size, max_size, self._shelf.capacity)
        self._command(partial(self._keeper.resize, min_size, max_size), lambda: True)

    def renew(self) -> None:
        """Replace every resource: idle ones now, lent ones when they return. Does not wait."""
        self._keeper.tell(self._keeper.renew)
        self._shelf.retire_all()

    def disconnect(self) -> None:
        """Close every resource and make no more until `reconnect`. Borrowers wait meanwhile."""
        self._command(partial(self._keeper.renew, disconnected=True), self._keeper.has_closed_all)

    def reconnect(self) -> None:
        """Replace every resource, and wait for the first attempt. `is_active` tells how it went."""
        keeper = self._keeper
        self._command(partial(keeper.renew, disconnected=False), keeper.has_tried_to_fill)

    def close(self) -> None:
        """Fail the waiters and close idle resources. Lent ones are closed when they return."""
        self._keeper.close()
        self._keeper.wait_until(self._keeper.has_closed_all, CLOSE_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_keeper"):
            self._keeper.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._describe()}>"

    def _open(self, must_fill: bool) -> None:
        keeper = self._keeper
        keeper.tell(lambda: None)
        if not must_fill:
            return
        # wait_timeout=0 means "never queue", not "never connect".
        timeout = max(self.wait_timeout, 30)
        if not keeper.wait_until(keeper.has_tried_to_fill, timeout):
            raise self._timeout_error(timeout, ())
        if keeper.first_error is not None:
            raise keeper.first_error

    def _command(self, action: Callable[[], object], is_done: Callable[[], bool]) -> None:
        if self._shelf.closed:
            raise PoolClosed("the pool is closed")
        self._keeper.tell(action)
        self._keeper.wait_until(is_done, CLOSE_SECONDS)

    def _describe(self) -> str:
        stats = self.stats()
        text = f"{stats.in_use} in use, {stats.idle} idle, {stats.waiting} waiting, max_size {stats.max_size}"
        if self._shelf.closed:
            return f"{text}; closed"
        if self._keeper.disconnected:
            return f"{text}; disconnected until reconnect()"
        if (error := self.last_error) is not None:
            return f"{text}; last connect error: {type(error).__name__}: {error}"
        return text

    def _timeout_error(self, waited: float, _: Iterable[Hashable]) -> PoolTimeout:
        error = PoolTimeout(f"{self._keeper.name} had nothing free within {waited:g} s ({self._describe()})")
        error.__cause__ = self.last_error
        return error

    def _after_fork(self) -> None:
        inherited = self._shelf.start_afresh()
        self._keeper.start_afresh()
        for value in inherited:
            _call_quietly(self._abandon, value)

    def _at_exit(self) -> None:
        """Say goodbye on what is idle, but stay usable for exit handlers that run later."""
        if self._shelf.size:
            self._keeper.tell(partial(self._keeper.resize, 0, self._shelf.max_size))
            self._keeper.tell(self._keeper.renew)
            self._keeper.wait_until(self._keeper.has_closed_all, EXIT_SECONDS)


def _check_sizes(min_size: int, max_size: int, limit: int) -> None:
    count("min_size", min_size, 0, count("max_size", max_size, 1, limit))


def _call_quietly(hook: Callable[[T], object] | None, value: T) -> None:
    """For letting go of a resource that may well be broken."""
    if hook is not None:
        try:
            hook(value)
        except Exception as error:
            log.debug("closing a resource failed: %r", error)
