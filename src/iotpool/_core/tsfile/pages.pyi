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
        aligned: Sequence[bool],
        partitions: tuple[int, int],
        page_rows: int,
        keeps_empty_rows: bool,
    ) -> None: ...
    def times(self, pieces: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64], bool]: ...
    def fill(
        self,
        pieces: NDArray[np.int64],
        limit: int,
        times: NDArray[np.int64],
        ends: NDArray[np.int64],
        slots: NDArray[np.uint32] | None = None,
    ) -> bool: ...
