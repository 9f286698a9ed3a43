"""`Cluster`: the nodes that a client knows, and the pools of their sessions."""

import logging
import math
import threading
from collections.abc import Hashable
from contextlib import closing, suppress
from functools import partial
from time import monotonic

from iotpool.cluster import discovery
from iotpool.cluster.link import Link
from iotpool.cluster.node import Node
from iotpool.cluster.settings import Settings
from iotpool.errors import ConnectError, Error, PoolClosed, PoolTimeout
from iotpool.pool import Pool, PoolGroup
from iotpool.pool.network import closed_on_error, ssl_context
from iotpool.pool.process import after_fork, spawn
from iotpool.protocol.address import Address
from iotpool.protocol.connection import Connection, ServerInfo

log = logging.getLogger("iotpool.cluster")

MOST_NODES = 256
REDISCOVERY_INTERVAL = 30.0

_GROUP_OPTIONS = ("wait_timeout", "on_count_change", "on_state_change")


class Cluster:
    """The given and discovered nodes. Each has a pool of sessions in `group`, under its `host:port`."""

    def __init__(self, settings: Settings) -> None:
        self.server: ServerInfo | None = None
        self.link = Link()
        self.leaders: dict[Hashable, str | None] = {}  # for `Router`: the server id that leads each device
        self.nodes: dict[str, Node] = {}  # by server id; replaced whole, so that readers need no lock
        options = settings.pool_options
        self.group: PoolGroup[Connection] = PoolGroup(
            **{name: options[name] for name in _GROUP_OPTIONS if name in options}
        )
        self._settings = settings
        self._tls = ssl_context(settings.ssl)
        self._discovered_at = -math.inf
        self._make_lock()
        after_fork(self, Cluster._make_lock)
        with closed_on_error(self.group):
            self._open()

    def _make_lock(self) -> None:
        self._lock = threading.RLock()

    def server_id(self, advertised: Address) -> str | None:
        """The node that the cluster knows by this address. An unknown one sets off a search for new nodes."""
        server_id = self._known_as(advertised)
        if server_id is None and self._claim_discovery():
            with suppress(RuntimeError):  # Without a thread for it, the known nodes go on serving.
                spawn("discover", self._rediscover)
        return server_id

    def _known_as(self, address: Address) -> str | None:
        for server_id, node in self.nodes.items():
            if address in (node.address, node.peer):
                return server_id
        return None

    def note_loss(self, connection: Connection, *, timed_out: bool) -> None:
        server_id = str(connection.address)
        self.nodes[server_id].look_for_losses(connection)
        # If the node hangs, or a firewall forgot us, each of its other sockets would cost a timeout too.
        if timed_out:
            self.group.pools[server_id].renew()

    def other_than(self, server_id: str) -> str | None:
        """The next connected node after this one, to try a failed call on."""
        server_ids = list(self.nodes)
        place = server_ids.index(server_id)
        circle = server_ids[place + 1 :] + server_ids[:place]
        return next((other for other in circle if self.nodes[other].is_connected), None)

    def _open(self) -> None:
        """Fills the pool of the first given node that answers. The others fill in the background."""
        given = [Node(address, self._settings, self._tls) for address in self._settings.addresses]
        self.nodes = {str(node.address): node for node in given}
        errors: list[Error] = []
        for node in given:
            try:
                self._add_pool(node, fail_fast=True)
                break
            except (ConnectError, PoolTimeout) as error:
                errors.append(error)
        else:
            raise ConnectError("; ".join(map(str, errors))) from errors[-1].__cause__
        del given[len(errors)]
        for node in given:
            self._add_pool(node, fail_fast=False)

    def _add_pool(self, node: Node, *, fail_fast: bool) -> None:
        settings = self._settings
        # A node found later gets the limits that the others have now, which `resize` may have changed.
        limits = next((pool.stats() for pool in self.group.pools.values()), None)
        pool = Pool(
            partial(self.connect, node),
            close=node.close,
            check=lambda connection: connection.channel.require_quiet(),
            abandon=Connection.close,
            min_size=settings.min_size if limits is None else limits.min_size,
            max_size=settings.pool_size if limits is None else limits.max_size,
            server_id=str(node.address),
            fail_fast=fail_fast,
            **{name: value for name, value in settings.pool_options.items() if name not in _GROUP_OPTIONS},
        )
        with closed_on_error(pool):
            self.group.add(str(node.address), pool)

    def connect(self, node: Node) -> Connection:
        """A new session on a node, to be ended with `node.close`."""
        with node.first_alone():
            connection = node.dial()
            is_first = self._admit(node, connection)
        if is_first and self._claim_discovery():
            try:
                self._discover(connection)
            except Exception as error:  # The node is of use even if its answer is not.
                log.info("%s did not list the other nodes: %s", node.address, error)
                node.close(connection)
                self._discovered_at = monotonic()
                return self.connect(node)
        return connection

    def _admit(self, node: Node, connection: Connection) -> bool:
        """Starts to track a new connection. Returns whether it is the first to this run of the node."""
        # `server` is what all nodes have in common, since a request is made before its node is chosen.
        with self._lock, closed_on_error(connection):
            new, known = connection.server, self.server or connection.server
            if new.precision != known.precision:
                raise ConnectError(
                    f"{connection.address} counts time in {new.precision}, but the server that was first "
                    f"connected to counted in {known.precision}; check timestamp_precision, and start anew"
                )
            self.server = ServerInfo(
                min(new.version, known.version), known.precision, min(new.frame_limit, known.frame_limit)
            )
        return node.track(connection)

    def _claim_discovery(self) -> bool:
        """Whether a search for nodes is due. After True, none is for the next interval."""
        is_due = self._settings.discover and monotonic() >= self._discovered_at + REDISCOVERY_INTERVAL
        if is_due:
            self._discovered_at = monotonic()
        return is_due

    def _discover(self, connection: Connection) -> None:
        found = discovery.other_nodes(connection)[:MOST_NODES]
        with self._lock, suppress(PoolClosed):
            for address in found:
                if self._known_as(address) is None and len(self.nodes) < MOST_NODES:
                    log.info("found the node %s", address)
                    node = Node(address, self._settings, self._tls)
                    self.nodes = {**self.nodes, str(address): node}
                    self._add_pool(node, fail_fast=False)

    def _rediscover(self) -> None:
        for node in self.nodes.values():
            if node.is_connected:
                try:
                    with closing(node.dial()) as connection:
                        return self._discover(connection)
                except Error as error:
                    log.debug("%s did not list the other nodes: %s", node.address, error)
