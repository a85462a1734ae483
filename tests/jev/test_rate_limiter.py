import asyncio
import math

import pytest
from simulated_fleet import SlidingWindow, TokenBucket, simulate_fleet
from simulated_time import run_in_virtual_time

from kitaru_jev.concurrency import get_loop_time
from kitaru_jev.jev.rate_limiter import AdaptiveRateLimiter

SMALL, MEDIUM, MIXED = (500, 900), (2000, 6000), (1000, 30_000)  # tokens per session


async def record_responses(limiter, status_code, count):
    for _ in range(count):
        limiter.record_response(await limiter.acquire_permit(100, math.inf), status_code)


@pytest.mark.parametrize("worker_count", [1, 3, 7, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("limiter_type", "token_range", "seconds"),
    [
        (TokenBucket, SMALL, 30),
        (TokenBucket, MEDIUM, 60),
        (TokenBucket, MIXED, 100),
        (SlidingWindow, SMALL, 30),
        (SlidingWindow, MEDIUM, 60),
    ],
)
def test_a_fleet_saturates_the_limit(worker_count, limiter_type, token_range, seconds):
    result = simulate_fleet(worker_count, token_range, seconds, limiter_type)
    assert result.utilization > 0.9
    assert result.requests_per_task < 2 + worker_count / 5


@pytest.mark.slow
@pytest.mark.parametrize(("task_count", "token_range", "seconds"), [(40, MIXED, 600), (200, MEDIUM, 300)])
def test_stock_workers_fail_no_task(task_count, token_range, seconds):
    result = simulate_fleet(task_count, token_range, seconds, stock=True)
    assert result.failed_count == 0
    assert result.utilization > 0.9


@pytest.mark.parametrize(("scale", "seconds"), [(0.1, 100), (3, 20)])
def test_the_rate_adapts_to_an_unpublished_limit(scale, seconds):
    assert simulate_fleet(3, SMALL, seconds, scale=scale).utilization > 0.9


def test_the_rate_recovers_soon_after_many_429s():
    async def measure_recovery():
        limiter = AdaptiveRateLimiter()
        await record_responses(limiter, 429, 300)
        started_at = get_loop_time()
        await record_responses(limiter, 200, 300)
        return get_loop_time() - started_at

    assert 4 < run_in_virtual_time(measure_recovery()) < 20


def test_permits_are_issued_by_deadline_and_skip_cancelled_waiters():
    async def get_permit_order():
        limiter, order = AdaptiveRateLimiter(), []
        await record_responses(limiter, 429, 2)

        async def wait_for_permit(deadline):
            await limiter.acquire_permit(100, deadline)
            order.append(deadline)

        tasks = [asyncio.create_task(wait_for_permit(deadline)) for deadline in (30, 10, 40, 20)]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        return order

    assert run_in_virtual_time(get_permit_order()) == [20, 30, 40]
