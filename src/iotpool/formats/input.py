"""One input file, read as bytes or as UTF-8 whatever its compression and encoding."""

import codecs
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa

from iotpool._core.text.csv_normalize import count_lines
from iotpool.errors import DataError

MAX_LINE_BYTES = 16 << 20

_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_XZ = b"\xfd7zXZ\0"
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}

OpenZip = Callable[[Path], zipfile.ZipFile]


class Member(NamedTuple):
    """A file inside a zip file."""

    open_zip: OpenZip
    entry: zipfile.ZipInfo


@dataclass(frozen=True)
class Input:
    """One file, or one member of a zip file. Bytes beyond ``size`` are not read."""

    name: str
    path: Path
    size: int
    member: Member | None = None
    #: Whether it is a temporary copy of a pipe.
    spilled: bool = False
    #: Tags and other columns that have one value for the whole file, taken from options or from its path.
    tags: tuple[tuple[str, str], ...] = ()
    columns: tuple[tuple[str, str | None], ...] = ()
    #: The start of the first line that is wanted, if the source is ``appendable``.
    offset: int = 0
    #: How the lines before the offset wrote dates and numbers.
    conventions: tuple[str, ...] = ()

    def constants(self, piece: Any, size: int) -> dict[str, Any]:
        """`tags` and `columns` as arrays, for the ``size`` rows of a piece."""
        return {
            name: pa.repeat(pa.scalar(text, pa.string()), size) for name, text in self.columns + self.tags
        }

    def place(self, line: int | None) -> str:
        return self.name if line is None else f"{self.name}, line {line}"

    def error(self, message: str, line: int | None = None) -> DataError:
        """An error about this file, which has it as ``input``, and has ``line``."""
        error = DataError(f"{self.place(line)}: {message}")
        vars(error).update(input=self, line=line)
        return error

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file in whatever a library raises about its content."""
        try:
            yield
        except (DataError, ImportError, MemoryError):
            raise
        except Exception as error:
            raise self.error(f"cannot be read: {error}") from error

    def chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        """The uncompressed bytes, in chunks, each with the position reached in the file."""
        return self._file_chunks(size) if self.member is None else self._member_chunks(self.member, size)

    def _member_chunks(self, member: Member, size: int) -> Iterator[tuple[bytes, int]]:
        with self.reading(), member.open_zip(self.path).open(member.entry) as stream:
            while chunk := stream.read(size):
                yield chunk, self.size * stream.tell() // member.entry.file_size

    def _file_chunks(self, size: int) -> Iterator[tuple[bytes, int]]:
        with self.reading(), ExitStack() as stack:
            raw = stack.enter_context(self.path.open("rb"))
            stream = stack.enter_context(_uncompressed(raw))
            position = 0
            while chunk := stream.read(min(size, self.size - position) if stream is raw else size):
                position = raw.tell()
                yield chunk, position
            if stream is raw and position < self.size:
                raise self.error("the file shrank while it was being imported")

    def start(self, size: int = 256) -> bytes:
        """The first bytes, uncompressed."""
        return next(self.chunks(size), (b"", 0))[0]

    def is_plain(self) -> bool:
        """Whether the file's bytes are text in which a line feed is one byte, so that it can be cut there."""
        if self.member is not None:
            return False
        with self.reading(), self.path.open("rb") as raw:
            start = raw.read(len(_XZ))
        return (
            not start.startswith((_XZ, *_CODECS, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            and b"\0" not in start
        )

    def before_offset(self, encoding: str | None) -> tuple[int, int]:
        """How many bytes of UTF-8, and how many lines, come before `offset`."""
        size = lines = 0
        for text, _ in (
            Input(self.name, self.path, self.offset).text(4 << 20, encoding) if self.offset else ()
        ):
            size, lines = size + len(text), lines + count_lines(text)
        return size, lines

    def text(self, size: int, encoding: str | None) -> Iterator[tuple[bytes, int]]:
        """Whole lines as UTF-8, about ``size`` bytes at a time, each time with the position in the file."""
        rest = b""
        for chunk, position in self.utf8_chunks(size, encoding):
            # A CR at the very end may be half of a CRLF.
            cut = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1
            if len(rest) + (_first_break(chunk) if cut else len(chunk)) > MAX_LINE_BYTES:
                raise self.error(f"a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB")
            if cut:
                yield b"".join([rest, memoryview(chunk)[:cut]]), position
                rest = b""
            rest += chunk[cut:]
        if rest:
            yield rest, self.size

    def utf8_chunks(self, size: int, encoding: str | None) -> Iterator[tuple[bytes, int]]:
        """As `chunks`, in UTF-8. A byte-order mark overrules ``encoding``."""
        decoder = None
        lots = 0
        try:
            for chunk, position in self.chunks(size):
                if decoder is None:
                    marked = (name for mark, name in _MARKS.items() if chunk.startswith(mark))
                    encoding = next(marked, encoding)
                    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
                unchanged = encoding is None and chunk.isascii() and not decoder.getstate()[0]
                yield chunk if unchanged else decoder.decode(chunk).encode(), position
                lots += 1
            if decoder is not None:
                decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            earlier = zip(range(lots), self.utf8_chunks(size, encoding), strict=False)
            before = error.object[: error.start].decode(error.encoding, "replace").encode()
            line = 1 + count_lines(before) + sum(count_lines(chunk) for _, (chunk, _) in earlier)
            raise self.error(
                f"byte 0x{error.object[error.start]:02X} is not valid {encoding or 'UTF-8'};"
                " name the file's encoding with --encoding, such as cp1252, gbk or utf-16-le."
                " That holds for every file of a run, so import UTF-8 files apart",
                line,
            ) from error
        except UnicodeError as error:
            raise self.error(f"{error}; name another --encoding, such as utf-16-le") from error


def _uncompressed(raw: IO[bytes]) -> Any:
    start = os.pread(raw.fileno(), len(_XZ), 0)
    if start == _XZ:
        import lzma

        return lzma.open(raw)
    codec = next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)
    return raw if codec is None else pa.CompressedInputStream(raw, codec)


def _first_break(chunk: bytes) -> int:
    position = chunk.find(b"\n")
    return chunk.find(b"\r") if position < 0 else position
