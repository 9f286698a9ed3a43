"""Whether a load is worth its fixed costs. Each is counted in the points that make up for it."""

from collections.abc import Sequence

import numpy as np

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.schema.server_config import Partitions

POINTS_A_LOAD = 200_000
POINTS_A_FILE = 100_000
POINTS_A_COLUMN = 150
POINTS_A_SERIES = 400  # The server parses the path of each series in a tree's file.
# A load takes some twelve round trips more than tablets, and saves about 60 ns a point.
_POINTS_A_SECOND_AWAY = 12 / 60e-9
_NEAR = 0.002


def too_small(batches: Sequence[Batch], under_way: bool) -> str | None:
    """Needs no word from the server. A load that is ``under_way`` has paid for its checks."""
    points = sum(batch.points() for batch in batches)
    if points < POINTS_A_LOAD and not under_way:
        return f"the write is too small to gain from a TsFile ({points:,} points)"
    if points < sum(len(batch.runs) * _points_a_device(batch) for batch in batches):
        return "the series have too few points each to gain from a TsFile"
    return None


def too_far(batches: Sequence[Batch], caller: Executor, earlier_points: int) -> str | None:
    """A stream's length is not known, so the points that it has had count towards a load."""
    link = caller.cluster.link
    if link.compresses(caller, batches):
        return "the link is slow, and compressed tablets take fewer bytes than a TsFile"
    points = earlier_points + sum(batch.points() for batch in batches)
    if link.round_trip > _NEAR and points < _POINTS_A_SECOND_AWAY * link.round_trip:
        return f"the server is {link.round_trip * 1000:.0f} ms away, too far for so small a TsFile to gain"
    return None


def too_scattered(batches: Sequence[Batch], partitions: Partitions) -> str | None:
    """Each time partition takes a file of its own, which repeats the series."""
    files: set[int] = set()
    needed = 0
    for batch in batches:
        ends = partitions.of(batch.spans())
        numbers = ends[:, 0]
        if (numbers != ends[:, 1]).any():
            numbers = partitions.of(batch.times[batch.row_numbers()])
            numbers = numbers[np.diff(numbers, prepend=numbers[0] - 1) != 0]
        files.update(np.unique(numbers).tolist())
        needed += len(numbers) * _points_a_device(batch)
    if sum(batch.points() for batch in batches) < POINTS_A_FILE * (len(files) - 1) + needed:
        return f"the rows are spread too thinly over {len(files):,} time partitions to gain from TsFiles"
    return None


def _points_a_device(batch: Batch) -> int:
    return len(batch.columns) * (POINTS_A_SERIES if batch.devices.table is None else POINTS_A_COLUMN)
