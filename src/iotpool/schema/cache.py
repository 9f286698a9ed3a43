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
from iotpool.protocol import versions
from iotpool.schema.introspect import describe_table, find_series, find_templates

MAX_TARGETS = 200_000
# Only a series that another client has just made anew can differ from an entry this young.
_RECENT = 1.0

_Types = tuple[tuple[str, int], ...]


def lifetime(targets: int) -> float:
    """The seconds for which a lookup holds. It grows with a fleet, so that renewing takes a few percent."""
    return 60.0 + 0.01 * targets


@dataclass(frozen=True, slots=True, eq=False)
class Series:
    """The series of a device, or the columns of a table. Devices that are alike share one object."""

    types: Mapping[str, int] = field(default_factory=dict)
    tags: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    time: str = "time"


@dataclass(slots=True)
class Entry:
    """What the cache knows of one device or table."""

    series: Series
    fetched: float
    expires: float
    checked_for_wide: float = -_RECENT  # when it was last looked up for an integer that a DOUBLE would round
    aligned: bool | None = None  # known only once an old server has refused the other kind
    is_ordinary: bool = False  # as `find_series` found it, which spares a load a listing of its own
    template: _Types = ()  # what a device template will make of the series that are still missing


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
        """The series of these targets, if known to be the same and none has refused an alignment."""
        now = monotonic()
        found = {
            entry.series if entry and entry.expires > now and entry.aligned is None else None
            for entry in map(self.entries.get, targets)
        }
        return found.pop() if len(found) == 1 else None

    def table(self, executor: Executor, name: str, *, max_age: float = 0) -> Series:
        """A table as it is now, or was at most so many seconds ago. Empty if it is missing."""
        if (entry := self.live(name)) and monotonic() < entry.fetched + max_age:
            return entry.series
        return self._fetch_table(executor, name).series

    def devices(self, executor: Executor, paths: Sequence[str], names: Sequence[str]) -> list[Series]:
        """Devices as they are now, with at least those of ``names`` that exist."""
        return [entry.series for entry in self._fetch_devices(executor, paths, names).values()]

    def fetch(self, executor: Executor, targets: Sequence[str], names: Sequence[str]) -> dict[str, Entry]:
        """Tables or devices as they are now."""
        if executor.database is None:
            return self._fetch_devices(executor, targets, names) if targets else {}
        return {table: self._fetch_table(executor, table) for table in targets}

    def entries_for(self, executor: Executor, batches: Sequence[Batch]) -> tuple[dict[str, Entry], bool]:
        """For each target an entry to trust with these values, and whether all were just fetched."""
        entries: dict[str, Entry] = {}
        doubtful: list[str] = []
        wide: list[str] = []
        for batch in batches:
            is_wide = any(map(Column.has_wide_integer, batch.columns))
            targets = self._sort_out(batch, is_wide, entries)
            doubtful += targets
            wide += targets if is_wide else ()
        names = dict.fromkeys(name for batch in batches for name in batch.names)
        fetched = self.fetch(executor, list(dict.fromkeys(doubtful)), list(names))
        for target in wide:
            fetched[target].checked_for_wide = monotonic()
        return entries | fetched, entries.keys() <= fetched.keys()

    def _sort_out(self, batch: Batch, is_wide: bool, trusted: dict[str, Entry]) -> list[str]:
        """Puts the entries that serve this batch into ``trusted``, and returns its other targets."""
        now, targets, doubtful = monotonic(), targets_of(batch), []
        unknown: dict[Series, list[int]] = {}
        counts = None
        for run, target in enumerate(targets):
            entry = self.entries.get(target)
            if entry is None or entry.expires < now or (is_wide and entry.checked_for_wide + _RECENT < now):
                doubtful.append(target)
                continue
            trusted[target] = entry
            if (indexes := unknown.get(entry.series)) is None:
                indexes = unknown[entry.series] = _unknown_columns(batch, entry.series)
            # In a fleet, a column that a device lacks matters only if the device has a value in it.
            if indexes and len(targets) > 1 and counts is None:
                counts = batch.value_counts()
            if indexes and (counts is None or counts[run, indexes].any()):
                doubtful.append(target)
        return doubtful

    def learn(self, batches: Iterable[Batch]) -> bool:
        """Notes the series that a successful insert has made. Returns whether it may have made any."""
        has_made = False
        for batch in batches:
            entries = list(map(self.entries.get, targets_of(batch)))
            # Another thread may change an entry meanwhile.
            olds = [entry.series if entry else None for entry in entries]
            unknown = {old: _unknown_columns(batch, old) for old in set(olds) if old}
            has_made |= None in olds
            if not any(unknown.values()):
                continue
            if batch.devices.table is not None:
                self.forget([batch])  # Asking is cheap, and also tells the order of the tags.
                has_made = True
                continue
            for entry, old, counts in zip(entries, olds, batch.value_counts().tolist(), strict=True):
                if entry and old and (made := [index for index in unknown[old] if counts[index]]):
                    new = [(batch.names[index], batch.columns[index].type) for index in made]
                    entry.series, has_made = _shared_series((*old.types.items(), *new)), True
        return has_made

    def _fetch_table(self, executor: Executor, table: str) -> Entry:
        if not (is_plain(table) or executor.server.has(versions.ANY_TABLE_NAME)):
            raise DataError(
                f"an IoTDB this old can acknowledge and lose the rows of a table named {table!r};"
                " use only ASCII letters, digits and _"
            )
        generation = self._generation
        columns = describe_table(executor, table)

        def names(wanted: str) -> tuple[str, ...]:
            return tuple(name for name, _, category in columns if category == wanted)

        types = _codes((name, kind) for name, kind, category in columns if category == "FIELD")
        series = Series(dict(types), names("TAG"), names("ATTRIBUTE"), *names("TIME"))
        return self._store({table: series}, {}, generation)[table]

    def _fetch_devices(
        self, executor: Executor, paths: Sequence[str], names: Sequence[str]
    ) -> dict[str, Entry]:
        now, asked, generation = monotonic(), set(names), self._generation
        ordinary: set[str] = set()
        found = find_series(executor, paths, names, ordinary) if names else {path: {} for path in paths}
        fetched, expiries = {}, {}
        for path, fields in found.items():
            fetched[path] = series = _series_by_type_names(tuple(fields.items()))
            # Rows that differ in their fields must not make each other's series unknown again.
            if (old := self.entries.get(path)) and old.expires > now:
                known = old.series.types.items()
                if others := [item for item in known if item[0] not in asked and item[0] not in fields]:
                    expiries[path] = old.expires
                    fetched[path] = _shared_series(tuple(sorted([*series.types.items(), *others])))
        if any(not fields.keys() >= asked for fields in found.values()):
            self._renew_templates(executor)
        entries = self._store(fetched, self._templates, generation)
        for path, expires in expiries.items():
            entries[path].expires = expires
        for path in ordinary:
            entries[path].is_ordinary = True
        return entries

    def _renew_templates(self, executor: Executor) -> None:
        if monotonic() > self._templates_expire:
            generation, found = self._generation, find_templates(executor)
            self._templates = {path: _codes(fields.items()) for path, fields in found.items()}
            with self._lock:
                if generation == self._generation:
                    self._templates_expire = monotonic() + (_RECENT if found else lifetime(0))

    def _store(
        self, fetched: Mapping[str, Series], templates: Mapping[str, _Types], generation: int
    ) -> dict[str, Entry]:
        with self._lock:
            if len(self.entries) + len(fetched) > MAX_TARGETS:  # The oldest quarter goes.
                self.entries = dict(list(self.entries.items())[len(self.entries) // 4 + len(fetched) :])
            now = monotonic()
            expires = now + lifetime(len(self.entries) + len(fetched))
            stored = {target: Entry(series, now, expires) for target, series in fetched.items()}
            for target, entry in stored.items() if templates else ():
                entry.template = _template_over(target, templates)
            if generation == self._generation:
                for target, entry in list(stored.items())[:MAX_TARGETS]:
                    if old := self.entries.pop(target, None):
                        entry.aligned = old.aligned
                    self.entries[target] = entry
        return stored


def targets_of(batch: Batch) -> list[str]:
    """A batch's table, or the device of each of its runs."""
    return batch.device_keys() if batch.devices.table is None else [batch.devices.table]


def _codes(type_names: Iterable[tuple[str, str]]) -> _Types:
    return tuple((name, DataType[kind]) for name, kind in type_names if kind in DataType.__members__)


@lru_cache(maxsize=256)
def _shared_series(types: _Types) -> Series:
    return Series(dict(types))


@lru_cache(maxsize=256)
def _series_by_type_names(type_names: tuple[tuple[str, str], ...]) -> Series:
    return _shared_series(tuple(sorted(_codes(type_names))))


def _template_over(path: str, templates: Mapping[str, _Types]) -> _Types:
    while path and path not in templates:
        path = path.rpartition(".")[0]
    return templates.get(path, ())


def _unknown_columns(batch: Batch, series: Series) -> list[int]:
    """The indexes of the typed columns that have no series."""
    return [
        index
        for index, name in enumerate(batch.names)
        if name not in series.types and batch.columns[index].type != UNTYPED
    ]
