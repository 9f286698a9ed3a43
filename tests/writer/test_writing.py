import threading
from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

from iotpool import DataError, PartialCast, PoolClosed, RowRecord, SessionPool, WriteError
from iotpool.tsfile import FileLoader
from iotpool.writer import NotDrained
from tests.support.mock_server import wait_for
from tests.support.sites import START, counts, numbered


def test_flush_and_closing_the_pool_leave_nothing_in_the_buffer(site):
    with site.pool() as pool:
        writer = pool.writer(max_delay=60)
        site.write(writer, range(3))
        assert counts(writer) == (0, 0, 0, 3)
        writer.flush()
        assert site.read() == numbered(range(3))
        site.write(writer, range(3, 6))
    assert site.read() == numbered(range(6))
    with pytest.raises(PoolClosed):
        site.write(writer, [6])
    with pytest.raises(PoolClosed):
        pool.writer()
    assert counts(writer) == (6, 0, 0, 0)


def test_rows_leave_after_max_delay_by_themselves(site):
    with site.pool() as pool, pool.writer() as writer:
        site.write(writer, [0])
        wait_for(lambda: writer.stats().stored)
        assert site.read() == {0: 0.0}


def test_the_timer_loses_no_row_of_racing_threads(site):
    with site.pool() as pool, pool.writer(max_delay=0.001) as writer:
        shares = [range(first, 50_000, 4) for first in range(4)]
        threads = [
            threading.Thread(target=site.write, args=(writer, s), kwargs={"devices": 7}) for s in shares
        ]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            counts(writer)
            threads[0].join(0.001)
    assert counts(writer) == (50_000, 0, 0, 0)
    assert site.read() == numbered(range(50_000))


def test_rows_may_differ_in_fields_order_and_repeat_a_time(site):
    rows = [
        (3, {"v": 1}),
        (1, {"v": 2.5, "w": "a"}),
        (3, {"w": "b"}),
        (3, {"v": 4}),
        (1, {"v": None, "w": "c"}),
    ]
    with site.pool() as pool, pool.writer(max_delay=60) as writer:
        for time, fields in rows:
            writer.write(site.target, START + time, fields, {"id": "d0"})
    assert (site.read("v"), site.read("w")) == ({1: 2.5, 3: 4.0}, {1: "c", 3: "b"})
    assert writer.stats().duplicates == 2


def test_every_kind_of_time_and_value(site):
    moment = datetime.fromtimestamp(START / 1000, UTC)
    times = [
        moment,
        np.datetime64(START + 1, "ms"),
        pd.Timestamp(START + 2, unit="ms", tz="Asia/Tokyo"),
        START + 3,
    ]
    values = {"b": True, "i": 2**53 + 1, "f": np.float32(0.5), "s": "é", "x": b"\0", "d": date(2024, 2, 29)}
    with site.pool(zone_id="UTC") as pool, pool.writer() as writer:
        append = writer.appender(site.target, [*values, "t"], {"id": "d0"})
        for time in times:
            append(time, [*values.values(), moment])
    for name, value in (values | {"t": START}).items():
        assert site.read(name) == dict.fromkeys(range(4), value)


def test_declared_types_shape_new_series(site):
    with site.pool() as pool, pool.writer(types={"v": "FLOAT"}) as writer:
        site.write(writer, [0], value=lambda _: 0.1)
    assert site.read() == {0: float(np.float32(0.1))}


def test_a_new_device_is_aligned_as_asked(tree_pool, device):
    with tree_pool.writer(aligned=False) as writer:
        writer.write(f"{device}.a", START, {"v": 1})
    tree_pool.insert_records([(f"{device}.{n}", RowRecord(START, {"v": 1}, aligned=n == "b")) for n in "bc"])
    shown = sorted(row[:2] for row in tree_pool.query(f"SHOW DEVICES {device}.*"))
    assert [str(aligned).lower() for _, aligned in shown] == ["false", "true", "false"]


def test_a_refused_value_sinks_nothing_else(site, caplog):
    site.correct(0, np.int64(0))
    with site.pool() as pool, pool.writer(max_delay=60) as writer:
        for row, value in enumerate([2**53 + 1, 1.5, 7.0, "text", 5], 1):
            writer.write(site.target, START + row, {"v": value, "w": row}, {"id": "d0"})
        writer.write(site.target, START + 5, {"v": "later"}, {"id": "d0"})
        with pytest.raises(WriteError, match="3 rows not stored") as caught:
            writer.flush()
        writer.flush()
    assert [(row.time - START, row.fields["v"], row.columns) for row in caught.value.rows] == [
        (2, 1.5, ("v",)),
        (4, "text", ("v",)),
        (5, "later", ("v",)),
    ]
    assert "INT64" in caught.value.rows[0].reason and "3 rows not stored" in caplog.text
    assert site.read() == {0: 0, 1: 2**53 + 1, 3: 7, 5: 5}
    assert len(site.read("w")) == 5
    assert counts(writer) == (3, 3, 0, 0)


def test_a_field_named_like_a_tag_sinks_no_other_row(table_pool, table):
    table_pool.insert_record(table, RowRecord(START, {"v": 0}, tags={"id": "a", "site": "x"}))
    failed = []
    with table_pool.writer(max_delay=60, on_error=lambda error: failed.extend(error.rows)) as writer:
        writer.write(table, START + 1, {"v": 1}, {"id": "a"})
        writer.write(table, START + 2, {"v": 2, "site": "x"}, {"id": "a"})
    assert [(row.time - START, row.columns) for row in failed] == [(2, ("v", "site"))]
    assert sorted(table_pool.query(f"SELECT v FROM {table}")) == [(0,), (1,)]


def test_one_field_name_has_another_type_in_each_device(tree_pool, device):
    values = {"a": "on", "b": 1.5, "c": 2**53 + 1, "d": True}
    tree_pool.insert_records([(f"{device}.{name}", RowRecord(START, {"v": v})) for name, v in values.items()])
    (row,) = tree_pool.query(f"SELECT a.v, b.v, c.v, d.v FROM {device}")
    assert list(row[1:]) == list(values.values())


def test_insert_records_names_the_pair_whose_value_was_refused(site):
    for device in ("d0", "d1"):
        site.correct(0, np.int64(0), device)
    values = [1, 2, 3, 4.5, 5.5]
    records = [RowRecord(START + 9 - n, {"v": v}, tags={"id": f"d{n % 2}"}) for n, v in enumerate(values)]
    with pytest.raises(PartialCast) as caught:
        site.other.insert_records((site.target, record) for record in records)
    assert (caught.value.column, caught.value.row) == ("v", 3)
    assert site.read() == {0: 0, 9: 1, 8: 2, 7: 3}


def test_a_bad_record_stops_insert_records_before_anything_is_sent(mock, mock_pool):
    pairs = [("root.a.d", RowRecord(time, {"v": 1.0})) for time in (START, START // 1000)]
    with pytest.raises(DataError, match="row 1"):
        mock_pool.insert_records(pairs)
    mock_pool.insert_records(pairs[:1])
    assert [insert.size for insert in mock.inserts] == [1]


def test_queries_run_beside_a_writer_on_one_session(site):
    site.correct(0, 0.0)
    with site.pool(pool_size=1) as pool, pool.writer(max_delay=0) as writer:
        for first in range(0, 2000, 500):
            site.write(writer, range(first, first + 500))
            assert list(pool.query("SHOW VERSION"))
    assert len(site.read()) == 2000


def test_a_writer_starts_before_the_server_is_in_reach(site, proxy):
    proxy.refuse()
    with site.pool(proxy.url, min_size=0) as pool, pool.writer() as writer:
        writer.write(site.target, datetime.fromtimestamp(START / 1000, UTC), {"v": 0.0}, {"id": "d0"})
        site.write(writer, [1])
        writer.write(site.target, START * 1000, {"v": 2.0}, {"id": "d0"})
        with pytest.raises(NotDrained) as late:
            writer.flush(0.1)
        assert late.value.count == 3
        proxy.accept()
        with pytest.raises(WriteError, match="time_unit='us'") as caught:
            writer.flush()
        assert [row.time for row in caught.value.rows] == [START * 1000]
    assert site.read() == numbered(range(2))


@pytest.mark.slow
def test_an_offline_start_suits_a_nanosecond_server(odd_server, device):
    with SessionPool(odd_server.url, min_size=0, zone_id="UTC") as pool:
        with pool.writer(max_delay=60) as writer:
            writer.write(device, np.datetime64(1704067200123456789, "ns"), {"v": 1})
            writer.write(device, 1704067200123456790, {"v": 2})
        rows = list(pool.query(f"SELECT v FROM {device}").rows(ticks=True))
    assert rows == [(1704067200123456789, 1), (1704067200123456790, 2)]


@pytest.mark.parametrize(
    "option",
    [
        {"max_delay": -1},
        {"max_delay": float("nan")},
        {"max_bytes": 0},
        {"on_full": "wait"},
        {"types": {"v": "x"}},
    ],
)
def test_bad_options_are_refused(mock_pool, option):
    with pytest.raises(ValueError):
        mock_pool.writer(**option)


def test_a_backlog_goes_as_files_and_the_last_value_still_wins(site, proxy, tmp_path, monkeypatch):
    uploads, upload = [], FileLoader.upload
    monkeypatch.setattr(FileLoader, "upload", lambda *given: uploads.append(upload(*given)))
    site.correct(0, 0.0)
    rows, names = 150_000, ["v", *"abcdefghi"]
    proxy.refuse()
    with site.pool(proxy.url, min_size=0) as pool, pool.writer(spool=tmp_path) as writer:
        append = writer.appender(site.target, names, {"id": "d0"})
        for row in range(rows):
            append(START + row, [float(row)] * 10)
        for row, value in (7, -7.0), (rows - 1, -1.0), (rows - 2, "text"):
            append(START + row, [value] + [0.0] * 9)
        proxy.accept()
        with pytest.raises(WriteError) as caught:
            writer.flush(120)
        site.write(writer, [rows - 3], value=lambda _: -3.0)
    assert uploads and [(row.time - START, row.columns) for row in caught.value.rows] == [(rows - 2, ("v",))]
    assert site.read() == numbered(range(rows)) | {7: -7.0, rows - 1: -1.0, rows - 3: -3.0}
