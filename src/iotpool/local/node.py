"""The two kinds of IoTDB process, and how each is started."""

import re
import ssl
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from iotpool.errors import AuthError, Error
from iotpool.local.folder import HOST, is_free, read_properties, update_properties
from iotpool.local.jvm import Jvm, LocalServerError

_OPENED_PACKAGES = ["io", "lang", "net", "nio", "util", "util.concurrent"]
_PORT_TAKEN = re.compile("Address already in use|Could not create ServerSocket")
_LAUNCHERS = {"2.0.1-beta": [str(Path(__file__).with_name("OnLoopback.java"))]}


@dataclass(frozen=True)
class Launch:
    """What the nodes of one server share."""

    version: str
    java: str
    class_path: str
    options: Sequence[str]
    settings: Mapping[str, object]
    lock: int
    timeout: float


class Node:
    """One JVM of a server."""

    MAIN: str
    PREFIX: str
    PORTS: tuple[str, ...]  # the first is the one in `url`
    STARTED: str  # what it logs once its ports are open; logback.xml lets that line through

    def __init__(self, folder: Path, ports: Mapping[str, int], heap: int, launch: Launch) -> None:
        self.folder = folder
        self.ports = ports
        self._properties = folder / "conf" / "iotdb-system.properties"
        self._heap = heap
        self._launch = launch
        self._jvm: Jvm | None = None

    @property
    def port(self) -> int:
        return self.ports[self.PORTS[0]]

    @property
    def url(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def pid(self) -> int | None:
        """The JVM's process id while it runs."""
        return self._jvm.pid if self._jvm and self._jvm.alive else None

    def start(self) -> None:
        """Starts the node unless it runs, and returns when it is ready."""
        try:
            self.spawn()
            self.wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Lets the node save its data and end."""
        self._end(gently=True)

    def kill(self) -> None:
        """Ends the node at once, as a crash would."""
        self._end(gently=False)

    def check_ports(self) -> None:
        for setting, port in self.ports.items():
            if not self.pid and not is_free(port):
                raise LocalServerError(
                    f"port {port} ({setting}) is in use by another program; end that program"
                )

    def spawn(self) -> None:
        """Starts the JVM unless it runs, without waiting for it."""
        if self.pid:
            return
        self.kill()  # the watcher of a JVM that died
        self.check_ports()
        update_properties(self._properties, {**self._launch.settings, **self.ports})
        self._jvm = Jvm(
            self._command(), folder=self.folder, log=self.folder / "node.log", lock=self._launch.lock
        )

    def wait_until_ready(self, *needed: "Node") -> None:
        """Raises as soon as this node, or one that it needs, has ended."""
        deadline = time.monotonic() + self._launch.timeout
        while not self._is_ready():
            for node in *needed, self:
                node.check("failed to start")
            if time.monotonic() > deadline:
                raise self._failure(f"was not ready in {self._launch.timeout:g} s")
            time.sleep(0.1)

    def check(self, what: str = "has ended") -> None:
        """Raises if the JVM has ended without being told to."""
        if self._jvm and not self._jvm.alive:
            raise self._failure(what)

    def _failure(self, what: str) -> LocalServerError:
        assert self._jvm is not None
        return LocalServerError(
            f"the {type(self).__name__} {what}. {self._jvm.log} ends:\n{self._jvm.log_tail()}"
        )

    def _is_ready(self) -> bool:
        """Believes only the node's own log: whatever answers at its port may be another program."""
        assert self._jvm is not None
        log = self._jvm.log.read_text(errors="replace")
        if _PORT_TAKEN.search(log):
            raise self._failure(f"could not open one of its ports, {sorted(self.ports.values())}")
        return self.STARTED in log

    def _end(self, *, gently: bool) -> None:
        jvm, self._jvm = self._jvm, None
        if jvm:
            jvm.end(gently=gently)

    def _command(self) -> list[str]:
        off_heap = f"{self._heap // 2}M"
        properties = {
            f"{self.PREFIX}_HOME": self.folder,
            f"{self.PREFIX}_DATA_HOME": self.folder,
            f"{self.PREFIX}_CONF": self.folder / "conf",
            "TSFILE_HOME": self.folder,
            "TSFILE_CONF": self.folder / "conf",
            "OFF_HEAP_MEMORY": off_heap,
            "iotdb-foreground": "yes",
            "iotdb.jmx.local": "true",
            "file.encoding": "UTF-8",
            "logback.configurationFile": Path(__file__).with_name("logback.xml"),
        }
        return [
            self._launch.java,
            f"-Xmx{self._heap}M",
            f"-XX:MaxDirectMemorySize={off_heap}",
            *(f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in _OPENED_PACKAGES),
            *(f"-D{name}={value}" for name, value in properties.items()),
            *self._launch.options,
            *("-cp", self._launch.class_path, *_LAUNCHERS.get(self._launch.version, ()), self.MAIN, "-s"),
        ]


class ConfigNode(Node):
    """The node that keeps the cluster's metadata."""

    STARTED = "started and joined the cluster"
    MAIN = "org.apache.iotdb.confignode.service.ConfigNode"
    PREFIX = "CONFIGNODE"
    PORTS = ("cn_internal_port", "cn_consensus_port")


class DataNode(Node):
    """A node that stores data and serves clients."""

    STARTED = "DataNode is set up successfully"
    MAIN = "org.apache.iotdb.db.service.DataNode"
    PREFIX = "IOTDB"
    PORTS = (
        "dn_rpc_port",
        "dn_internal_port",
        "dn_mpp_data_exchange_port",
        "dn_schema_region_consensus_port",
        "dn_data_region_consensus_port",
    )

    def _is_ready(self) -> bool:
        if not super()._is_ready():
            return False
        switched_on = {key for key, value in read_properties(self._properties).items() if value == "true"}
        if "thrift_ssl_client_auth" in switched_on:
            return True  # we have no certificate to ask with
        return self._is_running(_unverified_context() if "enable_thrift_ssl" in switched_on else None)

    def _is_running(self, tls: ssl.SSLContext | None) -> bool:
        """Whether the cluster counts this node as running. Until then it is given no regions."""
        # Imported late: every run of pytest loads this module, for the plugin.
        from iotpool.cluster.discovery import short_result
        from iotpool.protocol.address import Address
        from iotpool.protocol.connection import Connection, Login

        try:
            with closing(Connection.open(Address(HOST, self.port), tls=tls, timeout=10)) as connection:
                connection.log_in(Login("root", "root", "UTC"), table_model=False, database=None)
                nodes = short_result(connection, "SHOW DATANODES", "RpcPort", "Status")
        except AuthError:
            return True  # the password was changed; a node that checks it is at least serving
        except Error:
            return False
        return any(int(port) == self.port and status != "Unknown" for port, status in nodes)


def _unverified_context() -> ssl.SSLContext:
    """For our own process on loopback, to which we send only the default password."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context
