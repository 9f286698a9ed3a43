"""Files that are cut off, loads that are stopped, and how many files and queries a load takes."""

import threading

import numpy as np
import pytest

from iotpool import OutcomeUnknown, RowRecord, ServerError, SessionPool
from iotpool.protocol.connection import Connection
from iotpool.tsfile import upload as transfer
from iotpool.tsfile.upload import Transfer
from tests.support.bulk import START, WEEK, readings
from tests.support.mock_server import wait_for

FRAME = readings(24_000, v=np.random.default_rng(0).random(24_000))
ROWS = list(zip(*FRAME.to_pydict().values(), strict=True))


@pytest.fixture
def far_pool(place, proxy):
    with SessionPool(proxy.url, database=place.database, pool_size=1, discover=False) as pool:
        yield pool


def transfers_end():
    wait_for(lambda: not any("tsfile" in thread.name for thread in threading.enumerate()))


@pytest.mark.parametrize("way", ["requests", "replies"])
def test_a_file_that_is_cut_off_is_sent_again(place, proxy, far_pool, loads, way):
    cuts = []
    after = 5000 if way == "requests" else 60  # within the data, or within an answer
    loads.before = lambda number: number == 1 and cuts.append(getattr(proxy, way).cut_after(after))
    report = far_pool.write_frame(FRAME, place.target, method="tsfile")
    assert cuts[0].is_set() and loads.files == [loads.files[0]] * 2
    assert (report.points, report.durable) == (len(FRAME), True)
    assert place.read("v") == ROWS


def test_two_files_in_flight_to_existing_series_survive_a_cut(place, proxy, far_pool, small_files, loads):
    place.create(v="DOUBLE")
    loads.before = lambda number: number == 4 and proxy.cut()
    assert far_pool.write_frame(FRAME, place.target, method="tsfile").points == len(FRAME)
    assert place.read("v") == ROWS


def test_a_server_that_stays_away_leaves_a_true_count(place, proxy, small_files, loads):
    loads.before = lambda number: number == 3 and (proxy.refuse(), proxy.cut())
    options = {"discover": False, "retry_timeout": 0.3, "wait_timeout": 1}
    with (
        SessionPool(proxy.url, database=place.database, **options) as pool,
        pytest.raises(OutcomeUnknown) as raised,
    ):
        pool.write_frame(FRAME, place.target, method="tsfile")
    stored = place.read("v")
    assert raised.value.report.points <= len(stored) < len(ROWS)
    assert set(stored) <= set(ROWS)
    transfers_end()


def test_ctrl_c_stops_a_load_and_frees_its_connection(place, proxy, far_pool, small_files):
    def interrupt(report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        far_pool.write_frame(FRAME, place.target, method="tsfile", progress=interrupt)
    transfers_end()
    wait_for(lambda: proxy.open_connections == 1)
    assert 0 < len(place.read("v")) < len(ROWS)


@pytest.mark.parametrize("files", [1, 3])
def test_a_load_that_is_stopped_counts_every_file_and_can_be_overwritten(place, small_files, files):
    reports = []

    def stop(report):
        reports.append(report)
        if len(reports) == files:
            place.pool.insert_record(place.target, RowRecord(START - 1, {"w": 0.0}))  # a late row
            raise InterruptedError

    place.pool.write_frame(readings(1, start=START + 10**6, v=[0.0], w=[0.0]), place.target, durable=True)
    with pytest.raises(InterruptedError) as raised:
        place.pool.write_frame(FRAME, place.target, method="tsfile", progress=stop)
    transfers_end()
    assert raised.value.report.points == len(place.read("v", where=f"where time >= {START}")) - 1
    place.pool.insert_record(place.target, RowRecord(START, {"v": -1.0}))
    assert place.read("v", where=f"where time = {START}") == [(START, -1.0)]


def test_a_borrowed_session_can_load(place):
    with place.pool.session() as session:
        assert session.write_frame(FRAME, place.target, method="tsfile").method == "tsfile"
    assert place.read("v") == ROWS


def test_thin_partitions_share_a_file_up_to_ten(place, loads):
    frame = readings(50, start=START - 9 * WEEK - 1, step=WEEK // 2)
    place.pool.write_frame(frame, place.target, method="tsfile")
    assert len(loads.sizes) == 3
    assert place.read("v") == list(zip(*frame.to_pydict().values(), strict=True))


def test_a_thousand_small_frames_take_one_file_and_a_few_statements(place, loads, monkeypatch):
    statements, execute = [], Connection.execute

    def noted(self, sql, **options):
        statements.append(sql)
        return execute(self, sql, **options)

    monkeypatch.setattr(Connection, "execute", noted)
    frames = [FRAME.slice(6 * n, 6).rename_columns(["time", "vw"[n % 2]]) for n in range(1000)]
    place.pool.write_frame(frames, place.target, method="tsfile")
    assert len(loads.sizes) == 1 and len(statements) < 100
    assert [(time, v if w is None else w) for time, v, w in place.read("v", "w")] == ROWS[:6000]


@pytest.mark.slow
def test_over_tls(tls_server, device):
    with SessionPool(tls_server.url, ssl=tls_server.ca_file) as pool:
        pool.write_frame(FRAME, device, method="tsfile")
        assert list(pool.query(f"select v from {device}").rows(ticks=True)) == ROWS


def test_a_file_that_lacks_a_piece_is_not_loaded(place, monkeypatch):
    requests = Transfer._requests

    def without_the_second(*arguments):
        return (request for number, request in enumerate(requests(*arguments)) if number != 1)

    monkeypatch.setattr(transfer, "_PIECE_BYTES", 10_000)
    monkeypatch.setattr(Transfer, "_requests", without_the_second)
    place.create(v="DOUBLE")
    with pytest.raises(ServerError, match="refused a file"):
        place.pool.write_frame(FRAME, place.target, method="tsfile")
    assert place.read("v") == []
