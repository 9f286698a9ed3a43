"""Finds existing tree devices and series that a load would treat otherwise than an insert."""

from collections.abc import Collection, Iterable

from iotpool.data.batch import Batch
from iotpool.data.names import split_path, split_series, sql_path
from iotpool.schema.introspect import families
from iotpool.schema.server_config import ServerConfig

_REAL_TYPES = ("FLOAT", "DOUBLE")
EXACT_FOR_REALS = frozenset({"PLAIN", "GORILLA", "CHIMP", "SPRINTZ", "RLBE"})
TIGHT_COMPRESSORS = frozenset({"GZIP", "LZMA2", "ZSTD"})

# Listing this many beyond those that are written costs less than asking for a few devices one by one.
_SPARE_SERIES = 20_000
_COLUMNS = "Timeseries", "Alias", "DataType", "Encoding", "Compression", "Deadband", "ViewType"


class Survey:
    """Lists whole families of devices, and each only once."""

    def __init__(self, facts: ServerConfig) -> None:
        self._facts = facts
        self._patterns: set[str] = set()
        self._aligned: dict[str, bool] = {}
        self._oddities: dict[str, dict[str, str]] = {}
        self._tight: dict[str, dict[str, str]] = {}

    def extend(self, paths: Iterable[str], existing: Collection[str], width: int) -> None:
        """Covers these devices, of about ``width`` series. Those in ``existing`` are known to have some."""
        for pattern, family in families(path for path in paths if path not in self._aligned):
            if pattern in self._patterns and not any(path in existing for path in family):
                continue
            limit = "" if len(family) == 1 else f"LIMIT {4 * len(family) * width + _SPARE_SERIES}"
            if self._list(pattern, limit):
                self._patterns.add(pattern)
            else:
                for path in family:
                    if path in existing:
                        self._list(sql_path(path), "")

    def objection(self, batch: Batch, existing: Collection[str], must_gain: bool) -> str | None:
        for path in batch.device_keys():
            aligned = self._aligned.get(path)
            if aligned is None and path in existing:
                return f"the user may not read the schema of {path}, which must be checked before a load"
            if not (batch.aligned if aligned is None else aligned):
                return f"the device {path} is not aligned"
            for reasons in (self._oddities, self._tight) if must_gain else (self._oddities,):
                if path in reasons and (name := next(filter(reasons[path].get, batch.names), None)):
                    return f"the field {name!r} of {path} {reasons[path][name]}"
        return None

    def _list(self, pattern: str, limit: str) -> bool:
        """False if there are too many."""
        listed = self._facts.ask(f"SHOW TIMESERIES {pattern}.* {limit}", *_COLUMNS)
        if limit == f"LIMIT {len(listed)}":
            return False
        for series, alias, kind, encoding, compression, deadband, view_type in listed:
            if alias:
                self._note(self._oddities, series, "is an alias, which a load does not resolve", alias)
            if view_type != "BASE":
                self._note(self._oddities, series, "is a view, which a load does not resolve")
            elif deadband or (kind in _REAL_TYPES and encoding not in EXACT_FOR_REALS):
                self._note(
                    self._oddities, series, f"is declared lossy ({deadband or encoding}); a load is not"
                )
            elif compression in TIGHT_COMPRESSORS:
                self._note(self._tight, series, f"is compressed with {compression}, and would take more disk")
        devices = self._facts.ask(f"SHOW DEVICES {pattern}", "Device", "IsAligned") if listed else []
        self._aligned.update((path, aligned == "true") for path, aligned in devices)
        return True

    @staticmethod
    def _note(reasons: dict[str, dict[str, str]], series: str, reason: str, alias: str | None = None) -> None:
        path, name = split_series(series)
        reasons.setdefault(path, {})[split_path(alias)[0] if alias else name] = reason

    def made(self, paths: Iterable[str]) -> None:
        """Notes devices that are about to be loaded: new ones will be aligned, with plain series."""
        for path in paths:
            self._aligned.setdefault(path, True)
