"""One SessionPool in each worker process."""

import ssl
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any, Self

import distributed

from iotpool.cluster.settings import Settings
from iotpool.errors import PoolClosed
from iotpool.session_pool import SessionPool

_pools: dict[str, SessionPool | None] = {}
"""None once closed, since Dask lets the other tasks run on after one has failed."""
_lock = threading.Lock()


class SharedPool:
    """A handle to pass to tasks, whose `get` gives the pool of the process that runs them.

    Made from a pool, it carries that pool's settings and password. Made from a function that opens a pool,
    it carries only the function. Closing it closes every pool that it opened.
    """

    def __init__(self, pool: SessionPool | Callable[[], SessionPool]) -> None:
        self._token = uuid.uuid4().hex
        self._lends_own = isinstance(pool, SessionPool)
        if isinstance(pool, SessionPool):
            self._open: Callable[[], SessionPool] = _Recipe(pool.client.caller.settings)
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
        _close(self._token)
        with suppress(ValueError, OSError):  # There is no cluster, or no longer one.
            distributed.default_client().run(_close, self._token, on_error="ignore")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __dask_tokenize__(self) -> str:
        return self._token

    def __repr__(self) -> str:
        return f"SharedPool({self._token[:8]})"


class _Recipe:
    """Not a `functools.partial`, whose repr would put the password into Dask's logs."""

    def __init__(self, settings: Settings) -> None:
        if isinstance(settings.ssl, ssl.SSLContext):
            raise TypeError("an SSLContext cannot travel to a worker; pass a function that opens the pool")
        options: dict[str, Any] = {field.name: getattr(settings, field.name) for field in fields(settings)}
        self._urls = [str(address) for address in options.pop("addresses")]
        extra = options.pop("pool_options")
        self._options = options | {name: value for name, value in extra.items() if not callable(value)}
        self._options["min_size"] = 0  # A worker opens only the sessions that it uses.

    def __call__(self) -> SessionPool:
        return SessionPool(self._urls, **self._options)


def _close(token: str) -> None:
    with _lock:
        pool, _pools[token] = _pools.get(token), None
    if pool is not None:
        pool.close()
