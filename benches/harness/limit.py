"""The server's limits: ready-made requests, grouped by device, or ready-made TsFiles, replayed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache
from unittest import mock

import numpy as np
from iotdb.thrift.rpc.ttypes import TSInsertTabletReq, TSInsertTabletsReq

from benches.harness import official
from iotpool import Tablet
from iotpool.cluster.executor import Executor
from iotpool.cluster.settings import Settings
from iotpool.data.batch import to_batch
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.protocol.messages import BINARY
from iotpool.schema.cache import SchemaCache
from iotpool.tsfile import FileLoader, thresholds

CONNECTIONS, CONNECTIONS_FOR_FILES = 2, 8
RECORDS_IN_A_TABLET = 200


def replay(run):
    unsent = iter([_frame(run, tablets) for tablets in _requests(run.work)])

    def send(connection):
        for frame in unsent:
            connection.insert(frame).require_ok()

    with _executor(run) as executor, ExitStack() as stack, ThreadPoolExecutor() as threads:
        connections = [stack.enter_context(executor.dedicated()) for _ in range(CONNECTIONS)]
        with run.timed():
            list(threads.map(send, connections))


def replay_files(run):
    """Files that are cut by region, into series that exist, with none of the checks that make a load safe."""
    run.prime()
    batches, files = [batch_of(run.work, run.target)], []
    with _executor(run) as executor, closing(FileLoader(executor, SchemaCache())) as loader:

        def upload(data):
            loader.upload(data, lambda: True)

        planner = loader.planner()
        assert planner.ineligible_reason(batches, must_gain=False) is None
        with mock.patch.object(thresholds, "asking_cost", return_value=0):
            for file in planner.plan(batches):
                if file.alone:  # It has the few rows by which the regions are found.
                    upload(file.data)
                else:
                    files.append(file.data)
        with ThreadPoolExecutor(CONNECTIONS_FOR_FILES) as threads, run.timed():
            list(threads.map(upload, files))


def batch_of(work, target):
    columns, tags = ({key: work.table[key] for key in keys} for keys in (work.fields, work.tags))
    tablet = Tablet(target, work.times, columns, tags=tags, aligned=work.aligned)
    return to_batch(tablet, TimeConverter("ms"), TagOrder(), table=work.model == "table")


def _executor(run):
    return closing(Executor(Settings.parse(run.url, database=run.database, pool_size=1, discover=False)))


@lru_cache(maxsize=2)
def _requests(work):
    """Each request's tablets as ``(device, tablet, values, times)``, encoded by the official client."""
    keys, devices = work.devices
    size = RECORDS_IN_A_TABLET * len(keys) if work.list_rows else official.request_rows(work)
    arrival = np.arange(work.rows) // (size if work.list_rows else work.rows)
    order = np.lexsort((work.times, devices, arrival))
    make_tablet = official.tablet_maker(work, work.frame)

    def encode(rows):
        tablet = make_tablet("", rows, np.arange(len(rows)))  # with the true times it would mix the devices
        return (
            keys[devices[rows[0]]],
            tablet,
            tablet.get_binary_values(),
            work.times[rows].astype(">i8").tobytes(),
        )

    requests = []
    for rows in np.split(order, range(size, work.rows, size)):
        device_starts = np.flatnonzero(np.diff(devices[rows])) + 1 if work.model == "tree" else []
        requests.append([encode(part) for part in np.split(rows, device_starts)])
    return requests


def _frame(run, request):
    keys, tablets, values, times = zip(*request, strict=True)
    names, types = tablets[0].get_measurements(), tablets[0].get_data_types()
    sizes = [tablet.get_row_number() for tablet in tablets]
    if run.work.model == "table":
        roles = [role.value for role in tablets[0].get_column_categories()]
        insert = TSInsertTabletReq(
            0, run.target, names, values[0], times[0], types, sizes[0], True, True, roles
        )
        return BINARY.encode_call("insertTablet", insert)
    paths = [".".join((run.target, *key)) for key in keys]
    insert = TSInsertTabletsReq(
        0, paths, [names] * len(paths), values, times, [types] * len(paths), sizes, run.work.aligned
    )
    return BINARY.encode_call("insertTablets", insert)
