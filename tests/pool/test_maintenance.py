import gc
import itertools
import logging
import threading
import time

import pytest

from iotpool.errors import AuthError, PoolTimeout
from iotpool.pool import Pool
from tests.support.pools import eventually, in_thread


def is_healthy(resource):
    return resource.is_healthy


def test_the_constructor_opens_min_size_in_parallel():
    together = threading.Barrier(4, timeout=20)
    with Pool(together.wait, min_size=4) as pool:
        assert pool.stats().idle == 4


def test_a_constructor_that_fails_leaves_nothing_open(factory):
    calls = itertools.count()

    def create():
        if next(calls) == 2:
            raise OSError("refused")
        return factory.create()

    with pytest.raises(OSError, match="refused"):
        Pool(create, close=factory.close, min_size=4)
    eventually(lambda: len(factory.made) >= 3 and not factory.open)


def test_without_fail_fast_it_starts_offline_and_fills_later(make_pool, factory):
    factory.error = OSError("refused")
    pool = make_pool(min_size=2, fail_fast=False, reconnect_interval=0.02)
    eventually(lambda: not pool.is_active)
    factory.error = None
    eventually(lambda: pool.stats().idle == 2)
    assert pool.is_active and pool.last_error is None


def test_failed_connects_and_logins_cost_no_capacity(make_pool, factory):
    pool = make_pool(max_size=1)
    factory.error = OSError("refused")
    assert pool.try_lease() is None
    eventually(lambda: pool.last_error)
    for _ in range(5):
        with pytest.raises(PoolTimeout, match=r"^the server is down .*: refused") as caught:
            pool.lease(0.02)
        assert caught.value.__cause__ is factory.error
        assert pool.stats().in_use == 0
    factory.error = AuthError("wrong password", code=801)
    for _ in range(5):
        with pytest.raises(AuthError) as caught:
            pool.lease(200)
        assert (caught.value.code, pool.stats().in_use) == (801, 0)
    factory.error = None
    assert pool.lease().value.is_open


def test_retries_back_off_and_a_new_borrower_cuts_the_wait_short(make_pool, factory):
    factory.error = OSError("refused")
    pool = make_pool(min_size=1, fail_fast=False, reconnect_interval=600)
    eventually(lambda: pool.stats().connect_errors == 5)
    assert factory.attempts[4] - factory.attempts[3] >= 0.3
    pool._maintenance._failures = 30  # as after a long outage
    factory.error = None
    assert pool.lease(20).value.is_open


def test_an_outage_gets_one_probe_at_a_time(make_pool, factory):
    factory.error = OSError("refused")
    pool = make_pool(max_size=8)
    pool.try_lease()
    eventually(lambda: pool.last_error)
    factory.gate.clear()
    waiters = [in_thread(pool.lease) for _ in range(8)]
    eventually(lambda: pool.stats().waiting == 8)
    time.sleep(0.15)
    assert len(factory.attempts) - pool.stats().connect_errors <= 1
    factory.error = None
    factory.gate.set()
    assert len({waiter.result(20).value for waiter in waiters}) == 8


def test_resources_that_are_born_broken_cause_no_storm(make_pool, factory):
    pool = make_pool(check=lambda _: False, check_after=0)
    start = time.monotonic()
    with pytest.raises(PoolTimeout):
        pool.lease(0.3)
    assert len(factory.made) <= 4 + (time.monotonic() - start) / 0.02


def test_the_error_of_a_check_is_logged_and_kept(make_pool, caplog):
    pool = make_pool(check=lambda resource: resource.is_helthy, check_after=0)
    eventually(lambda: pool.try_lease() is None and "is_helthy" in str(pool.last_error))
    assert "the check raised AttributeError" in caplog.text


def test_an_exception_does_not_end_maintenance(make_pool, factory):
    class BrokenHandler(logging.Handler):
        def emit(self, record):
            raise OSError("the log's disk is full")

    pool, handler = make_pool(max_size=1), BrokenHandler()
    logging.getLogger("iotpool.pool").addHandler(handler)
    try:
        pool.lease()  # Dropping a lease is logged.
        with pool.lease(5) as resource:
            assert factory.open == [resource]
    finally:
        logging.getLogger("iotpool.pool").removeHandler(handler)


def test_a_pool_works_on_at_the_limit_of_threads(make_pool, factory, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    counts = []
    pool = make_pool(max_size=1, on_count_change=lambda _, count: counts.append(count))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    pool.lease(5).discard()
    with pool.lease(5) as resource:
        assert factory.open == [resource]
    eventually(lambda: counts[-1:] == [1])
    with pytest.raises(RuntimeError, match="new thread"):
        make_pool()


def test_a_dead_idle_resource_is_replaced_without_a_borrower(make_pool, factory):
    make_pool(min_size=2, check=is_healthy, check_after=0, reconnect_interval=0.02)
    factory.made[0].is_healthy = False
    eventually(lambda: factory.open == factory.made[1:] and len(factory.made) == 3)


@pytest.mark.parametrize(("min_size", "under_load"), [(0, False), (2, False), (1, True)])
def test_it_shrinks_to_min_size_also_under_light_load(make_pool, factory, min_size, under_load):
    pool = make_pool(min_size=min_size, max_size=5, max_idle=0.1)
    for lease in [pool.lease() for _ in range(5)]:
        lease.release()

    def has_shrunk():
        if under_load:
            pool.lease().release()
        return len(factory.open) == min_size

    eventually(has_shrunk)
    time.sleep(0.15)
    assert pool.stats().size == min_size
    assert len(factory.made) == 5  # It shrank by closing, and never went below min_size to grow again.


def test_nothing_is_evicted_before_max_idle(make_pool, factory):
    pool = make_pool(max_idle=0.4)
    with pool.lease():
        time.sleep(0.15)
        start = time.monotonic()
    eventually(lambda: not factory.open)
    assert time.monotonic() - start >= 0.4


def test_old_resources_retire_but_never_under_a_borrower(make_pool, factory):
    pool = make_pool(min_size=2, max_lifetime=0.05)
    with pool.lease() as resource:
        eventually(lambda: len(factory.made) >= 5)
        assert resource.is_open
    eventually(lambda: not resource.is_open)


def test_a_hanging_close_holds_up_neither_its_caller_nor_the_next(make_pool, factory):
    may_close = threading.Event()
    pool = make_pool(max_size=1, close=lambda _: may_close.wait())
    pool.lease().discard()
    with pool.lease(20) as resource:
        assert resource is factory.made[1]
    may_close.set()


def test_a_replacement_waits_for_the_old_resource_to_close(make_pool, factory):
    pool = make_pool(max_size=1, close=lambda resource: (time.sleep(0.01), factory.close(resource)))
    for _ in range(5):
        pool.lease().discard()
    assert factory.most_open == 1


def test_a_close_that_raises_does_no_harm(make_pool):
    pool = make_pool(max_size=1, close=lambda _: 1 / 0)
    pool.lease().discard()
    with pool.lease():
        pool.close()
    assert pool.stats().size == 0


def test_resize_serves_waiters_and_lets_leases_finish(make_pool, factory):
    pool = make_pool(min_size=1, max_size=1)
    first = pool.lease()
    waiter = in_thread(pool.lease)
    eventually(lambda: pool.stats().waiting)
    pool.resize(min_size=4)
    second = waiter.result(20)
    eventually(lambda: pool.stats().size == 4)
    pool.resize(max_size=1)
    assert pool.stats().size == 2
    assert first.value.is_open and second.value.is_open
    first.release()
    second.release()
    eventually(lambda: len(factory.open) == pool.stats().size == 1)
    assert len(factory.made) == 4
    with pytest.raises(ValueError, match="min_size"):
        pool.resize(3, 2)


def test_disconnect_lasts_until_reconnect(make_pool, factory):
    pool = make_pool(min_size=2, reconnect_interval=0.01)
    with pool.lease() as resource:
        pool.disconnect()
        assert factory.open == [resource]
    assert not pool.is_active
    with pytest.raises(PoolTimeout, match="disconnected"):
        pool.lease(0.05)
    waiter = in_thread(pool.lease)
    pool.reconnect()
    assert pool.is_active and pool.stats().size >= 2
    assert waiter.result(20).value in factory.made[2:]


def test_a_resource_that_arrives_after_close_is_closed(make_pool, factory):
    factory.gate.clear()
    pool = make_pool(min_size=1, fail_fast=False)
    eventually(lambda: factory.attempts)
    pool.close()
    factory.gate.set()
    eventually(lambda: factory.made and not factory.open)


def test_callbacks_follow_an_outage_even_if_they_raise_or_use_the_pool(make_pool, factory):
    counts, states, pools = [], [], []

    def on_count_change(*change):
        counts.append(change)
        raise RuntimeError("a faulty callback")

    def on_state_change(server_id, connected):
        if connected and states:
            pools[0].resize(2, 3)
            pools[0].lease().release()
        states.append((server_id, connected))

    options = {"on_count_change": on_count_change, "on_state_change": on_state_change, "server_id": "a"}
    pools.append(make_pool(min_size=2, check=is_healthy, check_after=0, reconnect_interval=0.02, **options))
    eventually(lambda: counts == [("a", 1), ("a", 2)] and states)
    factory.error = OSError("refused")
    for resource in factory.made:
        resource.is_healthy = False
    eventually(lambda: states == [("a", True), ("a", False)])
    assert counts[-1] == ("a", 0)
    factory.error = None
    eventually(lambda: len(states) == 3 and counts[-1][1] >= 2)
    assert states[2] == ("a", True)


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_pool_that_nobody_holds_closes_itself_and_ends_its_thread(factory, in_cycle):
    class Owner:
        def create(self):
            return factory.create()

    before = set(threading.enumerate())
    owner = Owner()
    owner.pool = Pool(owner.create if in_cycle else factory.create, close=factory.close, min_size=2)
    del owner

    def is_gone():
        gc.collect()
        return not factory.open and set(threading.enumerate()) <= before

    eventually(is_gone)
