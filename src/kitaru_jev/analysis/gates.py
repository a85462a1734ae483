"""Release gates, each with its result and the counts that decided it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from kitaru_jev.analysis.label_matching import QuestionLabels, VerdictLabel
from kitaru_jev.analysis.question_report import QuestionReport, build_question_report
from kitaru_jev.analysis.results.model import DECIDED, UNJUDGED, Case, QuestionResults
from kitaru_jev.analysis.results.population import AgentVersion
from kitaru_jev.analysis.statistics.inference import Rate, compute_rate, compute_upper_bound
from kitaru_jev.errors import InputError
from kitaru_jev.labels.splits import get_case_session_id
from kitaru_jev.storage.files.results import CHANGED_EXPERIMENT_SESSION_ERROR, CHANGED_SESSION_ERROR
from kitaru_jev.text import to_decimal
from kitaru_jev.verdicts.calibration import StaleCalibration

# A labelled failure that was judged not applicable goes undetected, like a false pass.
_ERROR_STATUSES = {"fail": ("passed", "not_applicable", *UNJUDGED), "pass": ("failed", *UNJUDGED)}


@dataclass(frozen=True)
class _Gate:
    question: str | None
    name: str
    passed: bool
    # Set if the gate covers only this version's sessions.
    version: AgentVersion | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class EvidenceGate(_Gate):
    """Fails if there is nothing to measure."""

    missing: Literal["rows", "current rows", "experiment rows", "judged rows", "verdicts", "pairs", "test cases"]


@dataclass(frozen=True)
class ModelGate(_Gate):
    """Fails if a model other than `expected` answered."""

    expected: str
    answered: str


@dataclass(frozen=True)
class StaleCalibrationGate(_Gate):
    """Fails if the thresholds were calibrated for another wording, state or model."""

    stale: StaleCalibration


@dataclass(frozen=True)
class ContradictionGate(_Gate):
    """Fails if new random labels show that a calibrated error limit is exceeded."""

    labelled: VerdictLabel
    lower_bound: float
    maximum: float


@dataclass(frozen=True)
class VersionGate(_Gate):
    """Fails if an agent's newest version has no session."""

    absent: AgentVersion


@dataclass(frozen=True)
class ProportionGate(_Gate):
    count: int
    total: int
    among: Literal["applicable", "labelled"]
    minimum: float
    # How many of `total` are labelled sessions that are missing from the results.
    absent: int = 0


@dataclass(frozen=True)
class ErrorGate(_Gate):
    errors: int
    total: int
    labelled: VerdictLabel
    upper_bound: float
    maximum: float
    # How many of `errors` are labelled sessions that are missing from the results.
    absent: int = 0
    # Set if stale labels shortened the random sample.
    attrition_note: str | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class HeldOutGate(_Gate):
    """The error rate of calibrated thresholds on the test split."""

    errors: int
    total: int
    labelled: VerdictLabel
    maximum: float
    absent: int = 0


@dataclass(frozen=True)
class RegressionCounts:
    """The sessions that count against the second of two runs."""

    broken: int
    passes_lost: int
    not_cleared: int
    unpaired: int = 0

    @property
    def total(self) -> int:
        return self.broken + self.passes_lost + self.not_cleared + self.unpaired


class Regression(NamedTuple):
    """One of the sessions in `RegressionCounts`, with its status or "absent" in each run."""

    session_id: str
    before: str
    after: str


@dataclass(frozen=True)
class BrokenGate(_Gate):
    regressions: RegressionCounts
    maximum: int
    sessions: Sequence[Regression] = ()


@dataclass(frozen=True)
class RegressionGate(_Gate):
    regressions: RegressionCounts
    fixed: int
    sessions: Sequence[Regression] = ()


Gate = (
    EvidenceGate
    | ModelGate
    | StaleCalibrationGate
    | ContradictionGate
    | VersionGate
    | ProportionGate
    | ErrorGate
    | HeldOutGate
    | BrokenGate
    | RegressionGate
)


@dataclass(frozen=True)
class GateLimits:
    min_pass_rate: float | None = None
    min_coverage: float | None = None
    max_false_pass: float | None = None
    max_false_fail: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"--{name.replace('_', '-')} must be from 0 to 1, not {value}. For 5%, use 0.05.")
        if self.needs_labels and self.min_coverage is None:
            raise InputError(
                "--max-false-pass and --max-false-fail require --min-coverage, because a judge that holds every case "
                "makes no errors. Add --min-coverage."
            )

    @property
    def needs_labels(self) -> bool:
        return self.max_false_pass is not None or self.max_false_fail is not None

    @property
    def is_set(self) -> bool:
        return self != GateLimits()

    def check_gates(self, reports: Sequence[QuestionReport]) -> list[Gate]:
        if all(report.statuses["errors"] == report.attempted for report in reports):
            return [_build_no_rows_gate(reports)]
        if not self.is_set:
            return []
        # Findings are gated only on error rates: a metric's `floor` sets the proportion that must pass.
        gated = [r for r in reports if r.results.has_verdicts and (self.needs_labels or r.results.unit.has_own_row)]
        if not gated or (self.min_pass_rate is not None and not any(r.results.unit.has_own_row for r in gated)):
            return [EvidenceGate(None, "rows", False, "verdicts")]
        gates = check_models(report.results for report in gated) + check_versions(report.results for report in gated)
        gates += check_calibrations(report.results for report in gated)
        for report in gated:
            gates += self._check_question(report)
            newest = report.results.population.find_newest_versions(report.results.session_ids)
            for version, session_ids in newest.items():
                subset = _restrict_report(report, session_ids)
                gates += (replace(gate, version=version) for gate in self._check_question(subset))
        return gates

    def _check_question(self, report: QuestionReport) -> Iterator[Gate]:
        if self.min_pass_rate is not None and report.results.unit.has_own_row:
            yield _check_proportion(report, "min-pass-rate", report.pass_rate, self.min_pass_rate)
        if self.min_coverage is not None:
            yield _check_proportion(report, "min-coverage", _compute_session_coverage(report), self.min_coverage)
            if self.needs_labels:
                yield _check_labelled_coverage(report, self.min_coverage)
        if self.max_false_pass is not None:
            yield _check_error_rate(report, "max-false-pass", "fail", self.max_false_pass)
        if self.max_false_fail is not None:
            yield _check_error_rate(report, "max-false-fail", "pass", self.max_false_fail)


def check_models(questions: Iterable[QuestionResults]) -> list[Gate]:
    models = dict.fromkeys((results.expected_model, results.model or "") for results in questions)
    return [ModelGate(None, "model", False, expected, answered) for expected, answered in models if expected]


def check_calibrations(questions: Iterable[QuestionResults]) -> list[Gate]:
    stale = dict.fromkeys(filter(None, (results.stale_calibration for results in questions)))
    return [StaleCalibrationGate(item.question, "calibration", False, item) for item in stale]


def check_versions(questions: Iterable[QuestionResults]) -> list[Gate]:
    absent = dict.fromkeys(version for r in questions for version in r.population.find_absent_versions(r.session_ids))
    return [VersionGate(None, "version", False, version) for version in absent]


def count_errors(results: QuestionResults, labels: QuestionLabels, kind: VerdictLabel) -> tuple[int, int]:
    """Count the groups with an error, and all groups, among the cases labelled `kind`."""
    groups, error_groups = set(), set()
    cases = [case for case in results.cases if labels.get_label(case).kind == kind]
    cases += (Case(key, "errors") for key, label in labels.absent.items() if label.kind == kind)
    for case in cases:
        group = labels.splits.get_group(case.session_id)
        if case.status in _ERROR_STATUSES[kind]:
            error_groups.add(group)
        if case.status != "not_applicable":
            groups.add(group)
    # A disputed label is an abstention: it can neither remove an error nor add a correct case.
    for case in results.cases:
        if case.status in _ERROR_STATUSES[kind] and labels.is_disputed_as(case, kind):
            error_groups.add(labels.splits.get_group(case.session_id))
    return len(error_groups), len(groups | error_groups)


def _build_no_rows_gate(reports: Sequence[QuestionReport]) -> EvidenceGate:
    errors = {case.error for report in reports for case in report.results.cases}
    if CHANGED_SESSION_ERROR in errors:
        return EvidenceGate(None, "rows", False, "current rows")
    if CHANGED_EXPERIMENT_SESSION_ERROR in errors:
        return EvidenceGate(None, "rows", False, "experiment rows")
    return EvidenceGate(None, "rows", False, "judged rows" if any(errors) else "rows")


def _restrict_report(report: QuestionReport, session_ids: set[str]) -> QuestionReport:
    results = report.results.with_cases(case for case in report.results.cases if case.session_id in session_ids)
    absent = {key: label for key, label in report.labels.absent.items() if get_case_session_id(key) in session_ids}
    return build_question_report(results, replace(report.labels, absent=absent))


def _compute_session_coverage(report: QuestionReport) -> Rate:
    """Count sessions, because an unjudged session is one case however many findings it has."""
    if report.results.unit.is_one_per_session:
        return report.coverage
    is_decided = {c.session_id: c.status in DECIDED for c in report.results.cases if c.status != "not_applicable"}
    return compute_rate(sum(is_decided.values()), len(is_decided))


def _check_proportion(report: QuestionReport, name: str, rate: Rate, minimum: float) -> ProportionGate:
    passed = rate.total > 0 and rate.count >= to_decimal(minimum) * rate.total
    return ProportionGate(report.results.name, name, passed, rate.count, rate.total, "applicable", minimum)


def _check_labelled_coverage(report: QuestionReport, minimum: float) -> ProportionGate:
    """An error rate is uninformative if the labelled cases are the held ones."""
    cases = report.labels.filter_scorable(report.results.cases)
    decided = sum(case.status in DECIDED for case in cases)
    absent = sum(label.kind in ("pass", "fail") for label in report.labels.absent.values())
    total = len(cases) + absent
    passed = decided >= to_decimal(minimum) * total
    return ProportionGate(report.results.name, "min-coverage", passed, decided, total, "labelled", minimum, absent)


def _check_error_rate(report: QuestionReport, name: str, kind: VerdictLabel, maximum: float) -> ErrorGate:
    errors, total = count_errors(report.results, report.labels, kind)
    bound = compute_upper_bound(errors, total)
    absent = sum(label.kind == kind for label in report.labels.absent.values())
    passed = total > 0 and bound <= maximum
    note = report.labels.attrition.describe_ordered()
    return ErrorGate(
        report.results.name, name, passed, errors, total, kind, bound, maximum, absent, attrition_note=note
    )
