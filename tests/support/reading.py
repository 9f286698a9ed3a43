"""Runs the importer's reading side with no server, and gathers what it would store."""

from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

from iotpool.data.names import split_series
from iotpool.data.time import TimeConverter
from iotpool.data.types import DataType
from iotpool.importer.converting import DEVICE, NAME, TIME, VALUE
from iotpool.importer.describe import describe
from iotpool.importer.inputs import find_inputs
from iotpool.importer.options import Options
from iotpool.importer.reading import Reading, ServerFacts
from iotpool.importer.rejects import Rejects
from iotpool.importer.roles import Destination

TARGET = "root.plant.d"


@dataclass
class Outcome:
    """Series of `TARGET` go by their name, and others by (device, name)."""

    points: dict = field(default_factory=lambda: defaultdict(dict))
    types: dict = field(default_factory=dict)
    rejected: int = 0
    rejects: list = field(default_factory=list)
    rejects_files: list = field(default_factory=list)
    description: str = ""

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
        Destination(table=table),
        lambda devices, _: [known.get(device, {}) for device in devices],
    )
    outcome = Outcome()
    with ExitStack() as stack:
        inputs = find_inputs(paths, stack)
        rejects = stack.enter_context(closing(Rejects(options, inputs)))
        reading = Reading(inputs, options, facts, stack)
        outcome.description = "\n".join(describe(reading.plan))
        for step in reading.steps():
            for part in step.converted.parts:
                _gather(part, outcome)
            rejects.add(step)
    outcome.rejected, outcome.rejects, outcome.rejects_files = rejects.count, rejects.first, rejects.paths
    outcome.points = dict(outcome.points)
    return outcome


def _gather(part, outcome):
    for row in part.table.to_pylist():
        time, device = row.pop(TIME), row.pop(DEVICE, part.target)
        for column, value in ({row[NAME]: row[VALUE]} if part.pivoted else row).items():
            series = split_series(column) if device is None else (device, column)
            series = series[1] if series[0] == TARGET else series
            if value is not None:
                outcome.points[series][time] = value
                outcome.types[series] = part.types[column].name
