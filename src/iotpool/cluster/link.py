"""Measures the link to the server, and compresses tablets where it is slow enough for that to pay."""

import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING

from iotpool.data.batch import Batch
from iotpool.errors import OutcomeUnknown, ServerError
from iotpool.pool.process import after_fork
from iotpool.protocol import compression, versions
from iotpool.protocol.connection import Connection
from iotpool.protocol.structs import TSInsertTabletReq
from iotpool.protocol.tablets import REQUEST_BYTES, Group, row_bytes

if TYPE_CHECKING:
    from iotpool.cluster.executor import Executor

SLOW = 25e6
"""Bytes a second. Compressing runs at about four times that."""

# In bytes:
_WORTH_MEASURING = 2**17
_WORTH_COMPRESSING = 2**11
_WORTH_A_REQUEST = 2**13  # a tree device with less shares a request, although that cannot be compressed
_PROBE_SIZE = 2**15

_ROUND_TRIPS_A_REQUEST = 2  # what a request of its own must take to send, at least
_SECONDS_A_REQUEST = 4  # what a request should take to send on a slow link
_FAR = 0.01  # seconds of round trip
_LIFETIME = 60.0  # of a measurement
_MOST_PROBES, _PROBING_SECONDS, _PROBE_TIMEOUT = 6, 0.04, 10.0


class Link:
    """The speed of the network to the server.

    A quick insert proves a fast link. A slow one proves nothing, since the server may be making series or
    be busy. So without a recent quick insert, it times `testInsertTablet`, which IoTDB has for this purpose:
    the server reads the request and stores nothing.
    """

    def __init__(self) -> None:
        self.round_trip = 0.0
        """In seconds, as of the last probe."""
        self._rate, self._expires = math.inf, -math.inf
        self._renew_lock()
        after_fork(self, Link._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def record(self, size: int, seconds: float) -> None:
        """Notes how long an insert of `size` bytes took."""
        if size >= _WORTH_MEASURING and size >= SLOW * seconds:
            self._rate, self._expires = math.inf, monotonic() + _LIFETIME

    def request_bytes(self, executor: "Executor", batches: Sequence[Batch]) -> int:
        """The size to cut requests to: smaller on a slow link, against timeouts, and larger on a long one."""
        if self._is_slow(executor, sum([8 * batch.rows * len(batch.names) for batch in batches])):
            return int(min(max(self._rate * _SECONDS_A_REQUEST, _WORTH_MEASURING), REQUEST_BYTES))
        return 2 * REQUEST_BYTES if self.round_trip > _FAR else REQUEST_BYTES

    def shrink(self, executor: "Executor", request: bytes) -> bytes:
        """The request in the form that will arrive soonest."""
        size = len(request)
        if size >= _WORTH_COMPRESSING and compression.can_compress(request) and self._is_slow(executor, size):
            return compression.compress(request)
        return request

    def regroup(self, executor: "Executor", groups: Iterable[Group]) -> Iterator[Group]:
        """Gives each tree device a request, which can be compressed, where that is worth the round trips."""
        for group in groups:
            if _count_tablets(group) > 1 and self.compresses(executor, group):
                yield from ([batch.replace(runs=run)] for batch in group for run in batch.runs)
            else:
                yield group

    def compresses(self, executor: "Executor", batches: Sequence[Batch]) -> bool:
        """Whether these would travel as compressed tablets."""
        size, tablets = sum([batch.rows * row_bytes(batch) for batch in batches]), _count_tablets(batches)
        return (
            size >= tablets * _WORTH_A_REQUEST
            and self._is_slow(executor, size)
            and (tablets == 1 or size >= tablets * _ROUND_TRIPS_A_REQUEST * self._rate * self.round_trip)
        )

    def _is_slow(self, executor: "Executor", size: int) -> bool:
        is_due = size >= _WORTH_MEASURING and monotonic() > self._expires
        if is_due and executor.server.has(versions.COMPRESSED_TABLETS):
            with suppress(OutcomeUnknown, ServerError):  # The insert will meet the same error.
                executor.call(self._probe_once, resend=False)
        return self._rate < SLOW

    def _probe_once(self, connection: Connection) -> None:
        """The session is borrowed before the lock, whose waiters may hold all the other sessions."""
        with self._lock:
            if monotonic() > self._expires:
                try:
                    self._probe(connection)
                finally:
                    self._expires = monotonic() + _LIFETIME

    def _probe(self, connection: Connection) -> None:
        """Takes the best of a few calls, since TCP starts slowly and a busy machine answers late."""
        tablet = TSInsertTabletReq(connection.session_id, "root", [], bytes(_PROBE_SIZE), b"", [], 0)
        spent = rate = 0.0
        for done in range(1, _MOST_PROBES + 1):
            round_trip, start = connection.quickest_call, monotonic()
            connection.call("testInsertTablet", tablet, timeout=min(connection.timeout, _PROBE_TIMEOUT))
            # The channel's time leaves out the wait for the GIL. A TLS channel does not keep one.
            seconds = connection.channel.answered_after or monotonic() - start
            spent, rate = spent + seconds, max(rate, _PROBE_SIZE / max(seconds - round_trip, 1e-6))
            round_trip = min(round_trip, seconds)
            if rate >= SLOW or (done > 1 and spent > _PROBING_SECONDS):
                break
        self._rate, self.round_trip = rate, round_trip


def _count_tablets(batches: Sequence[Batch]) -> int:
    return sum([len(batch.runs) if batch.devices.table is None else 1 for batch in batches])
