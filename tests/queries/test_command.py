import csv
import datetime as dt
import io
import json
import os
import pty
import subprocess
import sys

import pyarrow.parquet
import pytest
from click.testing import CliRunner

from iotpool import Tablet
from iotpool.cli import main

START = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
FORMULAS = ["=1+1", "+cmd|x", "-2+3", "@SUM(A1)", "\t=1", " =1"]


@pytest.fixture
def run(iotdb_server):
    def invoke(sql, *options):
        arguments = ["query", sql, "--url", iotdb_server.url, "--database", "test", *map(str, options)]
        return CliRunner().invoke(main, arguments)

    return invoke


@pytest.fixture
def sql(table_pool, table):
    columns = {
        "n": [2**53 + 1, None],
        "x": [1.0, float("inf")],
        "ok": [True, None],
        "note": ['a,"b"\n泵', ""],
        "raw": [b"\0\xff", None],
        "d": [dt.date(2024, 2, 29), None],
    }
    table_pool.insert_tablet(Tablet(table, [START, START + dt.timedelta(milliseconds=1)], columns))
    return f"select time, {', '.join(columns)} from {table} order by time"


@pytest.fixture
def texts(table_pool, table):
    def store(values):
        table_pool.insert_tablet(Tablet(table, range(len(values)), {"note": values, "n": [-1] * len(values)}))
        return f"select note, n from {table} order by time"

    return store


def test_a_table_shows_every_value_whole(run, sql):
    result = run(sql, "--zone", "+08:00")
    assert (result.exit_code, result.stderr) == (0, "2 rows\n")
    assert result.stdout.splitlines() == [
        "time                                          n    x  ok    note         raw     d",
        "-----------------------------  ----------------  ---  ----  -----------  ------  ----------",
        "2024-01-01T08:00:00.000+08:00  9007199254740993  1.0  true  'a,\"b\"\\n泵'  0x00ff  2024-02-29",
        "2024-01-01T08:00:00.001+08:00              null  inf  null  ''           null    null",
    ]


def test_text_cannot_act_on_the_terminal_or_pass_for_null(run, texts):
    values = ["\x1b[2J", "\x9b31m", "\u202eabc", "null", None, "[bold]x[/]"]
    cells = [line.split()[0] for line in run(texts(values)).stdout.splitlines()[2:]]
    assert cells == [r"'\x1b[2J'", r"'\x9b31m'", r"'\u202eabc'", "'null'", "null", "[bold]x[/]"]


def test_csv_tells_null_from_empty_text(run, sql, tmp_path):
    assert run(sql, "-o", tmp_path / "out.csv").exit_code == 0
    assert (tmp_path / "out.csv").read_text() == (
        '"time","n","x","ok","note","raw","d"\n'
        '2024-01-01T00:00:00.000+00:00,9007199254740993,1.0,true,"a,""b""\n泵",0x00ff,2024-02-29\n'
        '2024-01-01T00:00:00.001+00:00,,inf,,"",,\n'
    )


def test_csv_disarms_formulas_and_says_so(run, texts):
    harmless = ["-5", "+1.5e3", "a=b"]
    sql = texts(FORMULAS + harmless).replace("note", 'note as "=h"')

    def read(result):
        return list(csv.reader(io.StringIO(result.stdout)))

    guarded, verbatim = run(sql, "--format", "csv"), run(sql, "--format", "csv", "--verbatim")
    expected = ["'" + text for text in FORMULAS] + harmless
    assert read(guarded) == [["'=h", "n"]] + [[text, "-1"] for text in expected]
    assert "formula: 7 in the header, '=h'" in guarded.stderr
    assert [row[0] for row in read(verbatim)] == ["=h", *FORMULAS, *harmless]
    assert "formula" not in verbatim.stderr


def test_json_lines_are_strict_json(run, sql, tmp_path):
    run(sql, "-o", tmp_path / "out.jsonl")
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert list(first) == ["time", "n", "x", "ok", "note", "raw", "d"]
    assert list(first.values())[1:] == [2**53 + 1, 1.0, True, 'a,"b"\n泵', "0x00ff", "2024-02-29"]
    assert list(second.values()) == ["2024-01-01T00:00:00.001+00:00", None, "inf", None, "", None, None]


@pytest.mark.parametrize("rest", ["", " offset 2"])
def test_parquet_keeps_types(run, sql, table_pool, tmp_path, rest):
    run(sql + rest, "-o", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet") == table_pool.query(sql + rest).to_arrow()


@pytest.mark.parametrize("options", [(), ("--format", "csv"), ("--format", "jsonl")])
def test_every_page_is_written(run, texts, options):
    result = run(texts([f"<{row}>" for row in range(20_000)]), *options)
    assert result.stdout.count("<") == 20_000
    assert result.stderr == "20,000 rows\n"


def test_a_time_in_no_calendar_year_stays_a_number(run, table_pool, table):
    table_pool.execute(f"create table {table}(t timestamp field)")
    table_pool.execute(f"insert into {table}(time, t) values (1, {2**62})")
    assert run(f"select t from {table}", "--format", "csv").stdout == f'"t"\n{2**62}\n'


def test_a_failure_leaves_the_previous_file(run, sql, tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("previous")
    assert run("selekt", "-o", path).exit_code == 3
    twice = run(sql.replace("time, n", "n, n"), "-o", path)
    assert (twice.exit_code, "rename one" in twice.stderr) == (2, True)
    assert run(sql, "-o", tmp_path / "out.xyz").exit_code == 2
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "previous")


def test_a_statement_without_a_result_says_ok(run, table_pool, table):
    result = run(f"create table {table}(a double field)")
    assert (result.exit_code, result.stdout, result.stderr) == (0, "", "OK\n")


def test_raw_formats_are_not_written_to_a_terminal(iotdb_server):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "iotpool", "query", "show version", "--format", "csv"]
    done = subprocess.run(
        [*command, "--url", iotdb_server.url], stdout=theirs, stderr=subprocess.PIPE, text=True
    )
    os.close(ours)
    os.close(theirs)
    assert (done.returncode, "terminal" in done.stderr) == (2, True)


def test_an_ascii_locale_takes_and_shows_any_text(iotdb_server, texts):
    sql = texts(["泵"]).replace("order by", "where note = '泵' order by")
    locale = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "iotpool", "query", sql, "--url", iotdb_server.url, "--database", "test"]
    done = subprocess.run(command, env=os.environ | locale, capture_output=True)
    assert (done.returncode, done.stdout.split()[-2]) == (0, rb"\u6cf5")
