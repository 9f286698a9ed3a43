import datetime as dt
import math

import numpy as np
import pyarrow as pa
import pytest

from iotpool import SessionPool
from iotpool.cluster import link
from iotpool.protocol import compression
from tests.support.frames import stored_cells
from tests.support.proxy import Proxy

ROWS = 3000


def readings(devices=1):
    random = np.random.default_rng(5)

    def with_nulls(values, kind=None):
        return pa.array(values, kind, mask=random.random(ROWS) < 0.1)

    steps = random.choice([1, 1000, 10**6], ROWS, p=[0.2, 0.79, 0.01])
    columns = {
        "double": with_nulls(random.choice([0.0625, 1.23456789, math.inf, 5e-324], ROWS)),
        "float": with_nulls(random.choice([0.0625, 0.1], ROWS).astype(np.float32)),
        "long": with_nulls(random.choice([-(2**63), 2**63 - 1, 0], ROWS)),
        "int": pa.array(np.arange(ROWS, dtype=np.int32)),
        "flag": with_nulls(random.random(ROWS) < 0.5),
        "text": with_nulls(random.choice(["", "température"], ROWS)),
        "blob": with_nulls(np.array([b"\0\xff", b""] * (ROWS // 2), object), pa.binary()),
        "day": with_nulls(np.array([dt.date(2024, 2, 29)] * ROWS), pa.date32()),
        "seen": with_nulls(np.arange(ROWS), pa.timestamp("ms", "UTC")),
    }
    units = [f"u{row % devices}" for row in range(ROWS)]
    return pa.table({"time": np.cumsum(steps) - 10**6, "unit": units, **columns})


def cells_of(table):
    fields = table.drop_columns(["time", "unit"]).set_column(8, "seen", table["seen"].cast(pa.int64()))
    keys = zip(table["unit"].to_pylist(), table["time"].to_pylist(), fields.to_pylist(), strict=True)
    return {
        ((unit,), time, name): value
        for unit, time, row in keys
        for name, value in row.items()
        if value is not None
    }


def bytes_sent(place, table, **line):
    with (
        Proxy(place.url, **line) as proxy,
        SessionPool(proxy.url, database=place.database, pool_size=2, discover=False) as pool,
    ):
        pool.write_frame(table[:1], place.target, tags="unit")
        pool.write_frame(table, place.target, tags="unit", method="tablets")  # measures the link
        before = proxy.requests.bytes
        pool.write_frame(table, place.target, tags="unit", method="tablets")
        return proxy.requests.bytes - before


@pytest.mark.parametrize("devices", [1, 2])
def test_a_slow_link_carries_fewer_bytes_and_the_same_values(place, devices, monkeypatch):
    # A busy machine lengthens round trips, which rightly keeps tree devices together.
    monkeypatch.setattr(link, "_ROUND_TRIPS_A_REQUEST", 0)
    table = readings(devices)
    assert bytes_sent(place, table, bits_per_second=10**7) < table.nbytes / 3
    assert stored_cells(place, ["unit"]) == cells_of(table)


def test_a_fast_link_is_spared_the_work(place, monkeypatch):
    monkeypatch.setattr(link, "SLOW", 1000)
    assert bytes_sent(place, readings()) > readings().nbytes * 0.9


def test_an_old_server_gets_plain_tablets(old_place):
    assert bytes_sent(old_place, readings(), bits_per_second=10**7) > readings().nbytes * 0.9
    assert stored_cells(old_place, ["unit"]) == cells_of(readings())


def test_a_compressed_request_that_reaches_an_old_node_goes_plain(old_place, monkeypatch):
    monkeypatch.setattr(link.Link, "shrink", lambda _, executor, request: compression.compress(request))
    old_place.pool.write_frame(readings(), old_place.target, tags="unit", method="tablets")
    assert stored_cells(old_place, ["unit"]) == cells_of(readings())


def test_times_far_apart_survive_their_encoding(odd_place, monkeypatch):
    monkeypatch.setattr(link.Link, "_is_slow", lambda *_: True)
    times = [-(9 * 10**18), *range(-300, 300), 9 * 10**18]
    odd_place.pool.write_frame(
        pa.table({"time": times, "v": [0.5] * len(times)}), odd_place.target, time_unit="ns"
    )
    assert odd_place.read("v") == [(time, 0.5) for time in times]
