"""One SessionPool in each worker process."""

import ssl
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from typing import Any, Self

import dask
import distributed

from iotpool.cluster.settings import Settings
from iotpool.errors import Error, PoolClosed
from iotpool.session_pool import SessionPool

_INITIALIZER = "multiprocessing.initializer"

_pools: dict[str, SessionPool | None] = {}
"""None once closed, since Dask lets the other tasks run on after one has failed."""
_passwords: dict[str, str] = {}
_handovers: dict[str, ExitStack] = {}
"""In the process that made a handle, what takes its password back."""
_lock = threading.Lock()


class SharedPool:
    """A handle to pass to tasks, whose `get` gives the pool of the process that runs them.

    Made from a pool, it carries that pool's settings, but not its password: that goes straight to the
    worker processes. Made from a function that opens a pool, it carries only the function. Closing it
    closes every pool that it opened.
    """

    def __init__(self, pool: SessionPool | Callable[[], SessionPool]) -> None:
        self._token = uuid.uuid4().hex
        self._lends_own = isinstance(pool, SessionPool)
        if isinstance(pool, SessionPool):
            settings = pool.client.executor.settings
            self._open: Callable[[], SessionPool] = partial(_open, self._token, _options(settings))
            _handovers[self._token] = _hand_over(_Password(self._token, settings.password))
            _pools[self._token] = pool
        elif callable(pool):
            self._open = pool
        else:
            raise TypeError(f"need a SessionPool or a function that opens one, not {type(pool).__name__}")

    def get(self) -> SessionPool:
        with _lock:
            if self._token not in _pools:
                _pools[self._token] = self._open()
            pool = _pools[self._token]
        if pool is None:
            raise PoolClosed("the shared pool is closed")
        return pool

    def close(self) -> None:
        if self._lends_own:
            _pools[self._token] = None
        outcomes = {}
        with _handovers.pop(self._token, ExitStack()):
            with suppress(ValueError, OSError):  # There is no cluster, or no longer one.
                outcomes = distributed.default_client().run(_close, self._token, on_error="return")
            _close(self._token)
        # Closing takes a worker's last checkpoint, so its error may be about rows. A dead worker has none.
        for outcome in outcomes.values():
            if isinstance(outcome, Error):
                raise outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        return f"SharedPool({self._token[:8]})"


class _Password(distributed.WorkerPlugin):  # type: ignore[misc]
    """Leaves a password in each worker process, also in one that starts later, outside any task graph."""

    def __init__(self, token: str, password: str) -> None:
        self.name, self._token, self._password = f"iotpool-{token}", token, password

    def setup(self, worker: object = None) -> None:
        _passwords[self._token] = self._password

    def teardown(self, worker: object) -> None:
        _passwords.pop(self._token, None)


def _hand_over(password: _Password) -> ExitStack:
    """Gives the password to a cluster's workers, and to those that the scheduler ``processes`` starts."""
    with ExitStack() as undo:
        initializer = partial(_start_process, password, dask.config.get(_INITIALIZER, None))
        undo.enter_context(dask.config.set({_INITIALIZER: initializer}))
        try:
            client = distributed.default_client()
        except ValueError:
            return undo.pop_all()
        client.register_plugin(password)
        undo.enter_context(suppress(OSError, RuntimeError))  # The cluster may be gone by then.
        undo.callback(client.unregister_worker_plugin, password.name)
        return undo.pop_all()


def _start_process(password: _Password, initializer: Callable[[], object] | None) -> None:
    password.setup()
    if initializer is not None:
        initializer()


def _options(settings: Settings) -> dict[str, Any]:
    """The arguments that open a like pool, without the password."""
    if isinstance(settings.ssl, ssl.SSLContext):
        raise TypeError("an SSLContext cannot travel to a worker; pass a function that opens the pool")
    options: dict[str, Any] = {field.name: getattr(settings, field.name) for field in fields(settings)}
    del options["password"]
    options["url"] = [str(address) for address in options.pop("addresses")]
    extra = {name: value for name, value in options.pop("pool_options").items() if not callable(value)}
    return options | extra | {"min_size": 0}  # A worker opens only the sessions that it uses.


def _open(token: str, options: dict[str, Any]) -> SessionPool:
    if token not in _passwords:
        raise PoolClosed(
            "this worker was not given the pool's password; make the SharedPool after the distributed.Client,"
            " or make it from a function that opens the pool"
        )
    return SessionPool(password=_passwords[token], **options)


def _close(token: str) -> None:
    with _lock:
        pool, _pools[token] = _pools.get(token), None
    if pool is not None:
        pool.close()
