import traceback

import pytest

from iotpool import ServerError, SessionPool
from iotpool.cluster.settings import Settings


@pytest.mark.parametrize(
    ("url", "address", "username", "password", "database", "ssl"),
    [
        ("plant-db", ("plant-db", 6667), "root", "root", None, None),
        ("[::1]:7000", ("::1", 7000), "root", "root", None, None),
        ("iotdb://ann@db:1/", ("db", 1), "ann", "root", None, None),
        ("iotdb://ann:@db", ("db", 6667), "ann", "", None, None),
        ("IOTDBS://ann:p%40ss%25@db:1/Plant", ("db", 1), "ann", "p@ss%", "plant", True),
        ("iotdb://ann:a/b?c#d@e:f@[fe80::1]:2/x", ("fe80::1", 2), "ann", "a/b?c#d@e:f", "x", None),
    ],
)
def test_urls(url, address, username, password, database, ssl):
    parsed = Settings.parse(url)
    assert parsed.addresses == (address,)
    assert (parsed.username, parsed.password) == (username, password)
    assert (parsed.database, parsed.ssl) == (database, ssl)


def test_a_list_of_urls_shares_one_login():
    parsed = Settings.parse(["a:1", "iotdb://ann:secret@b:2/plant", "a:1"])
    assert [str(address) for address in parsed.addresses] == ["a:1", "b:2"]
    assert (parsed.username, parsed.password, parsed.database) == ("ann", "secret", "plant")
    assert "secret" not in repr(parsed) + repr(parsed.login)


@pytest.mark.parametrize(
    "url",
    [
        "http://ann:hunter2@db",
        "iotdb://ann:hunter2",
        "iotdb://ann:hunter2@db:99999",
        "iotdb://ann:hunter2@",
        "iotdb://db/plant?password=hunter2",
        ["iotdb://ann:hunter2@a", "iotdb://ann:other@b"],
        "::1",
        "",
        [],
    ],
)
def test_a_bad_url_is_refused_without_quoting_it(url):
    with pytest.raises(ValueError, match="URL") as caught:
        Settings.parse(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"database": "root.plant"}, "tree-model path"),
        ({"database": ""}, "empty"),
        ({"url": "db/one", "database": "two"}, "different databases"),
        ({"url": "iotdbs://db", "ssl": False}, "contradicts"),
        ({"pool_size": 0}, "pool_size"),
        ({"pool_size": 2, "min_size": 3}, "min_size"),
        ({"fetch_size": 0}, "fetch_size"),
        ({"request_timeout": 0}, "request_timeout"),
        ({"request_timeout": None}, "request_timeout"),
        ({"request_timeout": "5"}, "request_timeout"),
        ({"time_unit": "days"}, "time_unit"),
        ({"retry_timeout": float("nan")}, "retry_timeout"),
        ({"durable": "no"}, "durable must be True or False"),
        ({"checkpoint_interval": 0}, "checkpoint_interval"),
        ({"whole_numbers": "INT32"}, "whole_numbers must be 'DOUBLE' or 'INT64'"),
        ({"zone_id": "Mars/Olympus"}, "unknown time zone"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Settings.parse(**options)


@pytest.mark.parametrize("options", [{"database": 5}, {"ssl": 5}, {"ssl": "missing.pem"}, {"max_idle": "1"}])
def test_a_senseless_option_is_named_before_anything_connects(mock, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}|missing.pem"):
        SessionPool(mock.url, **options)
    assert mock.accepted == 0


def test_a_password_that_cannot_be_sent_is_not_shown(mock):
    with pytest.raises(ValueError, match="password") as caught:
        SessionPool(mock.url, password="hunter\udce9")
    assert "hunter" not in repr(caught.value)


def test_tables_are_refused_on_a_server_that_has_none(mock):
    mock.version = "1.3.4"
    with pytest.raises(ServerError, match="no tables"):
        SessionPool(mock.url, database="plant")


def test_a_misspelt_option_is_refused(mock):
    with pytest.raises(TypeError, match="wait_timout"):
        SessionPool(mock.url, wait_timout=1)
    assert mock.accepted == 0


@pytest.mark.parametrize(("zone", "epoch"), [("MST", "T17:00"), ("EST", "T19:00"), ("ROC", "T08:00")])
def test_zones_that_java_lacks_can_log_in(iotdb_server, zone, epoch):
    with SessionPool(iotdb_server.url, pool_size=1, database="information_schema", zone_id=zone) as pool:
        [(text,)] = pool.query("select cast(cast(0 as timestamp) as string) from databases limit 1")
    assert text.endswith(epoch)
