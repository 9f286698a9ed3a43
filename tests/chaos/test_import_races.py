import sys
from types import ModuleType

import pyarrow as pa

from iotpool.data.time import TimeConverter
from iotpool.frame.inputs import as_frame
from iotpool.query.parameters import bind


def test_a_library_that_another_thread_is_still_importing_is_no_obstacle(monkeypatch):
    table = pa.table({"v": [1.0]})
    for name in ("pandas", "polars"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    assert as_frame(table).rows == 1 and as_frame(iter([])) is None
    assert bind("?", ["a"], table_model=True, time_converter=TimeConverter("ms")).strip() == "'a'"
