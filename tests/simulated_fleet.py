"""Workers that share one rate limit, in virtual time.

Each runs the package's `Capacity`, `ClaimPolicy`, `RequestContext` and rate limiter. The simulated parts are Kitaru's
queue, the API's limiter, and the SDK's loop that repeats an attempt after HTTP 429.
"""

import asyncio
import random
from collections import Counter, deque
from functools import partial
from typing import NamedTuple

import httpx2
from simulated_time import run_in_virtual_time

from kitaru_jev.concurrency import WORKER_CONCURRENCY, cancel_tasks, get_loop_time
from kitaru_jev.jev.client import ConnectionPool, JevClient
from kitaru_jev.jev.limits import REQUESTS_PER_SECOND, TOKENS_PER_SECOND
from kitaru_jev.jev.retry import DeadlineExceededError
from kitaru_jev.runs.worker.capacity import Capacity, ClaimPolicy

TASK_TIMEOUT_SECONDS, REQUEUE_DELAY_SECONDS, POLL_INTERVAL_SECONDS, BYTES_PER_TOKEN = 300, 70, 0.25, 3
CONNECTION = frozenset()
SUCCESS, RATE_LIMITED = httpx2.Response(200), httpx2.Response(429)


class TokenBucket:
    """Holds one second's allowance of requests and tokens, and refills continuously."""

    def __init__(self, scale):
        self.rates = self.levels = REQUESTS_PER_SECOND * scale, TOKENS_PER_SECOND * scale
        self.updated_at = 0

    def admit_request(self, tokens, now):
        elapsed, self.updated_at = now - self.updated_at, now
        self.levels = [min(rate, level + rate * elapsed) for rate, level in zip(self.rates, self.levels, strict=True)]
        remaining = [self.levels[0] - 1, self.levels[1] - tokens]
        if min(remaining) >= 0:
            self.levels = remaining
        return min(remaining) >= 0


class SlidingWindow:
    """Counts the requests and tokens admitted in the last second."""

    def __init__(self, scale):
        self.scale, self.admitted = scale, deque()

    def admit_request(self, tokens, now):
        while self.admitted and now - self.admitted[0][0] >= 1:
            self.admitted.popleft()
        is_admitted = (
            len(self.admitted) < REQUESTS_PER_SECOND * self.scale
            and tokens + sum(size for _, size in self.admitted) <= TOKENS_PER_SECOND * self.scale
        )
        if is_admitted:
            self.admitted.append((now, tokens))
        return is_admitted


class Task(NamedTuple):
    tokens: int
    attempt: int = 1


class FleetResult(NamedTuple):
    utilization: float
    requests_per_task: float
    requeued_count: int
    failed_count: int


def create_client(pool):
    return JevClient("key", "http://127.0.0.1:9", "jev", pool=pool)


def create_pool():
    return ConnectionPool(transport=httpx2.AsyncBaseTransport())


class Fleet:
    def __init__(self, tasks, api_limiter):
        self.queue, self.api_limiter, self.counts = tasks, api_limiter, Counter()
        self.task_count, self.last_success_at, self.finished = len(tasks), 0, asyncio.Event()
        self.running = set()

    async def run_resident_worker(self):
        policy = ClaimPolicy(create_client=lambda values: create_client(create_pool()))
        capacity = Capacity(WORKER_CONCURRENCY, policy.count_claimable)

        async def execute_task(task):
            with policy.track_task(CONNECTION):
                await asyncio.sleep(random.uniform(0, 0.05))  # reading the session
                succeeded = await self.send_request(policy.get_client(CONNECTION), task)
            capacity.release_slots(1)
            if not succeeded and policy.should_requeue(CONNECTION, task.attempt, TASK_TIMEOUT_SECONDS):
                self.counts["requeued"] += 1
                await asyncio.sleep(REQUEUE_DELAY_SECONDS)
                self.queue.append(task._replace(attempt=task.attempt + 1))
            else:
                self.finish_task(succeeded)

        await asyncio.sleep(random.uniform(0, POLL_INTERVAL_SECONDS))
        while True:
            slot_count = await capacity.acquire_slots(100)
            tasks = [self.queue.pop() for _ in range(min(slot_count, len(self.queue)))]
            capacity.release_slots(slot_count - len(tasks))
            policy.record_claim(emptied_queue=len(tasks) < slot_count)
            for task in tasks:
                self.running.add(execution := asyncio.create_task(execute_task(task)))
                execution.add_done_callback(self.running.discard)
            await asyncio.sleep(0.01 if tasks else POLL_INTERVAL_SECONDS)

    async def run_stock_slot(self):
        """Each task has a new process, and so a new client. It cannot be requeued."""
        pool = create_pool()
        while self.queue:
            task = self.queue.pop()
            await asyncio.sleep(random.uniform(0.5, 0.55))
            self.finish_task(await self.send_request(create_client(pool), task))

    async def send_request(self, client, task):
        context, send = client.create_request_context(), partial(self.respond, task.tokens)
        try:
            async with context.enforce_deadline():
                while await context.send_attempt(send, task.tokens * BYTES_PER_TOKEN) is RATE_LIMITED:
                    pass
        except DeadlineExceededError:
            return False
        return True

    async def respond(self, tokens):
        self.counts["requests"] += 1
        if self.api_limiter.admit_request(tokens, get_loop_time()):
            return await asyncio.sleep(random.uniform(0.16, 0.27), SUCCESS)
        return await asyncio.sleep(random.uniform(0.02, 0.06), RATE_LIMITED)

    def finish_task(self, succeeded):
        self.counts["completed" if succeeded else "failed"] += 1
        if succeeded:
            self.last_success_at = get_loop_time()
        if self.counts["completed"] + self.counts["failed"] == self.task_count:
            self.finished.set()

    async def drain_queue(self, worker_count, stock):
        run_worker = self.run_stock_slot if stock else self.run_resident_worker
        workers = [asyncio.create_task(run_worker()) for _ in range(worker_count)]
        await asyncio.wait_for(self.finished.wait(), 10_000)
        await cancel_tasks(workers)


def simulate_fleet(worker_count, token_range, seconds, limiter_type=TokenBucket, scale=1, stock=False, seed=0):
    """Judge a backlog that needs `seconds` of the limit, which is `scale` times the published one."""
    random.seed(seed)
    tasks, request_seconds, token_seconds = [], 0, 0
    while max(request_seconds, token_seconds) < seconds:
        tasks.append(Task(random.randint(*token_range)))
        request_seconds += 1 / REQUESTS_PER_SECOND / scale
        token_seconds += tasks[-1].tokens / TOKENS_PER_SECOND / scale
    fleet = Fleet(tasks, limiter_type(scale))
    run_in_virtual_time(fleet.drain_queue(worker_count, stock))
    counts, task_count = fleet.counts, fleet.task_count
    utilization = seconds * counts["completed"] / task_count / fleet.last_success_at
    return FleetResult(utilization, counts["requests"] / task_count, counts["requeued"], counts["failed"])
