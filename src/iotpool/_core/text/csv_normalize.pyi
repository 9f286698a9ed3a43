from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

class Verdict(IntEnum):
    GOOD = 0
    BLANK = 1
    TOO_FEW = 2
    TOO_MANY = 3
    MISQUOTED = 4
    TORN = 5

def count_lines(text: bytes) -> int: ...
def is_plain(text: bytes, separator: int, iotdb: bool) -> bool: ...
def normalize(
    text: bytes, separator: int, *, iotdb: bool, width: int, max_width: int, patience: int, optional: int = 0
) -> tuple[NDArray[np.uint8], NDArray[np.int32], NDArray[np.int32], int, int, int]: ...
