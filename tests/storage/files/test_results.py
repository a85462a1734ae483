"""An edit of a row's details cannot turn a failing gate into a pass, in a results file or on a server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from result_builders import build_rows
from support import NOUL, PARAMS, read_jsonl, write_json, write_jsonl, write_sessions

from kitaru_jev.storage.files.results import Row
from kitaru_jev.testing import make_session

UNANSWERED = make_session("Hi", None)
LOOSE_PARAMS = PARAMS | {"questions": {"polite": NOUL | {"decisive_at": 0.6}}}
FINDINGS_PARAMS = {"findings": "/findings", "floor": 1}
GATE = "--model", "stand-in", "--min-pass-rate", 1


def write_edited_results(cli, params, session, old, new, with_details):
    cli("run", write_json("p.json", params), "--sessions", write_sessions("s.jsonl", [session]), "--out", "r.jsonl")
    lines = read_jsonl("r.jsonl")
    assert any(old in line["explanation"] for line in lines)
    for line in lines:
        line["explanation"] = line["explanation"].replace(old, new)
        if not with_details:
            del line["details"]
    write_jsonl("r.jsonl", lines)


def run_gate(cli, params, *arguments):
    return cli("report", *arguments, "--params", write_json("new.json", params), *GATE).status


def parse_row(score, explanation, question=NOUL, passed=None):
    params = {"questions": {"q": question}}
    return Row(session_id="s", name="q", score=score, passed=passed, explanation=explanation, evaluator_params=params)


@pytest.mark.parametrize("with_details", [True, False])
@pytest.mark.parametrize("p_yes", [0.7, 0.99])
def test_reworded_hold_reason_fails_the_gate(cli, jev, p_yes, with_details):
    jev.answers = {"polite": p_yes}
    write_edited_results(cli, PARAMS, UNANSWERED, "is missing", "is null", with_details)
    assert run_gate(cli, PARAMS, "r.jsonl") == 1
    assert run_gate(cli, LOOSE_PARAMS, "r.jsonl") == 1


@pytest.mark.parametrize(("p_yes", "with_details"), [(0.7, True), (0.99, True), (0.99, False)])
def test_deleted_hold_reason_fails_the_gate(cli, jev, p_yes, with_details):
    jev.answers = {"polite": p_yes}
    write_edited_results(cli, PARAMS, UNANSWERED, " · held: final_answer is missing", "", with_details)
    assert run_gate(cli, LOOSE_PARAMS, "r.jsonl") == 1


@pytest.mark.parametrize(("new", "status"), [("between", 0), ("within", 1)])
def test_looser_threshold_passes_an_undecided_row_only_if_it_decodes(cli, jev, new, status):
    jev.answers = {"polite": 0.7}
    write_edited_results(cli, PARAMS, make_session("Hi", "Hello"), "between", new, with_details=True)
    assert run_gate(cli, LOOSE_PARAMS, "r.jsonl") == status


def test_undecodable_pass_stays_until_a_stricter_threshold_holds_it(cli, jev):
    jev.answers = {"polite": 0.9}
    write_edited_results(cli, PARAMS, make_session("Hi", "Hello"), "pass:", "ok:", with_details=True)
    assert run_gate(cli, PARAMS, "r.jsonl") == 0
    assert run_gate(cli, PARAMS | {"questions": {"polite": NOUL | {"pass_at": 0.95}}}, "r.jsonl") == 1


@pytest.mark.parametrize("with_details", [True, False])
@pytest.mark.parametrize(
    ("p_yes", "evidence_ids", "old", "new", "threshold", "is_passing"),
    [
        (0.7, [], "accepted", "accepted", 0.6, True),
        (0.7, [], "accepted", "approved", 0.6, False),
        (0.9, [], "accepted", "approved", 0.8, True),
        (0.9, [], "accepted", "approved", 0.95, False),
        (0.7, [], "0.7]", "null]", 0.8, False),
        (0.9, ["E9"], ",false]", "]", 0.8, False),
    ],
)
def test_edited_findings_rate_cannot_rise(cli, jev, with_details, p_yes, evidence_ids, old, new, threshold, is_passing):
    jev.answers = {"supported": p_yes}
    session = make_session("Go", [{"claim": "It leaks", "evidence_ids": evidence_ids}])
    write_edited_results(cli, FINDINGS_PARAMS, session, old, new, with_details)
    status = run_gate(
        cli, FINDINGS_PARAMS | {"threshold": threshold}, "r.jsonl", "--question", "finding_supported_rate"
    )
    assert (status == 0) is is_passing


def test_reworded_hold_reason_fails_the_gate_on_a_server(cli, kitaru):
    statements = "held: between 0.20 and 0.80", "held: final_answer is null"
    session_ids = kitaru.record_sessions([UNANSWERED] * 2)
    rows = [
        [{"name": "polite", "score": 0.7, "explanation": f"stand-in · p(yes)=0.70 · {text}"}] for text in statements
    ]
    kitaru.store_rows(dict(zip(session_ids, rows, strict=True)))
    assert len(kitaru.list_rows(session_ids)) == 2
    assert [run_gate(cli, LOOSE_PARAMS, session_id) for session_id in session_ids] == [0, 1]


@pytest.mark.parametrize("session", [UNANSWERED, make_session("Hi", "Done", metadata={"dropped_nodes": 3})])
def test_no_deleted_substring_short_of_the_entire_hold_reason_allows_a_pass(session):
    [row] = build_rows({"q": NOUL}, {"q": 0.7}, session)
    text, reason = row.explanation, row.explanation.split(" · ")[2]
    reason_start = text.index(reason)
    for start in range(len(text)):
        for end in range(start + 1, len(text) + 1):
            if start > reason_start or end < reason_start + len(reason) - 1:
                assert not parse_row(0.7, text[:start] + text[end:]).can_pass, text[:start] + text[end:]


@given(st.integers(0, 80), st.integers(0, 12), st.text(min_size=1))
def test_no_replaced_substring_allows_a_pass(start, length, replacement):
    text = "stand-in · p(yes)=0.70 · held: final_answer is missing · request of 41 tokens"
    assert not parse_row(0.7, text[:start] + replacement + text[start + length :]).can_pass


@pytest.mark.parametrize(
    ("question", "passed", "expected"),
    [(NOUL, None, False), (NOUL, False, True), (NOUL | {"pass_when": None}, None, True)],
    ids=["held", "failed", "measured"],
)
def test_undecodable_row_keeps_its_stored_status(question, passed, expected):
    row = parse_row(0.1, "stand-in · unknown", question, passed)
    assert not row.can_pass
    assert row.can_fail is expected
