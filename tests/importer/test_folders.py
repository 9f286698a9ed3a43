"""Many files in one import: tags from names, bad files among good ones, and small files that are joined."""

import gzip
import json
import os
import resource
import stat
import zipfile

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool.errors import DataError
from iotpool.importer import import_files, joining
from tests.support.imports import run_import, stored
from tests.support.reading import TARGET, read_files


def test_tags_come_from_options_then_names_then_columns(write, tmp_path):
    write("time,pump,v\n1,p1,5\n", "north/T1_2024_01.csv")
    write(gzip.compress(b"time,pump,v\n1,p1,6\n"), "south/T2_2024_01.csv.gz")
    options = {"tag": {"year": 2024}, "tags_from_name": "{site}/{turbine}_*.csv"}
    assert read_files(tmp_path, tags="pump", **options).points == {
        (f"{TARGET}.`2024`.north.T1.p1", "v"): {1: 5},
        (f"{TARGET}.`2024`.south.T2.p1", "v"): {1: 6},
    }
    reordered = read_files(tmp_path / "north", tags=["pump", "site"], **options)
    assert list(reordered.points) == [(f"{TARGET}.`2024`.T1.p1.north", "v")]


def test_the_name_of_a_zip_file_or_of_its_member_gives_tags(tmp_path):
    with zipfile.ZipFile(tmp_path / "north_2024.zip", "w") as archive:
        archive.writestr("T1.csv", "time,v\n1,5\n")
    for pattern, node in (("{turbine}.csv", "T1"), ("{site}_*.zip", "north")):
        assert read_files(tmp_path, tags_from_name=pattern).points == {(f"{TARGET}.{node}", "v"): {1: 5}}


def test_partition_folders_give_a_column_in_every_format(write, tmp_path):
    write("time,v\n1,5\n", "turbine=T1/a.csv")
    write('{"time": 1, "v": 6}\n', "turbine=T%202/a.jsonl")
    outcome = read_files(tmp_path, tags="turbine")
    assert outcome.points == {(f"{TARGET}.T1", "v"): {1: 5}, (f"{TARGET}.`T 2`", "v"): {1: 6}}


@pytest.mark.parametrize(
    "content",
    ["time;v\n1;1\n2;ERR\n3;3\n", '{"time": 1, "v": 1}\n{"time": 2, "v": "ERR"}\n{"time": 3, "v": 3}\n'],
)
def test_rejects_keep_the_tags_of_the_file_that_they_came_from(write, tmp_path, content):
    for turbine in ("T1", "T+2"):
        write(content, f"site=n/{turbine}_1.log")
    options = {"tags_from_name": "{turbine}_*.log", "tags": "site"}
    files = read_files(tmp_path / "site=n", rejects=tmp_path / "bad_rows.log", **options).rejects_files
    for path in files:
        path.write_text(path.read_text().replace('"ERR"', "2").replace("ERR", "2"))
    assert read_files(*files, **options).points == {
        (f"{TARGET}.T1.n", "v"): {2: 2},
        (f"{TARGET}.`T+2`.n", "v"): {2: 2},
    }


def test_rejected_line_protocol_keeps_its_tags_too(write):
    path = write("m v=1 1700000000000\nm v=ERR 1700000001000\nm v=3 1700000002000\n", "T1_a.lp")
    (rejects,) = read_files(path, tags_from_name="{turbine}_a.lp").rejects_files
    rejects.write_text(rejects.read_text().replace("v=ERR", "v=2"))
    points = read_files(rejects, tags_from_name="{turbine}_a.lp").points
    assert points == {(f"{TARGET}.m.T1", "v"): {1700000001000: 2}}


def test_rejects_of_many_devices_keep_no_file_open(write, tmp_path):
    for meter in range(60):
        write("time,v\n1,1\n2,2\n3,ERR\n", f"m{meter}.csv")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 20, limits[1]))
    try:
        outcome = read_files(tmp_path, tags_from_name="{meter}.csv")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (outcome.rejected, len(outcome.rejects_files)) == (60, 60)


def test_a_rejects_file_is_no_more_readable_than_any_of_its_inputs(write, tmp_path):
    public, private = (write("time,v\n1,1\nx,2\n", name) for name in ("a.csv", "b.csv"))
    public.chmod(0o644)
    private.chmod(0o600)
    named = write("", "named.csv")
    for paths, options in (([private], {}), ([public, private], {}), ([private], {"rejects": named})):
        (rejects,) = read_files(*paths, **options).rejects_files
        assert stat.S_IMODE(rejects.stat().st_mode) == 0o600


def test_bad_files_are_reported_and_the_others_stored(iotdb_server, tree_pool, device, write, tmp_path):
    write("time,v\n1,1\n", "T1_a.csv")
    write(gzip.compress(b"time,v\n" + b"2,2\n" * 100)[:-12], "T1_b.csv.gz")
    write(b"PK\x03\x04 cut short", "T1_c.csv")
    write("time,v\n3,3\n", "T1_d.csv")
    write("time,v\n4,4\n", "unnamed.csv")
    write("Notes on these files\n", "T1_readme.csv")
    os.symlink("gone", tmp_path / "T1_e.csv")
    os.mkfifo(tmp_path / "T1_f.csv")
    result = run_import(tmp_path, "--url", iotdb_server.url, "--to", device, "--tags-from-name", "{t}_*.csv")
    assert (result.status, result.counts, result.report["durable"]) == (2, (2, 2, 0), True)
    failed = sorted(os.path.basename(failure["file"]) for failure in result.report["failed"])
    assert failed == ["T1_b.csv.gz", "T1_c.csv", "T1_e.csv", "T1_readme.csv", "unnamed.csv"]
    assert "unnamed.csv: its name does not fit --tags-from-name" in result.text
    assert stored(tree_pool, f"{device}.T1") == [{"time": 1, "v": 1}, {"time": 3, "v": 3}]
    with pytest.raises(DataError, match="cannot be read") as caught:
        import_files(tree_pool, tmp_path, device)
    assert (caught.value.report.rows, len(caught.value.report.failed)) == (3, 4)


@pytest.fixture
def delta(tmp_path):
    """Makes a Delta Lake table with the files a, b and c, and a commit for each list of actions."""

    def make(*commits):
        (tmp_path / "_delta_log").mkdir()
        for time, name in enumerate("abc"):
            pyarrow.parquet.write_table(
                pa.table({"time": [time], "v": [name]}), tmp_path / f"{name} 1.parquet"
            )
        for version, actions in enumerate(commits):
            if actions is not None:
                lines = (json.dumps(action) + "\n" for action in actions)
                (tmp_path / f"_delta_log/{version:020}.json").write_text("".join(lines))
        return tmp_path

    return make


def action(kind, name, **more):
    return {kind: {"path": f"{name}%201.parquet", **more}}


def test_a_delta_table_gives_only_its_current_rows(delta):
    table = delta([action("add", "a")], [action("remove", "a"), action("add", "b")])
    assert read_files(table)["v"] == read_files(table / "*.parquet")["v"] == ["b"]


def test_a_delta_table_is_read_from_its_checkpoint(delta):
    table = delta(None, None, [action("remove", "a"), action("add", "c")])
    rows = [action("add", name) | {"metaData": None} for name in "ab"]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), table / f"_delta_log/{1:020}.checkpoint.parquet")
    assert read_files(table)["v"] == ["b", "c"]


@pytest.mark.parametrize(
    ("commits", "cause"),
    [
        (
            [[action("add", "a", deletionVector={"cardinality": 1}), action("remove", "a")]],
            "deletion vectors",
        ),
        ([[{"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}]], "column mapping"),
        ([None, [action("add", "a")]], "version 0 is missing"),
        ([[action("add", "d")]], "lacks"),
    ],
)
def test_a_delta_table_whose_files_do_not_tell_is_refused(delta, commits, cause):
    with pytest.raises(DataError, match=cause):
        read_files(delta(*commits))


def test_small_files_are_read_as_one_and_keep_their_line_numbers(write, tmp_path):
    for day in range(20):
        write(f"Title\ntime,v\n{day + 10}0,1\n{day + 10}1,{'ERR' if day in (0, 7) else 2}", f"{day}.csv")
    outcome = read_files(tmp_path)
    assert (len(outcome["v"]), outcome.steps) == (38, 1)
    assert outcome.skipped == {"title": 20, "header": 20}
    assert "and 19 more files" in outcome.description
    assert [(os.path.basename(file), line) for file, line, _ in outcome.rejects] == [
        ("0.csv", 4),
        ("7.csv", 4),
    ]


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_files_whose_titles_and_footers_differ_in_numbers_are_joined(write, tmp_path, pack):
    for day in range(10, 20):
        write(pack(f"Report of day {day}\n\ntime,v\n{day},{day}\n\nTotal,{day}\n"), f"{day}.csv")
    outcome = read_files(tmp_path)
    assert (outcome["v"], outcome.steps) == (list(range(10, 20)), 1)
    assert outcome.skipped == {"title": 10, "blank": 20, "header": 10, "footer": 10}


def test_joined_files_keep_their_own_tags(write, tmp_path):
    for name, gap in (("a", ""), ("b", "\n\n"), ("c", "")):
        write(f'time,v\n1,"{name}{gap}"\n{gap}2,{name}\n', f"site={name}/{name}.csv")
    outcome = read_files(tmp_path, tags_from_name="{unit}.csv", tags="site")
    values = {device[-3:]: [text.strip() for text in outcome[device, "v"]] for device, _ in outcome.points}
    assert (values, outcome.steps) == ({f"{name}.{name}": [name, name] for name in "abc"}, 1)


ROWS = [
    *("13.01.2024;1,5", "01.02.2024;1,234", "01.14.2024;1.5", "02.03.2024;1.234", "2024-05-06;7"),
    *(
        "2024-05-07;ERR",
        '2024-05-08;"8',
        "2024-05-09",
        "Total;9",
        "45.45.2024;7",
        "",
        "time;v",
        "1715000000;1",
        "1715000000000;2",
    ),
]


@settings(max_examples=50)
@given(
    st.lists(st.lists(st.sampled_from(ROWS), max_size=3), min_size=2, max_size=4), st.sampled_from(["\n", ""])
)
def test_joining_changes_no_result(tmp_path_factory, files, ending):
    folder = tmp_path_factory.mktemp("joined")
    for place, rows in enumerate(files):
        (folder / f"{place}.csv").write_text("\n".join(["time;v", *rows]) + ending)

    def result(small_bytes):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(joining, "SMALL_BYTES", small_bytes)
            try:
                outcome = read_files(folder, dry_run=True, types={"v": "DOUBLE"})
            except DataError:
                return "refused"
        return outcome.points, outcome.rejected, outcome.rejects, outcome.failed, outcome.skipped

    assert result(1000) == result(0)
