"""A pytest plugin that runs the tree model's tests on IoTDB 2.0.1-beta. `make test-slow` uses it.

The beta dates from between 1.3.3 and 1.3.4, so it stands in for the older servers, which cannot be installed.
"""

import os
from fnmatch import fnmatchcase

import pytest

from iotpool import DataError
from iotpool.protocol.connection import Connection

os.environ["IOTPOOL_TEST_VERSION"] = "2.0.1-beta"

OTHER_SERVERS = {"table_pool", "odd_server", "old_server", "tls_server", "crash_server", "cluster"}
# Tests of what the beta cannot do, by a pattern for their ids.
LEFT_OUT = {
    "tsfile/": "no TsFile is loaded",
    "*[[]*tsfile": "no TsFile is loaded",
    "*::test_a_backlog_goes_as_files": "no TsFile is loaded",
    "*::test_a_series_that_a_rival_makes_meanwhile": "it casts nothing to text",
    "*::test_a_slow_link_carries_fewer_bytes": "no tablet is compressed",
    "*::test_the_error_gives_a_statement_that_widens": "a type cannot be altered",
    "*::test_the_dialect_follows_the_borrowed_session": "there is no SET SQL_DIALECT",
    "*::test_iso_text_is_a_time_in_a_column": "it misreads a filter with the time on its right",
    "inserts/test_silent_casts.py": "it casts nothing to text, and a type cannot be altered",
    "*::test_a_user_who_may_not_flush_closes_quietly": "the advice on FLUSH is another",
    "*::test_text_pages_follow_fetch_size": "blocks have another size",
}


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        parameters = getattr(getattr(item, "callspec", None), "id", "").split("-")
        uses = set(item.fixturenames)
        is_on_server = "iotdb_server" in uses or any(name.endswith("place") for name in uses)
        return is_on_server and not uses & OTHER_SERVERS and "table" not in parameters

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)
    for item in items:
        for pattern, reason in LEFT_OUT.items():
            if fnmatchcase(item.nodeid, f"tests/{pattern}*"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except DataError as error:
        if "may change values as it loads a file" in str(error):
            pytest.skip("no TsFile is loaded")
        raise


@pytest.fixture(autouse=True)
def _tree_model_only(monkeypatch):
    def log_in(connection, login, *, table_model, database, log_in=Connection.log_in):
        if table_model:
            pytest.skip("it uses the table model")
        log_in(connection, login, table_model=table_model, database=database)

    monkeypatch.setattr(Connection, "log_in", log_in)
