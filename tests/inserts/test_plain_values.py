"""Values as real feeds send them: whole numbers, times as text or through floats, and text as bytes."""

import asyncio
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from iotpool import AsyncSessionPool, DataError, PartialCast, RowRecord, Tablet, device_path
from iotpool.data.names import table_name
from iotpool.data.time import TimeConverter
from iotpool.schema.readback import DIFFERENT, SAME, stored_cells

NOON = 1_740_830_400_000  # 2025-03-01T12:00Z


def by_record(place, pool, time, value):
    pool.insert_record(place.target, RowRecord(time, {"v": value}))


def by_records(place, pool, time, value):
    pool.insert_records([(place.target, RowRecord(time, {"v": value}))])


def by_writer(place, pool, time, value):
    with pool.writer() as writer:
        writer.write(place.target, time, {"v": value})


def by_appender(place, pool, time, value):
    with pool.writer() as writer:
        writer.appender(place.target, ["v"])(time, [value])


def by_await(place, pool, time, value):
    whole_numbers = pool.client.executor.settings.whole_numbers

    async def insert():
        options = {"database": place.database, "whole_numbers": whole_numbers}
        async with AsyncSessionPool(place.url, pool_size=1, **options) as awaited:
            await awaited.insert_record(place.target, RowRecord(time, {"v": value}))

    asyncio.run(insert())


@pytest.mark.parametrize("write", [by_record, by_records, by_writer, by_appender, by_await])
@pytest.mark.parametrize(("whole_numbers", "second"), [("DOUBLE", 20.5), ("INT64", 21)])
def test_a_feed_may_start_with_a_whole_number(place, write, whole_numbers, second):
    with place.other_pool(whole_numbers=whole_numbers, durable=False) as pool:
        write(place, pool, 1, 20)
        write(place, pool, "1970-01-01T00:00:00.002Z", second)
    assert place.types("v") == [whole_numbers]
    assert place.read("v") == [(1, 20), (2, second)]


def test_integers_stay_integers_where_they_are_typed_declared_huge_or_all_in_sight(place):
    fields = {"edge": -(2**53), "huge": 2**53 + 1, "typed": np.int64(1), "declared": 1, "flag": True}
    place.pool.insert_record(place.target, RowRecord(1, fields, types={"declared": "INT32"}))
    place.pool.insert_tablet(Tablet(place.target, [1], {"listed": [1]}))
    assert place.types(*fields, "listed") == ["DOUBLE", "INT64", "INT64", "INT32", "BOOLEAN", "INT64"]
    assert place.read("edge", "huge") == [(1, -(2**53), 2**53 + 1)]


def test_a_huge_number_decides_only_for_its_own_device(tree_pool, device):
    rows = [("a", 1, 5), ("a", 2, 2**60), ("b", 1, 5)]
    tree_pool.insert_records((f"{device}.{name}", RowRecord(time, {"v": v})) for name, time, v in rows)
    types = {row[0]: row[3] for row in tree_pool.query(f"SHOW TIMESERIES {device}.**")}
    assert types == {f"{device}.a.v": "INT64", f"{device}.b.v": "DOUBLE"}


@pytest.mark.parametrize(
    ("kind", "value", "wider"),
    [("INT64", 20.5, "DOUBLE"), ("INT32", 2**40, "INT64"), ("FLOAT", 1e300, "DOUBLE")],
)
def test_the_error_gives_a_statement_that_widens_the_series(place, kind, value, wider):
    place.pool.insert_record(place.target, RowRecord(1, {"a b": 20}, types={"a b": kind}))
    with pytest.raises(PartialCast, match=f"SET DATA TYPE {wider}$") as caught:
        place.pool.insert_record(place.target, RowRecord(2, {"a b": value}))
    with place.other_pool(durable=False) as administrator:
        administrator.execute(str(caught.value).partition("with: ")[2])
    place.pool.insert_record(place.target, RowRecord(2, {"a b": value}))
    assert place.read("a b") == [(1, 20), (2, value)]


def test_a_server_that_cannot_widen_gets_no_such_advice(old_place):
    old_place.create(v="INT64")
    with pytest.raises(PartialCast, match="another series"):
        old_place.pool.insert_record(old_place.target, RowRecord(1, {"v": 20.5}))


def test_an_error_quotes_the_value_of_the_row_that_it_names(place):
    place.create(v="INT64")
    values = [1, 2.5, 3, 4.5]
    records = [(place.target, RowRecord(9 - row, {"v": value})) for row, value in enumerate(values)]
    tablets = [Tablet(place.target, [row], {"w": [1], "v": [value]}) for row, value in enumerate([1, 2.5])]
    tablets.append(Tablet(place.target, [5], {"v": [4.5]}))
    with pytest.raises(PartialCast, match=r"row 1: .* 2\.5 "):
        place.pool.insert_records(records)
    with pytest.raises(PartialCast, match=r"row 0: .* 2\.5 "):
        place.pool.insert_tablets(tablets)


def test_utf8_bytes_fit_a_text_series(place):
    place.create(v="TEXT")
    with pytest.raises(PartialCast) as caught:
        place.pool.insert_tablet(Tablet(place.target, [1, 2], {"v": ["é".encode(), b"\xe9"]}))
    assert caught.value.row == 1
    place.pool.insert_record(place.target, RowRecord(3, {"v": b"on"}))
    with pytest.raises(PartialCast):
        place.pool.insert_record(place.target, RowRecord(4, {"v": b"\xff"}))
    assert place.read("v") == [(1, "é"), (3, "on")]


def test_times_that_passed_through_floats_land_where_they_were_meant(place):
    ticks = NOON + np.arange(1000)
    times = pd.to_datetime(ticks / 1000, unit="s").as_unit("ns") - pd.Timedelta(90, "ns")
    place.pool.insert_tablet(Tablet(place.target, times.tz_localize("UTC"), {"v": ticks}))
    assert place.read("v") == list(zip(ticks.tolist(), ticks.tolist(), strict=True))


@pytest.mark.parametrize(
    ("time", "unit", "precision", "tick"),
    [
        (pd.Timestamp(122_999_500, tz="UTC"), None, "ms", 123),
        (pd.Timestamp(122_999_499, tz="UTC"), None, "ms", 122),
        (np.datetime64(-1, "ns"), None, "ms", 0),
        (1_999_999_600, "ns", "us", 2_000_000),
        (1_999_999_600, "ns", "ns", 1_999_999_600),
        (1_740_830_400.1229997, "s", "ms", NOON + 123),
        (NOON + 0.9998, "ms", "ms", NOON + 1),
        (NOON + 0.9, "ms", "ms", NOON),
        ("2025-03-01T12:00:00Z", None, "ms", NOON),
        ("2025-03-01 13:00", None, "ms", NOON),
        ("2025-03-01 07:00:00,5 -0500", None, "ms", NOON + 500),
        ("20250301T120000Z", None, "ms", NOON),
        ("2025-03-01", None, "ms", NOON - 13 * 3_600_000),
        ("2025-03-01T12:00:00.123456789+00:00", None, "ns", NOON * 10**6 + 123_456_789),
    ],
)
def test_the_tick_of_a_time(time, unit, precision, tick):
    zone = "UTC" if isinstance(time, np.datetime64) else "Europe/Berlin"
    assert TimeConverter(precision, zone, unit).tick(time) == tick


@pytest.mark.parametrize("text", ["20250301", "1740830400000", "2025-03-01+02:00", "2025-02-30", "1/3/2025"])
def test_text_that_is_not_iso_8601_is_no_time(text):
    with pytest.raises(DataError, match="is not a time"):
        TimeConverter("ms", "UTC").tick(text)


def test_iso_text_is_a_time_in_a_column_and_beside_the_time_in_a_statement(place):
    pool, early, late = place.pool, "2025-03-01T12:00:00Z", "2025-03-01T13:00:01+01:00"
    pool.insert_tablet(Tablet(place.target, pd.Series([early], dtype="string[pyarrow]"), {"v": [late]}))
    pool.execute(f"INSERT INTO {place.target}(time, v) VALUES (?, ?)", [late, early])
    assert place.read("v") == [(NOON, late), (NOON + 1000, early)]
    for test, params in [
        ("time < ?", [late]),
        ("? > time AND v = ?", [late, late]),
        ("time BETWEEN ? AND ?", [early, early]),
        ("time IN ?", [[early]]),
    ]:
        rows = pool.query(place.select("v", where=f"WHERE {test}"), params)
        assert list(rows) == [(datetime(2025, 3, 1, 12, tzinfo=UTC), late)]


def test_a_target_that_names_a_database_is_refused(table_pool, table):
    with pytest.raises(DataError, match=f"give 'db2' as the database and '{table}' as the target"):
        table_pool.insert_record(f"db2.{table}", RowRecord(1, {"v": 1}))
    table_pool.insert_record(f'"db2.{table}"', RowRecord(1, {"v": 1}))
    assert list(table_pool.query(f'SELECT v FROM "db2.{table}"')) == [(1,)]
    assert [table_name(target) for target in ('"a.""b"', '"root.a"', "c")] == ['a."b', "root.a", "c"]


def test_device_path_quotes_each_name(tree_pool, device):
    path = device_path(device, "a.b", 7, "x`y", "plain")
    assert path == f"{device}.`a.b`.`7`.`x``y`.plain"
    tree_pool.insert_record(path, RowRecord(1, {"v": 1}))
    assert [row[0] for row in tree_pool.query(f"SHOW DEVICES {device}.**")] == [path]
    assert (device_path("root", "a", 1), device_path("root", "a", True)) == ("root.a.`1`", "root.a.true")


@pytest.mark.parametrize("encoding", ["RLE", "TS_2DIFF"])
def test_an_encoding_that_keeps_two_decimals_counts_as_declared_rounding(tree_pool, device, encoding):
    tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(v DOUBLE ENCODING={encoding}, exact DOUBLE)")
    tree_pool.insert_tablet(Tablet(device, [1, 2], {"v": [0.004, 1.236], "exact": [0.0, 1.24]}))
    tree_pool.execute("FLUSH root.test")
    assert [row[1] for row in tree_pool.query(f"SELECT v FROM {device}")] == [0.0, 1.24]
    client = tree_pool.client
    batch = client.to_batch(Tablet(device, [1, 2], {"v": [0.004, 1.236], "exact": [0.004, 1.24]}))
    stored = stored_cells(client.executor, client.schema, batch)
    assert list(map(list, map(stored.compare, batch.names, batch.columns))) == [[SAME] * 2, [DIFFERENT, SAME]]
