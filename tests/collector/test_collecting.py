"""The collector between a real broker and a real server."""

import json
import os
import signal
import subprocess
import sys

import pytest
from click.testing import CliRunner

from iotpool import AuthError, ConnectError, SessionPool
from iotpool.cli import main
from iotpool.collector import Broker, Collector, Limits, Subscription
from iotpool.local.folder import HOST, free_port
from iotpool.writer import SpoolError
from tests.support.brokers import Mosquitto
from tests.support.collectors import CollectorProcess, publish, rejects_in
from tests.support.imports import run_import, stored
from tests.support.pools import eventually

NOON = 1_714_564_800_000
TOPIC = "farm/{turbine}/data"


def start(pool, broker, target, state, topic=TOPIC, **options):
    broker = broker.url if isinstance(broker, Mosquitto) else broker
    collector = Collector(pool, broker, [Subscription(topic, target)], state=state, **options)
    eventually(lambda: collector.stats().is_connected or collector.wait(0))
    return collector


def readings(numbers, turbine="t1", **more):
    return [(f"farm/{turbine}/data", {"ts": NOON + number, "v": number, **more}) for number in numbers]


def values(pool, target):
    return [row["v"] for row in stored(pool, target)]


def taken(collector, count):
    eventually(lambda: collector.stats().messages >= count)


@pytest.mark.parametrize("model", ["tree", "table"])
def test_untidy_values_are_stored_or_rejected_and_rejects_import(
    model, request, iotdb_server, broker, device, table, tmp_path
):
    pool = request.getfixturevalue(f"{model}_pool")
    target, source = (device, f"{device}.t1") if model == "tree" else (table, table)
    with start(pool, broker, target, tmp_path / "state") as collector:
        sent = [20, 20.5, "n/a", "21.5", "broken", 2**70]
        publish(broker, [("farm/t1/data", {"ts": NOON + n, "v": v, "n": n}) for n, v in enumerate(sent)])
        publish(broker, [("farm/t1/data", b"{oops")])
        taken(collector, 7)
    assert [row.get("v") for row in stored(pool, source)] == [20, 20.5, None, 21.5, None, None]
    rejects = rejects_in(tmp_path / "state")
    assert {each.get("v", each.get("iotpool_payload")) for each in rejects} == {"broken", 2**70, "{oops"}
    assert {each["iotpool_topic"] for each in rejects} == {"farm/t1/data"}

    mended = tmp_path / "mended.jsonl"
    mended.write_text("".join(json.dumps(each | {"v": 7.5}) + "\n" for each in rejects))
    where = ["--database", "test", "--to", table] if model == "table" else []
    result = run_import(mended, "--url", iotdb_server.url, *where)
    assert (result.status, result.counts) == (1, (2, 2, 1)), result.text  # The payload has no time.
    assert [row.get("v") for row in stored(pool, source)] == [20, 20.5, None, 21.5, 7.5, 7.5]


def test_an_existing_series_decides_how_text_is_read(tree_pool, broker, device, tmp_path):
    tree_pool.execute(f"create aligned timeseries {device}.t1(v DOUBLE, alarm STRING, version STRING)")
    with start(tree_pool, broker, device, tmp_path / "state", "farm/{turbine}/+") as collector:
        publish(
            broker, [("farm/t1/data", {"ts": NOON, "v": "1.5", "alarm": "none"}), ("farm/t1/version", "1.10")]
        )
        taken(collector, 2)
    first, second = stored(tree_pool, f"{device}.t1")
    assert (first, second["version"]) == ({"time": NOON, "v": 1.5, "alarm": "none"}, "1.10")


def test_line_protocol_keeps_its_types(table_pool, broker, table, tmp_path):
    with start(table_pool, broker, None, tmp_path / "state") as collector:
        publish(broker, [("farm/t1/data", f"{table},zone=a count=1i,temp=2 {NOON}")])
        taken(collector, 1)
    (row,) = stored(table_pool, table)
    assert row == {"time": NOON, "turbine": "t1", "zone": "a", "count": 1, "temp": 2}
    assert (type(row["count"]), type(row["temp"])) == (int, float)


@pytest.mark.parametrize("protocol", ["3.1.1", "5"])
def test_the_session_waits_for_the_next_run(tree_pool, broker, device, tmp_path, protocol):
    """Without times, so that a message taken twice, or two under one time, would show."""
    state, address = tmp_path / "state", Broker(broker.url, protocol=protocol)
    publish(broker, [("farm/t1/data", {"v": -1})], retain=True)
    start(tree_pool, address, device, state).close()
    publish(broker, [("farm/t1/data", {"v": number}) for number in range(3000)])
    with start(tree_pool, address, device, state) as collector:
        taken(collector, 1000)
    with start(tree_pool, address, device, state) as collector:
        publish(broker, [("farm/t1/data", {"v": 3000})])
        eventually(lambda: values(tree_pool, f"{device}.t1")[-1] == 3000)
    assert values(tree_pool, f"{device}.t1") == list(range(3001))


def test_a_topic_that_is_no_longer_wanted_is_unsubscribed(tree_pool, broker, device, tmp_path):
    start(tree_pool, broker, device, tmp_path / "state", "old/#").close()
    with start(tree_pool, broker, device, tmp_path / "state") as collector:
        publish(broker, [("old/v", 1), *readings([1])])
        eventually(lambda: collector.stats().stored)
    assert collector.stats().messages == 1


def test_collectors_share_a_feed_but_not_a_state_folder(tree_pool, broker, device, tmp_path):
    topic = f"$share/group/{TOPIC}"
    with (
        start(tree_pool, broker, device, tmp_path / "one", topic) as one,
        start(tree_pool, broker, device, tmp_path / "other", topic) as other,
    ):
        with pytest.raises(SpoolError, match="another collector"):
            start(tree_pool, broker, device, tmp_path / "one", topic)
        publish(broker, readings(range(100)))
        eventually(lambda: one.stats().messages + other.stats().messages == 100)
    assert one.stats().messages and other.stats().messages
    assert values(tree_pool, f"{device}.t1") == list(range(100))


def test_a_full_spool_leaves_messages_in_the_broker(tree_pool, broker, device, tmp_path):
    state, limits = tmp_path / "state", Limits(spool_bytes=64 << 10)
    with (
        SessionPool(f"{HOST}:{free_port()}", min_size=0, wait_timeout=0.1) as nowhere,
        start(nowhere, broker, device, state, limits=limits) as collector,
    ):
        publish(broker, readings(range(2000), w=0.5, x=0.5, y=0.5, z=0.5))
        eventually(lambda: collector.stats().is_full and collector.stats().server_error)
        assert "spool is full" in collector.stats().problem
    assert 0 < collector.stats().pending <= collector.stats().messages < 2000
    with start(tree_pool, broker, device, state, limits=limits):
        eventually(lambda: len(values(tree_pool, f"{device}.t1")) == 2000)


def test_an_outage_does_not_hold_up_sigterm_or_change_text(tree_pool, proxy, broker, device, tmp_path):
    arguments = ["--broker", broker.url, "--topic", TOPIC, "--to", device, "--url", proxy.url]
    with CollectorProcess(tmp_path, *arguments) as collector:
        publish(broker, readings([0]))
        eventually(lambda: collector.metrics()["stored_rows_total"])
        proxy.refuse()
        proxy.cut()
        publish(broker, [*readings([1], alarm="high"), *readings([2], alarm="none")])
        eventually(lambda: collector.metrics()["pending_rows"] == 2)
        assert collector.terminate() == 0, collector.log.read_text()
    assert "waiting 2" in collector.log.read_text()
    start(tree_pool, broker, device, collector.state).close()
    assert [row.get("alarm") for row in stored(tree_pool, f"{device}.t1")] == [None, "high", "none"]


def test_the_rejects_are_bounded(tree_pool, broker, device, tmp_path, caplog):
    state = tmp_path / "state"
    with start(tree_pool, broker, device, state, limits=Limits(rejects_bytes=4000)) as collector:
        publish(broker, [("farm/t1/data", f"{{{number}") for number in range(100)])
        taken(collector, 100)
    assert 2000 < sum(file.stat().st_size for file in state.glob("rejects*")) <= 4000
    assert (collector.stats().rejects, rejects_in(state)[-1]["iotpool_payload"]) == (100, "{99")
    deleted = sum(record.args[0] for record in caplog.records if record.msg.startswith("deleted"))
    assert deleted + len(rejects_in(state)) == 100


def test_the_command_starts_alone_reports_and_drains(tree_pool, iotdb_server, broker, device, tmp_path):
    config = tmp_path / "collect.toml"
    config.write_text(f"""
        broker = "{broker.url}"
        to = "{device}"
        null = [-999]
        [[subscription]]
        topic = "{TOPIC}"
        [[subscription]]
        topic = "mast/+"
        to = "{device}.mast"
        type = {{ wind = "INT32" }}
    """)
    broker.stop()
    collector = CollectorProcess(tmp_path, "--config", config, "--url", iotdb_server.url).start(wait=False)
    try:
        collector.wait_for_log("cannot connect to the broker")
        eventually(lambda: collector.is_serving())
        assert collector.get("/health") == (503, "the broker is not connected\n")
        broker.start()
        eventually(lambda: collector.get("/health") == (200, "ok\n"))
        publish(broker, [*readings([1, -999]), ("mast/wind", 4), ("farm/t1/data", b"\xff")])
        eventually(lambda: collector.metrics()["rejects_total"] == 1)
        eventually(lambda: collector.metrics()["spool_bytes"] > 0)
        metrics = collector.metrics()
        assert (metrics["messages_total"], metrics["rows_total"], metrics["skipped_total"]) == (4, 2, 1)
        assert metrics["oldest_row_age_seconds"] < 20
        assert collector.terminate() == 0
    finally:
        collector.kill()
    assert "stopped: messages 4, rows stored 2, waiting 0, rejects 1" in collector.log.read_text()
    assert values(tree_pool, f"{device}.t1") == [1]
    assert type(stored(tree_pool, f"{device}.mast")[0]["wind"]) is int


def test_a_dry_run_takes_nothing_from_the_collectors(tree_pool, broker, device, tmp_path):
    topic, state = f"$share/group/{TOPIC}", tmp_path / "state"
    start(tree_pool, broker, device, state, topic).close()
    arguments = ["--broker", broker.url, "--topic", topic, "--to", device, "--state", state, "--dry-run"]
    command = [sys.executable, "-m", "iotpool", "collect", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as dry_run:
        try:
            assert "subscribed" in dry_run.stdout.readline()
            publish(broker, [*readings([1, 2]), ("farm/t1/data", {"ts": NOON, "\x1b[2J": 2**70})])
            lines = [dry_run.stdout.readline() for _ in range(3)]
        finally:
            dry_run.send_signal(signal.SIGINT)
    assert lines[0] == f"farm/t1/data -> {device}.t1 2024-05-01T12:00:00.001Z v=1\n"
    assert "rejected" in lines[2] and "\x1b" not in lines[2] and dry_run.returncode == 0
    with start(tree_pool, broker, device, state, topic) as collector:
        taken(collector, 3)
    assert values(tree_pool, f"{device}.t1") == [1, 2]


def certificate(folder, name):
    """A self-signed certificate for loopback, and its key."""
    files = folder / f"{name}.pem", folder / f"{name}.key"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    names = ["-subj", f"/CN={name}", "-addext", f"subjectAltName=IP:{HOST}"]
    subprocess.run(
        [*request.split(), *names, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


def test_tls_with_a_client_certificate_and_a_password_file(tree_pool, iotdb_server, device, tmp_path):
    (ours, our_key), (theirs, their_key) = certificate(tmp_path, "client"), certificate(tmp_path, "broker")
    settings = [f"certfile {theirs}", f"keyfile {their_key}", f"cafile {ours}", "require_certificate true"]
    (tmp_path / "password").write_text("only-for-tests\n")
    with Mosquitto(tmp_path, *settings, login=("plant", "only-for-tests")) as broker:
        login = {"username": "plant", "cert_file": ours, "key_file": our_key}
        with pytest.raises(ConnectError, match="--broker-ca-file"):
            start(tree_pool, Broker(broker.url, **login), device, tmp_path / "untrusting")
        with pytest.raises(AuthError, match="refuses the login"):
            start(
                tree_pool, Broker(broker.url, ssl=theirs, password="wrong", **login), device, tmp_path / "s"
            )
        arguments = ["--broker", f"mqtts://{broker.url}", "--broker-ca-file", theirs, "--broker-cert", ours]
        arguments += ["--broker-key", our_key, "--broker-password-file", tmp_path / "password"]
        arguments += ["--topic", TOPIC, "--to", device, "--url", iotdb_server.url]
        with CollectorProcess(tmp_path, *arguments, env=os.environ | {"MQTT_USERNAME": "plant"}) as collector:
            context = Broker(broker.url, ssl=theirs, **login).tls
            access = {"ssl": context, "username": "plant", "password": "only-for-tests"}
            publish(broker, readings(range(200), note="x" * 500), **access)
            eventually(lambda: collector.metrics()["stored_rows_total"] == 200)
    assert values(tree_pool, f"{device}.t1") == list(range(200))


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("--topic a --to root.a", "", "--state ./state"),
        ("--to root.a", "", "--topic"),
        ("--topic a", "", "--to root.plant"),
        ("--topic a/#/b --to root.a", "", "not a valid topic filter"),
        ("--topic a --to root.a --spool-size lots", "", "not a size"),
        ("", "topik = 'a'", "'topik' is unknown"),
        ("", "[[subscription]]\ntopic = 'a'\nformat = 'xml'", "'xml' is not one of"),
        ("", "[[subscription]]\ntopic = 'a'\nurl = 'b'", "'url' is unknown here"),
        ("", "topic = ", "not valid TOML"),
    ],
)
def test_bad_usage(arguments, config, message, broker, tmp_path):
    (tmp_path / "config").write_text(config)
    given = ["collect", "--broker", broker.url, "--config", str(tmp_path / "config"), *arguments.split()]
    result = CliRunner().invoke(main, given)
    assert result.exit_code == 2 and message in result.stderr
