"""The exceptions. All survive pickling, so they can come back from a worker process."""

from collections.abc import Mapping, Sequence
from typing import Any


class Error(Exception):
    """The base of every error that iotpool raises."""


class PoolTimeout(Error, TimeoutError):
    """No resource, or no room in a buffer, became free in time."""


class PoolClosed(Error):
    """The pool, writer or session is closed."""


class NoSuchService(Error, LookupError):
    """No pool of the group has the wanted type and service."""


class ConnectError(Error, ConnectionError):
    """The server could not be reached. The request did not leave."""


class OutcomeUnknown(Error):
    """The request may have left, but no answer came: it may or may not have taken effect."""


class ServerError(Error):
    """The server refused the request, with the status in ``code``."""

    def __init__(self, message: str, *, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class AuthError(ServerError):
    """The login failed, or the user lacks a privilege."""


class TransientError(ServerError):
    """The server refused for a reason that may pass by itself, and went on doing so through the retries."""


class PartialWrite(ServerError):
    """Some series were refused; the rest of the write is stored.

    ``failures`` maps each refused series (``root.a.d1.rpm`` or ``table.column``) to the reason.
    """

    def __init__(
        self, message: str, *, code: int | None = None, failures: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message, code=code)
        self.failures = dict(failures or {})


class DataError(Error, ValueError):
    """A name, time or value cannot be stored as given. ``row`` counts from 0."""

    def __init__(self, message: str, *, column: str | None = None, row: int | None = None) -> None:
        super().__init__(message)
        self.column = column
        self.row = row

    def __str__(self) -> str:
        place = [] if self.column is None else [f"column {self.column!r}"]
        if self.row is not None:
            place.append(f"row {self.row}")
        return f"{', '.join(place)}: {self.args[0]}" if place else str(self.args[0])


class PartialCast(PartialWrite, DataError):
    """A `PartialWrite` in which an existing series' type would have changed a value.

    ``column`` and ``row`` locate the first such value.
    """


class WriteError(Error):
    """A writer could not store some rows.

    ``count`` says how many, and ``rows`` holds those that were kept.
    """

    def __init__(self, message: str, *, rows: Sequence[Any] = (), count: int | None = None) -> None:
        super().__init__(message)
        self.rows = rows
        self.count = len(rows) if count is None else count


def missing_extra(extra: str, purpose: str) -> ImportError:
    """The error for an optional dependency that is not installed."""
    return ImportError(f"{purpose} needs the {extra!r} extra: pip install 'iotpool[{extra}]'")


def counted(number: int, noun: str) -> str:
    """A number with its noun, for a message."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
