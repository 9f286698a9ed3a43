"""Finds the files that the user named, and the tags and columns that their names give them."""

import glob
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from iotpool.errors import DataError
from iotpool.formats.input import Input, Member
from iotpool.formats.patterns import FilePattern
from iotpool.importer.options import Options
from iotpool.importer.rejects import COMPRESSED, NOTES_BYTES, is_rejects_file, noted_values
from iotpool.importer.table_folders import without_deleted

# Hidden files, Excel's locks, what macOS and Spark leave beside data, and downloads that are under way.
_NOT_DATA = re.compile(
    r"\.|~\$|_(_MACOSX|SUCCESS|(common_)?metadata|delta_log|change_data|temporary|committed_|started_)"
    r"|lost\+found$|Thumbs\.db$|desktop\.ini$"
)
_UNDER_WAY = re.compile(r"\.(tmp|part|partial|filepart|crdownload)$", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WORKBOOK_MEMBERS = ("[Content_Types].xml", "mimetype")


def find_files(paths: Iterable[str], options: Options, stack: ExitStack) -> list[Input]:
    """Expands folders and globs, and opens no file. ``-`` and pipes spill to files that ``stack`` removes."""
    found: dict[str, Input] = {}
    real_folder = cache(os.path.realpath)
    for given in paths:
        if given == "-":
            found[given] = _spill("standard input", sys.stdin.buffer, options, stack)
        elif os.path.exists(given) and not (os.path.isfile(given) or os.path.isdir(given)):
            with open(given, "rb") as pipe:
                found[given] = _spill(given, pipe, options, stack)
        else:
            for name in [given] if os.path.isfile(given) else _expand(given, options):
                folder, base = os.path.split(name)
                real = os.path.realpath(name) if os.path.islink(name) else f"{real_folder(folder)}/{base}"
                found[real] = _input(Path(name))
    if not found and not options.incremental:
        raise DataError("there is no file to import")
    return list(found.values())


def is_export(name: str) -> bool:
    """Whether ``iotpool export`` wrote this folder. Other folders are spared loading the code that tells."""
    if not os.path.isdir(name) or not (glob.glob("_*.json*", root_dir=name) or _has_parquet_below(name)):
        return False
    from iotpool.transfer import folder

    return folder.is_export(Path(name))


def _has_parquet_below(folder: str) -> bool:
    return next(glob.iglob("*/*.parquet", root_dir=folder), None) is not None


def _input(path: Path) -> Input:
    try:
        return Input(str(path), path, path.stat().st_size)
    except OSError:  # Reading it will fail too, and report the file.
        return Input(str(path), path, 0)


def _expand(given: str, options: Options) -> list[str]:
    if os.path.isdir(given):
        names = list(_files_in(given))
    elif matches := glob.glob(given, recursive=True):
        names = list(_files_among(matches))
    elif options.incremental and may_have_files(given):
        return []
    else:
        raise DataError(f"{given}: no such file")
    originals = [name for name in names if not is_rejects_file(name, options)]
    if options.incremental:
        return without_deleted([name for name in originals if not _UNDER_WAY.search(name)])
    return without_deleted(originals or names)


def _files_in(folder: str) -> Iterator[str]:
    try:
        names = os.listdir(folder)
    except OSError:  # Reading it will fail too, and report the folder.
        yield folder
    else:
        yield from _files_among(os.path.join(folder, name) for name in names)


def _files_among(names: Iterable[str]) -> Iterator[str]:
    for name in sorted(names, key=_natural_order):
        if _NOT_DATA.match(os.path.basename(name)):
            continue
        if os.path.isfile(name) or not os.path.exists(name):  # A broken link is reported.
            yield name
        elif os.path.isdir(name):
            yield from _files_in(name)


def _natural_order(name: str) -> list[str | int]:
    """Puts dump0_2 before dump0_10, so that the later file's values are the last."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _has_wildcard(given: str) -> bool:
    return glob.escape(given) != given


def may_have_files(given: str) -> bool:
    """Whether a path exists, or is a glob in a folder that does."""
    return os.path.exists(given) or (_has_wildcard(given) and watched_folder(given).is_dir())


def watched_folder(given: str) -> Path:
    """The folder in or below which the files of a path or glob appear."""
    path = Path(given)
    if path.is_dir():
        return path
    return next(folder for folder in path.parents if folder.is_dir() or not _has_wildcard(str(folder)))


def _spill(name: str, stream: IO[bytes], options: Options, stack: ExitStack) -> Input:
    if options.incremental:
        raise DataError(f"{name} is not a file, so --only-new and --watch cannot tell what is new in it")
    spill = stack.enter_context(tempfile.NamedTemporaryFile(prefix="iotpool-"))  # noqa: SIM115
    shutil.copyfileobj(stream, spill, 1 << 20)
    spill.flush()
    return Input(name, Path(spill.name), spill.tell(), spilled=True)


class Unpacker:
    """Turns a file into the inputs that it holds: itself, or the members of a zip file."""

    def __init__(self, options: Options, stack: ExitStack) -> None:
        self._options = options
        self._pattern = FilePattern(options.tags_from_name) if options.tags_from_name else None
        # Opening a zip file reads its whole directory, which is too slow to do for each of many members.
        self._open_zip = lru_cache(maxsize=1)(zipfile.ZipFile)
        stack.callback(self._open_zip.cache_clear)

    def inputs(self, file: Input) -> list[Input]:
        with file.reading():
            with open(file.path, "rb", buffering=0) as raw:
                start = raw.read(NOTES_BYTES)
            entries = self._open_zip(file.path).infolist() if start.startswith(b"PK\x03\x04") else None
        if entries is None or any(entry.filename in _WORKBOOK_MEMBERS for entry in entries):
            return [self._named(file, noted_values(start))]
        members = []
        for entry in sorted(entries, key=lambda entry: _natural_order(entry.filename)):
            name = entry.filename
            if not (
                entry.is_dir()
                or is_rejects_file(name, self._options)
                or any(map(_NOT_DATA.match, Path(name).parts))
            ):
                member = Member(self._open_zip, entry)
                members.append(
                    replace(file, name=f"{file.name}/{name}", size=entry.compress_size, member=member)
                )
        return [self._named(member, None) for member in members]

    def _named(self, file: Input, noted: dict[str, str | None] | None) -> Input:
        """Adds tags and columns. A rejects file has ``noted`` those of its original, whose name it lacks."""
        columns = _partition_columns(file.name) if noted is None else noted
        tags = dict(self._options.tag)
        if self._pattern is not None:
            if all(columns.get(name) for name in self._pattern.names) and noted is not None:
                tags |= {name: str(columns[name]) for name in self._pattern.names}
            else:
                tags |= _tags_from_name(file, self._pattern)
        if not (tags or columns):
            return file
        if _UNDECODED.search("".join([*tags.values(), *columns, *filter(None, columns.values())])):
            raise file.error("its name is not valid UTF-8, so it cannot give a tag or column; rename it")
        others = tuple((name, value) for name, value in columns.items() if name not in tags)
        return replace(file, tags=tuple(tags.items()), columns=others)


def _tags_from_name(file: Input, pattern: FilePattern) -> dict[str, str]:
    path = os.path.abspath(file.name)
    tags = pattern.match(path) or pattern.match(COMPRESSED.sub("", path))
    if tags is None and file.member is not None:
        tags = pattern.match(os.path.abspath(file.path))
    if tags is None:
        raise file.error(f"its name does not fit --tags-from-name {pattern.text!r}")
    return tags


def _partition_columns(name: str) -> dict[str, str | None]:
    """A partitioned data set keeps some columns only in the names of its folders: site=north/."""
    folders = (folder.partition("=") for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {
        unquote(column): None if value in ("", _NULL_PARTITION) else unquote(value)
        for column, _, value in folders
    }
