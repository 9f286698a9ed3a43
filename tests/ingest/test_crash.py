"""Real kills of a real server. A restart takes long, so all scenarios share one.

A scenario is a generator that yields the stage at which it goes on. Another client's trickle keeps the
server from writing its log, so whatever is written in the stage AT_RISK is lost.
"""

import json
import signal
import threading
from contextlib import ExitStack, suppress
from datetime import date
from enum import IntEnum

import pyarrow as pa
import pytest

from iotpool import Error, PoolTimeout, RowRecord, SessionPool, Tablet, WriteError
from tests.support.mock_server import wait_for
from tests.support.proxy import Proxy
from tests.support.servers import fresh_name
from tests.support.sites import START, Site, numbered, run_program
from tests.support.users import new_user

Stage = IntEnum("Stage", "PREPARING CLOSING AT_RISK DOWN RESTARTED")
_, CLOSING, AT_RISK, DOWN, RESTARTED = Stage
PATIENT = {"wait_timeout": 120}
SCENARIOS = {}


def scenario(*models):
    def register(function):
        SCENARIOS.update({f"{function.__name__}-{model}": (function, model) for model in models})

    return register


class Scene(Site):
    """A site whose pools end with it."""

    def __init__(self, url, model, folder):
        self.stack, self.folder = ExitStack(), folder
        super().__init__(url, model)

    def pool(self, url=None, **options):
        return self.stack.enter_context(super().pool(url, **PATIENT | {"pool_size": 2} | options))

    def tablet(self, values, device="d0"):
        times = [START + row for row in values]
        return Tablet(self.target, times, {"v": list(values.values())}, tags={"id": device})

    def frame(self, values):
        times = [START + row for row in values]
        return pa.table({"time": times, "id": ["d0"] * len(times), "v": list(values.values())})

    def store_durably(self, values):
        self.other.write_frame(self.frame(values), self.target, tags="id", durable=True)

    def user(self, *rights):
        """One who may not flush, and has these rights on the site."""
        login = self.stack.enter_context(new_user(self.other))
        for right in rights:
            place = f"test.{self.target}" if self.database else f"{self.target}.**"
            self.other.execute(f"GRANT {right} ON {place} TO USER {login['username']}")
        return login

    def user_who_may_not_flush(self):
        self.store_durably({-1: -1.0})
        return self.user(
            *(("INSERT", "SELECT", "DELETE") if self.database else ("WRITE_DATA", "WRITE_SCHEMA"))
        )

    def held_back(self):
        """A proxy, for a pool that must not recover until the test lets it."""
        return self.stack.enter_context(Proxy(self.url))


@scenario("tree", "table")
def a_block_that_has_ended_leaves_its_rows_on_disk(scene):
    yield CLOSING
    with scene.pool().writer() as writer:
        scene.write(writer, range(10))
    with scene.pool() as pool:
        pool.write_frame(scene.frame(numbered(range(10, 20))), scene.target, tags="id", method="tablets")
    yield RESTARTED
    assert scene.read() == numbered(range(20))


@scenario("tree", "table")
def plain_inserts_are_restored_with_no_further_call(scene):
    scene.store_durably({0: 0.0})
    pool = scene.pool()
    yield AT_RISK
    for row in range(1, 5):
        pool.insert_record(scene.target, RowRecord(START + row, {"v": -1.0}, tags={"id": "d0"}))
    pool.insert_tablet(scene.tablet(numbered(range(1, 10))))
    pool.insert_records(
        (scene.target, RowRecord(START + n, {"v": float(n)}, tags={"id": f"d{n}"})) for n in (10, 11)
    )
    yield RESTARTED
    wait_for(lambda: scene.read() == numbered(range(12)), 60)


@scenario("tree", "table")
def every_type_is_restored_as_it_was(scene):
    fields = {
        "b": True,
        "i": 2**53 + 1,
        "f": 0.5,
        "s": "é'",
        "x": b"\0",
        "d": date(2024, 2, 29),
        'a.`?"': 1.5,
    }
    tags = {"id": "it's ?"}
    pool = scene.pool()
    writer = pool.writer(types={"f": "FLOAT"})
    writer.write(scene.target, START, fields, tags)
    writer.flush(durable=True)
    yield AT_RISK
    for row, name in enumerate(fields, 1):
        writer.write(scene.target, START + row, fields | {name: None}, tags)
    writer.flush(60)
    pool.insert_record(scene.target, RowRecord(START + 9, fields, tags=tags))
    sql = f"SELECT * FROM {scene.target}" + ("" if scene.database else ".*")
    before = list(pool.query(sql))
    yield RESTARTED
    writer.flush(120)
    assert len(before) == 9 and list(pool.query(sql)) == before and writer.stats().replayed == 7


@scenario("tree", "table")
def the_pools_own_corrections_win_over_its_log(scene):
    pool = scene.pool()
    writer = pool.writer()
    scene.write(writer, range(10), value=lambda _: -1.0)
    writer.flush(60)
    pool.write_frame(scene.frame(numbered(range(10))), scene.target, tags="id", durable=True)
    yield AT_RISK
    writer.write(scene.target, START + 10, {"v": 10.0}, {"id": "another"})
    writer.flush(60)
    yield RESTARTED
    writer.close(120)
    assert scene.read() == numbered(range(11))


@scenario("tree", "table")
def a_deletion_that_never_left_changes_nothing(scene):
    scene.store_durably({0: 0.0})
    pool = scene.pool(wait_timeout=0.2, retry_timeout=0.2)
    writer = pool.writer()
    yield AT_RISK
    scene.write(writer, range(1, 10))
    writer.flush(60)
    yield DOWN
    with pytest.raises(Error):
        pool.execute(scene.deletion(100, 200))
    yield RESTARTED
    writer.close(120)
    assert scene.read() == numbered(range(10))


@scenario("tree", "table")
def rows_that_the_pool_deleted_stay_deleted_without_a_flush(scene):
    pool = scene.pool(**scene.user_who_may_not_flush())
    writer = pool.writer()
    yield CLOSING
    scene.write(writer, range(10))
    writer.flush(60)
    pool.execute(scene.deletion(6, 9))
    yield AT_RISK
    writer.write(scene.target, START + 10, {"v": 10.0}, {"id": "another"})
    writer.flush(60)
    yield RESTARTED
    writer.close(120)
    assert scene.read() == numbered([-1, *range(6), 10])


KILLED_JOB = """
    import json, os, signal, sys
    from iotpool import SessionPool

    url, options, target, folder, start, deletion = sys.argv[1:]
    pool = SessionPool(url, **json.loads(options))
    writer = pool.writer(spool=folder)
    for row in range(60):
        writer.write(target, int(start) + row, {"v": float(row)}, {"id": "d0"})
        if row == 40:
            writer.flush(60)
            pool.execute(deletion)
    writer.flush(60)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@scenario("tree", "table")
def a_spool_outlasts_a_deletion_and_the_death_of_both_sides(scene):
    options = scene.user_who_may_not_flush() | {"database": scene.database}
    yield AT_RISK
    arguments = scene.url, json.dumps(options), scene.target, scene.folder, START, scene.deletion(100, 200)
    job = run_program(KILLED_JOB, *arguments)
    assert job.returncode == -signal.SIGKILL, job.stderr
    yield RESTARTED
    scene.pool(**options).writer(spool=scene.folder).close(120)
    assert scene.read() == numbered(range(-1, 60))


@scenario("tree")
def a_slow_device_beside_a_busy_one_loses_nothing(scene):
    yield CLOSING
    writer, busy = scene.pool().writer(), f"root.busy.{fresh_name('d')}"
    scene.write(writer, range(5))
    for row in range(1700):
        writer.write(busy, START + row, {"image": bytes(2**16)})
    writer.flush(60)
    yield RESTARTED
    writer.close(120)
    assert scene.read() == numbered(range(5))


@scenario("tree")
def a_loss_that_may_reach_past_the_log_is_reported(scene):
    login = scene.user_who_may_not_flush()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("iotpool.ingest.unflushed.LOG_BYTES", 1000)
        writer = scene.pool(**login).writer()
    yield AT_RISK
    for row in range(10):
        scene.write(writer, [row])
        writer.flush(60)
    yield RESTARTED
    with pytest.raises(WriteError, match="may have lost acknowledged rows"):
        writer.flush(120)
    assert 9 in scene.read() and 0 not in scene.read()


@scenario("tree", "table")
def a_lost_overwrite_of_a_value_that_is_not_ours_is_reported(scene):
    scene.store_durably(numbered(range(100)))
    writer = scene.pool().writer()
    yield AT_RISK
    scene.write(writer, range(100), value=lambda row: -1.0 if row == 80 else float(row))
    writer.flush(60)
    yield RESTARTED
    with pytest.raises(WriteError, match="restarted") as caught:
        writer.flush(120, durable=True)
    assert [(row.time - START, row.fields) for row in caught.value.rows] == [(80, {"v": -1.0})]
    assert scene.read() == numbered(range(100))


@scenario("tree")
def a_quiet_writers_rows_are_flushed_by_the_timer(scene):
    yield CLOSING
    proxy = scene.held_back()
    pool = scene.pool(proxy.url, checkpoint_interval=0.1)
    scene.write(writer := pool.writer(), range(5))
    writer.flush(60)
    wait_for(lambda: not pool.client.checkpointer.log)
    proxy.refuse()
    yield RESTARTED
    assert scene.read() == numbered(range(5))


@scenario("table")
def a_time_column_may_have_any_name(scene):
    scene.other.execute(f"CREATE TABLE {scene.target} (taken TIME, id STRING TAG, v DOUBLE FIELD)")
    writer = scene.pool().writer()
    scene.write(writer, range(5))
    writer.flush(60)
    scene.other.execute("FLUSH test")
    yield AT_RISK
    scene.write(writer, range(5, 10))
    writer.flush(60)
    yield RESTARTED
    writer.close(60)
    stored = scene.other.query(f"SELECT v FROM {scene.target} ORDER BY taken")
    assert [value for (value,) in stored] == list(range(10)) and writer.stats().replayed == 5


@scenario("tree", "table")
def other_clients_corrections_and_deletions_stand(scene):
    writer = scene.pool().writer()
    for rows in range(5), range(5, 10):
        scene.write(writer, rows)
        writer.flush(60)
    scene.other.insert_tablet(scene.tablet({1: -1.0, 7: -7.0}))
    scene.other.execute(scene.deletion(3, 5))
    scene.other.execute("FLUSH")
    yield AT_RISK
    scene.write(writer, [10])
    writer.flush(60)
    yield RESTARTED
    writer.close(120)
    assert scene.read() == numbered([0, 2, 6, 8, 9, 10]) | {1: -1.0, 7: -7.0}


@scenario("tree", "table")
def what_was_dropped_stays_dropped(scene):
    scene.store_durably({0: 0.0})
    proxy = scene.held_back()
    pool = scene.pool(proxy.url)
    yield AT_RISK
    pool.insert_tablet(scene.tablet(numbered(range(5))))
    proxy.refuse()
    yield RESTARTED
    scene.other.execute(
        f"DROP TABLE {scene.target}" if scene.database else f"DELETE TIMESERIES {scene.target}.**"
    )
    proxy.accept()
    pool.close()
    listing = "SHOW TABLES" if scene.database else f"SHOW TIMESERIES {scene.target}.**"
    assert scene.target not in str(list(scene.other.query(listing)))


@scenario("table")  # In the tree, who may write may read.
def a_user_who_may_not_read_has_the_last_minutes_resent(scene):
    scene.store_durably({0: 0.0})
    pool = scene.pool(**scene.user("INSERT"))
    yield AT_RISK
    pool.insert_tablet(scene.tablet(numbered(range(1, 5))))
    yield RESTARTED
    pool.close()
    assert scene.read() == numbered(range(5))


@scenario("table")
def rows_for_another_database_and_rows_of_nulls_are_restored(scene):
    scene.store_durably({0: 0.0})
    pool = scene.pool(database="elsewhere")
    yield AT_RISK
    with pool.session() as session:
        session.execute("USE test")
        session.insert_tablet(scene.tablet({1: 1.0, 2: None}))
    yield RESTARTED
    pool.close()
    assert list(scene.other.query(f"SELECT v FROM {scene.target} ORDER BY time")) == [(0.0,), (1.0,), (None,)]


@scenario("table")
def a_stream_is_told_if_its_lost_rows_are_refused(scene):
    scene.store_durably({0: 0.0})
    login, proxy = scene.user("INSERT", "SELECT"), scene.held_back()
    scene.other.execute(f"GRANT SYSTEM TO USER {login['username']}")
    pool, is_sent, may_end, errors = scene.pool(proxy.url, **login), threading.Event(), threading.Event(), []

    def pause(report):
        is_sent.set()
        may_end.wait(600)

    def write():
        try:
            frame = scene.frame(numbered(range(1, 5)))
            pool.write_frame(frame, scene.target, tags="id", durable=True, progress=pause)
        except Error as error:
            errors.append(error)

    scene.stack.callback(may_end.set)
    yield AT_RISK
    (thread := threading.Thread(target=write)).start()
    assert is_sent.wait(60)
    proxy.refuse()
    yield RESTARTED
    scene.other.execute(f"REVOKE INSERT ON test.{scene.target} FROM USER {login['username']}")
    proxy.accept()
    may_end.set()
    thread.join()
    assert scene.read() == {0: 0.0} and "803" in str(errors[0]) and not errors[0].report.durable


@scenario("tree")
def closing_while_the_server_is_down_raises(scene):
    scene.store_durably({0: 0.0})
    pool = scene.pool(wait_timeout=0.2)
    yield AT_RISK
    pool.insert_tablet(scene.tablet({1: 1.0}))
    yield DOWN
    with pytest.raises(WriteError, match="may have crashed") as caught:
        pool.close()
    assert isinstance(caught.value, PoolTimeout)


@scenario("tree")
def without_durable_nothing_is_kept_and_a_checkpoint_says_so(scene):
    """It also shows that the crash takes the rows that are at risk."""
    scene.store_durably({0: 0.0})
    pool = scene.pool(durable=False)
    yield AT_RISK
    pool.insert_tablet(scene.tablet({1: 1.0}))
    yield RESTARTED
    with pytest.raises(WriteError, match="may have lost acknowledged rows"):
        pool.checkpoint()
    assert scene.read() == {0: 0.0}


def trickle(url, stop):
    """Reaches every region of both models, whose logs are written only after a second of quiet."""
    pools = [SessionPool(url, database=name, pool_size=1, retry_timeout=0) for name in (None, "test")]
    devices = [f"d{number}" for number in range(32)]
    with suppress(Error):
        while not stop.wait(0.05):
            for pool, target in zip(pools, ("root.test.trickle", "trickle"), strict=True):
                pool.insert_tablet(Tablet(target, [START] * 32, {"v": [1.0] * 32}, tags={"id": devices}))
    for pool in pools:
        pool.disconnect()
    stop.pools = pools


class Run:
    """One scenario on its way through the stages."""

    def __init__(self, function, scene):
        self.scene, self._steps = scene, function(scene)
        self._next, self.error = Stage.PREPARING, None

    def play(self, stage):
        if self._next == stage:
            try:
                self._next = next(self._steps, None)
            except (Exception, pytest.fail.Exception) as error:
                self._next, self.error = None, error


@pytest.fixture(scope="module")
def runs(_crash_server, tmp_path_factory):
    server, stop = _crash_server.start(), threading.Event()
    runs = {
        name: Run(function, Scene(server.url, model, tmp_path_factory.mktemp("spool")))
        for name, (function, model) in SCENARIOS.items()
    }
    (noise := threading.Thread(target=trickle, args=(server.url, stop))).start()
    for stage in Stage.PREPARING, CLOSING, AT_RISK, DOWN:
        if stage == DOWN:
            server.nodes[0].kill()
            stop.set()
        for run in runs.values():
            run.play(stage)
    server.start()
    noise.join()
    for pool in stop.pools:
        with suppress(Error):
            pool.close()
    yield runs
    for run in runs.values():
        with suppress(Error):
            run.scene.stack.close()


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", SCENARIOS)
def test_across_a_kill(runs, name):
    run = runs[name]
    run.play(RESTARTED)
    if run.error is not None:
        raise run.error
    run.scene.stack.close()
