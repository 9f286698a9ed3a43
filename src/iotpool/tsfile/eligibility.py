"""Says why batches cannot, or should not, be loaded as TsFiles."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.schema.cache import SchemaCache, Series, targets_of
from iotpool.schema.server_config import TICKS_A_MILLISECOND, ServerConfig
from iotpool.tsfile.encode import stored_fields
from iotpool.tsfile.series import EXACT_FOR_REALS, TIGHT_COMPRESSORS, Survey

# Older servers may cast a file's values by force, although told not to.
OLDEST_SERVER = (2, 0, 12)
# The server's clock may be ahead of ours, and a load takes time.
_TTL_MARGIN_MS = 3_600_000
# Near the ends of 64 bits, the bounds of a time partition overflow.
_LATEST = 2**63 - 2**56
_OUR_ENCODINGS = {
    "default_boolean_encoding": "RLE",
    "default_int32_encoding": "TS_2DIFF",
    "default_int64_encoding": "TS_2DIFF",
    "default_float_encoding": "GORILLA",
    "default_double_encoding": "GORILLA",
    "default_text_encoding": "PLAIN",
}


class Policy:
    """Asks the server only what it must, and in the order of cost."""

    def __init__(self, executor: Executor, schema: SchemaCache, facts: ServerConfig) -> None:
        self._executor, self._schema, self._facts = executor, schema, facts
        self._table_model = executor.settings.database is not None
        self._survey = Survey(facts)

    def objection(self, batches: Sequence[Batch], must_gain: bool) -> str | None:
        return next(self._objections(batches, must_gain), None)

    def _objections(self, batches: Sequence[Batch], must_gain: bool) -> Iterator[str]:
        caller = self._executor
        if caller.server.version < OLDEST_SERVER:
            yield f"IoTDB before {'.'.join(map(str, OLDEST_SERVER))} may change values as it loads a file"
        if self._facts.replicas > 1:
            yield "the cluster has replicas, and one that lags could apply an earlier write after the file"
        yield from self._about_times(batches)
        existing, growing = self.known(batches)
        if growing or self._table_model:
            yield from self._about_settings(bool(growing), must_gain)
        if not self._table_model:
            yield from self._about_devices(batches, existing, growing, must_gain)

    def known(self, batches: Sequence[Batch]) -> tuple[set[str], set[str]]:
        """The targets that have series, and those that may get new ones."""
        existing, growing = set(), set()
        entries = self._schema.entries
        for batch in batches:
            names = stored_fields(batch).keys()
            is_whole: dict[Series, bool] = {}
            for target in targets_of(batch):
                series = entry.series if (entry := entries.get(target)) else Series()
                if series.types:
                    existing.add(target)
                if series not in is_whole:
                    is_whole[series] = names <= series.types.keys()
                if not is_whole[series]:
                    growing.add(target)
        return existing, growing

    def _about_times(self, batches: Sequence[Batch]) -> Iterator[str]:
        precision = self._executor.server.precision
        for batch in batches:
            spans = batch.spans()
            if max(-int(spans.min()), int(spans.max())) > _LATEST:
                yield "a time is too near the limits of 64 bits for a file"
            ages = time.time() * 1000 - spans[:, 0] / TICKS_A_MILLISECOND[precision] + _TTL_MARGIN_MS
            if (table := batch.devices.table) is not None:
                if (ttl := self._facts.table_lifetime(table)) is not None and ages.max() > ttl:
                    yield _expiring(table)
                continue
            for pattern, ttl in self._facts.tree_lifetimes.items():
                old = batch.replace(runs=batch.runs[ages > ttl]).device_keys()
                yield from map(_expiring, _reached(pattern + ".*", old))

    def _about_settings(self, creates: bool, must_gain: bool) -> Iterator[str]:
        """A table's columns follow these at each flush, and a tree series when it is made."""
        settings, tree = self._facts.settings, not self._table_model
        if creates and settings.get("enable_auto_create_schema") == "FALSE":
            yield "some series are missing, and the server has enable_auto_create_schema off"
        for name, value in settings.items():
            ours = "LZ4" if name.endswith("compressor") else _OUR_ENCODINGS.get(name, value)
            is_lossy = ours == "GORILLA" and value not in EXACT_FOR_REALS
            if value != ours and (tree or is_lossy or (must_gain and value in TIGHT_COMPRESSORS)):
                yield f"the server has {name}={value}, which a load would not apply"

    def _about_devices(
        self, batches: Sequence[Batch], existing: set[str], growing: set[str], must_gain: bool
    ) -> Iterator[str]:
        paths = list(dict.fromkeys(path for batch in batches for path in batch.device_keys()))
        for name, pattern in self._facts.triggers:
            for path in _reached(pattern, paths):
                yield f"the trigger {name} may watch {path}, and a load fires none"
        for prefix in self._facts.template_paths if growing else ():
            for path in _reached(prefix + ".**", growing):
                yield f"{path} would take new series from a device template, which a load does not apply"
        self._survey.extend(paths, existing, max(len(batch.names) for batch in batches))
        yield from filter(None, (self._survey.objection(batch, existing, must_gain) for batch in batches))
        self._survey.made(paths)


def _expiring(target: str) -> str:
    return f"some rows of {target} are at or past its TTL, which a load does not report"


def _reached(pattern: str, devices: Iterable[str]) -> Iterator[str]:
    """The devices that a pattern of series may match, judging by its plain nodes before any other."""
    prefix = re.split("[*`]", pattern, maxsplit=1)[0].rpartition(".")[0] + "."
    return (path for path in devices if (path + ".").startswith(prefix))
