import time

import numpy as np
import pytest

from iotpool import AuthError, DataError, PartialCast, PartialWrite, RowRecord, SessionPool, Tablet
from tests.support.servers import fresh_name

WIDE = 2**53 + 1


def test_values_go_into_other_types_where_that_changes_nothing(place):
    place.create(i="INT32", d="DOUBLE", f="FLOAT", n="INT64", t="TEXT")
    for tick in (1, 2):
        record = RowRecord(tick, {"i": 7, "d": 2**53, "f": 0.5, "n": 3.0, "t": "a"}, types={"d": "FLOAT"})
        place.pool.insert_record(place.target, record)
    assert place.read("i", "d", "f", "n", "t") == [(tick, 7, 2.0**53, 0.5, 3, "a") for tick in (1, 2)]


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [("INT32", 7, 7.6), ("INT32", 7, 2**32 + 5), ("DOUBLE", 7, WIDE), ("FLOAT", 7, 1e300)],
)
def test_a_cast_that_would_change_a_value_refuses_only_that_cell(place, kind, good, bad):
    place.create(v=kind, w="INT64")
    with pytest.raises(DataError, match=f"{kind}.*convert") as caught:
        place.pool.insert_tablet(Tablet(place.target, [2, 1], {"v": [good, bad], "w": [2, 1]}))
    assert (caught.value.column, caught.value.row) == ("v", 1)
    with pytest.raises(PartialCast):
        place.pool.insert_record(place.target, RowRecord(3, {"v": bad, "w": 3}))
    assert place.read("v", "w") == [(1, None, 1), (2, good, 2), (3, None, 3)]


def test_a_number_is_not_turned_into_text(place):
    place.create(v="TEXT")
    with pytest.raises(DataError):
        place.pool.insert_record(place.target, RowRecord(1, {"v": 1.5}))
    assert place.read("v") == []


def test_a_row_whose_every_value_is_refused_is_not_stored(place):
    place.create(v="INT32")
    with pytest.raises(PartialCast):
        place.pool.insert_tablet(Tablet(place.target, [5, 4, 3, 2, 1], {"v": [0.5, 4, 0.5, None, 1]}))
    assert place.read("v") == [(1, 1), *[(2, None)] * place.is_table, (4, 4)]


def test_a_tablet_finds_that_its_only_series_has_another_type_now(place):
    for tick in (1, 2):
        place.pool.insert_tablet(Tablet(place.target, [tick], {"v": [0.5]}))
    with place.other_pool() as other:
        place.drop(other)
        place.create(other, v="INT32")
    place.pool.insert_tablet(Tablet(place.target, [3], {"v": [7.0]}))
    assert place.read("v") == [(3, 7)]


def test_integers_and_floats_in_one_call_make_a_double(place):
    place.pool.insert_tablets(
        [Tablet(place.target, [1], {"v": [1]}), Tablet(place.target, [2], {"v": [2.5]})]
    )
    place.pool.insert_records(
        [(place.target, RowRecord(3, {"w": 1})), (place.target, RowRecord(4, {"w": 0.5}))]
    )
    assert place.types("v", "w") == ["DOUBLE", "DOUBLE"]


def test_the_first_type_declared_in_a_call_decides_for_all_of_it(place):
    first = Tablet(place.target, [1], {"v": [1]}, types={"v": "DOUBLE"})
    with pytest.raises(PartialCast):
        place.pool.insert_tablets([first, Tablet(place.target, [2], {"v": [WIDE]}, types={"v": "INT64"})])
    assert place.read("v") == [(1, 1.0)]


@pytest.mark.parametrize(("first", "kind", "then"), [(1, "DOUBLE", 0.5), (0.5, "INT32", 7), (1, "TEXT", "a")])
def test_a_series_that_another_client_made_anew_is_noticed(place, first, kind, then):
    place.pool.insert_record(place.target, RowRecord(1, {"v": first}))
    place.pool.insert_record(place.target, RowRecord(2, {"v": first}))
    with place.other_pool() as other:
        place.drop(other)
        place.create(other, v=kind)
    with pytest.raises(DataError):
        place.pool.insert_record(place.target, RowRecord(3, {"v": WIDE}))
    place.pool.insert_record(place.target, RowRecord(3, {"v": then}))
    assert place.read("v") == [(3, then)]


def test_a_template_decides_types_before_its_device_exists(tree_pool):
    template = fresh_name("template")
    tree_pool.execute(f"CREATE DEVICE TEMPLATE {template} ALIGNED (`a b` TEXT, d DOUBLE)")
    tree_pool.execute("CREATE DATABASE " + (database := f"root.{template}"))
    tree_pool.execute(f"SET DEVICE TEMPLATE {template} TO {database}.site")
    try:
        with pytest.raises(PartialCast) as caught:
            tree_pool.insert_record(f"{database}.site.d", RowRecord(1, {"a b": 5, "d": np.float32(0.5)}))
        assert list(caught.value.failures) == [f"{database}.site.d.`a b`"]
        tree_pool.insert_record(f"{database}.site.d", RowRecord(2, {"d": 0.1}))
        assert [value for _, value in tree_pool.query(f"SELECT d FROM {database}.site.d")] == [0.5, 0.1]
    finally:
        tree_pool.execute(f"DROP DATABASE {database}")
        tree_pool.execute(f"DROP DEVICE TEMPLATE {template}")


def test_a_series_dropped_through_the_pool_is_forgotten(place):
    place.create(v="FLOAT")
    place.pool.insert_record(place.target, RowRecord(1, {"v": 0.1}))
    with place.pool.session() as session:
        place.drop(session)
    place.pool.insert_record(place.target, RowRecord(1, {"v": 0.1}))
    assert place.read("v") == [(1, 0.1)]


@pytest.mark.parametrize("count", [3, 40])
def test_every_failed_series_is_named_and_the_rest_is_stored(tree_pool, device, count):
    for bad in (0, 2):
        tree_pool.execute(f"CREATE TIMESERIES {device}.d{bad}.v BOOLEAN")
    with pytest.raises(PartialWrite) as caught:
        tree_pool.insert_records(
            (f"{device}.d{at}", RowRecord(1, {"v": "on", "n": at})) for at in range(count)
        )
    assert set(caught.value.failures) == {f"{device}.d0.v", f"{device}.d2.v"}
    [counts] = tree_pool.query(f"SELECT count(v), count(n) FROM {device}.* GROUP BY LEVEL = 2")
    assert counts == (count - 2, count)


@pytest.mark.parametrize("count", [1, 20])
def test_a_user_who_may_only_write_gets_the_same_casts(iotdb_server, tree_pool, device, user, count):
    tags = {"k": [f"d{at}" for at in range(count)]}
    tree_pool.insert_tablet(Tablet(device, [1] * count, {"v": [0.5] * count}, tags=tags))
    tree_pool.execute(f"GRANT WRITE_DATA ON {device}.** TO USER {user['username']}")
    with SessionPool(iotdb_server.url, pool_size=1, **user) as pool:
        pool.insert_tablet(Tablet(device, [2] * count, {"v": [2] * count}, tags=tags))
        with pytest.raises(DataError):
            pool.insert_tablet(Tablet(device, [3] * count, {"v": [WIDE] * count}, tags=tags))
    assert list(tree_pool.query(f"SELECT sum(v) FROM {device}.* GROUP BY LEVEL = 2")) == [(2.5 * count,)]


def test_a_user_who_may_see_only_some_series_gets_the_same_casts(iotdb_server, tree_pool, device, user):
    tags, ones = {"k": [f"d{at}" for at in range(20)]}, [1] * 20
    tree_pool.insert_tablet(Tablet(device, ones, {"seen": ones, "v": ["text"] * 20}, tags=tags))
    tree_pool.execute(f"GRANT WRITE_DATA ON {device}.** TO USER {user['username']}")
    seen = ", ".join(f"{device}.{tag}.seen" for tag in tags["k"])
    tree_pool.execute(f"GRANT READ_SCHEMA ON {seen} TO USER {user['username']}")
    with SessionPool(iotdb_server.url, pool_size=1, **user) as pool, pytest.raises(PartialCast):
        pool.insert_tablet(Tablet(device, ones, {"seen": ones, "v": ones}, tags=tags))
    assert {row[2] for row in tree_pool.query(f"SELECT v FROM {device}.* ALIGN BY DEVICE")} == {"text"}


def test_a_forbidden_device_sinks_no_other(iotdb_server, tree_pool, device, user):
    tree_pool.execute(f"GRANT WRITE ON {device}.open.** TO USER {user['username']}")
    with SessionPool(iotdb_server.url, pool_size=1, **user) as pool:
        with pytest.raises(AuthError):
            pool.insert_record(f"{device}.shut", RowRecord(1, {"v": 1}))
        with pytest.raises(PartialWrite) as caught:
            pool.insert_tablet(Tablet(device, [1, 1], {"v": [1, 2]}, tags={"k": ["shut", "open"]}))
    assert (caught.value.code, list(caught.value.failures)) == (803, [f"{device}.shut.v"])
    assert [row[1:] for row in tree_pool.query(f"SELECT v FROM {device}.*")] == [(2,)]


def test_expired_rows_are_reported_and_live_ones_stored(place):
    place.create(v="INT64")
    ttl = "ALTER TABLE {} SET PROPERTIES TTL = 3600000" if place.is_table else "SET TTL TO {} 3600000"
    place.pool.execute(ttl.format(place.target))
    now = int(time.time() * 1000)
    times = np.concatenate([np.arange(20_000), now + np.arange(50)])
    client = place.pool.client
    refusals = client.inserter_on(client.executor).write(
        [client.to_batch(Tablet(place.target, times, {"v": times}))]
    )
    assert sorted(row for refusal in refusals for row in refusal.rows) == list(range(20_000))
    with pytest.raises(PartialWrite) as caught:
        place.pool.insert_record(place.target, RowRecord(1, {"v": 1}))
    assert caught.value.code == 607
    assert len(place.read("v")) == 50
    if not place.is_table:
        place.pool.execute(f"UNSET TTL TO {place.target}")


def test_a_field_that_the_table_has_as_a_tag_is_refused(table_pool, table):
    table_pool.insert_record(table, RowRecord(1, {"v": 1}, tags={"site": "a"}))
    with pytest.raises(DataError, match="as a tag, not as a field"):
        table_pool.insert_record(table, RowRecord(2, {"v": 1, "site": "a"}))
    assert list(table_pool.query(f"SELECT count(*) FROM {table}")) == [(1,)]


def test_attributes_beside_nothing_but_nulls_are_stored_or_refused(table_pool, table):
    def label(pump):
        return RowRecord(1, {"unknown": None}, tags={"pump": pump}, attributes={"make": "x"})

    with pytest.raises(DataError, match="need a table with a field"):
        table_pool.insert_record(table, label("a"))
    table_pool.insert_records([(table, label("b")), (table, RowRecord(1, {"v": 1}, tags={"pump": "c"}))])
    table_pool.insert_record(table, label("d"))
    table_pool.insert_tablet(Tablet(table, [1], {}, tags={"pump": "e"}, attributes={"make": "x"}))
    rows = table_pool.query(f"SELECT pump, make, v FROM {table} ORDER BY pump")
    assert list(rows) == [("b", "x", None), ("c", None, 1), ("d", "x", None), ("e", "x", None)]


@pytest.mark.parametrize(
    "record", [RowRecord(1, ["v"]), RowRecord(1, None), RowRecord(1, {"v": 1}, tags="v")]
)
def test_a_malformed_record_for_known_series_is_explained(place, record):
    for _ in range(2):
        place.pool.insert_record(place.target, RowRecord(1, {"v": 1}))
    with pytest.raises(TypeError, match="must map names to values"):
        place.pool.insert_record(place.target, record)


def test_a_tablet_of_unnamed_columns_is_explained(tree_pool, device):
    with pytest.raises(TypeError, match="columns must be a mapping"):
        tree_pool.insert_tablet(Tablet(device, [1], [[1.5]]))


def test_a_table_name_whose_rows_an_old_server_would_lose_is_refused(old_server, table_pool, table):
    record = RowRecord(1, {"v": 1})
    with SessionPool(old_server.url, database="test") as pool, pytest.raises(DataError, match="lose"):
        pool.insert_record(f"{table}-b", record)
    table_pool.insert_record(f"{table}-b", record)
    assert list(table_pool.query(f'SELECT v FROM "{table}-b"')) == [(1,)]


@pytest.mark.parametrize("server", ["iotdb_server", "old_server"])
def test_an_existing_device_decides_its_alignment(request, server, device):
    with SessionPool(request.getfixturevalue(server).url, pool_size=1) as pool:
        pool.insert_record(f"{device}.a", RowRecord(1, {"v": 1}, aligned=False))
        pool.insert_record(f"{device}.b", RowRecord(1, {"v": 1}))
        for tick in (2, 3):
            pool.insert_tablet(Tablet(device, [tick] * 2, {"v": [tick] * 2}, tags={"k": ["a", "b"]}))
        assert [row[1:] for row in pool.query(f"SELECT v FROM {device}.*")] == [(1, 1), (2, 2), (3, 3)]
        aligned = {row[0][-1]: row[1] for row in pool.query(f"SHOW DEVICES {device}.*")}
    assert aligned == {"a": "false", "b": "true"}
