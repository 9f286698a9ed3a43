import datetime as dt
import time
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import DataError
from iotpool.data.columns import to_ticks
from iotpool.data.time import TimeConverter

NEW_YEAR_MS = 1_704_067_200_000
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def ticks(times, time_converter=None):
    return to_ticks(times, time_converter or TimeConverter("ms", "UTC")).tolist()


@pytest.fixture
def host_zone(monkeypatch):
    def choose(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    yield choose
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    "times",
    [
        [NEW_YEAR_MS],
        [np.int64(NEW_YEAR_MS)],
        [dt.datetime(2024, 1, 1)],
        [dt.date(2024, 1, 1)],
        [dt.datetime(2024, 1, 1, 8, tzinfo=ZoneInfo("Asia/Shanghai"))],
        [pd.Timestamp("2023-12-31 19:00:00.000999499", tz="America/New_York")],
        [np.datetime64("2024-01-01")],
        np.array([NEW_YEAR_MS], ">u8"),
        *(np.array(["2024-01-01"], f"M8[{unit}]") for unit in ("Y", "D", "h", "10s", "s", "ms", "us", "ns")),
        pd.DatetimeIndex(["2024-01-01 01:00"], tz="Europe/Berlin"),
        pd.Series(pd.to_datetime(["2024-01-01"])),
        pd.Series([NEW_YEAR_MS], dtype="Int64"),
        pa.array([NEW_YEAR_MS * 1000], pa.timestamp("us", "+08:00")),
        pa.array([dt.date(2024, 1, 1)]),
        range(NEW_YEAR_MS, NEW_YEAR_MS + 1),
    ],
    ids=repr,
)
def test_every_spelling_of_an_instant_gives_one_tick(times):
    assert ticks(times) == [NEW_YEAR_MS]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.datetimes(dt.datetime(1700, 1, 1), dt.datetime(2250, 1, 1)), st.sampled_from(["ms", "us", "ns"]))
def test_digits_below_the_precision_are_cut_towards_the_past(moment, precision):
    time_converter = TimeConverter(precision, "-03:30")
    microseconds = (moment.replace(tzinfo=time_converter.zone) - EPOCH) // dt.timedelta(microseconds=1)
    expected = microseconds * time_converter.per_second // 10**6
    assert time_converter.tick(moment) == time_converter.tick(np.datetime64(moment)) == expected
    assert ticks(np.array([moment], "M8[us]"), time_converter) == [expected]


def test_nanoseconds_are_exact():
    time_converter = TimeConverter("ns", "UTC")
    for exact in (1_704_067_200_123_456_789, -1):
        assert (
            time_converter.tick(pd.Timestamp(exact))
            == time_converter.tick(np.datetime64(exact, "ns"))
            == exact
        )
        assert time_converter.tick(exact) == exact


@pytest.mark.parametrize(("number", "unit"), [(1_704_067_200, "s"), (NEW_YEAR_MS * 10**6, "ns")])
def test_a_date_in_another_unit_is_refused_until_the_unit_is_named(number, unit):
    for times in ([0, number], np.array([0, number])):
        with pytest.raises(DataError, match=f"row 1.*time_unit='{unit}'"):
            ticks(times)
        assert ticks(times, TimeConverter("ms", None, unit)) == [0, NEW_YEAR_MS]


def test_naming_the_servers_own_unit_allows_any_integer():
    assert TimeConverter("ms", None, "ms").tick(1_704_067_200) == 1_704_067_200


def test_floats_need_a_unit_and_then_keep_their_decimal_digits():
    with pytest.raises(DataError, match="time_unit"):
        ticks([1.0])
    wanted = np.arange(NEW_YEAR_MS, NEW_YEAR_MS + 2000)
    assert ticks(wanted / 1000, TimeConverter("ms", None, "s")) == wanted.tolist()
    assert ticks(wanted / 1000, TimeConverter("ns", None, "s")) == (wanted * 10**6).tolist()
    assert ticks([1.0009, -0.0001], TimeConverter("ms", None, "s")) == [1000, -1]


@pytest.mark.parametrize(
    "bad",
    [None, True, "1.1.2024", pd.NaT, np.datetime64("NaT", "s"), 2**70, 10**13, dt.datetime(9999, 1, 1)],
    ids=repr,
)
def test_what_is_no_time_is_refused_with_its_row(bad):
    with pytest.raises(DataError) as caught:
        ticks([1, bad])
    assert (caught.value.column, caught.value.row) == ("time", 1)


@pytest.mark.parametrize("local", ["2024-03-31T02:30", "2024-10-27T02:30"])
def test_a_skipped_or_repeated_local_time_is_refused(local):
    times = np.array(["2024-03-31T01:59", local, "2024-10-27T03:00"], "M8[s]")
    for spelled in (times, times.tolist()):
        with pytest.raises(DataError, match=r"row 1.*skipped or repeated"):
            ticks(spelled, TimeConverter("ms", "Europe/Berlin"))
    rejects = {}
    lenient = ticks(times, TimeConverter("ms", "Europe/Berlin").lenient(rejects))
    assert list(rejects) == [1]
    assert lenient[::2] == ticks(np.array(["2024-03-31T00:59", "2024-10-27T02:00"], "M8[s]"))


def test_a_year_of_local_times_agrees_with_pandas():
    local = pd.date_range("2024-01-01", "2025-01-01", freq="37min", unit="ms")
    zoned = local.tz_localize("Australia/Lord_Howe", ambiguous="NaT", nonexistent="NaT")
    assert (
        ticks(local[zoned.notna()], TimeConverter("ms", "Australia/Lord_Howe"))
        == zoned.dropna().asi8.tolist()
    )


@pytest.mark.parametrize("zone", ["Asia/Shanghai", "Europe/London"])
def test_the_hosts_zone_never_changes_a_naive_time(host_zone, zone):
    for times in ([dt.datetime(2024, 1, 1)], np.array(["2024-01-01"], "M8[s]")):
        host_zone("UTC")
        assert ticks(times, TimeConverter("ms")) == [NEW_YEAR_MS]
        host_zone(zone)
        with pytest.raises(DataError, match="zone_id"):
            ticks(times, TimeConverter("ms"))
        assert ticks(times, TimeConverter("ms", "+01:00")) == [NEW_YEAR_MS - 3_600_000]


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../etc/passwd", "+25:00", ""])
def test_an_unknown_zone_is_refused(zone):
    with pytest.raises(DataError, match="unknown time zone"):
        TimeConverter("ms", zone)
