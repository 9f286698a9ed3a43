import pytest

from iotpool.tsfile import encode
from iotpool.tsfile.upload import Transfer
from tests.inserts.conftest import odd_place, old_place, place, user

__all__ = ["odd_place", "old_place", "place", "user"]


@pytest.fixture
def small_files(monkeypatch):
    """Makes a frame of some thousand rows take several files."""
    monkeypatch.setattr(encode, "FILE_BYTES", 20_000)


@pytest.fixture
def loads(monkeypatch):
    """Has the ``files`` that were sent, and their ``sizes``. Its ``before`` is called ahead of each."""
    files, sizes, load = [], [], Transfer.load

    def counted(self, file, *arguments):
        files.append(b"".join(file))
        sizes.append(sum(map(len, file)))
        counted.before(len(sizes))
        load(self, file, *arguments)

    counted.files, counted.sizes, counted.before = files, sizes, lambda number: None
    monkeypatch.setattr(Transfer, "load", counted)
    return counted
