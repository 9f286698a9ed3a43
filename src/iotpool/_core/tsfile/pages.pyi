from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch
from iotpool._core.columns.column import Column

class Pages:
    def __init__(
        self,
        batches: Sequence[Batch],
        fields: Sequence[Sequence[tuple[int, Column]]],
        page_rows: int,
        limit: int,
        keeps_empty_rows: bool,
    ) -> None: ...
    def fill(
        self,
        pieces: NDArray[np.int64],
        times: NDArray[np.int64],
        ends: NDArray[np.int64],
        slots: NDArray[np.uint32] | None = None,
    ) -> bool: ...
