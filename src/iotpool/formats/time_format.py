"""Applies ``--time-format``, by rewriting each cell that matches it in a form that `timetext` reads."""

import re
from functools import lru_cache

from iotpool.errors import DataError
from iotpool.formats.arrays import Array, compute

# Directive: (the part that it gives, its pattern).
_DIRECTIVES = {
    "Y": ("year", r"\d{4}"),
    "y": ("year", r"\d\d"),
    "m": ("month", r"\d\d?"),
    "b": ("month", "[A-Za-z]{3,9}"),
    "B": ("month", "[A-Za-z]{3,9}"),
    "d": ("day", r"\d\d?"),
    "j": ("day_of_year", r"\d\d?\d?"),
    "H": ("hour", r"\d\d?"),
    "I": ("hour", r"\d\d?"),
    "M": ("minute", r"\d\d?"),
    "S": ("second", r"\d\d?"),
    "f": ("fraction", r"\d+"),
    "p": ("half", "[AaPp][Mm]"),
    "z": ("zone", r"Z|[-+]\d\d(?::?\d\d)?"),
    "Z": ("zone", "Z|UTC|GMT"),
    "a": ("weekday", r"\pL+"),
    "A": ("weekday", r"\pL+"),
}
_DEFAULTS = {"month": "1", "day": "1", "hour": "0", "minute": "0", "second": "0", "fraction": "0"}


@lru_cache
def time_pattern(time_format: str) -> str:
    """The regular expression for a strptime format."""
    expanded = time_format.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S").strip()
    pattern, parts = "", []
    for token in re.finditer(r"%(.?)|\s+|.", expanded):
        if token[1] in _DIRECTIVES:
            part, digits = _DIRECTIVES[token[1]]
            # With nothing between two numbers, only their widths part them.
            if re.search("%[YymdjHIMS]%[YymdjHIMSf]", expanded[max(token.start() - 2, 0) : token.end() + 2]):
                digits = digits.replace(r"\d?", r"\d")
            pattern += f"(?P<{part}>{digits})"
            parts.append(part)
        elif token[1] not in (None, "%"):
            known = " ".join(f"%{letter}" for letter in _DIRECTIVES)
            raise DataError(f"--time-format cannot use {token[0]}, only {known}; for numbers use --time-unit")
        else:
            pattern += r"\s+" if token[0].isspace() else re.escape(token[0][-1])
    dated = "year" in parts and ({"month", "day"} <= set(parts)) != ("day_of_year" in parts)
    if not dated or len(set(parts)) < len(parts) or ("%I" in expanded) != ("half" in parts):
        raise DataError(
            f"--time-format {time_format!r} must give the year, month and day once each, and %p with %I;"
            " an example is '%d/%m/%Y %H:%M:%S'"
        )
    return rf"^\s*{pattern}\s*$"


def rewritten(cells: Array, time_format: str) -> tuple[Array, Array | None]:
    """The cells day first, null where they do not match; and the days of the year, if the format has %j."""
    matches = compute().extract_regex(cells, time_pattern(time_format))
    found = dict(zip((part.name for part in matches.type), matches.flatten(), strict=True))
    template = "day - month - year _ hour : minute : second . fraction half zone".split()  # noqa: SIM905
    pieces = [found.get(part, _DEFAULTS.get(part, part if len(part) == 1 else "")) for part in template]
    return compute().binary_join_element_wise(*pieces, ""), found.get("day_of_year")
