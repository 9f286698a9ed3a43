"""What a message becomes. These need no broker and no server."""

import json
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from iotpool import DataError
from iotpool.collector import Limits, Subscription
from iotpool.collector.decoder import Decoder
from iotpool.collector.devices import Devices

NOON = 1_714_564_800
NOON_NS = NOON * 10**9


def decode(*payloads, pattern="farm/{turbine}/+", topic="farm/t1/data", table=False, limits=None, **options):
    """A payload is bytes, a value to send as JSON, or a pair of a topic and one of those."""
    retained, limits = options.pop("retained", False), limits or Limits()
    subscription = Subscription(pattern, options.pop("target", "t" if table else "root.farm"), **options)
    rows, rejects = [], []
    decoder = Decoder([subscription], Devices(None, limits, table=table), limits, rows.append, rejects.append)
    for each in payloads:
        own_topic, payload = each if isinstance(each, tuple) else (topic, each)
        decoder.decode(
            own_topic, payload if isinstance(payload, bytes) else json.dumps(payload).encode(), retained
        )
    return SimpleNamespace(
        devices=[(row[0].target, row[0].tags) if table else row[0].target for row in rows],
        times=[row[1] for row in rows],
        fields=[row[2] for row in rows],
        rejects=rejects,
        reasons=" | ".join(reject.reason for reject in rejects),
        skipped=decoder.skipped,
    )


def test_nested_keys_are_flattened_and_missing_values_left_out():
    result = decode({"ts": NOON, "gps": {"lat": 1.5}, "axes": [1, 2], "a": None, "b": "n/a", "mode": "run"})
    assert result.fields == [{"gps.lat": 1.5, "axes.0": 1, "axes.1": 2, "mode": "run"}]
    assert (result.devices, result.times, result.rejects) == (["root.farm.t1"], [NOON_NS], [])


@pytest.mark.parametrize(
    ("members", "options", "after_noon"),
    [
        ({"time": "2024-05-01T14:00:00.25+02:00"}, {}, 250_000_000),
        ({"Timestamp": NOON * 1000 + 1}, {}, 1_000_000),
        ({"ts": NOON * 10**6 + 1}, {}, 1000),
        ({"ts": NOON_NS + 1}, {}, 1),
        ({"ts": NOON + 0.123}, {}, 123_000_000),
        ({"ts": str(NOON)}, {}, 0),
        ({"ts": 5}, {"time_unit": "s"}, 5 * 10**9 - NOON_NS),
        ({"time": "2024-05-01 14:00:00"}, {"zone": "Europe/Berlin"}, 0),
        ({"time": "01/05/2024 12:00"}, {"time_format": "day-first", "zone": "UTC"}, 0),
        ({"meta": {"at": NOON}}, {"time": "meta.at"}, 0),
        ({"day": "2024-05-01", "clock": "12:00"}, {"time": ["day", "clock"], "zone": "UTC"}, 0),
        ({"when": NOON}, {"rename": {"when": "time"}}, 0),
    ],
)
def test_times(members, options, after_noon):
    result = decode(members | {"v": 1}, **options)
    assert (result.times, result.fields) == ([NOON_NS + after_noon], [{"v": 1}])


@pytest.mark.parametrize("stamp", [12345, "soon", True, "01/05/2024 12:00", 10**30, float("inf"), "\ud800"])
def test_a_time_that_cannot_be_read_is_not_replaced_by_the_arrival(stamp):
    result = decode({"ts": stamp, "v": 1})
    assert (result.fields, len(result.rejects)) == ([], 1)
    assert json.loads(result.rejects[0].payload)["v"] == 1


def test_times_of_arrival_never_repeat_in_a_series():
    began = time.time_ns()
    result = decode(*[{"v": number} for number in range(500)], [{"v": 1}, {"v": 2}])
    assert len({each // 10**6 for each in result.times}) == 502
    assert result.times == sorted(result.times) and result.times[0] >= began - 10**6


def test_many_fields_of_one_device_do_not_push_its_time_ahead():
    result = decode(*[(f"farm/t1/f{number}", 1) for number in range(900)])
    assert len(result.times) == 900 and max(result.times) <= time.time_ns()


def test_a_retained_message_is_stored_only_under_its_own_time():
    result = decode({"v": 1}, {"ts": NOON, "v": 2}, ("farm/t1/rpm", 3), retained=True)
    assert (result.fields, result.skipped) == ([{"v": 2}], 2)


def test_collectors_that_share_a_feed_do_not_invent_times_unasked():
    assert "--time arrival" in decode({"v": 1}, pattern="$share/g/farm/#").reasons
    assert decode({"v": 1}, pattern="$share/g/farm/#", time="arrival").fields == [{"v": 1}]


@pytest.mark.parametrize(
    ("payload", "value"),
    [(b"20.5\n", 20.5), (b"-3", -3), (b"1e3", 1000.0), (b"TRUE", True), (b"007", "007"), (b'"1.10"', "1.10")],
)
def test_bare_values(payload, value):
    (fields,) = decode(("farm/t1/rpm", payload)).fields
    assert fields == {"rpm": value} and type(fields["rpm"]) is type(value)


def test_the_field_in_a_topic_names_values_and_objects():
    payloads = b"a=b", {"value": 1, "quality": 192}, [4, 5]
    result = decode(*payloads, pattern="{field}/{turbine}", topic="rpm/t1")
    assert result.fields == [{"rpm": "a=b"}, {"rpm": 1, "rpm.quality": 192}, {"rpm.0": 4, "rpm.1": 5}]


def test_a_word_among_json_is_garbage_and_not_a_field():
    result = decode({"v": 1}, b"hello", ("farm/t1/state", b"hello"))
    assert (result.fields, result.rejects[0].payload) == ([{"v": 1}, {"state": "hello"}], b"hello")


def test_text_is_read_by_what_its_series_holds():
    first = {"v": 1, "version": "1.10", "alarm": "high", "typed": "2.50"}
    second = {"v": "2.5", "version": "2", "alarm": "none", "typed": "NA"}
    assert decode(first, second, types={"typed": "DOUBLE"}).fields == [
        first | {"typed": 2.5},
        {"v": 2.5, "version": "2", "alarm": "none"},
    ]


def test_a_number_corrects_a_guess_made_while_the_server_was_away(monkeypatch):
    def unanswered(*_):
        raise TimeoutError

    monkeypatch.setattr(Devices, "existing_type", unanswered)
    result = decode({"v": "broken"}, {"v": "none"}, {"v": 1}, {"v": "n/a"}, {"v": "2"})
    assert result.fields == [{"v": "broken"}, {"v": "none"}, {"v": 1}, {"v": 2}]


def test_options_for_names_and_nulls():
    members = {"id": 7, "T": 20, "debug": {"a": 1}, "p": -999.0, "q": "MM", "on": False}
    options = {"tags": "id", "tag": {"site": "n-1"}, "rename": {"T": "temp"}, "null": ["-999", "MM", "0"]}
    result = decode(members, exclude="debug", **options)
    assert (result.devices, result.fields) == (["root.farm.`n-1`.t1.`7`"], [{"temp": 20, "on": False}])
    result = decode(members, table=True, **options)
    assert result.devices == [("t", {"site": "n-1", "turbine": "t1", "id": "7"})]


def test_a_payload_may_repeat_the_tag_of_its_topic():
    result = decode({"v": 1}, {"Turbine": "t1", "v": 2}, {"turbine": "t2", "v": 3}, table=True)
    assert result.fields == [{"v": 1}, {"v": 2}] and "--exclude" in result.reasons


def test_line_protocol():
    payload = f'kiln,z=b,a=x\\ y temp=1,note="NA" {NOON}\nkiln temp=\nfan on=t {NOON_NS}'.encode()
    result = decode(payload)
    assert result.devices == ["root.farm.kiln.t1.`x y`.b", "root.farm.fan.t1"]
    assert (result.times, result.fields) == ([NOON_NS] * 2, [{"temp": 1.0, "note": "NA"}, {"on": True}])
    assert [reject.payload for reject in result.rejects] == [b"kiln temp="]
    assert decode(payload, table=True, target=None).devices[1] == ("fan", {"turbine": "t1"})


def test_readings_inside_an_object_are_rows():
    result = decode({"id": "a", "readings": [{"ts": NOON, "v": 1}, {"ts": NOON + 1, "v": 2}]}, tags="id")
    assert (result.times, result.fields) == ([NOON_NS, NOON_NS + 10**9], [{"v": 1}, {"v": 2}])
    assert result.devices == ["root.farm.t1.a"] * 2


def test_a_bad_item_does_not_take_its_list_with_it():
    result = decode([{"ts": NOON, "v": 1}, 5, {"ts": "x", "v": 2}, {"ts": NOON + 1, "v": 3}])
    assert result.fields == [{"v": 1}, {"v": 3}]
    assert [json.loads(reject.payload) for reject in result.rejects] == [5, {"ts": "x", "v": 2}]


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b'{"v": 1', "not valid JSON"),
        (b'{"v": 1, "v": 2}', "a key is repeated"),
        (b'{"a": {"v": 1, "v": 2}}', "a key is repeated"),
        (b'{"v": 1e999}', "too large"),
        ({"a.b": 1, "a": {"b": 2}}, "a key is repeated"),
        (b"[" * 17 + b"]" * 17, "nested deeper"),
        (b"[" * 100_000, "nested deeper"),
        (b"1" * (2**20 + 1), "--max-message-size"),
        ({f"k{number}": 1 for number in range(5000)}, "--max-fields"),
        ({"k" * 100_000: [1] * 50_000}, "longer than"),
        ({"k" * 1001: 1}, "longer than"),
        ({f"k{number}": 1 for number in range(20_000)} | {"all": [{"ts": 1}] * 20_000}, "repeat"),
        (("farm/t1/" + "x" * 1000, 1), "longer than"),
        (b"\xff\xfe\x00", "UTF-8"),
        (b"\x01\x02", "binary"),
        (b"a=1\nb=2", "not line protocol"),
        (("other/topic", 1), "fits no --topic"),
        (("farm/root/data", 1), "reserved"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_garbage(payload, reason):
    result = decode(payload)
    assert not result.fields and reason in result.reasons


def test_large_integers_and_nan_arrive_unchanged():
    assert decode({"v": 2**70 + 1}).fields == [{"v": 2**70 + 1}]
    assert decode({"v": float("nan"), "w": 1}).fields[0]["w"] == 1


@pytest.mark.parametrize("table", [False, True])
def test_a_key_that_holds_a_time_meets_the_limit_and_the_rest_goes_on(table):
    result = decode(*[{"v": n, f"at_{NOON + n}": 1} for n in range(6)], limits=Limits(fields=3), table=table)
    assert [fields["v"] for fields in result.fields] == list(range(6))
    assert [list(reject.fields) for reject in result.rejects] == [[f"at_{NOON + n}"] for n in range(2, 6)]
    assert "--max-fields" in result.reasons


@pytest.mark.parametrize("limit", ["devices", "series"])
def test_a_topic_that_holds_an_id_meets_the_limit(limit):
    result = decode(*[(f"farm/t{n}/v", n) for n in (1, 2, 3, 1)], limits=Limits(**{limit: 2}))
    assert result.fields == [{"v": 1}, {"v": 2}, {"v": 1}] and f"--max-{limit}" in result.reasons


def test_a_target_must_fit_the_model():
    with pytest.raises(DataError, match="needs --database"):
        Subscription("a", "readings").check_target(table=False)


KEYS = st.sampled_from(["ts", "time", "id", "v", "V", "", "a.b", "\ud800", "root"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | KEYS | st.just(NOON)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner))


@given(VALUES | st.binary(), st.booleans(), st.sampled_from([(), "id"]))
def test_every_message_is_a_row_or_a_reject_or_counted_as_skipped(payload, table, tags):
    result = decode(payload, table=table, tags=tags)
    assert result.fields or result.rejects or result.skipped
    assert "itself failed" not in result.reasons
