"""Line protocol: the parser, and files through ``iotpool import``."""

import gzip
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fuzz import line_protocol as fuzz_target
from iotpool._core.text.line_protocol import Verdict
from iotpool.formats import line_protocol, measurements
from iotpool.formats.line_protocol import read_points, recognizes
from tests.support.imports import peak_memory_of_import, run_import, stored

NOON = 1_714_564_800_000
NS = NOON * 10**6


@pytest.fixture
def load(iotdb_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def load(content, *options):
        path = tmp_path / "points.lp"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return run_import(path, "--url", iotdb_server.url, *options)

    return load


@pytest.mark.parametrize(
    ("line", "point"),
    [
        (rb"my\ kiln\,a\=b v=1", ("my kiln,a\\=b", {}, {"v": 1.0}, None)),
        (rb"m,z\=\ =a\,b\\,a=C:\dir f\ \,=-2i -5", ("m", {"a": "C:\\dir", "z= ": "a,b\\"}, {"f ,": -2}, -5)),
        (rb'"m",t="x" s="a \"b\", \\ \n=" 1', ('"m"', {"t": '"x"'}, {"s": 'a "b", \\ \\n='}, 1)),
        (
            b'  m  a=t,b=FALSE,c="",d=-.5e+1,e=7u  1 \r\n',
            ("m", {}, {"a": True, "b": False, "c": "", "d": -5.0, "e": 7}, 1),
        ),
        (
            b"m a=-9223372036854775808i,b=18446744073709551615u",
            ("m", {}, {"a": -(2**63), "b": 2**64 - 1}, None),
        ),
        ('炉,t=🍭 s="two\nlines" 2'.encode(), ("炉", {"t": "🍭"}, {"s": "two\nlines"}, 2)),
    ],
)
def test_syntax(line, point):
    ((_, *found),), faults = read_points(line)
    assert (repr(tuple(found)), faults) == (repr(point), [])


@pytest.mark.parametrize(
    ("verdict", "lines"),
    [
        (Verdict.BAD_MEASUREMENT, [",t=a v=1"]),
        (Verdict.BAD_TAG, ["m,t v=1", "m,t= v=1", "m,=a v=1", "m,t=a=b v=1", "m, v=1"]),
        (Verdict.REPEATED_TAG, ["m,t=a,t=b v=1"]),
        (Verdict.NO_FIELDS, ["m", "m,t=a ", "m\\"]),
        (Verdict.BAD_FIELD, ["m 1", "m =1", "m v=1, 5"]),
        (Verdict.BAD_VALUE, [f"m v={v}" for v in ["", "NaN", "on", "1.5i", "-1u", "1e", "-", "'a'", '"a"b']]),
        (Verdict.OUT_OF_RANGE, ["m v=9223372036854775808i", "m v=18446744073709551616u", "m v=1e309"]),
        (Verdict.OPEN_STRING, ['m v="a', 'm v="a\\"']),
        (Verdict.BAD_TIME, ["m v=1 1.5", "m v=1 1 2", "m v=1 -", "m v=1 9223372036854775808"]),
    ],
)
def test_a_bad_line_takes_no_other_with_it(verdict, lines):
    for line in map(str.encode, lines):
        points, faults = read_points(b"a v=1\n" + line + b"\nb v=2")
        assert ([point[1] for point in points], faults) == (["a", "b"], [(line, verdict)])


@given(st.lists(st.sampled_from([*'m,= "\\\n\r#1.-iut\0é', "m,t=a ", "v=1", " 5\n", 's="'])).map("".join))
def test_files_and_messages_are_read_alike(text):
    fuzz_target.run(text.encode())


@pytest.mark.parametrize("text", ["time,a\n1,2\n", "sensor id=5\ntime;a\n", "# note\n", ""])
def test_other_text_is_not_taken_for_it(text):
    assert not recognizes(text.encode())


def test_measurements_become_tables_with_their_types(load, table_pool, table):
    result = load(
        f'{table},zone=a temp=810,fan=1i,on=t,lot="007",note="NA" {NS}\n'
        f"{table}_2 v=1u {NS}\n"
        f"{table},zone=a late=1.5 {NS}\n"
        f"{table},zone=b,fan=big temp=7i {NS + 10**6}\n",
        *("--database", "test"),
    )
    assert (result.status, result.counts) == (0, (4, 8, 0)), result.text
    first = {"time": NOON, "zone": "a", "temp": 810.0, "fan": 1, "on": True, "lot": "007", "note": "NA"}
    second = {"time": NOON + 1, "zone": "b", "fan_tag": "big", "temp": 7.0}
    assert stored(table_pool, table) == [first | {"late": 1.5}, second]
    types = {row[0]: row[1:3] for row in table_pool.query(f"describe {table}")}
    assert [types[name][0] for name in ("temp", "fan", "lot")] == ["DOUBLE", "INT64", "STRING"]
    assert types["zone"][1] == types["fan_tag"][1] == "TAG"
    assert stored(table_pool, f"{table}_2") == [{"time": NOON, "v": 1}]


@pytest.mark.parametrize("digits", [10, 13, 16, 19])
def test_tags_become_nodes_and_the_size_of_times_tells_their_unit(load, tree_pool, device, digits):
    stamp = str(NS)[:digits]
    text = f"kiln,zone=a,hall=n\\ 1 v=1 {stamp}\nkiln,hall=s,bay=x v=2 {stamp}\nfan v=3 {stamp}"
    assert load(gzip.compress(text.encode()), "--to", device).counts == (3, 3, 0)
    for value, path in enumerate(["kiln.`n 1`.a", "kiln.x.s", "fan"], 1):
        assert stored(tree_pool, f"{device}.{path}") == [{"time": NOON, "v": value}]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("m v=1 1000\n", "--time-unit"),
        ("m v=1\nm v=2\n", "line 1: no line holds a point: the line has no timestamp"),
        (f"m v=1 {NS}\nm v=2 {NS + 5000}\n", "--duplicates last"),
        (f"m,host=a v=1 {NS}\nm,rack=a v=2 {NS + 10**9}\n", "--database"),
        (f"# DML\n# CONTEXT-DATABASE: a\nm v=1 {NS}\n# CONTEXT-DATABASE: b\n", "line 4: another database"),
    ],
)
def test_what_could_be_stored_wrongly_stops_the_import(load, tree_pool, device, text, advice):
    result = load(text, "--to", device)
    assert result.status == 2 and advice in result.text
    assert not list(tree_pool.query(f"show timeseries {device}.**"))


@pytest.mark.parametrize("lot_bytes", [measurements.LOT_BYTES, 16])
def test_every_line_is_accounted_for_and_rejects_import(load, tree_pool, device, monkeypatch, lot_bytes):
    monkeypatch.setattr(line_protocol, "LOT_BYTES", lot_bytes)
    fields = [
        "v=1",
        'v=2,s="a\n# b\nc"',
        'v="3",w=3',
        'v=4,s="torn',
        'v=5,s="x"',
        "v=6,u=9223372036854775808u",
    ]
    lines = [f"m {each} {NS + number * 10**6}" for number, each in enumerate(fields)]
    heading = "# DDL\nCREATE DATABASE plant WITH NAME autogen\n# DML\n\n"
    result = load(heading + "\n".join([*lines, "m v=7", f"m v=8 {str(NS)[:-1]}"]), "--to", device)
    assert (result.status, result.counts) == (1, (5, 7, 5)), result.text
    assert all(word in result.text for word in ("comment", "header", "blank"))
    assert stored(tree_pool, f"{device}.m")[1] == {"time": NOON + 1, "v": 2, "s": "a\n# b\nc"}
    rejects = Path(*result.report["rejects_files"]).read_text()
    numbers = [int(line.split()[2].rstrip(":")) for line in rejects.splitlines() if line.startswith("# line")]
    assert sorted(numbers) == [9, 10, 12, 13, 14]

    mended = rejects.replace('"3"', "3").replace("torn", 'torn"').replace(",u=9223372036854775808u", "")
    mended = mended.replace("v=7", f"v=7 {NS + 6 * 10**6}").replace(
        f"v=8 {NS // 10}", f"v=8 {NS + 7 * 10**6}"
    )
    assert load(mended, "--to", device).status == 0
    assert [row["v"] for row in stored(tree_pool, f"{device}.m")] == list(range(1, 9))


def test_only_the_new_lines_of_a_grown_file_are_taken(load, device):
    text = f"m v=1 {NS}\nn v=1 {NS}\n"
    assert load(text, "--to", device, "--only-new").counts == (2, 2, 0)
    result = load(text + f"m v=2 {NS + 10**9}\nm v=\n", "--to", device, "--only-new")
    assert result.counts == (1, 1, 1) and "line 4" in result.text


def test_many_fields_that_each_have_few_values(load, tree_pool, device, monkeypatch):
    monkeypatch.setattr(measurements, "CELLS_PER_PIECE", 200)
    text = "".join(f"m f{number % 40}={number} {NOON + number}\n" for number in range(400))
    assert load(text, "--to", device).counts == (400, 400, 0)
    assert stored(tree_pool, f"{device}.m") == [{"time": NOON + n, f"f{n % 40}": n} for n in range(400)]


def test_too_many_measurements_are_refused(load, device, monkeypatch):
    monkeypatch.setattr(measurements, "_MAX_TABLES", 2)
    result = load(f"a v=1 {NS}\nb v=1 {NS}\nc v=1 {NS}\n", "--to", device)
    assert result.status == 2 and "line 3: it has more measurements" in result.text


@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_the_file(iotdb_server, device, tmp_path):
    path, fields = tmp_path / "large.lp", ",".join(f"field{number}={number}.125" for number in range(10))
    with path.open("w") as file:
        file.writelines(f"m{n % 7},unit=u{n % 100} {fields} {NOON + n}\n" for n in range(5_000_000))
    report, peak = peak_memory_of_import(path, "--url", iotdb_server.url, "--to", device, "--dry-run")
    assert report["points"] == 50_000_000 and peak < 600e6 < path.stat().st_size
