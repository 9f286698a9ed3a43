from iotpool._core.pool.slots cimport Slots, Slot


cdef class Lease:
    cdef Slots slots
    cdef Slot slot
    cdef readonly object server_id

    cdef Slot held(self)
    cdef Slot detach(self)
    cdef int finish(self, bint failed, bint ask_if_busy) except -1


cdef inline Lease lend(Slots slots, Slot slot, object server_id):
    """The lease of a slot that has been issued, or None for None."""
    if slot is None:
        return None
    cdef Lease lease = Lease.__new__(Lease)
    lease.slots, lease.slot, lease.server_id = slots, slot, server_id
    return lease
