from iotpool._core.pool.slots cimport Shelf, Slot


cdef class Lease:
    cdef Shelf shelf
    cdef Slot slot
    cdef readonly object server_id

    cdef Slot held(self)
    cdef Slot detach(self)
    cdef int finish(self, bint failed, bint ask_if_busy) except -1


cdef inline Lease lend(Shelf shelf, Slot slot, object server_id):
    """The lease of a slot that the shelf has issued, or None for None."""
    if slot is None:
        return None
    cdef Lease lease = Lease.__new__(Lease)
    lease.shelf, lease.slot, lease.server_id = shelf, slot, server_id
    return lease
