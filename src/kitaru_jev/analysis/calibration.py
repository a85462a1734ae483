"""Choose thresholds with bounded error rates by fixed-sequence testing: Learn then Test (Angelopoulos et al., 2021)."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from kitaru_jev.analysis.calibrated_limits import identify_session
from kitaru_jev.analysis.gates import EvidenceGate, Gate, HeldOutGate, check_models, count_errors
from kitaru_jev.analysis.label_filter import LabelFilter
from kitaru_jev.analysis.label_matching import LabelSource, QuestionLabels, VerdictLabel
from kitaru_jev.analysis.question_report import QuestionReport, build_question_report
from kitaru_jev.analysis.results.grouping import MISSING_FINDINGS_DETAILS
from kitaru_jev.analysis.results.merging import merge_rubrics
from kitaru_jev.analysis.results.model import DECIDED, Case, PopulationSummary, QuestionResults
from kitaru_jev.analysis.statistics.inference import compute_upper_bound, count_cases_needed
from kitaru_jev.errors import InputError
from kitaru_jev.labels.parsing import UNLABELLED
from kitaru_jev.labels.splits import TEST_PROPORTION
from kitaru_jev.params.calibration import CalibrationRecord
from kitaru_jev.params.questions import Noul
from kitaru_jev.text import to_decimal
from kitaru_jev.verdicts.calibration import compute_setting_digests, get_thresholds
from kitaru_jev.verdicts.rubric import Rubric

# A single threshold may be anywhere from 1.00 to 0.01; `pass_at` and `fail_at` must be above 0.5.
_FULL_GRID = [Decimal(hundredths) / 100 for hundredths in range(100, 0, -1)]
_UPPER_GRID = _FULL_GRID[:50]


@dataclass(frozen=True)
class ErrorLimits:
    max_false_pass: float
    max_false_fail: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 1e-6 <= value < 1:
                raise InputError(f"--{name.replace('_', '-')} must be between 0 and 1, not {value}. For 5%, use 0.05.")


@dataclass(frozen=True)
class ErrorScores:
    """jev's probabilities of the incorrect verdict. A `disputed` case counts only where it is an error."""

    agreed: Sequence[Decimal]
    disputed: Sequence[Decimal] = ()


@dataclass(frozen=True)
class ThresholdChoice:
    """The threshold for one verdict. If `threshold` is None, the other fields describe the strictest candidate."""

    threshold: float | None
    errors: int
    cases: int
    upper_bound: float | None
    limit: float
    more_cases_needed: int
    # The expected size of a random sample that contains `more_cases_needed` such cases.
    more_random_labels_needed: int | None = None


@dataclass(frozen=True)
class QuestionCalibration:
    results: QuestionResults
    labels: QuestionLabels
    pass_side: ThresholdChoice
    fail_side: ThresholdChoice
    # Each split's labelled cases under the new thresholds. None unless both limits are met.
    dev: QuestionReport | None = None
    test: QuestionReport | None = None
    # The single threshold, if the unit has one. `pass_side` and `fail_side` are then its lower and upper bounds.
    threshold: float | None = None
    # The long-context cases, which do not affect the thresholds and have no error bound.
    long_context: QuestionReport | None = None

    @property
    def threshold_params(self) -> dict[str, float | None]:
        if self.results.unit.has_single_threshold:
            return {"threshold": self.threshold}
        return {"pass_at": self.pass_side.threshold, "fail_at": self.fail_side.threshold}

    def build_record(self, rubric: Rubric, model: str) -> CalibrationRecord:
        """Record this calibration for `rubric`, which has its thresholds. Scored test labels also accepted them."""
        splits = [self.labels, *([self.test.labels] if self.test else [])]
        sessions = (identify_session(self.results, labels, key) for labels in splits for key in labels.by_case)
        return CalibrationRecord(
            model=model,
            **compute_setting_digests(rubric, self.results.name),
            thresholds=get_thresholds(rubric, self.results.name),
            max_false_pass=self.pass_side.limit,
            max_false_fail=self.fail_side.limit,
            labelled_fail=self.pass_side.cases,
            labelled_pass=self.fail_side.cases,
            label_filter=LabelFilter.from_sessions(sessions).to_text(),
        )

    def check_test_split(self) -> list[Gate]:
        """Compare the test split's observed error rates with the limits. The confidence bound is the dev split's."""
        if self.test is None:
            return []
        gates = [
            _check_held_out_rate(self.test, "max-false-pass", "fail", self.pass_side.limit),
            _check_held_out_rate(self.test, "max-false-fail", "pass", self.fail_side.limit),
        ]
        measured: list[Gate] = [gate for gate in gates if gate.total]
        return measured or [EvidenceGate(self.results.name, "test", False, "test cases")]


@dataclass(frozen=True)
class Calibration:
    questions: list[QuestionCalibration]
    # The questions without labels, which keep their thresholds.
    unlabelled: list[str]

    @property
    def is_complete(self) -> bool:
        return all(question.dev for question in self.questions)

    @property
    def population(self) -> PopulationSummary:
        return PopulationSummary.from_results([question.results for question in self.questions])

    def check_gates(self) -> list[Gate]:
        """Return the gates that must pass before the thresholds are used."""
        test_gates = [gate for question in self.questions for gate in question.check_test_split()]
        return check_models(question.results for question in self.questions) + test_gates

    def build_params(self, all_questions: Sequence[QuestionResults]) -> dict[str, Any]:
        """Return the params of `all_questions`, with the new thresholds and their records, and with `model` pinned."""
        first = self.questions[0].results
        assert first.rubric is not None
        if not (model := first.model or first.rubric.params.model):
            raise InputError("The rows record no model. Set `model` in a params file, and pass it with --params.")
        thresholds = {question.results.name: question.threshold_params for question in self.questions}
        merged = merge_rubrics(all_questions, model)
        rubric = type(merged)(merged.build_calibrated_params(thresholds))
        records = {question.results.name: question.build_record(rubric, model) for question in self.questions}
        dumped = {name: record.dump_with_filter() for name, record in (merged.params.calibration | records).items()}
        return rubric.dump_params() | {"calibration": dumped}


@dataclass(frozen=True)
class TradeOffPoint:
    errors: int
    decided: int
    labelled: int

    @property
    def coverage(self) -> float:
        return self.decided / self.labelled

    @property
    def error_rate(self) -> float:
        return self.errors / self.decided


@dataclass(frozen=True)
class TradeOff:
    by_threshold: dict[Decimal, TradeOffPoint]
    current: TradeOffPoint | None


def calibrate_questions(
    questions: Sequence[QuestionResults], label_source: LabelSource, limits: ErrorLimits, with_test: bool = False
) -> Calibration:
    """Choose each question's thresholds on the dev split. `with_test` also scores them on the test split."""
    selected, unlabelled = _select_questions(questions, label_source)
    return Calibration([_calibrate_question(each, label_source, limits, with_test) for each in selected], unlabelled)


def choose_threshold(
    scores: ErrorScores,
    limit: float,
    grid: Sequence[Decimal] = _UPPER_GRID,
    count_correct: Callable[[list[Decimal], Decimal], int] = bisect_left,
) -> ThresholdChoice:
    """Return the last threshold of `grid` before the first whose error bound exceeds `limit`.

    Stopping at the first failure is what makes a multiple-testing correction unnecessary.
    """
    agreed, disputed, choice = sorted(scores.agreed), sorted(scores.disputed), None
    for threshold in grid:
        cases = len(agreed) + len(disputed) - count_correct(disputed, threshold)
        errors = cases - count_correct(agreed, threshold)
        bound = compute_upper_bound(errors, cases)
        if bound > limit:
            needed = count_cases_needed(errors, limit) - cases
            return choice or ThresholdChoice(None, errors, cases, bound if cases else None, limit, needed)
        choice = ThresholdChoice(float(threshold), errors, cases, bound, limit, 0)
    assert choice is not None
    return choice


def compute_trade_off(report: QuestionReport) -> TradeOff | None:
    """Return coverage and errors per threshold. None if no threshold decides a labelled case, or none holds any."""
    question, labels = report.results.adjustable_question, report.labels
    if question is None or report.results.unit.has_single_threshold:
        return None
    cases = labels.filter_scorable(report.results.cases)
    # Scores are discrete, so there are few distinct keys however many cases there are.
    counts = Counter((c.score, c.can_pass, c.can_fail, c.always_fails, labels.get_label(c).kind) for c in cases)
    decided, errors = Counter[Decimal](), Counter[Decimal]()
    for (score, can_pass, can_fail, always_fails, kind), count in counts.items():
        if score is None:
            continue
        p_pass = Decimal(0) if always_fails else question.get_pass_probability(score)
        verdict, is_possible = ("pass", can_pass) if p_pass > 0.5 else ("fail", can_fail)
        for threshold in _UPPER_GRID:
            if is_possible and max(p_pass, 1 - p_pass) >= threshold:
                decided[threshold] += count
                errors[threshold] += count * (verdict != kind)
    points = {t: TradeOffPoint(errors[t], decided[t], len(cases)) for t in _UPPER_GRID if decided[t]}
    if not points:
        return None
    error_count = len(report.by_outcome["false_passes"]) + len(report.by_outcome["false_failures"])
    decided_count = sum(case.status in DECIDED for case in cases)
    return TradeOff(points, TradeOffPoint(error_count, decided_count, len(cases)) if decided_count else None)


def _select_questions(
    questions: Sequence[QuestionResults], label_source: LabelSource
) -> tuple[list[QuestionResults], list[str]]:
    """Return the questions to calibrate, and the names of those that are skipped for having no labels.

    If none has labels, all are calibrated, which reports how many labels each needs.
    """
    adjustable = [results for results in questions if results.adjustable_question]
    if not adjustable:
        raise InputError("Only a noul question with pass_when has thresholds. Pass --params if the rows store none.")
    unlabelled = [results.name for results in adjustable if not label_source.has_labels(results)]
    labelled = [results for results in adjustable if results.name not in unlabelled]
    for results in labelled or adjustable:
        if case := next((case for case in results.cases if case.details is MISSING_FINDINGS_DETAILS), None):
            raise InputError(f"Cannot calibrate {results.name} on session {case.session_id}. {case.note}")
    return (labelled, unlabelled) if labelled else (adjustable, [])


def _calibrate_question(
    results: QuestionResults, label_source: LabelSource, limits: ErrorLimits, with_test: bool
) -> QuestionCalibration:
    question, labels = results.adjustable_question, label_source.match_labels(results, "dev")
    assert question is not None
    labels.require_unbiased(results.name)
    test_labels = label_source.match_labels(results, "test") if with_test else None
    if test_labels:
        test_labels.require_unbiased(results.name)
    if long_context := results.select_long_context():
        results = results.with_cases(case for case in results.cases if not case.details.long_context)
    calibration, is_feasible = _choose_thresholds(results, question, labels, limits)
    if is_feasible:
        calibrated = question.model_copy(update=calibration.threshold_params)
        test = _build_split_report(results, calibrated, test_labels) if test_labels else None
        calibration = replace(calibration, dev=_build_split_report(results, calibrated, labels), test=test)
        if long_context:
            long_context = long_context.with_cases(case.apply_thresholds(calibrated) for case in long_context.cases)
    return replace(calibration, long_context=build_question_report(long_context, labels) if long_context else None)


def _choose_thresholds(
    results: QuestionResults, question: Noul, labels: QuestionLabels, limits: ErrorLimits
) -> tuple[QuestionCalibration, bool]:
    """Return the calibration without its reports, and whether it meets both `limits`."""
    false_pass_scores = _collect_error_scores(results, question, labels, "fail")
    false_fail_scores = _collect_error_scores(results, question, labels, "pass")
    if is_single := results.unit.has_single_threshold:
        pass_side = choose_threshold(false_pass_scores, limits.max_false_pass, _FULL_GRID)
        fail_side = _choose_highest_threshold(false_fail_scores, limits.max_false_fail)
    else:
        pass_side = choose_threshold(false_pass_scores, limits.max_false_pass)
        fail_side = choose_threshold(false_fail_scores, limits.max_false_fail)
    low, high = pass_side.threshold, fail_side.threshold
    if low is None or high is None:
        pass_side = _estimate_labels_needed(pass_side, "fail", results, labels)
        fail_side = _estimate_labels_needed(fail_side, "pass", results, labels)
    if low is None or high is None or (is_single and low > high):
        return QuestionCalibration(results, labels, pass_side, fail_side), False
    # Both error rates are monotonic in a single threshold, so the midpoint meets both limits with the most margin.
    midpoint = float(round((to_decimal(low) + to_decimal(high)) / 2, 2)) if is_single else None
    return QuestionCalibration(results, labels, pass_side, fail_side, threshold=midpoint), True


def _choose_highest_threshold(false_fail_scores: ErrorScores, limit: float) -> ThresholdChoice:
    """Search upward from the lowest threshold. A finding exactly at the threshold is accepted, so it is correct."""
    grid = [1 - threshold for threshold in reversed(_FULL_GRID)]
    choice = choose_threshold(false_fail_scores, limit, grid, bisect_right)
    return choice if choice.threshold is None else replace(choice, threshold=float(1 - to_decimal(choice.threshold)))


def _estimate_labels_needed(
    choice: ThresholdChoice, kind: VerdictLabel, results: QuestionResults, labels: QuestionLabels
) -> ThresholdChoice:
    """Estimate the prevalence of `kind` from random labels, or else from jev's scores. Other labels are biased."""
    question = results.adjustable_question
    assert question is not None
    keys = {key for key, entry in labels.drawn.items() if entry.label != UNLABELLED} - labels.attrition.excluded
    sample = [case for case in results.cases if case.key in keys]
    # A session contributes at most one case of `kind`, however many findings it has.
    probabilities: defaultdict[str, float] = defaultdict(float)
    for case in sample or results.cases:
        probability = 0.0
        if sample:
            probability = float(labels.drawn[case.key].label.kind == kind)
        elif case.score is not None:
            p_pass = float(question.get_pass_probability(case.score))
            probability = p_pass if kind == "pass" else 1 - p_pass
        probabilities[case.session_id] = max(probability, probabilities[case.session_id])
    prevalence = max(sum(probabilities.values()), 0.5) / max(len(probabilities), 1)
    dev_proportion = 1 - TEST_PROPORTION if labels.splits.has_test or not labels.by_case else 1
    return replace(choice, more_random_labels_needed=math.ceil(choice.more_cases_needed / prevalence / dev_proportion))


def _collect_error_scores(
    results: QuestionResults, question: Noul, labels: QuestionLabels, kind: VerdictLabel
) -> ErrorScores:
    """Take each group's highest error score among the cases labelled `kind`."""
    scores: dict[str, Decimal] = {}
    agreed_groups = set()
    for case in results.cases:
        is_agreed, group = labels.get_label(case).kind == kind, labels.splits.get_group(case.session_id)
        score = _get_error_score(case, question, kind) if is_agreed or labels.is_disputed_as(case, kind) else None
        if score is not None:
            scores[group] = max(score, scores.get(group, score))
            if is_agreed:
                agreed_groups.add(group)
    return ErrorScores([scores[g] for g in agreed_groups], [scores[g] for g in scores.keys() - agreed_groups])


def _get_error_score(case: Case, question: Noul, kind: VerdictLabel) -> Decimal | None:
    """Return 1 if `case` is an error at every threshold, and None if at none, since it is then no evidence."""
    if (kind == "fail" and case.status == "not_applicable") or (kind == "pass" and case.always_fails):
        return Decimal(1)
    if case.score is None or not (case.can_pass if kind == "fail" else case.can_fail):
        return None
    p_pass = question.get_pass_probability(case.score)
    return p_pass if kind == "fail" else 1 - p_pass


def _check_held_out_rate(report: QuestionReport, name: str, kind: VerdictLabel, limit: float) -> HeldOutGate:
    errors, total = count_errors(report.results, report.labels, kind)
    passed = errors <= to_decimal(limit) * total
    absent = sum(item.kind == kind for item in report.labels.absent.values())
    return HeldOutGate(report.results.name, name, passed, errors, total, kind, limit, absent)


def _build_split_report(results: QuestionResults, question: Noul, labels: QuestionLabels) -> QuestionReport:
    cases = (case.apply_thresholds(question) for case in results.cases if case.key in labels.by_case)
    return build_question_report(results.with_cases(cases), labels)
