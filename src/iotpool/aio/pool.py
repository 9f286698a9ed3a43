"""`AsyncSessionPool` and `AsyncSession`."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from iotpool.aio.result import AsyncResult
from iotpool.aio.threads import AsyncWrapper, Limiter, Threads, close
from iotpool.aio.writer import AsyncWriter
from iotpool.cluster.settings import Settings
from iotpool.data.rows import RowRecord, Tablet
from iotpool.pool import PoolStats
from iotpool.session_pool import Session, SessionPool

if TYPE_CHECKING:
    from iotpool.frame import Report

S = TypeVar("S", bound=Session)
R = TypeVar("R", RowRecord, Tablet)
T = TypeVar("T")

_SPARE_THREADS = 16


class _Calls(AsyncWrapper[S]):
    """What a pool and a borrowed session share. See `Session` for the meaning of each method."""

    _limiter: Limiter

    async def insert_record(self, target: str, record: RowRecord) -> None:
        await self._call(Session.insert_record, target, _snapshot(record))

    async def insert_records(self, pairs: Iterable[tuple[str, RowRecord]]) -> None:
        copies = await self._copy(lambda: [(target, _snapshot(record)) for target, record in pairs])
        await self._call(Session.insert_records, copies)

    async def insert_tablet(self, tablet: Tablet) -> None:
        await self.insert_tablets([tablet])

    async def insert_tablets(self, tablets: Iterable[Tablet]) -> None:
        await self._call(Session.insert_tablets, await self._copy(lambda: list(map(_snapshot, tablets))))

    async def write_frame(self, frame: Any, target: str | None = None, **options: Any) -> "Report":
        """A frame is too large to copy, so a cancelled task waits until the write has stopped."""
        stop = threading.Event()
        write = partial(_write_frame, await self._opened(), stop, frame, target, **options)
        return await self._threads.run(write, limiter=self._limiter, stop=stop)

    async def read_frame(self, target: str, **options: Any) -> Any:
        return await self._call(partial(Session.read_frame, **_copy_value(options)), target)

    async def execute(self, sql: str, params: Sequence[Any] = ()) -> None:
        await self._call(Session.execute, sql, _snapshot_params(params))

    async def query(
        self, sql: str, params: Sequence[Any] = (), *, timeout: float | None = None
    ) -> AsyncResult:
        start = partial((await self._opened()).query, sql, _snapshot_params(params), timeout=timeout)
        return AsyncResult(self._threads, await self._threads.run(start, limiter=self._limiter, undo=close))

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        return await self._threads.run(
            partial(method, await self._opened(), *arguments), limiter=self._limiter
        )

    async def _copy(self, make: Callable[[], T]) -> T:
        """An insert outlives a cancelled task, whose data may then change, so it works on a copy."""
        return await self._threads.run(make, limiter=self._limiter, stop=threading.Event())


class AsyncSession(_Calls[Session]):
    """One borrowed session."""

    _CLOSES_IN_BACKGROUND = True

    def __init__(self, pool: "AsyncSessionPool") -> None:
        super().__init__(pool._threads)
        self._pool = pool
        self._limiter = Limiter(1)

    async def _create(self) -> Session:
        pool = await self._pool._opened()
        return await self._threads.run(pool.session, limiter=self._pool._limiter, undo=close)


class AsyncSessionPool(_Calls[SessionPool]):
    """A `SessionPool` for one event loop. It takes the same arguments, and its methods are coroutines."""

    def __init__(self, url: str | Iterable[str] = "127.0.0.1:6667", **options: Any) -> None:
        super().__init__(Threads())
        url = list(url) if isinstance(url, Iterator) else url
        self._settings = Settings.parse(url, **options)
        self._connect = partial(SessionPool, url, **options)
        self._limiter = Limiter(0)

    __init__.__signature__ = inspect.signature(SessionPool.__init__)  # type: ignore[attr-defined]

    async def insert_record(self, target: str, record: RowRecord) -> None:
        """Calls that find no free session share a request, and each still gets its own outcome."""
        job = (self._value or await self._opened())._submit_record(target, record)
        await self._threads.wait(job, cancel_job=True)
        job.result()

    def session(self) -> AsyncSession:
        return AsyncSession(self)

    def writer(self, **options: Any) -> AsyncWriter:
        async def create() -> Any:
            return await self._threads.run(partial((await self._opened()).writer, **options), undo=close)

        return AsyncWriter(self._threads, create)

    @property
    def is_active(self) -> bool:
        return self._value is not None and self._value.is_active

    async def stats(self) -> PoolStats:
        return (await self._opened()).stats()

    async def resize(self, min_size: int | None = None, max_size: int | None = None) -> None:
        pool = await self._opened()
        await self._threads.run(partial(pool.resize, min_size, max_size))
        self._fit_limiter(pool)

    async def checkpoint(self) -> None:
        await self._threads.run((await self._opened()).checkpoint)

    async def disconnect(self) -> None:
        await self._threads.run((await self._opened()).disconnect)

    async def reconnect(self) -> None:
        await self._threads.run((await self._opened()).reconnect)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            self._threads.shut_down()

    async def _create(self) -> SessionPool:
        pool = await self._threads.run(self._connect, undo=close)
        self._fit_limiter(pool)
        return pool

    def _fit_limiter(self, pool: SessionPool) -> None:
        self._limiter.timeout = pool.client.executor.pool.wait_timeout
        self._limiter.grow_to(pool.stats().max_size + _SPARE_THREADS)

    def __repr__(self) -> str:
        addresses = [str(address) for address in self._settings.addresses]
        return f"AsyncSessionPool({addresses}, database={self._settings.database!r})"


def _write_frame(
    session: Session,
    stop: threading.Event,
    frame: Any,
    target: str | None,
    progress: Any = False,
    **options: Any,
) -> "Report":
    from iotpool.frame.progress import progress_bar

    def step(report: "Report") -> None:
        if stop.is_set():
            raise InterruptedError("the task was cancelled")
        if callable(progress):
            progress(report)
        elif progress:
            show(report.rows)

    with ExitStack() as stack:
        if progress and not callable(progress):
            show = stack.enter_context(progress_bar(len(frame) if isinstance(frame, Sized) else None))
        return session.write_frame(frame, target, progress=step, **options)


def _snapshot(rows: R) -> R:
    if not isinstance(rows, RowRecord | Tablet):
        return rows  # The insert says what is wrong with it.
    return replace(rows, **{name: _copy_value(getattr(rows, name)) for name in rows.__slots__})


def _snapshot_params(params: Sequence[Any]) -> Sequence[Any]:
    return list(map(_copy_value, params)) if isinstance(params, list | tuple) else params


def _copy_value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copy_value(item) for name, item in value.items()}
    if isinstance(value, memoryview):
        return np.array(value).data
    if hasattr(value, "copy"):
        return value.copy()
    return copy.copy(value) if hasattr(value, "append") else value  # array.array has no copy()
