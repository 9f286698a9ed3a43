import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.column import Column
from iotpool._core.tsfile.pages import Pages

def lay_out(pages: Pages, ids: Column, names: Column) -> tuple[memoryview, int, NDArray[np.int64]]: ...
def encoding(type: int) -> int: ...
