"""The threads that send. Each has its own devices and one part in flight, so order survives retries."""

import logging
from collections.abc import Callable
from functools import partial
from time import monotonic

from iotpool.client import Client
from iotpool.writer.audit import Priors
from iotpool.writer.failures import Report, is_passing, refused_cells
from iotpool.writer.flow import Flow, Part
from iotpool.writer.mender import Mender
from iotpool.writer.receipts import PackedLog, Receipt, Witnesses
from iotpool.writer.reporter import Reporter
from iotpool.writer.storer import Storer
from iotpool.writer.window import Window

log = logging.getLogger("iotpool.writer")

_WATCH_INTERVAL = 0.5
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_WARNING_INTERVAL = 60.0


class Lanes:
    """Mending the window is exclusive: a replay must not overtake, or be overtaken by, a newer part."""

    def __init__(
        self, client: Client, flow: Flow, window: Window, reporter: Reporter, on_progress: Callable[[], None]
    ) -> None:
        self.last_error: Exception | None = None
        self.is_mending = False
        self.storer = Storer(client)
        self._caller, self._flow, self._window, self._reporter = client.caller, flow, window, reporter
        self._on_progress = on_progress
        self._mender = Mender(client, flow, window, self.storer, reporter)
        self._witnesses = Witnesses(client)
        # Kept over a part's tries, since a later look would find what an earlier try has stored.
        self._priors: list[Priors] = [{} for _ in flow.queues]
        self._failing_since: dict[Part | Mender, float] = {}
        self._sending = 0
        # After a mending each lane gets a turn, or a link that keeps breaking would let nothing new through.
        self._owed_a_turn: set[int] = set()
        self._warned_at = -_WARNING_INTERVAL

    def serve(self, run: object, lane: int) -> None:
        flow, pause = self._flow, 0.0
        while (work := self._next(run, lane)) is not None:
            pause = 0.0 if self._try(run, lane, work) else min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
            with flow.lock:
                if isinstance(work, Part):
                    self._sending -= 1
                else:
                    self.is_mending = False
                    self._owed_a_turn = set() if pause else set(range(len(flow.queues)))
                    flow.wake_lanes()
                flow.progress.notify_all()
                self._on_progress()
                if pause:
                    flow.ready[lane].wait_for(lambda: flow.run is not run, pause)

    def _next(self, run: object, lane: int) -> Part | Mender | None:
        flow, parts = self._flow, self._flow.queues[lane]
        with flow.lock:
            while flow.run is run:
                is_owed = bool(parts) and lane in self._owed_a_turn and not self._window.has_deletions
                self._owed_a_turn.discard(lane)
                if self.is_mending:
                    flow.ready[lane].wait()
                elif not is_owed and self._window.needs_mending:
                    if not self._sending and not any(flow.queues[other] for other in self._owed_a_turn):
                        # Always the same thread: malloc keeps what an audit took for each that has run one.
                        if lane == 0:
                            self.is_mending = True
                            return self._mender
                        flow.ready[0].notify()
                    flow.ready[lane].wait(_WATCH_INTERVAL)
                elif parts:
                    parts[0].is_open = False
                    self._sending += 1
                    return parts[0]
                else:
                    flow.ready[lane].wait(None if lane else _WATCH_INTERVAL)
        return None

    def _try(self, run: object, lane: int, work: Part | Mender) -> bool:
        since = self._failing_since.pop(work, None)
        is_last_try = since is not None and monotonic() > since + self._caller.settings.retry_timeout
        try:
            if isinstance(work, Part):
                self._send(run, lane, work, is_last_try)
            else:
                work.mend(is_last_try)
        except Exception as error:
            if not is_passing(error):
                self._failing_since[work] = since or monotonic()
            self._note(run, error)
            return False
        self.last_error = None
        return True

    def _send(self, run: object, lane: int, part: Part, is_last_try: bool) -> None:
        self.storer.connect()
        caller, priors = self._caller, self._priors[lane]
        receipt = Receipt(part.mark.position, caller.interruptions, caller.outages, priors=priors)
        faults, duplicates = self.storer.store(part.log, is_last_try, partial(self._witnesses.look, priors))
        self._priors[lane], receipt.is_rewrite = {}, bool(priors)
        receipt.packed = PackedLog(part.log.without(refused_cells(part.log, faults)) if faults else part.log)
        report = Report.of(part.log, faults) if faults else None
        with self._flow.lock:
            if self._flow.run is run:
                self._window.add(receipt)
                if report:
                    self._reporter.add(report)
                self._flow.duplicates += duplicates
                self._flow.finish(lane, len(faults))

    def _note(self, run: object, error: Exception) -> None:
        self.last_error = error
        if self._flow.run is run and monotonic() > self._warned_at + _WARNING_INTERVAL:
            self._warned_at = monotonic()
            log.warning("the writer keeps its rows and tries again after: %s", error)
