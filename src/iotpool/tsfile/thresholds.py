"""What files and tablets cost, and so which of the two `method="auto"` takes.

Costs are seconds until the rows are on disk. They were fitted to writes of many shapes, with IoTDB 2.0.12 on
the two cores of the client. benches/test_tsfile.py shows how well they hold. Only their ratios matter, except
on a long link.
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


class Shape(NamedTuple):
    """What the cost of a write depends on. A chunk is one series within one time partition."""

    is_table: bool
    partitions: int
    devices: int
    series: int
    chunks: int
    points: int


class _Costs(NamedTuple):
    """The cost of each thing in a `Shape`, for one way of writing."""

    partition: float  # for each region that it has rows in
    device: float
    series: float
    further_chunk: float
    point: float


# By whether the write is for a table. The server parses the path of every series in every file of a tree.
_TABLETS = {
    False: _Costs(0.7e-3, 30e-6, 4.4e-6, 2.9e-6, 70e-9),
    True: _Costs(0.7e-3, 26e-6, 0.5e-6, 2.9e-6, 85e-9),
}
_FILES = {False: _Costs(0.5e-3, 45e-6, 8e-6, 4.5e-6, 14e-9), True: _Costs(0.5e-3, 18e-6, 4e-6, 1e-6, 14e-9)}
_CHECKS = 5e-3  # before a load
_UPLOAD = 0.5e-3  # of one file, beyond its bytes
_ROUND_TRIPS_A_LOAD = 12  # more than tablets take
_NEAR = 0.002  # a round trip that does not count
_SLOTS, _SPAN = 1000, 10  # the server's defaults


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
    saving = points * (_TABLETS[False].point - _FILES[False].point)
    if link.round_trip > _NEAR and saving < _ROUND_TRIPS_A_LOAD * link.round_trip:
        return f"the server is {link.round_trip * 1000:.0f} ms away, too far for so small a TsFile to gain"
    return None


def too_thin(batches: Sequence[Batch], partitions: Partitions, under_way: bool) -> str | None:
    """Files cost more than tablets for each series, and less for each point."""
    numbers: set[int] = set()
    chunks = 0
    for batch in batches:
        cuts = cut_at_partitions(batch, batch.runs[:, 1:], *partitions)
        numbers.update(cuts[:, 3].tolist())
        chunks += len(cuts) * len(batch.columns)
    # Batches that share devices share their series in a file too, but each makes tablets of its own.
    widths = {
        (batch.devices.table, key): len(batch.columns) for batch in batches for key in batch.device_keys()
    }
    series, points = sum(widths.values()), sum(batch.points() for batch in batches)
    shape = Shape(batches[0].devices.table is not None, len(numbers), len(widths), series, chunks, points)
    as_tablets = _cost(shape, _TABLETS[shape.is_table])
    shape = shape._replace(chunks=min(chunks, series * len(numbers)))
    if min(_cost_apart(shape), _cost_joined(shape, _SPAN)) + (0 if under_way else _CHECKS) > as_tablets:
        return f"the series have too few points each ({points // series:,}) to gain from a TsFile"
    return None


def joining_pays(shape: Shape, span: int) -> bool:
    """Whether files of ``span`` partitions, which the server rewrites, beat files that it only moves."""
    return _cost_joined(shape, span) < _cost_apart(shape)


def rewriting_cost(cells: int, chunks: int) -> float:
    """What the server spends on files that it rewrites, beyond what it would on others."""
    return float(9e-9 * cells + 1.7e-6 * chunks)


def asking_cost(slots: int, with_rows: bool, round_trip: float) -> float:
    """What it takes to learn the regions of so many slots, ``with_rows`` if some must be stored first."""
    return 0.025 + 100e-6 * slots + 6 * round_trip if with_rows else 80e-6 * slots + 4 * round_trip


def _cost_apart(shape: Shape) -> float:
    cost = _cost(shape, _FILES[shape.is_table]) + _UPLOAD * shape.partitions * _regions(shape)
    if shape.devices > 1:
        asking = asking_cost(min(shape.devices, _SLOTS), shape.is_table, 0)
        cost += min(asking, rewriting_cost(shape.points, shape.chunks))
    return cost


def _cost_joined(shape: Shape, span: int) -> float:
    checked = shape._replace(chunks=max(shape.series, shape.chunks // span))
    uploads = _UPLOAD * -(-shape.partitions // span)
    return _cost(checked, _FILES[shape.is_table]) + uploads + rewriting_cost(shape.points, shape.chunks)


def _cost(shape: Shape, costs: _Costs) -> float:
    return (
        costs.partition * shape.partitions * _regions(shape)
        + costs.device * shape.devices
        + costs.series * shape.series
        + costs.further_chunk * (shape.chunks - shape.series)
        + costs.point * shape.points
    )


def _regions(shape: Shape) -> int:
    """A database starts with two."""
    return min(shape.devices, 2)
