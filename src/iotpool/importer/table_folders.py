"""Folders of Parquet files that a table format manages, where a file may hold rows that were deleted."""

import json
import os
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from iotpool.errors import DataError

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.parquet")


def without_deleted(names: list[str]) -> list[str]:
    """Leaves out the files that lie in a Delta Lake table and are no part of its latest version."""

    @cache
    def current_files(folder: str) -> set[str] | None:
        path = Path(folder)
        if (path / "_delta_log").is_dir():
            return _delta_files(path)
        if (path / ".hoodie").is_dir():
            raise _unsupported(path, "an Apache Hudi table")
        if any(path.glob("metadata/*.metadata.json")):
            raise _unsupported(path, "an Apache Iceberg table")
        return None if path == path.parent else current_files(str(path.parent))

    def is_current(name: str) -> bool:
        if not name.endswith(".parquet"):
            return True
        path = os.path.abspath(name)
        files = current_files(os.path.dirname(path))
        return files is None or path in files

    return list(filter(is_current, names))


def _delta_files(table: Path) -> set[str]:
    files: dict[str, dict[str, Any]] = {}
    settings: dict[str, str] = {}
    try:
        for action in _delta_actions(table):
            if added := action.get("add"):
                files[os.path.abspath(table / unquote(added["path"]))] = added
            if removed := action.get("remove"):
                path = os.path.abspath(table / unquote(removed["path"]))
                # One commit may add a file with a new deletion vector, and then remove it with the old.
                if files.get(path, {}).get("deletionVector") == removed.get("deletionVector"):
                    files.pop(path, None)
            if metadata := action.get("metaData"):
                settings = dict(metadata.get("configuration") or {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise _unsupported(table, f"a Delta Lake table whose log cannot be read ({error})") from error
    if any(added.get("deletionVector") for added in files.values()):
        raise _unsupported(table, "a Delta Lake table with deletion vectors")
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise _unsupported(table, "a Delta Lake table with column mapping")
    for path in files:
        if not (os.path.exists(path) and Path(path).is_relative_to(table)):
            raise _unsupported(table, f"a Delta Lake table whose folder lacks {path}")
    return set(files)


def _delta_actions(table: Path) -> Iterator[dict[str, Any]]:
    """The actions of the latest checkpoint, and then those of each later commit."""
    log = list((table / "_delta_log").iterdir())
    checkpoints = {int(found[1]): path for path in log if (found := _CHECKPOINT.fullmatch(path.name))}
    commits = {int(found[1]): path for path in log if (found := _COMMIT.fullmatch(path.name))}
    start = max(checkpoints, default=-1)
    if checkpoints:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(checkpoints[start]) as checkpoint:
            yield from checkpoint.read(["add", "metaData"]).to_pylist()
    for version in range(start + 1, max(commits, default=max(start, 0)) + 1):
        if version not in commits:
            raise ValueError(f"version {version} is missing")
        yield from map(json.loads, filter(bytes.strip, commits[version].read_bytes().splitlines()))


def _unsupported(folder: Path, kind: str) -> DataError:
    return DataError(
        f"{folder} is {kind}, so its files do not show which rows are current;"
        " export the table to plain Parquet files, and import those"
    )
