"""Checks of the options that users pass, with errors that name the option."""

import math
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")

# Sockets and the server's milliseconds take no more than about this.
LONGEST_TIMEOUT = 1e9


def seconds(name: str, value: float | None, *, allow_zero: bool = False, finite: bool = False) -> float:
    """A duration. None means for ever, unless it must be `finite`."""
    given = math.inf if value is None else value
    if not isinstance(given, Real) or not (given >= 0 if allow_zero else given > 0):
        raise ValueError(
            f"{name} must be {'0 or more' if allow_zero else 'more than 0'} seconds, not {value!r}"
        )
    if finite and given > LONGEST_TIMEOUT:
        raise ValueError(f"{name} must be at most {LONGEST_TIMEOUT:,.0f} seconds, not {value!r}")
    return float(given)


def count(name: str, value: int, least: int, most: int) -> int:
    if not isinstance(value, Integral) or not least <= value <= most:
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def choice(name: str, value: T, *allowed: T) -> T:
    if value not in allowed:
        raise ValueError(f"{name} must be {' or '.join(map(repr, allowed))}, not {value!r}")
    return value


def text(name: str, value: str) -> str:
    """Valid text. Unlike a UnicodeEncodeError, the error never holds the value, which may be a password."""
    if not isinstance(value, str):
        raise TypeError(f"{name} must be text, not {type(value).__name__}")
    if any("\ud800" <= character <= "\udfff" for character in value):
        raise ValueError(f"{name} is not valid Unicode")
    return value
