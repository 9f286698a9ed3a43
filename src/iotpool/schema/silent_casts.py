"""Finds the writes that the server may have cast, because a type changed after the pool had looked it up.

Another client can win the race to create a series, or make one anew. The server then answers with success,
and stores 1.5 as the text '1.5'. So the pool notes the types that it has sent, and looks again afterwards.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.names import series_name
from iotpool.data.types import DataType
from iotpool.errors import PartialCast
from iotpool.pool.process import after_fork
from iotpool.protocol.status import WRONG_TYPE
from iotpool.schema.cache import SchemaCache, Series, lifetime, targets_of
from iotpool.schema.introspect import has_value
from iotpool.schema.rejected import summary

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

Columns = tuple[tuple[str, int], ...]
"""The name and type of each column of a write."""


@dataclass(slots=True)
class _Writes:
    """Where, and between which times, the pool has sent the same columns."""

    first: int
    last: int
    targets: set[str] = field(default_factory=set)


class CastWatch:
    """The types that were sent since the last check."""

    def __init__(self, schema: SchemaCache) -> None:
        self._schema = schema
        self._reset()
        after_fork(self, CastWatch._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._writes: dict[Columns, _Writes] = {}
        self._since = 0.0
        self._has_created = False

    @property
    def is_due(self) -> bool:
        """After writes that made series, and when the oldest is as old as a lookup may get."""
        age = monotonic() - self._since
        return bool(self._writes) and (self._has_created or age > lifetime(len(self._schema.entries)))

    def note_batches(self, batches: Iterable[Batch], *, creates: bool) -> None:
        """Notes batches that the server has acknowledged."""
        for batch in batches:
            columns = tuple(
                (name, WIDE_INT64 if column.has_wide_integer() else column.type)
                for name, column in zip(batch.names, batch.columns, strict=True)
                if column.null_count < column.length
            )
            if columns and batch.rows:
                spans = batch.spans()
                self.note(columns, targets_of(batch), int(spans.min()), int(spans.max()))
        self._has_created |= creates

    def note(self, columns: Columns, targets: Iterable[str], first: int, last: int) -> None:
        with self._lock:
            if (writes := self._writes.get(columns)) is None:
                self._since = self._since if self._writes else monotonic()
                writes = self._writes[columns] = _Writes(first, last)
            writes.first, writes.last = min(writes.first, first), max(writes.last, last)
            writes.targets.update(targets)

    def check(self, executor: Executor) -> PartialCast | None:
        """Looks up all that was written since the last check. Returns the error that the user must get."""
        with self._lock:
            unchecked, self._writes, self._has_created = self._writes, {}, False
        try:
            failures = self._find(executor, unchecked) if unchecked else {}
        except BaseException:
            for columns, writes in unchecked.items():
                self.note(columns, writes.targets, writes.first, writes.last)
            raise
        return PartialCast(summary(failures), code=WRONG_TYPE, failures=failures) if failures else None

    def _find(self, executor: Executor, unchecked: dict[Columns, _Writes]) -> dict[str, str]:
        """The reason for each series that may hold a value which the server has cast."""
        targets = list({target for writes in unchecked.values() for target in writes.targets})
        names = list({name for columns in unchecked for name, _ in columns})
        entries = self._schema.fetch(executor, targets, names)
        failures = {}
        for columns, writes in unchecked.items():
            changed = cache(partial(_changed, columns))  # Most devices share their series.
            for target in writes.targets:
                series = entries[target].series
                for name, sent in changed(series):
                    # If the series holds nothing at those times, it was made anew after the writes.
                    if has_value(executor, target, name, series.time, writes.first, writes.last):
                        failures[series_name(target, name, table=executor.database is not None)] = (
                            f"another client has made it {DataType(series.types[name]).name}, so the server"
                            f" may have cast the {sent.name} values that were written for the times"
                            f" {writes.first} to {writes.last}; write them to a series of their own type"
                        )
        return failures


def _changed(columns: Columns, series: Series) -> list[tuple[str, DataType]]:
    """The columns whose values these series would change."""
    return [
        (name, DataType.INT64 if sent == WIDE_INT64 else DataType(sent))
        for name, sent in columns
        if name in series.types and sent in _LOSSY.get(series.types[name], ())
    ]
