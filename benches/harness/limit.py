"""The server's limits: ready-made requests, grouped by device, or ready-made TsFiles, replayed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import lru_cache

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
from iotpool.tsfile.upload import Transfer
from tests.support import bulk

CONNECTIONS, CONNECTIONS_FOR_FILES = 2, 3
RECORDS_IN_A_TABLET = 200


def replay(run):
    frames = [_frame(run, tablets) for tablets in _requests(run.work)]
    unsent = iter(frames)

    def send(connection, _):
        for frame in unsent:
            connection.insert(frame).require_ok()

    _on_connections(run, CONNECTIONS, send)


def replay_files(run):
    """With none of the checks that make a load safe."""
    unsent = iter(list(files_of(batch_of(run.work, run.target))))

    def send(connection, caller):
        transfer = Transfer(connection, caller.settings.login)
        for file in unsent:
            transfer.load(file, run.database, lambda: True)

    _on_connections(run, CONNECTIONS_FOR_FILES, send)


def batch_of(work, target):
    columns, tags = ({key: work.table[key] for key in keys} for keys in (work.fields, work.tags))
    tablet = Tablet(target, work.times, columns, tags=tags)
    return to_batch(tablet, TimeConverter("ms"), TagOrder(), table=work.model == "table")


def files_of(batch):
    return bulk.files_of([batch])


def _on_connections(run, count, send):
    caller = Executor(Settings.parse(run.url, database=run.database, pool_size=1, discover=False))
    with closing(caller), ExitStack() as stack, ThreadPoolExecutor() as threads:
        connections = [stack.enter_context(caller.dedicated()) for _ in range(count)]
        with run.timed():
            list(threads.map(send, connections, [caller] * count))


@lru_cache(maxsize=2)
def _requests(work):
    """Each request's tablets as ``(device, tablet, values, times)``, encoded by the official client."""
    keys, devices = work.devices
    size = RECORDS_IN_A_TABLET * len(keys) if work.arrives_by_row else official.request_rows(work)
    arrival = np.arange(work.rows) // (size if work.arrives_by_row else work.rows)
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
        0, paths, [names] * len(paths), values, times, [types] * len(paths), sizes, True
    )
    return BINARY.encode_call("insertTablets", insert)
