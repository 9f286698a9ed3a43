"""Small files that could take a great deal of memory are imported or refused within 1 GiB."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.imports import COMMAND

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

START = 1_704_330_000_000
# A child's peak starts from its parent's size, so a small process stands between.
MEASURE = (
    "import resource, subprocess, sys;"
    " sys.platform == 'linux' and resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30));"
    " status = subprocess.run(sys.argv[1:]).returncode;"
    " print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def a_key_for_each_reading(path):
    path.write_text("".join(f'{{"time": {START + n}, "k{n % 5000}": {n}.5}}\n' for n in range(100_000)))


def one_long_text_in_every_row(path):
    notes = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 10_000])
    table = pa.table({"time": START + np.arange(100_000), "note": notes})
    pyarrow.parquet.write_table(table, path, store_schema=False)


def broken_lines(path):
    path.write_text(f"time,v\n{START},1\n" + "1\n" * (4 << 20))


def array_of_objects(path):
    path.write_text(json.dumps([{"time": START + n, "v": n % 7} for n in range(450_000)]))


def array_of_numbers(path):
    path.write_text(json.dumps([1] * 7_500_000, separators=",:"))


def object_with_a_long_array(path):
    path.write_text(json.dumps({"time": START, "v": [1] * 7_500_000}, separators=",:"))


@pytest.mark.parametrize(
    ("save", "status", "rows"),
    [
        (a_key_for_each_reading, 0, 100_000),
        (one_long_text_in_every_row, 0, 100_000),
        (broken_lines, 1, 1),
        (array_of_objects, 0, 450_000),
        (array_of_numbers, 2, 0),
        (object_with_a_long_array, 2, 0),
    ],
)
def test_memory_follows_the_cells_that_have_values(iotdb_server, device, tmp_path, save, status, rows):
    save(tmp_path / "data")
    options = ["--url", iotdb_server.url, "--to", device, "--dry-run", "--json"]
    command = [sys.executable, "-c", MEASURE, *COMMAND, str(tmp_path / "data"), *options]
    report, measured = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    found, peak = map(int, measured.split())
    assert (found, json.loads(report)["rows"]) == (status, rows)
    assert peak * (1 if sys.platform == "darwin" else 1024) < 2**30
