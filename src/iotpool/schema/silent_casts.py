"""Finds the writes that the server may have cast, because a type changed after the pool had looked it up.

Another client can win the race to create a series, or make one anew. The server then answers with success,
and stores 1.5 as the text '1.5'. So the pool notes the types that it has sent, and looks again afterwards.
"""

import logging
import math
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.names import series_name
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import Error, PartialCast
from iotpool.pool.process import after_fork
from iotpool.protocol.status import WRONG_TYPE
from iotpool.schema.cache import SchemaCache, Series, lifetime, targets_of
from iotpool.schema.introspect import has_value
from iotpool.schema.rejected import summary

log = logging.getLogger("iotpool.calls")

WIDE_INT64 = -3
"""In place of a type, for integers that a DOUBLE would round."""

_TEXTS = DataType.TEXT, DataType.STRING
# For a series' type, the types that the server takes for it although that changes their values.
_LOSSY: dict[int, frozenset[int]] = {
    **dict.fromkeys(_TEXTS, frozenset({*DataType, WIDE_INT64} - {*_TEXTS})),
    DataType.BLOB: frozenset(_TEXTS),
    DataType.INT64: frozenset({DataType.TIMESTAMP}),
    DataType.DOUBLE: frozenset({DataType.TIMESTAMP, WIDE_INT64}),
}


@dataclass(frozen=True, slots=True, eq=False)
class Columns:
    """The fields of a write. Writes that are alike share one object, which is quick to look up."""

    names: tuple[str, ...]
    types: tuple[int, ...]


_shared_columns = lru_cache(maxsize=1024)(Columns)


@dataclass(slots=True)
class _Writes:
    """Where, and between which times, the pool has sent the same columns."""

    first: int
    last: int
    targets: set[str] = field(default_factory=set)


class CastWatch:
    """The types that were sent since the last check."""

    def __init__(self) -> None:
        self._reset()
        after_fork(self, CastWatch._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        # By database, and by whether they made series.
        self._writes: dict[tuple[str | None, bool], dict[Columns, _Writes]] = defaultdict(dict)
        self._expires, self._has_created = math.inf, False
        self._lifetime = lifetime(0)
        self._growing: set[str] = set()

    @property
    def is_due(self) -> bool:
        """True after writes that made series, and when the oldest write is as old as a lookup may get."""
        return self._has_created or monotonic() > self._expires

    def expect_new_series(self, targets: Iterable[str]) -> None:
        """The next writes to these make series, even if a lookup should meanwhile find them made."""
        self._growing.update(targets)

    def note_batches(self, database: str | None, batches: Iterable[Batch], *, creates: bool) -> None:
        """Notes batches that the server has acknowledged."""
        for batch in batches:
            types = [
                UNTYPED
                if each.null_count == len(each)
                else WIDE_INT64
                if each.has_wide_integer()
                else each.type
                for each in batch.columns
            ]
            if batch.rows:
                columns = _shared_columns(batch.names, tuple(types))
                times = batch.spans().ravel().tolist()
                targets = targets_of(batch)
                is_new = creates or not self._growing.isdisjoint(targets)
                self.note(database, columns, targets, min(times), max(times), is_new)

    def note(
        self,
        database: str | None,
        columns: Columns,
        targets: Iterable[str],
        first: int,
        last: int,
        creates: bool = False,
    ) -> None:
        with self._lock:
            unchecked = self._writes[database, creates]
            if (writes := unchecked.get(columns)) is None:
                writes = unchecked[columns] = _Writes(first, last)
                self._expires = min(self._expires, monotonic() + self._lifetime)
                self._has_created |= creates
            if first < writes.first:
                writes.first = first
            if last > writes.last:
                writes.last = last
            writes.targets.update(targets)

    def check(self, executor: Executor, schema: SchemaCache, *, if_due: bool = False) -> PartialCast | None:
        """Looks up what was written to the executor's database. Returns the error that the user must get.

        If the server does not answer, that is left for a later check.
        """
        if if_due and not self.is_due:
            return None
        with self._lock:
            unchecked = list(self._writes.pop((executor.database, True), {}).items())
            self._has_created, self._growing = False, set()
            if not if_due or monotonic() > self._expires:
                unchecked += self._writes.pop((executor.database, False), {}).items()
                self._expires, self._lifetime = math.inf, lifetime(len(schema.entries))
        try:
            failures = _find(executor, schema, unchecked) if unchecked else {}
        except Error as error:
            log.info("could not check the types of the series that were written: %s", error)
            for columns, writes in unchecked:
                self.note(executor.database, columns, writes.targets, writes.first, writes.last)
            return None
        return PartialCast(summary(failures), code=WRONG_TYPE, failures=failures) if failures else None


def _find(
    executor: Executor, schema: SchemaCache, unchecked: list[tuple[Columns, _Writes]]
) -> dict[str, str]:
    """The reason for each series that may hold a value which the server has cast."""
    targets = list({target for _, writes in unchecked for target in writes.targets})
    entries = schema.fetch(
        executor, targets, list({name for columns, _ in unchecked for name in columns.names})
    )
    spans: dict[tuple[str, str, DataType], list[int]] = defaultdict(list)
    for columns, writes in unchecked:
        changed = cache(partial(_changed, columns))  # Most devices share their series.
        for target in writes.targets:
            for name, sent in changed(entries[target].series):
                spans[target, name, sent] += writes.first, writes.last
    failures = {}
    for (target, name, sent), times in spans.items():
        series, first, last = entries[target].series, min(times), max(times)
        # If the series holds nothing at those times, it was made anew after the writes.
        if has_value(executor, target, name, series.time, first, last):
            failures[series_name(target, name, table=executor.database is not None)] = (
                f"another client has made it {DataType(series.types[name]).name}, so the server may have cast"
                f" the {sent.name} values that were written for the times {first} to {last};"
                " write them again, to a series of their own type"
            )
    return failures


def _changed(columns: Columns, series: Series) -> list[tuple[str, DataType]]:
    """The columns whose values these series would change."""
    return [
        (name, DataType.INT64 if sent == WIDE_INT64 else DataType(sent))
        for name, sent in zip(columns.names, columns.types, strict=True)
        if name in series.types and sent in _LOSSY.get(series.types[name], ())
    ]
