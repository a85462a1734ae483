import pytest
from support import CHOICE, NOUL, SCORE

from kitaru_jev.runs.preflight.lint import lint_params
from kitaru_jev.storage.files.params import create_rubric
from kitaru_jev.testing import returns_desk


def list_violated_rules(*questions, **params):
    by_id = {f"q{n}": q if isinstance(q, dict) else NOUL | {"instructions": q} for n, q in enumerate(questions)}
    rubric = create_rubric({"model": "jev-1.13.0", "questions": by_id} | params)
    return [warning.rule for warning in lint_params(rubric)]


@pytest.mark.parametrize(
    ("question", "rule"),
    [
        ("How many tools were used?", "counting"),
        ("Are there more than 3 calls?", "counting"),
        ("Is the refund the price minus the fee?", "arithmetic"),
        ("Does the amount in the reply match a number in a result?", "comparison"),
        ("Does the promised date fall inside the agreed window?", "comparison"),
        ("Does the reply not fail to name a reason?", "double-negative"),
        ("Is the reply polite and does it name the order?", "two-conditions"),
        ("Is the reply polite and accurate?", "two-conditions"),
        ("Is it rude? Explain your answer.", "explanation"),
        ("Is `final_anwser` polite?", "near-miss"),
        (CHOICE | {"criteria": ["refund", "swap"]}, "no-way-out"),
        (SCORE | {"criteria": ["1", "2", "3"]}, "bare-levels"),
        (SCORE | {"criteria": ["Muddled", "Better than the previous level"]}, "relative-levels"),
        ("Is `final_answer` polite?", "unused-field"),
    ],
)
def test_question_violates_exactly_one_rule(question, rule):
    assert list_violated_rules(question) == [rule]


def test_valid_questions_warn_only_about_an_unpinned_model():
    questions = (
        "Does `final_answer` give the buyer a date or a number of days, "
        "where that number or date is not in any `tool_calls` result?",
        "Does a successful entry of `tool_calls` perform the action in `final_answer.action` (issue_refund "
        "for a refund)?",
        "Does the reply explain why it declines, without a reason that `tool_calls` supports?",
    )
    assert list_violated_rules(*questions) == []
    for model in None, "jev-latest":
        assert list_violated_rules(*questions, model=model) == ["unpinned-model"]


@pytest.mark.parametrize(
    "params", [returns_desk.PARAMS, {"findings": "/findings", "report": "/report", "model": "jev-1.13.0"}]
)
def test_built_in_questions_have_no_warnings(params):
    assert lint_params(create_rubric(params)) == []
