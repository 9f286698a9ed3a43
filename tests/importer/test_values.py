"""A column's type is right for the whole file, and no value changes on the way."""

import datetime
import math

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool.errors import DataError
from iotpool.formats.arrays import distinct
from iotpool.formats.cells import Cells, Notation
from tests.support.reading import TARGET, read_files

BIG = 2**53 + 1


def column(cells, separator=";"):
    return f"time{separator}v\n" + "".join(
        f"{row}{separator}{cell}\n" for row, cell in enumerate(cells.split("|"))
    )


@pytest.mark.parametrize(
    ("cells", "kind", "values", "rejected"),
    [
        ("1|-2|+3|0", "INT64", [1, -2, 3, 0], []),
        ("1|" * 30 + "1.5", "DOUBLE", [1.0] * 30 + [1.5], []),
        ("1.0|2.0", "DOUBLE", [1.0, 2.0], []),
        ("1e3|1.5E-2|.5|5.|-inf|Infinity", "DOUBLE", [1e3, 0.015, 0.5, 5.0, -math.inf, math.inf], []),
        (f"{BIG}|{-(2**63)}|{2**63 - 1}", "INT64", [BIG, -(2**63), 2**63 - 1], []),
        (f"1.5|{BIG}|{BIG}.0|{2**60}|2.5|3.5", "DOUBLE", [1.5, 2.0**60, 2.5, 3.5], [3, 4]),
        (f"{BIG}|{BIG + 2}|1.5", "INT64", [BIG, BIG + 2], [4]),
        (f"1|2|{2**63}", "INT64", [1, 2], [4]),
        (f"1.5|{10**23}|{10**23 + 1}|2", "DOUBLE", [1.5, 1e23, 2.0], [4]),
        (
            "89014103211118510720|89014103211118510721",
            "STRING",
            ["89014103211118510720", "89014103211118510721"],
            [],
        ),
        ("123|" * 30 + "007", "STRING", ["123"] * 30 + ["007"], []),
        ("021.5|007|003.25", "DOUBLE", [21.5, 7.0, 3.25], []),
        ("1.5|ERR|2.5", "DOUBLE", [1.5, 2.5], [3]),
        ("5|0x10|12 kg|6", "INT64", [5, 6], [3, 4]),
        ("1.5|1e999|1e-999|2.5", "DOUBLE", [1.5, 2.5], [3, 4]),
        ("1.50|" * 9 + "a|" * 10 + "b", "STRING", ["1.50"] * 9 + ["a"] * 10 + ["b"], []),
        ("1|NA|n/a|NULL|None|NaN|-nan|-|#N/A|\\N|2", "INT64", [1, 2], []),
        ("EU|NA|None", "STRING", ["EU", "NA", "None"], []),
        ("TRUE|false|True|NA|maybe", "BOOLEAN", [True, False, True], [6]),
        ("192.168.100.200|172.168.100.100", "STRING", ["192.168.100.200", "172.168.100.100"], []),
        ("\u22121,5|1\u00a0234,5|1'000,5", "DOUBLE", [-1.5, 1234.5, 1000.5], []),
        ("1,234|" * 20 + "2,5", "DOUBLE", [1.234] * 20 + [2.5], []),
        ("1.234|" * 20 + "2.5", "DOUBLE", [1.234] * 20 + [2.5], []),
        ("1,234|5,678", "DOUBLE", [1.234, 5.678], []),
        ("1.234|1.234,5|1.234.567", "DOUBLE", [1234.0, 1234.5, 1234567.0], []),
        ("1,234|1,234,567|12", "INT64", [1234, 1234567, 12], []),
        ("1,5|2,5|1.234", "DOUBLE", [1.5, 2.5], [4]),
        ("1.5|2.5|3,5", "DOUBLE", [1.5, 2.5], [4]),
    ],
)
def test_type_and_values(read, any_piece_size, cells, kind, values, rejected):
    outcome = read(column(cells))
    assert (outcome.types["v"], outcome["v"], outcome.rejected_lines) == (kind, values, rejected)


@pytest.mark.parametrize(
    ("content", "point", "comma"),
    [
        (column("1.234|2.500"), [1.234, 2.5], [1234, 2500]),
        (column("12|1,234"), [12, 1234], [12, 1.234]),
        (column('"1,234"|"2,500"', ","), [1234, 2500], [1.234, 2.5]),
        (column("12|1.234", "\t"), [12, 1.234], [12, 1234]),
    ],
)
def test_a_mark_that_could_part_thousands_stops_the_import(read, content, point, comma):
    with pytest.raises(DataError, match=r"line \d: '1[.,]234' in column 'v' .* --decimal"):
        read(content)
    assert (read(content, decimal=".")["v"], read(content, decimal=",")["v"]) == (point, comma)


def test_one_slip_does_not_turn_fractions_into_thousands(read):
    with pytest.raises(DataError, match="--decimal"):
        read(column("1.234|2.345|3.456|4,5"))
    assert read(column('1.234|2.345|"4,5"', ","))["v"] == [1.234, 2.345]


def test_another_column_settles_the_mark_but_text_does_not(read):
    assert read("time;a;b\n1;1.234;0,5\n2;12;1,5\n")["a"] == [1234, 12]
    assert read("time;a;b\n1;1.234;0.5\n2;12;1.5\n")["a"] == [1.234, 12]
    with pytest.raises(DataError, match="--decimal"):
        read("time;a;note\n1;1.234;0,5\n2;12;x\n3;13;y\n")


def test_a_list_in_a_file_of_decimal_points_stays_text(read):
    assert read('time,a,channels\n1,0.5,"1,2"\n2,1.5,"3,4"\n')["channels"] == ["1,2", "3,4"]


def test_a_column_that_proves_a_comma_is_never_read_as_thousands(read):
    content = 'time,a,b\n1,0.5,"1,234"\n2,1.5,"2,5"\n3,2.5,"3,125"\n'
    assert read(content)["b"] == ["1,234", "2,5", "3,125"]


@pytest.mark.parametrize("content", ['time,a,v\n1,"0,5",1.200\n', 'time,a,b,v\n1,0.5,"0,5","1,200"\n'])
def test_quoted_decimal_commas_leave_another_columns_mark_open(read, content):
    with pytest.raises(DataError, match=r"in column 'v' .* --decimal"):
        read(content)


def test_a_named_mark_makes_the_other_one_part_thousands(read):
    assert read(column("1.5|1,234"), decimal=".")["v"] == [1.5, 1234]


def test_a_timestamp_column_counts_in_the_named_unit(read):
    outcome = read(column("2"), time_unit="s", types={"v": "TIMESTAMP"})
    assert outcome["v"] == [datetime.datetime.fromtimestamp(2, datetime.UTC)]


def test_null_names_words_and_numbers_however_spelled(read):
    outcome = read("time;a;b;c\n1;-200;Bad;Bad\n2;-200,0;Bad;x\n3;2,5;7;-200\n", null=["-200", "Bad"])
    assert outcome.points == {"a": {3: 2.5}, "b": {3: 7}, "c": {2: "x"}}


@pytest.mark.parametrize(
    ("kind", "cells", "values", "rejected"),
    [
        ("TEXT", "1.50|007|1e3", ["1.50", "007", "1e3"], []),
        ("STRING", "1.234|12", ["1.234", "12"], []),
        ("DOUBLE", "007|a|b", [7.0], [3, 4]),
        ("INT64", f"12.0|1e3|1.5|{BIG}.0|007|1e30", [12, 1000, BIG, 7], [4, 7]),
        ("BOOLEAN", "1|0|Yes|off|1.0|2|true", [True, False, True, False, True, True], [7]),
        ("DATE", "0999-12-31|1000-01-01", [datetime.date(1000, 1, 1)], [2]),
        ("BLOB", "0xCAFE|00|X'ff'|xyz", [b"\xca\xfe", b"\0", b"\xff"], [5]),
        ("DATE", "2024-01-02|2024-02-30|2024-01-02 10:00|01/02/2024", [datetime.date(2024, 1, 2)], [3, 4, 5]),
        (
            "TIMESTAMP",
            "1970-01-01T01:00:01+01:00|2000|x",
            [datetime.datetime.fromtimestamp(second, datetime.UTC) for second in (1, 2)],
            [4],
        ),
    ],
)
def test_a_declared_type_or_an_existing_series_decides(read, any_piece_size, kind, cells, values, rejected):
    for told in (
        {"types": {"v": kind.lower()}},
        {"existing": {TARGET: {"v": kind}}, "types": {"v": "FLOAT"}},
    ):
        outcome = read(column(cells), **told)
        assert (outcome.types["v"], outcome["v"], outcome.rejected_lines) == (kind, values, rejected)


def test_each_device_follows_its_own_series(read, any_piece_size):
    existing = {f"{TARGET}.a": {"v": "TEXT"}, f"{TARGET}.b": {"v": "INT32"}}
    outcome = read(
        "time,unit,v\n1,a,1.50\n1,b,2.0\n1,007,3.5\n2,,4\n2,root,5\n", tags="unit", existing=existing
    )
    assert outcome.points == {
        (f"{TARGET}.a", "v"): {1: "1.50"},
        (f"{TARGET}.b", "v"): {1: 2},
        (f"{TARGET}.`007`", "v"): {1: 3.5},
    }
    assert outcome.rejected_lines == [5, 6]


def test_each_name_of_a_pivot_has_its_own_type(read, any_piece_size):
    content = (
        "time,tag,value\n1,rpm,900\n1,state,OPEN\n1,on,true\n2,rpm,Bad\n2,t,1\n3,t,1.5\n2,state,007\n3,,1\n"
    )
    outcome = read(content, pivot=["tag", "value"])
    assert outcome.points == {
        "rpm": {1: 900},
        "state": {1: "OPEN", 2: "007"},
        "on": {1: True},
        "t": {2: 1, 3: 1.5},
    }
    assert outcome.types == {"rpm": "INT64", "state": "STRING", "on": "BOOLEAN", "t": "DOUBLE"}
    assert outcome.rejected_lines == [5, 9]


def test_a_pivot_drops_no_column_unasked(read):
    content = "time,tag,value,quality,unit\n1,rpm,900,Good,Hz\n"
    with pytest.raises(DataError, match="one of --tags, or left out with --exclude: quality,unit"):
        read(content, pivot=["tag", "value"])
    assert read(content, pivot=["tag", "value"], exclude=["quality", "unit"]).points == {"rpm": {1: 900}}


def test_the_value_columns_type_is_that_of_every_name(read):
    content = "time,tag,value\n1,a,1\n1,b,2\n"
    outcome = read(content, pivot=["tag", "value"], types={"value": "FLOAT", "b": "INT32"})
    assert outcome.types == {"a": "FLOAT", "b": "INT32"}


def test_an_excluded_column_need_be_in_only_one_file(write):
    paths = write("time,v\n1,1\n", "a.csv"), write("time,v,q\n2,2,x\n", "b.csv")
    assert read_files(*paths, exclude="Q").points == {"v": {1: 1, 2: 2}}
    with pytest.raises(DataError, match="--exclude names 'w'"):
        read_files(*paths, exclude="w")
    with pytest.raises(DataError, match="--exclude names 'T'"):
        read_files(write('time,"T, in"\n1,1\n'), exclude="T")


def test_a_type_is_right_for_all_files(write):
    outcome = read_files(write("time,v,code\n1,1,12\n", "a.csv"), write("code;v;time\n007;1,5;2\n", "b.csv"))
    assert outcome.points == {"v": {1: 1.0, 2: 1.5}, "code": {1: "12", 2: "007"}}
    assert outcome.types == {"v": "DOUBLE", "code": "STRING"}


def test_a_type_for_no_column_is_refused(read):
    with pytest.raises(DataError, match="--type names 'w'"):
        read(column("1"), types={"w": "INT32"})


SPELLED = st.one_of(
    st.floats(allow_nan=False).map(repr),
    st.builds("{:.{}f}".format, st.floats(-1e9, 1e9), st.integers(1, 25)),
    st.from_regex(r"-?[0-9]{1,12}\.[0-9]{1,12}([eE][-+]?[0-9]{1,2})?", fullmatch=True),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(SPELLED, min_size=1, max_size=20))
def test_doubles_are_those_that_python_reads(numbers):
    for mark in ".,":
        cells = Cells.scan(pa.array([number.replace(".", mark) for number in numbers]))
        values = cells.reals(Notation(mark)).array.to_pylist()
        assert [value.hex() for value in values] == [float(number).hex() for number in numbers]


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.from_regex(r"-?[0-9]{1,15}[.,:/ é]?[0-9]{0,9}[.,]?", fullmatch=True))
def test_a_cell_is_read_alike_with_and_without_text_before_it(cell):
    alone, later = (Cells.scan(pa.array([before, cell])) for before in ("", "9.-" * 6))
    assert (alone.kinds[1], alone.values[1]) == (later.kinds[1], later.values[1])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([None, "", "a", "b", "é" * 9])), st.integers(0, 9))
def test_labels_are_numbered_as_arrow_does(cells, skipped):
    strings = pa.array(cells, pa.string())[skipped:]
    values, numbers = distinct([strings])
    assert [values[number][0] for number in numbers] == strings.to_pylist()
    assert len(values) == len(strings.unique())


def test_codes_in_quotes_stay_text_beside_bare_numbers(read, any_piece_size):
    outcome = read('time,lot,price,n\n1,"5E10","1.5",2e3\n2,"77","2",1e3\n')
    assert (outcome["lot"], outcome["price"], outcome["n"]) == (["5E10", "77"], [1.5, 2], [2000, 1000])
    assert read('"time","n"\n"1","2E3"\n')["n"] == [2000]
    with pytest.raises(DataError, match=r"'lot' has 1\.10 in quotes.*--type lot=STRING"):
        read('time,lot,mass\n1,"1.10",5\n')


def test_excels_wrapping_of_digits_is_taken_off(read):
    outcome = read('time,id,note\n1,="0815",=A1\n2,"=""0042""",="a"\n')
    assert (outcome["id"], outcome["note"]) == (["0815", "0042"], ["=A1", '="a"'])


@pytest.mark.parametrize(
    ("cells", "options", "values"),
    [
        (["3,5 bar", "", "4 bar", "-0,25 bar"], {}, [3.5, 4, -0.25]),
        (["55%", "56%"], {}, [55, 56]),
        (["1.5A", "2A"], {}, [1.5, 2]),
        (["1.5 sccm", "2 sccm"], {}, [1.5, 2]),
        (["1A", "2A"], {}, ["1A", "2A"]),
        (["1 Open", "2 Shut"], {}, ["1 Open", "2 Shut"]),
        (["7 pallets", "8 pallets"], {"types": {"v": "DOUBLE"}}, [7, 8]),
        (["3.5 bar", "4 bar"], {"types": {"v": "STRING"}}, ["3.5 bar", "4 bar"]),
        (["3.5 bar", "4 psi"], {"existing": {TARGET: {"v": "TEXT"}}}, ["3.5 bar", "4 psi"]),
    ],
)
def test_a_unit_that_every_cell_has_is_taken_off(read, any_piece_size, cells, options, values):
    assert (
        read("time;v\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells)), **options)["v"] == values
    )


@pytest.mark.parametrize(
    ("cells", "question"),
    [
        (["950 W", "1.2 kW"], r"several units \(W, kW\)"),
        (["1.5 kW", "1.2 kW", "950"], "others have no unit"),
        (["n.v.", "4", "n.v."], r"--null n\.v\., or else --type v=STRING"),
    ],
)
def test_a_column_that_is_only_partly_numbers_stops_the_import(read, any_piece_size, cells, question):
    content = "time;v\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells))
    with pytest.raises(DataError, match=question):
        read(content)
    assert read(content, types={"v": "STRING"})["v"] == cells


def test_files_may_not_give_one_series_two_units(write):
    paths = write("time,v\n1,20 °C\n", "a.csv"), write("Time,v\n2,70 °F\n", "b.csv")
    with pytest.raises(DataError, match="in °F here and in °C"):
        read_files(*paths)


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Sensor ID", [(1, "hall"), (2, "roof"), (3, "hall"), (4, "roof")]),
        ("meter_no", [(1, 71), (2, 72), (3, 71), (4, 72)]),
        ("where", [(1, "hall"), (3, "hall"), (2, "roof"), (4, "roof")]),
    ],
)
def test_several_sensors_are_not_mixed_in_one_series(read, name, rows):
    content = f"time,{name},v\n" + "".join(f"{time},{sensor},1.5\n" for time, sensor in rows)
    with pytest.raises(DataError, match=f"--tags '?{name}'? or --pivot"):
        read(content)
    assert len(read(content, tags=name).points) == 2
    assert len(read(content, types={name: "STRING"})[name]) == 4


def test_a_state_or_a_replaced_sensor_is_an_ordinary_column(read):
    assert len(read("time,mode,serial\n1,on,A1\n2,off,A1\n3,on,B2\n4,off,B2\n").points) == 2


def test_whole_numbers_can_make_doubles_unless_they_would_change(read):
    outcome = read("time,n,wide\n1,20,9007199254740993\n", whole_numbers="DOUBLE")
    assert outcome.types == {"n": "DOUBLE", "wide": "INT64"}
