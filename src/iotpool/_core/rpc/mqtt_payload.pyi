from collections.abc import Mapping

from iotpool._core.columns.time_converter import TimeConverter

def encode_row(fields: Mapping[str, object], clock: TimeConverter) -> tuple[tuple[str, ...], bytearray]: ...
