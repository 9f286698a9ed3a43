import pytest
from click.testing import CliRunner

from iotpool import SessionPool
from iotpool.cli import main
from iotpool.transfer import source
from tests.support.servers import fresh_name


@pytest.fixture(autouse=True)
def _state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(source, "SLICE_CELLS", 40)


@pytest.fixture
def run(iotdb_server):
    """Runs the command in this process, against the tests' server unless ``--url`` names another."""

    def run(command, *arguments, status=0):
        result = CliRunner().invoke(main, [command, "--url", iotdb_server.url, *map(str, arguments)])
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def databases(iotdb_server):
    """Gives pools for new databases of the table model, which the test makes, and drops them afterwards."""
    pools = []

    def new():
        pools.append(SessionPool(iotdb_server.url, database=fresh_name("db"), pool_size=1))
        pools[-1].name = pools[-1].client.executor.database
        return pools[-1]

    yield new
    for pool in pools:
        with pool:
            pool.execute(f"drop database if exists {pool.name}")
