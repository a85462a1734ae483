"""`run`, `check` and `export` on files."""

import json
import signal
import subprocess
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import pytest
from support import COMMAND, NOUL, PARAMS, SCORE, make_sessions, read_jsonl, wait_until, write_json, write_sessions

from kitaru_jev import __version__
from kitaru_jev.concurrency import run_in_thread, run_sync, wait_for_first
from kitaru_jev.jev.client import ConnectionPool, JevClient
from kitaru_jev.jev.limits import RequestSize
from kitaru_jev.runs.file_run import run_file_sessions
from kitaru_jev.runs.summary import RunSummary
from kitaru_jev.testing import Fault, make_session
from kitaru_jev.verdicts.rubric import QuestionRubric

TWO_QUESTIONS = PARAMS | {"questions": {"polite": NOUL, "clear": SCORE}}
RUN = "run", "params.json", "--sessions", "sessions.jsonl", "--out", "out.jsonl"
SECRET = "ghp_" + "a1B2" * 9


def write_inputs(count, params=TWO_QUESTIONS):
    write_json("params.json", params)
    write_sessions("sessions.jsonl", sessions := make_sessions(count))
    return sessions


def assert_complete(count):
    pairs = Counter((row["session_id"], row["name"]) for row in read_jsonl("out.jsonl"))
    assert len(pairs) == 2 * count
    assert set(pairs.values()) == {1}


def test_summary_has_counts_tokens_and_cost(cli, jev):
    write_inputs(5)
    jev.answers = {"polite": lambda state: 0.1 if state["request"] == "Question 0" else 0.9}
    summary = cli(*RUN, "--json").json
    assert [summary["questions"]["polite"][status] for status in ("passed", "failed", "held")] == [4, 1, 0]
    assert summary["questions"]["clear"]["measured"] == 5
    assert summary["input_tokens"] == sum(
        RequestSize.from_request(r.json["state"], r.json["questions"]).tokens for r in jev.requests
    )
    assert summary["cost_usd"] == pytest.approx(summary["input_tokens"] * 0.042e-6)
    assert read_jsonl("out.jsonl")[0]["evaluator_params"] == PARAMS
    assert sorted(path.name for path in Path().glob("*out*")) == ["out.jsonl"]


def test_rerun_judges_only_changed_sessions_and_params(cli, jev):
    sessions = write_inputs(4)

    def count_requests(*options):
        jev.requests.clear()
        assert cli(*RUN, *options).status == 0
        assert_complete(4)
        return len(jev.requests)

    assert [count_requests(), count_requests(), count_requests("--force")] == [4, 0, 4]
    sessions[1].session.outputs = "Another answer"
    write_sessions("sessions.jsonl", sessions)
    assert count_requests() == 1
    write_json(
        "params.json",
        TWO_QUESTIONS | {"state": "outcome", "questions": {"clear": SCORE, "polite": NOUL | {"pass_when": "Yes"}}},
    )
    assert count_requests() == 0
    write_json("params.json", TWO_QUESTIONS | {"model": "jev-1.14.0"})
    assert count_requests() == 4
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().replace(__version__, "0.0.9"))
    assert count_requests() == 4
    assert len(read_jsonl("out.jsonl.replaced")) == 2 * (4 + 1 + 4 + 4)


def test_rows_from_another_host_are_not_reused(cli, jev, monkeypatch):
    write_inputs(2)
    cli(*RUN)
    monkeypatch.setenv("TYPESAFE_BASE_URL", jev.url.replace("127.0.0.1", "localhost"))
    assert cli(*RUN, "--json").json["sessions"]["judged"] == 2


def test_stopped_forced_run_keeps_valid_rows(cli, jev):
    write_inputs(3)
    cli(*RUN)
    before, jev.outage = Path("out.jsonl").read_text(), Fault.of(402, "billing_error")
    assert cli(*RUN, "--force").status == 1
    assert Path("out.jsonl").read_text() == before


def test_append_keeps_other_questions_and_sessions(cli, jev):
    write_inputs(3, {"questions": {"other": NOUL}})
    cli(*RUN)
    write_inputs(2)
    cli(*RUN, "--append")
    write_inputs(1)
    cli(*RUN, "--append")
    assert Counter(row["name"] for row in read_jsonl("out.jsonl")) == {"other": 3, "polite": 2, "clear": 2}


def test_invalid_line_or_failed_session_does_not_stop_the_run_and_is_retried(cli, jev):
    write_inputs(3)
    valid_lines = Path("sessions.jsonl").read_bytes()
    Path("sessions.jsonl").write_bytes(b'{"session": \n\n[1]\n\0\0\xff\n' + valid_lines)
    jev.faults.append(Fault(403, "<html>Blocked</html>"))
    result = cli(*RUN)
    assert result.status == 1
    assert "sessions.jsonl, line 3" in result.out
    assert cli("report", "out.jsonl", "--json").json["questions"]["polite"]["errors"] == 4
    Path("sessions.jsonl").write_bytes(valid_lines + valid_lines)
    counts = cli(*RUN, "--json").json["sessions"]
    assert counts == {"judged": 1, "unavailable": 0, "skipped": 2, "failed": 0, "repeated": 3, "in_progress": 0}
    assert_complete(3)


@pytest.mark.parametrize(
    "fault",
    [Fault.of(401, "authentication_error"), Fault.of(402, "billing_error"), Fault(429, headers={"Retry-After": "300"})],
)
def test_setup_error_stops_the_run_with_one_message(cli, jev, fault):
    write_inputs(80)
    jev.outage = fault
    result = cli(*RUN)
    assert result.status == 1
    assert (result.out + result.err).count(f"HTTP {fault.status}") == 1
    assert len(jev.requests) <= 32
    assert len({row["session_id"] for row in read_jsonl("out.jsonl") if "error" in row}) == 80


@pytest.mark.parametrize("outage", [Fault(503), Fault(200, delay=600)], ids=["down", "unresponsive"])
def test_unavailable_api_stops_the_run(jev, outage):
    jev.outage, summary = outage, RunSummary(QuestionRubric(TWO_QUESTIONS))
    client = JevClient(jev.key, jev.url, "jev-1.13.0", startup_timeout=0.3, pool=ConnectionPool(attempt_timeout=0.5))
    run_sync(run_file_sessions(make_sessions(100), summary, client, concurrency=32, force=False))
    assert summary.stopped.startswith("TypeSafe has not answered")
    assert summary.sessions == {"failed": 32}


def test_cancellation_waits_for_the_reading_thread(jev):
    is_reading = threading.Event()

    def read_slowly():
        yield from make_sessions(1)
        is_reading.set()
        time.sleep(0.2)
        is_reading.clear()

    async def cancel_during_read():
        summary, client = RunSummary(QuestionRubric(TWO_QUESTIONS)), JevClient.from_env(jev.env)
        await wait_for_first(
            run_file_sessions(read_slowly(), summary, client, 1, False), run_in_thread(is_reading.wait)
        )

    run_sync(cancel_during_read())
    assert not is_reading.is_set()


@pytest.mark.slow
def test_rate_limit_slows_the_run_and_fails_no_session(cli, jev):
    write_inputs(90)
    jev.requests_per_second = 60
    assert cli(*RUN).status == 0
    assert_complete(90)
    assert len(jev.requests) < 180


def test_rate_limit_can_be_set_on_a_running_stand_in(jev):
    jev.requests_per_second = 0
    response = httpx.post(f"{jev.url}/v1/systemone", headers={"Authorization": f"Bearer {jev.key}"})
    assert response.status_code == 429


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.slow
def test_killed_or_interrupted_run_cannot_be_reported_and_resumes(cli, jev, signal_number):
    write_inputs(20)
    released = threading.Event()

    def block_after_ten_requests(state):
        if len(jev.requests) > 10:
            released.wait()
        return 0.9

    jev.answers = {"polite": block_after_ten_requests}
    process = subprocess.Popen([*COMMAND, *RUN, "--concurrency", "2"])
    try:
        wait_until(lambda: len(jev.requests) > 10)
        assert "Another run is writing" in cli(*RUN).err
    finally:
        process.send_signal(signal_number)
        process.wait()
        released.set()
    assert "has not finished" in cli("report", "out.jsonl").err
    assert cli(*RUN).status == 0
    assert_complete(20)
    assert len(jev.requests) <= 22


@pytest.mark.slow
def test_truncated_results_file_resumes(cli, jev):
    write_inputs(2)
    cli(*RUN)
    cli(*RUN, "--force")
    content = Path("out.jsonl.replaced").read_bytes() + Path("out.jsonl").read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(content) if byte == ord("\n")]
    for length in sorted({end + offset for end in line_ends for offset in (-200, -1, 0, 5)}):
        Path("out.jsonl").write_bytes(content[:length])
        assert cli(*RUN).status == 0
        assert_complete(2)


@pytest.mark.parametrize("out", ["sessions.jsonl", "params.json", "notes.txt"])
def test_non_results_file_is_never_overwritten(cli, jev, out):
    write_inputs(1)
    Path("notes.txt").write_text("Keep me")
    before = Path(out).read_text()
    assert cli(*RUN[:-1], out).status == 2
    assert Path(out).read_text() == before
    assert jev.requests == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "params.json"], "Give either --sessions"),
        (["run", "params.json", "sessions.jsonl"], "goes after --sessions"),
        (["run", "params.json", "--sessions", "absent.jsonl"], "absent.jsonl: No such file"),
        (["run", "params.json", "--all"], "No Kitaru server is set"),
        (["run", "params.json", "--sessions", "sessions.jsonl", "--concurrency", "0"], "concurrency"),
        (["register", "--server", "http://127.0.0.1:abc"], "address is not valid"),
        (["export", "--sessions", "params.json", "--out", "sessions.jsonl"], "add --importer"),
        (["report", "."], "Is a directory"),
        (["fly"], "fly"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, jev, arguments, message):
    write_inputs(1)
    result = cli(*arguments)
    assert result.status == 2
    assert message in result.err


def test_check_prints_the_state_that_run_sends_without_a_request(cli, jev):
    write_json("params.json", PARAMS)
    write_sessions("sessions.jsonl", [make_session(f"Use {SECRET}", None)])
    [preview] = cli("check", "params.json", "--sessions", "sessions.jsonl", "--json").json["sessions"]
    assert preview["missing"] == ["final_answer"]
    assert preview["masked"] == ["[masked github-token #1]"]
    assert jev.requests == []
    cli(*RUN)
    assert preview["state"] == jev.requests[0].json["state"]


def test_terminal_output_escapes_control_characters(cli, jev):
    control_text = "\x1b[2J\x9b31m\u202e[bold red]loud[/nothing]"
    write_json("params.json", PARAMS)
    write_sessions("sessions.jsonl", [make_session(control_text, control_text)])
    jev.faults.append(Fault.of(400, "odd", control_text))
    for result in (cli("check", "params.json", "--sessions", "sessions.jsonl"), cli(*RUN)):
        assert "[bold red]loud[/nothing]" in result.out
        assert set(result.out).isdisjoint("\x1b\x9b\u202e")


def test_export_masks_unless_raw(cli):
    node = {
        "tool_name": "t",
        "inputs": {"password": "opensesame"},
        "attributes": {"raw": json.dumps([SECRET])},
        "error": SECRET,
    }
    write_sessions("sessions.jsonl", [make_session("Hi", "EMP-7", [node], name=SECRET, metadata={"k": SECRET})])
    write_json("params.json", PARAMS | {"redact": [r"EMP-\d"]})
    assert (
        cli("export", "--sessions", "sessions.jsonl", "--out", "safe.jsonl", "--params", "params.json", "--json").json[
            "masked"
        ]
        == 3
    )
    assert [leak for leak in (SECRET, "opensesame", "EMP-7") if leak in Path("safe.jsonl").read_text()] == []
    assert cli("check", "params.json", "--sessions", "safe.jsonl").status == 0
    cli("export", "--sessions", "sessions.jsonl", "--out", "raw.jsonl", "--raw")
    assert read_jsonl("raw.jsonl") == read_jsonl("sessions.jsonl")


def test_session_rate_limited_while_others_succeed_is_retried(cli, jev):
    jev.faults.append(Fault(429, headers={"Retry-After": "300"}, delay=0.8))
    jev.latency, sessions = 0.1, write_sessions("s.jsonl", make_sessions(2))
    result = cli("run", write_json("params.json", PARAMS), "--sessions", sessions, "--json")
    assert result.status == 0
    assert result.json["sessions"]["judged"] == 2
    assert len(jev.requests) == 3
