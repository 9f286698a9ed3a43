"""A bulk write: the batches of one frame or import, sent as tablets or as TsFiles, whichever is quicker."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Literal, NamedTuple

from iotpool.cluster.retry import is_transient
from iotpool.data.batch import Batch
from iotpool.errors import DataError, Error, PoolTimeout, ServerError
from iotpool.ingest.checkpoints import Checkpointer
from iotpool.ingest.failures import Failure
from iotpool.ingest.inserter import Inserter, OnDone
from iotpool.ingest.sender import Sender
from iotpool.ingest.unflushed import Owner
from iotpool.schema.cache import targets_of
from iotpool.schema.cast import Prepared
from iotpool.schema.rejected import RejectedCells
from iotpool.tsfile import FileLoader, FilePlan, PlannedFile, Remedy

Durable = bool | Literal["if_allowed"]

_FILES_IN_FLIGHT = 8  # The server spends part of each load waiting for its disk.
_POINTS_FOR_ADVICE = 1_000_000
_ABORT_SECONDS = 5.0  # to wait for files that the server is loading already


class _FileScope(NamedTuple):
    """The files of one plan share no point, so they can travel together."""

    plan: FilePlan

    def overlaps(self, earlier: "_FileScope") -> bool:
        return self.plan is not earlier.plan


class BulkWrite:
    """Takes prepared batches from one thread, and stores them in order.

    ``on_done`` is called in that thread, once for every row that was sent. Until `close`, rows that a
    restart takes are simply sent again.
    """

    def __init__(
        self,
        inserter: Inserter,
        checkpointer: Checkpointer,
        files: FileLoader,
        *,
        method: str,
        durable: Durable,
        on_done: OnDone,
    ) -> None:
        if durable is True:
            checkpointer.require_flush()
        self._checkpointer, self._log, self._files = checkpointer, checkpointer.log, files
        self._wanted, self._flushes, self._on_done = method, durable, on_done
        self._heir, self._owner = inserter.owner, Owner(self._note_failure, is_in_progress=True)
        self._executor = executor = inserter.executor.stoppable()
        self._inserter = inserter.twin(executor, self._owner)
        self._unfilled = inserter.twin(executor, self._owner, fills=False)
        self._burst = ExitStack()  # What is known of stored rows holds for the whole write.
        self._burst.enter_context(inserter.gaps.writing(executor, ()))
        self._sender = Sender("insert", lambda: _FILES_IN_FLIGHT if self._loading else executor.width)
        self._planner = files.planner()
        self._first_entry = self._log.end
        self._last_entry: int | None = None
        self._failure: Failure | None = None
        self.exposed = False
        """Whether the server has restarted, and some acknowledged rows were no longer in the log."""
        self._loading: set[str] = set()  # the places that files have gone to since the last `drain`
        self._has_loaded = False
        self._refusal: str | None = None
        self._refused: list[Batch] = []
        self._ineligible = "it was asked for" if method == "tablets" else ""
        self._points = 0

    @property
    def method(self) -> str:
        return "tsfile" if self._has_loaded else "tablets"

    @property
    def reason(self) -> str:
        if not self._has_loaded:
            return self._ineligible or "there was nothing to send"
        why = "it was asked for" if self._wanted == "tsfile" else "it is quicker, and queries cannot tell"
        return f"{why}; some rows went as tablets: {self._ineligible}" if self._ineligible else why

    @property
    def advice(self) -> str:
        """What to change, if only a privilege or the server's version kept a large write from files."""
        is_worth_it = isinstance(self._ineligible, Remedy) and self._points >= _POINTS_FOR_ADVICE
        return str(self._ineligible) if is_worth_it else ""

    @property
    def durable(self) -> bool:
        """Whether all that was sent would survive a crash."""
        is_flushed = self._last_entry is None or self._last_entry <= self._log.flushed
        return is_flushed and not (self.exposed or self._failure)

    @property
    def in_doubt(self) -> bool:
        """Whether a crash may have undone what was acknowledged since the last checkpoint."""
        return not self.durable and (self.exposed or bool(self._failure) or self._checkpointer.is_in_doubt)

    def plan(self, batches: Sequence[Batch]) -> None:
        """For a dry run: chooses the method as `send` would, and sends nothing."""
        self._has_loaded |= self._goes_as_files(batches)

    def send(self, prepared: Prepared) -> None:
        """Returns with the last requests or files still in flight."""
        self._inserter.is_distinct = prepared.is_distinct
        if not prepared.batches:
            return
        as_files = self._goes_as_files(prepared.batches)
        if as_files != bool(self._loading):
            self.drain()
        if as_files:
            self._fill_and_send_files(prepared.batches)
        else:
            self._inserter.submit(prepared, self._sender, self._on_inserted)
        if prepared.creates:  # The next lookup would take a series that is still being made for missing.
            self._sender.wait()
            if self._refused:
                self.drain()

    def drain(self) -> None:
        """Returns when all is acknowledged, and later inserts are sure to overwrite it."""
        self._sender.wait()
        if self._loading:
            self._planner.forget()
            self._end_load()
        refused, self._refused = self._refused, []
        if refused and self._wanted == "tsfile":
            raise ServerError(str(self._refusal))
        if refused:
            # Another client may have given a series another type, into which the server would cast tablets.
            self._ineligible = str(self._refusal)
            self._inserter.schema.forget(refused)
            self._on_inserted(refused, self._inserter.write(refused, self._sender))

    def checkpoint(self) -> bool:
        """Waits until all is stored and, if that was asked for and is allowed, durable."""
        self.drain()
        if self._flushes and not self.durable:
            self._checkpointer.checkpoint(is_required=self._flushes is True)
        elif not self.durable:
            self._checkpointer.recover()
        if self._failure is not None:
            raise self._failure.as_error()
        if error := self._inserter.check_casts(if_due=True):
            raise error
        return self.durable

    def send_all_again(self, windows: Iterable[Sequence[Batch]]) -> None:
        """Mends `exposed`, for a caller that still has all its rows."""
        self.exposed = False
        for batches in windows:
            self._inserter.write(batches, self._sender)
        self._last_entry = self._log.end

    def close(self) -> None:
        """Sends no more. Its rows stay in the log, as the pool's."""
        self._executor.stop()
        self._sender.close()
        self._files.close_idle()
        self._burst.close()
        self._log.hand_over(self._owner, self._heir, since=self._first_entry)
        if self._loading:
            self._log.before_next_write[self] = self._end_load
            if self._sender.join(_ABORT_SECONDS) and not self._executor.is_cut_off:
                with suppress(Error):
                    self._end_load()

    def _note_failure(self, failure: Failure) -> None:
        if failure.count:
            self._failure = failure
        else:
            self.exposed = True

    def _on_inserted(self, parts: Sequence[Batch], rejected: list[RejectedCells]) -> None:
        self._last_entry = self._log.end
        self._on_done(parts, rejected)

    def _goes_as_files(self, batches: Sequence[Batch]) -> bool:
        if self._wanted == "tablets":
            return False
        must_gain = self._wanted == "auto"
        reason = self._refusal or self._planner.ineligible_reason(
            batches,
            must_gain=must_gain,
            earlier_points=self._points,
            may_flush=self._checkpointer.may_flush,
            deleted_at=self._checkpointer.deleted_at,
        )
        self._points += sum(batch.points() for batch in batches)
        if reason and not must_gain:
            raise DataError(f"method='tsfile' cannot be used: {reason}")
        if reason and not isinstance(self._ineligible, Remedy):  # A short last window must not hide that.
            self._ineligible = reason
        return not reason

    def _fill_and_send_files(self, batches: Sequence[Batch]) -> None:
        """Rows that leave gaps in stored rows go part by part, each loaded before the next is filled."""
        inserter, rejected, refused = self._inserter, list[RejectedCells](), list[RejectedCells]()
        with inserter.filled(batches, before_reading=self.drain) as parts:
            if parts is not None:
                write = BulkWrite(
                    self._unfilled,
                    self._checkpointer,
                    self._files,
                    method=self._wanted,
                    durable=False,
                    on_done=lambda _, cells: refused.extend(cells),
                )
                with closing(write):
                    for given, filled in parts:
                        write.send(Prepared([filled]))
                        write.drain()
                        rejected += self._unfilled.write([given]) if refused else []
                        refused.clear()
                self._has_loaded |= write._has_loaded
                self._ineligible = write._ineligible or self._ineligible
                self._last_entry = self._last_entry if write.durable else self._log.end
        if parts is None:
            self._send_files(batches)
        else:
            self._on_done(batches, rejected)

    def _send_files(self, batches: Sequence[Batch]) -> None:
        plan = self._planner.plan(batches)
        database = self._executor.database
        places = {database} if database else {path for batch in batches for path in targets_of(batch)}
        if not self._loading:
            self._log.catch_up()
            self._checkpointer.checkpoint()  # After it, nothing in the log can undo the files.
        if not places <= self._loading:
            if not self._loading:
                self._checkpointer.flush_late_rows(places)  # in case this process dies before `drain`
            self._loading |= places
        if plan.pre_inserts and not self._store_ahead(plan.pre_inserts):
            self._refused += batches
            return self.drain()
        if plan.inserted:
            self._on_done(plan.inserted, [])
        for file in plan:
            self._sender.wait(at_most=0 if file.alone else _FILES_IN_FLIGHT - 1)
            self._sender.submit(partial(self._upload, file), _FileScope(plan), partial(self._on_loaded, file))
            if file.alone or self._refusal:
                self._sender.wait()
            if self._refusal:
                self._refused += plan.remaining()
                return self.drain()

    def _store_ahead(self, batches: Sequence[Batch]) -> bool:
        """Stores the rows that go ahead of files as tablets, durably."""
        self._sender.wait()
        self._checkpointer.flush_late_rows(self._loading)
        for group in () if self._refusal else self._inserter.requests(batches):
            if rejected := self._unfilled.send(group):
                self._refusal = f"the server refused the rows that go ahead of a file: {rejected[0].reason}"
                break
        self._checkpointer.checkpoint()
        return not self._refusal

    def _upload(self, file: PlannedFile) -> bool:
        """False if this file, or an earlier one, was refused."""
        executor, retry = self._executor, self._executor.retry()
        while not (self._refusal or executor.is_stopped):
            try:
                with self._inserter.writing(file.parts):
                    self._files.upload(file.data, lambda: not executor.is_stopped)
                return True
            except Error as error:
                if is_transient(error):
                    retry.pause_outside_pool(error)
                else:
                    self._refusal = f"the server refused a file: {error}"
        return False

    def _on_loaded(self, file: PlannedFile, is_loaded: bool) -> None:
        if is_loaded:
            self._has_loaded = True
            self._inserter.schema.learn(file.parts)
            self._on_done(file.parts, [])
        else:
            self._refused += file.parts

    def _end_load(self) -> None:
        """An insert loses to a file if it enters a memory table of late rows that is older than the file."""
        if not self._sender.join(self._executor.pool.wait_timeout):
            raise PoolTimeout("a file of an interrupted write is still being loaded; this write was not sent")
        self._checkpointer.flush_late_rows(self._loading)
        self._loading = set()
        self._log.before_next_write.pop(self, None)
