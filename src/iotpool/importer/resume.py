"""The state of an interrupted import, from which ``--resume`` goes on.

It is a JSON object in the user's state folder, with a ``version``, the ``identity`` of the import and a
`Position`. Format 1 has the same keys, but counts pieces that were cut before small files were joined.
"""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property

from iotpool.errors import DataError
from iotpool.files import checksum, publish, state_path
from iotpool.formats.input import Input
from iotpool.importer.options import Options

# Raise it also when files come to be cut into pieces in another way.
FORMAT_VERSION = 2


@dataclass
class Position:
    """How far an import has come. ``pieces`` counts those of all files, in order, that are done."""

    pieces: int = 0
    rows: int = 0
    points: int = 0
    rejected: int = 0
    overwritten: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    #: The path and size of each rejects file.
    rejects: dict[str, tuple[str, int]] = field(default_factory=dict)
    #: The format in whose terms ``pieces`` counts.
    version: int = FORMAT_VERSION


class ResumeState:
    """The saved position of an import of these files. It holds no password."""

    def __init__(self, files: Sequence[Input], options: Options, server: str) -> None:
        self._files, self._options, self._server = files, options, server
        # Named after the first file alone, so that a file added to a folder is noticed as a change.
        self.path = state_path("import", "-" if files[0].spilled else str(files[0].path.resolve()), ".json")

    @cached_property
    def _identity(self) -> dict[str, object]:
        return {
            "server": self._server,
            "target": self._options.target,
            "set of options": self._options.identity(),
            "file": list(map(_identity_of, self._files)),
        }

    def load(self) -> Position | None:
        """None if there is nothing to resume."""
        try:
            saved = json.loads(self.path.read_bytes())
            if saved["version"] not in (1, FORMAT_VERSION):
                raise ValueError(f"it has format version {saved['version']}, not {FORMAT_VERSION}")
            changed = [name for name, value in self._identity.items() if saved["identity"][name] != value]
            position = Position(**saved["position"], version=saved["version"])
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
        counts = asdict(position)
        state = {"version": counts.pop("version"), "identity": self._identity, "position": counts}
        draft = self.path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(state), encoding="utf-8")
        publish(draft, self.path.name)

    def remove(self) -> None:
        with suppress(OSError):  # A service may have no home folder.
            self.path.unlink()


def _identity_of(file: Input) -> str:
    try:
        with file.path.open("rb") as raw:
            return f"{file.size}:{checksum(raw, 0, file.size):08x}"
    except OSError:
        return "unreadable"
