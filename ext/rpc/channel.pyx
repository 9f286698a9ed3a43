"""`Channel`: sends a request and reads its reply in one call, without the GIL.

Beside a busy Python thread, each return from a system call waits a whole switch interval for the GIL.
A round trip made here pays that once.
"""

import os

from iotpool.errors import ConnectError

from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR, ETIMEDOUT, errno
from libc.stdint cimport uint8_t, uint32_t
from posix.time cimport timeval

from iotpool._core.common.buffer cimport buffer_start, new_buffer, put_raw
from iotpool._core.rpc.cursor cimport load_int32
from iotpool._core.common.monotonic cimport monotonic


cdef extern from "<poll.h>" nogil:
    """
    #ifndef POLLRDHUP
    #define POLLRDHUP POLLHUP
    #endif
    """
    struct pollfd:
        int fd
        short events
        short revents
    enum:
        POLLIN, POLLOUT, POLLRDHUP
    int poll(pollfd* fds, unsigned count, int milliseconds)


cdef extern from "<sys/socket.h>" nogil:
    """
    #ifndef MSG_NOSIGNAL
    #define MSG_NOSIGNAL 0
    #endif
    static void suppress_sigpipe(int fd)
    {
    #ifdef SO_NOSIGPIPE
        setsockopt(fd, SOL_SOCKET, SO_NOSIGPIPE, &(int){1}, sizeof(int));
    #else
        (void)fd;
    #endif
    }
    """
    enum:
        MSG_DONTWAIT, MSG_NOSIGNAL, SOL_SOCKET, SO_RCVTIMEO
    ssize_t send(int fd, const void* data, size_t size, int flags)
    ssize_t recv(int fd, void* data, size_t size, int flags)
    int setsockopt(int fd, int level, int name, const void* value, unsigned size)
    void suppress_sigpipe(int fd)


cdef enum:
    PREFIX_SIZE = 4
    FIRST_READ_SIZE = 16384
    # A signal that goes to another thread interrupts no system call here, so wake and look for one.
    SIGNAL_CHECK_MS = 200


cdef int fail(int code) except -1 with gil:
    raise OSError(code, os.strerror(code))


cdef int run_signal_handlers() except -1 with gil:
    return PyErr_CheckSignals()


cdef bint is_ready(int fd, short events, int milliseconds) noexcept nogil:
    cdef pollfd watched = pollfd(fd, events, 0)
    return poll(&watched, 1, milliseconds) > 0


cdef int require_quiet(int fd) except -1 nogil:
    if fd < 0 or is_ready(fd, POLLIN, 0):
        with gil:
            raise ConnectError("the server had closed the connection")
    return 0


cdef int wait_until_ready(int fd, short events, double deadline) except -1 nogil:
    cdef double milliseconds
    while True:
        milliseconds = (deadline - monotonic()) * 1000
        if milliseconds <= 0:
            fail(ETIMEDOUT)
        if is_ready(fd, events, <int>min(milliseconds + 1, <double>SIGNAL_CHECK_MS)):
            return 0
        run_signal_handlers()


cdef int send_all(int fd, const uint8_t* data, Py_ssize_t size, double deadline) except -1 nogil:
    cdef ssize_t sent
    while True:
        sent = send(fd, data, size, MSG_DONTWAIT | MSG_NOSIGNAL)
        if sent == size:
            return 0
        if sent >= 0:
            data += sent
            size -= sent
        elif errno != EAGAIN and errno != EINTR:
            fail(errno)
        wait_until_ready(fd, POLLOUT, deadline)


cdef Py_ssize_t receive_between(
    int fd, uint8_t* out, Py_ssize_t least, Py_ssize_t most, double deadline
) except -1 nogil:
    cdef Py_ssize_t total = 0
    cdef ssize_t received
    while total < least:
        # A blocking read times out after that interval, which saves a poll unless the deadline is nearer.
        if (deadline - monotonic()) * 1000 < SIGNAL_CHECK_MS:
            wait_until_ready(fd, POLLIN, deadline)
        received = recv(fd, out + total, most - total, 0)
        if received == 0:
            with gil:
                raise ConnectionResetError("the server closed the connection")
        if received > 0:
            total += received
        elif errno != EAGAIN and errno != EINTR:
            fail(errno)
        if total < least:
            run_signal_handlers()
    return total


cpdef Py_ssize_t frame_size(const uint8_t* prefix, Py_ssize_t limit) except -1:
    """The size of the frame that starts with these four bytes, themselves included."""
    cdef uint32_t length = load_int32(prefix)
    if length > limit:
        if prefix[0] == 0x15 and prefix[1] == 0x03:
            raise OSError("the server expects TLS: begin its URL with iotdbs://")
        raise OSError(f"the reply claims {length:,} bytes, over the limit of {limit:,}; is this IoTDB?")
    return PREFIX_SIZE + <Py_ssize_t>length


cdef class Channel:
    """Frames over a connected socket, which it owns. One thread uses it. A timeout covers a whole call."""

    cdef object socket
    cdef int fd
    # Seconds until the latest exchange's reply began, without the wait for the GIL that follows.
    cdef public double answered_after

    def __init__(self, connected):
        cdef timeval interval = timeval(0, SIGNAL_CHECK_MS * 1000)
        connected.setblocking(True)
        self.socket = connected
        self.fd = connected.fileno()
        suppress_sigpipe(self.fd)
        if setsockopt(self.fd, SOL_SOCKET, SO_RCVTIMEO, &interval, sizeof(interval)) != 0:
            fail(errno)

    def exchange(self, bytes request not None, double timeout, Py_ssize_t limit):
        """Sends a frame and returns the answering frame, which may hold up to `limit` bytes.

        ConnectError means that nothing was sent. After any other error the request may have left.
        """
        cdef uint8_t[FIRST_READ_SIZE] first
        cdef uint8_t* data = buffer_start(request)
        cdef Py_ssize_t received, size = len(request)
        cdef double deadline = monotonic() + timeout
        with nogil:
            require_quiet(self.fd)
            send_all(self.fd, data, size, deadline)
            received = receive_between(self.fd, first, PREFIX_SIZE, FIRST_READ_SIZE, deadline)
            self.answered_after = monotonic() - (deadline - timeout)
        return self.complete_frame(first, received, limit, deadline)

    def receive_frame(self, double timeout, Py_ssize_t limit):
        """The next of several replies, for calls that `send_frames` sent at once."""
        cdef uint8_t[PREFIX_SIZE] prefix
        cdef double deadline = monotonic() + timeout
        with nogil:
            receive_between(self.fd, prefix, PREFIX_SIZE, PREFIX_SIZE, deadline)
        return self.complete_frame(prefix, PREFIX_SIZE, limit, deadline)

    def send_frames(self, bytes frames not None, double timeout):
        require_quiet(self.fd)
        self.send(frames, timeout)

    def send_more(self, bytes frames not None, double timeout):
        """After `send_frames`, whose replies may have begun to arrive."""
        self.send(frames, timeout)

    cdef bytes complete_frame(self, uint8_t* start, Py_ssize_t received, Py_ssize_t limit, double deadline):
        cdef Py_ssize_t missing = frame_size(start, limit) - received
        if missing < 0:
            raise OSError("the server sent more than one reply")
        cdef bytes frame = new_buffer(received + missing)
        cdef uint8_t* rest = put_raw(buffer_start(frame), start, received)
        if missing:
            with nogil:
                receive_between(self.fd, rest, missing, missing, deadline)
        return frame

    def send(self, bytes data not None, double timeout):
        cdef const uint8_t* start = buffer_start(data)
        cdef Py_ssize_t size = len(data)
        with nogil:
            send_all(self.fd, start, size, monotonic() + timeout)

    def receive(self, Py_ssize_t most, double timeout):
        """Reads at least one byte."""
        cdef bytes data = new_buffer(most)
        cdef uint8_t* start = buffer_start(data)
        cdef Py_ssize_t received
        with nogil:
            received = receive_between(self.fd, start, 1, most, monotonic() + timeout)
        return data[:received]

    def require_quiet(self):
        """Raises ConnectError if the peer has closed, or has sent bytes unasked."""
        require_quiet(self.fd)

    def hung_up(self):
        """Whether the peer has closed. Any thread may ask, even during an exchange."""
        return self.fd < 0 or is_ready(self.fd, POLLRDHUP, 0)

    def close(self):
        """Closes this process's descriptor and sends nothing, so a forked child may call it."""
        self.fd = -1
        self.socket.close()
