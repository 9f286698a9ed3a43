import pytest

from iotpool.tsfile import split as files
from tests.inserts.conftest import odd_place, old_place, place, user

__all__ = ["odd_place", "old_place", "place", "user"]


@pytest.fixture
def small_files(monkeypatch):
    """Makes a frame of some thousand rows take several files."""
    monkeypatch.setattr(files, "FILE_BYTES", 20_000)
