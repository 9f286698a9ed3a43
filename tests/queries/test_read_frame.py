import asyncio
import datetime as dt

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from iotpool import AsyncSessionPool, DataError, SessionPool, Tablet

START = dt.datetime(2024, 5, 1, tzinfo=dt.UTC)
TAGS = ["site", "unit"]
SITES = ["it's", "a.b`", "7"]


@pytest.fixture
def written(place):
    frame = pd.DataFrame(
        {
            "time": pd.Series([START + dt.timedelta(hours=hour) for hour in (0, 1, 2)] * 3).dt.as_unit("ms"),
            "site": [site for site in SITES for _ in range(3)],
            "unit": "u 1",
            "count": pd.array([1, None, 2**53 + 1] * 3, "Int64"),
            "oil temp": [20.5, 21.0, None] * 3,
        }
    )
    place.pool.write_frame(frame, place.name, tags=TAGS)
    return frame


def ordered(frame):
    return frame.sort_values([*TAGS, "time"], ignore_index=True)


def test_a_frame_comes_back_as_it_was_written(place, written):
    pd.testing.assert_frame_equal(ordered(place.pool.read_frame(place.name, tags=TAGS)), ordered(written))


@pytest.mark.parametrize("into", ["pandas", "polars", "arrow"])
def test_what_is_read_can_be_written_elsewhere(place, written, into):
    frame = place.pool.read_frame(place.name, tags=TAGS, into=into)
    assert isinstance(frame, {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table}[into])
    place.pool.write_frame(frame, place.name + "_2", tags=TAGS)
    again = place.pool.read_frame(place.name + "_2", tags=TAGS)
    pd.testing.assert_frame_equal(ordered(again), ordered(written))


@pytest.mark.parametrize("sessions", [1, 2])
def test_fields_times_and_tags_are_chosen_without_sql(place, written, sessions):
    pool = place.open(pool_size=sessions)

    def read(**options):
        return pool.read_frame(place.name, tags=TAGS, into="arrow", **options)

    hour = START + dt.timedelta(hours=1)
    assert read(fields="oil temp", start=START, end=hour, where={"site": "it's"}).to_pylist() == [
        {"time": START, "site": "it's", "unit": "u 1", "oil temp": 20.5}
    ]
    assert read(fields=["oil temp", "count"]).column_names == ["time", *TAGS, "oil temp", "count"]
    assert set(read(where={"site": [7, "a.b`", "nowhere"]})["site"].to_pylist()) == {"7", "a.b`"}
    assert read(where={"site": ["7", *map(str, range(100, 200))], "unit": "u 1"}).num_rows == 3
    for nothing in {"site": "*"}, {"site": "' or ''='"}, {"site": []}, {"site": None}, {"unit": "time"}:
        assert read(where=nothing) == read().slice(0, 0)
    assert read(start=hour, end=hour) == read().slice(0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": ["temp"]}, "'temp'.*choose among.*'oil temp'"),
        ({"where": {"plant": "x"}}, "'plant'.*choose among: 'site', 'unit'"),
        ({"into": "excel"}, "into must be"),
    ],
)
def test_a_wrong_name_is_refused(place, written, options, message):
    with pytest.raises(ValueError, match=message):
        place.pool.read_frame(place.name, tags=TAGS, **options)


def test_a_missing_target_is_refused(place):
    with pytest.raises(DataError, match="there is no"):
        place.pool.read_frame(place.name)


def test_a_borrowed_session_and_an_awaited_pool_read_alike(place, written):
    async def awaited():
        async with AsyncSessionPool(place.url, database="test" if place.is_table else None) as pool:
            return await pool.read_frame(place.name, tags=TAGS)

    with place.pool.session() as session:
        for frame in session.read_frame(place.name, tags=TAGS), asyncio.run(awaited()):
            pd.testing.assert_frame_equal(ordered(frame), ordered(written))


def test_a_field_of_several_types_keeps_every_value(tree_pool, device):
    tree_pool.insert_tablets(
        [
            Tablet(
                f"{device}.a",
                [1],
                {"n": [1], "x": [2], "big": [2**53 + 1], "s": [True]},
                types={"n": "INT32"},
            ),
            Tablet(
                f"{device}.b", [1], {"n": [2**40], "x": [2.5], "big": [0.5], "s": ["on"], "Device": [1.0]}
            ),
        ]
    )
    frame = tree_pool.read_frame(device, tags="pump").sort_values("pump")
    assert frame.dtypes[["n", "x"]].tolist() == ["Int64", "float64"]
    assert frame[["n", "x", "big", "s"]].to_dict("list") == {
        "n": [1, 2**40],
        "x": [2.0, 2.5],
        "big": [2**53 + 1, 0.5],
        "s": [True, "on"],
    }
    for into in "arrow", "polars":
        read = tree_pool.read_frame(device, tags="pump", into=into)
        rows = sorted(read.to_pylist() if into == "arrow" else read.to_dicts(), key=lambda row: row["pump"])
        assert [(row["big"], row["s"], row["Device"]) for row in rows] == [
            (2**53 + 1, True, None),
            (0.5, "on", 1.0),
        ]
        with pytest.raises(DataError, match="no type for"):
            tree_pool.write_frame(read, f"{device}_2", tags="pump")


def test_an_alias_does_not_pass_for_another_devices_field(tree_pool, device):
    tree_pool.execute(f"create timeseries {device}.a.s1(temp) DOUBLE")
    tree_pool.insert_tablets(
        [Tablet(f"{device}.a", [1], {"s1": [1.5]}), Tablet(f"{device}.b", [1], {"temp": [2.5]})]
    )
    table = tree_pool.read_frame(device, tags="pump", into="arrow").sort_by("pump")
    assert table.select(["s1", "temp"]).to_pydict() == {"s1": [1.5, None], "temp": [None, 2.5]}


def test_a_tables_time_column_is_called_time_and_its_tags_need_no_naming(table_pool, table):
    table_pool.execute(
        f"create table {table}(k string tag, ts timestamp time, m string attribute, v int32 field)"
    )
    table_pool.execute(f"insert into {table}(k, ts, m, v) values (null, 0, 'x', 1), ('a', 0, 'y', 2)")
    frame = table_pool.read_frame(table.upper(), where={"K": None})
    assert (list(frame.columns), frame["v"].tolist()) == (["time", "k", "m", "v"], [1])
    assert frame.attrs == {"iotpool.roles": {"k": "tag", "m": "attribute"}}


def test_a_querys_result_marks_its_tags_and_attributes(table_pool, table):
    table_pool.insert_tablet(Tablet(table, [1], {"note": ["n"]}, tags={"k": "a"}, attributes={"m": "x"}))
    for source in table, f'"test"."{table}"', f"(select * from {table})":
        frame = table_pool.query(f"select * from {source}").to_pandas()
        assert frame.attrs == {"iotpool.roles": {"k": "tag", "m": "attribute"}}
    schema = table_pool.query(f"with t as (select * from {table}) select k, note from t").schema
    assert [field.metadata for field in schema] == [{b"iotpool.role": b"tag"}, None]


@pytest.mark.parametrize("zone", ["Europe/Rome", "+08:00", "+05:30"])
def test_a_result_becomes_a_polars_frame(iotdb_server, device, zone):
    with SessionPool(iotdb_server.url, zone_id=zone, pool_size=1) as pool:
        pool.insert_tablet(Tablet(device, [START], {"a": [1.5]}))
        assert pool.query(f"select a from {device}").to_polars().rows() == [(START, 1.5)]
        with pytest.raises(DataError, match="rename one"):
            pool.query(f"select a, a from {device}").to_polars()
