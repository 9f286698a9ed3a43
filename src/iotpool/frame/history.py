"""Finds values that contradict those of an earlier batch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from iotpool._core.columns.dedupe import compare, shared_moments, take
from iotpool.data.batch import Batch, Devices
from iotpool.frame.parts import Part, Rows

_MAX_DEVICES = 250_000
_EQUAL, _DIFFERENT = 1, 2


def device_identities(batch: Batch) -> list[Hashable]:
    """A key for each run that is the same in every batch, whatever the order of its tags."""
    devices = batch.devices
    if devices.table is None:
        return batch.device_keys()
    return [
        (
            devices.table,
            frozenset([tag for tag in zip(devices.tag_names, key, strict=True) if tag[1] is not None]),
        )
        for key in batch.device_keys()
    ]


@dataclass(slots=True)
class Overlap:
    """Rows of a part whose cell in ``column`` an earlier part has filled too."""

    column: int
    equal: Rows
    different: Rows


class Run(NamedTuple):
    batch: Batch
    number: int
    first: int
    last: int


_Index = dict[Hashable, list[Run]]


def runs_of(batch: Batch) -> Iterator[tuple[Hashable, Run]]:
    for number, (key, span) in enumerate(zip(device_identities(batch), batch.spans().tolist(), strict=True)):
        yield key, Run(batch, number, *span)


class Spans:
    """Each device's first and last time so far. Rows that come in order never reach into it."""

    def __init__(self) -> None:
        self._spans: dict[Hashable, tuple[int, int]] = {}

    def reached_by(self, key: Hashable, run: Run) -> bool:
        span = self._spans.get(key)
        return span is not None and run.first <= span[1] and span[0] <= run.last

    def widen(self, key: Hashable, run: Run) -> None:
        first, last = self._spans.get(key, (run.first, run.last))
        self._spans[key] = min(first, run.first), max(last, run.last)


class History:
    """Holds the parts of one window whole, and of earlier windows each device's last rows."""

    def __init__(self) -> None:
        self._window: list[Part] = []
        self._indexed = 0
        self._seen: _Index = {}
        self._names: set[str] = set()
        self._spans = Spans()
        self._tails: _Index = {}
        self._renewed = 0

    def overlaps(self, part: Part) -> Iterator[Overlap]:
        """Compare a part with those that were added before."""
        for unindexed in self._window[self._indexed :]:
            self._names.update(unindexed.batch.names)
            for key, run in runs_of(unindexed.batch):
                self._seen.setdefault(key, []).append(run)
                self._spans.widen(key, run)
        self._indexed = len(self._window)
        if not self._seen and not self._tails:
            return
        batch, pairs = part.batch, defaultdict(list)
        shares_names = not self._names.isdisjoint(batch.names)
        for key, run in runs_of(batch):
            earlier_runs = self._seen[key] if shares_names and self._spans.reached_by(key, run) else ()
            for other in (*self._tails.get(key, ()), *earlier_runs):
                if run.first <= other.last and other.first <= run.last:
                    pairs[other.batch].append((run.number, other.number))
        columns = {name: index for index, name in enumerate(batch.names)} if pairs else {}
        verdicts = defaultdict(list)
        for earlier, runs in pairs.items():
            if columns.keys().isdisjoint(earlier.names):
                continue
            rows, earlier_rows = shared_moments(batch, earlier, runs)
            for name, column in zip(earlier.names, earlier.columns, strict=True):
                if len(rows) and (index := columns.get(name)) is not None:
                    verdicts[index].append((rows, compare(batch.columns[index], rows, column, earlier_rows)))
        for index, found in verdicts.items():
            # Of several earlier values, the latest is the one that counts.
            latest = np.zeros(len(batch.times), np.uint8)
            for rows, verdict in found:
                latest[rows[verdict > 0]] = verdict[verdict > 0]
            equal, different = (
                np.flatnonzero(latest == kind).astype(np.int32) for kind in (_EQUAL, _DIFFERENT)
            )
            yield Overlap(index, equal, different)

    def add(self, parts: list[Part]) -> None:
        self._window += parts

    def end_window(self) -> None:
        """Let go of the window's memory."""
        if not self._window:
            return
        tails = [part.pick(_last_rows(part.batch)).batch for part in self._window if part.batch.rows]
        latest: _Index = {}
        for batch in tails:
            for key, run in runs_of(batch):
                latest.setdefault(key, []).append(run)
        for key, runs in latest.items():
            # Where this window repeated a time, the value that counts may be an earlier window's.
            start = min(run.first for run in runs)
            self._tails[key] = [run for run in self._tails.pop(key, ()) if run.last >= start][-2:] + runs
        if len(self._tails) > _MAX_DEVICES:
            self._tails = dict(list(self._tails.items())[-max(len(latest), _MAX_DEVICES // 2) :])
        self._renewed += len(latest)
        if self._renewed >= len(self._tails):
            self._renewed = 0
            _compact(self._tails)
        self._window, self._indexed, self._seen, self._names, self._spans = [], 0, {}, set(), Spans()


def _compact(tails: _Index) -> None:
    """One device that falls silent would otherwise keep the last rows of all that shared its window."""
    wanted = defaultdict(list)
    for runs in tails.values():
        for run in runs:
            wanted[run.batch].append(run.number)
    moved: dict[tuple[Batch, int], tuple[Batch, int]] = {}
    for batch, numbers in wanted.items():
        if 2 * len(numbers) < len(batch.devices.keys):
            copy = _copy(batch.replace(runs=batch.runs[numbers]))
            moved.update({(batch, old): (copy, new) for new, old in enumerate(numbers)})
    for runs in tails.values() if moved else ():
        runs[:] = [Run(*moved.get(run[:2], run[:2]), run.first, run.last) for run in runs]


def _copy(batch: Batch) -> Batch:
    """The same runs, with no memory of other rows or devices."""
    rows, lengths = batch.row_numbers(), batch.runs[:, 2] - batch.runs[:, 1]
    devices = Devices(batch.devices.table, batch.device_keys(), batch.devices.tag_names)
    numbers = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return Batch(
        devices, batch.times[rows], batch.names, [take(cells, rows) for cells in batch.columns], numbers
    )


def _last_rows(batch: Batch) -> Rows:
    """Of each device the rows at both ends in time, and the one that was given last."""
    ends = np.concatenate([batch.runs[:, 1], batch.runs[:, 2] - 1])
    if batch.order is not None:
        ends = np.concatenate([batch.order[ends], np.maximum.reduceat(batch.order, batch.runs[:, 1])])
    return np.unique(ends).astype(np.int32)
