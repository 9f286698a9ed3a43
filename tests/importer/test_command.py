"""``iotpool import`` against a real server: what is stored, the counts and the exit status."""

import codecs
import gzip
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

import iotpool
from iotpool.cli import main
from iotpool.importer import import_files, run
from iotpool.importer.rejects import Rejects
from iotpool.ingest import bulk
from iotpool.local.folder import free_port
from iotpool.tsfile import thresholds
from tests.support.imports import COMMAND, run_import, stored
from tests.support.users import new_user

EDGES = codecs.BOM_UTF8 + b"time,v\r\n1,1.5\r\n2,2.5\r\n3,3.5"
EDGE_ROWS = [{"time": 1, "v": 1.5}, {"time": 2, "v": 2.5}, {"time": 3, "v": 3.5}]


@pytest.fixture
def into_device(iotdb_server, device):
    return lambda *arguments, **options: run_import(
        *arguments, "--url", iotdb_server.url, "--to", device, **options
    )


@pytest.fixture
def into_table(iotdb_server, table_pool, table):
    return lambda *arguments: run_import(
        *arguments, "--url", iotdb_server.url, "--database", "test", "--to", table
    )


def test_it_says_what_it_understood_and_what_it_stored(into_device, write, tree_pool, device):
    result = into_device(write(EDGES))
    assert (result.status, result.counts, result.report["durable"]) == (0, (3, 3, 0), True)
    assert stored(tree_pool, device) == EDGE_ROWS
    for words in (device, "time: ms since 1970", "v  DOUBLE", "Stored 3 rows (3 points)"):
        assert words in result.text


def test_a_closed_port_fails_with_true_counts(write):
    result = run_import(
        write(EDGES), "--url", f"iotdb://root:s3cret@127.0.0.1:{free_port()}", "--to", "root.a.b"
    )
    assert (result.status, result.counts, result.report["durable"]) == (3, (0, 0, 0), False)
    assert "s3cret" not in result.text + str(result.report)


def test_a_refusing_server_fails_with_true_counts(into_device, write, tree_pool, device):
    with new_user(tree_pool) as login:
        as_user = ["--username", login["username"], "--password", login["password"]]
        refused = into_device(write(EDGES), *as_user)
        assert (refused.status, refused.counts, stored(tree_pool, device)) == (3, (0, 0, 0), [])
        tree_pool.execute(f"GRANT WRITE ON root.test.** TO USER {login['username']}")
        result = into_device(write(EDGES), *as_user)
    assert (result.status, result.counts, result.report["durable"]) == (0, (3, 3, 0), False)
    assert "not known to be on disk" in result.text


def test_rejected_lines_can_be_mended_and_imported(into_device, write, tree_pool, device, tmp_path):
    rejects = tmp_path / "bad.csv"
    result = into_device(write("time,a,b\n1,1,1\n,2,2\n3,3\n4,4,4,4\n5,5,5\n"), "--rejects", rejects)
    assert (result.status, result.counts) == (1, (2, 4, 3))
    assert "line 3: the time is missing" in result.text
    rejects.write_text(
        rejects.read_text().replace(",,2", ",2,2").replace("3,3\n", "3,3,3\n").replace("4,4,4,4", "4,4,4")
    )
    assert into_device(rejects).counts == (3, 6, 0)
    assert stored(tree_pool, device) == [{"time": n, "a": n, "b": n} for n in range(1, 6)]


def test_a_failure_to_write_rejects_still_gives_true_counts(into_device, write, monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Rejects, "_open", full_disk)
    result = into_device(write("time,v\n1,1\nx,2\n"))
    assert (result.status, result.counts[:2], "No space" in result.report["error"]) == (2, (1, 1), True)


@pytest.mark.parametrize(
    ("error", "status", "words"), [(MemoryError, 2, "out of memory"), (KeyError, 4, "failed")]
)
def test_a_crash_is_not_taken_for_rejected_rows(into_device, write, monkeypatch, error, status, words):
    def fail(*_):
        raise error("v")

    monkeypatch.setattr(run.StepSender, "send", fail)
    result = into_device(write(EDGES))
    assert (result.status, words in result.text, result.report["durable"]) == (status, True, False)


def test_the_summary_counts_skipped_lines_and_overwritten_values(into_device, write, tree_pool, device):
    path = write("1,1\n\n1,2\n")
    result = into_device(
        path, "--names", "t,a", "--rename", "a=b", "--tag", "site=x=y", "--duplicates", "last"
    )
    assert (result.report["skipped"], result.report["overwritten"]) == ({"blank": 1}, 1)
    assert all(words in result.text for words in ("Skipped 1 line: 1 blank", "1 value gave way"))
    assert stored(tree_pool, f"{device}.`x=y`") == [{"time": 1, "b": 2}]


def test_the_summary_says_when_only_the_version_made_it_slow(old_server, write, device, monkeypatch):
    monkeypatch.setattr(bulk, "_POINTS_FOR_ADVICE", 1)
    for threshold in ("too_small", "too_far", "too_thin"):
        monkeypatch.setattr(thresholds, threshold, lambda *_: None)
    result = run_import(write(EDGES), "--url", old_server.url, "--to", device)
    assert "upgrade the server" in result.report["speed_advice"]
    assert result.report["speed_advice"] in result.text


def test_the_function_restores_an_export(iotdb_server, tree_pool, write, device, tmp_path):
    import_files(tree_pool, write(EDGES), device, types={"v": "FLOAT"})
    arguments = ["export", device, "--url", iotdb_server.url, "--output", str(tmp_path / "saved")]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    with pytest.raises(iotpool.DataError, match="restored alone"):
        import_files(tree_pool, tmp_path / "saved", only_new=True)
    assert import_files(tree_pool, tmp_path / "saved", f"{device}_2").points == 3
    assert stored(tree_pool, f"{device}_2") == EDGE_ROWS


def test_empty_cells_make_no_series(iotdb_server, write, tree_pool, device):
    result = run_import(write(f"Time,{device}.x.s,{device}.y.s\n1,,7\n2,,\n"), "--url", iotdb_server.url)
    assert (result.status, result.counts) == (0, (1, 1, 0))
    assert [row[0] for row in tree_pool.query(f"SHOW TIMESERIES {device}.**")] == [f"{device}.y.s"]


def test_an_existing_series_rejects_only_the_cells_that_it_cannot_hold(into_device, write, tree_pool, device):
    tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(n INT32, code TEXT, f FLOAT)")
    result = into_device(write("time,n,code,f\n1,7,1.50,0.5\n2,3000000000,2,\n3,1.5,,\n4,,,1e300\n"))
    assert (result.status, result.counts) == (1, (2, 4, 3))
    assert stored(tree_pool, device) == [
        {"time": 1, "n": 7, "code": "1.50", "f": 0.5},
        {"time": 2, "code": "2"},
    ]


def test_tags_and_attributes_make_a_table_which_then_knows_them(into_table, write, table_pool, table):
    first = into_table(
        write("time,Site,Model,RPM\n1,007,X,900\n1,,Y,901\n"), "--tags", "site", "--attributes", "Model"
    )
    second = into_table(write("rpm,time,site\n902,2,007\n,3,007\n"))
    assert (first.counts, second.counts[1:]) == ((2, 2, 0), (1, 0))
    assert [row[::2] for row in table_pool.query(f"DESCRIBE {table}")][1:] == [
        ("site", "TAG"),
        ("model", "ATTRIBUTE"),
        ("rpm", "FIELD"),
    ]
    assert {"time": 2, "site": "007", "model": "X", "rpm": 902} in stored(table_pool, table)
    wrong = into_table(write("time,rpm,v\n4,1,1\n"), "--tags", "rpm")
    assert (wrong.status, "another kind of column" in wrong.text) == (2, True)
    assert into_table(write("time,site,model,rpm\n5,a,Z,\n")).counts == (0, 0, 1)
    assert first.counts[0] + second.counts[0] == len(stored(table_pool, table))


@pytest.mark.parametrize(("name", "tags"), [("SITE", "Site"), ("SITE", "Site,SITE"), ("TIME", "TIME")])
def test_a_tag_that_a_table_would_merge_with_another_column_is_refused(into_table, write, name, tags):
    result = into_table(write(f"t,Site,{name},v\n1,a,b,1\n"), "--tags", tags, "--time", "t")
    assert (result.status, result.counts, "rename" in result.text) == (2, (0, 0, 0), True)


def test_a_historians_file_is_pivoted(into_device, into_table, write, tree_pool, table_pool, device, table):
    path = write("time,unit,tag,value\n1,u1,Flow.PV,1.5\n1,u1,state,OPEN\n2,u1,Flow.PV,2\n3,u1,Flow.PV,Bad\n")
    for load in (into_device, into_table):
        assert load(path, "--tags", "unit", "--pivot", "tag,value").counts == (3, 3, 1)
    assert stored(tree_pool, f"{device}.u1") == [
        {"time": 1, "`Flow.PV`": 1.5, "state": "OPEN"},
        {"time": 2, "`Flow.PV`": 2},
    ]
    assert stored(table_pool, table)[0] == {"time": 1, "unit": "u1", "flow.pv": 1.5, "state": "OPEN"}


def test_two_values_for_one_time_are_refused_before_anything_is_sent(into_device, write, tree_pool, device):
    path = write("Title\ntime,v\n1,1\n\n2,2\n2,3\n")
    for dry_run in (["--dry-run"], []):
        result = into_device(path, *dry_run)
        assert (result.status, result.counts, stored(tree_pool, device)) == (2, (0, 0, 0), [])
        assert "data.csv, line 6" in result.text
        assert "--duplicates last" in result.text
    assert into_device(path, "--duplicates", "last").status == 0
    assert stored(tree_pool, device) == [{"time": 1, "v": 1}, {"time": 2, "v": 3}]


def test_a_conflict_found_after_writing_began_is_a_reject(into_device, write, tree_pool, device, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_BYTES", 1)
    result = into_device(write("Time,v\n1,1\n2,2\n", "a.csv"), write("time,v\n2,3\n4,4\n", "b.csv"))
    assert (result.status, result.counts) == (1, (3, 3, 1))
    assert "b.csv, line 2" in result.text
    assert [row["v"] for row in stored(tree_pool, device)] == [1, 2, 4]


def test_a_dry_run_checks_everything_and_writes_nothing(into_device, write, tree_pool, device, tmp_path):
    path = write("time,v\n1,1\n2,2\n3,ERR\n")
    offline = run_import(path, "--dry-run", "--url", f"127.0.0.1:{free_port()}", "--to", device)
    for result in (into_device(path, "--dry-run"), offline):
        assert (result.status, result.counts, result.report["durable"]) == (1, (2, 2, 1), False)
    assert "cannot be checked" in offline.text
    assert list(tree_pool.query(f"SHOW TIMESERIES {device}.**")) == []
    assert list(tmp_path.iterdir()) == [path]


def test_standard_input_may_be_compressed(into_device, tree_pool, device):
    assert into_device("-", stdin=gzip.compress(EDGES)).counts == (3, 3, 0)
    assert stored(tree_pool, device) == EDGE_ROWS


@pytest.mark.parametrize("method", ["tablets", "tsfile"])
def test_every_type_arrives_by_either_method(tree_pool, write, device, method):
    names = (
        "b(BOOLEAN),i(INT32),l(INT64),f(FLOAT),d(DOUBLE),t(TEXT),s(STRING),ts(TIMESTAMP),day(DATE),x(BLOB)"
    )
    path = write(f"time,{names}\n1,true,2,{2**53 + 1},0.5,0.1,a,b,1970-01-01T00:00:09Z,2024-01-02,0xcafe\n")
    assert import_files(tree_pool, path, device, method=method).points == 10
    result = tree_pool.query(f"SELECT b, i, l, f, d, t, s, ts, day, x FROM {device}")
    assert [kind.name for kind in result.types[1:]] == [name.split("(")[1][:-1] for name in names.split(",")]
    (row,) = result.rows(ticks=True)
    assert (*row[:9], str(row[9]), row[10]) == (
        1,
        True,
        2,
        2**53 + 1,
        0.5,
        0.1,
        "a",
        "b",
        9000,
        "2024-01-02",
        b"\xca\xfe",
    )


def test_the_function_takes_the_pools_zone_and_unit_unless_told(iotdb_server, write, device):
    with iotpool.SessionPool(iotdb_server.url, zone_id="+08:00", time_unit="s") as pool:
        import_files(pool, [write("time,v\n1970-01-02,1\n")], device)
        import_files(pool, write("time,v\n1970-01-02,2\n"), device, zone="UTC")
        import_files(pool, str(write("time,v\n5,3\n")), device)
        assert [row["time"] for row in stored(pool, device)] == [5000, 57_600_000, 86_400_000]


def test_import_datas_flags_keep_their_meaning(
    iotdb_server, write, tree_pool, table_pool, device, table, tmp_path
):
    host, port = iotdb_server.url.split(":")
    flags = [
        "-ft",
        "csv",
        "-h",
        host,
        "-p",
        port,
        "-u",
        "root",
        "-pw",
        "root",
        "-tz",
        "-05:00",
        "-tp",
        "ms",
        "-tn",
        "8",
    ]
    path = write(f"Time,{device}.v\n1970-01-01 00:00:00,1\n5,2\nx,3\n")
    assert run_import(*flags, "-s", path, "-aligned", "false", "-fd", tmp_path / "failed").counts == (2, 2, 1)
    assert stored(tree_pool, device) == [{"time": 5, "v": 2}, {"time": 18_000_000, "v": 1}]
    assert [str(row[1]).lower() for row in tree_pool.query(f"SHOW DEVICES {device}")] == ["false"]
    assert os.listdir(tmp_path / "failed") == ["data.rejects.csv"]

    table_pool.execute(f"CREATE TABLE {table} (site STRING TAG, note TEXT FIELD)")
    folder = write('time,site,note,extra\n1,"north","C:\\\\new",1.5\n', "in/a.txt").parent
    assert (
        run_import(*flags, "-sql_dialect", "table", "-db", "test", "-table", table, "-s", folder).status == 0
    )
    assert stored(table_pool, table) == [{"time": 1, "site": "north", "note": "C:\\new", "extra": 1.5}]


def test_import_datas_long_flags_and_its_prompt_work(iotdb_server, write, table_pool, table):
    host, port = iotdb_server.url.split(":")
    flags = (
        f"--host {host} --port={port} --database test --table {table} --timezone=+01:00 --batch_size 10"
        " --thread_num 2 --lines_per_failed_file 5 --use_ssl false -ssl_protocol TLSv1.3"
        " --type_infer int=double,float=double -pw --source"
    ).split()
    path = write("time,v\n1970-01-01 01:00:01,7\n")
    assert run_import(*flags, path, stdin="wrong\n").status == 3
    assert run_import(*flags, path, stdin="root\n").status == 0
    assert repr(stored(table_pool, table)) == repr([{"time": 1000, "v": 7.0}])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-ft", "tsfile"], "-ft must be csv"),
        (["-ti", "int=float"], "--type"),
        (["-db", "plant"], "go together"),
        (["-tz"], "needs a value"),
        (["--type", "v"], "COL=TYPE"),
        (["--type", "v=REAL"], "unknown type"),
        (["--zone", "Mars/Base"], "unknown time zone"),
        (["--encoding", "base64"], "not a known text encoding"),
        (["--tags", "site"], "the columns are time, v"),
        (["--attributes", "v"], "--database"),
        (["--to", "pumps"], "a table needs --database"),
        (["--watch", "--verify"], "cannot be used with"),
        (["--tag", "a=1", "--tags-from-name", "{a}.csv"], "both give"),
        (["--only-new", "-"], "is not a file"),
        (["--watch", "missing"], "no such file"),
        (["--pivot", "v"], "two columns"),
        (["--local", "folder"], "not both"),
        (["missing.csv"], "no such file"),
    ],
)
def test_bad_usage_exits_with_2(iotdb_server, device, write, arguments, message):
    result = run_import("--url", iotdb_server.url, "--to", device, write(EDGES), *arguments, "-u", "root")
    assert (result.status, message in result.text) == (2, True), result.text


def test_a_terminal_gets_a_progress_bar_and_pandas_is_not_loaded(iotdb_server, write, device):
    ours, theirs = pty.openpty()
    arguments = [write("time,v\x1b[2J\n1,1\n"), "--url", iotdb_server.url, "--to", device, "--null", "x"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    report_modules = "import atexit, runpy, sys; atexit.register(lambda: print('pandas' in sys.modules));"
    command = [sys.executable, "-c", f"{report_modules} runpy.run_module('iotpool', run_name='__main__')"]
    done = subprocess.run(
        [*command, COMMAND[-1], *arguments], stdout=subprocess.PIPE, stderr=theirs, env=environment
    )
    bar = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert (done.returncode, done.stdout.splitlines()[-1], b"\x1b" in done.stdout) == (0, b"False", False)
    assert all(words in bar for words in ("Storing", "bytes", "0:00:00"))
