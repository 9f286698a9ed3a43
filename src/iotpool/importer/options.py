"""The options of an import, and the checks that need no file."""

import codecs
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from iotpool.data.tags import label_text
from iotpool.data.time import PER_SECOND, parse_zone
from iotpool.data.types import DataType, parse_type
from iotpool.errors import DataError
from iotpool.formats.patterns import FilePattern

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_CHOICES: dict[str, tuple[str | None, ...]] = {
    "decimal": (None, ".", ","),
    "dialect": (None, "standard", "iotdb"),
    "duplicates": ("error", "last"),
    "method": ("auto", "tablets", "tsfile"),
    "time_unit": (None, *PER_SECOND),
    "whole_numbers": (None, "DOUBLE", "INT64"),
}
_INCOMPATIBLE = [
    *(("resume", other) for other in ("dry_run", "only_new", "watch", "verify")),
    ("watch", "dry_run"),
    ("watch", "verify"),
]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of ``iotpool import``. Those left at None are worked out from the file."""

    target: str | None = None
    time: tuple[str, ...] = ()
    time_format: str | None = None
    time_unit: str | None = None
    time_origin: str | None = None
    zone: str | None = None
    tags: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    pivot: tuple[str, ...] = ()
    types: Mapping[str, DataType] = field(default_factory=dict)
    null: tuple[str, ...] = ()
    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    dialect: str | None = None
    #: Whether a file with import-data's header is first tried in its dialect.
    prefer_iotdb: bool = False
    sheet: str | None = None
    aligned: bool = True
    duplicates: str = "error"
    method: str = "auto"
    names: tuple[str, ...] = ()
    rename: Mapping[str, str] = field(default_factory=dict)
    tag: Mapping[str, str] = field(default_factory=dict)
    tags_from_name: str | None = None
    whole_numbers: str | None = None
    # These do not change what is stored, so a resumed import may differ in them.
    rejects: Path | None = field(default=None, repr=False)
    dry_run: bool = field(default=False, repr=False)
    resume: bool = field(default=False, repr=False)
    only_new: bool = field(default=False, repr=False)
    watch: bool = field(default=False, repr=False)
    verify: bool = field(default=False, repr=False)

    def identity(self) -> str:
        """The options that decide what is stored. Those newer than resume format 1 count only if given."""
        values = [(option.name, getattr(self, option.name)) for option in fields(self) if option.repr]
        first_new = [name for name, _ in values].index("names")
        counted = values[:first_new] + [(name, value) for name, value in values[first_new:] if value]
        return f"Options({', '.join(f'{name}={value!r}' for name, value in counted)})"

    @property
    def incremental(self) -> bool:
        """Whether a run sees only the files and lines that earlier runs have not stored."""
        return self.only_new or self.watch

    @classmethod
    def parse(cls, **given: Any) -> Self:
        """Checks keyword arguments, taking one name for a list of one and type names for types."""
        given = {name: value for name, value in given.items() if value is not None}
        for name in ("time", "tags", "attributes", "exclude", "pivot", "null", "names"):
            value = given.get(name, ())
            several = isinstance(value, Iterable) and not isinstance(value, str)
            given[name] = tuple(map(str, value if several else [value]))
        given["types"] = {name: parse_type(kind, name) for name, kind in given.get("types", {}).items()}
        if "separator" in given:
            given["separator"] = _SEPARATOR_NAMES.get(given["separator"], given["separator"])
        if "rejects" in given:
            given["rejects"] = Path(given["rejects"])
        given["tag"] = {name: label_text(value, name) for name, value in given.get("tag", {}).items()}
        if given.get("only_new") or given.get("watch"):
            given.setdefault("whole_numbers", "DOUBLE")
        if whole_numbers := given.get("whole_numbers"):
            given["whole_numbers"] = parse_type(whole_numbers, "--whole-numbers").name
        return cls(**given)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                allowed = " or ".join(repr(choice) for choice in choices if choice)
                raise DataError(f"{_flag(name)} must be {allowed}, not {getattr(self, name)!r}")
        for first, second in _INCOMPATIBLE:
            if getattr(self, first) and getattr(self, second):
                raise DataError(f"{_flag(first)} cannot be used with {_flag(second)}; leave one out")
        for name, value in self.tag.items():
            if not value:
                raise DataError(f"--tag {name} has no value; write --tag {name}=VALUE")
        if self.tags_from_name is not None:
            for name in self.tag.keys() & FilePattern(self.tags_from_name).names:
                raise DataError(f"--tag and --tags-from-name both give the tag {name!r}; leave one out")
        if len(self.pivot) not in (0, 2):
            raise DataError("--pivot takes two columns: the one with names, then the one with values")
        if self.time_origin is not None and self.time_unit is None:
            raise DataError("--time-origin needs --time-unit, to say what the numbers count")
        separator = self.separator
        if separator is not None and (len(separator.encode()) != 1 or separator in '"\r\n\\'):
            raise DataError(f"--separator must be one ASCII character, 'tab' or 'space', not {separator!r}")
        if self.header_line is not None and self.header_line < 1:
            raise DataError("--header-line counts from 1")
        parse_zone(self.zone)
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError as error:
            raise DataError(f"--encoding {self.encoding} is not a known text encoding") from error


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
