import errno
import signal
import socket
import threading
import time
from collections import Counter

import pytest

from iotpool.errors import ConnectError, OutcomeUnknown, PoolClosed, PoolTimeout, WriteError
from iotpool.mqtt import MqttPool
from tests.support.brokers import Mosquitto, Subscriber
from tests.support.pools import eventually, in_thread


def first_arrivals(heard):
    return {
        topic: [int(payload) for payload in dict.fromkeys(payloads)]
        for topic, payloads in heard.copy().items()
    }


def test_flush_and_close_count_what_lacks_an_acknowledgement(line):
    pool = MqttPool(line.url, max_in_flight=100)
    pool.publish("t", b"").result(20)
    line.replies.stall_after(0)
    futures = [pool.publish("t", number) for number in range(1000)]
    eventually(lambda: pool.stats().in_flight == 100)
    for finish in pool.flush, pool.close:
        with pytest.raises(WriteError, match="1000 messages lack") as caught:
            finish(0.05)
        assert caught.value.count == 1000
    assert Counter(type(future.exception(20)) for future in futures) == {OutcomeUnknown: 100, PoolClosed: 900}
    pool.close()


def test_a_message_published_before_the_broker_has_answered_is_delivered(line, subscriber):
    stalled = line.replies.stall_after(0)
    with MqttPool(line.url, min_size=0) as pool:
        future = pool.publish("t", b"early")
        assert stalled.wait(20)
        time.sleep(0.2)
        assert not future.done()
        line.resume()
    assert subscriber.wait_for(1) == {"t": [b"early"]}


def test_a_broker_that_never_answers_fails_the_constructor(line):
    line.replies.stall_after(0)
    with pytest.raises(ConnectError, match="timed out"):
        MqttPool(line.url, connect_timeout=0.1)


def test_what_was_in_flight_when_the_broker_died_is_sent_again_in_order(broker, line):
    with MqttPool(line.url, min_size=3, max_size=3, max_in_flight=20) as pool:
        broker.process.send_signal(signal.SIGSTOP)
        futures = [pool.publish(f"t{number % 6}", number // 6) for number in range(600)]
        eventually(lambda: pool.stats().in_flight >= 20)
        line.refuse()
        broker.kill()
        broker.start()
        with Subscriber(broker) as subscriber:
            line.accept()
            assert [future.result(30) for future in futures] == [None] * 600
            assert first_arrivals(subscriber.wait_for(600)) == {f"t{t}": list(range(100)) for t in range(6)}
        assert pool.stats().resent >= 20


def test_restarting_the_broker_in_mid_stream_leaves_nothing_unsent(tmp_path):
    settings = "persistence true", f"persistence_location {tmp_path}/"
    expected = {f"t{topic}": list(range(1000)) for topic in range(4)}
    with (
        Mosquitto(tmp_path, *settings) as broker,
        Subscriber(broker, qos=1, client_id="lasting") as subscriber,
        MqttPool(broker.url, max_pending=200) as pool,
    ):
        futures = []
        for number in range(4000):
            futures.append(pool.publish(f"t{number % 4}", number // 4))
            if number in (1000, 2500):
                broker.stop()
                restart = in_thread(broker.start)
        restart.result(20)
        pool.flush()
        assert all(future.result(0) is None for future in futures)
        eventually(lambda: first_arrivals(subscriber.heard) == expected)


@pytest.mark.parametrize("qos", [1, 2])
def test_cuts_in_mid_packet_lose_nothing(line, subscriber, qos):
    with MqttPool(line.url, max_pending=100, max_in_flight=20) as pool:
        for number in range(1200):
            if number % 300 == 150:
                (line.requests if number % 600 == 150 else line.replies).cut_after(33)
            pool.publish(f"t{number % 2}", number // 2, qos=qos)
    assert pool.stats().resent
    eventually(lambda: first_arrivals(subscriber.heard) == {"t0": list(range(600)), "t1": list(range(600))})


def test_messages_fail_by_their_deadline_and_say_whether_they_left(line, subscriber):
    with MqttPool(line.url, publish_timeout=1.5) as pool:
        stalled = line.replies.stall_after(0)
        sent = pool.publish("t", b"sent")
        assert stalled.wait(20)
        line.refuse()
        line.cut()
        eventually(lambda: not pool.is_active)
        unsent = pool.publish("t", b"unsent")
        assert isinstance(sent.exception(20), OutcomeUnknown)
        with pytest.raises(PoolTimeout, match="last connect error"):
            unsent.result(20)
        line.accept()
        pool.reconnect()
        pool.publish("t", b"later")
    assert subscriber.wait_for(2)["t"] == [b"sent", b"later"]


def test_a_silent_connection_is_found_by_keepalive_and_replaced(line):
    with MqttPool(line.url, keepalive=1) as pool:
        line.requests.stall_after(0)
        assert pool.publish("t", b"").result(30) is None
        assert pool.stats().resent


@pytest.mark.slow
def test_a_backlog_on_a_slow_line_is_not_taken_for_silence(line):
    line.bits_per_second = 400_000  # before connecting, or the first read takes the backlog as one chunk
    with MqttPool(line.url, keepalive=1) as pool:
        for _ in range(50):
            pool.publish("t", bytes(4000))
    assert pool.stats().resent == 0


def test_a_stalled_message_cannot_arrive_after_a_newer_one(broker, line):
    with MqttPool(line.url, keepalive=1) as pool:
        stalled = line.requests.stall_after(0)
        pool.publish("state", b"old", retain=True)
        assert stalled.wait(20)
        time.sleep(0.1)
        # The broker hears no pings either. This keeps it from ending the connection by itself.
        broker.process.send_signal(signal.SIGSTOP)
        eventually(lambda: not pool.stats().in_flight)
        broker.process.send_signal(signal.SIGCONT)
        pool.publish("state", b"new", retain=True).result(30)
        line.resume()
        time.sleep(0.3)
    with Subscriber(broker) as subscriber:
        assert subscriber.wait_for(1) == {"state": [b"new"]}


def test_a_broker_that_wants_no_keepalive_is_not_dropped():
    def serve(listener):
        with listener.accept()[0] as client:
            client.recv(1000)
            client.sendall(bytes([0x20, 6, 0, 0, 3, 0x13, 0, 0]))  # CONNACK with a Server Keep Alive of 0
            while data := client.recv(1000):
                if data.endswith(b"\xc0\0"):  # a ping, which follows a message of QoS 0
                    time.sleep(0.7)
                    client.sendall(b"\xd0\0")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_thread(serve, listener)
        with MqttPool(f"127.0.0.1:{listener.getsockname()[1]}", protocol=5) as pool:
            pool.publish("t", b"", qos=0).result(20)
            eventually(lambda: not pool.stats().busy)
            assert (pool.stats().size, pool.stats().discarded) == (1, 0)


@pytest.mark.parametrize("passes", [True, False])
def test_futures_complete_although_the_thread_meets_an_exception(broker, monkeypatch, passes):
    def run_out():
        raise OSError(errno.EMFILE, "Too many open files")

    with MqttPool(broker.url, min_size=0, publish_timeout=20 if passes else 0.2) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "socketpair", run_out)
            future = pool.publish("t", b"")
            if passes:
                time.sleep(0.1)
            else:
                assert "Too many open files" in str(future.exception(20))
        assert (future.exception(20) is None) == passes


def test_it_publishes_on_at_the_limit_of_threads(line, monkeypatch):
    def refuse(thread):
        if thread.name.startswith("iotpool"):
            raise RuntimeError("can't start new thread")
        start(thread)

    start = threading.Thread.start
    with MqttPool(line.url) as pool:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        line.requests.cut_after(3)
        assert pool.publish("t", b"").result(20) is None


def test_a_broken_idle_client_is_replaced_without_a_borrower(line):
    with MqttPool(line.url, min_size=2, reconnect_interval=600) as pool:
        with pool.lease() as broken:
            pass
        line.cut()
        eventually(lambda: pool.stats().created == 4 and pool.stats().idle == 2)
        with pool.lease() as first, pool.lease() as second:
            assert first.is_connected() and second.is_connected() and not broken.is_connected()


def test_what_a_leased_client_had_in_flight_goes_on_another(line, subscriber):
    with MqttPool(line.url, max_size=1) as pool:
        stalled = line.requests.stall_after(0)
        with pool.lease() as client:
            future = client.publish("t", b"1")
        assert stalled.wait(20)
        line.cut()
        assert future.result(20) is None
    assert subscriber.wait_for(1)["t"] == [b"1"]


def test_a_message_that_the_broker_hangs_up_on_does_not_sink_the_others(tmp_path):
    with Mosquitto(tmp_path, "max_packet_size 1000") as broker, MqttPool(broker.url) as pool:
        futures = [pool.publish("t", bytes(2000 if number == 5 else 10)) for number in range(20)]
        errors = {
            number: type(future.exception(30))
            for number, future in enumerate(futures)
            if future.exception(30)
        }
    assert errors == {5: OutcomeUnknown}


def test_withheld_acknowledgements_push_back_and_nothing_vanishes(line):
    with MqttPool(line.url, max_size=1, wait_timeout=0) as pool:
        line.replies.stall_after(0)
        futures, refused = [], 0
        for _ in range(70_000):
            try:
                futures.append(pool.publish("t", b""))
            except PoolTimeout:
                refused += 1
        assert (len(futures), refused) == (10_000, 60_000)
        eventually(lambda: pool.stats().in_flight == 256)
        line.resume()
    assert all(future.result(0) is None for future in futures)


@pytest.mark.slow
def test_more_messages_than_packet_ids_wait_their_turn(line, subscriber):
    with MqttPool(line.url, max_size=1, max_in_flight=65_535, max_pending=70_000) as pool:
        line.replies.stall_after(0)
        for number in range(70_000):
            pool.publish("t", number)
        eventually(lambda: pool.stats().in_flight == 65_535)
        line.resume()
    assert list(map(int, subscriber.wait_for(70_000)["t"])) == list(range(70_000))


def test_pending_bytes_are_bounded_too(line):
    with MqttPool(line.url, wait_timeout=0) as pool:
        line.requests.stall_after(0)
        payload = bytes(32 << 20)
        pool.publish("t", payload)
        pool.publish("t", payload)
        with pytest.raises(PoolTimeout, match="not accepted"):
            pool.publish("t", b"")
        line.resume()
