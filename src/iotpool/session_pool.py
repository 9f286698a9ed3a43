"""`SessionPool` and `Session`, through which programs write to and read from IoTDB."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from iotpool.client import Client
from iotpool.cluster.executor import Executor
from iotpool.cluster.settings import DEFAULT_FETCH_SIZE, Settings
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.rows import RowRecord, Tablet
from iotpool.data.types import Types
from iotpool.errors import Error, PoolClosed, WriteError
from iotpool.ingest.coalescer import Coalescer
from iotpool.pool import PoolStats
from iotpool.pool.network import SslOption
from iotpool.pool.process import at_exit, exit_deadline
from iotpool.query.result import Result
from iotpool.writer.writer import CLOSE_TIMEOUT, EXIT_PATIENCE, MAX_BYTES, MAX_DELAY, SPOOL_BYTES, Writer

if TYPE_CHECKING:
    from iotpool.frame import Report

log = logging.getLogger("iotpool.recovery")

_HURRIED_SECONDS = 2.0


class Session:
    """Inserts and SQL. `SessionPool.session` lends one that keeps to a single connection until closed."""

    def __init__(self, client: Client) -> None:
        self.client = client

    def insert_record(self, target: str, record: RowRecord) -> None:
        """Store one row in a device or table."""
        self.client.insert_record(target, record)

    def insert_records(self, pairs: Iterable[tuple[str, RowRecord]]) -> None:
        """Store ``(target, record)`` pairs. Of two values for one series and time, the later wins."""
        self.client.insert_records(pairs)

    def insert_tablet(self, tablet: Tablet) -> None:
        """Store a tablet's rows, which may be in any order."""
        self.client.insert([self.client.to_batch(tablet)])

    def insert_tablets(self, tablets: Iterable[Tablet]) -> None:
        """Store several tablets in as few requests as will hold them."""
        self.client.insert_tablets(tablets)

    def write_frame(
        self,
        frame: Any,
        target: str | None = None,
        *,
        time: Any = None,
        tags: Any = (),
        attributes: Any = (),
        pivot: tuple[Any, Any] | None = None,
        types: Types | None = None,
        time_unit: str | None = None,
        aligned: bool = True,
        duplicates: str = "error",
        method: str = "auto",
        durable: bool = False,
        progress: Any = False,
    ) -> "Report":
        """Store a pandas or Polars frame, or any Arrow table or stream."""
        from iotpool.frame import write_frame

        return write_frame(
            self.client,
            frame,
            target,
            time=time,
            tags=tags,
            attributes=attributes,
            pivot=pivot,
            types=types,
            time_unit=time_unit,
            aligned=aligned,
            duplicates=duplicates,
            method=method,
            durable=durable,
            progress=progress,
        )

    def read_frame(
        self,
        target: str,
        *,
        tags: str | Iterable[str] = (),
        fields: str | Iterable[str] | None = None,
        start: Any = None,
        end: Any = None,
        where: Mapping[str, Any] | None = None,
        into: str = "pandas",
    ) -> Any:
        """Read a table or tree devices as a frame that `write_frame` takes: ``time``, the tags, the fields.

        In the tree, ``tags`` names the path nodes below the target. ``where`` maps a tag to a value or a list
        of values. ``end`` is excluded. ``into`` is ``pandas``, ``polars`` or ``arrow``.
        """
        from iotpool.frame.read import read_frame

        return read_frame(
            self.client, target, tags=tags, fields=fields, start=start, end=end, where=where, into=into
        )

    def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        """Run a statement, with a parameter for each ``?``. It is never resent once it may have left."""
        self.client.execute(sql, params)

    def query(self, sql: str, params: Sequence[Any] = (), *, timeout: float | None = None) -> Result:
        """Run a query, with a parameter for each ``?``."""
        return self.client.query(sql, params, timeout=timeout)

    def close(self) -> None:
        self.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SessionPool(Session):
    """Sessions on an IoTDB server or cluster, for any number of threads.

    Without a ``database`` it writes to the tree model, and with one to that database's tables.
    """

    def __init__(
        self,
        url: str | Iterable[str] = "127.0.0.1:6667",
        *,
        username: str = "root",
        password: str = "root",
        database: str | None = None,
        zone_id: str | None = None,
        time_unit: str | None = None,
        pool_size: int = 4,
        min_size: int | None = None,
        fetch_size: int = DEFAULT_FETCH_SIZE,
        request_timeout: float = 120,
        retry_timeout: float = 60,
        ssl: SslOption = None,
        discover: bool = True,
        durable: bool = True,
        checkpoint_interval: float = 600,
        whole_numbers: str = "DOUBLE",
        **pool_options: Any,
    ) -> None:
        settings = Settings.parse(
            url,
            username=username,
            password=password,
            database=database,
            zone_id=zone_id,
            time_unit=time_unit,
            pool_size=pool_size,
            min_size=min_size,
            fetch_size=fetch_size,
            request_timeout=request_timeout,
            retry_timeout=retry_timeout,
            ssl=ssl,
            discover=discover,
            durable=durable,
            checkpoint_interval=checkpoint_interval,
            whole_numbers=whole_numbers,
            **pool_options,
        )
        super().__init__(Client(Executor(settings)))
        self._pool = self.client.executor.pool
        accumulator = RowAccumulator(self.client.tag_order, table=self.client.table_model)
        self._coalescer = Coalescer(self.client.executor, accumulator, self.client.inserter_on)
        self._writers: list[weakref.ref[Writer]] = []
        self._is_closed = self._is_disconnected = False
        at_exit(self.client, _checkpoint_at_exit)

    def insert_record(self, target: str, record: RowRecord) -> None:
        """Store one row in a device or table. Calls that find no free session share a request."""
        if not self.client.insert_record(target, record, wait=False):
            self._coalescer.insert(target, record)

    def _submit_record(self, target: str, record: RowRecord) -> Future[None]:
        """`insert_record` for asyncio. Not public, since `close` does not wait for these futures."""
        return self._coalescer.submit(target, record)

    def writer(
        self,
        *,
        max_delay: float = MAX_DELAY,
        max_bytes: int = MAX_BYTES,
        on_full: str = "block",
        on_error: Callable[[WriteError], object] | None = None,
        spool: str | os.PathLike[str] | None = None,
        spool_bytes: int = SPOOL_BYTES,
        types: Types | None = None,
        aligned: bool = True,
    ) -> Writer:
        """A buffer for single rows, which stores them as tablets in the background. Close it when done."""
        if self._is_closed:
            raise PoolClosed("the pool is closed")
        writer = Writer(
            self.client,
            max_delay=max_delay,
            max_bytes=max_bytes,
            on_full=on_full,
            on_error=on_error,
            spool=spool,
            spool_bytes=spool_bytes,
            types=types,
            aligned=aligned,
        )
        self._writers.append(weakref.ref(writer, self._writers.remove))
        return writer

    def checkpoint(self) -> None:
        """Return when all that the pool has written, through its writers too, is on the server's disk.

        Raises AuthError if the user may not FLUSH, and WriteError for rows that a crash may have taken.
        """
        checkpointer = self.client.checkpointer
        checkpointer.require_flush()
        for writer in self._open_writers():
            if not writer._buffer.is_closed:
                writer.flush()
        checkpointer.checkpoint(is_required=True)
        checkpointer.report_exposed(is_asked=True)
        self.client.check_casts()
        checkpointer.raise_failures()

    def close(self) -> None:
        """Drain the pool's writers, put its rows on the server's disk if the user may, and end its sessions.

        Raises WriteError if rows are lost, or may be.
        """
        self._close(is_in_a_hurry=False)

    def __exit__(self, *exception: object) -> None:
        self._close(is_in_a_hurry=exception[0] is not None)

    def _close(self, *, is_in_a_hurry: bool) -> None:
        was_closed, self._is_closed = self._is_closed, True
        deadline = monotonic() + CLOSE_TIMEOUT

        def drain(writer: Writer) -> None:
            writer.close(max(deadline - monotonic(), 0))

        def save(error: object, *_: object) -> None:
            if not was_closed:
                self._last_checkpoint(is_in_a_hurry=is_in_a_hurry or error is not None)

        with ExitStack() as stack:
            stack.callback(super().close)
            stack.callback(self.client.checkpointer.close)
            stack.push(save)
            for writer in self._open_writers():
                stack.callback(drain, writer)

    def _last_checkpoint(self, *, is_in_a_hurry: bool) -> None:
        """An error that is on its way to the user already is neither held up nor hidden."""
        checkpointer = self.client.checkpointer
        try:
            if self._is_disconnected and checkpointer.log.size:
                with suppress(Error):
                    self.reconnect()
            if not is_in_a_hurry:
                self.client.check_casts()
            checkpointer.save(monotonic() + _HURRIED_SECONDS if is_in_a_hurry else None)
        except Error as error:
            if not is_in_a_hurry:
                raise
            log.error("%s", error)

    def _open_writers(self) -> list[Writer]:
        return [writer for reference in self._writers.copy() if (writer := reference()) is not None]

    def session(self) -> Session:
        """Borrow one session, for statements that belong together such as ``USE``. Close it when done."""
        return Session(Client(self.client.executor.pin(), self.client))

    @property
    def is_active(self) -> bool:
        return self._pool.is_active

    def stats(self) -> PoolStats:
        return self._pool.stats()

    def resize(self, min_size: int | None = None, max_size: int | None = None) -> None:
        """Change the number of sessions on each node."""
        self._pool.resize(min_size, max_size)
        self._coalescer.resize()

    def disconnect(self) -> None:
        """Close every session, and open no more until `reconnect`."""
        self._is_disconnected = True
        self._pool.disconnect()

    def reconnect(self) -> None:
        self._is_disconnected = False
        self._pool.reconnect()

    def __repr__(self) -> str:
        settings = self.client.executor.settings
        return (
            f"SessionPool({[str(address) for address in settings.addresses]}, database={settings.database!r})"
        )


def _checkpoint_at_exit(client: Client) -> None:
    try:
        client.check_casts()
        client.checkpointer.save(exit_deadline(EXIT_PATIENCE))
    except Error as error:
        log.error("at exit, %s", error)
