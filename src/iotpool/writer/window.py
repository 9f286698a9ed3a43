"""A spool's window: the rows in it that are acknowledged, and may not be on the server's disk yet.

While a writer runs, the pool's log has these rows too. The window carries them over to the next process.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from iotpool.cluster.executor import Executor
from iotpool.cluster.node import ServerRun
from iotpool.data.accumulate import RowLog, to_batches
from iotpool.ingest.checkpoints import Checkpointer
from iotpool.ingest.inserter import Inserter
from iotpool.ingest.recovery import BLIND_SECONDS
from iotpool.ingest.unflushed import LogEntry, Owner
from iotpool.protocol.connection import Connection
from iotpool.protocol.tablets import encode
from iotpool.schema.cache import targets_of
from iotpool.writer.spool import Spool, SpoolError

log = logging.getLogger("iotpool.writer")

_CHUNK_BYTES = 2**22
_NOTED_CLIENTS = 64


class _Chunk(NamedTuple):
    """Some inherited rows."""

    rows: RowLog
    written_at: float
    may_be_deleted: bool


class SpoolWindow:
    """Keeps a spool's marks in step with the pool's log. Whoever may use the spool may use this."""

    def __init__(self, spool: Spool, inserter: Inserter, checkpointer: Checkpointer) -> None:
        self._spool, self._inserter, self._checkpointer = spool, inserter, checkpointer
        self.is_inherited = spool.kept < spool.sent
        """Whether it has rows of an earlier writer that the log does not have yet."""
        # Once the log has let go of the entries before a number, the spool may of the rows before a position.
        self._ends: deque[tuple[float, int]] = deque()
        self._noted_runs: list[ServerRun] = []
        unflushed = checkpointer.log
        if earlier := unflushed.closed_spools.pop((spool.folder, spool.sent), None):
            unflushed.hand_over(earlier, inserter.owner)
            self._ends.append((unflushed.end, spool.sent))
            self.is_inherited = False

    def leave_to_pool(self) -> None:
        """After the writer's close, the pool's log goes on looking after the rows, and tells the spool."""
        spool, unflushed = self._spool, self._checkpointer.log
        end = unflushed.end

        def on_flushed() -> None:
            if unflushed.flushed >= end:
                _update_closed(spool, lambda again: again.advance(spool.sent, 0))

        heir = Owner(
            self._checkpointer.owner.on_failure,
            on_flushed=on_flushed,
            on_deleted=partial(_update_closed, spool, lambda again: again.note(deleted_before=spool.end)),
            is_spooled=True,
        )
        unflushed.hand_over(self._inserter.owner, heir)
        if spool.kept < spool.sent and not self.is_inherited:
            unflushed.closed_spools[spool.folder, spool.sent] = heir

    def advance(self, sent: int) -> None:
        """All rows before this position are acknowledged."""
        spool, unflushed, kept = self._spool, self._checkpointer.log, 0
        if sent > spool.sent:
            self._ends.append((unflushed.end, sent))
        while not self.is_inherited and self._ends and self._ends[0][0] <= unflushed.first:
            kept = self._ends.popleft()[1]
        spool.advance(kept, sent)
        if spool.sent - spool.kept > spool.room // 2:
            self._checkpointer.request_checkpoint()
        if spool.kept < spool.sent and not self.is_inherited:
            self._note_server()

    def note_deletion(self) -> None:
        self._spool.note(deleted_before=self._spool.end)

    def _note_server(self) -> None:
        """Lets the next writer exclude a restart since the server was last known to have these rows."""
        runs = _runs(self._inserter.executor)
        if runs != self._noted_runs and not self._checkpointer.is_in_doubt:
            signs = [
                [run.session_id, run.latest_query_id(), sorted(run.clients)[:_NOTED_CLIENTS]] for run in runs
            ]
            self._spool.note(servers=signs)
            self._noted_runs = runs

    def may_have_restarted(self) -> bool:
        """Whether the server may have restarted since it was known to have the inherited rows.

        After a clean close that takes proof, or each run of a short job would undo other clients' changes.
        """
        executor, spool = self._inserter.executor, self._spool

        def is_same_server(connection: Connection) -> bool:
            match spool.notes.get("servers"):
                case [[int(session_id), int(query_id), list(clients)]] if len(_runs(executor)) == 1:
                    noted = ServerRun(session_id, query_id, frozenset(clients))
                    if noted.goes_on_in(ServerRun.of(connection), connection):
                        return True
                    return spool.was_closed and connection.session_id > session_id
                case [_, _, *_]:  # In a cluster, the ids of one node say nothing of the others.
                    return spool.was_closed
            return False

        return not executor.call(is_same_server, resend=True)

    def read_inherited(self, may_have_restarted: bool) -> Iterator[_Chunk]:
        """The rows that the log must take on. What has outlasted a clean close by long is let go."""
        spool, rows = self._spool, RowLog()
        if spool.was_closed and not may_have_restarted:
            spool.advance(min(spool.first_written_after(time.time() - BLIND_SECONDS), spool.sent), 0)
        deleted_before = spool.notes.get("deleted_before", 0)
        for position, block in spool.blocks(spool.kept, spool.sent):
            if block.rows is None:
                log.warning("rows that the server has acknowledged cannot be checked: %s", block.damage)
            else:
                rows.extend(block.rows)
            written_at = spool.written_at(position)
            is_last = block.end >= spool.sent or spool.written_at(block.end) != written_at
            if is_last or rows.size > _CHUNK_BYTES or position < deleted_before <= block.end:
                yield _Chunk(rows, written_at, position < deleted_before)
                rows = RowLog()

    def inherit(self, chunks: list[_Chunk], may_have_restarted: bool) -> None:
        """Puts the rows into the log, which compares them with the server if that may have restarted."""
        inserter, checkpointer = self._inserter, self._checkpointer
        executor, entries, places = inserter.executor, [], set()
        for rows, written_at, may_be_deleted in chunks:
            if bad_times := rows.retime(executor.server.precision):
                rows = rows.select([row not in bad_times for row in range(rows.rows)])
            prepared = inserter.prepare(to_batches(rows, bool(executor.database)))
            is_doubtful = may_be_deleted or checkpointer.deleted_at > -math.inf
            for group in inserter.requests(prepared.batches):
                if request := encode(group, 2**31 - 1):
                    entries.append(
                        LogEntry(request, executor.database, inserter.owner, written_at, True, is_doubtful)
                    )
                    places |= {executor.database or path for batch in group for path in targets_of(batch)}
        end = checkpointer.adopt(entries, list(places), may_have_restarted=may_have_restarted)
        self._ends.appendleft((end, self._spool.sent))
        self.is_inherited = False


def _runs(executor: Executor) -> list[ServerRun]:
    return [run for node in executor.cluster.nodes.values() for run in node.runs]


def _update_closed(closed: Spool, change: Callable[[Spool], None]) -> None:
    """Tells a closed writer's spool what has become of its window. A new writer on it hears for itself."""
    with suppress(OSError, SpoolError):
        if spool := closed.reopen():
            change(spool)
            spool.close(is_clean=spool.was_closed)
