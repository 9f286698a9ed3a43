"""The result of a query, for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from iotpool.aio.threads import AsyncWrapper, Threads
from iotpool.query.result import Result, Row

T = TypeVar("T")


class AsyncResult(AsyncWrapper[Result]):
    """A `Result` whose pages are awaited.

    Cancelling a read closes the result, since the next read would miss the page that was on its way.
    """

    _CLOSES_IN_BACKGROUND = True

    def __init__(self, threads: Threads, result: Result) -> None:
        super().__init__(threads)
        self._value = self._result = result
        self.columns, self.types = result.columns, result.types

    def __aiter__(self) -> AsyncIterator[Row]:
        return self.rows()

    async def rows(self, *, ticks: bool = False) -> AsyncIterator[Row]:
        async for page in self.pages(ticks=ticks):
            for row in page:
                yield row

    def pages(self, *, ticks: bool = False) -> AsyncIterator[list[Row]]:
        return self._stream(lambda: self._result.pages(ticks=ticks))

    def batches(self) -> AsyncIterator[Any]:
        return self._stream(self._result.batches)

    async def to_arrow(self) -> Any:
        return await self._read(self._result.to_arrow)

    async def to_pandas(self) -> Any:
        return await self._read(self._result.to_pandas)

    async def to_polars(self) -> Any:
        return await self._read(self._result.to_polars)

    async def _stream(self, start: Callable[[], Iterator[T]]) -> AsyncIterator[T]:
        items = await self._read(start)  # It may have to import pyarrow.
        try:
            while (item := await self._read(lambda: next(items, None))) is not None:
                yield item
        except GeneratorExit:  # Without the GIL, what an idle thread made is not freed when it is dropped.
            self._threads.start(self._result.close)
            raise

    async def _read(self, call: Callable[[], T]) -> T:
        try:
            return await self._threads.run(call)
        except asyncio.CancelledError:
            self._threads.start(self._result.close)
            raise
