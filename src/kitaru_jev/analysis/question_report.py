"""Count one question's cases, and score their verdicts against labels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from kitaru_jev.analysis.held_out import find_test_sessions
from kitaru_jev.analysis.label_matching import QuestionLabels
from kitaru_jev.analysis.results.model import DECIDED, Case, QuestionResults
from kitaru_jev.analysis.sampling import Sample, build_sample
from kitaru_jev.analysis.scales import ExpectedAnswers, Measurements, get_scale
from kitaru_jev.analysis.statistics.inference import Rate, compute_clustered_rate
from kitaru_jev.analysis.true_rate import TrueRate, estimate_true_rate, plan_next_draw
from kitaru_jev.labels.parsing import LabelKind
from kitaru_jev.labels.splits import Splits
from kitaru_jev.storage.files.results import STATUSES, Status

# With labels, one of these replaces the status of each decided case, so the counts still sum to the total.
type _ScoredOutcome = Literal["correct_passes", "correct_failures", "false_passes", "false_failures"]
type _UnscoredOutcome = Literal["uncertain", "missing_evidence", "labelled_not_applicable", "unlabelled"]
type CaseOutcome = Status | _ScoredOutcome | _UnscoredOutcome

_SCORED: dict[tuple[Status, LabelKind], CaseOutcome] = {
    ("passed", "pass"): "correct_passes",
    ("failed", "fail"): "correct_failures",
    ("passed", "fail"): "false_passes",
    ("failed", "pass"): "false_failures",
}
_UNSCORED: dict[LabelKind, CaseOutcome] = {
    "uncertain": "uncertain",
    "missing": "missing_evidence",
    "n/a": "labelled_not_applicable",
    "unlabelled": "unlabelled",
}
LABELLED_OUTCOMES = (*_SCORED.values(), *_UNSCORED.values())


@dataclass(frozen=True)
class Accuracy:
    labels: QuestionLabels
    by_label: dict[LabelKind, Counter[Status]]
    false_pass_rate: Rate
    false_fail_rate: Rate
    failures_judged_not_applicable: list[Case]


@dataclass(frozen=True)
class QuestionReport:
    results: QuestionResults
    statuses: Counter[Status]
    # A partition of `results.cases` that preserves their order.
    by_outcome: dict[CaseOutcome, list[Case]]
    coverage: Rate
    pass_rate: Rate
    measurements: Measurements
    accuracy: Accuracy | None
    # The arguments of `kitaru-jev label` for this selection. Those in upper case are placeholders.
    label_arguments: Sequence[str] = ("PARAMS", "SELECTION", "--labels", "LABELS")

    @property
    def attempted(self) -> int:
        return len(self.results.cases)

    @property
    def labels(self) -> QuestionLabels:
        return self.accuracy.labels if self.accuracy else QuestionLabels()

    @cached_property
    def sample(self) -> Sample:
        return build_sample(self.results, self.labels.drawn, self.labels.draws, self.labels.splits)

    @cached_property
    def true_rate(self) -> TrueRate | None:
        """None for findings, because draws select sessions."""
        if not (self.labels.drawn and self.results.unit.is_one_per_session and self.results.has_verdicts):
            return None
        rate = estimate_true_rate(self.results.cases, self.sample, self.labels.splits)
        return rate and plan_next_draw(rate, self.results, self.sample, self.label_arguments)

    @cached_property
    def failures(self) -> list[Case]:
        """The failed cases, worst first, regardless of their labels."""
        return self.results.sort_worst_first(case for case in self.results.cases if case.status == "failed")

    @cached_property
    def hidden_session_ids(self) -> set[str]:
        """The sessions of the test split, unless this report scores that split."""
        return set() if self.labels.split == "test" else find_test_sessions([self.results], self.labels.splits)

    def build_long_context_report(self) -> QuestionReport | None:
        results = self.results.select_long_context()
        return build_question_report(results, self.labels if self.accuracy else None) if results else None

    def compute_outcome_rates(self) -> dict[CaseOutcome, Rate]:
        sizes = _list_cluster_sizes(self.results, self.results.cases, self.labels.splits)
        return {outcome: compute_clustered_rate(len(cases), sizes) for outcome, cases in self.by_outcome.items()}

    def list_disagreements(self) -> list[Case]:
        """List the misclassified cases, and those where jev's choice differs from the labelled answer."""
        if self.accuracy is None:
            return []
        keys = {case.key for case in self.by_outcome["false_passes"] + self.by_outcome["false_failures"]}
        keys.update(self.labels.selected_disagreements)
        for case, answer in _list_expected_answers(self.results, self.labels):
            if case.score is not None and case.value not in (None, answer):
                keys.add(case.key)
        return [case for case in self.results.cases if case.key in keys]


def build_question_report(results: QuestionResults, labels: QuestionLabels | None) -> QuestionReport:
    statuses = Counter(case.status for case in results.cases)
    splits, expected = (labels.splits, _list_expected_answers(results, labels)) if labels else (Splits(), [])
    pass_rate, coverage = compute_verdict_rates(results, results.cases, splits)
    measurements = get_scale(results.question).measure_cases(results.cases, expected)
    if answers := measurements.answers:
        sizes = _list_cluster_sizes(results, [case for case, _ in expected], splits)
        accuracy = compute_clustered_rate(answers.accuracy.count, sizes)
        measurements = replace(measurements, answers=replace(answers, accuracy=accuracy))
    return QuestionReport(
        results=results,
        statuses=statuses,
        by_outcome=_group_by_outcome(results, labels),
        coverage=coverage,
        pass_rate=pass_rate,
        measurements=measurements,
        accuracy=_compute_accuracy(results, labels) if labels else None,
    )


def compute_verdict_rates(results: QuestionResults, cases: Sequence[Case], splits: Splits) -> tuple[Rate, Rate]:
    """Return the pass rate and the coverage of `cases`, a subset of `results`."""
    applicable = [case for case in cases if case.status != "not_applicable"] if results.has_verdicts else []
    statuses, sizes = Counter(case.status for case in applicable), _list_cluster_sizes(results, applicable, splits)
    passed, failed = statuses["passed"], statuses["failed"]
    return compute_clustered_rate(passed, sizes), compute_clustered_rate(passed + failed, sizes)


def _list_cluster_sizes(results: QuestionResults, cases: Sequence[Case], splits: Splits) -> list[int]:
    """The sessions of one group are correlated, and so are the findings of one session."""
    if results.unit.is_one_per_session and not splits.group_by_session:
        return [1] * len(cases)
    return list(Counter(splits.get_group(case.session_id) for case in cases).values())


def _group_by_outcome(results: QuestionResults, labels: QuestionLabels | None) -> dict[CaseOutcome, list[Case]]:
    outcomes = [*LABELLED_OUTCOMES, *(status for status in STATUSES if status not in DECIDED)] if labels else STATUSES
    by_outcome: dict[CaseOutcome, list[Case]] = {outcome: [] for outcome in outcomes}
    for case in results.cases:
        if labels and case.status in DECIDED:
            kind = labels.get_label(case).kind
            by_outcome[_SCORED.get((case.status, kind)) or _UNSCORED.get(kind, "unlabelled")].append(case)
        else:
            by_outcome[case.status].append(case)
    return by_outcome


def _list_expected_answers(results: QuestionResults, labels: QuestionLabels) -> ExpectedAnswers:
    return [(case, answer) for case in results.cases if (answer := labels.get_label(case).answer) is not None]


def _compute_accuracy(results: QuestionResults, labels: QuestionLabels) -> Accuracy:
    cases_by_label: dict[LabelKind, list[Case]] = {}
    for case in results.cases:
        cases_by_label.setdefault(labels.get_label(case).kind, []).append(case)
    by_label = {kind: Counter(case.status for case in cases) for kind, cases in cases_by_label.items()}

    def compute_error_rate(kind: LabelKind, status: Status) -> Rate:
        sizes = _list_cluster_sizes(results, cases_by_label.get(kind, []), labels.splits)
        return compute_clustered_rate(by_label.get(kind, Counter())[status], sizes)

    return Accuracy(
        labels=labels,
        by_label=dict(sorted(by_label.items())),
        false_pass_rate=compute_error_rate("fail", "passed"),
        false_fail_rate=compute_error_rate("pass", "failed"),
        failures_judged_not_applicable=[c for c in cases_by_label.get("fail", []) if c.status == "not_applicable"],
    )
