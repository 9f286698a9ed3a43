"""The last commit works when it is installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import QUICK_ENVIRONMENT
from tests.support.workbooks import workbook

ROOT = Path(__file__).parents[2]
PUMP_CSV = "time,rpm\n2024-01-01T00:00:00Z,900.5\n2024-01-01T00:00:01Z,901.25\n"
USERS_TEST = """
from iotpool import SessionPool

def test_fixture(iotdb_server):
    with SessionPool(iotdb_server.url) as pool:
        assert list(pool.query("show databases")) == []
"""
WITHOUT_EXTRAS = """
import sys, pyarrow
from iotpool import RowRecord, SessionPool, Tablet

url, device = sys.argv[1:]
with SessionPool(url) as pool:
    pool.insert_record(device, RowRecord(1, {"rpm": 1.0}))
    pool.insert_tablet(Tablet(device, [2], {"rpm": [2.0]}))
    pool.write_frame(pyarrow.table({"time": [3], "rpm": [3.0]}), device)
    with pool.writer() as writer:
        writer.write(device, 4, {"rpm": 4.0})
    print(pool.query(f"select sum(rpm) from {device}").to_arrow()[0][0])
    pool.query(f"select rpm from {device}").to_pandas()
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    finished = subprocess.run(
        command, cwd=cwd, env=environment | QUICK_ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished


def install(folder, *requirements):
    """The programs of a new virtual environment."""
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", *requirements, cwd=folder)
    return folder / "venv/bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist of a clone. A build in the checkout could pick up files that a clone lacks."""
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
    shutil.rmtree(folder / "clone")
    (wheel,) = folder.glob("dist/*.whl")
    return wheel


def test_the_wheel_carries_the_stubs(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    stubs = {str(stub.relative_to(ROOT / "src")) for stub in ROOT.glob("src/**/*.pyi")}
    assert {"iotpool/py.typed", "iotpool/_core/rpc/tablet.pyi", *stubs} <= names


def test_a_bare_install_works_and_names_each_missing_extra(wheel, tmp_path, iotdb_server, device):
    programs = install(tmp_path, wheel)
    python, iotpool = programs / "python", programs / "iotpool"
    (tmp_path / "pump.csv").write_text(PUMP_CSV)
    (tmp_path / "pump.xlsx").write_bytes(workbook({"log": [["time", "rpm"], [1, 900.5]]}))
    target = ["--url", iotdb_server.url, "--to", device]

    program = run(python, "-c", WITHOUT_EXTRAS, iotdb_server.url, device, cwd=tmp_path, status=1)
    assert program.stdout == "10.0\n"
    report = run(iotpool, "import", "pump.csv", *target, "--json", cwd=tmp_path)
    assert json.loads(report.stdout)["points"] == 2

    no_jars = {"XDG_CACHE_HOME": str(tmp_path)}
    failures = {
        "pandas": program,
        "mqtt": run(python, "-c", "import iotpool.mqtt", cwd=tmp_path, status=1),
        "dask": run(python, "-c", "import iotpool.dask", cwd=tmp_path, status=1),
        "excel": run(iotpool, "import", "pump.xlsx", *target, cwd=tmp_path, status=2),
        "server": run(iotpool, "query", "show version", "--local", "data", cwd=tmp_path, status=2, **no_jars),
    }
    for extra, failure in failures.items():
        assert f"pip install 'iotpool[{extra}]'" in failure.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_with_the_server_extra_a_file_is_imported_into_a_folder(source, tmp_path, request):
    git_url = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older pips want a host
    url = request.getfixturevalue("wheel").as_uri() if source == "wheel" else git_url
    programs = install(tmp_path, f"iotpool[server] @ {url}", "pytest")

    (tmp_path / "pump.csv").write_text(PUMP_CSV)
    iotpool, local = programs / "iotpool", ["--local", "data"]
    report = run(iotpool, "import", "pump.csv", "--to", "root.demo.d1", "--json", *local, cwd=tmp_path)
    assert json.loads(report.stdout)["points"] == 2
    table = run(iotpool, "query", "select sum(rpm) from root.demo.d1", *local, cwd=tmp_path)
    assert "1801.75" in table.stdout

    (tmp_path / "test_user.py").write_text(USERS_TEST)
    run(programs / "pytest", "test_user.py", cwd=tmp_path)
