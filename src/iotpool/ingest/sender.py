"""Keeps several insert requests in flight, without changing which write of a point is last."""

import itertools
import queue
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from iotpool.data.batch import Batch
from iotpool.ingest.inserter import Inserter
from iotpool.pool.process import spawn
from iotpool.protocol.status import Status
from iotpool.protocol.tablets import Group
from iotpool.schema.rejected import RejectedCells


@dataclass(eq=False)
class _Flight:
    group: Group
    status: Status | None = None
    error: BaseException | None = None

    @cached_property
    def spans(self) -> dict[Hashable, tuple[int, int]]:
        """The first and last time of each device."""
        spans: dict[Hashable, tuple[int, int]] = {}
        for batch in self.group:
            for key, (first, last) in zip(batch.device_keys(), batch.spans().tolist(), strict=True):
                earlier = spans.get(key, (first, last))
                spans[key] = min(first, earlier[0]), max(last, earlier[1])
        return spans

    def collides(self, other: "_Flight") -> bool:
        mine, theirs = self.group[0], other.group[0]
        if len(self.group) == len(other.group) == 1 and mine.times is theirs.times and not mine.repeats:
            return False
        if mine.devices.table != theirs.devices.table:
            return False
        if _ambiguous(mine, theirs):
            return True
        spans = other.spans
        return any(
            key in spans and first <= spans[key][1] and spans[key][0] <= last
            for key, (first, last) in self.spans.items()
        )


def _ambiguous(one: Batch, other: Batch) -> bool:
    """Keys under other tags cannot be compared, and an attribute's last value wins whatever its time."""
    if one.devices is other.devices:
        return False
    return one.devices.tag_names != other.devices.tag_names or bool(one.devices.attribute_names)


class Pipeline:
    """One thread calls it, and does all the encoding. The threads that wait for replies read no cell.

    ``on_done`` gets each group when the server has answered for it, with what was refused.
    """

    def __init__(
        self, inserter: Inserter, width: int, on_done: Callable[[Group, list[RejectedCells]], None]
    ) -> None:
        self._inserter, self._width, self._on_done = inserter, width, on_done
        self._flights: list[_Flight] = []
        self._landed: queue.SimpleQueue[_Flight] = queue.SimpleQueue()

    def submit_all(self, groups: Iterable[Group]) -> None:
        """Send groups from `Inserter.requests`. May raise the failure of an earlier one, as `drain` does."""
        groups = iter(groups)
        first = [] if self._flights else list(itertools.islice(groups, 2))
        if len(first) == 1:  # A lone request is quicker from this thread.
            self._on_done(first[0], self._inserter.send(first[0]))
            return
        with self._all_ended_on_error():
            for group in itertools.chain(first, groups):
                self._submit(group)

    def drain(self) -> None:
        """Wait for every answer. A failure is raised only once the other requests have ended too."""
        while self._flights:
            with self._all_ended_on_error():
                self._land_one()

    def _submit(self, group: Group) -> None:
        flight, request = _Flight(group), self._inserter.encode(group)
        while len(self._flights) >= self._width or any(map(flight.collides, self._flights)):
            self._land_one()
        self._flights.append(flight)
        spawn("insert", self._fly, flight, request)

    def _fly(self, flight: _Flight, request: bytes | None) -> None:
        try:
            flight.status = self._inserter.transmit(flight.group, request)
        except BaseException as error:
            flight.error = error
        self._landed.put(flight)

    def _next_landed(self) -> _Flight:
        flight = self._landed.get()  # `transmit` keeps to its deadlines
        self._flights.remove(flight)
        return flight

    def _land_one(self) -> None:
        flight = self._next_landed()
        if flight.error is not None:
            raise flight.error
        self._on_done(flight.group, self._inserter.settle(flight.group, flight.status))

    @contextmanager
    def _all_ended_on_error(self) -> Iterator[None]:
        """A request still under way could land after the caller's next write."""
        try:
            yield
        except Exception:
            while self._flights:
                flight = self._next_landed()
                if flight.status is not None and flight.status.ok:
                    self._on_done(flight.group, [])
            raise
