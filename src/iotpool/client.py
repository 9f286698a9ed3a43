"""Inserts and SQL over one `Executor`, for a whole pool or for a borrowed session."""

import logging
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from iotpool._core.columns.dedupe import number_moments, settle
from iotpool.cluster.executor import Executor
from iotpool.data.accumulate import RowAccumulator, Sheets
from iotpool.data.batch import Batch, to_batch
from iotpool.data.joining import join_small
from iotpool.data.rows import RowRecord, Tablet
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError
from iotpool.ingest.inserter import Inserter
from iotpool.ingest.records import encode_record
from iotpool.ingest.sender import Pipeline
from iotpool.query import statements
from iotpool.query.result import Result
from iotpool.schema.cache import SchemaCache
from iotpool.schema.rejected import RejectedCells, error_for

log = logging.getLogger("iotpool.calls")

_KEEPS_SCHEMA = re.compile(
    r"\s*(select|with|show|count|desc|explain|insert|flush|delete\s+from)", re.IGNORECASE
)
_DELETES = re.compile(
    r"(?:\s|--[^\r\n]*+|/\*.*?\*/)*+(delete|drop|truncate|deactivate|alter)\b", re.IGNORECASE | re.DOTALL
)

Watcher = Callable[[bool], AbstractContextManager[object]]


class Client:
    def __init__(self, caller: Executor, parent: "Client | None" = None) -> None:
        self.caller = caller
        self.table_model = caller.settings.database is not None
        self.tag_order: TagOrder = parent.tag_order if parent else TagOrder()
        # A borrowed session may USE another database, whose tables have the same names.
        self.schema: SchemaCache = parent.schema if parent and not self.table_model else SchemaCache()
        self.inserter = Inserter(caller, self.schema)
        self.deletion_watchers: list[Watcher] = parent.deletion_watchers if parent else []
        """Each is entered around every statement that may delete rows, and told if a session is to spare."""
        self._parent = parent
        self._spare_accumulators: deque[RowAccumulator] = deque(maxlen=4)
        self._clock: TimeConverter | None = None
        self._has_warned = False

    @property
    def clock(self) -> TimeConverter:
        """Connects if the server's precision is not known yet. A pool admits no node with another."""
        # Python 3.11's cached_property would make all who wait for a server, in any pool, wait in turn.
        if self._clock is None:
            settings = self.caller.settings
            self._clock = TimeConverter(self.caller.server.precision, settings.zone_id, settings.time_unit)
        return self._clock

    def insert_record(self, target: str, record: RowRecord, *, wait: bool = True) -> bool:
        """Without ``wait``, sends nothing and returns False if no session is free."""
        clock = self._clock or self.clock
        request = encode_record(target, record, clock, self.schema, self.tag_order, self.table_model)
        try:
            status = request and self.inserter.router.send_record(target, record, request, wait=wait)
        except DataError:  # It exceeds a frame, and a batch can be cut.
            status, wait = None, True
        if not status and not wait and (request or not self.caller.pool.stats().idle):
            return False
        if not status or not status.ok:
            self.insert_records([(target, record)])
        return True

    def insert_records(self, pairs: Iterable[tuple[str, RowRecord]]) -> None:
        # A spare one knows the names of earlier calls. One that an error left with rows is not put back.
        try:
            accumulator = self._spare_accumulators.pop()
        except IndexError:
            accumulator = RowAccumulator(self.tag_order, table=self.table_model)
        accumulator.set_clock(self.clock)
        accumulator.add_records(pairs)
        sheets = Sheets(accumulator.take(), table=self.table_model)
        accumulator.limit = sys.maxsize
        self._spare_accumulators.append(accumulator)
        self.insert(sheets.batches, lambda refusal: int(sheets.log_rows(refusal.batch, refusal.rows).min()))

    def insert_tablets(self, tablets: Iterable[Tablet]) -> None:
        joins = list(join_small(map(self.to_batch, tablets)))
        batches = [join.batch() for join in joins]
        join_of = {id(batch.times): join for batch, join in zip(batches, joins, strict=True)}
        self.insert(
            batches, lambda refusal: join_of[id(refusal.batch.times)].row_in_part(int(refusal.rows[0]))
        )

    def to_batch(self, tablet: Tablet) -> Batch:
        if not isinstance(tablet, Tablet):
            raise TypeError(f"need a Tablet, not {type(tablet).__name__}")
        for name in "columns", "tags", "attributes", "types":
            if (given := getattr(tablet, name)) is not None and not hasattr(given, "items"):
                raise TypeError(f"a Tablet's {name} must be a mapping by name, not {type(given).__name__}")
        return to_batch(tablet, self.clock, self.tag_order, table=self.table_model)

    def insert(self, batches: Sequence[Batch], locate: Callable[[RejectedCells], int] | None = None) -> None:
        """Store all that can be stored, then raise if that was not everything.

        ``locate`` gives the number by which the user knows a refusal's first row.
        """
        (self._parent or self)._warn_once_of_overwrites(batches)
        prepared = self.inserter.prepare_to_send(batches)
        refusals = prepared.refusals
        width = self.caller.settings.pool_size
        groups = self.inserter.requests(prepared.batches)
        if self._parent is None:
            pipeline = Pipeline(self.inserter, width, lambda _, refused: refusals.extend(refused))
            pipeline.submit_all(groups)
            pipeline.drain()
        else:
            for group in groups:
                refusals += self.inserter.send(group)
        if refusals:
            for refusal in refusals:
                if locate and isinstance(refusal.error, DataError) and refusal.error.row is not None:
                    refusal.error.row = locate(refusal)
            refusals.sort(key=lambda refusal: getattr(refusal.error, "row", None) or 0)
            raise error_for(refusals, sum(batch.points() for batch in batches))

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        with self._running(sql):
            statements.execute(self.caller, sql, params)

    def query(self, sql: str, params: Sequence[Any] = (), *, timeout: float | None = None) -> Result:
        with self._running(sql):
            return statements.query(self.caller, sql, params, timeout=timeout)

    def _warn_once_of_overwrites(self, batches: Sequence[Batch]) -> None:
        if not self._has_warned and (count := sum(_overwrites(batch) for batch in batches if batch.repeats)):
            self._has_warned = True
            log.warning(
                "%d values of one insert were replaced by later ones for the same series and time;"
                " is a tag missing, or are times finer than the server's %s? This is logged only once",
                count,
                self.clock.precision,
            )

    @contextmanager
    def _running(self, sql: str) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                for watcher in list(self.deletion_watchers) if _DELETES.match(str(sql)) else ():
                    stack.enter_context(watcher(self._parent is None or self.caller.settings.pool_size > 1))
                yield
        finally:
            if not _KEEPS_SCHEMA.match(str(sql)):
                for client in filter(None, (self, self._parent)):
                    client.schema.clear()


def _overwrites(batch: Batch) -> int:
    """How many values find a different one at their series and time."""
    moments, rows, _ = number_moments(batch)
    return sum(len(settle(column, moments, len(rows), True)[1]) for column in batch.columns)
