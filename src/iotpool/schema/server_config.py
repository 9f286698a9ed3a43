"""What the server says about itself, as far as it bears on a load. Each fact is asked for once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool.cluster.discovery import short_result
from iotpool.cluster.executor import Executor
from iotpool.query.statements import query
from iotpool.schema.introspect import templates_in_use

TICKS_A_MILLISECOND = {"ms": 1, "us": 10**3, "ns": 10**6}


@dataclass(frozen=True)
class Partitions:
    """The server's time partitions, in ticks."""

    origin: int
    interval: int

    def of(self, times: NDArray[np.int64]) -> NDArray[np.int64]:
        return (times - self.origin) // self.interval


class ServerConfig:
    def __init__(self, caller: Executor) -> None:
        self._caller = caller

    def ask(self, sql: str, *columns: str) -> list[tuple[Any, ...]]:
        return self._caller.call(lambda connection: short_result(connection, sql, *columns), resend=True)

    @cached_property
    def _variables(self) -> dict[str, str]:
        return dict(self.ask("SHOW VARIABLES", "Variable", "Value"))

    @property
    def replicas(self) -> int:
        return int(self._variables["DataReplicationFactor"])

    @property
    def partitions(self) -> Partitions:
        """In ticks. The server says milliseconds, whatever its precision."""
        ticks = TICKS_A_MILLISECOND[self._caller.server.precision]
        origin, interval = (int(self._variables[f"TimePartition{part}"]) for part in ("Origin", "Interval"))
        return Partitions(origin * ticks, interval * ticks)

    @cached_property
    def settings(self) -> dict[str, str]:
        """Those that the server's configuration file sets. Only the table dialect can ask."""
        question = "SHOW CONFIGURATION", "name", "value"
        if self._caller.table_dialect:
            rows = self.ask(*question)
        else:
            with self._caller.dedicated() as connection:
                connection.execute("SET SQL_DIALECT=table")
                rows = short_result(connection, *question)
        return {name: value.strip().upper() for name, value in rows if value}

    @cached_property
    def triggers(self) -> list[tuple[str, str]]:
        """The name and the path pattern of each."""
        return self.ask("SHOW TRIGGERS", "TriggerName", "PathPattern")

    @cached_property
    def template_paths(self) -> list[str]:
        in_use = templates_in_use(lambda sql: query(self._caller, sql, resend=True))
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
        ttl = dict(self.ask("SHOW DATABASES", "Database", "TTL(ms)")).get(self._caller.database)
        return {None: ttl, **dict(self.ask("SHOW TABLES", "TableName", "TTL(ms)"))} if ttl else {None: "INF"}
