"""The judge protocol, and the judge that calls jev."""

import copy
import inspect
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol, Self

import httpx2
import typesafe_sdk as sdk
from pydantic_core import to_json

from kitaru_jev.concurrency import run_async, run_in_thread, run_sync
from kitaru_jev.errors import MAX_REQUEST_BYTES, OVERSIZED_STATE_MESSAGE, REDUCE_STATE_HINT, InputError, TooLargeError
from kitaru_jev.jev.client import JevClient
from kitaru_jev.jev.error_mapping import map_sdk_error
from kitaru_jev.params.model import RequestParams

_LONG_CONTEXT_HEADERS = {"TypeSafe-Danger-Zone-Long-Context": "true"}
# A shorter key is a placeholder for a local server, and may be a substring of a model name.
_MIN_SECRET_KEY_LENGTH = 12
_is_judge_request = ContextVar("is_judge_request", default=False)
_sync_clients: weakref.WeakSet[sdk.TypeSafeClient] = weakref.WeakSet()


class Judge(Protocol):
    """Anything that answers `questions` about `state`. `ask` may also be a coroutine function."""

    def ask(self, state: Any, questions: Mapping[str, Any]) -> Any: ...


class Answers(dict[str, Any]):
    """Answers by question name, with the `model` that produced them and its token `usage`."""

    def __init__(self, answers: Mapping[str, Any], model: str, usage: sdk.Usage) -> None:
        super().__init__(answers)
        self.model = model
        self.usage = usage


class JevJudge:
    """A judge that calls jev. It is safe to share between threads, and to use after a fork.

    Without `client` it reads the TYPESAFE_* environment variables, and retries transient errors for 280 s.
    A `client` that you pass keeps its own retry policy.
    """

    def __init__(
        self,
        client: sdk.TypeSafeClient | JevClient | None = None,
        model: str | None = None,
        *,
        long_context: bool | Literal["auto"] = False,
    ) -> None:
        if isinstance(client, sdk.AsyncTypeSafeClient | str):
            raise InputError(f"`client` must be a TypeSafeClient, not {type(client).__name__}. Or omit it.")
        if isinstance(client, sdk.TypeSafeClient):
            _sync_clients.add(client)
        self.client = client or JevClient.from_env(os.environ)
        self.model = model
        self.long_context = long_context

    def with_settings(self, **settings: object) -> Self:
        """Return a view of this judge with `settings` overridden, which shares its class and its other attributes.

        Assigning them would affect the judge's other users, and a copy would not share a subclass's counters.
        """
        overrides = {name: property(partial(lambda value, _: value, value)) for name, value in settings.items()}
        view = copy.copy(self)
        view.__class__, view.__dict__ = type(type(self).__name__, (type(self),), overrides), self.__dict__
        return view

    def ask(self, state: Any, questions: Mapping[str, Any]) -> Answers:
        """Send `state` as it is, without masking, and block until jev has answered `questions`."""
        if isinstance(self.client, JevClient):
            return run_sync(self._ask_async(self.client, state, questions))
        key = self.client._config.api_key  # the SDK has no public accessor, and a response may echo the key
        with self._prepare_request(state, questions, key) as options:
            return _parse_response(self.client.system_one(state, questions, **options), key)

    async def _ask_async(self, client: JevClient, state: Any, questions: Mapping[str, Any]) -> Answers:
        with self._prepare_request(state, questions, client.key) as options:
            return _parse_response(await client.send_request(state, questions, **options), client.key)

    @contextmanager
    def _prepare_request(self, state: Any, questions: Mapping[str, Any], key: str) -> Iterator[dict[str, Any]]:
        """Check the request's size, yield the options for `system_one`, and map the SDK's errors."""
        if len(to_json([state, dict(questions)], fallback=str)) > MAX_REQUEST_BYTES:
            raise TooLargeError(OVERSIZED_STATE_MESSAGE)
        long_context = self.long_context is True
        try:
            with _is_judge_request.set(True):
                yield {"model": self.model, "extra_headers": _LONG_CONTEXT_HEADERS if long_context else None}
        except sdk.TypeSafeError as error:
            raise map_sdk_error(error, key, long_context=long_context) from None


_DEFAULT_ASK = JevJudge.ask


def create_judge(client: JevClient, params: RequestParams) -> JevJudge:
    return JevJudge(client, params.model, long_context=params.long_context)


async def ask_judge(judge: Judge, state: Any, questions: Mapping[str, Any]) -> Mapping[str, Any]:
    """Call `judge.ask` without blocking the package's loop. Only a sync `ask` of the caller's needs a thread."""
    answers: Mapping[str, Any]
    has_default_ask = getattr(judge.ask, "__func__", None) is _DEFAULT_ASK
    if has_default_ask and isinstance(judge, JevJudge) and isinstance(judge.client, JevClient):
        answers = await run_async(judge._ask_async(judge.client, state, questions))
    elif inspect.iscoroutinefunction(judge.ask):
        answers = await judge.ask(state, questions)
    else:
        answers = await run_in_thread(judge.ask, state, questions)
    return answers


def _parse_response(response: sdk.SystemOneResponse, key: str) -> Answers:
    body = response.raw_http_response.json()
    if body.get("truncated") or body["usage"].get("truncated"):
        raise TooLargeError(f"The server cut the state short, so its answer is not used. {REDUCE_STATE_HINT}.")
    model = response.model.replace(key, "[key]") if len(key) >= _MIN_SECRET_KEY_LENGTH else response.model
    return Answers(response.answers, model, response.usage)


def _replace_pools() -> None:
    """Reconnect callers' SDK clients in a forked child, which would otherwise read its parent's responses.

    Neither the SDK nor httpx2 has a public way to replace a client's connection pool.
    """
    for client in list(_sync_clients):
        http = client._http_client
        http.cookies = httpx2.Cookies(http.cookies)  # a thread of the parent may have been using the jar
        for transport in (http._transport, *http._mounts.values()):
            if isinstance(transport, httpx2.HTTPTransport):
                # httpcore2 stores each constructor argument as `_name`.
                pool_type, attributes = type(transport._pool), vars(transport._pool)
                names = [name for name in inspect.signature(pool_type).parameters if f"_{name}" in attributes]
                transport._pool = pool_type(**{name: attributes[f"_{name}"] for name in names})


def _redact_logged_body(record: logging.LogRecord) -> bool:
    """At DEBUG the SDK logs bodies, which contain session content and may echo the key."""
    if _is_judge_request.get() and isinstance(record.args, dict) and "body" in record.args:
        record.args = {**record.args, "body": "withheld", "truncated": ""}
    return True


logging.getLogger("typesafe_sdk").addFilter(_redact_logged_body)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_pools)
