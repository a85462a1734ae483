"""Validation of params and questions."""

import json

import jsonschema
import pytest
from support import CHOICE, NOUL, ROOT, SCORE

from kitaru_jev import InputError, evaluate
from kitaru_jev.params.model import Params
from kitaru_jev.testing import make_session


def make_params(question, **changes):
    return {"questions": {"tone": question | changes}}


def test_omitted_params_have_default_values():
    params = Params.parse(make_params(NOUL))
    assert params.model_dump(exclude={"questions"}) == {
        "model": None, "redact": True, "compact": True, "long_context": False, "calibration": {},
        "state": "outcome", "include": None, "tools": None, "on_missing": "hold",
    }  # fmt: skip
    assert params.questions["tone"].decisive_at == 0.8


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({}, "questions is missing. Map at least one"),
        ({"questions": {}}, "questions is not valid. Map at least one"),
        ({"questions": {"tone": "Polite?"}}, "question 'tone': type is missing or unknown"),
        ({"questions": {"my tone": NOUL}}, "question 'my tone': the id is not a valid Kitaru row name. Use"),
        (
            make_params(NOUL, type="bool"),
            "question 'tone': type is missing or unknown. Use an object with type \"noul\"",
        ),
        (make_params(NOUL, instructions=" \n"), "question 'tone': instructions is not valid. Write the question"),
        (make_params(NOUL, instructions="a\0b"), "questions.tone.instructions contains a NUL"),
        (
            make_params(NOUL, pass_wen="no"),
            "'tone': pass_wen is not a field of a noul question. Did you mean pass_when?",
        ),
        (make_params(NOUL, pass_when="maybe"), "'tone': pass_when is not valid. Set the passing answer"),
        (make_params(NOUL, decisive_at=0.5), "'tone': decisive_at is not valid. Set the minimum probability"),
        (make_params(NOUL, decisive_at=80), "decisive_at is not valid"),
        (make_params(NOUL, decisive_at=float("nan")), "decisive_at is not valid"),
        (make_params(NOUL, decisive_at=True), "decisive_at is not a number"),
        (make_params(NOUL, fail_at=0), "fail_at is not valid"),
        (
            make_params(NOUL, pass_when=None, pass_at=0.9),
            "'tone': pass_at and fail_at require pass_when. Set pass_when",
        ),
        (make_params(NOUL, criteria=["a", "b"]), "'tone': criteria is not valid. Describe the yes and no answers"),
        (make_params(CHOICE, criteria=["refund"]), "'tone': criteria has 1 label(s). Use 2 to 255"),
        (make_params(CHOICE, criteria=["refund", *map(str, range(255))]), "criteria has 256 label(s)"),
        (make_params(CHOICE, criteria=["refund", {"label": "refund"}]), "criteria has a duplicate label"),
        (
            make_params(CHOICE, pass_when=["refunded"]),
            "'tone': pass_when names 'refunded', which is not in criteria. Use any of ['refund'",
        ),
        (make_params(CHOICE, pass_when=[]), "pass_when is not valid"),
        (make_params(CHOICE, decisive_at=0.9), "decisive_at is not a field of a choice question"),
        (make_params(SCORE, pass_when="yes"), "pass_when is not a field of a score question"),
        (make_params(SCORE, criteria=["only"]), "criteria is not valid. List 2 to 10"),
        (make_params(SCORE, criteria=list("abcdefghijk")), "criteria is not valid. List 2 to 10"),
        (make_params(NOUL, applies_when="tone"), "'tone': applies_when names 'tone'. Use the id of a noul question"),
        (make_params(NOUL, applies_when="other"), "applies_when names 'other'"),
        (make_params(NOUL) | {"state": "all"}, "state is not valid. Set the view"),
        (make_params(NOUL) | {"session": 1}, "session is not a field"),
        (make_params(NOUL) | {"redact": ["("]}, "redact pattern 1 is not a valid regular expression"),
        (
            make_params(NOUL) | {"include": ["system_prompt"]},
            "include names 'system_prompt', which is not in the outcome view",
        ),
        (
            make_params(NOUL) | {"include": ["request"]},
            "'tone': references `final_answer`, which is not sent. Add it to include",
        ),
        (
            make_params(NOUL, instructions="`system_prompt`?"),
            'references `system_prompt`, which is not sent. Set state to "full"',
        ),
        (
            make_params(SCORE, criteria=["`tool_calls[0].result`", "b"]) | {"include": ["request"]},
            "references `tool_calls`",
        ),
    ],
)
def test_invalid_params_raise_an_error_with_the_fix_before_any_request(jev, params, message):
    with pytest.raises(InputError) as raised:
        evaluate(make_session("Hi", "Hello"), **params)
    assert message in str(raised.value)
    assert "pydantic" not in str(raised.value)
    assert jev.requests == []


@pytest.mark.parametrize(
    ("value", "expected"), [("Yes", "yes"), (" NO ", "no"), (True, "yes"), (False, "no"), (["no"], "no")]
)
def test_pass_when_normalizes_case_booleans_and_lists(value, expected):
    assert Params.parse(make_params(NOUL, pass_when=value)).questions["tone"].pass_when == expected


def test_choice_pass_when_accepts_a_single_label():
    assert Params.parse(make_params(CHOICE, pass_when="swap")).questions["tone"].pass_when == ["swap"]


def test_backticked_text_that_is_not_a_field_is_valid():
    question = Params.parse(
        make_params(NOUL, instructions="Does the `conversation` mention `issue_refund`?")
    ).questions["tone"]
    assert question.get_referenced_fields() == ["conversation", "issue_refund"]


def test_criteria_list_preserves_order_and_criteria_map_is_sorted():
    def list_labels(criteria):
        return list(Params.parse(make_params(CHOICE, criteria=criteria)).questions["tone"].to_sdk().criteria)

    assert list_labels([{"label": "refund", "description": "Money back"}, "a"]) == ["refund", "a"]
    assert (
        list_labels(dict.fromkeys(["refund", "zz", "é"]))
        == list_labels(dict.fromkeys(["é", "zz", "refund"]))
        == ["zz", "é", "refund"]
    )


def test_published_schema_agrees_with_validation():
    schema = json.loads((ROOT / "params.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(json.loads((ROOT / "examples/questions.json").read_text()))
    validator.validate({"questions": {"a": NOUL | {"pass_when": True}, "b": CHOICE, "c": SCORE}})
    for invalid_params in (make_params(NOUL, decisive_at=0.5), make_params(SCORE, pass_when="yes"), {"questions": {}}):
        with pytest.raises(jsonschema.ValidationError):
            validator.validate(invalid_params)
