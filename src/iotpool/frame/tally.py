"""Counts what the server has answered for, and keeps what it refused."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from iotpool.data.batch import Batch, Column
from iotpool.errors import ServerError
from iotpool.frame.checker import Checker, batch_key, refused_cells
from iotpool.frame.parts import Part
from iotpool.frame.units import Unit
from iotpool.protocol.status import EXPIRED, WRONG_TYPE
from iotpool.protocol.tablets import Group
from iotpool.schema.rejected import RejectedCells, error_for

_MAX_REFUSALS = 10_000


class Tally:
    def __init__(self, checker: Checker, takes_rejects: bool) -> None:
        self._checker, self._takes_rejects = checker, takes_rejects
        self._owners: dict[tuple[int, int], tuple[Unit, Part]] = {}
        self._refusals: dict[tuple[str, tuple[str, ...]], RejectedCells] = {}
        self._secured = (0, 0)
        self.rows = self.points = 0
        self.rows_passed = 0.0
        """For a progress bar: it grows evenly where `rows` must wait for a whole unit."""
        self.on_change: Callable[[], object] | None = None

    def expect(self, units: Sequence[Unit], batches: Sequence[Batch]) -> None:
        self._owners.update({batch_key(part.batch): (unit, part) for unit in units for part in unit.parts})
        self._await(units, batches)

    def answered(self, group: Group, refusals: list[RejectedCells]) -> None:
        for refusal in refusals:
            self._refused(refusal)
        for batch in group:
            unit = self._owners[batch_key(batch)][0]
            self.points += batch.points()
            self.rows_passed += batch.rows * unit.rows / unit.sent
            unit.answered += batch.rows
            self._count(unit)
        # Such a refusal, a missing privilege for one, would meet the rest as well.
        if not self.points and not all(map(_is_about_data, refusals)):
            self.raise_refusals()
        # One that raises is not called again, so that the requests under way can be waited for.
        if on_change := self.on_change:
            self.on_change = None
            on_change()
            self.on_change = on_change

    def secure(self) -> None:
        """Note that all that is counted is durable."""
        self._secured = self.rows, self.points

    def fall_back(self) -> None:
        """Count only what is durable."""
        self.rows, self.points = self._secured

    def raise_refusals(self) -> None:
        if refusals := list(self._refusals.values()):
            raise error_for(refusals, self.points + sum(refusal.points() for refusal in refusals))

    def _await(self, units: Iterable[Unit], batches: Sequence[Batch]) -> None:
        for batch in batches:
            self._owners[batch_key(batch)][0].sent += batch.rows
        for unit in units:
            if unit.sent == unit.answered:
                self.rows_passed += 0 if unit.sent else unit.rows
                self._count(unit)

    def _count(self, unit: Unit) -> None:
        stored = unit.rows_stored()
        self.rows += stored - unit.counted
        unit.counted = stored
        if unit.answered == unit.sent:
            for part in unit.parts:
                del self._owners[batch_key(part.batch)]

    def _refused(self, refusal: RejectedCells) -> None:
        unit, part = self._owners[batch_key(refusal.batch)]
        self.points -= refusal.points()
        if self._takes_rejects and _is_about_data(refusal):
            self._checker.reject(unit, part, refusal)
            return
        unit.rejected += [(part, column, rows) for column, rows in refused_cells(part, refusal)]
        key = refusal.target, refusal.batch.names
        if key not in self._refusals and len(self._refusals) < _MAX_REFUSALS:
            # The final error needs its names and reason, but not its memory.
            names, first = refusal.batch.names, refusal.rows[:1]
            empty = [Column.nulls(0)] * len(names)
            bare = Batch(refusal.batch.devices, np.zeros(0, np.int64), names, empty)
            self._refusals[key] = replace(refusal, batch=bare, rows=first.copy())


def _is_about_data(refusal: RejectedCells) -> bool:
    return not isinstance(refusal.error, ServerError) or refusal.error.code in (WRONG_TYPE, EXPIRED)
