"""What files and tablets cost, and so which of the two `method="auto"` takes.

Costs are seconds until the rows are on disk. They were measured with IoTDB 2.0.12 on the two cores of the
client; benches/test_tsfile.py shows how well they still hold. Only their ratios matter, except on a far link.
"""

from collections.abc import Sequence
from typing import NamedTuple

from iotpool._core.tsfile.partitions import cut_at_partitions
from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.schema.server_config import Partitions

FEWEST_POINTS = 100_000
"""A smaller write is never weighed. Many small files would burden the server's compaction."""
CELLS_FOR_OWN_FILE = 100_000
"""Rewriting this many costs the server more than taking another file."""


class _Costs(NamedTuple):
    """The cost of one way of writing. A series counts once in each time partition where it has rows."""

    start: float
    partition: float
    series: float
    point: float


_TABLETS = {"tree": _Costs(0.010, 2.0e-3, 9e-6, 75e-9), "table": _Costs(0.010, 2.0e-3, 9e-6, 90e-9)}
_FILES = {"tree": _Costs(0.020, 2.5e-3, 12e-6, 22e-9), "table": _Costs(0.020, 2.5e-3, 4e-6, 22e-9)}
_ROUND_TRIPS_A_LOAD = 12  # more than tablets take
_NEAR = 0.002


def too_small(batches: Sequence[Batch]) -> str | None:
    """Needs no word from the server."""
    points = sum(batch.points() for batch in batches)
    if points < FEWEST_POINTS:
        return f"the write is too small to gain from a TsFile ({points:,} points)"
    return None


def too_far(batches: Sequence[Batch], executor: Executor, earlier_points: int) -> str | None:
    """A stream's length is not known, so the points that it has had count towards a load."""
    link = executor.cluster.link
    if link.compresses(executor, batches):
        return "the link is slow, and compressed tablets take fewer bytes than a TsFile"
    points = earlier_points + sum(batch.points() for batch in batches)
    saving = points * (_TABLETS["tree"].point - _FILES["tree"].point)
    if link.round_trip > _NEAR and saving < _ROUND_TRIPS_A_LOAD * link.round_trip:
        return f"the server is {link.round_trip * 1000:.0f} ms away, too far for so small a TsFile to gain"
    return None


def too_thin(batches: Sequence[Batch], partitions: Partitions, under_way: bool) -> str | None:
    """Each time partition takes files of its own, which repeat the series."""
    numbers: set[int] = set()
    series = 0
    for batch in batches:
        cuts = cut_at_partitions(batch, batch.runs[:, 1:], *partitions)
        numbers.update(cuts[:, 3].tolist())
        series += len(cuts) * len(batch.columns)
    counts = (not under_way, len(numbers), series, sum(batch.points() for batch in batches))
    model = "tree" if batches[0].devices.table is None else "table"
    as_files, as_tablets = (
        sum(count * cost for count, cost in zip(counts, way[model], strict=True))
        for way in (_FILES, _TABLETS)
    )
    if as_files > as_tablets:
        each = counts[3] // series
        return f"a series has too few points in each time partition ({each:,}) to gain from a TsFile"
    return None


def rewriting_cost(cells: int, series: int) -> float:
    """What the server spends on files that span regions, beyond what it would on others."""
    return float(12e-9 * cells + 3e-6 * series)


def asking_cost(slots: int, with_rows: bool, round_trip: float) -> float:
    """What it takes to learn the regions of so many slots, ``with_rows`` if some must be stored first."""
    return 0.025 + 250e-6 * slots + 6 * round_trip if with_rows else 120e-6 * slots + 4 * round_trip
