"""Decides which writes may leave a gap in a stored row, with as few questions to the server as it can.

Live rows, complete rows and rows in an empty range of time cannot. What the server answers holds for a burst
of the pool's writes, which ends with a pause in which another client could have corrected a row.
"""

import logging
import math
import threading
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from time import monotonic, time
from typing import NamedTuple

import numpy as np

from iotpool._core.columns.values import is_null
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.names import device_identity, sql_path
from iotpool.data.time import PER_SECOND
from iotpool.errors import AuthError, ServerError, TransientError
from iotpool.schema import introspect
from iotpool.schema.cache import MAX_TARGETS, SchemaCache
from iotpool.schema.readback import table_has_rows_within

log = logging.getLogger("iotpool.calls")

# A row this close to the present has had no time to get into two files.
_LIVE_SECONDS = 300
# The time that the answers took is added to this, so that a slow stream is not mostly questions.
_PAUSE_SECONDS = 0.05
_LONGEST_BURST = 60.0
# One question about a whole family of devices serves many requests, unless it has this many times more.
_VAST_FAMILY = 100
_FEW_ROWS = 1000
_LAST_TIME = 2**63 - 1
_NO_SPAN = math.inf, -math.inf

Target = tuple[str | None, str]
"""A database and a table, or None and a device's path."""


class Run(NamedTuple):
    """The rows of one device in a batch."""

    number: int
    target: Target
    device: Hashable
    first: int
    last: int


def is_live(tick: int, per_second: int) -> bool:
    return -_LIVE_SECONDS < tick / per_second - time() < _LIVE_SECONDS


def live_times(executor: Executor) -> range:
    now, per_second = int(time()), PER_SECOND[executor.server.precision]
    return range((now - _LIVE_SECONDS) * per_second, (now + _LIVE_SECONDS) * per_second)


def old_runs(batch: Batch, database: str | None, live: range) -> list[Run]:
    """The runs that are not live."""
    spans = batch.spans()
    if not len(spans) or (int(spans.min()) in live and int(spans.max()) in live):
        return []
    table, tag_names, runs = batch.devices.table, batch.devices.tag_names, []
    for number, (key, (first, last)) in enumerate(zip(batch.device_keys(), spans.tolist(), strict=True)):
        if not (first in live and last in live):
            device = device_identity(table, tag_names, key) if table else key
            runs.append(Run(number, (database, table or key), device, first, last))
    return runs


@contextmanager
def unless_refused() -> Iterator[None]:
    """A server that will not answer a question is no reason to keep rows from it."""
    try:
        yield
    except TransientError:
        raise
    except AuthError:
        pass
    except ServerError as error:
        log.warning("could not read stored rows, so a null may bring a corrected value back: %s", error)


def all_fields(
    executor: Executor, schema: SchemaCache, targets: Sequence[str]
) -> Mapping[str, Mapping[str, object]]:
    """The type of each field that each table or device has now."""
    with unless_refused():
        if executor.database is None:
            return introspect.find_series(executor, targets, None)
        return {table: schema.table(executor, table, max_age=_PAUSE_SECONDS).types for table in targets}
    return {target: {} for target in targets}


class Burst:
    """What is known to be stored, during one burst of writes. ``lock`` guards what it notes of them."""

    def __init__(self, lock: threading.RLock) -> None:
        self._lock, self._asking = lock, threading.Lock()
        self._ends, self._longest_pause = monotonic() + _LONGEST_BURST, _PAUSE_SECONDS
        self._fields: dict[Target, frozenset[str]] = {}
        # For each device, the first and last time that the pool has written, and its source if it had one.
        self._written: dict[Hashable, tuple[float, float, object]] = {}
        # The first and last time that the pool may have written twice.
        self._rewritten: dict[Hashable, tuple[float, float]] = {}
        # From this time on the server had no row when it was asked.
        self._empty_from: dict[Target, float] = {}
        self._not_empty: set[Target] = set()
        self._unreadable: set[Target] = set()
        self._families: dict[str, tuple[int, int, set[str]]] = {}  # the last answer for each pattern

    def is_over(self, idle_since: float) -> bool:
        now = monotonic()
        return now > self._ends or now > idle_since + self._longest_pause or len(self._written) > MAX_TARGETS

    def admits_record(
        self, target: Target, device: Hashable, tick: int, names: Collection[str], values: Iterable[object]
    ) -> bool:
        """Whether a lone row is known to leave no gap. If so, it is noted as written. Hold the lock."""
        if not self._is_safe(target, device, tick, tick):
            fields = self._fields.get(target)
            if fields is None or not fields.issubset(names) or any(map(is_null, values)):
                return False
        self._note_write(target, device, tick, tick, names, None)
        return True

    def suspects(
        self,
        executor: Executor,
        schema: SchemaCache,
        batches: Sequence[Batch],
        runs: Sequence[list[Run]],
        source: object,
    ) -> list[list[int]]:
        """For each batch, those of its ``runs`` that may leave a gap. Notes them all as written.

        ``source``, if there is one, is the same for writes that repeat no point of each other.
        """
        to_ask = runs
        # A table's fields are the quickest to ask for, and may show that a small write is complete.
        if executor.database is not None and sum(batch.rows for batch in batches) < _FEW_ROWS:
            self._look_up_fields(executor, schema, chain.from_iterable(runs))
            if all(self._fields[run.target] for run in chain.from_iterable(runs)):
                to_ask = list(map(self._incomplete, batches, runs))
        if unasked := self._unasked(chain.from_iterable(to_ask)):
            self._ask_onward(executor, schema, unasked)
        unsafe, over_our_own = [], set()
        with self._lock:
            for batch, each in zip(batches, runs, strict=True):
                unsafe.append([run for run in each if not self._is_safe(*run[1:])])
                over_our_own.update([run for run in each if self._note_write(*run[1:], batch.names, source)])
        self._look_up_fields(executor, schema, chain.from_iterable(unsafe))
        suspects = []
        for batch, incomplete in zip(batches, map(self._incomplete, batches, unsafe), strict=True):
            others = [run for run in incomplete if run not in over_our_own]
            found = self._over_stored_rows(executor, schema, batch, others) if others else []
            suspects.append([run.number for run in (*found, *over_our_own.intersection(incomplete))])
        return suspects

    def _is_safe(self, target: Target, device: Hashable, first: int, last: int) -> bool:
        """Whether no row of this span can have been corrected, or we could not read it anyway."""
        if first < self._empty_from.get(target, math.inf):
            return target in self._unreadable
        start, end = self._rewritten.get(device, _NO_SPAN)
        return last < start or end < first

    def _note_write(
        self, target: Target, device: Hashable, first: int, last: int, names: Collection[str], source: object
    ) -> bool:
        """Returns whether the span overlaps that of the pool's earlier writes."""
        start, end, earlier_source = self._written.get(device) or (*_NO_SPAN, source)
        source = source if source is earlier_source else None
        self._written[device] = min(start, first), max(end, last), source
        overlaps = first <= end and start <= last
        if overlaps and source is None:
            twice = self._rewritten.get(device, _NO_SPAN)
            self._rewritten[device] = min(twice[0], max(start, first)), max(twice[1], min(end, last))
        if (fields := self._fields.get(target)) is not None and not fields.issuperset(names):
            self._fields[target] = fields.union(names)
        return overlaps

    def _look_up_fields(self, executor: Executor, schema: SchemaCache, runs: Iterable[Run]) -> None:
        if unknown := {run.target[1] for run in runs if run.target not in self._fields}:
            for name, fields in all_fields(executor, schema, list(unknown)).items():
                self._fields[executor.database, name] = frozenset(fields)

    def _incomplete(self, batch: Batch, runs: list[Run]) -> list[Run]:
        """Those of ``runs`` in which a row lacks a field of its target."""
        full = {
            name for name, column in zip(batch.names, batch.columns, strict=True) if not column.null_count
        }
        if not (runs := [run for run in runs if not self._fields[run.target] <= full]):
            return []
        is_full = batch.value_counts() == (batch.runs[:, 2] - batch.runs[:, 1])[:, None]
        names = np.array(batch.names, object)
        return [run for run in runs if not self._fields[run.target].issubset(names[is_full[run.number]])]

    def _unasked(self, runs: Iterable[Run]) -> list[Run]:
        runs = [run for run in runs if run.first < self._empty_from.get(run.target, math.inf)]
        return [run for run in runs if run.target not in self._not_empty]

    def _ask_onward(self, executor: Executor, schema: SchemaCache, runs: list[Run]) -> None:
        """Finds out which of the runs' targets have no row from their first time on."""
        # One thread asks at a time. A second would find the rows that the first has written meanwhile.
        if self._asking.locked():
            executor.release_session()
        with self._asking:
            began, runs = monotonic(), self._unasked(runs)
            targets, empty = {run.target for run in runs}, None
            with unless_refused():
                since = min((run.first for run in runs), default=0)
                empty = self._empty_targets(executor, schema, targets, since)
            if empty is None:
                self._unreadable |= targets
            self._empty_from |= empty or {}
            self._not_empty |= targets.difference(empty or ())
            self._longest_pause += monotonic() - began

    def _empty_targets(
        self, executor: Executor, schema: SchemaCache, targets: set[Target], since: int
    ) -> dict[Target, float]:
        """Those that have no row from ``since`` on, each with the time from which that is known."""
        if executor.database is None:
            with_rows = self._devices_with_rows(executor, [path for _, path in targets], since, _LAST_TIME)
            return {target: since for target in targets if target[1] not in with_rows}
        empty: dict[Target, float] = {}
        for target in targets:
            series = schema.table(executor, target[1], max_age=_PAUSE_SECONDS)
            if not series.types:
                empty[target] = -math.inf
            elif not introspect.table_has_rows(executor, target[1], series.time, since):
                empty[target] = since
        return empty

    def _over_stored_rows(
        self, executor: Executor, schema: SchemaCache, batch: Batch, runs: list[Run]
    ) -> list[Run]:
        """At least those of ``runs`` whose span holds a row. History often lies before all stored rows."""
        with unless_refused():
            if batch.devices.table is not None:
                part = batch.replace(runs=batch.runs[[run.number for run in runs]])
                return runs if table_has_rows_within(executor, schema, part) else []
            first, last = min(run.first for run in runs), max(run.last for run in runs)
            with_rows = self._devices_with_rows(executor, {run.target[1] for run in runs}, first, last)
            return [run for run in runs if run.target[1] in with_rows]
        return []

    def _devices_with_rows(self, executor: Executor, paths: Iterable[str], first: int, last: int) -> set[str]:
        """At least those of some devices that have a row between two times, apart from this burst's rows."""
        found: set[str] = set()
        for pattern, members in introspect.families(paths):
            start, end, with_rows = self._families.get(pattern, (0, -1, set()))
            # An answer for a wider span serves, unless the rows that it found may all lie later.
            if not (start <= first and last <= end and (end == last or with_rows.isdisjoint(members))):
                is_few = len(members) <= introspect.FEW_DEVICES
                if is_few or introspect.has_more_devices(executor, pattern, _VAST_FAMILY * len(members)):
                    with_rows = introspect.devices_with_rows(executor, [*map(sql_path, members)], first, last)
                else:
                    with_rows = introspect.devices_with_rows(executor, [pattern], first, last)
                    self._families[pattern] = first, last, with_rows
            found |= with_rows.intersection(members)
        return found
