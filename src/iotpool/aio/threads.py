"""Runs blocking calls for tasks. A thread cannot be cancelled, so a call always runs to its end."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

from iotpool.errors import PoolClosed, PoolTimeout


class Closable(Protocol):
    def close(self) -> None: ...


T = TypeVar("T")
C = TypeVar("C", bound=Closable)


class Threads:
    """The threads of one async pool, and the waiting for their results on the event loop."""

    def __init__(self) -> None:
        # No limit: the call that would free a session must never queue behind calls that wait for one.
        self._executor: ThreadPoolExecutor | None = ThreadPoolExecutor(
            1 << 16, thread_name_prefix="iotpool-aio"
        )
        self._finished: deque[asyncio.Future[None]] = deque()
        self._waking: asyncio.AbstractEventLoop | None = None

    def start(self, call: Callable[[], T]) -> Future[T]:
        if (executor := self._executor) is not None:
            return executor.submit(call)
        # After `shut_down`, a result that has arrived can still be read.
        return ThreadPoolExecutor(1, thread_name_prefix="iotpool-aio").submit(call)

    def shut_down(self) -> None:
        """An executor's threads end once nobody refers to it."""
        self._executor = None

    async def wait(self, job: Future[T], *, cancel_job: bool = False) -> None:
        """Awaits a job, waking the loop once for many. With `cancel_job`, cancelling the task cancels it."""
        waiter = asyncio.get_running_loop().create_future()
        job.add_done_callback(lambda _: self._note_end(waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            if cancel_job:
                job.cancel()
            raise

    def _note_end(self, waiter: asyncio.Future[None]) -> None:
        if waiter.cancelled():
            return
        self._finished.append(waiter)
        if self._waking is not (loop := waiter.get_loop()):
            self._waking = loop
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._waking = None
        while self._finished:
            if not (waiter := self._finished.popleft()).done():
                waiter.set_result(None)

    async def run(
        self,
        call: Callable[[], T],
        *,
        limiter: "Limiter | None" = None,
        undo: Callable[[T], object] | None = None,
        stop: threading.Event | None = None,
    ) -> T:
        """Runs a call on a thread. If the task is cancelled, `undo` gets what the call returns.

        A call that reads the caller's data has `stop`, which is then set, and the task waits for its end.
        """
        if limiter is not None:
            await limiter.acquire()
        try:
            job = self.start(call)
        except BaseException:
            if limiter is not None:
                limiter.release()
            raise
        if limiter is not None:
            job.add_done_callback(partial(limiter.release_from_thread, asyncio.get_running_loop()))
        try:
            await self.wait(job)
        except asyncio.CancelledError:
            if undo is not None:
                job.add_done_callback(lambda _: job.exception() or self.start(lambda: undo(job.result())))
            if stop is not None:
                stop.set()
                while not job.done():
                    with suppress(asyncio.CancelledError):
                        await self.wait(job)
            raise
        return job.result()


class Limiter:
    """A semaphore on the calls that run at once. Other tasks wait on the loop, where they cost no thread."""

    def __init__(self, limit: int) -> None:
        self.timeout: float | None = None
        self._limit = limit
        self._semaphore = asyncio.Semaphore(limit)

    async def acquire(self) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                await self._semaphore.acquire()
        except TimeoutError as error:
            raise PoolTimeout(f"no session became free within {self.timeout:g} s") from error

    def release(self) -> None:
        self._semaphore.release()

    def release_from_thread(self, loop: asyncio.AbstractEventLoop, _: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self.release)

    def grow_to(self, limit: int) -> None:
        while self._limit < limit:
            self._limit += 1
            self.release()


class AsyncWrapper(Generic[C]):
    """The async face of a blocking object, which is made by ``async with``, by ``await`` or on first use."""

    _CLOSES_IN_BACKGROUND: ClassVar[bool] = False
    """Whether a cancelled task may leave without waiting for the close."""

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self._value: C | None = None
        self._opening = asyncio.Lock()
        self._closed = False

    async def _create(self) -> C:
        raise NotImplementedError

    async def _opened(self) -> C:
        if self._value is not None:
            return self._value
        async with self._opening:
            if self._value is None and not self._closed:
                self._value = await self._create()
                if self._closed:
                    await self.close()
            if self._value is None:
                raise PoolClosed(f"the {type(self).__name__} is closed")
            return self._value

    async def open(self) -> Self:
        await self._opened()
        return self

    async def close(self) -> None:
        await self._close(close)

    async def _close(self, how: Callable[[C], object]) -> None:
        self._closed = True
        if self._value is not None:
            await self._threads.run(partial(how, self._value))

    def __await__(self) -> Generator[Any, None, Self]:
        return self.open().__await__()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind is asyncio.CancelledError and self._CLOSES_IN_BACKGROUND and self._value is not None:
            self._threads.start(self._value.close)
        else:
            await self.close()


def close(value: Closable) -> None:
    value.close()
