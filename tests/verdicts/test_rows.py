import json
import re
from collections import Counter
from fractions import Fraction

import pytest
from inline_snapshot import snapshot
from result_builders import build_rows, decode_details
from support import CHOICE, NOUL, SCORE, SHARED, requires_shared

from kitaru_jev import JevError, evaluate
from kitaru_jev.params.questions import Noul
from kitaru_jev.testing import Fault, make_session

TIMELINE = NOUL | {"pass_when": "no"}
CRASHED = make_session("Hello", None, error="boom")


def test_guide_example_has_the_documented_verdict_counts():
    probabilities = [0.94, 0.71, 0.88, 0.92, 0.93, 0.02, 0.03, 0.04, 0.05, 0.02]
    rows = [build_rows({"q": TIMELINE}, {"q": p})[0] for p in probabilities]
    assert Counter(row.passed for row in rows) == {False: 4, True: 5, None: 1}
    assert [row.score for row in rows] == probabilities


def test_row_fields_for_each_question_type():
    session = make_session("My password is hunter2", "Done")
    rows = build_rows({"n": TIMELINE, "c": CHOICE, "s": SCORE}, {"n": 0.94, "c": ("swap", 0.7), "s": 1.25}, session)
    assert [row.model_dump(exclude_none=True) for row in rows] == snapshot(
        [
            {
                "name": "n",
                "score": 0.94,
                "explanation": (
                    "stand-in · p(yes)=0.94 · fail: "
                    "p(no)=0.06 is at or below 0.20 · 1 credential masked · request of 97 tokens"
                ),
                "passed": False,
                "min_score": 0.0,
                "max_score": 1.0,
            },
            {
                "name": "c",
                "score": 0.7,
                "value": "swap",
                "explanation": (
                    "stand-in · chose swap with confidence=0.70 (p(swap)=0.80, p(refund)=0.10, p(other)=0.10) · "
                    "fail: swap is not in pass_when · 1 credential masked · request of 97 tokens"
                ),
                "passed": False,
            },
            {
                "name": "s",
                "score": 1.25,
                "explanation": (
                    "stand-in · score=1.25 on 0 to 2 with confidence=0.75 · 1 credential masked · request of 97 tokens"
                ),
                "min_score": 0.0,
                "max_score": 2.0,
            },
        ]
    )


@pytest.mark.parametrize("pass_when", ["yes", "no"])
def test_every_two_decimal_probability_agrees_with_exact_arithmetic(pass_when):
    for threshold in range(51, 101):
        question = Noul.parse(NOUL | {"pass_when": pass_when, "decisive_at": threshold / 100})
        for p in range(101):
            pass_probability = p if pass_when == "yes" else 100 - p
            assert question.decide(p / 100) is (
                True if pass_probability >= threshold else False if pass_probability <= 100 - threshold else None
            )


@pytest.mark.parametrize("p", [0.796, 0.7999999, 0.8, 0.2, 0.204, 0.2000001, 1e-7, 1, 0])
@pytest.mark.parametrize("question", [NOUL, TIMELINE, NOUL | {"pass_at": 0.795, "fail_at": 0.9}])
def test_explanation_is_consistent_with_the_verdict(p, question):
    [row] = build_rows({"q": question}, {"q": p})
    word, _, claim = row.explanation.split(" · ")[2].partition(": ")
    pass_probability, *limits = map(Fraction, re.findall(r"\d\.\d+", claim))
    is_consistent = {
        "pass": pass_probability >= limits[0],
        "fail": pass_probability <= limits[0],
        "held": limits[0] < pass_probability < limits[-1],
    }
    assert is_consistent[word]
    assert row.passed is {"pass": True, "fail": False, "held": None}[word]


@pytest.mark.parametrize(
    ("answer", "passed"),
    [(("refund", 0.5), True), (("swap", 0.5), False), (("refund", 0.49), None), (("swap", 0.49), None)],
)
def test_choice_below_minimum_confidence_is_held(answer, passed):
    assert build_rows({"q": CHOICE}, {"q": answer})[0].passed is passed


@pytest.mark.parametrize(("p", "passed"), [(0.99, None), (0.5, None), (0.01, False)])
def test_session_without_an_answer_can_fail_but_not_pass(p, passed):
    [row] = build_rows({"q": NOUL}, {"q": p}, CRASHED)
    assert (row.passed, row.score) == (passed, p)
    assert decode_details(row).hold_reason == "missing_evidence"


def test_blank_answer_holds_a_choice():
    asks_answer = CHOICE | {"instructions": "What does `final_answer.action` name?"}
    assert build_rows({"q": asks_answer}, {"q": "refund"}, make_session("Hello", " \n"))[0].passed is None


def test_on_missing_judge_allows_a_pass():
    assert build_rows({"q": NOUL}, {"q": 0.99}, CRASHED, on_missing="judge")[0].passed is True


def test_empty_tool_calls_is_not_missing_evidence():
    assert (
        build_rows({"q": NOUL | {"instructions": "Is `tool_calls` harmless?"}}, {"q": 0.99}, CRASHED)[0].passed is True
    )


@pytest.mark.parametrize(
    ("applies", "expected"),
    [(0.8, (0.01, None, False)), (0.5, (0.01, None, None)), (0.2, (None, "not_applicable", None))],
)
def test_condition_determines_whether_a_question_applies(applies, expected):
    questions = {"q": NOUL | {"applies_when": "condition"}, "condition": NOUL | {"pass_when": None}}
    row, condition = build_rows(questions, {"q": 0.01, "condition": applies})
    assert (row.score, row.value, row.passed) == expected
    assert (decode_details(row).hold_reason == "may_not_apply") is (applies == 0.5)
    assert (condition.score, condition.passed) == (applies, None)


def test_choice_label_cannot_inject_an_explanation_part():
    label = "a · held: may not apply, \x1b"
    [row] = build_rows({"q": CHOICE | {"criteria": [label, "refund"]}}, {"q": label})
    assert decode_details(row).hold_reason is None
    assert "\x1b" not in row.explanation


CHOSEN = {"type": "choice", "choice": "refund", "confidence": 0.9, "probabilities": {"refund": 1.0}}
SCORED = {"type": "score", "score": 1.0, "confidence": 0.9, "legend": {}, "probabilities": {"1": 1.0}}


@pytest.mark.parametrize(
    ("question", "answers", "message"),
    [
        (NOUL, {"q": {"type": "noul", "noul": 1.7}}, "1.7, outside 0 to 1"),
        (NOUL, {"q": {"type": "noul", "noul": -0.1}}, "outside 0 to 1"),
        (NOUL, {"q": {"type": "noul", "noul": float("nan")}}, "noul"),
        (NOUL, {"q": {"type": "noul", "noul": "0.9"}}, "not a TypeSafe answer"),
        (NOUL, {"other": {"type": "noul", "noul": 0.9}}, "missing from the response"),
        (NOUL, {"q": CHOSEN}, "no numeric `noul`"),
        (CHOICE, {"q": CHOSEN | {"choice": "voucher"}}, "not offered"),
        (CHOICE, {"q": CHOSEN | {"confidence": 1.2}}, "outside 0 to 1"),
        (CHOICE, {"q": CHOSEN | {"probabilities": {"refund": 1.7}}}, "outside 0 to 1"),
        (CHOICE, {"q": SCORED}, "not offered"),
        (SCORE, {"q": SCORED | {"score": 2.01}}, "outside 0 to 2"),
        (SCORE, {"q": SCORED | {"probabilities": {"7": 1.0}}}, "level that is not in criteria"),
    ],
)
def test_invalid_answer_raises_jev_error(jev, question, answers, message):
    jev.outage = Fault(200, {"model": "stand-in", "answers": answers, "usage": {}})
    with pytest.raises(JevError, match=message):
        evaluate(make_session("Hi", "Hello"), questions={"q": question})


@requires_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("jev-replies/0*.json")), ids=lambda path: path.stem)
def test_recorded_replies_decode(jev, path):
    recording = json.loads(path.read_text())
    body = recording["response"]["body"]
    questions = {
        name: q | {"instructions": str(q["instructions"])} for name, q in recording["request"]["questions"].items()
    }
    jev.faults.append(Fault(200, body))
    rows = evaluate(make_session("Hi", "Hello"), questions=questions)
    assert {row.name: (row.score, row.value) for row in rows} == {
        name: (answer.get("noul", answer.get("score", answer.get("confidence"))), answer.get("choice"))
        for name, answer in body["answers"].items()
    }
    assert {decode_details(row).model for row in rows} == {"jev-1.13.0"}
    assert decode_details(rows[0]).input_tokens == body["usage"]["input_tokens"]


TRUNCATED = {"value": "The refund was", "_kitaru_truncated": {"reason": "max_bytes"}}
INCOMPLETE = {
    "dropped nodes": make_session("Hi", "Done", metadata={"dropped_nodes": 3}),
    "dropped items": make_session("Hi", "Done", [{"node_type": "span", "attributes": {"omitted_new_items": 20}}]),
    "truncated result": make_session("Hi", "Done", [{"tool_name": "refund", "outputs": {"note": TRUNCATED}}]),
    "truncated answer": make_session("Hi", TRUNCATED),
}


@pytest.mark.parametrize("session", INCOMPLETE.values(), ids=INCOMPLETE)
def test_incomplete_recording_cannot_pass(session):
    questions = {"q": {"type": "noul", "instructions": "Was all well?", "pass_when": "yes"}}
    [held] = build_rows(questions, {"q": 0.99}, session)
    assert held.passed is None
    assert "held: the recording is incomplete: " in held.explanation
    assert decode_details(held).hold_reason == "incomplete_recording"
    assert build_rows(questions, {"q": 0.01}, session)[0].passed is False
    assert build_rows(questions, {"q": 0.99}, session, on_missing="judge")[0].passed is True


def test_truncated_system_prompt_holds_only_views_that_send_it():
    session = make_session(
        "Hi", "Done", [{"inputs": {"system_prompt": TRUNCATED, "items": [{"role": "user", "content": "Hi"}]}}]
    )
    views = [build_rows({"q": NOUL}, {"q": 0.99}, session, state=view)[0].passed for view in ("outcome", "full")]
    assert views == [True, None]


@pytest.mark.parametrize(
    ("outputs", "passed"), [({"answer": None}, None), ({"answer": ""}, None), ({"bugs": []}, True)]
)
def test_output_with_only_blank_fields_is_missing(outputs, passed):
    assert build_rows({"q": NOUL}, {"q": 0.99}, make_session("Hi", outputs))[0].passed is passed


def test_explanation_counts_omitted_items():
    photo = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "https://shop.example/a.png"}}]}
    [row] = build_rows({"q": NOUL}, {"q": 0.99}, make_session([photo], "A dent."))
    assert " · 1 item left out" in row.explanation


WITHOUT_REFERENCES = {"type": "noul", "instructions": "Was `issue_refund` handled well?", "pass_when": "yes"}


def test_question_without_field_references_requires_final_answer():
    [held] = build_rows({"q": WITHOUT_REFERENCES}, {"q": 0.99}, CRASHED)
    assert held.passed is None
    assert "held: final_answer is missing" in held.explanation
    assert build_rows({"q": WITHOUT_REFERENCES}, {"q": 0.99})[0].passed is True
    assert (
        build_rows({"q": WITHOUT_REFERENCES}, {"q": 0.99}, CRASHED, include=["request", "tool_calls"])[0].passed is True
    )


@pytest.mark.parametrize("p_applies", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("session", [CRASHED, INCOMPLETE["dropped nodes"]], ids=["crashed", "incomplete"])
def test_condition_with_missing_evidence_holds_the_row(session, p_applies):
    questions = {
        "promises": {"type": "noul", "instructions": "Does `final_answer` promise a refund?"},
        "ran": {**WITHOUT_REFERENCES, "instructions": "Is a refund in `tool_calls`?", "applies_when": "promises"},
    }
    answers = {"promises": p_applies, "ran": 0.99}
    row = build_rows(questions, answers, session)[1]
    assert (row.passed, row.value, row.score) == (None, None, 0.99)
    assert decode_details(row).hold_reason == "may_not_apply"
    assert build_rows(questions, answers | {"promises": 0.01})[1].value == "not_applicable"


def build_answered_rows(question, answer, probabilities):
    keys = question["criteria"] if question["type"] == "choice" else map(str, range(len(question["criteria"])))
    body = {"type": question["type"], question["type"]: answer, "confidence": 0.9, "legend": {}}
    return build_rows({"q": question}, {"q": body | {"probabilities": dict(zip(keys, probabilities, strict=False))}})


@pytest.mark.parametrize(
    ("question", "answer", "probabilities", "message"),
    [
        (CHOICE, "refund", [0, 0, 0], "all zero"),
        (CHOICE, "refund", [0], "all zero"),
        (CHOICE, "refund", [0.01, 0, 0], "sum to 0.01"),
        (CHOICE, "refund", [1, 1, 1], "sum to 3.00"),
        (CHOICE, "refund", [0, 1, 0], "not the most probable label"),
        (SCORE, 0, [0, 0, 0], "all zero"),
        (SCORE, 1, [0.1, 0.1, 0.1], "sum to 0.30"),
        (SCORE, 2, [1, 0, 0], "`score` is inconsistent"),
    ],
)
def test_answer_inconsistent_with_its_probabilities_raises_jev_error(question, answer, probabilities, message):
    with pytest.raises(JevError, match=message):
        build_answered_rows(question, answer, probabilities)


def test_probabilities_tolerate_rounding_error():
    assert build_answered_rows(CHOICE, "refund", [0.49, 0.5, 0])[0].passed
    assert build_answered_rows(SCORE, 1.99, [0, 0, 0.99])[0].score == 1.99
    many = CHOICE | {"criteria": ["refund", *map(str, range(254))]}
    assert build_rows({"q": many}, {})[0].passed is None
