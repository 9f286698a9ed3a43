"""A file as people save it gives the same result as a clean one."""

import codecs

import pytest

from iotpool.errors import DataError
from iotpool.formats.input import MAX_LINE_BYTES
from iotpool.formats.source import MAX_COLUMNS

HEADER = "time,temp,count,ok,note"
ROWS = [
    "2024-03-01 10:00:00,21.5,1200,true,fine",
    "2024-03-14 11:30:15,1234.25,7,false,",
    "2024-03-25 23:59:59,-0.125,,true,Müller",
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
T1, T2, T3 = 1709287200000, 1710415815000, 1711411199000
EXPECTED = {
    "temp": {T1: 21.5, T2: 1234.25, T3: -0.125},
    "count": {T1: 1200, T2: 7},
    "ok": {T1: True, T2: False, T3: True},
    "note": {T1: "fine", T3: "Müller"},
}


def lines(*all_lines):
    return "\n".join(all_lines) + "\n"


def each_line(change):
    return lines(*(change(number, line) for number, line in enumerate([HEADER, *ROWS])))


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no final newline": CLEAN.rstrip(),
    "utf-8 mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-32": CLEAN.encode("utf-32"),
    "all quoted": each_line(lambda _, line: '"' + line.replace(",", '","') + '"'),
    "quoted decimal commas": each_line(
        lambda _, line: '"' + line.replace(",", '","').replace(".", ",") + '"'
    ),
    "spaces around cells": each_line(lambda _, line: f" {line.replace(',', ' , ')} "),
    "space before a quote": CLEAN.replace(",fine", ', "fine" '),
    "empty rows": lines("", HEADER, "", ROWS[0], "   ", ",,,,", *ROWS[1:], ",,,,", ",,", ""),
    "empty columns": each_line(lambda _, line: f",{line.replace(',', ',,', 1)},,"),
    "separator after data only": lines(HEADER, *(row + "," for row in ROWS)),
    "separator after header only": lines(HEADER + ",", *ROWS),
    "title": lines("Plant report, March", "", HEADER, *ROWS),
    "padded title": lines("Plant report,,,,", ",,,,", HEADER, *ROWS),
    "comments": lines("# logger 7, rev. B", '# say "hi', HEADER, *ROWS),
    "long preamble": lines(*(f"Setting {n},{n}" for n in range(120)), HEADER, *ROWS),
    "export details": lines("Date,2024-04-01", "Time,10:00:00", "Serial,12345", HEADER, *ROWS),
    "header as a comment": "# " + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "dashes for units": lines(HEADER, ",-,-,,", *ROWS),
    "units": lines(HEADER, "UTC,°C,1,,", *ROWS),
    "logger with two rows of units": lines(
        "TOA5,site,CR1000,1,x", HEADER, "TS,Deg C,RN,,", ",Avg,Tot,Smp,", *ROWS
    ),
    "group names above": lines(",Boiler,,State,", HEADER, *ROWS),
    "pandas index": each_line(lambda number, line: f"{number * 3 if number else ''},{line}"),
    "pandas index saved twice": each_line(lambda number, line: f"{number or 'Unnamed: 0'},{line}"),
    "numbered rows": each_line(lambda number, line: f"{number or 'No.'},{line}"),
    "R's write.table": each_line(lambda number, line: f'"{number}",{line}' if number else line),
    "R's write.csv": lines(
        '"","time","temp","count","ok","note"',
        '"1",2024-03-01 10:00:00,21.5,1200,TRUE,"fine"',
        '"2",2024-03-14 11:30:15,1234.25,7,FALSE,NA',
        '"3",2024-03-25 23:59:59,-0.125,NA,TRUE,"Müller"',
    ),
    "unnamed time index": CLEAN.removeprefix("time"),
    "time in capitals": CLEAN.replace("time", "TIME"),
    "time by content": CLEAN.replace("time", "when"),
    "time last": each_line(lambda _, line: ",".join(reversed(line.split(",")))),
    "files joined": lines(HEADER, ROWS[0], HEADER, *ROWS[1:]),
    "files joined with their titles": lines(
        "Log", HEADER, ",°C,,,", ROWS[0], "Log", HEADER, ",°C,,,", *ROWS[1:]
    ),
    "rule below the header": lines(HEADER, "------+-----", *ROWS) + "\x1a",
    "marked files joined": lines(HEADER, ROWS[0], "\ufeff" + HEADER.upper(), *ROWS[1:]),
    "marker above the header": lines(
        "Time,Time,Time,Time,Time", "[Data]", HEADER.replace("time", "x"), *ROWS
    ),
    "thousands": CLEAN.replace("1234.25", '"1,234.25"').replace("1200", '"1,200"'),
    "thousands points": CLEAN.replace(",", ";")
    .replace(".", ",")
    .replace("1234", "1.234")
    .replace("1200", "1.200"),
    "missing words": CLEAN.replace("-0.125,,", "-0.125,#N/A,"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_gives_the_same_result_as_a_clean_file(read, content, any_piece_size):
    outcome = read(content)
    assert (outcome.points, outcome.rejected) == (EXPECTED, 0)
    assert outcome.types == {"temp": "DOUBLE", "count": "INT64", "ok": "BOOLEAN", "note": "STRING"}


def test_columns_lined_up_with_spaces(read):
    outcome = read('time        temp  note\n  1000   21.5  "a b"\n  2000\t 3.25   c \n')
    assert outcome.points == {"temp": {1000: 21.5, 2000: 3.25}, "note": {1000: "a b", 2000: "c"}}


def test_a_name_that_is_wrapped_in_its_cell_is_one_line(read):
    assert read('time,"Flow \r\n(l/s)"\n1000,1\n').points == {"Flow (l/s)": {1000: 1}}


def test_a_comma_in_a_name_is_not_taken_for_the_separator(read):
    assert read("Time (ms);Flow, raw\n1000;1,5\n").points == {"Flow, raw": {1000: 1.5}}


def test_only_remarks_may_be_left_off_a_line_and_only_if_most_lines_do(read, any_piece_size):
    outcome = read("time,a,b,Comment\n1,1,2\n2,3,4,checked\n3,5,6\n4,7,8\n5,9\n")
    assert (outcome["b"], outcome["Comment"], outcome.rejected_lines) == ([2, 4, 6, 8], ["checked"], [6])
    assert read("time,a,Comment\n1,1,\n2,2,\n3,3\n").rejected_lines == [4]
    with pytest.raises(DataError, match="line 2: the line has only 3 of the header's 4 cells"):
        read("time,Temp, C,RH\n1,20,50\n2,21,51\n")


def test_a_second_header_with_other_names_stops_the_import(read, any_piece_size):
    first = "time,a,b\n" + "".join(f"{n},1,2\n" for n in range(9))
    for second in ("time,b,a\n10,2,1\n", "a,time,b\n1,10,2\n"):
        with pytest.raises(DataError, match="line 11: another table"):
            read(first + second)
    assert read(first + "time,min,max\n").rejected_lines == [11]


def test_a_bare_na_is_text_where_only_the_header_is_quoted(read):
    assert read('"time","region"\n1,NA\n2,EU\n')["region"] == ["NA", "EU"]


def test_options_take_names_with_commas(read):
    content = 'time,"T, in",v,"T, out"\n1,2,3,4\n'
    assert read(content, exclude=["t", " in", "T", " out"]).points == {"v": {1: 3}}


def test_channel_numbers_can_be_names(read):
    assert read("time,1,2\n1000,5,6\n2000,7,8\n").points == {"1": {1000: 5, 2000: 7}, "2": {1000: 6, 2000: 8}}


def test_a_leading_column_of_values_is_not_taken_for_row_numbers(read):
    assert read("id,time,v\n1,1000,5\n2,2000,6\n")["id"] == [1, 2]
    assert read("index,time,v\n57,1000,5\n41,2000,6\n")["index"] == [57, 41]
    assert read(",time,v\n" + ",1,1\n" * 100 + "late,2,1\n").rejected_lines == [102]


def test_a_first_row_without_a_time_is_rejected_and_not_taken_for_units(read):
    assert read("time,v,note\n,5,x\n2000,6,y\n").rejected_lines == [2]
    assert read("time,note\nsoon,x\n2000,y\n").rejected_lines == [2]


def test_options_overrule_what_is_worked_out(read):
    outcome = read("time~x\nwhen~a,b\n1000~1,234\n", separator="~", header_line=2, decimal=",", time="when")
    assert outcome.points == {"a,b": {1000: 1.234}}


def test_quoted_text_keeps_its_spaces_quotes_and_line_breaks(read, any_piece_size):
    outcome = read('time,note\n1," a "\n2,"say ""hi"", ok"\n3,"two\r\nlines\n\n"\n4,""\n5,5" pipe\nx,y\n')
    assert outcome["note"] == [" a ", 'say "hi", ok', "two\r\nlines\n\n", "", '5" pipe']
    assert outcome.rejected_lines == [10]


def test_text_in_another_encoding_needs_the_option(read, any_piece_size):
    content = ("time,note\n" + "".join(f"{n},plain\r\n" for n in range(9)) + "9,温度\n").encode("gbk")
    with pytest.raises(DataError, match=r"data.csv, line 11: .*--encoding"):
        read(content)
    assert read(content, encoding="gbk")["note"][-1] == "温度"
    with pytest.raises(DataError, match="utf-16-le"):
        read("time,v\n1,1\n".encode("utf-16-le"), encoding="utf-16")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("\n \n", "empty"),
        ("1000,1.5\n2000,2.5\n", "no row of column names"),
        ("time,,v\n1000,1,2\n", "'unnamed_2': the column has values but no name"),
        ("a,b\nx,1\n", "no column of times .* --time"),
        ("time,v,Timestamp\n1000,1,x\n", "reserved.*--exclude"),
        ("time,v\n1000,1\n".encode("utf-16-le"), "--encoding"),
        (b"time,v\n1000,caf\xc3", "line 2: byte 0xC3"),
    ],
)
def test_an_unreadable_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content", ["time,v\n", "Log\ntime;v\nms;°C\n", "TOA5,x\nTIMESTAMP,v\nTS,Volts\n,Avg\n"]
)
def test_a_header_alone_is_no_error(read, content):
    outcome = read(content)
    assert (outcome.points, outcome.description.endswith("no rows")) == ({}, True)


def test_a_long_cell_is_read_and_one_past_the_limit_refused(read):
    assert read("time,note\n1," + "x" * 3_000_000 + "\n2,y\n")["note"] == ["x" * 3_000_000, "y"]
    with pytest.raises(DataError, match="line is longer than the limit of 16 MiB"):
        read("time,note\n1," + "x" * (MAX_LINE_BYTES + 1))


def test_too_many_columns_are_refused(read):
    with pytest.raises(DataError, match="more columns than the limit"):
        read(f"time,{','.join(f'c{n}' for n in range(MAX_COLUMNS))}\n1{',1' * MAX_COLUMNS}\n")


def test_a_repeated_name_is_numbered(read):
    outcome = read("time,q,q_2,q,time,q\n1,2,3,4,1,5\n")
    assert outcome.points == {"q": {1: 2}, "q_2": {1: 3}, "q_3": {1: 4}, "q_4": {1: 5}}


@pytest.mark.parametrize(
    "header",
    [
        "Time,Fan A,,Fan B,\n,rpm,amps,rpm,amps",
        ",Fan A,,Fan B,\nTime,rpm,amps,rpm,amps",
        ",Fan A,Fan A,Fan B,Fan B\n,rpm,amps,rpm,amps\nTime,,,,",
    ],
)
def test_two_rows_of_names_are_joined(read, header):
    outcome = read(f"{header}\n2024-03-01 10:00,1,2,3,4\n2024-03-01 11:00,5,6,7,8,9\n")
    names = ["Fan A_rpm", "Fan A_amps", "Fan B_rpm", "Fan B_amps"]
    assert outcome.points == {name: {T1: value} for value, name in enumerate(names, 1)}
    assert ",".join(names) in outcome.rejects_files[0].read_text()


def test_rows_may_have_names_that_the_header_leaves_out(read):
    assert read('"at" "v"\n"240" "2024-03-01 10:00" 5\n"9" "2024-03-01 11:00" 6\n').points["v"][T1] == 5
    with pytest.raises(DataError, match="more cells than the header's 2"):
        read("no,time\n240,2024-03-01 10:00,5\n")


def test_times_of_day_can_be_names(read):
    assert read("Meter 4\nDate,06:00,18:00\n2024-03-01,1,2\n")["18:00"] == [2]


def test_paths_need_no_backticks(read):
    assert list(read("Time,root.farm.007.a b\n1,2\n", target=None).points) == [("root.farm.`007`", "a b")]
    assert list(read("Time,Device,v\n1,root.farm.T-1,2\n", target=None).points) == [("root.farm.`T-1`", "v")]
    assert list(read("time,v\n1,2\n", target="root.`a.b`.T-1").points) == [("root.`a.b`.`T-1`", "v")]


def test_an_empty_column_is_said_to_have_no_values(read):
    assert "unnamed_1  no values" in read(",time,v\n,1,2\n").description
