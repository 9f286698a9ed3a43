"""``--only-new`` and its ledger."""

import codecs
import gzip
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from iotpool.errors import DataError
from iotpool.importer import import_files
from tests.support.imports import run_import, stored
from tests.support.users import new_user


@pytest.fixture
def sync(iotdb_server, device, tmp_path):
    return lambda *more: run_import(
        tmp_path, "--url", iotdb_server.url, "--to", device, "--zone", "UTC", "--only-new", *more
    )


@pytest.fixture
def values(tree_pool, device):
    return lambda: [row["v"] for row in stored(tree_pool, device)]


def append(path, content):
    with path.open("ab") as file:
        file.write(content.encode() if isinstance(content, str) else content)


def test_daily_files_of_three_turbines_are_kept_in_step(iotdb_server, table_pool, table, write, tmp_path):
    def write_day(turbine, day):
        """Each file repeats the first row of the next, and a column changes its name on day 10."""
        start = datetime(2024, 1, 1) + timedelta(days=day)
        rows = [f"{start + timedelta(hours=hour):%d/%m/%Y %H:%M},{day * 24 + hour}\n" for hour in (0, 12, 24)]
        write(f"Time,{'kW' if day < 10 else 'power'}\n{''.join(rows)}", f"{turbine}_{start:%F}.csv")

    for turbine in ("T1", "T2", "T3"):
        for day in range(32):
            write_day(turbine, day)
    command = [tmp_path, "--url", iotdb_server.url, "--database", "test", "--to", table, "--zone", "UTC"]
    command += ["--tags-from-name", "{turbine}_*.csv", "--rename", "kW=power", "--only-new"]
    first = run_import(*command)
    assert (first.status, first.counts) == (0, (3 * 96, 3 * 65, 0)), first.text
    write_day("T2", 32)  # Only the earlier files show that 03/02/2024 is in February.
    second = run_import(*command)
    assert (second.status, second.counts, second.report["unchanged_files"]) == (0, (3, 3, 0), 96), second.text
    totals = table_pool.query(f"SELECT turbine, count(power), max(power) FROM {table} GROUP BY 1 ORDER BY 1")
    assert list(totals) == [("T1", 65, 768), ("T2", 67, 792), ("T3", 65, 768)]
    assert run_import(*command, "--verify").status == 0


def test_stored_files_are_not_even_opened(tree_pool, device, write, tmp_path):
    path = write("time,v\n1,1\n")
    assert import_files(tree_pool, tmp_path, device, only_new=True).rows == 1
    script = f"""
import sys
from iotpool.cli import main
sys.addaudithook(lambda event, arguments: event == "open" and print("opened", arguments[0]))
main(["import", {str(tmp_path)!r}, "--url", {str(tree_pool.client.executor.settings.addresses[0])!r},
      "--to", {device!r}, "--only-new"])
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert ("opened" in output, "Nothing new in 1 file" in output, str(path) in output) == (True, True, False)


@pytest.mark.parametrize(
    ("first", "added"),
    [
        ("Title\r\ntime,v\r\n1,1\r\n", "2,2.5\r\nx,3\r\n"),
        ('\n\n{"time": 1, "v": 1}\n', '{"time": 2, "v": 2.5}\n{"time": "x", "v": 3}\n'),
    ],
)
def test_only_the_new_lines_of_a_grown_file_are_taken(sync, values, write, tree_pool, device, first, added):
    path = write(first)
    assert sync().counts == (1, 1, 0)
    tree_pool.execute(f"INSERT INTO {device}(time, v) ALIGNED VALUES (1, 100)")
    append(path, added)
    result = sync()
    assert (result.counts, values(), "line 5" in result.text) == ((1, 1, 1), [100, 2.5], True)
    assert (sync().status, sync().counts) == (0, (0, 0, 0))


def test_a_file_of_line_protocol_grows_too(sync, write, tree_pool, device):
    path = write("m,site=a v=1 1700000000000000000\n", "points.lp")
    assert sync().counts == (1, 1, 0)
    append(path, "m,site=a v=2 1700000001000000000\nm,site=a v=")
    assert sync().counts == (1, 1, 0)
    assert [row["v"] for row in stored(tree_pool, f"{device}.m.a")] == [1, 2]


@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 17])
def test_a_log_that_is_cut_anywhere_has_each_row_stored_once(tree_pool, device, write, values, step):
    lines = ["Pump log", "time;v;note", "ms;°C;", "1;1,5;é", '2;22,25;"a;', 'b"', "", '3;3;""', "4;4,125;c"]
    content = "".join(line + "\r\n" for line in lines).encode()
    path, rows = write(b""), 0
    for start in range(0, len(content), step):
        append(path, content[start : start + step])
        try:
            report = import_files(tree_pool, path, device, only_new=True)
        except DataError:
            assert b"note\r\n" not in path.read_bytes()  # A title alone is no table.
            continue
        rows += report.rows
        assert (report.rejected, values()) == (0, [1.5, 22.25, 3, 4.125][:rows])
    assert rows == 4


def test_a_changed_file_is_taken_again_and_a_touched_one_is_not(sync, values, write):
    path = write("time,v\n1,1\n2,2\n")
    sync()
    path.touch()
    assert sync().counts == (0, 0, 0)
    before = path.stat()
    write("time,v\n1,7\n2,2\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (sync().counts, values()) == ((2, 2, 0), [7, 2])
    write("time,v\n1,8\n2,2\n3,3\n")
    assert (sync().counts, values()) == ((3, 3, 0), [8, 2, 3])
    write("time,v\n1,9\n")
    assert (sync().counts, values()) == ((1, 1, 0), [9, 2, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("row", ["2,12.5,é\n", '2,12.5,"a\nb"\n'])
def test_a_row_is_taken_only_when_it_is_whole(sync, values, write, encoding, row):
    path = write((codecs.BOM_UTF8.decode() + "time,v,note\n1,1,a\n").encode(encoding))
    content = row.encode(encoding)
    for part in (content[:3], content[3:-2]):
        append(path, part)
        result = sync()
        assert (result.status, values(), "half written" in result.text) == (0, [1], True), result.text
    append(path, content[-2:])
    assert (sync().status, values()) == (0, [1, 12.5])


def test_a_last_line_without_an_end_is_taken_once_the_file_is_old(sync, values, write):
    path = write("time,v\n1,1\n2,2")
    assert sync().counts == (1, 1, 0)
    os.utime(path, (0, 0))
    assert (sync().counts, values(), sync().counts) == ((1, 1, 0), [1, 2], (0, 0, 0))
    append(path, "5\n")
    assert (sync().counts, values()) == ((1, 1, 0), [1, 25])


def test_a_bad_file_is_tried_again_and_holds_up_no_other(sync, values, write):
    content = gzip.compress(b"time,v\n2,2\n")
    write("time,v\n1,1\n", "a.csv")
    write(content[:-9], "b.csv.gz")
    write("date,v\n01/02/2024,3\n", "c.csv")
    write("time,v\n4,4\n", "d.csv.part")
    first = sync()
    assert (first.status, len(first.report["failed"]), values()) == (2, 2, [1])
    write(content, "b.csv.gz")
    assert (sync("--time-format", "day-first", "--exclude", "gone").status, values()) == (0, [1, 2, 3])


def test_a_doubt_about_one_of_many_like_files_holds_up_no_other(sync, values, write):
    for day in range(10, 20):
        write(f"time,v\n{day},{day} {'°F' if day == 13 else '°C'}\n", f"{day}.csv")
    result = sync()
    assert [Path(failure["file"]).name for failure in result.report["failed"]] == ["13.csv"], result.text
    assert values() == [day for day in range(10, 20) if day != 13]


@pytest.mark.parametrize("name", [None, "bad.csv"])
def test_later_rejects_are_added_to_earlier_ones(sync, write, tmp_path, name):
    more = ["--rejects", tmp_path / name] if name else []
    path = write("time,v\n1,1\nx,2\n")
    sync(*more)
    append(path, "3,3\ny,4\n")
    (rejects,) = sync(*more).report["rejects_files"]
    assert [line[-3:] for line in Path(rejects).read_text().splitlines()] == ["e,v", "x,2", "y,4"]
    before = Path(rejects).read_text()
    assert (sync(*more).status, sync(*more, "--verify").counts) == (0, (2, 2, 2))
    assert (len(list(tmp_path.iterdir())), Path(rejects).read_text()) == (2, before)


def test_the_ledger_belongs_to_one_server_and_target(sync, write, proxy, device):
    write("time,v\n1,1\n")
    assert [sync(*more).counts[0] for more in (["--dry-run"], [], [])] == [1, 1, 0]
    for other in (["--to", f"{device}_2"], ["--url", proxy.url], ["--tag", "site=a"], ["--tag", "site=b"]):
        assert sync(*other).counts[0] == 1


def test_a_target_that_was_dropped_is_filled_again(sync, values, write, tree_pool, device):
    write("time,v\n1,1\n")
    sync()
    tree_pool.execute(f"DELETE TIMESERIES {device}.**")
    assert [sync(*more).counts[0] for more in (["--dry-run"], [], [])] == [1, 1, 0]
    assert values() == [1]


def test_what_may_not_be_on_disk_is_not_recorded(sync, write, tree_pool):
    write("time,v\n1,1\n")
    with new_user(tree_pool) as login:
        tree_pool.execute(f"GRANT WRITE ON root.test.** TO USER {login['username']}")
        results = [sync("--username", login["username"], "--password", login["password"]) for _ in range(2)]
    assert [(result.counts[0], result.report["durable"]) for result in results] == [(1, False)] * 2


def test_a_ledger_of_another_version_is_refused(sync, write):
    write("time,v\n1,1\n")
    sync()
    (ledger,) = Path(os.environ["XDG_STATE_HOME"]).glob("iotpool/ledger-*")
    with closing(sqlite3.connect(ledger)) as database:
        database.execute("PRAGMA user_version = 99")
    result = sync()
    assert (result.status, "format version 99" in result.text) == (2, True)


def test_a_run_that_is_killed_has_recorded_what_was_durable(
    iotdb_server, sync, values, write, device, tmp_path
):
    for day in range(6):
        write(f"Day {chr(97 + day)}\ntime,v\n{day},{day}\n", f"{day}.csv")
    script = """
import itertools, os
from iotpool.cli import main
from iotpool.importer import run, sending
run.CHECKPOINT_BYTES = 1
send, calls = sending.StepSender.send, itertools.count()
sending.StepSender.send = lambda *args: os.kill(os.getpid(), 9) if next(calls) == 4 else send(*args)
main()
"""
    arguments = ["import", tmp_path, "--url", iotdb_server.url, "--to", device, "--only-new"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == -9
    assert (values(), sync().counts, values()) == ([0, 1, 2, 3], (2, 2, 0), [0, 1, 2, 3, 4, 5])


@pytest.mark.parametrize(("more", "kind"), [([], float), (["--whole-numbers", "int64"], int)])
def test_whole_numbers_leave_room_for_later_fractions(sync, values, write, more, kind):
    write("time,v\n1,20\n")
    sync(*more)
    assert list(map(type, values())) == [kind]
