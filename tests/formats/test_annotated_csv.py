"""InfluxDB's annotated CSV through ``iotpool import``."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from iotpool.formats import annotated_csv
from tests.support.imports import run_import, stored

NOON = 1_714_564_800_000
RANGE = "2024-01-01T00:00:00Z,2025-01-01T00:00:00Z"


@pytest.fixture
def load(iotdb_server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))

    def load(text, *options):
        path = tmp_path / "bucket.csv"
        path.write_bytes(text.replace("\n", "\r\n").encode())
        return run_import(path, "--url", iotdb_server.url, *options)

    return load


def result_table(kind, tags, *rows):
    """A table of a query's result. Each row is ``second,value,field,measurement,tags``."""
    heading = [
        "#group,false,false,true,true,false,false,true,true" + ",true" * len(tags),
        f"#datatype,string,long,{'dateTime:RFC3339,' * 3}{kind},string,string" + ",string" * len(tags),
        "#default,_result,,,,,,," + "," * len(tags),
        ",".join([",result,table,_start,_stop,_time,_value,_field,_measurement", *tags]),
    ]
    lines = [f",,0,{RANGE},2024-05-01T12:00:0{row[0]}Z{row[1:]}" for row in rows]
    return "\n".join([*heading, *lines]) + "\n\n"


def bucket(kiln, fan):
    return (
        result_table("double", ["zone"], f"0,810,temp,{kiln},a", f"1,811.5,temp,{kiln},a", f"0,2,rpm,{fan},")
        + result_table("long", ["zone"], f"0,9007199254740993,count,{kiln},a")
        + result_table("string", ["zone"], f"0,007,lot,{kiln},a", f'1,"a,""b""\n#c",lot,{kiln},a')
        + result_table("boolean", [], f"0,true,on,{fan}")
    )


KILN = [
    {"time": NOON, "temp": 810.0, "count": 2**53 + 1, "lot": "007"},
    {"time": NOON + 1000, "temp": 811.5, "lot": 'a,"b"\r\n#c'},
]
FAN = [{"time": NOON, "rpm": 2.0, "on": True}]


def test_a_whole_bucket_becomes_tables(load, table_pool, table):
    result = load(bucket(table, f"{table}_fan"), "--database", "test")
    assert (result.status, result.counts) == (0, (7, 7, 0)), result.text
    assert stored(table_pool, table) == [row | {"zone": "a"} for row in KILN]
    assert stored(table_pool, f"{table}_fan") == FAN
    assert type(stored(table_pool, f"{table}_fan")[0]["rpm"]) is float


@pytest.mark.parametrize("lot_bytes", [annotated_csv.LOT_BYTES, 16])
def test_a_whole_bucket_becomes_a_tree(load, tree_pool, device, monkeypatch, lot_bytes):
    monkeypatch.setattr(annotated_csv, "LOT_BYTES", lot_bytes)
    assert load(bucket("kiln", "fan"), "--to", device).counts == (7, 7, 0)
    assert (stored(tree_pool, f"{device}.kiln.a"), stored(tree_pool, f"{device}.fan")) == (KILN, FAN)


def test_a_pivoted_result_takes_its_tags_from_the_group(load, tree_pool, device):
    text = (
        "#group,false,false,false,true,true,false,false,false,false\n"
        "#datatype,string,long,dateTime:RFC3339,string,string,string,unsignedLong,base64Binary,dateTime\n"
        "#default,_result,,,,a,,5,,\n"
        ",result,table,_time,_measurement,zone,state,count,raw,serviced\n"
        ",,0,2024-05-01T12:00:00Z,kiln,,NA,,AAE=,2024-01-01T00:00:00Z\n"
    )
    assert load(text, "--to", device).counts == (1, 4, 0)
    (row,) = tree_pool.query(f"select state, count, raw, serviced from {device}.kiln.a")
    assert row[1:] == ("NA", 5, b"\0\1", datetime(2024, 1, 1, tzinfo=UTC))


def test_a_file_made_for_influx_write(load, tree_pool, device):
    text = (
        "#constant measurement,kiln\n#constant tag,hall,n\n"
        "#datatype tag,field,field,ignored,dateTime:number\n"
        f"zone,temp,count,note,time\na,1,2i,x,{NOON * 10**6}\n"
    )
    assert load(text, "--to", device).counts == (1, 2, 0)
    assert repr(stored(tree_pool, f"{device}.kiln.n.a")[0]["count"]) == "2"


def test_bad_lines_are_rejected_with_their_annotations(load, tree_pool, device):
    text = result_table("long", [], "0,1,v,m", "1,x,v,m", "2,3,v", '3,"4,v,m', '4,"5",v,m', "5,6,,m")
    result = load(text, "--to", device)
    assert (result.status, result.counts) == (1, (2, 2, 4)), result.text
    assert all(f"line {number}:" in result.text for number in (6, 7, 8, 10))
    rejects = Path(*result.report["rejects_files"]).read_text()
    for wrong, right in ("x,v", "2,v"), ("3,v\n", "3,v,m\n"), ('"4', "4"), ("6,,", "6,v,"):
        rejects = rejects.replace(wrong, right)
    assert load(rejects, "--to", device).counts == (4, 4, 0)
    assert [row["v"] for row in stored(tree_pool, f"{device}.m")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("#datatype,string,string\n,error,reference\n,out of memory,\n", "line 8: InfluxDB reports an error"),
        (",result,table,_time,_value\n", "no #datatype"),
        ("#timezone -0600\n#datatype double,dateTime\nv,time\n", "#timezone is not supported"),
        ('#datatype "double:,.",dateTime\nv,time\n', "'double:,.' of 'v' is not supported"),
    ],
)
def test_a_table_that_cannot_be_read_stops_the_import(load, device, more, message):
    result = load(result_table("long", [], "0,1,v,m") + more, "--to", device)
    assert result.status == 2 and message in result.text
