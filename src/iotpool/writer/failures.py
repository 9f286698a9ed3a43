"""Which failures pass by themselves, and how the others are told to the user."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from iotpool.cluster.retry import RETRIABLE
from iotpool.data.accumulate import RowLog
from iotpool.errors import AuthError, Error, PoolClosed, PoolTimeout, WriteError
from iotpool.protocol.status import NO_PERMISSION

KEPT_ROWS = 10_000
KEPT_BYTES = 2**23


def is_passing(error: BaseException | None) -> bool:
    """Whether it says nothing about the rows. A refused login is no more their fault than a cut link."""
    if isinstance(error, AuthError):
        return error.code != NO_PERMISSION
    return isinstance(error, (*RETRIABLE, PoolTimeout, PoolClosed))


class NotDrained(WriteError, PoolTimeout):
    """`flush` or `close` ran out of time. ``count`` is the number of rows that it was still waiting for."""


class SpoolError(Error):
    """A spool is in use, was made for something else, or has lost rows."""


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
class Fault:
    """Why a row failed, and in which fields; none stands for all."""

    error: Exception
    columns: tuple[str, ...] = ()


def refused_cells(log: RowLog, faults: Mapping[int, Fault]) -> dict[int, Collection[str]]:
    every_name = {name for names, _, _ in log.layouts for name in names}
    return {row: fault.columns or every_name for row, fault in faults.items()}


@dataclass(slots=True)
class Report:
    """Failed rows on their way to the user, still compact. Rows that are gone have at most a ``count``."""

    count: int
    error: Exception
    log: RowLog = field(default_factory=RowLog)
    faults: list[Fault] = field(default_factory=list)

    @classmethod
    def of(cls, log: RowLog, faults: Mapping[int, Fault]) -> "Report":
        ordered = [faults[row] for row in sorted(faults)]
        return cls(
            len(faults), ordered[0].error, log.select([row in faults for row in range(log.rows)]), ordered
        )

    @property
    def size(self) -> int:
        return self.log.size + 128 * len(self.faults)

    def rows(self, limit: int) -> list[FailedRow]:
        return [
            FailedRow(
                target,
                time,
                fields,
                dict(tags),
                dict(attributes),
                tuple([name for name in fields if not fault.columns or name in fault.columns]),
                fault.error,
            )
            for ((target, tags, attributes), time, fields), fault in zip(
                self.log.read(limit), self.faults, strict=False
            )
        ]

    def __str__(self) -> str:
        if not self.count:
            return str(self.error)
        where = f", the first for {self.log.origins[0][0]}" if self.log else ""
        return f"{count_rows(self.count)} not stored{where}: {self.error}"

    def as_error(self) -> WriteError:
        error = WriteError(str(self), rows=self.rows(self.count), count=self.count)
        error.__cause__ = self.error
        return error


class Unreported:
    """The failures that the next `flush` or `close` must raise: a true count, and the first rows."""

    def __init__(self) -> None:
        self.count = 0
        self.first: Report | None = None
        self.rows: list[FailedRow] = []
        self._bytes = 0
        self._kind = WriteError

    def add(self, report: Report) -> None:
        self.count += report.count
        self.first = self.first or report
        self._kind = NotDrained if isinstance(report.error, NotDrained) else self._kind
        if self._bytes < KEPT_BYTES:
            self.rows += report.rows(KEPT_ROWS - len(self.rows))
            self._bytes += report.log.size

    def as_error(self) -> WriteError | None:
        if self.first is None:
            return None
        whole = Report(self.count, self.first.error, self.first.log)
        error = self._kind(str(whole), rows=self.rows, count=self.count)
        error.__cause__ = whole.error
        return error


def count_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
