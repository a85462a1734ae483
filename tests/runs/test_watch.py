"""`run --watch` against a real Kitaru."""

import asyncio
import json
import subprocess
import threading
from datetime import UTC, datetime

import pytest
from kitaru.api_models.v1.session import SessionCreateRequest, SessionUpdateRequest
from kitaru.api_models.v1.session_node import SessionNodeBatchRequest
from kitaru.api_models.v1.tag import TagCreateRequest, TagLinkCreateRequest
from support import COMMAND, PARAMS, make_sessions, write_json

from kitaru_jev.runs.server_run import ServerRun
from kitaru_jev.runs.summary import RunSummary
from kitaru_jev.runs.watch import Watch
from kitaru_jev.runs.worker.resident import iter_workers_by_prefix
from kitaru_jev.storage.server import polling
from kitaru_jev.storage.sessions.selection import Selection
from kitaru_jev.testing import Fault, make_session
from kitaru_jev.testing.sessions import record_version_sessions
from kitaru_jev.verdicts.rubric import QuestionRubric

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def create_watch(kitaru, selection=None, **options):
    async def judge_batch(batch, sessions):
        await ServerRun(kitaru, batch, 4, kitaru.name, on_outage=lambda: None).judge_sessions(sessions)

    poller = polling.SessionPoller(kitaru, selection or Selection(agent=kitaru.name))
    return Watch(poller, RunSummary(QuestionRubric(PARAMS)), judge_batch, lambda batch: None, print, **options)


def poll_and_count_judged(kitaru, watch, polls=1):
    for _ in range(polls):
        kitaru.run(watch.poll_sessions())
    return watch.total.sessions["judged"]


def complete_session(kitaru, session_id):
    kitaru.run(kitaru.client.sessions.update(session_id, SessionUpdateRequest(status="completed")))


def test_old_sessions_are_judged_when_completed_or_tagged_and_an_idle_poll_reads_no_history(kitaru, jev, monkeypatch):
    monkeypatch.setattr(polling, "POLL_PAGE_SIZE", 2)
    [in_progress_id] = kitaru.record_sessions([make_session("Hi", "Bye", status="in_progress", started_at=LONG_AGO)])
    [tagged_late] = kitaru.record_sessions(make_sessions(1), f"{kitaru.name}-b")
    others = kitaru.record_sessions(make_sessions(6), f"{kitaru.name}-c")
    tag = kitaru.run(kitaru.client.tags.create(TagCreateRequest(name=kitaru.name)))

    def add_tag(*ids):
        for session_id in ids:
            link = TagLinkCreateRequest(resource_type="session", resource_id=session_id)
            kitaru.run(kitaru.client.tags.create_link(tag.id, link))

    watch = create_watch(kitaru, Selection(tag=kitaru.name))
    assert poll_and_count_judged(kitaru, watch) == 0
    add_tag(in_progress_id, *others)
    assert poll_and_count_judged(kitaru, watch) == 6
    watch.poller.overlap *= -1  # as if all of them had been created long ago
    complete_session(kitaru, in_progress_id)
    assert poll_and_count_judged(kitaru, watch) == 7
    add_tag(tagged_late)
    assert poll_and_count_judged(kitaru, watch, polls=4) == 8

    calls, request = [], kitaru.client.request
    monkeypatch.setattr(
        kitaru.client, "request", lambda *args, **options: calls.append(args[0]) or request(*args, **options)
    )
    assert poll_and_count_judged(kitaru, watch, polls=4) == 8
    assert calls == ["GET"] * 3 * 4
    assert len(jev.requests) == 8


def test_latest_follows_a_new_version_and_finishes_the_previous_one(kitaru, jev):
    [unversioned] = kitaru.record_sessions(make_sessions(1))
    kitaru.record_version(unversioned, make_sessions(1))
    [in_progress_id] = kitaru.record_version(unversioned, [make_session("Hi", "Bye", status="in_progress")])
    watch = create_watch(kitaru, Selection(agent=f"{kitaru.name}@latest"))
    assert poll_and_count_judged(kitaru, watch) == 0
    [new] = kitaru.record_version(unversioned, make_sessions(1))
    complete_session(kitaru, in_progress_id)
    assert poll_and_count_judged(kitaru, watch) == 2
    assert len(kitaru.list_rows([in_progress_id, new])) == 2


def test_import_is_judged_again_if_nodes_arrive_during_the_request(kitaru, jev):
    [existing_id] = kitaru.record_sessions([make_session("Hi", None, status="in_progress")])
    agent_id = kitaru.run(kitaru.client.sessions.get(existing_id)).agent_id
    fields = {"origin": "imported", "status": "completed", "inputs": "Hi", "outputs": "Bye", "started_at": LONG_AGO}
    imported = kitaru.run(kitaru.client.sessions.create(SessionCreateRequest(agent_id=agent_id, **fields)))
    watch, request_arrived, ingested = create_watch(kitaru), threading.Event(), threading.Event()
    assert poll_and_count_judged(kitaru, watch) == 0

    def wait_for_ingestion(*arguments):
        request_arrived.set()
        return ingested.wait(30) and 0.9

    async def ingest_during_request():
        poll_task = asyncio.create_task(watch.poll_sessions())
        await asyncio.to_thread(request_arrived.wait, 30)
        node = {
            "external_id": "1",
            "node_type": "tool_call",
            "name": "late",
            "tool_name": "late_tool",
            "started_at": LONG_AGO,
        }
        batch = SessionNodeBatchRequest(
            nodes=[node | {"status": "completed", "inputs": {}, "outputs": "ok", "attributes": {}}]
        )
        await kitaru.client.sessions.ingest_nodes(imported.id, batch)
        ingested.set()
        await poll_task

    jev.answers, watch.debounce_seconds = wait_for_ingestion, -60
    kitaru.run(ingest_during_request())
    assert poll_and_count_judged(kitaru, watch, polls=3) == 2
    assert [b"late_tool" in request.body for request in jev.requests] == [False, True]
    assert poll_and_count_judged(kitaru, create_watch(kitaru, debounce_seconds=-60)) == 0


def test_empty_selection_warns_once(kitaru, jev, capsys):
    assert poll_and_count_judged(kitaru, create_watch(kitaru, Selection(tag=kitaru.name)), polls=2) == 0
    kitaru.record_sessions([make_session("Hi", None, status="in_progress")])
    assert poll_and_count_judged(kitaru, create_watch(kitaru)) == 0
    assert capsys.readouterr().out.count("No session matches") == 1


def test_cancelled_batch_keeps_session_and_status_counts_consistent(kitaru, jev):
    [judged] = kitaru.record_sessions(make_sessions(1))
    assert poll_and_count_judged(kitaru, create_watch(kitaru)) == 1
    agent_id = kitaru.run(kitaru.client.sessions.get(judged)).agent_id
    kitaru.run(record_version_sessions(kitaru.client, agent_id, None, make_sessions(1)))
    watch, jev.latency = create_watch(kitaru), 30

    async def cancel_during_request():
        running = asyncio.create_task(watch.run())
        while len(jev.requests) < 2 and not running.done():
            await asyncio.sleep(0.02)
        running.cancel()
        await asyncio.wait([running])

    kitaru.run(cancel_during_request())
    assert watch.total.sessions["skipped"] == 1
    assert watch.total.statuses.total() == len(watch.total.rubric.row_names)


def test_failing_session_backs_off_and_stops_after_four_attempts(kitaru, jev):
    kitaru.record_sessions(make_sessions(1))
    jev.outage = Fault(403, "<html>Blocked</html>")
    assert poll_and_count_judged(kitaru, create_watch(kitaru), polls=3) == 0
    assert len(jev.requests) == 1
    assert poll_and_count_judged(kitaru, create_watch(kitaru, initial_backoff_seconds=0), polls=7) == 0
    assert len(jev.requests) == 1 + 4


@pytest.mark.parametrize("status", [503, 429])
def test_api_outage_neither_ends_the_watch_nor_counts_against_a_session(kitaru, jev, status):
    kitaru.record_sessions(make_sessions(1))
    # A Retry-After beyond the deadline fails the task at once.
    jev.outage, watch = Fault(status, {}, {"Retry-After": "1000"}), create_watch(kitaru, initial_backoff_seconds=0)
    assert poll_and_count_judged(kitaru, watch, polls=5) == 0
    assert watch.total.stopped is None
    jev.outage = None
    assert poll_and_count_judged(kitaru, watch) == 1


def test_two_watchers_judge_once_exit_cleanly_and_the_gate_detects_their_absence(cli, kitaru, jev):
    ids, jev.answers = kitaru.record_sessions([make_session("Hi", "Bye", started_at=LONG_AGO)] * 3), {"polite": 0.99}
    command = "run", write_json("params.json", PARAMS), "--evaluator", kitaru.name, "--agent", kitaru.name, "--json"
    processes = [subprocess.Popen([*COMMAND, *command, "--watch"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    kitaru.workers += processes
    assert cli(*command).status == 0
    for process in processes:
        batch = json.loads(process.stdout.readline())
        process.terminate()
        total = json.loads(process.communicate(timeout=60)[0])
        assert process.returncode == 0
        assert "batch_at" in batch
        assert total["sessions"] == batch["sessions"]
    assert len(jev.requests) == 3
    assert len(kitaru.list_rows(ids)) == 3

    async def list_run_locks():
        return [
            worker
            async for worker in iter_workers_by_prefix(kitaru.client, "turn-")
            if ids[0].hex[-10:] in str(worker.metadata)
        ]

    assert kitaru.run(list_run_locks()) == []
    alert = "report", "--params", *command[1:], "--model", "stand-in", "--until", "15m"
    for started_at, status in ((datetime.now(UTC), 0), (LONG_AGO, 1)):
        agent_id = kitaru.run(kitaru.client.sessions.get(ids[0])).agent_id
        kitaru.run(
            record_version_sessions(kitaru.client, agent_id, None, [make_session("Hi", "Bye", started_at=started_at)])
        )
        assert [cli(*alert, gate, 0.9).status for gate in ("--min-coverage", "--min-pass-rate")] == [status] * 2
    assert cli(*alert, "--since", "24h", "--min-coverage", 0.9).status != 0  # a window with no session


def test_invalid_key_ends_the_watch(cli, kitaru, jev, monkeypatch):
    kitaru.record_sessions(make_sessions(1))
    monkeypatch.setenv("TYPESAFE_API_KEY", "wrong")
    result = cli(
        "run", write_json("params.json", PARAMS), "--evaluator", kitaru.name, "--agent", kitaru.name, "--watch"
    )
    assert result.status == 1
    assert "refused the API key" in result.err
    assert len(jev.requests) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "needs a selection"),
        ("--sessions s.jsonl", "cannot take --sessions"),
        ("00000000-0000-0000-0000-000000000001", "cannot take session ids"),
        ("--cohort c", "cannot take --cohort"),
        ("--all --until 1h", "cannot take --until"),
        ("--all --force", "Run once with --force"),
        ("--all --out out.jsonl", "keeps its rows on the server"),
    ],
)
def test_unsupported_options_are_rejected(cli, options, message):
    result = cli("run", write_json("params.json", PARAMS), *options.split(), "--watch")
    assert result.status == 2
    assert message in result.err
