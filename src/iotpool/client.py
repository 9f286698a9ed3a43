"""The client: what every way of writing and reading needs of a pool, or of one borrowed session."""

import logging
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from iotpool.cluster.executor import Executor, UrgentExecutor
from iotpool.data.accumulate import RowAccumulator, to_batches
from iotpool.data.batch import Batch, to_batch
from iotpool.data.duplicates import overwriting_rows
from iotpool.data.joining import join_small
from iotpool.data.rows import RowRecord, Tablet
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError
from iotpool.ingest.checkpoints import Checkpointer
from iotpool.ingest.inserter import Inserter, OnDone
from iotpool.ingest.records import encode_record
from iotpool.ingest.sender import Sender
from iotpool.ingest.unflushed import Owner
from iotpool.protocol.tablets import is_small
from iotpool.query import statements
from iotpool.query.result import Result
from iotpool.schema.cache import SchemaCache
from iotpool.schema.cast import Prepared
from iotpool.schema.gaps import GapFiller
from iotpool.schema.rejected import error_for
from iotpool.schema.silent_casts import CastWatch

if TYPE_CHECKING:
    from iotpool.ingest.bulk import BulkWrite, Durable
    from iotpool.tsfile import FileLoader

log = logging.getLogger("iotpool.calls")

_COMMENTS = r"(?:\s|--[^\r\n]*+|/\*.*?\*/)*+"
_ONLY_READS = re.compile(r"\s*(show|count|desc|explain|(select|with)(?!.*\binto\b))", re.I | re.S)
_KEEPS_SCHEMA = re.compile(r"\s*(select|with|show|count|desc|explain|insert|flush|delete\s+from)", re.I)
_DELETES = re.compile(rf"{_COMMENTS}(delete|drop|truncate|deactivate|alter)\b", re.I | re.S)
_TARGET = r"""(?:`[^`]*`|"[^"]*"|[^\s(),`"])+"""
_INSERTS = re.compile(rf"{_COMMENTS}insert\s+into\s+({_TARGET})", re.I | re.S)
_SELECTS_INTO = re.compile(rf"{_COMMENTS}select\b.*\binto\b", re.I | re.S)


class Client:
    """Inserts, bulk writes and SQL over one `Executor`. A borrowed session has its pool's as ``parent``."""

    def __init__(self, executor: Executor, parent: "Client | None" = None) -> None:
        self.executor = executor
        self.table_model = executor.settings.database is not None
        self.tag_order: TagOrder = parent.tag_order if parent else TagOrder()
        # A borrowed session may USE another database, whose tables have the same names.
        self.schema: SchemaCache = parent.schema if parent and not self.table_model else SchemaCache()
        self.checkpointer: Checkpointer = (
            parent.checkpointer if parent else Checkpointer(executor, self.schema)
        )
        self._gaps: GapFiller = parent._gaps if parent else GapFiller(partial(_recover, self.checkpointer))
        self._casts: CastWatch = parent._casts if parent else CastWatch()
        self._inserter = self.inserter_on(executor)
        self._parent = parent
        self._files: FileLoader | None = None
        self._spare_accumulators: deque[RowAccumulator] = deque(maxlen=4)
        self._time_converter: TimeConverter | None = None
        self._has_warned = False

    @property
    def time_converter(self) -> TimeConverter:
        """Connects if the server's precision is not known yet. A pool admits no node with another."""
        # Python 3.11's cached_property would make all who wait for a server, in any pool, wait in turn.
        if self._time_converter is None:
            settings = self.executor.settings
            self._time_converter = TimeConverter(
                self.executor.server.precision, settings.zone_id, settings.time_unit
            )
        return self._time_converter

    def insert_record(self, target: str, record: RowRecord, *, wait: bool = True) -> bool:
        """Without ``wait``, sends nothing and returns False if no session is free."""
        time_converter = self._time_converter or self.time_converter
        encoded = encode_record(target, record, time_converter, self.schema, self.tag_order, self.table_model)
        try:
            is_stored = encoded is not None and self._inserter.send_record(
                record, encoded, time_converter.per_second, wait=wait
            )
        except DataError:  # It exceeds a frame, and a batch can be cut.
            is_stored, wait = False, True
        if is_stored is None or not (is_stored or wait or self.executor.pool.stats().idle):
            return False
        if not is_stored:
            self.insert_records([(target, record)])
        return True

    def insert_records(self, pairs: Iterable[tuple[str, RowRecord]]) -> None:
        # A spare one knows the names of earlier calls. One that an error left with rows is not put back.
        try:
            accumulator = self._spare_accumulators.pop()
        except IndexError:
            accumulator = RowAccumulator(self.tag_order, table=self.table_model)
        accumulator.set_time_converter(self.time_converter)
        accumulator.add_records(pairs)
        batches = to_batches(accumulator.take(), self.table_model)
        accumulator.limit = sys.maxsize
        self._spare_accumulators.append(accumulator)
        self.insert(batches, lambda log_rows, row: int(log_rows[row]))

    def insert_tablets(self, tablets: Iterable[Tablet]) -> None:
        batches = [join.batch().replace(source=join) for join in join_small(map(self.to_batch, tablets))]
        self.insert(batches, lambda join, row: int(join.row_in_part(row)))

    def to_batch(self, tablet: Tablet) -> Batch:
        if not isinstance(tablet, Tablet):
            raise TypeError(f"need a Tablet, not {type(tablet).__name__}")
        for name in "columns", "tags", "attributes", "types":
            if (given := getattr(tablet, name)) is not None and not hasattr(given, "items"):
                raise TypeError(f"a Tablet's {name} must be a mapping by name, not {type(given).__name__}")
        return to_batch(tablet, self.time_converter, self.tag_order, table=self.table_model)

    def insert(self, batches: Sequence[Batch], locate: Callable[[Any, int], int] | None = None) -> None:
        """Stores all that can be stored, then raises if that was not everything.

        ``locate`` takes a batch's source and one of its rows, and gives the number that the user knows.
        """
        (self._parent or self)._warn_once_of_overwrites(batches)
        if len(batches) == 1 and is_small(batches[0]):
            rejected = self._inserter.write(batches)
        else:
            executor = self.executor.stoppable()
            with closing(Sender("insert", lambda: executor.width)) as sender, ExitStack() as stack:
                stack.callback(executor.stop)  # After Ctrl-C, no thread may go on reading the user's arrays.
                rejected = self.inserter_on(executor).write(batches, sender)
        if rejected:
            self._inserter.report_casts(if_due=True)
            for cells in rejected:
                if locate and isinstance(cells.error, DataError) and cells.error.row is not None:
                    cells.error.row = locate(cells.batch.source, cells.error.row)
            rejected.sort(key=lambda cells: getattr(cells.error, "row", None) or 0)
            raise error_for(rejected, sum(batch.points() for batch in batches))
        if error := self._inserter.check_casts(if_due=True):
            raise error

    def prepare(self, batches: Sequence[Batch]) -> Prepared:
        """Casts batches to the types of their series, and sends no rows."""
        return self._inserter.prepare(batches)

    def bulk_write(
        self, *, method: str, durable: "Durable", on_done: OnDone, inserter: Inserter | None = None
    ) -> "BulkWrite":
        """What is left in the log when it ends belongs to the owner of ``inserter``, by default the pool."""
        from iotpool.ingest.bulk import BulkWrite
        from iotpool.tsfile import FileLoader

        self._files = self._files or FileLoader(self.executor, self.schema)
        return BulkWrite(
            inserter or self._inserter,
            self.checkpointer,
            self._files,
            method=method,
            durable=durable,
            on_done=on_done,
        )

    def inserter_on(self, executor: Executor, owner: Owner | None = None) -> Inserter:
        """For plain inserts or, with an ``owner``, for a writer, which is told of its own silent casts."""
        owner, casts = (owner, CastWatch()) if owner else (self.checkpointer.owner, self._casts)
        return Inserter(executor, self.schema, self.checkpointer.log, owner, self._gaps, casts)

    def check_casts(self) -> None:
        """Keeps a failure for the plain inserts and bulk writes that the server may have cast."""
        executor = self.executor
        if self._parent is None:  # Neither a busy pool nor an outage may hold up the caller.
            executor = UrgentExecutor(executor.settings, executor.cluster)
            executor.deadline = monotonic()
        if not executor.is_cut_off:
            self.inserter_on(executor).report_casts(if_due=False)

    def close(self) -> None:
        if self._parent is not None and self.executor.database != self._parent.executor.database:
            self.check_casts()  # The pool looks only into its own database.
        if self._files is not None:
            self._files.close()
        self.executor.close()

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        with self._running(sql):
            statements.execute(self.executor, sql, params)

    def query(self, sql: str, params: Sequence[Any] = (), *, timeout: float | None = None) -> Result:
        with self._running(sql):
            return statements.query(self.executor, sql, params, timeout=timeout)

    def _warn_once_of_overwrites(self, batches: Sequence[Batch]) -> None:
        if not self._has_warned and (
            count := sum(len(overwriting_rows(each)) for each in batches if each.repeats)
        ):
            self._has_warned = True
            log.warning(
                "%d values of one insert were replaced by later ones for the same series and time;"
                " is a tag missing, or are times finer than the server's %s? This is logged only once",
                count,
                self.time_converter.precision,
            )

    @contextmanager
    def _running(self, sql: str) -> Iterator[None]:
        """Keeps the log and the cached types true to what a statement does."""
        if not _KEEPS_SCHEMA.match(str(sql)):
            self.check_casts()  # Later, the statement would seem the cause.
        try:
            with self.checkpointer.deleting() if _DELETES.match(str(sql)) else nullcontext():
                yield
            for place in self._places_written(str(sql)):
                self.checkpointer.log.note_statement(place, self.checkpointer.owner)
        finally:
            if not _ONLY_READS.match(str(sql)):
                self._gaps.forget()
            if not _KEEPS_SCHEMA.match(str(sql)):
                for client in filter(None, (self, self._parent)):
                    client.schema.clear()

    def _places_written(self, sql: str) -> list[str]:
        """What a checkpoint must flush after a statement."""
        insert = _INSERTS.match(sql)
        if self.executor.table_dialect != self.table_model:
            return []
        if self.table_model:
            database = insert and re.match(r'"?([^".]+)"?\.', insert[1])
            return [database[1].lower() if database else str(self.executor.database)] if insert else []
        # The target of SELECT INTO may take its first nodes from the source.
        paths = re.findall(rf"\broot\.{_TARGET}", sql) if _SELECTS_INTO.match(sql) else []
        return [re.sub(r"`([^\W\d]\w*)`", r"\1", path) for path in ([insert[1]] if insert else paths)]


def _recover(checkpointer: Checkpointer) -> bool:
    """Restores what a crash has taken. Returns whether there may have been one."""
    is_in_doubt = checkpointer.is_in_doubt
    checkpointer.recover()
    return is_in_doubt
