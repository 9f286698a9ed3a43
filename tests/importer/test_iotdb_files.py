"""What import-data reads and export-data writes."""

import pytest

from iotpool.errors import DataError

D1, D2 = "root.plant.p1", "root.plant.`p.2`"


def test_paths_and_types_in_the_header(read):
    outcome = read(f"Time,{D1}.rpm(INT32),{D2}.rpm,{D2}.`a\\,(b)`(TEXT)\n1,900,1.5,12\n2,,,\n", target=None)
    assert outcome.points == {(D1, "rpm"): {1: 900}, (D2, "rpm"): {1: 1.5}, (D2, "a,(b)"): {1: "12"}}
    assert list(outcome.types.values()) == ["INT32", "DOUBLE", "TEXT"]


def test_a_device_on_each_line(read, any_piece_size):
    content = f'Time,Device,rpm(FLOAT),`a.b`,speed(rpm)\n1,{D1},900,"x",1\n1,{D2},,"y",2\n2,plant,1,"z",3\n'
    outcome = read(content, target=None)
    assert outcome.points == {
        (D1, "rpm"): {1: 900.0},
        (D1, "a.b"): {1: "x"},
        (D1, "speed(rpm)"): {1: 1},
        (D2, "a.b"): {1: "y"},
        (D2, "speed(rpm)"): {1: 2},
    }
    assert outcome.rejected_lines == [4]


def test_a_device_column_without_paths_is_an_ordinary_one(read):
    assert read('Time,Device,note\n1,pump,"a""b"\n').points == {"Device": {1: "pump"}, "note": {1: 'a"b'}}


ESCAPED = {
    r'"a\,b"': "a,b",
    "`a,b`": "a,b",
    "`a``b`": "a`b",
    '"a""b"': 'a""b',
    r'"a\"b"': r"a\"b",
    r"a\:b": r"a\:b",
    '"say "hi""': 'say "hi"',
    r'"C:\\new"': r"C:\new",
    r'"ends\\"': "ends\\",
    r"x\ny\tz": "x\ny\tz",
    "two\\\nlines": "two\nlines",
    "two\\\r\nlines": "two\r\nlines",
    "'x'": "'x'",
    "a`b": "a`b",
    '""': "",
    '"""': '"',
    '" 温度 "': " 温度 ",
    "null": "null",
}


def test_iotdbs_quoting(read, any_piece_size):
    content = (
        f"Time,{D1}.s,{D1}.n\r\n" + "".join(f"{n},{cell},1\r\n" for n, cell in enumerate(ESCAPED)) + "x,y,z"
    )
    outcome = read(content, target=None)
    assert outcome[D1, "s"] == list(ESCAPED.values())
    assert outcome.rejected_lines == [len(ESCAPED) + 4]


def test_lines_that_backslashes_join_are_rejected_as_one(read):
    outcome = read(f"Time,{D1}.s\n1,a\n" + "a\\\n" * 1000 + "a\nx,b\n", target=None)
    assert outcome.rejected_lines == [3, 1004]


def test_quoted_digits_in_an_export_are_text(read, any_piece_size):
    outcome = read(f'Time,{D1}.code,{D1}.on\n1,"12","false"\n2,,true\n3,"1.50",true\n', target=None)
    assert outcome.points == {(D1, "code"): {1: "12", 3: "1.50"}, (D1, "on"): {1: False, 2: True, 3: True}}


def test_standard_quoting_under_an_iotdb_header(read, any_piece_size):
    outcome = read(f'Time,{D1}.s\n1,"a""b"\n2,C:\\new\n3,"c,d"\n', target=None)
    assert outcome[D1, "s"] == ['a"b', "C:\\new", "c,d"]


@pytest.mark.parametrize(
    ("name", "cell", "text"),
    [
        ("dump0_0.csv", r'"C:\\new"', r"C:\new"),
        ("renamed.csv", r'"a\,b"', "a,b"),
        ("renamed.csv", '"say "hi""', 'say "hi"'),
        ("renamed.csv", r'"C:\data"', r"C:\data"),
        ("renamed.csv", '"a""b"', 'a"b'),
    ],
)
def test_a_table_export_is_known_by_its_name_or_its_escapes(read, name, cell, text):
    assert read(f'time,site,note\r\n2024-01-01T00:00:00.000Z,"north",{cell}\r\n', name)["note"] == [text]


def test_backslashes_that_fit_both_dialects_stop_the_import(read):
    content = 'time,site,note\n1,"north","C:\\new"\n'
    with pytest.raises(DataError, match="--dialect"):
        read(content)
    assert read(content, dialect="standard")["note"] == ["C:\\new"]
    assert read(content, dialect="iotdb")["note"] == ["C:\new"]
    assert read(content.replace('"', ""))["note"] == ["C:\\new"]


@pytest.mark.parametrize(
    ("header", "target", "message"),
    [
        (f"Time,{D1}.s,{D1}.s", None, "has two columns"),
        (f"Time,{D1}.s,{D1}.`s`(INT32)", None, "would be one series"),
        (f"Time,{D1}.s,{D1}.*", None, "is not a path"),
        (f"Time,{D1}.s,other", None, "--to"),
        (f"Time,{D1}.s,{D1}.t", "root.other.d", "leave out --to"),
    ],
)
def test_a_header_that_would_lose_a_column_is_refused(read, header, target, message):
    with pytest.raises(DataError, match=message):
        read(f"{header}\n1,2,3\n", target=target)
