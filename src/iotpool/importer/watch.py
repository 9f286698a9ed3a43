"""``--watch``: imports what is new in some folders, again and again."""

import math
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from iotpool.cluster.retry import is_transient
from iotpool.errors import DataError, Error, PoolClosed, ServerError, missing_extra
from iotpool.formats.input import Input
from iotpool.importer.inputs import find_files, may_have_files, watched_folder
from iotpool.importer.joining import original_of
from iotpool.importer.ledger import UNFINISHED_LINE, WHOLE_FILE_SECONDS, Ledger, stamp_of
from iotpool.importer.options import Options
from iotpool.importer.report import ImportReport, Observer

#: The folders are listed this often even without an event, which a network share does not send.
RESCAN_SECONDS = 30.0
#: The wait after the server has failed.
RETRY_SECONDS = 5.0
# Each import ends with a FLUSH, which makes the server write a file. So after a burst they are spaced.
PACE_SECONDS = 10.0
_BURST = 10


class _BadFile(NamedTuple):
    """A file that has been reported. It is tried again when its stamp changes, or at the time ``retry``."""

    stamp: str
    reason: str
    retry: float


class _FileRefused(Exception):
    """The server refused a file, and may refuse the next as well. The others wait a moment."""


class Watcher:
    """Calls ``store`` with the new parts of files whenever there are some, until ``stop`` or Ctrl-C."""

    def __init__(
        self,
        paths: Sequence[str],
        options: Options,
        observer: Observer,
        ledger: Ledger,
        store: Callable[[list[Input]], ImportReport],
    ) -> None:
        self._paths, self._options, self._observer = paths, options, observer
        self._ledger, self._store = ledger, store
        self._total = ImportReport(durable=True)
        self._bad: dict[Path, _BadFile] = {}
        self._stamps: dict[Path, str] = {}
        #: The files that have been said to end in half a line.
        self._waiting: set[Path] = set()
        self._is_failing = False
        self._next_in_pace = 0.0

    def run(self, stop: threading.Event | None) -> ImportReport:
        due = 0.0
        with suppress(KeyboardInterrupt), closing(self._events(stop)) as events:
            for changed in events:
                now = time.monotonic()
                if changed and not self._is_failing:
                    due = min(due, self._next_in_pace - _BURST * PACE_SECONDS)
                if now >= due:
                    wait = self._look()
                    due = time.monotonic() + wait
        return self._total

    def _events(self, stop: threading.Event | None) -> Generator[object, None, None]:
        """Yields something true when files have changed and come to rest, and something false in between."""
        try:
            import watchfiles
        except ImportError as error:
            raise missing_extra("watch", "--watch") from error
        folders = dict.fromkeys(map(watched_folder, self._paths))
        self._observer.say(f"Watching {', '.join(self._paths)}.")
        return watchfiles.watch(
            *folders,
            recursive=any(Path(path).is_dir() or Path(path).parent not in folders for path in self._paths),
            watch_filter=None,
            step=250,
            rust_timeout=250,
            yield_on_timeout=True,
            stop_event=stop,
            ignore_permission_denied=True,
        )

    def _look(self) -> float:
        """Stores what is new. Returns the seconds until the next look, if no file changes before."""
        conventions = dict(self._ledger.conventions)
        try:
            self._stamps.clear()
            files = find_files(filter(may_have_files, self._paths), self._options, ExitStack())
            selection = self._ledger.select(filter(self._is_due, files))
            self._bad = {path: bad for path, bad in self._bad.items() if path in self._stamps}
            for file in selection.unfinished_lines:
                if file.path not in self._waiting:
                    self._observer.say(f"{file.name}: {UNFINISHED_LINE}")
                    self._waiting.add(file.path)
            self._waiting &= self._stamps.keys()
            if selection.new:
                self._next_in_pace = max(self._next_in_pace, time.monotonic()) + PACE_SECONDS
            suspects = [file for file in selection.new if file.path in self._bad]
            self._store_around_bad_files([file for file in selection.new if file.path not in self._bad])
            self._store_around_bad_files(suspects)
        except _FileRefused:
            return RETRY_SECONDS
        except (DataError, PoolClosed):
            raise
        except (Error, OSError) as error:
            if not self._is_failing:
                self._observer.say(f"{error}\nTrying again until it works.")
            self._is_failing = True
            return RETRY_SECONDS
        if self._is_failing:
            self._observer.say("The import is working again.")
            self._is_failing = False
        if conventions != self._ledger.conventions:  # A new file may have settled the dates of earlier ones.
            self._bad = {path: bad._replace(retry=0) for path, bad in self._bad.items()}
            return 0
        return WHOLE_FILE_SECONDS if selection.unfinished_files else RESCAN_SECONDS

    def _is_due(self, file: Input) -> bool:
        try:
            stamp = self._stamps[file.path] = stamp_of(file.path.stat())
        except OSError:  # It has been moved away since it was listed.
            return False
        bad = self._bad.get(file.path)
        return bad is None or bad.stamp != stamp or time.monotonic() >= bad.retry

    def _store_around_bad_files(self, files: list[Input]) -> None:
        while files:
            try:
                report = self._store(files)
            except (DataError, ServerError) as error:
                if culprit := getattr(error, "input", None):
                    path = original_of(culprit, vars(error)["line"] or 1)[0].path
                    self._set_aside(path, str(error))
                    files = [file for file in files if file.path != path]
                elif is_transient(error) or not (isinstance(error, ServerError) or self._total.rows):
                    raise  # The server is in trouble, or the options have never worked.
                elif len(files) > 1:  # It may be about one file's devices, so halve until that file is found.
                    self._store_around_bad_files(files[: len(files) // 2])
                    files = files[len(files) // 2 :]
                else:
                    self._set_aside(files[0].path, f"{files[0].name}: {error}", RESCAN_SECONDS)
                    raise _FileRefused from error
            else:
                self._note(report, files)
                return

    def _note(self, report: ImportReport, files: list[Input]) -> None:
        for failure in report.failed:
            self._set_aside(failure.path, failure.reason)
        for path in {file.path for file in files} - {failure.path for failure in report.failed}:
            self._bad.pop(path, None)
        report = replace(report, failed=())
        if report.rows or report.rejected:
            self._total += report
            self._observer.stored(report)

    def _set_aside(self, path: Path, reason: str, seconds: float = math.inf) -> None:
        if path.exists() and (path not in self._bad or self._bad[path].reason != reason):
            self._observer.say(f"Not imported: {reason}")
        self._bad[path] = _BadFile(self._stamps[path], reason, time.monotonic() + seconds)
