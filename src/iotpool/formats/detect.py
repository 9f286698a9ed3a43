"""Chooses the reader for a file. Its content says which format it has; its name does not."""

import re
import tempfile
from contextlib import ExitStack
from pathlib import Path

from iotpool.formats import annotated_csv, line_protocol
from iotpool.formats.delimited import open_delimited
from iotpool.formats.input import Input
from iotpool.formats.source import ReadOptions, Source

_SAMPLE_BYTES = 64 << 10
_COLUMNAR = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*"')
_BEFORE_JSON = re.compile(rb"\A((```|//).*\s+)+")


def open_sources(file: Input, options: ReadOptions, stack: ExitStack) -> list[Source]:
    """The tables in a file: none if it is empty. Temporary files last as long as ``stack``."""
    sources = _open(file, options, stack)
    for source in sources:
        source.conventions = source.conventions or file.conventions
    return sources


def _open(file: Input, options: ReadOptions, stack: ExitStack) -> list[Source]:
    # Some readers load large libraries, and so are imported only when they are needed.
    start = file.start()
    if start.strip() == b"[]":
        return []
    if start.startswith(_WORKBOOKS):
        from iotpool.formats.excel import ExcelSource

        return [ExcelSource(file, _seekable(file, start, stack), options)]
    kind = next((kind for magic, kind in _COLUMNAR.items() if start.startswith(magic)), None)
    # Dropping all but ASCII finds the brace behind any byte-order mark, and in UTF-16.
    is_json = _JSON.match(_BEFORE_JSON.sub(b"", re.sub(rb"[^\x01-\x7f]", b"", start)))
    if options.names and (kind or is_json):
        raise file.error(
            "--names is for text and sheets, and this file names its columns; use --rename OLD=NEW"
        )
    if kind:
        from iotpool.formats.columnar import ColumnarSource

        return [ColumnarSource(file, _seekable(file, start, stack), kind)]
    if is_json:
        from iotpool.formats.json_rows import JsonSource

        return [JsonSource(file, options)]
    # With these options the user says that it is a plain table.
    if not (options.pivot or options.separator or options.header_line or options.names):
        text = file.start(_SAMPLE_BYTES).lstrip(b"\xef\xbb\xbf\xfe\xff")
        if annotated_csv.recognizes(text):
            return annotated_csv.open_sources(file, options, stack)
        if line_protocol.recognizes(text):
            return line_protocol.open_sources(file, options, stack)
    source = open_delimited(file, options)
    return [] if source is None else [source]


def _seekable(file: Input, start: bytes, stack: ExitStack) -> Path:
    """The file itself, or an uncompressed copy."""
    with file.path.open("rb") as raw:
        if raw.read(len(start)) == start:
            return file.path
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="iotpool-")), "uncompressed")
    with path.open("wb") as copy:
        copy.writelines(chunk for chunk, _ in file.chunks(1 << 20))
    return path
