import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest

from iotpool import DataError, SessionPool
from iotpool.frame.inputs import as_frame
from iotpool.frame.roles import Layout
from iotpool.frame.to_batch import Converter
from tests.support.frames import stored_cells

TIMES = pd.to_datetime([1, 2], unit="ms", utc=True)


def fleet():
    return pd.DataFrame(
        {"at": TIMES[[1, 0, 0, 1]], "site": ["a", "a", "b.1", "a"], "unit": [1, 1, 1, 2], "v": [1.0, 2, 3, 4]}
    )


FLEET = {(("a", "1"), 2, "v"): 1, (("a", "1"), 1, "v"): 2, (("b.1", "1"), 1, "v"): 3, (("a", "2"), 2, "v"): 4}


@pytest.mark.parametrize("index", [None, ["at"], ["site", "at", "unit"], ["unit"]])
def test_tags_are_columns_or_levels_of_the_index(place, index):
    report = place.pool.write_frame(
        fleet().set_index(index) if index else fleet(), place.target, tags=["site", "unit"]
    )
    assert stored_cells(place, ["site", "unit"]) == FLEET
    assert (report.rows, report.points, report.method) == (4, 4, "tablets")


def inputs(folder):
    import duckdb

    table = pa.table(fleet())
    pyarrow.parquet.write_table(table, folder / "rows.parquet", row_group_size=1)
    connection = duckdb.connect()
    connection.register("rows", table)

    def refilled():
        frame = fleet()[:1].copy()
        for row in range(4):
            frame.iloc[0] = fleet().iloc[row]
            yield frame

    return {
        "batch": table.to_batches()[0],
        "reader": table.to_reader(1),
        "unnamed_index": pa.table(fleet().set_axis([7, 3, 9, 1])),
        "polars": pl.from_arrow(table),
        "lazy": pl.from_arrow(table).lazy(),
        "relation": duckdb.from_arrow(table),
        "cursor": connection.execute("FROM rows"),
        "parquet": pyarrow.parquet.ParquetFile(folder / "rows.parquet"),
        "dataset": pyarrow.dataset.dataset(folder),
        "generator": refilled(),
    }


@pytest.mark.filterwarnings("ignore:Arrow output on a DB-API")
def test_every_kind_of_input(place, tmp_path):
    base = place.target
    for name, given in inputs(tmp_path).items():
        place.target = f"{base}_{name}"
        assert place.pool.write_frame(given, place.target, tags=["site", "unit"]).rows == 4
        assert stored_cells(place, ["site", "unit"]) == FLEET, name


@pytest.mark.parametrize(
    "given",
    [None, "rows.csv", {"v": [1]}, np.ones((2, 2)), [1, 2], pl.Series([1])],
    ids=lambda given: type(given).__name__,
)
def test_what_is_no_frame_is_refused(tree_pool, device, given):
    with pytest.raises(TypeError, match=r"need a pandas or Polars frame|not a stream of Arrow tables"):
        tree_pool.write_frame(given, device)


def test_a_named_series_is_a_frame(place):
    place.pool.write_frame(pd.Series([5, 6], TIMES, name="v"), place.target)
    assert place.read("v") == [(1, 5), (2, 6)]


def test_an_empty_frame_stores_nothing(tree_pool, device):
    for frame in (pd.DataFrame(), fleet()[:0], pa.table(fleet())[:0].to_reader(), iter([pd.DataFrame()])):
        report = tree_pool.write_frame(frame, device)
        assert (report.rows, report.points) == (0, 0)
    assert not list(tree_pool.query(f"SHOW TIMESERIES {device}.**"))


@pytest.mark.parametrize(
    ("columns", "options", "problem"),
    [
        ({"v": [1, 2]}, {}, "no time index"),
        ({"start": TIMES, "end": TIMES}, {}, "could be the time"),
        ({"ts": [1, 2], "serviced": TIMES}, {}, "could be the time"),
        ({"at": TIMES, "v": 1}, {"time": "when"}, "no such column"),
        ({"at": TIMES, "v": 1}, {"time": "at", "tags": "at"}, "two roles"),
        ({"at": TIMES, "site": "a"}, {"tags": "site"}, "no column of values"),
        ({"at": TIMES, "site": ["a", None], "v": 1}, {"tags": "site"}, "cannot be null"),
        ({"at": TIMES, "model": "x", "v": 1}, {"attributes": "model"}, "only the table model"),
        ({"at": TIMES, 1: 1, "1": 2}, {}, "two columns have this name"),
        ({"at": TIMES, "n": "a", "v": 1, "quality": 1}, {"pivot": ("n", "v")}, "no place for it"),
        ({"at": TIMES, "n": ["a", None], "v": 1}, {"pivot": ("n", "v")}, "name is missing"),
        ({"at": TIMES, "root.a.b.c": 1, "root.a.d.c": 1}, {}, "several devices"),
    ],
)
def test_an_unclear_frame_is_refused(tree_pool, device, columns, options, problem):
    with pytest.raises(DataError, match=problem):
        tree_pool.write_frame(pd.DataFrame(columns), device, **options)


@pytest.mark.parametrize("name", ["Time", "ts"])
def test_a_column_called_time_outranks_other_datetimes(place, name):
    place.pool.write_frame(pd.DataFrame({"serviced": TIMES[::-1], name: TIMES}), place.target)
    assert place.read("serviced") == [(1, 2), (2, 1)]


def test_awkward_labels_each_get_a_series(place):
    labels = ["PT08.S1(CO)", "rh (%)", 123, "a`b", 'a"b', 1.5, ("flow", "mean"), ("level", "")]
    names = [*map(str, labels[:6]), "flow_mean", "level"]
    frame = pd.DataFrame([range(8)], TIMES[:1], pd.Index(labels, tupleize_cols=False))
    place.pool.write_frame(frame, place.target)
    assert place.read(*names) == [(1, *range(8))]


def test_names_that_the_server_would_lose_are_refused(place):
    with pytest.raises(DataError, match="reserved"):
        place.pool.write_frame(pd.DataFrame({"time": 1}, TIMES), place.target)
    pair = pd.DataFrame({"T": 1, "t": 2}, TIMES[:1])
    if place.is_table:
        with pytest.raises(DataError, match="merge"):
            place.pool.write_frame(pair, place.target)
    else:
        place.pool.write_frame(pair, place.target)
        assert place.read("T", "t") == [(1, 1, 2)]


def test_an_attribute_takes_its_last_value(table_pool, table):
    frame = fleet().assign(model=["old", "new", None, "other"])
    table_pool.write_frame(frame, table, tags=["site", "unit"], attributes="model")
    stored = table_pool.query(f"SELECT DISTINCT site, unit, model FROM {table} ORDER BY 1, 2")
    assert list(stored) == [("a", "1", "new"), ("a", "2", "other"), ("b.1", "1", None)]


def test_a_pivot_gives_each_name_a_series_of_its_own_type(place):
    rows = [
        (2, "a", "rpm", 900),
        (1, "a", "rpm", 901),
        (1, "b", "on", True),
        (1, "a", "note", "x"),
        (3, "a", "y", None),
    ]
    frame = pd.DataFrame(rows, columns=["time", "name", "sensor", "value"])
    report = place.pool.write_frame(
        frame, place.target, tags="name", pivot=("sensor", "value"), types={"rpm": "INT32"}
    )
    expected = {((site,), time, name): value for time, site, name, value in rows[:4]}
    assert stored_cells(place, ["name"]) == expected
    assert (report.rows, report.points) == (5, 4)
    stored = {name: type(value) for (_, _, name), value in stored_cells(place, ["name"]).items()}
    assert stored == {"rpm": int, "on": bool, "note": str}


def test_a_pivot_of_sensors_that_share_no_time_stays_sparse(place):
    names = np.random.default_rng(1).integers(0, 60, 12_000)
    frame = pd.DataFrame({"time": np.arange(12_000), "sensor": [f"s{name}" for name in names], "value": 1.0})
    batches = Converter(place.pool.client, Layout(place.target, pivot=("sensor", "value"))).convert(
        as_frame(frame)
    )
    assert sum(batch.rows * len(batch.names) for batch in batches) < 5 * len(frame)
    place.pool.write_frame(frame, place.target, pivot=("sensor", "value"))
    assert stored_cells(place) == {((), time, f"s{name}"): 1 for time, name in enumerate(names)}


def test_what_a_query_returns_can_be_written_again(place):
    frame = fleet().assign(
        count=pd.array([2**53 + 1, None, 0, 1], "Int64"),
        on=[True, None, False, None],
        day=[dt.date(2024, 2, 29), None, None, None],
        seen=[TIMES[0], None, None, None],
        blob=[b"\xff", None, b"", None],
        **{"a.b": ["x", None, "", None]},
    )
    attributes = {"model": "m"} if place.is_table else {}
    place.pool.write_frame(
        frame.assign(**attributes),
        place.target,
        time="at",
        tags=["site", "unit"],
        attributes=list(attributes),
    )
    before = stored_cells(place, ["site", "unit"])
    source = place.target if place.is_table else f"{place.target}.**"
    for ending in [""] if place.is_table else ["", "ALIGN BY DEVICE"]:
        result = place.pool.query(f"SELECT * FROM {source} {ending}").to_pandas()
        place.pool.execute(f"DELETE FROM {source}")
        assert not stored_cells(place, ["site", "unit"])
        place.pool.write_frame(result, place.target if place.is_table else None)
        assert stored_cells(place, ["site", "unit"]) == before


def test_a_table_may_have_its_own_name_for_the_time(table_pool, table):
    table_pool.execute(f"CREATE TABLE {table} (moment TIMESTAMP TIME, timestamp TIMESTAMP FIELD)")
    table_pool.write_frame(pd.DataFrame({"moment": TIMES, "timestamp": TIMES[::-1]}), table)
    assert list(table_pool.query(f"SELECT * FROM {table}").rows(ticks=True)) == [(1, 2), (2, 1)]


def test_a_target_replaces_the_one_device_of_full_paths(tree_pool, device):
    tree_pool.write_frame(pd.DataFrame({"v": [1, 2]}, TIMES), f"{device}.a")
    tree_pool.write_frame(tree_pool.query(f"SELECT v FROM {device}.a"), f"{device}.b")
    assert list(tree_pool.query(f"SELECT v FROM {device}.b").rows(ticks=True)) == [(1, 1), (2, 2)]


def test_a_target_never_replaces_two_devices_that_come_in_different_frames(tree_pool, device):
    frames = [pd.DataFrame({"time": [time], f"{device}.{name}.v": 1}) for time, name in enumerate("ab")]
    with pytest.raises(DataError, match="several devices"):
        tree_pool.write_frame(frames, f"{device}.c")
    assert tree_pool.write_frame(frames, device).points == 2
    assert sorted(tree_pool.query(f"SELECT v FROM {device}.*").columns[1:]) == [
        f"{device}.a.v",
        f"{device}.b.v",
    ]


def test_the_type_of_one_path_in_a_pivot_leaves_other_devices_alone(tree_pool, device):
    frame = pd.DataFrame({"time": 1, "path": [f"{device}.a.v", f"{device}.b.v"], "value": [0.5, 0.1]})
    tree_pool.write_frame(frame, pivot=("path", "value"), types={f"{device}.a.v": "FLOAT"})
    result = tree_pool.query(f"SELECT a.v, b.v FROM {device}")
    assert [kind.name for kind in result.types[1:]] == ["FLOAT", "DOUBLE"]
    assert list(result.rows(ticks=True)) == [(1, 0.5, 0.1)]


@pytest.mark.parametrize("make", [pa.table, pl.DataFrame, lambda data: pd.DataFrame(data, copy=False)])
def test_a_generator_may_fill_its_buffer_again(tree_pool, device, make):
    def frames():
        buffer = np.zeros(1)
        for time in range(3):
            buffer[:] = time
            yield make({"time": [time], "v": buffer})

    tree_pool.write_frame(frames(), device)
    assert list(tree_pool.query(f"SELECT v FROM {device}").rows(ticks=True)) == [(0, 0), (1, 1), (2, 2)]


def test_the_names_of_a_pivot_may_be_full_paths(tree_pool, device):
    frame = pd.DataFrame({"path": [f"{device}.a.v", f"{device}.b.`v`"], "value": [1.0, 2.0]}, TIMES)
    tree_pool.write_frame(frame, pivot=("path", "value"))
    assert list(tree_pool.query(f"SELECT a.v, b.v FROM {device}").rows(ticks=True)) == [
        (1, 1, None),
        (2, None, 2),
    ]


@pytest.mark.slow
def test_twenty_thousand_columns(place):
    frame = pd.DataFrame(np.arange(20_000.0)[None], TIMES[:1]).add_prefix("s")
    assert place.pool.write_frame(frame, place.target).points == 20_000
    assert place.read("s0", "s777", "s19999") == [(1, 0, 777, 19_999)]
    place.drop(place.pool)


@pytest.mark.slow
def test_a_hundred_thousand_devices(table_pool, table):
    time, unit = np.divmod(np.arange(300_000), 100_000)
    table_pool.write_frame(pd.DataFrame({"time": time, "unit": unit, "v": unit}), table, tags="unit")
    checked = f"SELECT count(*), count(DISTINCT unit) FROM {table} WHERE CAST(unit AS INT64) = v"
    assert list(table_pool.query(checked)) == [(300_000, 100_000)]
    table_pool.execute(f"DROP TABLE {table}")


def test_the_old_server_takes_frames(old_place):
    old_place.pool.write_frame(fleet(), old_place.target, tags=["site", "unit"])
    assert stored_cells(old_place, ["site", "unit"]) == FLEET


def test_a_borrowed_session_takes_frames(place):
    frame = pd.DataFrame({"time": np.arange(300_000), "v": 1})
    with place.pool.session() as session:
        assert session.write_frame(frame, place.target, method="tablets").points == 300_000
    assert list(place.pool.query(f"SELECT sum(v) FROM {place.target}")) == [(300_000,)]


@pytest.mark.parametrize("index", [["7", "8"], [["7", "8"], [0, 0]], [[7, 8], [0, 0]]], ids=str)
def test_an_unnamed_level_is_never_dropped_unless_it_numbers_rows(place, index):
    frame = pd.DataFrame({"time": [1, 2], "v": [1, 2]}, index)
    with pytest.raises(DataError, match="has no role") as caught:
        place.pool.write_frame(frame, place.target)
    assert caught.value.column == frame.reset_index().columns[0]
    place.pool.write_frame(frame, place.target, tags=caught.value.column)
    assert stored_cells(place, [caught.value.column]) == {(("7",), 1, "v"): 1, (("8",), 2, "v"): 2}


def test_an_unnamed_index_of_integers_is_the_time_only_if_it_is_said_to_be(place):
    frame = pd.DataFrame({"v": [1, 2]}, [5, 7])
    with pytest.raises(DataError, match="no time index"):
        place.pool.write_frame(frame, place.target)
    place.pool.write_frame(frame, place.target, time="index")
    assert place.read("v") == [(5, 1), (7, 2)]


def test_a_categorical_level_keeps_its_devices(place):
    frame = pd.DataFrame({"site": pd.Categorical(["c", "b"], ["a", "b", "c"]), "at": TIMES, "v": [1, 2]})
    means = frame.groupby(["site", "at"], observed=True).mean()
    means.index = means.index.remove_unused_levels()
    place.pool.write_frame(means, place.target, tags="site")
    assert stored_cells(place, ["site"]) == {(("c",), 1, "v"): 1, (("b",), 2, "v"): 2}


def test_a_level_may_hold_a_null(table_pool, table):
    frame = pd.DataFrame({"site": ["a", None], "at": TIMES, "v": [1, 2]})
    table_pool.write_frame(frame.groupby(["site", "at"], dropna=False).sum(), table, tags="site")
    assert list(table_pool.query(f"SELECT site, v FROM {table} ORDER BY time")) == [("a", 1), (None, 2)]


def test_tags_are_not_a_mapping_as_in_a_tablet(tree_pool, device):
    with pytest.raises(TypeError, match="name columns"):
        tree_pool.write_frame(fleet(), device, tags={"site": "north", "unit": 1})


def test_the_type_of_a_pivots_values_is_that_of_all_its_names(place):
    frame = pd.DataFrame({"time": 1, "name": list("abc"), "value": 1.0})
    place.pool.write_frame(
        frame, place.target, pivot=("name", "value"), types={"value": "FLOAT", "c": "INT32"}
    )
    assert place.types(*"abc") == ["FLOAT", "FLOAT", "INT32"]


def test_a_sparse_frame_keeps_its_values_and_counts_its_rows(place):
    frame = pd.DataFrame({"time": range(100), "a": np.nan, "b": np.nan})
    frame.loc[7, "a"], frame.loc[90, "b"] = 1, 2
    report = place.pool.write_frame(frame.astype({"b": "Sparse[float]"}), place.target)
    assert stored_cells(place) == {((), 7, "a"): 1, ((), 90, "b"): 2}
    assert (report.rows, report.points) == (100, 2)


def test_a_missing_database_is_made_by_requests_that_race(odd_server):
    with SessionPool(odd_server.url, database="frames") as pool:
        pool.write_frame(pd.DataFrame({"time": np.arange(200_000), "v": 1}), "t", method="tablets")
        assert list(pool.query("SELECT sum(v) FROM t")) == [(200_000,)]
        pool.execute("DROP DATABASE frames")


def test_a_list_of_dicts_is_a_frame(place):
    rows = [
        {"at": "1970-01-01T00:00:00.001Z", "site": "a", "v": 20, "n": 1},
        {"site": "b", "at": "1970-01-01T01:00:00.002+01:00", "v": 20.5, "note": "x"},
    ]
    assert place.pool.write_frame(rows, place.target, tags="site").points == 4
    assert stored_cells(place, ["site"]) == {
        (("a",), 1, "v"): 20,
        (("a",), 1, "n"): 1,
        (("b",), 2, "v"): 20.5,
        (("b",), 2, "note"): "x",
    }
    with pytest.raises(DataError, match="row 2: this is a tuple"):
        place.pool.write_frame([*rows, (1, 2)], place.target)


@pytest.mark.parametrize("name", ["time", "measured"])
@pytest.mark.parametrize(
    "make", [pa.table, pl.DataFrame, pd.DataFrame, lambda data: pd.DataFrame(data).astype("category")]
)
def test_iso_text_is_a_time(place, make, name):
    frame = make({"state": ["on", "off"], name: ["1970-01-01T00:00:00.001Z", "1970-01-01 02:00:01+02:00"]})
    place.pool.write_frame(frame, place.target)
    assert place.read("state") == [(1, "on"), (1000, "off")]


def columns_of(pool, table):
    return {row[0]: row[2] for row in pool.query(f"DESCRIBE {table}")}


@pytest.mark.parametrize("form", ["stream", "to_arrow", "to_pandas"])
def test_a_tables_result_keeps_its_tags_and_attributes_elsewhere(table_pool, tree_pool, table, device, form):
    table_pool.write_frame(fleet().assign(model="m"), table, tags=["site", "unit"], attributes="model")

    def result():
        found = table_pool.query(f"SELECT * FROM {table}")
        return found if form == "stream" else getattr(found, form)()

    table_pool.write_frame(result(), f"{table}_copy")
    assert columns_of(table_pool, f"{table}_copy") == columns_of(table_pool, table)
    assert tree_pool.write_frame(result(), device).points == 8
    assert list(tree_pool.query(f"SELECT v, model FROM {device}.a.`2`").rows(ticks=True)) == [(2, 4, "m")]


def test_a_trees_result_keeps_its_plain_names_elsewhere(table_pool, tree_pool, table, device):
    frame = pd.DataFrame({"time": 1, "unit": ["a", "b"], "rh (%)": [1.0, 2.0]})
    tree_pool.write_frame(frame, f"{device}.from", tags="unit")
    for number, ending in enumerate(["", "ALIGN BY DEVICE"]):
        sql = f"SELECT * FROM {device}.`from`.a {ending}"
        tree_pool.write_frame(tree_pool.query(sql), f"{device}.to{number}")
        assert tree_pool.query(f"SELECT * FROM {device}.to{number}").columns[1:] == [
            f"{device}.to{number}.`rh (%)`"
        ]
    table_pool.write_frame(tree_pool.query(f"SELECT * FROM {device}.`from`.a"), f"{table}_one")
    assert columns_of(table_pool, f"{table}_one") == {"time": "TIME", "rh (%)": "FIELD"}
    with pytest.raises(DataError, match=r"several devices.*ALIGN BY DEVICE"):
        table_pool.write_frame(tree_pool.query(f"SELECT * FROM {device}.`from`.*"), table)
    table_pool.write_frame(tree_pool.query(f"SELECT * FROM {device}.`from`.* ALIGN BY DEVICE"), table)
    assert columns_of(table_pool, table) == {"time": "TIME", "device": "TAG", "rh (%)": "FIELD"}
