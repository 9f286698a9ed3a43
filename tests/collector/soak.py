"""The collector's memory over a long run, with an outage that fills the spool.

Run it with ``make soak``. MINUTES sets its length.
"""

import os
import time
from statistics import median

import psutil
import pytest

from iotpool import SessionPool
from iotpool.mqtt import MqttPool
from tests.support.collectors import CollectorProcess
from tests.support.pools import eventually
from tests.support.proxy import Proxy

MINUTES = float(os.environ.get("MINUTES", 20))
RATE, DEVICES, FIELDS = 500, 100, 10
NOON = 1_714_564_800_000


@pytest.mark.timeout(MINUTES * 60 + 300)
def test_memory_is_flat(iotdb_server, broker, device, tmp_path):
    seconds = int(MINUTES * 60)
    outage = range(seconds * 4 // 10, seconds * 7 // 10)
    values = ",".join(f'"v{field}":{field}.5' for field in range(FIELDS))
    arguments = ["--broker", broker.url, "--topic", "farm/{turbine}/data", "--to", device]
    arguments += ["--spool-size", len(outage) * RATE * 70]  # A row takes about 110 bytes.
    megabytes, seconds_full = [], 0
    with (
        Proxy(iotdb_server.url) as proxy,
        CollectorProcess(tmp_path, *arguments, "--url", proxy.url) as collector,
        MqttPool(broker.url, max_size=1) as publisher,
    ):
        process, began = psutil.Process(collector.process.pid), time.monotonic()
        for second in range(seconds):
            if second == outage.start:
                proxy.refuse()
                proxy.cut()
            if second == outage.stop:
                proxy.accept()
            for number in range(second * RATE, (second + 1) * RATE):
                publisher.publish(f"farm/t{number % DEVICES}/data", f'{{"ts":{NOON + number},{values}}}')
            time.sleep(max(began + second + 1 - time.monotonic(), 0))
            megabytes.append(process.memory_info().rss / 1e6)
            seconds_full += collector.metrics()["spool_full"]
        eventually(lambda: collector.metrics()["stored_rows_total"] >= seconds * RATE, 120)
        assert collector.terminate() == 0
    tenths = [median(megabytes[seconds * part // 10 : seconds * (part + 1) // 10]) for part in range(10)]
    print(f"\nMB in each tenth: {[round(each) for each in tenths]}, at most {max(megabytes):.0f};")
    print(f"the spool was full for {seconds_full:.0f} s")
    with SessionPool(iotdb_server.url) as pool:
        assert sum(*pool.query(f"select count(v0) from {device}.*").rows()) == seconds * RATE
        pool.execute(f"delete timeseries {device}.**")
    assert seconds_full and max(megabytes) < 300
    assert tenths[9] < tenths[8] * 1.05 and tenths[6] < tenths[5] * 1.05
