"""The one sender: keeps several requests in flight, without changing which write of a point is last."""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any, NamedTuple, Protocol, TypeVar

from iotpool.cluster.retry import longer
from iotpool.data.batch import Batch
from iotpool.pool.process import spawn

T = TypeVar("T")

AGAIN = object()
"""A job returns this to be run again after a pause. It keeps its place in the order."""

_IDLE_SECONDS = 1.0


class Scope(Protocol):
    """What a job writes. Jobs whose scopes overlap run one after the other."""

    def overlaps(self, earlier: Any) -> bool: ...


class Lane(NamedTuple):
    """The devices whose hash is ``number`` modulo ``lanes``, at any time."""

    number: int
    lanes: int

    def overlaps(self, earlier: "Lane") -> bool:
        return self.lanes != earlier.lanes or self.number == earlier.number


class DeviceSpans:
    """The devices of one request, each between its first and its last time."""

    def __init__(self, group: Sequence[Batch]) -> None:
        self._group = group

    @cached_property
    def _spans(self) -> dict[Hashable, tuple[int, int]]:
        spans: dict[Hashable, tuple[int, int]] = {}
        for batch in self._group:
            for key, (first, last) in zip(batch.device_keys(), batch.spans().tolist(), strict=True):
                earlier = spans.get(key, (first, last))
                spans[key] = min(first, earlier[0]), max(last, earlier[1])
        return spans

    def overlaps(self, earlier: "DeviceSpans") -> bool:
        mine, theirs = self._group[0], earlier._group[0]
        if len(self._group) == len(earlier._group) == 1 and mine.times is theirs.times and not mine.repeats:
            return False  # They are different parts of one batch.
        if mine.devices.table != theirs.devices.table:
            return False
        # Keys under other tags cannot be compared, and an attribute's last value wins whatever its time.
        if mine.devices is not theirs.devices and (
            mine.devices.tag_names != theirs.devices.tag_names or mine.devices.attribute_names
        ):
            return True
        spans = earlier._spans
        return any(
            key in spans and first <= spans[key][1] and spans[key][0] <= last
            for key, (first, last) in self._spans.items()
        )


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    scope: Scope
    on_done: Callable[[Any], object] | None
    after: list["_Job"]
    pause: float = 0.0
    not_before: float = 0.0
    is_running: bool = False
    is_done: bool = False
    result: Any = None


class Sender:
    """Runs jobs on up to ``width()`` threads, which come and go with the work.

    One thread at a time submits. After a job has raised, no other starts until `wait` has told of that.
    """

    def __init__(self, name: str, width: Callable[[], int]) -> None:
        self._name, self._width = name, width
        self._changed = threading.Condition()
        self._jobs: list[_Job] = []  # in order: those that are not done, or whose `on_done` is still due
        self._threads: set[threading.Thread] = set()
        self._failure: BaseException | None = None
        self._is_closed = False

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def submit(
        self,
        work: Callable[[], T],
        scope: Scope,
        on_done: Callable[[T], object] | None = None,
        *,
        delay: float = 0,
    ) -> None:
        """Queues a job, and returns at once. ``on_done`` gets its result, in `wait` and in order."""
        after = [job for job in self._jobs.copy() if not job.is_done and scope.overlaps(job.scope)]
        width = self._width()
        with self._changed:
            self._jobs.append(_Job(work, scope, on_done, after, not_before=monotonic() + delay))
            self._threads = {thread for thread in self._threads if thread.is_alive()}
            if len(self._threads) < min(width, sum(not job.is_done for job in self._jobs)):
                with suppress(RuntimeError):  # See `run_if_no_thread`.
                    self._threads.add(spawn(self._name, self._serve))
            self._changed.notify_all()

    def cancel(self, work: Callable[[], object]) -> None:
        """Drops the job that was submitted with this ``work`` and has not begun."""
        with self._changed:
            for job in [job for job in self._jobs if job.work is work]:
                job.is_done, job.after = True, []
                self._jobs.remove(job)
            self._changed.notify_all()

    def hurry(self) -> None:
        """Ends the delays that `submit` was given."""
        with self._changed:
            for job in self._jobs:
                job.not_before = job.not_before if job.pause else 0
            self._changed.notify_all()

    def run_if_no_thread(self) -> bool:
        """Runs one job here if the process could start no thread, as at its limit or during exit."""
        with self._changed:
            job = None if self._threads else self._take()
        return job is not None and self._run(job)

    def wait(self, at_most: int = 0) -> None:
        """Returns when at most so many jobs are left.

        Before it raises, it waits for the running ones, which could else land after the caller's next write.
        """
        try:
            while self._finish_first_job(at_most):
                pass
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.wait_for(lambda: not any(job.is_running for job in self._jobs))
                jobs, self._jobs, self._failure = self._jobs, [], None
            for job in jobs:
                if job.is_done and job.on_done is not None:
                    with suppress(Exception):
                        job.on_done(job.result)
            raise

    def close(self) -> None:
        """Drops the jobs that have not begun, and lets the threads end. It does not wait."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def join(self, timeout: float | None = None) -> bool:
        """After `close`, waits for the jobs that were running. False if time ran out."""
        with self._changed:
            return self._changed.wait_for(lambda: not any(job.is_running for job in self._jobs), timeout)

    def _finish_first_job(self, at_most: int) -> bool:
        with self._changed:
            if self._failure is not None:
                raise self._failure
            job = self._jobs.pop(0) if self._jobs and self._jobs[0].is_done else None
            if job is None and len(self._jobs) <= at_most:
                return False
            if job is None and self._threads:
                self._changed.wait()
        if job is None:
            self.run_if_no_thread()
        elif job.on_done is not None:
            job.on_done(job.result)
        return True

    def _take(self) -> _Job | None:
        if self._failure is None and not self._is_closed:
            now = monotonic()
            for job in self._jobs:
                is_due = not (job.is_running or job.is_done) and job.not_before <= now
                if is_due and all(earlier.is_done for earlier in job.after):
                    job.is_running = True
                    return job
        return None

    def _serve(self) -> None:
        while (job := self._await_job()) is not None:
            self._run(job)
            del job

    def _await_job(self) -> _Job | None:
        with self._changed:
            idle_until = monotonic() + _IDLE_SECONDS
            while (job := self._take()) is None:
                now, left = monotonic(), [job for job in self._jobs if not job.is_done]
                is_needed = len(left) >= len(self._threads) and self._failure is None
                if self._is_closed or (now >= idle_until and not is_needed):
                    self._threads.discard(threading.current_thread())
                    return None
                pauses = [job.not_before - now for job in left if job.not_before > now]
                self._changed.wait(min(pauses, default=_IDLE_SECONDS))
            return job

    def _run(self, job: _Job) -> bool:
        failure = None
        try:
            job.result = job.work()
        except BaseException as error:
            failure = error
        with self._changed:
            job.is_running = False
            if failure is not None:
                self._failure = self._failure or failure
            elif job.result is AGAIN:
                job.pause = longer(job.pause)
                job.not_before = monotonic() + job.pause
            else:
                job.is_done, job.after = True, []
                if job.on_done is None:
                    self._jobs.remove(job)
            self._changed.notify_all()
        return True
