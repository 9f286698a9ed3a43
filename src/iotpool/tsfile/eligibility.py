"""Finds whatever would make a load of TsFiles differ from inserts of the same rows."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.names import join_path, split_path, split_series, sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.schema.cache import SchemaCache, Series, targets_of
from iotpool.schema.introspect import families
from iotpool.schema.server_config import TICKS_A_MILLISECOND, ServerConfig
from iotpool.tsfile.encode import TIME_TYPE, Storage, has_value, stored_fields
from iotpool.tsfile.regions import among
from iotpool.tsfile.split import DeviceId, Tags, device_ids

ANSWERS_LAST = 60.0
"""The seconds for which an answer of the server is trusted."""
# The server's clock may be ahead of ours, and a load takes time.
_TTL_MARGIN_MS = 3_600_000
# Near the ends of 64 bits, the bounds of a time partition overflow.
_LATEST = 2**63 - 2**56
# Listing this many beyond those that are written costs less than asking for a few devices one by one.
_SPARE_SERIES = 20_000
_DEVICES_A_QUESTION = 1000

_EXACT_FOR_REALS = frozenset({"PLAIN", "GORILLA", "CHIMP", "SPRINTZ", "RLBE"})
# By the word in the names of the server's settings: the encoding in our files, and the types that it covers.
_KINDS = {
    "boolean": ("RLE", [DataType.BOOLEAN]),
    "int32": ("TS_2DIFF", [DataType.INT32, DataType.DATE]),
    "int64": ("TS_2DIFF", [DataType.INT64, DataType.TIMESTAMP]),
    "float": ("GORILLA", [DataType.FLOAT]),
    "double": ("GORILLA", [DataType.DOUBLE]),
    "text": ("PLAIN", [DataType.TEXT, DataType.STRING, DataType.BLOB]),
}


class Remedy(str):
    """A reason that only a privilege or the server's version gives. It says what to do."""


class Eligibility:
    """The checks before a load. They ask the server only what they must, and in the order of cost.

    What they learn of how series are kept goes into `storage`.
    """

    def __init__(self, executor: Executor, schema: SchemaCache, config: ServerConfig) -> None:
        self._executor, self._schema, self._config = executor, schema, config
        self._user = executor.settings.username
        self.storage = Storage()
        self._odd_fields: dict[str, dict[str, str]] = {}  # by device and field: why it cannot be loaded

    def reasons(self, batches: Sequence[Batch], tags: Tags, loaded_only: set[DeviceId]) -> Iterator[str]:
        """Why these batches cannot be loaded. The devices in ``loaded_only`` have had nothing but files."""
        existing, growing = self.targets(batches)
        yield from self._about_times(batches)
        if self._config.replicas > 1:
            yield from self._about_replicas(batches, tags, existing, loaded_only)
        yield from self._about_settings(bool(growing), bool(tags))
        if not tags:
            yield from self._about_devices(batches, existing, growing)

    def targets(self, batches: Sequence[Batch]) -> tuple[set[str], set[str]]:
        """The devices or tables that have series, and those that may get new ones."""
        existing, growing = set(), set()
        entries, empty = self._schema.entries, Series()
        for batch in batches:
            names = stored_fields(batch).keys()
            has_all: dict[Series, bool] = {}
            for target in targets_of(batch):
                series = entry.series if (entry := entries.get(target)) else empty
                if series.types:
                    existing.add(target)
                if series not in has_all:
                    has_tags = set(batch.devices.tag_names) <= set(series.tags)
                    has_all[series] = has_tags and names <= series.types.keys()
                if not has_all[series]:
                    growing.add(target)
        return existing, growing

    def _about_times(self, batches: Sequence[Batch]) -> Iterator[str]:
        ticks = TICKS_A_MILLISECOND[self._executor.server.precision]
        for batch in batches:
            spans = batch.spans()
            if max(-int(spans.min()), int(spans.max())) > _LATEST:
                yield "a time is too near the limits of 64 bits for a file"
            ages = time.time() * 1000 - spans[:, 0] / ticks + _TTL_MARGIN_MS
            if (table := batch.devices.table) is not None:
                if (ttl := self._config.table_lifetime(table)) is not None and ages.max() > ttl:
                    yield _expiring(table)
                continue
            for pattern, ttl in self._config.tree_lifetimes.items():
                old = batch.replace(runs=batch.runs[ages > ttl]).device_keys()
                yield from map(_expiring, _reached(pattern + ".*", old))

    def _about_replicas(
        self,
        batches: Sequence[Batch],
        tags: Tags,
        existing: set[str],
        loaded_only: set[DeviceId],
    ) -> Iterator[str]:
        """A file reaches all replicas at once, but an insert or a deletion reaches the others later."""
        lag = "the cluster has replicas, and one that lags could apply an earlier write after the file"
        for batch in batches:
            if batch.devices.attribute_names or makes_empty_series(batch) or has_blobs(batch):
                yield lag  # The earlier write would be our own pre-inserts.
            ids = device_ids(batch, tags)
            if (table := batch.devices.table) is None:
                paths = zip(batch.device_keys(), ids, strict=True)
                if any(path in existing and device not in loaded_only for path, device in paths):
                    yield lag
            elif table in existing:
                others = [device for device in ids if device not in loaded_only]
                if others and (not tags[table] or self._has_any(table, tags[table], others)):
                    yield lag

    def _has_any(self, table: str, tags: Sequence[str], devices: Sequence[DeviceId]) -> bool:
        stored = self._schema.table(self._executor, table).tags or tags
        for start in range(0, len(devices), _DEVICES_A_QUESTION):
            condition = among(stored, devices[start : start + _DEVICES_A_QUESTION])
            if self._config.ask(f"SHOW DEVICES FROM {sql_name(table)} WHERE {condition} LIMIT 1", stored[0]):
                return True
        return False

    def _about_settings(self, creates: bool, table_model: bool) -> Iterator[str]:
        """A table's columns follow these at each flush. A tree series keeps those of its first file."""
        settings = self._config.settings
        if creates and settings.get("enable_auto_create_schema") == "FALSE":
            yield "some series are missing, and the server has enable_auto_create_schema off"
        compressions = self.storage.compression_by_type
        compressions[TIME_TYPE] = settings.get("compressor", "LZ4")
        for word, (ours, kinds) in _KINDS.items():
            compressions.update(
                dict.fromkeys(kinds, settings.get(f"{word}_compressor", compressions[TIME_TYPE]))
            )
            theirs = settings.get(f"default_{word}_encoding", ours)
            rounds = ours == "GORILLA" and theirs not in _EXACT_FOR_REALS
            if theirs != ours and (rounds if table_model else creates):
                yield f"the server has default_{word}_encoding={theirs}, which a load would not apply"

    def _about_devices(
        self, batches: Sequence[Batch], existing: set[str], growing: set[str]
    ) -> Iterator[str]:
        paths = list(dict.fromkeys(path for batch in batches for path in batch.device_keys()))
        for name, pattern in self._config.triggers:
            for path in _reached(pattern, paths):
                yield f"the trigger {name} may watch {path}, and a load fires none"
        for prefix in self._config.template_paths if growing else ():
            for path in _reached(prefix + ".**", growing):
                yield f"{path} would take new series from a device template, which a load does not apply"
        aligned, width = self.storage.aligned, max(len(batch.names) for batch in batches)
        for pattern, family in families(path for path in paths if path not in aligned):
            if not self._list(pattern, family, 4 * len(family) * width + _SPARE_SERIES):
                for path in existing.intersection(family):
                    self._list(sql_path(path), [path], 2**31 - 1)
        for batch in batches:
            for path in batch.device_keys():
                if path in existing and path not in aligned:
                    yield Remedy(
                        f"the user may not read the schema of {path}, which must be checked before a load;"
                        f" GRANT READ_SCHEMA ON {join_path(split_path(path)[1:2])}.** TO USER {self._user}"
                    )
                for name, oddity in self._odd_fields.get(path, {}).items():
                    if name in batch.names:
                        yield f"the field {name!r} of {path} {oddity}"
                aligned.setdefault(path, batch.aligned)

    def _list(self, pattern: str, paths: Sequence[str], limit: int) -> bool:
        """Notes how the devices and series under a pattern are kept. False if there are too many to list."""
        devices = dict(self._config.ask(f"SHOW DEVICES {pattern} LIMIT {limit}", "Device", "IsAligned"))
        listed = []
        is_plain = set(self.storage.compression_by_type.values()) <= {"LZ4"}
        ours = [path for path in paths if path in devices]
        if is_plain and ours and all(map(self._is_ordinary, ours)) and len(devices) < limit:
            self.storage.aligned.update((path, devices[path] == "true") for path in ours)
            return True
        if ours and len(devices) < limit:
            columns = "Timeseries", "Alias", "DataType", "Encoding", "Compression", "Deadband", "ViewType"
            listed = self._config.ask(f"SHOW TIMESERIES {pattern}.* LIMIT {limit}", *columns)
        if limit in (len(devices), len(listed)):
            return False
        for series, alias, kind, encoding, compression, deadband, view_type in listed:
            if alias:
                path, _ = split_series(series)
                self._note_odd(f"{path}.{alias}", "is an alias, which a load does not resolve")
            if view_type != "BASE":
                self._note_odd(series, "is a view, which a load does not resolve")
            elif deadband or (kind in ("FLOAT", "DOUBLE") and encoding not in _EXACT_FOR_REALS):
                self._note_odd(series, f"is declared lossy ({deadband or encoding}), and a load is not")
            elif compression != "LZ4" or not is_plain:
                path, name = split_series(series)
                self.storage.compression_by_series.setdefault(path, {})[name] = compression
        if listed:
            self.storage.aligned.update((path, flag == "true") for path, flag in devices.items())
        return True

    def _is_ordinary(self, path: str) -> bool:
        """Whether the schema cache has just listed a device's series, and found nothing odd."""
        entry = self._schema.live(path)
        return entry is not None and entry.is_ordinary and time.monotonic() < entry.fetched + ANSWERS_LAST

    def _note_odd(self, series: str, reason: str) -> None:
        path, name = split_series(series)
        self._odd_fields.setdefault(path, {})[name] = reason


def makes_empty_series(batch: Batch) -> bool:
    """A tree file has no way to declare a series but to hold a value of it."""
    empty = {name for name, column in zip(batch.names, batch.columns, strict=True) if not has_value(column)}
    return batch.devices.table is None and not empty.isdisjoint(stored_fields(batch))


def has_blobs(batch: Batch) -> bool:
    return any(column.type == DataType.BLOB and has_value(column) for column in batch.columns)


def _expiring(target: str) -> str:
    return f"some rows of {target} are at or past its TTL, which a load does not report"


def _reached(pattern: str, devices: Iterable[str]) -> Iterator[str]:
    """The devices that a pattern of series may match, judging by its plain nodes before any other."""
    prefix = re.split("[*`]", pattern, maxsplit=1)[0].rpartition(".")[0] + "."
    return (path for path in devices if (path + ".").startswith(prefix))
