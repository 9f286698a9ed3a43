"""Remembers the types of existing series, because the server casts silently."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch, Column
from iotpool.data.names import is_plain
from iotpool.data.types import UNTYPED, DataType
from iotpool.errors import DataError
from iotpool.pool.process import after_fork
from iotpool.schema.introspect import describe_table, find_series, find_templates

MAX_TARGETS = 200_000
_LIFETIME = 60.0
# A large fleet's entries live longer, which keeps renewing them to a few percent of the time.
_LIFETIME_PER_TARGET = 0.01
# Only a series that another client has just made anew can differ from an entry this young.
_RECENT = 1.0
# The oldest server that this is tested on. 2.0.1 reads the name in an insert as a path.
_TAKES_ANY_TABLE_NAME = (2, 0, 12)

_TYPES = dict(DataType.__members__)
_Types = tuple[tuple[str, int], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    """What a device or table holds. Devices that are alike share one, so compare by identity."""

    types: Mapping[str, int] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    time: str = "time"


@dataclass(slots=True)
class Entry:
    series: Series
    expires: float
    checked_for_wide: float = -_RECENT
    aligned: bool | None = None  # known only once an old server has refused the other kind
    template: _Types = ()  # what a device template will make of the series that are still missing


@lru_cache(maxsize=256)
def _series(types: _Types) -> Series:
    return Series(dict(types))


def _codes(type_names: Iterable[tuple[str, str]]) -> list[tuple[str, int]]:
    return [(name, _TYPES[kind]) for name, kind in type_names if kind in _TYPES]


@lru_cache(maxsize=256)
def _series_of(type_names: tuple[tuple[str, str], ...]) -> Series:
    return _series(tuple(sorted(_codes(type_names))))


class SchemaCache:
    """A bounded cache by target: a canonical device path, or a table's name in lower case."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        self._templates: dict[str, _Types] = {}
        self._templates_expire = 0.0
        # Counts the calls of `clear`, so that a lookup which began before one is not kept after it.
        self._generation = 0
        self._renew_lock()
        after_fork(self, SchemaCache._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            self._generation += 1
            self.entries, self._templates_expire = {}, 0

    def forget(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            for target in targets_of(batch):
                if entry := self.entries.get(target):
                    entry.expires = 0

    def live(self, target: str) -> Entry | None:
        entry = self.entries.get(target)
        return entry if entry is not None and entry.expires > monotonic() else None

    def shared(self, targets: Sequence[str]) -> Series | None:
        """What these targets hold, if that is known to be the same and none has refused an alignment."""
        now = monotonic()
        found = {
            entry.series if entry and entry.expires > now and entry.aligned is None else None
            for entry in map(self.entries.get, targets)
        }
        return found.pop() if len(found) == 1 else None

    def table(self, caller: Executor, name: str) -> Series:
        """A table as it is now; empty if it is missing."""
        return self._fetch_table(caller, name).series

    def devices(self, caller: Executor, paths: Sequence[str], names: Sequence[str]) -> list[Series]:
        """Devices as they are now, with at least those of ``names`` that exist."""
        return [entry.series for entry in self._fetch_devices(caller, paths, names).values()]

    def entries_for(self, caller: Executor, batches: Sequence[Batch]) -> tuple[dict[str, Entry], bool]:
        """For each target an entry to trust with these values, and whether all were just fetched."""
        now = monotonic()
        entries: dict[str, Entry] = {}
        stale: dict[str, None] = {}
        names: dict[str, None] = {}
        wide: list[str] = []
        for batch in batches:
            targets = targets_of(batch)
            is_wide = any(map(Column.has_wide_integer, batch.columns))
            doubtful = self._doubtful(batch, targets, entries, now, is_wide)
            stale.update(dict.fromkeys(doubtful))
            names.update(dict.fromkeys(batch.names))
            wide += doubtful if is_wide else ()
        if stale and caller.database is None:
            entries.update(self._fetch_devices(caller, list(stale), list(names)))
        else:
            entries.update({table: self._fetch_table(caller, table) for table in stale})
        for target in wide:
            entries[target].checked_for_wide = monotonic()
        return entries, len(stale) == len(entries)

    def _doubtful(
        self, batch: Batch, targets: list[str], entries: dict[str, Entry], now: float, wide: bool
    ) -> list[str]:
        """Puts live entries into ``entries``, and returns the targets that must be asked about."""
        doubtful = []
        unknown: dict[Series, list[int]] = {}
        counts = None
        for run, target in enumerate(targets):
            entry = self.entries.get(target)
            if entry is None or entry.expires < now or (wide and entry.checked_for_wide + _RECENT < now):
                doubtful.append(target)
                continue
            entries[target] = entry
            if (indexes := unknown.get(entry.series)) is None:
                indexes = unknown[entry.series] = _unknown_columns(batch, entry.series)
            if indexes and len(targets) > 1:
                counts = batch.value_counts() if counts is None else counts
            if indexes and (counts is None or counts[run, indexes].any()):
                doubtful.append(target)
        return doubtful

    def learn(self, batches: Iterable[Batch]) -> None:
        """Note the series that a successful insert has just made."""
        for batch in batches:
            entries = list(map(self.entries.get, targets_of(batch)))
            # Another thread may change an entry meanwhile.
            olds = [entry.series if entry else None for entry in entries]
            unknown = {old: _unknown_columns(batch, old) for old in set(olds) if old}
            if not any(unknown.values()):
                continue
            if batch.devices.table is not None:
                self.forget([batch])  # asking is cheap, and also tells the order of the tags
                continue
            for entry, old, counts in zip(entries, olds, batch.value_counts().tolist(), strict=True):
                if entry and old and unknown[old]:
                    made = [index for index in unknown[old] if counts[index]]
                    new = [(batch.names[index], batch.columns[index].type) for index in made]
                    entry.series = _series((*old.types.items(), *new))

    def _fetch_table(self, caller: Executor, table: str) -> Entry:
        if caller.server.version < _TAKES_ANY_TABLE_NAME and not is_plain(table):
            raise DataError(
                f"an IoTDB this old can acknowledge and lose the rows of a table named {table!r};"
                " use only ASCII letters, digits and _"
            )
        generation = self._generation
        columns = describe_table(caller, table)
        types = _codes((name, kind) for name, kind, category in columns if category == "FIELD")
        tags = tuple(name for name, _, category in columns if category == "TAG")
        attributes = tuple(name for name, _, category in columns if category == "ATTRIBUTE")
        time = next((name for name, _, category in columns if category == "TIME"), "time")
        return self._store({table: Series(dict(types), tags, attributes, time)}, {}, generation)[table]

    def _fetch_devices(
        self, caller: Executor, paths: Sequence[str], names: Sequence[str]
    ) -> dict[str, Entry]:
        now, asked, generation = monotonic(), set(names), self._generation
        found = find_series(caller, paths, names) if names else {path: {} for path in paths}
        fetched, expiries = {}, {}
        for path, fields in found.items():
            fetched[path] = series = _series_of(tuple(fields.items()))
            # Rows that differ in their fields must not make each other's series unknown again.
            if (old := self.entries.get(path)) and old.expires > now:
                known = old.series.types.items()
                if others := [item for item in known if item[0] not in asked and item[0] not in fields]:
                    expiries[path] = old.expires
                    fetched[path] = _series(tuple(sorted([*series.types.items(), *others])))
        is_growing = any(not fields.keys() >= asked for fields in found.values())
        templates = self._known_templates(caller) if is_growing else self._templates
        entries = self._store(fetched, templates, generation)
        for path, expires in expiries.items():
            entries[path].expires = expires
        return entries

    def _known_templates(self, caller: Executor) -> dict[str, _Types]:
        if monotonic() > self._templates_expire:
            generation, found = self._generation, find_templates(caller)
            self._templates = {path: tuple(_codes(fields.items())) for path, fields in found.items()}
            with self._lock:
                if generation == self._generation:
                    self._templates_expire = monotonic() + (_RECENT if found else _LIFETIME)
        return self._templates

    def _store(
        self, fetched: Mapping[str, Series], templates: Mapping[str, _Types], generation: int
    ) -> dict[str, Entry]:
        with self._lock:
            if len(self.entries) + len(fetched) > MAX_TARGETS:
                self.entries = dict(list(self.entries.items())[len(self.entries) // 4 + len(fetched) :])
            expires = monotonic() + _LIFETIME + _LIFETIME_PER_TARGET * (len(self.entries) + len(fetched))
            stored = {target: Entry(series, expires) for target, series in fetched.items()}
            for target, entry in stored.items() if templates else ():
                entry.template = _template_over(target, templates)
            if generation != self._generation:
                return stored
            for target, entry in list(stored.items())[:MAX_TARGETS]:
                if old := self.entries.pop(target, None):
                    entry.aligned = old.aligned
                self.entries[target] = entry
        return stored


def targets_of(batch: Batch) -> list[str]:
    """A batch's table, or the device of each of its runs."""
    return batch.device_keys() if batch.devices.table is None else [batch.devices.table]


def _template_over(path: str, templates: Mapping[str, _Types]) -> _Types:
    while path and path not in templates:
        path = path.rpartition(".")[0]
    return templates.get(path, ())


def _unknown_columns(batch: Batch, series: Series) -> list[int]:
    if all(map(series.types.__contains__, batch.names)):
        return []
    return [
        index
        for index, name in enumerate(batch.names)
        if name not in series.types and batch.columns[index].type != UNTYPED
    ]
