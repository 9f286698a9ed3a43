import json
import math
from datetime import UTC, date, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import RowRecord, SessionPool
from iotpool._core.rpc.mqtt_payload import encode_row
from iotpool.data.time import TimeConverter
from iotpool.errors import AuthError, DataError
from iotpool.mqtt import MqttPool
from tests.support.brokers import Mosquitto, Subscriber, rows_in
from tests.support.pools import eventually

NOW = 1_704_067_200_000


@pytest.fixture
def publisher(old_server):
    with MqttPool(old_server.mqtt_url, username="root", password="root") as pool:
        yield pool


@pytest.fixture
def sql(old_server):
    with SessionPool(old_server.url, pool_size=1) as pool:
        yield pool


def stored(sql, query, count):
    """The rows of a query, once the server has worked through that many."""
    eventually(lambda: len(list(sql.query(query))) >= count, timeout=60)
    return [row[1:] for row in sql.query(query)]


@pytest.mark.parametrize(
    "values",
    [
        [0.1, -0.0, 900.0, 1e-7, -123456.789, 5e-324, 1.7976931348623157e308, math.pi, np.float32(0.1)],
        [0, -7, 2**53, np.int16(3)],
        [True, False, np.True_],
        ["12", "true", "null", "NaN", "", "'", "'a'", '"b"', " c ", "X'00'", 'd,"\\\n\0', "温度 🌡"],
        [b"\x00\xff", b"'"],
    ],
    ids=["floats", "integers", "booleans", "text", "bytes"],
)
def test_iotdb_stores_each_value_unchanged_even_as_the_first_of_its_series(publisher, sql, device, values):
    fields = {f"v{number}": value for number, value in enumerate(values)}
    publisher.publish_record(device, RowRecord(NOW, fields))
    assert stored(sql, f"select {', '.join(fields)} from {device}", 1) == [tuple(values)]


def test_awkward_names_and_tags_are_quoted(publisher, sql, device):
    fields = {"PT08.S1(CO)": 1.0, "rh (%)": 2.0, "123": 3.0, "a`b": 4.0, 'q"\\': 5.0, "温度": 6.0}
    publisher.publish_record(device, RowRecord(NOW, fields, tags={"site": "north.1", "pump": 7}))
    names = ", ".join("`" + name.replace("`", "``") + "`" for name in fields)
    assert stored(sql, f"select {names} from {device}.`north.1`.`7`", 1) == [tuple(fields.values())]


def test_coalesced_rows_of_many_devices_are_all_stored_and_the_last_wins(publisher, sql, device):
    for number in range(900):
        fields = {"a": float(number), "b": math.nan if number % 7 else 1.0}
        publisher.publish_record(f"{device}.p{number % 3}", RowRecord(NOW + number // 6, fields))
    publisher.publish_record(f"{device}.end", RowRecord(NOW, {"a": 0.0}))
    publisher.close()
    stored(sql, f"select a from {device}.end", 1)
    rows = stored(sql, f"select p0.a, p1.a, p2.a from {device}", 150)
    assert rows == [(n + 3, n + 4, n + 5) for n in range(0, 900, 6)]


def test_existing_series_decide_the_type(publisher, sql, device):
    for name, kind in {"i": "INT32", "f": "FLOAT", "d": "DATE"}.items():
        sql.execute(f"create timeseries {device}.{name} {kind}")
    publisher.publish_record(device, RowRecord(NOW, {"i": 7, "f": 0.5, "d": "2024-02-29"}))
    assert stored(sql, f"select i, f, d from {device}", 1) == [(7, 0.5, date(2024, 2, 29))]


def test_what_iotdb_discards_is_still_only_acknowledged(publisher, sql, device):
    sql.execute(f"create timeseries {device}.`on` BOOLEAN")
    publisher.publish_record(device, RowRecord(NOW, {"on": "maybe"}))
    publisher.publish_record(device, RowRecord(NOW + 1, {"on": True}))
    publisher.flush()
    assert stored(sql, f"select `on` from {device}", 1) == [(True,)]
    assert publisher.stats().acknowledged == 2
    assert not hasattr(publisher.stats(), "stored")


def test_the_largest_record_that_we_accept_is_stored(publisher, sql, device):
    size = 2**20
    while True:
        try:
            publisher.publish_record(device, RowRecord(NOW, {"text": "x" * size}))
            break
        except DataError:
            size -= 1
    assert 2**20 - 200 < size < 2**20
    assert stored(sql, f"select length(text) from {device}", 1) == [(size,)]


def test_iotdb_refuses_a_wrong_password(old_server):
    with pytest.raises(AuthError):
        MqttPool(old_server.mqtt_url, username="root", password="wrong")


@pytest.mark.parametrize(
    ("target", "record", "column"),
    [
        ("root.a.b", RowRecord(None, {"v": 1.0}), None),
        ("root.a.b", RowRecord(NOW // 1000, {"v": 1.0}), None),
        ("root.a.b", RowRecord(10**14, {"v": 1.0}), None),
        ("root.a.b", RowRecord(NOW, {}), None),
        ("root.a.b", RowRecord(NOW, {"v": math.nan}), None),
        ("root.a.b", RowRecord(NOW, {"v": math.inf}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": 2**53 + 1}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": date(2024, 1, 1)}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": [1.0, 2.0]}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": "\ud800"}), "v"),
        ("root.a.b", RowRecord(NOW, {"time": 1.0}), "time"),
        ("root.a.b", RowRecord(NOW, {"a\tb": 1.0}), "a\tb"),
        ("root.a.b", RowRecord(NOW, {"v": 1.0}, tags={"site": "north\n"}), "site"),
        ("root.a.b", RowRecord(NOW, {"v": 1}, types={"v": "INT32"}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": 1}, types={"v": "TEXT"}), "v"),
        ("root.a.b", RowRecord(NOW, {"v": 1}, attributes={"model": "x"}), "model"),
        ("root.a.b", RowRecord(NOW, {"v": 1}, tags={"site": None}), "site"),
        ("pumps", RowRecord(NOW, {"v": 1.0}), None),
    ],
)
def test_what_iotdb_would_drop_or_alter_is_refused_here(broker, target, record, column):
    with MqttPool(broker.url, min_size=0) as pool:
        with pytest.raises(DataError) as caught:
            pool.publish_record(target, record)
        assert (caught.value.column, pool.stats().pending) == (column, 0)


@pytest.mark.parametrize("options", [{"max_message_size": 2000}, {"protocol": 5}])
def test_waiting_rows_share_messages_under_the_size_limit(tmp_path, options):
    rows = [(f"root.a.d{n % 3}", NOW + n, {"v": n} if n % 50 else {"v": n, "w": 0.5}) for n in range(1500)]
    with Mosquitto(tmp_path, "max_packet_size 2000") as broker, Subscriber(broker) as subscriber:
        with MqttPool(broker.url, **options) as pool:
            with pool.lease(), pool.lease(), pool.lease(), pool.lease():
                futures = [
                    pool.publish_record(device, RowRecord(time, fields)) for device, time, fields in rows
                ]
            with pytest.raises(DataError, match="larger"):
                pool.publish_record("root.a.b", RowRecord(NOW, {"v": "x" * 2000}))
        assert len({future for future in futures if future.result(0) is None}) == 1500
        eventually(lambda: len(rows_in(subscriber.heard["iotdb"])) == 1500)
    by_device = {"key": lambda row: row[0]}
    assert sorted(rows_in(subscriber.heard["iotdb"]), **by_device) == sorted(rows, **by_device)
    assert subscriber.count < 50


def test_rows_never_overtake_a_plain_message_on_their_topic(broker, subscriber):
    with MqttPool(broker.url, max_size=1, precision="us", zone_id="+08:00") as pool, pool.lease():
        pool.publish_record("root.a.b", RowRecord(datetime(2024, 1, 1, 8), {"v": 1}), topic="t")
        pool.publish("t", b"between")
        pool.publish_record("root.a.b", RowRecord(datetime(2024, 1, 1, tzinfo=UTC), {"v": 2}), topic="t")
    first, between, last = subscriber.wait_for(3)["t"]
    assert between == b"between"
    assert rows_in([first, last]) == [("root.a.b", NOW * 1000, {"v": value}) for value in (1, 2)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    st.lists(
        st.floats(allow_nan=False, allow_infinity=False)
        | st.builds(
            lambda count, places: count / 10**places, st.integers(-(10**16), 10**16), st.integers(0, 8)
        )
        | st.integers(-(2**53), 2**53),
        min_size=1,
    )
)
def test_numbers_survive_their_text_exactly(values):
    _, text = encode_row(dict(enumerate(values)), TimeConverter("ms"))
    assert list(map(repr, json.loads(text))) == list(map(repr, values))
