"""The data that the benchmarks write, from fixed seeds."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benches.harness import sized

START = 1_704_330_000_000  # in ms, an hour into one of the server's week-long time partitions
DAY = 86_400_000
MODELS = ["tree", "table"]


@dataclass(frozen=True, eq=False)
class Work:
    """Rows to write: ``table`` has the column ``time``, then the tags, then the fields."""

    name: str
    model: str
    table: pa.Table = field(repr=False)
    tags: tuple[str, ...] = ()
    link: dict = field(default_factory=dict)  # options of the proxy between client and server
    list_rows: int = 0  # If rows arrive one by one: how many of them a list holds.
    aligned: bool = True
    new_series: bool = False  # creating them is part of the work

    @property
    def rows(self):
        return self.table.num_rows

    @property
    def fields(self):
        return self.table.column_names[1 + len(self.tags) :]

    @cached_property
    def points(self):
        return sum(self.rows - self.table[name].null_count for name in self.fields)

    @property
    def title(self):
        return f"{self.name}, {self.model}, {self.rows:,} row{'s' * (self.rows != 1)}"

    @cached_property
    def times(self):
        return self.table["time"].cast(pa.int64()).to_numpy()

    @cached_property
    def frame(self):
        """As pandas would have read it: NaN for null."""
        return self.table.to_pandas()

    @cached_property
    def devices(self):
        """The tag values of each device, and each row's index among them."""
        if not self.tags:
            return [()], np.zeros(self.rows, np.int32)
        joined = pc.binary_join_element_wise(*self.table.select(self.tags).columns, ".")
        encoded = joined.combine_chunks().dictionary_encode()
        return [tuple(key.split(".")) for key in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()

    @cached_property
    def records(self):
        """``(index of the device, time, values)`` for each row, as Python objects."""
        values = zip(*(self.table[name].to_pylist() for name in self.fields), strict=True)
        return list(zip(self.devices[1].tolist(), self.times.tolist(), values, strict=True))

    @cached_property
    def dicts(self):
        """`records`, with the values by name."""
        names = self.fields
        return [
            (device, time, dict(zip(names, values, strict=True))) for device, time, values in self.records
        ]

    def named(self, name, **changes):
        return replace(self, name=name, **changes)

    def head(self, rows):
        return replace(self, table=self.table.slice(0, rows))

    def primer(self):
        """A full row for each device, from just before `START`."""
        keys = self.devices[0]
        tags = {name: [key[position] for key in keys] for position, name in enumerate(self.tags)}
        fields = {name: pa.repeat(1, len(keys)).cast(self.table[name].type) for name in self.fields}
        return replace(self, table=_table(np.full(len(keys), START - 1), tags, fields), link={})


def _table(times, tags, fields):
    return pa.table({"time": pa.array(times, pa.timestamp("ms", "UTC")), **tags, **fields})


def _drifting(random, rows, columns=10, *, null=0.0):
    """Sensor readings: random walks with three decimals."""
    walks = random.normal(0, 0.05, (columns, rows)).cumsum(axis=1) + random.uniform(20, 900, (columns, 1))
    return {
        f"s{number}": pa.array(walk, mask=random.random(rows) < null if null else None)
        for number, walk in enumerate(walks.round(3))
    }


def _interleaved(rows, devices, step=1000):
    """Times and tags of devices that each report every ``step`` milliseconds."""
    report, device = np.divmod(np.arange(rows), devices)
    sites = pa.array([f"site{number // 50}" for number in range(devices)])
    units = pa.array([f"unit{number % 50}" for number in range(devices)])
    return START + report * step, {"site": sites.take(device), "unit": units.take(device)}


def _numeric(random, rows, *, step=100, **options):
    return START + np.arange(rows) * step, {}, _drifting(random, rows, **options)


def _plant(random, rows, *, devices, step):
    """Seven readings with some nulls, a counter, a flag and a state."""
    states = pa.array(["running", "idle", "starting", "maintenance", "fault"])
    fields = _drifting(random, rows, 7, null=0.05) | {
        "cycles": random.integers(0, 3, rows).cumsum(),
        "running": random.random(rows) < 0.9,
        "state": states.take(random.choice(5, rows, p=[0.8, 0.1, 0.05, 0.03, 0.02])),
    }
    return *_interleaved(rows, min(sized(devices, 20), devices, max(1, rows // 2)), step), fields


def _records(random, rows, devices=100):
    return *_interleaved(rows, sized(devices, min(devices, 200))), _drifting(random, rows)


def _many_devices(random, rows):
    return *_interleaved(rows, rows // 2), _drifting(random, rows, 1)


def _long_text(random, rows):
    words = np.array(
        ["pump", "pressure", "above", "limit", "valve", "closed", "retry", "sensor", "température"]
    )
    notes = pa.array([" ".join(random.choice(words, 300)) for _ in range(500)])
    times, tags, fields = _numeric(random, rows, columns=1)
    return times, tags, fields | {"note": notes.take(random.integers(0, len(notes), rows))}


def _shuffled(random, rows):
    times, tags, fields = _numeric(random, rows)
    return random.permutation(times), tags, fields


def _months_apart(random, rows):
    times, tags, fields = _numeric(random, rows)
    return times + np.arange(rows) * 12 // rows * 61 * DAY, tags, fields


def _shape(devices, rows_each, seconds):
    return partial(_plant, devices=devices, step=seconds * 1000), devices * rows_each, 1000, {}


_fleet = partial(_plant, devices=1000, step=1000)

# Name: generator, rows, rows of a tiny run, and what else `Work` is told.
_WORKS = {
    "fleet": _shape(1000, 1000, 1),
    "trucks": _shape(4000, 250, 10),
    "scada": _shape(20, 52_560, 600),
    "meters": _shape(500, 2160, 3600),
    "decade": _shape(1, 525_600, 600),
    "numeric": (_numeric, 1_000_000, 1000, {}),
    "records": (_records, 1_000_000, 1000, {"list_rows": 10_000}),
    "records of 10000 devices": (partial(_records, devices=10_000), 1_000_000, 1000, {"list_rows": 10_000}),
    "5000 columns": (lambda *args: _numeric(*args, columns=sized(5000, 200)), 200, 20, {}),
    "20000 devices": (_many_devices, 40_000, 200, {"new_series": True}),
    "90% null": (lambda *args: _numeric(*args, null=0.9), 300_000, 1000, {}),
    "long text": (_long_text, 10_000, 100, {}),
    "shuffled": (_shuffled, 100_000, 1000, {}),
    "months apart": (_months_apart, 100_000, 1000, {}),
    "36 ms": (_fleet, 110_000, 1000, {"link": {"round_trip": 0.036}}),
    "10 Mbit": (_numeric, 8000, 1000, {"link": {"bits_per_second": 10_000_000}}),
}
SHAPES, ODD_SHAPES = list(_WORKS)[:5], list(_WORKS)[8:]


def get(name, model="tree", rows=None):
    """A work at its full size, or with ``rows`` rows. A tiny run has fewer."""
    _, full_rows, tiny_rows, _ = _WORKS[name]
    rows = rows or full_rows
    return _make(name, model, sized(rows, min(rows, tiny_rows)))


@lru_cache(maxsize=1)
def _make(name, model, rows):
    generate, _, _, options = _WORKS[name]
    times, tags, fields = generate(np.random.default_rng(2024), rows)
    return Work(name, model, _table(times, tags, fields), tuple(tags), **options)
