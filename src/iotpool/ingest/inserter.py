"""The one way by which batches reach the server as tablets."""

from collections.abc import Iterator, Sequence
from time import monotonic

from iotpool.cluster.executor import Executor
from iotpool.cluster.routing import Router
from iotpool.data.batch import Batch
from iotpool.data.names import sql_name
from iotpool.ingest.bisect import Inquiry
from iotpool.ingest.create_series import founding_rows
from iotpool.protocol.status import NO_DATABASE, SEVERAL_ERRORS, UNCLASSIFIED, WRONG_TYPE, Status
from iotpool.protocol.structs import TSStatus
from iotpool.protocol.tablets import Group, encode, is_small
from iotpool.query.statements import execute
from iotpool.schema.cache import SchemaCache, targets_of
from iotpool.schema.cast import Prepared, as_stored, conform
from iotpool.schema.rejected import RejectedCells

_NOTHING_TO_SEND = Status(TSStatus(200))


class Inserter:
    def __init__(self, caller: Executor, schema: SchemaCache) -> None:
        self.caller = caller
        self.schema = schema
        self.router = Router(caller)

    def prepare(self, batches: Sequence[Batch]) -> Prepared:
        """Look up and cast, sending nothing. No cell is refused on the word of an old lookup."""
        self.caller.require_writable()
        batches = [
            batch for batch in batches if batch.rows and (batch.names or batch.devices.attribute_names)
        ]
        series = self.schema.shared(targets_of(batches[0])) if len(batches) == 1 else None
        if series and (ready := as_stored(batches[0], series, self.caller.server.frame_limit)):
            return Prepared([ready])
        entries, fresh = self.schema.entries_for(self.caller, batches)
        result = conform(batches, entries, self.caller.server.frame_limit)
        if result.refusals and not fresh:
            self.schema.forget(refusal.batch for refusal in result.refusals)
            entries, _ = self.schema.entries_for(self.caller, batches)
            result = conform(batches, entries, self.caller.server.frame_limit)
        return result

    def prepare_to_send(self, batches: Sequence[Batch]) -> Prepared:
        """`prepare`, once the new series exist, so that the loser of a race to make one hears of it."""
        prepared = self.prepare(batches)
        return self.prepare(batches) if self.found(prepared) else prepared

    def found(self, prepared: Prepared) -> bool:
        """Make new series with nulls. True if the batches must now be prepared again."""
        if not (prepared.creates and (founders := founding_rows(prepared.new_series))):
            return False
        for group in self.requests(founders):
            self.send(group)  # What the server refuses now, it will refuse again with the values.
        self.schema.forget(founders)
        return True

    def requests(self, batches: Sequence[Batch]) -> Iterator[Group]:
        """Prepared batches as groups for `send`, in order."""
        if len(batches) == 1 and is_small(batches[0]):
            return iter([batches])
        caller, link = self.caller, self.caller.cluster.link
        return link.regroup(caller, self.router.requests(batches, link.request_bytes(caller, batches)))

    def write(self, batches: Sequence[Batch]) -> list[RejectedCells]:
        """Prepare and send, one request after another. All that is not in a refusal is stored."""
        prepared = self.prepare_to_send(batches)
        for group in self.requests(prepared.batches):
            prepared.refusals += self.send(group)
        return prepared.refusals

    def send(self, group: Group) -> list[RejectedCells]:
        """Send one group from `requests`."""
        return self.settle(group, self.transmit(group, self.encode(group)))

    def encode(self, group: Group) -> bytes | None:
        return encode(group, self.caller.server.frame_limit)

    def transmit(self, group: Group, request: bytes | None) -> Status | None:
        """The middle step of `send`, which reads no cell. None if the group proved too large."""
        if request is None:
            return None
        if not request:
            return _NOTHING_TO_SEND
        request = self.caller.cluster.link.shrink(self.caller, request)
        return self.router.send(group, request)

    def settle(self, group: Group, status: Status | None) -> list[RejectedCells]:
        """The last step of `send`: after a refusal, store what can be stored and name the rest."""
        if status is not None and status.ok:
            self.schema.learn(group)
            return []
        return self._mend(group, status)

    def _mend(self, group: Group, status: Status | None) -> list[RejectedCells]:
        def attempt(part: Group) -> Status | None:
            status = self.transmit(part, self.encode(part))
            if status is not None and status.ok:
                self.schema.learn(part)
            return status

        caller, code = self.caller, status and status.error().code
        inquiry = Inquiry(attempt, self.schema, monotonic() + caller.settings.request_timeout)
        missing = (NO_DATABASE, UNCLASSIFIED) if caller.server.is_beta else (NO_DATABASE,)
        if caller.database and code in missing:
            execute(caller, f"CREATE DATABASE IF NOT EXISTS {sql_name(caller.database)}", resend=True)
            inquiry.send(group)
        elif code in (WRONG_TYPE, SEVERAL_ERRORS, UNCLASSIFIED):
            # Somebody may have made the series since we looked. For a lone field that is UNCLASSIFIED.
            self.schema.forget(group)
            prepared = self.prepare(group)
            inquiry.refusals += prepared.refusals
            for again in self.requests(prepared.batches):
                inquiry.send(again)
        else:
            inquiry.narrow(group, status)
        return inquiry.refusals
