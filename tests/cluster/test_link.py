import time

import numpy as np

from iotpool import SessionPool, Tablet
from iotpool.cluster import link
from tests.support.mock_server import MockServer

TABLET = Tablet("root.mock.d", np.arange(20_000), {"value": np.zeros(20_000)})


def probes(mock):
    return sum(call.method == "testInsertTablet" for call in mock.calls)


def test_a_quick_insert_spares_the_probe(monkeypatch):
    monkeypatch.setattr(link, "SLOW", 1000)
    with MockServer() as mock, SessionPool(mock.url, pool_size=1) as pool:
        now = 0
        monkeypatch.setattr(link, "monotonic", lambda: now)
        for now in (0, 50, 100):  # noqa: B007
            pool.insert_tablet(TABLET)
        assert probes(mock) == 1
        now = 200
        pool.insert_tablet(TABLET)
        assert probes(mock) == 2


def test_a_slow_server_is_not_taken_for_a_slow_link(monkeypatch):
    monkeypatch.setattr(link, "SLOW", 1e6)
    with MockServer() as mock, SessionPool(mock.url, pool_size=1) as pool:
        mock.script(lambda _: time.sleep(0.5) or 200)
        for _ in range(2):
            pool.insert_tablet(TABLET)
    assert [insert.isCompressed for insert in mock.inserts] == [None, None]
