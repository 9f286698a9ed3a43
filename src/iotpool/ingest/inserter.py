"""Stores batches as tablets, one request at a time: casts, fills, sends, logs, and judges the answer."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.cluster.routing import Router
from iotpool.data.batch import Batch
from iotpool.data.names import sql_name
from iotpool.data.rows import RowRecord
from iotpool.errors import PartialCast
from iotpool.ingest.bisect import Bisection
from iotpool.ingest.failures import Failure
from iotpool.ingest.records import EncodedRecord
from iotpool.ingest.sender import DeviceSpans, Sender
from iotpool.ingest.unflushed import Owner, UnflushedLog
from iotpool.protocol import versions
from iotpool.protocol.status import NO_DATABASE, SEVERAL_ERRORS, UNCLASSIFIED, WRONG_TYPE, Status
from iotpool.protocol.structs import TSStatus
from iotpool.protocol.tablets import Group, encode, is_small, without_null_rows
from iotpool.query.statements import execute
from iotpool.schema.burst import is_live
from iotpool.schema.cache import SchemaCache, targets_of
from iotpool.schema.cast import Prepared, prepare
from iotpool.schema.gaps import GapFiller, Parts
from iotpool.schema.rejected import RejectedCells
from iotpool.schema.silent_casts import CastWatch

_NOTHING_TO_SEND = Status(TSStatus(200))

OnDone = Callable[[Sequence[Batch], list[RejectedCells]], None]
"""Gets parts of prepared batches that the server has answered for, and their cells that are not stored."""


class Inserter:
    """The way of every tablet to the server. What it stores enters the pool's log under ``owner``."""

    def __init__(
        self,
        executor: Executor,
        schema: SchemaCache,
        unflushed: UnflushedLog,
        owner: Owner,
        gaps: GapFiller | None = None,
        casts: CastWatch | None = None,
    ) -> None:
        """``gaps`` is the pool's, and ``casts`` belongs to those who are told of a silent cast together."""
        self.executor, self.schema = executor, schema
        self._log, self.owner = unflushed, owner
        self.gaps, self.casts = gaps or GapFiller(), casts or CastWatch()
        self.fills = True
        self.is_distinct = False
        """Whether none of its batches so far has repeated a point of an earlier one."""
        self._router = Router(executor)

    def twin(self, executor: Executor, owner: Owner, *, fills: bool = True) -> "Inserter":
        """Without ``fills``, for rows that are filled already, or that filling must not wait for."""
        twin = Inserter(executor, self.schema, self._log, owner, self.gaps, self.casts)
        twin.fills = fills and self.fills
        return twin

    def prepare(self, batches: Sequence[Batch]) -> Prepared:
        """Looks types up and casts, sending nothing. No cell is refused on the word of an old lookup."""
        self.executor.require_writable()
        return prepare(self.executor, self.schema, batches)

    def write(self, batches: Sequence[Batch], sender: Sender | None = None) -> list[RejectedCells]:
        """Prepares and sends, one request after another or through ``sender``. All else is stored."""
        prepared = self.prepare(batches)
        rejected = prepared.refusals
        self.submit(prepared, sender, lambda _, cells: rejected.extend(cells))
        if sender is not None:
            sender.wait()
        return rejected

    def submit(self, prepared: Prepared, sender: Sender | None, on_done: OnDone) -> None:
        """Returns with the last requests still in flight, if there is a ``sender`` and there are several."""
        if prepared.creates:
            new = {
                target: frozenset(part.names) for part in prepared.new_series for target in targets_of(part)
            }
            self._log.note_created(new)
            self.casts.expect_new_series(new)
        groups = self.requests(prepared.batches)
        first = list(itertools.islice(groups, 2))
        if sender is not None and sender.is_idle and len(first) < 2:
            sender = None  # A lone request is quicker from this thread.
        for group in itertools.chain(first, groups):
            if sender is None:
                on_done(group, self.send(group))
            else:
                sender.wait(at_most=self.executor.width)
                sender.submit(partial(self.send, group), DeviceSpans(group), partial(on_done, group))

    def requests(self, batches: Sequence[Batch]) -> Iterator[Group]:
        """Prepared batches as groups for `send`, in order."""
        if len(batches) == 1 and is_small(batches[0]):
            return iter([batches])
        executor, link = self.executor, self.executor.cluster.link
        return link.regroup(executor, self._router.requests(batches, link.request_bytes(executor, batches)))

    def send(self, group: Group) -> list[RejectedCells]:
        """Sends one group from `requests`. After a refusal, it stores what it can and names the rest."""
        with self.filled(group) as parts:
            if parts is None:
                return self._store(group)
            rejected = []
            for given, filled in parts:
                # A refusal may be for a value that was filled in, and must name the caller's own rows.
                if filled is given or any(map(self._store, self.requests([filled]))):
                    rejected += self._store([given])
            return rejected

    def filled(
        self, batches: Sequence[Batch], before_reading: Callable[[], object] = bool
    ) -> AbstractContextManager[Parts | None]:
        """See `GapFiller.filled`."""
        if not self.fills:
            return nullcontext()
        return self.gaps.filled(
            self.executor, self.schema, batches, before_reading, self if self.is_distinct else None
        )

    def writing(self, batches: Sequence[Batch]) -> AbstractContextManager[None]:
        """Keeps filling away from the targets of batches that are stored by other means than `send`."""
        targets = {(self.executor.database, target) for batch in batches for target in targets_of(batch)}
        return self.gaps.writing(self.executor, targets) if self.fills else nullcontext()

    def check_casts(self, *, if_due: bool) -> PartialCast | None:
        """The error for writes that the server may have cast since the last check, if there are any."""
        return self.casts.check(self.executor, self.schema, if_due=if_due)

    def report_casts(self, *, if_due: bool) -> None:
        """Tells the owner what `check_casts` finds."""
        if error := self.check_casts(if_due=if_due):
            self.owner.on_failure(Failure(error))

    def _store(self, group: Group) -> list[RejectedCells]:
        status = self._attempt(group)
        if status is not None and status.ok:
            return []
        executor, code = self.executor, status and status.error().code
        bisection = Bisection(self._attempt, self.schema, monotonic() + executor.settings.request_timeout)
        has_codes = executor.server.has(versions.CODES_FOR_MISSING_OBJECTS)
        if executor.database and (code == NO_DATABASE or (code == UNCLASSIFIED and not has_codes)):
            execute(executor, f"CREATE DATABASE IF NOT EXISTS {sql_name(executor.database)}", resend=True)
            bisection.send(group)
        elif code in (WRONG_TYPE, SEVERAL_ERRORS, UNCLASSIFIED):
            # Somebody may have made the series since we looked. For a lone field that is UNCLASSIFIED.
            self.schema.forget(group)
            prepared = self.prepare(group)
            bisection.rejected += prepared.refusals
            for again in self.requests(prepared.batches):
                bisection.send(again)
        else:
            bisection.narrow(group, status)
        return bisection.rejected

    def send_record(
        self, record: RowRecord, encoded: EncodedRecord, per_second: int, *, wait: bool
    ) -> bool | None:
        """True if a lone record is stored, and False if it must take the way of a batch.

        Without ``wait``, returns None if no session is free.
        """
        request, name, tick, columns, values, tag_names = encoded
        if self.casts.is_due:
            return False
        database, is_old = self.executor.database, not is_live(tick, per_second)
        try:
            if is_old and not self.gaps.enter_record(
                (database, name), tick, tag_names, columns.names, values
            ):
                return False
            send = partial(self._router.send_record, name, record, request, wait=wait)
            status = self._log.write(send, request, database, (name,), self.owner)
        finally:
            if is_old:
                self.gaps.leave()
        if status is not None and status.ok:
            self.casts.note(database, columns, (name,), tick, tick)
        return None if status is None else status.ok

    def _attempt(self, group: Group) -> Status | None:
        """None if the group proves too large for a request."""
        executor = self.executor
        if not executor.server.has(versions.NULL_ROWS):
            group = list(without_null_rows(group))
        request = encode(group, executor.server.frame_limit) if group else b""
        if not request:
            return None if request is None else _NOTHING_TO_SEND
        send = partial(self._router.send, group, executor.cluster.link.shrink(executor, request))
        devices = [path for batch in group for path in targets_of(batch)]
        status = self._log.write(send, request, executor.database, devices, self.owner)
        if status is not None and status.ok:
            self.casts.note_batches(executor.database, group, creates=self.schema.learn(group))
        return status
