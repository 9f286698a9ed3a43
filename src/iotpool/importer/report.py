"""What an import tells its caller, while it runs and when it ends."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

#: How many rejected rows a report quotes.
FIRST_REJECTS = 5


class Reject(NamedTuple):
    """A line that was rejected, whole or in part."""

    file: str
    line: int
    reason: str


class FailedFile(NamedTuple):
    """A file of which nothing was stored. ``reason`` begins with its name."""

    path: Path
    reason: str


@dataclass(frozen=True)
class ImportReport:
    """The counts of an import. Under ``verify``, ``rows`` and ``points`` are those that were compared."""

    #: Rows of the input of which something was stored.
    rows: int = 0
    points: int = 0
    #: Rows that lost a cell or more. Such a row may count among ``rows`` too.
    rejected: int = 0
    durable: bool = False
    seconds: float = 0.0
    rejects_files: tuple[Path, ...] = ()
    first_rejects: tuple[Reject, ...] = ()
    #: How many lines were no rows, by reason.
    skipped: Mapping[str, int] = field(default_factory=dict)
    #: Values that gave way to a later one, under ``duplicates="last"``.
    overwritten: int = 0
    failed: tuple[FailedFile, ...] = ()
    #: Files in which the ledger found nothing new.
    unchanged_files: int = 0
    #: Cells that the database lacks or holds with another value, and the first of them in words.
    differences: int = 0
    first_differences: tuple[str, ...] = ()
    #: What would let an import of this size take the faster way, if only the server stands against it.
    speed_advice: str = ""

    def __add__(self, later: "ImportReport") -> "ImportReport":
        """The total of two imports that stored something."""
        return ImportReport(
            rows=self.rows + later.rows,
            points=self.points + later.points,
            rejected=self.rejected + later.rejected,
            durable=self.durable and later.durable,
            seconds=self.seconds + later.seconds,
            rejects_files=tuple(dict.fromkeys(self.rejects_files + later.rejects_files)),
            first_rejects=(self.first_rejects + later.first_rejects)[:FIRST_REJECTS],
            skipped=dict(Counter(self.skipped) + Counter(later.skipped)),
            overwritten=self.overwritten + later.overwritten,
        )


class Observer:
    """Receives an import's plan and progress, in the caller's thread. This base class ignores them."""

    def stage(self, name: str, total_bytes: int) -> None:
        """A pass over the files begins."""

    def advance(self, size: int) -> None:
        """So many more bytes of the files are through the current pass."""

    def say(self, text: str) -> None:
        """What the importer understood, or a remark."""

    def stored(self, report: ImportReport) -> None:
        """Under ``watch``, some new files or lines have been stored."""
