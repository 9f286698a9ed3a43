from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column

def distinct_rows(columns: Iterable[Column]) -> tuple[NDArray[np.int32], NDArray[np.uint32]]: ...
def group(
    times: NDArray[np.int64], devices: NDArray[np.int32] | None = None, count: int = 1
) -> tuple[NDArray[np.uint32] | None, NDArray[np.int64], bool]: ...
