"""Every format and packaging gives the same points."""

import bz2
import datetime
import decimal
import gzip
import io
import json
import lzma
import zipfile

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from iotpool.errors import DataError
from tests.support.reading import TARGET, read_files
from tests.support.workbooks import workbook

MOMENTS = [datetime.datetime(2024, 3, 1, 10, 0, 0, 250_000), datetime.datetime(2024, 3, 2)]
T1, T2 = 1709287200250, 1709337600000
COLUMNS = {
    "time": MOMENTS,
    "temp": [21.0, 1.234],
    "count": [7, None],
    "ok": [True, False],
    "code": ["007", "x"],
}
EXPECTED = {
    "temp": {T1: 21.0, T2: 1.234},
    "count": {T1: 7},
    "ok": {T1: True, T2: False},
    "code": {T1: "007", T2: "x"},
}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
CSV = b"time,temp,count,ok,code\n2024-03-01 10:00:00.25,21,7,true,007\n2024-03-02,1.234,,false,x\n"
JSON = "".join(json.dumps(row, default=str) + "\n" for row in ROWS)
SHEET = [list(COLUMNS), *(list(row.values()) for row in ROWS)]


def saved(save, table=None):
    buffer = io.BytesIO()
    save(pa.table(table or COLUMNS), buffer)
    return buffer.getvalue()


def save_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=1)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def open_document(rows):
    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        if value is None:
            return "<table:table-cell/>"
        kind = {bool: "boolean", datetime.datetime: "date"}.get(type(value), "float")
        name = "value" if kind == "float" else f"{kind}-value"
        spelled = value.isoformat() if kind == "date" else str(value).lower()
        return f'<table:table-cell office:value-type="{kind}" office:{name}="{spelled}"/>'

    cells = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    return zipped(
        {
            "mimetype": "application/vnd.oasis.opendocument.spreadsheet",
            "META-INF/manifest.xml": "<manifest:manifest/>",
            "content.xml": f'<table:table table:name="Data">{cells}</table:table>',
        }
    )


FILES = {
    "csv": CSV,
    "gzip": gzip.compress(CSV),
    "gzip in two members": gzip.compress(CSV[:40]) + gzip.compress(CSV[40:]),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "lz4": pa.compress(CSV, "lz4", asbytes=True),
    "zip": zipped({"a/data.csv": CSV, "__MACOSX/a/._data.csv": b"\0\5"}),
    "parquet": saved(pyarrow.parquet.write_table),
    "gzipped parquet": gzip.compress(saved(pyarrow.parquet.write_table)),
    "arrow": saved(pyarrow.feather.write_feather),
    "arrow stream": saved(save_stream),
    "json lines": JSON,
    "json lines as Windows saves them": JSON.replace("\n", "\r\n\r\n").encode("utf-16"),
    "json with a record a line": "// pump 1\n[\n" + JSON.replace("\n", ",\n", 1) + "]\n",
    "json document": json.dumps(ROWS, default=str, indent=2),
    "json array on one line": json.dumps(ROWS, default=str),
    "json with an outer object": json.dumps({"data": {"rows": ROWS}}, default=str, indent=1),
    "open document": open_document(SHEET),
    "excel": workbook({"Data": SHEET}),
    "excel with a title, units and notes": workbook(
        {
            "Notes": [["Made by", "the logger"]],
            "Data": [[], [None, "Report"], *([None, *row] for row in [SHEET[0], [None, "°C"], *SHEET[1:]])],
        }
    ),
}


@pytest.mark.parametrize("content", FILES.values(), ids=FILES)
def test_the_content_says_what_a_file_is(read, content):
    outcome = read(content, "data.dat")
    assert (outcome.points, outcome.rejected) == (EXPECTED, 0)
    assert outcome.types == {"temp": "DOUBLE", "count": "INT64", "ok": "BOOLEAN", "code": "STRING"}


@pytest.mark.parametrize("kind", ["gzip", "bzip2", "xz", "zstd", "zip", "parquet", "arrow", "excel"])
def test_a_file_that_is_cut_short_is_refused(read, kind):
    with pytest.raises(DataError, match=r"data\.csv: cannot be read"):
        read(FILES[kind][:-12])


def test_folders_and_globs_go_in_natural_order_and_skip_what_is_not_data(write, tmp_path):
    for number in (10, 2):
        write(f"time,v\n1,{number}\n", f"in/part{number}.csv")
    write("", "in/failed.csv")
    for name in (".DS_Store", "_SUCCESS", "~$book.xlsx", "part2.rejects.csv"):
        write(b"\0\1", f"in/{name}")
    assert read_files(tmp_path / "in")["v"] == read_files(tmp_path / "**" / "p*.csv")["v"] == [10]
    with pytest.raises(DataError, match="no such file"):
        read_files(tmp_path / "*.parquet")


def test_a_file_whose_name_begins_with_an_underscore_is_data(write, tmp_path):
    write("time,v\n1,1\n", "in/_old.csv")
    assert read_files(tmp_path / "in")["v"] == [1]


def test_a_partitioned_data_set_keeps_the_columns_in_its_folder_names(tmp_path):
    table = pa.table({"time": [1, 1, 2], "site": ["north", "a/b", None], "v": [1, 2, 3]})
    pyarrow.parquet.write_to_dataset(table, tmp_path / "in", partition_cols=["site"])
    outcome = read_files(tmp_path / "in", tags="site")
    assert outcome.points == {(f"{TARGET}.north", "v"): {1: 1}, (f"{TARGET}.`a/b`", "v"): {1: 2}}
    assert outcome.rejected == 1


def test_an_arrow_file_with_false_offsets_is_refused(read):
    content = saved(save_stream, {"time": ["1" * 77], "v": [1]})
    with pytest.raises(DataError, match="cannot be read"):
        read(content.replace(b"\0\0\0\0\x4d\0\0\x001", b"\0\0\0\0\x4d\0\0\x701"))


def test_parquet_keeps_its_types_and_its_text(read):
    columns = {
        "__index_level_0__": [5, 9],
        "ts": pa.array([1_000_001, None], pa.timestamp("us", "+08:00")),
        "small": pa.array([1.5, 2.5], pa.float32()),
        "digits": pa.array(["12", "NA"]).dictionary_encode(),
        "level": [-200, 3],
    }
    outcome = read(saved(pyarrow.parquet.write_table, columns), zone="Europe/Rome", null="-200")
    assert outcome.points == {"small": {1000: 1.5}, "digits": {1000: "12"}}
    assert outcome.types == {"small": "FLOAT", "digits": "STRING"}
    assert outcome.rejects_files[0].read_text().splitlines()[1] == "2,the time is missing,9,,2.5,NA,3"


def test_parquet_times_may_be_text_or_floats(read):
    for cells, options in ((["1970-01-01T00:00:01.1Z"], {}), ([1.1], {"time_unit": "s"})):
        assert read(saved(pyarrow.parquet.write_table, {"time": cells, "v": [1]}), **options).times == [1100]
    assert read(saved(pyarrow.parquet.write_table, {"time": [float(T1)], "v": [1]})).times == [T1]


def test_a_column_that_iotdb_has_no_type_for_must_be_left_out(read):
    content = saved(pyarrow.parquet.write_table, {"time": [1], "v": [2], "axes": [[1, 2]]})
    with pytest.raises(DataError, match=r"'axes': IoTDB has no type .* --exclude"):
        read(content)
    assert read(content, exclude="axes").points == {"v": {1: 2}}


@pytest.mark.parametrize(
    ("time", "unit"), [([[1]], ["a"]), ([datetime.timedelta(1)], ["a"]), ([1], [[1]]), ([1], [b"\xff"])]
)
def test_a_type_that_is_no_time_or_no_tag_is_refused(read, time, unit):
    with pytest.raises(DataError, match="be read"):
        read(saved(pyarrow.parquet.write_table, {"time": time, "unit": unit, "v": [1]}), tags="unit")


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([1, 2**64 - 1, 2], pa.uint64()),
        pa.array(map(decimal.Decimal, ["1.5", "12345678901234567890.1", "2.5"])),
        pa.array([datetime.date(2024, 1, 1), datetime.date(1, 1, 1), datetime.date(9999, 12, 31)]),
    ],
    ids=lambda cells: str(cells.type),
)
def test_a_typed_cell_that_iotdb_cannot_hold_is_rejected_alone(read, cells):
    outcome = read(saved(pyarrow.parquet.write_table, {"time": [1, 2, 3], "v": cells}))
    assert (outcome["v"], outcome.rejected_lines) == (cells.to_pylist()[::2], [2])


def test_a_column_of_naive_timestamps_is_in_the_imports_zone(read):
    cells = [datetime.datetime(2024, 1, 1, 1), datetime.datetime(2024, 10, 27, 2, 30)]
    outcome = read(saved(pyarrow.parquet.write_table, {"time": [1, 2], "v": cells}), zone="Europe/Rome")
    assert (outcome["v"], outcome.rejected_lines) == (
        [datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)],
        [2],
    )


def test_a_tag_that_is_nan_is_missing(read):
    content = saved(pyarrow.parquet.write_table, {"time": [1, 2], "unit": [7, float("nan")], "v": [1, 2]})
    outcome = read(content, tags="unit")
    assert (outcome.points, outcome.rejected_lines) == ({(f"{TARGET}.`7`", "v"): {1: 1}}, [2])


def test_json_values_do_not_change_and_keys_may_come_late(read, any_piece_size):
    content = """\
{"time": "1970-01-01T01:00:01+01:00", "v": 1, "code": "12", "n": 9007199254740993}
{"time": "1970-01-01T00:00:02Z", "v": 1.5, "code": "13"}
{"time": "1970-01-01T00:00:03Z", "v": 9007199254740993, "at": "2024-01-01T00:00:00+08:00"}
{"time": "1970-01-01T00:00:04Z", "v": "ERR", "gps": {"lat": 2.0}, "axes": [7]}
{"time": "1970-01-01T00:00:05Z", "v": 1, "v": 2}
{"time": "1970-01-01T00:00:06Z", "v":
[1]
{"v": 3}
{"time": "1970-01-01T00:00:09Z", "v": NaN, "code": ""}
"""
    outcome = read(content)
    assert outcome.points == {
        "v": {1000: 1.0, 2000: 1.5},
        "code": {1000: "12", 2000: "13", 9000: ""},
        "n": {1000: 9007199254740993},
        "at": {3000: "2024-01-01T00:00:00+08:00"},
        "gps.lat": {4000: 2.0},
        "axes.0": {4000: 7},
    }
    assert outcome.types["gps.lat"] == "DOUBLE"
    assert (outcome.rejected, outcome.rejected_lines) == (6, [3, 4, 5, 6, 7])


def test_blank_strings_do_not_turn_json_numbers_into_text(read, any_piece_size):
    values = ['""', '"NaN"', '""', "1.5"]
    outcome = read("".join(f'{{"time": {n}, "v": {value}}}\n' for n, value in enumerate(values)))
    assert (outcome.points, outcome.types) == ({"v": {3: 1.5}}, {"v": "DOUBLE"})


def test_json_keys_that_flatten_to_one_name_are_rejected(read):
    assert read('{"time": 1, "v": 1}\n{"time": 2, "a.b": 1, "a": {"b": 2}}\n').rejected_lines == [2]


def test_a_sheet_whose_dates_were_half_converted_stops_the_import(read):
    content = workbook({"Data": [["time", "v"], [datetime.datetime(2024, 12, 1), 1], ["13/01/2024", 2]]})
    with pytest.raises(DataError, match="line 3: '13/01/2024' is text among real dates"):
        read(content)
    assert read(content, time_format="day-first")["v"] == [1, 2]


def test_one_of_several_sheets_must_be_chosen(read):
    content = workbook({"March": SHEET, "April": [[], ["time", "v"], [5, 1.5], [6, "ERR"], [7, 1, "stray"]]})
    with pytest.raises(DataError, match=r"March, April\); choose one with --sheet"):
        read(content)
    assert read(content, sheet="March").points == EXPECTED


def test_a_sheets_rejects_have_its_row_numbers(read):
    rows = [
        [],
        [],
        ["time", "v"],
        *([n, 1.5] for n in range(9)),
        [20, "#DIV/0!"],
        [21, 1, "stray"],
        [22, "#N/A"],
    ]
    assert read(workbook({"Data": rows})).rejected_lines == [13, 14]


def test_numbers_that_a_sheet_holds_as_text_follow_the_rules_for_text(read):
    rows = [["time", "real", "typed", "count"], [1, 1.234, "21,5", "1.200"], [2, 5, 2.125, 7]]
    outcome = read(workbook({"Data": rows}))
    assert (outcome["real"], outcome["typed"], outcome["count"]) == ([1.234, 5], [21.5, 2.125], [1200, 7])
    with pytest.raises(DataError, match=r"'1\.200' in column 'count'"):
        read(workbook({"Data": [[row[0], row[1], row[3]] for row in rows]}))


def test_a_historians_parquet_can_be_pivoted(read):
    columns = {"time": [1, 1, 2], "unit": [7, 8, 7], "tag": ["a", "a", "b"], "value": ["1.5", "2", "OPEN"]}
    outcome = read(saved(pyarrow.parquet.write_table, columns), tags="unit", pivot=("tag", "value"))
    assert outcome.points == {
        (f"{TARGET}.`7`", "a"): {1: 1.5},
        (f"{TARGET}.`8`", "a"): {1: 2.0},
        (f"{TARGET}.`7`", "b"): {2: "OPEN"},
    }


def test_a_list_of_readings_gives_a_row_for_each(read):
    readings = [{"ts": 1, "v": 1.5}, {"ts": 2, "v": "ERR"}, {"ts": 3, "v": 2.5, "gps": {"lat": 9}}]
    outcome = read(json.dumps({"unit": "a", "body": {"data": readings}, "parts": [{"no": 7}]}), tags="unit")
    device = f"{TARGET}.a"
    assert outcome.points == {
        (device, "parts.0.no"): {1: 7, 2: 7, 3: 7},
        (device, "v"): {1: 1.5, 3: 2.5},
        (device, "gps.lat"): {3: 9},
    }
    rejected = json.loads(outcome.rejects_files[0].read_text())
    assert (rejected["iotpool_line"], rejected["unit"], rejected["ts"], rejected["v"]) == (1, "a", 2, "ERR")


def test_the_first_json_object_may_be_long(read):
    assert read('[\n{"time": 1, "note": "%s"}\n]\n' % ("x" * 50_000))["note"] == ["x" * 50_000]


def test_a_json_document_keeps_its_line_numbers(read, any_piece_size):
    content = json.dumps([{"time": n or "never", "v": 1} for n in (1, 2, 0, 4)], indent=1)
    outcome = read(content)
    assert (outcome.times, outcome.rejected_lines) == ([1, 2, 4], [10])
    assert json.loads(outcome.rejects_files[0].read_text())["time"] == "never"
    with pytest.raises(DataError, match="line 14: the object that begins here is not valid JSON"):
        read(content[:-9])


def test_json_keys_that_few_rows_have_arrive_like_the_others(read, any_piece_size):
    rows = [
        {"time": n, "unit": "ab"[n % 2], "all": n, f"k{n % 50}": [n, 0.5, "x"][n % 50 % 3]}
        for n in range(100)
    ]
    rows[7]["time"], rows[3]["k3"] = "never", True
    outcome = read("\n".join(map(json.dumps, rows)), tags="unit", existing={f"{TARGET}.b": {"k3": "INT32"}})
    expected = {}
    for row in rows[:7] + rows[8:]:
        for name in list(row)[2:]:
            expected.setdefault((f"{TARGET}.{row['unit']}", name), {})[row["time"]] = row[name]
    del expected[f"{TARGET}.b", "k3"][3]
    assert (outcome.points, outcome.rejected_lines) == (expected, [4, 8])


def test_int96_is_utc_and_does_not_wrap_around(read):
    def spark(table, sink):
        pyarrow.parquet.write_table(table, sink, use_deprecated_int96_timestamps=True)

    last = datetime.datetime(9999, 12, 31)
    outcome = read(saved(spark, {"time": [*MOMENTS, last], "until": [last] * 3}), zone="Asia/Tokyo")
    assert (outcome.points, outcome.rejected_lines) == (
        {"until": dict.fromkeys([T1, T2], last.replace(tzinfo=datetime.UTC))},
        [3],
    )
    fine = {"time": pa.array([T1 * 10**6 + 7], pa.timestamp("ns")), "v": [1]}
    assert read(saved(spark, fine), precision="ns").times == [T1 * 10**6 + 7]


def test_a_pandas_period_is_the_time_at_which_it_starts(read):
    pandas = pytest.importorskip("pandas")
    periods = {frequency: pandas.period_range("2024-03-02", periods=1, freq=frequency) for frequency in "DQW"}
    outcome = read(pandas.DataFrame(periods).to_parquet(), time="D")
    assert outcome.points == {"Q": {T2: datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)}}
    assert "Period of frequency W-SUN" in outcome.rejects[0].reason


def with_sheet_xml(content, old, new):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return zipped({name: archive.read(name).replace(old, new) for name in archive.namelist()})


def test_a_formula_without_a_result_is_rejected(read):
    content = workbook({"Data": [[None, "time", "a", "b"], [None, 1, 5, 77], [None, 2, 6, 88]]})
    content = with_sheet_xml(
        with_sheet_xml(content, b"<v>77</v>", b"<f>C2*2</f><v/>"), b"<v>88", b"<f>C3*2</f><v>88"
    )
    outcome = read(content)
    assert (outcome["a"], outcome["b"], outcome.rejected_lines) == ([5, 6], [88], [2])
    assert "'b': the formula has no saved result" in outcome.rejects[0].reason
    assert read(content, exclude="b").rejected == 0


def test_a_sheet_that_is_huge_and_nearly_empty_is_refused(read):
    content = with_sheet_xml(workbook({"Data": [["time", "v"], [1, 2]]}), b'r="B2"', b'r="XFD9000"')
    with pytest.raises(DataError, match="row 9,000 and column 16,384"):
        read(content)


def test_a_sheets_time_of_day_may_be_the_end_of_the_day(read):
    day, clock = datetime.datetime(2024, 3, 1), datetime.datetime(1899, 12, 30)
    rows = [["Date", "Time", "v"], *([day, clock + datetime.timedelta(hours=hours), 1] for hours in (12, 24))]
    assert read(workbook({"Data": rows})).times == [T2 - 43_200_000, T2]
    sentinel = clock + datetime.timedelta(days=1)
    assert read(workbook({"Data": [["time", "due"], [day, sentinel]]}))["due"] == ["1900-01-01"]
