"""Servers start on first use and serve the whole run.

IOTPOOL_TEST_URL, and IOTPOOL_TEST_OLD_URL with IOTPOOL_TEST_MQTT_PORT, name running servers to use instead.
"""

import os
import signal
from pathlib import Path

import hypothesis
import pytest

import iotpool
from iotpool.local.folder import free_port
from tests.support.proxy import Proxy
from tests.support.servers import (
    KEY_STORE_PASSWORD,
    fresh_name,
    make_certificate,
    quick_server,
    running_server,
)

# Property tests are seeded, and a busy machine does not fail them.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("seeded")


def pytest_configure():
    """A shell's background job ignores Ctrl-C, and so would the programs that the tests start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def iotdb_server():
    """IoTDB 2.0.12, or IOTPOOL_TEST_VERSION, with default settings. Use only its ``url``."""
    version = os.environ.get("IOTPOOL_TEST_VERSION")
    running = None if version else running_server("IOTPOOL_TEST_URL")
    with running or quick_server(version=version, heap="4G") as server:
        yield server


@pytest.fixture(scope="session")
def old_server():
    """IoTDB 2.0.1-beta with its MQTT service. Use only its ``url`` and ``mqtt_url``."""
    running = running_server("IOTPOOL_TEST_OLD_URL")
    port = os.environ["IOTPOOL_TEST_MQTT_PORT"] if running else free_port()
    settings = {"enable_mqtt_service": True, "mqtt_port": port}
    with running or quick_server(version="2.0.1-beta", heap="2G", settings=settings) as server:
        server.mqtt_url = f"127.0.0.1:{port}"
        yield server


@pytest.fixture(scope="session")
def odd_server():
    """Nanosecond times, the compact protocol, and a ``frame_limit`` of 1 MiB."""
    settings = {
        "timestamp_precision": "ns",
        "dn_rpc_thrift_compression_enable": True,
        "dn_thrift_max_frame_size": 2**20,
    }
    with quick_server(heap="2G", settings=settings) as server:
        server.frame_limit = settings["dn_thrift_max_frame_size"]
        yield server


@pytest.fixture(scope="session")
def tls_server(tmp_path_factory):
    """Speaks only TLS. Its ``ca_file`` vouches for localhost and 127.0.0.1."""
    store, certificate = make_certificate(tmp_path_factory.mktemp("tls"))
    settings = {"enable_thrift_ssl": True, "key_store_path": store, "key_store_pwd": KEY_STORE_PASSWORD}
    with quick_server(heap="2G", settings=settings) as server:
        server.ca_file = str(certificate)
        yield server


@pytest.fixture(scope="session")
def _crash_server():
    with quick_server(heap="2G") as server:
        yield server


@pytest.fixture
def crash_server(_crash_server):
    """A running server that a test may kill or stop, and leave so. ``nodes[0]`` alone restarts soonest."""
    return _crash_server.start()


@pytest.fixture(scope="session")
def _cluster():
    with quick_server(data_nodes=3) as server:
        yield server


@pytest.fixture
def cluster(_cluster):
    """Three running DataNodes with two replicas. A test may kill ``nodes[i]``, and leave it so."""
    return _cluster.start()


@pytest.fixture
def device():
    return f"root.test.{fresh_name('d')}"


@pytest.fixture
def table():
    return fresh_name("t")


@pytest.fixture
def tree_pool(iotdb_server):
    with iotpool.SessionPool(iotdb_server.url) as pool:
        yield pool


@pytest.fixture
def table_pool(iotdb_server):
    with iotpool.SessionPool(iotdb_server.url, database="test") as pool:
        pool.execute("create database if not exists test")
        yield pool


@pytest.fixture
def proxy(iotdb_server):
    with Proxy(iotdb_server.url) as proxy:
        yield proxy


@pytest.fixture
def real_files():
    """The folder of real-world files, which cannot ship with us."""
    if not (folder := os.environ.get("IOTPOOL_TEST_DATA")):
        pytest.skip("IOTPOOL_TEST_DATA is not set")
    return Path(folder)
