"""The resident worker, on a real Kitaru."""

import asyncio
import signal
from collections import Counter
from pathlib import Path

import pytest
from kitaru.api_models.v1.connection import ConnectionCreateRequest
from kitaru.api_models.v1.experiment_run import ExperimentRunCreateRequest
from kitaru.api_models.v1.replay import BaselineEvaluationMode
from kitaru.api_models.v1.task import TaskSpecResponse
from kitaru.worker.task_runner import TaskRunner
from support import NOUL, SCORE, make_sessions, wait_until

from kitaru_jev.runs.registration import REQUIREMENT
from kitaru_jev.runs.worker.capacity import MAX_SESSION_BYTES, Capacity
from kitaru_jev.runs.worker.executor import check_kitaru_compatibility, get_rubric_type
from kitaru_jev.runs.worker.resident import WorkerIdentity, build_worker_scope
from kitaru_jev.testing import Fault, StandIn


@pytest.mark.parametrize("replacement", [None, lambda self, claimed, canceled, lease: None])
def test_incompatible_kitaru_internals_are_reported_at_startup(cli, monkeypatch, replacement):
    check_kitaru_compatibility()
    monkeypatch.setenv("KITARU_API_URL", "http://127.0.0.1:9")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(TaskRunner, "execute", replacement)
    result = cli("worker")
    assert result.status == 2
    assert "needs kitaru.worker.task_runner.TaskRunner.execute" in result.err


@pytest.mark.parametrize(
    ("plugin", "env", "in_process"),
    [
        ({}, {"TYPESAFE_BASE_URL": "x"}, True),
        ({"requirement": "kitaru-jev==0.1.0+local"}, {}, False),
        ({"requirement": REQUIREMENT.removesuffix("+local")}, {}, False),
        ({"requirement": REQUIREMENT.replace("==", "-plus==")}, {}, False),
        ({"entrypoint": "kitaru_jev.plugin:evaluate"}, {}, False),
        ({}, {"https_proxy": "x"}, False),
    ],
)
def test_only_this_exact_release_is_judged_in_process(plugin, env, in_process):
    package = {"type": "package", "requirement": REQUIREMENT, "entrypoint": "kitaru_jev:evaluate"}
    details = {
        "kind": "evaluator",
        "evaluator_name": "e",
        "params": {},
        "plugin": package | plugin,
        "input_session_id": "0" * 32,
    }
    spec = TaskSpecResponse(
        task_id="0" * 32, kind="evaluator", timeout_seconds=1, env=env, secret_env={}, details=details
    )
    assert (get_rubric_type(spec) is not None) is in_process


def test_other_typesafe_tasks_run_in_a_subprocess_and_the_rest_stay_pending(kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(1))
    script = Path("script.py").resolve()
    script.write_text(
        "from kitaru.task.evaluator import EvaluationResult\ndef judge(session): "
        "return EvaluationResult(True, name='ran')"
    )
    for suffix, provider in (("typesafe", ["--provider", "typesafe"]), ("other", [])):
        kitaru.run_command(
            "evaluator", "register", f"{kitaru.name}-{suffix}", "--script", script, "--entrypoint", "judge", *provider
        )
    kitaru.register_evaluator()
    unclaimed_jobs = [kitaru.submit_job(ids, {}, evaluator=f"{kitaru.name}-other"), kitaru.submit_job(ids)]
    kitaru.start_resident_worker()
    kitaru.wait_for_job(kitaru.submit_job(ids, {}, evaluator=f"{kitaru.name}-typesafe"))
    assert [row.name for row in kitaru.list_rows(ids)] == ["ran"]
    for job in unclaimed_jobs:
        assert [task.status for task in kitaru.list_tasks(job)] == ["pending"]
        kitaru.run(kitaru.client.jobs.cancel(job.id))


def test_each_task_uses_its_connection(kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(12))
    kitaru.register_evaluator()
    with StandIn(key="first-key") as first, StandIn(key="second-key") as second:
        jobs = [
            kitaru.submit_job(ids[n::3], connection=api and kitaru.create_connection(api))
            for n, api in enumerate((first, second, None))
        ]
        kitaru.start_resident_worker(env=jev.env)
        assert {task.status for job in jobs for task in kitaru.wait_for_job(job)} == {"completed"}
        for n, api in enumerate((first, second, jev)):
            assert {request.json["state"]["request"] for request in api.requests} == {
                f"Question {i}" for i in range(n, 12, 3)
            }


def test_connection_url_never_receives_the_worker_key(kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(1))
    kitaru.register_evaluator()
    kitaru.start_resident_worker(env=jev.env)
    with StandIn(key=jev.key) as other_api:
        for subprocess_env in ({}, {"NO_PROXY": "127.0.0.1"}):
            env = {"TYPESAFE_BASE_URL": other_api.url} | subprocess_env
            request = ConnectionCreateRequest(name=f"{kitaru.name}-{len(env)}", provider="typesafe", env=env)
            connection = kitaru.run(kitaru.client.connections.create(request))
            [task] = kitaru.wait_for_job(kitaru.submit_job(ids, connection=connection))
            assert task.status == "failed"
            assert "TYPESAFE_API_KEY" in task.error
            assert ("process exited" in task.error) == bool(subprocess_env)
        assert len(other_api.requests) == 0
        assert len(jev.requests) == 0


def test_preregistered_worker_keeps_its_id_and_scope(kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(1))
    kitaru.register_evaluator()
    other, job = kitaru.submit_job(ids), kitaru.submit_job(ids)
    record = kitaru.run(WorkerIdentity.register(kitaru.client, kitaru.name, build_worker_scope(job.id))).record
    assert kitaru.start_resident_worker(env=jev.env | {"KITARU_WORKER_ID": str(record.id)}).wait(60) == 0
    assert [(task.status, task.worker_id) for task in kitaru.list_tasks(job)] == [("completed", record.id)]
    assert [task.status for task in kitaru.list_tasks(other)] == ["pending"]
    kitaru.run(kitaru.client.jobs.cancel(other.id))


def test_loaded_session_bytes_are_bounded_without_starvation():
    content, loaded, peaks = bytes(MAX_SESSION_BYTES // 8), [], []

    async def read_session():
        await asyncio.sleep(0)
        return content

    async def hold_session(capacity):
        async with capacity.load_session(read_session):
            loaded.append(content)
            peaks.append(len(loaded))
            for _ in range(100):
                await asyncio.sleep(0)
            loaded.pop()

    async def hold_sessions(capacity):
        await asyncio.gather(*(hold_session(capacity) for _ in range(40)))

    asyncio.run(hold_sessions(Capacity(128, lambda claimed_count: 128)))
    assert len(peaks) == 40
    assert 8 <= max(peaks) < 8 + 4


def test_three_workers_store_each_row_once(kitaru, jev):
    ids, params = kitaru.record_sessions(make_sessions(24)), {"questions": {"a": NOUL, "b": SCORE}}
    kitaru.register_evaluator()
    connection, jev.latency = kitaru.create_connection(jev), 0.3
    for name in "ab":
        kitaru.start_resident_worker("--name", f"{kitaru.name}-{name}", "--concurrency", "2")
    kitaru.start_stock_worker("--claim", "evaluator", "--concurrency", "1", "--name", f"{kitaru.name}-c")
    wait_until(lambda: sum(w.name.startswith(kitaru.name) for w in kitaru.run(kitaru.client.workers.list()).items) == 3)
    jobs = [kitaru.submit_job(ids[start : start + 12], params, connection) for start in (0, 12)]
    assert len({task.worker_id for job in jobs for task in kitaru.wait_for_job(job)}) == 3
    assert Counter((row.session_id, row.name) for row in kitaru.list_rows(ids)) == {
        (i, name): 1 for i in ids for name in "ab"
    }


def start_slow_job(kitaru, jev, count):
    ids = kitaru.record_sessions(make_sessions(count))
    kitaru.register_evaluator()
    worker, job = kitaru.start_resident_worker(env=jev.env), kitaru.submit_job(ids)
    wait_until(lambda: len(jev.requests) >= count)
    return ids, worker, job


def test_tasks_of_a_killed_worker_are_requeued(kitaru, jev):
    jev.latency = 600
    ids, worker, job = start_slow_job(kitaru, jev, 6)
    worker.kill()
    jev.latency = 0
    kitaru.start_resident_worker(env=jev.env)
    kitaru.wait_for_job(job)
    assert sorted(row.session_id for row in kitaru.list_rows(ids)) == sorted(ids)


def test_sigterm_drains_running_tasks(kitaru, jev):
    jev.latency = 1
    ids, worker, _ = start_slow_job(kitaru, jev, 3)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert len(kitaru.list_rows(ids)) == 3


def test_second_signal_cancels_running_tasks(kitaru, jev):
    jev.latency = 600
    _, worker, job = start_slow_job(kitaru, jev, 1)
    worker.send_signal(signal.SIGTERM)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(30) == 0
    assert [task.status for task in kitaru.wait_for_job(job)] == ["canceled"]


def test_canceled_task_stops_and_stores_no_row(kitaru, jev):
    jev.outage = Fault(503, headers={"Retry-After": "100"})
    ids, worker, job = start_slow_job(kitaru, jev, 2)
    kitaru.run(kitaru.client.jobs.cancel(job.id))
    assert {task.status for task in kitaru.wait_for_job(job)} == {"canceled"}
    worker.send_signal(signal.SIGTERM)
    assert worker.wait(30) == 0
    assert kitaru.list_rows(ids) == []
    assert len(jev.requests) == 2


def test_deleted_session_fails_its_task_at_once(kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(1))
    kitaru.register_evaluator()
    job = kitaru.submit_job(ids)
    kitaru.run(kitaru.client.sessions.delete(ids[0]))
    kitaru.start_resident_worker(env=jev.env)
    assert [(task.attempt, task.error) for task in kitaru.wait_for_job(job)] == [
        (1, "The session was deleted before it could be judged.")
    ]


AGENT = """
import os, uuid
from kitaru_pydantic_ai import KitaruAgent
from pydantic_ai import Agent
from pydantic_ai.models.test import TestModel

KitaruAgent(Agent(TestModel(custom_output_text="Go away")), agent_id=uuid.UUID(os.environ["AGENT"])).run_sync("Hi")
"""


def test_experiment_run_is_judged_and_compared(cli, kitaru, jev):
    ids, client, run = kitaru.record_sessions(make_sessions(2)), kitaru.client, kitaru.run
    jev.answers = {"polite": lambda state: 0.05 if state["final_answer"] == "Go away" else 0.95}
    experiment, version, members = kitaru.create_experiment(ids, AGENT)
    kitaru.start_stock_worker("--claim", "agent")
    kitaru.start_resident_worker(env=jev.env)
    request = ExperimentRunCreateRequest(
        cohort_version_id=members.id, agent_version_id=version.id, baseline_evaluation_mode="force"
    )
    started = run(client.experiments.start_run(experiment.id, request))
    wait_until(lambda: run(client.experiment_runs.get(started.id)).ended_at)
    assert run(client.experiment_runs.get(started.id)).status == "completed"
    result = cli("compare", "--experiment-run", started.id, "--max-broken", 0, "--model", "stand-in", "--json")
    assert result.status == 1
    assert result.json["questions"]["polite"]["broken"] == 2
    assert {flip["session_id"] for flip in result.json["questions"]["polite"]["flips"]} == set(map(str, ids))
    jev.answers = {"polite": lambda state: 1.7 if state["final_answer"] == "Go away" else 0.95}
    request = request.model_copy(update={"baseline_evaluation_mode": BaselineEvaluationMode.IF_MISSING})
    failing_run = run(client.experiments.start_run(experiment.id, request))
    wait_until(lambda: run(client.experiment_runs.get(failing_run.id)).ended_at)
    result = cli("compare", "--experiment-run", failing_run.id, "--max-broken", 0, "--model", "stand-in", "--json")
    assert result.status == 1
    assert result.json["questions"]["polite"]["passes_lost"] == 2
