"""A `datetime` that keeps the digits below a microsecond, for the tuples of a result."""

import operator
from collections.abc import Callable
from datetime import datetime, timedelta, tzinfo
from typing import Any, Self, SupportsIndex


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def method(self: "NanoDatetime", other: Any) -> Any:
        if not isinstance(other, datetime):
            return NotImplemented
        if datetime.__eq__(self, other):
            return compare(self.nanosecond, getattr(other, "nanosecond", 0))
        return getattr(datetime, f"__{compare.__name__}__")(self, other)

    return method


class NanoDatetime(datetime):
    """A datetime with `nanosecond` (0 to 999), as pandas names it.

    Comparing, printing, shifting and writing it back keep the nanoseconds. The difference of two is a
    `timedelta`, and so in whole microseconds.
    """

    nanosecond = 0

    @classmethod
    def of(cls, moment: datetime, nanosecond: int) -> Self:
        precise = cls.combine(moment.date(), moment.timetz())
        precise.nanosecond = nanosecond
        return precise

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __hash__(self) -> int:
        return datetime.__hash__(self)

    def __add__(self, other: timedelta) -> Self:
        return self._keeping_nanoseconds(datetime.__add__(self, other))  # type: ignore[no-any-return]

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self._keeping_nanoseconds(datetime.__sub__(self, other))

    def astimezone(self, tz: tzinfo | None = None) -> Self:
        return self.of(self._plain().astimezone(tz), self.nanosecond)

    def replace(self, *fields: Any, **named: Any) -> Self:
        nanosecond = 0 if "microsecond" in named else self.nanosecond
        return self.of(self._plain().replace(*fields, **named), nanosecond)

    def isoformat(self, sep: str = "T", timespec: str = "auto") -> str:
        if timespec != "auto":
            return super().isoformat(sep, timespec)
        text = super().isoformat(sep, "microseconds")
        return f"{text[:26]}{self.nanosecond:03}{text[26:]}"

    def __repr__(self) -> str:
        return f"NanoDatetime.of({self._plain()!r}, {self.nanosecond})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self.of, (self._plain(), self.nanosecond)

    def _plain(self) -> datetime:
        return datetime.combine(self.date(), self.timetz())

    def _keeping_nanoseconds(self, result: Any) -> Any:
        return self.of(result, self.nanosecond) if isinstance(result, datetime) else result
