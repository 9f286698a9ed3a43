"""``iotpool import``: its options, its connection and its exit status."""

import itertools
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from iotpool.cli.connection import Exit, Server, server_options
from iotpool.cli.import_data_flags import translate
from iotpool.cli.import_options import columns_option, reading_options
from iotpool.errors import ConnectError, Error, WriteError

if TYPE_CHECKING:
    from iotpool.session_pool import SessionPool

_EPILOG = """\b
The flags of IoTDB's import-data work too:
  -s -h -p -u -pw -tz -tp -db -table -sql_dialect -aligned -fd -ft csv

\b
Exit status: 0 all stored, 1 some rows rejected (or --verify found differences),
2 bad usage or an unreadable file, 3 the server failed or refused."""


class _ImportCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [option for option in self.params if isinstance(option, click.Option)]
        takes_value = {name: not option.is_flag for option in options for name in option.opts}
        return super().parse_args(ctx, translate(args, takes_value))


@click.command("import", cls=_ImportCommand, epilog=_EPILOG)
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--to", "target", metavar="TARGET", help="A device such as root.plant.pump1, or a table.")
@server_options
@reading_options
@click.option(
    "--time-origin", metavar="TIME", help="The time from which times that are numbers count.  [default: 1970]"
)
@click.option("--tags-from-name", metavar="PATTERN", help="Take tags from file names: '{turbine}_*.csv'.")
@columns_option("--attributes", "COL,...", "Columns that describe a device (table model).")
@columns_option("--pivot", "NAME,VALUE", "Read one value a row, under the name in another column.")
@columns_option("--names", "A,B,...", "The names of the columns, for files without a header.")
@click.option(
    "--encoding", metavar="E", help="The text's encoding.  [default: UTF-8, or its byte-order mark]"
)
@click.option("--separator", metavar="S", help="One character, 'tab' or 'space'.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--header-line", type=click.IntRange(1), metavar="N", help="The line with the column names.")
@click.option(
    "--dialect", type=click.Choice(["standard", "iotdb"]), help="RFC 4180's quoting, or export-data's."
)
@click.option("--sheet", metavar="NAME", help="The sheet of a workbook.")
@click.option(
    "--duplicates", type=click.Choice(["error", "last"]), help="For two values at one time.  [default: error]"
)
@click.option("--aligned/--no-aligned", default=True, help="How new devices are made.  [default: aligned]")
@click.option(
    "--method", type=click.Choice(["auto", "tablets", "tsfile"]), help="How to send.  [default: auto]"
)
@click.option(
    "--rejects", metavar="FILE", help="A file or folder for rejected rows.  [default: beside the input]"
)
@click.option("--dry-run", is_flag=True, help="Check everything, and store nothing.")
@click.option("--resume", is_flag=True, help="Go on with an import that was interrupted.")
@click.option(
    "--only-new", is_flag=True, help="Take only the files and lines that no earlier run has stored."
)
@click.option("--watch", is_flag=True, help="Like --only-new, and go on as files appear and grow.")
@click.option("--verify", is_flag=True, help="Compare the files with the database, and store nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
@click.option("--precision", type=click.Choice(["ms", "us", "ns"]), hidden=True)
@click.option("--import-data-files", "prefer_iotdb", is_flag=True, hidden=True)
def command(
    server: Server, files: tuple[str, ...], as_json: bool, precision: str | None, **given: Any
) -> None:
    """Load CSV, Parquet, Arrow, JSON Lines, Excel or line protocol files, plain or compressed.

    A FILE may also be a folder, a glob, or - for standard input. The layout, the time and each column's
    type are worked out from the whole input before anything is stored.
    """
    from iotpool.importer.inputs import is_export

    if any(map(is_export, files)):
        from iotpool.cli.transfer import restore_if_export

        if restore_if_export(server, files):
            return

    from iotpool.cli.import_output import Output
    from iotpool.importer.job import Import
    from iotpool.importer.options import Options
    from iotpool.importer.report import ImportReport

    with Output(as_json=as_json) as output, ExitStack() as stack:
        if given["rejects"] is not None and given["rejects"].endswith(os.sep):
            Path(given["rejects"]).mkdir(parents=True, exist_ok=True)
        options = Options.parse(zone=server.zone, **given)
        job = Import(options, files, output, stack)
        try:
            client = _connect(server, stack, output.say if options.watch else None).client
        except ConnectError as error:
            if not options.dry_run or options.verify:
                raise
            output.say(f"Existing series, repeated times and the ledger cannot be checked: {error}")
            report = job.check_alone(table=server.table_model)
        except KeyboardInterrupt:
            if not options.watch:
                raise
            report = ImportReport(durable=True)
        else:
            if precision not in (None, client.time_converter.precision):
                output.say(
                    f"-tp {precision} is not the server's {client.time_converter.precision}, which is used."
                )
            report = job.run(client, server_name=str(server.local.resolve()) if server.local else None)
        try:
            stack.close()
        except Error as error:
            # A watch has recorded only what was on disk, so the next one stores whatever is in doubt.
            if not (options.watch and isinstance(error, WriteError)):
                vars(error)["report"] = replace(report, durable=False)
                raise
        output.finish(report, options)
    if report.failed:
        raise click.exceptions.Exit(Exit.USAGE)
    if (report.rejected or report.differences) and not options.watch:
        raise click.exceptions.Exit(Exit.REJECTED)


def _connect(server: Server, stack: ExitStack, on_wait: Callable[[str], None] | None) -> "SessionPool":
    """With ``on_wait``, which is told why, it waits for a server that is away."""
    for attempt in itertools.count():
        try:
            return stack.enter_context(server.connect(min_size=1))
        except ConnectError as error:
            if on_wait is None or server.local is not None:
                raise
            if attempt == 0:
                on_wait(f"{error}\nTrying again until it works.")
            time.sleep(min(2**attempt, 5))
    raise AssertionError
