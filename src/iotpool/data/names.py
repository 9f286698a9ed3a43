"""Checks and quotes the names of devices, tables, fields and tags."""

import datetime
import numbers
import re
import uuid
from collections.abc import Hashable, Iterable
from decimal import Decimal
from functools import lru_cache

import numpy as np

from iotpool._core.columns.values import is_null
from iotpool.data.types import WHOLE_NUMBER, Types, parse_type
from iotpool.errors import DataError

_WORD = "[A-Za-z0-9_\u2e80-\u9fff]+"
# What the server takes for a number, and so keeps in backticks.
_NUMBER = "[0-9]+(?:[eE][0-9]+)?|0*[1-9][0-9]*(?:(?:[eE][0-9]+)?[dDfF]|[lL])"
_BARE_NODE = re.compile(f"(?!(?:{_NUMBER})\\Z){_WORD}")
_NODE = re.compile(r"`((?:[^`]|``)*)`(?=\.|\Z)|([^.]*)")
_BARE_PATH = re.compile(f"(?:(?![0-9]){_WORD}\\.)*+(?![0-9]){_WORD}")
_QUOTED_NAME = re.compile(r'"(?:[^"]|"")+"')
_SURROGATE = re.compile("[\ud800-\udfff]")
_RESERVED_NODES = frozenset({"time", "timestamp", "root"})


def is_unicode(text: str) -> bool:
    """Whether UTF-8 can carry it, which it cannot if it holds a lone surrogate."""
    return not _SURROGATE.search(text)


def _check_text(name: object, column: str | None) -> str:
    if not isinstance(name, str):
        raise DataError(f"a name must be a str, not {name!r}", column=column)
    if not name or not is_unicode(name):
        raise DataError(f"{name!r} cannot be a name: it is empty or not valid Unicode", column=column)
    return name


def is_plain(name: str) -> bool:
    """Whether it is a path node without backticks."""
    return _BARE_NODE.fullmatch(name) is not None


def backquote(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"


@lru_cache(maxsize=65536)
def tree_node(text: str) -> str:
    """Raw text as one path node, spelled as the server stores and shows it."""
    if _check_text(text, None).lower() in _RESERVED_NODES:
        raise DataError(f"{text!r} is reserved in the tree model, even when quoted; rename it")
    if "\t" in text or "\n" in text:
        raise DataError(f"the tree model takes no tab or line feed in a name, as in {text!r}; rename it")
    return text if is_plain(text) else backquote(text)


def split_path(path: str) -> list[str]:
    """The raw text of each node of a path as SQL spells it, ``root`` included."""
    if _BARE_PATH.fullmatch(path):
        return path.split(".")
    nodes: list[str] = []
    position = 0
    while position <= len(path) and (match := _NODE.match(path, position)):
        quoted, bare = match.groups()
        if quoted is None and not is_plain(bare):
            hint = f"write it in backticks, as {backquote(bare)}" if bare else "a node is empty"
            raise DataError(f"{path!r} is not a path because of {bare!r}: {hint}")
        nodes.append(bare if quoted is None else quoted.replace("``", "`"))
        position = match.end() + 1
    return nodes


def split_series(series: str) -> tuple[str, str]:
    """The device of a series' path, spelled as given, and the raw name of its field."""
    if not series.endswith("`"):
        device, _, name = series.rpartition(".")
        return device, name
    name = split_path(series)[-1]
    return series[: -len(backquote(name)) - 1], name


def join_path(nodes: Iterable[str]) -> str:
    """The canonical path of raw nodes, which are given without ``root``."""
    return ".".join(["root", *map(tree_node, nodes)])


def label_text(value: object, column: str | None) -> str | None:
    """The text of a tag or attribute value."""
    if isinstance(value, str):
        return str.__str__(value)
    if type(value) is int:
        return str(value)
    if is_null(value):
        return None
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, Decimal) and Decimal(repr(float(value))) == value:
        value = float(value)  # as in a column of decimals
    # One missing cell turns pandas' integers into floats, which must not rename their devices.
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, numbers.Number | datetime.date | uuid.UUID):
        return str(value)
    raise DataError(f"a tag or attribute must be text, not {type(value).__name__}", column=column)


def tag_path(path: str, names: Iterable[str | None], values: Iterable[object]) -> str:
    """A canonical path with a further node for each tag value."""
    for name, value in zip(names, values, strict=True):
        text = label_text(value, name)
        if text is None:
            raise DataError("a tag cannot be null in the tree model; fill it in", column=name)
        try:
            path += "." + tree_node(text)
        except DataError as error:
            error.column = name
            raise
    return path


@lru_cache(maxsize=65536, typed=True)
def device_path(prefix: str, *names: object) -> str:
    """A device's path as the server shows it: ``prefix``, spelled as in SQL, and a node for each name.

    ``device_path("root.plant", "pump-1", 7)`` is ``root.plant.`pump-1`.`7```.
    """
    if not (_check_text(prefix, None).startswith("root.") or (prefix == "root" and names)):
        raise DataError(
            f"{prefix!r} is not a device path, which starts with 'root.'; for a table, name a database"
        )
    return tag_path(join_path(split_path(prefix)[1:]), [None] * len(names), names)


@lru_cache(maxsize=16384)
def device_identity(table: str, names: tuple[str, ...], tags: tuple[object, ...]) -> Hashable:
    """A key for a table's device, whatever the order of its tags. A null tag is the same as one left out."""
    return table, *sorted([tag for tag in zip(names, tags, strict=True) if tag[1] is not None])


def series_name(target: str, name: str, *, table: bool) -> str:
    """How errors call a field of a table or device."""
    return f"{target}.{name if table else tree_node(name)}"


def sql_path(path: str) -> str:
    """A path with every node quoted, so that none can be read as a keyword."""
    return ".".join(["root", *map(backquote, split_path(path)[1:])])


def sql_name(name: str) -> str:
    """A database, table or column name, quoted for the table dialect."""
    return '"' + name.replace('"', '""') + '"'


@lru_cache(maxsize=65536)
def table_name(target: str) -> str:
    """The table that a target names, as the server stores it."""
    if "*" in _check_text(target, None):
        raise DataError(f"a table name cannot hold '*', as {target!r} does")
    if target.startswith("root."):
        raise DataError(f"{target!r} is a device path, not a table; to write to a device, name no database")
    if "." not in target:
        return target.lower()
    if _QUOTED_NAME.fullmatch(target):
        return target[1:-1].replace('""', '"').lower()
    database, _, table = target.partition(".")
    raise DataError(
        f"{target!r} names a database and a table; give {database!r} as the database and {table!r} as the"
        f" target. If the dot is part of the table's name, write it in double quotes: {sql_name(target)!r}"
    )


def column_name(name: str, *, table: bool) -> str:
    """A field's name as the server knows it, without quotes: the table model folds case."""
    if not table:
        try:
            tree_node(name)
        except DataError as error:
            error.column = str(name)
            raise
        return name
    folded = _check_text(name, str(name)).lower()
    if folded == "time":
        raise DataError("this name is reserved for the time; rename the column", column=name)
    return folded


@lru_cache(maxsize=1024)
def column_names(names: tuple[str, ...], *, table: bool) -> tuple[str, ...]:
    """`column_name` for each, refusing two that the server would merge."""
    given: dict[str, str] = {}
    for name in names:
        stored = column_name(name, table=table)
        if stored in given:
            raise DataError(f"the server would merge it with {given[stored]!r}; rename one", column=name)
        given[stored] = name
    return tuple(given)


def declared_types(types: Types | None, *, table: bool) -> dict[str, int] | None:
    """``types=`` by the names that `column_names` gives."""
    if not types:
        return None
    names = column_names(tuple(types), table=table)
    return {
        name: WHOLE_NUMBER if kind is WHOLE_NUMBER else parse_type(kind, given)
        for name, (given, kind) in zip(names, types.items(), strict=True)
    }
