import asyncio
import json
import logging
import os
import socket
import sys
import threading
import uuid

import pytest
import typesafe_sdk as sdk
from pytest_socket import SocketConnectBlockedError
from support import NOUL, PARAMS, SHARED, requires_shared, wait_until

from kitaru_jev import JevError, JevJudge, evaluate
from kitaru_jev.concurrency import map_concurrently, run_in_thread, run_sync, wait_for_first
from kitaru_jev.errors import InputError, SetupError
from kitaru_jev.jev import JevClient
from kitaru_jev.jev.client import MAX_REQUESTS_IN_FLIGHT
from kitaru_jev.jev.error_mapping import is_setup_error
from kitaru_jev.jev.judge import ask_judge
from kitaru_jev.testing import Fault, StandIn, make_session

STATE = {"final_answer": "Hello"}
QUESTIONS = {"q": sdk.Noul(instructions="Polite?")}
SESSION = make_session("Hi", "Hello")
ANSWER = {"model": "jev-1.13.0", "answers": {"polite": {"type": "noul", "noul": 0.9}}, "usage": {"input_tokens": 1204}}


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("TYPESAFE_API_KEY", key := uuid.uuid4().hex)
    return key


@pytest.fixture
def api(httpx2_mock, key):
    return httpx2_mock.post("http://127.0.0.1:9/v1/systemone")


def build_error_body(error_type, message=None):
    return {"json": {"detail": {"error_type": error_type, "message": message}}}


def test_request_body_headers_and_explanation(api, key):
    api.respond(json=ANSWER)
    [row] = evaluate(SESSION, **PARAMS, long_context=True)
    request = api.calls.last.request
    assert json.loads(request.content) == {
        "model": "jev-1.13.0",
        "state": {"request": "Hi", "tool_calls": [], "final_answer": "Hello"},
        "questions": {"polite": {"type": "noul", "instructions": NOUL["instructions"]}},
    }
    assert request.headers["authorization"] == f"Bearer {key}"
    assert request.headers["typesafe-danger-zone-long-context"] == "true"
    assert (
        row.explanation
        == "jev-1.13.0 · p(yes)=0.90 · pass: p(yes)=0.90 is at or above 0.80 · long context · request of 1,204 tokens"
    )


@pytest.mark.parametrize(
    ("status", "response", "cause"),
    [
        (400, build_error_body("max_tokens_exceeded"), "more tokens than jev reads"),
        (400, {"json": {"error": {"message": '{"detail":{"error_type":"max_tokens_exceeded"}}'}}}, "more tokens"),
        (413, {}, "too large for the server"),
        (413, {"json": {"detail": "state too large (90000 > 50000 chars)"}}, "too large for the server"),
        (400, {"json": {"error": "prompt exceeds context length"}}, "more tokens than this server"),
        (200, {"json": ANSWER | {"usage": {"truncated": True}}}, "cut the state"),
        (200, {"json": ANSWER | {"truncated": True}}, "cut the state"),
    ],
)
def test_oversized_or_truncated_state_is_unavailable(api, status, response, cause):
    api.respond(status, **response)
    [row] = evaluate(SESSION, **PARAMS)
    assert row.value == "unavailable"
    assert row.score is None
    assert row.passed is None
    assert api.call_count == 1
    assert cause in row.explanation


@pytest.mark.parametrize(
    ("status", "response", "cause", "stops_run"),
    [
        (401, build_error_body("authentication_error"), "refused the API key", True),
        (403, build_error_body("authentication_error"), "received no API key", True),
        (403, {"html": "<html>Sorry, you have been blocked</html>"}, "firewall", False),
        (402, build_error_body("billing_error"), "no credit", True),
        (400, build_error_body("api_usage_error", "Unknown model: jev-9"), "does not know the model", True),
        (400, build_error_body("api_usage_error", "Request contains invalid Unicode text."), "invalid Unicode", False),
        (
            422,
            {"json": {"detail": [{"loc": ["body", "state"], "msg": "Bad", "input": "ECHO"}]}},
            "body.state: Bad",
            False,
        ),
        (400, {"json": {"error": {"message": "This model's context is 9 tokens"}}}, "refused the request", False),
        (413, {"json": {"detail": "too many questions (65 > 64)"}}, "fewer questions", True),
        (400, build_error_body("api_usage_error", "Odd text [jev setup]"), "refused the request", False),
        (404, {}, "no TypeSafe API at this address", True),
        (200, {"html": "<html>ECHO</html>"}, "not a TypeSafe answer", False),
    ],
)
def test_permanent_error_is_classified_and_not_retried(api, status, response, cause, stops_run):
    api.respond(status, **response)
    with pytest.raises(JevError, match=cause) as raised:
        evaluate(SESSION, **PARAMS)
    assert api.call_count == 1
    assert "ECHO" not in str(raised.value)
    assert isinstance(raised.value, SetupError) is is_setup_error(str(raised.value)) is stops_run


class SubclassedJudge(JevJudge):
    def ask(self, state, questions):
        return super().ask(state, questions)


@pytest.mark.parametrize("judge_type", [JevJudge, SubclassedJudge])
def test_cancelled_request_is_not_retried(jev, judge_type):
    jev.outage = Fault(503, headers={"retry-after-ms": "200"})

    async def cancel_after_first_attempt():
        await wait_for_first(ask_judge(judge_type(), STATE, QUESTIONS), run_in_thread(wait_until, lambda: jev.requests))
        await asyncio.sleep(0.1)  # for an attempt that was already being sent
        attempt_count = len(jev.requests)
        await asyncio.sleep(0.4)
        return len(jev.requests) - attempt_count

    assert run_sync(cancel_after_first_attempt()) == 0


def test_concurrent_requests_use_no_threads_and_a_bounded_number_of_connections(jev):
    thread_names, judge = set(), JevJudge()

    def record_threads(state):
        thread_names.update(thread.name for thread in threading.enumerate())
        return 0.5

    jev.answers, jev.latency = {"q": record_threads}, 0.05
    existing_names = {thread.name for thread in threading.enumerate()} | {"kitaru-jev"}
    run_sync(map_concurrently(lambda state: ask_judge(judge, state, QUESTIONS), [STATE] * 200, 200))
    new_names = thread_names - existing_names
    assert all("process_request_thread" in name for name in new_names)  # the stand-in's, one per connection
    assert 1 < len(new_names) <= MAX_REQUESTS_IN_FLIGHT


def test_ask_works_inside_a_running_loop(jev):
    async def ask_in_loop():
        return JevJudge().ask(STATE, QUESTIONS)

    assert asyncio.run(ask_in_loop()).model == "stand-in"


def test_async_judge_is_awaited():
    class AsyncJudge:
        async def ask(self, state, questions):
            return {"q": state}

    assert run_sync(ask_judge(AsyncJudge(), STATE, QUESTIONS)) == {"q": STATE}


def test_async_sdk_client_is_rejected(key):
    with pytest.raises(InputError, match="must be a TypeSafeClient"):
        JevJudge(sdk.AsyncTypeSafeClient())


def test_errors_rows_and_logs_contain_no_key_nul_or_session_content(api, key, caplog):
    caplog.set_level(logging.DEBUG, "typesafe_sdk")
    api.respond(401, **build_error_body("authentication_error", f"Bad key {key}\0"))
    with pytest.raises(JevError) as raised:
        evaluate(make_session("PRIVATE", "Hello"), **PARAMS)
    api.respond(json=ANSWER | {"model": f"jev\0{key}"})
    output = str(raised.value) + evaluate(SESSION, **PARAMS)[0].explanation + caplog.text
    assert "systemone" in caplog.text
    assert [leak for leak in (key, "\0", "PRIVATE") if leak in output] == []


@pytest.mark.parametrize(("value", "message"), [("", "No TypeSafe API key"), ("two words", "cannot be used")])
def test_missing_or_malformed_key_is_a_setup_error(monkeypatch, value, message):
    monkeypatch.setenv("TYPESAFE_API_KEY", value)
    with pytest.raises(SetupError, match=message) as raised:
        evaluate(SESSION, **PARAMS)
    assert is_setup_error(f"Evaluator 'x' raised an error: {raised.value}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TYPESAFE_BASE_URL", "127.0.0.1:9"),
        ("TYPESAFE_BASE_URL", "http://127.0.0.1:port"),
        ("TYPESAFE_BASE_URL", "http://127..1"),
        ("ALL_PROXY", "socks://me:PRIVATE@127.0.0.1:9"),
        ("HTTPS_PROXY", "http://me:PRIVATE@127.0.0.1:port"),
    ],
)
def test_malformed_url_is_a_setup_error(monkeypatch, key, name, value):
    monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=name) as raised:
        JevClient.from_env(os.environ)
    assert is_setup_error(str(raised.value))
    assert "PRIVATE" not in str(raised.value)


def test_socks_proxy_without_socksio_is_a_setup_error(monkeypatch, key):
    monkeypatch.setitem(sys.modules, "socksio", None)
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:9")
    with pytest.raises(SetupError, match="pip install socksio"):
        evaluate(SESSION, **PARAMS)


@pytest.mark.parametrize(("address", "encoding"), [("https://api.typesafe.ai", "zstd"), ("http://127.0.0.1:9", None)])
def test_body_is_compressed_only_for_typesafe(httpx2_mock, key, address, encoding):
    route = httpx2_mock.post(f"{address}/v1/systemone").respond(json=ANSWER)
    JevJudge(JevClient(key, address, "jev-1.13.0")).ask("long " * 1000, {"polite": sdk.Noul(instructions="Polite?")})
    assert route.calls.last.request.headers.get("content-encoding") == encoding


def test_connection_url_receives_only_the_connection_key(jev):
    with StandIn(key="the-connection-key") as other:
        with pytest.raises(SetupError, match="never sent"):
            JevClient.from_connection({"TYPESAFE_BASE_URL": other.url})
        JevJudge(JevClient.from_connection(other.env)).ask(STATE, QUESTIONS)
    assert [request.headers["authorization"] for request in other.requests] == ["Bearer the-connection-key"]


@pytest.mark.slow
def test_state_over_32_mib_is_not_uploaded(jev):
    [row] = evaluate(make_session("Hi", "many words " * 3_100_000), **PARAMS)
    assert row.value == "unavailable"
    assert jev.requests == []


def test_judge_uses_a_provided_sdk_client_with_zstd(jev):
    jev.answers = {"q": 0.25}
    with sdk.TypeSafeClient(compression="zstd") as client:
        answers = JevJudge(client, "jev-1.14.0").ask("long " * 1000, {"q": sdk.Noul(instructions="Long?")})
    assert answers["q"].noul == 0.25
    assert answers.model == "stand-in"
    assert 1200 < answers.usage.input_tokens < 1400
    assert jev.requests[0].headers["content-encoding"] == "zstd"
    assert jev.requests[0].json["model"] == "jev-1.14.0"


def test_long_context_raises_the_stand_in_token_limit(jev):
    session = make_session("Hi", "many words " * 20_000)
    assert [evaluate(session, **PARAMS, long_context=value)[0].value for value in (False, True)] == [
        "unavailable",
        None,
    ]


@requires_shared
def test_recorded_401_response_is_a_setup_error(jev):
    jev.faults.append(Fault(**json.loads((SHARED / "jev-replies/10-401-bad-key.json").read_text())["response"]))
    with pytest.raises(SetupError, match="refused the API key"):
        evaluate(SESSION, **PARAMS)


@pytest.mark.filterwarnings("ignore:A test tried to use socket")
def test_socket_guard_blocks_unlisted_addresses():
    with socket.socket() as probe, pytest.raises(SocketConnectBlockedError):
        probe.connect(("127.0.0.2", 9))  # not on the list, and harmless if the guard were off


@pytest.mark.live
def test_hosted_jev_distinguishes_polite_from_rude():
    replies = ["Thank you for waiting. I am glad to help.", "Go away, you fool."]
    assert [evaluate(make_session("Hi", response), **PARAMS)[0].passed for response in replies] == [True, False]
