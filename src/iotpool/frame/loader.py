"""The one engine under `write_frame` and the importer: frames in; checked, sent and counted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from types import TracebackType
from typing import Any, Self

from iotpool.client import Client
from iotpool.data.batch import Batch
from iotpool.errors import Error, OutcomeUnknown
from iotpool.frame.base import Frame
from iotpool.frame.checker import Checker, OnReject
from iotpool.frame.delivery import BulkWrite, Durable
from iotpool.frame.inputs import as_frame, as_stream
from iotpool.frame.reading import Reader
from iotpool.frame.report import Report
from iotpool.frame.roles import Layout
from iotpool.frame.tally import Tally
from iotpool.frame.units import Unit
from iotpool.frame.whole import WholeCheck, pieces
from iotpool.schema.rejected import RejectedCells

WINDOW_BYTES = 2**25
"""How much of a stream is converted together, and by default checked together."""
PIECE_BYTES = 2**26
"""How much of a large frame is converted at a time. Two pieces are alive at once."""
# What a small frame costs to hold, beyond its cells.
_FRAME_BYTES, _COLUMN_BYTES = 1024, 256


class Loader:
    """Takes frames from one thread. Leaving ``with`` finishes it, or after an exception aborts it.

    Frames are held until they fill a window, so they must not change before the next `checkpoint`, and
    an error may be about an earlier one: it has that frame's ``source`` and ``row``. With ``on_reject``,
    cells that their series cannot take go there, as do duplicates that are found after sending began.
    """

    def __init__(
        self,
        client: Client,
        target: str | None = None,
        *,
        time_unit: str | None = None,
        aligned: bool = True,
        duplicates: str = "error",
        method: str = "auto",
        durable: Durable = False,
        dry_run: bool = False,
        window_bytes: int | None = None,
        on_reject: OnReject | None = None,
        on_progress: Callable[[Report], object] | None = None,
        **layout: Any,
    ) -> None:
        _require_choice("duplicates", duplicates, ("error", "last"))
        _require_choice("method", method, ("auto", "tablets", "tsfile"))
        self._started, self._ended = perf_counter(), 0.0
        self._client, self._dry_run, self._last_wins = client, dry_run, duplicates == "last"
        self.layout = Layout(target, **layout)
        self.reader = Reader(client, time_unit=time_unit, aligned=aligned, last_wins=self._last_wins)
        self._checker = Checker(client, self.reader, self._last_wins, on_reject)
        self._tally = Tally(self._checker, on_reject is not None)
        if on_progress is not None:
            self._tally.on_change = lambda: on_progress(self.report)
        self._delivery = BulkWrite(client, method=method, durable=durable, on_done=self._on_done)
        self._wants_durable = durable is True
        self._window: list[Unit] = []
        self._open: Unit | None = None
        self._window_bytes = self._open_bytes = 0
        self._window_limit = window_bytes or WINDOW_BYTES * 5 // 4
        self._began = False
        self._outages = client.caller.outages

    @property
    def report(self) -> Report:
        tally, delivery = self._tally, self._delivery
        return Report(
            rows=tally.rows,
            points=tally.points,
            seconds=(self._ended or perf_counter()) - self._started,
            method=delivery.method,
            reason=delivery.reason,
            duplicates=self._checker.duplicates,
            durable=delivery.durable and not self._dry_run,
        )

    @property
    def rows_passed(self) -> float:
        """Roughly how many rows are dealt with, for a progress bar."""
        return self._tally.rows_passed

    def write(self, data: Any, *, source: object = None, **layout: Any) -> None:
        """Take a frame or a stream. ``layout`` overrides the loader's target, time, tags and so on."""
        chosen = replace(self.layout, **{key: value for key, value in layout.items() if value is not None})
        whole, first_row = as_frame(data), 0
        for frame in as_stream(data) if whole is None else [whole]:
            size = frame.size()
            for piece, start in pieces(frame, size, WINDOW_BYTES) if size > WINDOW_BYTES else [(frame, 0)]:
                self._hold(piece, size * piece.rows // max(frame.rows, 1), chosen, source, first_row + start)
            first_row += frame.rows

    def write_whole(self, frame: Frame) -> None:
        """Check all of a frame, however large, and only then send it."""
        size = frame.size()
        if size <= 2 * PIECE_BYTES:
            self._hold(frame, size, self.layout, None, 0)
            return
        checker = Checker(self._client, self.reader, self._last_wins, None)
        whole = WholeCheck(checker, frame, size, PIECE_BYTES)
        layout = whole.run(self.layout, self._last_wins)
        for piece, start in pieces(frame, size, PIECE_BYTES):
            self._hold(piece, size * piece.rows // frame.rows, layout, None, start)
            self._send_window()
        self.checkpoint()
        if self._delivery.exposed:
            self._delivery.send_all_again(checker.conform([unit]).batches for unit in whole.units(layout))

    def checkpoint(self) -> bool:
        """Wait until all that was written is acknowledged. True if it is durable too."""
        self._send_window()
        durable = self._delivery.checkpoint()
        if durable:
            self._tally.secure()
        self._tally.raise_refusals()
        return durable and not self._dry_run

    def _finish(self) -> None:
        if not self._ended:
            self.checkpoint()
            if self._delivery.exposed and self._client.caller.outages != self._outages:
                raise OutcomeUnknown(
                    "all rows were acknowledged, but the server went down meanwhile, and a stream cannot be"
                    " read twice; durable=True guards against this"
                )
            self._close()

    def abort(self, error: BaseException | None = None) -> None:
        """Stop at once. ``error`` is told what is stored, in its text and as its ``report``."""
        if self._ended:
            return
        in_doubt = self._delivery.in_doubt
        if in_doubt and self._wants_durable:
            self._tally.fall_back()
        self._close()
        if error is not None:
            vars(error)["report"] = self.report
            if self._began and not self._dry_run:
                _append(error, _stored(self.report, in_doubt and not self._wants_durable))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                self._finish()
        except BaseException as failure:
            error = failure
            raise
        finally:
            self._stop(error)

    def _stop(self, error: BaseException | None) -> None:
        try:
            if isinstance(error, Exception) and not self._ended:
                # A request or file still under way could land after the caller's next write.
                with suppress(Exception):
                    self._delivery.drain()
        finally:
            self.abort(error)

    def _close(self) -> None:
        self._ended = perf_counter()
        self._window, self._open, self._tally.on_change = [], None, None
        self._delivery.close()

    def _hold(self, frame: Frame, size: int, layout: Layout, source: object, first_row: int) -> None:
        if self._ended:
            raise Error("the loader has ended")
        if not frame.rows:
            return
        size += _FRAME_BYTES + _COLUMN_BYTES * len(frame.labels)
        if self._window_bytes + size > self._window_limit:
            self._send_window()
        unit = self._open
        if unit is None or unit.layout != layout or not unit.frames[0].can_join(frame):
            self._convert()
            unit = self._open = Unit(layout)
        unit.add(frame, source, first_row)
        self._window_bytes += size
        self._open_bytes += size
        if self._open_bytes >= WINDOW_BYTES:
            self._convert()

    def _convert(self) -> None:
        unit, self._open, self._open_bytes = self._open, None, 0
        if unit is not None:
            if not self._window:
                self._checker.history.end_window()
            self._checker.convert(unit)
            self._checker.compare(unit)
            self._window.append(unit)

    def _send_window(self) -> None:
        self._convert()
        units, checker = self._window, self._checker
        self._window, self._window_bytes = [], 0
        if not units:
            return
        prepared = checker.conform(units)
        self._tally.expect(units, prepared.batches)
        if prepared.batches:
            self._began = checker.rejects_duplicates = True
            if self._dry_run:
                self._delivery.plan(prepared.batches)
                self._tally.answered(prepared.batches, [])
            else:
                self._delivery.send(prepared)

    def _on_done(self, batches: Sequence[Batch], rejected: list[RejectedCells]) -> None:
        try:
            self._tally.answered(batches, rejected)
        finally:
            if self._delivery.durable:
                self._tally.secure()


def _require_choice(option: str, given: object, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise ValueError(f"{option} must be one of {', '.join(map(repr, choices))}, not {given!r}")


def _stored(report: Report, in_doubt: bool) -> str:
    proviso = ", unless the server crashed before they reached its disk" if in_doubt else ""
    return (
        f"{report.rows:,} rows and {report.points:,} points are known to be stored{proviso}."
        " Writing the same data again is safe."
    )


def _append(error: BaseException, text: str) -> None:
    if isinstance(error, Error) and len(error.args) == 1:
        error.args = (f"{str(error.args[0]).rstrip('.')}. {text}",)
    else:
        error.add_note(text)
