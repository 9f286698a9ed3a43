"""``iotpool import`` as a whole process: beside import-data, by format, and on awkward input."""

import gzip
import itertools
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from benches.harness import sized, works
from benches.harness.results import IMPORT_DATA
from benches.ways import import_csv, import_file
from tests.support.workbooks import workbook


def saved_by(save):
    def way(run):
        path = run.folder / f"{save.__name__}-{run.work.name}-{run.work.rows}"
        if not path.exists():
            save(run.work, path)
        import_file(
            run, path, "--to", run.target, "--zone", "UTC", *(f"--tags={tag}" for tag in run.work.tags)
        )

    return way


def csv(work, path):
    pyarrow.csv.write_csv(work.table, path)


def gzip_csv(work, path):
    csv(work, path)
    path.write_bytes(gzip.compress(path.read_bytes(), 1))


def european_csv(work, path):
    times = work.frame["time"].dt.strftime("%d/%m/%Y %H:%M:%S")
    last = ";".join(["31/01/2024", *work.devices[0][0], *[""] * len(work.fields)])  # settles the order
    path.write_text(work.frame.assign(time=times).to_csv(sep=";", decimal=",", index=False) + last)


def parquet(work, path):
    pyarrow.parquet.write_table(work.table, path)


def arrow(work, path):
    pyarrow.feather.write_feather(work.table, path)


def json_lines(work, path):
    work.frame.to_json(path, orient="records", lines=True, date_format="iso", double_precision=3)


def excel(work, path):
    table = work.table.set_column(0, "time", work.table["time"].cast(pa.timestamp("ms")))
    path.write_bytes(workbook({"Data": [table.column_names, *zip(*table.to_pydict().values(), strict=True)]}))


def files_of_100_lines(work, path):
    path.mkdir()
    for start in range(0, work.rows, 100):
        pyarrow.csv.write_csv(work.table.slice(start, 100), path / f"{start}.csv")


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("numeric", "tree"),
        ("fleet", "table"),
        pytest.param("numeric", "table", marks=pytest.mark.slow),
        pytest.param("fleet", "tree", marks=pytest.mark.slow),
    ],
)
def test_beside_import_data(bench, name, model):
    rows = 100_000 if (name, model) == ("fleet", "tree") else None  # import-data takes minutes for all
    work = works.get(name, model, rows).named(f"{name} as CSV")
    timings = bench.write(work, {"iotpool import": import_csv}, peers=[IMPORT_DATA])
    ours, title = timings["iotpool import"], f"iotpool import, {name}, {model}"
    bench.goal(
        f"{title}: speed over import-data's",
        timings[IMPORT_DATA].acknowledged / ours.acknowledged,
        at_least=7,
    )
    bench.goal(f"{title}: peak memory in MB", ours.memory / 1e6, at_most=600)


def test_formats(bench):
    work = works.get("fleet", "table", sized(200_000, 1000)).named("fleet by format")
    formats = (csv, gzip_csv, european_csv, parquet, arrow, json_lines)
    bench.write(
        work,
        {f"import {save.__name__}": saved_by(save) for save in formats},
        peers=[],
        rounds=1,
        warm_up=False,
    )


def test_excel(bench):
    work = works.get("numeric", "tree", sized(50_000, 100)).named("numeric as a workbook")
    bench.write(work, {"import excel": saved_by(excel)}, peers=[], rounds=1, warm_up=False)


def test_one_small_file(bench):
    timings = bench.write(
        works.get("numeric", "tree", 100).named("numeric as CSV"),
        {"iotpool import": import_csv},
        peers=[IMPORT_DATA],
    )
    bench.goal("iotpool import, 100 lines: seconds", timings["iotpool import"].acknowledged, at_most=1)


def test_many_small_files(bench):
    work = works.get("numeric", "tree", sized(100_000, 1000)).named("numeric in many files")
    ways = {"import one file": saved_by(csv), "import 1,000 files": saved_by(files_of_100_lines)}
    one, many = (timing.acknowledged for timing in bench.write(work, ways, peers=[], warm_up=False).values())
    bench.goal("iotpool import, 1,000 small files: time over one file's", many / one, at_most=2)


def save_day(folder, turbine, day):
    """Ten-minute readings up to midnight, which the next file has too. A column is renamed after a year."""
    steps = np.arange(day * 144, day * 144 + 145)
    fields = {f"s{number}": (steps * (number + 7) % 9973) / 100 for number in range(9)}
    times = np.datetime64("2022-01-01", "s") + steps * 600
    table = pa.table({"time": times, "kW" if day < sized(365, 2) else "power": steps % 3000, **fields})
    pyarrow.csv.write_csv(table, folder / f"{turbine}_{times[0].astype('M8[D]')}.csv")


@pytest.mark.parametrize("model", works.MODELS)
def test_a_folder_kept_in_step(bench, model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / ".state"))
    days, place = sized(730, 4), bench.place(works.get("numeric", model, 1))
    for turbine, day in itertools.product(["T1", "T2", "T3"], range(days)):
        save_day(tmp_path, turbine, day)
    command = [sys.executable, "-m", "iotpool", "import", tmp_path, "--url", place.url, "--json"]
    command += ["--to", f"{place.target}_farm", *(["--database", place.database] if place.database else [])]
    command += ["--zone", "UTC", "--tags-from-name", "{turbine}_*.csv", "--rename", "kW=power", "--only-new"]
    later_days = itertools.count(days)

    def load(run):
        assert json.loads(run.command(*command))["points"] == 3 * (days * 144 + 1) * 10

    def add_a_day(run):
        save_day(tmp_path, "T1", next(later_days))
        assert json.loads(run.command(*command))["rows"] == 145

    def verify(run):
        assert json.loads(run.command(*command, "--verify"))["differences"] == 0

    def timed(name, way, rounds):
        title = f"{3 * days:,} daily files, {model}"
        return bench.compare(title, {name: way}, count=3 * days, unit="file", rounds=rounds, warm_up=False)[
            name
        ]

    timed("import --only-new, all new", load, 1)
    second = timed("import --only-new, one new", add_a_day, sized(3, 1))
    timed("import --verify", verify, 1)
    bench.goal(f"iotpool import --only-new, one new file, {model}: seconds", second.acknowledged, at_most=1)
