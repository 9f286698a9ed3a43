# The fields and compiled methods of slots.pyx, for the modules that lend and return slots.

cdef extern from "<stdatomic.h>" nogil:
    # C11 makes plain reads and writes of these sequentially consistent. Cast one before it becomes a
    # Python object, and never make one public: clang refuses Cython's conversions for them.
    ctypedef int atomic_int
    ctypedef bint atomic_bool


cdef extern from "pool/ring.h" nogil:
    ctypedef struct ring:
        pass
    const int RING_EMPTY
    bint ring_init(ring* self, size_t capacity)
    void ring_clear(ring* self)
    void ring_free(ring* self)
    void ring_push(ring* self, int number)
    int ring_pop(ring* self)
    int ring_count(ring* self)


cdef class Slot:
    cdef readonly object value
    cdef readonly str removed_as
    cdef readonly object check_error
    cdef double created_at
    cdef readonly long long uses
    cdef int number
    cdef double used_at
    cdef atomic_bool retired
    cdef bint inherited  # from the parent of this forked process


cdef class Waiter:
    cdef double since
    cdef object wakeup
    cdef bint is_woken
    cdef Slot slot
    cdef Slots slots
    cdef object error

    cdef bint wake(self, Slots slots, Slot slot, object error) except -1


cdef class Slots:
    cdef ring idle_ring
    cdef list by_number
    cdef list free_numbers
    cdef list waiters
    cdef object check
    cdef double check_after
    cdef object is_clean
    cdef object busy_until
    cdef object dispose
    cdef int fewest_idle
    cdef readonly object inbox
    cdef readonly int capacity
    cdef atomic_int size
    cdef atomic_int waiting
    cdef atomic_bool closed
    cdef readonly long long arrivals
    cdef long long past_uses, discarded, forgotten
    cdef bint checking
    cdef public int max_size
    cdef atomic_bool can_grow
    cdef atomic_bool missed  # a borrower found nothing idle, and did not wait
    cdef object starter

    cdef Slot pop_idle(self)
    cdef Slot take(self)
    cdef bint issue(self, Slot slot) except -1
    cdef int ask_for_more(self) except -1
    cpdef require_maintenance(self)
    cdef int enqueue(self, Waiter waiter) except -1
    cdef int dequeue(self, Waiter waiter) except -1
    cdef int serve_waiters(self) except -1
    cdef int put(self, Slot slot) except -1
    cdef int remove(self, Slot slot, str reason) except -1
    cdef bint passes_check(self, Slot slot) except -1
    cpdef sweep(self, int surplus=*)
