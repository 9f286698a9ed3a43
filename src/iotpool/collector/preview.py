"""The dry run: says what each message would become, and needs no server and no state folder."""

import json
from collections.abc import Generator, Mapping
from contextlib import closing

from iotpool.collector.decoder import Decoder, Reject, Row, write_row
from iotpool.collector.devices import Devices
from iotpool.collector.options import Broker, Limits, Subscription
from iotpool.collector.state import format_time
from iotpool.collector.subscriber import Subscriber, contents
from iotpool.data.accumulate import RowAccumulator
from iotpool.data.tags import TagOrder


def preview(
    broker: Broker, subscriptions: list[Subscription], limits: Limits, *, table: bool
) -> Generator[str, None, None]:
    """A line for each row, reject or skipped message, for ever. It has a session of its own."""
    # As a member of a shared subscription, it would take messages away from the collectors.
    filters = {each.pattern.filter.split("/", 2 * each.is_shared)[-1] for each in subscriptions}
    rows: list[Row] = []
    rejects: list[Reject] = []
    decoder = Decoder(subscriptions, Devices(None, limits, table=table), limits, rows.append, rejects.append)
    checker = RowAccumulator(TagOrder(), table=table)
    checker.follow("ns", None, "ns")
    with closing(Subscriber(broker, filters)) as subscriber:
        while True:
            for message in subscriber.receive(0.5):
                topic, payload, retained = contents(message)
                decoder.decode(topic, payload, retained)
                lines = [_row_text(row) for row in rows if write_row(checker, row, rejects.append)]
                lines += [f"rejected {_pairs(each.fields)}".rstrip() + f": {each.reason}" for each in rejects]
                for line in lines or ["skipped: it has no value, or is retained and has no time"]:
                    yield _printable(f"{topic} -> {line}")
                subscriber.acknowledge([message], subscriber.connection)
                checker.take()
                rows.clear()
                rejects.clear()


def _row_text(row: Row) -> str:
    device, time, fields, _, _ = row
    tags = f" [{_pairs(device.tags)}]" if device.tags else ""
    return f"{device.target}{tags} {format_time(time)} {_pairs(fields)}"


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in values.items())


def _printable(text: str) -> str:
    """Whoever may publish must not drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
