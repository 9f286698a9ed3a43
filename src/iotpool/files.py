"""Plumbing for the files that we keep: where state goes, checksums, and renaming a file once it is safe."""

import hashlib
import os
import zlib
from pathlib import Path
from typing import BinaryIO


def state_path(kind: str, identity: str, suffix: str) -> Path:
    """A file in the user's state folder."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "iotpool")
    return folder / f"{kind}-{hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]}{suffix}"


def checksum(file: BinaryIO, start: int, end: int, earlier: int = 0) -> int:
    """The CRC-32 of a file up to ``end``, given that of the bytes before ``start``."""
    file.seek(start)
    while chunk := file.read(min(1 << 20, end - file.tell())):
        earlier = zlib.crc32(chunk, earlier)
    return earlier


def publish(draft: Path, name: str) -> Path:
    """Gives a file its final name, so that even after a power cut that name never holds only a part of it."""
    sync(draft)
    path = draft.replace(draft.with_name(name))
    sync(path.parent)
    return path


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
