"""The headline: `write_frame` with its defaults on the shapes of real data, beside the official clients.

Making the series is part of the work, and the time runs until the rows are on the server's disk.
"""

import statistics

import pytest

from benches import ways
from benches.harness import tables, works
from benches.harness.results import FILES, JAVA, PYTHON

MEAN_GOALS = {"tree": 2, "table": 3}


def time_shape(bench, work, at_least):
    timings = bench.write(
        work, {"write_frame": ways.write_frame()}, peers=[JAVA, PYTHON, FILES], warm_up=False
    )
    title = f"{work.name}, {work.model}: times as fast as the faster official client"
    bench.goal(title, tables.lead(timings), at_least=at_least)


@pytest.mark.parametrize("model", works.MODELS)
@pytest.mark.parametrize("name", works.SHAPES)
def test_five_shapes(bench, name, model):
    time_shape(bench, works.get(name, model).named(name, new_series=True), at_least=1.5)
    leads = tables.leads(bench.results, model)
    if len(leads) == len(works.SHAPES):
        mean = statistics.geometric_mean(leads)
        bench.goal(f"the five shapes, {model}: geometric mean", mean, at_least=MEAN_GOALS[model])


@pytest.mark.parametrize("name", ["fleet", "scada"])
def test_unaligned_devices(bench, name):
    time_shape(
        bench, works.get(name).named(f"{name}, unaligned", new_series=True, aligned=False), at_least=1.5
    )


@pytest.mark.parametrize("model", works.MODELS)
def test_one_device(bench, model):
    time_shape(bench, works.get("numeric", model).named("numeric", new_series=True), at_least=5)
