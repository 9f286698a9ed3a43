from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

MISSING_WORDS: tuple[str, ...]

class Kind(IntEnum):
    EMPTY = 0
    MISSING = 1
    WORD = 2
    BOOLEAN = 3
    INTEGER = 4
    BIG = 5
    CODE = 6
    COMMA_GROUPS = 7
    POINT_GROUPS = 8
    HUGE = 9
    UNMARKED = 10
    POINT = 11
    COMMA = 12
    GROUPED_POINT = 13
    GROUPED_COMMA = 14
    POINT_OR_GROUP = 15
    COMMA_OR_GROUP = 16

def scan(
    offsets: NDArray[np.int32], text: NDArray[np.uint8]
) -> tuple[
    NDArray[np.uint8],
    NDArray[np.int64],
    NDArray[np.int64],
    tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.uint8]],
]: ...
