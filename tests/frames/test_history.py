"""What is remembered of a stream's earlier windows."""

import tracemalloc

import numpy as np

from iotpool import Tablet
from iotpool.data.batch import to_batch
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter
from iotpool.frame.history import History
from iotpool.frame.parts import Part


def part(units, time, value):
    tablet = Tablet("t", np.full(len(units), time), {"v": np.full(len(units), value)}, tags={"unit": units})
    return Part(to_batch(tablet, TimeConverter("ms"), TagOrder(), table=True), ["v"])


def test_devices_that_fall_silent_keep_their_own_last_row_and_no_other():
    history, held = History(), []
    tracemalloc.start()
    try:
        for window in range(30):
            history.add([part([*map(str, range(500)), f"once {window}"], window, window)])
            history.end_window()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] < 2 * held[3]
    (overlap,) = history.overlaps(part(["once 2", "once 3", "new"], 3, 9))
    assert (overlap.different.tolist(), overlap.equal.tolist()) == ([1], [])
