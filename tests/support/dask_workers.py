import os
from contextlib import contextmanager
from unittest.mock import patch

from distributed import Client


@contextmanager
def dask_workers():
    """Two worker processes on loopback, which are restarted if they die.

    Dask leaves its settings for malloc in our environment, where they would slow every later subprocess.
    """
    no_dashboards = {"dashboard_address": None, "worker_dashboard_address": None}
    with (
        patch.dict(os.environ),
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", **no_dashboards) as client,
    ):
        yield client
