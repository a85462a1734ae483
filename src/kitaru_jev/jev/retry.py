"""The deadline, retry policy and backoff of one request. The SDK runs the retry loop."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import httpx2
import typesafe_sdk as sdk

from kitaru_jev.concurrency import get_loop_time
from kitaru_jev.errors import JevError
from kitaru_jev.jev.error_mapping import RERUN_HINT
from kitaru_jev.jev.rate_limiter import AdaptiveRateLimiter, Health

# Kitaru's default task timeout, less the margin of `request_scope`.
_DEFAULT_TIMEOUT_SECONDS = 280
_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.05, 4
# After this fraction of its timeout, a request may be one that the limit never admits, so it stops blocking the queue.
_PRIORITY_FRACTION = 0.6
# An attempt that the deadline interrupts sooner than this is no evidence of a slow API.
_MIN_SLOW_ATTEMPT_SECONDS = 1

_task_deadline = ContextVar[float | None]("task_deadline", default=None)
current_request: ContextVar[RequestContext | None] = ContextVar("current_request", default=None)


class DeadlineExceededError(JevError):
    """A request used up its time before its first attempt."""


@contextmanager
def request_scope(timeout: float) -> Iterator[None]:
    """End this block's requests shortly before a task's `timeout`, so that the task fails with the true cause."""
    deadline = time.monotonic() + timeout - min(timeout / 5, 20)
    with _task_deadline.set(min(deadline, _task_deadline.get() or math.inf)):
        yield


class RequestContext:
    """The state of one request across the SDK's attempts."""

    def __init__(self, limiter: AdaptiveRateLimiter, health: Health, slots: asyncio.Semaphore) -> None:
        self._limiter, self._health, self._slots = limiter, health, slots
        task_deadline = _task_deadline.get()
        self._timeout = task_deadline - time.monotonic() if task_deadline else _DEFAULT_TIMEOUT_SECONDS
        self._deadline = get_loop_time() + self._timeout
        self._last_error: sdk.TypeSafeError | None = None
        self._attempt_started_at: float | None = None
        self._rate_limited_count = 0
        self._backoff_seconds = _MIN_BACKOFF_SECONDS
        self._next_attempt_at = -math.inf

    def build_retry_policy(self) -> sdk.RetryPolicy:
        """Retry transient errors until the deadline. The SDK honours `Retry-After`, and `send_attempt` backs off."""
        return sdk.RetryPolicy(
            max_retries=1_000_000,
            backoff_initial=0,
            timeout=self._timeout,
            http_statuses=set(),
            api_connection_error=False,
            api_timeout_error=False,
            predicate=self._record_error,
        )

    @asynccontextmanager
    async def enforce_deadline(self) -> AsyncIterator[None]:
        """Be `current_request` in this block, and end it at the deadline with the error that used up the time."""
        if self._timeout <= 0:
            raise self._get_deadline_error()
        try:
            with current_request.set(self):
                async with asyncio.timeout_at(self._deadline):
                    yield
        except TimeoutError as error:
            if isinstance(error, sdk.TypeSafeError):
                raise
            raise self._get_deadline_error() from None
        finally:
            self._last_error = None  # its traceback refers to this object, and would keep the request body alive

    async def send_attempt(self, send: Callable[[], Awaitable[httpx2.Response]], body_size: int) -> httpx2.Response:
        """Call `send` after the backoff, with a permit of the rate limiter and one of the process's slots."""
        if (delay := self._next_attempt_at - get_loop_time()) > 0:
            await asyncio.sleep(delay)
        # The permit comes first, so that requests that wait for one key's rate limit hold no slot.
        permit = await self._limiter.acquire_permit(body_size, self._deadline)
        async with self._slots:
            self._attempt_started_at = get_loop_time()
            try:
                with self._health.track_attempt():
                    response = await send()
            finally:
                self._next_attempt_at = get_loop_time() + self._backoff_seconds
                self._backoff_seconds = min(self._backoff_seconds * 1.4, _MAX_BACKOFF_SECONDS)
        self._attempt_started_at = None
        self._health.record_response(response.status_code)
        self._limiter.record_response(permit, response.status_code)
        if response.status_code == 429:
            self._adjust_rate_limit_backoff()
        return response

    def _adjust_rate_limit_backoff(self) -> None:
        self._rate_limited_count += 1
        now = get_loop_time()
        remaining_seconds = self._deadline - now
        if self._limiter.has_queue and remaining_seconds > (1 - _PRIORITY_FRACTION) * self._timeout:
            self._next_attempt_at = now  # newer requests would overtake it during every backoff
        elif self._health.last_success_at == -math.inf:
            # On a stock worker this is the process's only request, so there is no rate to learn, and hundreds like it
            # may be waiting. Frequent retries would starve the largest, so the backoff grows fast, and shrinks again
            # near the deadline.
            backoff_seconds = _MIN_BACKOFF_SECONDS * 5.0 ** min(self._rate_limited_count - 1, 9)
            self._next_attempt_at = now + min(backoff_seconds, max(remaining_seconds / 14, 1)) * random.uniform(0.5, 1)

    def _record_error(self, error: BaseException) -> bool:
        """Return whether `error` is transient."""
        if not isinstance(error, sdk.TypeSafeAPIError | sdk.TypeSafeAPIConnectionError):
            return False
        self._last_error, self._attempt_started_at = error, None
        return not isinstance(error, sdk.TypeSafeAPIError) or error.status in (408, 429) or error.status >= 500

    def _get_deadline_error(self) -> Exception:
        started_at = self._attempt_started_at
        if started_at is not None and self._deadline - started_at > min(_MIN_SLOW_ATTEMPT_SECONDS, self._timeout / 2):
            return sdk.TypeSafeAPITimeoutError(self._timeout)
        return self._last_error or DeadlineExceededError(f"The request was queued until its deadline; {RERUN_HINT}.")
