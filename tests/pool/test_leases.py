import gc
import math
import random
import sys
import time
from concurrent.futures import Future

import pytest

from iotpool.errors import Error, PoolClosed, PoolTimeout
from iotpool.pool import Lease, Pool
from tests.support.pools import eventually, in_thread


def test_a_returned_resource_is_lent_again(make_pool, factory):
    pool = make_pool()
    for _ in range(3000):  # more than a lap of the ring
        with pool.lease() as resource:
            assert resource is factory.made[0]
    stats = pool.stats()
    assert (stats.size, stats.idle, stats.in_use, stats.leases, stats.created) == (1, 1, 0, 3000, 1)


def test_it_grows_to_max_size_and_then_times_out_with_the_counts(make_pool):
    pool = make_pool(min_size=1, max_size=3, wait_timeout=0.05)
    leases = [pool.lease(20) for _ in range(3)]
    assert len({lease.value for lease in leases}) == 3
    start = time.monotonic()
    with pytest.raises(PoolTimeout, match=r"0.05 s \(3 in use, 0 idle, 0 waiting, max_size 3"):
        pool.lease()
    assert time.monotonic() - start >= 0.05
    stats = pool.stats()
    assert stats.timeouts == 1
    assert stats.wait_seconds >= stats.longest_wait >= 0.05


@pytest.mark.parametrize("timeout", [0, -0.1])
def test_no_time_means_no_wait(make_pool, timeout):
    pool = make_pool(min_size=1, max_size=1)
    with pool.lease(timeout), pytest.raises(PoolTimeout):
        pool.lease(timeout)


def test_try_lease_never_waits_but_makes_the_pool_grow(make_pool, factory):
    pool = make_pool()
    assert pool.try_lease() is None
    eventually(lambda: pool.stats().idle)
    assert pool.try_lease().value is factory.made[0]


def test_waiters_are_served_in_order_and_no_newcomer_overtakes(make_pool):
    pool = make_pool(min_size=1, max_size=1)
    order = []

    def borrow(name):
        with pool.lease(math.inf):
            order.append(name)

    with pool.lease():
        for number in range(8):
            in_thread(borrow, number)
            eventually(lambda count=number + 1: pool.stats().waiting == count)
    borrow("newcomer")
    assert order == [*range(8), "newcomer"]


def test_a_waiter_handed_a_broken_resource_keeps_its_place(make_pool, factory):
    pool = make_pool(min_size=1, max_size=1, check=lambda resource: resource.is_healthy, check_after=0)
    factory.gate.clear()
    with pool.lease() as resource:
        first = in_thread(pool.lease)
        eventually(lambda: pool.stats().waiting == 1)
        second = in_thread(pool.lease)
        eventually(lambda: pool.stats().waiting == 2)
        resource.is_healthy = False
    eventually(lambda: pool.stats().waiting == 2)
    factory.gate.set()
    first.result(20).release()
    assert second.result(20).value is factory.made[1]


def test_a_waiter_takes_a_returned_resource_while_connecting_hangs(make_pool, factory):
    pool = make_pool(min_size=1)
    factory.gate.clear()
    with pool.lease() as resource:
        waiter = in_thread(pool.lease)
        eventually(lambda: len(factory.attempts) == 2)
    assert waiter.result(20).value is resource
    factory.gate.set()


def test_a_block_that_raises_costs_its_resource_but_no_capacity(make_pool, factory):
    pool = make_pool(max_size=1)
    for _ in range(5):
        with pytest.raises(KeyError), pool.lease():
            raise KeyError
        assert pool.stats().in_use == 0
    with pool.lease() as resource:
        assert factory.open == [resource]
    assert pool.stats().discarded == 5


def test_is_clean_saves_a_resource_whose_block_raised(make_pool, factory):
    pool = make_pool(max_size=1, is_clean=lambda resource: resource.is_healthy)
    for is_healthy in True, True, False:
        with pytest.raises(KeyError), pool.lease() as resource:
            resource.is_healthy = is_healthy
            raise KeyError
        assert resource is factory.made[0]
    eventually(lambda: not factory.open)


def test_an_ended_lease_cannot_touch_the_next_borrower(make_pool):
    pool = make_pool(max_size=1)
    first = pool.lease()
    first.release()
    with pool.lease() as resource:
        first.release()
        first.discard()
        first.release(when=Future())
        with pytest.raises(Error, match="ended"):
            first.value  # noqa: B018
        with pytest.raises(Error, match="ended"), first:
            pass
        assert pool.try_lease() is None
        assert resource.is_open


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_forgotten_lease_is_destroyed_and_reported(make_pool, factory, caplog, in_cycle):
    pool = make_pool(max_size=1)
    holder = [pool.lease()]
    if in_cycle:
        holder.append(holder)
    del holder
    gc.collect()
    with pool.lease() as resource:
        assert factory.open == [resource] == factory.made[1:]
    assert pool.stats().forgotten == 1
    assert "dropped unreleased" in caplog.text


@pytest.mark.parametrize(
    ("finish", "kept"),
    [
        (lambda future: future.set_result(None), 1),
        (lambda future: future.set_exception(OSError()), 0),
        (Future.cancel, 0),
    ],
)
def test_release_when_keeps_the_resource_busy_until_the_future_is_done(make_pool, finish, kept):
    pool = make_pool(max_size=1)
    future = Future()
    lease = pool.lease()
    with lease:
        lease.release(when=future)
    assert pool.stats().in_use == 1
    finish(future)
    assert (pool.stats().in_use, pool.stats().idle) == (0, kept)


def test_a_bad_when_leaves_the_lease_as_it_was(make_pool):
    lease = make_pool().lease()
    with pytest.raises(AttributeError):
        lease.release(when=5)
    assert lease.value.is_open


def test_check_is_skipped_for_a_resource_just_used(make_pool):
    checked = []
    pool = make_pool(min_size=1, check=checked.append, check_after=600)
    pool.lease().release()
    assert checked == []


@pytest.mark.parametrize("fail", [lambda: False, lambda: 1 / 0])
def test_a_resource_that_fails_its_check_is_replaced(make_pool, factory, fail):
    pool = make_pool(max_size=1, check=lambda resource: resource.is_healthy or fail(), check_after=0)
    with pool.lease() as resource:
        resource.is_healthy = False
    with pool.lease() as resource:
        assert factory.open == [resource] == factory.made[1:]


def test_closing_wakes_waiters_and_closes_lent_resources_on_return(make_pool, factory):
    for _ in range(100):
        pool = make_pool(min_size=1, max_size=1)
        with pool.lease() as resource:
            waiter = in_thread(pool.lease)
            eventually(lambda pool=pool: pool.stats().waiting)
            pool.close()
            assert isinstance(waiter.exception(20), PoolClosed)
            assert resource.is_open
        assert not factory.open
        pool.close()
    for use in pool.lease, pool.try_lease, pool.reconnect, pool.resize:
        with pytest.raises(PoolClosed):
            use()


def test_many_threads_never_share_a_resource_whatever_the_pool_goes_through(make_pool, factory):
    pool = make_pool(max_size=4, max_lifetime=0.05, max_idle=0.02, check=bool, reconnect_interval=0.01)

    def work(seed):
        rng = random.Random(seed)
        for _ in range(300):
            try:
                lease = pool.lease(rng.choice([0, 0.0002, 60]))
            except PoolTimeout:
                continue
            with lease as resource:
                assert resource.is_open and resource.user is None
                resource.user = seed
                time.sleep(0)
                assert resource.is_open and resource.user == seed
                resource.user = None
                if (luck := rng.random()) < 0.02:
                    lease.discard()
                elif luck < 0.03:
                    pool.renew()
                elif luck < 0.04:
                    pool.resize(0, rng.randint(1, 4))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for worker in [in_thread(work, seed) for seed in range(12)]:
            worker.result(120)
    finally:
        sys.setswitchinterval(interval)
    assert pool.stats().in_use == pool.stats().waiting == 0
    pool.close()
    eventually(lambda: not factory.open)


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 0},
        {"max_size": 10**9},
        {"min_size": 5},
        {"min_size": -1},
        {"wait_timeout": -1},
        {"wait_timeout": math.nan},
        {"max_idle": 0},
        {"max_idle": "600"},
        {"max_size": 2.5},
        {"max_lifetime": -1},
        {"reconnect_interval": 0},
    ],
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Pool(object, **options)


def test_a_lease_cannot_be_made_by_hand():
    with pytest.raises(TypeError):
        Lease()
