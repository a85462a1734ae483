"""Scripted answers, from an in-process judge or from a loopback HTTP server that implements TypeSafe's protocol."""

import json
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from compression import zstd
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import typesafe_sdk as sdk
from pydantic import ValidationError
from pydantic_core import from_json, to_jsonable_python
from typesafe_sdk._schemas.models import SystemOneRequest

from kitaru_jev.errors import MAX_REQUEST_BYTES
from kitaru_jev.jev import Answers
from kitaru_jev.jev.client import STAND_IN_PATH
from kitaru_jev.jev.limits import MAX_LEVELS, MAX_TOKENS, RequestSize
from kitaru_jev.params.model_names import STAND_IN_LIMIT_MESSAGE, STAND_IN_MODEL

# Maps a question name to a probability, a label, (label, confidence), a level, a complete answer dict, or a
# function of the state that returns one of those. Alternatively, one function of (state, name, question).
type Script = Mapping[str, Any] | Callable[[Any, str, dict[str, Any]], Any]


class StubJudge:
    """A judge that returns the scripted `answers`. `calls` records the state and questions of each request."""

    def __init__(self, answers: Script | None = None, model: str = "stub") -> None:
        self.answers = answers or {}
        self.model = model
        self.calls: list[tuple[Any, dict[str, Any]]] = []

    def ask(self, state: Any, questions: Mapping[str, Any]) -> Answers:
        payload = to_jsonable_python(dict(questions))
        self.calls.append((state, payload))
        body = build_response_body(self.answers, self.model, state, payload, len(json.dumps([state, payload])) // 4)
        response = sdk.SystemOneResponse.model_validate_json(json.dumps(body))
        return Answers(response.answers, response.model, response.usage)


def build_response_body(
    script: Script, model: str, state: Any, questions: dict[str, Any], token_count: int
) -> dict[str, Any]:
    """Build the API's response body. A question that `script` omits gets a maximally uncertain answer."""
    answers = {}
    for name, question in questions.items():
        value = script(state, name, question) if callable(script) else script.get(name)
        value = value(state) if callable(value) else value
        answers[name] = value if isinstance(value, dict) else _build_answer(value, question)
    return {"model": model, "answers": answers, "usage": {"input_tokens": token_count, "output_tokens": 0}}


@dataclass(frozen=True)
class Fault:
    """A scripted response, sent after `delay` seconds. A `str` body is sent as HTML, any other as JSON."""

    status: int
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    delay: float = 0

    @classmethod
    def of(cls, status: int, error_type: str, message: str = "", **options: Any) -> Self:
        """Build an error response in TypeSafe's format."""
        detail = {"error_type": error_type} | ({"message": message} if message else {})
        return cls(status, {"detail": detail}, **options)


RESET = Fault(0)  # closes the connection without a response
_RATE_LIMITED = Fault.of(429, "rate_limit_error")


@dataclass(frozen=True)
class ReceivedRequest:
    """A request with its `body` decompressed and the names of its `headers` in lower case."""

    headers: dict[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)


@dataclass
class StandIn:
    """Context manager that runs the server. `env` holds the environment variables that point a client at it.

    Each request consumes the next of `faults`; when none is left, it gets `outage` if set, otherwise `answers`.
    Tokens are estimated as in `check`. The rate limits are shared by all clients.
    """

    answers: Script = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    outage: Fault | None = None
    latency: float = 0
    max_tokens: int = MAX_TOKENS
    requests_per_second: int | None = None
    model: str = STAND_IN_MODEL
    key: str = "stand-in-key-0000"
    keep_requests: bool = True
    requests: list[ReceivedRequest] = field(default_factory=list, repr=False)
    tokens_per_second: int | None = None

    def __enter__(self) -> Self:
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._request_times: deque[float] = deque()
        self._bucket_level, self._bucket_time = 0.0, time.monotonic()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.stand_in = self
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._server.server_port}"

    @property
    def env(self) -> dict[str, str]:
        return {"TYPESAFE_BASE_URL": self.url, "TYPESAFE_API_KEY": self.key}

    def respond(self, path: str, request: ReceivedRequest) -> Fault:
        with self._lock:
            if self.keep_requests:
                self.requests.append(request)
            fault = self.faults.pop(0) if self.faults else self.outage
        try:
            if fault:
                raise _RejectedError(fault)
            body, tokens = self._admit_request(path, request)
        except _RejectedError as error:
            return RESET if self._closed.wait(error.response.delay) else error.response
        if self._closed.wait(self.latency):
            return RESET
        return Fault(200, build_response_body(self.answers, self.model, body["state"], body["questions"], tokens))

    def _admit_request(self, path: str, request: ReceivedRequest) -> tuple[dict[str, Any], int]:
        """Return the parsed body and token count of `request`, or raise `_RejectedError` with the API's response."""
        if path != "/v1/systemone":
            raise _RejectedError(Fault(404, {"detail": "Not Found"}))
        if request.headers.get("authorization") != f"Bearer {self.key}":
            raise _RejectedError(Fault.of(401, "authentication_error", "The API key does not match `StandIn.key`."))
        if len(request.body) > MAX_REQUEST_BYTES:
            raise _RejectedError(Fault(413))
        self._enforce_request_rate()
        body = _parse_body(request.body)
        size = RequestSize.from_request(body["state"], body["questions"])
        if size.is_too_deep:
            raise _build_validation_error((), f"Nested more than {MAX_LEVELS} levels deep", "too_deep")
        is_long_context = request.headers.get("typesafe-danger-zone-long-context") == "true"
        if size.has_too_many_tokens(is_long_context, self.max_tokens):
            message = STAND_IN_LIMIT_MESSAGE if self.model == STAND_IN_MODEL else ""
            raise _RejectedError(Fault.of(400, "max_tokens_exceeded", message))
        self._enforce_token_rate(size.tokens)
        return body, size.tokens

    def _enforce_request_rate(self) -> None:
        with self._lock:
            now = time.monotonic()
            while self._request_times and now - self._request_times[0] >= 1:
                self._request_times.popleft()
            if self.requests_per_second is not None and len(self._request_times) >= self.requests_per_second:
                raise _RejectedError(_RATE_LIMITED)
            self._request_times.append(now)

    def _enforce_token_rate(self, tokens: int) -> None:
        """Apply a leaky bucket of capacity `tokens_per_second`. A larger request needs an empty bucket."""
        if (rate := self.tokens_per_second) is None:
            return
        with self._lock:
            now = time.monotonic()
            self._bucket_level, self._bucket_time = max(0, self._bucket_level - rate * (now - self._bucket_time)), now
            if not rate or self._bucket_level + min(tokens, rate) > rate:
                if self._request_times:
                    self._request_times.pop()  # a rejected request counts against neither limit
                raise _RejectedError(_RATE_LIMITED)
            self._bucket_level += tokens


def _build_answer(value: Any, question: dict[str, Any]) -> dict[str, Any]:
    if question["type"] == "noul":
        return {"type": "noul", "noul": 0.5 if value is None else value}
    criteria = list(question["criteria"])
    if question["type"] == "choice":
        label, confidence = (value, 1.0) if isinstance(value, str) else value or (criteria[0], 0.0)
        uniform_probability = (1 - confidence) / len(criteria)
        probabilities = {name: round(uniform_probability + confidence * (name == label), 2) for name in criteria}
        return {"type": "choice", "choice": label, "confidence": confidence, "probabilities": probabilities}
    score = (len(criteria) - 1) / 2 if value is None else value
    probabilities = {str(level): round(max(0.0, 1 - abs(level - score)), 2) for level in range(len(criteria))}
    legend = {str(level): text for level, text in enumerate(criteria)}
    confidence = max(probabilities.values())
    return {"type": "score", "score": score, "confidence": confidence, "legend": legend, "probabilities": probabilities}


class _RejectedError(Exception):
    def __init__(self, response: Fault) -> None:
        self.response = response


def _parse_body(content: bytes) -> dict[str, Any]:
    try:
        body: dict[str, Any] = from_json(content)
        SystemOneRequest.model_validate(body)
    except ValidationError as error:
        detail = error.errors()[0]
        raise _build_validation_error(detail["loc"], detail["msg"], detail["type"]) from None
    except ValueError as error:
        raise _build_validation_error((), str(error), "json_invalid") from None
    questions = body["questions"].values()
    if any(item["type"] == "box" or (item["type"] == "choice" and not item["criteria"]) for item in questions):
        raise _RejectedError(Fault.of(400, "api_usage_error", "The stand-in rejects `box` and an empty `choice`."))
    return body


def _build_validation_error(path: tuple[int | str, ...], message: str, error_type: str) -> _RejectedError:
    return _RejectedError(Fault(422, {"detail": [{"loc": ["body", *path], "msg": message, "type": error_type}]}))


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    stand_in: StandIn

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may disconnect
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        size = int(headers.get("content-length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionResetError
        if headers.get("content-encoding") == "zstd":
            body = zstd.decompress(body)
        self._write_response(self.server.stand_in.respond(self.path, ReceivedRequest(headers, body)))

    def do_GET(self) -> None:
        """Report `model` at `STAND_IN_PATH`, so that a later run can reuse the stand-in's rows."""
        body = {"model": self.server.stand_in.model}
        self._write_response(Fault(200, body) if self.path == STAND_IN_PATH else Fault(404))

    def _write_response(self, response: Fault) -> None:
        if response is RESET:
            self.close_connection = True
            return
        is_html = isinstance(response.body, str)
        content = b"" if response.body is None else (response.body if is_html else json.dumps(response.body)).encode()
        self.send_response(response.status)
        self.send_header("Content-Type", "text/html" if is_html else "application/json")
        for name, value in {**response.headers, "Content-Length": str(len(content))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, format: str, *args: Any) -> None:
        pass
