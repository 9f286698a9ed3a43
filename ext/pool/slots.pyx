"""The resources of a pool: a ring of the idle ones, and a queue of the borrowers who wait.

Every change of ownership is compiled, because Python raises KeyboardInterrupt only between bytecodes:
nothing here can stop halfway, except inside the user's hooks. For the same reason a critical section
runs no Python code and allocates nothing that the collector tracks, which makes it atomic under the GIL.
"""

cimport cython

from iotpool._core.common.monotonic cimport monotonic

from _thread import allocate_lock
from queue import SimpleQueue


@cython.final
cdef class Slot:
    """One resource. It belongs to whichever thread popped its number from the ring."""

    @property
    def age(self):
        return monotonic() - self.created_at

    def retire(self):
        """Never lend it again."""
        self.retired = True


@cython.final
cdef class Waiter:
    """A blocked borrower, in the queue of one pool or several. It is woken exactly once."""

    def __cinit__(self, double since):
        self.since = since
        self.wakeup = allocate_lock()
        self.wakeup.acquire()

    cdef bint wake(self, Slots slots, Slot slot, object error) except -1:
        """False if another pool, or the waiter's own timeout, came first."""
        with cython.critical_section(self):
            if self.is_woken:
                return False
            self.is_woken = True
            self.slots, self.slot, self.error = slots, slot, error
        self.wakeup.release()
        return True


@cython.final
cdef class Slots:
    """A pool's resources and waiters.

    The maintenance thread reads `inbox`. Removed slots go there, and None asks it to look at the counts.
    """

    def __cinit__(self, int capacity, *, check, double check_after, is_clean, busy_until, dispose):
        if not ring_init(&self.idle_ring, capacity):
            raise MemoryError
        self.capacity = capacity
        self.check = check
        self.check_after = check_after
        self.is_clean = is_clean
        self.busy_until = busy_until
        self.dispose = dispose
        self.by_number = []
        self.reset()

    def __dealloc__(self):
        ring_free(&self.idle_ring)

    def reset(self):
        """Forget every resource and waiter, as a forked child must. Returns the resources."""
        cdef Slot slot
        values = []
        for slot in self.all_slots():
            slot.inherited = True
            values.append(slot.value)
            slot.value = None
        ring_clear(&self.idle_ring)
        self.by_number = [None] * self.capacity
        self.free_numbers = list(range(self.capacity))
        self.waiters = []
        self.inbox = SimpleQueue()
        self.size = self.waiting = self.fewest_idle = 0
        self.past_uses = self.discarded = self.forgotten = 0
        self.can_grow = True
        self.missed = self.checking = False
        return values

    @property
    def idle(self):
        return ring_count(&self.idle_ring)

    @property
    def size(self):
        return <int>self.size

    @property
    def waiting(self):
        return <int>self.waiting

    @property
    def closed(self):
        return <bint>self.closed

    @property
    def can_grow(self):
        return <bint>self.can_grow

    @can_grow.setter
    def can_grow(self, bint flag):
        self.can_grow = flag

    @property
    def missed(self):
        return <bint>self.missed

    @missed.setter
    def missed(self, bint flag):
        self.missed = flag

    def set_starter(self, starter):
        """Set the function that starts the maintenance thread, or None once that runs."""
        with cython.critical_section(self):
            self.starter, starter = starter, self.starter

    def all_slots(self):
        return [slot for slot in self.by_number[:] if slot is not None]

    def unretired(self):
        return [slot for slot in self.all_slots() if not (<Slot>slot).retired]

    def all_waiters(self):
        cdef list waiters
        with cython.critical_section(self):
            waiters = self.waiters
        return waiters[:]

    def counts(self):
        """The fields of `PoolStats` that are kept here."""
        cdef list slots = self.all_slots()
        cdef long long leases = self.past_uses
        for slot in slots:
            leases += (<Slot>slot).uses
        cdef int size = self.size
        cdef int idle = min(ring_count(&self.idle_ring) + self.checking, size)
        return {
            "size": size, "idle": idle, "in_use": size - idle, "waiting": <int>self.waiting, "leases": leases,
            "max_size": self.max_size, "discarded": self.discarded, "forgotten": self.forgotten,
        }

    # Borrowing

    cdef Slot pop_idle(self):
        cdef int number = ring_pop(&self.idle_ring)
        return None if number == RING_EMPTY else <Slot>self.by_number[number]

    cdef Slot take(self):
        """An idle resource that is fit to lend, or None. Takes no lock, and never overtakes a waiter."""
        while self.waiting == 0:
            slot = self.pop_idle()
            if slot is None or self.issue(slot):
                return slot
        return None

    cdef bint issue(self, Slot slot) except -1:
        """Counts a use, or removes the slot if it turns out to be unfit."""
        self.fewest_idle = min(self.fewest_idle, ring_count(&self.idle_ring))
        if slot.retired:
            self.remove(slot, "retired")
            return False
        if self.check is not None and monotonic() - slot.used_at >= self.check_after:
            if not self.passes_check(slot):
                return False
        slot.uses += 1
        return True

    cdef bint passes_check(self, Slot slot) except -1:
        """Removes the slot if it does not."""
        cdef bint passed = False
        try:
            verdict = self.check(slot.value)
            passed = verdict is None or bool(verdict)
        except Exception as error:
            slot.check_error = error
        finally:
            if not passed:
                self.remove(slot, "broken")
        return passed

    cdef int ask_for_more(self) except -1:
        """Tell the maintenance thread of a borrower who found nothing and will not wait."""
        if self.can_grow and not self.missed:
            self.missed = True
            self.inbox.put(None)
        self.require_maintenance()
        return 0

    cpdef require_maintenance(self):
        """Start the maintenance thread unless it runs. A forked child has none until it needs one."""
        with cython.critical_section(self):  # Another thread may be in `set_starter`.
            starter = self.starter
        if starter is not None:
            starter()

    # Waiting

    cdef int enqueue(self, Waiter waiter) except -1:
        cdef Py_ssize_t place
        with cython.critical_section(self):
            # A borrower who was handed a broken resource gets its old place in the queue back.
            place = len(self.waiters)
            while place and (<Waiter>self.waiters[place - 1]).since > waiter.since:
                place -= 1
            self.waiters.insert(place, waiter)
            self.waiting = len(self.waiters)
            self.arrivals += 1
        # A release just before the count went up saw no waiter.
        self.serve_waiters()
        if self.can_grow:
            self.inbox.put(None)
        self.require_maintenance()
        return 0

    cdef int dequeue(self, Waiter waiter) except -1:
        with cython.critical_section(self):
            for place in range(len(self.waiters)):
                if self.waiters[place] is waiter:
                    del self.waiters[place]
                    break
            self.waiting = len(self.waiters)
        return 0

    cdef int serve_waiters(self) except -1:
        cdef int number
        cdef Waiter waiter
        with cython.critical_section(self):
            while self.waiters:
                number = ring_pop(&self.idle_ring)
                if number == RING_EMPTY:
                    break
                waiter = self.waiters.pop(0)
                if not waiter.wake(self, <Slot>self.by_number[number], None):
                    ring_push(&self.idle_ring, number)
                self.waiting = len(self.waiters)
        return 0

    def wake_waiters(self, error=None):
        """Make every waiter raise `error`, or without one, look at its pools again."""
        cdef Waiter waiter
        cdef list woken = []
        with cython.critical_section(self):
            woken, self.waiters = self.waiters, woken
            self.waiting = 0
        for waiter in woken:
            waiter.wake(None, None, error)

    # Returning

    cdef int put(self, Slot slot) except -1:
        if slot.retired:
            return self.remove(slot, "retired")
        ring_push(&self.idle_ring, slot.number)
        if self.waiting:
            self.serve_waiters()
        if slot.retired:  # the sweep may have run just before the push
            self.sweep()
        return 0

    cdef int remove(self, Slot slot, str reason) except -1:
        if slot.inherited:
            return 0
        slot.removed_as = reason
        # Posted first, so that maintenance never sees the free place before the resource to close.
        self.inbox.put(slot)
        with cython.critical_section(self):
            self.by_number[slot.number] = None
            self.free_numbers.append(slot.number)
            self.past_uses += slot.uses
            self.discarded += reason in ("broken", "discarded")
            self.forgotten += reason == "forgotten"
            self.size -= 1
        self.inbox.put(None)
        return 0

    # For the maintenance thread

    def add(self, value):
        cdef Slot slot = Slot.__new__(Slot)
        slot.value = value
        slot.created_at = slot.used_at = monotonic()
        with cython.critical_section(self):
            slot.number = self.free_numbers.pop()
            self.by_number[slot.number] = slot
            self.size += 1
        if self.closed:
            slot.retired = True
        self.put(slot)
        return slot

    cpdef sweep(self, int surplus=0):
        """Remove the idle slots that are retired, and `surplus` others."""
        for _ in range(ring_count(&self.idle_ring)):
            slot = self.pop_idle()
            if slot is None:
                break
            if surplus > 0 and not slot.retired:
                slot.retired = True
                surplus -= 1
            self.put(slot)

    def recheck(self, double age):
        """Check one slot that has been neither used nor checked for `age` seconds. False if none has."""
        for _ in range(ring_count(&self.idle_ring)):
            slot = self.pop_idle()
            if slot is None:
                break
            if monotonic() - slot.used_at < age:
                self.put(slot)
                continue
            self.checking = True
            try:
                if self.passes_check(slot):
                    slot.used_at = monotonic()
                    self.put(slot)
            finally:
                self.checking = False
            return True
        return False

    def take_fewest_idle(self):
        """How many resources nobody has needed since the last call."""
        cdef int idle = ring_count(&self.idle_ring) + self.checking
        cdef int fewest = min(self.fewest_idle, idle)
        self.fewest_idle = idle
        return fewest

    def retire_all(self):
        cdef Slot slot
        for slot in self.all_slots():
            slot.retired = True
        self.sweep()

    def close(self):
        self.closed = True
        self.retire_all()
        self.wake_waiters()
