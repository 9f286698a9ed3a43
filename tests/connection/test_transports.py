"""The main paths over each kind of real server and socket."""

import socket
import ssl
import subprocess

import numpy as np
import pytest

from iotpool import ConnectError, DataError, OutcomeUnknown, RowRecord, SessionPool, Tablet
from iotpool.protocol import structs
from tests.support.mock_server import cut
from tests.support.proxy import Proxy
from tests.support.servers import KEY_STORE_PASSWORD, fresh_name, keytool, make_certificate, quick_server

ROWS = 30_000


def round_trip(url, database=None, **options):
    """Every kind of insert frame, a checkpoint and a paged query."""
    target = fresh_name("t") if database else f"root.test.{fresh_name('d')}"
    tags = {"site": "north"} if database else None
    with SessionPool(url, database=database, pool_size=2, fetch_size=4000, **options) as pool:
        ticks = np.arange(ROWS - 2)
        pool.insert_tablet(Tablet(target, ticks, {"n": ticks, "text": [f"é{n}" for n in ticks]}, tags=tags))
        pool.insert_record(target, RowRecord(ROWS - 2, {"n": ROWS - 2, "text": f"é{ROWS - 2}"}, tags=tags))
        last = Tablet(target, [ROWS - 1], {"n": [ROWS - 1], "text": [f"é{ROWS - 1}"]}, tags=tags)
        pool.insert_tablets([last, Tablet(target + "x", [1], {"n": [1]})])
        pool.checkpoint()
        rows = [row[-2:] for row in pool.query(f"SELECT n, text FROM {target} ORDER BY time")]
        assert rows == [(n, f"é{n}") for n in range(ROWS)]


models = pytest.mark.parametrize("database", [None, "test"], ids=["tree", "table"])


@models
def test_an_old_server(old_server, database):
    round_trip(old_server.url, database)


@models
def test_the_compact_protocol_needs_no_option(odd_server, database):
    round_trip(odd_server.url, database, time_unit="ns")


def test_the_frame_limit_is_exactly_the_servers(odd_server):
    def send(connection, excess):
        def request(size):
            return structs.TSInsertTabletReq(0, "root.test.d", [], bytes(size), b"", [], 0)

        overhead = len(connection.encoding.encode_call("insertTablet", request(1 << 19))) - 4 - (1 << 19)
        return connection.call("insertTablet", request(odd_server.frame_limit - overhead + excess))

    with SessionPool(odd_server.url) as pool:
        assert pool.client.executor.call(lambda connection: send(connection, 0), resend=False).code == 200
        with pytest.raises(DataError, match="limit"):
            pool.client.executor.call(lambda connection: send(connection, 1), resend=False)


def test_ipv6(iotdb_server):
    try:
        proxy = Proxy(iotdb_server.url, host="::1")
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    with proxy:
        round_trip(f"iotdb://root:root@{proxy.url}")


@models
def test_tls(tls_server, database):
    round_trip(
        f"iotdbs://{tls_server.url.replace('127.0.0.1', 'localhost')}", database, ssl=tls_server.ca_file
    )


def test_tls_refuses_an_unknown_authority(tls_server):
    with pytest.raises(ConnectError, match="certificate verify failed"):
        SessionPool(f"iotdbs://{tls_server.url}")


def test_tls_refuses_another_hosts_certificate(tls_server, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    with pytest.raises(ConnectError, match="Hostname mismatch"):
        SessionPool(tls_server.url.replace("127.0.0.1", "other.invalid"), ssl=tls_server.ca_file)


def test_a_mismatch_about_tls_is_explained(tls_server, iotdb_server):
    with pytest.raises(ConnectError, match="expects TLS"):
        SessionPool(tls_server.url)
    with pytest.raises(ConnectError, match="TLS"):
        SessionPool(iotdb_server.url, ssl=True)


def test_tls_keeps_deadlines_and_reconnects(tls_server):
    with Proxy(tls_server.url) as proxy, SessionPool(proxy.url, ssl=tls_server.ca_file, pool_size=1) as pool:
        executor = pool.client.executor
        proxy.replies.stall_after(10)
        with pytest.raises(OutcomeUnknown, match="within"):
            executor.call(lambda connection: connection.call("getProperties", timeout=0.2), resend=False)
        proxy.resume()
        pool.execute("SHOW VERSION")
        cut(proxy, pool)
        assert len(list(pool.query("SHOW VERSION"))) == 1


@pytest.mark.slow
def test_client_certificates(tmp_path):
    key_store, ca_file = make_certificate(tmp_path)
    key, certificate, trust_store = tmp_path / "client.key", tmp_path / "client.pem", tmp_path / "trust.p12"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=gateway"]
    subprocess.run(
        ["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    keytool(trust_store, "-importcert", "-noprompt", "-file", certificate)
    settings = {
        "enable_thrift_ssl": True,
        "thrift_ssl_client_auth": True,
        "key_store_path": key_store,
        "key_store_pwd": KEY_STORE_PASSWORD,
        "trust_store_path": trust_store,
        "trust_store_pwd": KEY_STORE_PASSWORD,
    }
    with quick_server(settings=settings) as server:
        context = ssl.create_default_context(cafile=ca_file)
        with pytest.raises(ConnectError, match="certificate"):
            SessionPool(server.url, ssl=context)
        context.load_cert_chain(certificate, key)
        round_trip(server.url, ssl=context)
