"""Locking that Ctrl-C cannot break.

Python 3.14 can raise KeyboardInterrupt after ``with lock:`` has acquired and before the block is
protected, which leaves the lock held for good. Compiled code does not look for signals there.
"""

from functools import wraps


def synchronized(method):
    """Run a method under its object's ``_lock``."""

    @wraps(method)
    def locked(self, *arguments, **options):
        with self._lock:
            return method(self, *arguments, **options)

    return locked
