"""The file formats. A file's content says which it is; its name does not."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from iotpool.formats.delimited import DelimitedSource
from iotpool.formats.input import Input
from iotpool.formats.layout import find_layout
from iotpool.formats.source import ReadOptions, Source

_COLUMNAR = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_BEFORE_JSON = re.compile(rb"\A((```|//).*\s+)+")


def open_source(file: Input, options: ReadOptions, stack: ExitStack) -> Source | None:
    """None if the file holds nothing. Temporary files last as long as ``stack``."""
    start = file.start()
    for magic, kind in _COLUMNAR.items():
        if start.startswith(magic):
            from iotpool.formats.columnar import ColumnarSource

            return ColumnarSource(file, _seekable(file, start, stack), kind)
    if start.startswith(_WORKBOOKS):
        from iotpool.formats.excel import ExcelSource

        return ExcelSource(file, _seekable(file, start, stack), options)
    # Dropping all but ASCII finds the brace behind any byte-order mark, and in UTF-16.
    if _JSON.match(_BEFORE_JSON.sub(b"", re.sub(rb"[^\x01-\x7f]", b"", start))):
        from iotpool.formats.json_lines import JsonLinesSource

        return JsonLinesSource(file, options)
    layout = find_layout(file, options)
    return None if layout is None else DelimitedSource(file, layout, options)


def _seekable(file: Input, start: bytes, stack: ExitStack) -> Path:
    """The file itself, or an uncompressed copy."""
    with file.path.open("rb") as raw:
        if raw.read(len(start)) == start:
            return file.path
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iotpool-")), "uncompressed")
    with path.open("wb") as copy:
        copy.writelines(chunk for chunk, _ in file.chunks(1 << 20))
    return path
