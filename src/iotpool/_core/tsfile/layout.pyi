from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.tsfile.pages import Pages

class Compressor:
    def __init__(
        self,
        codecs: Mapping[int, Callable[[memoryview], bytes]],
        by_type: Mapping[int, int],
        by_series: Mapping[int, Mapping[int, int]],
        field_count: int,
        makes_series: bool,
    ) -> None: ...
    def compress(self, pages: Pages) -> None: ...

def lay_out(
    pages: Pages, ids: Column, names: Column, allocate: Callable[[int], NDArray[np.uint8]]
) -> tuple[memoryview, int, list[list[int]]]: ...
def encoding(type: int) -> int: ...
