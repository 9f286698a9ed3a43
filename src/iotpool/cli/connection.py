"""What the subcommands share: the options that name a server, and the exit statuses."""

import functools
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from iotpool.errors import AuthError, DataError, Error

if TYPE_CHECKING:
    from iotpool.session_pool import SessionPool

DEFAULT_URL = "127.0.0.1:6667"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Exit(IntEnum):
    OK = 0
    REJECTED = 1
    USAGE = 2
    SERVER = 3
    CRASHED = 4
    INTERRUPTED = 130


def printable(text: str) -> str:
    """Text from a file or a server, with its control characters spelled out, which a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


class Failure(click.ClickException):
    """Ends the command with one message on standard error."""

    def __init__(self, message: str, status: Exit) -> None:
        super().__init__(printable(message))
        self.exit_code = status  # type: ignore[misc]


@contextmanager
def exit_statuses() -> Iterator[None]:
    """Turns the errors that a user can cause into a message and the documented exit status."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise Failure(_describe(interrupt) or "interrupted", Exit.INTERRUPTED) from interrupt
    except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
        raise  # click deals with these, and ends quietly when the reader of our output has gone.
    except MemoryError as error:
        advice = "out of memory; give the command more, or less input at a time"
        raise Failure("\n".join([advice, *getattr(error, "__notes__", ())]), Exit.USAGE) from error
    except DataError as error:
        raise Failure(_describe(error), Exit.USAGE) from error
    except Error as error:
        raise Failure(_describe(error), Exit.SERVER) from error
    except (ImportError, OSError, ValueError) as error:
        raise Failure(_describe(error), Exit.USAGE) from error
    except Exception as error:  # Python would exit with 1, which tells scripts that the rest is stored.
        raise Failure(f"iotpool itself failed:\n{traceback.format_exc()}", Exit.CRASHED) from error


def _describe(error: BaseException) -> str:
    return "\n".join(filter(None, [str(error), *getattr(error, "__notes__", ())]))


@dataclass(frozen=True, kw_only=True)
class Server:
    """The server that a command's options name. The URL may hold a password, so no repr shows it."""

    url: str | None = field(default=None, repr=False)
    local: Path | None = None
    username: str | None = None
    password: str | None = field(default=None, repr=False)
    database: str | None = None
    zone: str | None = None
    ca_file: Path | None = None

    @property
    def chosen_database(self) -> str | None:
        """The database that ``--database`` or the URL names."""
        from iotpool.cluster.settings import Settings

        return Settings.parse(self._addresses(), database=self.database).database

    @property
    def table_model(self) -> bool:
        return self.chosen_database is not None

    def _addresses(self) -> list[str]:
        url = self.url or DEFAULT_URL
        return [url] if "@" in url else url.split(",")

    @contextmanager
    def connect(self, **pool_options: Any) -> Iterator["SessionPool"]:
        """Gives a `SessionPool`. With ``--local``, the server runs for as long as the block does."""
        from iotpool.session_pool import SessionPool

        given = {
            "username": self.username,
            "password": self.password,
            "database": self.database,
            "zone_id": self.zone,
            "ssl": self.ca_file and str(self.ca_file),
        }
        options: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        } | pool_options
        with ExitStack() as stack:
            addresses = self._addresses()
            if self.local is not None:
                from iotpool.local import LocalServer

                click.echo(f"Starting IoTDB in {self.local} ...", err=True)
                addresses = [stack.enter_context(LocalServer(self.local)).url]
            try:
                pool = stack.enter_context(SessionPool(addresses, **options))
            except AuthError as error:
                error.add_note("Check --username and --password, or the login in the URL.")
                raise
            yield pool


_OPTIONS = [
    click.option(
        "--url",
        envvar="IOTDB_URL",
        show_envvar=True,
        metavar="URL",
        help=f"host:port, or iotdb[s]://user:password@host:port/database.  [default: {DEFAULT_URL}]",
    ),
    click.option(
        "--local",
        type=click.Path(file_okay=False, path_type=Path),
        metavar="FOLDER",
        help="Start a server that keeps its data in FOLDER, and stop it afterwards.",
    ),
    click.option("--username", envvar="IOTDB_USERNAME", show_envvar=True, help="[default: root]"),
    click.option("--password", envvar="IOTDB_PASSWORD", show_envvar=True, help="[default: root]"),
    click.option("--database", metavar="DB", help="Use the table model, in this database."),
    click.option("--zone", metavar="ZONE", help="Zone of times without an offset: UTC, +08:00, Europe/Rome."),
    click.option(
        "--ca-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="Use TLS, and trust the certificates in this PEM file.",
    ),
]


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options above to a command, which gets them as ``server`` and runs under `exit_statuses`."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        server = Server(**{option.name: options.pop(option.name) for option in fields(Server)})
        url_source = click.get_current_context().get_parameter_source("url")
        if server.local is not None and url_source is ParameterSource.COMMANDLINE:
            raise click.UsageError("give --url or --local, not both")
        with exit_statuses():
            command(server=server, **options)

    for option in reversed(_OPTIONS):
        run = option(run)
    return run
