"""What exports, restores and copies share: their report, their retries, and the journal behind --resume."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from time import sleep
from typing import Any, TypeVar

from iotpool.cluster.retry import RETRIABLE
from iotpool.errors import DataError, ServerError

T = TypeVar("T")

log = logging.getLogger("iotpool.transfer")

# Raise it also when devices come to be grouped into datasets in another way.
JOURNAL_VERSION = 1
THREADS = 3

_NAMES_SHOWN = 5
_PAUSES = 0, 1, 2, 4, 8
# What a server says while it stops or starts, and of a query that it has dropped.
_MAY_PASS = frozenset({301, 305, 712, 715, 719, 720})


@dataclass(frozen=True)
class Summary:
    """What a transfer has moved, with the runs that it resumed."""

    rows: int
    points: int
    series: int
    durable: bool = True


class Observer:
    """Hears how a transfer goes. This one logs the notes."""

    def note(self, text: str) -> None:
        """Something that the user must know, such as a part of the schema that is left out."""
        log.warning("%s", text)

    def progress(self, share: float) -> None:
        """The share of the rows that is done, from 0 to 1."""


def some(names: Sequence[str]) -> str:
    """The first few of some names, for a note."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def retried(produce: Callable[[], Iterator[T]]) -> Iterator[T]:
    """The items of ``produce()``, which starts again from its beginning if a server or a link fails."""
    for pause in _PAUSES:
        try:
            yield from produce()
            return
        except (*RETRIABLE, ServerError) as error:
            if not isinstance(error, RETRIABLE) and error.code not in _MAY_PASS:
                raise
            log.info("trying again after: %s", error)
            sleep(pause)
    yield from produce()


def retry(action: Callable[[], T]) -> T:
    """`retried`, for an action with one result."""
    return next(retried(lambda: iter([action()])))


class Journal:
    """A file of JSON lines: a transfer's plan, and then a record for each slice that is safely done.

    It is locked while it is open. A last line that a crash has cut is dropped.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open(path, "a+b", opener=_private)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            self._file.close()
            raise DataError(f"another process is making this very transfer, and holds {path}") from error

    def plan(self) -> dict[str, Any] | None:
        return next(self._lines(), None)

    def records(self) -> Iterator[dict[str, Any]]:
        """Read these before the first `append`."""
        return islice(self._lines(), 1, None)

    def _lines(self) -> Iterator[dict[str, Any]]:
        self._file.seek(0)
        size = 0
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            try:
                record = json.loads(line)
                if not size and record["version"] != JOURNAL_VERSION:
                    raise ValueError(f"it has format version {record['version']}, not {JOURNAL_VERSION}")
            except (KeyError, TypeError, ValueError) as error:
                raise DataError(
                    f"cannot resume from {self.path} ({error}); start again without it"
                ) from error
            size += len(line)
            yield record
        self._file.truncate(size)

    def begin(self, plan: dict[str, Any]) -> None:
        self._file.truncate(0)
        self.append({"version": JOURNAL_VERSION, **plan})

    def append(self, *records: dict[str, Any]) -> None:
        self._file.writelines(json.dumps(record).encode() + b"\n" for record in records)
        self._file.flush()
        os.fsync(self._file.fileno())

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        """Leaves no file behind if no plan was written."""
        if not os.fstat(self._file.fileno()).st_size:
            self.remove()
        self._file.close()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
