"""Decide how many tasks a process claims, and bound its session bytes, subprocesses and Kitaru requests."""

import asyncio
import ctypes
import gc
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

from kitaru.worker import WorkerConfig

from kitaru_jev.concurrency import get_loop_time
from kitaru_jev.jev import JevClient

MAX_SESSION_BYTES = 32 * 1024 * 1024
_CLAIM_DELAY_SECONDS = 0.25
# Kitaru's default. It then abandons the task, so the last attempt must fail with the true cause.
_MAX_TASK_ATTEMPTS = 3
_MIN_PROBE_INTERVAL_SECONDS, _MAX_PROBE_INTERVAL_SECONDS = 60, 300

type Connection = frozenset[tuple[str, str]]


class ClaimPolicy:
    """One process's policy. With `serves_queue` its tasks may use any connection; those of `run` all use one.

    `initial_task_count` tasks are claimed until the first 429: few, since every other worker claims as many.
    """

    def __init__(
        self,
        initial_task_count: int = 16,
        serves_queue: bool = True,
        create_client: Callable[[Mapping[str, str]], JevClient] = JevClient.from_connection,
    ) -> None:
        self._initial_task_count, self._serves_queue = initial_task_count, serves_queue
        self._create_client = create_client
        self._clients: dict[Connection, JevClient] = {}
        self._task_counts: Counter[Connection] = Counter()
        self._latest_connection: Connection = frozenset()
        self._next_probe_at = self._queue_emptied_at = get_loop_time()

    def get_client(self, connection: Connection) -> JevClient:
        if connection not in self._clients:
            self._clients[connection] = self._create_client(dict(connection))
        return self._clients[connection]

    def check_availability(self) -> None:
        for client in self._clients.values():
            client.check_availability()

    def count_claimable(self, claimed_count: int) -> int:
        """Return how many tasks to add to `claimed_count`, assuming that they use the latest task's connection."""
        client = self._clients.get(self._latest_connection)
        task_count = claimed_count - (self._task_counts.total() - self._task_counts[self._latest_connection])
        if not client or not client.health.is_rate_limited:
            return self._initial_task_count + (client.task_limit if client else 0) - task_count
        # A probe claims one task beyond the limit, since it may use a connection that is not rate limited.
        is_probe_due = self._serves_queue and get_loop_time() >= self._next_probe_at
        return max(client.task_limit - task_count, int(is_probe_due))

    def record_claim(self, emptied_queue: bool) -> None:
        now = get_loop_time()
        if emptied_queue:
            self._next_probe_at = self._queue_emptied_at = now
        else:
            # The interval grows with the backlog's age, since in a large fleet probes alone would saturate the limit.
            interval = max(now - self._queue_emptied_at, _MIN_PROBE_INTERVAL_SECONDS)
            self._next_probe_at = now + min(interval, _MAX_PROBE_INTERVAL_SECONDS)

    @contextmanager
    def track_task(self, connection: Connection) -> Iterator[None]:
        self._latest_connection = connection
        self._task_counts[connection] += 1
        try:
            yield
        finally:
            self._task_counts[connection] -= 1

    def should_requeue(self, connection: Connection, attempt: int, task_timeout: float) -> bool:
        """Return whether to requeue a task that was rate limited until its deadline. `run` stops if none succeeds."""
        health = self.get_client(connection).health
        if attempt >= _MAX_TASK_ATTEMPTS:
            return False
        return health.is_rate_limited if self._serves_queue else health.is_contended(get_loop_time() - 2 * task_timeout)


class Capacity:
    """Shared by all workers of a process. `count_claimable` maps the claimed task count to how many more may start."""

    def __init__(self, concurrency: int, count_claimable: Callable[[int], int]) -> None:
        self._concurrency, self._count_claimable = concurrency, count_claimable
        self.subprocess_slots = asyncio.Semaphore(WorkerConfig.model_fields["concurrency"].default)
        # Kitaru pools five database connections. Beyond that it opens and closes more, and its throughput drops.
        request_limit = max(4, concurrency // 32)
        self._request_slots, self._read_slots = asyncio.Semaphore(request_limit), asyncio.Semaphore(request_limit)
        self._update_lock = asyncio.Lock()
        self._free_slots = concurrency
        self._session_bytes = self._uncollected_bytes = 0
        self._released = asyncio.Event()

    async def wait_for_slots(self, max_count: int) -> int:
        """Wait until tasks can start, and return how many. A claim is costly for Kitaru, so slots are batched."""
        batch_size = min(max_count, max(1, self._concurrency // 2))
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLAIM_DELAY_SECONDS):
                await self._wait_until(lambda: self._free_slots >= batch_size)
        await self._wait_until(lambda: self._free_slots > 0 and self._session_bytes < MAX_SESSION_BYTES)
        # A task's timeout runs while it waits for TypeSafe's rate limit, so tasks that would wait long stay unclaimed.
        while (count := min(self._free_slots, self._count_claimable(self._concurrency - self._free_slots))) < 1:
            await asyncio.sleep(_CLAIM_DELAY_SECONDS)
        return min(max_count, count)

    async def acquire_slots(self, max_count: int) -> int:
        count = await self.wait_for_slots(max_count)
        self._free_slots -= count
        return count

    def release_slots(self, count: int) -> None:
        self._free_slots += count
        self._released.set()

    @asynccontextmanager
    async def load_session(self, read: Callable[[], Awaitable[bytes]]) -> AsyncIterator[bytes]:
        """Call `read` when under `MAX_SESSION_BYTES`. A size is unknown until read, so each read may overshoot."""
        async with self._read_slots:
            await self._wait_until(lambda: self._session_bytes < MAX_SESSION_BYTES)
            async with self._request_slots:
                content = await read()
            self._session_bytes += len(content)
        try:
            yield content
        finally:
            self._session_bytes -= len(content)
            self._uncollected_bytes += len(content)
            if self._uncollected_bytes > MAX_SESSION_BYTES:
                self._uncollected_bytes = 0
                asyncio.get_running_loop().call_soon(_release_memory)
            self._released.set()

    @asynccontextmanager
    async def acquire_update_slot(self) -> AsyncIterator[None]:
        """Reads overtake all task updates but one, so that updates are sent while jev's requests are in flight."""
        async with self._update_lock:
            await self._request_slots.acquire()
        try:
            yield
        finally:
            self._request_slots.release()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._released.clear()
            await self._released.wait()


def _release_memory() -> None:
    # Responses and exceptions form reference cycles, and the collector's thresholds count objects, not bytes.
    gc.collect()
    # glibc keeps freed memory in per-thread arenas, so a worker would grow with every thread that built a large state.
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
