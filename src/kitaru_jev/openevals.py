"""Evaluators with the signature that openevals and LangSmith accept. Neither package is imported."""

import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import asdict
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any, Protocol

from kitaru.api_models.v1.evaluation import EvaluationResult

from kitaru_jev.concurrency import DEFAULT_CONCURRENCY, run_async, run_in_thread, run_sync
from kitaru_jev.errors import InputError
from kitaru_jev.findings.extraction import AgentRun, get_run_field
from kitaru_jev.findings.grader import DetectionMetrics, Grader, QualityMetrics, ReportMetrics, Usage
from kitaru_jev.findings.params import DEFAULT_THRESHOLD, FindingsParams
from kitaru_jev.jev import JevJudge, Judge
from kitaru_jev.params.loading import read_params_file
from kitaru_jev.params.model import REFERENCE_FIELD, Params
from kitaru_jev.params.questions import MIN_CONFIDENCE
from kitaru_jev.params.validation import Content
from kitaru_jev.state import State, build_state, to_jsonable
from kitaru_jev.text import is_blank
from kitaru_jev.transcript import Recording
from kitaru_jev.verdicts.requests import Reply
from kitaru_jev.verdicts.rows import is_missing_reference, judge_state

__all__ = [
    "AsyncEvaluator",
    "Evaluator",
    "create_async_detection_evaluator",
    "create_async_findings_evaluator",
    "create_async_jev_evaluator",
    "create_async_report_evaluator",
    "create_detection_evaluator",
    "create_findings_evaluator",
    "create_jev_evaluator",
    "create_report_evaluator",
]

_NO_LIST_MESSAGE = "The findings must be a list. Pass `outputs` as a list, or as an object with `findings`."
# Each is {key, score, comment, metadata}. The type is loose because openevals' result type allows no None score.
type Results = list[Any]
type Floor = float | Mapping[str, float] | None


class Evaluator(Protocol):
    def __call__(
        self, *, inputs: Any = None, outputs: Any, reference_outputs: Any = None, **kwargs: Any
    ) -> Results: ...


class AsyncEvaluator(Protocol):
    def __call__(
        self, *, inputs: Any = None, outputs: Any, reference_outputs: Any = None, **kwargs: Any
    ) -> Coroutine[Any, Any, Results]: ...


def create_jev_evaluator(judge: Judge, params: Mapping[str, Any] | str | os.PathLike[str]) -> Evaluator:
    """Ask the questions in `params`, a mapping or a file path, about messages or about a plain input and output."""
    if isinstance(params, str | os.PathLike):
        parsed = read_params_file(Path(params), Params.parse)
    else:
        parsed = Params.parse(params)
    judge = _configure_judge(judge, parsed)
    uses_reference = any(REFERENCE_FIELD in question.get_referenced_fields() for question in parsed.questions.values())

    def prepare_state(inputs: Any, outputs: Any, reference_outputs: Any, /, **kwargs: Any) -> State:
        recording = Recording(to_jsonable(inputs, "inputs"), to_jsonable(outputs, "outputs"), is_one_model_call=True)
        extra = {REFERENCE_FIELD: to_jsonable(reference_outputs, REFERENCE_FIELD)} if uses_reference else {}
        return build_state(recording, parsed, extra)

    async def request_results(state: State) -> Results:
        rows, reply = await judge_state(state, parsed, judge)
        return [_convert_row(row, state, parsed, reply) for row in rows]

    return _create_evaluator("jev_evaluator", prepare_state, request_results)


def create_findings_evaluator(
    judge: Judge,
    threshold: float | Mapping[str, float] = DEFAULT_THRESHOLD,
    *,
    floor: Floor = None,
    questions: Mapping[str, Any] | None = None,
    evidence: Any = None,
    redact: bool | list[str] = True,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> Evaluator:
    """Grade each finding in `outputs`. `threshold` accepts a finding, and `floor` is the lowest passing rate."""
    params = FindingsParams.parse({"threshold": threshold, "floor": floor, "questions": questions, "redact": redact})
    grader, default_evidence = Grader(params, [QualityMetrics(params)]), to_jsonable(evidence, "evidence")

    def prepare_state(inputs: Any, outputs: Any, reference_outputs: Any, /, **kwargs: Any) -> State:
        override = to_jsonable(kwargs.get("evidence"), "evidence")
        run = _build_run(params, inputs, outputs, evidence=override, default_evidence=default_evidence)
        if run.entries is None:
            raise InputError(_NO_LIST_MESSAGE)
        if not run.entries:
            raise InputError("`outputs` has no findings, and a rate needs at least one. Grade detection instead.")
        return grader.build_state(run)

    return _create_evaluator("findings_evaluator", prepare_state, partial(_grade_state, grader, judge, concurrency))


def create_detection_evaluator(
    judge: Judge,
    min_confidence: float = MIN_CONFIDENCE,
    *,
    floor: Floor = None,
    question: Content | None = None,
    redact: bool | list[str] = True,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> Evaluator:
    """Count the objectives in `reference_outputs` that a finding in `outputs` reports."""
    options = {"min_confidence": min_confidence, "floor": floor, "detection_question": question, "redact": redact}
    params = FindingsParams.parse(options)
    grader = Grader(params, [DetectionMetrics(params)])

    def prepare_state(inputs: Any, outputs: Any, reference_outputs: Any, /, **kwargs: Any) -> State:
        reference = to_jsonable(reference_outputs, REFERENCE_FIELD)
        run = _build_run(params, inputs, outputs, objectives=get_run_field(reference, "objectives"), unsent=reference)
        if run.entries is None:
            raise InputError(_NO_LIST_MESSAGE)
        return grader.build_state(run)

    return _create_evaluator("detection_evaluator", prepare_state, partial(_grade_state, grader, judge, concurrency))


def create_report_evaluator(
    judge: Judge, questions: Mapping[str, Any] | None = None, *, floor: Floor = None, redact: bool | list[str] = True
) -> Evaluator:
    """Score the report in `outputs` from 0 to 1 on each of `questions`."""
    params = FindingsParams.parse({"report_questions": questions, "floor": floor, "redact": redact})
    grader = Grader(params, [ReportMetrics(params)])

    def prepare_state(inputs: Any, outputs: Any, reference_outputs: Any, /, **kwargs: Any) -> State:
        run = _build_run(params, inputs, outputs)
        if is_blank(run.report):
            raise InputError("The report is empty, so it has no score. Pass its text as `outputs`.")
        return grader.build_state(run)

    return _create_evaluator("report_evaluator", prepare_state, partial(_grade_state, grader, judge, 1))


def _create_evaluator(
    name: str, prepare_state: Callable[..., State], request_results: Callable[[State], Coroutine[Any, Any, Results]]
) -> Evaluator:
    """Return the sync evaluator, with the async one as its `async_evaluator`. Harnesses expect plain functions."""

    def evaluate(*, inputs: Any = None, outputs: Any, reference_outputs: Any = None, **kwargs: Any) -> Results:
        return run_sync(request_results(prepare_state(inputs, outputs, reference_outputs, **kwargs)))

    async def evaluate_async(
        *, inputs: Any = None, outputs: Any, reference_outputs: Any = None, **kwargs: Any
    ) -> Results:
        # Parsing and masking are CPU-bound.
        state = await run_in_thread(prepare_state, inputs, outputs, reference_outputs, **kwargs)
        return await run_async(request_results(state))

    evaluate.__name__ = evaluate_async.__name__ = name
    vars(evaluate)["async_evaluator"] = evaluate_async
    return evaluate


def _to_async_factory[**P](factory: Callable[P, Evaluator]) -> Callable[P, AsyncEvaluator]:
    def create_evaluator(*args: P.args, **kwargs: P.kwargs) -> AsyncEvaluator:
        evaluator: AsyncEvaluator = vars(factory(*args, **kwargs))["async_evaluator"]
        return evaluator

    name = factory.__name__.replace("create_", "create_async_")
    create_evaluator.__name__ = create_evaluator.__qualname__ = name
    create_evaluator.__doc__ = factory.__doc__
    vars(create_evaluator)["__signature__"] = signature(factory).replace(return_annotation=AsyncEvaluator)
    return create_evaluator


create_async_jev_evaluator = _to_async_factory(create_jev_evaluator)
create_async_findings_evaluator = _to_async_factory(create_findings_evaluator)
create_async_detection_evaluator = _to_async_factory(create_detection_evaluator)
create_async_report_evaluator = _to_async_factory(create_report_evaluator)


def _configure_judge(judge: Judge, params: Params) -> Judge:
    """Return `judge` with the `model` and `long_context` of `params`, if it is a JevJudge."""
    if not isinstance(judge, JevJudge):
        return judge
    settings = {"model": params.model, "long_context": params.long_context}
    changed = {name: value for name, value in settings.items() if value and value != getattr(judge, name, None)}
    return judge.with_settings(**changed) if changed else judge


def _build_run(params: FindingsParams, inputs: Any, outputs: Any, **fields: Any) -> AgentRun:
    """Of `inputs`, only `evidence` is sent. The rest is only searched for credentials, so it may be of any type."""
    json_inputs = to_jsonable(inputs, skip_unknown=True)
    if isinstance(inputs, Mapping) and "evidence" in inputs:
        json_inputs = (json_inputs or {}) | to_jsonable({"evidence": inputs["evidence"]}, "inputs")
    return AgentRun(params, json_inputs, to_jsonable(outputs, "outputs"), **fields)


async def _grade_state(grader: Grader, judge: Judge, concurrency: int, state: State) -> Results:
    grades = await grader.grade_state(state, judge, concurrency)
    provenance = _build_provenance(state, grades.replies)
    return [
        {
            "key": metric.key,
            "score": None if metric.score is None else float(metric.score),
            "comment": metric.comment,
            "metadata": metric.metadata | {"floor": metric.floor, "passed": metric.passed} | provenance,
        }
        for metric in grades.metrics.values()
    ]


def _convert_row(row: EvaluationResult, state: State, params: Params, reply: Reply) -> dict[str, Any]:
    question = params.questions[row.name]
    is_held = is_missing_reference(question, state, params)
    if question.pass_when is not None:
        score = None if row.passed is None else float(row.passed)
    else:
        score = None if row.score is None or is_held else row.score / (row.max_score or 1)
    answer = {"probability": row.score, "probabilities": reply.verdicts[row.name].probabilities, "value": row.value}
    metadata = answer | {"passed": row.passed} | _build_provenance(state, [reply])
    label = {"value": None if is_held else row.value} if question.type == "choice" else {}
    return {"key": row.name, "score": score, **label, "comment": row.explanation, "metadata": metadata}


def _build_provenance(state: State, replies: list[Reply]) -> dict[str, Any]:
    return asdict(Usage.from_replies(replies)) | {
        "credentials_masked": len(state.masked_credentials),
        "personal_data_masked": len(state.masked_personal_data),
        "blobs_replaced": state.blob_count,
    }
