"""Tells a writer's user of failed rows: by the callback, by the next flush, and in the spool's folder."""

import json
import logging
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from iotpool.data.accumulate import RowLog
from iotpool.data.names import tree_node
from iotpool.errors import WriteError
from iotpool.ingest.failures import FailedRow, Failure, Unreported
from iotpool.ingest.rows import RowError
from iotpool.pool.process import spawn
from iotpool.writer.buffer import Buffer

log = logging.getLogger("iotpool.writer")

_ERROR_BYTES = 128
_LONGEST_FILE_NAME = 200


def failure_of(rows: RowLog, errors: Mapping[int, RowError]) -> Failure:
    """The failure of those rows that have an error."""
    failed = rows.select([row in errors for row in range(rows.rows)])
    ordered = [(errors[row].error, frozenset(errors[row].columns)) for row in sorted(errors)]
    size = failed.size + _ERROR_BYTES * failed.rows
    return Failure(ordered[0][0], failed.rows, failed.origins[0][0], partial(_read, failed, ordered), size)


def _read(rows: RowLog, errors: list[tuple[Any, frozenset[str]]]) -> list[FailedRow]:
    failed = []
    for ((target, tags, attributes), time, fields), (error, refused) in zip(
        rows.read(rows.rows), errors, strict=True
    ):
        columns = tuple(name for name in fields if not refused or name in refused)
        failed.append(FailedRow(target, time, fields, dict(tags), dict(attributes), columns, error))
    return failed


class Reporter:
    """Calls ``on_error`` on a thread of its own, so that the callback may write, flush or close.

    Failures count against the buffer's budget until they are told, so a slow callback slows the producers.
    """

    def __init__(self, buffer: Buffer, on_error: Callable[[WriteError], object] | None) -> None:
        self.added = self.told = 0
        self._buffer, self._on_error = buffer, on_error
        self._queue: deque[Failure] = deque()
        self._unreported = Unreported()
        self._thread: threading.Thread | None = None

    @property
    def is_calling(self) -> bool:
        """Whether this thread is inside the callback."""
        return threading.current_thread() is self._thread

    def add(self, failure: Failure) -> None:
        with self._buffer.lock:
            if self._on_error is not None and self._thread is None:
                try:
                    self._thread = spawn("writer-errors", self._serve)
                except RuntimeError as error:
                    log.error("on_error cannot be called: %s", error)
            if self._thread is None:
                log.error("%s", failure)
                self._unreported.add(failure)
                return
            self._queue.append(failure)
            self.added += 1
            self._buffer.held_bytes += failure.size

    def tell_and_keep(self, failure: Failure) -> None:
        """For rows that `close` must raise even if the callback takes them."""
        if self._on_error is not None:
            self._call_back(failure)
        self.keep(failure)

    def keep(self, failure: Failure) -> None:
        with self._buffer.lock:
            self._unreported.add(failure)

    def raise_failures(self, *, queued_too: bool) -> None:
        """Raises for the rows that nobody has been told of yet."""
        with self._buffer.lock:
            unreported, self._unreported = self._unreported, Unreported()
            while queued_too and self._queue:
                unreported.add(self._queue.popleft())
        unreported.raise_if_any()

    def _serve(self) -> None:
        buffer = self._buffer
        while True:
            with buffer.lock:
                if not self._queue:
                    self._thread = None
                    return
                failure = self._queue.popleft()
            is_told = self._call_back(failure)
            with buffer.lock:
                if not is_told:
                    self._unreported.add(failure)
                self.told += 1
                buffer.held_bytes -= failure.size
                buffer.rebalance()

    def _call_back(self, failure: Failure) -> bool:
        assert self._on_error is not None
        try:
            self._on_error(failure.as_error())
        except BaseException:
            log.exception("on_error raised, so the next flush or close will raise for this: %s", failure)
            return False
        return True


def save_failed_rows(failure: Failure, folder: Path, precision: str, most_bytes: int) -> None:
    """Appends them as JSON Lines for `iotpool import`: a file for the tree, or one for each table."""
    lines = defaultdict(list)
    for row in failure.rows():
        is_tree = row.target.startswith("root.")
        values = {name: row.fields[name] for name in row.columns if row.fields[name] is not None}
        cells = {
            f"{row.target}.{tree_node(name)}" if is_tree else name: value for name, value in values.items()
        }
        # A time that the server cannot hold is kept as the number that it was.
        has_bad_time = getattr(row.error, "column", None) == "time"
        time = row.time if has_bad_time else np.datetime64(row.time, precision)  # type: ignore[call-overload]
        line = {
            key: _plain(value) for key, value in {"time": time, **row.tags, **row.attributes, **cells}.items()
        }
        name = "failed" if is_tree else f"failed-{quote(row.target, safe='')}"
        lines[f"{name[:_LONGEST_FILE_NAME]}.jsonl"].append(json.dumps(line, ensure_ascii=False) + "\n")
    for name, texts in lines.items():
        path = folder / name
        try:
            with open(path, "ab", buffering=0, opener=partial(os.open, mode=0o600)) as file:
                if file.tell() > most_bytes:
                    raise OSError("the file is larger than spool_bytes; import it, and then remove it")
                file.write("".join(texts).encode())  # in one call, since other workers append too
                os.fsync(file.fileno())
        except OSError as error:
            log.error("failed rows cannot be kept in %s: %s", path, error)


def _plain(value: Any) -> Any:
    """A value as JSON can hold it."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, timezone="UTC"))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    return json.dumps(value) if isinstance(value, float) and math.isinf(value) else value
