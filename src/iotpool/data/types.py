"""IoTDB's data types."""

from collections.abc import Mapping
from enum import IntEnum

from iotpool.errors import DataError

UNTYPED = -1
"""The type of a column of nothing but ``None``."""

WHOLE_NUMBER = -2
"""Declared for integers whose later values are unknown. The pool's ``whole_numbers`` gives their type."""


class DataType(IntEnum):
    """The ten types, by their codes on the wire."""

    BOOLEAN = 0
    INT32 = 1
    INT64 = 2
    FLOAT = 3
    DOUBLE = 4
    TEXT = 5
    TIMESTAMP = 8
    DATE = 9
    BLOB = 10
    STRING = 11


Types = Mapping[str, DataType | str | int]
"""What ``types=`` takes: for each field a `DataType`, or its name in any letter case."""


def parse_type(wanted: object, column: str | None = None) -> DataType:
    name = str(getattr(wanted, "name", wanted)).upper()
    if name not in DataType.__members__:
        raise DataError(
            f"unknown type {wanted!r}; use one of {', '.join(DataType.__members__)}", column=column
        )
    return DataType[name]
