"""What the replay window keeps of an acknowledged part."""

import zlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from iotpool.client import Client
from iotpool.data.accumulate import RowLog
from iotpool.data.batch import Batch
from iotpool.errors import Error
from iotpool.writer import blocks
from iotpool.writer.audit import Priors
from iotpool.writer.failures import is_passing
from iotpool.writer.readback import device_in, read_onward

_RECEIPT_BYTES = 320
_WORTH_COMPRESSING = 2048
_MOST_WITNESSES = 10_000
_PRIOR_ROWS = 32


class PackedLog:
    """As objects, a large fleet's names would crowd its rows out of the window."""

    __slots__ = ("_data", "_is_compressed", "_names", "rows", "size")

    def __init__(self, log: RowLog) -> None:
        names, self._data = blocks.pack(log)
        self._is_compressed = len(names) > _WORTH_COMPRESSING and 8 * len(names) > len(self._data)
        self._names = zlib.compress(names, 1) if self._is_compressed else names
        self.rows, self.size = log.rows, len(self._names) + len(self._data)

    def unpack(self) -> RowLog:
        return blocks.unpack(zlib.decompress(self._names) if self._is_compressed else self._names, self._data)


@dataclass(slots=True, eq=False)
class Receipt:
    """``interruptions`` and ``outages`` are the caller's counts from before the part left."""

    position: int
    interruptions: int
    outages: int
    packed: PackedLog = field(init=False)
    acknowledged_at: float = 0
    is_unbroken: bool = True
    """Whether no connection was lost on its way."""
    is_rewrite: bool = False
    """Whether its times may have had values before, so that finding a row proves little."""
    priors: Priors = field(default_factory=dict)

    @property
    def size(self) -> int:
        priors = sum([256 + 64 * len(values) for values in self.priors.values()])
        return _RECEIPT_BYTES + self.packed.size + priors


class Witnesses:
    """Notes what one device of each part holds at the times that it is about to get.

    A lost overwrite leaves the earlier value, which looks just like another client's correction unless we
    have seen it. A device that has nothing from its first time on needs no second look.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._free_after: dict[Hashable, int] = {}

    def look(self, priors: Priors, batches: Sequence[Batch]) -> None:
        if not batches:
            return
        batch, free_after = batches[0], self._free_after
        keys = batch.device_keys()
        run = next((run for run, key in enumerate(keys) if (batch.devices.table, key) in free_after), 0)
        witness, name = batch.replace(runs=batch.runs[run]), (batch.devices.table, keys[run])
        first, last = witness.spans()[0].tolist()
        if free_after.get(name, first) >= first:
            try:
                found = read_onward(self._client, witness, min(witness.rows, _PRIOR_ROWS))
            except Error as error:
                if is_passing(error):
                    raise
                found = {}
            if found:
                device = device_in(batch, keys[run])
                for time, values in found.items():
                    if time <= last:
                        priors.setdefault((device, time), values)
                return
        if len(free_after) >= _MOST_WITNESSES:
            free_after.clear()
        free_after[name] = max(last, free_after.get(name, last))
