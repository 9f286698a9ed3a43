"""``iotpool collect``."""

import logging
import signal
import sys
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import click

from iotpool.cli.connection import Server, server_options
from iotpool.cli.import_options import reading_options

if TYPE_CHECKING:
    from iotpool.collector import Broker, Collector, CollectorStats, Limits, Subscription

log = logging.getLogger("iotpool.collector")

_LOG_INTERVAL = 60.0
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_SIZE_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30}
_SUBSCRIPTION_KEYS = "topic to format time time-format time-unit zone tags tag type null exclude rename"

_EPILOG = """\b
Exit status: 0 stopped by SIGTERM or Ctrl-C, 2 bad usage, 3 the broker refused
us or the state folder is in use."""


def _size(_context: click.Context, _option: click.Parameter, given: str | None) -> int | None:
    if given is None:
        return None
    digits = given.rstrip("KMGiB")
    if not digits.isdecimal():
        raise click.BadParameter(f"{given!r} is not a size such as 500K, 64M or 2G")
    return int(digits) * _SIZE_UNITS.get(given[len(digits) :][:1], 1)


def _read_config(context: click.Context, _option: click.Parameter, path: Path | None) -> list[dict[str, Any]]:
    """Makes the file's top level the defaults of the options, and returns its subscriptions."""
    if path is None:
        return []
    try:
        with path.open("rb") as file:
            settings = tomllib.load(file)
    except ValueError as error:
        raise click.BadParameter(f"{path} is not valid TOML: {error}") from error
    tables = settings.pop("subscription", [])
    if not isinstance(tables, list) or not all(isinstance(each, dict) and "topic" in each for each in tables):
        raise click.BadParameter(f"{path}: write each subscription as [[subscription]], with a topic")
    options = {option.opts[0].removeprefix("--"): option for option in context.command.params}
    del options["config"]
    context.default_map = {option.name: value for option, value in _as_arguments(settings, options, path)}
    options = {key: options[key] for key in _SUBSCRIPTION_KEYS.split()}
    subscriptions = []
    for table in tables:
        given = _as_arguments(table, options, path)
        subscriptions.append({option.name: option.process_value(context, value) for option, value in given})
    return subscriptions


def _as_arguments(table: dict[str, Any], options: dict[str, Any], path: Path) -> Iterator[tuple[Any, Any]]:
    """Each key's option, with its value as the command line would give it."""
    for key, value in table.items():
        option = options.get(key.replace("_", "-"))
        if option is None:
            raise click.BadParameter(f"{path}: {key!r} is unknown here; the keys are {', '.join(options)}")
        if isinstance(value, dict):
            value = [f"{name}={each}" for name, each in value.items()]
        if isinstance(value, list) and not option.multiple:
            raise click.BadParameter(f"{path}: {key!r} takes one value")
        values = list(map(str, value if isinstance(value, list) else [value]))
        yield option, values if option.multiple else values[0]


@click.command("collect", epilog=_EPILOG)
@click.option("--broker", metavar="URL", help="host:port, or mqtt[s]://user@host:port.")
@click.option(
    "--topic", multiple=True, metavar="PATTERN", help="Such as 'farm/{turbine}/data'. {name} captures a tag."
)
@click.option("--to", "target", metavar="TARGET", help="A path such as root.farm, or a table.")
@click.option(
    "--state",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="FOLDER",
    help="Where to keep the client id, the spool and the rejects.",
)
@server_options
@click.option("--password-file", type=_FILE, help="A file that holds IoTDB's password.")
@click.option("--format", type=click.Choice(["auto", "json", "value", "line"]), help="[default: auto]")
@reading_options
@click.option("--broker-username", envvar="MQTT_USERNAME", show_envvar=True)
@click.option("--broker-password", envvar="MQTT_PASSWORD", show_envvar=True)
@click.option("--broker-password-file", type=_FILE, help="A file that holds the broker's password.")
@click.option("--broker-ca-file", type=_FILE, help="Use TLS, and trust the certificates in this PEM file.")
@click.option("--broker-cert", type=_FILE, help="A client certificate, as a PEM file.")
@click.option("--broker-key", type=_FILE, help="Its key, unless that is in the same file.")
@click.option("--mqtt-version", type=click.Choice(["3.1.1", "5"]), default="3.1.1", show_default=True)
@click.option("--spool-size", "spool_bytes", callback=_size, metavar="SIZE", help="[default: 1G]")
@click.option("--rejects-size", "rejects_bytes", callback=_size, metavar="SIZE", help="[default: 128M]")
@click.option("--max-message-size", "message_bytes", callback=_size, metavar="SIZE", help="[default: 1M]")
@click.option("--max-fields", "fields", type=int, metavar="N", help="Of a device or table.  [default: 1000]")
@click.option("--max-devices", "devices", type=int, metavar="N", help="[default: 100000]")
@click.option("--max-series", "series", type=int, metavar="N", help="[default: 1000000]")
@click.option("--metrics", metavar="[HOST:]PORT", help="Serve /metrics and /health, on loopback.")
@click.option(
    "--config",
    type=_FILE,
    is_eager=True,
    callback=_read_config,
    help="A TOML file of options and subscriptions.",
)
@click.option("--dry-run", is_flag=True, help="Print what each message would become, and store nothing.")
def command(server: Server, state: Path | None, metrics: str | None, dry_run: bool, **given: Any) -> None:
    """Store the messages of an MQTT broker, until SIGTERM or Ctrl-C.

    A payload is a JSON object, a list of them, a bare value or line protocol. A message is acknowledged to
    the broker only when its rows are in the state folder.

    A message's keys are its columns. Its time is the key time, timestamp or ts, or the one that --time names,
    or else its arrival. With --time arrival, that is the time of every message.
    """
    from iotpool.collector import Collector, Limits
    from iotpool.collector.metrics import serve_metrics

    broker, subscriptions = _broker(given), _subscriptions(given | {"zone": server.zone}, given["config"])
    limits = Limits(**_given_fields(Limits, given))
    for subscription in subscriptions:
        subscription.check_target(table=server.table_model)
    with ExitStack() as stack:
        show_status = stack.enter_context(_output(has_status=sys.stderr.isatty() and not dry_run))
        if dry_run:
            return _print_preview(broker, subscriptions, limits, table=server.table_model)
        if state is None:
            raise click.UsageError("name a folder for the spool and the client id, as in --state ./state")
        server = replace(server, password=_password(given["password_file"], server.password))
        whole_numbers = given["whole_numbers"] or "DOUBLE"
        # The writer never gives up, so a short wait only makes it report an outage sooner.
        pool = stack.enter_context(
            server.connect(min_size=0, wait_timeout=2, time_unit="ns", whole_numbers=whole_numbers)
        )
        collector = stack.enter_context(Collector(pool, broker, subscriptions, state=state, limits=limits))
        if metrics is not None:
            stack.enter_context(serve_metrics(metrics, collector.stats))
        _supervise(collector, show_status)


def _given_fields(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {each.name: given[each.name] for each in fields(kind) if given.get(each.name) is not None}


def _password(file: Path | None, otherwise: str | None) -> str | None:
    return otherwise if file is None else file.read_text().rstrip("\r\n")


def _broker(given: dict[str, Any]) -> "Broker":
    from iotpool.collector import Broker

    if given["broker"] is None:
        raise click.UsageError("name the broker, as in --broker 127.0.0.1:1883")
    return Broker(
        given["broker"],
        username=given["broker_username"],
        password=_password(given["broker_password_file"], given["broker_password"]),
        ssl=given["broker_ca_file"],
        cert_file=given["broker_cert"],
        key_file=given["broker_key"],
        protocol=given["mqtt_version"],
    )


def _subscriptions(given: dict[str, Any], configured: list[dict[str, Any]]) -> list["Subscription"]:
    """Those of the file have the command's options, except where they give their own."""
    from iotpool.collector import Subscription

    subscriptions = [
        Subscription(**_given_fields(Subscription, options | {"topic": topic}))
        for options in (given, *(given | own for own in configured))
        for topic in options["topic"]
    ]
    if not subscriptions:
        raise click.UsageError("name the topics to store, as in --topic 'farm/{turbine}/data'")
    return subscriptions


@contextmanager
def _output(*, has_status: bool) -> Iterator[Callable[[str], object] | None]:
    """Sends the log to standard error. With a status line below it, gives the function that sets that."""
    with ExitStack() as stack:
        show_status = None
        if has_status:
            from rich.console import Console
            from rich.live import Live
            from rich.text import Text

            live = stack.enter_context(Live(console=Console(stderr=True), auto_refresh=False, transient=True))

            def show_status(text: str) -> None:
                live.update(Text(text), refresh=True)

        handler, logger = logging.StreamHandler(), logging.getLogger("iotpool")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        log.setLevel(logging.INFO)
        yield show_status


def _supervise(collector: "Collector", show_status: Callable[[str], object] | None) -> None:
    """Reports on the collector until it has ended. The first signal drains it, and a second interrupts."""

    def stop(*_: object) -> None:
        collector.stop()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.default_int_handler)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, stop)
    before, next_log = collector.stats(), monotonic() + _LOG_INTERVAL
    while not collector.wait(1):
        stats = collector.stats()
        if stats.is_full and not before.is_full:
            log.warning("the spool is full, so messages wait in the broker; --spool-size sets its size")
        if before.server_error and not stats.server_error:
            log.info("the server takes rows again")
        if show_status is not None:
            show_status(f"{_summary(stats)}; {stats.problem or f'{stats.messages - before.messages:,}/s'}")
        elif monotonic() >= next_log:
            log.info("%s", _summary(stats))
            next_log += _LOG_INTERVAL
        before = stats
    log.info("stopped: %s", _summary(collector.stats()))


def _summary(stats: "CollectorStats") -> str:
    return (
        f"messages {stats.messages:,}, rows stored {stats.stored:,}, waiting {stats.pending:,},"
        f" rejects {stats.rejects:,}, skipped {stats.skipped:,}"
    )


def _print_preview(
    broker: "Broker", subscriptions: list["Subscription"], limits: "Limits", table: bool
) -> None:
    from iotpool.collector.preview import preview

    with suppress(KeyboardInterrupt), closing(preview(broker, subscriptions, limits, table=table)) as lines:
        for line in lines:
            click.echo(line)
