"""write_dask from two worker processes, beside write_frame in this one."""

import dask.dataframe as dd
import pytest
from distributed import wait

from benches import ways
from benches.harness import sized, works
from iotpool.dask import write_dask
from tests.support.dask_workers import dask_workers


@pytest.fixture(scope="module")
def workers():
    with dask_workers() as client:
        yield client


def from_workers(run):
    """The partitions are on the workers already."""
    frame = dd.from_pandas(run.work.frame, npartitions=4).persist()
    wait(frame)
    with run.pool() as pool, run.timed():
        write_dask(frame, pool, run.target, time="time", tags=run.work.tags)


@pytest.mark.parametrize(("name", "model", "rows"), [("scada", "tree", None), ("fleet", "table", None)])
def test_dask(bench, workers, name, model, rows):
    work = works.get(name, model, rows).named(f"{name} with Dask")
    ours = {"write_dask": from_workers, "write_frame": ways.write_frame()}
    bench.write(work, ours, peers=[], rounds=sized(2, 1))
