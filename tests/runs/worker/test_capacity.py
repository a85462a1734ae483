"""Workers under a rate limit: large fleets in virtual time, and one worker on a real Kitaru."""

import pytest
from simulated_fleet import simulate_fleet
from support import make_sessions, start_dedicated_kitaru, wait_until

from kitaru_jev.testing import Fault, StandIn

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("worker_count", "token_range", "seconds"), [(7, (1000, 30_000), 600), (60, (2000, 6000), 300)]
)
def test_no_task_of_a_moderate_load_is_requeued(worker_count, token_range, seconds):
    assert simulate_fleet(worker_count, token_range, seconds).requeued_count == 0


@pytest.mark.parametrize("token_range", [(1000, 30_000), (25_000, 25_000)])
def test_thirty_workers_requeue_some_tasks_and_fail_none(token_range):
    result = simulate_fleet(30, token_range, 600)
    assert result.requeued_count > 0
    assert result.failed_count == 0


@pytest.mark.server
def test_at_the_deadline_only_a_rate_limited_task_is_requeued_and_both_fail_with_their_cause(monkeypatch):
    settings = {"TASK_HEARTBEAT_TIMEOUT_SECONDS": 2, "TASK_SWEEP_INTERVAL_SECONDS": 1}
    with (
        StandIn(outage=Fault.of(429, "rate_limit_error", headers={"Retry-After": "600"})) as rate_limited,
        StandIn(latency=600) as unresponsive,
        start_dedicated_kitaru(monkeypatch, EVALUATOR_TASK_TIMEOUT_SECONDS=3, **settings) as kitaru,
    ):
        kitaru.start_resident_worker(env={"KITARU_WORKER_HEARTBEAT_INTERVAL": "0.2"})
        ids = kitaru.record_sessions(make_sessions(1))
        kitaru.register_evaluator()
        jobs = [
            kitaru.submit_job(ids, connection=kitaru.create_connection(api)) for api in (rate_limited, unresponsive)
        ]
        [requeued], [timed_out] = map(kitaru.wait_for_job, jobs)
    assert (requeued.status, requeued.attempt) == ("failed", 3)
    assert "rate limit did not lift" in requeued.error
    assert (timed_out.status, timed_out.attempt) == ("failed", 1)
    assert timed_out.error == "TypeSafe did not reply in time. Retries did not help; run the evaluation again later."


def test_a_rate_limited_connection_does_not_block_another(kitaru, jev):
    kitaru.start_resident_worker(env={"KITARU_WORKER_DRAIN_TIMEOUT": "0.1"})
    ids = kitaru.record_sessions(make_sessions(23))
    kitaru.register_evaluator()
    with StandIn(outage=Fault.of(429, "rate_limit_error")) as rate_limited:
        blocked_job = kitaru.submit_job(ids[:3], connection=kitaru.create_connection(rate_limited))
        wait_until(lambda: len(rate_limited.requests) > 6)
        tasks = kitaru.wait_for_job(kitaru.submit_job(ids[3:], connection=kitaru.create_connection(jev)))
        assert {task.status for task in tasks} == {"completed"}
        assert {task.status for task in kitaru.list_tasks(blocked_job)} == {"running"}
        kitaru.run(kitaru.client.jobs.cancel(blocked_job.id))
