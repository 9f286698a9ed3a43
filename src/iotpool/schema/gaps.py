"""Fills the gaps of rows that are already stored, so that a null never brings an old value back.

Where three files hold a row of an aligned device, and the newest has a null, IoTDB 2.0.12 shows the oldest
value and not the one that corrected it. So a write that leaves out a value which the server has sends that
value again.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

import numpy as np

from iotpool._core.columns.concat import join_columns
from iotpool._core.columns.dedupe import number_moments, take
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Column
from iotpool.data.names import device_identity
from iotpool.data.types import UNTYPED
from iotpool.pool.process import after_fork
from iotpool.schema.burst import Burst, Target, all_fields, live_times, old_runs, unless_refused
from iotpool.schema.cache import SchemaCache
from iotpool.schema.introspect import aliases
from iotpool.schema.readback import stored_cells

_CELLS_A_PART = 2_000_000

Parts = Iterator[tuple[Batch, Batch]]
"""Parts of the batches that were given, each with the batch to store in its place."""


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
        self._burst = Burst(self._lock)
        # The targets of each write under way that does not fill. Ctrl-C could leave a count wrong.
        self._writing: dict[Hashable, Collection[Target]] = {}
        self._filling: set[Target] = set()
        self._last_write = 0.0

    def forget(self) -> None:
        """Call this after a statement that may have added rows or series."""
        self._burst = Burst(self._lock)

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
        ``before_reading`` must then wait for the caller's earlier writes. `Burst.suspects` gets ``source``.
        """
        live = live_times(executor)
        runs = [old_runs(batch, executor.database, live) for batch in batches]
        if not (targets := {run.target for each in runs for run in each}):
            yield None
            return
        with self.writing(executor, targets):
            suspects = self._burst.suspects(executor, schema, batches, runs, source)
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
                self._current_burst()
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
        database, name = target
        device = device_identity(name, tags, values[: len(tags)]) if database else name
        with self._lock:
            if target in self._filling or not self._current_burst().admits_record(
                target, device, tick, names, values
            ):
                return False
            self._writing[threading.get_ident()] = (target,)
            return True

    def leave(self, token: Hashable = None) -> None:
        with self._lock:
            self._writing.pop(token or threading.get_ident(), None)
            self._last_write = monotonic()
            if self._filling:
                self._changed.notify_all()

    def _current_burst(self) -> Burst:
        if self._burst.is_over(math.inf if self._writing or self._filling else self._last_write):
            self._burst, self._last_write = Burst(self._lock), monotonic()
        return self._burst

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
                with unless_refused():
                    filled = _fill(executor, schema, part, fields, live) if fields else part
                    # After a crash the server may show a value whose correction is still to be restored.
                    if filled is not part and self._recover():
                        filled = _fill(executor, schema, part, fields, live)
                yield part, filled


def _parts(
    executor: Executor, schema: SchemaCache, batch: Batch, suspects: list[int]
) -> Iterator[tuple[Batch, list[str]]]:
    """Cuts a batch into parts whose devices have the same fields. Those that need no filling get none."""
    devices = batch.devices
    targets = {device: devices.table or devices.keys[device] for device in batch.runs[suspects, 0].tolist()}
    fields = dict(all_fields(executor, schema, list(set(targets.values()))))
    if devices.table is None:
        paths = [path for path, known in fields.items() if not known.keys() >= set(batch.names)]
        for path, entry in schema.fetch(executor, paths, batch.names).items():
            # A name that exists, though not among the fields, is an alias. It stands in for its field.
            if used := (entry.series.types.keys() - fields[path].keys()).intersection(batch.names):
                alias_of = {name: alias for name, alias in aliases(executor, path).items() if alias in used}
                renamed = {alias_of.get(name, name): kind for name, kind in fields[path].items()}
                fields[path] = renamed if len(alias_of) == len(used) else {}  # The user may not see them.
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
    stored = stored_cells(executor, schema, batch, names)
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
