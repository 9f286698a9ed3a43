"""Checks batches for duplicates, casts and sends them, and counts what is stored and what is rejected."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from iotpool.client import Client
from iotpool.data.batch import Batch, Column
from iotpool.data.duplicates import Conflict, DuplicateIndex, StoredValues, merge_rows
from iotpool.data.origin import Rows
from iotpool.errors import AuthError, DataError, Error, OutcomeUnknown, ServerError
from iotpool.ingest.bulk import Durable
from iotpool.load.window import JOINED_BYTES, Block, Window, size_of
from iotpool.pool.options import choice
from iotpool.protocol.status import EXPIRED, WRONG_TYPE
from iotpool.schema.readback import stored_cells
from iotpool.schema.rejected import RejectedCells, error_for

WINDOW_BYTES = 3 * 2**23
"""How much is gathered, by default, before it is sent."""
_MAX_FAILURES = 10_000

Again = Callable[[], Sequence[Batch]]
"""Makes the batches of a block of the input once more."""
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
    advice: str = ""
    """What to change, if only a privilege or the server's version kept a large write off TsFiles."""


class Load:
    """One bulk write, fed from one thread. Leaving ``with`` finishes it, or after an exception aborts it.

    Batches are held until they fill a window, so they must not change before the next `checkpoint`, and an
    error may be about an earlier one. With ``on_reject``, cells that their series cannot take go there, as
    do conflicts that are found after sending began. ``distinct`` promises that no two blocks share a point.
    ``advice`` ends the message of a conflict, in the words of the caller's options.
    """

    def __init__(
        self,
        client: Client,
        *,
        duplicates: str = "error",
        method: str = "auto",
        durable: Durable = False,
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
        self._window, self._window_limit = Window(), window_bytes or WINDOW_BYTES
        self._unchecked: list[tuple[Sequence[Batch], Block, Again | None]] = []
        self._unchecked_size = 0
        self._made_again: tuple[Again, Sequence[Batch]] | None = None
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
            advice=self._write.advice,
        )

    def add(self, batches: Sequence[Batch], *, rows: int, again: Again | None = None) -> None:
        """Take the batches that were made of one block of ``rows`` rows. No two may hold the same series.

        ``again`` makes them once more. Without it, the server is asked for the values that later rows repeat.
        """
        if self._ended:
            raise Error("this load has ended, and takes no more rows")
        size = sum(map(size_of, batches))
        if self._unchecked_size + size > JOINED_BYTES:
            self._check()
        self._unchecked.append((batches, self._window.reserve(batches, rows), again))
        self._unchecked_size += size
        self._window.size += size
        if self._window.size >= self._window_limit:
            self.send()

    def send(self) -> None:
        """Send what is held, without waiting for the answers."""
        if not self._window.rows:
            return
        kept = self._check()
        window, self._window = self._window, Window()
        self._index.release(kept)
        prepared = self._client.prepare(window.batches)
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
            prepared.is_distinct = not self.has_twins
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
                    "the server restarted during the write and may have lost rows, which cannot be read a"
                    " second time; a pool with durable=True, whose user may FLUSH, is safe from this"
                )
            prepare = self._client.prepare
            self._write.send_all_again(prepare(again()).batches for again in self._replay)
        self._close()

    def _close(self) -> None:
        self._ended = perf_counter()
        self._window, self._unchecked = Window(), []
        self._replay = self._made_again = self._on_progress = None
        self._index.close()
        self._write.close()

    def _check(self) -> int:
        """Join the latest blocks, and resolve their duplicates. Returns how many batches that made."""
        if not self._unchecked:
            return 0
        groups, blocks, makers = zip(*self._unchecked, strict=True)
        self._unchecked, self._unchecked_size = [], 0
        window = self._window
        batches = window.join(groups, blocks)
        del groups
        again = None if None in makers else lambda: window.join([make() for make in makers], blocks)
        if again is None:
            self._replay = None
        elif self._replay is not None:
            self._replay.append(again)
        conflicts = []
        for position, batch in enumerate(batches):
            if self.distinct:
                resolved = merge_rows(batch, self._last_wins)
            else:
                resolved = self._index.add(batch, again and partial(self._batch_again, again, position))
            self.has_twins |= bool(resolved.resent)
            conflicts += resolved.conflicts
            window.add(resolved)
        if conflicts:
            self._handle(conflicts)
        return len(batches)

    def _batch_again(self, again: Again, position: int) -> Batch:
        if self._made_again is None or self._made_again[0] is not again:
            self._made_again = again, again()
        return self._made_again[1][position]

    def _read_back(self, batch: Batch) -> StoredValues | None:
        if self._dry_run:
            return None
        self._write.drain()
        try:
            return stored_cells(self._client.executor, self._client.schema, batch)
        except AuthError:
            return None

    def _handle(self, conflicts: Sequence[Conflict]) -> None:
        count, time_converter = sum(len(conflict.rows) for conflict in conflicts), self._client.time_converter
        if self._last_wins:
            self._duplicates += count
            return
        if self._on_reject is None or not self._began:
            first = min(
                conflicts, key=lambda conflict: _input_row(conflict.batch, conflict.name, conflict.rows[:1])
            )
            others = f"{count - 1:,} more like it follow" if count > 1 else ""
            message = ". ".join(filter(None, [first.describe(time_converter), others, self._advice]))
            raise _error(message, first.batch, first.name, first.rows[:1])
        self._replay = None
        for conflict in conflicts:
            batch, name, rows = conflict.batch, conflict.name, conflict.rows
            self._window.lose(batch, name, rows, sent=False)
            self._pass_on(batch, name, rows[:1], conflict.describe(time_converter))
            self._pass_on(
                batch, name, rows[1:], "an earlier row gave this series another value for the same time"
            )

    def _pass_on(self, batch: Batch, name: str, rows: Rows, reason: str) -> None:
        assert self._on_reject is not None
        for origin, own in batch.source.source.split(batch.source.rows_of(name, rows)):
            self._on_reject(origin.source, own, origin.label(name), reason)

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
            window = batch.source.source.window
            window.unanswered -= batch.rows
            self._points += batch.points()
            self.rows_passed += batch.rows * window.rows / window.sent
            self._count(window)

    def _count(self, window: Window) -> None:
        stored = window.rows_stored()
        self._rows, window.counted = self._rows + stored - window.counted, stored
        if not window.unanswered:
            self._points -= window.finish()

    def _reject(self, rejected: RejectedCells) -> None:
        """Pass on cells that their series cannot take, or raise if nobody takes rejects."""
        batch, cells = rejected.batch, _note(rejected)
        if cells and self._on_reject is not None:
            for name, rows in cells:
                self._pass_on(batch, name, rows, rejected.reason)
        elif cells and isinstance(rejected.error, DataError) and rejected.error.row is not None:
            name, rows = cells[0]
            first = rows[[np.argmin(batch.source.rows_of(name, rows))]]
            raise _error(f"{rejected.series()[0]}: {rejected.reason_at(int(first[0]))}", batch, name, first)
        else:
            raise rejected.error

    def _keep_failure(self, rejected: RejectedCells) -> None:
        """Keep the names and the reason for the error at the end, but none of the rows' memory."""
        _note(rejected)
        names = rejected.batch.names
        if len(self._failures) < _MAX_FAILURES and (rejected.target, names) not in self._failures:
            bare = Batch(rejected.batch.devices, np.zeros(0, np.int64), names, [Column.nulls(0)] * len(names))
            first = rejected.of_row(int(rejected.rows[0]))
            self._failures[rejected.target, names] = replace(first, batch=bare, explain=None)

    def _raise_failures(self) -> None:
        if failures := list(self._failures.values()):
            raise error_for(failures, self._points + sum(failure.points() for failure in failures))


def _note(rejected: RejectedCells) -> list[tuple[str, Rows]]:
    """Tell their window of rejected cells, and give their rows for each column."""
    batch, cells = rejected.batch, []
    for name, column in zip(batch.names, batch.columns, strict=True):
        if len(rows := rejected.rows[column.present()[rejected.rows]]):
            batch.source.source.window.lose(batch, name, rows, sent=True)
            cells.append((name, rows))
    return cells


def _input_row(batch: Batch, name: str, row: Rows) -> int:
    return int(batch.source.source.window_rows(batch.source.rows_of(name, row))[0])


def _error(message: str, batch: Batch, name: str, row: Rows) -> DataError:
    """An error about one cell, with its row in its block, and that block as its ``source``."""
    ((origin, own),) = batch.source.source.split(batch.source.rows_of(name, row))
    error = DataError(message, column=origin.label(name), row=int(own[0]))
    vars(error)["source"] = origin.source
    return error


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
