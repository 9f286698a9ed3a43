from enum import IntEnum

class Verdict(IntEnum):
    POINT = 0
    BLANK = 1
    COMMENT = 2
    BAD_MEASUREMENT = 3
    BAD_TAG = 4
    REPEATED_TAG = 5
    NO_FIELDS = 6
    BAD_FIELD = 7
    BAD_VALUE = 8
    OUT_OF_RANGE = 9
    OPEN_STRING = 10
    BAD_TIME = 11
    NO_TIME = 12

class FieldType(IntEnum):
    FLOAT = 0
    INTEGER = 1
    HUGE = 2
    BOOLEAN = 3
    STRING = 4

class Output:
    def view(self) -> memoryview: ...

class Column:
    name: str
    type: FieldType
    rows: Output
    offsets: Output
    text: Output

class Group:
    measurement: str
    tag_keys: tuple[str, ...]
    series: list[tuple[str, ...]]
    series_of_rows: Output
    records: Output
    times: Output
    columns: list[Column]

def read_columns(text: bytes, is_last: bool) -> tuple[list[Group], memoryview, int, int]: ...
def read_points(
    text: bytes,
) -> tuple[
    list[tuple[bytes, str, dict[str, str], dict[str, float | int | bool | str], int | None]],
    list[tuple[bytes, Verdict]],
]: ...
