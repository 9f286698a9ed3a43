"""Finds the files that the user named."""

import glob
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from iotpool.errors import DataError
from iotpool.formats.input import Input, Member, OpenZip

# Hidden files, Excel's locks, and what macOS and Spark leave beside data.
_NOT_DATA = re.compile(
    r"\.|~\$|_(_MACOSX|SUCCESS|(common_)?metadata|delta_log|temporary|committed_|started_)"
)
_REJECTS = re.compile(r"\.rejects(-\d+)?\.(csv|jsonl)$")


def find_inputs(paths: Iterable[str | os.PathLike[str]], stack: ExitStack) -> list[Input]:
    """Expands folders, globs and zip files. ``-`` and pipes spill to files that ``stack`` removes."""
    found: dict[Path, Input] = {}
    for given in map(str, paths):
        if given == "-":
            found[Path(given)] = _spill("standard input", sys.stdin.buffer, stack)
            continue
        for path in _expand(given):
            if path.is_file():
                found[path.resolve()] = Input(
                    str(path), path, path.stat().st_size, columns=_partition_columns(path)
                )
            else:
                with path.open("rb") as pipe:
                    found[path] = _spill(str(path), pipe, stack)
    # Opening a zip file reads its whole directory, which is too slow to do for each of many members.
    open_zip = lru_cache(maxsize=1)(zipfile.ZipFile)
    stack.callback(open_zip.cache_clear)
    inputs = [member for file in found.values() for member in _members(file, open_zip)]
    if not inputs:
        raise DataError("there is no file to import")
    return inputs


def _partition_columns(path: Path) -> tuple[tuple[str, str | None], ...]:
    """A partitioned data set keeps some columns only in the names of its folders: site=north/."""
    folders = (folder.partition("=") for folder in path.parent.parts if "=" in folder[1:])
    return tuple(
        (unquote(name), None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value))
        for name, _, value in folders
    )


def _expand(given: str) -> list[Path]:
    matches = [given] if os.path.exists(given) else glob.glob(given, recursive=True)
    if not matches:
        raise DataError(f"{given}: no such file")
    files = [given] if matches == [given] and not os.path.isdir(given) else list(_files_in(matches))
    originals = [name for name in files if not _REJECTS.search(name)]
    return list(map(Path, originals or files))


def _files_in(names: Iterable[str]) -> Iterator[str]:
    for name in sorted(names, key=_natural_order):
        if os.path.isdir(name):
            yield from _files_in(entry.path for entry in os.scandir(name) if not _NOT_DATA.match(entry.name))
        elif not _NOT_DATA.match(os.path.basename(name)):
            yield name


def _natural_order(name: str) -> list[str | int]:
    """Puts dump0_2 before dump0_10, so that the later file's values are the last."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _spill(name: str, stream: IO[bytes], stack: ExitStack) -> Input:
    spill = stack.enter_context(tempfile.NamedTemporaryFile(prefix="iotpool-"))  # noqa: SIM115
    shutil.copyfileobj(stream, spill, 1 << 20)
    spill.flush()
    return Input(name, Path(spill.name), spill.tell(), spilled=True)


def _members(file: Input, open_zip: OpenZip) -> Iterator[Input]:
    with file.path.open("rb") as raw:
        zipped = raw.read(4) == b"PK\x03\x04"
    if not zipped:
        yield file
        return
    with file.reading():
        entries = open_zip(file.path).infolist()
    if any(entry.filename in ("[Content_Types].xml", "mimetype") for entry in entries):  # A workbook.
        yield file
        return
    for entry in sorted(entries, key=lambda entry: _natural_order(entry.filename)):
        name = entry.filename
        if not (entry.is_dir() or _REJECTS.search(name) or any(map(_NOT_DATA.match, Path(name).parts))):
            member = Member(open_zip, entry)
            yield Input(f"{file.name}/{name}", file.path, entry.compress_size, member, file.spilled)
