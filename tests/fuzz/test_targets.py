"""The fuzz targets without a fuzzer, so that they keep up with the product."""

import pytest

from fuzz import blocks, frames, layouts, line_protocol, segments, statuses


@pytest.mark.parametrize(
    "target", [frames, statuses, blocks, segments, layouts, line_protocol], ids=lambda t: t.__name__
)
def test_a_target_passes_on_its_seeds_whole_and_cut(target):
    seeds = list(target.seeds())
    assert len(seeds) >= 8
    for seed in seeds:
        for size in len(seed), len(seed) - 1, len(seed) // 2, 1, 0:
            target.run(seed[:size])
