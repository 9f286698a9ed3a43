"""``iotpool export``, ``iotpool copy``, and the restore that ``iotpool import`` hands over."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, fields, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from iotpool.cli.connection import Server, printable, server_options
from iotpool.cli.import_options import columns_option
from iotpool.data.time import TimeConverter
from iotpool.errors import DataError, counted
from iotpool.query.datasets import TimeRange
from iotpool.schema.catalog import list_tables
from iotpool.transfer import folder as exports
from iotpool.transfer import store
from iotpool.transfer.counts import CountsDiffer
from iotpool.transfer.job import THREADS, Observer, Summary

if TYPE_CHECKING:
    from iotpool.session_pool import SessionPool

_RESTART_SECONDS = 300  # How long a server may take to come back.
_SECONDS_BETWEEN_LINES = 10

_RESTORE_OPTIONS = {"target", "tags", "resume", "dry_run", "as_json", *(each.name for each in fields(Server))}

_SOURCE_HELP = """\b
SOURCE is one of:
  root.plant.north    a subtree, or a database, of the tree model
  plant               a database of the table model
  plant.pumps         a table"""


def _range_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--resume", is_flag=True, help="Go on with a run that was interrupted."),
        click.option("--end", metavar="TIME", help="Only rows before this time."),
        click.option(
            "--start", metavar="TIME", help="Only rows from this time on, such as 2024-05-01T08:00Z."
        ),
    ):
        command = option(command)
    return command


@click.command("export", epilog=_SOURCE_HELP)
@click.argument("source")
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="A new or empty folder.",
)
@_range_options
@server_options
def export(
    server: Server, source: str, output: Path, start: str | None, end: str | None, resume: bool
) -> None:
    """Save data and schema as a folder of Parquet files, which iotpool import restores."""
    with _Terminal() as terminal, _open_source(server, source) as (pool, name):
        times = _time_range(pool, start, end, server.zone)
        summary = exports.export(pool.client.executor, name, output, times, terminal, resume=resume)
        terminal.finish("Exported", summary, f" to {output}")


@click.command("copy", epilog=_SOURCE_HELP)
@click.argument("source")
@click.option(
    "--from",
    "from_url",
    required=True,
    envvar="IOTDB_FROM_URL",
    show_envvar=True,
    metavar="URL",
    help="The server to read: host:port, or iotdb[s]://user:password@host:port.",
)
@click.option("--from-database", metavar="DB", help="The database of which SOURCE is a table.")
@click.option("--to", "target", metavar="TARGET", help="The new path or table.  [default: as in the source]")
@columns_option("--tags", "A,B", "From the tree to a table: a tag for each path node below SOURCE.")
@_range_options
@server_options
def copy(
    server: Server,
    source: str,
    from_url: str,
    from_database: str | None,
    start: str | None,
    end: str | None,
    **options: Any,
) -> None:
    """Copy data and schema from another server, or from the tree model to a table.

    --from names the source. The other options for servers name the destination.
    """
    ca_file = server.ca_file if from_url.lower().startswith("iotdbs:") else None
    origin = Server(url=from_url, database=from_database, ca_file=ca_file)
    with _Terminal() as terminal, _open_source(origin, source) as (from_pool, name):
        reader, times = from_pool.client.executor, _time_range(from_pool, start, end, server.zone)
        with _connect(server, server.chosen_database or reader.database) as pool:
            chosen = store.Options(server=_local_name(server), **options)
            terminal.finish("Copied", store.copy(pool.client, reader, name, times, chosen, terminal))


def restore_if_export(server: Server, inputs: Sequence[str]) -> bool:
    """Does the work of ``iotpool import`` if its input is the folder of an export. False if it is not."""
    if not (folders := [Path(name) for name in inputs if exports.is_export(Path(name))]):
        return False
    if len(inputs) > 1:
        raise click.UsageError(
            f"{folders[0]} is an export, which is restored alone; give it as the only input"
        )
    context = click.get_current_context()
    for option in context.command.params:
        is_given = context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
        if is_given and option.name not in _RESTORE_OPTIONS and isinstance(option, click.Option):
            raise click.UsageError(
                f"{option.opts[0]} does not apply to the export {folders[0]}; leave it out, or name one of"
                " its subfolders to import that as plain Parquet files"
            )
    given = context.params
    with _Terminal(as_json=given["as_json"]) as terminal:
        source = exports.FolderSource(folders[0])
        if given["dry_run"]:
            terminal.finish("Dry run: read", source.read_through(terminal))
            return True
        options = store.Options(
            target=given["target"], tags=given["tags"], resume=given["resume"], server=_local_name(server)
        )
        own_database = source.catalog.root if source.catalog.model == "table" else None
        with _connect(server, server.chosen_database or own_database) as pool:
            terminal.finish("Restored", store.restore(pool.client, source, options, terminal))
    return True


@contextmanager
def _open_source(server: Server, source: str) -> Iterator[tuple["SessionPool", str | None]]:
    """A pool in the source's model, and the source's path or table. None stands for the whole database."""
    database, is_path = server.chosen_database, source.partition(".")[0] == "root"
    if is_path and database is not None:
        raise click.UsageError(f"{source} is a path of the tree model, so leave out its database {database}")
    if is_path:
        with _connect(server, None) as pool:
            yield pool, source
        return
    name = source.lower()
    if database is None:
        database, _, name = name.partition(".")
    with _connect(server, database) as pool:
        if name.partition(".")[0] == database and not list_tables(pool.client.executor, name).tables:
            name = name.partition(".")[2]  # The database was named twice.
        yield pool, None if name in ("", "*") else name


def _connect(server: Server, database: str | None) -> AbstractContextManager["SessionPool"]:
    # Times are read and written in UTC. --zone applies only to --start and --end.
    return replace(server, database=database, zone=None).connect(
        pool_size=THREADS + 1, min_size=1, wait_timeout=_RESTART_SECONDS, retry_timeout=_RESTART_SECONDS
    )


def _local_name(server: Server) -> str | None:
    """A server of --local has another port each time."""
    return str(server.local.resolve()) if server.local else None


def _time_range(pool: "SessionPool", start: str | None, end: str | None, zone: str | None) -> TimeRange:
    time_converter = TimeConverter(pool.client.time_converter.precision, zone)

    def tick(option: str, text: str) -> int:
        try:
            return time_converter.tick(int(text) if text.removeprefix("-").isdecimal() else text)
        except DataError as error:
            raise click.UsageError(
                f"{option} {text!r} is not a time here; write it like 2024-05-01T08:00:00Z, with its offset"
            ) from error

    first = None if start is None else tick("--start", start)
    last = None if end is None else tick("--end", end) - 1
    if first is not None and last is not None and first > last:
        raise click.UsageError(f"--start {start} is not before --end {end}")
    return TimeRange(first, last)


class _Terminal(Observer):
    """Prints notes and progress on standard error, and the summary on standard output."""

    def __init__(self, *, as_json: bool = False) -> None:
        self._as_json = as_json
        self._started = self._printed = monotonic()
        self._bar: Any = None
        self._open_bar = ExitStack()
        self._has_begun = False

    def note(self, text: str) -> None:
        self._end_bar()
        click.echo(printable(text), err=True)

    def progress(self, share: float) -> None:
        self._has_begun = True
        if sys.stderr.isatty():
            self._bar = self._bar or self._open_bar.enter_context(
                click.progressbar(length=1000, file=sys.stderr)
            )
            self._bar.update(int(1000 * share) - self._bar.pos)
        elif monotonic() > self._printed + _SECONDS_BETWEEN_LINES:
            self._printed = monotonic()
            click.echo(f"{share:.0%} done", err=True)

    def finish(self, verb: str, summary: Summary, place: str = "") -> None:
        self._end_bar()
        seconds = monotonic() - self._started
        moved = f"{counted(summary.rows, 'row')} ({counted(summary.points, 'point')})"
        text = (
            f"{verb} {moved}{place} in {seconds:.1f} s, and checked the counts of {summary.series:,} series."
        )
        click.echo(printable(text), err=self._as_json)
        if not summary.durable:
            self.note("They are not known to be on disk, because this user may not FLUSH the server.")
        if self._as_json:  # with the keys that any other import has
            others = {"rejected": 0, "rejects_files": [], "seconds": round(seconds, 3)}
            click.echo(json.dumps(asdict(summary) | others))

    def _end_bar(self) -> None:
        self._open_bar.close()
        self._bar = None

    def __enter__(self) -> "_Terminal":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end_bar()
        if error is None:
            return
        if self._has_begun and not isinstance(error, CountsDiffer):
            error.add_note("To go on from here, run the same command with --resume.")
        if self._as_json:
            click.echo(json.dumps({"durable": False, "error": str(error) or "interrupted"}))
