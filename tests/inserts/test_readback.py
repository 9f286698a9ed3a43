"""What the server holds at a batch's rows."""

from datetime import UTC, date, datetime

import numpy as np
import pytest

from iotpool import AuthError, RowRecord, Tablet
from iotpool.schema import cache
from iotpool.schema.readback import DIFFERENT, NULL, SAME, stored_cells


def read_back(pool, tablet, names=None):
    client = pool.client
    batch = client.to_batch(tablet)
    return batch, stored_cells(client.executor, client.schema, batch, names)


def cells(column):
    return [column.value(row) for row in range(len(column))]


def check_every_type(place):
    columns = {
        "b": [True, None, False, True],
        "i": np.array([1, 2, 3, 4], np.int32),
        "l": [2**60, None, 3, 4],
        "f": np.array([0.1, 0.2, np.nan, 0.4], np.float32),
        "a b": [0.5, 1.5, 2.5, None],
        "s": ["é", "", None, "x"],
        "y": [b"\xff", None, b"", b"z"],
        "d": [date(2024, 2, 29), None, date(1000, 1, 1), None],
        "t": [datetime(2024, 1, 1, tzinfo=UTC), None, None, None],
    }
    tablet = Tablet(place.target, [3, -1, 3, 2], columns, tags={"k": ["a", "b'", "b'", "a"]})
    place.pool.insert_tablet(tablet)
    batch, stored = read_back(place.pool, tablet)
    assert stored.has_row.all()
    for name, column in zip(batch.names, batch.columns, strict=True):
        assert cells(stored.columns[name]) == cells(column)
        assert stored.columns[name].type == column.type


def test_every_type_comes_back_at_its_row(place):
    check_every_type(place)


def test_every_type_comes_back_from_an_old_server(old_place):
    check_every_type(old_place)


def test_missing_rows_series_and_devices(place):
    asked = Tablet(place.target, [1, 2, 1], {"Device": [1.0, 2.0, 3.0], "w": [1.0] * 3}, tags={"k": [*"aab"]})
    _, stored = read_back(place.pool, asked)
    assert not (stored.columns or stored.has_row.any() or stored.exists.any())
    place.pool.insert_tablet(Tablet(place.target, [0, 2], {"Device": [7.0, 8.0]}, tags={"k": "a"}))
    batch, stored = read_back(place.pool, asked)
    assert {name: cells(column) for name, column in stored.columns.items()} == {
        batch.names[0]: [None, 8.0, None]
    }
    assert stored.has_row.tolist() == [False, True, False]
    assert stored.exists.tolist() == [[True, False], [place.is_table, False]]


def test_times_that_are_scattered_over_other_data(place):
    times = np.arange(20_000)
    place.pool.insert_tablet(Tablet(place.target, times, {"v": times * 0.5}, tags={"k": times % 2}))
    some = times[::7]
    _, stored = read_back(place.pool, Tablet(place.target, some, {}, tags={"k": some % 2}), ["v"])
    assert cells(stored.columns["v"]) == (some * 0.5).tolist()


def test_a_table_with_null_tags_rows_of_nulls_and_its_own_time_column(table_pool, table):
    table_pool.execute(f"CREATE TABLE {table} (ts TIMESTAMP TIME, a STRING TAG, b STRING TAG, v DOUBLE)")
    tags = {"a": ["*", None, "*"], "b": [None, None, "y"]}
    table_pool.insert_tablet(Tablet(table, [1, 1, 1], {"v": [1.0, None, 3.0]}, tags=tags))
    _, stored = read_back(
        table_pool, Tablet(table, [1, 1, 1], {"v": [0.0] * 3}, tags={"a": ["*", None, "z"]})
    )
    assert cells(stored.columns["v"]) == [1.0, None, None]
    assert stored.has_row.tolist() == [True, True, False]


def test_a_field_whose_type_differs_between_devices(tree_pool, device):
    for name, kind in {"a": "FLOAT", "b": "DOUBLE", "c": "TEXT"}.items():
        value = "0.1" if kind == "TEXT" else 0.1
        tree_pool.insert_record(f"{device}.{name}", RowRecord(1, {"v": value}, types={"v": kind}))
    batch, stored = read_back(tree_pool, Tablet(device, [1] * 4, {"v": [0.1] * 4}, tags={"k": [*"abcd"]}))
    assert stored.compare("v", batch.columns[0]).tolist() == [SAME, SAME, DIFFERENT, NULL]


def test_a_user_who_may_not_read_is_told(place, user):
    tablet = Tablet(place.target, [1], {"v": [1.0]})
    place.pool.insert_tablet(tablet)
    with place.other_pool(**user) as pool:
        with pytest.raises(AuthError):
            read_back(pool, tablet)
        grant = f"SELECT ON test.{place.target}" if place.is_table else f"READ_DATA ON {place.target}.**"
        place.pool.execute(f"GRANT {grant} TO USER {user['username']}")
        assert read_back(pool, tablet)[1].has_row.all()
        assert not read_back(pool, tablet, ["other"])[1].columns


def test_a_lookup_in_flight_does_not_refill_a_cleared_cache(table_pool, table, monkeypatch):
    schema, describe = table_pool.client.schema, cache.describe_table

    def describe_while_another_thread_clears(*args):
        columns = describe(*args)
        schema.clear()
        return columns

    monkeypatch.setattr(cache, "describe_table", describe_while_another_thread_clears)
    schema.table(table_pool.client.executor, table)
    assert schema.live(table) is None
