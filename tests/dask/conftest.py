import pytest

from tests.support.dask_workers import dask_workers


@pytest.fixture(scope="package")
def workers():
    with dask_workers() as client:
        yield client
