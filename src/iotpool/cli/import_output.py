"""What ``iotpool import`` prints: its plan, a progress bar on a terminal, and the counts."""

import json
import sys
import time
from typing import TYPE_CHECKING, Self

import click

from iotpool.cli.connection import printable
from iotpool.errors import counted
from iotpool.importer.options import Options
from iotpool.importer.report import ImportReport, Observer

if TYPE_CHECKING:
    from rich.progress import Progress

_COUNTS = ("rows", "points", "rejected", "durable", "skipped", "overwritten", "unchanged_files")
_FAILED_SHOWN = 20


class Output(Observer):
    """Prints for the command. With ``as_json``, stdout gets one object, and all else goes to stderr."""

    def __init__(self, *, as_json: bool) -> None:
        self._as_json = as_json
        self._bar: Progress | None = None

    def stage(self, name: str, total_bytes: int) -> None:
        self._end_bar()
        if not sys.stderr.isatty():
            return
        from rich import progress
        from rich.console import Console

        self._bar = progress.Progress(
            progress.TextColumn(name),
            progress.BarColumn(),
            progress.DownloadColumn(),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=name == "Checking",
            refresh_per_second=5,
        )
        self._task = self._bar.add_task(name, total=total_bytes)
        self._bar.start()

    def advance(self, size: int) -> None:
        if self._bar is not None:
            self._bar.advance(self._task, size)

    def say(self, text: str) -> None:
        self._end_bar()
        # Names come from the file: they must neither drive the terminal nor fail to print.
        encoding = sys.stdout.encoding or "utf-8"
        click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=self._as_json)

    def stored(self, report: ImportReport) -> None:
        self.say(f"{time.strftime('%F %T')} {_stored(report)}")
        self._say_details(report, is_stored=True)

    def finish(self, report: ImportReport, options: Options) -> None:
        if options.verify:
            self.say(f"Compared {_rows_and_points(report)}: {counted(report.differences, 'difference')}.")
            for difference in report.first_differences:
                self.say(f"  {difference}")
            if more := report.differences - len(report.first_differences):
                self.say(f"  ... and {more:,} more")
        elif options.dry_run:
            self.say(
                f"Dry run: {_rows_and_points(report)} would be stored. Nothing was written to the server."
            )
        else:
            self.say("Stopped watching. " * options.watch + _stored(report))
        if not options.watch:
            self._say_details(report, is_stored=not (options.verify or options.dry_run))
        self._print_json(report, **({"differences": report.differences} if options.verify else {}))

    def _say_details(self, report: ImportReport, *, is_stored: bool) -> None:
        if is_stored and not report.durable:
            self.say(
                "They are not known to be on disk, because this user may not FLUSH the server."
                " So --resume and a later --only-new would send them again."
            )
        if report.speed_advice:
            self.say(f"This import would be faster as TsFiles, but {report.speed_advice}")
        if report.skipped:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in report.skipped.items())
            self.say(f"Skipped {counted(sum(report.skipped.values()), 'line')}: {reasons}.")
        if report.overwritten:
            self.say(f"{counted(report.overwritten, 'value')} gave way to a later one (--duplicates last).")
        if report.rejected:
            where = "".join(f"; see {path}" for path in report.rejects_files)
            verb = "would be" if not is_stored else "was" if report.rejected == 1 else "were"
            self.say(f"{counted(report.rejected, 'row')} {verb} rejected, whole or in part{where}")
            for reject in report.first_rejects:
                self.say(f"  {reject.file}, line {reject.line}: {reject.reason}")
        if report.failed:
            self.say(f"{counted(len(report.failed), 'file')} could not be imported:")
            for failure in report.failed[:_FAILED_SHOWN]:
                self.say(f"  {failure.reason}")
            if len(report.failed) > _FAILED_SHOWN:
                self.say("  ... and more, which --json lists")

    def _print_json(self, report: ImportReport, **more: object) -> None:
        if self._as_json:
            result = {name: getattr(report, name) for name in _COUNTS} | {
                "seconds": round(report.seconds, 3),
                "rejects_files": list(map(str, report.rejects_files)),
                "failed": [{"file": str(path), "error": reason} for path, reason in report.failed],
            }
            if report.speed_advice:
                result["speed_advice"] = report.speed_advice
            click.echo(json.dumps(result | more))

    def _end_bar(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_bar()
        if error is not None:
            text = "out of memory" if isinstance(error, MemoryError) else str(error) or "interrupted"
            self._print_json(getattr(error, "report", ImportReport()), error=text)


def _rows_and_points(report: ImportReport) -> str:
    return f"{counted(report.rows, 'row')} ({counted(report.points, 'point')})"


def _stored(report: ImportReport) -> str:
    if not report.rows:
        return "Stored no rows."
    return (
        f"Stored {_rows_and_points(report)} in {report.seconds:.1f} s{', safely on disk' * report.durable}."
    )
