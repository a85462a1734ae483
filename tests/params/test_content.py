"""Structured content: `instructions` and `criteria` as JSON objects or arrays."""

import io
import json
import math
from pathlib import Path

import jsonschema
import pytest
from result_builders import build_rows
from support import NOUL, PARAMS, ROOT, make_sessions, write_json, write_sessions

from kitaru_jev import InputError, evaluate
from kitaru_jev.analysis.results.grouping import find_wording_differences
from kitaru_jev.openevals import create_findings_evaluator
from kitaru_jev.params.model import Params
from kitaru_jev.runs.preflight.lint import lint_params
from kitaru_jev.storage.files.params import create_rubric
from kitaru_jev.testing import StubJudge, make_session

QUESTIONS = {
    "polite": NOUL
    | {
        "instructions": {"question": "Is `final_answer` polite?", "tone": ["warm", None], "max": 1e22, "min": -0.0},
        "criteria": {"true": {"examples": ["Thanks"], "is": "kind"}, "false": ["rude", "curt"]},
    },
    "done": {
        "type": "choice",
        "instructions": ["What was done?", {"note": "Read `request`."}],
        "criteria": [{"label": "refund", "description": {"what": "money back"}}, "other"],
    },
    "clear": {"type": "score", "instructions": "How clear?", "criteria": [{"is": "muddled"}, ["plain", "short"]]},
}
STRUCTURED = PARAMS | {"questions": QUESTIONS}


def make_params(**fields):
    return PARAMS | {"questions": {"q": NOUL | fields}}


def test_structured_content_matches_the_schema_and_is_sent_unchanged(jev):
    jsonschema.validate(STRUCTURED, json.loads((ROOT / "params.schema.json").read_text()))
    assert len(evaluate(make_session("Hi", "Hello"), **STRUCTURED)) == 3
    sent_questions = jev.requests[0].json["questions"]
    assert [sent_questions[name]["instructions"] for name in QUESTIONS] == [
        q["instructions"] for q in QUESTIONS.values()
    ]
    assert [sent_questions[name]["criteria"] for name in QUESTIONS] == [
        QUESTIONS["polite"]["criteria"],
        {"refund": {"what": "money back"}, "other": None},
        QUESTIONS["clear"]["criteria"],
    ]


def test_request_body_is_identical_after_a_database_round_trip(cli, kitaru, jev):
    session = make_session("Hi", "Hello")
    evaluate(session, **STRUCTURED)
    kitaru.register_evaluator()
    kitaru.start_resident_worker()
    kitaru.wait_for_job(
        kitaru.submit_job(ids := kitaru.record_sessions([session]), STRUCTURED, kitaru.create_connection(jev))
    )
    assert [request.body for request in jev.requests] == [jev.requests[0].body] * 2
    report = cli("report", *ids, "--params", write_json("p.json", STRUCTURED), "--json").json
    assert report["questions"]["polite"]["held"] == 1


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ({}, "contains no text"),
        ([" ", {"a": 1}], "contains no text"),
        (["Is it?", math.nan], "contains nan"),
        ({"ask": "Is it?", "pass_when": "no"}, "instructions contains the setting pass_when. Move it up"),
        ({1: "Is it?"}, "is not valid"),
        (json.loads("[" * 70 + '"Is it?"' + "]" * 70), "nested more than"),
        ({"ask": ["Is `model_messages` fine?"]}, "references `model_messages`, which is not sent"),
        ({"`model_messages`": "Is it fine?"}, "references `model_messages`, which is not sent"),
    ],
)
def test_invalid_content_is_rejected_with_a_single_line_error(instructions, message):
    with pytest.raises(InputError, match=message) as raised:
        Params.parse(make_params(instructions=instructions))
    assert "\n" not in str(raised.value)


def test_setting_nested_in_choice_criteria_is_rejected():
    question = {"type": "choice", "instructions": "Which?", "criteria": {"a": None, "b": None, "pass_when": ["a"]}}
    with pytest.raises(InputError, match="criteria contains the setting pass_when"):
        Params.parse({"questions": {"q": question}})


def test_field_references_in_structured_content_are_checked_and_linted():
    question = NOUL | {"instructions": {"ask": ["How many items has `request`?", "Is `final_anwser` fine?"]}}
    [row] = build_rows({"q": question}, {"q": 0.99}, make_session(None, "Hello"))
    assert row.passed is None
    assert "request is missing" in row.explanation
    assert {warning.rule for warning in lint_params(create_rubric(make_params(**question)))} >= {
        "counting",
        "near-miss",
    }


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"instructions": {"a": "x", "bb": "y"}}, {"instructions": {"bb": "y", "a": "x"}}, []),
        ({"instructions": ["x", "y"]}, {"instructions": ["y", "x"]}, ["instructions"]),
        ({"instructions": ["x", 1]}, {"instructions": ["x", True]}, ["instructions"]),
        ({"criteria": {"true": {"is": "x"}}}, {"criteria": {"true": {"is not": "x"}}}, ["criteria"]),
        ({"criteria": {"true": "x"}}, {"criteria": {"false": "x"}}, ["criteria"]),
    ],
)
def test_wordings_differ_only_if_their_serializations_differ(first, second, expected):
    assert (
        find_wording_differences(create_rubric(make_params(**first)), create_rubric(make_params(**second)), "q")
        == expected
    )


def test_commands_display_structured_content(cli, jev, monkeypatch):
    arguments = write_json("p.json", STRUCTURED), "--sessions", write_sessions("s.jsonl", make_sessions(1))
    monkeypatch.setattr("sys.stdin", io.StringIO("y11"))
    output = cli("label", *arguments, "--labels", "labels.csv").out
    for text in ('"question": "Is `final_answer` polite?"', '[n] no: ["rude", "curt"]', '[0] 0: {"is": "muddled"}'):
        assert text in output
    assert cli("check", *arguments).status == cli("run", *arguments, "--out", "r.jsonl").status == 0
    assert cli("report", "r.jsonl", "--params", "p.json", "--labels", "labels.csv", "--html", "r.html").status == 0
    assert "warm" in Path("r.html").read_text()


def test_findings_question_accepts_structured_content():
    judge, instructions = StubJudge(), {"ask": "Is `finding` new?"}
    create_findings_evaluator(judge, questions={"new": {"instructions": instructions}})(outputs=["Slow"])
    assert judge.calls[0][1]["new"]["instructions"] == instructions


def test_locate_question_includes_structured_content(jev):
    questions = {"polite": QUESTIONS["polite"] | {"locate": "final_answer"}}
    evaluate(make_session("Hi", "Go away. Right now."), questions=questions)
    [instructions] = [q["instructions"] for q in jev.requests[0].json["questions"].values() if q["type"] == "choice"]
    assert '"question": "Is `final_answer` polite?"' in instructions
    assert 'no: ["rude", "curt"]' in instructions
