"""A stalled proxy stands for a slow server: a test ends only if the loop goes on running meanwhile."""

import asyncio
import functools
import inspect
import threading

import numpy as np
import pandas as pd
import pytest

from iotpool import (
    AsyncSessionPool,
    AuthError,
    DataError,
    PoolClosed,
    PoolTimeout,
    RowRecord,
    ServerError,
    SessionPool,
    Tablet,
)
from tests.support.mock_server import MockServer

ROWS = 30_000


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


async def until(condition):
    while not (await value if inspect.isawaitable(value := condition()) else value):
        await asyncio.sleep(0.005)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def all_free(pool):
    return (await pool.stats()).in_use == 0


async def rows_of(pool, sql):
    return [row async for row in (await pool.query(sql)).rows(ticks=True)]


def test_it_has_the_constructor_and_methods_of_the_blocking_pool():
    assert inspect.signature(AsyncSessionPool) == inspect.signature(SessionPool)
    assert {name for name in dir(SessionPool) if name[0] != "_"} <= set(dir(AsyncSessionPool))
    assert "secret" not in repr(AsyncSessionPool("iotdb://user:secret@localhost"))
    with pytest.raises(TypeError, match="pool_sise"):
        AsyncSessionPool(pool_sise=1)


@on_a_loop
async def test_rows_can_be_awaited_in_the_spool_and_on_the_servers_disk(tmp_path):
    with MockServer() as mock:
        async with AsyncSessionPool(mock.url) as pool, pool.writer(spool=tmp_path, max_delay=60) as writer:
            await writer.write("root.mock.d", 1, {"state": "in the spool"})
            await writer.spooled()
            assert any(b"in the spool" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
            await pool.checkpoint()
            assert mock.inserts and mock.statements[-1].startswith("FLUSH")


@on_a_loop
async def test_every_write_and_every_read(iotdb_server, table_pool, table):
    async with AsyncSessionPool(iotdb_server.url, database="test") as pool:
        await pool.insert_record(table, RowRecord(0, {"v": 0}))
        await pool.insert_records((table, RowRecord(time, {"v": time})) for time in (1, 2))
        await pool.insert_tablet(Tablet(table, range(3, 4), {"v": np.ma.array([3])}))
        await pool.insert_tablets([Tablet(table, [4], {"v": pd.Series([4])})])
        reports = []
        report = await pool.write_frame(pd.DataFrame({"time": [5], "v": [5]}), table, progress=reports.append)
        await pool.execute(f"insert into {table}(time, v) values (?, ?)", [6, 6])
        sql = f"select v from {table} order by time"
        assert (report.rows, reports[-1].rows) == (1, 1)
        assert [v async for (v,) in await pool.query(sql)] == list(range(7))
        assert (await (await pool.query(sql)).to_pandas())["v"].tolist() == list(range(7))
        assert sum([batch.num_rows async for batch in (await pool.query(sql)).batches()]) == 7
        async with await pool.query(sql) as result:
            assert (result.columns, (await result.to_arrow()).num_rows) == (["v"], 7)
        with pytest.raises(ServerError):
            await pool.execute("selekt")
        assert pool.is_active
    await pool.close()
    with pytest.raises(PoolClosed):
        await pool.execute("show version")
    await until(lambda: not any(thread.name.startswith("iotpool-aio") for thread in threading.enumerate()))


@on_a_loop
async def test_a_wrong_password_fails_on_opening(iotdb_server):
    with pytest.raises(AuthError):
        await AsyncSessionPool(iotdb_server.url, password="wrong")


@on_a_loop
async def test_a_cancelled_opening_leaves_no_connection(proxy):
    stalled = proxy.replies.stall_after(0)
    opening = asyncio.create_task(AsyncSessionPool(proxy.url, discover=False).open())
    await until(stalled.is_set)
    await cancel(opening)
    proxy.resume()
    await until(lambda: proxy.accepted >= 4 and proxy.open_connections == 0)


async def use_a_session(pool, device):
    async with pool.session() as session:
        await session.execute("show version")


CALLS = {
    "record": lambda pool, device: pool.insert_record(device, RowRecord(1, {"v": 1})),
    "tablet": lambda pool, device: pool.insert_tablet(Tablet(device, [1], {"v": [1]})),
    "execute": lambda pool, device: pool.execute("show version"),
    "query": lambda pool, device: pool.query(f"select v from {device}"),
    "session": use_a_session,
}


@pytest.mark.parametrize("call", CALLS)
@on_a_loop
async def test_cancelling_in_mid_call_or_in_the_queue_loses_no_session(proxy, device, call):
    async with AsyncSessionPool(proxy.url, pool_size=1, fetch_size=1, discover=False) as pool:
        await pool.insert_tablet(Tablet(device, np.arange(ROWS), {"v": np.arange(ROWS)}))
        stalled = proxy.replies.stall_after(0)
        tasks = [asyncio.create_task(CALLS[call](pool, device)) for _ in range(40)]
        await until(stalled.is_set)
        for task in tasks:
            await cancel(task)
        proxy.resume()
        assert await rows_of(pool, f"select count(v) from {device}") == [(ROWS,)]
        await until(lambda: all_free(pool))
        stats = await pool.stats()
        assert (stats.discarded, stats.forgotten) == (0, 0)


@on_a_loop
async def test_a_cancelled_read_closes_its_result(proxy, device):
    async with AsyncSessionPool(proxy.url, pool_size=1, fetch_size=1, discover=False) as pool:
        await pool.insert_tablet(Tablet(device, np.arange(ROWS), {"v": np.arange(ROWS)}))
        result = await pool.query(f"select v from {device}")
        stalled = proxy.replies.stall_after(0)
        reading = asyncio.create_task(result.to_arrow())
        await until(stalled.is_set)
        await cancel(reading)
        proxy.resume()
        await until(lambda: all_free(pool))
        async for _ in await pool.query(f"select v from {device}"):
            break
        await until(lambda: all_free(pool))


@on_a_loop
async def test_data_that_changes_after_a_cancellation_is_not_stored(iotdb_server, device):
    values, fields = np.array([1.5]), {"w": 1.5}
    async with AsyncSessionPool(iotdb_server.url, pool_size=1) as pool:
        async with pool.session():
            tasks = [asyncio.create_task(pool.insert_tablet(Tablet(device, [1], {"v": values})))]
            await until(lambda: waiting(pool))
            tasks.append(asyncio.create_task(pool.insert_record(device, RowRecord(1, fields))))
            await asyncio.sleep(0)
            for task in tasks:
                await cancel(task)
            values[0] = fields["w"] = -1.0
        await until(lambda: rows_of(pool, f"select v from {device}"))
        assert {cell for row in await rows_of(pool, f"select * from {device}") for cell in row[1:]} == {1.5}


async def waiting(pool):
    return (await pool.stats()).waiting


@on_a_loop
async def test_a_cancelled_frame_stops_before_the_task_ends(iotdb_server, device):
    rows, first_answer, cancelled = 4_000_000, threading.Event(), threading.Event()
    frame = pd.DataFrame({"time": np.arange(rows), "v": np.ones(rows)})

    def hold(report):
        first_answer.set()
        cancelled.wait(60)

    async with AsyncSessionPool(iotdb_server.url, pool_size=1) as pool:
        writing = asyncio.create_task(pool.write_frame(frame, device, method="tablets", progress=hold))
        await until(first_answer.is_set)
        writing.cancel()
        await asyncio.sleep(0.01)
        assert not writing.done()
        cancelled.set()
        await cancel(writing)
        [(stored,)] = await rows_of(pool, f"select count(v) from {device}")
        assert 0 < stored < rows


@on_a_loop
async def test_many_streaming_queries_on_one_session_neither_deadlock_nor_breed_threads(iotdb_server, device):
    async def total(pool):
        batches = (await pool.query(f"select v from {device}")).batches()
        return sum([batch.num_rows async for batch in batches]), threading.active_count()

    before = threading.active_count()
    async with AsyncSessionPool(iotdb_server.url, pool_size=1, fetch_size=1) as pool:
        await pool.insert_tablet(Tablet(device, np.arange(ROWS), {"v": np.arange(ROWS)}))
        counts, threads = zip(*await asyncio.gather(*(total(pool) for _ in range(100))), strict=True)
    assert set(counts) == {ROWS}
    assert max(threads) < before + 50


@on_a_loop
async def test_tasks_beyond_the_threads_time_out_too(iotdb_server):
    async with AsyncSessionPool(iotdb_server.url, pool_size=1, wait_timeout=0.1) as pool, pool.session():
        errors = await asyncio.gather(
            *(pool.execute("show version") for _ in range(500)), return_exceptions=True
        )
        assert {type(error) for error in errors} == {PoolTimeout}
        assert (await pool.stats()).timeouts < 500


@on_a_loop
async def test_a_session_keeps_its_state_and_ends_with_its_block(iotdb_server, table_pool):
    async with AsyncSessionPool(iotdb_server.url, database="test", pool_size=1) as pool:
        async with pool.session() as session:
            await session.execute("use information_schema")
            assert ("test",) in await rows_of(session, "select database from databases")
        with pytest.raises(PoolClosed):
            await session.execute("show version")
        assert await rows_of(pool, "show current_database") == [("test",)]


@on_a_loop
async def test_concurrent_records_share_requests_and_each_gets_its_verdict(proxy, device):
    async with AsyncSessionPool(proxy.url, pool_size=1, discover=False) as pool:
        await pool.insert_record(device, RowRecord(0, {"v": 0}))
        leases = (await pool.stats()).leases
        calls = (
            pool.insert_record(device, RowRecord(n, {"v": "bad" if n == 77 else n})) for n in range(1000)
        )
        verdicts = await asyncio.gather(*calls, return_exceptions=True)
        assert (await pool.stats()).leases - leases < 500
        assert [n for n, verdict in enumerate(verdicts) if verdict is not None] == [77]
        assert isinstance(verdicts[77], DataError)
        assert await rows_of(pool, f"select count(v) from {device}") == [(999,)]


@on_a_loop
async def test_a_full_writer_makes_its_tasks_wait_and_not_the_loop(proxy, device):
    async def produce(writer, start):
        append = await writer.appender(device, ["v"])
        for time in range(start, start + ROWS // 2, 2):
            await writer.write(device, time, {"v": 1.0})
            await append(time + 1, [1.0])

    async with AsyncSessionPool(proxy.url, discover=False) as pool:
        async with pool.writer(max_bytes=1 << 16) as writer:
            await writer.write(device, -1, {"v": 1.0})
            await writer.flush()
            stalled = proxy.replies.stall_after(0)
            producers = asyncio.gather(produce(writer, 0), produce(writer, ROWS // 2))
            await until(stalled.is_set)
            await asyncio.sleep(0.1)
            assert (await writer.stats()).accepted < ROWS
            proxy.resume()
            await producers
        assert (await writer.stats()).stored == ROWS + 1
        assert await rows_of(pool, f"select count(v) from {device}") == [(ROWS + 1,)]


@on_a_loop
async def test_a_cancelled_collector_still_drains_its_writer(iotdb_server, device):
    written = asyncio.Event()

    async def collect(pool):
        async with pool.writer(max_delay=60) as writer:
            await writer.write(device, 1, {"v": 1.0})
            written.set()
            await asyncio.Event().wait()

    async with AsyncSessionPool(iotdb_server.url) as pool:
        collector = asyncio.create_task(collect(pool))
        await written.wait()
        await cancel(collector)
        assert await rows_of(pool, f"select v from {device}") == [(1, 1.0)]
