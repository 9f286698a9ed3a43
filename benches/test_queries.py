"""Reading a stored work back, beside the official client."""

import pyarrow.compute as pc
import pytest

from benches.harness import official, works
from benches.harness.results import PYTHON

GOALS = {("fleet", "table"): 5, ("fleet", "tree"): 5, ("numeric", "table"): 1, ("numeric", "tree"): 1}


@pytest.mark.parametrize(
    ("name", "model", "rows"),
    [
        *((*case, 300_000) for case in GOALS),
        *(("numeric", model, rows) for model, rows in (("tree", 1), ("table", 1000))),
        *((shape, "table", None) for shape in ("5000 columns", "long text")),
    ],
)
def test_into_pandas(bench, name, model, rows):
    work = works.get(name, model, rows)
    stored = bench.load(work)
    field, is_small = work.fields[0], work.rows <= 1000
    if model == "table":
        sql = f"select {', '.join([*work.tags, *work.fields])}, time from {stored.target}"
    else:
        devices = f"{stored.target}.** align by device" if work.tags else stored.target
        sql = f"select {', '.join(work.fields)} from {devices}"

    def position(columns):
        return [column.rpartition(".")[2] for column in columns].index(field)

    def check(rows, total):
        assert (rows, total) == (work.rows, pytest.approx(pc.sum(work.table[field]).as_py()))

    def to_pandas(run):
        with stored.pool(pool_size=1) as pool, run.timed():
            frame = pool.query(sql).to_pandas()
        check(len(frame), frame.iloc[:, position(frame.columns)].sum())

    def official_todf(run):
        with official.connect(stored.url, model, stored.database) as session, run.timed():
            frame = session.execute_query_statement(sql).todf()
        check(len(frame), frame.iloc[:, position(frame.columns)].sum())

    def as_rows(run):
        with stored.pool(pool_size=1) as pool, run.timed():
            result = pool.query(sql)
            index = position(result.columns)
            cells = [row[index] for row in result]
        check(len(cells), sum(filter(None, cells)))

    ways = {"to_pandas": to_pandas, PYTHON: official_todf} | ({"rows": as_rows} if model == "table" else {})
    title = f"reading {work.title}"
    timings = bench.compare(title, ways, count=work.points, unit="point", warm_up=is_small, server=True)
    gain = timings[PYTHON].acknowledged / timings["to_pandas"].acknowledged
    wanted = 1 if is_small else GOALS.get((name, model), 1)
    bench.goal(f"{title}: times faster into pandas than official Python", gain, at_least=wanted)
