from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

class Form(IntEnum):
    BLANK = 0
    UNREADABLE = 1
    CLOCK = 2
    INTEGER = 3
    FRACTION = 4
    DATE = 5
    LOCAL = 6
    ZONED = 7

class Order(IntEnum):
    DAY = 1
    MONTH = 2
    YEAR = 4
    ANY = 15

def scan(
    offsets: NDArray[np.int32], text: NDArray[np.uint8], order: Order
) -> tuple[NDArray[np.uint8], NDArray[np.uint8], NDArray[np.int64], NDArray[np.int32]]: ...
