from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.batch import Batch
from iotpool._core.columns.column import Column

def take(column: Column, rows: NDArray[np.int32]) -> Column: ...
def scatter(target: NDArray[np.int32], positions: NDArray[np.int32], numbers: NDArray[np.int32]) -> bool: ...
def number_moments(batch: Batch) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]: ...
def pick_cells(
    column: Column, slots: NDArray[np.int32], count: int, last_wins: bool
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def compare(
    one: Column, rows: NDArray[np.int32], other: Column, other_rows: NDArray[np.int32]
) -> NDArray[np.uint8]: ...
def shared_times(
    times: NDArray[np.int64],
    bounds: NDArray[np.int64],
    other_times: NDArray[np.int64],
    other_bounds: NDArray[np.int64],
) -> tuple[NDArray[np.int32], NDArray[np.int32]]: ...
def constructor_of(column: Column) -> tuple[Callable[..., Column], tuple[Any, ...]]: ...
