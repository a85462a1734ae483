"""One rate-limited client for each API key and base URL, over one connection pool for the process."""

import asyncio
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import httpx2
import typesafe_sdk as sdk
from typesafe_sdk import constants

from kitaru_jev.concurrency import cache_per_process
from kitaru_jev.errors import SetupError
from kitaru_jev.jev.error_mapping import MISSING_CONNECTION_KEY_MESSAGE, MISSING_KEY_MESSAGE
from kitaru_jev.jev.rate_limiter import AdaptiveRateLimiter, Health
from kitaru_jev.jev.retry import RequestContext, current_request
from kitaru_jev.params.model_names import STAND_IN_MODEL
from kitaru_jev.text import parse_host

# A worker's default concurrency, and half of macOS's default limit on file descriptors.
MAX_REQUESTS_IN_FLIGHT = 128
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_OUTAGE_SECONDS = 200
STAND_IN_PATH = "/stand-in"


class ConnectionPool(httpx2.AsyncClient):
    """Sends the SDK's attempts through `current_request`. `slots` bounds the number in flight."""

    def __init__(self, attempt_timeout: float = 60, transport: httpx2.AsyncBaseTransport | None = None) -> None:
        super().__init__(
            timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
            limits=httpx2.Limits(max_connections=MAX_REQUESTS_IN_FLIGHT, keepalive_expiry=30),
            transport=transport,
        )
        self.slots = asyncio.Semaphore(MAX_REQUESTS_IN_FLIGHT)
        self._attempt_timeout = attempt_timeout

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        context = current_request.get()
        assert context
        request.headers.pop("cookie", None)  # all keys share this pool's cookie jar
        return await context.send_attempt(partial(self._send_with_timeout, request, options), len(request.content))

    async def _send_with_timeout(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        # httpx2's own timeouts restart with every byte that arrives.
        try:
            async with asyncio.timeout(self._attempt_timeout):
                return await super().send(request, **options)
        except TimeoutError:
            raise httpx2.ReadTimeout(f"No complete response within {self._attempt_timeout} s.") from None


class _ProcessState(NamedTuple):
    sdk_client: sdk.AsyncTypeSafeClient
    pool: ConnectionPool
    limiter: AdaptiveRateLimiter
    health: Health


class JevClient:
    """One API key at one base URL. Create it in any thread and use it on the package's loop, also after a fork."""

    def __init__(
        self, key: str, base_url: str, model: str, startup_timeout: float = 15, pool: ConnectionPool | None = None
    ) -> None:
        if not key:
            raise SetupError(MISSING_KEY_MESSAGE)
        if not (host := parse_host(base_url)) or not _is_valid_url(base_url):
            raise SetupError("TYPESAFE_BASE_URL is not a URL such as https://host:port.")
        self.key, self.base_url, self.host, self.model = key, base_url, host, model
        self._startup_timeout = startup_timeout
        self._get_state = cache_per_process(partial(self._create_state, pool))
        self._get_state()  # an unusable key or proxy raises here

    @staticmethod
    def from_env(env: Mapping[str, str]) -> JevClient:
        """Return the shared client for the key, base URL and default model in `env`."""
        return _get_shared_client(
            env.get(constants.API_KEY_ENV, "").strip(),
            env.get(constants.BASE_URL_ENV, "").strip() or constants.DEFAULT_BASE_URL,
            env.get(constants.DEFAULT_MODEL_ENV, "").strip() or constants.DEFAULT_MODEL,
        )

    @staticmethod
    def from_connection(values: Mapping[str, str]) -> JevClient:
        """Return the shared client for a Kitaru connection, whose `values` override this process's environment."""
        check_connection(values)
        return JevClient.from_env({**os.environ, **values})

    @property
    def health(self) -> Health:
        return self._get_state().health

    @property
    def task_limit(self) -> int:
        """How many tasks a worker should hold: ten seconds of throughput, since a queued task's timeout is running."""
        state = self._get_state()
        return 1 + state.limiter.count_recent_successes() + state.health.in_flight_count

    def create_request_context(self) -> RequestContext:
        state = self._get_state()
        return RequestContext(state.limiter, state.health, state.pool.slots)

    async def send_request(self, state: Any, questions: Mapping[str, Any], **options: Any) -> sdk.SystemOneResponse:
        """Call the SDK's `system_one`, retrying transient errors until the deadline."""
        context = self.create_request_context()
        async with context.enforce_deadline():
            response: sdk.SystemOneResponse = await self._get_state().sdk_client.system_one(
                state, questions, retry=context.build_retry_policy(), **options
            )
        return response

    def check_availability(self) -> None:
        """Raise once an outage should stop a run, which would otherwise wait for the deadline of every session."""
        timeout = _MAX_OUTAGE_SECONDS if self.health.has_responded else self._startup_timeout
        if self.health.outage_seconds >= timeout:
            raise SetupError(
                f"TypeSafe has not answered for {timeout} s. Check the network and TYPESAFE_BASE_URL, then run again."
            )

    def _create_state(self, pool: ConnectionPool | None) -> _ProcessState:
        pool = pool or _get_shared_pool(frozenset(item for item in os.environ.items() if is_network_variable(item[0])))
        try:
            sdk_client = sdk.AsyncTypeSafeClient(
                api_key=self.key,
                base_url=self.base_url,
                model=self.model,
                http_client=pool,
                # Other servers that implement the protocol cannot read a compressed body.
                compression=None if self.host == parse_host(constants.DEFAULT_BASE_URL) else False,
            )
        except sdk.TypeSafeError as error:
            raise SetupError(f"TYPESAFE_API_KEY cannot be used: {error}") from None
        return _ProcessState(sdk_client, pool, AdaptiveRateLimiter(), Health())


def check_connection(values: Mapping[str, str]) -> None:
    """Reject a connection with a base URL and no key, since the worker's key would be sent to that URL."""
    if constants.BASE_URL_ENV in values and not values.get(constants.API_KEY_ENV, "").strip():
        raise SetupError(MISSING_CONNECTION_KEY_MESSAGE)


def is_stand_in(base_url: str) -> bool:
    """Probe `base_url` without a key, and only on loopback, where the stand-in listens. Any error means False."""
    if parse_host(base_url) not in ("127.0.0.1", "localhost"):
        return False
    try:
        response = httpx2.get(base_url.rstrip("/") + STAND_IN_PATH, timeout=5, trust_env=False)
        return bool(response.status_code == 200 and response.json() == {"model": STAND_IN_MODEL})
    except httpx2.HTTPError, httpx2.InvalidURL, ValueError:
        return False


def is_network_variable(name: str) -> bool:
    """Return whether the environment variable `name` configures a proxy or certificates."""
    return name.upper().endswith("_PROXY") or name.startswith("SSL_")


_get_shared_client = cache_per_process(JevClient)


@cache_per_process
def _get_shared_pool(network_variables: frozenset[tuple[str, str]]) -> ConnectionPool:
    """httpx2 reads `network_variables` from the environment here. Its errors can quote a proxy's password."""
    try:
        return ConnectionPool()
    except ImportError:
        raise SetupError(
            "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY names a SOCKS proxy. Unset it, or run `pip install socksio`."
        ) from None
    except ValueError, httpx2.InvalidURL:
        raise SetupError(
            "ALL_PROXY, HTTPS_PROXY, HTTP_PROXY or NO_PROXY is invalid. Use http://, https:// or socks5://host:port."
        ) from None
    except OSError as error:
        raise SetupError(f"SSL_CERT_FILE or SSL_CERT_DIR cannot be used: {error}") from None


def _is_valid_url(url: str) -> bool:
    try:
        httpx2.URL(url).raw_host.decode().encode("idna")
    except httpx2.InvalidURL, UnicodeError:
        return False
    return True
