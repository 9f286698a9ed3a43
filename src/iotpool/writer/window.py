"""The replay window: rows that the server has acknowledged, but that a crash could still take from it."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.data.accumulate import RowLog
from iotpool.writer.receipts import PackedLog, Receipt

WINDOW_SECONDS = 600.0
WINDOW_BYTES = 32 * 2**20
RESERVE_SECONDS = 86_400.0
# Lanes finish out of order, so the first receipt need not have the first rows.
_MOST_OVERTAKERS = 256


class Window:
    """Holds receipts, and does no I/O. The flow's lock guards it.

    A server writes its log only after a second of quiet or 10 MiB, so a steady trickle stays in its memory
    for hours. Hence receipts that are no longer ``recent`` stay in the ``reserve`` while the stream goes on.
    """

    def __init__(self, caller: Executor) -> None:
        self.recent: deque[Receipt] = deque()
        self.reserve: deque[Receipt] = deque()
        self.deleting = 0
        """How many statements that may delete rows are running."""
        self.has_deletions = False
        self.has_overflowed = False
        """Whether rows that may not be durable have left for want of room."""
        self.is_frozen = False
        """While it is being mended, nothing leaves."""
        self.interruptions = 0
        """The least of all receipts."""
        self._caller = caller
        self._size = 0

    def __bool__(self) -> bool:
        return bool(self.recent)

    @property
    def is_in_doubt(self) -> bool:
        return bool(self.recent) and self._caller.interruptions != self.interruptions

    @property
    def needs_mending(self) -> bool:
        return not self.deleting and (self.has_deletions or self.is_in_doubt)

    @property
    def rows(self) -> int:
        return sum(receipt.packed.rows for receipt in self.recent)

    def logs(self) -> list[RowLog]:
        return [receipt.packed.unpack() for receipt in self.recent if receipt.packed.rows]

    def first_positions(self, default: int) -> tuple[int, int]:
        """Where in the spool the reserve begins, and where the recent rows do."""
        recent = _first_position(self.recent, default)
        return _first_position(self.reserve, recent), recent

    def add(self, receipt: Receipt) -> None:
        receipt.is_unbroken = receipt.interruptions == self._caller.interruptions
        self._keep(receipt, self.recent)
        self.expire()

    def inherit(self, logs: Iterable[tuple[int, RowLog]], *, recent_from: int, was_closed: bool) -> None:
        """Takes on an earlier writer's window. If that died, the server may have gone down with it."""
        outages = self._caller.outages if was_closed else -1
        for position, rows in logs:
            receipt = Receipt(position, -1, outages, is_unbroken=was_closed)
            receipt.packed = PackedLog(rows)
            self._keep(receipt, self.reserve if position < recent_from else self.recent)

    def _keep(self, receipt: Receipt, receipts: deque[Receipt]) -> None:
        receipt.acknowledged_at = monotonic()
        if not self.recent or receipt.interruptions < self.interruptions:
            self.interruptions = receipt.interruptions
        receipts.append(receipt)
        self._size += receipt.size

    def repack(self, receipt: Receipt, packed: PackedLog) -> None:
        self._size += packed.size - receipt.packed.size
        receipt.packed = packed

    def renew(self, count: int) -> None:
        """The last ``count`` receipts are being resent, so the server's log will have them out of order."""
        while len(self.recent) < count:
            self.recent.appendleft(self.reserve.pop())
        for receipt in islice(reversed(self.recent), count):
            receipt.is_rewrite, receipt.acknowledged_at = True, monotonic()

    def vouch(self, interruptions: int, outages: int) -> None:
        """The server had every row when the caller's counts stood here."""
        for receipt in chain(self.reserve, self.recent):
            receipt.interruptions, receipt.outages, receipt.is_unbroken = interruptions, outages, True
        self.interruptions = interruptions
        self._drop_overdue()

    def expire(self) -> None:
        """Nothing leaves while it is in doubt, however long the outage."""
        if self._is_overdue() and not self.is_frozen and not self.is_in_doubt:
            self._drop_overdue()

    def release(self, before: float) -> None:
        """What was acknowledged before this moment has become durable."""
        if not self.is_frozen:
            self._drop_older(self.reserve, before)
            self._drop_older(self.recent, before)

    def _is_overdue(self) -> bool:
        if not self.recent:
            return bool(self.reserve)
        return self._size > WINDOW_BYTES or self.recent[0].acknowledged_at < monotonic() - WINDOW_SECONDS

    def _drop_overdue(self) -> None:
        now = monotonic()
        while self.recent and self.recent[0].acknowledged_at < now - WINDOW_SECONDS:
            self.reserve.append(self.recent.popleft())
        while self._size > WINDOW_BYTES:
            self._size -= (self.reserve or self.recent).popleft().size
            self.has_overflowed = True
        # A server flushes what has not been written to for ten minutes.
        self._drop_older(self.reserve, now - RESERVE_SECONDS if self.recent else math.inf)

    def _drop_older(self, receipts: deque[Receipt], moment: float) -> None:
        while receipts and receipts[0].acknowledged_at < moment:
            self._size -= receipts.popleft().size
            self.has_overflowed = False


def _first_position(receipts: deque[Receipt], default: int) -> int:
    return min([default, *[receipt.position for receipt in islice(receipts, _MOST_OVERTAKERS)]])
