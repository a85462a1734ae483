"""Retries, against a mock transport and against a real Kitaru behind a proxy that drops responses."""

import asyncio
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import respx
from kitaru.client.exceptions import APIError
from support import PARAMS, make_sessions, start_dedicated_kitaru, write_json

from kitaru_jev.storage.server.retry import RetryingKitaruClient, is_unavailable

MAINTENANCE_PAGE = httpx.Response(200, html="<h1>Back soon</h1>")


@contextmanager
def start_proxy(url, intercept):
    """`intercept(call_name, response)` returns the response to send, or None to close the connection."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            response = client.request(self.command, self.path, content=body, headers=dict(self.headers))
            status = re.search(r'"status": ?"(\w+)"', body.decode())
            call_name = status[1] if status else f"{self.command} {self.path.partition('?')[0].rpartition('/')[2]}"
            if response := intercept(call_name, response):
                self.send_response_only(response.status_code)
                self.send_header("Content-Type", response.headers.get("Content-Type", ""))
                self.end_headers()
                self.wfile.write(response.content)

        do_GET = do_POST = do_PATCH = do_DELETE = forward_request

    with httpx.Client(base_url=url) as client, ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_through_proxy(cli, kitaru, intercept, *options):
    with start_proxy(kitaru.throwaway.url, intercept) as url:
        selection = "--agent", kitaru.name, "--server", url
        return cli("run", write_json("params.json", PARAMS), "--evaluator", kitaru.name, *selection, "--json", *options)


def assert_each_session_is_judged_once(cli, kitaru, jev, intercept, session_count):
    ids = kitaru.record_sessions(make_sessions(session_count))
    result = run_through_proxy(cli, kitaru, intercept)
    assert result.status == 0, result.err
    assert result.json["sessions"]["judged"] == session_count
    assert sorted(row.session_id for row in kitaru.list_rows(ids)) == sorted(ids)
    assert len(jev.requests) == session_count


def test_run_judges_each_session_once_when_the_first_response_of_every_call_is_lost(cli, kitaru, jev):
    call_names = set()

    def intercept(call_name, response):
        if call_name in call_names:
            return response
        call_names.add(call_name)
        return MAINTENANCE_PAGE if call_name == "GET full" else None

    assert_each_session_is_judged_once(cli, kitaru, jev, intercept, 4)
    assert {"POST workers", "POST evaluations", "POST claim", "GET full", "running", "completed"} <= call_names


@pytest.mark.server
def test_task_update_is_retried_after_the_heartbeat_expires_but_before_the_sweep(cli, jev, monkeypatch):
    status_codes = []

    def intercept(call_name, response):
        if call_name == "running":
            status_codes.append(response.status_code)
            if len(status_codes) == 1:
                time.sleep(1.5)
                return None
        return response

    monkeypatch.setenv("KITARU_WORKER_HEARTBEAT_INTERVAL", "600")
    settings = {"TASK_HEARTBEAT_TIMEOUT_SECONDS": 1, "TASK_SWEEP_INTERVAL_SECONDS": 600}
    with start_dedicated_kitaru(monkeypatch, **settings) as kitaru:
        assert_each_session_is_judged_once(cli, kitaru, jev, intercept, 1)
    assert status_codes == [200, 409]


def test_run_cancels_its_jobs_after_http_403(cli, kitaru):
    job_ids = []

    def intercept(call_name, response):
        if call_name == "POST evaluations":
            job_ids.append(response.json()["id"])
        return httpx.Response(403, json={}) if call_name == "GET tasks" and len(job_ids) == 3 else response

    kitaru.record_sessions(make_sessions(60))
    assert run_through_proxy(cli, kitaru, intercept, "--no-worker").status == 1
    assert [kitaru.run(kitaru.client.jobs.get(job_id)).status for job_id in job_ids] == ["canceled"] * 3


def test_deleted_job_fails_its_sessions_without_aborting_the_run(cli, kitaru):
    def intercept(call_name, response):
        if call_name == "POST workers" and (job_id := response.json()["worker"]["scope"]["job_id"]):
            job_url = f"{kitaru.throwaway.url}/api/v1/jobs/{job_id}"
            httpx.post(f"{job_url}/cancel").raise_for_status()
            httpx.delete(job_url).raise_for_status()
        return response

    kitaru.record_sessions(make_sessions(2))
    result = run_through_proxy(cli, kitaru, intercept, "--no-worker")
    assert result.status == 1
    assert result.json["sessions"]["failed"] == 2
    assert "job was deleted" in result.out


@pytest.mark.parametrize(
    ("failure", "health_status_code", "outage_seconds", "expected_seconds"),
    [
        (httpx.ConnectError, 503, 90, 90),
        (httpx.ConnectError, 503, 600, 120),
        (httpx.Response(503), 503, 90, 90),
        (httpx.Response(500), 503, 90, 90),
        (httpx.Response(500), 200, 90, 5),
    ],
)
def test_outage_is_retried_for_120_seconds_and_http_500_from_a_healthy_server_for_5(
    monkeypatch, caplog, failure, health_status_code, outage_seconds, expected_seconds
):
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    def iter_responses():
        yield httpx.Response(200)
        while sum(delays) < outage_seconds:
            yield failure
        yield httpx.Response(200)

    async def send_two_requests():
        async with RetryingKitaruClient("http://user:password@127.0.0.1:9") as client:
            await client.request("GET", "/resource")
            [outcome] = await asyncio.gather(client.request("GET", "/resource"), return_exceptions=True)
            return outcome

    with monkeypatch.context() as clock, respx.mock(assert_all_called=False) as router:
        clock.setattr(asyncio, "sleep", record_delay)
        clock.setattr(time, "monotonic", lambda: sum(delays))
        router.get(path="/health").respond(health_status_code)
        router.get(path="/resource").side_effect = iter_responses()
        outcome = asyncio.run(send_two_requests())
    assert isinstance(outcome, httpx.Response) == (expected_seconds == outage_seconds), outcome
    assert expected_seconds <= sum(delays) <= expected_seconds + 2
    assert caplog.text.count("Kitaru server http://127.0.0.1:9 is unavailable") == (expected_seconds > 5)


def test_is_unavailable_excludes_rejected_requests():
    status_codes = 400, 401, 404, 408, 409, 429, 500, 503, 522
    assert [code for code in status_codes if is_unavailable(APIError(code, ""))] == [408, 429, 500, 503, 522]
    assert is_unavailable(httpx.ConnectError(""))
    assert not is_unavailable(ValueError())
