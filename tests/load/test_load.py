"""The load engine, fed with batches: rejects, counts, and duplicates that lie far apart."""

import time
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

from iotpool import DataError, Error, Tablet
from iotpool.data.batch import Column
from iotpool.data.origin import Origin
from iotpool.data.pivot import pivot
from iotpool.data.types import DataType
from iotpool.load import Load
from tests.support.frames import stored_cells


@dataclass(frozen=True)
class File:
    name: str

    def place(self, row):
        return f"{self.name}, line {row + 1}"


class Feed(Load):
    """Makes the batches, and keeps the rejects as (file, row, column)."""

    def __init__(self, place, pool=None, *, rereads=False, takes_rejects=True, **options):
        self.client, self.target, self.rereads = (pool or place.pool).client, place.target, rereads
        self.rejects, self.reasons, self.made_again = [], [], 0
        super().__init__(self.client, on_reject=self.reject if takes_rejects else None, **options)

    def reject(self, file, rows, column, reason):
        self.rejects += [(file.name, row, column) for row in rows.tolist()]
        self.reasons.append(reason)

    def batch(self, name, times, columns, **options):
        return self.client.to_batch(Tablet(self.target, times, columns, **options)).replace(
            source=Origin(File(name))
        )

    def feed(self, name, times, tags=None, attributes=None, **columns):
        columns = {key: np.array(values, float) for key, values in columns.items()}
        self.feed_made(
            lambda: [self.batch(name, times, columns, tags=tags, attributes=attributes)], len(times)
        )

    def feed_made(self, make, rows):
        def again():
            self.made_again += 1
            return make()

        self.add(make(), rows=rows, again=again if self.rereads else None)


either_way = pytest.mark.parametrize("rereads", [True, False], ids=["read again", "asked of the server"])


def test_blocks_of_one_window_are_refused_before_any_is_sent(place):
    with (
        pytest.raises(DataError, match=r"2.0 \(a, line 2\) and 2.5 \(b, line 2\)") as caught,
        Feed(place) as load,
    ):
        load.feed("a", [1, 2, 3], v=[1, 2, 3])
        load.feed("b", [3, 2], v=[3, 2.5], w=[0, 0])
    assert (caught.value.source, caught.value.row, load.rejects) == (File("b"), 1, [])
    assert not stored_cells(place)


@either_way
def test_a_conflict_is_found_many_windows_after_its_twin(place, rereads):
    load = Feed(place, rereads=rereads, takes_rejects=False, window_bytes=1)
    with pytest.raises(DataError, match=r"7.0 \(0, line 8\) and -1.0 \(late, line 2\)") as caught, load:
        for start in range(0, 10_000, 2000):
            load.feed(str(start), np.arange(start, start + 2000), v=np.arange(start, start + 2000))
        assert not load.made_again
        load.feed("late", [3000, 7], v=[3000, -1])
    assert "10,000 rows and 10,000 points are known to be stored" in str(caught.value)
    assert place.read("v", where="where time = 7") == [(7, 7)]


@either_way
def test_what_the_server_held_before_is_overwritten_and_no_conflict(place, rereads):
    place.create(v="FLOAT", w="DOUBLE")
    place.pool.insert_tablet(Tablet(place.target, [1, 5], {"v": [-1.0, -1.0], "w": [-1.0, -1.0]}))
    with Feed(place, rereads=rereads, window_bytes=1) as load:
        load.feed("a", [1, 9], v=[0.1, 9], w=[None, 9])
        for filler in (20, 21):
            load.feed("b", [filler], v=[0], w=[0])
        load.feed("c", [1, 5], v=[0.1, 5], w=[1, 5])
    assert (load.rejects, load.report.rows, load.report.points) == ([], 6, 10)
    assert place.read("w")[:3] == [(1, 1), (5, 5), (9, 9)]


@either_way
@pytest.mark.parametrize("duplicates", ["error", "last"])
@pytest.mark.parametrize("window_bytes", [1, 4000])
def test_random_blocks_end_as_a_dict_says(place, rereads, duplicates, window_bytes):
    random, expected, conflicts = np.random.default_rng(window_bytes), {}, []
    with Feed(place, rereads=rereads, duplicates=duplicates, window_bytes=window_bytes) as load:
        load.feed("first", [99], {"site": "a"}, v=[0], w=[0])
        load.checkpoint()
        for block in map(str, range(10)):
            times, sites = random.integers(0, 25, 20), random.choice(["a", "b"], 20).tolist()
            values, names = random.choice([1, 2, np.nan], (2, 20)), random.integers(0, 2, 20).astype(np.int32)
            if int(block) % 3:
                cells = [
                    (row, name, values[index, row], name)
                    for row in range(20)
                    for index, name in enumerate("vw")
                ]
                load.feed(block, times, {"site": sites}, v=values[0], w=values[1])
            else:
                cells = [(row, "vw"[names[row]], values[0, row], "value") for row in range(20)]
                readings = load.batch(block, times, {}, tags={"site": sites})
                batches = pivot(readings, ["v", "w"], names, Column(DataType.DOUBLE, values[0]))
                load.feed_made(batches.copy, 20)
            for row, name, value, label in cells:
                point = (sites[row],), times[row], name
                if not np.isnan(value) and expected.setdefault(point, value) != value:
                    conflicts.append((block, row, label))
                    if duplicates == "last":
                        expected[point] = value
    assert stored_cells(place, ["site"]) == expected | {(("a",), 99, name): 0 for name in "vw"}
    assert load.report.points == len(expected) + 2
    if duplicates == "last":
        assert (load.report.duplicates, load.rejects) == (len(conflicts), [])
    else:
        assert sorted(load.rejects) == sorted(conflicts)
    assert len(conflicts) > 40 and load.made_again <= 2 * 11


@either_way
def test_memory_does_not_grow_with_the_rows(place, rereads):
    held, sites = [], np.arange(20_000) % 50
    tracemalloc.start()
    try:
        with Feed(place, rereads=rereads, window_bytes=1, dry_run=True, method="tablets") as load:
            for block in range(12):  # Each reaches into all before it.

                def make(block=block):
                    times = np.arange(20_000) * 12 + block
                    return [load.batch("a", times, {"v": times}, tags={"site": sites})]

                load.feed_made(make, 20_000)
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[3] < 20_000 * 8


@pytest.mark.parametrize("place", ["table"], indirect=True)
def test_a_user_who_may_not_read_is_told_of_a_twin_that_cannot_be_compared(place, user):
    place.create(v="DOUBLE")
    place.pool.execute(f"GRANT INSERT ON test.{place.target} TO USER {user['username']}")
    with place.other_pool(**user) as pool, Feed(place, pool, window_bytes=1) as load:
        for name, moment in zip("abcd", [1, 2, 3, 1], strict=True):
            load.feed(name, [moment], v=[ord(name)])
    assert load.rejects == [("d", 0, "v")] and "may not read" in load.reasons[0]
    assert place.read("v")[0] == (1, ord("a"))


def test_a_device_that_repeats_its_last_reading_has_few_blocks_read_again(place):
    with Feed(place, rereads=True, window_bytes=1, dry_run=True) as load:
        for block in range(1, 50):
            load.feed(str(block), [0, block], {"site": ["dead", "live"]}, v=[7, block])
    assert (load.report.points, load.rejects) == (50, [])
    assert load.made_again <= 2


def test_rejected_cells_leave_their_neighbours_stored(place):
    place.create(v="INT32", w="INT64")
    with Feed(place) as load:
        load.feed("a", [1, 2], v=[1, 2.5], w=[1, 2])
        load.feed("b", [4, 3], v=[4.5, 3], w=[None, 3])
        load.checkpoint()
        load.feed("c", [3], v=[9], w=[3])
    assert load.rejects == [("a", 1, "v"), ("b", 0, "v"), ("c", 0, "v")]
    assert not any("2.5" in reason or "4.5" in reason for reason in load.reasons)
    assert place.read("v", "w") == [(1, 1, 1), (2, None, 2), (3, 3, 3)]
    assert (load.report.rows, load.report.points) == (4, 5)


@pytest.mark.parametrize("method", ["tablets", "tsfile"])
def test_rows_that_lose_every_cell_are_neither_stored_nor_counted(place, method):
    place.create(v="INT32")
    with Feed(place, method=method) as load:
        load.feed("a", [4, 3, 2, 1], v=[4, 0.5, 2, 0.5])
        load.checkpoint()
        load.feed("b", [5, 6], v=[0.5, 0.5])
    assert place.read("v") == [(2, 2), (4, 4)]
    assert (load.report.rows, load.report.points, len(load.rejects)) == (2, 2, 4)


@pytest.mark.parametrize("place", ["table"], indirect=True)
def test_expired_rows_are_rejected_and_the_live_ones_stored(place):
    place.pool.execute(f"CREATE TABLE {place.target} (v INT64 FIELD) WITH (TTL = 3600000)")
    with Feed(place) as load:
        load.feed("a", [1, int(time.time() * 1000), 2], v=[1, 1, 1])
    assert (sorted(load.rejects), load.report.rows) == ([("a", 0, "v"), ("a", 2, "v")], 1)
    assert len(place.read("v")) == 1


@pytest.mark.parametrize("place", ["table"], indirect=True)
def test_attributes_that_no_field_can_carry_are_refused(place):
    with pytest.raises(DataError, match="attributes need"), Feed(place) as load:
        load.add([load.batch("a", [1], {"v": [None]}, attributes={"model": "m"})], rows=1)


@pytest.mark.parametrize("method", ["tablets", "auto"])
def test_a_series_that_a_rival_makes_meanwhile_changes_no_value_untold(place, monkeypatch, method):
    pool = place.other_pool()
    load = Feed(place, pool, method=method)
    send = load._write.send

    def after_a_rival(prepared):
        with place.other_pool() as other:
            place.create(other, v="STRING")
        send(prepared)

    monkeypatch.setattr(load._write, "send", after_a_rival)
    if method == "tablets":  # The server casts an insert, but refuses a file.
        with pytest.raises(Error, match="STRING, so the server may have cast"), pool, load:
            load.feed("a", np.arange(1000), v=np.arange(1000))
        return
    with pool, load:
        load.feed("a", np.arange(200_000), v=np.arange(200_000))
    assert (load.report.rows, load.report.points, len(load.rejects)) == (0, 0, 200_000)
    assert not stored_cells(place)
