"""Runs several reads at once, and hands what they produce to one thread."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from iotpool.cluster.executor import Executor, PinnedExecutor

Job = TypeVar("Job")
Item = TypeVar("Item")

_ENDED = object()
_MAX_THREADS = 4
_SECONDS_TO_STOP = 3


def threads_for(executor: Executor) -> int:
    """How many of an executor's sessions one read may use."""
    return 1 if isinstance(executor, PinnedExecutor) else min(executor.settings.pool_size, _MAX_THREADS)


def in_parallel(
    read: Callable[[Job], Iterator[Item]], jobs: Iterable[Job], threads: int
) -> Generator[tuple[Job, Item], None, None]:
    """Yields ``(job, item)`` for each item of ``read(job)``. The items of one job keep their order.

    A thread waits while its item has not been taken, so memory is bounded. The first error is raised here.
    Once this generator is closed, each thread stops at its next item.
    """
    waiting = deque(jobs)
    threads = min(threads, len(waiting))
    if threads <= 1:
        yield from ((job, item) for job in waiting for item in read(job))
        return
    results: queue.SimpleQueue[Any] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(1), threading.Event()

    def work() -> None:
        try:
            while (job := _next_of(waiting)) is not None:
                for item in read(job):
                    room.acquire()
                    if stopped.is_set():
                        return
                    results.put((job, item))
                    del item  # It may be large.
        except BaseException as error:
            results.put(error)
        finally:
            results.put(_ENDED)

    workers = []
    try:
        for _ in range(threads):
            # A daemon, so that Ctrl-C need not wait long for a server that does not answer.
            worker = threading.Thread(target=work, name="iotpool-read", daemon=True)
            worker.start()
            workers.append(worker)
        for _ in workers:
            while (result := results.get()) is not _ENDED:
                if isinstance(result, BaseException):
                    raise result
                room.release()
                yield result
    finally:
        waiting.clear()
        stopped.set()
        room.release(threads)
        for worker in workers:
            worker.join(_SECONDS_TO_STOP / threads)


def _next_of(jobs: deque[Job]) -> Job | None:
    with suppress(IndexError):
        return jobs.popleft()
    return None
