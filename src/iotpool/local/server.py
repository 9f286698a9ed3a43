"""`LocalServer`: one ConfigNode and some DataNodes in a folder."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from iotpool.local.folder import HOST, Folder, Layout, free_port, is_free
from iotpool.local.jars import VERSIONS, server_jars
from iotpool.local.jvm import LocalServerError, find_java
from iotpool.local.node import ConfigNode, DataNode, Launch, Node
from iotpool.pool.process import at_exit

log = logging.getLogger(__name__)

DEFAULT_VERSION = "2.0.12"
CONFIG_NODE_HEAP = 512
_ADDRESSES = ("cn_internal_address", "dn_internal_address", "dn_rpc_address", "mqtt_host")
_SEEDS = ("cn_seed_config_node", "dn_seed_config_node")


class LocalServer:
    """A real IoTDB that listens on loopback only, and ends when this process does.

    Its data stays in ``folder``; with none, in a temporary folder that `close` removes.
    ``version`` and ``data_nodes`` are fixed at a folder's first start, by default to 2.0.12 and 1.
    ``heap`` is each DataNode's, and ``settings`` are keys of ``iotdb-system.properties``.
    """

    _layout: Layout

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        version: str | None = None,
        heap: str = "2G",
        settings: Mapping[str, object] | None = None,
        port: int | None = None,
        data_nodes: int | None = None,
        jvm_options: Sequence[str] = (),
        start_timeout: float = 180,
    ) -> None:
        if version not in (None, *VERSIONS):
            raise ValueError(f"version must be one of {', '.join(VERSIONS)}, not {version!r}")
        if data_nodes is not None and data_nodes < 1:
            raise ValueError("data_nodes must be at least 1")
        if port is not None and not 0 < port < 65536:
            raise ValueError(f"port must be from 1 to 65535, not {port}")
        self._settings = _checked_settings(settings or {})
        self._heap = _mebibytes(heap)
        self._version = version
        self._port = port
        self._data_nodes = data_nodes
        self._jvm_options = list(jvm_options)
        self._start_timeout = start_timeout
        self._temporary = folder is None
        self.folder = (
            Path(tempfile.mkdtemp(prefix="iotpool-") if folder is None else folder).expanduser().resolve()
        )
        self._locked: Folder | None = None
        self._config_nodes: list[Node] = []
        self.nodes: list[Node] = []
        """The DataNodes, each with ``url``, ``pid``, ``start()``, ``stop()`` and ``kill()``."""
        self._owner = os.getpid()
        at_exit(self, lambda _: self.close(), last=True)  # holds on to a server that was started and dropped

    @property
    def url(self) -> str:
        """``host:port`` of the first DataNode."""
        return self.urls[0]

    @property
    def urls(self) -> list[str]:
        if not self.nodes:
            raise LocalServerError("the server has no address until it is started")
        return [node.url for node in self.nodes]

    @property
    def pids(self) -> list[int]:
        """The process ids of the JVMs that run."""
        return [pid for node in self._all_nodes() if (pid := node.pid)]

    def start(self) -> Self:
        """Starts every node that does not run, and returns when all are ready."""
        try:
            if self._locked is None:
                self._locked = Folder(self.folder)
                self._make_nodes(self._locked)
            log.info("Starting IoTDB %s in %s", self._layout.version, self.folder)
            for node in self.nodes:
                node.check_ports()
            for node in self._config_nodes:
                node.start()
            for node in self.nodes:
                node.spawn()
            for node in self.nodes:
                node.wait_until_ready(*self._config_nodes)
            self._layout.was_ready = True
            self._locked.write_layout(self._layout)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        """Lets the server save its data and end. It can be started again, at the same address."""
        try:
            for node in self.nodes:
                node.stop()
        finally:
            self.kill()  # the ConfigNode logs each change before it answers, and takes 5 s to stop by itself

    def kill(self) -> None:
        """Ends the server as a crash would, which can lose acknowledged rows. It can be started again."""
        for node in self._all_nodes():
            node.kill()
        if self._locked:
            self._locked.unlock()
            self._locked = None

    def check(self) -> None:
        """Raises, with the end of its log, if a node has ended by itself."""
        for node in self._all_nodes():
            node.check()

    def close(self) -> None:
        """Stops the server, or, if its folder is temporary, kills it and removes the folder."""
        if os.getpid() != self._owner:
            return  # a forked child leaves its parent's server alone
        if self._temporary:
            self.kill()
            shutil.rmtree(self.folder, ignore_errors=True)
        else:
            self.stop()

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalServer in {self.folder}, {self.url if self.pids else 'stopped'}>"

    def _all_nodes(self) -> list[Node]:
        return [*self.nodes, *self._config_nodes]

    def _make_nodes(self, folder: Folder) -> None:
        java = find_java()
        layout = self._layout = self._choose_layout(folder)
        defaults = {
            "disk_space_warning_threshold": 0.001,  # the default makes a disk with 5% free read-only
            "data_replication_factor": min(2, len(layout.data_nodes)),
            "schema_replication_factor": 3 if len(layout.data_nodes) >= 3 else 1,
        }
        settings: dict[str, object] = {
            **({} if layout.was_ready else defaults),  # later starts keep the folder's settings
            **self._settings,
            **dict.fromkeys(_ADDRESSES, HOST),
            **dict.fromkeys(_SEEDS, f"{HOST}:{layout.config_node['cn_internal_port']}"),
        }
        class_path = os.pathsep.join(map(str, server_jars(layout.version)))
        launch = Launch(
            layout.version,
            java,
            class_path,
            self._jvm_options,
            settings,
            folder.lock.fileno(),
            self._start_timeout,
        )
        config_folder, *data_folders = layout.node_folders(self.folder)
        self._config_nodes = [ConfigNode(config_folder, layout.config_node, CONFIG_NODE_HEAP, launch)]
        self.nodes = [
            DataNode(path, ports, self._heap, launch)
            for path, ports in zip(data_folders, layout.data_nodes, strict=True)
        ]

    def _choose_layout(self, folder: Folder) -> Layout:
        layout = folder.read_layout() or Layout(
            self._version or DEFAULT_VERSION,
            {name: free_port() for name in ConfigNode.PORTS},
            [{name: free_port() for name in DataNode.PORTS} for _ in range(self._data_nodes or 1)],
            was_ready=False,
        )
        if layout.version not in ([self._version] if self._version else VERSIONS):
            raise LocalServerError(f"{self.folder} holds the data of another IoTDB version, {layout.version}")
        if self._data_nodes not in (None, len(layout.data_nodes)):
            raise LocalServerError(f"{self.folder} was made with data_nodes={len(layout.data_nodes)}")
        first = layout.data_nodes[0]
        if self._port:
            first["dn_rpc_port"] = self._port
        elif not is_free(first["dn_rpc_port"]):
            first["dn_rpc_port"] = free_port()
        folder.write_layout(layout)
        return layout


def _mebibytes(heap: str) -> int:
    size = re.fullmatch(r"([1-9]\d*)([MG])", str(heap).upper())
    if not size:
        raise ValueError(f"heap must be a size such as '768M' or '2G', not {heap!r}")
    return int(size[1]) * (1024 if size[2] == "G" else 1)


def _checked_settings(settings: Mapping[str, object]) -> dict[str, object]:
    for key in settings:
        if not re.fullmatch(r"[\w.]+", key, re.ASCII):
            raise ValueError(f"{key!r} is not the name of a setting")
        if key in (*_ADDRESSES, *_SEEDS, *ConfigNode.PORTS, *DataNode.PORTS):
            raise ValueError(f"a local server chooses {key} itself; only port= can be given")
    return dict(settings)
