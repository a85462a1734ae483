"""The rubric that grades the findings in a Kitaru session, with one row per metric."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kitaru.api_models.v1.evaluation import EvaluationResult
lazy from kitaru.task.evaluator import SessionView

from kitaru_jev.errors import InputError
from kitaru_jev.findings.extraction import AgentRun, assign_unique_ids, resolve_pointer
from kitaru_jev.findings.grader import (
    DetectionMetrics,
    Grader,
    Metric,
    MetricGroup,
    QualityMetrics,
    ReportMetrics,
    Usage,
    compute_acceptance_metric,
)
from kitaru_jev.findings.params import DETECTION_METRIC, FindingsParams, get_metric_name
from kitaru_jev.params.questions import Question
from kitaru_jev.text import is_blank
from kitaru_jev.verdicts.details import NOT_ASKED, RowDetails, StateCounts
from kitaru_jev.verdicts.requests import Request
from kitaru_jev.verdicts.rows import NOT_APPLICABLE, build_unavailable_rows
from kitaru_jev.verdicts.rubric import FINDING_UNIT, SESSION_UNIT, CaseUnit, Finding, RecomputedRate, Rubric
lazy from kitaru_jev.jev import Judge
lazy from kitaru_jev.state import State
lazy from kitaru_jev.transcript import Recording, get_last_input


class FindingsRubric(Rubric):
    entrypoint = "kitaru_jev:evaluate_findings"
    default_name = "typesafe-findings"
    label_unit = FINDING_UNIT
    state_fields = ("finding", "evidence", "peers", "report")
    params: FindingsParams

    def __init__(self, params: object) -> None:
        self.params = FindingsParams.parse(params)
        self.questions = self.labelled_questions = self.params.per_finding
        groups: list[MetricGroup] = [QualityMetrics(self.params)]
        if self.params.objectives is not None:
            groups.append(DetectionMetrics(self.params))
        if self.params.report is not None:
            groups.append(ReportMetrics(self.params))
            self.questions = {**self.params.per_finding, **self.params.per_report}
        elif self.params.report_questions:
            raise InputError('Invalid params: report_questions needs a report. Set `report`, for example to "/report".')
        self._grader = Grader(self.params, groups)
        self.row_names = self._grader.metric_names
        self.finding_questions = {get_metric_name(name): name for name in self.questions if self.get_question(name)}

    def build_state(self, session: SessionView) -> State:
        recording, objectives = Recording.from_view(session), self.params.objectives
        inputs = get_last_input(recording)
        run = AgentRun(
            self.params,
            inputs,
            session.session.outputs,
            objectives=resolve_pointer(inputs, objectives) if isinstance(objectives, str) else objectives,
            unsent=recording.list_payloads(),
        )
        return self._grader.build_state(run)

    def find_missing_evidence(self, state: State) -> list[str]:
        blank_fields = [name.replace("cases", "findings") for name, value in state.fields.items() if is_blank(value)]
        return blank_fields + [f"evidence {name}" for entry in state.fields["cases"] or () for name in entry["missing"]]

    def build_requests(self, state: State) -> list[Request]:
        return [request for group in self._grader.groups for request in group.build_requests(state)]

    async def judge_state(self, state: State, judge: Judge) -> list[EvaluationResult]:
        grades = await self._grader.grade_state(state, judge, skip_oversized=True)
        usage = Usage.from_replies(grades.replies)
        details = RowDetails(
            counts=StateCounts.from_state(state),
            long_context=any(reply.long_context for reply in grades.replies),
            request_count=usage.requests,
            input_tokens=usage.input_tokens or 0,
        )
        rows = []
        for name in self.row_names:
            if name in grades.metrics:
                rows.append(_build_metric_row(grades.metrics[name], replace(details, model=usage.model)))
            elif name in grades.unavailable:
                rows += build_unavailable_rows([name], grades.unavailable[name], state)
            else:
                rows.append(self._build_empty_row(name, state, details))
        return rows

    def has_verdicts(self, name: str) -> bool:
        return self.get_question(name) is not None or self.params.get_floor(name) is not None

    def get_question(self, name: str) -> Question | None:
        return None if name in self.row_names else self.params.acceptances.get(name)

    def get_case_unit(self, name: str) -> CaseUnit:
        return FINDING_UNIT if self.get_question(name) else SESSION_UNIT

    def list_findings(self, state: State) -> list[Finding]:
        ids, requests = (
            assign_unique_ids(state.fields["cases"] or []),
            QualityMetrics(self.params).build_requests(state),
        )
        return [Finding(finding_id, *request) for finding_id, request in zip(ids, requests, strict=True)]

    def recompute_rate(self, row_name: str, score: float, details: RowDetails) -> RecomputedRate | None:
        if row_name not in self.finding_questions or not details.findings:
            return None
        metric = compute_acceptance_metric(self.finding_questions[row_name], details.findings, self.params)
        new_score = float(metric.score or 0)
        if new_score == score and any(text.startswith(metric.comment) for text in details.statements):
            return None
        new_details = RowDetails(details.model, is_decoded=details.is_decoded)
        return RecomputedRate(new_score, metric.passed, _add_metric(new_details, metric))

    def dump_params(self) -> dict[str, Any]:
        # The `findings` pointer identifies stored params as this evaluator's.
        return super().dump_params() | {"findings": self.params.findings}

    def get_row_params(self, row_name: str) -> dict[str, Any]:
        params = self.dump_params()
        if row_name != DETECTION_METRIC:
            params.pop("objectives", None)
        for key in "questions", "threshold", "report_questions", "floor":
            if isinstance(params.get(key), dict):
                get_row_name = get_metric_name if key in ("questions", "threshold") else str
                params[key] = {name: value for name, value in params[key].items() if get_row_name(name) == row_name}
        return self._select_records(params, [self.finding_questions.get(row_name, "")])

    def get_wording(self, row_name: str) -> dict[str, object]:
        params = FindingsParams.parse(self.get_row_params(row_name))
        return params.model_dump(exclude={"model", "threshold", "calibration"})

    def get_state_options(self) -> dict[str, object]:
        return self.params.model_dump(include={"findings", "evidence", "redact", "compact", "long_context"})

    def build_calibrated_params(self, thresholds: Mapping[str, Mapping[str, float | None]]) -> dict[str, Any]:
        # Every question is listed, so that those without labels keep their thresholds.
        current = {name: self.params.get_threshold(name) for name in self.params.per_finding}
        calibrated = {name: fields["threshold"] for name, fields in thresholds.items()}
        return self.dump_params() | {"threshold": current | calibrated}

    def _build_empty_row(self, name: str, state: State, details: RowDetails) -> EvaluationResult:
        if name in self.params.per_report:
            value, content = "no_report", f"no report at {self.params.report!r}"
        else:
            article = "no" if state.fields["cases"] is None else "an empty"
            value, content = "no_findings", f"{article} list of findings at {self.params.findings!r}"
        details = replace(details, statements=(NOT_ASKED, f"no score: the output has {content}"))
        return EvaluationResult(name=name, value=value, explanation=details.to_explanation())


def _add_metric(details: RowDetails, metric: Metric) -> RowDetails:
    statements = "" if details.model else NOT_ASKED, metric.comment, metric.reason
    return replace(details, statements=tuple(filter(None, statements)), findings=tuple(metric.findings))


def _build_metric_row(metric: Metric, details: RowDetails) -> EvaluationResult:
    explanation = _add_metric(details, metric).to_explanation()
    if metric.score is None:
        return EvaluationResult(name=metric.key, value=NOT_APPLICABLE, explanation=explanation)
    return EvaluationResult(
        name=metric.key,
        score=float(metric.score),
        passed=metric.passed,
        min_score=0,
        max_score=1,
        target_score=metric.floor,
        explanation=explanation,
    )
