"""Report on every question, and check the release gates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kitaru_jev.analysis.calibrated_limits import CalibratedLimits, check_calibrated_limits
from kitaru_jev.analysis.gates import Gate, GateLimits
from kitaru_jev.analysis.label_matching import LabelSource
from kitaru_jev.analysis.question_report import QuestionReport, build_question_report
from kitaru_jev.analysis.results.model import PopulationSummary, QuestionResults
from kitaru_jev.analysis.slices import Slicing, build_slicing
from kitaru_jev.errors import InputError


@dataclass(frozen=True)
class Report:
    questions: list[QuestionReport]
    gates: list[Gate]
    population: PopulationSummary
    # Keyed by question name. Empty without `by`.
    slicings: dict[str, Slicing]
    # Keyed by the name of each question that has a calibration record.
    calibrated_limits: dict[str, CalibratedLimits]


def analyze_results(
    questions: Sequence[QuestionResults],
    label_source: LabelSource | None,
    limits: GateLimits,
    use_test_split: bool = False,
    by: str | None = None,
    label_arguments: Sequence[str] = QuestionReport.label_arguments,
) -> Report:
    """Count every case and score it against the dev labels. With `use_test_split`, count and score only that split."""
    reports = []
    for results in questions:
        if label_source and use_test_split:
            cases = (case for case in results.cases if label_source.splits.get_split(case.session_id) == "test")
            reports.append(build_question_report(results.with_cases(cases), label_source.match_labels(results, "test")))
        else:
            reports.append(build_question_report(results, label_source.match_labels(results) if label_source else None))
    reports = [replace(report, label_arguments=label_arguments) for report in reports]
    for report in reports if limits.needs_labels else ():
        report.labels.require_unbiased(report.results.name)
    sliceable = [report for report in reports if report.results.unit.is_one_per_session]
    if by and reports and not sliceable:
        raise InputError("--by cannot slice findings. Set --question to a metric, such as finding_genuine_rate.")
    slicings = {report.results.name: build_slicing(report, by) for report in sliceable} if by else {}
    population = PopulationSummary.from_results([report.results for report in reports])
    checked = map(check_calibrated_limits, reports, (results.session_ids for results in questions), strict=True)
    calibrated_limits = {item.question: item for item in checked if item}
    gates = limits.check_gates(reports)
    gates += (gate for item in calibrated_limits.values() if limits.is_set for gate in item.check_gates())
    return Report(reports, gates, population, slicings, calibrated_limits)


def select_reportable_results(
    questions: Sequence[QuestionResults], label_source: LabelSource | None
) -> list[QuestionResults]:
    """Drop the finding-level results unless some have labels, since they otherwise only repeat their metrics."""
    if label_source and any(not results.unit.has_own_row and label_source.has_labels(results) for results in questions):
        return list(questions)
    return [results for results in questions if results.unit.has_own_row]
