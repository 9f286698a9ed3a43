"""Export, restore and copy as whole processes, beside IoTDB's own tools; and `read_frame` beside `query`."""

import shutil
import sys

import pytest

from benches.harness import java, sized, works
from benches.harness.run import Run

# The official tools take minutes over all four.
CASES = [
    ("fleet", "table"),
    pytest.param("fleet", "tree", marks=pytest.mark.slow),
    pytest.param("scada", "table", marks=pytest.mark.slow),
    pytest.param("scada", "tree", marks=pytest.mark.slow),
]
OURS, CSV, TSFILE = "iotpool", "IoTDB's tools, CSV", "IoTDB's tools, TsFile"
# Without these, import-data would make FLOAT series of the counters and of the readings.
LOSSLESS_TYPES = "int=long,long=long,float=double"


def stored(bench, work):
    """A place that holds the work, on disk."""
    place = bench.load(work)
    with place.pool() as pool:
        pool.execute("flush")
    return place


def iotpool_command(place, *arguments):
    database = ["--database", place.database] if place.database else []
    return sys.executable, "-m", "iotpool", *arguments, "--url", place.url, *database


def official_command(place, tool, *arguments):
    host, port = place.url.split(":")
    options = ["-h", host, "-p", port, "-u", "root", "-pw", "root"]
    if place.database:
        options += ["-sql_dialect", "table", "-db", place.database]
    return (
        *java._java(),
        f"-DIOTDB_HOME={place.folder}",
        f"org.apache.iotdb.tool.data.{tool}",
        *options,
        *arguments,
    )


@pytest.mark.parametrize(("name", "model"), CASES)
def test_export_and_restore(bench, store, tmp_path, name, model):
    work = works.get(name, model)
    source = stored(bench, work)
    ours, csv, tsfile = tmp_path / "ours", tmp_path / "csv", tmp_path / "tsfile"

    def emptied(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def export(run):
        run.command(*iotpool_command(source, "export", source.target, "--output", emptied(ours)))

    def export_data(run):
        """Rows by device, integer times and several files are what import-data takes fastest."""
        rows = ["-q", f"select * from {source.target}.** align by device", "-lpf", sized(125_000, 500)]
        if model == "table":
            rows = ["-table", source.target, "-q", f"select * from {source.target}"]
        run.command(
            *official_command(
                source, "ExportData", "-ft", "csv", "-t", emptied(csv), "-tf", "timestamp", *rows
            )
        )

    def export_tsfile(run):
        """The server has too little memory for one query of a fleet's series, so each site gets its own."""
        sites = dict.fromkeys(site for site, _ in work.devices[0])
        rows = ["-q", ";".join(f"select * from {source.target}.{site}.*" for site in sites)]
        if model == "table":
            rows = ["-table", source.target, "-q", f"select * from {source.target}"]
        run.command(*official_command(source, "ExportData", "-ft", "tsfile", "-t", emptied(tsfile), *rows))

    def import_tsfile(run):
        """A TsFile can only go back to where it came from."""
        with source.pool() as pool:
            pool.execute(
                f"drop table {source.target}" if source.database else f"delete timeseries {source.target}.**"
            )
        run.command(
            *official_command(
                source, "ImportData", "-ft", "tsfile", "-s", tsfile, "-os", "none", "-of", "none"
            )
        )
        bench.check(source)

    def into_new_place(command):
        def way(run):
            place = Run(tmp_path, store, work)
            run.command(*command(place))
            bench.check(place)

        return way

    def restore(place):
        return iotpool_command(place, "import", ours, "--to", place.target)

    def copy(place):
        origin = ["--from", source.url, *(["--from-database", source.database] if source.database else [])]
        return iotpool_command(place, "copy", source.target, *origin, "--to", place.target)

    def import_data(place):
        """It cannot rename devices or make a table, so that is done for it, and not timed."""
        moved = emptied(tmp_path / "moved")
        for file in csv.iterdir():
            (moved / file.name).write_bytes(
                file.read_bytes().replace(source.target.encode(), place.target.encode())
            )
        options = ["-ti", LOSSLESS_TYPES]
        if model == "table":
            options = ["-table", place.target]
            with place.pool() as pool:
                columns = ", ".join(map(" ".join, pool.query(f"describe {source.target}")))
                pool.execute(f"create table {place.target} ({columns})")
        return official_command(place, "ImportData", "-ft", "csv", "-s", moved, *options)

    def compare(job, ways):
        options = {"count": work.points, "unit": "point", "warm_up": False, "server": True}
        return bench.compare(f"{job} {work.title}", ways, **options)

    exports = compare("exporting", {OURS: export, CSV: export_data, TSFILE: export_tsfile})
    restores = compare(
        "restoring",
        {
            OURS: into_new_place(restore),
            CSV: into_new_place(import_data),
            "iotpool copy": into_new_place(copy),
        },
    )
    restores |= compare("restoring", {TSFILE: import_tsfile})
    seconds = {way: exports[way].acknowledged + restores[way].acknowledged for way in exports}
    title = f"export and restore, {name}, {model}"
    bench.goal(f"{title}: times faster than IoTDB's tools by CSV", seconds[CSV] / seconds[OURS], at_least=5)
    bench.goal(f"{title}: times faster than they are by TsFile", seconds[TSFILE] / seconds[OURS], at_least=1)
    memory = max(exports[OURS].memory, restores[OURS].memory, restores["iotpool copy"].memory)
    bench.goal(f"{title}: peak memory in MB", memory / 1e6, at_most=600)


@pytest.mark.parametrize(("name", "model"), CASES)
def test_read_frame(bench, name, model):
    work = works.get(name, model)
    source = stored(bench, work)
    sql = f"select * from {source.target}" + (".** align by device" if model == "tree" else "")

    def timing(read):
        def way(run):
            with source.pool() as pool, run.timed():
                frame = read(pool)
            assert (len(frame), frame["cycles"].sum()) == (work.rows, work.frame["cycles"].sum())

        return way

    ways = {
        "read_frame": timing(lambda pool: pool.read_frame(source.target, tags=work.tags)),
        "query": timing(lambda pool: pool.query(sql).to_pandas()),
    }
    timings = bench.compare(f"a frame of {work.title}", ways, count=work.points, unit="point", server=True)
    gain = timings["query"].acknowledged / timings["read_frame"].acknowledged
    bench.goal(f"read_frame, {name}, {model}: speed over query's", gain, at_least=1)
