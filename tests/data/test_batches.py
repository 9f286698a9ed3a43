import numpy as np
import pytest

from iotpool import DataError, Tablet
from iotpool._core.columns.sort import group
from iotpool.data.batch import to_batch
from iotpool.data.names import device_path, split_series
from iotpool.data.tags import TagOrder
from iotpool.data.time import TimeConverter


def batch(tablet, *, table=False, order=None):
    return to_batch(tablet, TimeConverter("ms"), order or TagOrder(), table=table)


@pytest.mark.parametrize("rows", [0, 1, 50, 3000, 40_000])
@pytest.mark.parametrize("devices", [1, 7])
@pytest.mark.parametrize("spread", [10, 2**63 - 1])
def test_rows_are_sorted_stably_by_device_and_time(rows, devices, spread):
    random = np.random.default_rng(rows)
    times, numbers = random.integers(-spread, spread, rows), random.integers(0, devices, rows, np.int32)
    order, runs, repeats = group(times, numbers, devices)
    assert list(range(rows) if order is None else order) == np.lexsort((times, numbers)).tolist()
    assert [(device, stop - start) for device, start, stop in runs] == list(
        zip(*np.unique(numbers, return_counts=True), strict=True)
    )
    assert repeats == (len(set(zip(times, numbers, strict=True))) < rows)


def test_tag_values_become_quoted_nodes_in_the_order_first_given():
    order = TagOrder()
    first = Tablet("root.`p`", [1, 2], {"v": [1, 2]}, tags={"site": "a.b", "pump": np.array([7.0, 8.0])})
    later = Tablet("root.p", [1], {"v": [1]}, tags={"pump": 7, "site": ["a.b"]})
    assert batch(first, order=order).device_keys() == ["root.p.`a.b`.`7`", "root.p.`a.b`.`8`"]
    assert batch(later, order=order).device_keys() == ["root.p.`a.b`.`7`"]


def test_null_and_empty_tags_are_different_devices_of_a_table():
    tablet = Tablet("T", [1, 2, 3, 4], {"v": range(4)}, tags={"k": [None, "", "a", None]})
    assert batch(tablet, table=True).device_keys() == [(None,), ("",), ("a",)]


def test_thousands_of_devices_are_told_apart():
    tags = {"a": np.arange(9000) % 3000, "b": [f"a long tag value {row % 2}" for row in range(9000)]}
    made = batch(Tablet("t", range(9000), {"v": range(9000)}, tags=tags), table=True)
    assert made.device_keys() == [(str(row), f"a long tag value {row % 2}") for row in range(3000)]


@pytest.mark.parametrize(
    ("tablet", "table", "column", "row"),
    [
        (Tablet("root.a", [1], {"Time": [1]}), False, "Time", None),
        (Tablet("root.a", [1], {"timestamp": [1]}), False, "timestamp", None),
        (Tablet("root.a", [1], {"": [1]}), False, "", None),
        (Tablet("root.a", [1], {1: [1]}), False, "1", None),
        (Tablet("root.a", [1, 2], {"v": [1]}), False, "v", None),
        (Tablet("root.a", [1, 2], {"v": [1, 2]}, tags={"k": ["a", None]}), False, "k", 1),
        (Tablet("root.a", [1, 2], {"v": [1, 2]}, tags={"k": ["a", "ROOT"]}), False, "k", 1),
        (Tablet("root.a", [1], {"v": [1]}, attributes={"m": "x"}), False, "m", None),
        (Tablet("root.a", [1], {"v": [1]}, types={"v": "DECIMAL"}), False, "v", None),
        (Tablet("t", [1], {"TIME": [1]}), True, "TIME", None),
        (Tablet("t", [1], {"T": [1], "t": [2]}), True, "t", None),
        (Tablet("t", [1], {"k": [1]}, tags={"K": "a"}), True, "K", None),
        (Tablet("a*", [1], {"v": [1]}), True, None, None),
        (Tablet("root.a.b", [1], {"v": [1]}), True, None, None),
    ],
)
def test_a_bad_tablet_is_refused_with_its_place(tablet, table, column, row):
    with pytest.raises(DataError) as caught:
        batch(tablet, table=table)
    assert (caught.value.column, caught.value.row) == (column, row)


@pytest.mark.parametrize(
    "path", ["root", "plant.a", "root.", "root.a..b", "root.a.*", "root.a-1", "root.`a", "root.1"]
)
def test_what_is_no_device_path_is_refused(path):
    with pytest.raises(DataError):
        device_path(path)


def test_a_series_splits_at_its_last_node():
    assert split_series("root.`a.b`.`c.``d`") == ("root.`a.b`", "c.`d")
    assert split_series("root.`a.b`.c") == ("root.`a.b`", "c")
