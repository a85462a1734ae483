"""The `--json` output of the analysis commands, as plain JSON data. Users' programs depend on these keys.

Every key is spelled out here, so renaming an internal field cannot rename a key. Records with fixed keys are
TypedDicts. The keys of a question's object depend on its type and on whether it has labels.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

lazy from kitaru_jev.analysis.calibrated_limits import CalibratedLimits
lazy from kitaru_jev.analysis.calibration import Calibration, QuestionCalibration
lazy from kitaru_jev.analysis.comparison import Comparison, Flip, QuestionComparison, get_pair_status
lazy from kitaru_jev.analysis.gates import Gate
lazy from kitaru_jev.analysis.label_matching import QuestionLabels
lazy from kitaru_jev.analysis.question_report import LABELLED_OUTCOMES, Accuracy, QuestionReport
lazy from kitaru_jev.analysis.ranking import RankedVariant, Ranking
lazy from kitaru_jev.analysis.report import Report
lazy from kitaru_jev.analysis.results.model import Case, PopulationSummary
lazy from kitaru_jev.analysis.results.population import AgentVersion
lazy from kitaru_jev.analysis.scales import Measurements
lazy from kitaru_jev.analysis.session_selection import SelectedSession
lazy from kitaru_jev.analysis.slices import Slice
lazy from kitaru_jev.analysis.statistics.inference import Difference, Rate
lazy from kitaru_jev.jev.limits import USD_PER_TOKEN
lazy from kitaru_jev.render.views.formatting import format_annotation, format_gate_reason
lazy from kitaru_jev.render.views.report import group_cases_to_review
lazy from kitaru_jev.runs.preflight.lint import LintWarning
lazy from kitaru_jev.runs.preflight.preview import Diagnostic, Preview
lazy from kitaru_jev.runs.preflight.size_advice import TokenBreakdown
lazy from kitaru_jev.storage.files.results import STATUSES, Status
lazy from kitaru_jev.storage.sessions.readers import UnreadableSession

type JsonObject = dict[str, Any]


class RateJson(TypedDict):
    count: int
    total: int
    low: float | None
    high: float | None


class TrueRateJson(TypedDict):
    estimate: float
    low: float
    high: float
    labelled: int
    uncertain: int
    passed_over: int
    unreached: int
    imputed: int
    is_estimate_supported: bool
    more_labels_to_halve: int | None
    labels_to_draw: int | None
    label_command: str | None


class ThresholdJson(TypedDict):
    threshold: float | None
    errors: int
    cases: int
    upper_bound: float | None
    limit: float
    more_cases_needed: int
    more_random_labels_needed: int | None


class LimitTestJson(TypedDict):
    limit: float
    status: str
    errors: int
    cases: int
    absent: int
    lower_bound: float
    upper_bound: float
    more_random_labels_needed: int | None
    unlabelled_sessions: int


class VersionJson(TypedDict):
    agent: str | None
    agent_id: str | None
    version: int | None
    version_id: str | None


class GateJson(TypedDict):
    question: str | None
    gate: str
    passed: bool
    detail: str
    only: VersionJson | None


class FlipJson(TypedDict):
    change: str
    session_id: str
    after_session_id: str | None
    before: str
    after: str
    before_score: float | None
    after_score: float | None
    near_threshold: bool


def serialize_report(report: Report) -> JsonObject:
    questions = {question.results.name: _serialize_question_report(question) for question in report.questions}
    for name, slicing in report.slicings.items():
        questions[name]["by"] = {slice_.name: _serialize_slice(slice_) for slice_ in slicing.slices}
    for name, limits in report.calibrated_limits.items():
        questions[name]["calibration"] = _serialize_calibrated_limits(limits)
    gates = list(map(_serialize_gate, report.gates))
    return {"questions": questions, "gates": gates, "covered": _serialize_population(report.population)}


def serialize_calibration(calibration: Calibration, gates: Sequence[Gate], written: Path | None) -> JsonObject:
    return {
        "questions": {question.results.name: _serialize_thresholds(question) for question in calibration.questions},
        "written": str(written) if written else None,
        "gates": list(map(_serialize_gate, gates)),
        "covered": _serialize_population(calibration.population),
    }


def serialize_comparison(comparison: Comparison, ranking: Ranking | None = None) -> JsonObject:
    questions = {question.name: _serialize_question_comparison(question) for question in comparison.questions}
    for name, ranked in serialize_ranking(ranking)["questions"].items() if ranking else ():
        if name in questions or ranked["ranking"]:
            questions[name] = questions.get(name, {}) | ranked
    covered = {"before": _serialize_population(comparison.before), "after": _serialize_population(comparison.after)}
    return {"questions": questions, "gates": list(map(_serialize_gate, comparison.gates)), "covered": covered}


def serialize_ranking(ranking: Ranking) -> JsonObject:
    questions: JsonObject = {}
    for name, question in ranking.questions.items():
        entries = [_serialize_variant(entry) for entry in question.entries]
        questions[name] = {"ranking": entries, "groups": question.groups, **_serialize_labels(question.labels)}
    questions |= {name: {"ranking": [], "not_ranked": reason} for name, reason in ranking.unranked.items()}
    return {"questions": questions, "gates": [], "covered": _serialize_population(ranking.population)}


def serialize_session(session: SelectedSession, url: str | None) -> JsonObject:
    verdicts = {results.name: _serialize_verdict(case) for results, case, _ in session.outcomes}
    data: JsonObject = {"id": session.session_id, "name": session.name, "url": url, "questions": verdicts}
    if session.findings:
        data["findings"] = [
            {"finding": c.finding, "question": results.name, "outcome": c.status, "score": c.score, "reason": c.note}
            for results, c, _ in session.findings
        ]
    return data


def serialize_check(warnings: Sequence[LintWarning], entries: Sequence[Preview | UnreadableSession]) -> JsonObject:
    previews = [entry for entry in entries if isinstance(entry, Preview)]
    token_count = sum(preview.estimated_tokens for preview in previews)
    return {
        "valid": True,
        "warnings": [_select_attributes(item, "question", "rule", "message") for item in warnings],
        "sessions": [_serialize_preview(entry) for entry in entries],
        "unrecognised_sessions": sum(bool(preview.unrecognised) for preview in previews),
        "estimated_tokens": token_count,
        "estimated_cost_usd": token_count * USD_PER_TOKEN,
    }


def _select_attributes(source: object, *keys: str) -> JsonObject:
    return {key: getattr(source, key) for key in keys}


def _serialize_as[Model](model: type[Model], source: object) -> Model | None:
    """Fill each key of the TypedDict `model` from the attribute of `source` with the same name."""
    return None if source is None else model(**_select_attributes(source, *model.__annotations__))


def _serialize_rate(rate: Rate) -> RateJson:
    return RateJson(count=rate.count, total=rate.total, low=rate.low, high=rate.high)


def _serialize_difference(difference: Difference | None) -> JsonObject:
    keys = "value", "low", "high"
    return _select_attributes(difference, *keys) if difference else dict.fromkeys(keys)


def _serialize_statuses(counts: Counter[Status]) -> dict[str, int]:
    return {"attempted": counts.total(), **{status: counts[status] for status in STATUSES}}


def _serialize_gate(gate: Gate) -> GateJson:
    only = _serialize_version(gate.version) if gate.version else None
    detail = format_gate_reason(gate)
    return GateJson(question=gate.question, gate=gate.name, passed=gate.passed, detail=detail, only=only)


def _serialize_version(version: AgentVersion) -> VersionJson:
    return VersionJson(agent=version.agent, agent_id=version.agent_id, version=version.number, version_id=version.id)


def _serialize_population(summary: PopulationSummary) -> JsonObject:
    return {
        "sessions": summary.sessions,
        "versions": [{**_serialize_version(version), "sessions": count} for version, count in summary.versions.items()],
        "first_start": summary.first_start.isoformat() if summary.first_start else None,
        "last_start": summary.last_start.isoformat() if summary.last_start else None,
        "models": list(summary.models),
        "replays_left_out": summary.replays_left_out,
    }


def _serialize_question_report(report: QuestionReport) -> JsonObject:
    question, all_groups, hidden_ids = report.results.question, group_cases_to_review(report), report.hidden_session_ids
    groups = {name: [case for case in cases if case.session_id not in hidden_ids] for name, cases in all_groups.items()}
    data = {
        "type": question.type if question else None,
        "model": report.results.model,
        **_serialize_statuses(report.statuses),
        "coverage": _serialize_rate(report.coverage),
        "pass_rate": _serialize_rate(report.pass_rate),
        "shares": {outcome: _serialize_rate(rate) for outcome, rate in report.compute_outcome_rates().items()},
        "sessions": {name: list(dict.fromkeys(case.session_id for case in cases)) for name, cases in groups.items()},
        "true_failure_rate": _serialize_as(TrueRateJson, report.true_rate),
        "long_context": _serialize_long_context(report.build_long_context_report()),
        **_serialize_measurements(report.measurements, hidden_ids),
    }
    if not report.results.unit.is_one_per_session:
        data["findings"] = {
            name: [{"session_id": case.session_id, "finding": case.finding} for case in cases if case.finding]
            for name, cases in groups.items()
        }
    if accuracy := report.accuracy:
        data |= {outcome: len(report.by_outcome[outcome]) for outcome in LABELLED_OUTCOMES}
        data |= _serialize_error_rates(accuracy)
        data["by_label"] = {kind: dict(counts) for kind, counts in accuracy.by_label.items()}
        data |= _serialize_labels(accuracy.labels)
        data["hidden_in_test_split"] = {name: len(all_groups[name]) - len(cases) for name, cases in groups.items()}
    return data


def _serialize_calibrated_limits(limits: CalibratedLimits) -> JsonObject:
    tests = {test.labelled: test for test in limits.tests}
    return {
        "not_covered": limits.not_covered,
        "false_pass": _serialize_as(LimitTestJson, tests.get("fail")),
        "false_fail": _serialize_as(LimitTestJson, tests.get("pass")),
        "labels_not_new": limits.reused_label_count,
    }


def _serialize_error_rates(source: Accuracy | RankedVariant) -> JsonObject:
    return {key: _serialize_rate(getattr(source, key)) for key in ("false_pass_rate", "false_fail_rate")}


def _serialize_long_context(report: QuestionReport | None) -> JsonObject | None:
    if report is None:
        return None
    return _serialize_statuses(report.statuses) | (_serialize_error_rates(report.accuracy) if report.accuracy else {})


def _serialize_measurements(measurements: Measurements, hidden_ids: set[str]) -> JsonObject:
    means = {"mean": measurements.mean, "mean_absolute_error": measurements.mean_absolute_error}
    data: JsonObject = {key: _select_attributes(mean, "value", "count") for key, mean in means.items() if mean}
    if forecasts := measurements.forecasts:
        data["forecasts"] = len(forecasts.pairs)
        data |= _select_attributes(forecasts, "brier", "calibration_error")
    if answers := measurements.answers:
        data["label_counts"] = answers.counts
        data["label_sessions"] = {
            label: [case.session_id for case in cases if case.session_id not in hidden_ids]
            for label, cases in answers.cases.items()
        }
        data["confusion"] = {expected: dict(counts) for expected, counts in answers.confusion.items()}
        data["accuracy"] = _serialize_rate(answers.accuracy)
    return data


def _serialize_labels(labels: QuestionLabels) -> JsonObject:
    agreement = labels.agreement
    return {
        "conflicting_labels": {key: list(map(format_annotation, items)) for key, items in labels.conflicts.items()},
        "agreement": {**_serialize_rate(agreement), "kappa": agreement.kappa} if agreement else None,
        "unreadable_labels": list(labels.unreadable),
        "unmatched_labels": list(labels.unmatched),
        "labels_of_other_content": list(labels.other_content),
        "labels_of_other_draws": list(labels.other_draws),
        "labels_of_other_wording": list(labels.other_wording),
        "labels_of_incomplete_sample": sorted(labels.attrition.excluded),
        "labels_of_unverified_content": list(labels.unverified),
        "labels_selected_by_verdict": labels.selected_by_verdict,
        "labels_answered_after_judging": list(labels.after_verdict),
        "selected_disagreements": list(labels.selected_disagreements),
        "labels_set_aside": dict(labels.excluded_counts),
    }


def _serialize_slice(slice_: Slice) -> JsonObject:
    data: JsonObject = {
        **_serialize_statuses(slice_.statuses),
        "coverage": _serialize_rate(slice_.coverage),
        "pass_rate": _serialize_rate(slice_.pass_rate),
        "p_value": slice_.p_value,
        "worse": slice_.is_worse,
        "true_failure_rate": _serialize_as(TrueRateJson, slice_.true_rate),
    }
    if mean := slice_.measurements.mean:
        data["mean"] = _select_attributes(mean, "value", "count")
    if answers := slice_.measurements.answers:
        data["label_counts"] = answers.counts
    return data


def _serialize_thresholds(question: QuestionCalibration) -> JsonObject:
    dev = question.dev
    data: JsonObject = {"pass_at": question.pass_side.threshold, "fail_at": question.fail_side.threshold}
    if question.results.unit.has_single_threshold:
        data = {"threshold": question.threshold, "dev": _serialize_question_report(dev) if dev else None}
    data |= {
        "model": question.results.model,
        "pass_side": _serialize_as(ThresholdJson, question.pass_side),
        "fail_side": _serialize_as(ThresholdJson, question.fail_side),
        "long_context": _serialize_long_context(question.long_context),
        "coverage": _serialize_rate(dev.coverage) if dev else None,
        **_serialize_labels(question.labels),
    }
    return data | {"test": _serialize_question_report(question.test)} if question.test else data


def _serialize_question_comparison(question: QuestionComparison) -> JsonObject:
    return {
        **_select_attributes(question, "pairs", "both_passed", "both_failed", "fixed"),
        **_select_attributes(question.regressions, "broken", "passes_lost", "not_cleared", "unpaired"),
        "left_out": {f"{before} -> {after}": count for (before, after), count in question.left_out.items()},
        "p_value": question.p_value,
        "difference": _serialize_difference(question.difference),
        "flips": [_serialize_flip(flip) for flip in question.flips],
        "hidden_in_test_split": question.hidden_flip_count,
        "differs_in": list(question.differs_in),
    }


def _serialize_flip(flip: Flip) -> FlipJson:
    return FlipJson(
        change=flip.change,
        session_id=flip.session_id,
        after_session_id=flip.after.session_id if flip.after else None,
        before=get_pair_status(flip.before),
        after=get_pair_status(flip.after),
        before_score=flip.before.score if flip.before else None,
        after_score=flip.after.score if flip.after else None,
        near_threshold=flip.near_threshold,
    )


def _serialize_variant(entry: RankedVariant) -> JsonObject:
    return {
        **_select_attributes(entry, "results", "model", "brier", "auroc"),
        "coverage": _serialize_rate(entry.coverage),
        **_serialize_error_rates(entry),
        "unanswered": entry.unanswered,
        "difference": _serialize_difference(entry.difference) if entry.difference else None,
        "false_passes": entry.false_pass_rate.count,
        "false_failures": entry.false_fail_rate.count,
        "worse": entry.is_worse,
    }


def _serialize_verdict(case: Case) -> JsonObject:
    where = [_select_attributes(item, "name", "quote", "probability") for item in case.locations]
    return {"outcome": case.status, "score": case.score, "value": case.value, "where": where}


def _serialize_preview(entry: Preview | UnreadableSession) -> JsonObject:
    if isinstance(entry, UnreadableSession):
        return {"session_id": entry.session_id, "source": entry.source, "error": entry.reason}
    data = {
        **_select_attributes(entry, "session_id", "state", "missing", "masked", "personal_data", "blobs"),
        **_select_attributes(entry, "bytes", "estimated_tokens", "likely_too_large"),
        "tokens": _serialize_token_breakdown(entry.tokens) if entry.tokens else None,
        "read_by": {field: _serialize_diagnostic(rule) for field, rule in entry.read_by.items()},
        "dropped_by_recorder": list(map(_serialize_diagnostic, entry.dropped_by_recorder)),
        "left_out": list(map(_serialize_diagnostic, entry.left_out)),
        "unrecognised": list(map(_serialize_diagnostic, entry.unrecognised)),
    }
    return {key: value for key, value in data.items() if value is not None}


def _serialize_token_breakdown(tokens: TokenBreakdown) -> JsonObject:
    excess = _select_attributes(tokens, "over", "over_long_context")
    return {"fields": dict(tokens.fields), "tools": dict(tokens.tools), **excess}


def _serialize_diagnostic(diagnostic: Diagnostic) -> JsonObject:
    return _select_attributes(diagnostic, "what", "node_id", "pointer")
