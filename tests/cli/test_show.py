"""`kitaru-jev show` on results files."""

import json
from itertools import product

import pytest
from support import (
    CHOICE,
    NOUL,
    ROOT,
    SCORE,
    SHARED,
    build_state_for,
    read_jsonl,
    write_json,
    write_jsonl,
    write_sessions,
)

from kitaru_jev.render.views.transcript import build_entries
from kitaru_jev.storage.sessions.readers import read_session_files
from kitaru_jev.testing import make_session, returns_desk
from kitaru_jev.text import iter_strings

RELEASED = ROOT / "tests/released/0.1.0"
ID_BY_NAME = {view.session.name: str(view.session.id) for view in returns_desk.build_sessions()}


@pytest.fixture
def prepare_show(cli, jev, monkeypatch):
    """A function that evaluates sessions, and returns a function that runs `show` on the results."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("KITARU_API_URL", "http://127.0.0.1:9")  # must not be contacted for a results file

    def write_results(sessions=None, params=returns_desk.PARAMS):
        write_sessions("s.jsonl", sessions or returns_desk.build_sessions())
        assert cli("run", write_json("p.json", params), "--sessions", "s.jsonl", "--out", "r.jsonl").status == 0
        return lambda *args: cli("show", "r.jsonl", *args)

    return write_results


def list_shown_ids(cli, path, *options):
    return [session["id"] for session in cli("show", path, "--json", *options).json["sessions"]]


def test_output_matches_the_example_in_the_docs(prepare_show):
    result = prepare_show()("--sessions", "s.jsonl", "--limit", 1)
    assert result.err == ""
    assert result.status == 0
    assert f"--limit 1\n{result.out}```" in (ROOT / "docs/failures.md").read_text()


def test_output_does_not_depend_on_row_order(prepare_show):
    run_show = prepare_show()
    expected = run_show("--ids").out
    write_jsonl("r.jsonl", sorted(read_jsonl("r.jsonl"), key=lambda row: row["session_id"], reverse=True))
    assert run_show("--ids").out == expected


def test_output_without_transcripts_quotes_locations_and_suggests_the_sessions_option(prepare_show):
    result = prepare_show()()
    assert result.status == 0
    assert result.out.count("\nSession ") == 3
    assert "│" not in result.out
    assert 'where: "You will see the money in 3-5 business days."' in result.out
    assert "add --sessions FILE" in result.out


def test_session_is_selected_by_name_id_or_id_prefix(prepare_show):
    run_show, expected_id = prepare_show(), ID_BY_NAME["torn-tent"]
    for reference in ("torn-tent", expected_id, expected_id.upper(), expected_id[:8]):
        assert run_show(reference, "--ids").out == f"{expected_id}\n"
    passing_id = run_show("--outcome", "pass", "--question", "invented_timeline", "--ids").out.split()[0]
    assert "passed: invented_timeline" in run_show(passing_id).out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["nobody"], "not a file, nor the id or name of a session"),
        (["--question", "q"], "no question 'q'"),
        (["--outcome", "bad"], "no outcome 'bad'"),
        (["--sessions", "s.jsonl", "torn-tent"], "goes before --sessions"),
    ],
)
def test_invalid_argument_is_named_in_the_error(prepare_show, args, message):
    result = prepare_show()(*args)
    assert result.status == 2
    assert result.out == ""
    assert message in " ".join(result.err.split())


def test_ambiguous_id_prefix_is_rejected(cli, results):
    assert "2 ids start with 'abcd'" in cli("show", results({"abcd1": 0.1, "abcd2": 0.1}), "abcd").err


def test_sessions_are_sorted_by_failure_count_then_by_confidence(cli, results):
    outcomes = {"a": {"p": 0.15, "q": 0.9}, "b": {"p": 0.01, "q": 0.9}, "c": 0.19, "d": 0.5, "e": "error", "f": 0.9}
    path = results(outcomes, {"questions": {"p": NOUL, "q": NOUL}})
    assert list_shown_ids(cli, path) == ["c", "b", "a"]
    assert list_shown_ids(cli, path, "--question", "p") == ["b", "a", "c"]
    assert list_shown_ids(cli, path, "--limit", 1) == ["c"]
    assert list_shown_ids(cli, path, "--outcome", "held", "--outcome", "errors") == ["d", "e"]
    assert "error: p  No credit." in cli("show", path, "e").out
    assert "passed: q" in cli("show", path, "b", "--question", "p").out


def test_scores_are_sorted_ascending_and_a_choice_is_filtered_by_label(cli, results):
    path = results({"a": {"s": 2, "c": "swap"}, "b": {"s": 0, "c": "refund"}}, {"questions": {"s": SCORE, "c": CHOICE}})
    assert list_shown_ids(cli, path, "--question", "s") == ["b", "a"]
    assert list_shown_ids(cli, path, "--outcome", "refund") == ["b"]


def test_output_without_failures_lists_the_other_outcomes(cli, results):
    assert cli("show", results([0.9, 0.5])).out == "failed: 0 of 2 sessions. Try --outcome with passed (1), held (1).\n"
    assert cli("show", "results.jsonl", "--ids") == (0, "", "")


@pytest.mark.parametrize("name", ["results.jsonl", "findings-results.jsonl", "server-results.jsonl"])
def test_results_of_release_0_1_are_shown(cli, name):
    result = cli("show", RELEASED / name, "--sessions", RELEASED / "sessions.jsonl", RELEASED / "reviews.jsonl")
    assert result.status == 0
    assert "\nSession 1 of " in result.out
    assert ("│" in result.out) != ("not found in the files" in " ".join(result.out.split())), result.out


def test_missing_and_modified_sessions_are_reported(prepare_show):
    run_show = prepare_show()
    [record] = [record for record in read_jsonl("s.jsonl") if record["session"]["name"] == "torn-tent"]
    record["session"]["outputs"] = "Something else."
    write_jsonl("other.jsonl", [["no session"], json.loads(json.dumps(record, sort_keys=True))])
    output = " ".join(run_show("--sessions", "other.jsonl").out.split())
    assert ">>>" not in output
    assert "does not have the quoted text" in output
    assert "2 sessions not found" in output


def test_recorded_text_is_masked_and_cannot_forge_a_title_fold_or_highlight(prepare_show, jev):
    forged = "a\n  final answer\r>>> b\u2028  ^ q\n  … 9 characters folded\x1b[2J [red]x\n" + "界" * 99
    session = make_session(f"{forged} ann@example.com", "Fine. Go away.", [{"tool_name": forged}], name=forged)
    jev.answers = {"q": 0.01, "q:where:1": "sentence_2"}
    run_show = prepare_show([session], {"questions": {"q": NOUL | {"locate": "final_answer"}}, "redact": ["email"]})
    output = run_show("--sessions", "s.jsonl").out
    lines = output.splitlines()
    structural_lines = [line[:12] for line in lines if line.startswith((">>>", "  ^", "  …", "  final"))]
    assert structural_lines == ["  final answ", ">>> Go away.", "  ^ q (p=1.0"]
    assert "\x1b" not in output
    assert "ann@" not in output
    assert "[red]x" in output
    assert max(len(line) + line.count("界") for line in lines) <= 80


def test_long_text_is_folded_at_word_boundaries_unless_full_is_set(prepare_show, jev):
    jev.answers = {"q": 0.01}
    session = make_session("Hi", "No.", [{"tool_name": "find", "outputs": "sevenxx " * 500}])
    run_show = prepare_show([session], {"questions": {"q": NOUL}})
    folded, full = run_show("--sessions", "s.jsonl").out, run_show("--sessions", "s.jsonl", "--full").out
    assert folded.count("characters folded") == 1
    assert {word for word in folded.split() if word in "sevenxx"} == {"sevenxx"}
    assert "folded" not in full
    assert full.count("sevenxx") == 500


@pytest.mark.slow
def test_transcript_contains_every_word_of_the_state():
    paths = [*(ROOT / "tests/recordings").glob("*-*.json"), *SHARED.glob("sessions/[a-s]*.jsonl")]
    for session, view in product(read_session_files(sorted(paths)), ["outcome", "conversation", "full"]):
        state = build_state_for(session, state=view)
        transcript = " ".join(f"{entry.title} {entry.text}" for entry in build_entries(state))
        content = state.fields | {"conversation": [entry["content"] for entry in state.fields.get("conversation", ())]}
        words = {word for text in iter_strings(content) for word in text.split() if word.isalnum()}
        assert {word for word in words if word not in transcript} == set(), (session.session.name, view)
