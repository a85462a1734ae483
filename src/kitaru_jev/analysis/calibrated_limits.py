"""Test a calibration's error limits on random labels that did not choose its thresholds."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

lazy from scipy import special

from kitaru_jev.analysis.gates import ContradictionGate, Gate, count_errors
from kitaru_jev.analysis.label_filter import LabelFilter, LabelledSession
from kitaru_jev.analysis.label_matching import QuestionLabels, VerdictLabel
from kitaru_jev.analysis.question_report import QuestionReport
from kitaru_jev.analysis.results.model import QuestionResults
from kitaru_jev.analysis.statistics.inference import CONFIDENCE
from kitaru_jev.labels.splits import TEST_PROPORTION, get_case_session_id
from kitaru_jev.storage.sessions.digest import shorten_digest
from kitaru_jev.verdicts.calibration import get_thresholds

type LimitStatus = Literal["confirmed", "contradicted", "not_yet_testable"]
type NotCoveredReason = Literal["stale", "thresholds_edited", "labels_not_recorded"]
_MAX_PROJECTED_CASES = 100_000


@dataclass(frozen=True)
class LimitTest:
    """`errors` of `cases` groups are counted as in an error gate. `absent` of both are missing from the results."""

    labelled: VerdictLabel
    limit: float
    status: LimitStatus
    errors: int
    cases: int
    absent: int
    lower_bound: float
    upper_bound: float
    # None if labelling the `unlabelled_sessions` would not settle the test at the observed rate.
    more_random_labels_needed: int | None
    unlabelled_sessions: int


@dataclass(frozen=True)
class CalibratedLimits:
    """`tests` is empty if the record does not cover the results, for the reason in `not_covered`."""

    question: str
    not_covered: NotCoveredReason | None
    tests: tuple[LimitTest, ...] = ()
    # The random labels that are excluded because they, or their group, may have chosen the thresholds.
    reused_label_count: int = 0

    def check_gates(self) -> list[Gate]:
        return [
            ContradictionGate(self.question, "calibration", False, test.labelled, test.lower_bound, test.limit)
            for test in self.tests
            if test.status == "contradicted"
        ]


def check_calibrated_limits(report: QuestionReport, session_ids: Iterable[str]) -> CalibratedLimits | None:
    """Return None unless the question of `report` has a calibration record. `session_ids` are those of every split."""
    results, labels = report.results, report.labels
    if not (results.rubric and results.question and (record := results.calibration)):
        return None
    if results.stale_calibration:
        return CalibratedLimits(results.name, "stale")
    if get_thresholds(results.rubric, results.name) != record.thresholds:
        return CalibratedLimits(results.name, "thresholds_edited")
    if record.label_filter is None:
        return CalibratedLimits(results.name, "labels_not_recorded")
    label_filter = LabelFilter.from_text(record.label_filter)
    random_keys = [key for key in labels.drawn if key in labels.by_case or key in labels.absent]
    # The `group` column may have been added after calibration, so every labelled member is looked up.
    keys = [*labels.by_case, *labels.unmatched, *labels.other_draws, *labels.attrition.excluded]
    sessions = (identify_session(results, labels, key) for key in keys)
    reused_groups = {session.group for session in sessions if session in label_filter}
    new_keys = {key for key in random_keys if labels.splits.get_group(key) not in reused_groups}
    # No bound covers the long-context cases.
    new_keys -= {case.key for case in long.cases} if (long := results.select_long_context()) else set()
    sample = results.with_cases(case for case in results.cases if case.key in new_keys)
    absent = {key: label for key, label in labels.absent.items() if key in new_keys}
    limits: dict[VerdictLabel, tuple[float, int]] = {
        "fail": (record.max_false_pass, record.labelled_fail),
        "pass": (record.max_false_fail, record.labelled_pass),
    }
    session_count = len({case.session_id for case in sample.cases})
    split_proportion = TEST_PROPORTION if labels.split == "test" else 1 - TEST_PROPORTION * labels.splits.has_test
    tests, unlabelled_count = [], labels.count_unsampled(session_ids)
    for kind, (limit, calibrated_count) in limits.items():
        errors, cases = count_errors(sample, replace(labels, absent=absent), kind)
        absent_count = errors - count_errors(sample, replace(labels, absent={}), kind)[0]
        # The calibration's share of `kind` counts as one observation, and so matters only in a small sample.
        prior = (calibrated_count + 0.5) / (record.labelled_fail + record.labelled_pass + 1)
        prevalence = (cases - absent_count + prior) / (session_count + 1)
        more_cases = count_cases_to_settle(errors, cases, absent_count, limit)
        more_labels = more_cases and math.ceil(more_cases / prevalence / split_proportion)
        if more_labels and more_labels > unlabelled_count:
            more_labels = None
        bounds = _compute_bounds(errors, cases, absent_count)
        status = _get_status(*bounds, limit)
        tests.append(
            LimitTest(kind, limit, status, errors, cases, absent_count, *bounds, more_labels, unlabelled_count)
        )
    reused_count = sum(labels.splits.get_group(key) in reused_groups for key in random_keys)
    return CalibratedLimits(results.name, None, tuple(tests), reused_count)


def identify_session(results: QuestionResults, labels: QuestionLabels, key: str) -> LabelledSession:
    session_id = get_case_session_id(key)
    # One session can have a full digest in one results file and a short one in another.
    digest = results.population.get_origin(session_id).digest
    return LabelledSession(session_id, digest and shorten_digest(digest), labels.splits.get_group(key))


def count_cases_to_settle(errors: int, cases: int, absent: int, limit: float) -> int | None:
    """Return about how many more cases at the observed error rate would confirm or contradict `limit`, if any would."""
    rate, added = (errors - absent) / max(cases - absent, 1), 0
    while added <= _MAX_PROJECTED_CASES:
        if _get_status(*_compute_bounds(errors + rate * added, cases + added, absent), limit) != "not_yet_testable":
            return added
        added += 1 + added // 100
    return None


def _compute_bounds(errors: float, cases: int, absent: int) -> tuple[float, float]:
    """One-sided Clopper-Pearson bounds. `absent` cases may be another release's, so they contradict nothing."""
    correct = cases - errors
    lower = special.betaincinv(errors - absent, correct + 1, 1 - CONFIDENCE) if errors > absent else 0
    return float(lower), float(special.betaincinv(errors + 1, correct, CONFIDENCE) if correct > 0 else 1)


def _get_status(lower_bound: float, upper_bound: float, limit: float) -> LimitStatus:
    return "confirmed" if upper_bound <= limit else "contradicted" if lower_bound > limit else "not_yet_testable"
