"""``iotpool query``: run SQL, and print or save the result."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from iotpool.cli.connection import Server, server_options
from iotpool.cli.query_output import print_table, write_csv, write_json_lines, write_parquet
from iotpool.errors import counted

_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


@click.command("query")
@click.argument("sql")
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, writable=True, allow_dash=True, path_type=Path),
    help="Save the result as FILE.csv, FILE.jsonl or FILE.parquet; - is standard output.",
)
@click.option(
    "--format",
    "format_",
    type=click.Choice(sorted(set(_FORMATS.values()))),
    help="The format, where the name of --output does not tell it.",
)
@click.option(
    "--verbatim", is_flag=True, help="In CSV, put no ' before text that a spreadsheet would run as a formula."
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    default=86400,
    help="Time allowed for the whole query.  [default: a day]",
)
@server_options
def command(
    server: Server, sql: str, output: Path | None, format_: str | None, verbatim: bool, timeout: float
) -> None:
    """Run SQL, and print its result as a table or save it with --output."""
    # Under an ASCII locale, Python hands over the other bytes of an argument as lone surrogates.
    sql = sql.encode(errors="surrogateescape").decode()
    path = None if output == Path("-") else output
    if output is not None and format_ is None:
        format_ = _FORMATS.get(output.suffix.lower())
        if format_ is None:
            raise click.UsageError(
                f"the name {output} tells no format; end it in {', '.join(_FORMATS)}, or add --format csv"
            )
    if format_ and path is None and sys.stdout.isatty():
        raise click.UsageError(
            f"--format {format_} is not printed to a terminal, which stored text could control;"
            f" use a pipe, or add --output result.{format_}"
        )

    with (
        _open_output(path) as file,
        server.connect(pool_size=1, discover=False) as pool,
        pool.query(sql, timeout=timeout) as result,
    ):
        if format_ is None and not result.columns:
            click.echo("OK", err=True)
            return
        if format_ is None:
            rows = print_table(result)
        elif not result.columns:
            raise click.UsageError(
                "the statement ran, but it gave no rows to save; leave out --output and --format"
            )
        elif format_ == "csv":
            rows = write_csv(result, file, verbatim=verbatim)
        elif format_ == "jsonl":
            rows = write_json_lines(result, file)
        else:
            rows = write_parquet(result, file)
    click.echo(counted(rows, "row") + (f" saved in {path}" if path else ""), err=True)


@contextmanager
def _open_output(path: Path | None) -> Iterator[BinaryIO]:
    """Opens --output. A file gets its name only once it is whole, so a failure keeps the previous one."""
    if path is None:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():
        with path.open("wb") as pipe:
            yield pipe
    else:
        path = path.resolve()
        if not path.parent.is_dir():
            raise click.UsageError(f"the folder {path.parent} of --output does not exist")
        with tempfile.TemporaryDirectory(prefix=".iotpool-", dir=path.parent) as folder:
            draft = Path(folder, path.name)
            with draft.open("wb") as file:
                yield file
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
