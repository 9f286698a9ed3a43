"""How statuses are judged, and what becomes of replies that make no sense."""

import pickle
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from iotpool import (
    AuthError,
    DataError,
    OutcomeUnknown,
    PartialWrite,
    ServerError,
    SessionPool,
    Tablet,
    TransientError,
)
from iotpool.protocol import structs
from iotpool.protocol.messages import BINARY, COMPACT
from iotpool.protocol.status import Status
from tests.support.mock_server import MockServer, reply_frame, status, write_one

REQUEST = BINARY.encode_call("insertRecord", structs.TSInsertRecordReq(0, "root.mock.d", ["a"], b"\0\1", 1))
READ_ONLY = "TSStatus(code:600, message:Fail to do non-query operations because system is read-only.)"
SUCCESS = reply_frame("insertRecord", status(200))


@pytest.fixture
def pool(mock):
    with SessionPool(mock.url, pool_size=1) as pool:
        yield pool


def test_a_lookup_that_a_stopping_server_drops_is_asked_again(mock, pool):
    succeed = mock.handlers["executeStatementV2"]
    dropped = [structs.TSExecuteStatementResp(status(305, "no detailed failure reason in QueryStateMachine"))]
    mock.handlers["executeStatementV2"] = lambda call: dropped.pop() if dropped else succeed(call)
    write_one(pool)
    assert not dropped and len(mock.inserts) == 1


def tablets(*devices):
    return [Tablet(f"root.mock.{device}", [1], {"value": [1.5]}) for device in devices]


def test_advice_with_successful_parts_is_a_success(mock, pool):
    mock.script(status(400, parts=[200, status(200, advice=("127.0.0.1", mock.port))]))
    pool.insert_tablets(tablets("a", "b"))
    assert len(mock.inserts) == 1


@pytest.mark.parametrize("code", [302, 400])
def test_a_failed_part_names_its_device(mock, pool, code):
    def refuse_b(call):
        paths = getattr(call.argument, "prefixPaths", None) or [call.argument.prefixPath]
        parts = [status(509, "illegal path") if path == "root.mock.b" else 200 for path in paths]
        return status(code, parts=parts) if "root.mock.b" in paths else 200

    mock.default = refuse_b
    with pytest.raises(PartialWrite) as caught:
        pool.insert_tablets(tablets("a", "b", "c"))
    assert list(caught.value.failures) == ["root.mock.b.value"]


@pytest.mark.parametrize(
    "refusal",
    [606, 602, 906, 802, status(305, need_retry=True), status(302, parts=[507, 606]), status(507, READ_ONLY)],
    ids=str,
)
def test_a_passing_refusal_is_retried(mock, pool, refusal):
    mock.script(refusal, refusal)
    assert pool.client.executor.send(REQUEST).ok
    assert len(mock.inserts) == 3


@pytest.mark.parametrize(
    "refusal", [301, 507, 607, 803, status(507, need_retry=True), status(302, parts=[200, 507]), 302], ids=str
)
def test_a_lasting_refusal_is_not_retried(mock, pool, refusal):
    mock.script(refusal)
    assert not pool.client.executor.send(REQUEST).ok
    assert len(mock.inserts) == 1


def test_a_failed_lookup_is_not_taken_for_a_missing_table(mock):
    with SessionPool(mock.url, database="plant") as pool:
        mock.handlers["executeStatementV2"] = lambda _: structs.TSExecuteStatementResp(status(301))
        with pytest.raises(ServerError):
            write_one(pool, device="pumps")
    assert not mock.inserts


def test_a_flagged_success_is_not_resent(mock, pool):
    mock.script(status(200, need_retry=True))
    assert pool.client.executor.send(REQUEST).ok
    assert len(mock.inserts) == 1


def test_retries_back_off_and_end_with_the_servers_reason(mock):
    mock.default = status(600, "read-only")
    with (
        SessionPool(mock.url, retry_timeout=0.5) as pool,
        pytest.raises(ServerError, match="read-only") as caught,
    ):
        write_one(pool)
    assert pickle.loads(pickle.dumps(caught.value)).code == 600
    assert 2 <= len(mock.inserts) <= 8


@pytest.mark.parametrize("node", [(None, 6667), ("host", None)])
def test_advice_without_a_whole_address_is_none(node):
    assert Status(status(400, advice=node)).advice is None


def test_a_refused_privilege_is_an_auth_error():
    assert isinstance(Status(status(302, parts=[803, 803])).error(), AuthError)
    assert not isinstance(Status(status(302, parts=[803, 507])).error(), AuthError)


def test_a_request_over_the_frame_limit_never_leaves():
    with MockServer(frame_limit=100_000) as mock, SessionPool(mock.url, pool_size=1) as pool:
        with pytest.raises(DataError, match="dn_thrift_max_frame_size"):
            pool.execute("x" * 100_000)
        write_one(pool)
        assert (mock.oversized, mock.accepted) == (0, 1)


def framed(payload):
    return len(payload).to_bytes(4) + payload


@pytest.mark.parametrize(
    "reply",
    [
        b"HTTP/1.1 400 Bad Request\r\n",
        b"\xff\xff\xff\xff",
        framed(b""),
        framed(SUCCESS[4:-6]),
        framed(SUCCESS[4:-2] + b"\x0b\x00\x02\x7f\xff\xff\xff"),
        framed(SUCCESS[4:-2] + b"\x0f\x00\x03\x0c\x7f\xff\xff\xff"),
        framed(SUCCESS[4:-2] + b"\x0f\x00\x03\x0c\x7f\xff\xff\xff" + bytes(5000)),
        framed(SUCCESS[4:-9] + b"\0\0"),
        reply_frame("closeOperation", status(200)),
        SUCCESS + SUCCESS,
        REQUEST,
    ],
    ids=["http", "negative", "empty", "cut", "text", "list", "long list", "no code", "call", "twice", "echo"],
)
def test_a_senseless_reply_is_no_success_and_takes_no_memory(mock, reply):
    with SessionPool(mock.url, pool_size=1, retry_timeout=0) as pool:
        mock.script(reply)
        tracemalloc.start()
        try:
            with pytest.raises(OutcomeUnknown):
                pool.client.executor.send(REQUEST)
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()
        assert pool.client.executor.send(REQUEST).ok
        assert mock.accepted == 2


PARTS = [status(200), status(200, advice=("a", 1)), status(200, advice=("a", 2)), status(507, "type")]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.sampled_from([BINARY, COMPACT]),
    st.lists(st.tuples(st.sampled_from(PARTS), st.integers(1, 2000)), min_size=1, max_size=8),
)
def test_advice_for_many_rows_is_read_exactly(encoding, runs):
    parts = [part for part, count in runs for _ in range(count)]
    sent = status(400, "advice", parts=parts, advice=("b", 3), need_retry=False)
    assert encoding.decode(encoding.encode("insertTablet", 2, 0, sent)) == ("insertTablet", sent)


def test_a_lack_of_regions_is_told_soon_and_with_advice(mock, monkeypatch):
    monkeypatch.setattr("iotpool.cluster.retry._NO_REGION_SECONDS", 0.1)
    mock.default = 906
    with (
        SessionPool(mock.url, retry_timeout=600) as pool,
        pytest.raises(TransientError, match="enlarge its heap"),
    ):
        write_one(pool)
