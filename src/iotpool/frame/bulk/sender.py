"""Sends prepared batches as TsFiles, building each while the server loads the one before."""

from collections.abc import Callable, Sequence

import numpy as np

from iotpool.client import Client
from iotpool.cluster.flush import Checkpoints
from iotpool.data.batch import Batch
from iotpool.errors import OutcomeUnknown, ServerError
from iotpool.frame.bulk.courier import Courier
from iotpool.frame.bulk.gaps import leaves_gaps
from iotpool.protocol.status import TransientError
from iotpool.schema.rejected import RejectedCells
from iotpool.schema.server_config import ServerConfig
from iotpool.tsfile import thresholds as gain
from iotpool.tsfile.eligibility import Policy
from iotpool.tsfile.encode import TsFile
from iotpool.tsfile.pieces import Catalog
from iotpool.tsfile.pre_inserts import Pilots
from iotpool.tsfile.split import Files, by_partition

_PILOT_ROUNDS = 5
_MOST_IN_FLIGHT = 3  # The server spends part of each load waiting for its disk.


class BulkSender:
    """One thread calls it, and gets its callbacks. Files are loaded in the order of `submit`.

    ``on_done`` gets parts of batches once they are on the server's disk. If the server refuses a file,
    ``on_refused`` gets all that was submitted and is not stored, in order, and the reason.
    """

    def __init__(
        self,
        client: Client,
        on_done: Callable[[Sequence[Batch], list[RejectedCells]], None],
        on_refused: Callable[[Sequence[Batch], str], None],
    ) -> None:
        self._client, self._on_done, self._on_refused = client, on_done, on_refused
        self._facts, self._checkpoints = ServerConfig(client.caller), Checkpoints(client.caller)
        self._policy, self._pilots = Policy(client, self._facts, self._checkpoints), Pilots()
        self._couriers: list[Courier] = []
        self._flights: list[tuple[Courier, list[Batch]]] = []
        self._tags: dict[str, dict[str, None]] = {}
        self._refused: list[Batch] = []
        self._must_flush = False
        self._refusal: str | None = None

    def objection(self, batches: Sequence[Batch], must_gain: bool = True) -> str | None:
        """Why these must go as tablets or, with ``must_gain``, had better. Changes nothing on the server."""
        under_way = bool(self._couriers)
        if reason := self._refusal or (must_gain and gain.too_small(batches, under_way)):
            return reason
        try:
            reason = self._policy.objection(batches, must_gain)
            if must_gain:
                reason = reason or gain.too_scattered(batches, self._facts.partitions)
                # Once under way, it would find the load's own rows.
                reason = reason or (None if under_way else leaves_gaps(self._client, batches))
            return reason
        except TransientError:
            raise
        except ServerError as error:
            return f"the server would not say whether a load is safe: {error}"

    def submit(self, batches: Sequence[Batch]) -> None:
        """Takes batches that met no objection, and returns with the last files still in flight."""
        catalog = Catalog(batches, self._order_tags(batches))
        inserts, inserted, pieces = self._pilots.choose(catalog)
        if not self._client.table_model:
            for table, node in {device[0]: device[1] for device in catalog.ids}.items():
                self._checkpoints.wrote(f"{table}.{node}")
        if not self._couriers:
            self._checkpoints.flush_late_rows()  # in case this process dies before `drain`
        if inserts and not (self._land() and self._insert(inserts)):
            self._hand_back(batches)
            return
        if len(inserted):
            self._on_done(catalog.parts(inserted), [])
        files = Files(catalog, by_partition(catalog, pieces, self._facts.partitions))
        # The files of one call share no point, so they can travel together, unless they race to make series.
        _, growing = self._policy.known(batches)
        for number, (pieces, file) in enumerate(files):
            if not self._land(but=_MOST_IN_FLIGHT - 1 if number and not growing else 0):
                self._hand_back(catalog.parts(np.concatenate(files.waiting)))
                return
            self._start(catalog.parts(pieces), file)

    def drain(self) -> None:
        """Returns when all is loaded, and later inserts are sure to overwrite it."""
        if self._land():
            self._make_overwritable()
        else:
            self._hand_back([])

    def close(self) -> None:
        self._flights, self._refused = [], []
        for courier in self._couriers:
            courier.close()

    def _order_tags(self, batches: Sequence[Batch]) -> dict[str, list[str]]:
        """A file must list a table's tags in the table's order, and new ones after those."""
        orders = {}
        for batch in batches:
            if (table := batch.devices.table) is not None:
                if table not in self._tags:
                    self._tags[table] = dict.fromkeys(
                        self._client.schema.table(self._client.caller, table).tags
                    )
                self._tags[table].update(dict.fromkeys(batch.devices.tag_names))
                orders[table] = list(self._tags[table])
        return orders

    def _insert(self, inserts: Sequence[Batch]) -> bool:
        """Stores rows as tablets, durably."""
        inserter = self._client.inserter
        self._checkpoints.flush_late_rows()
        for _ in range(_PILOT_ROUNDS):
            for group in inserter.requests(inserts):
                if refusals := inserter.send(group):
                    self._refusal = (
                        f"the server refused the rows that go ahead of a file: {refusals[0].reason}"
                    )
                    return False
            if self._checkpoints.take():
                return True
        self._refusal = "connections kept being lost"
        return False

    def _start(self, parts: list[Batch], file: TsFile) -> None:
        flying = [courier for courier, _ in self._flights]
        courier = next((courier for courier in self._couriers if courier not in flying), None)
        if courier is None:
            self._couriers.append(courier := Courier(self._client.caller))
        self._flights.append((courier, parts))
        self._must_flush = True
        courier.start(file)

    def _land(self, but: int = 0) -> bool:
        """Waits for all files in flight but the latest. False, with none left, if one was refused."""
        while len(self._flights) > (0 if self._refusal else but):
            courier, parts = self._flights.pop(0)
            try:
                courier.wait()
            except OutcomeUnknown:
                self._must_flush = False  # The server is gone, and the caller has waited long enough.
                raise
            except TransientError:
                raise
            except ServerError as error:
                self._refused += parts
                self._refusal = f"the server refused a file: {error}"
            else:
                self._must_flush = True
                self._client.schema.learn(parts)
                self._on_done(parts, [])
        return not self._refusal

    def _hand_back(self, later: Sequence[Batch]) -> None:
        parts, self._refused = [*self._refused, *later], []
        self._make_overwritable()
        if parts and self._refusal:
            self._on_refused(parts, self._refusal)

    def _make_overwritable(self) -> None:
        """An insert loses to a file if it enters a memory table of late rows that is older than the file."""
        self._pilots.forget()
        self._tags.clear()
        if self._must_flush:
            self._must_flush = False
            self._checkpoints.flush_late_rows()
