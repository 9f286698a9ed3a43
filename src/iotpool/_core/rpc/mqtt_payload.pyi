from collections.abc import Mapping

from iotpool._core.columns.time_converter import TimeConverter

def encode_row(
    fields: Mapping[str, object], converter: TimeConverter
) -> tuple[tuple[str, ...], bytearray]: ...
