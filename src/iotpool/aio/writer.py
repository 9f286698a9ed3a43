"""The batching writer, for asyncio."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from iotpool.aio.threads import AsyncWrapper, Threads

if TYPE_CHECKING:
    from iotpool.writer import Writer, WriterStats

_ROWS_BETWEEN_YIELDS = 1024


class AsyncWriter(AsyncWrapper["Writer"]):
    """A `Writer` whose callers await room. A cancelled `write` has not accepted its row."""

    def __init__(self, threads: Threads, create: Callable[[], Awaitable["Writer"]]) -> None:
        super().__init__(threads)
        self._make = create
        self._rows = 0

    async def write(
        self,
        target: str,
        time: Any,
        fields: Mapping[str, Any],
        tags: Mapping[str, Any] | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        writer = self._value or await self._opened()
        await self._put(writer, writer.try_write, target, time, fields, tags, attributes)

    async def appender(
        self, target: str, names: Sequence[str], tags: Mapping[str, Any] | None = None
    ) -> Callable[[Any, Sequence[Any]], Awaitable[None]]:
        writer = await self._opened()
        return partial(self._put, writer, writer.appender(target, names, tags).try_write)

    async def spooled(self) -> None:
        """Returns when the rows written so far are in the spool."""
        future = await self._threads.run((await self._opened()).spooled)
        await self._threads.wait(future)
        future.result()

    async def flush(self, timeout: float | None = None, *, durable: bool = False) -> None:
        await self._threads.run(partial((await self._opened()).flush, timeout, durable=durable))

    async def close(self, timeout: float = 60) -> None:
        await self._close(lambda writer: writer.close(timeout))

    async def stats(self) -> "WriterStats":
        return (await self._opened()).stats()

    async def _create(self) -> "Writer":
        return await self._make()

    async def _put(self, writer: "Writer", try_write: Callable[..., bool], *row: Any) -> None:
        self._rows += 1
        if self._rows % _ROWS_BETWEEN_YIELDS == 0:  # A producer that never waits must not hog the loop.
            await asyncio.sleep(0)
        while not try_write(*row):
            await self._threads.wait(writer.room(), cancel_job=True)
