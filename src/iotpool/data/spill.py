"""A temporary file for arrays and columns that must not stay in memory."""

import os
import pickle
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from iotpool._core.columns.dedupe import constructor_of
from iotpool.data.batch import Column

_WORTH_COMPRESSING = 1024


class SpillFile:
    """A file of pickles, made at the first `save`. It has no name, so no other process can change it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def save(self, item: object) -> int:
        """Returns the position to `load` it from."""
        import tempfile  # Most programs never get here, and start sooner without it.

        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="iotpool-")  # noqa: SIM115
            position = self._file.seek(0, os.SEEK_END)
            _Pickler(self._file, pickle.HIGHEST_PROTOCOL).dump(item)
            self._file.flush()
        except OSError as error:
            error.add_note(
                "The check for duplicates needs a temporary file. Set TMPDIR to a folder with room."
            )
            raise
        return position

    def load(self, position: int) -> Any:
        assert self._file is not None
        self._file.seek(position)
        return pickle.load(self._file)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, Column):
            return constructor_of(item)
        if isinstance(item, np.ndarray) and item.dtype.kind == "i" and len(item) >= _WORTH_COMPRESSING:
            import pyarrow as pa

            # Times and row numbers mostly rise in even steps, which compress to almost nothing.
            steps = np.empty_like(item)
            steps[0] = item[0]
            np.subtract(item[1:], item[:-1], out=steps[1:])
            return _from_steps, (pa.compress(steps, "lz4", asbytes=True), item.dtype, item.nbytes)
        return NotImplemented


def _from_steps(compressed: bytes, dtype: np.dtype[Any], size: int) -> NDArray[Any]:
    import pyarrow as pa

    return np.frombuffer(pa.decompress(compressed, size, "lz4"), dtype).cumsum(dtype=dtype)
