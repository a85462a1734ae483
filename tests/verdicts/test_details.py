"""The `RowDetails` codec."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from result_builders import build_rows, decode_details
from support import CHOICE, NOUL, ROOT, SCORE, read_jsonl

from kitaru_jev.concurrency import run_sync
from kitaru_jev.findings.rubric import FindingsRubric
from kitaru_jev.testing import StubJudge, make_session
from kitaru_jev.text import to_single_line
from kitaru_jev.verdicts.details import FindingAnswer, Location, RowDetails, StateCounts

INJECTED_PARTS = [
    '" · where: "',
    ' · p(yes) by finding: [["x",1]]',
    " · long context",
    '" (p=0.1, call 2); "',
    "·",
    "\\",
]
TEXTS = st.lists(st.text() | st.sampled_from(INJECTED_PARTS), max_size=3).map("".join)
NORMALIZED_TEXTS = TEXTS.map(lambda text: to_single_line(text).replace("·", "-"))
PROBABILITIES = st.floats(0, 1).map(abs)
COUNTS = st.integers(0, 10**7)
HOLD_STATEMENTS = {
    None: "fail: p(yes)=0.10 is at or below 0.20",
    "undecided": "held: confidence is under 0.50",
    "missing_evidence": "held: request, final_answer are missing",
    "incomplete_recording": "the recording is incomplete: steps were dropped",
    "may_not_apply": "held: may not apply, q lacks its evidence: final_answer is missing",
}


@st.composite
def generate_details(draw):
    hold_reason, input_tokens = draw(st.sampled_from(list(HOLD_STATEMENTS))), draw(COUNTS)
    finding_ids = TEXTS.map(to_single_line).filter(bool)
    locations = st.builds(Location, st.just("sentence 2"), NORMALIZED_TEXTS, PROBABILITIES)
    findings = st.builds(FindingAnswer, finding_ids, st.none() | PROBABILITIES, st.booleans())
    return RowDetails(
        model=draw(NORMALIZED_TEXTS.filter(bool)),
        statements=("p(yes)=0.10", HOLD_STATEMENTS[hold_reason]),
        hold_reason=hold_reason,
        locations=tuple(draw(st.lists(locations, max_size=3))),
        findings=tuple(draw(st.lists(findings, max_size=3))),
        counts=StateCounts(*draw(st.tuples(*[COUNTS] * 5))),
        long_context=draw(st.booleans()),
        request_count=draw(st.integers(1, 2000)) if input_tokens else 1,
        input_tokens=input_tokens,
    )


@given(generate_details())
def test_details_round_trip_through_the_explanation_and_through_json(details):
    explanation, stored = details.to_explanation(), json.loads(json.dumps(details.to_dict()))
    assert RowDetails.from_explanation(explanation) == details
    assert RowDetails.from_stored(stored, explanation) == details
    assert replace(RowDetails.from_stored(stored, None), is_decoded=True) == details


@given(label=TEXTS.filter(str.strip), answer=TEXTS, confidence=st.sampled_from([0.2, 0.9]))
def test_rows_decode_for_any_label_and_answer(label, answer, confidence):
    choice = CHOICE | {"criteria": [label, "refund"], "locate": "final_answer"}
    answers = {"c": (label, confidence), "c:where:1": "sentence_1"}
    for row in build_rows({"c": choice, "n": NOUL, "s": SCORE}, answers, make_session("Hi", f"So {answer}")):
        details = decode_details(row)
        assert details.is_decoded, row.explanation
        assert details.to_explanation() == row.explanation
        assert details.hold_reason in (None, "undecided")


@given(st.lists(TEXTS, max_size=4))
def test_findings_rows_decode_for_any_finding_id(ids):
    rubric = FindingsRubric({"objectives": [f"Objective {ids}"]})
    state = rubric.build_state(make_session("Go", [{"id": name, "claim": "c"} for name in [*ids, "last"]]))
    rows = run_sync(rubric.judge_state(state, StubJudge({"genuine": 0.25})))
    assert all(decode_details(row).is_decoded for row in rows)
    details = decode_details(rows[0])
    assert details.findings == tuple((finding.id, 0.25, True) for finding in rubric.list_findings(state))
    assert len({answer.id.casefold() for answer in details.findings}) == len(ids) + 1
    assert details.locations == ()
    assert details.input_tokens > 0


def test_every_released_explanation_decodes_and_encodes_unchanged():
    lines = [
        line
        for pattern in ("*results", "*rows")
        for path in ROOT.glob(f"tests/released/*/{pattern}.jsonl")
        for line in read_jsonl(path)
    ]
    explanations = {line["explanation"] for line in lines if "explanation" in line}
    assert len(explanations) > 100
    for explanation in explanations:
        details = RowDetails.from_explanation(explanation)
        assert details.is_decoded, explanation
        assert details.to_explanation() == explanation


@pytest.mark.parametrize(
    ("explanation", "model"),
    [
        # Output of kitaru-typesafe-evaluator 0.1.1 against the stand-in.
        ("stand-in · p(yes)=0.95 · pass: p(yes)=0.95 is at or above 0.80", "stand-in"),
        ("stand-in · p(yes)=0.95 · fail: p(no)=0.05 is at or below 0.20", "stand-in"),
        ("stand-in · p(yes)=0.50 · held: between 0.20 and 0.80", "stand-in"),
        ("stand-in · confidence=0.00", "stand-in"),
        ("The 'outcome' state of this session is over jev's input limit. Narrow it with include.", None),
        # What users' scripts write.
        ("my-model · p(yes)=0.9", "my-model"),
        ("my-model · p(yes)=1e-05 · request of 1204 tokens", "my-model"),
        ("p(yes)=0.93", None),
        ("", None),
        (None, None),
    ],
)
def test_explanations_of_other_programs_decode(explanation, model):
    details = RowDetails.from_explanation(explanation)
    assert details.is_decoded
    assert details.model == model


@pytest.mark.parametrize(
    "parts",
    [
        "p(yes)=0.99 · held: final_answer is null",
        "p(yes)=0.99 held: final_answer is missing",
        "p(yes)=0.99 · ",
        "p(yes)=0.99 · p(yes)=0.99",
        "long context · p(yes)=0.99",
        "request of 9 tokens · p(yes)=0.99",
        "request of 9 tokens",
        r'p(yes)=0.99 · where: "\x" (p=0.50, call 1)',
        *(
            f"1 of 1 finding accepted at p(yes) >= 0.80 · p(yes) by finding: {answers}"
            for answers in ('[["F1",0.5],["F', '[["F1",7]]', '[["",0.5]]', '{"F1":1}', '[["F1",NaN]]', '[["F1",0.5,1]]')
        ),
    ],
)
def test_unknown_malformed_or_misplaced_part_is_undecodable(parts):
    details = RowDetails.from_explanation(f"stand-in · {parts}")
    assert not details.is_decoded
    assert details.model == "stand-in"
    assert details.findings == ()


@pytest.mark.parametrize(
    "stored",
    ["text", [], 0, {"hold_reason": "other"}, {"hold": None}, {"findings": [["F1", 2]]}, {"is_decoded": "yes"}],
)
def test_malformed_details_field_is_undecodable(stored):
    assert not RowDetails.from_stored(stored, "stand-in · p(yes)=0.70").is_decoded


def test_stricter_hold_reason_applies_when_the_field_and_the_explanation_differ():
    held, plain = "stand-in · p(yes)=0.70 · held: final_answer is missing", "stand-in · p(yes)=0.70"
    assert RowDetails.from_stored({"hold_reason": "undecided"}, held).hold_reason == "missing_evidence"
    assert RowDetails.from_stored({"hold_reason": "may_not_apply"}, plain).hold_reason == "may_not_apply"


def test_to_dict_omits_defaults():
    details = RowDetails("stand-in", locations=(Location("call 1", "x", 0.5),), counts=StateCounts(omitted_items=2))
    assert details.to_dict() == {
        "model": "stand-in",
        "locations": [{"name": "call 1", "quote": "x", "probability": 0.5}],
        "counts": {"omitted_items": 2},
    }
