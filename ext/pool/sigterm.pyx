"""Lets a thread hear of SIGTERM, and end the process afterwards. See ``sigterm.h``."""

from libc.stdint cimport intptr_t


cdef extern from "pool/sigterm.h" nogil:
    void sigterm_catch(int pipe)
    void sigterm_wait(int pipe, intptr_t milliseconds)
    bint sigterm_is_received()
    void sigterm_die()


def catch(int pipe):
    sigterm_catch(pipe)


def wait(int pipe, double seconds):
    with nogil:
        sigterm_wait(pipe, <intptr_t>(seconds * 1000))


def is_received():
    return sigterm_is_received()


def die():
    sigterm_die()
