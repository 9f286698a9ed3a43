"""Brings the replay window and the server into agreement, after a lost connection or a deletion."""

import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from time import monotonic

import numpy as np

from iotpool.client import Client
from iotpool.data.accumulate import RowLog
from iotpool.errors import OutcomeUnknown, PoolTimeout
from iotpool.protocol.status import EXPIRED
from iotpool.writer.audit import Audit, Mask
from iotpool.writer.failures import Report, count_rows, refused_cells
from iotpool.writer.flow import Flow
from iotpool.writer.receipts import PackedLog, Receipt
from iotpool.writer.reporter import Reporter
from iotpool.writer.storer import Storer
from iotpool.writer.window import Window

log = logging.getLogger("iotpool.writer")

_FEWEST_FAILED_AUDITS = 3
# A loss that reaches into this share of the window, at its old end, has probably gone beyond it.
_EDGE = 1 / 16


class Mender:
    """Works without the flow's lock, while no lane sends."""

    def __init__(
        self, client: Client, flow: Flow, window: Window, storer: Storer, reporter: Reporter
    ) -> None:
        self._client, self._caller, self._flow = client, client.caller, flow
        self._window, self._storer, self._reporter = window, storer, reporter
        self._failed_audits: list[float] = []

    def mend(self, is_last_try: bool) -> None:
        """Forgets the rows that were deleted through the pool, or resends those that the server has lost."""
        flow, window = self._flow, self._window
        if window:
            self._storer.connect()
        with flow.lock:
            if window.deleting:
                return
            reserve, recent, window.is_frozen = list(window.reserve), list(window.recent), True
            has_deletions, window.has_deletions = window.has_deletions, False
            interruptions, outages = self._caller.interruptions, self._caller.outages
        try:
            if recent and has_deletions:
                self._prune(reserve + recent)
            elif recent and not self._replay(reserve, recent, outages, is_last_try):
                return
            with flow.lock:
                window.vouch(interruptions, outages)
                flow.moved_at = monotonic()
            self._failed_audits.clear()
        except BaseException:
            if has_deletions:
                window.has_deletions = True
            raise
        finally:
            window.is_frozen = False

    def _prune(self, receipts: list[Receipt]) -> None:
        with self._auditing(receipts) as audit:
            gone = audit.gone_cells()
        if gone and self._window.is_in_doubt:
            log.warning(
                "a connection was lost around a deletion, so %s that the server lacks will not be resent",
                count_rows(len(gone)),
            )
        self._forget(receipts, gone)

    def _replay(self, reserve: list[Receipt], recent: list[Receipt], outages: int, is_last_try: bool) -> bool:
        """False if a deletion came between."""
        receipts, was_down = recent, any(receipt.outages != outages for receipt in recent)
        with self._auditing(receipts) as audit:
            lost = audit.rows_to_resend(was_down=was_down)
        is_inherited = self._window.interruptions < 0  # Then nobody was watching the server.
        if audit.found_missing and reserve and (was_down or is_inherited):
            receipts = reserve + recent
            with self._auditing(receipts) as audit:
                lost = audit.rows_to_resend(was_down=was_down, old=sum(each.packed.rows for each in reserve))
        if self._window.deleting or self._window.has_deletions:
            return False
        if lost.any():
            if was_down and audit.found_missing and lost.argmax() <= _EDGE * len(lost):
                self._report_overflow()
            self._resend(receipts, audit.log, lost, is_last_try)
        return True

    def _report_overflow(self) -> None:
        if self._window.has_overflowed:
            self._window.has_overflowed = False
            reason = (
                "the server has lost acknowledged rows as far back as the replay window reaches, so older"
                " ones may be gone for good; flush(durable=True) guards against this"
            )
            self._reporter.add(Report(0, OutcomeUnknown(reason)))

    def _resend(self, receipts: list[Receipt], whole: RowLog, lost: Mask, is_last_try: bool) -> None:
        rows, numbers = whole.select(lost), np.flatnonzero(lost).tolist()
        log.warning("the server has lost acknowledged rows; resending %s", count_rows(rows.rows))
        ends = np.cumsum([receipt.packed.rows for receipt in receipts])
        with self._flow.lock:
            self._window.renew(int(np.count_nonzero(ends > numbers[0])))
        faults, _ = self._storer.store(rows, is_last_try)
        self._forget(receipts, {numbers[row]: names for row, names in refused_cells(rows, faults).items()})
        # What has outlived its TTL meanwhile would be gone anyway.
        faults = {row: fault for row, fault in faults.items() if getattr(fault.error, "code", 0) != EXPIRED}
        with self._flow.lock:
            self._flow.note_replay(rows.rows, len(faults))
            if faults:
                self._reporter.add(Report.of(rows, faults))

    def _forget(self, receipts: list[Receipt], cells: Mapping[int, Collection[str]]) -> None:
        """``cells`` numbers the rows of all the receipts in one run."""
        start = 0
        for receipt in receipts if cells else ():
            count = receipt.packed.rows
            if own := {row: cells[start + row] for row in range(count) if start + row in cells}:
                self._repack(receipt, receipt.packed.unpack().without(own))
            start += count

    def _repack(self, receipt: Receipt, rows: RowLog) -> None:
        packed = PackedLog(rows)
        with self._flow.lock:
            self._window.repack(receipt, packed)

    @contextmanager
    def _auditing(self, receipts: list[Receipt]) -> Iterator[Audit]:
        """If a server that is up keeps failing a question, those rows count as ones that may not be read."""
        failures, outages = self._failed_audits, self._caller.outages
        is_last_try = (
            len(failures) >= _FEWEST_FAILED_AUDITS
            and failures[-1] - failures[0] >= self._caller.settings.retry_timeout
        )
        try:
            yield self._audit(receipts, is_last_try)
        except Exception as error:
            was_up = self._caller.outages == outages and not isinstance(error, PoolTimeout)
            self._failed_audits = [*failures, monotonic()] if was_up else []
            raise

    def _audit(self, receipts: list[Receipt], is_last_try: bool) -> Audit:
        whole = RowLog()
        for receipt in receipts:
            rows = receipt.packed.unpack()
            if bad_times := rows.retime(self._caller.server.precision):  # only an inherited one has any
                rows = rows.select([row not in bad_times for row in range(rows.rows)])
                self._repack(receipt, rows)
            whole.extend(rows)
        counts, least = [receipt.packed.rows for receipt in receipts], self._window.interruptions
        return Audit(
            self._client,
            whole,
            early=np.repeat([each.is_unbroken and each.interruptions <= least for each in receipts], counts),
            rewrites=np.repeat([receipt.is_rewrite for receipt in receipts], counts),
            priors=zip(accumulate(counts, initial=0), [receipt.priors for receipt in receipts], strict=False),
            is_last_try=is_last_try,
        )
