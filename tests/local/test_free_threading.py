"""On a free-threaded Python, one undeclared extension would switch the GIL back on."""

import subprocess
import sys
import sysconfig

import pytest

EVERY_COMPILED_MODULE = """
import importlib, pkgutil, sys
import iotpool._core as core
from iotpool import *

for module in pkgutil.walk_packages(core.__path__, "iotpool._core."):
    importlib.import_module(module.name)
print(sys._is_gil_enabled())
"""


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    assert subprocess.check_output([sys.executable, "-c", EVERY_COMPILED_MODULE], text=True) == "False\n"
