"""Local times: zones that a file names, and the hour that happens twice in autumn."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from iotpool.errors import DataError
from tests.support.reading import TARGET

# Chicago's clocks went back at 07:00 UTC.
CHANGE = datetime(2023, 11, 5, 7, tzinfo=UTC)
CHICAGO = "America/Chicago"


def night(minutes):
    return [CHANGE + timedelta(minutes=step) for step in range(-120, 121, minutes)]


def local(moment, time_format="%F %R"):
    return moment.astimezone(ZoneInfo(CHICAGO)).strftime(time_format)


def ticks(moment):
    return int(moment.timestamp()) * 1000


def log(moments, time_format="%F %R"):
    return "time,v\n" + "".join(f"{local(moment, time_format)},{ticks(moment)}\n" for moment in moments)


def each_is_its_time(moments):
    return {ticks(moment): ticks(moment) for moment in moments}


@pytest.mark.parametrize("minutes", [10, 60])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_order_of_rows_settles_the_repeated_hour(read, any_piece_size, minutes, direction):
    moments = night(minutes)[::direction]
    assert read(log(moments), zone=CHICAGO).points == {"v": each_is_its_time(moments)}


def test_the_repeated_hour_is_found_whatever_the_order_of_day_and_month(read, any_piece_size):
    moments = [*night(30), CHANGE + timedelta(days=20)]
    assert read(log(moments, "%m/%d/%Y %R"), zone=CHICAGO).points == {"v": each_is_its_time(moments)}


@pytest.mark.parametrize("key", [None, lambda row: row[::-1]], ids=["by time", "by device"])
def test_each_device_settles_its_own_hour(read, any_piece_size, key):
    rows = sorted(((moment, unit) for moment in night(20) for unit in "ab"), key=key)
    content = "time,unit,v\n" + "".join(f"{local(moment)},{unit},{ticks(moment)}\n" for moment, unit in rows)
    expected = each_is_its_time(night(20))
    assert read(content, zone=CHICAGO, tags="unit").points == {
        (f"{TARGET}.{unit}", "v"): expected for unit in "ab"
    }
    assert read(content, zone=CHICAGO, pivot=["unit", "v"]).points == dict.fromkeys("ab", expected)


@pytest.mark.parametrize(
    "order", [(0, 1, 2, 3, 6, 7, 8), (0, 1, 2, 3, 3, 6, 7, 8), (8, 2, 7, 0, 3, 6, 4, 1, 5)]
)
def test_an_hour_that_the_order_does_not_settle_is_rejected(read, order):
    moments = night(30)
    outcome = read(log([moments[place] for place in order]), zone=CHICAGO)
    assert outcome.points == {"v": each_is_its_time(moments[:2] + moments[6:])}


def test_without_a_zone_the_clock_change_is_named(read):
    with pytest.raises(DataError, match=r"line 4: .*clock change.*--zone"):
        read(log(night(30)), zone=None)


@pytest.mark.parametrize("time_format", ["%F %T %Z", "%b %d %Y %I:%M %p %Z"])
def test_an_abbreviation_needs_a_region_that_uses_it(read, any_piece_size, time_format):
    moments = [night(30)[place] for place in (5, 3, 0, 8)]
    content = log(moments, time_format)
    assert read(content, zone=CHICAGO).points == {"v": each_is_its_time(moments)}
    for zone in (None, "Europe/Rome"):
        with pytest.raises(DataError, match=f"in CDT.*--zone {CHICAGO}"):
            read(content, zone=zone)


def test_standard_time_in_summer_and_a_region_in_the_cell_are_taken_at_their_word(read):
    noon = ticks(datetime(2023, 7, 1, 12, tzinfo=UTC))
    assert read("time,v\n2023-07-01 06:00 CST,1\n", zone=CHICAGO).times == [noon]
    assert read("time,v\n2023-07-01 21:00 Asia/Tokyo,1\n", zone=None).times == [noon]


@pytest.mark.parametrize(
    ("name", "cell", "options"),
    [("tz_cd", "CDT", {"zone": CHICAGO}), ("site zone", CHICAGO, {}), ("offset", "-05:00", {})],
)
def test_a_column_that_names_the_zone_stops_the_import_until_it_is_followed(read, name, cell, options):
    content = f"time,{name},v\n2023-11-05 00:00,{cell},1\n"
    with pytest.raises(DataError, match=f"{name}' says {cell}.*--time '?time,{name}.*--zone"):
        read(content, zone=None)
    assert read(content, time=["time", name], **{"zone": None} | options).times == [ticks(CHANGE) - 7_200_000]


def test_other_zones_than_those_of_time_are_ordinary_columns(read):
    assert read("time,zone,timezone\n2023-11-05 01:00,EAST,UTC\n", zone=None)["zone"] == ["EAST"]
