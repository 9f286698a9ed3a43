import asyncio
import gc
import logging
import re
import sys
import threading
import time
from concurrent.futures import as_completed, wait

import pytest

from iotpool.errors import (
    AuthError,
    ConnectError,
    DataError,
    PoolClosed,
    PoolTimeout,
    ServerError,
    WriteError,
)
from iotpool.mqtt import MqttPool
from iotpool.pool import PoolGroup
from tests.support.brokers import Mosquitto, Subscriber, rows_in
from tests.support.pools import eventually, in_thread, make_pem_files, run_script


def numbered(count):
    return [b"%d" % number for number in range(count)]


@pytest.mark.parametrize("protocol", ["3.1.1", "5"])
@pytest.mark.parametrize("qos", [0, 1, 2])
def test_closing_at_once_delivers_everything_in_order(broker, subscriber, protocol, qos):
    with MqttPool(broker.url, protocol=protocol) as pool:
        futures = [pool.publish(f"t{n % 4}", b"%d" % (n // 4), qos=qos) for n in range(1000)]
    assert [future.result(0) for future in futures] == [None] * 1000
    assert subscriber.wait_for(1000) == {f"t{topic}": numbered(250) for topic in range(4)}
    stats = pool.stats()
    assert (stats.acknowledged, stats.pending, stats.failed, stats.resent) == (1000, 0, 0, 0)
    pool.close()
    with pytest.raises(PoolClosed):
        pool.publish("t", b"")


def test_it_grows_under_load_and_shrinks_when_idle_keeping_order(line, subscriber):
    line.round_trip = 0.01
    with MqttPool(line.url, max_size=3, max_idle=0.2, max_in_flight=20, max_pending=300) as pool:
        largest = 0
        for number in range(3000):
            pool.publish(f"t{number % 6}", number // 6)
            largest = max(largest, pool.stats().busy)
        pool.flush()
        assert (largest, pool.stats().busy) == (3, 0)
        eventually(lambda: pool.stats().size == line.open_connections == 1)
    assert subscriber.wait_for(3000) == {f"t{topic}": numbered(500) for topic in range(6)}


@pytest.mark.parametrize("qualities", [(0,), (1,), (2, 0, 1)])
def test_order_holds_while_clients_of_unequal_speed_come_and_go(line, subscriber, qualities):
    with MqttPool(line.url, min_size=3, max_lifetime=0.05, max_in_flight=8, max_pending=40) as pool:
        for number in range(900):
            line.round_trip = 0.004 * (number // 7 % 2)
            pool.publish(f"t{number % 3}", number // 3, qos=qualities[number // 12 % len(qualities)])
            time.sleep(0.0003)
        assert pool.stats().created > 3
    assert subscriber.wait_for(900) == {f"t{topic}": numbered(300) for topic in range(3)}


def test_many_threads_publish_at_once(broker, subscriber):
    with MqttPool(broker.url, max_pending=100) as pool:
        work = [in_thread(lambda t: [pool.publish(t, n) for n in range(500)], f"t{t}") for t in range(6)]
        for thread in work:
            thread.result(60)
    assert subscriber.wait_for(3000) == {f"t{topic}": numbered(500) for topic in range(6)}


def test_payloads_are_copied_and_may_be_large(broker, subscriber):
    large, reused = bytes(range(256)) * 20_000, bytearray(b"first")
    with MqttPool(broker.url) as pool:
        for payload in large, reused, "grüß", 1.5, None:
            pool.publish("t", payload)
        reused[:] = b"later"
    assert subscriber.wait_for(5)["t"] == [large, b"first", "grüß".encode(), b"1.5", b""]


def test_a_retained_message_reaches_a_later_subscriber(broker):
    with MqttPool(broker.url) as pool:
        pool.publish("kept", b"1", retain=True)
        pool.publish("other", b"2")
    with Subscriber(broker) as subscriber:
        assert subscriber.wait_for(1) == {"kept": [b"1"]}


def test_a_returned_client_stays_busy_until_acknowledged(line):
    with MqttPool(line.url, max_size=1, max_idle=0.05) as pool:
        line.replies.stall_after(0)
        with pool.lease() as client:
            future = client.publish("t", b"1")
        eventually(lambda: pool.stats().in_flight == 1)
        with pytest.raises(PoolTimeout):
            pool.lease(0.1)
        assert (pool.stats().idle, pool.stats().busy, future.done()) == (0, 1, False)
        line.resume()
        with pool.lease() as again:
            assert again is client and future.done()


def test_leases_and_the_pool_share_a_topic_in_order(line, subscriber):
    line.round_trip = 0.002
    with MqttPool(line.url, max_size=2) as pool:
        for number in range(0, 300, 3):
            pool.publish("t", number)
            with pool.lease() as first, pool.lease() as second:
                first.publish("t", number + 1)
                last = second.publish("t", number + 2)
                if number % 2:
                    last.result(20)
    assert subscriber.wait_for(300)["t"] == numbered(300)


def test_a_borrower_gets_a_client_although_the_load_never_lets_up(line):
    line.round_trip = 0.005
    done = threading.Event()
    with MqttPool(line.url, max_size=1, max_in_flight=5, max_pending=50) as pool:

        def flood():
            while not done.is_set():
                pool.publish("t", b"")

        producer = in_thread(flood)
        eventually(lambda: pool.stats().acknowledged)
        try:
            with pool.lease(20) as client:
                eventually(lambda: pool.stats().pending == 50)
                client.publish("mine", b"").result(20)
        finally:
            done.set()
        producer.result(20)


def test_a_borrower_is_pushed_back_too(line):
    with MqttPool(line.url, max_pending=5, wait_timeout=0) as pool, pool.lease() as client:
        for _ in range(2):
            line.replies.stall_after(0)
            for _ in range(5):
                client.publish("t", b"")
            with pytest.raises(PoolTimeout, match="not accepted"):
                client.publish("t", b"")
            line.resume()
            pool.flush()


def test_client_ids_are_distinct_and_a_group_can_hold_the_pool(broker):
    with PoolGroup() as group:
        group.add("a", MqttPool(broker.url, min_size=3, client_id_prefix="plant"))
        with group.lease() as first, group.lease() as second, group.lease() as third:
            future = first.publish("t", b"")
    assert future.result(0) is None
    client_ids = {first.client_id, second.client_id, third.client_id}
    assert set(re.findall(r"as (plant\w+)", broker.log.read_text())) == client_ids
    assert len(client_ids) == 3


def test_futures_can_be_awaited_and_cancelling_loses_nothing(line, subscriber):
    async def publish(pool):
        line.replies.stall_after(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(pool.publish("t", 0)), 0.02)
        line.resume()
        await asyncio.wrap_future(pool.publish("t", 1))

    with MqttPool(line.url) as pool:
        asyncio.run(publish(pool))
    assert subscriber.wait_for(2)["t"] == numbered(2)


def test_futures_work_with_the_standard_ways_of_waiting(broker):
    called = []
    with MqttPool(broker.url) as pool:
        for _ in range(20):
            futures = [pool.publish("t", b"") for _ in range(100)]
            for future in futures[::3]:
                future.add_done_callback(called.append)
            assert set(as_completed(futures[:50], 20)) == set(futures[:50])
            assert wait(futures, 20) == (set(futures), set())
            assert all(future.done() and not future.cancel() for future in futures)
    assert len(called) == len(set(called)) == 20 * 34


def test_callbacks_may_publish_or_fail_without_stopping_the_pool(line, subscriber, caplog):
    with MqttPool(line.url, max_pending=1) as pool:
        line.replies.stall_after(0)
        future = pool.publish("t", 0)
        for callback in lambda: pool.publish("t", 1), pool.flush, pool.close, sys.exit:
            future.add_done_callback(lambda _, callback=callback: callback())
        line.resume()
        pool.publish("t", 2)
    assert subscriber.wait_for(3)["t"] == numbered(3)
    assert caplog.text.count("RuntimeError: a future's callback cannot wait") == 2


@pytest.mark.parametrize("protocol", ["3.1.1", "5"])
def test_login(tmp_path, protocol, caplog):
    caplog.set_level(logging.DEBUG)
    with Mosquitto(tmp_path, login=("plant", "s3cret")) as broker:
        with MqttPool(broker.url, username="plant", password="s3cret", protocol=protocol) as pool:
            pool.publish("t", b"").result(20)
        wrong = {"username": "plant", "password": "s3cret?", "protocol": protocol}
        with pytest.raises(AuthError) as caught:
            MqttPool(broker.url, **wrong)
        with MqttPool(broker.url, min_size=0, **wrong) as offline:
            assert isinstance(offline.publish("t", b"").exception(20), AuthError)
    assert "s3cret" not in f"{caplog.text} {caught.value!r} {pool!r} {vars(pool._maintenance.policy)}"


def test_tls_verifies_the_broker(tmp_path):
    certificate, key = make_pem_files(tmp_path)
    with Mosquitto(tmp_path, f"certfile {certificate}", f"keyfile {key}") as broker:
        with MqttPool(broker.url, ssl=certificate) as pool:
            for size in [3_000_000] * 3 + [10] * 3000:
                pool.publish("t", bytes(size))
        assert (pool.stats().acknowledged, pool.stats().resent) == (3003, 0)
        with pytest.raises(ConnectError, match="certificate"):
            MqttPool(broker.url, ssl=True)


@pytest.mark.parametrize("qos", [1, 2])
def test_a_refusing_reason_code_fails_only_its_own_future(tmp_path, qos):
    with Mosquitto(tmp_path, acl="topic readwrite open") as broker, MqttPool(broker.url, protocol=5) as pool:
        refused, allowed = pool.publish("shut", b"", qos=qos), pool.publish("open", b"", qos=qos)
        assert (type(refused.exception(20)), refused.exception().code) == (AuthError, 0x87)
        assert allowed.result(20) is None


def test_a_failure_that_nobody_looked_at_is_raised_by_flush_once(tmp_path):
    with Mosquitto(tmp_path, acl="topic readwrite open") as broker, MqttPool(broker.url, protocol=5) as pool:
        seen, *_ = [pool.publish("shut", b"") for _ in range(3)]
        eventually(lambda: not pool.stats().pending)
        with pytest.raises(AuthError):
            seen.result()
        with pytest.raises(WriteError, match="Not authorized") as caught:
            pool.flush()
        assert caught.value.count == 2


def test_limits_that_the_broker_announces_are_kept(tmp_path):
    settings = "max_packet_size 1000", "max_qos 1", "retain_available false", "max_keepalive 10"
    with Mosquitto(tmp_path, *settings) as broker, MqttPool(broker.url, protocol=5) as pool:
        with pytest.raises(DataError, match="1000 bytes"):
            pool.publish("t", bytes(1000))
        assert isinstance(pool.publish("t", b"", qos=2).exception(20), ServerError)
        assert isinstance(pool.publish("t", b"", retain=True).exception(20), ServerError)
        pool.publish("t", bytes(989)).result(20)
        assert pool.stats().created == 1
        with pool.lease() as client:
            assert client._client.connection._keepalive == 10


def test_bad_messages_are_refused_at_once(broker):
    with MqttPool(broker.url) as pool:
        for topic in "", "a/+", "a/#", "a\0", "a\n", "\ud800", "\U0001ffff", "é" * 40_000, b"t", None:
            with pytest.raises(DataError, match="topic"):
                pool.publish(topic, b"")
        with pytest.raises(DataError, match="qos"):
            pool.publish("t", b"", qos=3)
        with pytest.raises(TypeError, match="dict"):
            pool.publish("t", {})
        assert pool.stats().pending == 0


@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "6"},
        {"precision": "s"},
        {"password": "x"},
        {"max_in_flight": 70_000},
        {"publish_timeout": 0},
        {"connect_timeout": None},
        {"max_message_size": 0},
    ],
)
def test_a_bad_option_is_refused_by_name(broker, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        MqttPool(broker.url, **options)


def test_a_pool_that_nobody_holds_delivers_and_then_goes_away(line):
    before = set(threading.enumerate())
    line.round_trip = 0.02
    future = MqttPool(line.url).publish("t", b"")
    gc.collect()
    assert future.result(20) is None
    eventually(lambda: gc.collect() >= 0 and set(threading.enumerate()) <= before)


def test_exit_delivers_and_a_forked_child_neither_repeats_nor_disturbs(broker, subscriber):
    script = """
        import os, sys, warnings
        from iotpool.mqtt import MqttPool

        warnings.simplefilter("ignore", DeprecationWarning)
        pool = MqttPool(sys.argv[1], max_size=1)
        for number in range(1000):
            pool.publish("parent", number)
        if os.fork() == 0:
            for number in range(1000):
                pool.publish("child", number)
            sys.exit()
        assert os.wait()[1] == 0
        pool.publish("parent", 1000).result()
        print(pool.stats().created)
    """
    assert run_script(script, broker.url) == "1\n"
    assert subscriber.wait_for(2001) == {"parent": numbered(1001), "child": numbered(1000)}


def test_ctrl_c_at_random_points_corrupts_no_message_and_no_count(broker, subscriber):
    script = """
        import itertools, random, signal, sys
        from iotpool import RowRecord
        from iotpool.mqtt import MqttPool

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        numbers, rng = itertools.count(), random.Random(1)
        with MqttPool(sys.argv[1], max_pending=20) as pool:
            for _ in range(1500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-4))
                    for number in numbers:
                        pool.publish_record(f"root.a.d{number % 3}", RowRecord(number, {"v": number}))
                except KeyboardInterrupt:
                    pass
        print(pool.stats().pending, pool.stats().acknowledged)
    """
    pending, acknowledged = map(int, run_script(script, broker.url).split())
    assert pending == 0
    eventually(lambda: len(rows_in(subscriber.heard["iotdb"])) >= acknowledged)
    rows = rows_in(subscriber.heard["iotdb"])
    assert len(rows) == acknowledged
    assert all((device, fields) == (f"root.a.d{time % 3}", {"v": time}) for device, time, fields in rows)
