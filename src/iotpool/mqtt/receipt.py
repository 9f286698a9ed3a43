"""The future of one message or row."""

from concurrent.futures import Future
from concurrent.futures._base import FINISHED, RUNNING
from threading import Condition, RLock
from typing import Any

from iotpool._core.pool.locking import synchronized


class Receipt(Future[None]):
    """It cannot be cancelled, and knows whether anybody has seen its error.

    A Future's condition costs more than encoding a row, and most are never waited on. So it is made on
    first use, under a `lock` that the outbox also holds while it completes those that have none.
    """

    _state = RUNNING
    _result = None
    _exception = None
    _is_watched = False
    _unseen: list[None]  # the outbox's tally, in which a failure has an item until it is looked at

    def __init__(self, lock: RLock) -> None:
        self._lock = lock

    def __getattr__(self, name: str) -> Any:
        if name not in ("_condition", "_waiters", "_done_callbacks"):
            raise AttributeError(name)
        self._watch()
        return vars(self)[name]

    @synchronized
    def _watch(self) -> None:
        if not self._is_watched:
            vars(self).update(_condition=Condition(), _waiters=[], _done_callbacks=[], _is_watched=True)

    def done(self) -> bool:
        return self._state == FINISHED

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self._exception if self._state == FINISHED else super().exception(timeout)
        if error is not None and (unseen := vars(self).pop("_unseen", None)):
            unseen.pop()
        return error

    def result(self, timeout: float | None = None) -> None:
        if self.exception(timeout) is not None:
            super().result()

    def _succeed_unwatched(self) -> bool:
        """False if somebody may be waiting, so that it takes `set_result`."""
        if not self._is_watched:
            self._state = FINISHED
        return not self._is_watched
