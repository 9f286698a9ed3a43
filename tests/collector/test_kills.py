"""Untidy messages through kills: each value must end in the database or in the rejects."""

import json
import random
import time
from collections import defaultdict

import pytest

from iotpool import SessionPool
from tests.support.collectors import CollectorProcess, publish, rejects_in
from tests.support.imports import run_import, stored
from tests.support.pools import eventually, in_thread

NOON = 1_714_564_800_000
TURBINES = 10
DOUBTFUL = "the server has restarted"
GARBAGE = ['{"n": %d, "temp": ', '[{"n": %d, "ts": "yesterday"}]', "\x01binary %d", "{{%d}}"]


class Feed:
    """Makes messages, and remembers what each should become."""

    def __init__(self):
        self.count = 0
        #: By turbine and time.
        self.rows = defaultdict(dict)
        self.refused, self.garbage = set(), set()
        self._random = random.Random(1)

    def messages(self, count):
        return [self._message() for _ in range(count)]

    def _message(self):
        number, chance = self.count, self._random.random
        self.count += 1
        turbine = f"t{number % TURBINES}"
        topic = f"farm/{turbine}/data"
        if chance() < 0.01:
            payload = self._random.choice(GARBAGE) % number
            self.garbage.add(payload if payload[0] != "[" else payload[1:-1])
            return topic, payload
        stamp = NOON + number - 30 * 86_400_000 * (chance() < 0.05)  # Some are a month late.
        row = {"n": number, "temp": 20 if number < 100 or chance() < 0.5 else 20.5}
        message = {"ts": stamp if chance() < 0.5 else stamp / 1000, **row}
        if number > 100 and chance() < 0.06:
            message["temp"] = self._random.choice(["n/a", None, "broken"])
            del row["temp"]
            if message["temp"] == "broken":
                self.refused.add((turbine, stamp))
        if chance() < 0.3:
            message["gps"], row["gps.lat"] = {"lat": number / 8}, number / 8
        if chance() < 0.1:
            name = f"extra{number // 5000}"
            message[name] = row[name] = number % 3 == 0
        self.rows[turbine][stamp] = {"time": stamp, **row}
        return topic, json.dumps(message)

    def check(self, pool, url, target, state):
        # Late rows can lie in a region of their own. If a crash takes them while later rows of their device
        # survive, another client may as well have deleted them. So they are rejects, to be imported.
        rejects = [each for each in rejects_in(state) if DOUBTFUL not in each["iotpool_reason"]]
        if doubtful := [each for each in rejects_in(state) if DOUBTFUL in each["iotpool_reason"]]:
            print(f"{len(doubtful)} rejects are doubtful rows")
            (state / "doubtful.jsonl").write_text("".join(json.dumps(each) + "\n" for each in doubtful))
            result = run_import(state / "doubtful.jsonl", "--url", url)
            assert result.status == 0, result.text
        for turbine, rows in self.rows.items():
            found = [
                {name.strip("`"): row[name] for name in row} for row in stored(pool, f"{target}.{turbine}")
            ]
            assert found == [rows[stamp] for stamp in sorted(rows)]
        assert {each["iotpool_payload"] for each in rejects if "iotpool_payload" in each} == self.garbage
        refused = {(each["device"], each["time"], each["temp"]) for each in rejects if "device" in each}
        assert refused == {(f"{target}.{turbine}", iso(stamp), "broken") for turbine, stamp in self.refused}


def iso(stamp):
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(stamp // 1000)) + f".{stamp % 1000:03}Z"


def run_through(faults, count, server, broker, target, folder):
    """Each fault strikes while its share of the messages is on its way."""
    feed = Feed()
    arguments = [
        "--broker",
        broker.url,
        "--topic",
        "farm/{turbine}/data",
        "--to",
        target,
        "--url",
        server.url,
    ]
    with CollectorProcess(folder, *arguments) as collector:
        for fault in faults:
            before, share = collector.metrics()["messages_total"], count // len(faults)
            publishing = in_thread(publish, broker, feed.messages(share))
            eventually(lambda enough=before + share // 3: collector.metrics()["messages_total"] > enough, 120)
            if "server" in fault:
                eventually(lambda: collector.metrics()["stored_rows_total"], 120)
                server.nodes[0].kill()
            if "collector" in fault:
                collector.kill()
                collector.start()
            if "broker" in fault:
                broker.stop()
                broker.start()
            if "server" in fault:
                server.start()
            publishing.result(120)
        publish(broker, [("farm/last/data", {"ts": NOON, "n": 0})])
        with SessionPool(server.url) as pool:
            eventually(lambda: time.sleep(0.2) or stored(pool, f"{target}.last"), 120)
            assert collector.terminate() == 0, collector.log.read_text()
            assert feed.count == count
            feed.check(pool, server.url, target, collector.state)


def test_a_killed_collector_and_a_restarted_broker(iotdb_server, broker, device, tmp_path):
    run_through(["collector", "broker"], 6000, iotdb_server, broker, device, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_100_000_messages_through_every_kill(crash_server, broker, device, tmp_path):
    faults = ["collector", "server", "server and collector", "broker", "collector"]
    run_through(faults, 100_000, crash_server, broker, device, tmp_path)
