"""Finds the data region of each device, so that the server can move a file into place unchanged.

The server hashes a device into one of a thousand series slots. A slot gets a region when it is first written
to, and normally keeps it. A file whose devices lie in several regions is rewritten, at twice the cost or
more. That is also all that a wrong answer from this module costs.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from iotpool._core.rpc.tsblock_decoder import decode
from iotpool._core.tsfile.partitions import series_slot
from iotpool.cluster.executor import Executor
from iotpool.data.names import sql_name, sql_path
from iotpool.data.types import DataType
from iotpool.errors import ServerError
from iotpool.protocol.connection import Connection
from iotpool.protocol.structs import TSExecuteStatementReq
from iotpool.query.parallel import in_parallel
from iotpool.schema.server_config import ServerConfig
from iotpool.tsfile import thresholds
from iotpool.tsfile.split import DEVICE, START, DeviceId, DeviceRows, Pieces, table_id

UNKNOWN = -1

_QUESTIONS_AT_ONCE = 100  # Their answers must fit the socket's buffer.
_SCAN = re.compile(r'"DeviceNumber": "?(\d+)"?,.*?"RegionId": "?(\d+)', re.DOTALL)

_Database = tuple[str, NDArray[np.intp], dict[int, int]]
"""A database that has several regions: its name, its devices in a plan, and each known slot's region."""


class KnownRegions:
    """What a pool has learned: the region of each slot, until a database's regions change."""

    def __init__(self) -> None:
        self._databases: dict[str, tuple[frozenset[int], dict[int, int]]] = {}
        self.rewriting_cost = 0.0
        """The seconds that the server has spent on rewriting, for want of answers, since we last asked."""

    def slots(self, database: str, regions: frozenset[int]) -> dict[int, int]:
        known = self._databases.get(database)
        if known is None or known[0] != regions:
            known = self._databases[database] = regions, {}
        return known[1]


class RegionFinder:
    """Finds the regions of the devices of one plan. It asks only once rewriting would cost more than that."""

    def __init__(
        self, executor: Executor, config: ServerConfig, known: KnownRegions, rows: DeviceRows
    ) -> None:
        self._executor, self._config, self._known, self._rows = executor, config, known, rows
        self._slot_count = config.series_slots or 1
        self._slots = np.array([series_slot(device, self._slot_count) for device in rows.ids])
        self._regions = np.full(len(rows.ids), UNKNOWN)
        self._nodes: dict[int, str] = {}
        # Files for replicas are rewritten in any case, and one device on one node has no choice.
        has_choice = len(rows.ids) > 1 or len(executor.cluster.nodes) > 1
        self._matters = config.replicas == 1 and bool(config.series_slots) and has_choice

    def look_up(self, pieces: Pieces, partitions: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Learns what it can. Marks the pieces whose first rows must be stored before it can learn more."""
        chosen = np.zeros(len(pieces), np.bool_)
        if self._matters:
            with suppress(ServerError, RuntimeError):  # The second: no thread can start.
                databases = self._recall()
                if not self._rows.tags and self._is_worth_asking(pieces, partitions, with_rows=False):
                    self._ask_about_paths(databases)
                if self._is_worth_asking(pieces, partitions, with_rows=True):
                    unknown = self._regions[pieces[:, DEVICE]] == UNKNOWN
                    candidates = np.flatnonzero(unknown & (partitions == partitions[unknown][0]))
                    _, firsts = np.unique(self._slots[pieces[candidates, DEVICE]], return_index=True)
                    chosen[candidates[firsts]] = True
        return chosen

    def learn_from(self, first_rows: Pieces) -> None:
        """Asks about the devices of the rows that `look_up` marked, which are now stored."""
        self._known.rewriting_cost = 0
        with suppress(ServerError, RuntimeError):
            databases = self._recall()
            if self._rows.tags:
                self._ask_about_rows(databases, first_rows)
            else:
                self._ask_about_paths(databases)

    def regions(self, pieces: Pieces, partitions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The region of each piece. An unknown one gets a label of its slot's if that can fill a file."""
        regions: NDArray[np.int64] = self._regions[pieces[:, DEVICE]]
        if len(self._regions) == 1 and self._config.replicas == 1:
            return np.zeros_like(regions)
        if self._matters and len(pieces):
            mixed = self._mixed(pieces, partitions)
            self._known.rewriting_cost += self._rewriting_cost(pieces[mixed])
            apart = (regions == UNKNOWN) & ~mixed
            regions[apart] = UNKNOWN - 1 - self._slots[pieces[apart, DEVICE]]
        return regions

    def node(self, device: int) -> str | None:
        return self._nodes.get(int(self._regions[device]))

    def _mixed(self, pieces: Pieces, partitions: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Marks the pieces that would share a file although their regions are unknown."""
        unknown: NDArray[np.bool_] = self._regions[pieces[:, DEVICE]] == UNKNOWN
        if unknown.any():
            turns = np.cumsum(np.diff(partitions, prepend=partitions[0]) != 0)
            _, groups = np.unique(
                turns * self._slot_count + self._slots[pieces[:, DEVICE]], return_inverse=True
            )
            unknown &= np.bincount(groups, self._rows.cells(pieces))[groups] < thresholds.CELLS_FOR_OWN_FILE
        return unknown

    def _rewriting_cost(self, pieces: Pieces) -> float:
        return thresholds.rewriting_cost(self._rows.cells(pieces).sum(), self._rows.series(pieces).sum())

    def _is_worth_asking(self, pieces: Pieces, partitions: NDArray[np.int64], *, with_rows: bool) -> bool:
        mixed = pieces[self._mixed(pieces, partitions)]
        slots = len(np.unique(self._slots[mixed[:, DEVICE]]))
        cost = thresholds.asking_cost(slots, with_rows, self._executor.cluster.link.round_trip)
        return slots > 1 and self._known.rewriting_cost + self._rewriting_cost(mixed) > cost

    def _recall(self) -> list[_Database]:
        """Applies what is known, and returns the databases about which there may be more to learn."""
        databases = []
        families = set() if self._rows.tags else {path.split(".", 2)[1] for path in self._rows.paths}
        for name, regions in self._config.data_regions().items():
            if self._rows.tags:
                devices = np.arange(len(self._rows.ids) if name == self._executor.database else 0)
            elif name.split(".")[1] in families:
                devices = np.flatnonzero([(path + ".").startswith(name + ".") for path in self._rows.paths])
            else:
                continue
            if len(self._executor.cluster.nodes) > 1:
                self._nodes.update(regions)
            if len(regions) == 1:
                (self._regions[devices],) = regions
            elif len(devices):
                databases.append((name, devices, self._known.slots(name, frozenset(regions))))
                self._apply(*databases[-1][1:])
        return databases

    def _apply(self, devices: NDArray[np.intp], slots: Mapping[int, int]) -> None:
        self._regions[devices] = [slots.get(slot, UNKNOWN) for slot in self._slots[devices].tolist()]

    def _ask_about_paths(self, databases: Sequence[_Database]) -> None:
        """Asks about one device of each slot that has a region."""

        def ask(devices: list[int]) -> Iterator[list[int]]:
            paths = [self._rows.paths[device] for device in devices]
            yield self._executor.call(partial(_newest_regions, paths), resend=True)

        self._known.rewriting_cost = 0
        for name, devices, slots in databases:
            in_use = self._config.ask(f"SHOW DATA SERIESSLOTID WHERE DATABASE = {name}", "SeriesSlotId")
            examples = dict(zip(self._slots[devices].tolist(), devices.tolist(), strict=True))
            wanted = [examples[slot] for (slot,) in in_use if slot in examples and slot not in slots]
            jobs = [wanted[at : at + _QUESTIONS_AT_ONCE] for at in range(0, len(wanted), _QUESTIONS_AT_ONCE)]
            for asked, answers in in_parallel(ask, jobs, self._executor.width):
                slots.update(zip(self._slots[asked].tolist(), answers, strict=True))
            self._apply(devices, slots)

    def _ask_about_rows(self, databases: Sequence[_Database], first_rows: Pieces) -> None:
        """No statement names the region of a table's device, short of an EXPLAIN for each.

        But a scan returns its rows region by region, and its EXPLAIN counts the devices of each region.
        """
        times = ", ".join(map(str, np.unique(self._rows.times_at(first_rows, first_rows[:, START]))))
        ids = [self._rows.ids[device] for device in first_rows[:, DEVICE].tolist()]
        for _, devices, slots in databases:
            for table, tags in self._rows.tags.items():
                if not tags or not (own := [device for device in ids if device[0] == table]):
                    continue
                sql = (
                    f"SELECT {', '.join(map(sql_name, tags))} FROM {sql_name(table)}"
                    f" WHERE ({among(tags, own)}) AND {sql_name(self._rows.time_names[table])} IN ({times})"
                )
                found = dict.fromkeys(self._config.ask(sql, *tags))
                ((plan,),) = self._config.ask(f"EXPLAIN (FORMAT JSON) {sql}", "distribution plan")
                regions = [int(region) for count, region in _SCAN.findall(plan) for _ in range(int(count))]
                if len(regions) == len(found):
                    for values, region in zip(found, regions, strict=True):
                        slots[series_slot(table_id(table, values), self._slot_count)] = region
            self._apply(devices, slots)


def among(tags: Sequence[str], devices: Sequence[DeviceId]) -> str:
    """A condition for these devices of a table. OR is slow, so the most varied tag is listed with IN."""
    rows = [(*device[1:], *[None] * len(tags))[: len(tags)] for device in devices]
    listed = max(range(len(tags)), key=lambda tag: len({row[tag] for row in rows}))
    terms: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        tests = tuple(
            f"{sql_name(tag)} {'IS NULL' if value is None else '= ' + _literal(value)}"
            for index, (tag, value) in enumerate(zip(tags, row, strict=True))
            if index != listed or value is None
        )
        values = terms.setdefault(tests, [])
        if (value := row[listed]) is not None:
            values.append(_literal(value))
    return " OR ".join(
        " AND ".join([*tests, f"{sql_name(tags[listed])} IN ({', '.join(values)})"] if values else tests)
        for tests, values in terms.items()
    )


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _newest_regions(paths: Sequence[str], connection: Connection) -> list[int]:
    """The newest region that each device's slot has had, in one round trip."""
    connection.prepare_for_sql()
    method, regions = "executeStatementV2", []

    def question(path: str) -> bytes:
        sql = f"SHOW DATA REGIONID WHERE DEVICE = {sql_path(path)}"
        request = TSExecuteStatementReq(connection.session_id, sql, connection.statement_id)
        return connection.encoding.encode_call(method, request)

    for reply in connection.call_many(method, map(question, paths)):
        _, found = decode(reply.queryResult or [], [None, DataType.INT32])
        regions.append(max(found.to_list() if found else (), default=UNKNOWN))
    return regions
