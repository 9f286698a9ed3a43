"""Arbitrary frames, and twin targets of which one gets them as tablets and the other as TsFiles."""

import itertools
import math

import numpy as np
import pyarrow as pa

from iotpool import DataType
from iotpool.data.names import backquote, sql_name
from iotpool.schema.server_config import Partitions
from iotpool.tsfile.encode import Encoder, Storage
from iotpool.tsfile.split import DeviceRows, group_by

WEEK = 604_800_000
START = 2818 * WEEK  # the first millisecond of a time partition, in 2024

# UTF-16 sorts the last two the other way round than UTF-8 does.
WORDS = ["a", "a.b", "12", "é`x", "Z z", "\uff5e", "\U0001f600"]
FIELDS = dict(
    zip(["on", "n", "12", "f.x", "\uff5e", "\U0001f600", "at", "día", "raw", "s`"], DataType, strict=True)
)


def random_values(random, kind, rows):
    """Constant, smooth or wild, with the type's extremes among the wild ones."""
    style = random.integers(3)
    if kind == DataType.BOOLEAN:
        return pa.array(random.random(rows) < [1, 0.99, 0.5][style])
    if kind in (DataType.TEXT, DataType.STRING, DataType.BLOB):
        words = [["ok"], ["", *WORDS], [word * int(random.integers(40)) for word in WORDS]][style]
        texts = pa.array(words).take(random.integers(len(words), size=rows))
        return texts.cast(pa.binary()) if kind == DataType.BLOB else texts
    if kind == DataType.DATE:
        return pa.array(
            random.integers(-354_000, [-353_999, 20_000, 2_900_000][style], rows, np.int32), pa.date32()
        )
    dtype = {"INT32": np.int32, "FLOAT": np.float32, "DOUBLE": np.float64}.get(kind.name, np.int64)
    if style < 2:
        values = (style * random.normal(0, 30, rows).cumsum() + 7).round(2).astype(dtype)
    elif np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        values = random.integers(limits.min, limits.max, rows, dtype)
        values[random.integers(rows, size=2)] = limits.min, limits.max
    else:
        values = (random.normal(0, 1, rows) * 10.0 ** random.integers(-30, 30, rows)).astype(dtype)
        values[random.integers(rows, size=3)] = np.inf, np.finfo(dtype).smallest_subnormal, -0.0
    return pa.array(values)


def random_frame(random, devices, rows, *, turn=0, slots=1000, span=2 * WEEK):
    """Shuffled rows, of any of `FIELDS`, with any share of nulls, at some of ``slots`` times.

    Any two of five turns share times, but no three. Where the newest of three versions of a row has a
    null, IoTDB may show the oldest value, whichever way the rows came.
    """
    pairs = [number for number, pair in enumerate(itertools.combinations(range(5), 2)) if turn in pair]
    allowed = np.flatnonzero(np.isin(np.arange(slots * len(devices)) % 10, pairs))
    picked = random.choice(allowed, rows, replace=False)
    columns = {"time": START - WEEK // 20 + picked % slots * (span // slots)}
    for index, tag in enumerate(["site", "unit"]):
        columns[tag] = pa.array([device[index] for device in devices], pa.string()).take(picked // slots)
    for name, kind in FIELDS.items():
        if random.random() < 0.85:
            kept = pa.array(np.arange(rows), mask=random.random(rows) < random.choice([0, 0, 0.1, 0.99, 1]))
            columns[name] = random_values(random, kind, rows).take(kept)
    return pa.table(columns)


def readings(rows, *, start=START, step=10, **columns):
    return pa.table({"time": start + step * np.arange(rows), **(columns or {"v": np.arange(rows) + 0.12345})})


def files_of(batches):
    """The files of batches, each as its parts, for a server with one region and the default settings."""
    tags = {batch.devices.table: batch.devices.tag_names for batch in batches if batch.devices.table}
    rows = DeviceRows(batches, tags, dict.fromkeys(tags, "time"))
    pieces, partitions = rows.by_partition(rows.pieces, Partitions(0, WEEK))
    waiting = group_by(pieces, partitions, np.zeros_like(partitions))[::-1]
    return (parts for _, parts in Encoder(rows, Partitions(0, WEEK), Storage()).files(waiting))


class Twins:
    def __init__(self, pool, target):
        self.pool, self.is_table = pool, not target.startswith("root.")
        self.targets = {"tablets": target + "a", "tsfile": target + "b"}

    def write(self, frame, *, both_as_tablets=False, **options):
        types = {name: kind for name, kind in FIELDS.items() if name in frame.column_names}
        options = {"time": "time", "tags": ["site", "unit"], "types": types, **options}
        reports = [
            self.pool.write_frame(frame, target, method="tablets" if both_as_tablets else method, **options)
            for method, target in self.targets.items()
        ]
        assert (reports[0].rows, reports[0].points) == (reports[1].rows, reports[1].points)
        if both_as_tablets and self.is_table:
            self.pool.execute("CLEAR QUERY CACHE")

    def fill_last_cache(self):
        """Only for the loads. After last_by() and an insert, IoTDB 2.0.12 leaves devices out of last()."""
        for question in self.questions():
            if "last" in question:
                self._ask(question, self.targets["tsfile"])

    def compare(self, questions=None):
        """Asserts that every question has one answer for both, and returns how many cells were compared."""
        cells = 0
        for question in questions or self.questions():
            expected, found = (self._ask(question, target) for target in self.targets.values())
            assert len(found) == len(expected), question
            for ours, theirs in zip(found, expected, strict=True):
                same = map(_same_sum if "sum(" in question else _same, ours, theirs)
                assert ours == theirs or all(same), f"{question}: {ours} != {theirs}"
            cells += sum(map(len, expected))
        return cells

    def questions(self):
        fields = self._fields()
        numbers = [name for name, kind in fields.items() if kind in ("INT32", "INT64", "FLOAT", "DOUBLE")]
        strings = [name for name, kind in fields.items() if kind == "STRING"]
        ordered = numbers + strings + [name for name, kind in fields.items() if kind in ("DATE", "TIMESTAMP")]
        filters = [
            f"time > {START + WEEK // 3} and time < {START + 3 * WEEK // 2}",
            *(f"{name} {test}" for name in numbers for test in ("> 7", "< -100")),
            *(f"{name} {test}" for name in strings for test in ("> '\uff5e'", "= ''")),
        ]

        def each(functions, names):
            return ", ".join(f"{function}({name})" for function in functions for name in names)

        if self.is_table:
            source, grouped, columns = "from TARGET", " group by site, unit", ", ".join(fields)
            aggregates = [each(["count", "first", "last"], fields), each(["min", "max"], ordered)]
            yield "describe TARGET"
            yield "show devices from TARGET"
            yield f"select site, unit, count(*) {source}{grouped}"
            yield f"select site, unit, {each(['last'], fields)} {source}{grouped}"
            by_time = ", ".join(f"last_by({name}, time)" for name in fields)
            yield f"select site, unit, last(time), {by_time} {source}{grouped}"
            scan, aggregate, scan_end = f"select time, site, unit, {columns}", "select site, unit,", ""
        else:
            source, grouped, scan_end = "from TARGET.*.*", " align by device", " align by device"
            functions = ["count", "first_value", "last_value", "min_time", "max_time"]
            aggregates = [each(functions, fields), each(["min_value", "max_value"], ordered)]
            yield "show timeseries TARGET.**"
            yield "show devices TARGET.**"
            yield f"select last * {source}"
            scan, aggregate = f"select {', '.join(fields)}", "select"
        for where in ["", *(f" where {condition}" for condition in filters)]:
            yield f"{scan} {source}{where}{scan_end}"
        for selected in filter(None, [*aggregates, each(["sum"], numbers)]):
            for where in ("", f" where {filters[0]}"):
                yield f"{aggregate} {selected} {source}{where}{grouped}"

    def _fields(self):
        target = self.targets["tablets"]
        if self.is_table:
            described = self.pool.query(f"describe {target}")
            return {sql_name(name): kind for name, kind, category in described if category == "FIELD"}
        listed = list(self.pool.query(f"show timeseries {target}.**"))
        return {
            backquote(name): kind.name
            for name, kind in FIELDS.items()
            if any(row[0].endswith((f".{name}", f".{backquote(name)}")) for row in listed)
        }

    def _ask(self, question, target):
        rows = self.pool.query(question.replace("TARGET", target)).rows(ticks=True)
        plain = [[cell.replace(target, "") if type(cell) is str else cell for cell in row] for row in rows]
        return sorted(plain, key=repr)


def _same(ours, theirs):
    return ours == theirs or (ours != ours and theirs != theirs)


def _same_sum(ours, theirs):
    """Sums are rounded in another order."""
    both_real = isinstance(ours, float) and isinstance(theirs, float)
    return _same(ours, theirs) or (both_real and math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-6))
