"""The input of every analysis: `QuestionResults`, with one `Case` per session or finding."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import NamedTuple, Self

from kitaru_jev.analysis.results.population import UNKNOWN_ORIGIN, AgentVersion, Population, merge_version_records
from kitaru_jev.labels.splits import make_case_key
from kitaru_jev.params.calibration import CalibrationRecord
from kitaru_jev.params.questions import Choice, Noul, Question
from kitaru_jev.storage.files.results import Row, Status
from kitaru_jev.text import truncate_middle
from kitaru_jev.verdicts.calibration import StaleCalibration, find_stale_calibration
from kitaru_jev.verdicts.details import Location, RowDetails
from kitaru_jev.verdicts.rubric import SESSION_UNIT, CaseUnit, Rubric
lazy from kitaru_jev.masking import mask

DECIDED: tuple[Status, ...] = ("passed", "failed")
UNJUDGED: tuple[Status, ...] = ("unavailable", "errors")
UNDECIDED: tuple[Status, ...] = ("held", *UNJUDGED)
_MAX_NAME_LENGTH = 120
_STATUS_RANKS = {status: rank for rank, status in enumerate(("failed", *UNDECIDED))}


class Case(NamedTuple):
    """One session, or one `finding` of it, under one question."""

    session_id: str
    status: Status
    score: float | None = None
    value: str | None = None
    details: RowDetails = RowDetails()
    # Whether any threshold can make the case pass, or fail.
    can_pass: bool = False
    can_fail: bool = False
    baseline_id: str | None = None
    finding: str = ""
    # With status "errors": the session's error, or None if it has no matching row.
    error: str | None = None

    @classmethod
    def from_row(cls, session_id: str, row: Row) -> Self:
        details, baseline_id = row.details, row.baseline_session_id
        status = "held" if details.hold_reason == "may_not_apply" else row.get_status(has_verdicts=True)
        case = cls(session_id, status, row.score, row.value, details, row.can_pass, row.can_fail, baseline_id)
        return case if row.error is None else case._replace(error=row.error)

    @property
    def key(self) -> str:
        return make_case_key(self.session_id, self.finding)

    @property
    def note(self) -> str | None:
        """The error or the explanation, for display only. None if the session has no matching row."""
        return self.error if self.status == "errors" else self.details.to_explanation(with_findings=False)

    @property
    def locations(self) -> list[Location]:
        """The locations of the failure, most probable first."""
        return list(self.details.locations) if self.status in ("failed", "held") else []

    @property
    def always_fails(self) -> bool:
        """Whether the case fails at every threshold: a finding without evidence, or an undecodable failed row."""
        return self.status == "failed" and not self.can_pass and (bool(self.finding) or not self.details.is_decoded)

    def to_held(self) -> Self:
        if self.status in UNJUDGED or self.always_fails:
            return self
        return self._replace(status="held", can_pass=False, can_fail=False)

    def to_measured(self) -> Self:
        """For a question without verdicts, a score is a measurement unless the question may not apply."""
        return self._replace(status="measured") if self.status == "held" and self.can_fail else self

    def apply_thresholds(self, question: Noul) -> Self:
        """Decide the stored `score` again under the thresholds of `question`."""
        if self.score is None or self.always_fails:
            return self
        passed = question.decide(self.score)
        can_decide = self.can_pass if passed else self.can_fail
        status: Status = "held" if passed is None or not can_decide else "passed" if passed else "failed"
        return self if status == self.status else self._replace(status=status, details=self.details.without_verdict())


@dataclass(frozen=True)
class QuestionResults:
    """The cases of one question, under one wording and one model."""

    name: str
    rubric: Rubric | None
    model: str | None
    cases: list[Case]
    population: Population = field(default_factory=Population)
    # The requested model, if another answered. The stand-in counts as another unless `--model` names it.
    expected_model: str | None = None

    @cached_property
    def question(self) -> Question | None:
        return self.rubric.get_question(self.name) if self.rubric else None

    @cached_property
    def unit(self) -> CaseUnit:
        return self.rubric.get_case_unit(self.name) if self.rubric else SESSION_UNIT

    @property
    def finding_question_name(self) -> str | None:
        """For a rate of accepted findings, the name of the question that each finding was asked."""
        return self.rubric.finding_questions.get(self.name) if self.rubric else None

    @property
    def question_name(self) -> str:
        """The question whose thresholds decide these cases."""
        return self.finding_question_name or self.name

    @property
    def calibration(self) -> CalibrationRecord | None:
        return self.rubric.params.calibration.get(self.question_name) if self.rubric else None

    @property
    def stale_calibration(self) -> StaleCalibration | None:
        return find_stale_calibration(self.rubric, self.question_name, self.model) if self.rubric else None

    @property
    def adjustable_question(self) -> Noul | None:
        """The question, if thresholds decide its verdicts."""
        return self.question if isinstance(self.question, Noul) and self.question.pass_when else None

    @property
    def has_verdicts(self) -> bool:
        return self.rubric is None or self.rubric.has_verdicts(self.name)

    @property
    def session_ids(self) -> list[str]:
        return [case.session_id for case in self.cases]

    @property
    def redact(self) -> bool | list[str]:
        return self.rubric.params.redact if self.rubric else True

    def get_session_name(self, case: Case) -> str | None:
        """Return the session's name, masked and truncated."""
        name = self.population.get_origin(case.session_id).name
        return name and truncate_middle(mask(name, self.redact).value, _MAX_NAME_LENGTH)

    def sort_worst_first(self, cases: Iterable[Case]) -> list[Case]:
        """Sort failed cases first, then undecided ones, then the rest; within a status, by worst score."""
        question = self.question
        # A choice's score is its confidence. For a level or a rate, the lowest score is the worst.
        sign = -1 if isinstance(question, Choice) or (question and question.pass_when == "no") else 1
        # A results file is in completion order, so ties are broken by id.
        by_id = sorted(cases, key=lambda case: (len(case.session_id), case.session_id))
        return sorted(by_id, key=lambda c: (_STATUS_RANKS.get(c.status, len(_STATUS_RANKS)), sign * (c.score or 0)))

    def select_long_context(self) -> Self | None:
        """Select the cases that `long_context: auto` retried with long context, where jev is less accurate."""
        is_auto = self.rubric and self.rubric.params.long_context == "auto"
        cases = [case for case in self.cases if case.details.long_context] if is_auto else []
        return self.with_cases(cases) if cases else None

    def with_cases(self, cases: Iterable[Case]) -> Self:
        return replace(self, cases=list(cases))


@dataclass(frozen=True)
class PopulationSummary:
    sessions: int
    versions: dict[AgentVersion, int]
    first_start: datetime | None
    last_start: datetime | None
    models: list[str]
    replays_left_out: int

    @classmethod
    def from_results(cls, questions: Sequence[QuestionResults]) -> Self:
        origins = {
            case.session_id: results.population.origins.get(case.session_id, UNKNOWN_ORIGIN)
            for results in questions
            for case in results.cases
        }.values()
        records = merge_version_records(origin.version for origin in origins)
        start_times = [origin.started_at for origin in origins if origin.started_at]
        return cls(
            sessions=len(origins),
            versions=dict(Counter(records[origin.version] for origin in origins)),
            first_start=min(start_times, default=None),
            last_start=max(start_times, default=None),
            models=sorted({results.model for results in questions if results.model}),
            replays_left_out=max((results.population.replays_left_out for results in questions), default=0),
        )
