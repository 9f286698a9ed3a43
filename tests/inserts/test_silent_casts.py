"""A cast that the server makes without a word is found, and told."""

import time

import pyarrow as pa
import pytest

from iotpool import PartialCast, RowRecord, Tablet, WriteError
from iotpool.schema import cache, silent_casts


def lose_the_race(monkeypatch, create):
    """Has ``create`` run just after the pool has looked for its series."""
    store, rivals = cache.SchemaCache._store, [create]

    def store_and_let_a_rival_create(*args):
        entries = store(*args)
        if rivals:
            rivals.pop()()
        return entries

    monkeypatch.setattr(cache.SchemaCache, "_store", store_and_let_a_rival_create)


def make_anew(place, kind):
    with place.other_pool(durable=False) as other:
        place.drop(other)
        place.create(other, v=kind)


@pytest.mark.parametrize(("value", "kind"), [(1.5, "TEXT"), (2**53 + 1, "DOUBLE"), ("text", "BLOB")])
def test_the_loser_of_a_race_is_told_by_the_same_call(place, monkeypatch, value, kind):
    with place.other_pool() as other:
        lose_the_race(monkeypatch, lambda: place.create(other, v=kind))
        with pytest.raises(PartialCast, match=f"made it {kind}.* times 2 to 2") as caught:
            place.pool.insert_record(place.target, RowRecord(2, {"v": value, "w": 2.0}))
    assert list(caught.value.failures) == [f"{place.target}.v"]


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_race_over_one_of_many_devices_is_told(tree_pool, device, monkeypatch, as_frame):
    lose_the_race(monkeypatch, lambda: tree_pool.execute(f"CREATE ALIGNED TIMESERIES {device}.d70(v TEXT)"))
    names, values = [f"d{number}" for number in range(100)], [1.5] * 100
    with pytest.raises(PartialCast) as caught:
        if as_frame:
            tree_pool.write_frame(pa.table({"time": [1] * 100, "k": names, "v": values}), device, tags="k")
        else:
            tree_pool.insert_tablet(Tablet(device, [1] * 100, {"v": values}, tags={"k": names}))
    assert list(caught.value.failures) == [f"{device}.d70.v"]


@pytest.mark.parametrize("moment", ["checkpoint", "close", "next lookup"])
def test_a_series_made_anew_is_told(place, monkeypatch, moment):
    with place.other_pool() as pool:
        pool.insert_record(place.target, RowRecord(1, {"v": 0.5}))
        make_anew(place, "TEXT")
        pool.insert_record(place.target, RowRecord(2, {"v": 1.5}))
        with pytest.raises(PartialCast if moment == "next lookup" else WriteError, match="made it TEXT"):
            if moment == "next lookup":
                monkeypatch.setattr(silent_casts, "monotonic", lambda: time.monotonic() + 3600)
                pool.insert_record(place.target, RowRecord(3, {"w": 2.5}))
            else:
                getattr(pool, moment)()


def test_a_writer_tells_it_too(place):
    with place.other_pool() as pool, pool.writer() as writer:
        writer.write(place.target, 1, {"v": 0.5})
        writer.flush()
        make_anew(place, "TEXT")
        writer.write(place.target, 2, {"v": 1.5})
        with pytest.raises(WriteError, match="made it TEXT"):
            writer.close()


def test_changes_that_cast_nothing_of_ours_raise_no_alarm(place):
    alter = f"TABLE {place.target} ALTER COLUMN v" if place.is_table else f"TIMESERIES {place.target}.v"
    place.create(v="INT64")
    with place.other_pool() as pool:
        pool.insert_record(place.target, RowRecord(1, {"v": 1}))
        place.pool.execute(f"ALTER {alter} SET DATA TYPE DOUBLE")
        pool.checkpoint()
        pool.insert_record(place.target, RowRecord(2, {"v": 1.5}))
        pool.execute(f"ALTER {alter} SET DATA TYPE TEXT")
        pool.checkpoint()
        assert place.read("v")[1] == (2, "1.5")
        pool.insert_record(place.target, RowRecord(3, {"v": "text"}))
        make_anew(place, "BLOB")
