"""The way into this package: decides whether a write can go as files, and plans those."""

import math
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.types import DataType
from iotpool.errors import AuthError, ServerError, TransientError
from iotpool.protocol import versions
from iotpool.schema.cache import SchemaCache
from iotpool.schema.server_config import TICKS_A_MILLISECOND, Partitions, ServerConfig
from iotpool.tsfile import thresholds
from iotpool.tsfile.eligibility import ANSWERS_LAST, Eligibility, Remedy, makes_empty_series
from iotpool.tsfile.encode import FILE_BYTES, Encoder, has_value
from iotpool.tsfile.regions import UNKNOWN, KnownRegions, RegionFinder
from iotpool.tsfile.split import DEVICE, OWN_DEVICE, DeviceId, DeviceRows, Pieces, group_by, join_partitions
from iotpool.tsfile.upload import TsFile, Uploader

_WEEK_MS = 604_800_000  # the usual time partition
_REPLICAS_LAG = 60.0  # seconds; a file is refused while a replica is down


class PlannedFile(NamedTuple):
    """A file that is ready to upload."""

    parts: list[Batch]
    """The rows that are stored for good once it is loaded."""
    data: TsFile
    alone: bool
    """Whether it must be loaded before the next file is asked for, as when it makes a table."""


class FileLoader(Uploader):
    """Plans and uploads the files of one pool, and keeps what it learns about the server's regions."""

    def __init__(self, executor: Executor, schema: SchemaCache) -> None:
        super().__init__(executor)
        self._schema, self._regions = schema, KnownRegions()

    def planner(self) -> "FilePlanner":
        return FilePlanner(self._executor, self._schema, self._regions)


class FilePlanner:
    """Decides which batches of one write can go as files, and plans those. It serves one thread."""

    def __init__(self, executor: Executor, schema: SchemaCache, regions: KnownRegions) -> None:
        self._executor, self._schema, self._regions = executor, schema, regions
        self._tags: dict[str, dict[str, None]] = {}
        self._time_names: dict[str, str] = {}
        self._attributes: dict[DeviceId, object] = {}
        self._loaded_only: set[DeviceId] = set()
        self._under_way = False
        self._forget_answers()

    def ineligible_reason(
        self,
        batches: Sequence[Batch],
        *,
        must_gain: bool,
        earlier_points: int = 0,
        may_flush: Callable[[], bool] = lambda: True,
        deleted_at: float = -math.inf,
    ) -> str | None:
        """Why prepared batches must go as tablets or, with ``must_gain``, had better. Changes nothing.

        ``deleted_at`` is when the pool last deleted anything. The reason is a `Remedy` only if files would
        have been quicker.
        """
        if monotonic() > self._expires:
            self._forget_answers()
        try:
            reason = next(filter(None, self._reasons(batches, must_gain, earlier_points, may_flush)), None)
            if not reason and self._config.replicas > 1 and monotonic() < deleted_at + _REPLICAS_LAG:
                reason = "the cluster has replicas, and one that lags could apply a deletion after the file"
        except TransientError:
            raise
        except ServerError as error:
            if not (must_gain or isinstance(error, AuthError)):
                raise  # A query that timed out, say, is no fault of the data.
            reason = f"the server would not say whether a load is safe: {error}"
        if reason:
            self.forget()
        return reason

    def plan(self, batches: Sequence[Batch]) -> "FilePlan":
        """For batches that are eligible. The files of earlier plans must be loaded before these."""
        self._under_way = True
        rows = DeviceRows(batches, self._tags_of(batches), self._time_names)
        if self._config.replicas > 1:
            self._loaded_only.update(rows.ids)
        needs_insert = np.zeros(len(rows.pieces), np.bool_)
        for batch, indexes in rows.by_batch(rows.pieces):
            if batch.devices.attribute_names:
                needs_insert[indexes] = self._note_attributes(rows, batch, rows.pieces[indexes])
            else:
                needs_insert[indexes] = makes_empty_series(batch)
        new_tables = self._checks.targets(batches)[1] if rows.tags else set()
        finder = RegionFinder(self._executor, self._config, self._regions, rows)
        encoder = Encoder(rows, self._config.partitions, self._checks.storage)
        return FilePlan(rows, needs_insert, self._config, finder, encoder, new_tables)

    def forget(self) -> None:
        """Drops what tablets may outdate. Call it before any are sent."""
        self._attributes.clear()
        self._tags.clear()
        self._loaded_only.clear()
        self._under_way = False

    def _forget_answers(self) -> None:
        self._config = ServerConfig(self._executor)
        self._checks = Eligibility(self._executor, self._schema, self._config)
        self._expires = monotonic() + ANSWERS_LAST

    def _reasons(
        self, batches: Sequence[Batch], must_gain: bool, earlier_points: int, may_flush: Callable[[], bool]
    ) -> Iterator[str | None]:
        executor = self._executor
        if must_gain and not self._under_way:
            yield thresholds.too_small(batches) or thresholds.too_far(batches, executor, earlier_points)
        remedy = None
        if not executor.server.has(versions.EXACT_LOADS):
            oldest = versions.EXACT_LOADS
            remedy = Remedy(f"IoTDB before {oldest} may change values as it loads a file; upgrade the server")
        elif not may_flush():
            scope = "" if executor.database else " ON root.**"
            remedy = Remedy(
                "the user may not FLUSH, so a file could hide later inserts;"
                f" GRANT SYSTEM{scope} TO USER {executor.settings.username}"
            )
        if must_gain:
            weeks = Partitions(0, _WEEK_MS * TICKS_A_MILLISECOND[executor.server.precision])
            yield thresholds.too_thin(batches, weeks if remedy else self._config.partitions, self._under_way)
        yield remedy
        yield from self._checks.reasons(batches, self._tags_of(batches), self._loaded_only)

    def _tags_of(self, batches: Sequence[Batch]) -> dict[str, list[str]]:
        """A file must list a table's tags in the table's order, and new ones after those."""
        orders = {}
        for batch in batches:
            if (table := batch.devices.table) is not None:
                if table not in self._tags:
                    stored = self._schema.table(self._executor, table)
                    self._tags[table], self._time_names[table] = dict.fromkeys(stored.tags), stored.time
                self._tags[table].update(dict.fromkeys(batch.devices.tag_names))
                orders[table] = list(self._tags[table])
        return orders

    def _note_attributes(self, rows: DeviceRows, batch: Batch, pieces: Pieces) -> list[bool]:
        """A load ignores attributes. True for each piece that says something new about its device's."""
        names = batch.devices.attribute_names
        labels = batch.devices.labels[-len(names) :]
        news = []
        for device, own_device in pieces[:, [DEVICE, OWN_DEVICE]].tolist():
            attributes = names, [label.value(own_device) for label in labels]
            news.append(self._attributes.get(rows.ids[device]) != attributes)
            self._attributes[rows.ids[device]] = attributes
        return news


class FilePlan:
    """The files of some batches, each encoded when it is asked for. They may be loaded in any order."""

    def __init__(
        self,
        rows: DeviceRows,
        needs_insert: NDArray[np.bool_],
        config: ServerConfig,
        finder: RegionFinder,
        encoder: Encoder,
        new_tables: set[str],
    ) -> None:
        self._rows, self._config, self._finder = rows, config, finder
        self._encoder, self._new_tables = encoder, new_tables
        first_rows, inserted, rest = rows.first_rows(rows.pieces, needs_insert)
        last_blobs = [row for batch in rows.batches for row in _last_blobs(batch)]
        self.pre_inserts = rows.parts(first_rows) + last_blobs
        """Rows to store as tablets, durably, before the first file. They do what a load leaves undone."""
        self.inserted = rows.parts(inserted)
        """The parts that `pre_inserts` store for good, and that no file holds."""
        self._waiting = [rest]

    def __iter__(self) -> Iterator[PlannedFile]:
        rows, finder = self._rows, self._finder
        pieces, partitions = rows.by_partition(self._waiting[0], self._config.partitions)
        if not len(pieces):
            return
        span, joining_pays = self._weigh_joining(pieces, partitions)
        regions = np.full(len(pieces), UNKNOWN)
        if not joining_pays:
            if (chosen := finder.look_up(pieces, partitions)).any():
                yield from self._load_first_rows(pieces, partitions, chosen)
                pieces, partitions = rows.by_partition(self._waiting[0], self._config.partitions)
            regions = finder.regions(pieces, partitions)
        mixed = regions == UNKNOWN  # The server will rewrite these in any case.
        self._waiting = [
            *group_by(pieces[~mixed], partitions[~mixed], regions[~mixed]),
            *join_partitions(pieces[mixed], partitions[mixed], span),
        ][::-1]
        for pieces, parts in self._encoder.files(self._waiting):
            file = TsFile(parts, finder.node(pieces[0, DEVICE]))
            yield PlannedFile(rows.parts(pieces), file, self._makes_table(pieces))

    def remaining(self) -> list[Batch]:
        """The parts that have not been yielded."""
        return self._rows.parts(np.concatenate(self._waiting)) if self._waiting else []

    def _weigh_joining(self, pieces: Pieces, partitions: NDArray[np.int64]) -> tuple[int, bool]:
        """How many partitions a file that is rewritten should span, and whether all files should be such."""
        rows, count = self._rows, len(np.unique(partitions))
        if count == 1:
            return 1, False
        # The server makes a file of each partition of each of ours, and those should not get too small.
        span = int(
            np.clip(4 * FILE_BYTES * count / rows.sizes(pieces).sum(), 1, self._config.partitions_a_file)
        )
        shape = thresholds.Shape(
            is_table=bool(rows.tags),
            partitions=count,
            devices=len(rows.ids),
            series=int(rows.series(rows.pieces).sum()),
            chunks=int(rows.series(pieces, partitions).sum()),
            points=int(rows.cells(pieces).sum()),
        )
        return span, thresholds.joining_pays(shape, span)

    def _load_first_rows(
        self, pieces: Pieces, partitions: NDArray[np.int64], chosen: NDArray[np.bool_]
    ) -> Iterator[PlannedFile]:
        """Yields a file of the chosen pieces' first rows, and once that is loaded learns their regions."""
        in_partition = partitions == partitions[chosen][0]
        first_rows, stored, rest = self._rows.first_rows(pieces[in_partition], chosen[in_partition])
        if (parts := self._encoder.encode(first_rows, FILE_BYTES)) is not None:
            self._waiting = [np.concatenate([rest, pieces[~in_partition]])]
            self._makes_table(first_rows)
            yield PlannedFile(self._rows.parts(stored), TsFile(parts), alone=True)
            self._finder.learn_from(first_rows)

    def _makes_table(self, pieces: Pieces) -> bool:
        """Whether this is the first file of a table that lacks some of its columns."""
        if not self._new_tables:
            return False
        made = self._new_tables & {self._rows.ids[device][0] for device in pieces[:, DEVICE].tolist()}
        self._new_tables -= made
        return bool(made)


def _last_blobs(batch: Batch) -> list[Batch]:
    """A load leaves the cached last value of a BLOB as it was; an insert renews it."""
    lasts = []
    for index, column in enumerate(batch.columns):
        if column.type == DataType.BLOB and has_value(column):
            present = column.present()
            positions = np.flatnonzero(present if batch.order is None else present[batch.order])
            last = positions[np.searchsorted(positions, batch.runs[:, 2]) - 1]
            runs = np.column_stack([batch.runs[:, 0], last, last + 1])
            is_within = (batch.runs[:, 1] <= last) & (last < batch.runs[:, 2])
            lasts.append(batch.select([index]).replace(runs=runs[is_within], kept=()))
    return lasts
