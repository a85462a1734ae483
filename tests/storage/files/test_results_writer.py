"""The lifecycle of a results file, and which of its rows a later run reuses."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import COMMAND, NOUL, PARAMS, make_sessions, read_jsonl, wait_until, write_json, write_sessions

from kitaru_jev.params.model_names import is_pinned, is_same_model
from kitaru_jev.testing import Fault, make_session

UNPINNED = {"questions": PARAMS["questions"]}
SESSIONS = make_sessions(40)
PASSING, FAILING = SESSIONS[:30], SESSIONS[30:]


@pytest.fixture(autouse=True)
def scripted_stand_in(jev):
    jev.model = "jev-1.13.0"
    jev.answers = {"polite": lambda state: 0.05 if state["request"] in [s.session.inputs for s in FAILING] else 0.95}


def build_command(sessions, params=PARAMS, out="out.jsonl", file="sessions.jsonl"):
    return "run", write_json("params.json", params), "--sessions", write_sessions(file, sessions), "--out", out


def count_judged(cli, *arguments):
    counts = cli(*arguments, "--json").json["sessions"]
    return counts["judged"] + counts["unavailable"]


def run_gate(cli, file="out.jsonl", rate=0.7):
    return cli("report", file, "--min-pass-rate", rate).status


def read_models():
    return {row["details"]["model"] for row in read_jsonl("out.jsonl")}


@contextmanager
def block_then_kill(jev, count, arguments):
    """Block a run once it has written `count` sessions, and kill it when the block ends."""
    answer, before = jev.answers["polite"], len(jev.requests)
    blocked, ended = threading.Event(), threading.Event()

    def answer_or_block(state):
        if len(jev.requests) > before + count and not blocked.is_set():
            blocked.set()
            ended.wait()
        return answer(state)

    jev.answers = {"polite": answer_or_block}
    process = subprocess.Popen([*COMMAND, *arguments, "--concurrency", "1"])
    try:
        wait_until(blocked.is_set)
        yield
    finally:
        process.kill()
        process.wait()
        ended.set()


@pytest.mark.parametrize(("options", "status", "line_count"), [([], 1, 10), (["--append"], 0, 40)])
def test_file_contains_only_the_last_run_unless_appended(cli, options, status, line_count):
    cli(*build_command(PASSING))
    assert run_gate(cli) == 0
    cli(*build_command(FAILING), *options)
    assert run_gate(cli) == status
    assert len(read_jsonl("out.jsonl")) == line_count
    if not options:
        assert len(read_jsonl("out.jsonl.replaced")) == 30
        assert run_gate(cli, "out.jsonl.replaced") == 0


@pytest.mark.slow
def test_no_file_of_a_killed_run_passes_a_gate(cli, jev):
    cli(*build_command(PASSING[:5]))
    Path("out.jsonl").chmod(0o600)
    Path("link.jsonl").symlink_to("out.jsonl")
    assert run_gate(cli, "link.jsonl") == 0
    with block_then_kill(jev, 3, build_command([*PASSING[:10], *FAILING])):
        assert "Another run is writing" in cli(*build_command(FAILING, out="link.jsonl", file="other.jsonl")).err
    assert not Path("out.jsonl").exists()
    shutil.copy("out.jsonl.unfinished", "copy.jsonl")
    os.link("out.jsonl.unfinished", "hard.jsonl")
    Path("soft.jsonl").symlink_to("out.jsonl.unfinished")
    Path("tail.jsonl").write_text(json.dumps(read_jsonl("copy.jsonl")[-1], sort_keys=True, separators=(",", ":")))
    for name in (
        "out.jsonl",
        "link.jsonl",
        "out.jsonl.unfinished",
        "copy.jsonl",
        "hard.jsonl",
        "soft.jsonl",
        "tail.jsonl",
    ):
        result = cli("report", name, "--min-pass-rate", 0.7)
        assert result.status == 2, name
        assert "has not finished" in result.err, name
    assert count_judged(cli, *build_command([*PASSING[:10], *FAILING], out="link.jsonl")) == 12
    assert run_gate(cli) == 1
    assert run_gate(cli, rate=0.5) == 0
    assert Path("link.jsonl").is_symlink()
    assert Path("out.jsonl").stat().st_mode & 0o777 == 0o600
    assert not Path("out.jsonl.replaced").exists()


@pytest.mark.slow
def test_append_is_rejected_after_another_command_was_killed(cli, jev):
    first = *build_command([*PASSING[:3], *FAILING]), "--append"
    with block_then_kill(jev, 3, first):
        pass
    second = *build_command(PASSING[3:6], file="other.jsonl"), "--append"
    assert cli(*second).status == 2
    assert run_gate(cli) == 2
    assert count_judged(cli, *first) == 10
    assert count_judged(cli, *second) == 3
    assert len(read_jsonl("out.jsonl")) == 16


def test_append_keeps_an_unreadable_line_until_its_file_is_read_again(cli):
    first = *build_command(PASSING[:1]), "--append"
    valid_lines = Path("sessions.jsonl").read_text()
    Path("sessions.jsonl").write_text(valid_lines + "{\n")
    cli(*first)
    cli(*build_command(PASSING[1:2], file="other.jsonl"), "--append")
    assert run_gate(cli, rate=1) == 1
    Path("sessions.jsonl").write_text(valid_lines)
    cli(*first)
    assert run_gate(cli, rate=1) == 0


def test_empty_marker_file_means_unfinished(cli):
    cli(*build_command(PASSING))
    Path("out.jsonl.unfinished").touch()
    assert run_gate(cli) == 2
    assert count_judged(cli, *build_command(PASSING)) == 0
    assert run_gate(cli) == 0


@pytest.mark.slow
def test_hard_linked_files_lose_no_rows(cli, jev):
    cli(*build_command(PASSING[:2]))
    os.link("out.jsonl", "hard.jsonl")
    first = *build_command(PASSING[2:4]), "--append"
    with block_then_kill(jev, 1, first):
        cli(*build_command(PASSING[4:7], out="hard.jsonl", file="other.jsonl"), "--append")
    cli(*first)
    assert len(read_jsonl("out.jsonl")) == 4
    assert len(read_jsonl("hard.jsonl")) == 5


def test_invalid_input_restores_the_file_and_a_setup_error_does_not(cli, monkeypatch):
    cli(*build_command(PASSING))
    before = Path("out.jsonl").read_text()
    assert cli("run", "params.json", "--sessions", "absent.jsonl", "--out", "out.jsonl").status == 2
    assert cli(*build_command(PASSING, out="out.jsonl.unfinished")).status == 2
    assert Path("out.jsonl").read_text() == before
    assert run_gate(cli) == 0
    monkeypatch.delenv("TYPESAFE_API_KEY")
    assert cli(*build_command(FAILING)).status == 1
    assert run_gate(cli) == 2


@pytest.mark.parametrize("params", [PARAMS, UNPINNED])
def test_stand_in_rows_are_reused_only_by_the_stand_in(cli, jev, params):
    run = build_command([*PASSING[:2], make_session("long " * 2000, "Hi")], params)
    jev.model, jev.max_tokens = "stand-in", 1000
    assert count_judged(cli, *run) == 3
    assert count_judged(cli, *run) == 0
    assert len(jev.requests) == 3
    jev.model = "jev-1.13.0"
    assert count_judged(cli, *run) == 3
    assert count_judged(cli, *run) == 0


@pytest.mark.parametrize(("model", "rejudged_count"), [("jev-1.14.0", 2), ("typesafe/jev-1.13-20260917", 0)])
def test_rows_of_a_model_other_than_the_pinned_one_are_not_reused(cli, jev, model, rejudged_count):
    jev.model = model
    assert [count_judged(cli, *build_command(PASSING[:2])) for _ in range(2)] == [2, rejudged_count]


def test_alias_change_during_a_run_rejudges_the_older_rows(cli, jev):
    def change_model_after_three(state):
        jev.model = "jev-1.9.0" if len(jev.requests) < 3 else "jev-1.14.0"
        return 0.95

    jev.model, jev.answers = "jev-1.9.0", {"polite": change_model_after_three}
    run = *build_command(PASSING[:8], UNPINNED), "--concurrency", 1
    assert count_judged(cli, *run) == 8
    assert len(read_models()) == 2
    assert count_judged(cli, *run) == 3
    assert count_judged(cli, *run) == 0
    assert read_models() == {"jev-1.14.0"}
    assert run_gate(cli) == 0


@pytest.mark.parametrize(("model", "rejudged_count"), [("jev-1.14.0", 6), ("jev-1.13", 1)])
def test_alias_change_between_runs_rejudges_the_skipped_rows(cli, jev, model, rejudged_count):
    cli(*build_command(PASSING[:5], UNPINNED))
    jev.model = model
    assert count_judged(cli, *build_command(PASSING[:6], UNPINNED)) == rejudged_count
    assert len(read_jsonl("out.jsonl")) == 6


def test_outdated_rows_of_a_stopped_run_become_errors(cli, jev):
    cli(*build_command(PASSING[:5], UNPINNED))

    def answer_then_start_outage(state):
        jev.outage = Fault.of(402, "billing_error")
        return 0.95

    jev.model, jev.answers = "jev-1.14.0", {"polite": answer_then_start_outage}
    assert cli(*build_command(PASSING[:6], UNPINNED)).status == 1
    assert sum("error" in row for row in read_jsonl("out.jsonl")) == 5
    assert run_gate(cli) == 1


def test_in_progress_session_is_skipped_and_counts_as_unjudged(cli):
    running = PASSING[1].model_copy(deep=True)
    running.session.status = type(running.session.status)("in_progress")
    result = cli(*build_command([PASSING[0], running]))
    assert result.status == 0
    assert "1 session in progress" in result.out
    assert run_gate(cli) == 1
    for both in ([running, PASSING[1]], [PASSING[1], running]):
        assert cli(*build_command([PASSING[0], *both])).status == 0
        assert run_gate(cli) == 0


def test_lines_store_masked_and_current_session_metadata(cli):
    secret = "ghp_" + "a1B2" * 9
    metadata = {"note": secret, "session": "half \ud800", "evaluator_params": 1}
    session = json.loads(make_session("Hi", "Hello").model_dump_json())
    run = build_command([])
    for name, count in (("first", 1), ("renamed", 0)):
        session["session"] |= {"name": name, "metadata": metadata}
        write_json("sessions.jsonl", session)
        assert count_judged(cli, *run) == count
        text = Path("out.jsonl").read_text()
        assert json.loads(text)["session"]["name"] == name
        assert secret not in text
        assert "NaN" not in text
        assert run_gate(cli) == 0


def test_file_size_is_linear_in_the_question_count(cli):
    sizes = []
    for count in (10, 100):
        cli(*build_command(PASSING[:2], {"questions": {f"q{number:03}": NOUL for number in range(count)}}))
        sizes.append(Path("out.jsonl").stat().st_size)
    assert sizes[1] < 10.2 * sizes[0]


@pytest.mark.parametrize("spelling", ["jev-1.13", "typesafe/jev-1.13", "JEV-1.13.0", "jev-1.13-2026-09-17"])
def test_gateway_spelling_is_the_same_model(spelling):
    assert is_pinned(spelling) and is_same_model(spelling, "jev-1.13.0")
    assert not any(
        is_same_model(spelling, other) for other in ("jev-1.13.1", "jev-1.130", "jev-1.14.0", "kev-1.13", None)
    )


@pytest.mark.parametrize("alias", [None, "jev-latest", "~typesafe/jev-latest", "jev", "kev-4b:latest"])
def test_alias_is_not_pinned(alias):
    assert not is_pinned(alias)
