"""Fills the gaps of rows that are already stored, so that a null never brings an old value back.

Where three files hold a row of an aligned device, and the newest has a null, IoTDB 2.0.12 shows the oldest
value and not the one that corrected it. So a write that leaves out a value which the server has sends that
value again. Complete rows, live rows and rows in an empty range of time are sent as they are.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic, time
from typing import NamedTuple

import numpy as np

from iotpool._core.columns.concat import join_columns
from iotpool._core.columns.dedupe import number_moments, take
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Column
from iotpool.data.names import sql_path
from iotpool.data.time import PER_SECOND
from iotpool.data.types import UNTYPED
from iotpool.errors import AuthError, ServerError
from iotpool.pool.process import after_fork
from iotpool.protocol.status import TransientError
from iotpool.schema import introspect
from iotpool.schema.cache import MAX_TARGETS, SchemaCache
from iotpool.schema.readback import stored_cells

log = logging.getLogger("iotpool.calls")

# A row this close to the present has had no time to get into two files.
_LIVE_SECONDS = 300
# Answers hold for a burst of writes, which ends with a pause in which another client could fill two files.
_PAUSE_SECONDS = 0.05
_LONGEST_BURST = 60.0
# One question about a whole family of devices serves many requests, unless it has this many times more.
_VAST_FAMILY = 100
_CELLS_A_PART = 2_000_000

Target = tuple[str | None, str]
"""A database and a table, or None and a device's path."""


class _Run(NamedTuple):
    """The rows of one device in a batch."""

    number: int
    target: Target
    device: Hashable
    first: int
    last: int


class _Burst:
    """What is known to be stored, during one burst of writes."""

    def __init__(self) -> None:
        self.began = monotonic()
        # From this time on the server had no row when asked. Infinite if it had one.
        self.empty_from: dict[Target, float] = {}
        # For each device, the latest time that the pool has written in this burst.
        self.written_until: dict[Hashable, int] = {}
        self.fields: dict[Target, frozenset[str]] = {}
        self.unreadable: set[Target] = set()
        # For a pattern, a time and the devices that had rows from then on.
        self._families: dict[str, tuple[int, set[str]]] = {}

    def may_have_rows(self, target: Target, device: Hashable, first: int) -> bool:
        """Whether there may be rows to read from this time on."""
        is_empty = self.written_until.get(device, -math.inf) < first >= self.empty_from.get(target, math.inf)
        return not (is_empty or target in self.unreadable)

    def note_write(self, target: Target, device: Hashable, last: int, names: Collection[str]) -> None:
        self.written_until[device] = max(last, self.written_until.get(device, last))
        if (fields := self.fields.get(target)) is not None and not fields.issuperset(names):
            self.fields[target] = fields.union(names)

    def ask_for_rows(self, executor: Executor, schema: SchemaCache, runs: Iterable[_Run]) -> None:
        """Finds out for the target of each run, unless that is known, whether it has rows from then on."""
        known = self.empty_from
        runs = [run for run in runs if run.target not in known or run.first < known[run.target] < math.inf]
        since, targets = min((run.first for run in runs), default=0), {run.target for run in runs}
        if executor.database is None:
            for pattern, paths in introspect.families(path for _, path in targets):
                start, with_rows = self._ask_family(executor, pattern, paths, since)
                known.update({(None, path): math.inf if path in with_rows else start for path in paths})
            return
        for target in targets:
            series = schema.table(executor, target[1])
            self.fields[target] = frozenset(series.types)
            try:
                has_rows = series.types and introspect.table_has_rows(executor, target[1], series.time, since)
            except AuthError:
                self.unreadable.add(target)
                has_rows = True
            known[target] = math.inf if has_rows else since if series.types else -math.inf

    def _ask_family(
        self, executor: Executor, pattern: str, paths: Sequence[str], since: int
    ) -> tuple[int, set[str]]:
        if pattern not in self._families or since < self._families[pattern][0]:
            is_few = len(paths) <= introspect.FEW_DEVICES
            if is_few or introspect.has_more_devices(executor, pattern, _VAST_FAMILY * len(paths)):
                return since, introspect.devices_with_rows(executor, list(map(sql_path, paths)), since)
            self._families[pattern] = since, introspect.devices_with_rows(executor, [pattern], since)
        return self._families[pattern]


class GapFiller:
    """Fills gaps for all the writes of one pool.

    Filling reads values and writes them back. So while it works on a device or table, the pool's other writes
    to that wait: it could else undo them.
    """

    def __init__(self) -> None:
        self._reset()
        after_fork(self, GapFiller._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._burst = _Burst()
        self._writing: dict[Target, int] = {}  # how many writes are under way, apart from filling
        self._filling: set[Target] = set()
        self._last_write = 0.0

    def forget(self) -> None:
        """Call this after a statement that may have added rows or series."""
        self._burst = _Burst()

    @contextmanager
    def filled(
        self, executor: Executor, schema: SchemaCache, batches: Sequence[Batch]
    ) -> Iterator[Iterator[Batch] | None]:
        """Store prepared batches inside this. It gives None if they need no filling.

        Otherwise it gives batches to store in their place, each before the next is asked for.
        """
        live = live_times(executor.server.precision)
        runs = [_runs_of(batch, executor.database, live) for batch in batches]
        if not (targets := {run.target for each in runs for run in each}):
            yield None
            return
        with self._changed:
            self._changed.wait_for(lambda: self._filling.isdisjoint(targets))
            burst = self._current_burst()
            for target in targets:
                self._writing[target] = self._writing.get(target, 0) + 1
        try:
            suspects = self._runs_with_gaps(executor, schema, burst, batches, runs)
            if not any(suspects):
                yield None
                return
        finally:
            self.leave(targets)
        with self._alone(targets):
            yield _filled_parts(executor, schema, batches, suspects, live)

    def enter_record(
        self,
        target: Target,
        device: Hashable,
        tick: int,
        names: Collection[str],
        given: Callable[[], set[str]],
    ) -> bool:
        """Whether a lone row that is not live is known to need no filling. If so, call `leave` after it.

        ``given`` tells which of its ``names`` have a value.
        """
        with self._lock:
            burst = self._current_burst()
            if target in self._filling:
                return False
            if burst.may_have_rows(target, device, tick):
                fields = burst.fields.get(target)
                if fields is None or not fields <= given():
                    return False
            burst.note_write(target, device, tick, names)
            self._writing[target] = self._writing.get(target, 0) + 1
            return True

    def leave(self, targets: Iterable[Target]) -> None:
        with self._lock:
            for target in targets:
                if others := self._writing.pop(target, 1) - 1:
                    self._writing[target] = others
            self._last_write = monotonic()
            if self._filling:
                self._changed.notify_all()

    def _current_burst(self) -> _Burst:
        now, burst = monotonic(), self._burst
        has_paused = not (self._writing or self._filling) and now > self._last_write + _PAUSE_SECONDS
        if has_paused or now > burst.began + _LONGEST_BURST or len(burst.written_until) > MAX_TARGETS:
            self._burst, self._last_write = _Burst(), now
        return self._burst

    @contextmanager
    def _alone(self, targets: set[Target]) -> Iterator[None]:
        """Waits for the other writes to these targets, and keeps new ones waiting."""
        with self._changed:
            self._changed.wait_for(lambda: self._filling.isdisjoint(targets))
            self._filling |= targets
        try:
            with self._changed:
                self._changed.wait_for(lambda: targets.isdisjoint(self._writing))
            yield
        finally:
            with self._changed:
                self._filling -= targets
                self._last_write = monotonic()
                self._changed.notify_all()

    def _runs_with_gaps(
        self,
        executor: Executor,
        schema: SchemaCache,
        burst: _Burst,
        batches: Sequence[Batch],
        runs: Sequence[list[_Run]],
    ) -> list[list[int]]:
        """For each batch, the runs that may leave a gap in a stored row. Notes all runs as written."""
        with _unless_refused():
            burst.ask_for_rows(executor, schema, (run for each in runs for run in each))
        with self._lock:
            over_rows = [
                [run for run in each if burst.may_have_rows(run.target, run.device, run.first)]
                for each in runs
            ]
            for batch, each in zip(batches, runs, strict=True):
                for run in each:
                    burst.note_write(run.target, run.device, run.last, batch.names)
        unknown = {run.target for each in over_rows for run in each if run.target not in burst.fields}
        for name, fields in _all_fields(executor, schema, [name for _, name in unknown]).items():
            burst.fields[executor.database, name] = frozenset(fields)
        return [
            _incomplete(batch, each, burst.fields) for batch, each in zip(batches, over_rows, strict=True)
        ]


def live_times(precision: str) -> range:
    """The ticks of the rows that count as live now."""
    now, per_second = int(time()), PER_SECOND[precision]
    return range((now - _LIVE_SECONDS) * per_second, (now + _LIVE_SECONDS) * per_second)


def device_key(target: Target, tags: Iterable[tuple[str, str | None]]) -> Hashable:
    """The same for all rows of one device of a table, whatever the order of its tags."""
    return target, frozenset([tag for tag in tags if tag[1] is not None])


def _runs_of(batch: Batch, database: str | None, live: range) -> list[_Run]:
    """The runs that are not live."""
    spans = batch.spans()
    if not len(spans) or (int(spans.min()) in live and int(spans.max()) in live):
        return []
    table, tag_names, runs = batch.devices.table, batch.devices.tag_names, []
    for number, (key, (first, last)) in enumerate(zip(batch.device_keys(), spans.tolist(), strict=True)):
        target = database, table or key
        device = device_key(target, zip(tag_names, key, strict=True)) if table else target
        runs.append(_Run(number, target, device, first, last))
    return [run for run in runs if not (run.first in live and run.last in live)]


@contextmanager
def _unless_refused() -> Iterator[None]:
    """A server that will not answer a question is no reason to keep rows from it."""
    try:
        yield
    except TransientError:
        raise
    except AuthError:
        pass
    except ServerError as error:
        log.warning("could not read stored rows, so a null may bring a corrected value back: %s", error)


def _all_fields(
    executor: Executor, schema: SchemaCache, targets: Sequence[str]
) -> Mapping[str, Mapping[str, object]]:
    """The type of each field that each table or device has now."""
    with _unless_refused():
        if executor.database is None:
            return introspect.find_series(executor, targets, None)
        return {table: schema.table(executor, table).types for table in targets}
    return {target: {} for target in targets}


def _incomplete(batch: Batch, runs: Sequence[_Run], fields: Mapping[Target, frozenset[str]]) -> list[int]:
    """The numbers of those of ``runs`` in which a row lacks a field of its target."""
    if not runs:
        return []
    is_full = batch.value_counts() == (batch.runs[:, 2] - batch.runs[:, 1])[:, None]
    names = np.array(batch.names, object)
    return [run.number for run in runs if not fields[run.target].issubset(names[is_full[run.number]])]


def _filled_parts(
    executor: Executor,
    schema: SchemaCache,
    batches: Sequence[Batch],
    suspects: Sequence[list[int]],
    live: range,
) -> Iterator[Batch]:
    """One part after another, since what a part must be filled with may be in the one before it."""
    for batch, runs in zip(batches, suspects, strict=True):
        devices = batch.devices
        targets = {device: devices.table or devices.keys[device] for device in batch.runs[runs, 0].tolist()}
        fields = _all_fields(executor, schema, list(set(targets.values())))
        alike = defaultdict(list)
        for run, device in enumerate(batch.runs[:, 0].tolist()):
            alike[tuple(fields[targets[device]].items()) if device in targets else ()].append(run)
        for types, members in alike.items():
            rest, names = batch.replace(runs=batch.runs[members]), [name for name, _ in types]
            while names and rest.rows:
                part, rest = rest.cut(_CELLS_A_PART // len(names) + 1)
                with _unless_refused():
                    part = _fill(executor, schema, part, names, live)
                yield part
            if rest.rows:
                yield rest


def _fill(executor: Executor, schema: SchemaCache, part: Batch, fields: Sequence[str], live: range) -> Batch:
    """A copy of a batch with the server's value in each gap, or the batch itself if the server has none."""
    batch = _compact(part)
    columns = dict(zip(batch.names, batch.columns, strict=True))
    names = [name for name in fields if name not in columns or columns[name].null_count]
    # A name that exists, though not among the fields, is an alias. Filling its field would undo the write.
    others = list(columns.keys() - set(fields))
    stored = stored_cells(executor, schema, batch, [*names, *others])
    if stored.exists[:, len(names) :].any():
        return part
    moments, is_filled = number_moments(batch)[0], False
    is_old = (batch.times < live.start) | (batch.times >= live.stop)
    for name, theirs in stored.columns.items():
        ours = columns.get(name, Column.nulls(batch.rows))
        # Of rows with one time, any that has a value closes the gap of the others.
        gaps = theirs.present() & is_old & ~np.isin(moments, moments[ours.present()], kind="table")
        if gaps.any() and ours.type in (theirs.type, UNTYPED):
            picks = np.arange(batch.rows, dtype=np.int32)
            picks[gaps] += batch.rows
            columns[name], is_filled = take(join_columns((ours, theirs), theirs.type), picks), True
    return batch.replace(names=columns, columns=columns.values()) if is_filled else part


def _compact(batch: Batch) -> Batch:
    """A batch of only these rows. A part of a large batch still has the whole of each column."""
    rows, runs = batch.row_numbers(), batch.runs
    devices = np.repeat(runs[:, 0], runs[:, 2] - runs[:, 1]).astype(np.int32)
    columns = [take(column, rows) for column in batch.columns]
    copy = Batch(batch.devices, batch.times[rows], batch.names, columns, devices, aligned=batch.aligned)
    return copy.replace(kept=batch.kept)
