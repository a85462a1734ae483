"""What a client learns from its responses: the API's health, and a request rate that adapts to HTTP 429."""

import asyncio
import bisect
import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from kitaru_jev.concurrency import get_loop_time
from kitaru_jev.jev.limits import REQUESTS_PER_SECOND, TOKENS_PER_SECOND

# Relative change of the rate per second of successes, and per second of 429s.
_INCREASE_RATE, _DECREASE_RATE = 0.3, 0.7
_MAX_STEP_SECONDS = 0.25
_MAX_INTERVAL_SECONDS = 1.0
_FAIRNESS_EXPONENT = 0.75
_THROUGHPUT_WINDOW_SECONDS = 10
_MAX_TIMER_LAG_SECONDS = 0.05
# Kitaru's default task timeout.
_RATE_LIMIT_MEMORY_SECONDS = 300


class Permit(NamedTuple):
    """`interval` is the time reserved after the request. `was_delayed` is whether it waited for the limiter."""

    interval: float
    was_delayed: bool


class _Waiter(NamedTuple):
    deadline: float
    sequence_number: int
    cost: float
    queued_at: float
    permit: asyncio.Future[Permit]


class AdaptiveRateLimiter:
    """Admit requests earliest deadline first, so that a retry keeps its position in the queue.

    The rate is a multiple of the published limits: unbounded until the first 429, and it may settle above 1. Each
    client raises its rate until it receives 429s, which keeps the limit saturated however many clients share it.
    A low rate grows faster than a high one, which evens them out.
    """

    def __init__(self) -> None:
        self._rate_multiplier = math.inf
        self._next_start = -math.inf
        self._success_times: deque[float] = deque(maxlen=4096)
        self._queue: list[_Waiter] = []
        self._sequence_numbers = itertools.count()

    @property
    def has_queue(self) -> bool:
        return bool(self._queue)

    def count_recent_successes(self) -> int:
        window_start = get_loop_time() - _THROUGHPUT_WINDOW_SECONDS
        return len(self._success_times) - bisect.bisect(self._success_times, window_start)

    async def acquire_permit(self, body_size: int, deadline: float) -> Permit:
        """Wait until a request of `body_size` bytes may start."""
        loop = asyncio.get_running_loop()
        cost = max(1 / REQUESTS_PER_SECOND, body_size / 4 / TOKENS_PER_SECOND)  # in seconds of the published limits
        if not self._queue:
            if self._next_start <= loop.time():
                return self._issue_permit(cost, loop.time())
            loop.call_at(self._next_start, self._admit_next_waiter)
        waiter = _Waiter(deadline, next(self._sequence_numbers), cost, loop.time(), loop.create_future())
        heapq.heappush(self._queue, waiter)
        return await waiter.permit

    def record_response(self, permit: Permit, status_code: int) -> None:
        step_seconds = min(permit.interval, _MAX_STEP_SECONDS)
        if status_code == 200:
            self._success_times.append(get_loop_time())
            if permit.was_delayed:
                increase_rate = _INCREASE_RATE / min(self._rate_multiplier, 1) ** _FAIRNESS_EXPONENT
                self._rate_multiplier *= math.exp(min(increase_rate * step_seconds, 1))
        elif status_code == 429 and self._rate_multiplier == math.inf:
            self._rate_multiplier = 1.0
        elif status_code == 429 and permit.interval < _MAX_INTERVAL_SECONDS:
            self._rate_multiplier *= math.exp(-_DECREASE_RATE * step_seconds)

    def _admit_next_waiter(self) -> None:
        """One timer for this is pending exactly while the queue is not empty."""
        waiter = heapq.heappop(self._queue)
        if not waiter.permit.cancelled():
            waiter.permit.set_result(self._issue_permit(waiter.cost, waiter.queued_at))
        if self._queue:
            asyncio.get_running_loop().call_at(self._next_start, self._admit_next_waiter)

    def _issue_permit(self, cost: float, queued_at: float) -> Permit:
        permit = Permit(min(cost / self._rate_multiplier, _MAX_INTERVAL_SECONDS), self._next_start > queued_at)
        # A timer that fired slightly late does not delay later requests.
        start = max(self._next_start, queued_at, get_loop_time() - _MAX_TIMER_LAG_SECONDS)
        # Without jitter, clients would synchronize and the same ones would receive every 429.
        self._next_start = start + permit.interval * random.uniform(0.8, 1.2)
        return permit


class Health:
    """The outcomes of one client's attempts."""

    def __init__(self) -> None:
        self.has_responded = False
        self.last_success_at = self._last_rate_limited_at = -math.inf
        self._attempt_start_times: list[float] = []
        self._outage_started_at: float | None = None

    @property
    def in_flight_count(self) -> int:
        return len(self._attempt_start_times)

    @property
    def is_rate_limited(self) -> bool:
        return get_loop_time() - self._last_rate_limited_at < _RATE_LIMIT_MEMORY_SECONDS

    @property
    def outage_seconds(self) -> float:
        """For how long every attempt has failed. An attempt that is in flight may still succeed."""
        if self._outage_started_at is None:
            return 0
        return min(self._attempt_start_times, default=get_loop_time()) - self._outage_started_at

    def is_contended(self, since: float) -> bool:
        """Return whether the rate limit rejects some requests, but has admitted one after the time `since`."""
        return self.is_rate_limited and self.last_success_at > since

    @contextmanager
    def track_attempt(self) -> Iterator[None]:
        self._attempt_start_times.append(started_at := get_loop_time())
        if self._outage_started_at is None:
            self._outage_started_at = started_at
        try:
            yield
        finally:
            self._attempt_start_times.remove(started_at)

    def record_response(self, status_code: int) -> None:
        if status_code == 200:
            self.last_success_at = get_loop_time()
        elif status_code == 429:
            self._last_rate_limited_at = get_loop_time()
        if status_code < 500:
            self.has_responded, self._outage_started_at = True, None
