"""The collector draining a broker's queue, beside the usual script and a subscriber that stores nothing."""

import json
import time
from contextlib import ExitStack
from functools import partial
from statistics import quantiles

import pytest
from iotdb.utils.IoTDBConstants import TSDataType
from paho.mqtt.client import CallbackAPIVersion, Client

from benches.harness import official, sized, works
from iotpool.collector import Collector, Subscription
from iotpool.local.folder import HOST
from iotpool.mqtt import MqttPool
from tests.support.brokers import Mosquitto, Subscriber
from tests.support.collectors import publish
from tests.support.pools import eventually, in_thread
from tests.support.servers import fresh_name

OURS, SCRIPT, DISCARDING = "iotpool collect", "paho, json and insert_record", "paho, storing nothing"
TOPIC = "plant/{site}/{unit}"


def messages_of(work):
    names = ["/".join(key) for key in work.devices[0]]
    return [
        (f"plant/{names[device]}", json.dumps({"ts": stamp, **fields}))
        for device, stamp, fields in work.dicts
    ]


def collector_for(run, pool, broker, state):
    collector = Collector(pool, broker.url, [Subscription(TOPIC, run.target)], state=state)
    eventually(lambda: collector.stats().is_connected)
    return collector


def wait_until_stored(collector, count):
    while collector.stats().stored < count:
        assert not collector.wait(0.01)


def drain_with_paho(run, broker, messages, handle):
    """Queues the messages for a session, and times ``handle`` on them all."""
    client_id, left = fresh_name("reader"), len(messages)
    with Subscriber(broker, qos=1, client_id=client_id):
        pass
    publish(broker, messages)
    client = Client(CallbackAPIVersion.VERSION2, client_id, clean_session=False)

    def on_message(_, __, message):
        nonlocal left
        if handle:
            handle(message)
        left -= 1
        if not left:
            client.disconnect()

    client.on_message = on_message
    with run.timed():
        client.connect(HOST, broker.port)
        # TCP_NODELAY stays off, which joins its acknowledgements and is faster.
        client.loop_forever()
    assert left == 0


def collect(run, broker, messages):
    state = run.folder / fresh_name("state")
    with run.pool(time_unit="ns") as pool, ExitStack() as stack:
        collector_for(run, pool, broker, state).close()
        publish(broker, messages)
        with run.timed():
            wait_until_stored(stack.enter_context(collector_for(run, pool, broker, state)), len(messages))


def usual_script(run, broker, messages):
    types = [TSDataType.DOUBLE] * len(run.work.fields)
    with official.connect(run.url) as session:

        def insert(message):
            fields = json.loads(message.payload)
            device = run.target + message.topic.removeprefix("plant").replace("/", ".")
            session.insert_record(device, fields.pop("ts"), list(fields), types, list(fields.values()))

        drain_with_paho(run, broker, messages, insert)


def test_draining(bench, tmp_path):
    work = works.get("records", "tree", sized(60_000, 300))
    messages = messages_of(work)

    def way(drain, *, stores=True):
        def turn(outer_run):
            run = bench.place(work)
            with Mosquitto(tmp_path) as broker:  # A new one, where no other session has a queue.
                drain(run, broker, messages)
            if stores:
                bench.check(run)
            outer_run.sample = run.sample

        return turn

    ways = {
        OURS: way(collect),
        DISCARDING: way(partial(drain_with_paho, handle=None), stores=False),
        SCRIPT: way(usual_script),
    }
    title = "MQTT messages of 10 values as JSON, from a broker's queue until stored"
    timings = bench.compare(title, ways, count=work.rows, unit="message", warm_up=False)
    for peer, goal in (SCRIPT, 8), (DISCARDING, 0.6):
        bench.goal(f"{OURS}: times {peer}", timings[OURS].rate / timings[peer].rate, at_least=goal)


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_delay(bench, tmp_path):
    """From `publish` until the server has acknowledged the row, at 1,000 messages a second."""
    work = works.get("records", "tree", sized(4000, 200))
    run, messages = bench.place(work), messages_of(work)
    published, stored = [], []

    def publish_steadily(publisher):
        began = time.monotonic()
        for number, (topic, payload) in enumerate(messages):
            time.sleep(max(began + number / 1000 - time.monotonic(), 0))
            published.append(time.monotonic())
            publisher.publish(topic, payload)

    with (
        Mosquitto(tmp_path) as broker,
        MqttPool(broker.url, max_size=1) as publisher,
        run.pool(time_unit="ns") as pool,
        collector_for(run, pool, broker, tmp_path / "state") as collector,
    ):
        publishing = in_thread(publish_steadily, publisher)
        while len(stored) < len(messages):
            assert not collector.wait(0.001)
            stored += [time.monotonic()] * (collector.stats().stored - len(stored))
        publishing.result()
    bench.check(run)
    delays = quantiles([1000 * (end - start) for start, end in zip(published, stored, strict=True)], n=100)
    bench.goal(f"{OURS}: ms from publish to stored, median", delays[49], at_most=100)
    bench.goal(f"{OURS}: ms from publish to stored, 99th percentile", delays[98], at_most=250)
