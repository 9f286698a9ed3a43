"""Sends prepared batches as TsFiles, building each while the server loads the one before."""

from collections.abc import Callable, Sequence

from iotpool.client import Client
from iotpool.cluster.flush import Checkpoints
from iotpool.data.batch import Batch
from iotpool.errors import OutcomeUnknown, ServerError
from iotpool.frame.bulk.courier import Courier
from iotpool.frame.bulk.gaps import leaves_gaps
from iotpool.protocol.status import TransientError
from iotpool.schema.rejected import RejectedCells
from iotpool.tsfile import FileLoader, TsFile

_PILOT_ROUNDS = 5
_MOST_IN_FLIGHT = 8  # The server spends part of each load waiting for its disk.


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
        self._checkpoints = Checkpoints(client.caller)
        self._loader = FileLoader(client.caller, client.schema)
        self._planner = self._loader.planner()
        self._couriers: list[Courier] = []
        self._flights: list[tuple[Courier, list[Batch]]] = []
        self._refused: list[Batch] = []
        self._must_flush = False
        self._refusal: str | None = None

    def objection(self, batches: Sequence[Batch], must_gain: bool = True) -> str | None:
        """Why these must go as tablets or, with ``must_gain``, had better. Changes nothing on the server."""
        if not self._checkpoints.allowed:
            return "the user may not FLUSH (the SYSTEM privilege), so a file could hide later inserts"
        reason = self._refusal or self._planner.ineligible_reason(
            batches, must_gain=must_gain, earlier_points=2**62
        )
        # Once under way, it would find the load's own rows.
        return reason or (leaves_gaps(self._client, batches) if must_gain and not self._couriers else None)

    def submit(self, batches: Sequence[Batch]) -> None:
        """Takes batches that met no objection, and returns with the last files still in flight."""
        plan = self._planner.plan(batches)
        if not self._client.table_model:
            for path in {path for batch in batches for path in batch.device_keys()}:
                self._checkpoints.wrote(path)
        if not self._couriers:
            self._checkpoints.flush_late_rows()  # in case this process dies before `drain`
        if plan.pre_inserts and not (self._land() and self._insert(plan.pre_inserts)):
            self._hand_back(batches)
            return
        if plan.inserted:
            self._on_done(plan.inserted, [])
        alone = True  # The files of an earlier call come first.
        for file in plan:
            if not self._land(but=0 if alone or file.alone else _MOST_IN_FLIGHT - 1):
                self._hand_back([*file.parts, *plan.remaining()])
                return
            self._start(file.parts, file.data)
            alone = False
            if file.alone and not self._land():
                self._hand_back(plan.remaining())
                return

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
        self._loader.close()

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
            self._couriers.append(courier := Courier(self._client.caller, self._loader))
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
        self._planner.forget()
        if self._must_flush:
            self._must_flush = False
            self._checkpoints.flush_late_rows()
