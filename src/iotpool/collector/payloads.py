"""Reads the parts of a payload: its JSON, its time, and the values that come as text."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec.json

from iotpool.collector.options import Subscription
from iotpool.data.time import PER_SECOND, TimeConverter
from iotpool.errors import DataError
from iotpool.formats.cells import NullWords
from iotpool.formats.times import unit_by_size
from iotpool.formats.values import Value, read_times, read_values

# Unlike most fast decoders, this one does not round an integer beyond 64 bits.
_decode_json = msgspec.json.Decoder().decode
_PLAIN_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,14})(\.[0-9]{1,20})?")
_LONGEST_WORD = 64
_KEY_END = b'":'


def read_json(payload: bytes, max_depth: int) -> Any:
    """The payload's value. Raises `DataError` unless it is JSON that says one thing."""
    try:
        try:
            value = _decode_json(payload)
        except (ValueError, msgspec.DecodeError):
            # Python's own JSON is slower, but takes the NaN that Python programs write.
            value = json.loads(payload, object_pairs_hook=_object, parse_float=_finite)
        else:
            # If the value has fewer keys than its text seems to have, one may be repeated.
            keys = payload.count(_KEY_END)
            is_flat = type(value) is dict and keys == len(value)
            if not is_flat and keys != msgspec.json.encode(value).count(_KEY_END):
                json.loads(payload, object_pairs_hook=_object)
        if payload.count(b"{") + payload.count(b"[") <= max_depth or not _is_deeper([value], max_depth):
            return value
    except ValueError as error:
        raise DataError(f"the payload is not valid JSON: {error}") from error
    except RecursionError:
        pass
    raise DataError(f"the JSON is nested deeper than the limit of {max_depth} levels")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("a key is repeated")
    return members


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.60} is too large for a DOUBLE")
    return number


def _is_deeper(values: Iterable[Any], depth: int) -> bool:
    containers = (each for each in values if isinstance(each, dict | list))
    return any(
        depth == 0 or _is_deeper(each.values() if isinstance(each, dict) else each, depth - 1)
        for each in containers
    )


def read_text(text: str, nulls: NullWords) -> Value:
    """The number, boolean or missing value that text stands for, or else the text."""
    if number := _PLAIN_NUMBER.fullmatch(text):  # The importer's scanner is slow for one value.
        return float(text) if number[1] else int(text)
    return text if len(text) > _LONGEST_WORD else _read_word(text, nulls)


@lru_cache(maxsize=4096)
def _read_word(text: str, nulls: NullWords) -> Value:
    return read_values([text], nulls)[0]


class TimeReader:
    """Turns the times of one subscription into nanoseconds since 1970."""

    def __init__(self, subscription: Subscription) -> None:
        self._format, self._unit = subscription.time_format, subscription.time_unit
        self._converter = TimeConverter("ns", subscription.zone, self._unit)
        self._by_unit = {unit: self._converter.with_unit(unit) for unit in PER_SECOND}
        # Numbers a little above one whose unit was worked out have that unit too.
        self._low, self._high, self._last_converter = 0.0, 0.0, self._converter

    def read(self, time: object) -> int:
        """The usual forms take a short way. `read_times` knows all, and says what is wrong."""
        if self._format is None:
            if type(time) is int or type(time) is float:
                if self._low <= time < self._high:
                    return self._last_converter.tick(time)
                if abs(time) < 2**63 and (unit := self._unit or unit_by_size(int(time))):
                    self._low, self._high, self._last_converter = time, time * 1.001, self._by_unit[unit]
                    return self._last_converter.tick(time)
            elif type(time) is str:
                with suppress(DataError):
                    return self._converter.instant(time)
        ticks, reasons = read_times([str(time)], self._converter, self._format)
        if reasons:
            raise DataError(f"the time {time!r:.60} cannot be used: {reasons[0]}")
        return int(ticks[0])
