"""What the server says about its own setup, as far as it bears on loading TsFiles."""

from functools import cached_property
from typing import Any, NamedTuple

from iotpool.cluster.discovery import short_result
from iotpool.cluster.executor import Executor
from iotpool.cluster.retry import RETRIABLE
from iotpool.protocol.address import Address
from iotpool.query.statements import query
from iotpool.schema.introspect import templates_in_use

TICKS_A_MILLISECOND = {"ms": 1, "us": 10**3, "ns": 10**6}


class Partitions(NamedTuple):
    """The server's time partitions, in ticks."""

    origin: int
    interval: int


class ServerConfig:
    """Answers about one server. Each property asks once, when it is first read."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def ask(self, sql: str, *columns: str) -> list[tuple[Any, ...]]:
        return self._executor.call(lambda connection: short_result(connection, sql, *columns), resend=True)

    @cached_property
    def _variables(self) -> dict[str, str]:
        return dict(self.ask("SHOW VARIABLES", "Variable", "Value"))

    @property
    def replicas(self) -> int:
        return int(self._variables["DataReplicationFactor"])

    @property
    def series_slots(self) -> int | None:
        """Into how many slots devices are hashed. None if the hash is not the usual one."""
        is_usual = self._variables["SeriesSlotExecutorClass"].endswith(".BKDRHashExecutor")
        return int(self._variables["SeriesSlotNum"]) if is_usual else None

    @cached_property
    def partitions(self) -> Partitions:
        """The server says milliseconds, whatever its precision."""
        ticks = TICKS_A_MILLISECOND[self._executor.server.precision]
        origin, interval = (int(self._variables[f"TimePartition{part}"]) for part in ("Origin", "Interval"))
        return Partitions(origin * ticks, interval * ticks)

    @property
    def partitions_a_file(self) -> int:
        """A file that spans more is turned into inserts, which are not on disk when the load returns."""
        names = (f"load_tsfile_{spelling}_partition_max_size" for spelling in ("split", "spilt"))
        return max(1, min(int(self.settings.get(name, 10)) for name in names))

    def data_regions(self) -> dict[str, dict[int, str]]:
        """For each database of this model, its data regions as they are now, and a node that holds each."""
        regions: dict[str, dict[int, str]] = {}
        listed = self.ask("SHOW DATA REGIONS", "Database", "RegionId", "RpcAddress", "RpcPort")
        for database, region, host, port in listed:
            regions.setdefault(database, {})[region] = str(Address(host, port))
        return regions

    @cached_property
    def settings(self) -> dict[str, str]:
        """Those that the server's configuration file sets. Only the table dialect can ask."""
        ask = self.ask if self._executor.table_dialect else self._ask_in_table_dialect
        rows = ask("SHOW CONFIGURATION", "name", "value")
        return {name: value.strip().upper() for name, value in rows if value}

    def _ask_in_table_dialect(self, sql: str, *columns: str) -> list[Any]:
        retry = self._executor.retry()
        while True:
            try:
                with self._executor.dedicated() as connection:
                    connection.execute("SET SQL_DIALECT=table")
                    return short_result(connection, sql, *columns)
            except RETRIABLE as error:
                retry.pause_outside_pool(error)

    @cached_property
    def triggers(self) -> list[tuple[str, str]]:
        """The name and the path pattern of each."""
        return self.ask("SHOW TRIGGERS", "TriggerName", "PathPattern")

    @cached_property
    def template_paths(self) -> list[str]:
        in_use = templates_in_use(lambda sql: query(self._executor, sql, resend=True))
        return [path for _, paths in in_use for path in paths]

    @cached_property
    def tree_lifetimes(self) -> dict[str, int]:
        """The TTL in milliseconds of each path pattern that has one."""
        return {path: int(ttl) for path, ttl in self.ask("SHOW ALL TTL", "Device", "TTL(ms)") if ttl != "INF"}

    def table_lifetime(self, table: str) -> int | None:
        """A table's TTL in milliseconds. A new one takes its database's."""
        ttl = self._table_lifetimes.get(table, self._table_lifetimes[None])
        return None if ttl == "INF" else int(ttl)

    @cached_property
    def _table_lifetimes(self) -> dict[str | None, str]:
        ttl = dict(self.ask("SHOW DATABASES", "Database", "TTL(ms)")).get(self._executor.database)
        return {None: ttl, **dict(self.ask("SHOW TABLES", "TableName", "TTL(ms)"))} if ttl else {None: "INF"}
