"""Acquiring a lease: choosing a pool, and waiting in line. The compiled bases of `Pool` and `PoolGroup`."""

cimport cython
from libc.math cimport INFINITY, isnan

from iotpool._core.pool.lease cimport Lease, lend
from iotpool._core.common.monotonic cimport monotonic
from iotpool._core.pool.slots cimport Slots, Waiter, ring_count

from copy import copy

from iotpool.errors import PoolClosed

cdef double LONGEST_WAIT = 3600  # a lock refuses an infinite timeout


@cython.final
cdef class Member:
    """A pool's slots, with the server id that its leases carry."""

    cdef object server_id
    cdef Slots slots
    cdef double chosen_at

    def __cinit__(self, server_id, Slots slots not None):
        self.server_id = server_id
        self.slots = slots


@cython.final
cdef class Route:
    """The pools that can serve one kind of request. A route is never changed, only replaced."""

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
            (<Member>member).slots.wake_waiters()

    cdef Lease take(self, prefer):
        cdef Member member = None if prefer is None else self.by_id.get(prefer)
        cdef Lease lease
        if member is not None:
            lease = lend(member.slots, member.slots.take(), member.server_id)
            if lease is not None:
                return lease
            member.slots.ask_for_more()
        while True:
            member = self.least_loaded()
            if member is None:
                return None
            lease = lend(member.slots, member.slots.take(), member.server_id)
            if lease is not None:
                member.chosen_at = monotonic()
                return lease

    cdef Member least_loaded(self):
        """The least loaded of the members that have an idle resource. Equals take turns."""
        cdef Member member, best = None, best_empty = None
        cdef double load, best_load = INFINITY, best_empty_load = INFINITY
        cdef int idle
        for member in self.members:
            idle = ring_count(&member.slots.idle_ring)
            load = <double>(member.slots.size - idle) / member.slots.max_size
            if idle and not member.slots.waiting:
                if load < best_load or (load == best_load and member.chosen_at < best.chosen_at):
                    best, best_load = member, load
            elif member.slots.can_grow and not member.slots.missed and load < best_empty_load:
                best_empty, best_empty_load = member, load
        # Without this, a pool that starts empty would never get its share.
        if best is not None and best_empty_load <= best_load:
            best_empty.slots.ask_for_more()
        return best

    cdef int ask_for_more(self) except -1:
        for member in self.members:
            (<Member>member).slots.ask_for_more()
        return 0

    cdef bint is_closed(self) noexcept:
        for member in self.members:
            if not (<Member>member).slots.closed:
                return False
        return True

    cdef Lease wait(self, double since, double seconds):
        """Queue at every member. None if the time ran out, or things changed."""
        cdef Member member
        cdef Waiter waiter = Waiter(since)
        cdef bint interrupted = True
        try:
            for member in self.members:
                if not waiter.is_woken:
                    member.slots.enqueue(waiter)
            # Looked at after queueing, since whoever changes these wakes only those already queued.
            if not self.outdated and not self.is_closed():
                waiter.wakeup.acquire(True, min(seconds, LONGEST_WAIT))
            interrupted = False
        finally:
            waiter.wake(None, None, None)
            for member in self.members:
                member.slots.dequeue(waiter)
            if interrupted and waiter.slot is not None:
                waiter.slots.put(waiter.slot)
        if waiter.error is not None:
            raise copy(waiter.error) from waiter.error  # a traceback of its own for each thread
        for member in self.members:
            if member.slots is waiter.slots:
                is_fit = member.slots.issue(waiter.slot)
                return lend(member.slots, waiter.slot, member.server_id) if is_fit else None
        return None


cdef class Acquirer:
    """Waits for a lease under one deadline, and counts the waits. A subclass supplies `_timeout_error`."""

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


cdef class PoolBase(Acquirer):
    """Lends from one set of slots."""

    cdef readonly Slots _slots
    cdef readonly object server_id
    cdef Route only_route

    def __init__(self, Slots slots not None, server_id):
        self._slots = slots
        self.server_id = server_id
        self.only_route = Route([Member(server_id, slots)])

    cdef Route route(self, pool_type, service):
        return self.only_route

    @cython.final
    cdef inline Lease take(self):
        if self._slots is None:
            raise TypeError("the pool's __init__ has not been called")
        return lend(self._slots, self._slots.take(), self.server_id)

    def lease(self, timeout=None):
        """Borrow a resource, waiting in line for up to `timeout` seconds (default: `wait_timeout`)."""
        cdef Lease lease = self.take()
        return lease if lease is not None else self.wait(timeout, None, None)

    def try_lease(self):
        """Borrow a resource if one is idle. If not, return None and let the pool grow by one."""
        cdef Lease lease = self.take()
        if lease is None:
            if self._slots.closed:
                raise PoolClosed("the pool is closed")
            self._slots.ask_for_more()
        return lease


cdef class GroupBase(Acquirer):
    """Lends from several pools. A subclass supplies `_find_route`, which keeps its answers in `_routes`."""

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
