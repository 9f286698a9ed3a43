"""Borrowing: the choice among shelves, and the wait. The compiled halves of `Pool` and `PoolGroup`."""

cimport cython
from libc.math cimport INFINITY, isnan

from iotpool._core.pool.lease cimport Lease, lend
from iotpool._core.common.monotonic cimport monotonic
from iotpool._core.pool.slots cimport Shelf, Waiter, ring_count

from copy import copy

from iotpool.errors import PoolClosed

cdef double LONGEST_PARK = 3600  # a lock refuses an infinite timeout


@cython.final
cdef class Member:
    """A shelf under the name that its leases carry."""

    cdef object server_id
    cdef Shelf shelf
    cdef double chosen_at

    def __cinit__(self, server_id, Shelf shelf not None):
        self.server_id = server_id
        self.shelf = shelf


@cython.final
cdef class Route:
    """The members that can serve one kind of request. Never changed, only replaced."""

    cdef tuple members
    cdef dict by_id
    cdef bint outdated

    def __cinit__(self, members):
        self.members = tuple(members)
        self.by_id = {(<Member?>member).server_id: member for member in self.members}

    def outdate(self):
        """Send its waiters to look up the route again."""
        self.outdated = True
        for member in self.members:
            (<Member>member).shelf.wake_waiters()

    cdef Lease take(self, prefer):
        cdef Member member = None if prefer is None else self.by_id.get(prefer)
        cdef Lease lease
        if member is not None:
            lease = lend(member.shelf, member.shelf.take(), member.server_id)
            if lease is not None:
                return lease
            member.shelf.ask_for_more()
        while True:
            member = self.least_loaded()
            if member is None:
                return None
            lease = lend(member.shelf, member.shelf.take(), member.server_id)
            if lease is not None:
                member.chosen_at = monotonic()
                return lease

    cdef Member least_loaded(self):
        """Among those with an idle resource. Equals take turns."""
        cdef Member member, best = None, best_empty = None
        cdef double load, best_load = INFINITY, best_empty_load = INFINITY
        cdef int idle
        for member in self.members:
            idle = ring_count(&member.shelf.idle_ring)
            load = <double>(member.shelf.size - idle) / member.shelf.max_size
            if idle and not member.shelf.waiting:
                if load < best_load or (load == best_load and member.chosen_at < best.chosen_at):
                    best, best_load = member, load
            elif member.shelf.can_grow and not member.shelf.missed and load < best_empty_load:
                best_empty, best_empty_load = member, load
        # Or a pool that starts empty would never get its share.
        if best is not None and best_empty_load <= best_load:
            best_empty.shelf.ask_for_more()
        return best

    cdef int ask_for_more(self) except -1:
        for member in self.members:
            (<Member>member).shelf.ask_for_more()
        return 0

    cdef bint is_closed(self) noexcept:
        for member in self.members:
            if not (<Member>member).shelf.closed:
                return False
        return True

    cdef Lease wait(self, double since, double seconds):
        """Queue at every member. None if the time ran out, or things changed."""
        cdef Member member
        cdef Waiter waiter = Waiter(since)
        cdef bint interrupted = True
        try:
            for member in self.members:
                if not waiter.settled:
                    member.shelf.enlist(waiter)
            # Looked at after enlisting, since whoever changes these wakes only those already queued.
            if not self.outdated and not self.is_closed():
                waiter.bell.acquire(True, min(seconds, LONGEST_PARK))
            interrupted = False
        finally:
            waiter.settle(None, None, None)
            for member in self.members:
                member.shelf.withdraw(waiter)
            if interrupted and waiter.slot is not None:
                waiter.shelf.put(waiter.slot)
        if waiter.error is not None:
            raise copy(waiter.error) from waiter.error  # a traceback of its own for each thread
        for member in self.members:
            if member.shelf is waiter.shelf:
                is_fit = member.shelf.issue(waiter.slot)
                return lend(member.shelf, waiter.slot, member.server_id) if is_fit else None
        return None


cdef class Borrowing:
    """One deadline over waiting and checking. A subclass supplies `_timeout_error`."""

    cdef public double wait_timeout
    cdef readonly long long _waits, _timeouts
    cdef readonly double _wait_seconds, _longest_wait

    cdef Route route(self, pool_type, service):
        raise NotImplementedError

    cdef Lease wait(self, timeout, pool_type, service):
        cdef double seconds = self.wait_timeout if timeout is None else timeout
        cdef double since = monotonic(), waited = 0
        cdef Lease lease = None
        cdef Route route
        if isnan(seconds):
            raise ValueError("timeout must be a number of seconds, not NaN")
        seconds = max(seconds, 0)  # what is left of a deadline may be negative
        while lease is None:
            route = self.route(pool_type, service)
            if route.is_closed():
                raise PoolClosed("the pool is closed")
            if waited >= seconds:
                break
            lease = route.wait(since, seconds - waited)
            waited = monotonic() - since
        with cython.critical_section(self):
            self._waits += 1
            self._timeouts += lease is None
            self._wait_seconds += waited
            self._longest_wait = max(self._longest_wait, waited)
        if lease is None:
            route.ask_for_more()
            raise self._timeout_error(seconds, route.by_id.keys())
        return lease


cdef class Lender(Borrowing):
    cdef readonly Shelf _shelf
    cdef readonly object server_id
    cdef Route only_route

    def __init__(self, Shelf shelf not None, server_id):
        self._shelf = shelf
        self.server_id = server_id
        self.only_route = Route([Member(server_id, shelf)])

    cdef Route route(self, pool_type, service):
        return self.only_route

    @cython.final
    cdef inline Lease take(self):
        if self._shelf is None:
            raise TypeError("the pool's __init__ has not been called")
        return lend(self._shelf, self._shelf.take(), self.server_id)

    def lease(self, timeout=None):
        """Borrow a resource, waiting in line for up to `timeout` seconds (default: `wait_timeout`)."""
        cdef Lease lease = self.take()
        return lease if lease is not None else self.wait(timeout, None, None)

    def try_lease(self):
        """Borrow a resource if one is idle. If not, return None and let the pool grow by one."""
        cdef Lease lease = self.take()
        if lease is None:
            if self._shelf.closed:
                raise PoolClosed("the pool is closed")
            self._shelf.ask_for_more()
        return lease


cdef class Router(Borrowing):
    """A subclass supplies `_find_route`, which keeps its answers in `_routes`."""

    cdef readonly dict _routes

    def __cinit__(self):
        self._routes = {}

    cdef Route route(self, pool_type, service):
        cdef Route route = self._routes.get((pool_type, service))
        if route is None or route.outdated:
            return self._find_route(pool_type, service)
        return route

    def lease(self, timeout=None, *, pool_type=None, service=None, prefer=None):
        """Borrow from the least loaded matching pool, or from the server `prefer` if it has one idle."""
        cdef Lease lease = self.route(pool_type, service).take(prefer)
        return lease if lease is not None else self.wait(timeout, pool_type, service)

    def try_lease(self, *, pool_type=None, service=None, prefer=None):
        """Like `lease`, but None if nothing is idle."""
        cdef Route route = self.route(pool_type, service)
        cdef Lease lease = route.take(prefer)
        if lease is None:
            if route.is_closed():
                raise PoolClosed("the pool is closed")
            route.ask_for_more()
        return lease
