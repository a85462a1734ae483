"""Kitaru API client that retries `RETRYABLE_STATUS_CODES` with exponential backoff, to outlast a server restart."""

import asyncio
import logging
import random
import time
import uuid
from typing import Any

import httpx
from kitaru.client import KitaruAPIClient
from kitaru.client.exceptions import APIError, KitaruClientError

KITARU_ERRORS = (KitaruClientError, httpx.TransportError)
RETRYABLE_STATUS_CODES = (408, 429, 500, 502, 503, 504)
CLEANUP_TIMEOUT_SECONDS = 10
_INITIAL_RETRY_TIMEOUT_SECONDS = 3
_RETRY_TIMEOUT_SECONDS = 120
_TRANSIENT_ERROR_GRACE_SECONDS = 5


def is_unavailable(error: BaseException) -> bool:
    """Whether `error` is a transport error, HTTP 408, 429 or any 5xx, rather than a rejection of the request."""
    if isinstance(error, APIError):
        return error.status_code >= 500 or error.status_code in RETRYABLE_STATUS_CODES
    return isinstance(error, httpx.TransportError)


class RetryingKitaruClient(KitaruAPIClient):
    """The retry timeout is 3 s until a successful response confirms the URL, then 120 s. Kitaru's default is 4 s."""

    def __init__(self, base_url: str | None = None) -> None:
        super().__init__(base_url, retries=0)
        self._retry_timeout = _INITIAL_RETRY_TIMEOUT_SECONDS
        self._has_warned = asyncio.Event()  # mutable, so that the copies made by `with_token` share it

    @property
    def address(self) -> str:
        """`base_url` without its user name and password."""
        return str(httpx.URL(self.base_url).copy_with(userinfo=b""))

    async def request(self, method: str, path: str, *args: Any, **options: Any) -> httpx.Response:
        if method == "POST" and not options.get("idempotency_key"):
            options["idempotency_key"] = str(uuid.uuid4())  # a retry after a lost response must not create a second job
        # The outage may be the cause of a task's failure. If the failure is not reported, Kitaru requeues the task.
        reports_task_failure = method == "PATCH" and options.get("json", {}).get("status") == "failed"
        retry_started_at = last_unhealthy_at = time.monotonic()
        backoff_seconds = 0.1
        while True:
            try:
                response = await super().request(method, path, *args, **options)
            except KITARU_ERRORS as error:
                status_code = _get_status_code(error)
                has_timed_out = time.monotonic() - retry_started_at >= self._retry_timeout
                if reports_task_failure or has_timed_out or status_code not in RETRYABLE_STATUS_CODES:
                    raise
                # HTTP 500 means either a lost database connection or a server bug that only this request triggers.
                if status_code != 500 or not await self._is_healthy():
                    last_unhealthy_at = time.monotonic()
                if time.monotonic() - last_unhealthy_at >= _TRANSIENT_ERROR_GRACE_SECONDS:
                    raise
                outage_seconds = last_unhealthy_at - retry_started_at
                if outage_seconds >= _TRANSIENT_ERROR_GRACE_SECONDS and not self._has_warned.is_set():
                    self._has_warned.set()
                    cause = f"HTTP {status_code}" if isinstance(error, APIError) else type(error).__name__
                    message = "Kitaru server %s is unavailable (%s); retrying for up to %d s."
                    logging.getLogger(__name__).warning(message, self.address, cause, self._retry_timeout)
            else:
                self._retry_timeout = _RETRY_TIMEOUT_SECONDS
                self._has_warned.clear()
                return response
            await asyncio.sleep(backoff_seconds * random.uniform(0.5, 1))
            backoff_seconds = min(backoff_seconds * 2, 2)

    async def _is_healthy(self) -> bool:
        try:
            await super().request("GET", "/health", authenticate=False)
        except KITARU_ERRORS as error:
            return _get_status_code(error) not in RETRYABLE_STATUS_CODES  # a gateway may not expose /health
        return True


def _get_status_code(error: Exception) -> int:
    """A transport error or a response that is not from the API, such as a maintenance page, counts as HTTP 503."""
    return error.status_code if isinstance(error, APIError) else 503
