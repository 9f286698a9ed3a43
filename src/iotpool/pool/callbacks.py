"""Calls a pool's `on_count_change` and `on_state_change`."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from iotpool.pool.process import log, spawn

CountCallback = Callable[[Any, int], object]
StateCallback = Callable[[Any, bool], object]

DRAIN_SECONDS = 1.0


def spawn_or_run(name: str, work: Callable[..., object], *arguments: object) -> None:
    """Run a job of the maintenance thread on another, or right here if none can be started.

    That only delays maintenance, since no job waits for it without a timeout.
    """
    try:
        spawn(name, work, *arguments)
    except RuntimeError:
        work(*arguments)


class Listener(NamedTuple):
    """The callbacks of a pool or of its group, and the server id to call them with."""

    server_id: Any
    on_count_change: CountCallback | None
    on_state_change: StateCallback | None


class Callbacks:
    """A pool's listeners. They are called in order on their own thread, so may block, raise or use the pool.

    Only the maintenance thread reports changes.
    """

    def __init__(self) -> None:
        self.listeners: dict[object, Listener] = {}
        self.reset()

    def reset(self) -> None:
        self._count = 0
        self._connected: bool | None = None
        self._lock = threading.Lock()
        self._calls: deque[tuple[Callable[..., object], tuple[object, ...]]] = deque()
        self._watchers: list[SimpleQueue[None]] = []
        self._thread_id: int | None = None

    def report(self, count: int, connected: bool | None) -> None:
        """Pass on what has changed. `connected` is None while nothing is known."""
        if count != self._count:
            self._count = count
            for listener in self.listeners.copy().values():
                self._post(listener.on_count_change, listener.server_id, count)
        if connected is not None and connected != self._connected:
            self._connected = connected
            for listener in self.listeners.copy().values():
                self._post(listener.on_state_change, listener.server_id, connected)

    def add(self, key: object, listener: Listener) -> None:
        """Add a listener, and tell it how things stand."""
        self.listeners[key] = listener
        if self._count:
            self._post(listener.on_count_change, listener.server_id, self._count)
        if self._connected is not None:
            self._post(listener.on_state_change, listener.server_id, self._connected)

    def remove(self, key: object) -> None:
        self.listeners.pop(key, None)

    def drain(self) -> None:
        """Wait briefly for the calls posted so far. Any thread may call this."""
        if self._thread_id != threading.get_ident():
            done: SimpleQueue[None] = SimpleQueue()
            self._watchers.append(done)
            if self._calls:
                with suppress(Empty):
                    done.get(timeout=DRAIN_SECONDS)
            self._watchers.remove(done)

    def _post(self, callback: Callable[..., object] | None, *arguments: object) -> None:
        if callback is None:
            return
        with self._lock:
            self._calls.append((callback, arguments))
            is_first = len(self._calls) == 1
        if is_first:
            spawn_or_run("callbacks", self._deliver)

    def _deliver(self) -> None:
        more = True
        while more:
            self._thread_id = threading.get_ident()
            callback, arguments = self._calls[0]
            try:
                callback(*arguments)
            except BaseException:
                log.exception("a pool callback failed")
            self._thread_id = None
            with self._lock:
                self._calls.popleft()
                more = bool(self._calls)
        for watcher in self._watchers.copy():
            watcher.put(None)
