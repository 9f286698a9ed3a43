"""The way into this package: plans the files of a write, and uploads them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.errors import ConnectError, PoolTimeout, ServerError
from iotpool.protocol.status import TransientError
from iotpool.schema.cache import SchemaCache
from iotpool.schema.server_config import ServerConfig
from iotpool.tsfile import thresholds
from iotpool.tsfile.eligibility import Policy
from iotpool.tsfile.encode import TsFile
from iotpool.tsfile.pieces import Catalog
from iotpool.tsfile.pre_inserts import Pilots
from iotpool.tsfile.split import Files, by_partition
from iotpool.tsfile.upload import Transfer


class PlannedFile(NamedTuple):
    """A file that is ready to upload."""

    parts: list[Batch]
    """The rows that it holds."""
    data: TsFile
    alone: bool
    """Whether nothing else may be in flight with it, as while it makes series."""


class FileLoader:
    """Uploads files for one pool, from any thread, and keeps what it has learned about the server."""

    def __init__(self, executor: Executor, schema: SchemaCache) -> None:
        self._executor, self._schema = executor, schema
        self._idle: deque[tuple[ExitStack, Transfer]] = deque()
        self._closed = False

    def planner(self) -> "FilePlanner":
        return FilePlanner(self._executor, self._schema)

    def upload(self, data: TsFile, goes_on: Callable[[], bool]) -> None:
        """Makes one attempt. Returns when the rows are on the server's disk, or ``goes_on`` says no."""
        if not data:
            return
        try:
            stack, transfer = self._idle.pop()
        except IndexError:
            stack, transfer = self._connect()
        with stack:
            transfer.load(data, self._executor.database, goes_on)
            if goes_on() and not self._closed:
                self._idle.append((stack.pop_all(), transfer))

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop()[0].close()

    def _connect(self) -> tuple[ExitStack, Transfer]:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(self._executor.dedicated())
            except PoolTimeout as error:
                raise ConnectError(str(error)) from error
            transfer = Transfer(connection, self._executor.settings.login)
            return stack.pop_all(), transfer


class FilePlanner:
    """Decides which batches of one write can go as files, and cuts them into files. For one thread."""

    def __init__(self, executor: Executor, schema: SchemaCache) -> None:
        self._executor, self._schema = executor, schema
        self._config = ServerConfig(executor)
        self._policy, self._pilots = Policy(executor, schema, self._config), Pilots()
        self._tags: dict[str, dict[str, None]] = {}
        self._under_way = False

    def ineligible_reason(
        self, batches: Sequence[Batch], *, must_gain: bool, earlier_points: int = 0
    ) -> str | None:
        """Why prepared batches must go as tablets or, with ``must_gain``, had better. Changes nothing."""
        reason = None
        if must_gain:
            reason = thresholds.too_small(batches, self._under_way)
            if not self._under_way:
                reason = reason or thresholds.too_far(batches, self._executor, earlier_points)
        try:
            reason = reason or self._policy.objection(batches, must_gain)
            if must_gain:
                reason = reason or thresholds.too_scattered(batches, self._config.partitions)
            return reason
        except TransientError:
            raise
        except ServerError as error:
            return f"the server would not say whether a load is safe: {error}"

    def plan(self, batches: Sequence[Batch]) -> "FilePlan":
        """For batches that are eligible. The files of earlier plans must be loaded before these."""
        self._under_way = True
        catalog = Catalog(batches, self._order_tags(batches))
        pre_inserts, inserted, pieces = self._pilots.choose(catalog)
        files = Files(catalog, by_partition(catalog, pieces, self._config.partitions))
        _, growing = self._policy.known(batches)
        return FilePlan(pre_inserts, catalog.parts(inserted) if len(inserted) else [], files, bool(growing))

    def forget(self) -> None:
        """Drops what tablets may outdate. Call it whenever the files so far have been waited for."""
        self._pilots.forget()
        self._tags.clear()

    def _order_tags(self, batches: Sequence[Batch]) -> dict[str, list[str]]:
        """A file must list a table's tags in the table's order, and new ones after those."""
        orders = {}
        for batch in batches:
            if (table := batch.devices.table) is not None:
                if table not in self._tags:
                    self._tags[table] = dict.fromkeys(self._schema.table(self._executor, table).tags)
                self._tags[table].update(dict.fromkeys(batch.devices.tag_names))
                orders[table] = list(self._tags[table])
        return orders


class FilePlan:
    """The files of some batches, each encoded when it is asked for. No two share a series and time."""

    def __init__(self, pre_inserts: list[Batch], inserted: list[Batch], files: Files, growing: bool) -> None:
        self.pre_inserts = pre_inserts
        """Rows to store as tablets, durably, before the first file."""
        self.inserted = inserted
        """The parts that `pre_inserts` store for good, and that no file holds."""
        self._files, self._growing = files, growing

    def __iter__(self) -> Iterator[PlannedFile]:
        for pieces, data in self._files:
            yield PlannedFile(self._files.catalog.parts(pieces), data, self._growing)

    def remaining(self) -> list[Batch]:
        """The parts that have not been yielded."""
        waiting = self._files.waiting
        return self._files.catalog.parts(np.concatenate(waiting)) if waiting else []
