"""The collector's state folder.

``collector.json``   the format's version, the client id, the filters that the session has, and a time that
                     no time of arrival has passed
``collector.lock``   locked while a collector runs
``spool/``           the writer's spool
``rejects.jsonl``    what could not be stored, as JSON Lines for ``iotpool import``
``rejects.1.jsonl``  the rejects before those
"""

import fcntl
import json
import logging
import os
import secrets
import threading
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from time import monotonic, time_ns
from typing import Any

import numpy as np

from iotpool.collector.decoder import Reject
from iotpool.errors import DataError
from iotpool.pool.network import closed_on_error
from iotpool.writer import SpoolError

log = logging.getLogger("iotpool.collector")

FORMAT = 1

# The mark for times of arrival runs so far ahead, to be written at most once a second.
_ARRIVAL_MARGIN = 10**9
# A mark further ahead than a day comes from a clock that was wrong.
_ARRIVAL_HORIZON = 86_400 * 10**9
_KEPT_PAYLOAD_BYTES = 4 << 20
_WARNING_INTERVAL = 60.0


class State:
    """What a collector must know again after a restart. Until it is closed, the folder is locked."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "collector.json"
        # MQTT 3.1.1 promises only ids of up to 23 letters and digits.
        self.client_id, self.arrival_mark = f"iotpool{secrets.token_hex(8)}", 0
        self.filters: list[str] = []
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._lock = (folder / "collector.lock").open("w")
        with closed_on_error(self):
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise SpoolError(f"another collector is using {folder}; give each its own --state") from error
            if self._path.exists():
                self._load()
            else:
                self._save()

    def close(self) -> None:
        self._lock.close()

    def _load(self) -> None:
        try:
            saved = json.loads(self._path.read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError(f"it has format {saved['format']}, and this version reads {FORMAT}")
            self.client_id, self.filters = str(saved["client_id"]), list(saved["filters"])
            if saved["arrival_mark"] < time_ns() + _ARRIVAL_HORIZON:
                self.arrival_mark = int(saved["arrival_mark"])
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(
                f"{self._path} cannot be read ({error}); restore it, or delete it to start a new session"
            ) from error

    def note_filters(self, filters: Iterable[str]) -> None:
        if (new := sorted(filters)) != self.filters:
            self.filters = new
            self._save()

    def note_arrival(self, time: int) -> None:
        """In a burst, times of arrival run ahead of the clock. The next run must start after them."""
        if time > self.arrival_mark:
            self.arrival_mark = time + _ARRIVAL_MARGIN
            self._save()

    def _save(self) -> None:
        saved = {"client_id": self.client_id, "filters": self.filters, "arrival_mark": self.arrival_mark}
        temporary = self._path.with_suffix(".new")
        with temporary.open("w") as file:
            json.dump({"format": FORMAT, **saved}, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self._path)


class RejectsFile:
    """The newest rejects, in two files that take ``max_bytes`` together. Any thread may add to it."""

    def __init__(self, folder: Path, max_bytes: int, *, table: bool) -> None:
        self.path, self._older = folder / "rejects.jsonl", folder / "rejects.1.jsonl"
        self.count = 0
        self._half, self._table = max_bytes // 2, table
        self._lock = threading.Lock()
        self._next_warning = 0.0

    def add(self, rejects: list[Reject]) -> None:
        """Returns when they are in the file. It is opened each time, so users may move it away."""
        with self._lock:
            lines = [json.dumps(self._members(reject), default=str).encode() + b"\n" for reject in rejects]
            while lines:
                lines = self._append(lines)
            self.count += len(rejects)
            if rejects and monotonic() >= self._next_warning:
                self._next_warning = monotonic() + _WARNING_INTERVAL
                first = rejects[0]
                log.warning("rejected from %r: %r; see %s", first.topic, first.reason[:300], self.path)

    def _append(self, lines: list[bytes]) -> list[bytes]:
        """Returns the lines for which the file had no room, after making room for them."""
        with open(self.path, "a+b", opener=partial(os.open, mode=0o600)) as file:
            size = file.tell()
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # A crash has cut the last line.
                size += file.write(b"\n")
            for place, line in enumerate(lines):
                if size and size + len(line) > self._half:
                    if self._older.exists():
                        with self._older.open("rb") as older:
                            deleted = sum(1 for _ in older)
                        log.error("deleted the %d oldest rejects, to stay within --rejects-size", deleted)
                    self.path.replace(self._older)
                    return lines[place:]
                size += file.write(line)
        return []

    def _members(self, reject: Reject) -> dict[str, Any]:
        members: dict[str, Any] = {}
        if reject.time is not None:
            members["time"] = format_time(reject.time)
            members |= {"iotpool_table": reject.target} if self._table else {"device": reject.target}
        for name, value in (*(reject.tags or {}).items(), *reject.fields.items()):
            members[f"{name}_field" if name in members else name] = value
        members |= {"iotpool_topic": reject.topic, "iotpool_reason": reject.reason}
        if reject.payload is not None:
            members["iotpool_arrival"] = format_time(time_ns() // 10**6 * 10**6)
            kept = reject.payload[: min(_KEPT_PAYLOAD_BYTES, self._half // 8)]
            members["iotpool_payload"] = kept.decode(errors="backslashreplace")
        return members


def format_time(nanoseconds: int) -> str:
    """ISO 8601 in UTC, with as many digits as it takes."""
    unit: Any = "ns" if nanoseconds % 10**6 else "ms"
    return str(np.datetime_as_string(np.datetime64(nanoseconds, "ns"), unit, "UTC"))
