"""A time matches whole, and what the whole file cannot settle stops the import."""

import datetime
import time

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool._core.text.parse_time import Order
from iotpool.errors import DataError
from iotpool.formats.times import TimeCells
from tests.support.reading import read_files

DAY = 1706659200000  # 2024-01-31
MOMENT = DAY + (14 * 3600 + 5 * 60 + 9) * 1000


def times(*cells, name="time"):
    return f"{name};v\n" + "".join(f"{cell};{row}\n" for row, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024-01-31T14:05:09", MOMENT),
        ("2024-01-31 14:05:09.25", MOMENT + 250),
        ("2024-01-31 14:05:09,1239994", MOMENT + 123),
        ("2024-01-31 14:05:09.122999907", MOMENT + 123),
        ("2024-01-31 14:05:09:123", MOMENT + 123),
        ("2024-01-31T14:05:09Z", MOMENT),
        ("2024-01-31T22:05:09.000+08:00", MOMENT),
        ("2024-01-31 08:35:09 -0530", MOMENT),
        ("2024-01-31 15:05:09+01", MOMENT),
        ("2024-01-31T15:05:09+01:00[Europe/Paris]", MOMENT),
        ("2024-01-31 15:05:09 +0100 CET", MOMENT),
        ("Wed Jan 31 2024 15:05:09 GMT+0100 (Central European Standard Time)", MOMENT),
        ('"\t2024-01-31 14:05:09"', MOMENT),
        ("2024-01-31 14:05:09 UTC", MOMENT),
        ("2024/1/31 14:05", MOMENT - 9000),
        ("2024.01.31 14:05:09", MOMENT),
        ("20240131T140509Z", MOMENT),
        ("2024-01-31", DAY),
        ("2024-01-30 24:00", DAY),
        ("31/01/2024 14:05:09", MOMENT),
        ("31.01.2024, 14.05.09", MOMENT),
        ("31.01.24 14:05:09", MOMENT),
        ("1/31/2024 2:05:09 PM", MOMENT),
        ("1/31/24 12:00 am", DAY),
        ("31-Jan-24 14:05:09", MOMENT),
        ("Wed, 31 Jan 2024 14:05:09 GMT", MOMENT),
        ("January 31, 2024 14:05:09", MOMENT),
        (MOMENT, MOMENT),
        (f"{MOMENT}.0", MOMENT),
        ("1.706709909e+12", MOMENT),
        (-5, -5),
    ],
)
def test_the_usual_forms(read, cell, expected):
    assert read(times(cell)).times == [expected]


@pytest.mark.parametrize(
    "cell",
    [
        *("", "soon", "14:05:09", "5", "2024-02-30", "2023-02-29", "2024-13-01", "2024-01-31 25:00"),
        *("2024-01-31 14:60", "2024-01-31 14:05:09 CET", "2024-01-31 14:05:09x", "2024-01-31 14:05:09."),
        *("2024-01-31 14:05:09+1:5", "2024-01-31 13:05 PM", "2024-01-31 14.30", "9999-12-31", "2024-01"),
    ],
)
def test_a_bad_time_rejects_its_line(read, cell):
    outcome = read(times("2024-01-31", cell, "2024-01-31 14:05:09"))
    assert (outcome.times, outcome.rejected_lines) == ([DAY, MOMENT], [3])


def test_the_last_line_settles_the_order(read, any_piece_size):
    open_dates = [f"01/02/2024 00:{minute:02}" for minute in range(20)]
    assert read(times(*open_dates, "13/02/2024")).times[0] == DAY + 86_400_000
    assert read(times(*open_dates, "02/13/2024")).times[0] == DAY - 29 * 86_400_000


def test_an_open_order_stops_the_import_and_names_the_formats(read, any_piece_size):
    content = times("01/01/2024 10:00", "01/02/2024 10:00")
    with pytest.raises(
        DataError, match=r"line 3: .*day-first \(2024-02-01\) or .*month-first \(2024-01-02\)$"
    ):
        read(content)
    assert read(content, time_format="%m/%d/%Y %H:%M").times[1] == DAY - 29 * 86_400_000 + 36_000_000
    with pytest.raises(DataError, match=r"day-first .* or .*year-first"):
        read(times("21/01/24"))
    with pytest.raises(DataError, match=r"line 2: '13/01/2024' and '01/14/2024' on line 3 cannot be"):
        read(times("13/01/2024", "01/14/2024"))


def test_a_date_that_fits_all_three_orders_is_not_taken_for_certain(read, any_piece_size):
    cells = ["01/02/24 00:00"] * 9
    with pytest.raises(DataError, match=r"day-first .* or .*month-first .* or .*year-first"):
        read(times(*cells))
    assert read(times(*cells, "01/31/24")).times == [DAY - 29 * 86_400_000, DAY]


@pytest.mark.parametrize(
    ("order", "cells"),
    [
        ("day-first", ("31/01/24", "31.01.2024 14:05:09.0", "01/31/24")),
        ("month-first", ("01/31/24", "1/31/2024 2:05:09 PM", "31/01/24")),
        ("year-first", ("24/01/31", "2024-01-31 14:05:09", "24/31/01")),
    ],
)
def test_a_named_order_takes_every_form_and_rejects_other_orders(read, order, cells):
    outcome = read(times(*cells), time_format=order)
    assert (outcome.times, outcome.rejected_lines) == ([DAY, MOMENT], [4])


def test_files_with_one_header_settle_the_order_together(write):
    paths = write(times("01/02/2024"), "a.csv"), write(times("31/01/2024"), "b.csv")
    assert read_files(*paths).times == [DAY + 86_400_000, DAY]


@pytest.mark.parametrize(
    ("time_format", "cell", "expected"),
    [
        ("%d %m %Y %H:%M", "31 01 2024 14:05", MOMENT - 9000),
        ("%Y%m%d%H%M%S", "20240131140509", MOMENT),
        ("%y/%m/%d", "24/01/31", DAY),
        ("%Y-%j %I.%M.%S %p", "2024-031 02.05.09 PM", MOMENT),
        ("%a %b %d %T %Y", "Wed Jan 31 14:05:09 2024", MOMENT),
        ("%Y年%m月%d日 %H:%M:%S.%f%z", "2024年1月31日 22:05:09.5+0800", MOMENT + 500),
        ("excel", "45322.5869097222", MOMENT),
    ],
)
def test_a_format_must_match_whole(read, time_format, cell, expected):
    outcome = read(times(cell, cell + " 1"), time_format=time_format)
    assert (outcome.times, outcome.rejected_lines) == ([expected], [3])


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (times(MOMENT // 1000), {}, "line 2: .*--time-unit s"),
        (times("1706709909.5"), {}, "--time-unit s"),
        (times("20240131140509"), {}, "--time-format %Y%m%d%H%M%S"),
        (times("20240131"), {}, "--time-format %Y%m%d$"),
        (times("45322.58"), {}, "--time-format excel"),
        (times("45322", name="Date"), {}, "--time-format excel"),
        (times("1.70671E+12"), {}, "no time in 'time' can be read"),
        (times("10:00:00"), {}, "no time in 'time' can be read"),
        (times("31/01/2024"), {"time_format": "%m/%d/%Y"}, "check --time-format"),
        (times("10:00"), {"time_format": "%H:%M"}, "must give the year"),
        (times(*[f"01/{day}/2024" for day in range(1, 32)] * 2), {"time_format": "day-first"}, "most times"),
        (times(0, 1, name="Time (s)"), {}, "--time-unit s --time-origin"),
        ("time,v\ns,V\n0,1\n", {}, "--time-unit s"),
        (times(0), {"time_origin": "2024-01-31"}, "needs --time-unit"),
        (times(0), {"time_origin": "01/02/2024", "time_unit": "s"}, "--time-origin must be like"),
        (times("2024-01-31"), {"time_origin": "2024-01-31", "time_unit": "s"}, "these are dates"),
        (times("2024-01-31", name="Time (EDT)"), {"zone": None}, "says EDT.*--zone"),
        (times("2024-01-31", name="Time (UTC+5.5)"), {"zone": None}, "--zone"),
        ("time,v\nCET,V\n2024-01-31,1\n", {"zone": None}, "says CET.*--zone"),
        (times("2024-01-31", name="Time (UTC)"), {"zone": "Europe/Rome"}, "unlike --zone"),
        ("date,ts,v\n2024-01-31,2024-01-31 10:00,1\n", {}, "--time ts or --time date"),
        ("Date,Time,v\n2024-01-31,1405,1\n", {}, "--time Date,Time or --time Date"),
        ("start,end,v\n2024-01-31 10:00,2024-01-31 11:00,1\n", {}, "--time start or --time end"),
    ],
)
def test_times_that_would_be_misread_stop_the_import(read, content, options, message):
    with pytest.raises(DataError, match=message):
        read(content, **options)


def test_a_day_of_the_year_must_be_in_that_year(read):
    outcome = read(times("2024-366", "2023-366", "2023-0", "2023-365"), time_format="%Y-%j")
    assert (outcome.times, outcome.rejected_lines) == ([1735603200000, 1703980800000], [3, 4])


def test_epoch_numbers_keep_every_digit(read):
    content = times("1706709909.123456789", "1706709910")
    assert read(content, time_unit="s", precision="ns").times == [
        MOMENT * 10**6 + 123456789,
        (MOMENT + 1000) * 10**6,
    ]
    assert read(content, time_unit="s").times == [MOMENT + 123, MOMENT + 1000]
    assert read(times("-0.25"), time_unit="s").times == [-250]
    assert read(times(MOMENT * 10**6 + 1), precision="ns").times == [MOMENT * 10**6 + 1]


def test_numbers_may_count_from_another_time(read):
    start = {"time_unit": "s", "time_origin": "2024-01-31 15:05:09", "zone": "Europe/Rome"}
    assert read(times("0", "0,25", "-1"), **start).times == [MOMENT, MOMENT + 250, MOMENT - 1000]
    assert read(times("3789554709"), time_unit="s", time_origin="1904-01-01T00:00Z").times == [MOMENT]


@pytest.mark.parametrize("offset", ["GMT-02:00", "(UTC - 2)", "gmt \u22120200"])
def test_an_offset_in_the_columns_name_counts(read, offset):
    assert read(times("2024-01-30 22:00", name=f"Time {offset}"), zone=None).times == [DAY]


@pytest.mark.parametrize("date", ["2024-01-31 00:00:00.000", "1/31/2024 0:00", "1/31/2024 12:00:00 AM"])
def test_a_date_at_midnight_takes_its_time_from_the_next_column(read, date):
    assert read(f"Date,Time,v\n{date},14:05:09,1\n").points == {"v": {MOMENT: 1}}


def test_one_number_in_another_unit_is_rejected(read):
    assert read(times(MOMENT, MOMENT // 1000, MOMENT + 1)).rejected_lines == [3]


@pytest.mark.parametrize("header", ["Date;Time;v", "Datum;Uhrzeit;v", "a;b;v"])
@pytest.mark.parametrize(("clock", "seconds"), [("14:05:09", 50709), ("10.10.10", 36610)])
def test_a_date_and_a_time_column_make_one_time(read, header, clock, seconds):
    assert read(f"{header}\n31/01/2024;{clock};1\n").points == {"v": {DAY + seconds * 1000: 1}}


def test_a_named_time_wins_over_other_dates_and_a_date_over_elapsed_time(read):
    assert read(f"installed,ts,v\n2020-01-01,{MOMENT},1\n").times == [MOMENT]
    assert read("uptime,when,v\n5,2024-01-31 14:05:09,1\n").times == [MOMENT]


def test_a_local_time_that_the_zone_skips_or_repeats_is_rejected(read):
    cells = (
        "2024-01-31 15:05:09",
        "2024-03-31 02:30",
        "2024-10-27 02:30",
        "2024-10-27 02:30+01:00",
        "2024-07-01 02:00",
    )
    outcome = read(times(*cells), zone="Europe/Rome")
    assert (outcome.times, outcome.rejected_lines) == ([MOMENT, 1729992600000, 1719792000000], [3, 4])


def test_the_hosts_zone_is_never_assumed(read, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        try:
            with pytest.raises(DataError, match="--zone"):
                read(times("2024-01-31"), zone=None)
            assert read(times("2024-01-31 02:00", name="Date Time, GMT+02:00"), zone=None).times == [DAY]
        finally:
            patch.undo()
            time.tzset()


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.datetimes(datetime.datetime(1000, 1, 1)), min_size=1, max_size=20))
def test_the_calendar_is_pythons(moments):
    expected = [
        (moment - datetime.datetime(1970, 1, 1)) // datetime.timedelta(microseconds=1) for moment in moments
    ]
    for order, time_format in ((Order.DAY, "%d.%m.%Y"), (Order.MONTH, "%m/%d/%Y"), (None, "%Y-%m-%d")):
        cells = pa.array([moment.strftime(f"{time_format} %I:%M:%S.%f %p") for moment in moments])
        found, exists = TimeCells.scan(cells).in_order(order)
        assert exists.all()
        assert (found.seconds * 10**6 + found.nanos // 1000).tolist() == expected


def test_a_dotted_year_may_come_first(read, any_piece_size):
    content = times("24.01.20 23:50", "24.01.21 00:00", "24.01.21 00:10")
    with pytest.raises(DataError, match=r"say --time-format year-first \(2024-01-20 to 2024-01-21\)$"):
        read(content)
    assert read(content, time_format="year-first").times[1] == DAY - 10 * 86_400_000
    assert read(times("20.01.24 23:50", "21.01.24 00:00")).times[1] == DAY - 10 * 86_400_000


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (2093013114, "--time-format %Y%m%d%H"),
        (202401311405, "--time-format %Y%m%d%H%M"),
        (MOMENT // 1000, "--time-unit s"),
        (MOMENT * 10**6, "--time-unit ns"),
    ],
)
def test_advice_offers_only_what_gives_a_plausible_time(read, number, advice):
    with pytest.raises(DataError) as refused:
        read(times(number))
    assert str(refused.value).partition("; say ")[2] == advice


def test_an_epoch_that_lost_or_gained_digits_is_rejected(read, any_piece_size):
    cells = [MOMENT + step for step in range(8)]
    outcome = read(times(*cells[:4], str(MOMENT)[1:], 17, f"{MOMENT}1", *cells[4:]))
    assert (outcome.times, outcome.rejected_lines) == (cells, [6, 7, 8])


def test_epochs_may_reach_back_to_when_they_had_fewer_digits(read):
    cells = [year * 31_556_952_000 for year in range(20, 54)]
    assert read(times(*cells)).times == cells


def test_a_column_of_hours_belongs_to_the_date(read):
    hour = 3_600_000
    with pytest.raises(DataError, match="--time day,Hour or --time day"):
        read("day,Hour,v\n2024-01-31,6,1\n")
    assert read("day,Hour,v\n2024-01-31,6,1\n", time=["day", "hour"]).times == [DAY + 6 * hour]
    assert read("date,HR\n2024-01-31,65\n").points == {"HR": {DAY: 65}}
    outcome = read("date,hour,minute,v\n2024-01-31,6,30,1\n2024-01-31,24,0,2\n")
    assert outcome.points == {"v": {DAY + 13 * hour // 2: 1, DAY + 24 * hour: 2}}


@pytest.mark.parametrize(("name", "clock"), [("Tid", "kl. 14:05"), ("H", "14h05"), ("Time", "noon")])
def test_a_time_of_day_that_cannot_be_read_is_not_left_out(read, name, clock):
    with pytest.raises(DataError, match=f"no time in 'Date' and '{name}' can be read"):
        read(f"Date,{name},v\n2024-01-31,{clock},1\n")


def test_a_daily_timestamp_wins_over_the_times_of_its_extremes(read):
    assert read("Timestamp,low_at,low\n2024-01-31 00:00:00,2024-01-30 05:10:00,1\n").times == [DAY]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("MTU,v\n31.01.2024 10:00 - 31.01.2024 11:00,1\n", "'MTU' holds intervals"),
        ("X\tforce\n\t1.5\n\t2.5\n", "no times: the column 'X' is empty"),
        ("time,a,time,b\n1,5,2,6\n", "'time' and 'time_2' hold different times"),
    ],
)
def test_rows_without_one_time_stop_the_import_with_the_cause(read, content, cause):
    with pytest.raises(DataError, match=cause):
        read(content)
