"""Threads, `fork`, interpreter exit and SIGTERM, for everything that works in the background."""

import atexit
import itertools
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from iotpool._core.pool import sigterm

T = TypeVar("T")
log = logging.getLogger("iotpool.pool")

SIGTERM_SECONDS = 8.0
"""The bound on draining. Docker waits ten seconds before it kills."""

_Hooks = dict[int, tuple[weakref.ref[Any], Callable[[Any], object]]]
_fork_hooks: _Hooks = {}
_exit_stages: tuple[_Hooks, _Hooks, _Hooks] = {}, {}, {}
_keys = itertools.count()
_worker_exit: Any = None
_killed_at = math.inf
_sigterm_pipes: dict[int, int] = {}  # the end to write to, by process


def after_fork(owner: T, hook: Callable[[T], object]) -> None:
    """Call ``hook(owner)`` in every forked child, oldest owner first, for as long as `owner` lives.

    Pass a plain function such as ``Writer._reset``: a bound method would keep its owner alive.
    The hook should replace locks and drop the parent's work, and leave starting threads to first use.
    """
    _register(_fork_hooks, owner, hook)


def at_exit(owner: T, hook: Callable[[T], object], *, first: bool = False, last: bool = False) -> None:
    """Call ``hook(owner)`` at exit if `owner` still lives, newest first. Daemon threads still run then.

    A hook that does not wait may ask to be `first`. Pools ask to be `last`, so that every other hook can
    still send. A hook must bound its own wait, by `exit_deadline`.
    """
    _register(_exit_stages[0 if first else 2 if last else 1], owner, hook)
    _cover_workers()


def exit_deadline(seconds: float) -> float:
    """So many seconds from now, or sooner if the process is about to die of SIGTERM."""
    return min(time.monotonic() + seconds, _killed_at - 1)


def spawn(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    """Start a daemon thread. Raises RuntimeError if none can be had, as at the limit or during exit."""
    thread = threading.Thread(target=work, args=arguments, name=f"iotpool-{name}", daemon=True)
    thread.start()
    return thread


def drain_on_sigterm() -> None:
    """Have SIGTERM run the exit hooks before it ends the process, unless the program handles it itself."""
    with suppress(OSError, RuntimeError), ExitStack() as stack:  # The next call tries again.
        if (process := os.getpid()) not in _sigterm_pipes:
            pipe = os.pipe()
            for end in pipe:
                stack.callback(os.close, end)
            spawn("sigterm", _await_sigterm, pipe[0])
            stack.pop_all()
            _sigterm_pipes[process] = pipe[1]
        sigterm.catch(_sigterm_pipes[process])


def halt_if_terminating() -> None:
    """Stops the calling thread for good if SIGTERM has come, as the signal itself would have."""
    if sigterm.is_received():
        threading.Event().wait()


def _await_sigterm(pipe: int) -> None:
    global _killed_at
    sigterm.wait(pipe, SIGTERM_SECONDS)
    if sigterm.is_received():
        _killed_at = time.monotonic() + SIGTERM_SECONDS
        for hooks in _exit_stages[:2]:
            _run(hooks, newest_first=True)
        sigterm.die()


def _register(hooks: _Hooks, owner: T, hook: Callable[[T], object]) -> None:
    key = next(_keys)
    hooks[key] = weakref.ref(owner, lambda _: hooks.pop(key, None)), hook


def _run(hooks: _Hooks, *, newest_first: bool) -> None:
    for _, (reference, hook) in sorted(hooks.copy().items(), reverse=newest_first):
        if (owner := reference()) is not None:
            try:
                hook(owner)
            except Exception:
                log.exception("%s failed", hook)


def _exit() -> None:
    for hooks in _exit_stages:
        halt_if_terminating()
        _run(hooks, newest_first=True)
    halt_if_terminating()
    for hooks in _exit_stages:
        hooks.clear()


def _forked() -> None:
    global _killed_at
    _killed_at = math.inf
    _run(_fork_hooks, newest_first=False)
    _cover_workers()


def _cover_workers(_: object = None) -> None:
    """A forked `multiprocessing` worker skips `atexit`, but runs that module's own finalizers."""
    global _worker_exit
    util = sys.modules.get("multiprocessing.util")
    if util is None:
        return
    if _worker_exit is None:
        # A starting worker drops the finalizers that it inherited, then calls this.
        util.register_after_fork(_exit, _cover_workers)
        _worker_exit = False
    in_worker = sys.modules["multiprocessing"].parent_process() is not None
    if in_worker and not (_worker_exit and _worker_exit.still_active()):
        _worker_exit = util.Finalize(None, _exit, exitpriority=0)


atexit.register(_exit)
os.register_at_fork(after_in_child=_forked)
