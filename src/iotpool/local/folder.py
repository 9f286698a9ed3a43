"""A server's folder: its lock, and what must stay the same from one start to the next.

Format 1 has ``iotpool.json`` (the format and a `Layout`), ``iotpool.lock``, and a folder for each node:
``confignode``, ``datanode1`` and so on, with its data, ``conf/iotdb-system.properties`` and ``node.log``.
"""

import fcntl
import json
import os
import random
import shutil
import socket
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from iotpool.local.jvm import LocalServerError

HOST = "127.0.0.1"
FORMAT = 1
LAYOUT_FILE = "iotpool.json"
LOCK_FILE = "iotpool.lock"

# Below the ports that systems give to outgoing connections, which could take ours while we are stopped.
_PORTS = range(12_000, 32_000)
_handed_out: set[int] = set()


@dataclass
class Layout:
    """The IoTDB version, and each node's ports by the name of their setting."""

    version: str
    config_node: dict[str, int]
    data_nodes: list[dict[str, int]]
    was_ready: bool

    def node_folders(self, root: Path) -> list[Path]:
        """The ConfigNode's, then the DataNodes'."""
        return [root / "confignode", *(root / f"datanode{n + 1}" for n in range(len(self.data_nodes)))]


class Folder:
    """A server's folder, locked until `unlock`, or until this process and its JVMs are gone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            names = {file.name for file in path.iterdir() if not file.name.startswith(".")}
            if LAYOUT_FILE not in names and names - {LOCK_FILE}:
                raise LocalServerError(
                    f"{path} holds other files, and no {LAYOUT_FILE}: give the server a new or empty folder"
                )
            self.lock = (path / LOCK_FILE).open("a")
        except OSError as error:
            raise LocalServerError(f"cannot keep a server in {path}: {error.strerror}") from error
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.lock.close()
            raise LocalServerError(
                f"{path} is in use by another server; stop that one, or connect to its address"
            ) from None

    def unlock(self) -> None:
        fcntl.flock(self.lock, fcntl.LOCK_UN)  # closing would not do while a forked child has a copy
        self.lock.close()

    def read_layout(self) -> Layout | None:
        """None for a new server. A first start that never finished is undone: IoTDB cannot resume one."""
        file = self.path / LAYOUT_FILE
        if not file.exists():
            return None
        try:
            saved = json.loads(file.read_bytes())
            if (found := saved.pop("format")) != FORMAT:
                raise LocalServerError(
                    f"{self.path} has format {found}, and this iotpool reads format {FORMAT}; upgrade iotpool"
                )
            layout = Layout(**saved)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LocalServerError(
                f"{file} is damaged; restore it, or give the server a new folder"
            ) from error
        if layout.was_ready:
            return layout
        for folder in layout.node_folders(self.path):
            shutil.rmtree(folder, ignore_errors=True)
        return None

    def write_layout(self, layout: Layout) -> None:
        _replace_text(self.path / LAYOUT_FILE, json.dumps({"format": FORMAT, **asdict(layout)}, indent=2))


def read_properties(file: Path) -> dict[str, str]:
    """The keys of a Java properties file, with their values still escaped."""
    lines = file.read_text("latin-1").split("\n") if file.exists() else []
    pairs = (line.split("=", 1) for line in lines if "=" in line)
    return {key.strip(): value.lstrip() for key, value in pairs}


def update_properties(file: Path, settings: Mapping[str, object]) -> None:
    """Sets some keys, and keeps the others: earlier settings, and what SET CONFIGURATION wrote."""
    properties = read_properties(file)
    for key, value in settings.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        properties[key] = json.dumps(text)[1:-1]  # JSON's escapes are also Java's
    file.parent.mkdir(parents=True, exist_ok=True)
    _replace_text(file, "\n".join(f"{key}={value}" for key, value in properties.items()))


def _replace_text(file: Path, text: str) -> None:
    draft = file.with_name(f".{file.name}.new")
    draft.touch(0o600)  # settings may hold a key store's password
    with draft.open("w", encoding="latin-1") as output:
        print(text, file=output, flush=True)
        os.fsync(output.fileno())
    draft.replace(file)


def is_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def free_port() -> int:
    """A loopback port that nothing listens on, and that this function has not returned before."""
    for port in random.SystemRandom().sample(_PORTS, 1000):
        if port not in _handed_out and is_free(port):
            _handed_out.add(port)
            return port
    raise LocalServerError(f"found no free port on {HOST}")
