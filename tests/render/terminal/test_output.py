"""Terminal output fits the width, and never splits an id, a path or a command."""

import io
import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from support import CHOICE, NOUL, PARAMS, write_json, write_sessions

from kitaru_jev.cli.app import app
from kitaru_jev.render.terminal.output import format_blocks, print_blocks, wrap_text
from kitaru_jev.render.views.blocks import CaseCell, Heading, Table
from kitaru_jev.testing import Fault, make_session

QUESTION = "the_reply_promises_a_time_that_no_tool_has_confirmed"
DIRECTORY = Path("results of the nightly run on the release branch/second attempt, after the fix")
RESULTS_PATH = str(DIRECTORY / "all rows.jsonl")
REPLY = "Thanks for waiting. " + "We will most certainly have it with you within 48 hours, " * 6 + "I promise."


def make_long_session(number, call_count=2):
    nodes = [{"tool_name": "find_order", "inputs": {"n": n}, "outputs": "many words " * 500} for n in range(call_count)]
    name = f"ticket {number}: " + "a customer who wrote at great length 返金をお願いします " * 3
    return make_session("Where is it?", REPLY, nodes, name=name)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [None, 80, 60])
def test_every_command_fits_the_terminal_width(cli, jev, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns or ""))
    monkeypatch.setattr("sys.stdin", io.StringIO("y1n2y1"))
    DIRECTORY.mkdir(parents=True)
    sessions = [make_long_session(number) for number in range(3)]
    ids = {str(session.session.id) for session in sessions}
    questions = {QUESTION: NOUL | {"locate": "final_answer"}, "kind": CHOICE}
    run_arguments = (
        write_json("p.json", PARAMS | {"questions": questions}),
        "--sessions",
        write_sessions("s.jsonl", sessions),
    )
    cli("run", *run_arguments, "--out", "before.jsonl")
    jev.answers = {QUESTION: 0.1, f"{QUESTION}:where:1": "sentence_2", "kind": "swap"}
    label_options = "--labels", "labels.csv"

    def run_and_check_width(*command):
        result = cli(*command)
        text = result.out + result.err
        assert text.strip(), command
        for line in text.splitlines():
            is_unbreakable = str(DIRECTORY) in line or line.startswith("  kitaru-jev ")
            assert cell_len(line) <= (columns or 80) or is_unbreakable, (command, line)
        for session_id in ids:
            assert text.count(session_id[:8]) == text.count(session_id), command
        return text

    assert ids & set(run_and_check_width("check", *run_arguments).split())
    run_and_check_width("run", *run_arguments, "--out", RESULTS_PATH)
    run_and_check_width("label", *run_arguments, *label_options, "--no-split")
    assert ids <= set(run_and_check_width("report", RESULTS_PATH, *label_options, "--min-pass-rate", 1).split())
    assert ids & set(run_and_check_width("show", RESULTS_PATH, "--sessions", "s.jsonl").split())
    run_and_check_width(
        "calibrate",
        RESULTS_PATH,
        *label_options,
        "--max-false-pass",
        0.1,
        "--max-false-fail",
        0.1,
        "--out",
        "gate.json",
    )
    assert ids <= set(run_and_check_width("compare", "before.jsonl", RESULTS_PATH, "--max-broken", 0).split())
    assert f"{RESULTS_PATH}.missing" in run_and_check_width("report", f"{RESULTS_PATH}.missing")
    run_and_check_width("report", RESULTS_PATH, "--no-such-option")
    run_and_check_width("report")
    jev.outage = Fault.of(400, "odd", "It went wrong in a way that takes many words to tell. " * 3)
    assert ids <= set(re.split(r"[\s,]+", run_and_check_width("run", *run_arguments)))
    if columns:  # without COLUMNS, help uses the width of the terminal that runs the test
        monkeypatch.setattr(app, "console", Console())  # `app` caches the console of an earlier test
        for command in ([], *([name] for name in app if not name.startswith("-"))):
            assert "…" not in run_and_check_width(*command, "--help"), command


def test_format_blocks_returns_what_print_blocks_prints(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    blocks = ["one two three four five", Heading("Counts"), Table(["name", "cases"], [["a", CaseCell(7, "a", [])]])]
    print_blocks(blocks)
    expected = "one two three four\nfive\n\nCounts\n\nname  cases\n----  -----\na         7"
    assert format_blocks(blocks, width=20) == expected
    assert capsys.readouterr().out == expected + "\n"


@given(st.lists(st.text("ab-/_.é", min_size=1, max_size=30), min_size=1), st.integers(5, 40))
def test_wrapping_never_splits_a_word(words, width):
    lines = wrap_text(" ".join(words), width)
    assert " ".join(lines).split() == words
    assert all(len(line) <= width or " " not in line or "--" in line for line in lines)


def test_wrapping_keeps_a_command_on_one_line():
    assert wrap_text("Try `kitaru-jev label p.json` now.", 12) == ["Try", "`kitaru-jev label p.json`", "now."]


def test_check_prints_one_folded_state_or_full_states_with_states_option(cli):
    sessions = [make_long_session(number, call_count=40) for number in range(6)]
    command = "check", write_json("p.json", PARAMS), "--sessions", write_sessions("s.jsonl", sessions)
    folded = cli(*command).out
    assert len(folded) < 6000
    assert folded.count("State of") == 1
    assert "34 more messages and calls" in folded
    states = [session["state"] for session in cli(*command, "--json").json["sessions"]]
    full_output = cli(*command, "--states", 2).out
    assert len(states) == 6
    assert full_output.count("State of") == 2
    assert json.dumps(states[1], indent=2) in full_output
    assert "State of" not in cli(*command, "--states", 0).out
