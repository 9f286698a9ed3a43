"""Every way of writing many rows, beside the peers and the server's limit."""

import pytest

from benches import ways
from benches.harness import sized, works
from benches.harness.results import FILES, JAVA, LIMIT, PYTHON

pytestmark = pytest.mark.parametrize("model", works.MODELS)
small = pytest.mark.parametrize("rows", [1, 1000])

FRAME, TABLETS, DURABLE = "write_frame", "write_frame, tablets", "write_frame, durable"
BY_COLUMNS = {FRAME: ways.write_frame(), "insert_tablet": ways.insert_tablet}
BY_METHOD = {TABLETS: ways.write_frame(method="tablets"), DURABLE: ways.write_frame(durable=True)}
BY_DEVICES = {"insert_tablets": ways.insert_tablets}
BY_ROWS = {"write": ways.write, "appender": ways.appender, "insert_records": ways.insert_records}
ALL_PEERS = [PYTHON, JAVA, LIMIT, FILES]


def goal_over(bench, timings, way, peer, at_least, until="on_disk"):
    """What is durable when the call returns has no FLUSH to wait for."""
    ours = timings[way].acknowledged if way == DURABLE else getattr(timings[way], until)
    title = f"{way}, {timings[way].title.rpartition(', ')[0]}: times as fast as {peer}"
    bench.goal(title, getattr(timings[peer], until) / ours, at_least=at_least)


@small
@pytest.mark.parametrize(
    ("name", "ours"),
    [("numeric", BY_COLUMNS), ("fleet", BY_COLUMNS | BY_DEVICES), ("records", BY_ROWS)],
    ids=["numeric", "fleet", "records"],
)
def test_one_small_call(bench, model, name, ours, rows):
    bench.write(works.get(name, model, rows), ours)


@pytest.mark.parametrize("shape", works.ODD_SHAPES)
def test_odd_shapes(bench, model, shape):
    work = works.get(shape, model)
    peers = [PYTHON, JAVA] if work.link or work.new_series else [PYTHON, JAVA, LIMIT]
    bench.write(work, BY_COLUMNS, peers=peers, rounds=1 if work.new_series else None)
    if not work.new_series:
        others = {"write": ways.write, "iotpool import": ways.import_csv}
        bench.write(work.named(f"{shape}, from rows and CSV"), others, peers=[], rounds=1, warm_up=False)


def test_numeric(bench, model):
    work = works.get("numeric", model)
    awaited = {"asyncio write_frame": ways.awaited_write_frame}
    timings = bench.write(work, BY_COLUMNS | BY_METHOD | awaited, peers=ALL_PEERS)
    ours, theirs = timings[TABLETS], timings[PYTHON]
    title = f"{TABLETS}, numeric, {model}: share of official Python's"
    bench.goal(f"{title} client CPU", ours.client_cpu / theirs.client_cpu, at_most=0.25)
    bench.goal(f"{title} time until acknowledged", ours.acknowledged / theirs.acknowledged, at_most=0.5)
    goal_over(bench, timings, DURABLE, min((PYTHON, JAVA), key=lambda peer: timings[peer].on_disk), 5)
    tenth = bench.write(work.head(work.rows // 10), BY_COLUMNS, peers=[], rounds=sized(3, 1))
    for way in BY_COLUMNS:
        growth = timings[way].on_disk / tenth[way].on_disk
        bench.goal(f"{way}, numeric, {model}: time for ten times the rows", growth, at_most=11)


def test_fleet(bench, model):
    timings = bench.write(works.get("fleet", model), BY_COLUMNS | BY_METHOD | BY_DEVICES, peers=ALL_PEERS)
    if model == "table":
        goals = [(TABLETS, PYTHON, 5), (TABLETS, JAVA, 2), (DURABLE, PYTHON, 15), (DURABLE, JAVA, 6)]
    else:
        goals = [(TABLETS, PYTHON, 3), (DURABLE, PYTHON, 7)]
    for goal in goals:
        goal_over(bench, timings, *goal)


def test_records(bench, model):
    spooled = {"write, with a spool": ways.write_with_a_spool} if model == "tree" else {}
    timings = bench.write(works.get("records", model), BY_ROWS | spooled)
    if model == "tree":
        goal_over(bench, timings, "write", PYTHON, 15, "acknowledged")
        goal_over(bench, timings, "write", JAVA, 1.5, "acknowledged")
