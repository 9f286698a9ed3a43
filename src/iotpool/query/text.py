"""The text form of stored values, for whole Arrow arrays at a time."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from iotpool.data.time import PER_SECOND

_SECONDS_OF_YEARS_1_TO_9999 = range(-62135596800, 253402300800)


def as_text(column: Any) -> Any:
    """An Arrow array as text that reads back to the same values. Nulls stay null."""
    if pa.types.is_binary(column.type):
        return map_distinct(column, lambda blob: "0x" + blob.hex())
    if pa.types.is_timestamp(column.type):
        return _format_times(column)
    text = column.cast(pa.string())
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.match_substring_regex(text, r"^-?\d+$"), join(text, ".0"), text)
    return text


def _format_times(column: Any) -> Any:
    """An Arrow array of timestamps as ISO 8601 text. A time outside the years 1 to 9999 stays a number."""
    ticks, per_second = column.cast(pa.int64()), PER_SECOND[column.type.unit]
    first = max(_SECONDS_OF_YEARS_1_TO_9999.start * per_second, -(2**63))
    last = min(_SECONDS_OF_YEARS_1_TO_9999.stop * per_second, 2**63) - 1
    is_date = pc.and_(pc.greater_equal(ticks, first), pc.less_equal(ticks, last))
    text = pc.strftime(pc.if_else(is_date, column, None), "%Y-%m-%dT%H:%M:%S%Ez")
    return pc.coalesce(text, ticks.cast(pa.string()))


def map_distinct(column: Any, convert: Callable[[Any], str]) -> Any:
    encoded = column.dictionary_encode()
    return pa.array(map(convert, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)


def join(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, "")
