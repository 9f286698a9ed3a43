"""Finds out which cells of a refused request were at fault, and stores the others."""

import bisect
from collections.abc import Callable, Sequence
from time import monotonic

import numpy as np

from iotpool.data.batch import Batch
from iotpool.errors import DataError, ServerError
from iotpool.protocol.status import EXPIRED, NO_PERMISSION, SEVERAL_ERRORS, WRONG_TYPE, Status
from iotpool.protocol.tablets import Group, halves
from iotpool.schema.cache import SchemaCache, targets_of
from iotpool.schema.rejected import RejectedCells, refuse_whole

_WRONG_ALIGNMENT = 609
_TOO_LARGE = 620
_BY_ROW = frozenset({SEVERAL_ERRORS, _TOO_LARGE})
_BY_COLUMN = _BY_ROW | {WRONG_TYPE, 508, 509, 615, 616, NO_PERMISSION}


class Bisection:
    """The search for a request's bad cells.

    The server names one fault at most, so it resends ever smaller parts, in order, until each is clear.

    ``attempt`` sends a group and returns its status, or None if it does not fit in a frame.
    """

    def __init__(
        self, attempt: Callable[[Group], Status | None], schema: SchemaCache, deadline: float
    ) -> None:
        self._attempt = attempt
        self._schema = schema
        self._deadline = deadline
        self.rejected: list[RejectedCells] = []

    def send(self, group: Group) -> None:
        status = self._attempt(group)
        if status is None or not status.ok:
            self.narrow(group, status)

    def narrow(self, group: Group, status: Status | None) -> None:
        """Go on from a failed attempt."""
        if status is None:
            reason = "one cell with its names and tags exceeds the server's dn_thrift_max_frame_size"
            return self._divide(group, _TOO_LARGE, DataError(reason))
        error = status.error()
        one_target = len({target for batch in group for target in targets_of(batch)}) == 1
        if monotonic() > self._deadline:
            self._refuse(group, type(error)(f"{error}; no time was left to find which rows", code=error.code))
        elif error.code == EXPIRED and one_target and len(group) == 1:
            self._part_expired(group[0], error)
        elif not (_is_about_alignment(error) and one_target and self._realign(group)):
            self._divide(group, error.code, error)

    def _divide(self, group: Group, code: int | None, error: DataError | ServerError) -> None:
        parts = _split(group, code)
        for part in parts:
            self.send(part)
        if not parts:
            self._refuse(group, error)

    def _refuse(self, group: Group, error: DataError | ServerError) -> None:
        self.rejected += (refusal for batch in group for refusal in refuse_whole(batch, error))

    def _realign(self, group: Group) -> bool:
        """An existing device decides its alignment, which an old server wants us to know."""
        aligned = not group[0].aligned
        status = self._attempt([batch.replace(aligned=aligned) for batch in group])
        if status is None or not status.ok:
            return False
        if entry := self._schema.entries.get(targets_of(group[0])[0]):
            entry.aligned = aligned
        return True

    def _part_expired(self, batch: Batch, error: ServerError) -> None:
        """Finds the time at which the live rows begin, and sends those alone, so that they enter the log."""
        rows = batch.row_numbers()
        times = batch.times[rows]
        lengths = batch.runs[:, 2] - batch.runs[:, 1]
        run_of = np.repeat(np.arange(len(lengths)), lengths)
        firsts = np.cumsum(lengths) - lengths
        filled = np.any([column.present()[rows] for column in batch.columns], axis=0)
        candidates = np.unique(times[filled])

        def is_live(time: int) -> bool:
            # All of a device's rows of that time, so that the last still wins.
            same = times == time
            run = run_of[np.argmax(same & filled)]
            offsets = np.flatnonzero(same & (run_of == run)) - firsts[run]
            device, start, _ = batch.runs[run]
            status = self._attempt(
                [batch.replace(runs=[device, start + offsets[0], start + offsets[-1] + 1])]
            )
            return status is not None and status.ok

        first_live = bisect.bisect_left(candidates, True, key=is_live)
        expired = times <= candidates[first_live - 1] if first_live else np.zeros_like(filled)
        runs = batch.runs.copy()
        runs[:, 2] = runs[:, 1] + np.bincount(run_of[expired], minlength=len(runs))
        self._refuse([batch.replace(runs=runs[runs[:, 2] > runs[:, 1]])], error)
        runs[:, 1], runs[:, 2] = runs[:, 2].copy(), batch.runs[:, 2]
        if first_live < len(candidates):
            self._attempt([batch.replace(runs=runs[runs[:, 2] > runs[:, 1]])])


def _is_about_alignment(error: ServerError) -> bool:
    """IoTDB 1.3.3 has no code of its own for it."""
    return error.code == _WRONG_ALIGNMENT or "aligned interface" in str(error) or "code:609" in str(error)


def _split(group: Group, code: int | None) -> Sequence[Group]:
    """Two parts that might fare differently under this status, or none."""
    if len(group) > 1:
        return group[: len(group) // 2], group[len(group) // 2 :]
    batch = group[0]
    tree = batch.devices.table is None
    if (tree and len(batch.runs) > 1) or (code in _BY_ROW and batch.rows > 1):
        return [[half] for half in halves(batch)]
    if code in _BY_COLUMN and len(batch.names) > 1:
        indexes = range(len(batch.names))
        return [[batch.select(indexes[: len(indexes) // 2])], [batch.select(indexes[len(indexes) // 2 :])]]
    return ()
