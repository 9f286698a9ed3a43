"""Stores batches as tablets, one request at a time: casts, sends, logs, and judges the answer."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.cluster.routing import Router
from iotpool.data.batch import Batch
from iotpool.data.names import sql_name
from iotpool.data.rows import RowRecord
from iotpool.ingest.bisect import Bisection
from iotpool.ingest.create_series import founding_rows
from iotpool.ingest.sender import Points, Sender
from iotpool.ingest.unflushed import Owner, UnflushedLog
from iotpool.protocol import versions
from iotpool.protocol.status import NO_DATABASE, SEVERAL_ERRORS, UNCLASSIFIED, WRONG_TYPE, Status
from iotpool.protocol.structs import TSStatus
from iotpool.protocol.tablets import Group, encode, is_small
from iotpool.query.statements import execute
from iotpool.schema.cache import SchemaCache, targets_of
from iotpool.schema.cast import Prepared, prepare
from iotpool.schema.rejected import RejectedCells

_NOTHING_TO_SEND = Status(TSStatus(200))

OnDone = Callable[[Sequence[Batch], list[RejectedCells]], None]
"""Gets parts of prepared batches that the server has answered for, and their cells that are not stored."""


class Inserter:
    """The way of every tablet to the server. What it stores enters the pool's log under ``owner``."""

    def __init__(
        self, executor: Executor, schema: SchemaCache, unflushed: UnflushedLog, owner: Owner
    ) -> None:
        self.executor, self.schema = executor, schema
        self._log, self.owner = unflushed, owner
        self._router = Router(executor)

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
        send = self._cast_again_and_send if self._create_series(prepared) else self.send
        groups = self.requests(prepared.batches)
        first = list(itertools.islice(groups, 2))
        if sender is not None and sender.is_idle and len(first) < 2:
            sender = None  # A lone request is quicker from this thread.
        for group in itertools.chain(first, groups):
            if sender is None:
                on_done(group, send(group))
            else:
                sender.wait(at_most=self.executor.width)
                sender.submit(partial(send, group), Points(group), partial(on_done, group))

    def requests(self, batches: Sequence[Batch]) -> Iterator[Group]:
        """Prepared batches as groups for `send`, in order."""
        if len(batches) == 1 and is_small(batches[0]):
            return iter([batches])
        executor, link = self.executor, self.executor.cluster.link
        return link.regroup(executor, self._router.requests(batches, link.request_bytes(executor, batches)))

    def send(self, group: Group) -> list[RejectedCells]:
        """Sends one group from `requests`. After a refusal, it stores what it can and names the rest."""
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

    def send_record(self, target: str, record: RowRecord, request: bytes, *, wait: bool) -> Status | None:
        """Sends the request of a lone record. Without ``wait``, returns None if no session is free."""
        send = partial(self._router.send_record, target, record, request, wait=wait)
        return self._log.write(send, request, self.executor.database, (target,), self.owner)

    def _attempt(self, group: Group) -> Status | None:
        """None if the group proves too large for a request."""
        executor = self.executor
        request = encode(group, executor.server.frame_limit)
        if not request:
            return None if request is None else _NOTHING_TO_SEND
        send = partial(self._router.send, group, executor.cluster.link.shrink(executor, request))
        devices = [path for batch in group for path in targets_of(batch)]
        status = self._log.write(send, request, executor.database, devices, self.owner)
        if status is not None and status.ok:
            self.schema.learn(group)
        return status

    def _cast_again_and_send(self, group: Group) -> list[RejectedCells]:
        prepared = self.prepare(group)
        for again in self.requests(prepared.batches):
            prepared.refusals += self.send(again)
        return prepared.refusals

    def _create_series(self, prepared: Prepared) -> bool:
        """Makes new series with nulls, so that the loser of a race hears of it. True if it did."""
        if not prepared.creates:
            return False
        new = {
            target: frozenset(batch.names) for batch in prepared.new_series for target in targets_of(batch)
        }
        self._log.note_created(new)
        founders = founding_rows(prepared.new_series)
        for group in self.requests(founders):
            self.send(group)  # What the server refuses now, it will refuse again with the values.
        self.schema.forget(founders)
        return bool(founders)
