from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch
from iotpool._core.columns.column import Column

def take(column: Column, rows: NDArray[np.int32]) -> Column: ...
def number_moments(batch: Batch) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]: ...
def settle(
    column: Column, slots: NDArray[np.int32], count: int, last_wins: bool
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def compare(
    one: Column, rows: NDArray[np.int32], other: Column, other_rows: NDArray[np.int32]
) -> NDArray[np.uint8]: ...
def shared_moments(
    one: Batch, other: Batch, pairs: Iterable[tuple[int, int]]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
