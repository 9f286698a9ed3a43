"""TsFiles: the encoder alone, where they overtake tablets, and what they leave on the server."""

from pathlib import Path

import psutil
import pytest

from benches.harness import limit, sized, works
from benches.ways import write_frame

BY_METHOD = {
    f"write_frame, {method}, durable": write_frame(method=method, durable=True)
    for method in ("tsfile", "tablets")
}


@pytest.mark.parametrize("name", ["numeric", "fleet"])
def test_encoder_alone(bench, name):
    """From a batch to finished files, compression included."""
    work = works.get(name, "table")
    batch = limit.batch_of(work, "t")

    def encode(run):
        with run.timed():
            size = sum(len(part) for file in limit.files_of(batch) for part in file)
        assert size > work.points

    timing = bench.compare(f"TsFile encoder, {name}", {"iotpool": encode}, count=work.points, unit="point")[
        "iotpool"
    ]
    bench.goal(f"TsFile encoder, {name}: ns a point", timing.acknowledged / work.points * 1e9, at_most=15)


@pytest.mark.parametrize(
    ("name", "model", "rows"),
    [
        *(("numeric", "tree", rows) for rows in (10_000, 30_000)),
        *(("fleet", "table", rows) for rows in (30_000, 100_000)),
        ("fleet", "tree", 300_000),
    ],
)
def test_where_the_methods_cross(bench, name, model, rows):
    bench.write(works.get(name, model, rows), BY_METHOD, peers=[], rounds=sized(3, 1))


@pytest.mark.parametrize(("name", "model"), [("numeric", "tree"), ("fleet", "table")])
def test_disk_use_and_queries_afterwards(bench, store, name, model):
    work = works.get(name, model)
    folder = Path(psutil.Process(store.pid).cwd())
    store.clear()
    runs, sizes = {}, {}

    def on_disk():
        return sum(file.stat().st_size for file in folder.rglob(f"{store.database(model)}/*/*/*.tsfile"))

    for method in ("tablets", "tsfile"):
        runs[method], before = bench.place(work), on_disk()
        write_frame(method=method, durable=True)(runs[method])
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
        timings = bench.compare(f"{kind}, {name}, {model}", ways, count=5, unit="query", rounds=sized(5, 1))
        ratio = timings["after tsfile"].acknowledged / timings["after tablets"].acknowledged
        bench.goal(f"{title}: {kind}, times the time after tablets", ratio, at_most=1)
    store.clear()
