import pytest

from iotpool.formats import delimited, json_rows
from iotpool.importer import survey
from tests.support.reading import read_files


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(write):
    return lambda content, name="data.csv", **options: read_files(write(content, name), **options)


@pytest.fixture(params=["one piece", "small pieces kept", "small pieces read twice"])
def any_piece_size(request, monkeypatch):
    """What a large file meets, on a small one."""
    if request.param != "one piece":
        monkeypatch.setattr(delimited, "_PIECE_BYTES", 37)
        monkeypatch.setattr(delimited, "_PIECE_BYTES_PER_COLUMN", 0)
        monkeypatch.setattr(json_rows, "_PIECE_BYTES", 37)
    if request.param == "small pieces read twice":
        monkeypatch.setattr(survey, "KEPT_BYTES", 0)
