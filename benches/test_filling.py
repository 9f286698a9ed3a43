"""What it costs to add a column to stored rows, whose other values must be read and sent again."""

import numpy as np
import pytest

from benches.harness import works


def add_a_column(bench, work, method, *, to_stored_rows):
    def way(timer):
        run = bench.load(work) if to_stored_rows else bench.place(work)
        frame = work.table.select(["time", *work.tags]).append_column("added", [np.arange(work.rows) / 4])
        with run.pool() as pool, timer.timed():
            report = pool.write_frame(frame, run.target, tags=work.tags, method=method, durable=True)
        assert report.points == work.rows

    return way


@pytest.mark.parametrize("model", ["table", pytest.param("tree", marks=pytest.mark.slow)])
def test_adding_a_column(bench, model):
    work = works.get("fleet", model)
    ways = {
        f"{method}, {where}": add_a_column(bench, work, method, to_stored_rows=where == "stored rows")
        for method in ("auto", "tablets")
        for where in ("stored rows", "an empty range")
    }
    bench.compare(
        f"one more column, {work.title}", ways, count=work.rows, unit="row", rounds=1, warm_up=False
    )
