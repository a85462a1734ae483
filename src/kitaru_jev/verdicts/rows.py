"""Convert a reply to Kitaru rows, and hold the verdicts that the state cannot support."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from kitaru.api_models.v1.evaluation import EvaluationResult

from kitaru_jev.params.model import REFERENCE_FIELD, Params
from kitaru_jev.params.questions import Noul, Question, Verdict
from kitaru_jev.text import format_decimal, is_empty_content
from kitaru_jev.verdicts.details import (
    HoldReason,
    RowDetails,
    StateCounts,
    describe_incomplete_recording,
    describe_missing_fields,
)
from kitaru_jev.verdicts.requests import Reply, request_verdicts
lazy from kitaru_jev.jev import Judge
lazy from kitaru_jev.state import State

UNAVAILABLE = "unavailable"
NOT_APPLICABLE = "not_applicable"


async def judge_state(state: State, params: Params, judge: Judge) -> tuple[list[EvaluationResult], Reply]:
    """Return one row per question, from one request."""
    reply = await request_verdicts(judge, state.fields, params.questions)
    return [_build_row(name, state, params, reply) for name in params.questions], reply


def build_unavailable_rows(names: Iterable[str], reason: str, state: State | None) -> list[EvaluationResult]:
    counts = StateCounts.from_state(state) if state else StateCounts()
    explanation = RowDetails(statements=(f"{UNAVAILABLE}: {reason}",), counts=counts).to_explanation()
    return [EvaluationResult(name=name, value=UNAVAILABLE, explanation=explanation) for name in names]


def find_missing_fields(question: Question, state: State) -> list[str]:
    """List the empty fields that `question` references. An empty `tool_calls` is evidence, so it is never missing.

    A question that references no field of the session requires `final_answer`.
    """
    required = [name for name in question.get_referenced_fields() if name in state.fields]
    if required in ([], [REFERENCE_FIELD]):
        required.append("final_answer")
    return [name for name in required if name != "tool_calls" and is_empty_content(state.fields.get(name, True))]


def is_missing_reference(question: Question, state: State, params: Params) -> bool:
    """A missing reference is an error of the dataset and not of the agent, so it also holds a failure."""
    return params.on_missing == "hold" and REFERENCE_FIELD in find_missing_fields(question, state)


class _Hold(NamedTuple):
    reason: HoldReason
    text: str


def _build_row(name: str, state: State, params: Params, reply: Reply) -> EvaluationResult:
    question, verdict = params.questions[name], reply.verdicts[name]
    hold_reason: HoldReason | None = "undecided" if question.pass_when and verdict.passed is None else None
    evidence_text = ""
    if hold := _check_evidence(question, state, params):
        hold_reason = hold.reason
        if question.pass_when and (verdict.passed is not False or is_missing_reference(question, state, params)):
            verdict = replace(verdict, passed=None, reason=f"held: {hold.text}")
        else:
            evidence_text = hold.text
    if question.applies_when is not None:
        applies, reason = _check_condition(question.applies_when, state, params, reply)
        if applies is None:
            verdict, hold_reason = replace(verdict, passed=None, reason=reason), "may_not_apply"
        elif not applies:
            verdict, hold_reason = Verdict(value=NOT_APPLICABLE, reason=reason), hold_reason if evidence_text else None
    details = RowDetails(
        model=reply.model,
        statements=tuple(filter(None, (verdict.score_text, verdict.reason, evidence_text))),
        hold_reason=hold_reason,
        locations=() if verdict.passed or verdict.score is None else reply.locations.get(name, ()),
        counts=StateCounts.from_state(state),
        long_context=reply.long_context,
        input_tokens=reply.input_tokens or 0,
    )
    return EvaluationResult(
        name=name,
        score=verdict.score,
        value=verdict.value,
        passed=verdict.passed,
        min_score=None if verdict.max_score is None else 0,
        max_score=verdict.max_score,
        explanation=details.to_explanation(),
    )


def _check_evidence(question: Question, state: State, params: Params) -> _Hold | None:
    """Return the reason why `state` cannot support a pass, if there is one."""
    if params.on_missing == "judge":
        return None
    if state.gaps:
        return _Hold("incomplete_recording", describe_incomplete_recording(gap.description for gap in state.gaps))
    fields = find_missing_fields(question, state)
    return _Hold("missing_evidence", describe_missing_fields(fields)) if fields else None


def _check_condition(name: str, state: State, params: Params, reply: Reply) -> tuple[bool | None, str]:
    """Return whether condition `name` is met, or None if that is unknown, and the statement for a dependent row."""
    condition, p_yes = params.questions[name], reply.verdicts[name].score
    assert isinstance(condition, Noul) and p_yes is not None
    if hold := _check_evidence(condition, state, params):
        return None, f"held: may not apply, {name} lacks its evidence: {hold.text}"
    if (applies := condition.decide(p_yes)) is None:
        return None, f"held: may not apply, {name} is undecided at p(yes)={format_decimal(p_yes)}"
    return applies, "" if applies else f"not applicable: {name} has p(yes)={format_decimal(p_yes)}"
