"""Builders and drivers shared by the tests."""

import io
import json
import sys
import time
import uuid
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from kitaru.api_models.v1.agent_version import AgentVersionCreateRequest, RunSpec
from kitaru.api_models.v1.cohort import CohortCreateRequest
from kitaru.api_models.v1.cohort_version import CohortVersionCreateRequest
from kitaru.api_models.v1.connection import ConnectionCreateRequest
from kitaru.api_models.v1.evaluation import EvaluationBatchCreateRequest, EvaluationResult
from kitaru.api_models.v1.experiment import ExperimentCreateRequest
from kitaru.api_models.v1.plugin import EvaluatorConfig
from kitaru.api_models.v1.task import TaskClaimRequest, TaskUpdateRequest
from kitaru.api_models.v1.worker import LabelSelector, WorkerClaim, WorkerScope
from kitaru.cli import main as run_kitaru_cli

from kitaru_jev.params.model import Params
from kitaru_jev.runs.registration import register_evaluator
from kitaru_jev.runs.worker.resident import WorkerIdentity
from kitaru_jev.state import build_state
from kitaru_jev.storage.server.client import KitaruServer
from kitaru_jev.testing import ThrowawayKitaru, make_session, record_sessions
from kitaru_jev.testing.sessions import record_version_sessions
from kitaru_jev.testing.throwaway import stop_process
from kitaru_jev.transcript import Recording

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
requires_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared is absent")
COMMAND = [sys.executable, "-m", "kitaru_jev"]
NOUL = {"type": "noul", "instructions": "Is `final_answer` polite?", "pass_when": "yes"}
CHOICE = {
    "type": "choice",
    "instructions": "What was done?",
    "criteria": ["refund", "swap", "other"],
    "pass_when": ["refund"],
}
SCORE = {"type": "score", "instructions": "How clear is it?", "criteria": ["muddled", "passable", "plain"]}
PARAMS = {"model": "jev-1.13.0", "questions": {"polite": NOUL}}


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def make_system_message(text):
    return {"role": "system", "content": text}


def build_state_for(session, **params):
    default_params = {"questions": {"q": {"type": "noul", "instructions": "Is it fine?"}}}
    return build_state(Recording.from_view(session), Params.parse(default_params | params))


def build_state_fields(inputs, outputs, nodes=(), session=None, **params):
    return build_state_for(make_session(inputs, outputs, nodes, **session or {}), **params).fields


def write_json(name, data):
    Path(name).write_text(json.dumps(data))
    return name


def write_jsonl(name, items):
    Path(name).write_text("".join(json.dumps(item) + "\n" for item in items))
    return name


def write_sessions(name, sessions):
    return write_jsonl(name, (json.loads(view.model_dump_json()) for view in sessions))


def read_jsonl(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def make_sessions(count):
    return [make_session(f"Question {n}", f"Answer {n}", id=uuid.UUID(int=n + 1)) for n in range(count)]


def wait_until(condition, timeout=90):
    """Poll `condition` every 0.05 to 0.3 s. A slow one, such as a request to Kitaru, is polled less often."""
    deadline = (polled_at := time.monotonic()) + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition was still false after {timeout} s"
        time.sleep(min(max(0.05, 20 * (time.monotonic() - polled_at)), 0.3))
        polled_at = time.monotonic()
    return result


class Deployment(KitaruServer):
    """One test's client of a throwaway Kitaru, with a unique `name` and `workers` that are stopped on exit."""

    def __init__(self, throwaway):
        super().__init__(throwaway.url)
        self.throwaway, self.name, self.workers = throwaway, f"test-{uuid.uuid4().hex[:8]}", []

    def __exit__(self, *error):
        for worker in self.workers:
            stop_process(worker)
        super().__exit__(*error)

    def record_sessions(self, sessions, agent=None):
        return self.run(record_sessions(self.client, agent or self.name, sessions))

    def record_version(self, session_id, sessions):
        """Record `sessions` under a new version of the agent of `session_id`."""
        agent_id = self.run(self.client.sessions.get(session_id)).agent_id
        version = self.run(self.client.agents.create_version(agent_id, AgentVersionCreateRequest()))
        return self.run(record_version_sessions(self.client, agent_id, version.id, sessions))

    def register_evaluator(self, entrypoint="kitaru_jev:evaluate"):
        return self.run(register_evaluator(self.client, self.name, entrypoint))

    def create_experiment(self, session_ids, agent_script):
        """Return an experiment, an agent version that runs `agent_script`, and a cohort version of `session_ids`."""
        client, run = self.client, self.run
        agent_id = run(client.sessions.get(session_ids[0])).agent_id
        Path("agent.py").write_text(agent_script)
        spec = RunSpec(command=f"{sys.executable} agent.py", working_dir=str(Path.cwd()), env={"AGENT": str(agent_id)})
        version = run(client.agents.create_version(agent_id, AgentVersionCreateRequest(run_spec=spec)))
        cohort = run(client.cohorts.create(CohortCreateRequest(name=self.name, agent_id=agent_id)))
        members = CohortVersionCreateRequest(add_session_ids=session_ids)
        cohort_version = run(client.cohorts.create_version(cohort.id, members))
        evaluators = [EvaluatorConfig(evaluator=self.register_evaluator().name, params=PARAMS)]
        request = ExperimentCreateRequest(name=self.name, agent_id=agent_id, evaluators=evaluators)
        return run(client.experiments.create(request)), version, cohort_version

    def create_connection(self, stand_in, key=None):
        request = ConnectionCreateRequest(
            name=f"test-{uuid.uuid4().hex[:8]}",
            provider="typesafe",
            env={"TYPESAFE_BASE_URL": stand_in.url},
            secrets={"TYPESAFE_API_KEY": key or stand_in.key},
        )
        return self.run(self.client.connections.create(request))

    def submit_job(self, ids, params=PARAMS, connection=None, evaluator=None):
        config = EvaluatorConfig(
            evaluator=evaluator or self.name, params=params, connection_id=connection and connection.id
        )
        return self.run(
            self.client.evaluations.create(EvaluationBatchCreateRequest(input_session_ids=ids, evaluators=[config]))
        )

    def list_tasks(self, job):
        async def collect_tasks():
            return [task async for task in self.client.jobs.iter_tasks(job.id)]

        return self.run(collect_tasks())

    def wait_for_job(self, job):
        wait_until(lambda: self.run(self.client.jobs.get(job.id)).ended_at)
        return self.list_tasks(job)

    def list_rows(self, ids):
        return self.run(self.list_evaluations(ids))

    def store_rows(self, rows_by_session, params=PARAMS):
        """Store rows as task results, since only those keep `params`. The task of a session without rows fails."""

        async def complete_tasks(job):
            selector = LabelSelector(key="kitaru/requires-credentials", values=["typesafe"])
            scope = WorkerScope(claims=[WorkerClaim(kind="evaluator")], selectors=[selector], job_id=job.id)
            worker_client = (await WorkerIdentity.register(self.client, self.name, scope)).create_client()
            for _ in rows_by_session:
                [claimed] = (await worker_client.tasks.claim(TaskClaimRequest(max_tasks=1))).tasks
                tasks = worker_client.with_token(claimed.token.get_secret_value()).tasks
                await tasks.update(claimed.task.id, TaskUpdateRequest(status="running"))
                if rows := rows_by_session[claimed.spec.details.input_session_id]:
                    result = [{key: row[key] for key in row.keys() & EvaluationResult.model_fields} for row in rows]
                    update = TaskUpdateRequest(status="completed", result=result)
                else:
                    update = TaskUpdateRequest(status="failed", error="The session has no rows.")
                await tasks.update(claimed.task.id, update)

        self.register_evaluator()
        job = self.submit_job(list(rows_by_session), params)
        self.run(complete_tasks(job))
        self.wait_for_job(job)

    def start_resident_worker(self, *options, env=None):
        settings = {"KITARU_WORKER_HEARTBEAT_INTERVAL": "0.5", "TYPESAFE_BASE_URL": "http://127.0.0.1:9"}
        self.workers.append(self.throwaway.spawn([*COMMAND, "worker", *options], settings | (env or {})))
        return self.workers[-1]

    def start_stock_worker(self, *options, env=None):
        env = {"TYPESAFE_BASE_URL": "http://127.0.0.1:9"} | (env or {})
        self.workers.append(self.throwaway.start_worker("--heartbeat-interval", "0.5", *options, env=env))
        return self.workers[-1]

    def run_command(self, *args, expected_status=0):
        """Run the `kitaru` CLI in this process, against KITARU_API_URL, and return its last line of JSON output."""
        polling_options = ["--interval", "0.1"] if {"--wait", "watch"} & set(args) else []
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            status = run_kitaru_cli([*map(str, args), *polling_options, "-o", "json"])
        assert status == expected_status, output.getvalue()
        return json.loads(output.getvalue().splitlines()[-1])


@contextmanager
def start_dedicated_kitaru(monkeypatch, **settings):
    """Start a server for one test whose `settings` would affect other tests."""
    with ThrowawayKitaru(**settings) as server:
        monkeypatch.setenv("KITARU_API_URL", server.url)
        with Deployment(server) as kitaru:
            yield kitaru
