import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch

def cut_at_partitions(
    batch: Batch, ranges: NDArray[np.int64], origin: int, interval: int
) -> NDArray[np.int64]: ...
def series_slot(device: tuple[str | None, ...], slot_count: int) -> int: ...
