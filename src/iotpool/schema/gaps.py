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
from functools import lru_cache
from itertools import chain, repeat
from time import monotonic, time
from typing import NamedTuple

import numpy as np

from iotpool._core.columns.concat import join_columns
from iotpool._core.columns.dedupe import number_moments, take
from iotpool._core.columns.values import is_null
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
from iotpool.schema.readback import stored_cells, table_has_rows_within

log = logging.getLogger("iotpool.calls")

# A row this close to the present has had no time to get into two files.
_LIVE_SECONDS = 300
# Answers hold for a burst of writes, which ends with a pause in which another client could fill two files.
# The time that the answers took is added to it, so that a slow stream does not spend most of its time asking.
_PAUSE_SECONDS = 0.05
_LONGEST_BURST = 60.0
# One question about a whole family of devices serves many requests, unless it has this many times more.
_VAST_FAMILY = 100
_CELLS_A_PART = 2_000_000
_FEW_ROWS = 1000
_LAST_TIME = 2**63 - 1

Target = tuple[str | None, str]
"""A database and a table, or None and a device's path."""


Parts = Iterator[tuple[Batch, Batch]]
"""Parts of the batches that were given, each with the batch to store in its place."""

_NO_SPAN = math.inf, -math.inf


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
        self.fields: dict[Target, frozenset[str]] = {}
        # For each device, the first and last time that the pool has written, and its source if it had one.
        self.written: dict[Hashable, tuple[float, float, object]] = {}
        # The first and last time that it may have written twice.
        self._rewritten: dict[Hashable, tuple[float, float]] = {}
        # From this time on the server had no row when it was asked.
        self._empty_from: dict[Target, float] = {}
        self._not_empty: set[Target] = set()
        self._families: dict[str, tuple[int, int, set[str]]] = {}  # the last answer for each pattern
        self._unreadable: set[Target] = set()
        self._asking = threading.Lock()
        self.longest_pause = _PAUSE_SECONDS

    @contextmanager
    def asking(self, executor: Executor) -> Iterator[None]:
        """One thread asks at a time. A second would find the rows that the first has written meanwhile."""
        if self._asking.locked():
            executor.release_session()
        with self._asking:
            began = monotonic()
            yield
            self.longest_pause += monotonic() - began

    def look_up_fields(self, executor: Executor, schema: SchemaCache, runs: Iterable[_Run]) -> None:
        unknown = {run.target[1] for run in runs if run.target not in self.fields}
        for name, fields in _all_fields(executor, schema, list(unknown)).items():
            self.fields[executor.database, name] = frozenset(fields)

    def is_safe(self, target: Target, device: Hashable, first: int, last: int) -> bool:
        """Whether no row of this span can have been corrected, or we could not read it anyway."""
        if first < self._empty_from.get(target, math.inf):
            return target in self._unreadable
        start, end = self._rewritten.get(device, _NO_SPAN)
        return last < start or end < first

    def note_write(
        self, target: Target, device: Hashable, first: int, last: int, names: Collection[str], source: object
    ) -> bool:
        """Returns whether the span overlaps that of the pool's earlier writes.

        The writes of one ``source`` repeat no point, so they correct nothing, whatever their spans.
        """
        start, end, only_source = self.written.get(device) or (math.inf, -math.inf, source)
        is_alone = source is only_source
        self.written[device] = min(start, first), max(end, last), source if is_alone else None
        overlaps = first <= end and start <= last
        if overlaps and not (is_alone and source):
            twice = self._rewritten.get(device, _NO_SPAN)
            self._rewritten[device] = min(twice[0], max(start, first)), max(twice[1], min(end, last))
        if (fields := self.fields.get(target)) is not None and not fields.issuperset(names):
            self.fields[target] = fields.union(names)
        return overlaps

    def unasked(self, runs: Iterable[_Run]) -> list[_Run]:
        runs = [run for run in runs if run.first < self._empty_from.get(run.target, math.inf)]
        return [run for run in runs if run.target not in self._not_empty]

    def ask_onward(self, executor: Executor, schema: SchemaCache, runs: Sequence[_Run]) -> None:
        """Finds out which of the runs' targets have no row from their first time on."""
        since, targets = min((run.first for run in runs), default=0), {run.target for run in runs}
        if executor.database is None:
            with_rows = self.devices_with_rows(executor, [path for _, path in targets], since, _LAST_TIME)
            self._not_empty.update(target for target in targets if target[1] in with_rows)
            self._empty_from.update({target: since for target in targets if target[1] not in with_rows})
            return
        for target in targets:
            series = schema.table(executor, target[1], max_age=_PAUSE_SECONDS)
            try:
                if series.types and introspect.table_has_rows(executor, target[1], series.time, since):
                    self._not_empty.add(target)
                else:
                    self._empty_from[target] = since if series.types else -math.inf
            except AuthError:
                self._not_empty.add(target)
                self._unreadable.add(target)

    def devices_with_rows(self, executor: Executor, paths: Iterable[str], first: int, last: int) -> set[str]:
        """At least those of some devices that have a row between two times, apart from this burst's rows."""
        found: set[str] = set()
        for pattern, members in introspect.families(paths):
            start, end, with_rows = self._families.get(pattern, (0, -1, set()))
            if not (start <= first and last <= end and (end == last or with_rows.isdisjoint(members))):
                is_few = len(members) <= introspect.FEW_DEVICES
                if is_few or introspect.has_more_devices(executor, pattern, _VAST_FAMILY * len(members)):
                    with_rows = introspect.devices_with_rows(executor, [*map(sql_path, members)], first, last)
                else:
                    with_rows = introspect.devices_with_rows(executor, [pattern], first, last)
                    self._families[pattern] = first, last, with_rows
            found |= with_rows.intersection(members)
        return found


class GapFiller:
    """Fills gaps for all the writes of one pool.

    Filling reads values and writes them back. So while it works on a device or table, the pool's other writes
    to that wait: it could else undo them. ``recover`` restores what a crash has taken, and says if it had to.
    """

    def __init__(self, recover: Callable[[], bool] = bool) -> None:
        self._recover = recover
        self._reset()
        after_fork(self, GapFiller._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._burst = _Burst()
        # The targets of each write under way that does not fill. Ctrl-C could leave a count wrong.
        self._writing: dict[Hashable, Collection[Target]] = {}
        self._filling: set[Target] = set()
        self._last_write = 0.0

    def forget(self) -> None:
        """Call this after a statement that may have added rows or series."""
        self._burst = _Burst()

    @contextmanager
    def filled(
        self,
        executor: Executor,
        schema: SchemaCache,
        batches: Sequence[Batch],
        before_reading: Callable[[], object],
        source: object,
    ) -> Iterator[Parts | None]:
        """Store prepared batches inside this. It gives None if they need no filling.

        Otherwise it gives their parts, each of which must be stored before the next is asked for.
        ``before_reading`` must then wait for the caller's earlier writes. ``source``, if any, is the
        same for writes that repeat no point.
        """
        live = _live_times(executor)
        runs = [_runs_of(batch, executor.database, live) for batch in batches]
        if not (targets := {run.target for each in runs for run in each}):
            yield None
            return
        with self.writing(executor, targets):
            suspects = self._suspects(executor, schema, batches, runs, source)
            if not any(suspects):
                yield None
                return
        before_reading()
        with self._alone(executor, targets):
            yield self._filled_parts(executor, schema, batches, suspects, live)

    @contextmanager
    def writing(self, executor: Executor, targets: Collection[Target]) -> Iterator[None]:
        """Keeps filling away from these targets, and the burst from ending."""
        token = object()
        try:
            with self._changed:
                self._wait(executor, lambda: self._filling.isdisjoint(targets))
                self._end_burst_if_due()
                self._writing[token] = targets
            yield
        finally:
            self.leave(token)

    def enter_record(
        self,
        target: Target,
        tick: int,
        tags: tuple[str, ...],
        names: tuple[str, ...],
        values: tuple[object, ...],
    ) -> bool:
        """Whether a lone row that is not live is known to need no filling. `leave` must follow.

        ``values`` starts with those of the ``tags``. ``names`` are those of the fields.
        """
        device = _device_key(target, tags, values[: len(tags)]) if target[0] else target
        with self._lock:
            self._end_burst_if_due()
            burst = self._burst
            if self._filling and target in self._filling:
                return False
            if not burst.is_safe(target, device, tick, tick):
                stored = burst.fields.get(target)
                if stored is None or not stored.issubset(names) or any(map(is_null, values)):
                    return False
            burst.note_write(target, device, tick, tick, names, None)
            self._writing[threading.get_ident()] = (target,)
            return True

    def leave(self, token: Hashable = None) -> None:
        with self._lock:
            self._writing.pop(token or threading.get_ident(), None)
            self._last_write = monotonic()
            if self._filling:
                self._changed.notify_all()

    def _end_burst_if_due(self) -> None:
        now, burst = monotonic(), self._burst
        has_paused = not (self._writing or self._filling) and now > self._last_write + burst.longest_pause
        if has_paused or now > burst.began + _LONGEST_BURST or len(burst.written) > MAX_TARGETS:
            self._burst, self._last_write = _Burst(), now

    def _wait(self, executor: Executor, is_ready: Callable[[], bool]) -> None:
        if not is_ready():
            executor.release_session()  # The write that is waited for may need it.
            self._changed.wait_for(is_ready)

    @contextmanager
    def _alone(self, executor: Executor, targets: set[Target]) -> Iterator[None]:
        """Waits for the other writes to these targets, and keeps new ones waiting."""
        with self._changed:
            self._wait(executor, lambda: self._filling.isdisjoint(targets))
            self._filling |= targets
        try:
            with self._changed:
                self._wait(executor, lambda: all(map(targets.isdisjoint, self._writing.values())))
            yield
        finally:
            with self._changed:
                self._filling -= targets
                self._last_write = monotonic()
                self._changed.notify_all()

    def _suspects(
        self,
        executor: Executor,
        schema: SchemaCache,
        batches: Sequence[Batch],
        runs: Sequence[list[_Run]],
        source: object,
    ) -> list[list[int]]:
        """For each batch, the runs that may leave a gap in a stored row. Notes all runs as written."""
        burst = self._burst
        to_ask = runs
        # A table's fields are the quickest to ask for, and may show that a small write is complete.
        if executor.database is not None and sum(batch.rows for batch in batches) < _FEW_ROWS:
            burst.look_up_fields(executor, schema, chain.from_iterable(runs))
            if all(burst.fields[target] for target in {run.target for each in runs for run in each}):
                to_ask = list(map(_incomplete, batches, runs, repeat(burst.fields)))
        if unasked := burst.unasked(chain.from_iterable(to_ask)):
            with burst.asking(executor), _unless_refused():
                burst.ask_onward(executor, schema, burst.unasked(unasked))
        unsafe, over_our_own = [], set()
        with self._lock:
            for batch, each in zip(batches, runs, strict=True):
                unsafe.append([run for run in each if not burst.is_safe(*run[1:])])
                over_our_own.update([run for run in each if burst.note_write(*run[1:], batch.names, source)])
        burst.look_up_fields(executor, schema, chain.from_iterable(unsafe))
        suspects = []
        for batch, each in zip(batches, unsafe, strict=True):
            incomplete = _incomplete(batch, each, burst.fields)
            others = [run for run in incomplete if run not in over_our_own]
            found = _over_stored_rows(executor, schema, burst, batch, others) if others else []
            suspects.append([run.number for run in (*found, *over_our_own.intersection(incomplete))])
        return suspects

    def _filled_parts(
        self,
        executor: Executor,
        schema: SchemaCache,
        batches: Sequence[Batch],
        suspects: Sequence[list[int]],
        live: range,
    ) -> Parts:
        """One part after another, since what a part must be filled with may be in the one before it."""
        for batch, runs in zip(batches, suspects, strict=True):
            for part, fields in _parts(executor, schema, batch, runs):
                filled = part
                with _unless_refused():
                    filled = _fill(executor, schema, part, fields, live) if fields else part
                    # After a crash the server may show a value whose correction is still to be restored.
                    if filled is not part and self._recover():
                        filled = _fill(executor, schema, part, fields, live)
                yield part, filled


def is_live(tick: int, per_second: int) -> bool:
    return -_LIVE_SECONDS < tick / per_second - time() < _LIVE_SECONDS


def _live_times(executor: Executor) -> range:
    now, per_second = int(time()), PER_SECOND[executor.server.precision]
    return range((now - _LIVE_SECONDS) * per_second, (now + _LIVE_SECONDS) * per_second)


@lru_cache(maxsize=16384)
def _device_key(target: Target, names: tuple[str, ...], tags: tuple[object, ...]) -> Hashable:
    """The same for all rows of one device of a table, whatever the order of its tags."""
    return target, frozenset([tag for tag in zip(names, tags, strict=True) if tag[1] is not None])


def _runs_of(batch: Batch, database: str | None, live: range) -> list[_Run]:
    """The runs that are not live."""
    spans = batch.spans()
    if not len(spans) or (int(spans.min()) in live and int(spans.max()) in live):
        return []
    table, tag_names, runs = batch.devices.table, batch.devices.tag_names, []
    for number, (key, (first, last)) in enumerate(zip(batch.device_keys(), spans.tolist(), strict=True)):
        target = database, table or key
        device = _device_key(target, tag_names, key) if table else target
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
        return {table: schema.table(executor, table, max_age=_PAUSE_SECONDS).types for table in targets}
    return {target: {} for target in targets}


def _incomplete(batch: Batch, runs: list[_Run], fields: Mapping[Target, frozenset[str]]) -> list[_Run]:
    """Those of ``runs`` in which a row lacks a field of its target."""
    full = {name for name, column in zip(batch.names, batch.columns, strict=True) if not column.null_count}
    if not (runs := [run for run in runs if not fields[run.target] <= full]):
        return []
    is_full = batch.value_counts() == (batch.runs[:, 2] - batch.runs[:, 1])[:, None]
    names = np.array(batch.names, object)
    return [run for run in runs if not fields[run.target].issubset(names[is_full[run.number]])]


def _over_stored_rows(
    executor: Executor, schema: SchemaCache, burst: _Burst, batch: Batch, runs: list[_Run]
) -> list[_Run]:
    """At least those of ``runs`` whose span of times holds a row. History is often older than all rows."""
    with _unless_refused():
        if batch.devices.table is not None:
            part = batch.replace(runs=batch.runs[[run.number for run in runs]])
            return runs if table_has_rows_within(executor, schema, part) else []
        first, last = min(run.first for run in runs), max(run.last for run in runs)
        with_rows = burst.devices_with_rows(executor, {run.target[1] for run in runs}, first, last)
        return [run for run in runs if run.target[1] in with_rows]
    return []


def _parts(
    executor: Executor, schema: SchemaCache, batch: Batch, suspects: list[int]
) -> Iterator[tuple[Batch, list[str]]]:
    """Cuts a batch into parts whose devices have the same fields. Those that are no suspects get none."""
    devices = batch.devices
    targets = {device: devices.table or devices.keys[device] for device in batch.runs[suspects, 0].tolist()}
    fields = _all_fields(executor, schema, list(set(targets.values())))
    alike = defaultdict(list)
    for run, device in enumerate(batch.runs[:, 0].tolist()):
        alike[tuple(fields[targets[device]].items()) if device in targets else ()].append(run)
    for types, runs in alike.items():
        rest = batch.replace(runs=batch.runs[runs])
        while rest.rows:
            part, rest = rest.cut(_CELLS_A_PART // len(types) + 1 if types else rest.rows)
            yield part, [name for name, _ in types]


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
