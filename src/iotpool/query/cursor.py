"""Fetches a query's pages over the session that started it, and gives the session back after the last."""

import threading
from time import monotonic
from typing import Any, cast

from iotpool._core.rpc.tsblock_decoder import decode
from iotpool._core.rpc.vector import Vector
from iotpool.cluster.executor import PinnedExecutor
from iotpool.data.types import DataType
from iotpool.errors import ConnectError, Error, OutcomeUnknown, PoolClosed, ServerError
from iotpool.protocol.connection import Connection

_UNBOUNDED = {DataType.TEXT, DataType.STRING, DataType.BLOB}
_BYTES_A_CELL = 9  # The widest value, and its null flag.
_PAGE_BYTES = 8 << 20
_MOST_BLOCKS_AT_ONCE = 64
_LONG_VALUES_HINT = (
    " (if that recurs at one place, the values there exceed the server's dn_thrift_max_frame_size)"
)


class Pages:
    """Iterates over pages, each a Vector for every column. Once it has failed, it keeps failing."""

    def __init__(
        self,
        session: PinnedExecutor,
        connection: Connection,
        reply: Any,
        timeout_ms: int | None,
        deadline: float,
    ) -> None:
        self._session: PinnedExecutor | None = session
        self._connection = connection
        self._query_id = reply.queryId
        self._timeout_ms = timeout_ms
        self._deadline = deadline
        self._fetch_size = session.settings.fetch_size
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._blocks: list[bytes] = reply.queryResult or []
        self._blocks_at_once = 1

        self.names: list[str] = list(reply.columns or ())
        self.types = [DataType.__members__.get(name, DataType.STRING) for name in reply.dataTypeList or ()]
        self._positions = [1 + position for position in _positions(reply)]  # A block starts with its times.
        if reply.columns is not None and not reply.ignoreTimeStamp:
            self.names.insert(0, "Time")
            self.types.insert(0, DataType.TIMESTAMP)
            self._positions.insert(0, 0)
        kinds = dict(zip(self._positions, self.types, strict=True))
        self._kinds = [kinds.get(position) for position in range(max(kinds, default=0) + 1)]
        self._is_bounded = _UNBOUNDED.isdisjoint(self.types)
        if not reply.moreData:
            self._release()

    def __iter__(self) -> "Pages":
        return self

    def __next__(self) -> list[Vector]:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            try:
                return self._next_page()
            except StopIteration:
                raise
            except BaseException as error:
                self._failure = error if isinstance(error, Exception) else Error("the query was interrupted")
                self._abandon()
                raise

    def close(self) -> None:
        with self._lock:
            self._failure, self._blocks = PoolClosed("the result is closed"), []
            if self._session is None:
                return
            try:
                self._session.call(self._close_query, resend=False, on=self._connection)
                self._release()
            except Error:
                pass  # The query ends with its socket just as well.
            finally:
                self._abandon()

    def __del__(self) -> None:
        # Telling the server would mean I/O in a finalizer, so the socket goes, and the pool opens another.
        self._abandon()

    def _next_page(self) -> list[Vector]:
        while self._blocks or self._session is not None:
            blocks, self._blocks = self._blocks or self._fetch(), []
            try:
                vectors = decode(blocks, self._kinds)
            except ValueError as error:
                raise ServerError(f"the server sent a block of rows that cannot be read: {error}") from error
            page = cast(list[Vector], [vectors[position] for position in self._positions])
            if page and page[0].rows:
                self._size_next_page(page[0].rows, blocks)
                return page
        raise StopIteration

    def _size_next_page(self, rows: int, blocks: list[bytes]) -> None:
        share = min(self._fetch_size / rows, _PAGE_BYTES / sum(map(len, blocks)))
        self._blocks_at_once = max(1, min(int(len(blocks) * share), _MOST_BLOCKS_AT_ONCE))

    def _fetch(self) -> list[bytes]:
        assert self._session is not None
        try:
            replies = self._session.call(self._request_page, resend=False, on=self._connection)
        except (ConnectError, OutcomeUnknown) as error:
            hint = "" if self._is_bounded else _LONG_VALUES_HINT
            raise OutcomeUnknown(f"the result is incomplete: {error}{hint}") from error
        if not replies[-1].moreData:
            self._release()
            if monotonic() >= self._deadline:  # IoTDB 2.0.1-beta can pass a timeout off as the end.
                raise ServerError("the result may be incomplete: the query timed out", code=720)
        return [block for reply in replies for block in reply.queryResult or ()]

    def _request_page(self, connection: Connection) -> list[Any]:
        """A server hangs up rather than send a reply over its frame limit, and a fetch cannot be repeated.

        It adds whole blocks to a reply until that has the rows asked for. So where a row's size has no
        bound, only a reply of one block is safe, and a page is made of several such replies.
        """
        if self._is_bounded:
            room = min(connection.server.frame_limit // 4, _PAGE_BYTES)
            rows = min(self._fetch_size, max(1, room // (_BYTES_A_CELL * len(self._kinds))))
            return [connection.fetch(self._query_id, rows, timeout_ms=self._timeout_ms)]
        return connection.fetch_many(self._query_id, self._blocks_at_once, timeout_ms=self._timeout_ms)

    def _close_query(self, connection: Connection) -> None:
        connection.close_query(self._query_id)

    def _release(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _abandon(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.abandon()


def _positions(reply: Any) -> list[int]:
    """Where each column lies among a block's values. One that is selected twice is sent once."""
    names = reply.columns or ()
    by_name = reply.columnNameIndexMap or {}
    positions = reply.columnIndex2TsBlockColumnIndexList or [
        by_name.get(name, index) for index, name in enumerate(names)
    ]
    if not len(names) == len(positions) == len(reply.dataTypeList or ()) or not all(
        0 <= position < 1 << 20 for position in positions
    ):
        raise ServerError("the server's description of the result's columns is malformed")
    return positions
