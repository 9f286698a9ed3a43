"""Publishing at QoS 1 to Mosquitto, beside a bare paho client with as many messages in flight."""

import json
import math
import socket
import threading
from contextlib import contextmanager, nullcontext

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from benches.harness import sized, works
from iotpool import RowRecord
from iotpool.mqtt import MqttPool
from tests.support.brokers import Mosquitto, Subscriber, rows_in
from tests.support.pools import eventually
from tests.support.proxy import ProxyProcess

PAHO, ONE = "paho", "MqttPool, one client"
IN_FLIGHT = 256
END = "end"
TOPICS = [f"plant/line{number}" for number in range(16)]


@pytest.fixture
def broker(tmp_path):
    with Mosquitto(tmp_path) as broker:
        yield broker


@contextmanager
def read_back(broker, summarise, expected):
    """The broker queues for an absent subscriber, which comes for its payloads after the timing."""
    with Subscriber(broker, qos=1, client_id="reader"):
        pass
    yield
    with MqttPool(broker.url) as pool:
        pool.publish(END, None)
    with Subscriber(broker, qos=1, client_id="reader") as reader:
        eventually(lambda: END in reader.heard)
    assert (
        summarise(
            [payload for topic, payloads in reader.heard.items() if topic != END for payload in payloads]
        )
        == expected
    )


def through_pool(run, url, messages, **options):
    with MqttPool(url, max_in_flight=IN_FLIGHT, **options) as pool, run.timed():
        for topic, payload in messages:
            pool.publish(topic, payload)
        pool.flush()


def through_paho(run, url, messages):
    host, port = url.rsplit(":", 1)
    client, connected = Client(CallbackAPIVersion.VERSION2), threading.Event()
    # paho's own limit walks all messages in flight at each acknowledgement, so a semaphore is quicker.
    client.max_inflight_messages, window = 0, threading.Semaphore(IN_FLIGHT)
    client.on_connect = lambda *_: connected.set()
    client.on_publish = lambda *_: window.release()
    client.connect(host, int(port))
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.loop_start()
    assert connected.wait(20)
    with run.timed():
        for topic, payload in messages:
            window.acquire()
            last = client.publish(topic, payload, qos=1)
        last.wait_for_publish()
    client.disconnect()
    client.loop_stop()


@pytest.mark.parametrize(("delay", "count"), [(36, 5000), (0, 10_000)])
def test_messages(bench, broker, delay, count):
    count = sized(count, 64)
    messages = [(TOPICS[number % 16], b"%0100d" % number) for number in range(count)]

    expected = count, sum(range(count))

    def summarise(payloads):
        return len(payloads), sum(map(int, payloads))

    def way(publish, **options):
        def turn(run):
            with read_back(broker, summarise, expected):
                publish(run, route.url, messages, **options)

        return turn

    title = f"MQTT messages of 100 bytes on 16 topics, {f'{delay} ms round trip' if delay else 'loopback'}"
    with ProxyProcess(broker.url, round_trip=delay / 1000) if delay else nullcontext(broker) as route:
        ways = {"MqttPool": way(through_pool), ONE: way(through_pool, max_size=1), PAHO: way(through_paho)}
        timings = bench.compare(title, ways, count=count, unit="message", warm_up=False)
    bench.goal(f"{title}: one client, times paho", timings[ONE].rate / timings[PAHO].rate, at_least=0.8)


@pytest.mark.parametrize("digits", ["two decimals", "full precision"])
def test_records(bench, broker, digits):
    work = works.get("records", "tree", sized(10_000, 200))
    reading = (lambda value: round(value, 2)) if digits == "two decimals" else (lambda value: value / 3)
    rows = [
        (f"root.plant.d{device}", time, dict(zip(work.fields, map(reading, values), strict=True)))
        for device, time, values in work.records
    ]

    def total(rows):
        return len(rows), math.fsum(value for *_, fields in rows for value in fields.values())

    def summarise(payloads):
        return total(rows_in(payloads))

    expected = total(rows)

    def coalesced(run):
        with read_back(broker, summarise, expected), MqttPool(broker.url) as pool, run.timed():
            for device, time, fields in rows:
                pool.publish_record(device, RowRecord(time, fields))
            pool.flush()

    def message_a_row(publish):
        def turn(run):
            objects = (
                {
                    "device": device,
                    "measurements": list(fields),
                    "timestamps": [time],
                    "values": [[*fields.values()]],
                }
                for device, time, fields in rows
            )
            with read_back(broker, summarise, expected):
                publish(run, broker.url, (("iotdb", json.dumps(item)) for item in objects))

        return turn

    ways = {
        "publish_record": coalesced,
        "MqttPool, a message a row": message_a_row(through_pool),
        "paho, a message a row": message_a_row(through_paho),
    }
    title = f"MQTT rows of 10 floats, {digits}"
    timings = bench.compare(title, ways, count=len(rows), unit="row", warm_up=False)
    ratio = timings["publish_record"].rate / timings["paho, a message a row"].rate
    bench.goal(f"{title}: times a paho message a row", ratio, at_least=5)
