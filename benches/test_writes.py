"""The other ways of writing columns, and awkward data, beside the official clients."""

import pytest

from benches import ways
from benches.harness import sized, works
from benches.harness.results import JAVA, LIMIT

FRAME = {"write_frame": ways.write_frame()}


@pytest.mark.parametrize("model", works.MODELS)
def test_tablets(bench, model):
    """What a user gets who may not load files."""
    ours = {
        "write_frame, tablets": ways.write_frame(method="tablets"),
        "insert_tablet": ways.insert_tablet,
        "insert_tablets": ways.insert_tablets,
    }
    bench.write(
        works.get("fleet", model, 300_000).named("fleet as tablets"),
        ours,
        peers=[JAVA, LIMIT],
        rounds=sized(2, 1),
    )


@pytest.mark.parametrize("shape", works.ODD_SHAPES)
def test_odd_shapes(bench, shape):
    """The models take turns, to save time."""
    work = works.get(shape, works.MODELS[works.ODD_SHAPES.index(shape) % 2])
    bench.write(work, FRAME, peers=[JAVA], rounds=1 if work.link else sized(2, 1), warm_up=False)


def test_asyncio(bench):
    work = works.get("numeric", "table").named("numeric with asyncio")
    bench.write(work, {"await write_frame": ways.awaited_write_frame} | FRAME, peers=[], warm_up=False)
