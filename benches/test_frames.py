"""Small frames, one after another on an open pool."""

import numpy as np
import pytest
from iotdb.utils.NumpyTablet import NumpyTablet
from iotdb.utils.Tablet import ColumnType

from benches.harness import official, sized, works
from benches.harness.results import PYTHON
from iotpool import Tablet

pytestmark = pytest.mark.parametrize("model", works.MODELS)


@pytest.mark.parametrize("rows", [10, 1000])
def test_small_frames(bench, model, rows):
    """One after another on an open connection, since a single one is too quick to time."""
    count = sized(100 if rows == 1000 else 400, 2)
    work = works.get("numeric", model, rows * count).named(f"numeric in calls of {rows:,}")

    def frames(run):
        return [run.work.frame[start : start + rows].copy() for start in range(0, run.work.rows, rows)]

    def ours(run):
        small = frames(run)
        with run.pool() as pool, run.timed():
            for frame in small:
                pool.write_frame(frame, run.target, time="time")

    def arrays(frame):
        times = frame["time"].to_numpy("datetime64[ms]").view(np.int64)
        return times, {name: frame[name].to_numpy() for name in work.fields}

    def as_tablets(run):
        small = frames(run)
        with run.pool() as pool, run.timed():
            for frame in small:
                pool.insert_tablet(Tablet(run.target, *arrays(frame)))

    def theirs(run):
        """With no check, and no thought for nulls."""
        small, names, types = frames(run), run.work.fields, official.field_types(run.work)
        roles = [ColumnType.FIELD] * len(names)
        with official.connect(run.url, model, run.database) as session, run.timed():
            insert = session.insert_relational_tablet if model == "table" else session.insert_aligned_tablet
            for frame in small:
                times, columns = arrays(frame)
                insert(NumpyTablet(run.target, names, types, list(columns.values()), times, None, roles))

    timings = bench.write(work, {"write_frame": ours, "insert_tablet": as_tablets, PYTHON: theirs}, peers=[])
    ratio = timings["write_frame"].acknowledged / timings[PYTHON].acknowledged
    bench.goal(f"write_frame, {work.name}, {model}: share of official Python's time", ratio, at_most=1)
