import platform
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
HEADER = HERE.parents[1] / "ext" / "pool" / "ring.h"


def compile_stress_test(header_folder, program):
    flags = ["-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-fsanitize=thread"]
    subprocess.run(["cc", *flags, "-I", header_folder, HERE / "ring_stress.c", "-o", program], check=True)
    return program


def stress(program, numbers):
    # Older ThreadSanitizers cannot start under the wide address randomisation of newer kernels.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    can_fix = shutil.which("setarch") and subprocess.run([*fixed_addresses, "true"]).returncode == 0
    command = [*(fixed_addresses if can_fix else []), program, str(numbers)]
    return subprocess.run(command, capture_output=True, text=True, env={"TSAN_OPTIONS": "halt_on_error=1"})


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_stress_test(HEADER.parent, tmp_path_factory.mktemp("ring") / "stress")


@pytest.mark.parametrize("numbers", [1, 2, 5, 64])
def test_sixteen_threads_neither_lose_nor_share_a_number(program, numbers):
    done = stress(program, numbers)
    assert (done.returncode, done.stderr, done.stdout) == (0, "", f"{16 * 20000}\n")


def test_the_sanitizer_catches_a_ring_that_publishes_without_ordering(tmp_path):
    publish = "atomic_store(&cell->turn, position + 1)"
    relaxed = "atomic_store_explicit(&cell->turn, position + 1, memory_order_relaxed)"
    (tmp_path / "ring.h").write_text(HEADER.read_text().replace(publish, relaxed))
    assert "data race" in stress(compile_stress_test(tmp_path, tmp_path / "stress"), 5).stderr
