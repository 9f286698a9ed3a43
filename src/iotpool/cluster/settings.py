"""Reads and checks the URLs and options of a `SessionPool`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from iotpool.data.time import TimeConverter, parse_zone
from iotpool.pool.network import SslOption, split_address
from iotpool.pool.options import choice, count, seconds, text
from iotpool.pool.pool import LARGEST_POOL
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Login, SessionState

DEFAULT_PORT = 6667
DEFAULT_FETCH_SIZE = 50_000

_SCHEMES = {"iotdb": False, "iotdbs": True}
_POOL_OPTIONS = {
    "wait_timeout",
    "max_idle",
    "max_lifetime",
    "reconnect_interval",
    "on_count_change",
    "on_state_change",
}


@dataclass(frozen=True)
class Settings:
    """The checked options of a `SessionPool`. `pool_options` go to the pool of each node."""

    addresses: tuple[Address, ...]
    username: str
    password: str = field(repr=False)
    database: str | None
    zone_id: str | None
    time_unit: str | None
    pool_size: int
    min_size: int
    fetch_size: int
    request_timeout: float
    retry_timeout: float
    ssl: SslOption
    discover: bool
    durable: bool
    checkpoint_interval: float
    whole_numbers: str
    pool_options: Mapping[str, Any]

    @classmethod
    def parse(
        cls,
        url: str | Iterable[str] = f"127.0.0.1:{DEFAULT_PORT}",
        *,
        username: str = "root",
        password: str = "root",
        database: str | None = None,
        zone_id: str | None = None,
        time_unit: str | None = None,
        pool_size: int = 4,
        min_size: int | None = None,
        fetch_size: int = DEFAULT_FETCH_SIZE,
        request_timeout: float = 120,
        retry_timeout: float = 60,
        ssl: SslOption = None,
        discover: bool = True,
        durable: bool = True,
        checkpoint_interval: float = 600,
        whole_numbers: str = "DOUBLE",
        **pool_options: Any,
    ) -> Self:
        """A login in the URL takes the place of `username` and `password`."""
        given = [url] if isinstance(url, str) or not isinstance(url, Iterable) else url
        urls = [_Url.parse(text("url", each)) for each in given]
        if not urls:
            raise ValueError("the list of URLs is empty; give at least one host:port")
        if unknown := sorted(pool_options.keys() - _POOL_OPTIONS):
            raise TypeError(f"unknown option {unknown[0]!r}")
        pool_size = count("pool_size", pool_size, 1, LARGEST_POOL)
        # Refuses a bad zone or unit before anything connects.
        TimeConverter("ms", zone_id and text("zone_id", zone_id), time_unit)
        if any(url.tls for url in urls):
            if ssl is False:
                raise ValueError("an iotdbs:// URL contradicts ssl=False")
            ssl = True if ssl is None else ssl
        url_password = _agreed("passwords", [url.password for url in urls])
        databases = [_database_name(name) for name in (database, *(url.database for url in urls))]
        return cls(
            addresses=tuple(dict.fromkeys(url.address for url in urls)),
            username=_agreed("users", [url.username for url in urls]) or text("username", username),
            password=text("password", password) if url_password is None else url_password,
            database=_agreed("databases", databases),
            zone_id=zone_id,
            time_unit=time_unit,
            pool_size=pool_size,
            min_size=pool_size if min_size is None else count("min_size", min_size, 0, pool_size),
            fetch_size=count("fetch_size", fetch_size, 1, (1 << 31) - 1),
            request_timeout=seconds("request_timeout", request_timeout, finite=True),
            retry_timeout=seconds("retry_timeout", retry_timeout, allow_zero=True),
            ssl=ssl,
            discover=choice("discover", discover, True, False),
            durable=choice("durable", durable, True, False),
            checkpoint_interval=seconds("checkpoint_interval", checkpoint_interval),
            whole_numbers=choice(
                "whole_numbers", text("whole_numbers", whole_numbers).upper(), "DOUBLE", "INT64"
            ),
            pool_options=pool_options,
        )

    @property
    def login(self) -> Login:
        return Login(self.username, self.password, str(parse_zone(self.zone_id)))

    @property
    def session_state(self) -> SessionState:
        return SessionState(table_model=self.database is not None, database=self.database)


class _Url(NamedTuple):
    """The parts of ``iotdb[s]://user:password@host:port/database``."""

    address: Address
    tls: bool
    username: str | None
    password: str | None
    database: str | None

    @classmethod
    def parse(cls, url: str) -> Self:
        """Errors quote no part of the text: in a mistyped URL, any part may be the password."""
        scheme, rest = url.strip().split("://", 1) if "://" in url else ("iotdb", url.strip())
        if scheme.lower() not in _SCHEMES:
            raise ValueError(
                "the URL has an unknown scheme; write host:port, or iotdb[s]://user:password@host:port/database"
            )
        # Cut at the last @ first, so that a password may hold /, ?, # and @ unescaped.
        login, _, location = rest.rpartition("@")
        username, has_password, password = login.partition(":")
        address, _, database = location.partition("/")
        if "?" in location or "#" in location or "/" in database:
            raise ValueError("the URL goes on after its database; a URL takes no options")
        try:
            host, port = split_address(address, DEFAULT_PORT)
        except ValueError:
            raise ValueError(
                "the URL's address is malformed; write host:port, or [address]:port for IPv6"
            ) from None
        return cls(
            Address(host, port),
            _SCHEMES[scheme.lower()],
            unquote(username) or None,
            unquote(password) if has_password else None,
            unquote(database) or None,
        )


def _agreed(what: str, values: Iterable[str | None]) -> str | None:
    given = {value for value in values if value is not None}
    if len(given) > 1:
        raise ValueError(f"the URLs and options name different {what}; name only one")
    return next(iter(given), None)


def _database_name(name: str | None) -> str | None:
    if name is None:
        return None
    if not text("database", name):
        raise ValueError("database is empty; leave it out for the tree model")
    if name.lower().partition(".")[0] == "root":
        raise ValueError(
            f"the database {name!r} is a tree-model path, but naming a database selects the table model; "
            "leave it out and write to full device paths, such as 'root.plant.pump1'"
        )
    return name.lower()
