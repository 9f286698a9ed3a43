"""Threads, `fork`, interpreter exit and SIGTERM, for everything that works in the background."""

import atexit
import itertools
import logging
import math
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger("iotpool.pool")

SIGTERM_SECONDS = 8.0
"""The bound on draining. Docker waits ten seconds before it kills."""
_CHECKPOINTS = "iotpool.ingest.checkpoints"  # It holds a lock while it waits for the server.

_Hooks = dict[int, tuple[weakref.ref[Any], Callable[[Any], object]]]
_fork_hooks: _Hooks = {}
_exit_stages: tuple[_Hooks, _Hooks, _Hooks] = {}, {}, {}
_keys = itertools.count()
_worker_exit: Any = None
_killed_at, _is_draining = math.inf, False
_interrupted_places: list[object] = []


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
    if (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    ):
        with suppress(ValueError):  # in a subinterpreter
            signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    global _killed_at, _is_draining
    if signal.getsignal(number) is not _on_sigterm or _is_draining:
        return  # A later handler passes the signal on, and the program decides. Or we are draining already.
    _killed_at = min(_killed_at, time.monotonic() + SIGTERM_SECONDS)
    seconds = _killed_at - time.monotonic()
    with suppress(RuntimeError):
        if seconds > SIGTERM_SECONDS / 2 and _may_hold_lock(frame):
            spawn("sigterm", _signal_again, number)
            return
    _is_draining = True
    try:
        spawn("sigterm", _exit, _exit_stages[:2]).join(seconds)
    except RuntimeError:
        _exit(_exit_stages[:2])
    finally:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process is immune to the signal.


def _may_hold_lock(frame: FrameType | None) -> bool:
    """Whether the main thread is running in this package, where it may hold a lock that draining needs.

    Where it is found again and again at one place, it is waiting, and holds none.
    """
    _interrupted_places.append(frame and (frame.f_code, frame.f_lasti))
    modules = {str(caller.f_globals.get("__name__")) for caller, _ in traceback.walk_stack(frame)}
    is_waiting = _interrupted_places[-3:] == _interrupted_places[-1:] * 3 and _CHECKPOINTS not in modules
    return not is_waiting and any(module.startswith("iotpool.") for module in modules)


def _signal_again(number: int) -> None:
    time.sleep(0.002)
    signal.pthread_kill(threading.main_thread().ident or 0, number)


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


def _exit(stages: tuple[_Hooks, ...] = _exit_stages) -> None:
    for hooks in stages:
        _run(hooks, newest_first=True)
        hooks.clear()


def _forked() -> None:
    global _killed_at, _is_draining
    _killed_at, _is_draining = math.inf, False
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
