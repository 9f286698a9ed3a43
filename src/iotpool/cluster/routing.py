"""Sends each device's rows to the node that leads it. Any node accepts any write, so this only saves work."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from time import monotonic

import numpy as np

from iotpool.cluster.executor import Executor
from iotpool.data.batch import Batch
from iotpool.data.rows import RowRecord
from iotpool.protocol.status import Status
from iotpool.protocol.tablets import Group, pack

MOST_DEVICES = 1 << 17
# Below this, further round trips cost more than the forwarding that they save.
FEWEST_CELLS_TO_SPLIT = 10_000


class Router:
    """Sends inserts, and learns each device's leader from the advice in the replies."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._cluster = executor.cluster
        self._leaders = executor.cluster.leaders

    def requests(self, batches: Iterable[Batch], size: int) -> Iterator[Group]:
        """Groups as `pack` makes them, each for one node. Every device's rows stay in order."""
        limit, nodes = self._executor.server.frame_limit, self._executor.reachable_nodes()
        if len(nodes) < 2:
            yield from pack(batches, limit, size)
            return
        for window in pack(batches, limit, size * len(nodes)):
            is_large = sum(batch.rows * len(batch.names) for batch in window) >= FEWEST_CELLS_TO_SPLIT
            for share in self._by_leader(window, nodes) if is_large else [window]:
                yield from pack(share, limit, size)

    def send(self, group: Group, request: bytes) -> Status:
        devices = group[0].devices
        first_key = devices.keys[group[0].runs[0, 0]]
        leader = self._leaders.get(_key(devices.table, first_key))
        start = monotonic()
        status = self._executor.send(request, label=devices.table or first_key, node=leader)
        self._cluster.link.record(len(request), monotonic() - start)
        if status.ok and (status.has_advice or len(self._cluster.nodes) > 1):
            self._learn_group(group, status)
        return status

    def send_record(
        self, target: str, record: RowRecord, request: bytes, *, wait: bool = True
    ) -> Status | None:
        """Sends a lone record's request. Without `wait`, None if no session is free."""
        send = self._executor.send if wait else self._executor.try_send
        if len(self._cluster.nodes) == 1:
            status = send(request, label=target)
            if status is not None and status.has_advice:
                self._leader(status, 0)  # Others may have joined the node; this looks for them.
            return status
        key = (target, *record.tags.items()) if record.tags else target
        status = send(request, label=target, node=self._leaders.get(key))
        if status is not None and status.ok:
            self._learn([key], [self._leader(status, 0)])
        return status

    def _by_leader(self, window: Group, nodes: list[str]) -> Iterable[list[Batch]]:
        """The batches, divided by leader."""
        leaders = self._leaders
        # Other threads learn meanwhile, but all of a device's batches must fall into one share.
        chosen: dict[Hashable, str | None] = {}
        shares = defaultdict(list)
        for batch in window:
            runs = defaultdict(list)
            for index, key in enumerate(_keys(batch)):
                leader = chosen.setdefault(key, leaders.get(key))
                runs[leader if leader in nodes else None].append(index)
            for leader, indexes in runs.items():
                shares[leader].append(batch if len(runs) == 1 else batch.replace(runs=batch.runs[indexes]))
        return shares.values()

    def _learn_group(self, group: Group, status: Status) -> None:
        """A table's advice has a part for each row, and the tree's one for each tablet."""
        keys = [key for batch in group for key in _keys(batch)]
        if group[0].devices.table is None:
            ends = list(range(1, len(keys) + 1))
        else:
            ends = np.cumsum(group[0].runs[:, 2] - group[0].runs[:, 1]).tolist()
        # Tablets without a value are not sent, and then the parts cannot be matched to devices.
        if status.part_count == ends[-1] or (not status.part_count and (len(keys) == 1 or not status.advice)):
            self._learn(keys, [self._leader(status, end - 1) for end in ends])

    def _leader(self, status: Status, position: int) -> str | None:
        advice = status.advice_for(position)
        return status.source if advice is None else self._cluster.server_id(advice)

    def _learn(self, keys: list[Hashable], leaders: list[str | None]) -> None:
        self._leaders.update(zip(keys, leaders, strict=True))
        if len(self._leaders) > MOST_DEVICES:
            self._leaders.clear()


def _key(table: str | None, key: Hashable) -> Hashable:
    return key if table is None else (table, key)


def _keys(batch: Batch) -> list[Hashable]:
    table = batch.devices.table
    return [_key(table, key) for key in batch.device_keys()]
