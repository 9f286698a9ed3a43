"""Carries one file at a time to the server, in a thread of its own, and again if it is cut off."""

import queue
import threading

from iotpool.cluster.executor import Executor
from iotpool.cluster.retry import RETRIABLE, Retry
from iotpool.errors import ConnectError, OutcomeUnknown, PoolTimeout
from iotpool.pool.process import spawn
from iotpool.tsfile import FileLoader, TsFile


class Courier:
    """Its thread reads only finished files, never the caller's data."""

    def __init__(self, caller: Executor, loader: FileLoader) -> None:
        self._caller, self._loader = caller, loader
        self._files: queue.SimpleQueue[TsFile | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._closed = threading.Event()
        spawn("tsfile", self._run)

    def start(self, file: TsFile) -> None:
        self._files.put(file)

    def wait(self) -> None:
        """Returns when the file is loaded, or raises why it was not."""
        if error := self._outcomes.get():  # every step of a transfer has a deadline
            raise error

    def close(self) -> None:
        """Does not wait. A file is given up unless the server is loading it already."""
        self._closed.set()
        self._files.put(None)

    def _run(self) -> None:
        while (file := self._files.get()) is not None:
            try:
                self._deliver(file)
            except BaseException as error:
                self._outcomes.put(error)
            else:
                self._outcomes.put(None)
            del file

    def _deliver(self, file: TsFile) -> None:
        caller = self._caller
        retry = Retry(resend=True, wait_timeout=0, retry_timeout=caller.settings.retry_timeout, deadline=None)
        while file and not self._closed.is_set():
            try:
                self._loader.upload(file, lambda: not self._closed.is_set())
                return
            except (*RETRIABLE, PoolTimeout) as error:
                # No pool paces these attempts, so one that never left must pause too.
                never_left = isinstance(error, ConnectError | PoolTimeout)
                retry.pause_or_raise(
                    OutcomeUnknown(f"a file was not loaded: {error}") if never_left else error
                )
