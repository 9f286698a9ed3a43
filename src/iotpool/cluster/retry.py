"""Whether, when and where a failed call is tried again."""

import logging
from time import monotonic, sleep

from iotpool.errors import ConnectError, Error, OutcomeUnknown
from iotpool.protocol.status import NOT_LOGGED_IN, TransientError

log = logging.getLogger("iotpool.calls")

RETRIABLE = (ConnectError, OutcomeUnknown, TransientError)

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 1.0


class Retry:
    """One call's two clocks.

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

    def pause_or_raise(self, error: Error) -> None:
        if isinstance(error, ConnectError):
            return  # The socket was dead before the request left. Waiting for another is pause enough.
        was_not_run = isinstance(error, TransientError) and error.code == NOT_LOGGED_IN
        if not (self._resend or was_not_run):
            raise error
        if self.failure is None:
            self._ends_at = monotonic() + self._retry_timeout if self._deadline is None else self._deadline
        if self.seconds_left <= self._pause:
            raise error
        log.log(logging.DEBUG if self.failure else logging.INFO, "trying again after: %s", error)
        self.failure = error
        sleep(self._pause)
        self._pause = min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
