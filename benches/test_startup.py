"""Whole processes that do nothing but start."""

import sys

from benches.harness import sized
from benches.harness.results import PYTHON

COMMANDS = {
    "from iotpool import SessionPool": ["-c", "from iotpool import SessionPool"],
    "import iotpool": ["-c", "import iotpool"],
    "iotpool --help": ["-m", "iotpool", "--help"],
    PYTHON: ["-c", "from iotdb.Session import Session"],
    "Python alone": ["-c", "pass"],
}


def test_startup(bench):
    def way(arguments):
        return lambda run: run.command(sys.executable, *arguments)

    ways = {name: way(arguments) for name, arguments in COMMANDS.items()}
    bench.compare("start-up", ways, count=1, unit="process", rounds=sized(3, 1))
