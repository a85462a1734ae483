"""`register`, `run` and `export` against a real Kitaru."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from kitaru.api_models.v1.cohort import CohortCreateRequest
from kitaru.api_models.v1.cohort_version import CohortVersionCreateRequest
from kitaru.api_models.v1.job import JobListParams
from kitaru.api_models.v1.tag import TagCreateRequest, TagLinkCreateRequest
from kitaru.api_models.v1.task import TaskClaimRequest, TaskUpdateRequest
from support import (
    CHOICE,
    COMMAND,
    NOUL,
    PARAMS,
    ROOT,
    make_sessions,
    read_jsonl,
    wait_until,
    write_json,
    write_sessions,
)

from kitaru_jev.runs.registration import REQUIREMENT, resolve_evaluator
from kitaru_jev.runs.worker.resident import WorkerIdentity, build_worker_scope
from kitaru_jev.testing import Fault, StandIn, make_session

# The task error of a stock worker on Python 3.13.0 with uv 0.14.1, given the wheel in UV_FIND_LINKS.
OLD_PYTHON_ERROR = (
    "Evaluator process exited with code 1.\n\nstderr tail:\nerror: No solution found when resolving `--with` "
    "dependencies\n  cause: Because kitaru-jev==0.3.0+local requires Python >=3.15 and you require "
    "kitaru-jev==0.3.0+local, we can conclude that your requirements are unsatisfiable.\n"
)


def build_run_arguments(kitaru, *selection):
    return (
        "run",
        write_json("params.json", PARAMS),
        "--evaluator",
        kitaru.name,
        *(selection or ("--agent", kitaru.name)),
    )


def get_latest_job(kitaru):
    return kitaru.run(kitaru.client.jobs.list(JobListParams(size=1))).items[0]


def test_kitaru_cli_and_stock_worker_with_the_key_in_a_connection(kitaru, jev):
    [session_id], name = kitaru.record_sessions(make_sessions(1)), kitaru.name
    jev.answers = {"polite": 0.94}
    kitaru.start_stock_worker("--claim", "evaluator")
    kitaru.run_command(
        *("evaluator", "register", name, "--package", REQUIREMENT, "--entrypoint", "kitaru_jev:evaluate"),
        *("--provider", "typesafe", "--connection-schema", ROOT / "connection-schema.json"),
    )
    values = "--set-secret", f"TYPESAFE_API_KEY={jev.key}", "--set", f"TYPESAFE_BASE_URL={jev.url}"
    kitaru.run_command("connection", "create", name, "--evaluator", name, "--default", "--non-interactive", *values)
    try:
        params = f"{name}@1={json.dumps(PARAMS)}"
        kitaru.run_command(
            "session", "evaluate", session_id, "--evaluator", f"{name}@1", "--evaluator-params", params, "--wait"
        )
    finally:
        kitaru.run_command("connection", "delete", name, "--force")
    [row] = kitaru.list_rows([session_id])
    assert (row.name, row.score, row.passed) == ("polite", 0.94, True)
    assert (row.evaluator_name, row.evaluator_version, row.evaluator_params) == (name, 1, PARAMS)


def test_stock_worker_with_the_key_in_its_environment(kitaru, jev):
    kitaru.start_stock_worker("--claim", "evaluator", "--selector", "kitaru/requires-credentials=typesafe", env=jev.env)
    ids, jev.answers = kitaru.record_sessions(make_sessions(1)), {"polite": 0.94}
    kitaru.register_evaluator()
    kitaru.wait_for_job(kitaru.submit_job(ids))
    assert [row.score for row in kitaru.list_rows(ids)] == [0.94]


def test_register_is_idempotent_and_run_keeps_a_foreign_latest_version(cli, kitaru, jev):
    kitaru.record_sessions(make_sessions(1))
    kitaru.run_command(
        "evaluator",
        "register",
        kitaru.name,
        "--package",
        "other==1.0",
        "--entrypoint",
        "other:judge",
        "--provider",
        "typesafe",
    )
    assert "Run `kitaru-jev register" in cli(*build_run_arguments(kitaru)).err
    outcomes = [cli("register", "--name", kitaru.name, "--json").json for _ in range(2)]
    assert [(outcome["version"], outcome["created"]) for outcome in outcomes] == [(2, True), (2, False)]
    assert "UV_FIND_LINKS" in cli("register", "--name", kitaru.name).out


def test_concurrent_registrations_create_one_version(kitaru):
    async def register_concurrently():
        return await asyncio.gather(
            *(resolve_evaluator(kitaru.client, kitaru.name, "kitaru_jev:evaluate") for _ in range(4))
        )

    assert [registered.version for registered in kitaru.run(register_concurrently())] == [1] * 4


def test_run_batches_by_agent_and_size_skips_judged_sessions_and_retries_failures(cli, kitaru, jev):
    sessions = make_sessions(28)
    ids = kitaru.record_sessions(sessions[:26]) + kitaru.record_sessions(
        [*sessions[26:], make_session("Hi", None, status="in_progress")], f"{kitaru.name}-b"
    )
    jev.faults.append(Fault(403, "<html>Blocked</html>"))
    command = *build_run_arguments(kitaru, *ids), "--json", "--out", "out.jsonl"
    first, second, third = (cli(*command) for _ in range(3))
    counts = [
        [result.json["sessions"][key] for key in ("judged", "skipped", "failed", "in_progress")]
        for result in (first, second, third)
    ]
    assert counts == [[27, 0, 1, 1], [1, 27, 0, 1], [0, 28, 0, 1]]
    assert first.status == 1
    assert second.status == 0
    assert len(jev.requests) == 29
    assert Counter(row.session_id for row in kitaru.list_rows(ids)) == dict.fromkeys(ids[:-1], 1)
    assert {(row.evaluator_version, row.evaluator_params == PARAMS) for row in kitaru.list_rows(ids)} == {(1, True)}
    assert len(read_jsonl("out.jsonl")) == 29
    assert cli("report", "out.jsonl", "--json").json["questions"]["polite"]["errors"] == 1
    assert cli(*build_run_arguments(kitaru, ids[0]), "--force", "--json").json["sessions"]["judged"] == 1


def test_run_claims_no_task_of_another_job(cli, kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(2))
    kitaru.register_evaluator()
    other = kitaru.submit_job(ids[:1])
    assert cli(*build_run_arguments(kitaru, ids[1])).status == 0
    assert [task.status for task in kitaru.list_tasks(other)] == ["pending"]
    kitaru.run(kitaru.client.jobs.cancel(other.id))


def test_invalid_key_stops_the_run_and_cancels_pending_tasks(cli, kitaru, jev):
    ids = kitaru.record_sessions(make_sessions(30))
    result = cli(
        *build_run_arguments(kitaru),
        "--connection",
        kitaru.create_connection(jev, key="wrong").name,
        "--concurrency",
        "4",
    )
    assert result.status == 1
    assert (result.out + result.err).count("refused the API key") == 1
    assert len(jev.requests) < 20
    assert {task.status for task in kitaru.wait_for_job(get_latest_job(kitaru))} == {"failed", "canceled"}
    assert kitaru.list_rows(ids) == []


def test_missing_key_is_reported_before_any_job(cli, kitaru):
    kitaru.record_sessions(make_sessions(1))
    assert "No TypeSafe API key" in cli(*build_run_arguments(kitaru)).err


def test_sigterm_cancels_the_job(kitaru, jev):
    kitaru.record_sessions(make_sessions(5))
    jev.latency = 600
    in_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *COMMAND, *build_run_arguments(kitaru)]
    kitaru.workers.append(process := subprocess.Popen(in_background, start_new_session=True))
    wait_until(lambda: len(jev.requests) == 5)
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 130
    assert {task.status for task in kitaru.wait_for_job(get_latest_job(kitaru))} == {"canceled"}


def test_file_run_stock_worker_and_resident_worker_send_identical_bodies(cli, kitaru, jev):
    small, large = {"zebra": 1e20, "é": -0.0, "a": {"long_key": 1.0, "b": [2]}}, {"zz": "word " * 5000, "a": 1}
    nodes = [{"tool_name": "t", "inputs": small, "outputs": large}, {"inputs": [small], "outputs": small}]
    session = make_session({"yy": "password=t9Xk2mQv", "x": 1}, small, nodes)
    choice = CHOICE | {"criteria": {"refund": None, "swap": "Another", "none": None}}
    params = write_json("same.json", {"state": "full", "questions": {"long_name": NOUL, "c": choice}})
    ids, connection = kitaru.record_sessions([session]), kitaru.create_connection(jev).name
    on_server = "run", params, *ids, "--evaluator", kitaru.name, "--connection", connection, "--force"
    assert cli("export", *ids, "--raw", "--out", "exported.jsonl").status == 0
    for file in (write_sessions("made.jsonl", [session]), "exported.jsonl"):
        assert cli("run", params, "--sessions", file).status == 0
    assert cli(*on_server).status == 0
    kitaru.start_stock_worker("--claim", "evaluator")
    assert cli(*on_server, "--no-worker").status == 0
    assert len(jev.requests) == 4
    assert len({request.body for request in jev.requests}) == 1


def test_export_selects_by_tag_cohort_and_agent(cli, kitaru):
    ids, client, name = kitaru.record_sessions(make_sessions(3)), kitaru.client, kitaru.name
    tag = kitaru.run(client.tags.create(TagCreateRequest(name=name)))
    kitaru.run(client.tags.create_link(tag.id, TagLinkCreateRequest(resource_type="session", resource_id=ids[0])))
    agent_id = kitaru.run(client.sessions.get(ids[0])).agent_id
    cohort = kitaru.run(client.cohorts.create(CohortCreateRequest(name=name, agent_id=agent_id)))
    kitaru.run(client.cohorts.create_version(cohort.id, CohortVersionCreateRequest(add_session_ids=ids[1:])))
    for option, expected in (("--tag", ids[:1]), ("--cohort", ids[1:]), ("--agent", ids)):
        cli("export", option, name, "--out", "out.jsonl")
        assert {line["session"]["id"] for line in read_jsonl("out.jsonl")} == set(map(str, expected))
    for selection in (["--tag", "absent"], ["--agent", "absent"], [tag.id]):
        assert cli("export", *selection, "--out", "out.jsonl").status == 2


def test_killed_run_resumes_without_duplicate_rows(cli, kitaru, jev):
    ids, jev.latency = kitaru.record_sessions(make_sessions(5)), 600
    kitaru.workers.append(process := subprocess.Popen([*COMMAND, *build_run_arguments(kitaru)], start_new_session=True))
    wait_until(lambda: len(jev.requests) == 5)
    process.kill()
    orphaned_job, jev.latency = get_latest_job(kitaru), 0
    assert cli(*build_run_arguments(kitaru), "--json").json["sessions"]["judged"] == 5
    assert get_latest_job(kitaru).id == orphaned_job.id
    assert sorted(row.session_id for row in kitaru.list_rows(ids)) == sorted(ids)


def test_interrupt_during_job_creation_cancels_every_job(kitaru):
    def list_jobs():
        return kitaru.run(kitaru.client.jobs.list(JobListParams(size=1000))).items

    kitaru.record_sessions(make_sessions(51))
    before, command = len(list_jobs()), [*COMMAND, *build_run_arguments(kitaru), "--no-worker"]
    kitaru.workers.append(process := subprocess.Popen(command, start_new_session=True))
    wait_until(lambda: len(list_jobs()) > before)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    assert all(job.cancel_requested_at for job in list_jobs()[: len(list_jobs()) - before])


def start_run(kitaru, name, *options):
    with Path(f"{name}.json").open("w") as out, Path(f"{name}.err").open("w") as err:
        command = [*COMMAND, *build_run_arguments(kitaru), "--json", *options]
        kitaru.workers.append(subprocess.Popen(command, stdout=out, stderr=err, start_new_session=True))
    return kitaru.workers[-1]


def wait_for_counts(process, name):
    assert process.wait(120) == 0, Path(f"{name}.err").read_text() + Path(f"{name}.json").read_text()
    sessions = json.loads(Path(f"{name}.json").read_text())["sessions"]
    return sessions["judged"], sessions["skipped"]


def test_run_claims_only_startable_tasks_and_a_waiting_run_leaves_them_untouched(cli, kitaru, jev):
    ids, jev.latency = kitaru.record_sessions(make_sessions(5)), 600
    first = start_run(kitaru, "first", "--concurrency", "1")
    wait_until(lambda: jev.requests)
    job, second = get_latest_job(kitaru), start_run(kitaru, "second")
    wait_until(lambda: "Waiting for a run" in Path("second.err").read_text())
    wait_until(lambda: "running" in [task.status for task in kitaru.list_tasks(job)])
    second.send_signal(signal.SIGINT)
    assert second.wait(30) == 130
    assert first.poll() is None
    assert get_latest_job(kitaru).id == job.id
    tasks = Counter((task.status, task.cancel_requested_at) for task in kitaru.list_tasks(job))
    assert tasks == {("running", None): 1, ("pending", None): 4}
    assert len(jev.requests) == 1
    [unrelated_id], jev.latency = kitaru.record_sessions(make_sessions(1), f"{kitaru.name}-b"), 0
    result = cli(*build_run_arguments(kitaru, unrelated_id))
    assert result.status == 0
    assert "Waiting" not in result.err
    assert kitaru.list_rows(ids) == []


def test_concurrent_runs_judge_each_session_once(kitaru, jev):
    ids, jev.latency = kitaru.record_sessions(make_sessions(8)), 0.5
    runs = {name: start_run(kitaru, name) for name in "ab"}
    assert sorted(wait_for_counts(process, name) for name, process in runs.items()) == [(0, 8), (8, 0)]
    assert len(jev.requests) == 8
    assert len(kitaru.list_rows(ids)) == 8


def test_jobs_of_a_killed_no_worker_run_are_adopted(cli, kitaru, jev, monkeypatch):
    monkeypatch.setenv("KITARU_WORKER_HEARTBEAT_INTERVAL", "0.1")  # the run lock expires after ten intervals

    def list_scoped_job_ids():
        return [worker.scope.job_id for worker in kitaru.run(kitaru.client.workers.list()).items]

    ids, before = kitaru.record_sessions(make_sessions(3)), list_scoped_job_ids()
    process = start_run(kitaru, "killed", "--no-worker")
    [job_id] = wait_until(lambda: set(list_scoped_job_ids()) - {None, *before})
    process.kill()
    assert cli(*build_run_arguments(kitaru), "--json").json["sessions"]["judged"] == 3
    assert get_latest_job(kitaru).id == job_id
    assert len(kitaru.list_rows(ids)) == 3


@pytest.mark.parametrize("other", ["cannot start the plugin", "uses a stand-in"])
def test_task_that_another_worker_fails_or_misjudges_is_resubmitted(cli, kitaru, jev, other):
    ids, jev.model, jev.latency = kitaru.record_sessions(make_sessions(4)), "jev-1.13.0", 0.4
    with StandIn() as other_api:
        if other == "uses a stand-in":
            kitaru.start_resident_worker("--name", kitaru.name, env=other_api.env)
        else:
            stock = [str(Path(sys.executable).with_name("kitaru")), "worker", "start", "--poll-interval", "0.2"]
            stock += "--name", kitaru.name, "--selector", "kitaru/requires-credentials=typesafe"
            kitaru.workers.append(kitaru.throwaway.spawn(stock, {"PATH": str(Path.cwd())}))  # uv is not on this PATH
        wait_until(lambda: kitaru.name in [worker.name for worker in kitaru.run(kitaru.client.workers.list()).items])
        result = cli(*build_run_arguments(kitaru), "--concurrency", "1", "--out", "out.jsonl", "--json")
    assert result.status == 0
    assert result.json["models"] == ["jev-1.13.0"]
    assert len(jev.requests) == 4
    assert sorted(row["session_id"] for row in read_jsonl("out.jsonl")) == sorted(map(str, ids))
    assert len(kitaru.list_tasks(get_latest_job(kitaru))) == 1, "the other worker claimed no task"


@contextmanager
def fail_tasks_with_old_python(kitaru):
    """Run a worker that fails one task with `OLD_PYTHON_ERROR`, and yield the list that receives that task."""
    identity = kitaru.run(WorkerIdentity.register(kitaru.client, kitaru.name, build_worker_scope()))
    client, failed_tasks, stopped = identity.create_client(), [], threading.Event()

    async def fail_tasks():
        while not stopped.is_set():
            for claimed in (await client.tasks.claim(TaskClaimRequest(max_tasks=1))).tasks:
                task_client = client.with_token(claimed.token.get_secret_value())
                await task_client.tasks.update(
                    claimed.task.id, TaskUpdateRequest(status="failed", error=OLD_PYTHON_ERROR)
                )
                failed_tasks.append(claimed.task)
                return
            await asyncio.sleep(0.05)

    with ThreadPoolExecutor() as threads:
        worker = threads.submit(kitaru.run, fail_tasks())
        try:
            yield failed_tasks
        finally:
            stopped.set()
        worker.result()


def test_no_worker_run_stops_at_once_on_a_worker_with_old_python(cli, kitaru, jev):
    kitaru.record_sessions(make_sessions(2))
    with fail_tasks_with_old_python(kitaru) as failed_tasks:
        result = cli(*build_run_arguments(kitaru), "--no-worker", "--json")
    assert result.status == 1
    assert "Python older than 3.15" in result.json["stopped"]
    assert "PYTHON_VERSION=3.15" in result.json["stopped"]
    assert "No solution found" not in result.out + result.err
    assert [task.job_id for task in failed_tasks] == [get_latest_job(kitaru).id]


def test_run_warns_about_old_python_and_judges_the_session_itself(cli, kitaru, jev):
    ids, jev.latency = kitaru.record_sessions(make_sessions(3)), 0.3
    with fail_tasks_with_old_python(kitaru):
        result = cli(*build_run_arguments(kitaru), "--concurrency", "1")
    assert result.status == 0
    assert result.err.count("Python older than 3.15") == 1
    assert len(kitaru.list_rows(ids)) == 3


def test_server_restart_fails_no_task_and_ends_no_process(kitaru, jev):
    ids, jev.latency = kitaru.record_sessions(make_sessions(12)), 1
    others = kitaru.record_sessions(make_sessions(6), f"{kitaru.name}-b")
    kitaru.register_evaluator()
    job = kitaru.submit_job(others, connection=kitaru.create_connection(jev))
    worker, process = kitaru.start_resident_worker("--concurrency", "2"), start_run(kitaru, "run", "--concurrency", "4")
    wait_until(lambda: len(jev.requests) >= 6)
    kitaru.throwaway.server.kill()
    time.sleep(4)  # with the start-up, longer than Kitaru's default retries and this server's heartbeat timeout
    kitaru.throwaway.start_server()
    assert wait_for_counts(process, "run") == (12, 0)
    assert {task.status for task in kitaru.wait_for_job(job)} == {"completed"}
    assert worker.poll() is None
    assert sorted(row.session_id for row in kitaru.list_rows(ids + others)) == sorted(ids + others)


@pytest.mark.parametrize(("name", "value"), [("TYPESAFE_API_KEY", "two\nlines é"), ("TYPESAFE_BASE_URL", "no address")])
def test_malformed_key_or_url_stops_the_run(cli, kitaru, jev, monkeypatch, name, value):
    kitaru.record_sessions(make_sessions(3))
    monkeypatch.setenv(name, value)
    result = cli(*build_run_arguments(kitaru), "--json")
    assert result.status == 1
    assert name in result.json["stopped"]
    assert result.json["errors"] == []
    assert len(jev.requests) == 0


def count_judged(cli, kitaru, params, *options):
    command = "run", write_json("params.json", params), "--evaluator", kitaru.name, "--agent", kitaru.name
    result = cli(*command, "--json", *options)
    assert result.status == 0
    return result.json["sessions"]["judged"] + result.json["sessions"]["unavailable"]


def test_rows_of_the_stand_in_another_model_or_another_host_are_not_reused(cli, kitaru, jev, monkeypatch):
    kitaru.record_sessions([*make_sessions(1), make_session("long " * 2000, "Hi")])
    jev.max_tokens = 1000
    assert [count_judged(cli, kitaru, PARAMS) for _ in range(2)] == [2, 0]
    jev.model, jev.max_tokens = "jev-1.14.0", 32_000
    assert [count_judged(cli, kitaru, PARAMS) for _ in range(2)] == [2, 2]
    jev.model = "typesafe/jev-1.13"
    assert [count_judged(cli, kitaru, PARAMS) for _ in range(2)] == [2, 0]
    monkeypatch.setenv("TYPESAFE_BASE_URL", jev.url.replace("127.0.0.1", "localhost"))
    assert [count_judged(cli, kitaru, PARAMS) for _ in range(2)] == [2, 0]
    connection_options = "--connection", kitaru.create_connection(jev).name
    assert [count_judged(cli, kitaru, PARAMS, *connection_options) for _ in range(2)] == [2, 0]


def test_rows_of_a_moved_alias_are_judged_again(cli, kitaru, jev):
    unpinned, sessions, jev.model = {"questions": PARAMS["questions"]}, make_sessions(4), "jev-1.13.0"
    ids = kitaru.record_sessions(sessions[:3])
    assert [count_judged(cli, kitaru, unpinned, "--out", "out.jsonl") for _ in range(2)] == [3, 0]
    jev.model = "jev-1.14.0"
    assert cli("run", "params.json", ids[0], "--evaluator", kitaru.name, "--force").status == 0
    assert [count_judged(cli, kitaru, unpinned, "--out", "out.jsonl") for _ in range(2)] == [2, 0]
    jev.model = "jev-1.15.0"
    ids += kitaru.record_sessions(sessions[3:], f"{kitaru.name}-b")
    command = "run", "params.json", *ids, "--evaluator", kitaru.name, "--out", "out.jsonl", "--json"
    assert [cli(*command).json["sessions"]["judged"] for _ in range(2)] == [4, 0]
    assert [row["explanation"].split()[0] for row in read_jsonl("out.jsonl")] == ["jev-1.15.0"] * 4


def test_results_file_has_metadata_for_judged_copied_and_reused_rows(cli, kitaru, jev):
    kitaru.record_sessions([make_session("Hi", "Hello", [{"tool_name": "search"}], name="greeting")])
    for out in ("judged.jsonl", "copied.jsonl", "copied.jsonl"):
        count_judged(cli, kitaru, PARAMS, "--out", out)
        [metadata] = (row["session"] for row in read_jsonl(out))
        assert metadata["name"] == "greeting"
        assert metadata["agent"] == kitaru.name
        assert metadata["tools"] == ["search"]


def test_sessions_of_a_deleted_agent_are_judged_and_reported(cli, kitaru, jev):
    [first] = kitaru.record_sessions(make_sessions(1))
    ids = [first, *kitaru.record_version(first, make_sessions(1))]
    kitaru.run(kitaru.client.agents.delete(kitaru.run(kitaru.client.sessions.get(first)).agent_id))
    assert cli(*build_run_arguments(kitaru, *ids), "--out", "out.jsonl", "--json").json["sessions"]["judged"] == 2
    assert cli("report", *ids, "--json").json["questions"]["polite"]["held"] == 2
    assert "params with --params" in cli("report", *ids, "--evaluator", "another").err
