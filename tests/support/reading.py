"""Runs the importer's reading side with no server, and gathers what it would store."""

import datetime
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field

from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.importer.describe import describe
from iotpool.importer.folder import Folder
from iotpool.importer.inputs import find_files
from iotpool.importer.options import Options
from iotpool.importer.rejects import Rejects
from iotpool.importer.roles import ServerFacts

TARGET = "root.plant.d"


@dataclass
class Outcome:
    """Series of `TARGET` go by their name, and others by (device, name)."""

    points: dict = field(default_factory=lambda: defaultdict(dict))
    types: dict = field(default_factory=dict)
    stored_rows: int = 0
    skipped: Counter = field(default_factory=Counter)
    rejected: int = 0
    rejects: list = field(default_factory=list)
    rejects_files: list = field(default_factory=list)
    description: str = ""
    failed: list = field(default_factory=list)
    steps: int = 0

    def __getitem__(self, series):
        return list(self.points[series].values())

    @property
    def times(self):
        return list(dict.fromkeys(time for points in self.points.values() for time in points))

    @property
    def rejected_lines(self):
        return [reject.line for reject in self.rejects]


def read_files(*paths, target=TARGET, zone="UTC", precision="ms", existing=None, table=False, **given):
    """``existing`` gives, for each device, the type names of its series."""
    options = Options.parse(target=target, zone=zone, **given)
    known = {
        device: {name: DataType[kind] for name, kind in types.items()}
        for device, types in (existing or {}).items()
    }
    facts = ServerFacts(
        TimeConverter(precision, zone, options.time_unit),
        table,
        lookup=lambda devices, _: [known.get(device, {}) for device in devices],
    )
    outcome = Outcome()
    with ExitStack() as stack:
        files = find_files(map(str, paths), options, stack)
        rejects = Rejects(options, files)
        folder = Folder(files, options, facts, stack)
        reading, outcome.failed = folder.reading, folder.failed
        outcome.steps = len(reading.sizes)
        outcome.description = "\n".join(describe(reading.plan))
        for step in reading.steps():
            for batch in step.batches:
                _gather(batch, outcome)
            rejects.add(step)
            outcome.stored_rows += step.stored_rows
            outcome.skipped += step.skipped
    outcome.rejected, outcome.rejects, outcome.rejects_files = rejects.count, rejects.first, rejects.paths
    outcome.points = dict(outcome.points)
    return outcome


def _gather(batch, outcome):
    """In a table, a device is the table's name followed by the values of its tags."""
    table = batch.devices.table
    keys = [
        key
        for key, (_, start, stop) in zip(batch.device_keys(), batch.runs, strict=True)
        for _ in range(start, stop)
    ]
    for row, key in sorted(zip(batch.row_numbers().tolist(), keys, strict=True)):
        device = key if table is None else (table, *key) if key else table
        for name, column in zip(batch.names, batch.columns, strict=True):
            if (value := column.value(row)) is not None:
                series = name if device == TARGET else (device, name)
                outcome.points[series][int(batch.times[row])] = _as_python(value, column.type)
                outcome.types[series] = batch.types[name].name


def _as_python(value, kind):
    """Timestamps are taken to be in milliseconds."""
    if kind == DataType.DATE:
        return datetime.date(value // 10000, value // 100 % 100, value % 100)
    if kind == DataType.TIMESTAMP:
        return datetime.datetime.fromtimestamp(0, datetime.UTC) + datetime.timedelta(milliseconds=value)
    return value
