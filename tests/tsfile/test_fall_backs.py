"""Where a load would differ from inserts, `auto` inserts and says why, and `tsfile` raises."""

import subprocess
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from iotpool import (
    ConnectError,
    DataError,
    OutcomeUnknown,
    PartialWrite,
    RowRecord,
    ServerError,
    SessionPool,
    Tablet,
)
from iotpool.frame import write_frame
from iotpool.local.jars import server_jars
from iotpool.local.jvm import find_java
from iotpool.local.server import DEFAULT_VERSION
from iotpool.protocol.connection import Connection
from iotpool.tsfile import eligibility, thresholds
from iotpool.tsfile.loader import FilePlanner
from tests.support.bulk import START, readings
from tests.support.mock_server import wait_for
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name

FRAME = readings(100)
ROWS = list(zip(*FRAME.to_pydict().values(), strict=True))
DAY = 86_400_000
LARGE = 300_000


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr("iotpool.frame.write._SMALL_BYTES", 0)
    monkeypatch.setattr(thresholds, "FEWEST_POINTS", 0)
    monkeypatch.setattr(thresholds, "too_thin", lambda *_: None)


def falls_back(pool, target, reason, frame=FRAME, **options):
    with pytest.raises(DataError, match=reason):
        pool.write_frame(frame, target, method="tsfile", **options)
    report = pool.write_frame(frame, target, **options)
    assert (report.method, report.rows) == ("tablets", len(frame))
    assert reason in report.reason


def values(pool, target, name="v"):
    return [row[-1] for row in pool.query(f"select {name} from {target}")]


def test_a_large_frame_is_loaded_and_a_small_one_inserted(place):
    large = readings(LARGE)
    report = place.pool.write_frame(large, place.target)
    assert (report.method, report.points, report.durable) == ("tsfile", len(large), True)
    report = place.pool.write_frame(large.slice(0, 50_000), place.target)
    assert report.method == "tablets" and "too small" in report.reason


@pytest.mark.parametrize(
    ("link", "reason"),
    [({"round_trip": 0.02}, "ms away"), ({"bits_per_second": 10_000_000}, "link is slow")],
    ids=["far", "slow"],
)
def test_a_link_on_which_tablets_are_quicker(place, link, reason, monkeypatch):
    if "round_trip" in link:  # A busy proxy would also seem slow.
        monkeypatch.setattr("iotpool.cluster.link.SLOW", 0)
    with (
        Proxy(place.url, **link) as proxy,
        SessionPool(proxy.url, database=place.database, pool_size=1, discover=False) as pool,
    ):
        report = write_frame(pool.client, readings(LARGE), place.target, dry_run=True)
    assert report.method == "tablets" and reason in report.reason


def test_a_check_that_times_out_is_no_fault_of_the_data(tree_pool, device, monkeypatch):
    def time_out(*_):
        raise ServerError("the query timed out", code=720)

    monkeypatch.setattr(FilePlanner, "_reasons", time_out)
    frame = [{"time": START, "v": 1.5}]
    with pytest.raises(ServerError, match="timed out"):
        tree_pool.write_frame(frame, device, method="tsfile")
    assert tree_pool.write_frame(frame, device).method == "tablets"


def test_a_cut_link_while_the_settings_are_read_is_retried(iotdb_server, device, monkeypatch):
    execute, cuts = Connection.execute, [ConnectError("lost"), OutcomeUnknown("no answer")]

    def cut_twice(connection, sql, **options):
        if sql == "SHOW CONFIGURATION" and cuts:
            raise cuts.pop()
        return execute(connection, sql, **options)

    monkeypatch.setattr(Connection, "execute", cut_twice)
    with SessionPool(iotdb_server.url, pool_size=1) as pool:
        assert pool.write_frame(FRAME, device, method="tsfile").rows == len(FRAME) and not cuts


def test_few_points_for_each_series(place):
    client = place.pool.client
    fleet = readings(40_000, step=1, unit=np.arange(40_000) % 20_000, **dict.fromkeys("abc", np.ones(40_000)))
    assert "too few points" in write_frame(client, fleet, place.target, tags="unit", dry_run=True).reason


@pytest.mark.usefixtures("any_size")
class TestAnyServer:
    def test_an_old_server(self, old_place):
        falls_back(old_place.pool, old_place.target, "IoTDB before 2.0.12")
        assert old_place.read("v") == ROWS

    def test_a_user_who_may_only_write(self, place, user):
        place.create(v="DOUBLE")
        privilege = f"INSERT ON test.{place.target}" if place.is_table else f"WRITE_DATA ON {place.target}.**"
        place.pool.execute(f"GRANT {privilege} TO USER {user['username']}")
        with place.other_pool(**user) as pool:
            falls_back(pool, place.target, "may not FLUSH")
        assert place.read("v") == ROWS

    def test_the_advice_for_a_large_write_can_be_pasted(self, place, user):
        place.create(v="DOUBLE")
        rights = "READ_SCHEMA, READ_DATA, WRITE_DATA" if not place.is_table else "SELECT, INSERT"
        scope = f"test.{place.target}" if place.is_table else f"{place.target}.**"
        place.pool.execute(f"GRANT {rights} ON {scope} TO USER {user['username']}")

        def advice(rows):
            with place.other_pool(**user) as pool:
                write = pool.client.bulk_write(method="auto", durable=False, on_done=print)
                batch = pool.client.to_batch(
                    Tablet(place.target, START + np.arange(rows), {"v": np.ones(rows)})
                )
                write.plan(pool.client.prepare([batch]).batches)
                write.close()
                return write.method, write.advice

        assert advice(1000) == ("tablets", "")
        place.pool.execute(advice(1_000_000)[1].partition("; ")[2])
        assert advice(1_000_000) == ("tsfile", "")

    def test_a_user_who_may_flush_but_not_see_the_schema(self, tree_pool, iotdb_server, device, user):
        tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(s (v) DOUBLE)")
        tree_pool.execute(f"GRANT SYSTEM ON root.** TO USER {user['username']}")
        tree_pool.execute(f"GRANT WRITE_DATA ON {device}.** TO USER {user['username']}")
        with SessionPool(iotdb_server.url, pool_size=1, **user) as pool:
            falls_back(pool, device, "may not read the schema")
        assert len(values(tree_pool, device, "s")) == len(FRAME)

    @pytest.mark.parametrize("admin", [True, False])
    def test_rows_past_the_ttl(self, place, admin, user):
        place.create(v="DOUBLE")
        if place.is_table:
            place.pool.execute(f"ALTER TABLE {place.target} SET PROPERTIES TTL={DAY}")
            grants = ["SYSTEM", f"INSERT ON test.{place.target}"]
        else:
            place.pool.execute(f"SET TTL TO {place.target} {DAY}")
            grants = ["SYSTEM ON root.**", f"READ_SCHEMA, WRITE_DATA ON {place.target}.**"]
        for grant in grants:
            place.pool.execute(f"GRANT {grant} TO USER {user['username']}")
        now = int(time.time() * 1000)
        with place.other_pool(**({} if admin else user)) as pool:
            assert pool.write_frame(readings(3, start=now), place.target).method == "tsfile"
            expired = readings(2, start=now - 2 * DAY, step=2 * DAY - 1)
            with pytest.raises(DataError, match="TTL"):
                pool.write_frame(expired, place.target, method="tsfile")
            with pytest.raises(PartialWrite, match="607"):
                pool.write_frame(expired, place.target)
        assert len(place.read("v")) == 4
        if not place.is_table:
            place.pool.execute(f"UNSET TTL FROM {place.target}")

    def test_a_time_near_the_limit(self, odd_place):
        frame = readings(2, start=2**63 - 2**55)
        falls_back(odd_place.pool, odd_place.target, "limits of 64 bits", frame, time_unit="ns")

    def test_an_alias(self, tree_pool, device):
        tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(s (v) DOUBLE)")
        falls_back(tree_pool, device, "is an alias")
        assert values(tree_pool, device, "s") == FRAME["v"].to_pylist()

    def test_one_odd_device_in_a_fleet_too_large_to_list(self, tree_pool, device, monkeypatch):
        monkeypatch.setattr(eligibility, "_SPARE_SERIES", 0)
        units = [f"u{number}" for number in range(30)]
        tree_pool.write_frame(readings(30, v=np.ones(30), unit=units), device, tags="unit")
        tree_pool.execute(f"CREATE TIMESERIES {device}.odd.v DOUBLE ENCODING=RLE")
        frame = readings(2, v=[1.0, 2.0], unit=["u1", "u2"])
        assert tree_pool.write_frame(frame, device, tags="unit").method == "tsfile"
        falls_back(
            tree_pool,
            device,
            "odd is declared lossy",
            frame.set_column(2, "unit", [["u1", "odd"]]),
            tags="unit",
        )

    def test_one_odd_device_in_a_fleet_that_the_pool_has_listed(self, tree_pool, device):
        frame = readings(30, v=np.ones(30), unit=[f"u{number}" for number in range(30)])
        tree_pool.write_frame(frame[1:], device, tags="unit", aligned=False)
        tree_pool.client.schema.clear()
        assert tree_pool.write_frame(frame[1:], device, tags="unit").method == "tsfile"
        tree_pool.execute(f"CREATE TIMESERIES {device}.u0.v DOUBLE ENCODING=RLE")
        falls_back(tree_pool, device, "u0 is declared lossy", frame, tags="unit")

    def test_a_series_that_rounds(self, tree_pool, device):
        tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}(v DOUBLE ENCODING=RLE)")
        falls_back(tree_pool, device, "declared lossy")
        assert values(tree_pool, device)[0] == 0.12

    def test_a_template_decides_new_series(self, tree_pool, device):
        template = fresh_name("template")
        tree_pool.execute(f"CREATE DEVICE TEMPLATE {template} ALIGNED (v DOUBLE)")
        tree_pool.execute(f"SET DEVICE TEMPLATE {template} TO {device}")
        falls_back(tree_pool, f"{device}.a", "device template")
        assert tree_pool.write_frame(readings(9, start=START - 90), f"{device}.a").method == "tsfile"
        assert len(values(tree_pool, f"{device}.a")) == len(FRAME) + 9
        # While it is set, IoTDB 2.0.12 hides the series of any device that is made above its path.
        tree_pool.execute(f"DEACTIVATE DEVICE TEMPLATE {template} FROM {device}.a")
        tree_pool.execute(f"UNSET DEVICE TEMPLATE {template} FROM {device}")
        tree_pool.execute(f"DROP DEVICE TEMPLATE {template}")

    @pytest.mark.parametrize("method", ["auto", "tsfile"])
    def test_a_file_that_the_server_refuses(self, place, method, small_files):
        """The series is made anew in another type behind the pool's back, and must not be cast by force."""
        for _ in range(2):  # the second finds the series, and remembers them
            place.pool.insert_record(place.target, RowRecord(START, {"v": 0.5, "w": 0.5}))
        with place.other_pool() as other:
            place.drop(other)
            place.create(other, v="INT64", w="DOUBLE")
        frame = readings(5000, v=np.arange(5000.0), w=np.ones(5000))
        if method == "tsfile":
            with pytest.raises(ServerError, match="refused a file"):
                place.pool.write_frame(frame, place.target, method=method)
            assert place.read("v") == []
        else:
            report = place.pool.write_frame(frame, place.target)
            assert (report.method, report.points) == ("tablets", 10_000) and "refused a file" in report.reason
            assert [value for _, value in place.read("v")] == list(range(5000))


@contextmanager
def configured(pool, name, value, default):
    pool.execute(f"SET CONFIGURATION '{name}'='{value}'")
    try:
        yield
    finally:
        pool.execute(f"SET CONFIGURATION '{name}'='{default}'")


def trigger_jar(folder):
    """A trigger that fails every insert that it sees."""
    source = folder / "Veto.java"
    source.write_text(
        "import org.apache.iotdb.trigger.api.Trigger;"
        "import org.apache.iotdb.trigger.api.enums.FailureStrategy;"
        "public class Veto implements Trigger {"
        "  public FailureStrategy getFailureStrategy() { return FailureStrategy.PESSIMISTIC; }"
        "  public boolean fire(org.apache.tsfile.write.record.Tablet tablet) { return false; }"
        "}"
    )
    javac = Path(find_java()).resolve().with_name("javac")
    classes = ":".join(map(str, server_jars(DEFAULT_VERSION)))
    subprocess.run([javac, "-proc:none", "-cp", classes, source], check=True)
    with zipfile.ZipFile(folder / "veto.jar", "w") as jar:
        jar.write(folder / "Veto.class", "Veto.class")
    return folder / "veto.jar"


@pytest.mark.usefixtures("any_size")
class TestOwnServer:
    @pytest.fixture
    def tree(self, crash_server):
        with SessionPool(crash_server.url, pool_size=1) as pool:
            yield pool

    @pytest.fixture
    def tables(self, crash_server):
        with SessionPool(crash_server.url, database="test", pool_size=1) as pool:
            yield pool

    def test_a_missing_database_is_made(self, tree, crash_server):
        name = fresh_name("db")
        with SessionPool(crash_server.url, database=name, pool_size=1) as tables:
            for pool, target in ((tree, f"root.{name}.a.b"), (tables, "t")):
                assert pool.write_frame(FRAME, target).method == "tsfile"
                assert values(pool, target) == FRAME["v"].to_pylist()
            tables.execute(f"DROP DATABASE {name}")
        tree.execute(f"DROP DATABASE root.{name}")

    def test_other_default_encodings(self, tree, tables, device, table):
        with configured(tree, "default_double_encoding", "RLE", "GORILLA"):
            for pool, target in ((tree, device), (tables, table)):
                falls_back(pool, target, "default_double_encoding=RLE")
        assert [row[4] for row in tree.query(f"SHOW TIMESERIES {device}.*")] == ["RLE"]

    def test_auto_creation_off(self, tree, tables, device, table):
        for pool, target in ((tree, device), (tables, table)):
            pool.write_frame(FRAME, target)
        with configured(tree, "enable_auto_create_schema", "false", "true"):
            for pool, target in ((tree, device), (tables, table)):
                assert pool.write_frame(FRAME, target).method == "tsfile"
                wider = FRAME.append_column("w", FRAME["v"])
                with pytest.raises(DataError, match="enable_auto_create_schema"):
                    pool.write_frame(wider, target, method="tsfile")
                with pytest.raises(PartialWrite) as refused:
                    pool.write_frame(wider, target)
                assert list(refused.value.failures) == [f"{target}.w"]

    def test_a_trigger(self, tree, device, tmp_path):
        name, uri = fresh_name("trigger"), trigger_jar(tmp_path).as_uri()
        tree.execute(
            f"CREATE STATELESS TRIGGER {name} BEFORE INSERT ON {device}.a.* AS 'Veto' USING URI '{uri}'"
        )
        with pytest.raises(DataError, match=name):
            tree.write_frame(FRAME, f"{device}.a", method="tsfile")
        with pytest.raises(ServerError, match=r"(?i)trigger"):
            tree.write_frame(FRAME, f"{device}.a")
        assert values(tree, f"{device}.a") == []
        assert tree.write_frame(FRAME, f"{device}.b").method == "tsfile"
        tree.execute(f"DROP TRIGGER {name}")

    @pytest.mark.slow
    @pytest.mark.parametrize("mode", ["log", "file"])
    def test_a_pipe_passes_a_load_on(self, tree, device, iotdb_server, tree_pool, mode):
        name = fresh_name("pipe")
        source = f"'path'='{device}.**', 'realtime.mode'='{mode}'"
        tree.write_frame(readings(1), device, method="tablets", durable=True)
        tree.execute(
            f"CREATE PIPE {name} WITH SOURCE ({source}) WITH SINK ('node-urls'='{iotdb_server.url}')"
        )
        try:
            wait_for(lambda: values(tree_pool, device), timeout=60)
            assert tree.write_frame(FRAME, device).method == "tsfile"
            wait_for(lambda: len(values(tree_pool, device)) == len(FRAME), timeout=60)
        finally:
            for pipe, *_ in list(tree.query("SHOW PIPES")):  # The server splits it in two.
                tree.execute(f"DROP PIPE IF EXISTS {pipe}")
