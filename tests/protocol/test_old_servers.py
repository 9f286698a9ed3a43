"""Older servers: 2.0.1-beta, and mocks that answer as the source of the others does."""

import time

import pytest

from iotpool import AuthError, RowRecord, ServerError, SessionPool, Tablet
from iotpool.protocol import structs, tablets, versions
from tests.support.blocks import answer
from tests.support.mock_server import MockServer, status, write_one


@pytest.mark.parametrize(
    ("text", "version"), [("2.0.1-beta", (2, 0, 1)), ("1.3.3.2", (1, 3, 3, 2)), ("UNKNOWN", ())]
)
def test_a_version_is_read_from_its_leading_numbers(text, version):
    assert versions.parse(text) == version


@pytest.mark.parametrize("version", ["0.13.4", "1.2.2", "1.3.2"])
def test_a_server_before_1_3_3_is_refused_before_the_password_is_sent(version):
    with MockServer(version=version) as mock:
        with pytest.raises(ServerError, match=f"IoTDB {version}, which is too old; upgrade it to 1.3.3"):
            SessionPool(mock.url)
        assert {call.method for call in mock.calls} == {"getProperties"}


@pytest.mark.parametrize("version", ["1.3.3", "1.3.7", "2.0.2", "UNKNOWN"])
def test_later_servers_take_writes(version):
    with MockServer(version=version) as mock, SessionPool(mock.url, pool_size=1) as pool:
        write_one(pool)
        assert len(mock.inserts) == 1


def start_a_long_query(mock, next_page):
    first = answer(a=[1])
    first.moreData = True
    mock.handlers |= {"executeStatementV2": lambda _: first, "fetchResultsV2": lambda _: next_page}


@pytest.mark.parametrize("version", ["1.3.3", "2.0.8"])
@pytest.mark.parametrize("more_data", [False, True])
def test_a_query_that_the_server_lost_is_no_complete_result(version, more_data):
    with MockServer(version=version) as mock, SessionPool(mock.url, pool_size=1) as pool:
        start_a_long_query(mock, structs.TSFetchResultsResp(status(200), False, None, more_data))
        with pytest.raises(ServerError, match="incomplete"):
            list(pool.query("select a from root.plant.pump1"))


def test_an_old_server_gets_our_timeout_and_a_late_end_is_not_believed():
    with MockServer(version="2.0.8") as mock, SessionPool(mock.url, pool_size=1, request_timeout=1) as pool:
        start_a_long_query(mock, structs.TSFetchResultsResp(status(200), False, [], False))
        assert list(pool.query("select a from root.plant.pump1")) == [(1,)]
        result = pool.query("select a from root.plant.pump1")
        assert mock.calls[-1].argument.timeout == 1000
        time.sleep(1)
        with pytest.raises(ServerError, match="timed out"):
            list(result)


def test_null_rows_are_left_out_and_no_other(tree_pool):
    tags = {"unit": list("ababababc")}
    columns = {"v": [None, 1.0, 2.0, None, None, None, 6.0, None, None], "w": [None] * 7 + [7.0, None]}
    batch = tree_pool.client.to_batch(Tablet("root.plant", range(9), columns, tags=tags))
    [kept] = tablets.without_null_rows([batch])
    assert kept.row_numbers().tolist() == [2, 6, 1, 7]
    assert kept.device_keys() == ["root.plant.a"] * 2 + ["root.plant.b"] * 2


def test_a_late_row_of_nulls_leaves_its_device_readable(old_server, device):
    with SessionPool(old_server.url, pool_size=1) as pool:
        for times, values in ([1, 2], [1.0, 2.0]), ([2, 4], [None, 4.0]):
            pool.insert_tablet(Tablet(device, times, {"v": values}))
            pool.execute("FLUSH root.test")
        assert [value for _, value in pool.query(f"SELECT v FROM {device}")] == [1, 2, 4]


@pytest.mark.parametrize("count", [3, 40])
def test_a_new_field_joins_a_device_that_is_not_aligned(old_server, device, count):
    with SessionPool(old_server.url, pool_size=1) as pool:
        pool.execute(f"CREATE TIMESERIES {device}.d0.v BOOLEAN")
        pool.insert_records((f"{device}.d{at}", RowRecord(1, {"n": 1.5})) for at in range(count))
        assert list(pool.query(f"SELECT count(n) FROM {device}.* GROUP BY LEVEL = 2")) == [(count,)]


def test_1_3_3_reports_the_wrong_alignment_as_a_semantic_error():
    refusal = status(701, "timeseries under this device are not aligned, please use non-aligned interface")
    with MockServer(version="1.3.3") as mock, SessionPool(mock.url, pool_size=1) as pool:
        mock.default = lambda call: refusal if call.argument.isAligned else 200
        write_one(pool)
        assert not mock.inserts[-1].isAligned


def test_2_0_2_reports_a_missing_database_without_its_code():
    with MockServer(version="2.0.2") as mock, SessionPool(mock.url, pool_size=1, database="plant") as pool:
        mock.script(status(301, "Database plant does not exist"))
        write_one(pool, device="pumps")
        assert any(statement.startswith("CREATE DATABASE") for statement in mock.statements)
        assert len(mock.inserts) == 2


def refuse_flush(mock, refusal):
    mock.handlers["executeStatementV2"] = lambda call: structs.TSExecuteStatementResp(
        refusal if call.argument.statement.startswith("FLUSH") else status(200)
    )


def test_up_to_2_0_10_a_dead_node_fails_a_flush_with_another_code():
    dead = "Failed to FLUSH on DataNode: {id=2, internalEndPoint=...}, exception: Connection refused"
    with MockServer(version="2.0.10") as mock, SessionPool(mock.url, pool_size=1) as pool:
        refuse_flush(mock, status(301, f"[TSStatus(code:301, message:{dead})]"))
        write_one(pool)
        pool.checkpoint()
        assert mock.statements[-1].startswith("FLUSH")


@pytest.mark.parametrize(("version", "advice"), [("2.0.7", "only root"), ("2.0.8", "SYSTEM")])
def test_the_advice_on_flush_fits_the_server(version, advice):
    with MockServer(version=version) as mock, SessionPool(mock.url, pool_size=1, username="gateway") as pool:
        refuse_flush(mock, status(803, "No permissions for this operation"))
        write_one(pool)
        with pytest.raises(AuthError, match=advice):
            pool.checkpoint()
