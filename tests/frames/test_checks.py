"""Duplicates and casts, in frames that fit one batch and in those that do not."""

import numpy as np
import pandas as pd
import pytest

from iotpool import DataError
from iotpool.frame import write_frame
from tests.support.frames import stored_cells

pytestmark = pytest.mark.usefixtures("piece_size")


def test_times_cut_to_one_tick_are_refused_or_counted(place):
    times = pd.date_range("2024-01-01", periods=1000, freq="100us", tz="UTC")
    frame = pd.DataFrame({"v": np.arange(1000)}, times)
    with pytest.raises(DataError, match="finer than the server's ms") as caught:
        place.pool.write_frame(frame, place.target)
    assert (caught.value.column, caught.value.row) == ("v", 1)
    assert not stored_cells(place)
    report = place.pool.write_frame(frame, place.target, duplicates="last")
    assert [value for _, value in place.read("v")] == list(range(9, 1000, 10))
    assert (report.rows, report.points, report.duplicates) == (1000, 100, 900)


@pytest.mark.parametrize("pivot", [None, ("name", "v")])
def test_a_duplicate_far_from_its_twin_is_refused_before_anything_is_sent(place, pivot):
    times = np.random.default_rng(1).permutation(1000)
    frame = pd.DataFrame({"time": times, "site": "a", "name": "x", "v": np.arange(1000.0)})
    frame.loc[900, "time"] = times[17]
    with pytest.raises(DataError, match=r"17.0 \(row 17\) and 900.0 \(row 900\)") as caught:
        place.pool.write_frame(frame, place.target, tags="site", pivot=pivot)
    assert (caught.value.column, caught.value.row) == ("v", 900)
    assert not stored_cells(place, ["site"])


def test_equal_values_and_rows_that_fill_other_columns_are_no_conflict(place):
    first = pd.DataFrame({"time": range(300), "a": 1.0, "b": None, "same": "x"})
    report = place.pool.write_frame(pd.concat([first, first.assign(a=np.nan, b="y")]), place.target)
    assert place.read("a", "b", "same") == [(time, 1, "y", "x") for time in range(300)]
    assert (report.rows, report.duplicates) == (600, 0)


def test_a_late_value_that_its_series_cannot_hold_stops_the_whole_frame(place):
    place.create(v="INT32")
    frame = pd.DataFrame({"time": range(1000), "other": 1.0, "V" if place.is_table else "v": 2.0})
    frame.iloc[990, 2] = 2.5
    with pytest.raises(DataError, match=r"INT32.*2\.5") as caught:
        place.pool.write_frame(frame, place.target)
    assert (caught.value.column, caught.value.row) == (frame.columns[2], 990)
    assert not stored_cells(place)


def test_a_refused_cell_of_a_pivot_is_named_by_its_row_in_the_frame(place):
    place.create(b="INT32")
    frame = pd.DataFrame({"time": [5, 4, 4, 5], "name": list("abab"), "value": [0.5, 1, 0.5, 1.5]})
    with pytest.raises(DataError, match=r"\.b: the series is INT32") as caught:
        place.pool.write_frame(frame, place.target, pivot=("name", "value"))
    assert (caught.value.column, caught.value.row) == ("value", 3)


def test_a_late_fraction_decides_the_type_of_an_object_column(place):
    values = np.array([*range(999), 0.5], object)
    place.pool.write_frame(pd.DataFrame({"time": range(1000), "v": values}), place.target)
    assert place.read("v") == list(enumerate(values))


def test_late_text_in_an_object_column_stops_the_whole_frame(place):
    values = np.array([*range(500), *["x"] * 500], object)
    with pytest.raises(DataError) as caught:
        place.pool.write_frame(pd.DataFrame({"time": range(1000), "v": values}), place.target)
    assert (caught.value.column, caught.value.row) == ("v", 500)
    assert not stored_cells(place)


def test_a_dry_run_counts_and_stores_nothing(place):
    frame = pd.DataFrame({"time": range(1000), "v": [1.0, None] * 500})
    report = write_frame(place.pool.client, frame, place.target, dry_run=True)
    assert (report.rows, report.points, report.durable) == (1000, 500, False)
    assert not stored_cells(place)


def test_names_of_a_pivot_that_a_table_would_merge_are_refused(table_pool, table):
    frame = pd.DataFrame({"time": range(1000), "name": ["T"] * 500 + ["t"] * 500, "value": 1.0})
    with pytest.raises(DataError, match="merge"):
        table_pool.write_frame(frame, table, pivot=("name", "value"))


def test_small_frames_are_joined_without_changing_a_value_or_the_row_of_an_error(place):
    answers = []
    frames = [pd.DataFrame({"time": [time], "v": 2**53 + 1}) for time in range(50)]
    place.pool.write_frame(frames, place.target, progress=answers.append)
    assert len(answers) == 1
    frames = [frames[0], frames[1], pd.DataFrame({"time": [60, 61], "v": [1.0, 1.5]}, index=[0, 0])]
    with pytest.raises(DataError, match="INT64") as caught:
        place.pool.write_frame(frames, place.target)
    assert caught.value.row == 3
    assert place.read("v") == [(time, 2**53 + 1) for time in range(50)]


def test_a_conflict_names_the_time_both_values_both_rows_and_the_likely_causes_first(place):
    frame = pd.DataFrame(
        {"time": pd.to_datetime(["2024-05-01 08:00:00.250"] * 3, utc=True), "v": [1.5, 1.5, 2.5]}
    )
    with place.other_pool(zone_id="+02:00") as pool, pytest.raises(DataError) as caught:
        pool.write_frame(frame, place.target)
    message = str(caught.value)
    assert (
        f"{place.target}.v has two values for 2024-05-01T10:00:00.250+02:00: 1.5 (row 0) and 2.5 (row 2)"
        in message
    )
    advice = [message.index(words) for words in ("tags=", "pivot=", "clocks", "duplicates='last'")]
    assert advice == sorted(advice)


@pytest.mark.parametrize("pivot", [None, ("name", "v")])
def test_an_error_quotes_the_value_of_the_row_that_it_names(place, pivot):
    place.create(v="INT32")
    frame = pd.DataFrame({"time": [9, 5, 1, 1], "v": [9.0, 5.5, 1.5, None]})
    with pytest.raises(DataError, match=r"row 1: .* 5\.5") as caught:
        place.pool.write_frame(frame.assign(name="v") if pivot else frame, place.target, pivot=pivot)
    assert "1.5" not in str(caught.value)
