"""The engine under frames, imports and copies: it checks, casts, sends and counts batches."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from iotpool.data.batch import Batch, Column
from iotpool.data.duplicates import Again, Conflict, DuplicateIndex, Resolved, StoredValues, merge_rows
from iotpool.data.joining import join_small
from iotpool.data.origin import Origin, Rows, device_numbers, gather
from iotpool.errors import AuthError, DataError, Error, OutcomeUnknown, ServerError
from iotpool.pool.options import choice
from iotpool.protocol.status import EXPIRED, WRONG_TYPE
from iotpool.schema.readback import stored_cells
from iotpool.schema.rejected import RejectedCells, error_for

if TYPE_CHECKING:
    from iotpool.client import Client

WINDOW_BYTES = 3 * 2**23
"""How much is gathered, by default, before it is sent."""
_JOINED_BYTES = 2**24
_SHORT_RUN = 1000  # With fewer rows of a device in a batch, even large batches gain from being joined.
_COLUMN_BYTES = 512  # What a column costs to hold, beyond its cells.
_MAX_FAILURES = 10_000

OnReject = Callable[[Any, NDArray[Any], str | None, str], object]
"""Gets a source, numbers of its rows, their column, and why those cells are not stored."""


@dataclass(frozen=True, slots=True)
class Report:
    """What a write has stored."""

    rows: int = 0
    """Rows of the input that the server has answered for."""
    points: int = 0
    """Values that it has stored. Nulls do not count, and a point that was given twice counts once."""
    seconds: float = 0.0
    method: str = "tablets"
    """``tsfile`` if any rows were loaded as a TsFile, else ``tablets``."""
    reason: str = ""
    """Why that method ran."""
    duplicates: int = 0
    """Values that gave way to a later one for the same series and time, under ``duplicates="last"``."""
    durable: bool = False
    """Whether all of it would survive a crash of the server."""


class Load:
    """One bulk write, fed from one thread. Leaving ``with`` finishes it, or after an exception aborts it.

    Batches are held until they fill a window, so they must not change before the next `checkpoint`, and an
    error may be about an earlier one. With ``on_reject``, cells that their series cannot take go there, as
    do conflicts that are found after sending began. ``distinct`` promises that no two blocks share a point.
    ``advice`` ends the message of a conflict.
    """

    def __init__(
        self,
        client: "Client",
        *,
        duplicates: str = "error",
        method: str = "auto",
        durable: bool | Literal["if_allowed"] = False,
        dry_run: bool = False,
        distinct: bool = False,
        window_bytes: int | None = None,
        on_reject: OnReject | None = None,
        on_progress: Callable[[Report], object] | None = None,
        advice: str = "",
    ) -> None:
        self._last_wins = choice("duplicates", duplicates, "error", "last") == "last"
        choice("method", method, "auto", "tablets", "tsfile")
        self._started, self._ended = perf_counter(), 0.0
        self._client, self._dry_run, self._must_be_durable = client, dry_run, durable is True
        self._on_reject, self._on_progress, self._advice = on_reject, on_progress, advice
        self._write = client.bulk_write(method=method, durable=durable, on_done=self._on_done)
        self._index = DuplicateIndex(self._last_wins, self._read_back)
        self._window, self._window_limit = _Window(), window_bytes or WINDOW_BYTES
        self._replay: list[Again] | None = []  # None once the input cannot simply be sent again
        self._failures: dict[tuple[str, tuple[str, ...]], RejectedCells] = {}
        self._rows = self._points = self._duplicates = 0
        self._durable_counts = (0, 0)
        self._began = False
        self.distinct = distinct
        self.has_twins = False
        """Whether a block has repeated a point of an earlier one."""
        self.rows_passed = 0.0
        """For a progress bar: it grows evenly where the report's rows must wait for a whole window."""

    @property
    def report(self) -> Report:
        return Report(
            rows=self._rows,
            points=self._points,
            seconds=(self._ended or perf_counter()) - self._started,
            method=self._write.method,
            reason=self._write.reason,
            duplicates=self._duplicates,
            durable=self._write.durable and not self._dry_run,
        )

    def add(self, batches: Sequence[Batch], *, rows: int, again: Again | None = None) -> None:
        """Take the batches that were made of one block of ``rows`` rows. No two may hold the same series.

        ``again`` makes them once more. Without it, the server is asked for the values that later rows repeat.
        """
        if self._ended:
            raise Error("this load has ended, and takes no more rows")
        batches = list(map(_without_empty_rows, batches))
        if self.distinct or not batches:
            block = [merge_rows(batch, self._last_wins) for batch in batches]
        else:
            block = self._index.add(batches, again)
        if again is None:
            self._replay = None
        elif self._replay is not None:
            self._replay.append(again)
        self.has_twins = self.has_twins or any(each.resent for each in block)
        if conflicts := [conflict for each in block for conflict in each.conflicts]:
            self._handle(conflicts)
        self._window.add(block, rows)
        if self._window.size >= self._window_limit:
            self.send()

    def send(self) -> None:
        """Send what is held, without waiting for the answers."""
        if not self._window.rows:
            return
        window, self._window = self._window, _Window()
        self._index.release()
        prepared = self._client.prepare(window.join())
        window.unanswered = window.sent = sum(batch.rows for batch in prepared.batches)
        for rejected in prepared.refusals:
            self._reject(rejected)
        if not window.sent:
            self.rows_passed += window.rows
            self._count(window)
            return
        self._began = True
        if self._dry_run:
            self._write.plan(prepared.batches)
            self._on_done(prepared.batches, [])
        else:
            self._write.send(prepared)

    def checkpoint(self) -> bool:
        """Wait until all that was added is acknowledged. True if it is durable too."""
        self.send()
        if durable := self._write.checkpoint():
            self._durable_counts = self._rows, self._points
        self._raise_failures()
        return durable and not self._dry_run

    def abort(self, error: BaseException | None = None) -> None:
        """Stop at once. ``error`` is told what is stored, in its text and as its ``report``."""
        if self._ended:
            return
        in_doubt = self._write.in_doubt
        if in_doubt and self._must_be_durable:
            (self._rows, self._points), in_doubt = self._durable_counts, False
        self._close()
        if error is not None:
            vars(error)["report"] = self.report
            if self._began and not self._dry_run:
                _say_what_is_stored(error, self.report, in_doubt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and not self._ended:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            try:
                if isinstance(error, Exception) and not self._ended:
                    # A request or file still under way could land after the caller's next write.
                    with suppress(Exception):
                        self._write.drain()
            finally:
                self.abort(error)

    def _finish(self) -> None:
        self.checkpoint()
        if self._write.exposed:
            if self._replay is None:
                raise OutcomeUnknown(
                    "all rows were acknowledged, but the server went down meanwhile, and a stream cannot be"
                    " read twice; durable=True guards against this"
                )
            prepare = self._client.prepare
            self._write.send_all_again(prepare(again()).batches for again in self._replay)
        self._close()

    def _close(self) -> None:
        self._ended = perf_counter()
        self._window, self._replay, self._on_progress = _Window(), None, None
        self._index.close()
        self._write.close()

    def _read_back(self, batch: Batch) -> StoredValues | None:
        if self._dry_run:
            return None
        self._write.drain()
        try:
            return stored_cells(self._client.caller, self._client.schema, batch)
        except AuthError:
            return None

    def _handle(self, conflicts: Sequence[Conflict]) -> None:
        count, clock = sum(len(conflict.rows) for conflict in conflicts), self._client.clock
        if self._last_wins:
            self._duplicates += count
            return
        if self._on_reject is None or not self._began:
            first = min(conflicts, key=Conflict.input_row)
            others = f"{count - 1:,} more like it follow" if count > 1 else ""
            message = ". ".join(filter(None, [first.describe(clock), others, self._advice]))
            raise Origin.of(first.batch).error(message, first.name, int(first.rows[0]))
        self._replay = None
        for conflict in conflicts:
            origin = Origin.of(conflict.batch)
            rows, label = origin.rows_of(conflict.name, conflict.rows), origin.label(conflict.name)
            self._window.rejected_rows.append(self._window.rows + rows)
            self._on_reject(origin.source, rows[:1], label, conflict.describe(clock))
            if len(rows) > 1:
                reason = "an earlier row gave this series another value for the same time"
                self._on_reject(origin.source, np.sort(rows[1:]), label, reason)

    def _on_done(self, batches: Sequence[Batch], rejections: list[RejectedCells]) -> None:
        try:
            self._answered(batches, rejections)
        finally:
            if self._write.durable:
                self._durable_counts = self._rows, self._points
        # Such a failure, a missing privilege for one, would meet the other rows as well.
        if not self._points and not all(map(_is_about_data, rejections)):
            self._raise_failures()
        # A callback that raises is not called again, so that the requests under way can be waited for.
        if batches and (on_progress := self._on_progress):
            self._on_progress = None
            on_progress(self.report)
            self._on_progress = on_progress

    def _answered(self, batches: Sequence[Batch], rejections: Sequence[RejectedCells]) -> None:
        for rejected in rejections:
            self._points -= rejected.points()
            if self._on_reject is not None and _is_about_data(rejected):
                self._reject(rejected)
            else:
                self._keep_failure(rejected)
        for batch in batches:
            if not batch.rows:
                continue
            window = batch.source.window
            window.unanswered -= batch.rows
            self._points += batch.points()
            self.rows_passed += batch.rows * window.rows / window.sent
            self._count(window)

    def _count(self, window: "_Window") -> None:
        stored = window.rows_stored()
        self._rows, window.counted = self._rows + stored - window.counted, stored
        if not window.unanswered:
            self._points -= window.finish()

    def _reject(self, rejected: RejectedCells) -> None:
        """Pass on cells that their series cannot take, or raise if nobody takes rejects."""
        cells = rejected.batch.source.note(rejected)
        if cells and self._on_reject is not None:
            for member, name, rows in cells:
                origin = member.origin
                self._on_reject(
                    origin.source, np.sort(origin.rows_of(name, rows)), origin.label(name), rejected.reason
                )
        elif cells and isinstance(rejected.error, DataError) and rejected.error.row is not None:
            member, name, rows = cells[0]
            row = int(rows[np.argmin(member.origin.rows_of(name, rows))])
            raise member.origin.error(
                f"{rejected.series()[0]}: {rejected.reason_at(member.start + row)}", name, row
            )
        else:
            raise rejected.error

    def _keep_failure(self, rejected: RejectedCells) -> None:
        """Keep the names and the reason for the error at the end, but none of the rows' memory."""
        rejected.batch.source.note(rejected)
        names = rejected.batch.names
        if len(self._failures) < _MAX_FAILURES and (rejected.target, names) not in self._failures:
            bare = Batch(rejected.batch.devices, np.zeros(0, np.int64), names, [Column.nulls(0)] * len(names))
            first = rejected.of_row(int(rejected.rows[0]))
            self._failures[rejected.target, names] = replace(first, batch=bare, explain=None)

    def _raise_failures(self) -> None:
        if failures := list(self._failures.values()):
            raise error_for(failures, self._points + sum(failure.points() for failure in failures))


@dataclass(slots=True)
class _Member:
    """What is kept of a batch that was added, once it has been joined with others."""

    origin: Origin
    first_row: int  # of its block, among the window's rows
    rows: int
    resent: dict[str, NDArray[np.bool_]]
    start: int = 0  # where its rows begin in the joined batch
    rejected: dict[str, list[Rows]] = field(default_factory=lambda: defaultdict(list))


class _Sent:
    """The `Batch.source` of what is sent: its window, and the batches that were joined to make it."""

    def __init__(self, window: "_Window", members: list[_Member]) -> None:
        self.window, self.members = window, members
        for earlier, member in pairwise(members):
            member.start = earlier.start + earlier.rows

    def note(self, rejected: RejectedCells) -> list[tuple[_Member, str, Rows]]:
        """Mark cells as not stored, and give them by member and column, in the members' own rows."""
        cells, starts = [], [member.start for member in self.members]
        for name, column in zip(rejected.batch.names, rejected.batch.columns, strict=True):
            rows = rejected.rows[column.present()[rejected.rows]]
            owners = np.searchsorted(starts, rows, "right") - 1
            for owner in np.unique(owners).tolist():
                member = self.members[owner]
                own = rows[owners == owner] - member.start
                member.rejected[name].append(own)
                self.window.rejected_rows.append(member.first_row + member.origin.rows_of(name, own))
                cells.append((member, name, own))
        return cells


class _Window:
    """Blocks that are sent together, and how many of their rows the server has answered for."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Batch, _Member, int]] = deque()
        self._joined: list[Batch] = []
        self._rows_are_the_inputs = True
        self.size = self.rows = self.counted = 0
        self.sent = self.unanswered = 0  # rows of batches, which a pivot or a merge makes differ from `rows`
        self.rejected_rows: list[NDArray[Any]] = []

    def add(self, block: Sequence[Resolved], rows: int) -> None:
        for each in block:
            batch = each.batch
            size = sum(
                [batch.rows * column.mean_size() + _COLUMN_BYTES for column in batch.columns], 8 * batch.rows
            )
            self._waiting.append(
                (batch, _Member(Origin.of(batch), self.rows, len(batch.times), each.resent), size)
            )
            self.size += size
        self._rows_are_the_inputs &= len(block) == 1 and block[0].batch.rows == rows
        self.rows += rows

    def join(self) -> list[Batch]:
        """The batches to send. Small ones are joined, a few at a time, so that few are in memory twice."""
        while self._waiting:
            members, size = {}, 0
            while self._waiting and size < _JOINED_BYTES:
                batch, member, its_size = self._waiting.popleft()
                members[batch], size = member, size + its_size
            if len(members) == 1:
                joins = [(batch, [batch])]
            else:
                is_fleet = sum(len(batch.runs) * _SHORT_RUN - batch.rows for batch in members) > 0
                found = join_small(members, _JOINED_BYTES // 8) if is_fleet else join_small(members)
                joins = [(join.batch(), join.parts) for join in found]
            for batch, parts in joins:
                self._joined.append(batch.replace(source=_Sent(self, [members[part] for part in parts])))
        return self._joined

    def rows_stored(self) -> int:
        """How many of its rows are known to be stored. A row that lost every cell is not."""
        if self.unanswered:
            is_exact = self._rows_are_the_inputs and not self.rejected_rows
            return self.sent - self.unanswered if is_exact else self.counted
        if not self.rejected_rows:
            return self.rows
        lost = np.zeros(self.rows, np.bool_)
        lost[np.concatenate(self.rejected_rows)] = True
        for batch in self._joined:
            for name, column in zip(batch.names, batch.columns, strict=True):
                present = column.present()
                for member in batch.source.members:
                    stored = present[member.start : member.start + member.rows]
                    for rows in member.rejected[name]:
                        stored[rows] = False
                    lost[member.first_row + member.origin.rows_of(name, np.flatnonzero(stored))] = False
        return self.rows - int(lost.sum())

    def finish(self) -> int:
        """Let go of the rows. Returns how many of the stored points had been counted before."""
        count = 0
        for batch in self._joined:
            for member in batch.source.members:
                for name, resent in member.resent.items():
                    for rows in member.rejected[name]:
                        resent[rows] = False
                    count += int(resent.sum())
            batch.source.members = []
        self._joined, self.rejected_rows = [], []
        return count


def _without_empty_rows(batch: Batch) -> Batch:
    """The tree model shows no row of nulls, so where they are most of the rows they need not be sent."""
    if batch.devices.table is not None or not 0 < 2 * batch.points() < batch.rows == len(batch.times):
        return batch
    filled = np.zeros(batch.rows, np.bool_)
    for column in batch.columns:
        filled |= column.present()
    rows = np.flatnonzero(filled).astype(np.int32)
    return gather(batch, rows, device_numbers(batch)[rows])


def _is_about_data(rejected: RejectedCells) -> bool:
    return not isinstance(rejected.error, ServerError) or rejected.error.code in (WRONG_TYPE, EXPIRED)


def _say_what_is_stored(error: BaseException, report: Report, in_doubt: bool) -> None:
    proviso = ", unless the server crashed before they reached its disk" if in_doubt else ""
    text = (
        f"{report.rows:,} rows and {report.points:,} points are known to be stored{proviso}."
        " Writing the same data again is safe."
    )
    if isinstance(error, Error) and len(error.args) == 1:
        error.args = (f"{str(error.args[0]).rstrip('.')}. {text}",)
    else:
        error.add_note(text)
