from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from iotpool._core.columns.column import Column

class Devices:
    table: str | None
    keys: Sequence[Any]
    tag_names: tuple[str, ...]
    attribute_names: tuple[str, ...]
    labels: tuple[Column, ...]
    def __init__(
        self,
        table: str | None,
        keys: Sequence[Any],
        tag_names: Iterable[str] = (),
        attributes: Mapping[str, Sequence[str | None]] | None = None,
    ) -> None: ...

class Batch:
    devices: Devices
    names: tuple[str, ...]
    columns: tuple[Column, ...]
    times: NDArray[np.int64]
    order: NDArray[np.uint32] | None
    runs: NDArray[np.int64]
    types: Mapping[str, int] | None
    kept: Collection[str]
    aligned: bool
    repeats: bool
    rows: int
    source: Any
    def __init__(
        self,
        devices: Devices,
        times: NDArray[np.int64],
        names: Iterable[str],
        columns: Iterable[Column],
        device_numbers: NDArray[np.int32] | None = None,
        *,
        types: Mapping[str, int] | None = None,
        aligned: bool = True,
        source: Any = None,
    ) -> None: ...
    def replace(
        self,
        *,
        runs: ArrayLike | None = None,
        names: Iterable[str] | None = None,
        columns: Iterable[Column] | None = None,
        aligned: bool | None = None,
        kept: Collection[str] | None = None,
        source: Any = None,
    ) -> Batch: ...
    def cast(self, types: Mapping[str, int], most_bytes: int) -> Batch | None: ...
    def select(self, indexes: Sequence[int]) -> Batch: ...
    def cut(self, rows: int) -> tuple[Batch, Batch]: ...
    def device_keys(self) -> list[Any]: ...
    def spans(self) -> NDArray[np.int64]: ...
    def row_numbers(self) -> NDArray[np.int32]: ...
    def value_counts(self) -> NDArray[np.int32]: ...
    def points(self) -> int: ...
