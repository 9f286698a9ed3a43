"""Which failures pass by themselves, and when a failed call is tried again."""

import logging
from time import monotonic, sleep

from iotpool.errors import (
    AuthError,
    ConnectError,
    Error,
    OutcomeUnknown,
    PoolClosed,
    PoolTimeout,
    TransientError,
)
from iotpool.protocol.status import NO_PERMISSION, NO_REGION, NOT_LOGGED_IN

log = logging.getLogger("iotpool.calls")

RETRIABLE = (ConnectError, OutcomeUnknown, TransientError)
"""What one call retries."""

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 1.0
# A server with no memory for another region stays so, and its caller should hear of that soon.
_NO_REGION_SECONDS = 10.0


def is_transient(error: BaseException | None) -> bool:
    """Whether a failure says nothing about the request, so that time or an administrator may mend it."""
    if isinstance(error, AuthError):
        return error.code != NO_PERMISSION  # A refused login is no more its fault than a cut link.
    return isinstance(error, (*RETRIABLE, PoolTimeout, PoolClosed, OSError))


def longer(pause: float) -> float:
    """The pause after one more failure."""
    return min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)


class Retry:
    """The time that one call has left, and its pauses between attempts.

    Until its request has left, a call waits for a session for `wait_timeout`. From the first failure
    after that, it goes on for `retry_timeout`. A `deadline` cuts the first short and replaces the second.
    """

    def __init__(
        self, *, resend: bool, wait_timeout: float, retry_timeout: float, deadline: float | None
    ) -> None:
        self.failure: Error | None = None  # the latest of a request that had left
        self._resend = resend
        self._retry_timeout = retry_timeout
        self._deadline = deadline
        self._ends_at = monotonic() + wait_timeout
        if deadline is not None:
            self._ends_at = min(self._ends_at, deadline)
        self._pause = 0.0

    @property
    def seconds_left(self) -> float:
        return max(self._ends_at - monotonic(), 0)

    def pause_outside_pool(self, error: Error) -> None:
        """No pool paces attempts on a connection of their own, so one that never left must pause too."""
        never_left = isinstance(error, ConnectError)
        self.pause_or_raise(OutcomeUnknown(f"the request was not sent: {error}") if never_left else error)

    def pause_or_raise(self, error: Error) -> None:
        if isinstance(error, ConnectError):
            return  # The socket was dead before the request left. Waiting for another is pause enough.
        code = getattr(error, "code", None)
        if not (self._resend or code == NOT_LOGGED_IN):
            raise error
        if self.failure is None:
            self._ends_at = monotonic() + self._retry_timeout if self._deadline is None else self._deadline
        if code == NO_REGION:
            self._ends_at = min(self._ends_at, monotonic() + _NO_REGION_SECONDS)
        if self.seconds_left <= self._pause:
            raise error
        log.log(logging.DEBUG if self.failure else logging.INFO, "trying again after: %s", error)
        self.failure = error
        sleep(self._pause)
        self._pause = longer(self._pause)
