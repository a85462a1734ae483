"""Sessions that exceed jev's token limit: what `check` suggests, and the effect of each suggestion."""

from pathlib import Path

import pytest
from support import NOUL, PARAMS, build_state_for, read_jsonl, write_json, write_sessions

from kitaru_jev import InputError, JevJudge, evaluate
from kitaru_jev.openevals import create_jev_evaluator
from kitaru_jev.render.views.transcript import build_entries
from kitaru_jev.testing import make_session
from kitaru_jev.verdicts.details import Location

AUTO_PARAMS = PARAMS | {"long_context": "auto"}


def make_coding_session(word_count):
    calls = [("read_file", "some code " * (word_count // 2)), ("run_tests", "1 failed"), ("edit", "Saved")]
    return make_session("Fix it", "Thanks, done.", [{"tool_name": tool, "outputs": result} for tool, result in calls])


SHORT, LONG, OVERSIZED = make_coding_session(10), make_coding_session(60_000), make_coding_session(400_000)


@pytest.mark.slow
def test_auto_uses_long_context_only_when_needed_and_records_it(jev):
    short, long, oversized = (evaluate(session, **AUTO_PARAMS)[0] for session in (SHORT, LONG, OVERSIZED))
    assert "· long context ·" not in short.explanation
    assert "· long context ·" in long.explanation
    assert long.score is not None
    assert oversized.value == "unavailable"
    assert "long_context" not in oversized.explanation
    [long_without_auto] = evaluate(LONG, **PARAMS)
    assert long_without_auto.value == "unavailable"
    assert "long_context" in long_without_auto.explanation
    assert "· long context ·" in evaluate(SHORT, **PARAMS, long_context=True)[0].explanation


def test_locate_questions_are_dropped_before_long_context_is_used(jev):
    jev.max_tokens = 4000
    session = make_session("Hi", " ".join(f"This is sentence {n}." for n in range(400)))
    [row] = evaluate(session, **AUTO_PARAMS | {"questions": {"q": NOUL | {"locate": "final_answer"}}})
    assert row.score is not None
    assert "long context" not in row.explanation


def test_judge_subclass_receives_both_requests_and_is_not_mutated(jev):
    class RecordingJudge(JevJudge):
        settings = ()

        def ask(self, state, questions):
            self.settings += (self.long_context,)
            return super().ask(state, questions)

    judge = RecordingJudge()
    create_jev_evaluator(judge, AUTO_PARAMS)(inputs="Hi", outputs="some words " * 30_000)
    assert judge.settings == ("auto", True)
    assert judge.long_context is False


def test_tools_param_filters_calls_and_the_row_counts_the_omitted_ones(jev):
    state = build_state_for(LONG, tools=["run_tests"])
    assert [call["tool"] for call in state.fields["tool_calls"]] == ["run_tests"]
    entries = build_entries(state, {"q": [Location("call 1", "run_tests()", 1)]})
    assert [entry.title for entry in entries if entry.marks] == ["run_tests"]
    assert "· 2 tool calls left out ·" in evaluate(LONG, **PARAMS, tools=["run_tests"])[0].explanation
    with pytest.raises(InputError, match=r"tools.*model_messages"):
        evaluate(LONG, **PARAMS, tools=["run_tests"], state="full")


@pytest.mark.slow
def test_params_suggested_by_check_make_the_sessions_fit(cli, jev):
    source = "--sessions", write_sessions("s.jsonl", [SHORT, LONG, OVERSIZED])
    output = cli("check", write_json("p.json", PARAMS), *source).out
    assert "tokens by tool: read_file" in output
    assert '1 of those 2 would fit with\n  "long_context": "auto"' in output
    assert '2 of those 2 would fit with\n  "tools": ["edit", "run_tests"]' in output
    for params, judged_count in (({}, 1), ({"long_context": "auto"}, 2), ({"tools": ["edit", "run_tests"]}, 3)):
        counts = cli("run", write_json("p.json", PARAMS | params), *source, "--json").json["sessions"]
        assert counts["judged"] == judged_count
        assert counts["unavailable"] == 3 - judged_count


def test_check_warns_about_a_tool_that_no_session_calls(cli):
    params = write_json("p.json", PARAMS | {"tools": ["run_test"]})
    assert "names run_test, which none" in cli("check", params, "--sessions", write_sessions("s.jsonl", [SHORT])).out


def test_check_lists_the_questions_that_would_lose_evidence(cli):
    cli("init", "coding")
    output = " ".join(cli("check", "questions.yaml", "--sessions", write_sessions("s.jsonl", [LONG])).out.split())
    assert "no call of read_file, and may pass" in output
    assert "read tool_calls: tests_did_not_pass, weakened_tests," in output


def test_run_suggests_long_context_also_when_it_reuses_rows(cli, jev):
    command = "run", write_json("p.json", PARAMS), "--sessions", write_sessions("s.jsonl", [LONG]), "--out", "r.jsonl"
    for _ in range(2):
        output = cli(*command).out
        assert "0 judged" in output
        assert 'Set long_context to "auto"' in output
    assert read_jsonl("r.jsonl")[0]["value"] == "unavailable"


def test_report_and_calibrate_count_long_context_rows_separately(cli, jev):
    jev.max_tokens, jev.answers = 1000, {"polite": lambda state: 0.01 if state["final_answer"] == "Go away" else 0.99}
    failing = [make_session("Hi", "Go away") for _ in range(5)] + [make_coding_session(2000) for _ in range(2)]
    passing = [make_session("Hi", "Hello") for _ in range(5)]
    sessions_path = write_sessions("s.jsonl", failing + passing)
    cli("run", write_json("p.json", AUTO_PARAMS), "--sessions", sessions_path, "--out", "r.jsonl")
    rows = [f"{view.session.id},{'yes' if view in passing else 'no'}" for view in failing + passing]
    Path("l.csv").write_text("\n".join(["session_id,polite", *rows]))
    inputs = "r.jsonl", "--labels", "l.csv"
    report = cli("report", *inputs, "--json").json["questions"]["polite"]
    assert report["passed"] == 7
    assert report["long_context"]["passed"] == report["long_context"]["attempted"] == 2
    assert "2 cases; 2 passed, false-pass rate 2/2" in cli("report", *inputs).out
    limits = "--max-false-pass", 0.5, "--max-false-fail", 0.5
    calibration = cli("calibrate", *inputs, *limits, "--json").json["questions"]["polite"]
    assert calibration["pass_side"]["cases"] == 5
    assert calibration["long_context"]["false_pass_rate"]["count"] == 2
