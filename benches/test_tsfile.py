"""TsFiles: the encoder alone, where they overtake tablets, and what they leave on the server."""

from pathlib import Path

import psutil
import pytest

from benches.harness import limit, works
from benches.ways import write_frame
from tests.support.bulk import files_of

BY_METHOD = {method: write_frame(method=method) for method in ("auto", "tsfile", "tablets")}


@pytest.mark.parametrize("name", ["numeric", "fleet", "decade"])
def test_encoder_alone(bench, name):
    """From a batch to finished files, compression included."""
    work = works.get(name, "table")
    batch = limit.batch_of(work, "t")

    def encode(run):
        with run.timed():
            size = sum(len(part) for file in files_of([batch]) for part in file)
        assert size > work.points

    bench.compare(f"TsFile encoder, {name}", {"iotpool": encode}, count=work.points, unit="point")


@pytest.mark.parametrize(
    ("name", "model", "rows"),
    [
        ("numeric", "tree", 20_000),
        ("fleet", "table", 30_000),
        ("fleet", "tree", 50_000),
        ("decade", "tree", 50_000),
    ],
)
def test_where_the_methods_cross(bench, name, model, rows):
    work = works.get(name, model, rows).named(f"{name} by method", new_series=True)
    timings = bench.write(work, BY_METHOD, peers=[], warm_up=False)
    best = min(timings["tsfile"].on_disk, timings["tablets"].on_disk)
    bench.goal(
        f"auto, {work.title}: times the time of the better method",
        timings["auto"].on_disk / best,
        at_most=1.1,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "model"), [("numeric", "tree"), ("fleet", "table")])
def test_disk_use_and_queries_afterwards(bench, store, name, model):
    work = works.get(name, model, 300_000)
    folder = Path(psutil.Process(store.pid).cwd())
    store.clear()
    runs, sizes = {}, {}

    def on_disk():
        return sum(file.stat().st_size for file in folder.rglob(f"{store.database(model)}/*/*/*.tsfile"))

    for method in ("tablets", "tsfile"):
        runs[method], before = bench.place(work), on_disk()
        write_frame(method=method)(runs[method])
        sizes[method] = on_disk() - before
        bench.check(runs[method])
    title = f"after a load, {name}, {model}"
    bench.goal(f"{title}: times the disk use after tablets", sizes["tsfile"] / sizes["tablets"], at_most=1.2)
    middle = work.times[work.rows // 2]
    questions = {
        "value filter": "select count(s0), sum(s1) from {} where s0 > s1",
        "statistics": "select count(s0), sum(s1) from {}",
        "one time": f"select s0, s1 from {{}} where time = {middle}",
    }
    for kind, question in questions.items():

        def asking(place, question=question):
            def way(run):
                with place.pool(pool_size=1) as pool, run.timed():
                    answers = [list(pool.query(question.format(place.target))) for _ in range(5)]
                assert all(answers)

            return way

        ways = {f"after {method}": asking(place) for method, place in runs.items()}
        bench.compare(f"{kind}, {name}, {model}", ways, count=5, unit="query")
    store.clear()
