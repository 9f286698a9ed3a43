"""Which advertised nodes get a login, on mocks that stand for a cluster."""

import logging

import pytest

from iotpool import SessionPool
from iotpool.cluster import cluster, discovery
from iotpool.protocol import structs
from iotpool.protocol.address import Address
from tests.support.blocks import answer
from tests.support.mock_server import MockServer, status, wait_for, write_one
from tests.support.proxy import Proxy


@pytest.fixture
def nodes(caplog):
    caplog.set_level(logging.INFO, "iotpool.cluster")
    with MockServer() as first, MockServer() as second:
        advertise([first, second], "127.0.0.1", "127.0.0.1")
        yield first, second


def advertise(nodes, *hosts, statement="SHOW AVAILABLE URLS", otherwise=200):
    listing = answer(RpcAddress=list(hosts), RpcPort=[node.port for node in nodes[: len(hosts)]])
    for node in nodes:
        node.handlers["executeStatementV2"] = lambda call: (
            listing
            if call.argument.statement == statement
            else structs.TSExecuteStatementResp(status(otherwise))
        )


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_nodes_are_used_if_the_given_one_is_among_them(nodes, host):
    with SessionPool(f"{host}:{nodes[0].port}") as pool:
        wait_for(lambda: pool.stats().size == 8)
    assert [node.accepted for node in nodes] == [4, 4]


def test_a_server_before_2_0_8_is_asked_in_its_own_words(nodes):
    advertise(nodes, "127.0.0.1", "127.0.0.1", statement="SHOW DATANODES", otherwise=700)
    with SessionPool(nodes[0].url) as pool:
        wait_for(lambda: pool.stats().size == 8)


def test_behind_a_tunnel_no_password_goes_to_an_advertised_address(nodes, caplog):
    with Proxy(nodes[0].url) as tunnel, SessionPool(tunnel.url) as pool:
        write_one(pool)
        assert pool.stats().max_size == 4
    assert nodes[1].accepted == 0
    assert f"{nodes[1].url}, which may not lead to its nodes" in caplog.text


@pytest.mark.parametrize("first_host", ["0.0.0.0", "127.0.0.1"])
def test_a_wildcard_address_is_left_out_and_explained(nodes, first_host, caplog):
    advertise(nodes, first_host, "0.0.0.0")
    with SessionPool(nodes[0].url) as pool:
        assert pool.stats().max_size == 4
    assert "set dn_rpc_address" in caplog.text


def test_a_user_who_may_not_list_the_nodes_is_told(nodes, caplog):
    advertise(nodes, "127.0.0.1", statement=None, otherwise=803)
    with SessionPool(nodes[0].url):
        assert "does not list its cluster's nodes to this user" in caplog.text


@pytest.mark.parametrize(
    ("host", "usable"), [("127.0.0.1", False), ("localhost", False), ("::1", False), ("192.0.2.2", True)]
)
def test_a_remote_cluster_cannot_point_at_this_machine(host, usable):
    assert discovery._is_reachable(Address(host, 6667), Address("192.0.2.1", 6667)) == usable


def test_advice_finds_a_node_that_joined_later(nodes, monkeypatch):
    first, second = nodes
    advertise(nodes, "127.0.0.1")
    with SessionPool(first.url) as pool:
        monkeypatch.setattr(cluster, "REDISCOVERY_INTERVAL", 0)
        advertise(nodes, "127.0.0.1", "127.0.0.1")
        first.default = status(200, advice=(second.host, second.port))
        wait_for(lambda: write_one(pool) or second.inserts)
