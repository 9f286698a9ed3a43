"""The cursor, which fetches a query's rows page by page."""

import threading
from contextlib import suppress
from typing import Any, Self, cast

from iotpool._core.rpc.tsblock_decoder import decode
from iotpool._core.rpc.vector import Vector
from iotpool.cluster.executor import PinnedExecutor
from iotpool.data.types import DataType
from iotpool.errors import ConnectError, Error, OutcomeUnknown, PoolClosed, ServerError
from iotpool.protocol.connection import Connection

_VARIABLE_WIDTH = {DataType.TEXT, DataType.STRING, DataType.BLOB}
_BYTES_PER_CELL = 9  # The widest fixed-width value, and its null flag.
_PAGE_BYTES = 8 << 20
_MAX_BLOCKS_PER_PAGE = 64
_LONG_VALUES_HINT = " (if it always stops at the same row, raise the server's dn_thrift_max_frame_size)"


class Cursor:
    """An iterator over a query's pages. A page is a list with a `Vector` for each column.

    It holds the query's session until the last page has arrived. After a failure, every read fails alike.
    """

    def __init__(
        self, session: PinnedExecutor, connection: Connection, reply: Any, timeout_ms: int | None
    ) -> None:
        self._session: PinnedExecutor | None = session
        self._connection = connection
        self._query_id = reply.queryId
        self._timeout_ms = timeout_ms
        self._fetch_size = session.settings.fetch_size
        self._lock = threading.Lock()
        self._failure: BaseException | None = None
        self._blocks: list[bytes] = reply.queryResult or []
        self._blocks_per_page = 1

        self.names: list[str] = list(reply.columns or ())
        self.types = [DataType.__members__.get(name, DataType.STRING) for name in reply.dataTypeList or ()]
        self._positions = [1 + position for position in _positions(reply)]  # A block starts with its times.
        if reply.columns is not None and not reply.ignoreTimeStamp:
            self.names.insert(0, "Time")
            self.types.insert(0, DataType.TIMESTAMP)
            self._positions.insert(0, 0)
        type_at = dict(zip(self._positions, self.types, strict=True))
        self._block_types = [type_at.get(position) for position in range(max(type_at, default=0) + 1)]
        self._is_fixed_width = _VARIABLE_WIDTH.isdisjoint(self.types)
        if not reply.moreData:
            self._release()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> list[Vector]:
        with self._lock:
            if self._failure is not None:
                raise self._failure
            try:
                page = self._next_page()
            except BaseException as error:
                self._failure = error if isinstance(error, Exception) else Error("the query was interrupted")
                self._abandon()
                raise
        if page is None:
            raise StopIteration
        return page

    def close(self) -> None:
        with self._lock:
            self._failure, self._blocks = PoolClosed("the result is closed"), []
            try:
                if self._session is not None:
                    with suppress(Error):  # The query also ends when its socket is closed.
                        self._session.call(self._close_query, resend=False, on=self._connection)
                        self._release()
            finally:
                self._abandon()

    def _next_page(self) -> list[Vector] | None:
        while self._blocks or self._session is not None:
            blocks, self._blocks = self._blocks or self._fetch(), []
            try:
                vectors = decode(blocks, self._block_types)
            except ValueError as error:
                raise ServerError(f"the server sent a block of rows that cannot be read: {error}") from error
            page = cast(list[Vector], [vectors[position] for position in self._positions])
            if page and page[0].rows:
                growth = min(self._fetch_size / page[0].rows, _PAGE_BYTES / sum(map(len, blocks)))
                self._blocks_per_page = max(1, min(int(len(blocks) * growth), _MAX_BLOCKS_PER_PAGE))
                return page
        return None

    def _fetch(self) -> list[bytes]:
        assert self._session is not None
        try:
            replies = self._session.call(self._request_page, resend=False, on=self._connection)
        except (ConnectError, OutcomeUnknown) as error:
            hint = "" if self._is_fixed_width else _LONG_VALUES_HINT
            raise OutcomeUnknown(f"the result is incomplete: {error}{hint}") from error
        if not replies[-1].moreData:
            self._release()
        return [block for reply in replies for block in reply.queryResult or ()]

    def _request_page(self, connection: Connection) -> list[Any]:
        """Asks for the next page, in replies that stay under the server's frame limit.

        The server hangs up rather than send a larger reply, and a fetch cannot be repeated. It adds whole
        blocks to a reply until that has the rows asked for, so for text only a reply of one block is safe.
        """
        if self._is_fixed_width:
            room = min(connection.server.frame_limit // 4, _PAGE_BYTES)
            rows = min(self._fetch_size, max(1, room // (_BYTES_PER_CELL * len(self._block_types))))
            return [connection.fetch(self._query_id, rows, timeout_ms=self._timeout_ms)]
        return connection.fetch_many(self._query_id, self._blocks_per_page, timeout_ms=self._timeout_ms)

    def _close_query(self, connection: Connection) -> None:
        connection.close_query(self._query_id)

    def _release(self) -> None:
        """Gives the session back to the pool."""
        session, self._session = self._session, None
        if session is not None:
            session.close()

    def _abandon(self) -> None:
        """Has the pool replace the session. This does no I/O, so it can also serve as the finalizer."""
        session, self._session = self._session, None
        if session is not None:
            session.abandon()

    __del__ = _abandon


def _positions(reply: Any) -> list[int]:
    """Where each column lies among a block's values. A column that is selected twice is sent once."""
    names = reply.columns or ()
    by_name = reply.columnNameIndexMap or {}
    positions = reply.columnIndex2TsBlockColumnIndexList or [
        by_name.get(name, index) for index, name in enumerate(names)
    ]
    is_complete = len(names) == len(positions) == len(reply.dataTypeList or ())
    if not is_complete or not all(0 <= position < 1 << 20 for position in positions):
        raise ServerError("the server's description of the result's columns is malformed")
    return positions
