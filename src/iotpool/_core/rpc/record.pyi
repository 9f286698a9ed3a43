from collections.abc import Iterable, Sequence

from iotpool._core.columns.time_converter import TimeConverter

class RecordEncoder:
    def __init__(
        self, names: Sequence[bytes], types: Iterable[int], categories: bytes | None = None
    ) -> None: ...
    def encode(
        self,
        target: str,
        converter: TimeConverter,
        time: object,
        values: tuple[object, ...],
        aligned: bool,
    ) -> bytes | None: ...
