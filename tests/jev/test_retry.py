import asyncio
import math
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import httpx2
import pytest
import typesafe_sdk as sdk
from simulated_time import run_in_virtual_time

from kitaru_jev import JevError, JevJudge
from kitaru_jev.concurrency import cancel_tasks, get_loop_time
from kitaru_jev.errors import SetupError
from kitaru_jev.jev import JevClient, request_scope
from kitaru_jev.jev.client import MAX_REQUESTS_IN_FLIGHT, ConnectionPool
from kitaru_jev.jev.error_mapping import is_rate_limit_error, is_transient_error, map_sdk_error
from kitaru_jev.jev.retry import DeadlineExceededError
from kitaru_jev.testing import RESET, Fault

STATE = {"final_answer": "Hello"}
QUESTIONS = {"q": sdk.Noul(instructions="Polite?")}
ANSWER = {"model": "jev-1.13.0", "answers": {"q": {"type": "noul", "noul": 0.9}}, "usage": {"input_tokens": 1204}}
NO_RESPONSE = "no response"


class Outcome(NamedTuple):
    error: str | None
    seconds: float
    attempt_count: int


def create_client(respond):
    return JevClient(
        "api-key", "http://127.0.0.1:9", "jev", pool=ConnectionPool(transport=httpx2.MockTransport(respond))
    )


def simulate_outage(failure, seconds):
    """Send one request to an API that fails for `seconds`. `failure` is a response's fields, or an exception type."""
    attempts = []

    async def respond(request):
        attempts.append(request)
        if get_loop_time() >= seconds:
            return httpx2.Response(200, json=ANSWER)
        if isinstance(failure, dict):
            return httpx2.Response(**failure)
        if failure is NO_RESPONSE:
            await asyncio.Event().wait()
        raise failure("scripted")

    async def send_request():
        try:
            await create_client(respond).send_request(STATE, QUESTIONS)
        except sdk.TypeSafeError as error:
            return Outcome(str(map_sdk_error(error, "api-key", long_context=False)), get_loop_time(), len(attempts))
        return Outcome(None, get_loop_time(), len(attempts))

    return run_in_virtual_time(send_request())


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ({"status_code": 429, "headers": {"Retry-After": "45"}}, "rate limit did not lift"),
        ({"status_code": 503, "json": {"detail": {"error_type": "model_unavailable"}}}, "model is unavailable"),
        ({"status_code": 529, "json": {"detail": {"error_type": "system_overloaded"}}}, "overloaded"),
        ({"status_code": 502, "html": "<html>Bad gateway</html>"}, "server error"),
        (httpx2.ConnectError, "could not be reached"),
        (NO_RESPONSE, "did not reply in time"),
    ],
)
def test_a_persistent_error_is_raised_before_the_task_timeout(failure, cause):
    outcome = simulate_outage(failure, math.inf)
    assert cause in outcome.error
    assert outcome.seconds == pytest.approx(280)
    assert is_transient_error(outcome.error)
    assert is_rate_limit_error(outcome.error) is cause.startswith("rate limit")


@pytest.mark.parametrize("status_code", [429, 503])
@pytest.mark.parametrize("headers", [{}, {"Retry-After": "0"}])
def test_a_one_minute_outage_is_retried_with_backoff(status_code, headers):
    outcome = simulate_outage({"status_code": status_code, "headers": headers}, 60)
    assert outcome.error is None
    assert 60 <= outcome.seconds < 80
    assert outcome.attempt_count < 30


def test_retry_after_is_honoured():
    assert simulate_outage({"status_code": 429, "headers": {"Retry-After": "45"}}, 1) == Outcome(None, 45, 2)


def test_an_attempt_times_out_after_one_minute_and_is_retried():
    assert simulate_outage(NO_RESPONSE, 1) == Outcome(None, pytest.approx(60, abs=0.1), 2)


def test_a_connection_reset_is_retried(jev):
    jev.faults.append(RESET)
    assert JevJudge().ask(STATE, QUESTIONS).model == "stand-in"
    assert len(jev.requests) == 2


@pytest.mark.parametrize(
    "prefix",
    [b"HTTP/1.1 200 OK\r\nX-Slow: ", b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n"],
    ids=["headers", "body"],
)
def test_a_slow_response_is_closed_at_the_task_deadline(prefix):
    def send_slowly():
        with server.accept()[0] as peer, suppress(ConnectionError):
            peer.sendall(prefix)
            for _ in range(1500):
                time.sleep(0.02)
                peer.sendall(b"x")
            pytest.fail("the connection stayed open")

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as threads:
        server.settimeout(30)
        sending = threads.submit(send_slowly)
        judge = JevJudge(JevClient("key", f"http://127.0.0.1:{server.getsockname()[1]}", "jev"))
        with request_scope(1), pytest.raises(JevError, match="did not reply in time"):
            judge.ask(STATE, QUESTIONS)
        sending.result()


def test_the_task_deadline_raises_the_last_error(jev):
    jev.outage = Fault(529)
    with request_scope(1), pytest.raises(JevError, match="overloaded"):
        JevJudge().ask(STATE, QUESTIONS)


def test_nothing_is_sent_after_the_task_deadline(jev):
    with request_scope(0), pytest.raises(DeadlineExceededError):
        JevJudge().ask(STATE, QUESTIONS)
    assert jev.requests == []


@pytest.mark.parametrize("is_reachable", [True, False])
def test_only_failed_attempts_count_as_an_outage(is_reachable):
    async def respond(request):
        if not is_reachable:
            raise httpx2.ConnectError("scripted")
        return await asyncio.sleep(50, httpx2.Response(200, json=ANSWER))

    async def get_availability_error():
        client = create_client(respond)
        request = asyncio.create_task(client.send_request(STATE, QUESTIONS))
        await asyncio.sleep(30)
        try:
            client.check_availability()
        except SetupError as error:
            return str(error)
        finally:
            await cancel_tasks([request])

    error = run_in_virtual_time(get_availability_error())
    assert error is None if is_reachable else "has not answered for 15 s" in error


def test_all_clients_of_a_pool_share_one_limit_on_requests_in_flight():
    in_flight, counts = set(), []

    async def respond(request):
        assert "cookie" not in request.headers
        in_flight.add(request)
        counts.append(len(in_flight))
        await asyncio.sleep(1)
        in_flight.remove(request)
        return httpx2.Response(200, json=ANSWER, headers={"Set-Cookie": "account=1"})

    async def send_requests():
        pool = ConnectionPool(transport=httpx2.MockTransport(respond))
        clients = [JevClient(key, "http://127.0.0.1:9", "jev", pool=pool) for key in "abc"]
        await asyncio.gather(*(client.send_request(STATE, QUESTIONS) for client in clients * 100))
        await clients[0].send_request(STATE, QUESTIONS)

    run_in_virtual_time(send_requests())
    assert len(counts) == 301
    assert max(counts) == MAX_REQUESTS_IN_FLIGHT
