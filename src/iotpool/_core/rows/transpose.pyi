import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch
from iotpool._core.rows.rowlog import RowLog

def to_batches(log: RowLog, table: bool) -> list[tuple[Batch, NDArray[np.int32]]]: ...
