"""Real servers started, ended and started again."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from iotpool import AuthError, RowRecord, SessionPool
from iotpool.local import LocalServer, LocalServerError
from iotpool.local.folder import free_port, read_properties
from tests.support.pools import eventually
from tests.support.servers import QUICK_ENVIRONMENT, quick_server

QUICK = os.environ | QUICK_ENVIRONMENT
NOW = 1_704_067_200_000


def store(url, value, **login):
    with SessionPool(url, pool_size=1, **login) as pool:
        pool.insert_record("root.plant.pump", RowRecord(NOW + value, {"rpm": value}))


def stored(url, **login):
    with SessionPool(url, pool_size=1, **login) as pool:
        return [rpm for _, rpm in pool.query("select rpm from root.plant.pump")]


def assert_on_loopback_only(pids):
    connections = [found for pid in pids for found in psutil.Process(pid).net_connections()]
    listening = [ipaddress.ip_address(c.laddr.ip) for c in connections if c.status == psutil.CONN_LISTEN]
    assert len(listening) >= 6
    assert {str(getattr(ip, "ipv4_mapped", None) or ip) for ip in listening} == {"127.0.0.1"}


def assert_all_end(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(runs, processes)), timeout=90)


@contextmanager
def python(*arguments):
    """A process that has printed its first line, that line, and its descendants by then."""
    with subprocess.Popen(
        [sys.executable, "-u", *arguments], stdout=subprocess.PIPE, text=True, env=QUICK
    ) as process:
        try:
            yield process, process.stdout.readline(), psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()


def test_a_folder_keeps_its_rows_when_the_parent_is_killed_and_when_it_is_stopped(tmp_path):
    folder, port = tmp_path / "the plant's $data é", free_port()
    url = f"127.0.0.1:{port}"
    options = ["--port", str(port), "--set", "disk_space_warning_threshold=0.0005"]
    with python("-m", "iotpool", "server", folder, *options) as (parent, line, descendants):
        assert url in line
        assert_on_loopback_only(process.pid for process in descendants)
        with pytest.raises(LocalServerError, match="in use by another server"):
            LocalServer(folder).start()
        store(url, 1)
        parent.kill()
        assert_all_end(descendants)

    with quick_server(folder) as server:
        assert server.url == url
        assert stored(url) == [1]
        settings = read_properties(server.nodes[0].folder / "conf" / "iotdb-system.properties")
        assert settings["disk_space_warning_threshold"] == "0.0005"
        store(url, 2)
        processes = [psutil.Process(pid) for pid in server.pids]
        processes += [watcher for jvm in processes for watcher in jvm.children()]
        server.stop()
        assert_all_end(processes)
        assert stored(server.start().url) == [1, 2]
        server.kill()


@pytest.mark.slow
def test_a_folder_of_format_1_opens_with_its_ports_and_settings(tmp_path):
    """The files are written as iotpool 0.1.0 wrote them. The rest of a folder is IoTDB's own."""
    names = "rpc", "internal", "mpp_data_exchange", "schema_region_consensus", "data_region_consensus"
    ports = {f"dn_{name}_port": free_port() for name in names}
    layout = {
        "format": 1,
        "version": "2.0.12",
        "config_node": {"cn_internal_port": free_port(), "cn_consensus_port": free_port()},
        "data_nodes": [ports],
        "was_ready": True,
    }
    (tmp_path / "iotpool.json").write_text(json.dumps(layout))
    for node in "confignode", "datanode1":
        (tmp_path / node / "conf").mkdir(parents=True)
        settings = "timestamp_precision=us\ndisk_space_warning_threshold=0.001\n"
        (tmp_path / node / "conf/iotdb-system.properties").write_text(settings)
    with quick_server(tmp_path) as server:
        assert server.url == f"127.0.0.1:{ports['dn_rpc_port']}"
        store(server.url, 1, time_unit="us")
        with SessionPool(server.url, pool_size=1) as pool:
            [(time, _)] = pool.query("select rpm from root.plant.pump")
        assert time.microsecond == (NOW + 1) % 10**6
        server.kill()
    assert json.loads((tmp_path / "iotpool.json").read_text()) == layout
    assert (tmp_path / "datanode1/data").is_dir()


def test_the_old_server_too_listens_on_loopback_only(old_server):
    if not isinstance(old_server, LocalServer):
        pytest.skip("the old server was started by somebody else")
    assert_on_loopback_only(old_server.pids)


def test_a_node_that_dies_is_reported_and_can_be_started_again(crash_server):
    node, url = crash_server.nodes[0], crash_server.url
    process = psutil.Process(node.pid)
    process.kill()
    eventually(lambda: not node.pid)
    with pytest.raises(LocalServerError, match="the DataNode has ended"):
        crash_server.check()
    node.start()
    crash_server.check()
    with SessionPool(url, pool_size=1) as pool:
        assert next(iter(pool.query("show version")))[0] == "2.0.12"


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_command_ends_cleanly_on_a_signal(ending):
    with python("-m", "iotpool", "server", "--port", str(free_port())) as (parent, line, descendants):
        assert "will be thrown away" in line
        folder = descendants[0].cwd()
        parent.send_signal(ending)
        assert parent.wait(60) == 0
        assert_all_end(descendants)
        assert not os.path.exists(folder)


@pytest.mark.slow
def test_a_forked_child_neither_stops_the_server_nor_keeps_it_alive(tmp_path):
    program = """if True:
        import os, sys, time
        from iotpool.local import LocalServer
        with LocalServer(sys.argv[1]) as server:
            if not os.fork():
                sys.exit()
            os.wait()
            if not (sleeper := os.fork()):
                time.sleep(120)
                os._exit(0)
            print(server.url, sleeper)
            time.sleep(120)
    """
    with python("-c", program, tmp_path) as (parent, line, descendants):
        url, sleeper = line.split()
        try:
            store(url, 1)
            parent.kill()
            assert_all_end([process for process in descendants if process.pid != int(sleeper)])
        finally:
            os.kill(int(sleeper), signal.SIGKILL)


@pytest.mark.slow
def test_a_folder_survives_a_failed_first_start_a_move_and_a_new_password(tmp_path):
    with pytest.raises(LocalServerError, match="failed to start"):
        quick_server(tmp_path / "a", settings={"wal_mode": "SOMETIMES"}).start()
    with quick_server(tmp_path / "a", settings={"timestamp_precision": "us"}) as server:
        store(server.url, 1, time_unit="ms")
        with SessionPool(server.url, pool_size=1) as pool:
            pool.execute("alter user root set password 'Another@123456'")
    with quick_server((tmp_path / "a").rename(tmp_path / "b"), port=free_port()) as server:
        with pytest.raises(AuthError):
            stored(server.url)
        assert stored(server.url, password="Another@123456") == [1]


@pytest.mark.slow
def test_each_node_of_a_cluster_can_be_killed_and_started_again(cluster, device):
    assert_on_loopback_only(cluster.pids)
    for node in cluster.nodes:
        node.kill()
        assert len(cluster.pids) == 3
        node.start()
    # Not before the kills: FLUSH does not wait for a replica, which may then stay without the row.
    for number, node in enumerate(cluster.nodes):
        with SessionPool(node.url, pool_size=1) as pool:
            eventually(lambda: [row[1] for row in pool.query("show datanodes")] == ["Running"] * 3)
            pool.insert_record(device, RowRecord(NOW + number, {"rpm": number}))
    with SessionPool(cluster.url, pool_size=1) as pool:
        # A replica that has just restarted answers before it has caught up.
        eventually(
            lambda: [rpm for _, rpm in pool.query(f"select rpm from {device}")] == [0, 1, 2], timeout=90
        )
