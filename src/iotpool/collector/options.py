"""What a user tells the collector: the broker, the subscriptions and the limits."""

import os
import ssl as tls
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from urllib.parse import unquote

from iotpool.data.names import device_path, table_name
from iotpool.data.time import TimeConverter
from iotpool.data.types import Types, parse_type
from iotpool.errors import DataError
from iotpool.formats.patterns import TopicPattern
from iotpool.pool.network import SslOption, split_address, ssl_context
from iotpool.pool.options import count

FORMATS = ("auto", "json", "value", "line")
#: As ``time``, it means that no key holds the time.
ARRIVAL = "arrival"
#: In a topic pattern, it names the field and not a tag.
FIELD = "field"

_SCHEMES = {"mqtt": False, "tcp": False, "mqtts": True, "ssl": True}

FilePath = str | os.PathLike[str]


class Broker:
    """Where an MQTT broker is, and how to log in to it.

    ``url`` is ``host:port`` or ``mqtt[s]://user:password@host:port``. ``ssl`` is True, a CA file or an
    SSLContext. ``cert_file`` is a client certificate, with its key in the same file or in ``key_file``.
    """

    def __init__(
        self,
        url: str,
        *,
        username: str | None = None,
        password: str | None = None,
        ssl: SslOption = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        protocol: str | int = "3.1.1",
        keepalive: int = 30,
    ) -> None:
        scheme, rest = url.split("://", 1) if "://" in url else ("mqtt", url)
        if scheme.lower() not in _SCHEMES:  # The URL is not quoted, as it may hold a password.
            raise DataError("the broker's URL has an unknown scheme; write host:port or mqtt[s]://host:port")
        if str(protocol) not in ("3.1.1", "5"):
            raise DataError(f"the MQTT version must be 3.1.1 or 5, not {protocol!r}")
        login, _, address = rest.rpartition("@")
        url_username, _, url_password = login.partition(":")
        self.username, self.password = unquote(url_username) or username, unquote(url_password) or password
        if self.password is not None and self.username is None:
            raise DataError("the broker has a password but no user; write it as mqtt://user@host:port")
        self.tls = ssl_context(ssl or _SCHEMES[scheme.lower()] or cert_file is not None)
        self.host, self.port = split_address(address.removesuffix("/"), 8883 if self.tls else 1883)
        self.protocol, self.keepalive = str(protocol), count("keepalive", keepalive, 1, 65535)
        if self.tls and cert_file is not None:
            try:
                self.tls.load_cert_chain(cert_file, key_file)
            except (OSError, tls.SSLError) as error:
                raise DataError(f"cannot read the certificate {cert_file} and its key: {error}") from error
        elif key_file is not None:
            raise DataError(f"the key {key_file} is given without its certificate")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Subscription:
    """A topic pattern, where its messages go, and how they are read.

    The options are those of ``iotpool collect``. ``target`` is its ``--to``, and ``types`` its ``--type``.
    """

    topic: str
    target: str | None = None
    _: KW_ONLY
    format: str = "auto"
    time: Sequence[str] = ()
    time_format: str | None = None
    time_unit: str | None = None
    zone: str | None = None
    tags: Sequence[str] = ()
    tag: Mapping[str, str] = field(default_factory=dict)
    types: Types = field(default_factory=dict)
    null: Sequence[str] = ()
    exclude: Sequence[str] = ()
    rename: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("time", "tags", "null", "exclude"):
            given = getattr(self, name)
            several = isinstance(given, Sequence) and not isinstance(given, str)
            object.__setattr__(self, name, tuple(map(str, given if several else [given])))
        object.__setattr__(self, "types", {name: parse_type(kind, name) for name, kind in self.types.items()})
        if self.format not in FORMATS:
            raise DataError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        TimeConverter("ns", self.zone, self.time_unit)  # It refuses an unknown zone or unit.
        for name in set(self.pattern.names) & set(self.tag):
            raise DataError(f"the tag {name!r} is both in --topic and in --tag; leave one out")

    @property
    def pattern(self) -> TopicPattern:
        return TopicPattern(self.topic)

    @property
    def is_shared(self) -> bool:
        return self.topic.startswith("$share/")

    def check_target(self, *, table: bool) -> None:
        if self.target is None:
            if not (table and self.format in ("auto", "line")):  # Line protocol names its own tables.
                example = "TABLE" if table else "root.plant, or --database DB --to TABLE"
                raise DataError(f"say where the messages of {self.topic!r} go with --to {example}")
        elif table:
            table_name(self.target)
        elif not self.target.startswith("root."):
            raise DataError(f"--to {self.target} does not start with root.; a table needs --database")
        else:
            device_path(self.target)


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What lies beyond these is rejected. Fields, devices and series count from the collector's start."""

    message_bytes: int = 1 << 20
    depth: int = 16
    #: Of one device or table.
    fields: int = 1_000
    devices: int = 100_000
    series: int = 1_000_000
    spool_bytes: int = 1 << 30
    rejects_bytes: int = 128 << 20

    def __post_init__(self) -> None:
        for limit in fields(self):
            count(limit.name, getattr(self, limit.name), 1, 1 << 60)
