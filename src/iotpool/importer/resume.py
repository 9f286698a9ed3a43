"""Remembers how far an import is durable, so that ``--resume`` can go on from there."""

import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from iotpool.errors import DataError
from iotpool.formats.input import Input
from iotpool.importer.options import Options

# Raise it also when files come to be cut into pieces in another way.
FORMAT_VERSION = 1


@dataclass
class Position:
    """``pieces`` counts those of all files, in order, that are done."""

    pieces: int = 0
    rows: int = 0
    points: int = 0
    rejected: int = 0
    rejects: dict[str, tuple[str, int]] = field(default_factory=dict)


class Bookmark:
    """One small file for each set of inputs, in the user's state folder. It holds no password."""

    def __init__(self, inputs: Sequence[Input], options: Options, server: str) -> None:
        self._inputs, self._options, self._server = inputs, options, server
        # By the first input alone, so that a file added to a folder is noticed as a change.
        first = "-" if inputs[0].spilled else str(inputs[0].path.resolve())
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        self.path = state / "iotpool" / f"import-{hashlib.sha256(os.fsencode(first)).hexdigest()[:24]}.json"

    @cached_property
    def _identity(self) -> dict[str, object]:
        contents = {
            file.path: file.size if file.member is None else file.path.stat().st_size for file in self._inputs
        }
        return {
            "server": self._server,
            "target": self._options.target,
            "set of options": repr(self._options),
            "file": [f"{size}:{_checksum(path, size):08x}" for path, size in contents.items()],
        }

    def load(self) -> Position | None:
        """None if there is nothing to resume."""
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {saved['version']}, not {FORMAT_VERSION}")
            changed = [name for name, value in self._identity.items() if saved["identity"][name] != value]
            position = Position(**saved["position"])
        except FileNotFoundError:
            return None
        except (KeyError, TypeError, ValueError) as error:
            raise DataError(f"cannot resume from {self.path} ({error}); run without --resume") from error
        if changed:
            raise DataError(
                f"cannot resume: the {changed[0]} is not that of the interrupted import;"
                " run without --resume to start from the beginning"
            )
        return position

    def save(self, position: Position) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.path.with_suffix(f".{os.getpid()}")
        with draft.open("w", encoding="utf-8") as file:
            json.dump(
                {"version": FORMAT_VERSION, "identity": self._identity, "position": asdict(position)}, file
            )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def remove(self) -> None:
        with suppress(OSError):  # A service may have no home folder.
            self.path.unlink()


def _checksum(path: Path, size: int) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(min(1 << 20, size - file.tell())):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
