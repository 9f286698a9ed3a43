import pytest

from iotpool.frame import write
from tests.inserts.conftest import odd_place, old_place, place, user

__all__ = ["odd_place", "old_place", "place", "user"]


@pytest.fixture(params=["whole", "in pieces"])
def piece_size(request, monkeypatch):
    """Makes a frame of some hundred rows count as too large to convert at once."""
    if request.param == "in pieces":
        monkeypatch.setattr(write, "PIECE_BYTES", 4000)
        monkeypatch.setattr(write, "_SMALL_BYTES", 0)
