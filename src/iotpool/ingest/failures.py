"""Rows that are not stored, on their way to the user."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from iotpool.errors import PoolTimeout, WriteError, counted

KEPT_ROWS = 10_000
KEPT_BYTES = 2**23


class NotDrained(WriteError, PoolTimeout):
    """`flush` or `close` ran out of time. ``count`` is the number of rows that it was still waiting for."""


@dataclass(frozen=True, slots=True)
class FailedRow:
    """A row as it was written, with ``time`` in ticks. Only the fields in ``columns`` are not stored."""

    target: str
    time: int
    fields: Mapping[str, Any]
    tags: Mapping[str, str | None]
    attributes: Mapping[str, str | None]
    columns: tuple[str, ...]
    error: Exception

    @property
    def reason(self) -> str:
        return str(self.error)


@dataclass(slots=True)
class Failure:
    """Some failed rows, kept compact until `rows` is called. Of rows that are gone there is only a count."""

    error: Exception
    count: int = 0
    first_target: str | None = None
    rows: Callable[[], list[FailedRow]] = list
    size: int = 0
    """The bytes that it holds."""

    def __str__(self) -> str:
        if not self.count:
            return str(self.error)
        where = f", the first for {self.first_target}" if self.first_target else ""
        return f"{counted(self.count, 'row')} not stored{where}: {self.error}"

    def as_error(self) -> WriteError:
        kind = NotDrained if isinstance(self.error, NotDrained) else WriteError
        error = kind(str(self), rows=self.rows(), count=self.count)
        error.__cause__ = self.error
        return error


class Unreported:
    """The failures that the next `flush` or `close` must raise: a true count, and the first rows."""

    def __init__(self) -> None:
        self._all: Failure | None = None
        self._rows: list[FailedRow] = []

    def add(self, failure: Failure) -> None:
        if self._all is None:
            self._all = Failure(failure.error, 0, failure.first_target, self._rows.copy)
        self._all.count += failure.count
        if isinstance(failure.error, NotDrained):
            self._all.error, self._all.first_target = failure.error, failure.first_target
        if self._all.size < KEPT_BYTES and len(self._rows) < KEPT_ROWS:
            self._rows += failure.rows()[: KEPT_ROWS - len(self._rows)]
            self._all.size += failure.size

    def raise_if_any(self) -> None:
        if self._all is not None:
            raise self._all.as_error()


def not_on_disk(cause: Exception) -> NotDrained:
    error = NotDrained(
        f"the server acknowledged the rows, but may have crashed before they reached its disk: {cause}"
    )
    error.__cause__ = cause
    return error
