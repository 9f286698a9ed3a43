"""`Lease`: the handle of a borrowed resource. Compiled so that Ctrl-C cannot stop a return halfway."""

cimport cython

from iotpool._core.common.monotonic cimport monotonic

from functools import partial
from types import GenericAlias

from iotpool.errors import Error


@cython.final
cdef class Lease:
    """The right to use one resource, until `release`, `discard` or the end of a `with` block."""

    def __init__(self):
        raise TypeError("a Lease comes from a pool's lease()")

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def __del__(self):
        # Nobody knows what state the borrower left it in.
        if self.slot is not None:
            self.slots.remove(self.detach(), "forgotten")

    @property
    def value(self):
        cdef Slot slot = self.held()
        if slot is None:
            raise Error("this lease has ended, and its resource may be lent again; take a new lease")
        if slot.inherited:
            raise Error("this lease belongs to the parent process; take a new one after fork")
        return slot.value

    @property
    def is_retired(self):
        """Whether the pool wants the resource back to close it. Ask if you hold a lease for long."""
        cdef Slot slot = self.held()
        return slot is not None and slot.retired

    def __enter__(self):
        cdef Slot slot = self.held()
        return self.value if slot is None or slot.inherited else slot.value

    def __exit__(self, kind, error, traceback):
        self.finish(kind is not None, True)

    def release(self, when=None):
        """Give the resource back: now, or once the future `when` is done. Only the first call counts."""
        if when is None:
            self.finish(False, True)
            return
        add_done_callback = when.add_done_callback
        cdef Lease successor = Lease.__new__(Lease)
        successor.slots, successor.slot = self.slots, self.detach()
        add_done_callback(partial(finish_after, successor, True))

    def discard(self):
        """End the lease and have the resource closed and replaced."""
        cdef Slot slot = self.detach()
        if slot is not None:
            self.slots.remove(slot, "discarded")

    cdef Slot held(self):
        with cython.critical_section(self):  # Another thread may be ending the lease.
            return self.slot

    cdef Slot detach(self):
        cdef Slot slot
        with cython.critical_section(self):
            slot, self.slot = self.slot, None
        return slot

    cdef int finish(self, bint failed, bint ask_if_busy) except -1:
        cdef Slots slots = self.slots
        cdef Slot slot = self.detach()
        cdef bint keep = False
        cdef Lease successor
        if slot is None or slot.inherited:
            return 0
        if slots.closed:
            # The pool's close() has returned and waits for nothing more, so close the resource here.
            try:
                slots.dispose(slot.value)
            finally:
                slots.remove(slot, "closed")
            return 0
        busy = None
        try:
            if not failed or (slots.is_clean is not None and slots.is_clean(slot.value)):
                if ask_if_busy and slots.busy_until is not None:
                    busy = slots.busy_until(slot.value)
                keep = True
        finally:
            if not keep:
                slots.remove(slot, "discarded")
        if busy is not None:
            successor = Lease.__new__(Lease)
            successor.slots, successor.slot = slots, slot
            busy.add_done_callback(partial(finish_after, successor, False))
        elif keep:
            if slots.check is not None:
                slot.used_at = monotonic()
            slots.put(slot)
        return 0


def finish_after(Lease lease not None, bint ask_if_busy, future):
    lease.finish(future.cancelled() or future.exception() is not None, ask_if_busy)
