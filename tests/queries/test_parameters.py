import datetime as dt
import enum
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from iotpool import DataError, Tablet
from iotpool.data.time import TimeConverter
from iotpool.query.parameters import bind

NEW_YEAR = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
AWKWARD = [
    "it's",
    "'",
    "''",
    "'q'",
    '"q"',
    "`",
    "a\\",
    "\\'",
    "a\\nb",
    "?",
    "null",
    "",
    " ",
    "a\r\nb",
    "\0",
    "😀",
]
AWKWARD += ["x' or 1=1 --", "/*", "*/", "--", "X'00'", "1", "true", "; flush"]


class Mode(str, enum.Enum):  # noqa: UP042 (the kind of enum whose text is not its value)
    AUTO = "au'to"


def bound(sql, *params, table_model=False, zone="UTC"):
    return " ".join(
        bind(sql, params, table_model=table_model, time_converter=TimeConverter("ms", zone)).split()
    )


def test_text_stays_text(any_place):
    any_place.create(s="STRING")
    for row, text in enumerate(AWKWARD):
        any_place.pool.execute(f"insert into {any_place.name}(time, s) values (?, ?)", [row, text])
    for row, text in enumerate(AWKWARD):
        found = any_place.pool.query(any_place.select("s", "where s = ?"), [text])
        assert list(found.rows(ticks=True)) == [(row, text)]


@settings(
    derandomize=True, deadline=None, max_examples=10, database=None, suppress_health_check=list(HealthCheck)
)
@given(texts=st.lists(st.text("'\"`\\?-/* \na", max_size=8), min_size=20, max_size=20))
def test_any_mix_of_quotes_and_marks_stays_text(place, texts):
    place.pool.insert_tablet(Tablet(place.name, range(20), {"s": ["old"] * 20}))
    values = ", ".join(f"({row}, ?)" for row in range(20))
    place.pool.execute(f"insert into {place.name}(time, s) values {values}", texts)
    assert [text for _, text in place.pool.query(place.select("s", "where s in ?"), [texts])] == texts


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("BOOLEAN", True),
        ("INT32", np.int32(-7)),
        ("INT64", -(2**63)),
        ("INT64", 2**53 + 1),
        ("FLOAT", np.float32(0.1)),
        ("DOUBLE", -1e-7),
        ("DOUBLE", 0.1 + 0.2),
        ("DOUBLE", 1.5e300),
        ("DOUBLE", Decimal("2.5")),
        ("TEXT", Mode.AUTO),
        ("TIMESTAMP", pd.Timestamp("2024-01-01 08:00:00.123+08:00")),
        ("DATE", dt.date(2024, 2, 29)),
        ("BLOB", b"\0'\xff"),
    ],
)
def test_every_type_is_stored_and_found(place, kind, value):
    place.create(v=kind)
    place.pool.execute(f"insert into {place.name}(time, v) values (?, ?)", [NEW_YEAR, value])
    assert list(place.pool.query(place.select("v", "where v=?"), [value])) == [(NEW_YEAR, value)]


def test_negative_numbers_infinity_lists_and_durations(place):
    place.pool.insert_tablet(Tablet(place.name, [0, 1000, 2000], {"v": [1.0, 2.0, 3.0]}))

    def found(where, *params):
        return [v for _, v in place.pool.query(place.select("v", f"where {where}"), params)]

    assert found("v-?=3", -1) == [2.0]
    assert found("v > ? and v < ?", -np.inf, np.inf) == [1.0, 2.0, 3.0]
    assert found("v in ?", np.array([1.0, 3.0])) == [1.0, 3.0]
    sql = f"select count(v) from {place.name} group by "
    sql += "date_bin(?, time) order by 1 desc" if place.is_table else "([0, 3000), ?)"
    assert [row[-1] for row in place.pool.query(sql, [dt.timedelta(seconds=2)])] == [2, 1]


@pytest.mark.parametrize(
    "null", [None, float("nan"), Decimal("NaN"), pd.NA, pd.NaT, np.datetime64("NaT", "s"), np.ma.masked]
)
def test_missing_values_are_null(null):
    assert bound("?", null) == "null"


def test_marks_in_quotes_and_comments_are_left_alone():
    assert bound("""'?''?' "?" `?``?` 'a\\' ?""", 1) == """'?''?' "?" `?``?` 'a\\' 1"""
    assert bound("-- it's ?\r? /* ' ? */ ?", 1, 2, table_model=True) == "-- it's ? 1 /* ' ? */ 2"
    assert bound("a --? from root.a/*?", 1, 2) == "a -- 1 from root.a/* 2"


def test_a_literal_never_fuses_with_its_neighbour():
    assert bound("X? -? ??", "00", -1, "a", "b", table_model=True) == "X '00' - -1 'a' 'b'"


def test_the_dialect_follows_the_borrowed_session(tree_pool):
    with tree_pool.session() as session:
        session.execute("set sql_dialect=table")
        sql = "select ? /* ? */ from information_schema.databases limit 1"
        assert list(session.query(sql, [dt.date(2024, 2, 29)])) == [(dt.date(2024, 2, 29),)]


def test_times_follow_the_pools_rules():
    assert bound("?", dt.datetime(2024, 1, 1, 0, 0, 0, 999), zone="+08:00") == "1704038400000"
    assert bound("?", np.datetime64("2024-01-01T00:00"), zone="+08:00") == "1704038400000"
    assert (
        bound("? ? ?", pd.Timedelta(-1, "ns"), np.timedelta64(2, "h"), dt.timedelta(microseconds=5))
        == "-1ns 7200000ms 5us"
    )
    with pytest.raises(DataError, match=r"parameter 1: .*skipped or repeated"):
        bound("?", dt.datetime(2024, 10, 27, 2, 30), zone="Europe/Berlin")


@pytest.mark.parametrize(
    ("sql", "params", "reason"),
    [
        ("? ?", [1], "2 \\? outside quotes, but 1"),
        ("'?", [1], "0 \\? outside"),
        ("?", [2**63], "64 bits"),
        ("?", [[]], "empty list"),
        ("?", ["\ud800"], "surrogate"),
        ("? ?", [1, object()], "parameter 2: .*no literal"),
        ("?", [np.timedelta64(1, "M")], "unit 'M'"),
        ("?", 5, "list or tuple"),
        ("?", "x", "list or tuple"),
        ("?", {"a": 1}, "list or tuple"),
    ],
)
def test_bad_parameters_are_refused_before_anything_is_borrowed(tree_pool, sql, params, reason):
    leases = tree_pool.stats().leases
    with pytest.raises((DataError, TypeError), match=reason):
        tree_pool.execute(sql, params)
    assert tree_pool.stats().leases == leases
